//! The typed contents of a checkpoint's state.
//!
//! The serialized names and child keys in this file are part of the checkpoint format.

use super::Checkpoint;
use super::progress::Progress;
use crate::backend::{Backend, State};
use crate::metrics::MetricStore;
use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::path::PathBuf;
use std::time::Duration;

const RANK_LAYOUT: &str = "resume/layout";

/// The top-level values, which every checkpoint has.
#[derive(Serialize, Deserialize)]
pub(crate) struct Summary {
    pub epoch: u64,
    pub global_step: u64,
    pub seed: u64,
    pub best_checkpoint: Option<PathBuf>,
    pub config: Option<Value>,
    /// The name of the data module whose state is in the child `data`.
    pub data_module: Option<String>,
}

/// The kind of call at which a checkpoint was created.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum SafePointKind {
    Epoch,
    Batch,
    Index(String),
    #[default]
    TrainingEnd,
}

/// The state of an outer scope while an inner one runs.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ScopeFrame {
    #[serde(rename = "entered")]
    pub inner_name: String,
    pub progress: Progress,
    pub metrics: MetricStore,
}

/// The configuration of the run that wrote a checkpoint.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Settings {
    /// A resume is rejected if these differ.
    pub fixed: FixedSettings,
    /// Changes to these take effect, and are reported.
    #[serde(rename = "free")]
    pub mutable: Value,
    /// Changes to these are reported, because they can change the bits of results.
    #[serde(rename = "machine")]
    pub platform: Value,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FixedSettings {
    pub seed: Value,
    pub task: Value,
    pub config: Value,
}

/// The position of a run: under `resume`, and under `finished` in the final checkpoint.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct RunPosition {
    #[serde(rename = "site")]
    pub safe_point: SafePointKind,
    pub frames: Vec<ScopeFrame>,
    pub progress: Progress,
    pub metrics: MetricStore,
    /// Stored only with `max_time`, so that equal runs write equal files.
    pub time: Option<Duration>,
    pub settings: Settings,
}

/// The other values under `resume`.
#[derive(Serialize, Deserialize)]
pub(crate) struct ResumeValues {
    /// The checksum of the other run's checkpoint from which this run started.
    pub origin: Option<String>,
    /// Files to delete after this checkpoint is written, in case a kill prevents that.
    pub obsolete: Vec<PathBuf>,
    /// `None` if the optimizers have not been configured.
    pub optimizer_settings: Option<Value>,
}

/// The child `resume`.
pub(crate) struct ResumeState<B: Backend> {
    pub position: RunPosition,
    pub values: ResumeValues,
    pub flags: State<B>,
    pub store: State<B>,
    pub loaders: State<B>,
    pub callbacks: State<B>,
    pub probes: State<B>,
    pub loggers: State<B>,
    pub optimizers: State<B>,
    /// The outputs of the current epoch's training steps.
    pub outputs: Vec<State<B>>,
}

impl<B: Backend> ResumeState<B> {
    pub fn from_state(state: &State<B>) -> Result<Self> {
        let output_indices = 0..state.get::<usize>("output_count")?;
        Ok(Self {
            position: state.get_fields()?,
            values: state.get_fields()?,
            flags: state.child("flags"),
            store: state.child("store"),
            loaders: state.child("loaders"),
            callbacks: state.child("callbacks"),
            probes: state.child("probes"),
            loggers: state.child("loggers"),
            optimizers: state.child("optimizers"),
            outputs: output_indices.map(|index| state.child(&format!("output{index}"))).collect(),
        })
    }

    pub fn into_state(self) -> Result<State<B>> {
        let mut state = State::<B>::new();
        state.put_fields(&self.position)?;
        state.put_fields(&self.values)?;
        state.put_child("flags", self.flags);
        state.put_child("store", self.store);
        state.put_child("loaders", self.loaders);
        state.put_child("callbacks", self.callbacks);
        state.put_child("probes", self.probes);
        state.put_child("loggers", self.loggers);
        state.put_child("optimizers", self.optimizers);
        state.put("output_count", &self.outputs.len())?;
        for (index, output) in self.outputs.into_iter().enumerate() {
            state.put_child(&format!("output{index}"), output);
        }
        Ok(state)
    }
}

/// The distribution of a run. It is absent if the run has never had more than one rank.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct RankLayout {
    #[serde(rename = "ranks")]
    pub world_size: usize,
    pub batches_per_step: usize,
}

impl<B: Backend> Checkpoint<B> {
    pub(crate) fn get_summary(&self) -> Result<Summary> {
        self.state.get_fields()
    }

    /// The position at which the fit finished. Only the final checkpoint has it.
    pub(crate) fn get_finished_position(&self) -> Result<RunPosition> {
        self.state.child("finished").get_fields()
    }

    pub(crate) fn set_finished_position(&mut self, position: &RunPosition) -> Result<()> {
        let mut finished = State::<B>::new();
        finished.put_fields(position)?;
        self.state.put_child("finished", finished);
        Ok(())
    }

    pub(crate) fn get_rank_layout(&self) -> Result<Option<RankLayout>> {
        self.state.contains(RANK_LAYOUT).then(|| self.state.get(RANK_LAYOUT)).transpose()
    }

    pub(crate) fn set_rank_layout(&mut self, layout: RankLayout) -> Result<()> {
        self.state.put(RANK_LAYOUT, &layout)
    }
}
