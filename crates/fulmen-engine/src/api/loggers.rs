//! The destinations of metrics and artifacts.

use super::adapter::Adapter;
use crate::backend::{Backend, State};
use crate::base::Stage;
use crate::metrics::Metrics;
use anyhow::Result;
use std::mem;
use std::path::{Path, PathBuf};

/// The prefix of values that measure the hardware, and therefore differ between equal runs.
pub const SYSTEM_METRIC_PREFIX: &str = "system/";

/// The position at which something was logged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LogPosition {
    /// The epoch index.
    pub epoch: u64,
    /// The number of optimizer steps so far.
    pub step: u64,
    /// For an artifact from a batch: its stage, loader index and batch index.
    pub batch: Option<(Stage, usize, u64)>,
}

/// The arguments with which a logger is opened.
#[non_exhaustive]
pub struct LogTarget<'a, B: Backend> {
    /// The trainer's entry point.
    pub stage: Stage,
    /// The run directory. An evaluation may have none.
    pub run_dir: Option<&'a Path>,
    /// The run's config, or else the task's.
    pub hyperparameters: &'a serde_json::Value,
    /// On a resume, the logger's state in the checkpoint. Everything that was logged after that
    /// will be logged again, so the logger must discard it.
    pub resumed: Option<&'a State<B>>,
}

impl<B: Backend> Clone for LogTarget<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B: Backend> Copy for LogTarget<'_, B> {}

/// A destination for metrics and artifacts, on rank 0.
pub trait Logger<B: Adapter>: 'static {
    /// Names its state in a checkpoint.
    fn get_state_key(&self) -> String;
    /// Called before anything is logged.
    fn open_log(&mut self, target: LogTarget<B>) -> Result<()>;
    /// Records one row of values.
    fn write_metrics(&mut self, position: LogPosition, metrics: &Metrics) -> Result<()>;
    /// Records an artifact.
    fn write_artifact(
        &mut self,
        position: LogPosition,
        name: &str,
        artifact: &B::Artifact,
    ) -> Result<()>;
    /// Flushes its buffers, and returns its position.
    fn save_state(&mut self) -> Result<State<B>>;
    /// The files that must be durable before a checkpoint that refers to them.
    fn list_files(&self) -> Vec<PathBuf>;
    /// Called last, also after a failure.
    fn close_log(&mut self, failed: bool) -> Result<()>;
    /// Called instead of all other methods if the run is already finished.
    fn deliver_backlog(&mut self, run_dir: &Path) -> Result<()>;
}

pub(crate) struct LoggerSet<B: Adapter> {
    pub all: Vec<Box<B::Logger>>,
    pub is_open: bool,
    /// The artifacts that were logged before the loggers were opened.
    pub pending_artifacts: Vec<(LogPosition, String, B::Artifact)>,
}

impl<B: Adapter> Default for LoggerSet<B> {
    fn default() -> Self {
        Self { all: Vec::new(), is_open: false, pending_artifacts: Vec::new() }
    }
}

impl<B: Adapter> LoggerSet<B> {
    /// Each logger's state key, numbered among equal ones.
    fn list_keys(&self) -> Vec<String> {
        let keys: Vec<String> = self.all.iter().map(|logger| logger.get_state_key()).collect();
        let add_number = |(index, key): (usize, &String)| {
            format!("{key}#{}", keys[..=index].iter().filter(|other| *other == key).count())
        };
        keys.iter().enumerate().map(add_number).collect()
    }

    /// `target.resumed` is the result of [`save_states`](Self::save_states).
    pub fn open(&mut self, target: LogTarget<B>) -> Result<()> {
        for (key, logger) in self.list_keys().iter().zip(&mut self.all) {
            let state = target.resumed.map(|states| states.child(key));
            let resumed = state.as_ref().filter(|state| !state.is_empty());
            logger.open_log(LogTarget { resumed, ..target })?;
        }
        self.is_open = true;
        let mut pending = mem::take(&mut self.pending_artifacts).into_iter();
        pending.try_for_each(|(position, name, artifact)| {
            self.write_artifact(position, name, artifact)
        })
    }

    pub fn write_metrics(&mut self, position: LogPosition, metrics: &Metrics) -> Result<()> {
        self.all.iter_mut().try_for_each(|logger| logger.write_metrics(position, metrics))
    }

    pub fn write_artifact(
        &mut self,
        position: LogPosition,
        name: String,
        artifact: B::Artifact,
    ) -> Result<()> {
        if !self.is_open {
            self.pending_artifacts.push((position, name, artifact));
            return Ok(());
        }
        self.all.iter_mut().try_for_each(|logger| logger.write_artifact(position, &name, &artifact))
    }

    pub fn save_states(&mut self) -> Result<State<B>> {
        let mut states = State::<B>::new();
        for (key, logger) in self.list_keys().iter().zip(&mut self.all) {
            states.put_child(key, logger.save_state()?);
        }
        Ok(states)
    }

    /// Closes all loggers, even if one fails.
    pub fn close(&mut self, failed: bool) -> Result<()> {
        let was_open = mem::take(&mut self.is_open);
        let loggers = self.all.iter_mut().filter(|_| was_open);
        let results = Vec::from_iter(loggers.map(|logger| logger.close_log(failed)));
        results.into_iter().collect()
    }
}
