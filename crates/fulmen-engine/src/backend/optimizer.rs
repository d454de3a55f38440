//! Parameters, optimizers and schedulers, as the engine uses them.

use super::{Backend, State, Tensor};
use anyhow::Result;
use std::hash::Hash;

/// A handle to a trainable tensor.
pub trait Parameter<B: Backend>: Clone + 'static {
    /// Equal for all handles to one parameter.
    type Id: Copy + Eq + Hash;

    /// The parameter's identity.
    fn get_id(&self) -> Self::Id;
    /// Whether it is not frozen.
    fn requires_gradient(&self) -> bool;
    /// Freezes or unfreezes it.
    fn set_requires_gradient(&self, requires_gradient: bool);
    /// Its accumulated gradient, sharing storage.
    fn get_gradient(&self) -> Option<Tensor<B>>;
    /// Replaces its gradient, without a copy.
    fn set_gradient(&self, gradient: Option<&Tensor<B>>);
    /// Whether no element is NaN or infinite.
    fn is_finite(&self) -> Result<bool>;
}

/// An optimizer. It is stepped by the `optimizer_step` hook.
pub trait Optimizer<B: Backend>: 'static {
    /// The class name and the hyperparameters, which a resume must find unchanged.
    fn describe(&self) -> (&'static str, State<B>);
    /// Returns an error if a hyperparameter is invalid.
    fn check_settings(&self) -> Result<()>;
    /// The number of parameter groups.
    fn count_groups(&self) -> usize;
    /// The parameters of all groups, in order.
    fn list_parameters(&self) -> Vec<B::Parameter>;
    /// Returns its state, keyed by the parameter paths in `task`.
    fn save_state(&self, task: &B::Task) -> Result<State<B>>;
    /// Restores the result of [`save_state`](Self::save_state).
    fn load_state(&mut self, state: &State<B>, task: &B::Task) -> Result<()>;
    /// Multiplies all gradients by `factor`.
    fn scale_gradients(&self, factor: f64) -> Result<()>;
    /// Whether the total gradient norm is finite.
    fn has_finite_gradient_norm(&self) -> Result<bool>;
    /// The first parameter whose gradient is NaN or infinite.
    fn find_non_finite_gradient(&self) -> Result<Option<B::Parameter>>;
    /// The parameters that have a gradient, and a vector of the gradient norms on the device.
    fn compute_gradient_norms(&self) -> Result<Option<GradientNorms<B>>>;
}

type GradientNorms<B> = (Vec<<B as Backend>::Parameter>, Tensor<B>);

/// A learning rate scheduler. It is stepped by the `lr_scheduler_step` hook.
pub trait Scheduler<B: Backend>: 'static {
    /// The class name and the arguments, which a resume must find unchanged.
    fn describe(&self) -> (&'static str, State<B>);
    /// Whether its step needs a monitored metric.
    fn requires_metric(&self) -> bool;
    /// Sets the initial learning rates. `monitor` names the metric that it will receive.
    fn attach(&mut self, optimizer: &mut B::Optimizer, monitor: Option<&str>) -> Result<()>;
    /// Returns its state.
    fn save_state(&self) -> Result<State<B>>;
    /// Restores the result of [`save_state`](Self::save_state), after that of `optimizer`.
    fn load_state(&mut self, state: &State<B>, optimizer: &mut B::Optimizer) -> Result<()>;
}
