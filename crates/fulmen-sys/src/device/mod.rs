//! Device selection, autocast, asynchronous uploads and CUDA graphs.

mod ffi;

use crate::error::StripTrace;
use crate::raw::{Element, as_native, take_tensor, to_tensor_ptrs};
use anyhow::{Context, Result, ensure};
use fulmen_kernels::bfloat16::bf16;
use std::marker::PhantomData;
use tch::{Device, Kind, Tensor};

/// Below this size, synchronizing a side stream costs more than the copy.
const SIDE_STREAM_MIN_BYTES: usize = 1 << 20;

/// The device's model name, such as `NVIDIA H100 80GB HBM3`. `CPU` or `MPS` for those devices.
pub fn name(device: Device) -> Result<String> {
    match device {
        Device::Cuda(index) => crate::cuda::query_gpu_name(index),
        other => Ok(format!("{other:?}").to_uppercase()),
    }
}

/// As `torch.cuda.set_device`, for the calling thread. Without it, CUDA creates a context on GPU 0
/// in every process. A no-op for other device types.
pub fn set_current(device: Device) -> Result<()> {
    match device {
        Device::Cuda(index) => ffi::set_current_gpu(index).strip_trace(),
        _ => Ok(()),
    }
}

/// Restores the thread's autocast settings on drop.
#[must_use]
pub struct Autocast(ffi::AutocastState, PhantomData<*const ()>);

/// As `torch.autocast`: this thread's ops on `device` run in half precision where that is safe,
/// in float16 if `kind` is [`Kind::Half`] and otherwise in bfloat16. `None` disables autocast.
///
/// Casts of weights are not cached, because an optimizer may change them while autocast is enabled.
pub fn autocast(device: Device, kind: Option<Kind>) -> Autocast {
    // The enum values of libtorch's `DeviceType` and `ScalarType`.
    let device_type = match device {
        Device::Cuda(_) => 1,
        Device::Mps => 13,
        _ => 0,
    };
    let scalar_type = if kind == Some(Kind::Half) { 5 } else { bf16::SCALAR_TYPE };
    let mut state = ffi::AutocastState {
        device_type,
        enabled: kind.is_some(),
        scalar_type,
        cache_enabled: false,
    };
    ffi::swap_autocast(&mut state);
    Autocast(state, PhantomData)
}

impl Drop for Autocast {
    fn drop(&mut self) {
        ffi::swap_autocast(&mut self.0);
    }
}

/// As `torch.use_deterministic_algorithms`, for the whole process. When enabled, an op that has no
/// deterministic kernel fails with an error that names it.
pub fn set_deterministic(enabled: bool) {
    ffi::set_deterministic(enabled);
}

/// Each tensor's 2-norm, in at least single precision. On a GPU this uses fused kernels.
pub fn norms(tensors: &[Tensor]) -> Result<Tensor> {
    ensure!(!tensors.is_empty(), "`norms`: `tensors` is empty");
    // SAFETY: the tensors outlive the call, and the shim returns a new tensor.
    let norms = unsafe {
        take_tensor(ffi::compute_norms(&to_tensor_ptrs(&Vec::from_iter(tensors))).strip_trace()?)
    };
    norms.context("`_foreach_norm` returned an undefined tensor")
}

/// Multiplies each tensor in place by the 0-dimensional tensor `factor`.
pub fn scale_all(tensors: &[Tensor], factor: &Tensor) -> Result<()> {
    // SAFETY: the tensors outlive the call.
    unsafe { ffi::scale_all(&to_tensor_ptrs(&Vec::from_iter(tensors)), as_native(factor)) }
        .strip_trace()
}

/// The tensor on `device`. A copy from the CPU to a GPU is asynchronous, through pinned memory.
/// A large copy runs on a side stream and overlaps queued kernels.
pub fn upload(tensor: &Tensor, device: Device) -> Result<Tensor> {
    let (Device::Cpu, Device::Cuda(index), false) = (tensor.device(), device, tensor.is_sparse())
    else {
        return tensor.f_to_device(device).strip_trace();
    };
    let use_side_stream =
        tensor.numel() * tensor.f_kind()?.elt_size_in_bytes() >= SIDE_STREAM_MIN_BYTES;
    // `pin_memory` uses `copy_`, which rejects overlapping elements.
    let dense = if tensor.stride().contains(&0) { &tensor.f_contiguous()? } else { tensor };
    // SAFETY: the shim returns a new tensor.
    unsafe { take_tensor(ffi::upload(as_native(dense), index, use_side_stream).strip_trace()?) }
        .context("the host-to-device copy returned an undefined tensor")
}

/// A captured sequence of GPU kernels that is replayed with one launch.
pub struct CudaGraph(cxx::UniquePtr<ffi::Graph>);

impl CudaGraph {
    /// Captures the kernels that `body` enqueues, without running them. `body` must not synchronize
    /// with the GPU, and its input tensors must keep their addresses while the graph is replayed.
    pub fn capture<R>(device: usize, body: impl FnOnce() -> Result<R>) -> Result<(Self, R)> {
        let mut graph = ffi::begin_capture(device).strip_trace()?;
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
        let end_result = graph.pin_mut().end_capture().strip_trace();
        let value = result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        end_result.map(|()| (Self(graph), value))
    }

    /// Enqueues the captured kernels. Random ops draw new values from the device's generator.
    pub fn replay(&mut self) -> Result<()> {
        self.0.pin_mut().replay().strip_trace()
    }
}
