//! The thread count of libtorch's ops.

use crate::ffi;
use std::ffi::{CStr, c_int};
use std::marker::PhantomData;
use std::sync::LazyLock;

/// A guard that sets the thread count of ops on the thread that created it.
#[must_use = "the thread count is restored when the guard is dropped"]
pub struct ThreadLimit {
    openmp_count: c_int,
    mkl_count: c_int,
    _not_send: PhantomData<*const ()>,
}

/// Makes the calling thread's ops single-threaded until the guard is dropped. Other threads are not
/// affected.
pub fn limit_to_one() -> ThreadLimit {
    limit_to(1)
}

/// Like [`limit_to_one`], with `count` threads.
pub fn limit_to(count: i32) -> ThreadLimit {
    // This call also triggers libtorch's lazy per-thread initialisation, which would reset the
    // count.
    let openmp_count = ffi::thread_count() as c_int;
    set_openmp_threads(count);
    ThreadLimit { openmp_count, mkl_count: swap_mkl_threads(count), _not_send: PhantomData }
}

impl Drop for ThreadLimit {
    fn drop(&mut self) {
        set_openmp_threads(self.openmp_count);
        swap_mkl_threads(self.mkl_count);
    }
}

/// Runs `start` under `SCHED_BATCH`, so that the threads it spawns do not preempt others on
/// wake-up.
pub(crate) fn run_with_batch_scheduling<T>(start: impl FnOnce() -> T) -> T {
    // SAFETY: these calls only read `param` and affect only the calling thread.
    #[cfg(target_os = "linux")]
    unsafe {
        let param = std::mem::zeroed();
        if libc::sched_getscheduler(0) == libc::SCHED_OTHER {
            libc::sched_setscheduler(0, libc::SCHED_BATCH, &param);
            let started = start();
            libc::sched_setscheduler(0, libc::SCHED_OTHER, &param);
            return started;
        }
    }
    start()
}

type Setter<R> = extern "C" fn(c_int) -> R;

/// Looks up the symbol `name`, which libtorch links only on some platforms.
///
/// # Safety
/// The symbol must have the signature `Setter<R>`.
unsafe fn find_setter<R>(name: &CStr) -> Option<Setter<R>> {
    unsafe { std::mem::transmute(libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr())) }
}

pub(crate) fn set_openmp_threads(count: c_int) {
    // SAFETY: the OpenMP standard gives this signature.
    static SET: LazyLock<Option<Setter<()>>> =
        LazyLock::new(|| unsafe { find_setter(c"omp_set_num_threads") });
    SET.inspect(|set| set(count));
}

/// The number of processors that OpenMP considers available to the process.
#[cfg(target_os = "linux")]
pub(crate) fn count_processors() -> c_int {
    unsafe extern "C" {
        safe fn omp_get_num_procs() -> c_int;
    }
    omp_get_num_procs()
}

/// Sets MKL's thread-local thread count, where 0 means the global count, and returns the previous
/// one.
fn swap_mkl_threads(count: c_int) -> c_int {
    // SAFETY: mkl_service.h gives this signature.
    static SET: LazyLock<Option<Setter<c_int>>> =
        LazyLock::new(|| unsafe { find_setter(c"MKL_Set_Num_Threads_Local") });
    SET.map_or(0, |set| set(count))
}
