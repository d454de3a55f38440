//! The state that a loop stores in the run: scopes, values, snapshots and restarts.

use super::Run;
use crate::api::Optimizers;
use crate::backend::{Backend, State, Tensor};
use crate::base::{files, seed};
use crate::checkpoint::{Limits, Progress, ScopeFrame, TrainingPhase, restore_task, snapshot_task};
use crate::optimization::TrainingAdapter;
use anyhow::{Context, Result, ensure};
use fulmen_state::TensorOps;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::mem;
use std::path::Path;

const RESULT_PREFIX: &str = "result:";

pub(super) struct Scopes<B: Backend> {
    /// The scopes around the one whose progress the context holds.
    pub frames: Vec<ScopeFrame>,
    /// Saved values, snapshots, scope results, and the callback states of outer scopes.
    pub store: State<B>,
}

impl<B: Backend> Default for Scopes<B> {
    fn default() -> Self {
        Self { frames: Vec::new(), store: Default::default() }
    }
}

impl<B: Backend> Scopes<B> {
    pub fn has_finished_scope(&self) -> bool {
        self.store.values().keys().any(|key| key.starts_with(RESULT_PREFIX))
    }
}

/// The set-up of the next training, for `Run::restart`.
#[derive(Clone, Debug, Default)]
pub struct Restart {
    snapshot: Option<String>,
    limits: Option<Limits>,
}

impl Restart {
    /// New optimizers, with the current task and the trainer's limits.
    pub fn new() -> Self {
        Self::default()
    }

    /// Also restores the task from the snapshot `key`.
    pub fn from_snapshot(self, key: impl Into<String>) -> Self {
        Self { snapshot: Some(key.into()), ..self }
    }

    /// Trains for `epochs`, instead of the trainer's `max_epochs` and `max_steps`.
    pub fn max_epochs(mut self, epochs: u64) -> Self {
        self.limits.get_or_insert_default().max_epochs = Some(epochs);
        self
    }

    /// Trains for `steps`, instead of the trainer's `max_epochs` and `max_steps`.
    pub fn max_steps(mut self, steps: u64) -> Self {
        self.limits.get_or_insert_default().max_steps = Some(steps);
        self
    }
}

impl<B: TrainingAdapter> Run<'_, B> {
    /// Runs a named part of the loop once, with its own progress, callback states and metrics.
    /// After a resume, a finished scope returns its stored result without running.
    pub fn scope<T: Serialize + DeserializeOwned>(
        &mut self,
        name: &str,
        body: impl FnOnce(&mut Run<B>) -> Result<T>,
    ) -> Result<T> {
        let key = format!("{RESULT_PREFIX}{}/{name}", self.engine.cx.scope());
        let has_run = self.scopes.store.contains(&key);
        if !(has_run && self.is_resuming()) {
            ensure!(!has_run, "the scope `{name}` has already run: add an index to its name");
            self.enter_scope(name)?;
            let result = body(self)?;
            self.exit_scope()?;
            self.scopes.store.put(&key, &result)?;
        }
        self.reseed_loop(&key);
        self.scopes.store.get(&key)
    }

    fn enter_scope(&mut self, name: &str) -> Result<()> {
        let is_file_name = !name.contains('/') && files::contained(name) == Path::new(name);
        ensure!(
            is_file_name,
            "`{name}` cannot name a scope, because it is not a valid directory name"
        );
        let depth = self.engine.cx.position.scope.len();
        if self.is_resuming() {
            if self.scopes.frames.get(depth).is_none_or(|frame| frame.inner_name != name) {
                return Err(self.create_seek_error());
            }
        } else {
            let (cx, receivers) = (&mut self.engine.cx, &mut self.engine.hooks.receivers);
            let is_idle =
                cx.progress.phase != TrainingPhase::Running && cx.position.evaluation.is_none();
            ensure!(
                is_idle,
                "the scope `{name}` must enclose a training or an evaluation, not be inside one"
            );
            cx.write_row()?;
            let callback_states = receivers.save_callback_states()?.deep_copy();
            self.scopes.store.put_child(&format!("callbacks:{depth}"), callback_states);
            receivers.load_callback_states(&receivers.initial_states.shallow_clone())?;
            let stream = seed::hash_name(&format!("{}/{name}", cx.scope()));
            self.scopes.frames.push(ScopeFrame {
                inner_name: name.to_owned(),
                progress: mem::replace(
                    &mut cx.progress,
                    Progress { stream, ..Progress::default() },
                ),
                metrics: mem::take(&mut cx.metrics.store),
            });
            cx.position.call_index = 0;
        }
        self.engine.cx.position.scope.push(name.to_owned());
        self.reseed_loop("");
        Ok(())
    }

    fn exit_scope(&mut self) -> Result<()> {
        if self.is_resuming() {
            return Err(self.create_seek_error());
        }
        self.engine.cx.write_row()?;
        self.write_requested_checkpoints(None)?;
        let frame = self.scopes.frames.pop().context("no scope is active")?;
        let cx = &mut self.engine.cx;
        cx.position.scope.pop();
        (cx.progress, cx.position.call_index) = (frame.progress, 0);
        let inner_metrics = mem::replace(&mut cx.metrics.store, frame.metrics);
        cx.metrics.store.merge_scope(&frame.inner_name, inner_metrics);
        let key = format!("callbacks:{}", self.scopes.frames.len());
        self.engine.hooks.receivers.load_callback_states(&self.scopes.store.child(&key))?;
        self.scopes.store.put_child(&key, Default::default());
        Ok(())
    }

    /// Gives the loop's own code the same random numbers whether or not a resume has skipped to it.
    pub(super) fn reseed_loop(&mut self, key: &str) {
        let cx = &mut self.engine.cx;
        cx.reseed(cx.derive_seed(seed::hash_name(&cx.scope()), seed::hash_name(key), 0));
    }

    /// The value under `key`, which `init` creates on first use.
    pub fn get_or_insert_value<T: Serialize + DeserializeOwned>(
        &mut self,
        key: &str,
        init: impl FnOnce() -> T,
    ) -> Result<T> {
        let (store, key) = (&mut self.scopes.store, format!("value:{key}"));
        // `State::contains` would also match children, such as `best/acc` for `best`.
        if !store.values().contains_key(&key) {
            store.put(&key, &init())?;
        }
        store.get(&key)
    }

    /// Replaces the value under `key`.
    pub fn set_value<T: Serialize>(&mut self, key: &str, value: &T) -> Result<()> {
        if self.is_resuming() {
            Ok(())
        } else {
            self.scopes.store.put(&format!("value:{key}"), value)
        }
    }

    /// A copy of the tensor under `key`, on the run's device.
    pub fn get_tensor(&self, key: &str) -> Option<Tensor<B>> {
        let tensor = self.scopes.store.tensor(&format!("tensor:{key}")).ok()?;
        Some(self.engine.cx.backend.move_to_device(&tensor))
    }

    /// Stores a detached copy of `tensor` under `key`, or removes the key.
    pub fn set_tensor(&mut self, key: &str, tensor: Option<&Tensor<B>>) {
        let key = format!("tensor:{key}");
        match tensor {
            _ if self.is_resuming() => {}
            Some(tensor) => {
                self.scopes.store.put_tensor(&key, &B::Tensors::copy(&B::Tensors::detach(tensor)))
            }
            None => self.scopes.store.retain(|other| other != key),
        }
    }

    /// Stores a copy of the task under `key`: its weights, modes, frozen parameters and state.
    pub fn save_snapshot(&mut self, key: &str) -> Result<()> {
        if !self.is_resuming() {
            let snapshot = snapshot_task::<B>(self.task, B::Tensors::copy)?;
            self.scopes.store.put_child(&format!("snapshot:{key}"), snapshot);
        }
        Ok(())
    }

    /// Restores the task from the snapshot `key`.
    pub fn restore_snapshot(&mut self, key: &str) -> Result<()> {
        if self.is_resuming() {
            return Ok(());
        }
        let snapshot = self.scopes.store.child(&format!("snapshot:{key}"));
        ensure!(!snapshot.is_empty(), "there is no snapshot `{key}`: call `run.snapshot` first");
        restore_task::<B>(self.task, &snapshot)
    }

    /// Prepares the training of the scope, which will configure new optimizers and schedulers.
    pub fn restart(&mut self, restart: Restart) -> Result<()> {
        if !self.is_resuming() {
            let progress = &mut self.engine.cx.progress;
            ensure!(
                progress.phase == TrainingPhase::NotStarted,
                "`restart` must be called in a new scope, before its training"
            );
            progress.limits = restart.limits;
            restart.snapshot.map_or(Ok(()), |key| self.restore_snapshot(&key))?;
        }
        self.engine.cx.optimizers = Optimizers::default();
        Ok(())
    }
}
