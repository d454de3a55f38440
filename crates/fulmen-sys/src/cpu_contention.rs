//! Disables spin-waiting in libtorch's threads under CPU contention.
//!
//! An OpenMP thread spins for several milliseconds at a barrier. That is fastest on idle cores, but
//! under contention it takes CPU time from the thread that it waits for. libgomp reads its wait
//! policy before `main`. However, it spins only briefly while it has more threads than processors
//! (see `GOMP_SPINCOUNT` in its manual), so an oversized idle team disables spinning. Results are
//! unaffected.

use crate::ffi::{self, Job};
use crate::threads;
use std::time::{Duration, Instant};
use std::{fs, thread};

const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);
/// The run-queue wait time of all threads, as a fraction of wall time, that counts as contention.
const CONTENTION_THRESHOLD: f64 = 0.25;
const MAX_BACKOFF: Duration = Duration::from_secs(5);

/// Starts a monitor thread that runs until the process exits.
pub fn start_monitor() {
    // A spawn failure only costs throughput under contention.
    let _ = thread::Builder::new().name("fulmen-monitor".into()).spawn(|| {
        let mut backoff = Duration::ZERO;
        loop {
            // Wake-up latency counts as wait time, so sampling runs with spinning enabled.
            backoff = compute_backoff(backoff, sample_wait_fraction());
            if !backoff.is_zero() {
                run_without_spinning(|| thread::sleep(backoff));
            }
        }
    });
}

/// Exponential backoff: brief contention disables spinning briefly, and sustained contention is
/// sampled rarely.
fn compute_backoff(previous: Duration, wait_fraction: f64) -> Duration {
    if wait_fraction < CONTENTION_THRESHOLD {
        Duration::ZERO
    } else {
        (4 * previous).clamp(SAMPLE_INTERVAL, MAX_BACKOFF)
    }
}

fn sample_wait_fraction() -> f64 {
    let (before, start) = (read_wait_time(), Instant::now());
    thread::sleep(SAMPLE_INTERVAL);
    read_wait_time().saturating_sub(before).div_duration_f64(start.elapsed())
}

/// The total run-queue wait time of the process's threads, from Linux's `schedstat`.
fn read_wait_time() -> Duration {
    let tasks = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    let waits = tasks.filter_map(|task| {
        fs::read_to_string(task.path().join("schedstat")).ok()?.split(' ').nth(1)?.parse().ok()
    });
    waits.map(Duration::from_nanos).sum()
}

fn run_without_spinning(body: impl FnOnce() + Send) {
    // An OpenMP team exists until the thread that started it exits.
    thread::scope(|scope| {
        let _ = thread::Builder::new().spawn_scoped(scope, || {
            let team_size = threads::count_processors() + 1;
            threads::set_openmp_threads(team_size);
            ffi::run_parallel(team_size as usize, &Job(&|_| ()));
            body();
        });
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backoff_grows_under_contention_and_resets_without_it() {
        let backoffs = [0.0, 0.9, 0.9, 0.9, 0.9, 0.9, 0.1, 0.9].into_iter().scan(
            Duration::ZERO,
            |backoff, wait_fraction| {
                *backoff = compute_backoff(*backoff, wait_fraction);
                Some(backoff.as_millis())
            },
        );
        assert_eq!(Vec::from_iter(backoffs), [0, 100, 400, 1600, 5000, 5000, 0, 100]);
    }
}
