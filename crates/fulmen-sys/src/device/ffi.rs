//! The bridge to `cpp/device.cpp`. A returned `*mut Tensor` is owned by the caller.

pub use bridge::*;

#[cxx::bridge(namespace = "fulmen")]
mod bridge {
    /// The calling thread's autocast settings for one type of device.
    struct AutocastState {
        device_type: i8,
        enabled: bool,
        scalar_type: i8,
        cache_enabled: bool,
    }

    unsafe extern "C++" {
        include!("fulmen-sys/cpp/device.h");

        type Tensor = crate::ffi::Tensor;
        type TensorPtr = crate::ffi::TensorPtr;
        type Graph;

        /// Swaps `state` with the calling thread's settings.
        fn swap_autocast(state: &mut AutocastState);
        fn set_deterministic(enabled: bool);
        fn set_current_gpu(index: usize) -> Result<()>;
        unsafe fn compute_norms(tensors: &[TensorPtr]) -> Result<*mut Tensor>;
        unsafe fn scale_all(tensors: &[TensorPtr], factor: &Tensor) -> Result<()>;
        /// Copies asynchronously through pinned memory.
        fn upload(tensor: &Tensor, index: usize, use_side_stream: bool) -> Result<*mut Tensor>;
        fn begin_capture(device: usize) -> Result<UniquePtr<Graph>>;
        fn end_capture(self: Pin<&mut Graph>) -> Result<()>;
        fn replay(self: Pin<&mut Graph>) -> Result<()>;
    }
}
