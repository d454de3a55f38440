//! The default seed of a thread and of the process.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};

pub(crate) use fulmen_engine::base::seed::{hash_name, mix};

thread_local! {
    static THREAD_SEED: Cell<Option<u64>> = const { Cell::new(None) };
}
static PROCESS_SEED: AtomicU64 = AtomicU64::new(0);

/// Seeds the layers that this thread creates from now on, like `torch.manual_seed`, and the runs
/// that it starts.
///
/// The thread gets its own generator, which other threads and `tch::manual_seed` do not affect. A
/// run on a thread that has never called this uses the latest seed of any thread, or 0.
pub fn seed_everything(seed: u64) {
    THREAD_SEED.set(Some(seed));
    PROCESS_SEED.store(seed, Ordering::Relaxed);
    fulmen_sys::rng::manual_seed(seed);
}

pub(crate) fn get_default_seed() -> u64 {
    THREAD_SEED.get().unwrap_or_else(|| PROCESS_SEED.load(Ordering::Relaxed))
}
