//! The built-in loops. They use only the public methods of [`Run`].

use super::Run;
use crate::base::Stage;
use crate::optimization::TrainingAdapter;
use anyhow::Result;

/// Trains, and validates when that is due.
pub fn fit<B: TrainingAdapter>(run: &mut Run<B>) -> Result<()> {
    run.training(|run| {
        while run.next_epoch()? {
            while let Some(batch) = run.next_batch()? {
                run.train_batch(&batch, None)?;
            }
        }
        Ok(())
    })
}

/// Runs the validation loaders, standalone or within a fit.
pub fn validate<B: TrainingAdapter>(run: &mut Run<B>) -> Result<()> {
    run.evaluating(Stage::Validate, evaluate_batches)
}

/// Runs the test loaders.
pub fn test<B: TrainingAdapter>(run: &mut Run<B>) -> Result<()> {
    run.evaluating(Stage::Test, evaluate_batches)
}

/// Runs the prediction loaders.
pub fn predict<B: TrainingAdapter>(run: &mut Run<B>) -> Result<()> {
    run.evaluating(Stage::Predict, evaluate_batches)
}

fn evaluate_batches<B: TrainingAdapter>(run: &mut Run<B>) -> Result<()> {
    while let Some(batch) = run.next_eval_batch()? {
        run.eval_batch(&batch, None)?;
    }
    Ok(())
}
