//! Fused optimizer steps, which make one pass over each parameter.
//!
//! The lists of a call are indexed by parameter, and may mix devices, dtypes and memory layouts.
//! Optimizer state must have its parameter's layout, as created by `zeros_like`.

use crate::error::StripTrace;
use crate::ffi;
pub use crate::ffi::{AdamStep, SgdStep};
use crate::kernels::{THREADS, get_isa};
use crate::raw::{Memory, as_native, to_tensor_ptrs};
use anyhow::{Result, bail, ensure};
use fulmen_kernels::adam;
use tch::{Device, Kind, Tensor};

/// One step of Adam or AdamW, equivalent to `torch.optim` with `fused=True`.
///
/// `steps` holds each parameter's step count, including this step. `max_exp_avg_sqs` is empty
/// except for AMSGrad.
pub fn fused_adam(
    params: &[&Tensor],
    grads: &[&Tensor],
    exp_avgs: &[&Tensor],
    exp_avg_sqs: &[&Tensor],
    max_exp_avg_sqs: &[&Tensor],
    steps: &[u64],
    settings: &AdamStep,
) -> Result<()> {
    let amsgrad = !max_exp_avg_sqs.is_empty();
    let lengths = [grads.len(), exp_avgs.len(), exp_avg_sqs.len(), steps.len()];
    check_lengths(params, lengths.into_iter().chain(amsgrad.then_some(max_exp_avg_sqs.len())))?;
    let (mut custom_slices, mut fallback_indices) = (Vec::with_capacity(params.len()), Vec::new());
    for i in 0..params.len() {
        let slices =
            || get_adam_slices([params[i], grads[i], exp_avgs[i], exp_avg_sqs[i]], steps[i]);
        match (!amsgrad && get_isa().is_some()).then(slices).flatten() {
            Some(slices) => custom_slices.push(slices),
            None => fallback_indices.push(i),
        }
    }
    let AdamStep { lr, beta1, beta2, eps, weight_decay, decoupled, maximize } = *settings;
    let kernel_options = adam::Options { lr, beta1, beta2, eps, weight_decay, decoupled, maximize };
    adam::apply_step(THREADS, custom_slices, &kernel_options);
    let lists = [exp_avgs, exp_avg_sqs, max_exp_avg_sqs];
    for group in group_by_device_and_kind(params, fallback_indices) {
        let _no_grad = tch::no_grad_guard();
        let grads = match_gradient_layouts(&group, params, grads, &lists)?;
        let options = (Kind::Float, params[group[0]].device());
        // Equal step counts share a tensor, because creating one launches a GPU kernel.
        let mut counts = Vec::with_capacity(group.len());
        for equal in group.chunk_by(|&i, &j| steps[i] == steps[j]) {
            let count = Tensor::f_full([0; 0], steps[equal[0]] as f64, options).strip_trace()?;
            counts.extend(equal.iter().map(|_| count.shallow_clone()));
        }
        let [exp_avgs, exp_avg_sqs, maxima] = lists.map(|list| select_pointers(&group, list));
        // SAFETY: the tensors outlive the call, and those of a parameter have its layout.
        unsafe {
            let (params, grads, counts) =
                (select_pointers(&group, params), to_pointers(&grads), to_pointers(&counts));
            ffi::fused_adam(&params, &grads, &exp_avgs, &exp_avg_sqs, &maxima, &counts, settings)
        }
        .strip_trace()?;
    }
    bump_versions(params)
}

/// The slices of a parameter, its gradient and its moments, if all are f32 with the same layout.
fn get_adam_slices<'a>(tensors: [&'a Tensor; 4], step: u64) -> Option<adam::ParamSlices<'a>> {
    let [param, grad, exp_avg, exp_avg_sq] = tensors.map(Memory::from_tensor);
    let all @ [param, grad, exp_avg, exp_avg_sq] = [param?, grad?, exp_avg?, exp_avg_sq?];
    let is_same_layout =
        all.iter().all(|m| m.sizes() == param.sizes() && m.strides() == param.strides());
    let are_distinct = (1..4).all(|i| all[..i].iter().all(|m| m.layout.data != all[i].layout.data));
    if !is_same_layout || !are_distinct {
        return None;
    }
    // SAFETY: the four tensors are distinct, and this thread does not access them during the step.
    let [param, exp_avg, exp_avg_sq] =
        [param, exp_avg, exp_avg_sq].map(|m| unsafe { m.floats_mut() });
    Some(adam::ParamSlices {
        param: param?,
        grad: grad.floats()?,
        exp_avg: exp_avg?,
        exp_avg_sq: exp_avg_sq?,
        step,
    })
}

/// One step of SGD, equivalent to `torch.optim` with `fused=True`.
///
/// `momentum_buffers` is empty if the momentum is zero.
pub fn fused_sgd(
    params: &[&Tensor],
    grads: &[&Tensor],
    momentum_buffers: &[&Tensor],
    settings: &SgdStep,
) -> Result<()> {
    let buffers = if settings.momentum == 0.0 { None } else { Some(momentum_buffers) };
    check_lengths(params, [grads.len()].into_iter().chain(buffers.map(<[_]>::len)))?;
    let buffers = buffers.unwrap_or_default();
    let _no_grad = tch::no_grad_guard();
    for group in group_by_device_and_kind(params, 0..params.len()) {
        let grads = match_gradient_layouts(&group, params, grads, &[buffers])?;
        let first = params[group[0]];
        if first.device() == Device::Cpu && matches!(first.kind(), Kind::Half | Kind::BFloat16) {
            for (&i, grad) in group.iter().zip(&grads) {
                run_sgd_in_f32(params[i], grad, buffers.get(i).copied(), settings)?;
            }
            continue;
        }
        // SAFETY: the tensors outlive the call, and those of a parameter have its layout.
        unsafe {
            ffi::fused_sgd(
                &select_pointers(&group, params),
                &to_pointers(&grads),
                &select_pointers(&group, buffers),
                settings,
            )
        }
        .strip_trace()?;
    }
    bump_versions(params)
}

/// Older libtorch's CPU kernel skips most half-precision weights (PyTorch issue 191763).
fn run_sgd_in_f32(
    param: &Tensor,
    grad: &Tensor,
    buffer: Option<&Tensor>,
    settings: &SgdStep,
) -> Result<()> {
    let targets = Vec::from_iter([param].into_iter().chain(buffer));
    let to_f32 = |tensor: &Tensor| tensor.f_to_kind(Kind::Float).strip_trace();
    let f32_copies = targets.iter().copied().map(to_f32).collect::<Result<Vec<_>>>()?;
    fused_sgd(&[&f32_copies[0]], &[&to_f32(grad)?], &Vec::from_iter(&f32_copies[1..]), settings)?;
    targets
        .iter()
        .zip(&f32_copies)
        .try_for_each(|(old, new)| old.shallow_clone().f_copy_(new).strip_trace())
}

fn check_lengths(params: &[&Tensor], mut lengths: impl Iterator<Item = usize>) -> Result<()> {
    let expected = params.len();
    if let Some(length) = lengths.find(|&length| length != expected) {
        bail!("expected one entry per parameter ({expected}) in each list, got {length}");
    }
    Ok(())
}

/// Groups `indices` by device and dtype, because libtorch's kernels accept one of each per call.
fn group_by_device_and_kind(
    params: &[&Tensor],
    indices: impl IntoIterator<Item = usize>,
) -> Vec<Vec<usize>> {
    let key = |i: usize| (params[i].device(), params[i].f_kind().ok());
    let mut groups: Vec<Vec<usize>> = Vec::new();
    for i in indices {
        match groups.iter_mut().find(|group| key(group[0]) == key(i)) {
            Some(group) => group.push(i),
            None => groups.push(vec![i]),
        }
    }
    groups
}

/// Returns the group's gradients in their parameters' layout, and validates the layout of `states`:
/// libtorch's kernels treat all tensors as flat memory without checks.
fn match_gradient_layouts(
    group: &[usize],
    params: &[&Tensor],
    grads: &[&Tensor],
    states: &[&[&Tensor]],
) -> Result<Vec<Tensor>> {
    let match_layout = |&i: &usize| {
        let (param, grad) = (params[i], grads[i]);
        ensure!(
            !grad.is_sparse(),
            "sparse gradients are not supported (parameter shape {:?})",
            param.size()
        );
        let mut like_param = param.f_empty_like().strip_trace()?;
        ensure!(
            has_same_layout(param, &like_param),
            "a parameter of shape {:?} is not dense in memory: call `contiguous()` on it",
            param.size()
        );
        ensure!(
            states.iter().filter_map(|list| list.get(i)).all(|state| has_same_layout(param, state)),
            "optimizer state does not match the shape, dtype, device or layout of parameter {param:?}"
        );
        if has_same_layout(param, grad) {
            return Ok(grad.shallow_clone());
        }
        let (expected, actual) = (param.size(), grad.size());
        ensure!(
            expected == actual,
            "a parameter of shape {expected:?} has a gradient of shape {actual:?}"
        );
        like_param.f_copy_(grad).strip_trace()?;
        Ok(like_param)
    };
    group.iter().map(match_layout).collect()
}

fn has_same_layout(a: &Tensor, b: &Tensor) -> bool {
    let describe = |t: &Tensor| {
        // The stride of a dimension of size 1 has no effect.
        let steps =
            t.size().into_iter().zip(t.stride()).map(|(n, s)| (n, if n > 1 { s } else { 0 }));
        (steps.collect::<Vec<_>>(), t.f_kind().ok(), t.device())
    };
    describe(a) == describe(b)
}

/// Returns the entries of `list` at the indices in `group`, or none if `list` is empty.
fn select_pointers(group: &[usize], list: &[&Tensor]) -> Vec<ffi::TensorPtr> {
    to_tensor_ptrs(&group.iter().filter_map(|&i| list.get(i).copied()).collect::<Vec<_>>())
}

fn to_pointers(tensors: &[Tensor]) -> Vec<ffi::TensorPtr> {
    to_tensor_ptrs(&tensors.iter().collect::<Vec<_>>())
}

/// Makes autograd reject a backward pass through a graph that saved the previous values.
fn bump_versions(params: &[&Tensor]) -> Result<()> {
    params.iter().try_for_each(|param| ffi::bump_version(as_native(param)).strip_trace())
}
