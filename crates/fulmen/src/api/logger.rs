//! The trait for loggers.

use super::Artifact;
use super::backend::Torch;
use crate::nn::State;
use crate::{Metrics, Result};
use fulmen_engine::api::LogPosition;
use std::any::Any;
use std::path::{Path, PathBuf};

/// The arguments with which a logger is opened: `stage`, `run_dir`, `hyperparameters`, and on a
/// resume its `resumed` state. [`fulmen_engine::api::LogTarget`] documents the fields.
pub type LogTarget<'a> = fulmen_engine::api::LogTarget<'a, Torch>;

/// Receives what a run logs, on rank 0 only.
#[allow(unused_variables)]
pub trait Logger: Any {
    /// Names its state in a checkpoint.
    fn state_key(&self) -> String {
        fulmen_engine::base::get_short_type_name::<Self>().to_owned()
    }

    /// Called before anything is logged, once for each call of the trainer.
    fn open(&mut self, target: LogTarget) -> Result<()> {
        Ok(())
    }

    /// Records one row of values.
    fn log_metrics(&mut self, at: LogPosition, metrics: &Metrics) -> Result<()>;

    /// Records a histogram, image, text or table.
    fn log_artifact(&mut self, at: LogPosition, name: &str, artifact: &Artifact) -> Result<()> {
        Ok(())
    }

    /// Flushes its buffers, and returns its position for a resume.
    fn state_dict(&mut self) -> Result<State> {
        Ok(State::new())
    }

    /// Files that must be durable before a checkpoint that refers to them.
    fn files(&self) -> Vec<PathBuf> {
        Vec::new()
    }

    /// Called last, also when the run has failed.
    fn close(&mut self, failed: bool) -> Result<()> {
        Ok(())
    }

    /// Called instead of all other methods when a fit finds its run finished, so that the logger can
    /// deliver what an earlier process could not.
    fn catch_up(&mut self, run_dir: &Path) -> Result<()> {
        Ok(())
    }
}
