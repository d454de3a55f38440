//! Running totals of the values that are logged under one name. Checkpoints store them.

use super::score::Score;
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// Metric values by name.
pub type Metrics = BTreeMap<String, f64>;

/// The reduction of the values that are logged under one name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Reduce {
    /// The mean, weighted by batch size.
    #[default]
    Mean,
    /// The sum.
    Sum,
    /// The maximum.
    Max,
    /// The minimum.
    Min,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct MetricAccumulator {
    pub total: Total,
    /// The name is reported both per step and per epoch, so it takes a suffix.
    #[serde(rename = "suffixed")]
    pub has_suffix: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Total {
    #[serde(rename = "Numbers")]
    Scalar(ScalarTotal),
    Score(Box<Score>),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct ScalarTotal {
    reduce: Reduce,
    total: f64,
    weight: f64,
}

impl ScalarTotal {
    pub fn new(value: f64, weight: f64, reduce: Reduce) -> Self {
        let total = if reduce == Reduce::Mean { convert_mean_to_sum(value, weight) } else { value };
        Self { reduce, total, weight }
    }

    fn merge(&mut self, other: Self) -> Result<()> {
        let (reduce, other_reduce) = (self.reduce, other.reduce);
        ensure!(reduce == other_reduce, "it is reduced by both {reduce:?} and {other_reduce:?}");
        let has_nan = self.total.is_nan() || other.total.is_nan();
        self.weight += other.weight;
        self.total = match reduce {
            Reduce::Max if !has_nan => self.total.max(other.total),
            Reduce::Min if !has_nan => self.total.min(other.total),
            _ => self.total + other.total,
        };
        Ok(())
    }

    pub fn value(&self) -> f64 {
        if self.reduce == Reduce::Mean { self.total / self.weight } else { self.total }
    }
}

/// Recovers the exact count from a fraction that was rounded to `f32`, such as a batch's accuracy,
/// so that equal counts give equal means however they are spread over the batches.
fn convert_mean_to_sum(mean: f64, weight: f64) -> f64 {
    let (sum, count) = (mean * weight, (mean * weight).round());
    let is_fraction = (0.0..=1.0).contains(&mean) && f64::from(mean as f32) == mean;
    if is_fraction && (sum - count).abs() <= count * f64::from(f32::EPSILON) { count } else { sum }
}

/// A cleared accumulator keeps its key, so that a step allocates nothing.
pub(super) type Accumulators = BTreeMap<String, Option<MetricAccumulator>>;

pub(super) fn accumulate(all: &mut Accumulators, name: &str, new: MetricAccumulator) -> Result<()> {
    match all.get_mut(name) {
        Some(Some(existing)) => match (&mut existing.total, new.total) {
            (Total::Scalar(total), Total::Scalar(other)) => total.merge(other)?,
            (Total::Score(total), Total::Score(other)) => total.merge(*other)?,
            _ => bail!("it is logged both as a number and as a metric's score"),
        },
        Some(cleared) => *cleared = Some(new),
        None => drop(all.insert(name.to_owned(), Some(new))),
    }
    Ok(())
}

/// What one rank has logged in a period.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct RankMetrics(pub(super) Accumulators);

impl RankMetrics {
    pub(super) fn get_mean(&self, name: &str) -> Option<f64> {
        match &self.0.get(name)?.as_ref()?.total {
            Total::Scalar(total) if total.reduce == Reduce::Mean => Some(total.value()),
            _ => None,
        }
    }

    pub(super) fn merge_into(self, all: &mut Accumulators) -> Result<()> {
        for (name, accumulator) in self.0 {
            let result = accumulator.map_or(Ok(()), |new| accumulate(all, &name, new));
            result.with_context(|| format!("could not reduce `{name}` across ranks"))?;
        }
        Ok(())
    }
}
