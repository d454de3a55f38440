//! The state of a run that hooks can read and modify.

use super::backend::Torch;
use super::{DataModule, Optimizers};
use crate::nn::State;
use crate::nn::optim::Optimizer;
use crate::process_group::Group;
use crate::{
    Accumulation, Clock, Device, Result, Rng, SaveRequest, Stage, StopReason, TrainerOptions,
    TrainingPhase,
};
use anyhow::Context as _;
use fulmen_engine::backend::DataInfo;
use fulmen_engine::base::get_short_type_name;
use ref_cast::{RefCastCustom, ref_cast_custom};
use std::any::Any;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub(crate) type EngineContext = fulmen_engine::api::Context<Torch>;

/// The run as a hook sees it: progress, device, optimizers, metrics, directory and random numbers.
#[derive(RefCastCustom)]
#[repr(transparent)]
pub struct Context(pub(crate) EngineContext);

/// # Options and position
impl Context {
    #[ref_cast_custom]
    pub(crate) fn wrap(inner: &EngineContext) -> &Self;

    #[ref_cast_custom]
    pub(crate) fn wrap_mut(inner: &mut EngineContext) -> &mut Self;

    delegate! {
        /// The trainer's options.
        fn options(&self) -> &TrainerOptions;
        /// The method of the trainer that was called.
        fn entry_point(&self) -> Stage;
        /// The running stage, which is [`Stage::Validate`] during the validation of a fit.
        fn stage(&self) -> Stage;
        /// Whether this is the validation before training, whose metrics are discarded.
        fn is_sanity_check(&self) -> bool;
        /// The state of the training in the current scope.
        fn training_phase(&self) -> TrainingPhase;
        /// Whether a training epoch has started and not ended.
        fn is_in_epoch(&self) -> bool;
        /// Whether the last batch of the current training epoch has been fetched.
        fn is_last_batch(&self) -> bool;
        /// The epoch index, from 0.
        fn epoch(&self) -> u64;
        /// The number of closed accumulation windows, regardless of the number of optimizers.
        fn global_step(&self) -> u64;
        /// The index of the current batch in its epoch or evaluation loader.
        fn batch_idx(&self) -> u64;
        /// The number of samples in the running batch, if there is one.
        fn batch_size(&self) -> Option<usize>;
        /// The index of the current evaluation loader.
        fn dataloader_idx(&self) -> usize;
        /// The name of the current evaluation loader, if there are several.
        fn dataloader_name(&self) -> Option<&str>;
        /// The number of batches in this epoch or evaluation loader, after limits, if it is known.
        fn num_batches(&self) -> Option<u64>;
        /// The epoch limit of this training, if it has one.
        fn max_epochs(&self) -> Option<u64>;
        /// The number of steps that this training makes unless it stops early, for schedulers.
        fn total_steps(&self) -> Result<u64>;
        /// The progress in steps, batches, epochs and time. All ranks read the same values.
        fn clock(&self) -> Clock;
        /// The names of the active [scopes](crate::Run::scope), joined by `/`.
        fn scope(&self) -> String;
        /// The position as the end of a message, such as ` in epoch 2, after 40 steps`.
        fn format_position(&self) -> String;
        /// Why the training ended, once that is decided.
        fn stop_reason(&self) -> Option<&StopReason>;
    }
}

/// # Device, ranks and random numbers
impl Context {
    /// The device of the task and its batches.
    pub fn device(&self) -> Device {
        self.0.backend.device
    }

    /// The process group, for a barrier, a broadcast or a gather.
    pub fn group(&self) -> &Group {
        &self.0.strategy.group
    }

    delegate! {
        /// This process's rank.
        fn rank(&self) -> usize;
        /// The number of ranks.
        fn world_size(&self) -> usize;
        /// For strategies: names what reads the reduced gradients in this run, if anything does.
        fn gradient_reader(&self) -> Option<String>;
        /// The run's seed.
        fn seed(&self) -> u64;
        /// A generator that depends only on the seed, the position and the receiver of the hook.
        /// libtorch's random operations are seeded in the same way.
        fn rng(&mut self) -> &mut Rng;
    }
}

/// # Control of the training
impl Context {
    /// The optimizers.
    pub fn optimizers(&mut self) -> &mut Optimizers {
        Optimizers::wrap_mut(&mut self.0.optimizers)
    }

    /// The optimizer `name`. A single optimizer is named `optimizer`.
    pub fn optimizer(&mut self, name: &str) -> Result<&mut dyn Optimizer> {
        self.optimizers().get_mut(name)
    }

    /// The output of the current step. The `*_epoch_end` hooks receive those of all steps.
    pub fn output(&mut self) -> &mut State {
        &mut self.0.output
    }

    /// Requests that the training stop at the next safe point. Before `min_epochs` or `min_steps`,
    /// the request is discarded.
    pub fn request_stop(&mut self, reason: impl Into<String>) {
        self.0.request_stop(reason.into());
    }

    /// Prints a message once per run on standard error, and adds it to the [`Report`](crate::Report).
    pub fn notice(&mut self, message: impl Into<String>) {
        self.0.notice(message.into());
    }

    delegate! {
        /// Prints a line on standard error, above any progress bar, on rank 0.
        fn print(&self, message: &str);
        /// Sets the number of batches per optimizer step, from the next window on.
        fn set_accumulation(&mut self, batches: u64) -> Result<()>;
        /// For `setup`: sets `accumulate_grad_batches`, which must have its default.
        fn set_accumulation_schedule(&mut self, schedule: Accumulation) -> Result<()>;
        /// For `setup`: sets `max_time`, which must be unset. With `at_epoch_end`, the training
        /// stops only between epochs.
        fn set_time_limit(&mut self, limit: Duration, at_epoch_end: bool) -> Result<()>;
    }
}

/// # Data
impl Context {
    /// The `data_info` from which the task was built, from the task's `setup` on.
    pub fn data_info(&self) -> Option<&DataInfo> {
        self.0.data.info.as_ref()
    }

    /// The `data_info` in the checkpoint that is resumed, evaluated or given as `init_weights`,
    /// else that of a model that is already built. In `setup`, it tells a data module what the
    /// model was trained on, such as its classes, its scaling or its tokenizer.
    pub fn saved_data_info(&self) -> Option<&DataInfo> {
        self.0.data.saved_info.as_ref()
    }

    /// The data module's `state_dict` in that checkpoint, for use in `setup`, which runs before
    /// `load_state_dict`. It is empty if there is no checkpoint.
    pub fn saved_data_state(&self) -> &State {
        &self.0.data.saved_state
    }

    /// Whether the weights come from `init_weights`, in which case `load_state_dict` is not called.
    pub fn uses_init_weights(&self) -> bool {
        self.0.data.uses_init_weights
    }

    /// Calls `f` on the data module, which must be a `D`.
    pub fn with_data<D: DataModule, R>(&self, f: impl FnOnce(&mut D) -> R) -> Result<R> {
        let downcast = |data: &mut dyn DataModule| (data as &mut dyn Any).downcast_mut().map(f);
        (self.0.backend.data_module.with(downcast))
            .context("the run has no data module, or one of its hooks is running")?
            .with_context(|| {
                format!("the run's data module is not a `{}`", get_short_type_name::<D>())
            })
    }

    /// Names the samples that will be predicted, in order, for example by their files. The table of
    /// predictions then starts with a column `sample`. Call it in `predict_dataloader`.
    pub fn name_samples(&mut self, names: Vec<String>) {
        self.0.backend.sample_names = names;
    }

    /// The names that were passed to [`name_samples`](Self::name_samples).
    pub fn sample_names(&self) -> &[String] {
        &self.0.backend.sample_names
    }

    delegate! {
        /// Sets whether `predict` keeps its predictions in memory to return them, which is the
        /// default. Disable it if a hook writes each batch to a file.
        fn keep_predictions(&mut self, keep: bool);
    }
}

/// # Files and checkpoints
impl Context {
    delegate! {
        /// The run directory, which is created if necessary.
        fn run_dir(&mut self) -> Result<&Path>;
        /// The files and directories that this call reads, which no output may replace.
        fn input_paths(&self) -> &[PathBuf];
        /// The best checkpoint so far. The file is complete from `on_train_end` on.
        fn best_checkpoint(&self) -> Option<PathBuf>;
        /// The [`SaveRequest::path`] of the best checkpoint.
        fn best_checkpoint_request(&self) -> Option<&Path>;
        /// Requests a checkpoint at the next safe point of a fit, unless checkpointing is disabled.
        fn request_checkpoint(&mut self, request: SaveRequest);
        /// Requests a checkpoint that the calling callback keeps, and reserves its path. With
        /// `is_best`, it becomes the run's best checkpoint.
        fn request_kept_checkpoint(&mut self, request: SaveRequest, is_best: bool);
        /// Whether a request that deletes `replaces` can write `path`: no callback keeps it, and no
        /// file that this run did not write is there.
        fn is_checkpoint_path_available(&self, path: &Path, replaces: &[PathBuf]) -> bool;
    }
}
