//! One optimizer step, with its hooks and its check for non-finite gradients.

use super::{TrainContext, TrainingAdapter};
use crate::api::{Arguments, Context};
use crate::backend::Optimizer;
use crate::metrics::DeferredRead;
use anyhow::Result;

impl<B: TrainingAdapter> TrainContext<B> {
    pub(super) fn step_optimizer(&mut self, task: &mut B::Task, index: usize) -> Result<()> {
        match self.cx.channel.is_distributed() {
            true => self.step_optimizer_on_all_ranks(task, index),
            false => self.step_local_optimizer(task, index),
        }
    }

    /// Steps the optimizer at `index`, if it has accumulated gradients.
    pub(super) fn step_local_optimizer(&mut self, task: &mut B::Task, index: usize) -> Result<()> {
        let Some((weight, divisor)) = self.cx.optimizers.take_accumulated(index) else {
            return Ok(());
        };
        let factor = divisor / weight / self.cx.loss_scale().unwrap_or(1.0);
        self.apply_update(task, index, |_, optimizer| match factor == 1.0 {
            true => Ok(()),
            false => optimizer.scale_gradients(factor),
        })
    }

    /// Runs the hooks of an update, after `normalize` has made the gradients those of the mean loss.
    pub(super) fn apply_update(
        &mut self,
        task: &mut B::Task,
        index: usize,
        normalize: impl FnOnce(&mut Context<B>, &mut B::Optimizer) -> Result<()>,
    ) -> Result<()> {
        let order = B::HOOK_ORDER;
        self.with_optimizer(index, |this, optimizer| {
            normalize(&mut this.cx, optimizer)?;
            this.dispatch_all(order.before_step, task, Arguments::Optimizer(optimizer))?;
            // After those hooks, which may repair gradients, and before clipping, which may hide a NaN.
            if this.check_gradients(task, optimizer)? {
                this.dispatch_all(order.step, task, Arguments::Optimizer(optimizer))?;
                this.cx.optimizers.entries[index].has_stepped = true;
            }
            this.dispatch_all(order.after_step, task, Arguments::Optimizer(optimizer))
        })
    }

    /// Returns false for an overflow under loss scaling. Otherwise a non-finite gradient is an error.
    fn check_gradients(&mut self, task: &B::Task, optimizer: &B::Optimizer) -> Result<bool> {
        if self.cx.loss_scale().is_some() {
            let is_finite = optimizer.has_finite_gradient_norm()?;
            self.window.has_overflowed |= !is_finite;
            return Ok(is_finite);
        }
        let position = self.get_step_position();
        if !self.cx.backend.is_asynchronous() {
            if let Some(parameter) = optimizer.find_non_finite_gradient()? {
                return Err(position.create_gradient_error::<B>(&parameter, task));
            }
        } else if let Some((parameters, norms)) = optimizer.compute_gradient_norms()? {
            let read = DeferredRead::GradientNorms(norms, parameters, position);
            self.cx.metrics.deferred.queue.push(read);
        }
        Ok(true)
    }

    /// Moves an optimizer out of the context during `body`, so that a hook can borrow both.
    pub(super) fn with_optimizer(
        &mut self,
        index: usize,
        body: impl FnOnce(&mut Self, &mut B::Optimizer) -> Result<()>,
    ) -> Result<()> {
        let mut optimizer = self.cx.optimizers.entries[index].take_optimizer()?;
        let result = body(self, &mut optimizer);
        self.cx.optimizers.entries[index].optimizer = Some(optimizer);
        result
    }
}
