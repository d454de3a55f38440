//! Accumulates logged values by name, and keeps the latest value of each.

use super::accumulator::{
    Accumulators, MetricAccumulator, Metrics, RankMetrics, Reduce, ScalarTotal, Total, accumulate,
};
use super::classification::ConfusionMatrix;
use super::score::Score;
use crate::base::find_nearest;
use crate::config_error;
use anyhow::{Error, Result};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::mem;

/// The progress bar shows this many metrics if none is marked for it.
const DEFAULT_BAR_METRIC_COUNT: usize = 4;

/// The interval over which values are reduced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Period {
    /// The value is reported at once.
    Immediate,
    Step,
    Epoch,
    Evaluation,
}

/// How one logged value is accumulated.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    /// The period of `on_step`, and that of `on_epoch`.
    pub periods: [Option<Period>; 2],
    pub weight: f64,
    pub reduce: Reduce,
}

/// The metrics of one scope. The fields that are not stored are empty at every safe point.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct MetricStore {
    latest: Metrics,
    #[serde(rename = "from_evaluation")]
    evaluation_names: BTreeSet<String>,
    #[serde(rename = "on_bar")]
    bar_names: BTreeSet<String>,
    epoch: Accumulators,
    matrices: BTreeMap<String, ConfusionMatrix>,
    /// The matrices that have not been sent to the loggers.
    #[serde(skip)]
    unlogged_matrices: Vec<String>,
    #[serde(skip)]
    step: Accumulators,
    #[serde(skip)]
    evaluation: Accumulators,
    /// This rank's immediate values, while they are recorded for reduction across ranks.
    #[serde(skip)]
    immediate: Option<Accumulators>,
    /// The values that the running evaluation has reported.
    #[serde(skip)]
    results: Option<Metrics>,
    /// The values of the next row for the loggers.
    #[serde(skip)]
    row: Metrics,
}

/// Inserts without allocating if `name` exists.
fn set_metric(metrics: &mut Metrics, name: &str, value: f64) {
    match metrics.get_mut(name) {
        Some(existing) => *existing = value,
        None => drop(metrics.insert(name.to_owned(), value)),
    }
}

impl MetricStore {
    pub fn add_scalar(&mut self, name: &str, value: f64, entry: Entry) -> Result<()> {
        let total = Total::Scalar(ScalarTotal::new(value, entry.weight, entry.reduce));
        let has_suffix = entry.periods.iter().all(Option::is_some);
        // A mean over zero samples is NaN, which must not contaminate the total.
        let is_empty_mean = entry.weight == 0.0 && entry.reduce == Reduce::Mean;
        for period in entry.periods.into_iter().flatten() {
            match self.get_accumulators(period) {
                Some(_) if is_empty_mean => {}
                Some(all) => {
                    accumulate(all, name, MetricAccumulator { total: total.clone(), has_suffix })?
                }
                None => {
                    self.report_value(name, has_suffix.then_some("_step"), value, true);
                    self.record_immediate(name, || total.clone());
                }
            }
        }
        Ok(())
    }

    pub fn add_score(&mut self, name: &str, score: &Score, entry: Entry) -> Result<()> {
        let has_suffix = entry.periods.iter().all(Option::is_some);
        let create_total = || Total::Score(Box::new(score.clone()));
        for period in entry.periods.into_iter().flatten() {
            match self.get_accumulators(period) {
                Some(all) => {
                    accumulate(all, name, MetricAccumulator { total: create_total(), has_suffix })?
                }
                None => {
                    self.report_score(name, has_suffix.then_some("_step"), score, true);
                    self.record_immediate(name, create_total);
                }
            }
        }
        Ok(())
    }

    /// Adds a value to the next row only.
    pub fn add_to_row(&mut self, name: &str, value: f64) {
        set_metric(&mut self.row, name, value);
    }

    fn get_accumulators(&mut self, period: Period) -> Option<&mut Accumulators> {
        match period {
            Period::Immediate => None,
            Period::Step => Some(&mut self.step),
            Period::Epoch => Some(&mut self.epoch),
            Period::Evaluation => Some(&mut self.evaluation),
        }
    }

    fn report_value(&mut self, name: &str, suffix: Option<&str>, value: f64, to_row: bool) {
        let suffixed = suffix.map(|suffix| format!("{name}{suffix}"));
        for name in [Some(name), suffixed.as_deref()].into_iter().flatten() {
            set_metric(&mut self.latest, name, value);
            if let Some(results) = &mut self.results {
                set_metric(results, name, value);
            }
        }
        if to_row {
            self.add_to_row(suffixed.as_deref().unwrap_or(name), value);
        }
    }

    fn report_score(&mut self, name: &str, suffix: Option<&str>, score: &Score, to_row: bool) {
        let Some(matrix) = score.confusion_matrix() else {
            return self.report_value(name, suffix, score.value(), to_row);
        };
        let name = [name, suffix.unwrap_or_default()].concat();
        self.unlogged_matrices.extend(to_row.then(|| name.clone()));
        self.matrices.insert(name, matrix.clone());
    }

    fn report_totals(&mut self, accumulators: &Accumulators, period: Period, to_row: bool) {
        let suffix = if period == Period::Step { "_step" } else { "_epoch" };
        for (name, accumulator) in accumulators {
            let Some(MetricAccumulator { total, has_suffix }) = accumulator else { continue };
            let suffix = has_suffix.then_some(suffix);
            match total {
                Total::Scalar(total) => self.report_value(name, suffix, total.value(), to_row),
                Total::Score(score) => self.report_score(name, suffix, score, to_row),
            }
        }
    }

    /// Makes the current totals of `period` the latest values.
    pub fn publish_period(&mut self, period: Period, to_row: bool) {
        let Some(accumulators) = self.get_accumulators(period).map(mem::take) else { return };
        self.report_totals(&accumulators, period, to_row);
        if let Some(field) = self.get_accumulators(period) {
            *field = accumulators;
        }
    }

    pub fn clear_period(&mut self, period: Period) {
        let accumulators = self.get_accumulators(period).into_iter();
        accumulators.flat_map(Accumulators::values_mut).for_each(|total| *total = None);
    }

    /// Starts recording immediate values for [`collect_rank_metrics`](Self::collect_rank_metrics).
    pub fn start_recording_immediate(&mut self) {
        self.immediate = Some(Accumulators::new());
    }

    fn record_immediate(&mut self, name: &str, create_total: impl FnOnce() -> Total) {
        if let Some(immediate) = &mut self.immediate {
            let accumulator = MetricAccumulator { total: create_total(), has_suffix: false };
            immediate.insert(name.to_owned(), Some(accumulator));
            self.unlogged_matrices.retain(|matrix| matrix != name);
        }
    }

    /// Returns this rank's totals of `period`.
    pub fn collect_rank_metrics(&mut self, period: Period) -> RankMetrics {
        let accumulators = self.get_accumulators(period).cloned();
        RankMetrics(accumulators.or_else(|| self.immediate.take()).unwrap_or_default())
    }

    /// Makes the totals over `ranks` the latest values. This rank's accumulators are unchanged.
    pub fn publish_rank_metrics(
        &mut self,
        period: Period,
        mut ranks: Vec<RankMetrics>,
        to_row: bool,
    ) -> Result<()> {
        if let (Period::Immediate, Some(first)) = (period, ranks.first()) {
            // The mean of equal values could round to a different value.
            let is_unanimous = |name: &&String| {
                let expected = first.get_mean(name);
                expected.is_some() && ranks.iter().all(|rank| rank.get_mean(name) == expected)
            };
            let unanimous: Vec<String> = first.0.keys().filter(is_unanimous).cloned().collect();
            ranks.iter_mut().for_each(|rank| rank.0.retain(|name, _| !unanimous.contains(name)));
        }
        let mut totals = Accumulators::new();
        ranks.into_iter().try_for_each(|rank| rank.merge_into(&mut totals))?;
        self.report_totals(&totals, period, to_row);
        Ok(())
    }

    /// Adds the epoch totals of a rank that no longer exists after a resume.
    pub fn merge_epoch_totals(&mut self, other: Self) -> Result<()> {
        RankMetrics(other.epoch).merge_into(&mut self.epoch)
    }

    /// Adds the latest values of a finished scope, prefixed with its name.
    pub fn merge_scope(&mut self, scope: &str, inner: Self) {
        let values = inner.latest.into_iter();
        self.latest.extend(values.map(|(name, value)| (format!("{scope}/{name}"), value)));
    }

    pub fn begin_evaluation(&mut self) {
        self.clear_period(Period::Evaluation);
        self.results = Some(Metrics::new());
    }

    pub fn end_evaluation(&mut self) -> Metrics {
        let results = self.results.take().unwrap_or_default();
        self.evaluation_names.extend(results.keys().cloned());
        results
    }

    pub fn evaluation_results(&self) -> Option<&Metrics> {
        self.results.as_ref()
    }

    pub fn latest(&self) -> &Metrics {
        &self.latest
    }

    pub fn get_matrix(&self, name: &str) -> Option<&ConfusionMatrix> {
        self.matrices.get(name)
    }

    pub fn take_unlogged_matrix(&mut self) -> Option<(String, &ConfusionMatrix)> {
        let name = self.unlogged_matrices.pop()?;
        self.matrices.get(&name).map(|matrix| (name, matrix))
    }

    pub fn is_from_evaluation(&self, name: &str) -> bool {
        self.evaluation_names.contains(name)
    }

    /// Whether the current step has logged `name`.
    pub fn is_from_step(&self, name: &str) -> bool {
        let total = self.step.get(name).or_else(|| self.step.get(name.strip_suffix("_step")?));
        total.is_some_and(Option::is_some)
    }

    /// Whether `name` has a value, or will have one at the end of the epoch.
    pub fn is_logged(&self, name: &str) -> bool {
        self.latest.contains_key(name)
            || self.epoch.contains_key(name.strip_suffix("_epoch").unwrap_or(name))
    }

    pub fn create_unknown_name_error(&self, name: &str) -> Error {
        let names: BTreeSet<_> =
            self.latest.keys().chain(self.epoch.keys()).map(String::as_str).collect();
        match find_nearest(name, names.iter().copied()) {
            Some(nearest) => config_error!(
                "no metric is logged as `{name}`: did you mean `{nearest}`? The logged names are {}",
                Vec::from_iter(names).join(", ")
            ),
            None => {
                config_error!("no metric is logged as `{name}`, or at all: call `cx.log` in a step")
            }
        }
    }

    pub fn mark_for_bar(&mut self, name: &str) {
        if !self.bar_names.contains(name) {
            self.bar_names.insert(name.to_owned());
        }
    }

    pub fn iter_bar_metrics(&self) -> impl Iterator<Item = (&str, f64)> {
        let is_default = self.bar_names.is_empty();
        let values = self.latest.iter().map(|(name, value)| (name.as_str(), *value));
        let shown = values.filter(move |(name, _)| is_default || self.bar_names.contains(*name));
        shown.take(if is_default { DEFAULT_BAR_METRIC_COUNT } else { usize::MAX })
    }

    #[inline]
    pub fn has_row(&self) -> bool {
        !self.row.is_empty()
    }

    pub fn take_row(&mut self) -> Metrics {
        mem::take(&mut self.row)
    }
}
