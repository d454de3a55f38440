//! Safe points, at which no accumulation window is open and no hook is running, and the
//! checkpoints that are created at them.

use super::Run;
use super::checkpointer::{ReservedFile, find_obsolete_files};
use crate::api::Arguments;
use crate::backend::{Parameter, Receiver, State, Task};
use crate::base::Interrupted;
use crate::checkpoint::{
    Checkpoint, Job, ResumeState, ResumeValues, RunDirectory, RunPosition, SafePointKind,
    SaveRequest, Summary, TaskFlags, save_data_state,
};
use crate::distributed::{Topic, all_gather_rank_states};
use crate::hooks::Hook;
use crate::optimization::TrainingAdapter;
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use std::mem;
use std::path::PathBuf;
use std::time::Duration;

/// The call index from a safe point on. A resumed run could not know the actual one.
pub(super) const SAFE_POINT_CALL_INDEX: u64 = 1 << 62;

/// A rank's message at a safe point.
#[derive(Serialize, Deserialize)]
struct ControlState {
    signal: Option<i32>,
    stop_request: Option<String>,
    save_requests: Vec<SaveRequest>,
    best_checkpoint: Option<PathBuf>,
    time: Duration,
}

/// The signal that any rank has received.
pub(super) struct PendingSignal(Option<i32>);

impl PendingSignal {
    pub fn into_result(self) -> Result<()> {
        self.0.map_or(Ok(()), |signal| Err(Interrupted::new(signal).into()))
    }
}

impl<B: TrainingAdapter> Run<'_, B> {
    /// Saves if that is due or a signal has arrived, and returns the signal as an error.
    pub(super) fn handle_safe_point(&mut self, kind: &SafePointKind) -> Result<()> {
        self.checkpointer.is_up_to_date = false;
        self.engine.cx.position.call_index = SAFE_POINT_CALL_INDEX;
        self.engine.cx.write_row()?;
        self.checkpointer.writer.poll()?;
        let mut result = self.sync_control_state()?.into_result();
        if let Some(observe) = &self.spec.safe_point_observer {
            result = result.and(observe(self.create_checkpoint(Some(kind))?.encode_file()?));
        }
        let cx = &self.engine.cx;
        let is_due = cx.options.save_every.has_passed(
            self.checkpointer.last_save,
            cx.clock(),
            cx.position.epoch_length,
        );
        if result.is_err() || is_due || !cx.files.save_requests.is_empty() {
            self.write_recovery_checkpoint(kind)?;
        }
        result
    }

    /// Applies any rank's signal, stop request and save requests, and rank 0's clock, to all ranks.
    #[inline]
    pub(super) fn sync_control_state(&mut self) -> Result<PendingSignal> {
        let cx = &mut self.engine.cx;
        let signal = cx.backend.poll_interrupt();
        if !cx.channel.is_distributed() {
            return Ok(PendingSignal(signal));
        }
        let mut save_requests = mem::take(&mut cx.files.save_requests);
        // Each rank has its own checkpoint callbacks, but only those of rank 0 see the files.
        save_requests.retain(|request| {
            cx.rank() == 0 || !cx.progress.kept_checkpoints.contains(&request.path)
        });
        let local = ControlState {
            signal,
            stop_request: cx.progress.stop_request.take(),
            save_requests,
            best_checkpoint: cx.progress.best_checkpoint.take(),
            time: cx.stopwatch.local_time(),
        };
        let mut all = cx.channel.all_gather_checked(Topic::SafePoint, &local)?;
        cx.stopwatch.synchronized_time = Some(all[0].time);
        cx.progress.best_checkpoint = all[0].best_checkpoint.take();
        cx.progress.stop_request = all.iter_mut().find_map(|state| state.stop_request.take());
        let merged = &mut cx.files.save_requests;
        *merged = mem::take(&mut all[0].save_requests);
        for request in all.iter_mut().flat_map(|state| mem::take(&mut state.save_requests)) {
            if merged.iter().all(|existing| existing.path != request.path) {
                merged.push(request);
            }
        }
        Ok(PendingSignal(all.iter().find_map(|state| state.signal)))
    }

    /// Writes the recovery checkpoint and the requested ones.
    pub(super) fn write_recovery_checkpoint(&mut self, kind: &SafePointKind) -> Result<()> {
        self.checkpointer.writer.wait()?;
        if let Some(job) = self.prepare_recovery_job(kind)? {
            self.checkpointer.writer.start(job)?;
        }
        let checkpointer = &mut self.checkpointer;
        (checkpointer.last_save, checkpointer.last_kind) = (self.engine.cx.clock(), kind.clone());
        checkpointer.is_up_to_date = true;
        Ok(())
    }

    /// Returns `None` if there is nothing to write.
    pub(super) fn prepare_recovery_job(&mut self, kind: &SafePointKind) -> Result<Option<Job>> {
        if self.checkpointer.is_up_to_date || !self.engine.cx.writes_checkpoints() {
            return Ok(None);
        }
        let checkpoint = self.create_checkpoint(Some(kind))?;
        self.checkpointer.create_job(&mut self.engine.cx, checkpoint, Some(ReservedFile::Recovery))
    }

    /// Writes only the requested checkpoints. Without `kind`, they cannot be resumed.
    pub(super) fn write_requested_checkpoints(
        &mut self,
        kind: Option<&SafePointKind>,
    ) -> Result<()> {
        // A signal is handled at the next safe point.
        self.sync_control_state()?;
        if self.engine.cx.files.save_requests.is_empty() {
            return Ok(());
        }
        let checkpoint = self.create_checkpoint(kind)?;
        self.checkpointer.write(&mut self.engine.cx, checkpoint, None)
    }

    /// Records that the fit has finished, with the task as it is now.
    pub(super) fn write_final_checkpoint(&mut self) -> Result<()> {
        self.checkpointer.writer.wait()?;
        let cx = &self.engine.cx;
        let is_resumable =
            cx.existing_run_dir().is_some_and(|path| path.join(RunDirectory::LAST).exists());
        if !cx.writes_checkpoints()
            || !cx.channel.broadcast_from_rank_zero(Topic::Checkpoint, &is_resumable)?
        {
            return Ok(());
        }
        let mut checkpoint = self.create_checkpoint(None)?;
        checkpoint.set_finished_position(&self.get_position(&SafePointKind::TrainingEnd)?)?;
        self.checkpointer.write(&mut self.engine.cx, checkpoint, Some(ReservedFile::Final))
    }

    /// The current state, sharing the run's tensors. With `kind`, it can be resumed.
    fn create_checkpoint(&mut self, kind: Option<&SafePointKind>) -> Result<Checkpoint<B>> {
        self.engine.cx.metrics.flush_deferred(self.task)?;
        let cx = &self.engine.cx;
        for (path, parameter) in self.task.list_parameters() {
            // A frozen parameter may be a mask that contains infinities.
            ensure!(
                !parameter.requires_gradient() || parameter.is_finite()?,
                "`{path}` is NaN or infinite after step {}, so training stops and no checkpoint is \
                 replaced: lower the learning rate",
                cx.global_step()
            );
        }
        let mut state = State::<B>::new();
        state.put_fields(&Summary {
            epoch: cx.epoch(),
            global_step: cx.global_step(),
            seed: cx.seed(),
            best_checkpoint: cx.progress.best_checkpoint.clone(),
            config: self.spec.config.as_ref().map(|config| config.document.clone()),
            data_module: cx.backend.with_data_module(|data| data.name().to_owned()),
        })?;
        state.put_child("blueprint", self.spec.blueprint.shallow_clone());
        state.put_child("task", self.task.save_state().context("the task's `state_dict` failed")?);
        state.put_child("data", save_data_state(&cx.backend)?);
        if let Some(kind) = kind {
            state.put_child("resume", self.save_resume_state(kind)?.into_state()?);
        }
        let mut checkpoint =
            Checkpoint { weights: self.task.get_weights(), state, checksum: String::new() };
        self.engine.dispatch(
            Hook::OnSaveCheckpoint,
            self.task,
            Arguments::Checkpoint(&mut checkpoint),
        )?;
        let cx = &self.engine.cx;
        if let Some(shard) = cx.plan.shard.filter(|_| kind.is_some()) {
            all_gather_rank_states(&cx.channel, shard, &mut checkpoint)?;
        }
        Ok(checkpoint)
    }

    fn save_resume_state(&mut self, kind: &SafePointKind) -> Result<ResumeState<B>> {
        let position = self.get_position(kind)?;
        let (cx, hooks) = (&mut self.engine.cx, &mut self.engine.hooks);
        let optimizer_settings =
            cx.optimizers.is_configured().then(|| cx.optimizers.get_settings());
        let probes = hooks.observer.as_mut().map(|observer| observer.save_state(cx));
        Ok(ResumeState {
            position,
            values: ResumeValues {
                origin: self.resume.origin.clone(),
                obsolete: find_obsolete_files(&cx.files.save_requests),
                optimizer_settings: optimizer_settings.transpose()?,
            },
            flags: TaskFlags::save::<B>(self.task)?,
            store: self.scopes.store.shallow_clone(),
            loaders: self.loaders.save_states(cx.position.epoch_length)?,
            callbacks: hooks.receivers.save_callback_states()?,
            probes: probes.transpose()?.unwrap_or_default(),
            loggers: cx.loggers.save_states()?,
            optimizers: cx.optimizers.save_state(self.task)?,
            outputs: self.outputs.training.iter().map(State::<B>::shallow_clone).collect(),
        })
    }

    fn get_position(&self, kind: &SafePointKind) -> Result<RunPosition> {
        let cx = &self.engine.cx;
        Ok(RunPosition {
            safe_point: kind.clone(),
            frames: self.scopes.frames.clone(),
            progress: cx.progress.clone(),
            metrics: cx.metrics.store.clone(),
            time: cx.options.max_time.map(|_| cx.clock().time),
            settings: self.get_settings()?,
        })
    }
}
