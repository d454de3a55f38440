//! Requests, validates and restores the loaders, and fetches their batches.

use super::Run;
use super::loader_set::LoaderOrigin;
use crate::api::{Arguments, Loader, NamedLoaders, Pass};
use crate::backend::{Batch, Receiver, State, Strategy};
use crate::base::{Span, Stage, seed};
use crate::checkpoint::compare::{find_differences, join_differences, require_unchanged};
use crate::checkpoint::{
    PlannedBatches, Progress, TrainingPhase, load_data_state, save_data_state,
};
use crate::config_error;
use crate::dispatch::ReceiverId;
use crate::distributed::Topic;
use crate::hooks::Hook;
use crate::optimization::TrainingAdapter;
use anyhow::{Context as _, Result, ensure};
use serde_json::Value;
use std::mem;
use std::time::Instant;

/// The call index in the seeds of loader hooks and fetches.
const LOADER_CALL_INDEX: u64 = u64::MAX;

impl<B: TrainingAdapter> Run<'_, B> {
    /// Replaces the loaders of `stage`.
    pub fn set_loaders(&mut self, stage: Stage, loaders: NamedLoaders<B>) -> Result<()> {
        let cx = &self.engine.cx;
        let is_in_use = match stage {
            Stage::Fit => {
                !self.is_resuming()
                    && cx.progress.phase == TrainingPhase::Running
                    && cx.is_in_epoch()
            }
            _ => cx.position.evaluation.is_some(),
        };
        ensure!(
            !is_in_use,
            "the {} loader cannot be replaced while it is in use",
            stage.loader_kind()
        );
        self.install_loaders(stage, loaders, None)
    }

    /// The training loader, which is requested if necessary.
    pub fn get_training_loader(&mut self) -> Result<&B::Loader> {
        self.ensure_loaders(Stage::Fit)?;
        Ok(&self.loaders.get_mut(Stage::Fit, 0)?.inner)
    }

    fn install_loaders(
        &mut self,
        stage: Stage,
        loaders: NamedLoaders<B>,
        origin: Option<LoaderOrigin<B>>,
    ) -> Result<()> {
        let (count, kind) = (loaders.len(), stage.loader_kind());
        ensure!(
            stage != Stage::Fit || count <= 1,
            "there are {count} training loaders: combine their data in one"
        );
        self.loaders.insert(stage, loaders, origin, self.engine.cx.plan.shard);
        let has_custom_loop = self.spec.has_custom_loop
            || stage == Stage::Validate && self.spec.validation_loop.is_some();
        let loaders = self.loaders.list(stage);
        for (index, loader) in loaders.iter().enumerate() {
            let is_duplicate = loaders[..index].iter().any(|other| other.name == loader.name);
            ensure!(!is_duplicate, "two {kind} loaders are named `{}`", loader.name);
            loader
                .inner
                .check_settings()
                .with_context(|| format!("the {kind} loader cannot be used"))?;
            let mismatch = loader.inner.find_type_mismatch(self.task, stage);
            if let Some((actual, expected)) = mismatch.filter(|_| !has_custom_loop) {
                return Err(config_error!(
                    "the {kind} loader yields `{actual}`, but the task's step takes `{expected}`: use one type for both"
                ));
            }
        }
        if stage == Stage::Fit && count == 1 {
            self.update_epoch_length()?;
        }
        self.check_loaders_on_all_ranks(stage)
    }

    fn update_epoch_length(&mut self) -> Result<()> {
        let cx = &mut self.engine.cx;
        let length = self.loaders.count_limited_batches(Stage::Fit, 0, &cx.options)?;
        cx.position.epoch_length = length;
        if cx.progress.phase == TrainingPhase::NotStarted {
            cx.progress.planned_batches =
                length.map_or(PlannedBatches::Unbounded, PlannedBatches::Count);
        }
        Ok(())
    }

    fn check_loaders_on_all_ranks(&self, stage: Stage) -> Result<()> {
        let cx = &self.engine.cx;
        if !cx.channel.is_distributed() {
            return Ok(());
        }
        let local = self.loaders.get_settings(stage, cx.position.epoch_length)?;
        let all = cx.channel.all_gather_checked(Topic::Loaders, &local)?;
        match all.iter().position(|settings| *settings != all[0]) {
            None => Ok(()),
            Some(rank) => Err(config_error!(
                "the {} loader of rank {rank} differs from that of rank 0 ({}). The trainer shards the \
                 data, so pass the same data on all ranks, and call `seed_everything` before generating any",
                stage.loader_kind(),
                join_differences(&find_differences("", &all[0], &all[rank]))
            )),
        }
    }

    pub(super) fn has_loader(&self, stage: Stage) -> bool {
        match self.loaders.is_loaded(stage) {
            true => !self.loaders.list(stage).is_empty(),
            false => self.engine.hooks.receivers.has_receiver(Hook::get_loader_hook(stage)),
        }
    }

    pub(super) fn require_loader(&self, stage: Stage) -> Result<()> {
        match self.has_loader(stage) {
            true => Ok(()),
            false => Err(config_error!(
                "`{stage}` needs a {} loader, and there is none: pass one, or return one from `{}`",
                stage.loader_kind(),
                Hook::get_loader_hook(stage)
            )),
        }
    }

    /// Calls the loader hook of `stage`, unless its loaders exist.
    pub(super) fn ensure_loaders(&mut self, stage: Stage) -> Result<()> {
        if self.loaders.is_loaded(stage) {
            return Ok(());
        }
        let source = match self.is_provided_by_data_module(stage) {
            true => save_data_state(&self.engine.cx.backend)?,
            false => self.task.save_state()?,
        };
        let origin = (self.engine.cx.progress.clone(), source.deep_copy());
        let loaders = self.call_loader_hook(stage)?;
        self.install_loaders(stage, loaders, Some(origin))
    }

    fn call_loader_hook(&mut self, stage: Stage) -> Result<NamedLoaders<B>> {
        let (engine, mut loaders) = (&mut *self.engine, Vec::new());
        let call_index = mem::replace(&mut engine.cx.position.call_index, LOADER_CALL_INDEX);
        let result = engine.dispatch(
            Hook::get_loader_hook(stage),
            self.task,
            Arguments::Loaders(&mut loaders),
        );
        engine.cx.position.call_index = call_index;
        result.map(|()| loaders)
    }

    fn is_provided_by_data_module(&self, stage: Stage) -> bool {
        self.engine
            .hooks
            .receivers
            .is_implemented_by(ReceiverId::DataModule, Hook::get_loader_hook(stage))
    }

    /// Prepares the training and validation loaders for an epoch.
    pub(super) fn ensure_fit_loaders(&mut self) -> Result<()> {
        self.ensure_loaders(Stage::Fit)?;
        self.require_loader(Stage::Fit)?;
        // With round robin, an epoch in which the number of ranks changed has a different length.
        self.update_epoch_length()?;
        if self.loaders.uses_round_robin(Stage::Fit) && self.engine.cx.strategy.divides_batch_size()
        {
            let message =
                "The training loader cannot split its batches, so each rank takes whole batches.";
            self.engine.cx.notice(message.into());
        }
        if self.engine.cx.plan.validates {
            self.ensure_loaders(Stage::Validate)?;
            self.engine.cx.plan.validates = self.can_validate();
        }
        let cx = &self.engine.cx;
        match (cx.position.epoch_length, cx.options.val_check_interval) {
            (None, Span::Share(fraction)) if fraction < 1.0 => Err(config_error!(
                "the training stream has no length, so `val_check_interval` cannot be a fraction, got {fraction}"
            )),
            _ => Ok(()),
        }
    }

    /// Calls the loader hooks at the progress and with the state that they had in the stored run,
    /// and restores the loaders. The caller must restore the task and the data module afterwards.
    pub(super) fn restore_loaders(&mut self, states: &State<B>) -> Result<()> {
        for stage in [Stage::Fit, Stage::Validate] {
            let state = states.child(stage.loader_kind());
            if state.is_empty() {
                continue;
            }
            let created_at: Option<Progress> = state.get("made_at")?;
            if let Some(created_at) = created_at.filter(|_| !self.loaders.is_loaded(stage)) {
                let source = state.child("source");
                match self.is_provided_by_data_module(stage) {
                    true => load_data_state(&self.engine.cx.backend, &source)?,
                    false => self.task.load_state(&source)?,
                }
                let current = mem::replace(&mut self.engine.cx.progress, created_at);
                let loaders = self.call_loader_hook(stage)?;
                let created_at = mem::replace(&mut self.engine.cx.progress, current);
                self.install_loaders(stage, loaders, Some((created_at, source)))?;
            }
            // Between trainings, a custom loop is about to set the next loaders or has just set them.
            let cx = &self.engine.cx;
            if cx.progress.phase != TrainingPhase::Running && self.spec.has_custom_loop {
                continue;
            }
            let mut stored: Value = state.get("settings")?;
            let current = self.loaders.get_settings(stage, cx.position.epoch_length)?;
            let length_depends_on_ranks =
                stage == Stage::Fit && self.loaders.uses_round_robin(stage);
            if length_depends_on_ranks {
                stored["batches_per_epoch"] = current["batches_per_epoch"].clone();
            }
            require_unchanged(&format!("{} loader", stage.loader_kind()), &stored, &current)?;
            let is_in_pass = stage == Stage::Fit && cx.is_in_epoch();
            let fetched_count = is_in_pass.then_some(cx.progress.epoch_batch_count);
            for (index, loader) in self.loaders.list_mut(stage).iter_mut().enumerate() {
                loader.load_state(state.child(&index.to_string()), fetched_count)?;
            }
            if length_depends_on_ranks {
                self.update_epoch_length()?;
            }
        }
        Ok(())
    }

    /// Fetches the next batch of the epoch.
    pub(super) fn fetch_training_batch(&mut self) -> Result<Option<Box<B::Batch>>> {
        if !mem::replace(&mut self.loaders.is_training_pass_started, true) {
            let cx = &self.engine.cx;
            let (epoch, first_batch) = (cx.epoch(), cx.progress.epoch_batch_count);
            let seed = seed::mix([cx.seed(), cx.progress.stream, epoch, LOADER_CALL_INDEX]);
            let pass = Pass { seed, training: true, epoch, first_batch };
            self.loaders.get_mut(Stage::Fit, 0)?.start_pass(pass)?;
        }
        let batch = self.fetch_batch(Stage::Fit, 0)?;
        let cx = &self.engine.cx;
        let has_batches = batch.is_some() || cx.progress.epoch_batch_count > 0;
        ensure!(has_batches, "the training loader yielded no batch in epoch {}", cx.epoch());
        Ok(batch)
    }

    /// Fetches a batch, counts it, and calls the transfer hooks.
    pub(super) fn fetch_batch(
        &mut self,
        stage: Stage,
        index: usize,
    ) -> Result<Option<Box<B::Batch>>> {
        let (cx, hooks, task) = (&mut self.engine.cx, &mut self.engine.hooks, &mut *self.task);
        let (loader, kind) = (self.loaders.get_mut(stage, index)?, stage.loader_kind());
        let started = hooks.profiler.is_some().then(Instant::now);
        let call_index = LOADER_CALL_INDEX - 1 - cx.rank() as u64;
        let seed = cx.derive_seed(cx.progress.stream, cx.progress.tick, call_index);
        let mut result = cx.with_seed(seed, |cx| B::catch_panic(|| loader.fetch_batch(task, cx)));
        if let (Some(profiler), Some(started)) = (&mut hooks.profiler, started) {
            profiler.record("(waiting for data)", kind, started);
        }
        // A training stream lasts until it has ended on every rank.
        if let Ok(batch) = &mut result
            && cx.channel.is_distributed()
            && stage == Stage::Fit
            && loader.count_batches().is_none()
            && cx.channel.all_gather_checked(Topic::NextBatch, &batch.is_some())?.contains(&true)
        {
            batch.get_or_insert_with(B::Batch::create_empty);
        }
        let evaluation = cx.position.evaluation.as_mut();
        let count =
            evaluation.map_or(&mut cx.progress.epoch_batch_count, |at| &mut at.fetched_count);
        let batch = result.with_context(|| format!("the {kind} loader failed at batch {count}"))?;
        let Some(mut batch) = batch else { return Ok(None) };
        *count += 1;
        cx.progress.total_batch_count += u64::from(stage == Stage::Fit);
        if cx.plan.shard.is_none() || !batch.is_empty() {
            hooks.transfer_batch(&mut batch, task, cx)?;
        }
        Ok(Some(batch))
    }
}
