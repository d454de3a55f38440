//! Weight averages that are updated after each optimizer step.

use super::{RunningAverage, impl_averaging_callback};
use crate::api::hooks::signature_types::*;
use fulmen_engine::config_error;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Implements `Callback` for a type whose `update_average` method runs once per optimizer step.
macro_rules! impl_step_averaging {
    ($name:ty) => {
        impl_averaging_callback!($name {
            fn on_train_batch_end(&mut self, task: &mut dyn Module, _: &Outcome, _: &dyn Batch, cx: &mut Context) -> Result<()> {
                self.process_latest_step(task, cx)
            }

            // An epoch's last optimizer step can occur after its last `on_train_batch_end`.
            fn on_train_epoch_end(&mut self, task: &mut dyn Module, cx: &mut Context) -> Result<()> {
                self.process_latest_step(task, cx)
            }

            fn on_validation_start(&mut self, task: &mut dyn Module, cx: &mut Context) -> Result<()> {
                self.process_latest_step(task, cx)?;
                self.average.set_swapped(task, true)
            }

            fn state_dict(&self) -> Result<State> {
                self.average.state_dict()
            }

            fn load_state_dict(&mut self, state: &State) -> Result<()> {
                self.average.load_state_dict(state)
            }
        });

        impl $name {
            fn process_latest_step(&mut self, task: &dyn Module, cx: &Context) -> Result<()> {
                let is_training = cx.training_phase() == crate::TrainingPhase::Running;
                match cx.global_step().checked_sub(1) {
                    Some(step) if is_training && self.average.mark_seen(step) => {
                        self.update_average(task, step, cx.epoch())
                    }
                    _ => Ok(()),
                }
            }
        }
    };
}

/// Maintains an exponential moving average of the weights. Validation and checkpoints use the
/// average, and it replaces the model weights when training ends.
///
/// ```
/// use fulmen::{callbacks::EMAWeightAveraging, prelude::*};
/// let trainer = Trainer::new().callback(EMAWeightAveraging::new(0.999));
/// ```
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct EMAWeightAveraging {
    /// The coefficient of the previous average in each update.
    pub decay: f64,
    /// Update the average every n optimizer steps.
    pub update_every_n_steps: u64,
    /// The zero-based optimizer step at which averaging starts.
    pub update_starting_at_step: Option<u64>,
    /// The zero-based epoch at which averaging starts.
    pub update_starting_at_epoch: Option<u64>,
    /// Also average buffers, such as batch norm statistics. Otherwise their latest values are used.
    pub use_buffers: bool,
    #[serde(skip)]
    average: RunningAverage,
}

impl Default for EMAWeightAveraging {
    fn default() -> Self {
        Self::new(0.999)
    }
}

impl EMAWeightAveraging {
    /// Creates a callback that updates the average after every optimizer step.
    pub fn new(decay: f64) -> Self {
        Self {
            decay,
            update_every_n_steps: 1,
            update_starting_at_step: None,
            update_starting_at_epoch: None,
            use_buffers: true,
            average: RunningAverage::default(),
        }
    }

    fn validate_options(&self, _: &Context) -> Result<()> {
        if !(0.0..1.0).contains(&self.decay) || self.update_every_n_steps == 0 {
            return Err(config_error!(
                "`decay` must be in [0, 1) and `update_every_n_steps` at least 1, got {} and {}",
                self.decay,
                self.update_every_n_steps
            ));
        }
        Ok(())
    }

    fn update_average(&mut self, task: &dyn Module, step: u64, epoch: u64) -> Result<()> {
        let is_due = step.is_multiple_of(self.update_every_n_steps)
            && step >= self.update_starting_at_step.unwrap_or(0)
            && epoch >= self.update_starting_at_epoch.unwrap_or(0);
        if is_due {
            self.average.update(task, Some(1.0 - self.decay), self.use_buffers)
        } else {
            Ok(())
        }
    }
}

impl_step_averaging!(EMAWeightAveraging);

/// Maintains the arithmetic mean of the weights over all optimizer steps. Validation and
/// checkpoints use the average, and it replaces the model weights when training ends.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct WeightAveraging {
    /// Also average buffers, such as batch norm statistics. Otherwise their latest values are used.
    pub use_buffers: bool,
    #[serde(skip)]
    average: RunningAverage,
}

impl Default for WeightAveraging {
    fn default() -> Self {
        Self { use_buffers: true, average: RunningAverage::default() }
    }
}

impl WeightAveraging {
    fn validate_options(&self, _: &Context) -> Result<()> {
        Ok(())
    }

    fn update_average(&mut self, task: &dyn Module, _step: u64, _epoch: u64) -> Result<()> {
        self.average.update(task, None, self.use_buffers)
    }
}

impl_step_averaging!(WeightAveraging);
