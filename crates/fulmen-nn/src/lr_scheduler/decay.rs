//! Schedules that multiply the current learning rate by a factor.

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::rule::{LrRule, RuleInput, scheduler};
use crate::options::{check_fraction, check_non_negative, check_positive};

fn default_gamma() -> f64 {
    0.1
}

/// Multiplies the learning rate by `gamma` at regular intervals.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct StepLRConfig {
    /// The number of scheduler steps between changes.
    pub step_size: u64,
    /// The multiplicative decay factor.
    #[serde(default = "default_gamma")]
    pub gamma: f64,
}

scheduler!(
    /// Multiplies the learning rate by `gamma` every `step_size` steps.
    StepLR, StepLRConfig
);

impl StepLR {
    /// Creates the scheduler.
    pub fn new(step_size: u64, gamma: f64) -> Self {
        StepLRConfig { step_size, gamma }.into()
    }
}

impl LrRule for StepLRConfig {
    fn check(&self, _: Option<usize>) -> Result<()> {
        check_positive("step_size", self.step_size as f64)?;
        check_non_negative("gamma", self.gamma)
    }

    fn compute_lr(&self, RuleInput { position, group, .. }: RuleInput) -> Result<f64> {
        let is_due = position > 0 && position.is_multiple_of(self.step_size);
        Ok(if is_due { group.lr * self.gamma } else { group.lr })
    }
}

/// Multiplies the learning rate by `gamma` at each milestone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct MultiStepLRConfig {
    /// The scheduler steps at which the learning rate decays.
    pub milestones: Vec<u64>,
    /// The multiplicative decay factor.
    #[serde(default = "default_gamma")]
    pub gamma: f64,
}

scheduler!(
    /// Multiplies the learning rate by `gamma` at each milestone.
    MultiStepLR, MultiStepLRConfig
);

impl MultiStepLR {
    /// Creates the scheduler. A milestone that is listed twice is applied twice.
    pub fn new(milestones: impl Into<Vec<u64>>, gamma: f64) -> Self {
        MultiStepLRConfig { milestones: milestones.into(), gamma }.into()
    }
}

impl LrRule for MultiStepLRConfig {
    fn check(&self, _: Option<usize>) -> Result<()> {
        check_non_negative("gamma", self.gamma)
    }

    fn compute_lr(&self, RuleInput { position, group, .. }: RuleInput) -> Result<f64> {
        let decay_count =
            self.milestones.iter().filter(|&&milestone| milestone == position).count();
        Ok(group.lr * self.gamma.powf(decay_count as f64))
    }
}

/// Multiplies the learning rate by `gamma` at every scheduler step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ExponentialLRConfig {
    /// The multiplicative decay factor.
    pub gamma: f64,
}

scheduler!(
    /// Multiplies the learning rate by `gamma` at every scheduler step.
    ExponentialLR, ExponentialLRConfig
);

impl ExponentialLR {
    /// Creates the scheduler.
    pub fn new(gamma: f64) -> Self {
        ExponentialLRConfig { gamma }.into()
    }
}

impl LrRule for ExponentialLRConfig {
    fn check(&self, _: Option<usize>) -> Result<()> {
        check_non_negative("gamma", self.gamma)
    }

    fn compute_lr(&self, RuleInput { position, group, .. }: RuleInput) -> Result<f64> {
        Ok(if position == 0 { group.lr } else { group.lr * self.gamma })
    }
}

/// Scales the learning rate by a factor that changes linearly and then stays constant.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct LinearLRConfig {
    /// The factor at the start.
    pub start_factor: f64,
    /// The factor at the end.
    pub end_factor: f64,
    /// The number of scheduler steps from start to end.
    pub total_iters: u64,
}

impl Default for LinearLRConfig {
    fn default() -> Self {
        Self { start_factor: 1.0 / 3.0, end_factor: 1.0, total_iters: 5 }
    }
}

scheduler!(
    /// Scales the learning rate by a factor that changes linearly and then stays constant.
    LinearLR, LinearLRConfig
);

impl LinearLR {
    /// Creates the scheduler.
    pub fn new(start_factor: f64, end_factor: f64, total_iters: u64) -> Self {
        LinearLRConfig { start_factor, end_factor, total_iters }.into()
    }
}

impl LrRule for LinearLRConfig {
    fn check(&self, _: Option<usize>) -> Result<()> {
        check_positive("start_factor", self.start_factor)?;
        check_fraction("start_factor", self.start_factor)?;
        check_fraction("end_factor", self.end_factor)?;
        ensure!(self.total_iters > 0, "`total_iters` must be at least 1, got 0");
        Ok(())
    }

    fn compute_lr(&self, RuleInput { position, group, .. }: RuleInput) -> Result<f64> {
        let factor_range = self.end_factor - self.start_factor;
        Ok(match position {
            0 => group.lr * self.start_factor,
            _ if position > self.total_iters => group.lr,
            _ => {
                let last = self.total_iters as f64 * self.start_factor
                    + (position - 1) as f64 * factor_range;
                // Rounding can make a final learning rate of 0 slightly negative.
                (group.lr * (1.0 + factor_range / last)).max(0.0)
            }
        })
    }
}
