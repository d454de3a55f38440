//! Helpers for callbacks that monitor a metric.

use crate::nn::lr_scheduler::PlateauMode;
use crate::{Context, Metrics, Result, Stage};
use fulmen_engine::config_error;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// Whether a monitored metric is minimized or maximized.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Lower is better.
    #[default]
    Min,
    /// Higher is better.
    Max,
}

impl Mode {
    /// Resolves the effective mode. `self` is the callback's public field, which defaults to `Min`,
    /// so only `configured` distinguishes an explicit `Min` from an unset mode.
    pub(super) fn resolve(self, configured: Option<Self>, monitor: &str) -> Result<Self> {
        match (self, configured) {
            (Self::Max, _) => Ok(Self::Max),
            (_, Some(mode)) => Ok(mode),
            _ => match PlateauMode::infer(monitor).map_err(|error| config_error!("{error:#}"))? {
                PlateauMode::Max => Ok(Self::Max),
                _ => Ok(Self::Min),
            },
        }
    }

    /// Maps `value` to a cost to minimize. NaN maps to infinity.
    pub(super) fn to_cost(self, value: f64) -> f64 {
        match self {
            _ if value.is_nan() => f64::INFINITY,
            Self::Min => value,
            Self::Max => -value,
        }
    }
}

pub(super) fn is_training(cx: &Context) -> bool {
    cx.entry_point() == Stage::Fit && !cx.is_sanity_check()
}

/// Returns the total loss in the validation `results`, or else the only loss. With multiple
/// loaders, metric names end in the loader name, and the alphabetically first loader is used.
pub(super) fn find_total_loss(results: &Metrics, has_multiple_loaders: bool) -> Option<f64> {
    let mut losses = BTreeMap::new();
    for (name, value) in results {
        let unsuffixed = name.strip_suffix("_step").or(name.strip_suffix("_epoch"));
        let split = name.rsplit_once('/').filter(|_| has_multiple_loaders);
        let metric = split.map(|(metric, _)| metric).filter(|metric| metric.contains("loss"));
        let metric = metric.unwrap_or(name).to_lowercase();
        if metric.contains("loss") && !unsuffixed.is_some_and(|name| results.contains_key(name)) {
            losses.entry(metric).or_insert(*value);
        }
    }
    let is_total = |name: &str| {
        let qualifiers =
            ["loss", "val", "valid", "validation", "eval", "total", "avg", "mean", "epoch"];
        name.split(|c: char| !c.is_alphanumeric()).all(|token| qualifiers.contains(&token))
    };
    let total = losses.iter().find(|(name, _)| losses.len() == 1 || is_total(name));
    losses.get("val_loss").or(total.map(|(_, value)| value)).copied()
}
