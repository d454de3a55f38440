//! The default implementations of hooks. A task that overrides one can still call it.

use super::backend::GroupStrategy;
use super::hooks::signature_types::*;
use crate::nn::optim::gradients;
use anyhow::{Context as _, anyhow, bail};
use fulmen_engine::options::ClipAlgorithm;
use std::any::Any;

/// Accumulates the loss's gradients into the parameters of `pass`.
pub fn backward(pass: &Backward, cx: &mut Context) -> Result<()> {
    let GroupStrategy { inner, group } = &mut cx.0.strategy;
    inner.backward(pass, group)
}

/// Clips according to `gradient_clip_val` and `gradient_clip_algorithm`.
pub fn configure_gradient_clipping(optimizer: &mut dyn Optimizer, cx: &mut Context) -> Result<()> {
    let Some(max) = cx.options().gradient_clip_val.filter(|max| *max > 0.0) else { return Ok(()) };
    if cx.options().gradient_clip_algorithm == ClipAlgorithm::Value {
        return gradients::clip_by_value(optimizer, max);
    }
    let GroupStrategy { inner, group } = &mut cx.0.strategy;
    inner.clip_by_norm(optimizer, max, group)
}

/// Steps the optimizer.
pub fn optimizer_step(optimizer: &mut dyn Optimizer, cx: &mut Context) -> Result<()> {
    cx.0.strategy.inner.optimizer_step(optimizer)
}

/// Clears the optimizer's gradients.
pub fn optimizer_zero_grad(optimizer: &mut dyn Optimizer, cx: &mut Context) -> Result<()> {
    cx.0.strategy.inner.optimizer_zero_grad(optimizer)
}

/// Steps the scheduler.
pub fn lr_scheduler_step(
    scheduler: &mut dyn Scheduler,
    optimizer: &mut dyn Optimizer,
    metric: Option<f64>,
    _: &mut Context,
) -> Result<()> {
    scheduler.step(optimizer, metric)
}

/// Moves each of the batch's tensors to the run's device.
pub fn transfer_batch_to_device(batch: &mut dyn Batch, cx: &mut Context) -> Result<()> {
    batch.move_to(cx.device())
}

/// Passes the batch's first tensors to the task's `forward`.
pub fn predict_step<P: Any>(task: &dyn Module, batch: &dyn Batch) -> Result<P> {
    let arity = task.forward_arity().context(NO_PREDICT_STEP)?;
    let mut inputs = Vec::new();
    batch.visit("", &mut |_, tensor| inputs.push(tensor));
    let Some(inputs) = inputs.get(..arity) else {
        bail!(
            "`forward` takes {arity} tensors and the batch has {}: add a `predict_step`",
            inputs.len()
        );
    };
    let output: Box<dyn Any> = Box::new(task.forward_tensors(inputs)?);
    let prediction = output.downcast();
    Ok(*prediction
        .map_err(|_| anyhow!("a `Prediction` that is not a tensor needs a `predict_step`"))?)
}

pub(crate) const NO_PREDICT_STEP: &str = "`predict` needs a `predict_step`, or a `forward` from \
    tensors to a tensor that is marked `#[fulmen::forward]`";

pub(crate) fn keep_batch(_: &mut dyn Batch, _: &mut Context) -> Result<()> {
    Ok(())
}

pub(crate) fn create_no_loaders(_: &mut Context) -> Result<Loaders> {
    Ok(Loaders::none())
}

pub(crate) fn report_missing_step<T>(step: Hook) -> Result<T> {
    bail!("the task has no `{step}`: add one to its `impl Task`")
}
