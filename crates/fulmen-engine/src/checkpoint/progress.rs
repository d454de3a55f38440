//! The position of a training. It is stored whole, never derived from counters.
//!
//! The serialized names in this file are part of the checkpoint format.

use crate::base::Stage;
use crate::metrics::Metrics;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;

/// The position within one scope.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Progress {
    /// Selects the random number stream of the scope.
    pub stream: u64,
    /// The number of cursor calls so far, on which random numbers depend.
    pub tick: u64,
    #[serde(rename = "training")]
    pub phase: TrainingPhase,
    /// The number of finished epochs, which is also the index of the current one.
    pub epoch: u64,
    pub global_step: u64,
    /// The number of batches fetched in this epoch.
    #[serde(rename = "batch")]
    pub epoch_batch_count: u64,
    #[serde(rename = "total_batches")]
    pub total_batch_count: u64,
    /// The tick at which the current epoch started.
    pub epoch_tick: Option<u64>,
    /// The tick at which the current batch was fetched.
    pub batch_tick: Option<u64>,
    /// The active `next_index` loops, outermost first.
    #[serde(rename = "indexes")]
    pub index_loops: Vec<IndexLoop>,
    pub loader_exhausted: bool,
    /// `next_epoch` has returned false.
    #[serde(rename = "epochs_over")]
    pub epochs_exhausted: bool,
    pub validation_due: bool,
    #[serde(rename = "validations")]
    pub validation_count: u64,
    /// `global_step` at the latest validation.
    #[serde(default)]
    pub validated_step: u64,
    /// The hash of the weights that the latest validation evaluated.
    pub validated_weights: Option<u64>,
    /// The length of the first epoch, which determines the total steps even if later loaders differ.
    pub planned_batches: PlannedBatches,
    /// The window size from `set_accumulation`.
    pub accumulation: Option<u64>,
    pub loss_scale: LossScale,
    /// The limits of a restart, which replace the trainer's.
    pub limits: Option<Limits>,
    pub stop_request: Option<String>,
    /// The state keys of the callbacks that made `stop_request`.
    #[serde(default)]
    pub stop_requesters: BTreeSet<String>,
    pub stop_reason: Option<StopReason>,
    /// Absolute, or relative to the run directory.
    pub best_checkpoint: Option<PathBuf>,
    /// The checkpoints that callbacks keep, so that no two callbacks choose the same path.
    #[serde(rename = "claimed_files")]
    pub kept_checkpoints: BTreeSet<PathBuf>,
    /// The latest evaluation of each stage, which a resumed loop returns instead of running it.
    pub results: BTreeMap<Stage, Metrics>,
}

impl Progress {
    /// The innermost built-in cursor that is active.
    pub fn level(&self) -> Level {
        match (self.phase, self.epoch_tick, self.batch_tick) {
            (TrainingPhase::Running, _, Some(_)) => Level::Batch,
            (TrainingPhase::Running, Some(_), _) => Level::Epoch,
            (TrainingPhase::Running, ..) => Level::Training,
            _ => Level::Scope,
        }
    }

    /// Discards the current batch, and the index loops at `level` or deeper that `break` has left.
    #[inline]
    pub fn leave_level(&mut self, level: Level) {
        self.index_loops.retain(|index_loop| index_loop.level < level);
        self.batch_tick = None;
    }
}

/// The state of the training in the current scope.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum TrainingPhase {
    /// Before `on_train_start`.
    #[default]
    NotStarted,
    /// From `on_train_start` to `on_train_end`, inclusive.
    Running,
    /// After `on_train_end`.
    Done,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Level {
    Scope,
    Training,
    Epoch,
    Batch,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct IndexLoop {
    pub key: String,
    pub index: usize,
    pub tick: u64,
    pub level: Level,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum PlannedBatches {
    #[default]
    NoLoaderYet,
    #[serde(rename = "Endless")]
    Unbounded,
    #[serde(rename = "Batches")]
    Count(u64),
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Limits {
    pub max_epochs: Option<u64>,
    pub max_steps: Option<u64>,
}

/// The state of dynamic loss scaling under `16-mixed`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct LossScale {
    pub factor: f64,
    #[serde(rename = "good_steps")]
    pub steps_since_overflow: u32,
}

impl Default for LossScale {
    fn default() -> Self {
        Self { factor: 65_536.0, steps_since_overflow: 0 }
    }
}

/// Why a training ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum StopReason {
    /// It reached `max_epochs`.
    MaxEpochs,
    /// It reached `max_steps`.
    MaxSteps,
    /// It reached `max_time`.
    MaxTime,
    /// A hook, such as that of early stopping, requested it with this reason.
    Requested(String),
    /// A custom loop returned.
    LoopEnded,
}

impl fmt::Display for StopReason {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::MaxEpochs => "it reached `max_epochs`",
            Self::MaxSteps => "it reached `max_steps`",
            Self::MaxTime => "it reached `max_time`",
            Self::Requested(reason) => reason,
            Self::LoopEnded => "its loop ended",
        })
    }
}
