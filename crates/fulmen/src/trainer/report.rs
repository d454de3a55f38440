//! The return values of the trainer.

use crate::api::backend::Torch;
use crate::data::Batch;
use crate::prediction_table::Layout;
use crate::{Context, Metrics, Result, StopReason, Tensor};
use anyhow::ensure;
use fulmen_engine::checkpoint::RunDirectory;
use fulmen_engine::trainer::SessionResult;
use std::fmt;
use std::path::PathBuf;

/// The result of a call of the trainer.
#[non_exhaustive]
pub struct Report {
    /// The latest value of each metric. Those of scopes are prefixed with the scope's name.
    pub metrics: Metrics,
    /// The number of finished epochs.
    pub epochs: u64,
    /// The number of optimizer steps.
    pub global_step: u64,
    /// Why the training ended. It is `None` for an evaluation, or if all training was in scopes.
    pub stop_reason: Option<StopReason>,
    /// The run directory held a finished run, so nothing was trained.
    pub was_finished: bool,
    /// The run directory, if one was needed.
    pub run_dir: Option<PathBuf>,
    /// The checkpoint with the best monitored value.
    pub best_checkpoint: Option<PathBuf>,
    /// The checkpoint from which the run can resume.
    pub last_checkpoint: Option<PathBuf>,
    /// The notices that the run printed.
    pub notices: Vec<String>,
    /// The prediction of each batch, by loader.
    pub predictions: Vec<Vec<Box<dyn Batch>>>,
    pub(crate) layout: Layout,
}

impl Report {
    pub(super) fn new(cx: &Context, result: SessionResult<Torch>) -> Self {
        let run_dir = cx.0.existing_run_dir();
        let last_checkpoint = run_dir.map(|path| path.join(RunDirectory::LAST));
        Self {
            metrics: cx.metrics().into_owned(),
            epochs: cx.epoch(),
            global_step: cx.global_step(),
            stop_reason: cx.stop_reason().cloned(),
            was_finished: result.was_finished,
            run_dir: run_dir.map(PathBuf::from),
            best_checkpoint: cx.best_checkpoint(),
            last_checkpoint: last_checkpoint.filter(|path| path.exists()),
            notices: result.notices,
            predictions: result.predictions,
            layout: Layout::new(cx),
        }
    }
}

impl fmt::Debug for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Report")
            .field("metrics", &self.metrics)
            .field("epochs", &self.epochs)
            .field("global_step", &self.global_step)
            .field("stop_reason", &self.stop_reason)
            .field("run_dir", &self.run_dir)
            .finish_non_exhaustive()
    }
}

/// The result of `predict`, on the CPU and in the data's order.
#[derive(Debug)]
#[non_exhaustive]
pub struct Predictions<P> {
    /// The prediction of each batch, by loader.
    pub by_loader: Vec<Vec<P>>,
}

impl<P: Batch> Predictions<P> {
    pub(super) fn from_report(report: Report) -> Result<Self> {
        let downcast_all = |batches: Vec<Box<dyn Batch>>| {
            batches.into_iter().map(<dyn Batch>::into_inner).collect()
        };
        Ok(Self {
            by_loader: report.predictions.into_iter().map(downcast_all).collect::<Result<_>>()?,
        })
    }

    /// The predictions of all batches, in the order of the loaders.
    pub fn into_batches(self) -> Vec<P> {
        self.by_loader.into_iter().flatten().collect()
    }
}

impl Predictions<Tensor> {
    /// One tensor with a row for each sample.
    pub fn concat(self) -> Result<Tensor> {
        let batches = self.into_batches();
        ensure!(!batches.is_empty(), "nothing was predicted");
        Ok(Tensor::f_cat(&batches, 0)?)
    }
}
