use anyhow::{Context, Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::PerGroup;
use super::rule::{LrRule, RuleInput, interpolate_cosine, scheduler};
use crate::options::{
    check_below_one, check_fraction, check_non_negative, check_positive, setters,
};

/// The interpolation between two learning rates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum AnnealStrategy {
    /// Cosine annealing.
    #[default]
    Cos,
    /// Linear annealing.
    Linear,
}

/// The 1cycle policy: the learning rate increases to `max_lr` and then anneals to nearly 0, while
/// the momentum changes inversely. A group added during training uses its learning rate as
/// `max_lr`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct OneCycleLRConfig {
    /// The peak learning rate. The optimizer's `lr` is ignored.
    pub max_lr: PerGroup,
    /// The length of the cycle. Default: the run's total steps.
    #[serde(default)]
    pub total_steps: Option<u64>,
    /// The number of epochs. With `steps_per_epoch`, it replaces `total_steps`.
    #[serde(default)]
    pub epochs: Option<u64>,
    /// The number of steps per epoch. With `epochs`, it replaces `total_steps`.
    #[serde(default)]
    pub steps_per_epoch: Option<u64>,
    /// The fraction of the cycle in which the learning rate increases.
    #[serde(default = "defaults::pct_start")]
    pub pct_start: f64,
    /// The annealing function of each phase.
    #[serde(default)]
    pub anneal_strategy: AnnealStrategy,
    /// Whether to cycle the momentum (Adam's first beta), overriding the optimizer's value.
    #[serde(default = "defaults::cycle_momentum")]
    pub cycle_momentum: bool,
    /// The momentum at the peak learning rate.
    #[serde(default = "defaults::base_momentum")]
    pub base_momentum: PerGroup,
    /// The momentum at the start and the end of the cycle.
    #[serde(default = "defaults::max_momentum")]
    pub max_momentum: PerGroup,
    /// The initial learning rate is `max_lr / div_factor`.
    #[serde(default = "defaults::div_factor")]
    pub div_factor: f64,
    /// The final learning rate is the initial one divided by `final_div_factor`.
    #[serde(default = "defaults::final_div_factor")]
    pub final_div_factor: f64,
    /// Whether to anneal symmetrically to the initial learning rate before the final phase.
    #[serde(default)]
    pub three_phase: bool,
}

mod defaults {
    use super::PerGroup;

    macro_rules! defaults {
        ($($name:ident: $ty:ty = $value:expr),*) => {$(pub fn $name() -> $ty { $value })*};
    }
    defaults!(
        pct_start: f64 = 0.3, cycle_momentum: bool = true, div_factor: f64 = 25.0,
        final_div_factor: f64 = 1e4, base_momentum: PerGroup = PerGroup::All(0.85),
        max_momentum: PerGroup = PerGroup::All(0.95)
    );
}

scheduler!(
    /// The 1cycle policy: the learning rate increases to `max_lr` and then anneals to nearly 0,
    /// while the momentum changes inversely. A group added during training uses its learning rate
    /// as `max_lr`.
    OneCycleLR, OneCycleLRConfig
);

impl OneCycleLR {
    /// Creates a cycle of `total_steps`. A step beyond its end is an error.
    pub fn new(max_lr: impl Into<PerGroup>, total_steps: u64) -> Self {
        Self::from(OneCycleLRConfig {
            max_lr: max_lr.into(),
            total_steps: Some(total_steps),
            epochs: None,
            steps_per_epoch: None,
            pct_start: defaults::pct_start(),
            anneal_strategy: AnnealStrategy::default(),
            cycle_momentum: defaults::cycle_momentum(),
            base_momentum: defaults::base_momentum(),
            max_momentum: defaults::max_momentum(),
            div_factor: defaults::div_factor(),
            final_div_factor: defaults::final_div_factor(),
            three_phase: false,
        })
    }

    setters! {
        /// Sets the fraction of the cycle in which the learning rate increases. Default: 0.3.
        pct_start: f64,
        /// Sets the annealing function. Default: `Cos`.
        anneal_strategy: AnnealStrategy,
        /// Sets whether to cycle the momentum. Default: `true`.
        cycle_momentum: bool,
        /// Sets the momentum at the peak learning rate. Default: 0.85.
        base_momentum: impl Into<PerGroup>,
        /// Sets the momentum at the start and the end. Default: 0.95.
        max_momentum: impl Into<PerGroup>,
        /// Sets the ratio of the peak to the initial learning rate. Default: 25.
        div_factor: f64,
        /// Sets the ratio of the initial to the final learning rate. Default: 10,000.
        final_div_factor: f64,
        /// Sets whether a middle phase anneals to the initial learning rate. Default: `false`.
        three_phase: bool,
    }
}

/// The values at the start or end of a phase.
#[derive(Clone, Copy)]
struct PhaseBoundary {
    position: f64,
    lr: f64,
    momentum: f64,
}

impl LrRule for OneCycleLRConfig {
    fn check(&self, groups: Option<usize>) -> Result<()> {
        check_positive(
            "total_steps",
            self.total_steps.context("`total_steps` is missing")? as f64,
        )?;
        check_fraction("pct_start", self.pct_start)?;
        check_positive("div_factor", self.div_factor)?;
        check_positive("final_div_factor", self.final_div_factor)?;
        self.max_lr.check("max_lr", groups, check_non_negative)?;
        self.base_momentum.check("base_momentum", groups, check_below_one)?;
        self.max_momentum.check("max_momentum", groups, check_below_one)
    }

    fn compute_lr(
        &self,
        RuleInput { position, group, index, initial_lr, added_later }: RuleInput,
    ) -> Result<f64> {
        let total = self.total_steps.unwrap_or(0);
        ensure!(
            position <= total,
            "OneCycleLR was stepped {position} times, but its cycle has {total} steps: increase \
             `total_steps`, or omit it from the config to use the run's length"
        );
        let (position, total) = (position as f64, total as f64);
        let max_lr = if added_later { initial_lr } else { self.max_lr.get_value(index) };
        let (lr, momentum) = (max_lr / self.div_factor, self.max_momentum.get_value(index));
        let first = PhaseBoundary { position: 0.0, lr, momentum };
        let peak_step = self.pct_start * total - 1.0;
        let peak = PhaseBoundary {
            position: peak_step,
            lr: max_lr,
            momentum: self.base_momentum.get_value(index),
        };
        let trough = PhaseBoundary { position: 2.0 * peak_step, ..first };
        let last =
            PhaseBoundary { position: total - 1.0, lr: lr / self.final_div_factor, momentum };
        let (from, to) = match self.three_phase {
            _ if position <= peak.position => (first, peak),
            true if position <= trough.position => (peak, trough),
            true => (trough, last),
            false => (peak, last),
        };
        let length = to.position - from.position;
        let progress = if length == 0.0 { 1.0 } else { (position - from.position) / length };
        let anneal = |start: f64, end: f64| match self.anneal_strategy {
            AnnealStrategy::Cos => interpolate_cosine(start, end, progress),
            // The step after the last update would extrapolate to a negative learning rate.
            AnnealStrategy::Linear => (end - start) * progress.min(1.0) + start,
        };
        if self.cycle_momentum {
            group.momentum = Some(anneal(from.momentum, to.momentum));
        }
        Ok(anneal(from.lr, to.lr))
    }

    fn total_steps(&self) -> Option<u64> {
        self.total_steps
    }

    fn with_total_steps(self, total_steps: &dyn Fn() -> Result<u64>) -> Result<Self> {
        let total = match (self.total_steps, self.epochs, self.steps_per_epoch) {
            (Some(total), None, None) => total,
            (None, Some(epochs), Some(steps)) => epochs.saturating_mul(steps),
            (None, None, None) => total_steps()?,
            _ => anyhow::bail!(
                "give OneCycleLR `total_steps`, or both `epochs` and `steps_per_epoch`, or none of \
                 them to use the run's length"
            ),
        };
        Ok(Self { total_steps: Some(total), ..self })
    }
}
