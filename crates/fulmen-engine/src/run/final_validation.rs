//! The validations that end a training whose weights have changed since the last scheduled one.
//!
//! They run after the recovery checkpoint is written, so an extended run resumes without their
//! effects on callbacks and logs. Their effects on checkpoint files are rolled back on the resume.

use super::Run;
use crate::backend::Task;
use crate::base::Stage;
use crate::checkpoint::{SafePointKind, TrainingPhase};
use crate::distributed::Topic;
use crate::optimization::TrainingAdapter;
use anyhow::Result;

impl<B: TrainingAdapter> Run<'_, B> {
    /// Validates the optimizer steps since the last validation. Runs before `on_train_end`.
    pub(super) fn validate_last_updates(&mut self) -> Result<()> {
        let progress = &self.engine.cx.progress;
        if self.scopes.frames.is_empty() {
            self.checkpointer.files_to_back_up = progress.kept_checkpoints.clone();
        }
        if progress.validated_step == progress.global_step || !self.run_final_validation()? {
            return Ok(());
        }
        // A checkpoint is resumable only with the progress from before the loop was stopped.
        let (kind, progress) = (self.checkpointer.last_kind.clone(), &mut self.engine.cx.progress);
        let ending = (progress.stop_reason.clone(), progress.epochs_exhausted);
        progress.stop_reason.take_if(|_| kind != SafePointKind::TrainingEnd);
        progress.epochs_exhausted &= kind != SafePointKind::Epoch;
        self.write_requested_checkpoints(Some(&kind))?;
        let progress = &mut self.engine.cx.progress;
        (progress.stop_reason, progress.epochs_exhausted) = ending;
        Ok(())
    }

    /// Validates a finished training again if a hook or the loop has changed its weights.
    pub(super) fn validate_changed_weights(&mut self) -> Result<()> {
        let cx = &self.engine.cx;
        if cx.progress.phase != TrainingPhase::Done || cx.progress.validated_weights.is_none() {
            return Ok(());
        }
        let has_changed = cx.progress.validated_weights != Some(self.task.hash_weights()?);
        if cx.channel.broadcast_from_rank_zero(Topic::TrainingEnd, &has_changed)? {
            self.run_final_validation()?;
        }
        Ok(())
    }

    /// Returns false if the fit has no validation.
    fn run_final_validation(&mut self) -> Result<bool> {
        if !self.engine.cx.plan.validates || !self.has_loader(Stage::Validate) {
            return Ok(false);
        }
        self.run_interruptible_validation().map(|()| true)
    }

    /// Records which weights the running validation evaluates.
    pub(super) fn record_validated_weights(&mut self) -> Result<()> {
        let progress = &mut self.engine.cx.progress;
        progress.validated_step = progress.global_step;
        progress.validated_weights = Some(self.task.hash_weights()?);
        Ok(())
    }
}
