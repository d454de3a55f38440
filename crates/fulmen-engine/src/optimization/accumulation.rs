//! Accumulates the weighted gradients of the batches of one window.

use super::{TrainContext, TrainingAdapter};
use crate::api::{Arguments, Loss};
use crate::backend::{BackwardPass, Strategy, Tensor};
use crate::checkpoint::Level;
use crate::metrics::{DeferredRead, StepPosition};
use anyhow::{Context as _, Result, ensure};
use fulmen_state::TensorOps;
use std::ops::Range;

/// The batches of one optimizer step.
#[derive(Default)]
pub(crate) struct Window {
    pub batch_count: u64,
    pub(super) size: u64,
    /// The running batch is the last of the window.
    pub is_closing: bool,
    /// The expected total weight. Dividing by it in the backward pass keeps gradients in range, and
    /// gives the bits of `loss / n` if the batches have equal weights.
    expected_weight: Option<f64>,
    /// A float16 gradient has overflowed.
    pub(super) has_overflowed: bool,
}

impl<B: TrainingAdapter> TrainContext<B> {
    /// Adds a batch to the window, and decides whether it is the last.
    pub(crate) fn add_batch_to_window(&mut self, task: &mut B::Task) -> Result<()> {
        if self.window.batch_count == 0 {
            self.step_metric_schedulers(task)?;
            let schedule = &self.cx.options.accumulate_grad_batches;
            let size = self.cx.progress.accumulation;
            self.window.size = size.unwrap_or_else(|| schedule.get_window_size(self.cx.epoch()));
        }
        self.window.batch_count += 1;
        let progress = &self.cx.progress;
        // If an index loop splits the last batch of the epoch, its last part is not known in advance.
        let is_split = progress.index_loops.last().is_some_and(|inner| inner.level == Level::Batch);
        let ends_epoch = progress.loader_exhausted && progress.batch_tick.is_some() && !is_split;
        self.window.is_closing = self.window.batch_count >= self.window.size || ends_epoch;
        Ok(())
    }

    /// Accumulates `loss` for the optimizers at `indices`, and steps them if the window closes.
    /// With `has_gradients`, a graph replay has already run the backward pass.
    pub(crate) fn optimize_loss(
        &mut self,
        task: &mut B::Task,
        indices: Range<usize>,
        loss: &Loss<B>,
        has_gradients: bool,
    ) -> Result<()> {
        self.cx.position.call_index += 1;
        if !self.cx.output.is_empty() {
            // The output may share storage with a parameter that is about to change.
            self.cx.output = self.cx.output.deep_copy();
        }
        let weight = loss.weight.or(self.cx.position.batch_size).unwrap_or(1.0);
        ensure!(
            weight >= 0.0 && weight.is_finite(),
            "the loss's `weight` must be 0 or more, got {weight}"
        );
        if weight > 0.0 {
            if let Some(observer) = &mut self.hooks.observer {
                observer.flush(task, &mut self.cx)?;
            }
            self.check_loss(&loss.value)?;
            let shared = self.cx.optimizers.find_shared_parameters()?;
            let divisor = self.add_weight(indices.clone(), weight);
            if !has_gradients {
                let is_exclusive = indices.len() == 1 && shared.is_empty();
                let is_final = is_exclusive && self.can_reduce_during_backward();
                self.run_backward(task, indices.clone(), loss, [weight, divisor], is_final)?;
            }
            self.cx.optimizers.stash_shared_gradients(indices.clone(), &shared)?;
        }
        if self.window.is_closing {
            indices.into_iter().try_for_each(|index| self.step_optimizer(task, index))?;
        }
        Ok(())
    }

    /// Adds `weight` to the optimizers' totals, and returns the divisor for the gradients.
    fn add_weight(&mut self, indices: Range<usize>, weight: f64) -> f64 {
        let (window, entries) = (&mut self.window, &mut self.cx.optimizers.entries[indices]);
        let is_only_loss =
            window.is_closing && entries.iter().all(|entry| entry.accumulated.is_none());
        let divisor = match is_only_loss {
            true => weight,
            false => *window.expected_weight.get_or_insert(weight * window.size as f64),
        };
        for entry in entries {
            let total = entry.accumulated.map_or(0.0, |(total, _)| total) + weight;
            entry.accumulated = Some((total, divisor));
        }
        divisor
    }

    fn run_backward(
        &mut self,
        task: &mut B::Task,
        indices: Range<usize>,
        loss: &Loss<B>,
        [weight, divisor]: [f64; 2],
        is_final: bool,
    ) -> Result<()> {
        let loss_scale = self.cx.loss_scale().unwrap_or(1.0);
        self.cx.strategy.prepare_backward(divisor);
        let pass = BackwardPass {
            loss: &loss.value,
            scale: weight / divisor * loss_scale,
            parameters: self.cx.optimizers.list_parameters(indices)?,
            retain_graph: loss.retain_graph,
            final_factor: is_final.then_some(divisor / loss_scale),
        };
        self.dispatch_all(B::HOOK_ORDER.backward, task, Arguments::Backward(&pass))
    }

    pub(super) fn get_step_position(&self) -> StepPosition {
        let cx = &self.cx;
        StepPosition { step: cx.global_step() + 1, epoch: cx.epoch(), batch: cx.batch_idx() }
    }

    fn check_loss(&mut self, loss: &Tensor<B>) -> Result<()> {
        let format_shape_error = || {
            let shape = B::get_shape(loss);
            format!("the loss has shape {shape:?}, not one element: reduce it with `mean`")
        };
        let position = self.get_step_position();
        if !self.cx.backend.is_asynchronous() || B::is_on_host(loss) {
            return position.check_loss(B::read_scalar(loss).with_context(format_shape_error)?);
        }
        ensure!(B::get_shape(loss).iter().all(|size| *size == 1), format_shape_error());
        self.cx.metrics.deferred.queue.push(DeferredRead::Loss(B::Tensors::detach(loss), position));
        Ok(())
    }

    /// Applies the remaining gradients, steps the per-step schedulers, and counts the step.
    pub(crate) fn close_window(&mut self, task: &mut B::Task) -> Result<()> {
        if self.cx.channel.is_distributed() {
            self.finish_window_on_all_ranks(task)?;
        }
        for index in self.cx.optimizers.indices() {
            self.step_local_optimizer(task, index)?;
            self.step_update_schedulers(task, index)?;
        }
        let has_overflowed = std::mem::take(&mut self.window).has_overflowed;
        self.cx.progress.global_step += 1;
        if self.cx.loss_scale().is_some() {
            let step = self.cx.global_step();
            self.cx.progress.loss_scale.update(has_overflowed, step)?;
        }
        Ok(())
    }
}
