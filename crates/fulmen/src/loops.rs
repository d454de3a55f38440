//! The built-in loops. They use only the public methods of [`Run`], so a custom loop can start as a
//! copy of one. Pass it to [`Trainer::fit_with`](crate::Trainer::fit_with) or a similar method.
//!
//! ```
//! use fulmen::prelude::*;
//!
//! fn fit(run: &mut Run) -> Result<()> {
//!     run.training(|run| {
//!         while run.next_epoch()? {
//!             while let Some(batch) = run.next_batch()? {
//!                 run.train_batch(&*batch)?;
//!             }
//!         }
//!         Ok(())
//!     })
//! }
//!
//! fn validate(run: &mut Run) -> Result<()> {
//!     run.evaluating(Stage::Validate, |run| {
//!         while let Some(batch) = run.next_eval_batch()? {
//!             run.eval_batch(&*batch)?;
//!         }
//!         Ok(())
//!     })
//! }
//! ```

use crate::{Result, Run};
use fulmen_engine::run::loops;

/// Trains, and validates when that is due.
pub fn fit(run: &mut Run) -> Result<()> {
    loops::fit(&mut run.0)
}

/// Runs the validation loaders, standalone or within a fit.
pub fn validate(run: &mut Run) -> Result<()> {
    loops::validate(&mut run.0)
}

/// Runs the test loaders.
pub fn test(run: &mut Run) -> Result<()> {
    loops::test(&mut run.0)
}

/// Runs the prediction loaders.
pub fn predict(run: &mut Run) -> Result<()> {
    loops::predict(&mut run.0)
}
