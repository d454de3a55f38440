//! Learning rate schedulers, with the names, defaults and numerics of `torch.optim.lr_scheduler`.
//!
//! ```
//! use fulmen_nn::lr_scheduler::{Scheduler, StepLR};
//! use fulmen_nn::optim::{Optimizer, Sgd};
//! use fulmen_nn::{Linear, ModuleExt};
//!
//! let mut optimizer = Sgd::new(Linear::new(2, 2).parameters(), 1.0);
//! let mut scheduler = StepLR::new(2, 0.5);
//! scheduler.start(&mut optimizer)?;
//! for _ in 0..4 {
//!     scheduler.step(&mut optimizer, None)?;
//! }
//! assert_eq!(optimizer.groups()[0].lr, 0.25);
//! # anyhow::Ok(())
//! ```

mod cosine;
mod decay;
mod lambda;
mod one_cycle;
mod per_group;
mod plateau;
mod rule;
mod sequential;

use std::any::Any;

use anyhow::Result;

pub use cosine::{
    CosineAnnealingLR, CosineAnnealingLRConfig, CosineAnnealingWarmRestarts,
    CosineAnnealingWarmRestartsConfig, WarmupCosineLR, WarmupCosineLRConfig,
};
pub use decay::{
    ExponentialLR, ExponentialLRConfig, LinearLR, LinearLRConfig, MultiStepLR, MultiStepLRConfig,
    StepLR, StepLRConfig,
};
pub use lambda::LambdaLR;
pub use one_cycle::{AnnealStrategy, OneCycleLR, OneCycleLRConfig};
pub use per_group::PerGroup;
pub use plateau::{PlateauMode, ReduceLROnPlateau, ReduceLROnPlateauConfig, ThresholdMode};
pub use sequential::SequentialLR;

use crate::State;
use crate::optim::Optimizer;

/// Adjusts an optimizer's learning rates during training.
///
/// To resume: call [`start`](Self::start), load the optimizer's state, which holds the current
/// learning rates, load the scheduler's state, and call [`resume`](Self::resume).
pub trait Scheduler: Any {
    /// The name in `torch.optim.lr_scheduler`.
    fn name(&self) -> &'static str;

    /// Validates the options, resets the schedule and sets the initial learning rates.
    fn start(&mut self, optimizer: &mut dyn Optimizer) -> Result<()>;

    /// Advances by one step and sets the learning rates, including those of groups added after
    /// `start`.
    fn step(&mut self, optimizer: &mut dyn Optimizer, metric: Option<f64>) -> Result<()>;

    /// Whether `step` must be given a metric.
    fn needs_metric(&self) -> bool {
        false
    }

    /// Called before `start` with the name of the metric that `step` will be given.
    fn set_monitor(&mut self, _name: &str) -> Result<()> {
        Ok(())
    }

    /// Whether the default interval is one optimizer step rather than one epoch.
    fn steps_per_update(&self) -> bool {
        false
    }

    /// The constructor's arguments, without the total number of steps, which grows when a run
    /// is extended.
    fn settings(&self) -> State;

    /// Returns the scheduler's state.
    fn state_dict(&self) -> Result<State>;

    /// Restores a saved state.
    fn load_state_dict(&mut self, state: &State) -> Result<()>;

    /// Recomputes the learning rates if the loaded state was saved with a different total step
    /// count.
    fn resume(&mut self, _optimizer: &mut dyn Optimizer) -> Result<()> {
        Ok(())
    }
}

impl<S: Scheduler> From<S> for Box<dyn Scheduler> {
    fn from(scheduler: S) -> Self {
        Box::new(scheduler)
    }
}
