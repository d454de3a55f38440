//! Backward passes, gradient access, and hooks on the gradients at a module's boundary.

pub(crate) mod node;
mod watch;

pub use watch::{GradientWatch, watch};

use crate::error::StripTrace;
use crate::ffi;
use crate::raw::{self, Memory, UninitF32, as_native};
use anyhow::{Result, ensure};
use tch::Tensor;

/// Accumulates `scale` times the gradient of `loss` into each of `inputs` that requires a gradient.
/// Gradients of other tensors are neither computed nor modified.
pub fn backward(loss: &Tensor, scale: f64, inputs: &[&Tensor], retain_graph: bool) -> Result<()> {
    let root_grad = match Memory::from_f32_tensor(loss) {
        Some(memory) if memory.layout.numel == 1 => {
            let mut root_grad = UninitF32::new(memory.sizes())?;
            root_grad.values().fill(scale as f32);
            root_grad.finish()
        }
        _ => {
            ensure!(loss.defined(), "the loss is an undefined tensor");
            let size = loss.size();
            ensure!(loss.numel() == 1, "the loss must be a scalar, got shape {size:?}");
            loss.f_full_like(scale).strip_trace()?
        }
    };
    // SAFETY: the inputs outlive the call.
    unsafe {
        ffi::backward(
            as_native(loss),
            as_native(&root_grad),
            &raw::to_tensor_ptrs(inputs),
            retain_graph,
        )
    }
    .strip_trace()
}

/// The gradient that has been accumulated in `tensor`, sharing its memory.
pub fn grad(tensor: &Tensor) -> Option<Tensor> {
    // SAFETY: the shim returns null or a new tensor.
    unsafe { raw::take_tensor(ffi::grad(as_native(tensor)).ok()?) }
}

/// Replaces or removes the gradient of `tensor`. It has no effect on an undefined tensor.
pub fn set_grad(tensor: &Tensor, grad: Option<&Tensor>) {
    if tensor.defined() {
        // SAFETY: the pointer is null or valid. The call fails only if allocation fails.
        let _ = unsafe { ffi::set_grad(as_native(tensor), raw::to_tensor_ptr(grad).tensor) };
    }
}

/// The sequence number of the next autograd node that this thread creates.
pub fn sequence_nr() -> u64 {
    ffi::next_sequence_nr()
}
