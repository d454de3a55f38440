//! The loaders of each stage, with their limits and saved states.

use super::round_robin::RoundRobin;
use crate::api::{Adapter, Context, Loader, NamedLoaders, Pass};
use crate::backend::State;
use crate::base::{Span, Stage, count_fraction_batches};
use crate::checkpoint::Progress;
use crate::config_error;
use crate::distributed::Shard;
use crate::options::TrainerOptions;
use anyhow::{Context as _, Result};
use serde_json::{Value, json};

/// A loader that yields this rank's batches.
pub(super) struct RankLoader<B: Adapter> {
    pub name: String,
    pub inner: Box<B::Loader>,
    /// Set if `inner` cannot shard itself.
    round_robin: Option<RoundRobin>,
}

impl<B: Adapter> RankLoader<B> {
    pub fn count_batches(&self) -> Option<u64> {
        let count = self.inner.count_batches()?;
        Some(self.round_robin.as_ref().map_or(count, |round_robin| round_robin.count_steps(count)))
    }

    pub fn start_pass(&mut self, pass: Pass) -> Result<()> {
        let round_robin = self.round_robin.as_mut();
        self.inner.start_pass(round_robin.map_or(pass, |round_robin| round_robin.start_pass(pass)))
    }

    pub fn fetch_batch(
        &mut self,
        task: &mut B::Task,
        cx: &mut Context<B>,
    ) -> Result<Option<Box<B::Batch>>> {
        match &mut self.round_robin {
            Some(round_robin) => round_robin.fetch_batch(&mut *self.inner, task, cx),
            None => self.inner.fetch_batch(task, cx),
        }
    }

    pub fn finish_pass(&mut self) {
        self.round_robin.iter_mut().for_each(RoundRobin::finish_pass);
        self.inner.finish_pass();
    }

    fn save_state(&self) -> Result<State<B>> {
        let mut state = self.inner.save_state()?;
        self.round_robin
            .iter()
            .try_for_each(|round_robin| round_robin.save_position::<B>(&mut state))?;
        Ok(state)
    }

    /// `fetched_count` is the number of batches of the pass that the checkpoint interrupted.
    pub fn load_state(&mut self, mut state: State<B>, fetched_count: Option<u64>) -> Result<()> {
        if let Some(round_robin) = &mut self.round_robin {
            round_robin.take_position::<B>(&mut state, fetched_count)?;
        }
        self.inner.load_state(&state)
    }
}

/// The progress, and the state of the task or data module, with which a hook created loaders.
pub(super) type LoaderOrigin<B> = (Progress, State<B>);

struct StageLoaders<B: Adapter> {
    loaders: Vec<RankLoader<B>>,
    /// `None` if the loaders were passed in.
    origin: Option<LoaderOrigin<B>>,
}

pub(super) struct LoaderSet<B: Adapter> {
    /// By stage. `None` until the loaders are passed in or requested.
    stages: [Option<StageLoaders<B>>; 4],
    pub is_training_pass_started: bool,
}

impl<B: Adapter> Default for LoaderSet<B> {
    fn default() -> Self {
        Self { stages: Default::default(), is_training_pass_started: false }
    }
}

impl<B: Adapter> LoaderSet<B> {
    pub fn insert(
        &mut self,
        stage: Stage,
        loaders: NamedLoaders<B>,
        origin: Option<LoaderOrigin<B>>,
        shard: Option<Shard>,
    ) {
        let shard_loader = |(name, mut inner): (String, Box<B::Loader>)| {
            let round_robin = shard.filter(|shard| !inner.set_shard(*shard)).map(RoundRobin::new);
            RankLoader { name, inner, round_robin }
        };
        let loaders = loaders.into_iter().map(shard_loader).collect();
        self.stages[stage as usize] = Some(StageLoaders { loaders, origin });
        self.is_training_pass_started &= stage != Stage::Fit;
    }

    pub fn is_loaded(&self, stage: Stage) -> bool {
        self.stages[stage as usize].is_some()
    }

    pub fn list(&self, stage: Stage) -> &[RankLoader<B>] {
        self.stages[stage as usize].as_ref().map_or(&[], |found| &found.loaders)
    }

    pub fn list_mut(&mut self, stage: Stage) -> &mut [RankLoader<B>] {
        self.stages[stage as usize].as_mut().map_or(&mut [], |found| &mut found.loaders)
    }

    pub fn get_mut(&mut self, stage: Stage, index: usize) -> Result<&mut RankLoader<B>> {
        let loader = self.list_mut(stage).get_mut(index);
        loader.with_context(|| format!("there is no {} loader", stage.loader_kind()))
    }

    pub fn uses_round_robin(&self, stage: Stage) -> bool {
        self.list(stage).iter().any(|loader| loader.round_robin.is_some())
    }

    pub fn can_seek_training_loader(&self) -> bool {
        self.list(Stage::Fit).iter().all(|loader| loader.count_batches().is_some())
    }

    pub fn finish_passes(&mut self, stage: Stage) {
        self.is_training_pass_started &= stage != Stage::Fit;
        self.list_mut(stage).iter_mut().for_each(RankLoader::finish_pass);
    }

    /// Drops the loaders of `stage` if a hook created them, so that it is called again.
    pub fn drop_hook_loaders(&mut self, stage: Stage) {
        self.stages[stage as usize].take_if(|found| found.origin.is_some());
    }

    /// The number of batches of a loader after the limit of its stage.
    pub fn count_limited_batches(
        &mut self,
        stage: Stage,
        index: usize,
        options: &TrainerOptions,
    ) -> Result<Option<u64>> {
        let (option, limit) = [
            ("limit_train_batches", options.limit_train_batches),
            ("limit_val_batches", options.limit_val_batches),
            ("limit_test_batches", options.limit_test_batches),
            ("limit_predict_batches", options.limit_predict_batches),
        ][stage as usize];
        Ok(match (limit, self.get_mut(stage, index)?.count_batches()) {
            _ if limit.is_zero() => Some(0),
            (Span::Batches(limit), total) => Some(total.map_or(limit, |total| total.min(limit))),
            (Span::Share(fraction), Some(total)) => {
                Some(count_fraction_batches(fraction, total).min(total))
            }
            (Span::Share(1.0), None) => None,
            _ => {
                return Err(config_error!(
                    "the {} stream has no length, so `{option}` must be a number of batches, got {limit}",
                    stage.loader_kind()
                ));
            }
        })
    }

    /// The values that must be equal on all ranks and on a resume.
    pub fn get_settings(&self, stage: Stage, epoch_length: Option<u64>) -> Result<Value> {
        let mut by_name = serde_json::Map::new();
        for loader in self.list(stage) {
            let settings = serde_json::to_value(loader.inner.get_settings()?.values())?;
            by_name.insert(loader.name.clone(), settings);
        }
        let mut settings = match self.list(stage) {
            [only] => by_name[&only.name].take(),
            _ => by_name.into(),
        };
        if stage == Stage::Fit {
            settings["batches_per_epoch"] = json!(epoch_length);
        }
        Ok(settings)
    }

    /// Saves the training and validation loaders. The keys are part of the checkpoint format.
    pub fn save_states(&self, epoch_length: Option<u64>) -> Result<State<B>> {
        let mut all = State::<B>::new();
        for stage in [Stage::Fit, Stage::Validate] {
            let Some(StageLoaders { loaders, origin }) = &self.stages[stage as usize] else {
                continue;
            };
            let mut state = State::<B>::new();
            state.put("settings", &self.get_settings(stage, epoch_length)?)?;
            state.put("made_at", &origin.as_ref().map(|(progress, _)| progress))?;
            if let Some((_, source)) = origin {
                state.put_child("source", source.shallow_clone());
            }
            for (index, loader) in loaders.iter().enumerate() {
                state.put_child(&index.to_string(), loader.save_state()?);
            }
            all.put_child(stage.loader_kind(), state);
        }
        Ok(all)
    }
}
