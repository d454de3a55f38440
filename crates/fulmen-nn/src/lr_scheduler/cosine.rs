//! Cosine schedules.

use std::f64::consts::PI;

use anyhow::{Context, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::rule::{LrRule, RuleInput, interpolate_cosine, scheduler};
use crate::options::{check_non_negative, check_positive, setters};

/// Anneals the learning rate to `eta_min` along a cosine curve.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct CosineAnnealingLRConfig {
    /// The number of scheduler steps to the minimum learning rate, after which it increases again.
    #[serde(rename = "T_max")]
    pub t_max: u64,
    /// The minimum learning rate.
    #[serde(default)]
    pub eta_min: f64,
}

scheduler!(
    /// Anneals the learning rate along a cosine curve. After `t_max` steps it increases again.
    CosineAnnealingLR, CosineAnnealingLRConfig
);

impl CosineAnnealingLR {
    /// Creates a schedule that reaches its minimum after `t_max` steps.
    pub fn new(t_max: u64) -> Self {
        CosineAnnealingLRConfig { t_max, eta_min: 0.0 }.into()
    }

    setters! {
        /// Sets the minimum learning rate. Default: 0.
        eta_min: f64,
    }
}

impl LrRule for CosineAnnealingLRConfig {
    fn check(&self, _: Option<usize>) -> Result<()> {
        check_positive("T_max", self.t_max as f64)?;
        check_non_negative("eta_min", self.eta_min)
    }

    fn compute_lr(&self, RuleInput { position, group, initial_lr, .. }: RuleInput) -> Result<f64> {
        let Some(before) = position.checked_sub(1) else { return Ok(group.lr) };
        let (t_max, eta_min) = (self.t_max as f64, self.eta_min);
        let cosine_term = |position: u64| 1.0 + (PI * position as f64 / t_max).cos();
        // At the cosine's minimum, the recursive formula would divide by zero.
        Ok(if before % self.t_max.saturating_mul(2) == self.t_max {
            group.lr + (initial_lr - eta_min) * (1.0 - (PI / t_max).cos()) / 2.0
        } else {
            cosine_term(position) / cosine_term(before) * (group.lr - eta_min) + eta_min
        })
    }
}

fn default_t_mult() -> u64 {
    1
}

/// Anneals the learning rate along a cosine curve, with periodic warm restarts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct CosineAnnealingWarmRestartsConfig {
    /// The number of scheduler steps to the first restart.
    #[serde(rename = "T_0")]
    pub t_0: u64,
    /// The factor by which the cycle length grows at each restart.
    #[serde(rename = "T_mult", default = "default_t_mult")]
    pub t_mult: u64,
    /// The minimum learning rate.
    #[serde(default)]
    pub eta_min: f64,
}

scheduler!(
    /// Anneals the learning rate along a cosine curve, with periodic warm restarts.
    CosineAnnealingWarmRestarts, CosineAnnealingWarmRestartsConfig
);

impl CosineAnnealingWarmRestarts {
    /// Creates a schedule whose first restart is after `t_0` steps.
    pub fn new(t_0: u64) -> Self {
        CosineAnnealingWarmRestartsConfig { t_0, t_mult: 1, eta_min: 0.0 }.into()
    }

    setters! {
        /// Sets the factor by which the cycle length grows at each restart. Default: 1.
        t_mult: u64,
        /// Sets the minimum learning rate. Default: 0.
        eta_min: f64,
    }
}

impl LrRule for CosineAnnealingWarmRestartsConfig {
    fn check(&self, _: Option<usize>) -> Result<()> {
        check_positive("T_0", self.t_0 as f64)?;
        check_positive("T_mult", self.t_mult as f64)?;
        check_non_negative("eta_min", self.eta_min)
    }

    fn compute_lr(&self, RuleInput { position, initial_lr, .. }: RuleInput) -> Result<f64> {
        let mut length = self.t_0;
        let mut cycle_step = if self.t_mult == 1 { position % length } else { position };
        while cycle_step >= length {
            cycle_step -= length;
            length = length.saturating_mul(self.t_mult);
        }
        Ok(interpolate_cosine(initial_lr, self.eta_min, cycle_step as f64 / length as f64))
    }
}

/// Linear warm-up of the learning rate, followed by cosine decay until the end of training.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct WarmupCosineLRConfig {
    /// The number of steps to reach the optimizer's learning rate.
    pub warmup_steps: u64,
    /// The length of the schedule, including warm-up. Default: the run's total steps.
    #[serde(default)]
    pub total_steps: Option<u64>,
    /// The final learning rate.
    #[serde(default)]
    pub eta_min: f64,
}

scheduler!(
    /// Linear warm-up of the learning rate, followed by cosine decay.
    ///
    /// Warm-up step n, counted from 1, uses `n / warmup_steps` of the optimizer's learning rate, so
    /// no step has a learning rate of 0. After `total_steps` the learning rate stays at `eta_min`.
    WarmupCosineLR, WarmupCosineLRConfig
);

impl WarmupCosineLR {
    /// Creates a schedule of `total_steps`, including warm-up.
    pub fn new(warmup_steps: u64, total_steps: u64) -> Self {
        WarmupCosineLRConfig { warmup_steps, total_steps: Some(total_steps), eta_min: 0.0 }.into()
    }

    setters! {
        /// Sets the final learning rate. Default: 0.
        eta_min: f64,
    }
}

impl LrRule for WarmupCosineLRConfig {
    fn check(&self, _: Option<usize>) -> Result<()> {
        check_positive(
            "total_steps",
            self.total_steps.context("`total_steps` is missing")? as f64,
        )?;
        check_non_negative("eta_min", self.eta_min)
    }

    fn compute_lr(&self, RuleInput { position, initial_lr, .. }: RuleInput) -> Result<f64> {
        let Some(decay_step) = position.checked_sub(self.warmup_steps) else {
            return Ok(initial_lr * ((position + 1) as f64 / self.warmup_steps as f64));
        };
        let decay_steps = self.total_steps.unwrap_or(0).saturating_sub(self.warmup_steps).max(1);
        Ok(interpolate_cosine(
            initial_lr,
            self.eta_min,
            (decay_step as f64 / decay_steps as f64).min(1.0),
        ))
    }

    fn total_steps(&self) -> Option<u64> {
        self.total_steps
    }

    fn with_total_steps(self, total_steps: &dyn Fn() -> Result<u64>) -> Result<Self> {
        Ok(Self { total_steps: Some(self.total_steps.map_or_else(total_steps, Ok)?), ..self })
    }
}
