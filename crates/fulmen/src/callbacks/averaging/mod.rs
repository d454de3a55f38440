//! Weight averaging callbacks.
//!
//! Training continues from the unaveraged weights. The average replaces them in evaluation, in
//! checkpoints and when training ends, so a checkpoint's score matches the weights that it stores.

mod exponential;
mod stochastic;

pub use exponential::{EMAWeightAveraging, WeightAveraging};
pub use stochastic::StochasticWeightAveraging;

use crate::nn::{Module, ModuleExt, State};
use crate::{Checkpoint, Context, Result, Stage, Tensor};
use anyhow::Context as _;
use std::collections::BTreeMap;

#[derive(Debug, Default)]
struct RunningAverage {
    /// The averaged weights, valid only if `count > 0`. Saved as the checkpoint's model weights.
    tensors: BTreeMap<String, Tensor>,
    count: u64,
    /// The most recently processed step or epoch.
    last_position: Option<u64>,
    /// The task holds the average, and `tensors` holds the training weights.
    is_swapped: bool,
}

impl RunningAverage {
    /// Records the step or epoch `position`, and returns whether it differs from the previous one.
    fn mark_seen(&mut self, position: u64) -> bool {
        self.last_position.replace(position) != Some(position)
    }

    /// Interpolates the average towards the task's weights by `factor`. `None` gives the arithmetic
    /// mean.
    fn update(&mut self, task: &dyn Module, factor: Option<f64>, use_buffers: bool) -> Result<()> {
        let _no_grad = tch::no_grad_guard();
        let weights = task.weights();
        self.count += 1;
        if self.count == 1 {
            self.tensors =
                weights.into_iter().map(|(name, tensor)| (name, tensor.copy())).collect();
            return Ok(());
        }
        let factor = factor.unwrap_or(1.0 / self.count as f64);
        let parameters = task.named_parameters().into_iter();
        let (trainable, frozen): (BTreeMap<_, _>, _) =
            parameters.partition(|(_, parameter)| parameter.is_trainable());
        for (name, weight) in weights {
            let average = self.tensors.get_mut(&name);
            let average = average.with_context(|| {
                format!("weight `{name}` was added to the model after averaging started")
            })?;
            let _ = if trainable.contains_key(&name) {
                average.f_lerp_(&weight, factor)?
            } else if weight.is_floating_point() && (use_buffers || frozen.contains_key(&name)) {
                // A mask may contain infinities, for which interpolation gives NaN.
                let interpolated =
                    average.f_lerp(&weight, factor)?.f_where_self(&weight.isfinite(), &weight)?;
                average.f_copy_(&interpolated).map(|()| interpolated)?
            } else {
                average.f_copy_(&weight).map(|()| weight)?
            };
        }
        Ok(())
    }

    /// Swaps the average into the task if `is_swapped`, else restores the training weights.
    fn set_swapped(&mut self, task: &dyn Module, is_swapped: bool) -> Result<()> {
        if self.count == 0 || self.is_swapped == is_swapped {
            return Ok(());
        }
        let _no_grad = tch::no_grad_guard();
        for (name, mut weight) in task.weights() {
            if let Some(stored) = self.tensors.get_mut(&name) {
                let task_weight = weight.copy();
                weight.f_copy_(stored)?;
                stored.f_copy_(&task_weight)?;
            }
        }
        self.is_swapped = is_swapped;
        Ok(())
    }

    /// Writes the average to the task permanently, and resets the state.
    fn finalize_weights(&mut self, task: &dyn Module) -> Result<()> {
        self.set_swapped(task, true)?;
        *self = Self::default();
        Ok(())
    }

    fn save_to_checkpoint(&self, checkpoint: &mut Checkpoint) -> Result<()> {
        if self.count == 0 {
            return Ok(());
        }
        let average =
            self.tensors.iter().map(|(name, tensor)| (name.clone(), tensor.shallow_clone()));
        checkpoint.store_average(average.collect())
    }

    fn load_from_checkpoint(&mut self, checkpoint: &mut Checkpoint, cx: &Context) {
        let is_fit = cx.entry_point() == Stage::Fit;
        let Some(average) = is_fit.then(|| checkpoint.take_average()).flatten() else {
            return;
        };
        self.tensors = average
            .into_iter()
            .map(|(name, tensor)| (name, tensor.to_device(cx.device())))
            .collect();
    }

    fn state_dict(&self) -> Result<State> {
        let mut state = State::new();
        state.put("count", &self.count)?;
        state.put("seen", &self.last_position)?;
        Ok(state)
    }

    fn load_state_dict(&mut self, state: &State) -> Result<()> {
        (self.count, self.last_position) = (state.get("count")?, state.get("seen")?);
        Ok(())
    }
}

/// Implements `Callback` for a type with an `average` field and a `validate_options` method, from
/// the given hooks and the hooks common to all averaging callbacks.
macro_rules! impl_averaging_callback {
    ($name:ty { $($specific_hooks:tt)* }) => {
        #[crate::hooks]
        impl Callback for $name {
            $($specific_hooks)*

            fn role(&self) -> crate::callbacks::CallbackRole {
                crate::callbacks::CallbackRole::WeightAveraging
            }

            fn setup(&mut self, _: &mut dyn Module, _: Stage, cx: &mut Context) -> Result<()> {
                self.average = RunningAverage::default();
                self.validate_options(cx)
            }

            fn on_validation_end(&mut self, task: &mut dyn Module, _: &mut Context) -> Result<()> {
                self.average.set_swapped(task, false)
            }

            fn on_test_start(&mut self, task: &mut dyn Module, _: &mut Context) -> Result<()> {
                self.average.set_swapped(task, true)
            }

            fn on_test_end(&mut self, task: &mut dyn Module, _: &mut Context) -> Result<()> {
                self.average.set_swapped(task, false)
            }

            fn on_exception(&mut self, task: &mut dyn Module, _: &Error, _: &mut Context) -> Result<()> {
                self.average.set_swapped(task, false)
            }

            fn on_train_end(&mut self, task: &mut dyn Module, _: &mut Context) -> Result<()> {
                self.average.finalize_weights(task)
            }

            fn on_save_checkpoint(&mut self, _: &mut dyn Module, checkpoint: &mut Checkpoint, _: &mut Context) -> Result<()> {
                self.average.save_to_checkpoint(checkpoint)
            }

            fn on_load_checkpoint(&mut self, _: &mut dyn Module, checkpoint: &mut Checkpoint, cx: &mut Context) -> Result<()> {
                self.average.load_from_checkpoint(checkpoint, cx);
                Ok(())
            }
        }
    };
}
use impl_averaging_callback;
