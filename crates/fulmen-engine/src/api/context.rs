//! The state of a run that hooks can read and modify.

use super::adapter::Adapter;
use super::checkpoints::RunFiles;
use super::loggers::LoggerSet;
use super::logging::MetricLog;
use super::optimizers::Optimizers;
use super::position::{Position, Stopwatch};
use crate::backend::{Backend, DataInfo, State};
use crate::base::seed::{self, LazyRng, Rng};
use crate::base::{Span, Stage, messages};
use crate::checkpoint::{Progress, RunDirectory};
use crate::config_error;
use crate::distributed::{ControlChannel, Shard};
use crate::options::{Accumulation, Precision, TrainerOptions};
use anyhow::{Result, ensure};
use std::mem;
use std::time::Duration;

/// The state of a run that hooks can read and modify.
pub struct Context<B: Adapter> {
    /// The device and the data module.
    pub backend: B,
    /// The reduction of gradients across ranks.
    pub strategy: B::Strategy,
    /// The optimizers and their schedulers.
    pub optimizers: Optimizers<B>,
    /// The output of the current step.
    pub output: State<B>,
    /// What the model and its checkpoint record about the data.
    pub data: DataMetadata<B>,
    pub(crate) options: TrainerOptions,
    pub(crate) entry_point: Stage,
    pub(crate) plan: RunPlan,
    pub(crate) progress: Progress,
    pub(crate) position: Position,
    pub(crate) stopwatch: Stopwatch,
    pub(crate) seeds: Seeds,
    pub(crate) channel: ControlChannel,
    pub(crate) metrics: MetricLog<B>,
    pub(crate) loggers: LoggerSet<B>,
    pub(crate) files: RunFiles,
    pub(crate) notices: Vec<String>,
}

/// What the model and its checkpoint record about the data.
pub struct DataMetadata<B: Backend> {
    /// The info from which the task was built. It is set before the task's `setup`.
    pub info: Option<DataInfo>,
    /// The info in the loaded checkpoint, else that of a model that is already built.
    pub saved_info: Option<DataInfo>,
    /// The data module's state in the loaded checkpoint.
    pub saved_state: State<B>,
    /// Whether the loaded checkpoint is `init_weights`.
    pub uses_init_weights: bool,
}

/// Decisions that are made during set-up.
#[derive(Default)]
pub(crate) struct RunPlan {
    /// Set if the run has, or once had, several ranks.
    pub shard: Option<Shard>,
    /// The fit has both a validation step and a validation loader.
    pub validates: bool,
    /// A receiver may log at the end of a training epoch, so an unknown metric may still appear.
    pub logs_at_epoch_end: bool,
    pub logs_at_batch_end: bool,
    /// Names what reads the reduced gradients.
    pub gradient_reader: Option<String>,
    pub discards_predictions: bool,
    pub is_silent: bool,
}

#[derive(Default)]
pub(crate) struct Seeds {
    pub run_seed: u64,
    /// The rank on which the random numbers of a batch depend.
    pub rank: u64,
    rng: LazyRng,
}

/// The outer generators, while inner ones are in use.
pub(crate) struct RngScope<B: Backend> {
    outer: LazyRng,
    _guard: B::RngGuard,
}

impl<B: Adapter> Context<B> {
    /// The context for one call of `entry_point`.
    pub fn new(
        options: TrainerOptions,
        entry_point: Stage,
        backend: B,
        strategy: B::Strategy,
        channel: ControlChannel,
        directory: RunDirectory,
    ) -> Self {
        let saved_state = Default::default();
        Self {
            backend,
            strategy,
            optimizers: Optimizers::default(),
            output: Default::default(),
            data: DataMetadata {
                info: None,
                saved_info: None,
                saved_state,
                uses_init_weights: false,
            },
            options,
            entry_point,
            plan: RunPlan::default(),
            progress: Progress::default(),
            position: Position::default(),
            stopwatch: Stopwatch::new(channel.is_distributed()),
            seeds: Seeds { rank: channel.rank() as u64, ..Seeds::default() },
            channel,
            metrics: MetricLog::default(),
            loggers: LoggerSet::default(),
            files: RunFiles::new(directory),
            notices: Vec::new(),
        }
    }

    /// The trainer's options.
    pub fn options(&self) -> &TrainerOptions {
        &self.options
    }

    /// The method of the trainer that was called.
    pub fn entry_point(&self) -> Stage {
        self.entry_point
    }

    /// The control messages between the ranks.
    pub fn channel(&self) -> &ControlChannel {
        &self.channel
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.channel.rank()
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.channel.world().size
    }

    /// Names what reads the reduced gradients in this run, if anything does.
    pub fn gradient_reader(&self) -> Option<String> {
        self.plan.gradient_reader.clone()
    }

    /// The current loss scale under `16-mixed`.
    pub fn loss_scale(&self) -> Option<f64> {
        (self.options.precision == Precision::Mixed16).then_some(self.progress.loss_scale.factor)
    }

    /// Sets the number of batches per optimizer step, from the next window on.
    pub fn set_accumulation(&mut self, batches: u64) -> Result<()> {
        ensure!(batches > 0, "`set_accumulation`: `batches` must be at least 1, got {batches}");
        self.progress.accumulation = Some(batches);
        Ok(())
    }

    /// For `setup`: sets `accumulate_grad_batches`, which must have its default.
    pub fn set_accumulation_schedule(&mut self, schedule: Accumulation) -> Result<()> {
        if self.options.accumulate_grad_batches != Accumulation::Fixed(1) {
            return Err(config_error!(
                "set only one of `accumulate_grad_batches` and a GradientAccumulationScheduler"
            ));
        }
        self.options.accumulate_grad_batches = schedule;
        self.options.check()
    }

    /// For `setup`: sets `max_time`, which must be unset. With `at_epoch_end`, the training stops
    /// only between epochs.
    pub fn set_time_limit(&mut self, limit: Duration, at_epoch_end: bool) -> Result<()> {
        if let Some(max_time) = self.options.max_time {
            return Err(config_error!(
                "`max_time` is {max_time}: set only one of `max_time` and a Timer's `duration`"
            ));
        }
        self.options.max_time = Some(Span::Time(limit));
        self.stopwatch.stops_at_epoch_end = at_epoch_end;
        Ok(())
    }

    /// Sets whether `predict` keeps its predictions in memory to return them.
    pub fn keep_predictions(&mut self, keep: bool) {
        self.plan.discards_predictions = !keep;
    }

    /// Requests that the training stop at the next safe point.
    pub fn request_stop(&mut self, reason: String) {
        if self.entry_point == Stage::Fit && !self.is_sanity_check() {
            self.progress.stop_request = Some(reason);
        }
    }

    /// Prints a line on rank 0.
    pub fn print(&self, message: &str) {
        if self.rank() == 0 && !self.plan.is_silent {
            messages::print(message);
        }
    }

    /// Prints a message once per run, and records it for the report.
    pub fn notice(&mut self, message: String) {
        if !self.notices.contains(&message) {
            self.print(&message);
            self.notices.push(message);
        }
    }

    /// The run's seed.
    pub fn seed(&self) -> u64 {
        self.seeds.run_seed
    }

    /// A generator that depends only on the seed, the position and the receiver.
    pub fn rng(&mut self) -> &mut Rng {
        self.seeds.rng.get()
    }

    /// The seed of the current position.
    #[inline]
    pub fn get_position_seed(&self) -> u64 {
        self.derive_seed(self.progress.stream, self.progress.tick, self.position.call_index)
    }

    #[inline]
    pub(crate) fn derive_seed(&self, stream: u64, tick: u64, call_index: u64) -> u64 {
        let evaluation = self.position.evaluation.as_ref();
        let evaluation_index = evaluation.map_or(0, |at| (at.stage as u64) << 60 | at.to_index());
        // Outside batches all ranks draw the same numbers, for example for a random split.
        let rank = if self.position.batch_size.is_some() { self.seeds.rank } else { 0 };
        seed::mix([self.seeds.run_seed, rank, stream, tick, call_index, evaluation_index])
    }

    /// Seeds the code that runs between hooks: in a loop, or after `cx.optimize`.
    #[inline]
    pub(crate) fn reseed(&mut self, seed: u64) {
        B::reseed(seed);
        self.seeds.rng = LazyRng::new(seed);
    }

    #[inline]
    pub(crate) fn fork_rng(&mut self, seed: u64) -> RngScope<B> {
        let outer = mem::replace(&mut self.seeds.rng, LazyRng::new(seed));
        RngScope { outer, _guard: B::fork_rng(seed) }
    }

    #[inline]
    pub(crate) fn restore_rng(&mut self, scope: RngScope<B>) {
        self.seeds.rng = scope.outer;
    }

    /// Calls `body` with generators seeded by `seed`, and leaves the outer ones unchanged.
    #[inline]
    pub fn with_seed<R>(&mut self, seed: u64, body: impl FnOnce(&mut Self) -> R) -> R {
        let scope = self.fork_rng(seed);
        let result = body(self);
        self.restore_rng(scope);
        result
    }
}
