//! While a run is listening, SIGINT, SIGTERM, SIGHUP and SIGUSR1 set a flag; otherwise they have
//! their default action. A second SIGINT exits immediately.

use crate::Result;
use anyhow::anyhow;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};
use signal_hook::flag;
use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Condvar, LazyLock, Mutex, PoisonError};

#[derive(Default)]
struct Flags {
    received: Arc<AtomicUsize>,
    interrupted_once: Arc<AtomicBool>,
    has_no_listener: Arc<AtomicBool>,
}

static FLAGS: LazyLock<std::io::Result<Flags>> = LazyLock::new(|| {
    let flags = Flags::default();
    // Actions run in registration order.
    flag::register_conditional_shutdown(SIGINT, 128 + SIGINT, flags.interrupted_once.clone())?;
    // `nohup` ignores SIGHUP so that the run outlives its terminal; a handler would undo that.
    let hangup = has_default_action(SIGHUP).then_some(SIGHUP);
    for signal in [SIGINT, SIGTERM, SIGUSR1].into_iter().chain(hangup) {
        flag::register_conditional_default(signal, flags.has_no_listener.clone())?;
        flag::register_usize(signal, flags.received.clone(), signal as usize)?;
    }
    flag::register(SIGINT, flags.interrupted_once.clone())?;
    Ok(flags)
});
static LISTENER_COUNT: Mutex<usize> = Mutex::new(0);
static LAST_LISTENER_DROPPED: Condvar = Condvar::new();

thread_local! {
    static THREAD_LISTENER_COUNT: Cell<usize> = const { Cell::new(0) };
}

/// Whether `signal` is neither ignored nor caught, according to the masks in `/proc/self/status`.
fn has_default_action(signal: i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    ["SigIgn:", "SigCgt:"].iter().all(|field| {
        let mask = status.lines().find_map(|line| line.strip_prefix(field));
        let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
        mask.is_some_and(|mask| mask & (1 << (signal - 1)) == 0)
    })
}

/// Subscribes a run to signals until it is dropped.
pub(crate) struct Listener(&'static Flags);

impl Listener {
    pub fn new() -> Result<Self> {
        let flags = FLAGS
            .as_ref()
            .map_err(|error| anyhow!("could not install signal handlers: {error}"))?;
        *LISTENER_COUNT.lock().unwrap_or_else(PoisonError::into_inner) += 1;
        THREAD_LISTENER_COUNT.set(THREAD_LISTENER_COUNT.get() + 1);
        flags.has_no_listener.store(false, SeqCst);
        Ok(Self(flags))
    }

    #[inline]
    pub fn received(&self) -> Option<i32> {
        Some(self.0.received.load(SeqCst) as i32).filter(|signal| *signal != 0)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        THREAD_LISTENER_COUNT.set(THREAD_LISTENER_COUNT.get() - 1);
        let mut count = LISTENER_COUNT.lock().unwrap_or_else(PoisonError::into_inner);
        *count -= 1;
        if *count == 0 {
            self.0.has_no_listener.store(true, SeqCst);
            self.0.received.store(0, SeqCst);
            self.0.interrupted_once.store(false, SeqCst);
            LAST_LISTENER_DROPPED.notify_all();
        }
    }
}

/// Exits the process after the runs on other threads have saved. Returns if this thread is inside
/// an outer run, which still has to save.
pub(crate) fn exit_when_all_have_saved(signal: i32) {
    if THREAD_LISTENER_COUNT.get() == 0 {
        let count = LISTENER_COUNT.lock().unwrap_or_else(PoisonError::into_inner);
        let _count = LAST_LISTENER_DROPPED.wait_while(count, |count| *count > 0);
        std::process::exit(128 + signal);
    }
}
