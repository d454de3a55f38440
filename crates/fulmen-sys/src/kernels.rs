//! Binds `fulmen-kernels` to libtorch's thread pool and instruction set.

use crate::ffi::{self, Job};
use fulmen_kernels::{Isa, ThreadPool};

/// libtorch's OpenMP pool. A second pool would compete with it for cores.
pub const THREADS: &dyn ThreadPool = &OpenMpPool;

struct OpenMpPool;

impl ThreadPool for OpenMpPool {
    fn thread_count(&self) -> usize {
        ffi::thread_count()
    }

    fn run_tasks(&self, task_count: usize, task: &(dyn Fn(usize) + Sync)) {
        ffi::run_parallel(task_count, &Job(task));
    }
}

/// Returns the kernels' instruction set, or `None` if they are disabled. Call it before any kernel:
/// it selects libtorch's instruction set, so that `ATEN_CPU_CAPABILITY` controls both libraries.
pub fn get_isa() -> Option<Isa> {
    Isa::get_or_select(ffi::cpu_capability)
}
