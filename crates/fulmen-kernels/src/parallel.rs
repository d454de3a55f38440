//! Static partitioning of work over a thread pool.

use std::cell::Cell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

/// The work, in cycles, that amortizes waking a thread and moving data to its cache.
const MIN_CYCLES_PER_THREAD: usize = 12_000;

/// The threads that the kernels run on.
pub trait ThreadPool: Sync {
    /// The number of threads that a kernel called from this thread may use.
    fn thread_count(&self) -> usize;

    /// Calls `task` once for each index in `0..task_count`, and returns when all calls have finished.
    /// `task` does not panic. A fixed mapping from index to thread gives the best cache locality.
    fn run_tasks(&self, task_count: usize, task: &(dyn Fn(usize) + Sync));
}

/// Splits `0..count` into the fewest ranges of at most `limit` items, of nearly equal length.
#[inline(always)]
pub fn split_evenly(count: usize, limit: usize) -> impl Iterator<Item = Range<usize>> {
    let parts = count.div_ceil(limit).max(1);
    let (length, remainder) = (count / parts, count % parts);
    let start = move |part: usize| part * length + part.min(remainder);
    (0..parts).map(move |part| start(part)..start(part + 1))
}

impl dyn ThreadPool + '_ {
    /// Returns the number of threads to use for approximately `cycles` of work.
    #[inline]
    pub fn count_workers(&self, cycles: usize) -> usize {
        match cycles / MIN_CYCLES_PER_THREAD {
            0 | 1 => 1,
            count => count.min(self.thread_count()),
        }
    }

    /// Returns the number of items per thread, for `count` items of approximately `cycles` each.
    pub(crate) fn compute_chunk_size(&self, count: usize, cycles: usize) -> usize {
        count.div_ceil(self.count_workers(count.saturating_mul(cycles))).max(1)
    }

    /// Runs `work` on each of `parts` in parallel.
    pub(crate) fn for_each<T: Send>(
        &self,
        parts: impl IntoIterator<Item = T>,
        work: impl Fn(T) + Sync,
    ) {
        let mut parts = parts.into_iter().peekable();
        let Some(first) = parts.next() else { return };
        if parts.peek().is_none() {
            return work(first);
        }
        let slots: Vec<_> = [first].into_iter().chain(parts).map(|p| Mutex::new(Some(p))).collect();
        run_indexed(self, slots.len(), &|index| {
            if let Some(part) = slots[index].lock().ok().and_then(|mut slot| slot.take()) {
                work(part);
            }
        });
    }
}

fn run_indexed(threads: &dyn ThreadPool, count: usize, work: &(dyn Fn(usize) + Sync)) {
    let start = Instant::now();
    if BACKOFF.get().is_some_and(|backoff| start < backoff.end) {
        return (0..count).for_each(work);
    }
    #[cfg(feature = "emulation")]
    let is_emulated = crate::isa::IS_EMULATED.get();
    let (panic, first_part_time) = (Mutex::new(None), OnceLock::new());
    let task = |index| {
        #[cfg(feature = "emulation")]
        crate::isa::IS_EMULATED.set(is_emulated);
        let start = (index == 0).then(Instant::now);
        // The pool may be C++ code, which a panic must not unwind through.
        if let Err(payload) = catch_unwind(AssertUnwindSafe(|| work(index)))
            && let Ok(mut panic) = panic.lock()
        {
            *panic = Some(payload);
        }
        start.map(|start| first_part_time.set(start.elapsed()));
    };
    threads.run_tasks(count, &task);
    if let Ok(Some(payload)) = panic.into_inner() {
        resume_unwind(payload);
    }
    let serial_time = first_part_time.get().map_or(Duration::ZERO, |&time| time * count as u32);
    let end = Instant::now();
    BACKOFF.set(Backoff::after_region(BACKOFF.get(), start..end, serial_time));
}

/// An interval during which the calling thread runs all parts serially. Results are unaffected.
///
/// Under CPU contention, each parallel region waits until the OS has scheduled all of its threads,
/// which makes a step with many short regions about 100 times slower.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Backoff {
    end: Instant,
    length: Duration,
}

thread_local! {
    static BACKOFF: Cell<Option<Backoff>> = const { Cell::new(None) };
}

impl Backoff {
    /// Exceeds the wake-up latency of a sleeping thread.
    const STALL_THRESHOLD: Duration = Duration::from_micros(500);
    const MAX_DURATION: Duration = Duration::from_millis(500);

    /// Backs off for the time that `region` took beyond `serial_time`, or for 4 times the previous
    /// backoff if that ended recently.
    fn after_region(
        previous: Option<Self>,
        region: Range<Instant>,
        serial_time: Duration,
    ) -> Option<Self> {
        let overhead = (region.end - region.start).saturating_sub(serial_time);
        if overhead < Self::STALL_THRESHOLD {
            return previous;
        }
        let recent = previous.filter(|previous| region.start < previous.end + 2 * overhead);
        let length = recent
            .map_or(overhead, |previous| overhead.max(4 * previous.length))
            .min(Self::MAX_DURATION);
        Some(Self { end: region.end + length, length })
    }
}

/// Yields the chunks of an optional output, then `None` indefinitely, for use with `zip`.
pub fn chunk_optional(
    values: Option<&mut [f32]>,
    length: usize,
) -> impl Iterator<Item = Option<&mut [f32]>> {
    let mut chunks = values.map(|values| values.chunks_mut(length));
    std::iter::repeat_with(move || chunks.as_mut()?.next())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backoff_grows_on_consecutive_stalls_and_then_resets() {
        let (origin, ms) = (Instant::now(), Duration::from_millis);
        let after_region = |previous, start, duration| {
            Backoff::after_region(
                previous,
                origin + ms(start)..origin + ms(start + duration),
                ms(1),
            )
        };
        assert_eq!(after_region(None, 0, 1), None);
        let first = after_region(None, 0, 4);
        assert_eq!(first, Some(Backoff { end: origin + ms(7), length: ms(3) }));
        assert_eq!(after_region(first, 8, 1), first);
        assert_eq!(after_region(first, 8, 4).unwrap().length, ms(12));
        assert_eq!(after_region(first, 100, 4).unwrap().length, ms(3));
        assert_eq!(after_region(first, 8, 9000).unwrap().length, Backoff::MAX_DURATION);
    }
}
