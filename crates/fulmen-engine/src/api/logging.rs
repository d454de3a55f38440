//! The path of a logged value from a hook to the loggers.

use super::adapter::Adapter;
use super::context::Context;
use super::loggers::{LogPosition, SYSTEM_METRIC_PREFIX};
use crate::backend::Backend;
use crate::distributed::Topic;
use crate::metrics::{
    ConfusionMatrix, DeferredRead, DeferredReads, Entry, LoggedValue, MetricStore, Metrics, Period,
    RankMetrics, Reduce,
};
use anyhow::{Error, Result, ensure};
use std::borrow::Cow;

/// The options of one [`Context::log`] call.
#[derive(Clone, Copy, Default)]
pub struct LogOptions {
    /// Whether the value is reported for each step.
    pub on_step: Option<bool>,
    /// Whether the value is reported reduced over the epoch.
    pub on_epoch: Option<bool>,
    /// Whether the progress bar shows it.
    pub prog_bar: bool,
    /// The reduction over batches and ranks.
    pub reduce: Reduce,
    /// Its weight in a mean. The default is the batch size.
    pub weight: Option<f64>,
}

pub(crate) struct MetricLog<B: Backend> {
    pub store: MetricStore,
    pub deferred: DeferredReads<B>,
    /// What the ranks had logged when the accumulation window closed.
    pub window_metrics: Option<Vec<RankMetrics>>,
    /// The first logging error, which fails the running hook when it returns.
    error: Option<Error>,
    is_probe_running: bool,
}

impl<B: Backend> Default for MetricLog<B> {
    fn default() -> Self {
        Self {
            store: MetricStore::default(),
            deferred: DeferredReads { queue: Vec::new() },
            window_metrics: None,
            error: None,
            is_probe_running: false,
        }
    }
}

impl<B: Backend> MetricLog<B> {
    #[inline]
    pub fn take_error(&mut self) -> Result<()> {
        self.error.take().map_or(Ok(()), Err)
    }

    /// Reads the deferred values, and fails if a loss or gradient among them is not finite.
    #[inline]
    pub fn flush_deferred(&mut self, task: &B::Task) -> Result<()> {
        self.deferred.flush(&mut self.store, task)
    }

    pub fn flush_deferred_if_full(&mut self, task: &B::Task) -> Result<()> {
        if self.deferred.is_full() { self.flush_deferred(task) } else { Ok(()) }
    }
}

impl<B: Adapter> Context<B> {
    /// Logs `value`. An error in `value` or `options` fails the running hook when it returns.
    pub fn log(&mut self, name: &str, value: Result<LoggedValue<B>>, options: LogOptions) {
        if let Err(error) = value.and_then(|value| self.record_value(name, value, options)) {
            self.metrics.error.get_or_insert(error.context(format!("could not log `{name}`")));
        }
    }

    fn record_value(
        &mut self,
        name: &str,
        value: LoggedValue<B>,
        options: LogOptions,
    ) -> Result<()> {
        let LogOptions { on_step, on_epoch, prog_bar, reduce, weight: given_weight } = options;
        ensure!(!matches!(name, "" | "epoch" | "step"), "the name is reserved: choose another");
        let weight = given_weight.or(self.position.batch_size).unwrap_or(1.0);
        ensure!(weight >= 0.0 && weight.is_finite(), "`weight` must be 0 or more, got {weight}");

        let is_in_batch = self.position.batch_size.is_some();
        let is_evaluation = self.position.evaluation.is_some();
        let name = match self.dataloader_name().filter(|_| is_in_batch) {
            Some(loader) => Cow::Owned(format!("{name}/{loader}")),
            None => Cow::Borrowed(name),
        };
        // A probe has its own period, to which `log_every_n_steps` does not apply.
        if self.metrics.is_probe_running && on_step.is_none() && on_epoch.is_none() && !prog_bar {
            return value.read().map(|value| self.metrics.store.add_to_row(&name, value));
        }
        let is_score = matches!(value, LoggedValue::Score(_));
        ensure!(
            !is_score || (given_weight.is_none() && reduce == Reduce::Mean),
            "a metric's score merges by its own counts, and takes no `weight` or `reduce`"
        );
        let on_step = on_step.unwrap_or(!is_evaluation && !is_score);
        let on_epoch = on_epoch.unwrap_or(is_evaluation || !on_step);
        let periods = match (is_in_batch, is_evaluation) {
            (false, _) => [Some(Period::Immediate), None],
            (true, false) => [on_step.then_some(Period::Step), on_epoch.then_some(Period::Epoch)],
            (true, true) => {
                [on_step.then_some(Period::Immediate), on_epoch.then_some(Period::Evaluation)]
            }
        };
        if prog_bar {
            self.metrics.store.mark_for_bar(&name);
        }
        let entry = Entry { periods, weight, reduce };
        if self.backend.is_asynchronous() && periods[0] != Some(Period::Immediate) {
            self.metrics.deferred.queue.push(DeferredRead::Log(name.into_owned(), value, entry));
            return Ok(());
        }
        value.add_to(&mut self.metrics.store, &name, entry)?;
        if is_score { self.log_new_matrices() } else { Ok(()) }
    }

    /// Calls a probe's function. What it logs without options goes to the next row only.
    pub fn call_probe(
        &mut self,
        seed: u64,
        body: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let _no_grad = B::disable_gradients();
        self.metrics.is_probe_running = true;
        let result = self.with_seed(seed, |cx| B::catch_panic(|| body(cx)));
        self.metrics.is_probe_running = false;
        result.and(self.metrics.take_error())
    }

    /// Sends hardware measurements to the loggers at once. They are not part of the run's metrics.
    pub fn log_system_metrics(&mut self, values: &[(&str, f64)]) -> Result<()> {
        let add_prefix = |name| format!("{SYSTEM_METRIC_PREFIX}{}", self.add_scope_prefix(name));
        let row = values.iter().map(|(name, value)| (add_prefix(name), *value)).collect();
        self.loggers.write_metrics(self.get_log_position(), &row)
    }

    /// Sends an artifact to the loggers at once.
    pub fn log_artifact(&mut self, name: &str, artifact: B::Artifact) -> Result<()> {
        if self.is_sanity_check() {
            return Ok(());
        }
        let batch =
            self.batch_size().map(|_| (self.stage(), self.dataloader_idx(), self.batch_idx()));
        let position = LogPosition { batch, ..self.get_log_position() };
        self.loggers.write_artifact(position, self.add_scope_prefix(name), artifact)
    }

    /// The run's loggers.
    pub fn loggers_mut(&mut self) -> &mut Vec<Box<B::Logger>> {
        &mut self.loggers.all
    }

    /// The latest value of each metric in this scope. It synchronizes if reads are deferred.
    pub fn metrics(&self) -> Cow<'_, Metrics> {
        let MetricLog { store, deferred, .. } = &self.metrics;
        let mut latest = Cow::Borrowed(store.latest());
        // An error here occurs again when the queue is flushed.
        if let Some(Ok(newer)) = (!deferred.queue.is_empty()).then(|| deferred.preview()) {
            latest.to_mut().extend(newer.latest().clone());
        }
        latest
    }

    /// The latest value of a metric, or an error that lists the logged names.
    pub fn metric(&self, name: &str) -> Result<f64> {
        let MetricLog { store, deferred, .. } = &self.metrics;
        let value = match deferred.has_step_metric(name) {
            true => self.metrics().get(name).copied(),
            false => store.latest().get(name).copied(),
        };
        value.ok_or_else(|| store.create_unknown_name_error(name))
    }

    /// Whether `name` has a value, or will have one at the end of the epoch.
    pub fn has_metric(&self, name: &str) -> bool {
        self.metrics.store.is_logged(name)
    }

    /// The values that the running evaluation has reported.
    pub fn evaluation_metrics(&self) -> Option<&Metrics> {
        self.metrics.store.evaluation_results()
    }

    /// The metrics for a progress bar. It never synchronizes.
    pub fn progress_bar_metrics(&self) -> impl Iterator<Item = (&str, f64)> {
        self.metrics.store.iter_bar_metrics()
    }

    /// The latest confusion matrix that was logged as `name`.
    pub fn confusion_matrix(&self, name: &str) -> Option<&ConfusionMatrix> {
        self.metrics.store.get_matrix(name)
    }

    fn log_new_matrices(&mut self) -> Result<()> {
        while let Some((name, matrix)) = self.metrics.store.take_unlogged_matrix() {
            let (columns, rows) = matrix.format_table();
            self.log_artifact(&name, B::create_table(columns, rows))?;
        }
        Ok(())
    }

    fn get_log_position(&self) -> LogPosition {
        LogPosition { epoch: self.epoch(), step: self.global_step(), batch: None }
    }

    fn add_scope_prefix(&self, name: &str) -> String {
        self.position.scope.iter().flat_map(|scope| [scope, "/"]).chain([name]).collect()
    }

    /// Reduces the totals of `period` across ranks, and makes them the latest values.
    pub(crate) fn all_reduce_period(&mut self, period: Period, to_row: bool) -> Result<()> {
        let MetricLog { store, window_metrics, .. } = &mut self.metrics;
        if self.channel.is_distributed() {
            let ranks = match window_metrics.take().filter(|_| period == Period::Step && !to_row) {
                Some(ranks) => ranks,
                None => {
                    let local = store.collect_rank_metrics(period);
                    self.channel.all_gather_checked(Topic::Metrics, &local)?
                }
            };
            store.publish_rank_metrics(period, ranks, to_row)?;
        } else {
            store.publish_period(period, to_row);
        }
        self.log_new_matrices()
    }

    /// Makes the values of the finished step visible to `on_train_batch_end`.
    pub(crate) fn all_reduce_step(&mut self) -> Result<()> {
        let queue = &mut self.metrics.deferred.queue;
        if queue.is_empty() || self.channel.is_distributed() {
            return self.all_reduce_period(Period::Step, false);
        }
        queue.push(DeferredRead::PublishStep { clears: false });
        Ok(())
    }

    /// Clears the totals of a step, after sending them to the loggers if that is due.
    pub(crate) fn finish_step_metrics(&mut self, task: &B::Task) -> Result<()> {
        let to_row = self.global_step().is_multiple_of(self.options.log_every_n_steps);
        let is_distributed = self.channel.is_distributed();
        if to_row || is_distributed || self.metrics.deferred.queue.is_empty() {
            self.metrics.flush_deferred(task)?;
            // The ranks skip the collective if nothing can have been logged since the window closed.
            let is_stale = self.metrics.window_metrics.is_some() || self.plan.logs_at_batch_end;
            if to_row || !is_distributed || is_stale {
                self.all_reduce_period(Period::Step, to_row)?;
            }
            self.metrics.store.clear_period(Period::Step);
        } else {
            self.metrics.deferred.queue.push(DeferredRead::PublishStep { clears: true });
            self.metrics.flush_deferred_if_full(task)?;
        }
        self.write_row()
    }

    /// Sends the pending row to the loggers.
    #[inline]
    pub(crate) fn write_row(&mut self) -> Result<()> {
        if !self.metrics.store.has_row() || !self.loggers.is_open {
            return Ok(());
        }
        let row = self.metrics.store.take_row().into_iter();
        if self.is_sanity_check() {
            return Ok(());
        }
        let row = row.map(|(name, value)| (self.add_scope_prefix(&name), value)).collect();
        self.loggers.write_metrics(self.get_log_position(), &row)
    }
}
