//! One training batch, from its first hook to its metrics.

use super::Run;
use crate::api::{Arguments, StepOutcome, StepResult};
use crate::backend::Batch;
use crate::base::Span;
use crate::dispatch::ReceiverId;
use crate::hooks::{Hook, HookSet};
use crate::optimization::{TrainContext, TrainingAdapter};
use anyhow::{Context, Result, ensure};
use std::mem;

/// Replaces the task's `training_step` for one batch.
pub type TrainingStep<'a, B> = dyn FnMut(
        &mut <B as crate::backend::Backend>::Task,
        &mut TrainContext<B>,
    ) -> Result<<B as crate::api::Adapter>::Outcome>
    + 'a;

impl<B: TrainingAdapter> Run<'_, B> {
    /// Runs `step`, or the task's training step, on a batch with all its hooks. It steps the
    /// optimizers if the batch closes an accumulation window.
    pub fn train_batch(
        &mut self,
        batch: &B::Batch,
        step: Option<&mut TrainingStep<B>>,
    ) -> Result<B::Outcome> {
        if self.is_resuming() {
            return Ok(B::Outcome::from_loss(None));
        }
        let cx = &self.engine.cx;
        cx.channel.set_batch_position(Some(cx.progress.tick));
        let outcome = match cx.channel.is_distributed() && batch.is_empty() {
            true => self.run_empty_step(batch),
            false => self.run_training_batch(batch, step),
        };
        self.engine.cx.channel.set_batch_position(None);
        outcome
    }

    /// Joins the other ranks' optimizer step without samples.
    fn run_empty_step(&mut self, batch: &B::Batch) -> Result<B::Outcome> {
        let receivers = &mut self.engine.hooks.receivers;
        let entries = receivers.entries.clone();
        // These hooks of the task take its own batch type.
        let typed_hooks = HookSet::of(&[Hook::OnTrainBatchStart, Hook::OnTrainBatchEnd]);
        receivers.remove_hooks(ReceiverId::Task, typed_hooks);
        let outcome =
            self.run_training_batch(batch, Some(&mut |_, _| Ok(B::Outcome::from_loss(None))));
        self.engine.hooks.receivers.entries = entries;
        outcome
    }

    fn run_training_batch(
        &mut self,
        batch: &B::Batch,
        step: Option<&mut TrainingStep<B>>,
    ) -> Result<B::Outcome> {
        self.require_training_loop("train_batch")?;
        self.engine.add_batch_to_window(self.task)?;
        let closes_window = self.engine.window.is_closing;
        let position = &mut self.engine.cx.position;
        position.call_index += 1;
        position.batch_size = Some(batch.count_samples() as f64);

        self.engine.dispatch(Hook::OnTrainBatchStart, self.task, Arguments::Batch(batch))?;
        let outcome = self.run_step(batch, step)?;
        if closes_window {
            self.close_window()?;
            self.engine.cx.all_reduce_step()?;
        }
        self.engine.dispatch(
            Hook::OnTrainBatchEnd,
            self.task,
            Arguments::Outcome(&outcome, batch),
        )?;
        if let Some(observer) = &mut self.engine.hooks.observer {
            observer.end_batch();
        }
        B::release_graphs();
        self.store_output(&outcome);
        self.engine.cx.position.batch_size = None;
        if closes_window {
            self.engine.cx.finish_step_metrics(self.task)?;
        }
        Ok(outcome)
    }

    fn run_step(
        &mut self,
        batch: &B::Batch,
        step: Option<&mut TrainingStep<B>>,
    ) -> Result<B::Outcome> {
        let (engine, task) = (&mut *self.engine, &mut *self.task);
        let may_replay = engine.cx.options.cuda_graphs && step.is_none();
        let replayed_loss = if may_replay { engine.replay_step(task, batch)? } else { None };
        let is_replayed = replayed_loss.is_some();
        engine.is_step_manual = false;
        let outcome = match is_replayed {
            true => B::Outcome::from_loss(replayed_loss),
            false => {
                engine.call_core_hook(Hook::TrainingStep, task, |engine, task| match step {
                    Some(step) => step(task, engine),
                    None => B::run_training_step(task, batch, engine),
                })?
            }
        };
        match outcome.as_result() {
            StepResult::Loss(loss) => {
                ensure!(
                    !engine.is_step_manual,
                    "`training_step` called `cx.optimize` and also returned a loss: return `Outcome::Optimized`"
                );
                engine.optimize_loss(task, engine.cx.optimizers.indices(), loss, is_replayed)?;
            }
            // The step has called its optimizers directly, so their schedulers must advance.
            StepResult::Optimized if !engine.is_step_manual => {
                ensure!(
                    engine.cx.world_size() == 1,
                    "`training_step` returned `Outcome::Optimized` without calling `cx.optimize`, so the \
                     gradients were not reduced across ranks: call it, or return `Outcome::Skipped`"
                );
                engine.cx.optimizers.entries.iter_mut().for_each(|entry| entry.has_stepped = true);
            }
            StepResult::Optimized | StepResult::Skipped => {}
        }
        Ok(outcome)
    }

    fn store_output(&mut self, outcome: &B::Outcome) {
        let mut output = mem::take(&mut self.engine.cx.output);
        if !self.engine.hooks.receivers.has_receiver(Hook::TrainingEpochEnd) {
            return;
        }
        let has_loss =
            output.tensors().contains_key("loss") || output.values().contains_key("loss");
        match outcome.as_result() {
            StepResult::Skipped => return,
            StepResult::Loss(loss) if !has_loss => output.put_tensor("loss", &loss.value),
            _ => {}
        }
        self.outputs.training.push(output.deep_copy());
    }

    fn close_window(&mut self) -> Result<()> {
        self.engine.close_window(self.task)?;
        let cx = &self.engine.cx;
        let is_due = match cx.options.val_check_interval {
            Span::Steps(n) => cx.global_step().is_multiple_of(n),
            time @ Span::Time(_) => time.has_passed(self.validation.last_clock, cx.clock(), None),
            _ => false,
        };
        self.engine.cx.progress.validation_due |= is_due && self.validates_in_this_epoch();
        Ok(())
    }

    /// Steps the optimizers on an incomplete window, at the end of an epoch or a training.
    pub(super) fn close_partial_window(&mut self) -> Result<()> {
        if self.engine.window.batch_count > 0 {
            self.close_window().context("the last optimizer step of the epoch failed")?;
            self.engine.cx.finish_step_metrics(self.task)?;
        }
        Ok(())
    }
}
