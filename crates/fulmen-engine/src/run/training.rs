//! The start and the end of a training, and the configuration of its optimizers.

use super::{Run, Unwind};
use crate::api::Optimizers;
use crate::backend::Strategy;
use crate::base::Stage;
use crate::checkpoint::{Level, SafePointKind, StopReason, TaskFlags, TrainingPhase};
use crate::config_error;
use crate::distributed::Topic;
use crate::hooks::Hook;
use crate::optimization::TrainingAdapter;
use anyhow::{Result, ensure};

impl<B: TrainingAdapter> Run<'_, B> {
    /// Runs `body` as one training: after the sanity check and `on_train_start`, and before
    /// `on_train_end`. A limit or a stop request ends `body` with an error from a cursor call.
    pub fn training(&mut self, body: impl FnOnce(&mut Run<B>) -> Result<()>) -> Result<()> {
        if self.enter_training()? {
            match body(self) {
                Err(error) if error.downcast_ref() == Some(&Unwind::Stop) => {}
                Err(error) => return Err(error),
                Ok(()) => self.save_after_body()?,
            }
            self.end_training()?;
        }
        Ok(())
    }

    /// Returns whether the body must run.
    fn enter_training(&mut self) -> Result<bool> {
        if !self.is_resuming() {
            return self.start_training().map(|()| true);
        }
        if !self.try_finish_seek(&SafePointKind::TrainingEnd)? {
            return match self.get_scope_progress().phase {
                TrainingPhase::NotStarted => Err(self.create_seek_error()),
                phase => Ok(phase == TrainingPhase::Running),
            };
        }
        match self.engine.cx.progress.phase {
            TrainingPhase::Running => self.end_training()?,
            _ => self.advance_tick(),
        }
        Ok(false)
    }

    fn start_training(&mut self) -> Result<()> {
        let cx = &self.engine.cx;
        ensure!(cx.stage() == Stage::Fit, "only `fit` can train, and `{}` is running", cx.stage());
        ensure!(
            cx.progress.phase == TrainingPhase::NotStarted,
            "this scope has already trained: give each training its own `run.scope(name, ..)`"
        );
        self.require_loader(Stage::Fit)?;
        self.engine.cx.plan.validates = self.can_validate();
        self.run_sanity_check()?;
        self.ensure_fit_loaders()?;
        self.ensure_optimizers()?;
        self.report_replaced_optimizers()?;
        self.engine.cx.progress.phase = TrainingPhase::Running;
        self.validation.last_clock = self.engine.cx.clock();
        self.engine.emit_event(Hook::OnTrainStart, self.task)?;
        self.advance_tick();
        Ok(())
    }

    /// Saves a loop that has returned, like one that was stopped.
    fn save_after_body(&mut self) -> Result<()> {
        if self.is_resuming() {
            return Err(self.create_seek_error());
        }
        if !(self.checkpointer.is_up_to_date && self.engine.cx.progress.epochs_exhausted) {
            self.close_partial_window()?;
            self.engine.cx.progress.stop_reason.get_or_insert(StopReason::LoopEnded);
            self.save_training_end()?;
        }
        Ok(())
    }

    fn save_training_end(&mut self) -> Result<()> {
        self.handle_safe_point(&SafePointKind::TrainingEnd)?;
        self.write_recovery_checkpoint(&SafePointKind::TrainingEnd)
    }

    fn end_training(&mut self) -> Result<()> {
        self.validate_last_updates()?;
        self.loaders.finish_passes(Stage::Fit);
        self.engine.cx.metrics.flush_deferred(self.task)?;
        self.checkpointer.writer.wait()?;
        // After this barrier, the other ranks can read the checkpoints too.
        self.engine.cx.channel.barrier(Topic::TrainingEnd)?;
        self.engine.cx.position.batch_size = None;
        self.engine.emit_event(Hook::OnTrainEnd, self.task)?;
        self.outputs.training.clear();
        let progress = &mut self.engine.cx.progress;
        progress.phase = TrainingPhase::Done;
        progress.leave_level(Level::Training);
        self.validate_changed_weights()?;
        if self.scopes.frames.is_empty() {
            // The recovery checkpoint stays before `on_train_end`, so that the run can be extended.
            self.engine.cx.write_row()?;
            self.write_requested_checkpoints(None)?;
        } else {
            self.save_training_end()?;
        }
        self.advance_tick();
        Ok(())
    }

    /// Configures the optimizers during set-up, unless they need a loader that does not exist yet.
    pub(super) fn configure_optimizers_early(&mut self, is_resume: bool) -> Result<()> {
        if !self.try_configure_optimizers()? && !is_resume && self.has_loader(Stage::Fit) {
            self.ensure_loaders(Stage::Fit)?;
            self.ensure_optimizers()?;
        }
        Ok(())
    }

    pub(super) fn ensure_optimizers(&mut self) -> Result<()> {
        ensure!(
            self.engine.cx.optimizers.is_configured() || self.try_configure_optimizers()?,
            "`configure_optimizers` needs the total steps, but there is no training loader"
        );
        Ok(())
    }

    /// Returns false if the hook called `total_steps` before there was a training loader.
    fn try_configure_optimizers(&mut self) -> Result<bool> {
        let factory = self.spec.optimizer_factory.as_deref().unwrap_or(&B::configure_optimizers);
        self.engine.cx.position.needs_loader_for_total.set(false);
        let result =
            self.engine.call_core_hook(Hook::ConfigureOptimizers, self.task, |engine, task| {
                let mut optimizers: Optimizers<B> = factory(task, &engine.cx)?;
                optimizers.initialize(task)?;
                for entry in &mut optimizers.entries {
                    entry.optimizer =
                        Some(engine.cx.strategy.wrap_optimizer(entry.take_optimizer()?, task)?);
                }
                Ok(optimizers)
            });
        if self.engine.cx.position.needs_loader_for_total.get() {
            return Ok(false);
        }
        self.engine.cx.optimizers = result?;
        Ok(true)
    }

    /// Names the optimizers, parameter groups and schedulers of the task that the config replaces.
    fn report_replaced_optimizers(&mut self) -> Result<()> {
        let receivers = &self.engine.hooks.receivers;
        if self.spec.optimizer_factory.is_none()
            || !receivers.task_implements(Hook::ConfigureOptimizers)
        {
            return Ok(());
        }
        // The hook may freeze parameters or draw random numbers, neither of which may affect the run.
        let flags = TaskFlags::save::<B>(self.task)?;
        let summary = self.engine.cx.with_seed(0, |cx| {
            B::catch_panic(|| B::configure_optimizers(self.task, cx)?.format_summary())
        });
        TaskFlags::load::<B>(self.task, &flags)?;
        self.engine.cx.notice(format!(
            "The configured optimizer is used in place of the task's `configure_optimizers`, which drops {}.",
            summary.as_deref().unwrap_or("its parameter groups and schedulers")
        ));
        Ok(())
    }

    /// Returns an error that names everything that the built-in fit loop lacks.
    pub(super) fn check_fit_requirements(&self) -> Result<()> {
        let receivers = &self.engine.hooks.receivers;
        let has_optimizer = self.spec.optimizer_factory.is_some()
            || receivers.task_implements(Hook::ConfigureOptimizers);
        let requirements = [
            (
                receivers.task_implements(Hook::TrainingStep),
                "a training step (implement `training_step`)",
            ),
            (
                self.has_loader(Stage::Fit),
                "a training loader (pass one, or implement `train_dataloader`)",
            ),
            (
                has_optimizer,
                "an optimizer (implement `configure_optimizers`, or set `optimizer` in the config)",
            ),
        ];
        let missing: Vec<_> =
            requirements.iter().filter(|(is_met, _)| !is_met).map(|(_, text)| *text).collect();
        if missing.is_empty() {
            Ok(())
        } else {
            Err(config_error!("`fit` needs {}", missing.join(" and ")))
        }
    }
}
