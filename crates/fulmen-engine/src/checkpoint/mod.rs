//! Checkpoints in memory and on disk. `docs/checkpoints.md` describes the format.

pub mod compare;
mod format;
mod progress;
mod run_directory;
mod schema;
mod task_state;
mod writer;

pub use format::NewerFormat;
pub use progress::{StopReason, TrainingPhase};
pub use run_directory::RunDirectory;

pub(crate) use progress::{IndexLoop, Level, Limits, LossScale, PlannedBatches, Progress};
pub(crate) use schema::{
    FixedSettings, RankLayout, ResumeState, ResumeValues, RunPosition, SafePointKind, ScopeFrame,
    Settings, Summary,
};
pub(crate) use task_state::{
    TaskFlags, load_data_state, restore_task, save_data_state, snapshot_task,
};
pub(crate) use writer::{Job, Target, Writer};

use crate::backend::{Backend, State, Weights};
use anyhow::{Context, Result, ensure};
use fulmen_state::{TensorFile, TensorOps};
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};
use std::{fmt, mem};

/// The child of the resume state with the trained weights, if `weights` holds their average.
const TRAINED_WEIGHTS: &str = "trained_weights";

/// A request for a checkpoint, which a hook passes to `request_checkpoint`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SaveRequest {
    /// The destination, absolute or relative to the run directory. The save fails if a file that
    /// this run did not write is there.
    pub path: PathBuf,
    /// Omit the state that only a resume needs.
    pub weights_only: bool,
    /// Files to delete after the write. Those that this run did not write are kept.
    pub replaces: Vec<PathBuf>,
}

impl SaveRequest {
    /// A request for a full checkpoint that replaces no file.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), weights_only: false, replaces: Vec::new() }
    }
}

/// The weights and the state of a run at one step.
pub struct Checkpoint<B: Backend> {
    /// The parameters and buffers, under PyTorch's names.
    pub weights: Weights<B>,
    /// All other state. `on_save_checkpoint` may add its own keys.
    pub state: State<B>,
    /// The checksum of the file from which it was read.
    pub(crate) checksum: String,
}

impl<B: Backend> Default for Checkpoint<B> {
    fn default() -> Self {
        Self { weights: Weights::<B>::new(), state: Default::default(), checksum: String::new() }
    }
}

impl<B: Backend> fmt::Debug for Checkpoint<B> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { weights, state, .. } = self;
        f.debug_struct("Checkpoint").field("weights", weights).field("state", state).finish()
    }
}

impl<B: Backend> Checkpoint<B> {
    /// Reads a file and verifies its checksum. Nothing in the file is executed.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let checkpoint = TensorFile::read(path).and_then(format::decode_file);
        checkpoint.with_context(|| format!("could not load the checkpoint {}", path.display()))
    }

    /// [`read`](Self::read) for a file that is in memory.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        format::decode_file(TensorFile::from_bytes(bytes)?)
    }

    /// The file to evaluate in a run directory: its best checkpoint, else its last.
    pub fn find_in(run_dir: impl AsRef<Path>) -> Result<PathBuf> {
        run_directory::find_best_or_last::<B>(run_dir.as_ref())
    }

    /// The number of finished epochs.
    pub fn epoch(&self) -> Result<u64> {
        self.state.get("epoch")
    }

    /// The number of optimizer steps.
    pub fn global_step(&self) -> Result<u64> {
        self.state.get("global_step")
    }

    /// The config of the run that wrote it, if that run had one.
    pub fn config(&self) -> Option<serde_json::Value> {
        self.state.get::<Option<serde_json::Value>>("config").ok().flatten()
    }

    /// The config and data info from which the task was built, if it was built lazily.
    pub fn blueprint(&self) -> Option<State<B>> {
        Some(self.state.child("blueprint")).filter(|blueprint| !blueprint.is_empty())
    }

    /// Loads the weights, and the state that the task's `state_dict` saved, into `task`.
    pub fn load_into(&self, task: &mut B::Task) -> Result<()> {
        task_state::load_task::<B>(task, &self.state.child("task"), &self.weights)
    }

    /// For `on_save_checkpoint`: replaces `weights` with `average`, and keeps the trained weights
    /// for a resume.
    pub fn store_average(&mut self, average: Weights<B>) -> Result<()> {
        let trained = mem::replace(&mut self.weights, average);
        let mut resume = self.get_resume_child();
        if !resume.is_empty() {
            ensure!(!resume.contains(TRAINED_WEIGHTS), "a run supports only one weight average");
            resume.put_child(TRAINED_WEIGHTS, State::<B>::from_parts(Default::default(), trained));
            self.state.put_child("resume", resume);
        }
        Ok(())
    }

    /// For `on_load_checkpoint`: reverses [`store_average`](Self::store_average), and returns the
    /// average if there is one.
    pub fn take_average(&mut self) -> Option<Weights<B>> {
        let (_, trained) = self.get_resume_child().child(TRAINED_WEIGHTS).into_parts();
        (!trained.is_empty()).then(|| mem::replace(&mut self.weights, trained))
    }

    /// The state that only a resume needs. It is empty in a weights-only checkpoint.
    pub(crate) fn get_resume_child(&self) -> State<B> {
        self.state.child("resume")
    }

    pub(crate) fn without_resume_state(&self) -> Self {
        let mut state = self.state.shallow_clone();
        state.put_child("resume", Default::default());
        let weights = self.weights.iter();
        let weights = weights.map(|(name, tensor)| (name.clone(), B::Tensors::share(tensor)));
        Self { weights: weights.collect(), state, checksum: String::new() }
    }
}
