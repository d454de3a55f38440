//! Standard error, which messages and progress bars share.

use fulmen_engine::distributed::cluster;
use indicatif::MultiProgress;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub(crate) static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);
static HAS_NONZERO_RANK: AtomicBool = AtomicBool::new(false);

/// Whether this process is rank 0 or is not part of a multi-process job. Under `torchrun`, `mpirun`
/// and `srun` every rank runs the whole program, so use this to guard printing and file writes.
pub fn is_main_process() -> bool {
    static IS_MAIN: LazyLock<bool> = LazyLock::new(|| cluster::is_main(&cluster::read_variable));
    *IS_MAIN && !HAS_NONZERO_RANK.load(Relaxed)
}

/// With `NODE_RANK`, the environment alone does not determine the rank.
pub(crate) fn record_rank(rank: usize) {
    HAS_NONZERO_RANK.fetch_or(rank > 0, Relaxed);
}

/// Prints a line above any progress bar, on rank 0.
pub(crate) fn print_line(message: &str) {
    if is_main_process() {
        print_line_on_any_rank(message);
    }
}

/// A write error is ignored, because a closed terminal or pipe must not end a run.
pub(crate) fn print_line_on_any_rank(message: &str) {
    // `eprintln!` panics on such an error, but test harnesses capture only its output.
    let print = || {
        eprintln!("{message}");
        Ok(())
    };
    BARS.suspend(|| drop(crate::panics::catch(print)));
}
