//! A task's optimizers, each with its schedulers.

use super::backend::Torch;
use crate::nn::lr_scheduler::Scheduler;
use crate::nn::optim::Optimizer;
use crate::{Result, Span};
use ref_cast::{RefCastCustom, ref_cast_custom};

type EngineOptimizers = fulmen_engine::api::Optimizers<Torch>;

/// Named optimizers. A single optimizer converts into this, under the name `optimizer`.
///
/// ```
/// use fulmen::nn::lr_scheduler::StepLR;
/// use fulmen::prelude::*;
/// # let (generator, critic) = (nn::Linear::new(2, 2), nn::Linear::new(2, 1));
/// let optimizers = Optimizers::default()
///     .with("g", Adam::new(generator.parameters(), 1e-3))
///     .schedule(Schedule::new(StepLR::new(1, 0.5)).every(Span::Steps(100)))
///     .with("d", Sgd::new(critic.parameters(), 0.1));
/// ```
#[derive(Default, RefCastCustom)]
#[repr(transparent)]
pub struct Optimizers(pub(crate) EngineOptimizers);

impl<O: Optimizer> From<O> for Optimizers {
    fn from(optimizer: O) -> Self {
        Self::default().with("optimizer", optimizer)
    }
}

impl Optimizers {
    #[ref_cast_custom]
    pub(super) fn wrap_mut(inner: &mut EngineOptimizers) -> &mut Self;

    /// Adds an optimizer under `name`, which identifies it in `cx.optimize` and in checkpoints.
    pub fn with(self, name: impl Into<String>, optimizer: impl Optimizer) -> Self {
        self.with_boxed(name, Box::new(optimizer))
    }

    /// [`with`](Self::with) for an optimizer whose type is chosen at run time.
    pub fn with_boxed(mut self, name: impl Into<String>, optimizer: Box<dyn Optimizer>) -> Self {
        self.0.add_optimizer(name.into(), optimizer);
        self
    }

    /// Adds a scheduler to the optimizer that was added last.
    pub fn schedule(mut self, schedule: impl Into<Schedule>) -> Self {
        self.0.add_schedule(schedule.into().0);
        self
    }

    /// Each optimizer with its name, except one that is the argument of the running hook.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&str, &mut dyn Optimizer)> {
        self.0.iter_mut()
    }

    /// The optimizer `name`.
    pub fn get_mut(&mut self, name: &str) -> Result<&mut dyn Optimizer> {
        self.0.get_mut(name)
    }

    /// The intervals at which the schedulers of the optimizer `name` step.
    pub fn list_intervals(&self, name: &str) -> Result<Vec<Span>> {
        self.0.list_intervals(name)
    }
}

/// A scheduler with its interval. A scheduler converts into this.
pub struct Schedule(fulmen_engine::api::Schedule<Torch>);

impl<S: Scheduler> From<S> for Schedule {
    fn from(scheduler: S) -> Self {
        Self::new(scheduler)
    }
}

impl Schedule {
    /// Steps after each epoch or, for schedulers that are defined in steps such as `OneCycleLR`,
    /// after each optimizer step.
    pub fn new(scheduler: impl Scheduler) -> Self {
        Self::boxed(Box::new(scheduler))
    }

    /// [`new`](Self::new) for a scheduler whose type is chosen at run time.
    pub fn boxed(scheduler: Box<dyn Scheduler>) -> Self {
        let interval = if scheduler.steps_per_update() { Span::Steps(1) } else { Span::Epochs(1) };
        Self(fulmen_engine::api::Schedule::new(scheduler, interval))
    }

    /// Sets the interval, in steps or epochs. Steps are counted across epochs.
    pub fn every(mut self, every: Span) -> Self {
        self.0.interval = every;
        self
    }

    /// Passes the metric `name` to the scheduler, which receives each validation's value once.
    pub fn monitor(mut self, name: impl Into<String>) -> Self {
        self.0.set_monitor(name.into());
        self
    }
}
