//! bfloat16 on the CPU, under autocast or as the tensors' dtype.
//!
//! Without AMX, the custom f32 kernels plus two conversions are faster than libtorch's bfloat16
//! kernels. Both accumulate in f32 and round the result.

use super::plan_kernel;
use crate::autograd::node::Inputs;
use crate::device::autocast;
use crate::error::StripTrace;
use crate::ffi;
use crate::kernels::get_isa;
use crate::raw::{Element, Memory};
use anyhow::Result;
use fulmen_kernels::{Isa, bfloat16::bf16};
use tch::{Device, Kind, Tensor};

fn has_type<T: Element>(tensor: &Tensor) -> bool {
    Memory::from_tensor(tensor).is_some_and(|memory| memory.layout.scalar_type == T::SCALAR_TYPE)
}

/// Whether `tensor` is bfloat16 and the custom kernels are enabled for that dtype.
pub fn is_custom_bf16(tensor: &Tensor) -> bool {
    has_type::<bf16>(tensor) && are_kernels_enabled()
}

/// Whether an autocast-eligible op computes in bfloat16 on `operands` and may use the custom
/// kernels.
pub fn computes_in_bf16(operands: Inputs) -> bool {
    let modes = ffi::modes();
    let is_valid = |tensor| has_type::<bf16>(tensor) || modes.autocast && has_type::<f32>(tensor);
    modes.autocast == modes.to_bfloat16
        && operands.into_iter().flatten().all(is_valid)
        && are_kernels_enabled()
}

fn are_kernels_enabled() -> bool {
    plan_kernel(get_isa).is_some_and(|isa| !isa.has_amx())
}

/// Whether libtorch emulates bfloat16 GEMM, which is about 10 times slower than f32.
pub fn is_emulated() -> bool {
    !get_isa().is_some_and(Isa::has_bf16)
}

pub fn cast_tensor(tensor: &Tensor, kind: Kind) -> Result<Tensor> {
    tensor.f_to_kind(kind).strip_trace()
}

/// Casts `operands` and `bias` to `kind`, and runs `op` with autocast disabled.
pub fn run_with_kind<const N: usize>(
    kind: Kind,
    operands: [&Tensor; N],
    bias: Option<&Tensor>,
    op: impl FnOnce([&Tensor; N], Option<&Tensor>) -> Result<Tensor>,
) -> Result<Tensor> {
    let _autocast_disabled = autocast(Device::Cpu, None);
    let all = operands.into_iter().chain(bias).map(|tensor| cast_tensor(tensor, kind));
    let all = all.collect::<Result<Vec<_>>>()?;
    op(std::array::from_fn(|i| &all[i]), all.get(N))
}

/// Runs `op` in f32, and rounds its result.
pub fn run_in_f32<const N: usize>(
    operands: [&Tensor; N],
    bias: Option<&Tensor>,
    op: impl FnOnce([&Tensor; N], Option<&Tensor>) -> Result<Tensor>,
) -> Result<Tensor> {
    cast_tensor(&run_with_kind(Kind::Float, operands, bias, op)?, Kind::BFloat16)
}

/// [`run_in_f32`] on operands that are first rounded to bfloat16, as autocast does.
pub fn run_rounded_in_f32<const N: usize>(
    operands: [&Tensor; N],
    bias: Option<&Tensor>,
    op: impl FnOnce([&Tensor; N], Option<&Tensor>) -> Result<Tensor>,
) -> Result<Tensor> {
    run_with_kind(Kind::BFloat16, operands, bias, |rounded, bias| run_in_f32(rounded, bias, op))
}
