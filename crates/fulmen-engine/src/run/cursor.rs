//! The three cursor calls that advance a loop. Each is a safe point, at which the run can validate,
//! save and stop, unless an accumulation window is open.

use super::outputs::all_gather_outputs;
use super::{Run, Unwind};
use crate::api::Arguments;
use crate::base::{Span, Stage, count_fraction_batches};
use crate::checkpoint::{IndexLoop, Level, SafePointKind, StopReason};
use crate::hooks::Hook;
use crate::metrics::Period;
use crate::optimization::TrainingAdapter;
use anyhow::{Result, ensure};

impl<B: TrainingAdapter> Run<'_, B> {
    /// Ends the current epoch, if there is one. Then starts the next, or returns false at `max_epochs`.
    pub fn next_epoch(&mut self) -> Result<bool> {
        let kind = &SafePointKind::Epoch;
        if !self.is_resuming() {
            self.require_training_loop("next_epoch")?;
            self.close_partial_window()?;
            self.engine.cx.progress.leave_level(Level::Epoch);
            self.handle_safe_point(kind)?;
        } else if !self.try_finish_seek(kind)? {
            return self.replay_epoch();
        }
        if self.engine.cx.is_in_epoch() {
            self.end_epoch()?;
            self.handle_safe_point(kind)?;
        }
        let cx = &self.engine.cx;
        if cx.max_epochs().is_some_and(|max| cx.epoch() >= max) {
            self.write_recovery_checkpoint(kind)?;
            let progress = &mut self.engine.cx.progress;
            (progress.epochs_exhausted, progress.stop_reason) = (true, Some(StopReason::MaxEpochs));
            return Ok(false);
        }
        self.check_stop_conditions(kind)?;
        self.advance_tick();
        self.start_epoch().map(|()| true)
    }

    fn start_epoch(&mut self) -> Result<()> {
        self.ensure_fit_loaders()?;
        let progress = &mut self.engine.cx.progress;
        progress.epoch_tick = Some(progress.tick);
        (progress.epoch_batch_count, progress.loader_exhausted) = (0, false);
        self.engine.emit_event(Hook::OnTrainEpochStart, self.task)
    }

    fn end_epoch(&mut self) -> Result<()> {
        self.loaders.finish_passes(Stage::Fit);
        self.engine.cx.metrics.flush_deferred(self.task)?;
        let cx = &self.engine.cx;
        let epoch_count = cx.epoch() + 1;
        let is_due_by_epoch = match cx.options.val_check_interval {
            Span::Epochs(n) => cx.plan.validates && epoch_count.is_multiple_of(n),
            interval => interval == Span::Share(1.0) && self.validates_in_this_epoch(),
        };
        if is_due_by_epoch || cx.progress.validation_due {
            self.run_scheduled_validation(&SafePointKind::Epoch)?;
        }
        self.engine.cx.all_reduce_period(Period::Epoch, true)?;
        self.engine.cx.metrics.store.clear_period(Period::Epoch);
        let outputs =
            all_gather_outputs(&self.engine.cx, std::mem::take(&mut self.outputs.training))?;
        self.engine.dispatch(
            Hook::TrainingEpochEnd,
            self.task,
            Arguments::TrainingOutputs(&outputs),
        )?;
        self.emit_epoch_end(Hook::OnTrainEpochEnd)?;
        self.engine.step_epoch_schedulers(self.task)?;

        let cx = &mut self.engine.cx;
        cx.write_row()?;
        (cx.progress.epoch, cx.progress.epoch_tick) = (epoch_count, None);
        let reload_interval = cx.options.reload_dataloaders_every_n_epochs;
        if reload_interval > 0 && epoch_count.is_multiple_of(reload_interval) {
            Stage::ALL.into_iter().for_each(|stage| self.loaders.drop_hook_loaders(stage));
        }
        Ok(())
    }

    /// Calls a hook that ends an epoch, and reduces what each rank logs in it.
    pub(super) fn emit_epoch_end(&mut self, hook: Hook) -> Result<()> {
        if !self.engine.cx.channel.is_distributed() {
            return self.engine.emit_event(hook, self.task);
        }
        self.engine.cx.metrics.store.start_recording_immediate();
        self.engine.emit_event(hook, self.task)?;
        self.engine.cx.all_reduce_period(Period::Immediate, true)
    }

    /// The next batch of the epoch, on the device, or `None` at the end of the epoch.
    pub fn next_batch(&mut self) -> Result<Option<Box<B::Batch>>> {
        let kind = &SafePointKind::Batch;
        if !self.is_resuming() {
            self.require_training_loop("next_batch")?;
            ensure!(self.engine.cx.is_in_epoch(), "call `next_epoch` before `next_batch`");
            self.engine.cx.progress.leave_level(Level::Batch);
            if self.engine.cx.progress.loader_exhausted {
                self.close_partial_window()?;
            }
            if self.engine.window.batch_count == 0 {
                self.handle_safe_point(kind)?;
            }
        } else if !self.try_finish_seek(kind)? {
            return self.replay_batch();
        }
        // After the last batch, validation and the stop conditions wait for the end of the epoch.
        if self.engine.window.batch_count == 0 && !self.engine.cx.progress.loader_exhausted {
            self.validate_and_check_stop(kind)?;
        }
        self.advance_tick();
        if self.engine.cx.progress.loader_exhausted {
            return Ok(None);
        }
        let Some(batch) = self.fetch_training_batch()? else {
            self.engine.cx.progress.loader_exhausted = true;
            return self.close_partial_window().map(|()| None);
        };
        let is_validation_due = self.is_validation_due_after_batch();
        let (progress, position) = (&mut self.engine.cx.progress, &self.engine.cx.position);
        progress.batch_tick = Some(progress.tick);
        progress.loader_exhausted = position.epoch_length == Some(progress.epoch_batch_count);
        progress.validation_due |= is_validation_due;
        Ok(Some(batch))
    }

    /// Counts from 0 to `count - 1`, then returns `None` and restarts. `key` identifies the counter.
    pub fn next_index(&mut self, key: &str, count: usize) -> Result<Option<usize>> {
        ensure!(
            self.engine.cx.position.evaluation.is_none(),
            "`next_index` cannot be used in an evaluation, which restarts on a resume: use a plain `for`"
        );
        let kind = &SafePointKind::Index(key.to_owned());
        // A resume could not fetch the current batch of a stream again.
        let is_safe_point = self.is_resuming()
            || self.engine.window.batch_count == 0
                && (self.engine.cx.progress.batch_tick.is_none()
                    || self.loaders.can_seek_training_loader());
        if self.is_resuming() {
            if !self.try_finish_seek(kind)? {
                return Ok(self.replay_index(key));
            }
        } else if is_safe_point {
            self.handle_safe_point(kind)?;
        }
        match self.engine.cx.progress.level() {
            Level::Training | Level::Epoch if is_safe_point => {
                self.validate_and_check_stop(kind)?
            }
            Level::Batch if is_safe_point => self.check_stop_conditions(kind)?,
            _ => {}
        }
        self.advance_tick();

        let progress = &mut self.engine.cx.progress;
        let depth = progress.index_loops.iter().position(|index_loop| index_loop.key == key);
        let index = depth.map_or(0, |depth| progress.index_loops[depth].index + 1);
        progress.index_loops.truncate(depth.unwrap_or(usize::MAX));
        if index >= count {
            return Ok(None);
        }
        let (tick, level) = (progress.tick, progress.level());
        progress.index_loops.push(IndexLoop { key: key.to_owned(), index, tick, level });
        Ok(Some(index))
    }

    pub(super) fn require_training_loop(&self, call: &str) -> Result<()> {
        let is_training = self.engine.cx.is_in_training_loop();
        ensure!(is_training, "`{call}` must be called directly inside `run.training(..)`");
        Ok(())
    }

    fn validate_and_check_stop(&mut self, kind: &SafePointKind) -> Result<()> {
        if self.engine.cx.progress.validation_due {
            self.run_scheduled_validation(kind)?;
            self.handle_safe_point(kind)?;
        }
        self.check_stop_conditions(kind)
    }

    /// Saves and unwinds to `training` if a limit is reached or a stop was requested.
    fn check_stop_conditions(&mut self, kind: &SafePointKind) -> Result<()> {
        let cx = &mut self.engine.cx;
        let is_below_minimum = cx.options.min_epochs.is_some_and(|min| cx.epoch() < min)
            || cx.options.min_steps.is_some_and(|min| cx.global_step() < min);
        if is_below_minimum && cx.progress.stop_request.take().is_some() {
            cx.progress.stop_requesters.clear();
            cx.notice(
                "A stop was requested before `min_epochs` or `min_steps`, so training continues."
                    .into(),
            );
        }
        let reason = if let Some(reason) = &cx.progress.stop_request {
            StopReason::Requested(reason.clone())
        } else if cx.get_limits().max_steps.is_some_and(|max| cx.global_step() >= max) {
            StopReason::MaxSteps
        } else if matches!(cx.options.max_time, Some(Span::Time(max)) if cx.clock().time >= max)
            && (!cx.stopwatch.stops_at_epoch_end || *kind == SafePointKind::Epoch)
            && !is_below_minimum
        {
            StopReason::MaxTime
        } else {
            return Ok(());
        };
        self.write_recovery_checkpoint(kind)?;
        self.engine.cx.progress.stop_reason = Some(reason);
        Err(Unwind::Stop.into())
    }

    /// Moves to the next position, and seeds the loop's own code for it.
    pub(super) fn advance_tick(&mut self) {
        self.checkpointer.is_up_to_date = false;
        let cx = &mut self.engine.cx;
        cx.progress.tick += 1;
        cx.position.call_index = 0;
        cx.reseed(cx.get_position_seed());
    }

    pub(super) fn validates_in_this_epoch(&self) -> bool {
        let cx = &self.engine.cx;
        cx.plan.validates
            && cx.options.check_val_every_n_epoch.is_none_or(|n| (cx.epoch() + 1).is_multiple_of(n))
    }

    fn is_validation_due_after_batch(&self) -> bool {
        let cx = &self.engine.cx;
        let counts_per_epoch = cx.options.check_val_every_n_epoch.is_some();
        let is_due = match (cx.options.val_check_interval, cx.position.epoch_length) {
            (Span::Batches(n), Some(length)) if n <= length && counts_per_epoch => {
                cx.progress.epoch_batch_count.is_multiple_of(n)
            }
            (Span::Batches(n), _) => cx.progress.total_batch_count.is_multiple_of(n),
            (Span::Share(fraction), Some(length)) if fraction < 1.0 => cx
                .progress
                .epoch_batch_count
                .is_multiple_of(count_fraction_batches(fraction, length)),
            _ => false,
        };
        is_due && self.validates_in_this_epoch()
    }
}
