//! Stochastic weight averaging (Izmailov et al., 2018).

use super::{RunningAverage, impl_averaging_callback};
use crate::TrainingPhase;
use crate::api::hooks::signature_types::*;
use crate::nn::lr_scheduler::{AnnealStrategy, PerGroup};
use fulmen_engine::config_error;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// From `swa_epoch_start`, anneals the learning rate to `swa_lrs` and averages the weights and
/// batch norm statistics at the end of each epoch. Validation and checkpoints then use the average,
/// and it replaces the model weights when training ends.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct StochasticWeightAveraging {
    /// The learning rate during averaging, or one per parameter group. It overrides schedulers.
    pub swa_lrs: PerGroup,
    /// The first epoch to average: a one-based epoch number or, below 1, a fraction of
    /// `max_epochs`.
    #[serde(default = "default_epoch_start")]
    pub swa_epoch_start: f64,
    /// The number of epochs over which the learning rate is annealed to `swa_lrs`.
    #[serde(default = "default_annealing_epochs")]
    pub annealing_epochs: u64,
    /// The annealing curve: "cos" or "linear".
    #[serde(default = "default_strategy")]
    pub annealing_strategy: AnnealStrategy,
    #[serde(skip)]
    average: RunningAverage,
    /// The epoch in which averaging started, and each group's learning rate at that point.
    #[serde(skip)]
    annealing_start: Option<(u64, Vec<f64>)>,
}

fn default_epoch_start() -> f64 {
    0.8
}

fn default_annealing_epochs() -> u64 {
    10
}

fn default_strategy() -> AnnealStrategy {
    AnnealStrategy::Cos
}

impl StochasticWeightAveraging {
    /// Creates a callback that averages over the last 20% of the epochs at learning rate `swa_lrs`.
    pub fn new(swa_lrs: impl Into<PerGroup>) -> Self {
        Self {
            swa_lrs: swa_lrs.into(),
            swa_epoch_start: default_epoch_start(),
            annealing_epochs: default_annealing_epochs(),
            annealing_strategy: default_strategy(),
            average: RunningAverage::default(),
            annealing_start: None,
        }
    }

    /// Sets [`swa_epoch_start`](Self#structfield.swa_epoch_start).
    pub fn swa_epoch_start(self, swa_epoch_start: f64) -> Self {
        Self { swa_epoch_start, ..self }
    }

    /// Sets [`annealing_epochs`](Self#structfield.annealing_epochs).
    pub fn annealing_epochs(self, annealing_epochs: u64) -> Self {
        Self { annealing_epochs, ..self }
    }

    /// The target learning rate of each group. Additional groups use the last value.
    fn get_target_lrs(&self) -> &[f64] {
        match &self.swa_lrs {
            PerGroup::All(lr) => std::slice::from_ref(lr),
            PerGroup::Each(lrs) => lrs,
            _ => &[],
        }
    }

    fn validate_options(&self, _: &Context) -> Result<()> {
        let lrs = self.get_target_lrs();
        if lrs.is_empty() || !lrs.iter().all(|lr| *lr > 0.0 && lr.is_finite()) {
            return Err(config_error!(
                "`swa_lrs` must have at least one value, each positive and finite, got {lrs:?}"
            ));
        }
        let epoch_start = self.swa_epoch_start;
        if !((0.0..1.0).contains(&epoch_start) || epoch_start >= 1.0 && epoch_start.fract() == 0.0)
        {
            return Err(config_error!(
                "`swa_epoch_start` must be an epoch number or a fraction in [0, 1), \
                 got {epoch_start}"
            ));
        }
        Ok(())
    }

    fn resolve_start_epoch(&self, cx: &Context) -> Result<u64> {
        let epoch_number = match (self.swa_epoch_start, cx.max_epochs()) {
            (epoch_number @ 1.0.., _) => epoch_number,
            (fraction, Some(epochs)) => fraction * epochs as f64,
            (_, None) => {
                return Err(config_error!(
                    "`swa_epoch_start` must be an epoch number if `max_epochs` is unset, got {}",
                    self.swa_epoch_start
                ));
            }
        };
        Ok((epoch_number as u64).saturating_sub(1))
    }

    /// Sets the learning rates as PyTorch's `SWALR` does.
    fn set_learning_rates(&mut self, cx: &mut Context) -> Result<()> {
        let Some((start_epoch, start_lrs)) = &self.annealing_start else { return Ok(()) };
        let progress = match self.annealing_epochs {
            0 => 1.0,
            epochs => ((cx.epoch() - start_epoch) as f64 / epochs as f64).min(1.0),
        };
        let factor = match self.annealing_strategy {
            AnnealStrategy::Linear => progress,
            _ => (1.0 - (std::f64::consts::PI * progress).cos()) / 2.0,
        };
        let groups = cx.optimizers().iter_mut().flat_map(|(_, optimizer)| optimizer.groups_mut());
        let target_lrs =
            self.get_target_lrs().iter().chain(self.get_target_lrs().last().into_iter().cycle());
        for ((group, start_lr), target_lr) in groups.zip(start_lrs).zip(target_lrs) {
            group.lr = target_lr * factor + start_lr * (1.0 - factor);
        }
        Ok(())
    }

    /// Adds the epoch's final weights to the average, before the epoch's validation if there is
    /// one.
    fn process_epoch_end(&mut self, task: &dyn Module, cx: &Context) -> Result<()> {
        let is_due =
            self.annealing_start.is_some() && cx.training_phase() == TrainingPhase::Running;
        if is_due && self.average.mark_seen(cx.epoch()) {
            self.average.update(task, None, true)
        } else {
            Ok(())
        }
    }
}

impl_averaging_callback!(StochasticWeightAveraging {
    fn on_train_epoch_start(&mut self, _: &mut dyn Module, cx: &mut Context) -> Result<()> {
        if self.annealing_start.is_none() {
            let groups = cx.optimizers().iter_mut().flat_map(|(_, optimizer)| optimizer.groups_mut());
            let lrs: Vec<f64> = groups.map(|group| group.lr).collect();
            if self.get_target_lrs().len() > lrs.len()
                && cx.epoch() >= self.resolve_start_epoch(cx)?
            {
                return Err(config_error!(
                    "`swa_lrs` has {} learning rates, but the number of parameter groups is {}",
                    self.get_target_lrs().len(),
                    lrs.len()
                ));
            }
            self.annealing_start =
                (cx.epoch() >= self.resolve_start_epoch(cx)?).then_some((cx.epoch(), lrs));
        }
        self.set_learning_rates(cx)
    }

    fn on_train_batch_start(&mut self, _: &mut dyn Module, _: &dyn Batch, cx: &mut Context) -> Result<()> {
        self.set_learning_rates(cx)
    }

    fn on_validation_start(&mut self, task: &mut dyn Module, cx: &mut Context) -> Result<()> {
        if cx.is_last_batch() {
            self.process_epoch_end(task, cx)?;
        }
        self.average.set_swapped(task, true)
    }

    fn on_train_epoch_end(&mut self, task: &mut dyn Module, cx: &mut Context) -> Result<()> {
        self.process_epoch_end(task, cx)
    }

    fn state_dict(&self) -> Result<State> {
        let mut state = self.average.state_dict()?;
        state.put("began", &self.annealing_start).map(|()| state)
    }

    fn load_state_dict(&mut self, state: &State) -> Result<()> {
        self.annealing_start = state.get("began")?;
        self.average.load_state_dict(state)
    }
});
