//! Operations on the gradients of an optimizer's parameters. Parameters without a gradient are
//! skipped.

use anyhow::Result;
use fulmen_sys::{device, ops};
use tch::{Device, Tensor};

use super::Optimizer;
use crate::Param;
use crate::options::check_non_negative;

fn iter_params(optimizer: &dyn Optimizer) -> impl Iterator<Item = &Param> {
    optimizer.groups().iter().flat_map(|group| &group.params)
}

fn iter_gradients(optimizer: &dyn Optimizer) -> impl Iterator<Item = Tensor> {
    iter_params(optimizer).filter_map(Param::grad)
}

/// Returns the parameters that have a gradient, and the L2 norm of each gradient, on their device.
pub fn norm_of_each(optimizer: &dyn Optimizer) -> Result<Option<(Vec<Param>, Tensor)>> {
    let _no_grad = tch::no_grad_guard();
    let pairs = iter_params(optimizer).filter_map(|param| Some((param.clone(), param.grad()?)));
    let (params, grads): (Vec<_>, Vec<_>) = pairs.unzip();
    Ok(if grads.is_empty() { None } else { Some((params, device::norms(&grads)?)) })
}

/// Returns the total L2 norm of the gradients, on their device, or `None` if there are none.
pub fn norm(optimizer: &dyn Optimizer) -> Result<Option<Tensor>> {
    Ok(norm_of_each(optimizer)?.map(|(_, norms)| norms.f_norm()).transpose()?)
}

/// Scales the gradients down so that their [`norm`] is at most `max`, as `clip_grad_norm_` does.
pub fn clip_by_norm(optimizer: &dyn Optimizer, max: f64) -> Result<()> {
    check_non_negative("max", max)?;
    let _no_grad = tch::no_grad_guard();
    let Some(norm) = norm(optimizer)? else { return Ok(()) };
    let factor = ((norm + 1e-6).f_reciprocal()? * max).f_clamp_max(1.0)?;
    // On the CPU, reading `factor` needs no device sync, and a factor of 1 skips a pass over the
    // gradients.
    if factor.device() == Device::Cpu && ops::item(&factor)? == 1.0 {
        return Ok(());
    }
    device::scale_all(&Vec::from_iter(iter_gradients(optimizer)), &factor)
}

/// Clamps each element to between `-max` and `max`, as `clip_grad_value_` does.
pub fn clip_by_value(optimizer: &dyn Optimizer, max: f64) -> Result<()> {
    check_non_negative("max", max)?;
    let _no_grad = tch::no_grad_guard();
    Ok(iter_gradients(optimizer).try_for_each(|mut grad| grad.f_clamp_(-max, max).map(drop))?)
}

/// Multiplies the gradients by `factor`.
pub fn scale(optimizer: &dyn Optimizer, factor: f64) -> Result<()> {
    let _no_grad = tch::no_grad_guard();
    Ok(iter_gradients(optimizer).try_for_each(|mut grad| grad.f_mul_scalar_(factor).map(drop))?)
}

/// The first parameter whose gradient has a NaN or an infinity.
pub fn first_non_finite(optimizer: &dyn Optimizer) -> Result<Option<Param>> {
    for param in iter_params(optimizer) {
        if let Some(grad) = param.grad()
            && !ops::all_finite(&grad)?
        {
            return Ok(Some(param.clone()));
        }
    }
    Ok(None)
}
