//! Tensor operations that dispatch to `fulmen-kernels`, or to libtorch where it is at least as
//! fast.
//!
//! Each matches the named PyTorch function in values, memory layout, errors, and first and second
//! derivatives, up to rounding. The custom kernels run for f32 and bfloat16 on x86-64 with AVX2 or
//! AVX-512, outside tracing, if `fulmen-kernels` is compiled with optimisation.

mod activation;
mod attention;
mod bfloat16;
mod conv;
mod embedding;
mod layer_norm;
mod linear;
mod loss;
#[cfg(test)]
mod tests;

pub use activation::{gelu, relu};
pub use attention::{causal_attention, causal_self_attention};
pub use conv::{WindowOptions, conv2d, conv2d_relu_max_pool2d, max_pool2d};
pub use embedding::embedding;
pub use layer_norm::layer_norm;
pub use linear::linear;
pub use loss::cross_entropy;

use crate::error::StripTrace;
use crate::kernels::get_isa;
use crate::raw::Memory;
use crate::{SharedTensor, ffi};
use anyhow::{Result, ensure};
use fulmen_kernels::elementwise;
use tch::Tensor;

/// Returns the result of `plan` if the custom kernels are enabled on this thread.
fn plan_kernel<T>(plan: impl FnOnce() -> Option<T>) -> Option<T> {
    get_isa().filter(|_| !ffi::modes().intercepted).and_then(|_| plan())
}

/// [`plan_kernel`] for an op that autocast would run in lower precision.
fn plan_f32_kernel<T>(plan: impl FnOnce() -> Option<T>) -> Option<T> {
    plan_kernel(|| if ffi::modes().autocast { None } else { plan() })
}

/// Whether no element is NaN or infinite.
pub fn all_finite(tensor: &Tensor) -> Result<bool> {
    if let Some(values) = Memory::from_tensor(tensor).and_then(|memory| memory.floats()) {
        // This only selects the instruction set: the kernel's scalar fallback is also fast.
        get_isa();
        return Ok(elementwise::all_finite(values));
    }
    let all = tensor.f_isfinite().and_then(|finite| finite.f_all()?.f_int64_value(&[]));
    Ok(all.strip_trace()? != 0)
}

/// The value of a tensor that has one element.
pub fn item(tensor: &Tensor) -> Result<f64> {
    if let Some(&[value]) = Memory::from_tensor(tensor).and_then(|memory| memory.floats()) {
        return Ok(value.into());
    }
    ensure!(tensor.defined(), "expected a scalar, got an undefined tensor");
    let size = tensor.size();
    ensure!(tensor.numel() == 1, "expected a scalar, got a tensor of shape {size:?}");
    tensor.f_double_value(&vec![0; size.len()]).strip_trace()
}

/// A new tensor with the given rows of `tensor`, copied on the calling thread.
pub fn gather_rows(tensor: &SharedTensor, rows: &[usize]) -> Result<Tensor> {
    tensor.gather_rows(rows)
}
