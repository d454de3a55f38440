//! Validates a checkpoint against the current run, and restores its state.

use super::outputs::move_outputs;
use super::safe_point::SAFE_POINT_CALL_INDEX;
use super::seek::Seek;
use super::{Run, Unwind};
use crate::api::{Arguments, Callback, CallbackRole, Optimizers};
use crate::backend::{Backend, Receiver, Strategy};
use crate::base::Stage;
use crate::checkpoint::compare::{
    find_differences, join_differences, remove_new_arguments, require_unchanged,
};
use crate::checkpoint::{
    Checkpoint, FixedSettings, ResumeState, RunDirectory, RunPosition, Settings, TaskFlags,
    TrainingPhase, load_data_state,
};
use crate::config_error;
use crate::distributed::{Topic, broadcast_checkpoint, select_rank_state};
use crate::hooks::Hook;
use crate::optimization::TrainingAdapter;
use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::path::PathBuf;

/// The options that determine when a training ends.
const LIMIT_OPTIONS: [&str; 5] = ["max_epochs", "max_steps", "max_time", "min_epochs", "min_steps"];

/// A checkpoint to resume or evaluate.
pub(crate) struct Resume<B: Backend> {
    pub checkpoint: Checkpoint<B>,
    pub source: ResumeSource,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum ResumeSource {
    /// The recovery checkpoint of this run.
    Last,
    /// The one before it, with the error of the last.
    Previous(String),
    /// A checkpoint of another run.
    OtherRun,
}

pub(super) struct ResumeProgress<B: Backend> {
    /// Set until the resumed loop reaches its checkpoint.
    pub seek: Option<Seek<B>>,
    /// The checksum of the other run's checkpoint from which this run started.
    pub origin: Option<String>,
    /// The number of ranks that wrote the checkpoint, if it differs from the current one.
    stored_world_size: Option<usize>,
    pub was_finished: bool,
}

impl<B: Backend> Default for ResumeProgress<B> {
    fn default() -> Self {
        Self { seek: None, origin: None, stored_world_size: None, was_finished: false }
    }
}

fn find_changed_limits(stored: &Settings, current: &Settings) -> Vec<String> {
    let (stored, current) = (&stored.mutable["trainer"], &current.mutable["trainer"]);
    LIMIT_OPTIONS
        .iter()
        .flat_map(|name| find_differences(name, &stored[name], &current[name]))
        .collect()
}

impl<B: TrainingAdapter> Run<'_, B> {
    pub(super) fn get_settings(&self) -> Result<Settings> {
        let cx = &self.engine.cx;
        let mut options = serde_json::to_value(&cx.options)?;
        options["default_root_dir"].take();
        let mut platform = cx.backend.describe_platform();
        platform.insert("world_size".into(), cx.world_size().into());
        Ok(Settings {
            fixed: FixedSettings {
                seed: cx.seed().into(),
                task: json!(self.spec.blueprint.values()),
                config: json!(self.spec.config.as_ref().map(|config| &config.fixed)),
            },
            mutable: json!({ "trainer": options, "task": self.task.name() }),
            platform: platform.into(),
        })
    }

    pub(super) fn load_for_evaluation(&mut self, mut checkpoint: Checkpoint<B>) -> Result<()> {
        self.call_load_hook(&mut checkpoint)?;
        self.restore_task_and_data(&checkpoint)?;
        let progress = &mut self.engine.cx.progress;
        (progress.epoch, progress.global_step) = (checkpoint.epoch()?, checkpoint.global_step()?);
        Ok(())
    }

    fn call_load_hook(&mut self, checkpoint: &mut Checkpoint<B>) -> Result<()> {
        self.engine.dispatch(Hook::OnLoadCheckpoint, self.task, Arguments::Checkpoint(checkpoint))
    }

    pub(super) fn restore_task_and_data(&mut self, checkpoint: &Checkpoint<B>) -> Result<()> {
        checkpoint.load_into(self.task)?;
        let backend = &self.engine.cx.backend;
        if checkpoint.get_summary()?.data_module.as_deref()
            == backend.with_data_module(|data| data.name())
        {
            load_data_state(backend, &checkpoint.state.child("data"))?;
        }
        Ok(())
    }

    /// Validates a checkpoint against this run, and restores what the loop needs to reach it.
    pub(super) fn begin_seek(
        &mut self,
        Resume { mut checkpoint, source }: Resume<B>,
    ) -> Result<()> {
        if checkpoint.get_resume_child().is_empty() {
            return Err(config_error!(
                "that checkpoint holds only weights, so a fit cannot resume from it: pass it as `init_weights`"
            ));
        }
        let (state, size_change) = select_rank_state(&self.engine.cx.channel, &mut checkpoint)?;
        if size_change.as_ref().is_some_and(|change| change.discards_state) {
            let message = "The tasks, data modules, streams or probes of the ranks had different \
                states. All resume from the state of rank 0.";
            self.engine.cx.notice(message.into());
        }
        self.resume.stored_world_size = size_change.map(|change| change.stored_size);
        self.check_fixed_settings(&checkpoint, state.position.settings.fixed.clone())?;
        self.resume.origin = match source {
            ResumeSource::OtherRun => Some(checkpoint.checksum.clone()),
            _ => state.values.origin.clone(),
        };
        self.call_load_hook(&mut checkpoint)?;
        if !self.engine.hooks.receivers.has_role(CallbackRole::WeightAveraging) {
            checkpoint.take_average();
        }
        self.restore_run(&checkpoint, &state)?;
        let replayed_calls = Default::default();
        self.resume.seek =
            Some(Seek { checkpoint, source, state, replayed_calls, are_loaders_restored: false });
        Ok(())
    }

    fn check_fixed_settings(
        &self,
        checkpoint: &Checkpoint<B>,
        mut stored: FixedSettings,
    ) -> Result<()> {
        let current = self.get_settings()?.fixed;
        // Parsing the stored configs again adds the defaults of fields that were added since.
        let stored_config = checkpoint.config().zip(self.spec.fixed_config_parser.as_ref());
        if let Some(fixed) = stored_config.and_then(|(document, parse)| parse(&document).ok()) {
            stored.config = fixed;
        }
        if let Some(blueprint) = &self.spec.stored_blueprint {
            stored.task = json!(blueprint.values());
        }
        // A run that a program started can resume under a config, and vice versa.
        if !stored.config.is_null() && !current.config.is_null() {
            require_unchanged("", &stored.config, &current.config)?;
        }
        require_unchanged("seed", &stored.seed, &current.seed)?;
        require_unchanged("task", &stored.task, &current.task)
    }

    fn restore_run(&mut self, checkpoint: &Checkpoint<B>, state: &ResumeState<B>) -> Result<()> {
        self.restore_task_and_data(checkpoint)?;
        TaskFlags::load::<B>(self.task, &state.flags)?;
        self.restore_position(state.position.clone());
        self.scopes.store = state.store.shallow_clone();
        self.outputs.training = move_outputs(&self.engine.cx.backend, &state.outputs);
        let unmatched = self.engine.hooks.receivers.load_callback_states(&state.callbacks)?;
        if !unmatched.is_empty() {
            let keys = unmatched.join(", ");
            self.engine.cx.notice(format!(
                "These callbacks are only in the checkpoint or only in this run: {keys}."
            ));
        }
        Ok(())
    }

    fn restore_position(&mut self, position: RunPosition) {
        let cx = &mut self.engine.cx;
        self.scopes.frames = position.frames;
        (cx.progress, cx.metrics.store) = (position.progress, position.metrics);
        cx.stopwatch.restart_from(position.time.unwrap_or_default());
    }

    fn restore_optimizers(&mut self, state: &ResumeState<B>) -> Result<()> {
        let Some(stored) = &state.values.optimizer_settings else {
            self.engine.cx.optimizers = Optimizers::default();
            return Ok(());
        };
        self.ensure_optimizers()?;
        let optimizers = &mut self.engine.cx.optimizers;
        let mut current = optimizers.get_settings()?;
        remove_new_arguments(stored, &mut current);
        require_unchanged("", stored, &current)?;
        optimizers.load_state(&state.optimizers, self.task)
    }

    /// Restores all state, now that the loop has reached the checkpoint.
    pub(super) fn finish_resume(&mut self, seek: Seek<B>) -> Result<()> {
        let Seek { checkpoint, source, state, .. } = seek;
        // Again, because `on_fit_start` and the loop's own code have run since `begin_seek`.
        self.restore_run(&checkpoint, &state)?;
        self.restore_optimizers(&state)?;
        let (cx, hooks) = (&mut self.engine.cx, &mut self.engine.hooks);
        if let Some(observer) = &mut hooks.observer {
            observer.load_state(&state.probes, cx)?;
        }
        cx.position.call_index = SAFE_POINT_CALL_INDEX;
        cx.files.save_requests.clear();
        cx.loggers.pending_artifacts.clear();

        let current = self.get_settings()?;
        let is_stop_withdrawn = self.withdraw_stop_request(&state)?;
        let mut finished_files = Vec::new();
        if source == ResumeSource::Last
            && let Some(finished) = self.broadcast_final_checkpoint()?
        {
            let position = finished.get_finished_position()?;
            finished_files.extend(position.progress.kept_checkpoints.iter().cloned());
            if !is_stop_withdrawn && find_changed_limits(&position.settings, &current).is_empty() {
                self.restore_finished_run(finished, position, &current)?;
                return Err(Unwind::Finished.into());
            }
        }
        self.report_changed_settings(&state.position.settings, &current)?;
        self.report_total_batch_size();
        if self.engine.cx.progress.phase != TrainingPhase::NotStarted {
            self.engine.cx.plan.validates = self.can_validate();
        }
        self.reopen_run_directory(&source, &state, &finished_files)?;
        self.checkpointer.is_up_to_date = source == ResumeSource::Last && !is_stop_withdrawn;
        Ok(())
    }

    /// Discards a stop request whose callbacks have been removed or no longer confirm it.
    fn withdraw_stop_request(&mut self, state: &ResumeState<B>) -> Result<bool> {
        let (cx, receivers) = (&mut self.engine.cx, &self.engine.hooks.receivers);
        let is_running = cx.progress.phase == TrainingPhase::Running;
        let Some(reason) = cx.progress.stop_request.clone().filter(|_| is_running) else {
            return Ok(false);
        };
        let mut requesters = Vec::from_iter(cx.progress.stop_requesters.clone());
        if let (true, Some(monitor)) = (requesters.is_empty(), reason.split('`').nth(1)) {
            // Release 0.1.0 stored no requester, but the reasons of EarlyStopping quote its monitor.
            requesters = state.callbacks.get("keys")?;
            requesters.retain(|key| key.starts_with(&format!("EarlyStopping({monitor}, ")));
        }
        let is_withdrawn = !requesters.is_empty()
            && !requesters.iter().any(|key| receivers.confirms_stop(key, cx));
        if !cx.channel.broadcast_from_rank_zero(Topic::Checkpoint, &is_withdrawn)? {
            return Ok(false);
        }
        cx.progress.stop_request = None;
        cx.progress.stop_requesters.clear();
        cx.notice(format!("Training continues, because this stop no longer applies: {reason}."));
        Ok(true)
    }

    fn broadcast_final_checkpoint(&self) -> Result<Option<Checkpoint<B>>> {
        let cx = &self.engine.cx;
        let run_dir = cx.existing_run_dir().filter(|_| cx.rank() == 0);
        // If it is unreadable, the end of the fit runs again and writes a new one.
        let checkpoint =
            run_dir.and_then(|path| Checkpoint::read(path.join(RunDirectory::FINAL)).ok());
        broadcast_checkpoint(&cx.channel, checkpoint)
    }

    /// Restores the task as the finished fit left it.
    fn restore_finished_run(
        &mut self,
        mut checkpoint: Checkpoint<B>,
        position: RunPosition,
        current: &Settings,
    ) -> Result<()> {
        let changes = find_differences("", &position.settings.mutable, &current.mutable);
        self.call_load_hook(&mut checkpoint)?;
        self.restore_task_and_data(&checkpoint)?;
        self.restore_position(position);
        self.resume.was_finished = true;
        let cx = &mut self.engine.cx;
        cx.position.scope.clear();
        let reason = cx.stop_reason().map_or(String::new(), |reason| format!(": {reason}"));
        cx.notice(format!("This run is already finished{reason}."));
        if !changes.is_empty() {
            cx.notice(format!(
                "No training is left for these changes to affect: {}.",
                join_differences(&changes)
            ));
        }
        Ok(())
    }

    fn report_changed_settings(&mut self, stored: &Settings, current: &Settings) -> Result<()> {
        let cx = &mut self.engine.cx;
        let has_ended_training = cx.progress.phase == TrainingPhase::Done
            || cx.progress.epochs_exhausted
            || self.scopes.has_finished_scope();
        let limits = find_changed_limits(stored, current);
        if has_ended_training && !limits.is_empty() {
            return Err(config_error!(
                "{}, but a part of this run has already ended under the old limit: start a new run directory",
                join_differences(&limits)
            ));
        }
        for (prefix, stored, current) in [
            ("From here on", &stored.mutable, &current.mutable),
            (
                "Results may differ from an uninterrupted run's in their last bits",
                &stored.platform,
                &current.platform,
            ),
        ] {
            let changes = find_differences("", stored, current);
            if !changes.is_empty() {
                cx.notice(format!("{prefix}: {}.", join_differences(&changes)));
            }
        }
        Ok(())
    }

    /// Reports the effect of a changed number of ranks, or strategy, on the samples per step.
    fn report_total_batch_size(&mut self) {
        let (is_round_robin, cx) = (self.loaders.uses_round_robin(Stage::Fit), &mut self.engine.cx);
        let Some(shard) = cx.plan.shard else { return };
        let (world_size, stored_factor) = (shard.ranks, shard.batches_per_step);
        let factor = if cx.strategy.divides_batch_size() { 1 } else { world_size };
        match self.resume.stored_world_size {
            Some(stored_size) if is_round_robin => cx.notice(format!(
                "The training loader cannot split its batches, so the total batch changes: a step took \
                 {stored_size} of them, and now takes {world_size}."
            )),
            stored_size if !is_round_robin && (stored_size.is_some() || factor != stored_factor) => cx.notice(format!(
                "The total batch stays {stored_factor} times `batch_size`, now divided by {world_size}."
            )),
            _ => {}
        }
    }

    /// Makes the first changes to the run directory, after every check that can reject the resume.
    /// `finished_files` are the checkpoints that a finished fit kept.
    fn reopen_run_directory(
        &mut self,
        source: &ResumeSource,
        state: &ResumeState<B>,
        finished_files: &[PathBuf],
    ) -> Result<()> {
        let (cx, callbacks) = (&mut self.engine.cx, &mut self.engine.hooks.receivers.callbacks);
        if let ResumeSource::Previous(error) = source {
            cx.notice(format!("Falling back to the previous checkpoint: {error}"));
        }
        let scope = if cx.position.scope.is_empty() {
            String::new()
        } else {
            format!(" of `{}`", cx.scope())
        };
        cx.notice(format!("Resuming from step {}{scope}.", cx.global_step()));
        let is_other_run = *source == ResumeSource::OtherRun;
        if is_other_run {
            cx.progress.kept_checkpoints.clear();
            callbacks.iter_mut().for_each(|callback| callback.clear_checkpoint_list());
        } else if cx.rank() == 0 {
            let directory = &mut cx.files.directory;
            directory.reopen(&state.values.obsolete, *source != ResumeSource::Last)?;
            if cx.progress.phase == TrainingPhase::Running && self.scopes.frames.is_empty() {
                directory.roll_back_checkpoints(
                    &cx.progress.kept_checkpoints,
                    finished_files,
                    cx.progress.global_step,
                )?;
            }
        }
        // Another callback may name the best checkpoint only after the one that named it is removed.
        let is_kept = |path: &mut PathBuf| {
            callbacks.iter().any(|callback| callback.keeps_checkpoint_at(path))
        };
        cx.progress.best_checkpoint.take_if(|path| is_other_run || !is_kept(path));
        self.checkpointer.last_save = cx.clock();
        self.validation.last_clock = cx.clock();
        self.open_loggers((!is_other_run).then_some(&state.loggers))
    }
}
