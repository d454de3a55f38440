//! A random number generator for each thread.
//!
//! libtorch has one CPU generator per process. After a thread calls a function of this module, its
//! random CPU ops use a thread-local generator instead.
//!
//! ```
//! use tch::{Tensor, kind::FLOAT_CPU};
//!
//! let draw = || {
//!     let _stream = fulmen_sys::rng::fork(7);
//!     Tensor::randn([3], FLOAT_CPU)
//! };
//! assert_eq!(draw(), draw());
//! ```

use crate::ffi::{self, STREAM, Stream};
use std::cell::Cell;
use tch::Device;

thread_local! {
    static GPU_INDEX: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Seeds this thread's generator like `torch.manual_seed(seed)`, which uses only the low 32 bits.
pub fn manual_seed(seed: u64) {
    STREAM.set(Stream::Started(ffi::seeded_generator(seed)));
    seed_gpu(seed);
}

/// Seeds this thread's generator from all 64 bits. The state is initialised lazily.
pub fn reseed(seed: u64) {
    STREAM.set(Stream::Pending(seed));
    seed_gpu(seed);
}

/// Like [`reseed`], but dropping the guard restores the previous generator state.
pub fn fork(seed: u64) -> Fork {
    Fork { outer: STREAM.replace(Stream::Pending(seed)), outer_gpu: seed_gpu(seed) }
}

/// If `device` is a GPU, this thread's later calls also seed and restore its default generator.
pub fn follow_device(device: Option<Device>) {
    GPU_INDEX.set(match device {
        Some(Device::Cuda(index)) => Some(index),
        _ => None,
    });
}

/// The guard that [`fork`] returns.
#[must_use = "the outer stream is restored when the guard is dropped"]
pub struct Fork {
    outer: Stream,
    outer_gpu: Option<GpuStream>,
}

impl Drop for Fork {
    fn drop(&mut self) {
        // During thread exit, `STREAM` may already be destroyed.
        let _ =
            STREAM.try_with(|stream| std::mem::swap(&mut *stream.borrow_mut(), &mut self.outer));
        if let Some(outer) = self.outer_gpu.take() {
            outer.install();
        }
    }
}

struct GpuStream {
    device: usize,
    seed: u64,
    offset: u64,
}

impl GpuStream {
    /// Returns the replaced stream. Errors are ignored, because the next op on the device reports
    /// them.
    fn install(mut self) -> Option<Self> {
        ffi::swap_cuda_stream(self.device, &mut self.seed, &mut self.offset).ok().map(|()| self)
    }
}

fn seed_gpu(seed: u64) -> Option<GpuStream> {
    GpuStream { device: GPU_INDEX.get()?, seed, offset: 0 }.install()
}
