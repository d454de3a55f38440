//! Metrics whose epoch value is not the mean of the per-batch values.
//!
//! Each function returns a [`Score`] with the statistics of one batch. When it is logged, the
//! trainer merges the statistics of all batches and ranks, and saves them in checkpoints. No reset
//! is needed.
//!
//! ```
//! use fulmen::metrics::{self, Average};
//! # use fulmen::prelude::*;
//! # fn validation_step(logits: Tensor, y: &Tensor, cx: &mut Context) -> Result<()> {
//! cx.log("val_f1", metrics::f1(&logits, y, Average::Macro)?);
//! cx.log("val_auroc", metrics::auroc(&logits, y)?).prog_bar(true);
//! # Ok(()) }
//! ```
//!
//! Classification metrics take the same inputs as the cross-entropy loss: logits of shape `[batch,
//! classes, ..]` and class indices of shape `[batch, ..]`, where -100 is ignored. A parameter named
//! `predictions` also accepts predicted classes (integers or bools) with the shape of `targets`.

mod classification;
mod regression;

pub use classification::{
    accuracy, auroc, confusion_matrix, f1, perplexity, precision, recall, top_k_accuracy,
};
pub use fulmen_engine::metrics::{Average, ConfusionMatrix, Metrics, Reduce, Score};
pub use regression::{mae, mse, r2, rmse};
