//! A safe API for the parts of libtorch that tch does not bind, and the autograd nodes around
//! `fulmen-kernels`.
//!
//! This crate is internal to fulmen and contains all of its C++.
#![allow(unsafe_code)]

pub mod autograd;
pub mod c10d;
#[cfg(target_os = "linux")]
mod cpu_contention;
pub mod cuda;
pub mod device;
mod error;
mod ffi;
mod kernels;
pub mod ops;
pub mod optim;
mod raw;
pub mod rng;
pub mod scoped_ref;
mod shared;
pub mod threads;

pub use error::{is_backtrace_enabled, without_trace};
pub use shared::SharedTensor;

/// Configures the allocator and the thread pool for training. Repeated calls have no effect.
///
/// By default glibc returns freed blocks to the OS, so each step would page-fault on its
/// activations. After this call it retains up to 2 GiB. On Linux, libtorch's threads also stop
/// spin-waiting under CPU contention.
pub fn tune_process() {
    static ONCE: std::sync::Once = std::sync::Once::new();
    ONCE.call_once(|| {
        // SAFETY: mallopt takes the allocator's lock and has no preconditions.
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        unsafe {
            // Both are the largest values that glibc accepts.
            libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
            libc::mallopt(libc::M_TRIM_THRESHOLD, i32::MAX);
        }
        #[cfg(target_os = "linux")]
        cpu_contention::start_monitor();
    });
}

/// The version of libtorch that fulmen was built with, such as `2.16.0`.
pub fn libtorch_version() -> String {
    ffi::libtorch_version()
}

/// The name of the active CPU kernel set, such as `AVX2`. Results are bit-exact only within one
/// set.
pub fn cpu_capability() -> String {
    let has_custom_kernels = kernels::get_isa().is_some();
    ffi::cpu_capability() + if has_custom_kernels { "" } else { " without fulmen's kernels" }
}
