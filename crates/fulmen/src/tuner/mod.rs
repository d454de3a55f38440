//! Finders for the learning rate and the batch size.
//!
//! A finder performs a dry run: it trains for a few steps without callbacks, logging or
//! checkpoints, then restores the model and the data module, so that a subsequent `fit` is
//! bit-identical to one without the finder.

mod batch_size;
mod learning_rate;

pub use batch_size::{BatchSizeFinder, BatchSizeTrial, BatchSizes, Search};
pub(crate) use learning_rate::format_learning_rate;
pub use learning_rate::{LearningRateFinder, LrCurve, Sweep};

use crate::{Data, DynModel, Loop, Result, Stage, Trainer};

impl Trainer {
    /// Runs `body` as a fit of at most `steps` optimizer steps, then restores the initial state.
    fn execute_dry_run(
        &self,
        model: &mut dyn DynModel,
        data: Data,
        steps: u64,
        body: Loop,
    ) -> Result<()> {
        let temp_dir = tempfile::tempdir()?;
        let mut trainer =
            self.create_dry_run_trainer().max_steps(steps as i64).default_root_dir(temp_dir.path());
        let options = trainer.options_mut();
        // The task may query `max_epochs`, so set it. Each epoch has at least one optimizer step,
        // so it is not reached before `steps`.
        options.max_epochs = Some(options.max_epochs.unwrap_or(0).max(steps as i64));
        trainer.run(Stage::Fit, model, data, Some(body)).map(drop)
    }
}
