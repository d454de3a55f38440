//! The position of the running hook, and the counters and limits that derive from it.

use super::adapter::Adapter;
use super::context::Context;
use crate::base::{Clock, Stage};
use crate::checkpoint::{Limits, PlannedBatches, StopReason, TrainingPhase};
use anyhow::{Context as _, Result, bail};
use std::cell::Cell;
use std::time::{Duration, Instant};

/// The part of the position that is not stored, because it is known at every safe point.
#[derive(Default)]
pub(crate) struct Position {
    /// The names of the active scopes, outermost first.
    pub scope: Vec<String>,
    /// The number of steps and backward passes since the last cursor call.
    pub call_index: u64,
    /// The number of batches in a training epoch, after limits.
    pub epoch_length: Option<u64>,
    pub evaluation: Option<EvaluationPosition>,
    pub is_sanity_check: bool,
    /// The size of the running batch, if there is one.
    pub batch_size: Option<f64>,
    /// `total_steps` was called before there was a training loader.
    pub needs_loader_for_total: Cell<bool>,
}

/// The position in an evaluation. It is never stored, because an evaluation restarts on a resume.
#[derive(Clone, Debug)]
pub(crate) struct EvaluationPosition {
    pub stage: Stage,
    pub loader_index: usize,
    /// Set if there are several loaders, whose metric names then end with it.
    pub loader_name: Option<String>,
    /// The number of batches fetched from this loader.
    pub fetched_count: u64,
    /// The number of batches of this loader, after limits.
    pub length: Option<u64>,
}

impl EvaluationPosition {
    /// Increases with each batch of the evaluation.
    pub fn to_index(&self) -> u64 {
        (self.loader_index as u64) << 44 | self.fetched_count
    }
}

/// The training time over all resumes.
pub(crate) struct Stopwatch {
    started: Instant,
    time_before_start: Duration,
    /// The time of rank 0 at the last safe point, by which all ranks decide.
    pub synchronized_time: Option<Duration>,
    /// `max_time` is tested only at the end of an epoch.
    pub stops_at_epoch_end: bool,
}

impl Stopwatch {
    pub fn new(is_distributed: bool) -> Self {
        Self {
            started: Instant::now(),
            time_before_start: Duration::ZERO,
            synchronized_time: is_distributed.then_some(Duration::ZERO),
            stops_at_epoch_end: false,
        }
    }

    pub fn restart_from(&mut self, time: Duration) {
        (self.started, self.time_before_start) = (Instant::now(), time);
        self.synchronized_time = self.synchronized_time.map(|_| time);
    }

    #[inline]
    pub fn local_time(&self) -> Duration {
        self.time_before_start + self.started.elapsed()
    }
}

impl<B: Adapter> Context<B> {
    /// The running stage, which is [`Stage::Validate`] during the validation of a fit.
    pub fn stage(&self) -> Stage {
        self.position.evaluation.as_ref().map_or(self.entry_point, |evaluation| evaluation.stage)
    }

    /// Whether the validation before training is running.
    pub fn is_sanity_check(&self) -> bool {
        self.position.is_sanity_check
    }

    /// The state of the training in the current scope.
    pub fn training_phase(&self) -> TrainingPhase {
        self.progress.phase
    }

    /// Whether a training epoch has started and not ended.
    pub fn is_in_epoch(&self) -> bool {
        self.progress.epoch_tick.is_some()
    }

    /// Whether the last batch of the current training epoch has been fetched.
    pub fn is_last_batch(&self) -> bool {
        self.is_in_epoch() && self.progress.loader_exhausted
    }

    /// Why the training ended, once that is decided.
    pub fn stop_reason(&self) -> Option<&StopReason> {
        self.progress.stop_reason.as_ref()
    }

    /// The epoch index.
    pub fn epoch(&self) -> u64 {
        self.progress.epoch
    }

    /// The number of closed accumulation windows.
    pub fn global_step(&self) -> u64 {
        self.progress.global_step
    }

    /// The index of the current batch in its epoch or evaluation loader.
    pub fn batch_idx(&self) -> u64 {
        let evaluation = self.position.evaluation.as_ref();
        let count = evaluation.map_or(self.progress.epoch_batch_count, |at| at.fetched_count);
        count.saturating_sub(1)
    }

    /// The number of samples in the running batch, if there is one.
    pub fn batch_size(&self) -> Option<usize> {
        self.position.batch_size.map(|size| size as usize)
    }

    /// The index of the current evaluation loader.
    pub fn dataloader_idx(&self) -> usize {
        self.position.evaluation.as_ref().map_or(0, |evaluation| evaluation.loader_index)
    }

    /// The name of the current evaluation loader, if there are several.
    pub fn dataloader_name(&self) -> Option<&str> {
        self.position.evaluation.as_ref()?.loader_name.as_deref()
    }

    /// The number of batches in this epoch or evaluation loader, after limits.
    pub fn num_batches(&self) -> Option<u64> {
        let position = &self.position;
        position.evaluation.as_ref().map_or(position.epoch_length, |evaluation| evaluation.length)
    }

    /// The names of the active scopes, joined by `/`.
    pub fn scope(&self) -> String {
        self.position.scope.join("/")
    }

    /// The epoch limit of this training.
    pub fn max_epochs(&self) -> Option<u64> {
        self.get_limits().max_epochs
    }

    /// The number of steps that this training makes unless it stops early.
    pub fn total_steps(&self) -> Result<u64> {
        let Limits { max_epochs, max_steps } = self.get_limits();
        let steps_by_epochs = match (max_epochs, self.progress.planned_batches) {
            (Some(_), PlannedBatches::NoLoaderYet) => {
                // The run then creates the loader, and calls `configure_optimizers` again.
                self.position.needs_loader_for_total.set(true);
                bail!("the total steps are not known before there is a training loader");
            }
            (Some(mut end), PlannedBatches::Count(batches)) => {
                let changes = self.options.accumulate_grad_batches.list_changes();
                Some(changes.iter().rev().fold(0u64, |steps, (start, window_size)| {
                    let epochs = end.saturating_sub(*start);
                    end = end.min(*start);
                    steps.saturating_add(epochs.saturating_mul(batches.div_ceil(*window_size)))
                }))
            }
            _ => None,
        };
        steps_by_epochs.into_iter().chain(max_steps).min().context(
            "the total steps are not known: set `max_steps`, or `max_epochs` with a loader of known length",
        )
    }

    /// The progress in steps, batches, epochs and time. All ranks read the same values.
    pub fn clock(&self) -> Clock {
        let (progress, stopwatch) = (&self.progress, &self.stopwatch);
        Clock {
            steps: progress.global_step,
            batches: progress.total_batch_count,
            epochs: progress.epoch,
            time: stopwatch.synchronized_time.unwrap_or_else(|| stopwatch.local_time()),
        }
    }

    pub(crate) fn get_limits(&self) -> Limits {
        let to_limit = |value: Option<i64>| value.and_then(|value| u64::try_from(value).ok());
        let restart_limits = self.progress.limits.filter(|_| self.options.fast_dev_run == 0);
        restart_limits.unwrap_or(Limits {
            max_epochs: to_limit(self.options.max_epochs),
            max_steps: to_limit(self.options.max_steps),
        })
    }

    /// Whether a training is running, outside its validations.
    pub(crate) fn is_in_training_loop(&self) -> bool {
        self.progress.phase == TrainingPhase::Running && self.position.evaluation.is_none()
    }

    /// The position as the end of an error message.
    pub fn format_position(&self) -> String {
        let mut text = String::new();
        if !self.position.scope.is_empty() {
            text += &format!(" in `{}`", self.scope());
        }
        if self.is_sanity_check() {
            text += " in the sanity check";
        } else if self.is_in_epoch() {
            text += &format!(" in epoch {}, after {} steps", self.epoch(), self.global_step());
        }
        if self.position.batch_size.is_some() {
            let evaluation = self.position.evaluation.as_ref();
            let stage = evaluation.map_or(String::new(), |at| format!("{} ", at.stage));
            text += &format!(", at {stage}batch {}", self.batch_idx());
        }
        text
    }
}
