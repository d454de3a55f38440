//! The `Probe` builder and the `ProbeFn` trait.

use super::{Direction, Firing, Limit, Selector};
use crate::nn::{Module, State};
use crate::{Context, Hook, Result, Stage};
use fulmen_engine::config_error;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::any::Any;

/// The tensors to copy for a probe function. Capturing fewer tensors reduces the overhead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Capture {
    /// Inputs, outputs and kept tensors.
    All,
    /// Outputs and kept tensors.
    Outputs,
    /// Kept tensors only.
    Kept,
    /// All tensors, but only for calls that produce a NaN or an infinity; the function is not
    /// called otherwise. Every call in the step is checked, and inputs are copied after the call
    /// returns.
    NonFinite,
}

/// A stateful probe function. For a closure, see [`Probe::from_fn`].
#[allow(unused_variables)]
pub trait ProbeFn: Any {
    /// Processes one call of one module. Runs with gradient tracking disabled and a separate RNG
    /// seed.
    fn fire(&mut self, firing: &Firing, cx: &mut Context) -> Result<()>;

    /// Returns which tensors `fire` requires.
    fn capture(&self) -> Capture {
        Capture::All
    }

    /// Validates a selected module before the first step. Returns an error if it is unsupported.
    fn check(&self, module: &dyn Module) -> Result<()> {
        Ok(())
    }

    /// Runs on every rank at the end of each training epoch, of training and of each evaluation, to
    /// log accumulated results under `name`. [`Context::stage`] returns the current stage.
    fn end_epoch(&mut self, name: &str, cx: &mut Context) -> Result<()> {
        Ok(())
    }

    /// Returns the state that persists between firings, for checkpoints.
    fn state_dict(&self) -> Result<State> {
        Ok(State::new())
    }

    /// Restores the result of `state_dict`. Called on resume and at the start of each fit.
    fn load_state_dict(&mut self, state: &State) -> Result<()> {
        Ok(())
    }
}

/// A probe function, with the modules that it observes and the hooks that arm it.
///
/// By default, it observes the forward pass of every module that has `#[fulmen::forward]`, and is
/// armed by each `on_train_batch_start`.
pub struct Probe {
    pub(super) name: String,
    pub(super) function: Box<dyn ProbeFn>,
    pub(super) direction: Direction,
    pub(super) selector: Selector,
    pub(super) limit: Limit,
    pub(super) triggers: Vec<Hook>,
    pub(super) period: u64,
    pub(super) stage: Option<Stage>,
}

impl Probe {
    /// Creates a probe. `name` is its key in checkpoints and the prefix of its log names.
    pub fn new(name: impl Into<String>, function: impl ProbeFn) -> Self {
        Self {
            name: name.into(),
            function: Box::new(function),
            direction: Direction::Forward,
            selector: Selector::All,
            limit: Limit::All,
            triggers: vec![Hook::OnTrainBatchStart],
            period: 1,
            stage: None,
        }
    }

    /// Creates a probe from a closure. The closure's captured variables are not checkpointed.
    pub fn from_fn(
        name: impl Into<String>,
        mut function: impl FnMut(&Firing, &mut Context) -> Result<()> + 'static,
    ) -> Self {
        Self::with_state(name, (), move |(), firing, cx| function(firing, cx))
    }

    /// Creates a probe from a closure and a `state`, which is checkpointed and shared by all
    /// triggers.
    pub fn with_state<S: Serialize + DeserializeOwned + 'static>(
        name: impl Into<String>,
        state: S,
        function: impl FnMut(&mut S, &Firing, &mut Context) -> Result<()> + 'static,
    ) -> Self {
        Self::new(name, ClosureProbe { state, function })
    }

    /// Sets the probe's name.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Sets whether the probe observes the forward or the backward pass.
    pub fn direction(self, direction: Direction) -> Self {
        Self { direction, ..self }
    }

    /// Sets which modules the probe observes.
    pub fn select(self, selector: Selector) -> Self {
        Self { selector, ..self }
    }

    /// Keeps only the first or the last of the selected modules.
    pub fn limit(self, limit: Limit) -> Self {
        Self { limit, ..self }
    }

    /// Sets the hooks that arm the probe.
    pub fn triggers(self, hooks: impl IntoIterator<Item = Hook>) -> Self {
        Self { triggers: hooks.into_iter().collect(), ..self }
    }

    /// Arms the probe every `n` calls of each trigger, starting with the first call.
    pub fn period(self, n: u64) -> Self {
        Self { period: n, ..self }
    }

    /// Restricts firing to `stage`, where [`Stage::Fit`] means training. In other stages the probe
    /// stays armed.
    pub fn stage(self, stage: Stage) -> Self {
        Self { stage: Some(stage), ..self }
    }

    pub(super) fn validate(&self) -> Result<()> {
        let is_evaluation_only = self.stage.is_some_and(|stage| stage != Stage::Fit);
        let reason = if self.name.is_empty() {
            "`name` is empty"
        } else if self.triggers.is_empty() {
            "`triggers` is empty: add a hook, such as `on_train_batch_start`"
        } else if !self.triggers.iter().all(can_trigger) {
            "`state_dict` and `load_state_dict` cannot be triggers: use `on_save_checkpoint` or \
             `on_load_checkpoint`"
        } else if self.period == 0 {
            "`period` must be at least 1, got 0"
        } else if self.direction == Direction::Gradient && is_evaluation_only {
            "`direction: gradient` requires the training stage: remove `stage`"
        } else {
            return Ok(());
        };
        Err(config_error!("invalid probe `{}`: {reason}", self.name))
    }
}

/// `state_dict` and `load_state_dict` are plain methods that bypass the hook dispatcher.
pub(super) fn can_trigger(hook: &Hook) -> bool {
    !matches!(hook, Hook::StateDict | Hook::LoadStateDict)
}

struct ClosureProbe<S, F> {
    state: S,
    function: F,
}

impl<S, F> ProbeFn for ClosureProbe<S, F>
where
    S: Serialize + DeserializeOwned + 'static,
    F: FnMut(&mut S, &Firing, &mut Context) -> Result<()> + 'static,
{
    fn fire(&mut self, firing: &Firing, cx: &mut Context) -> Result<()> {
        (self.function)(&mut self.state, firing, cx)
    }

    fn state_dict(&self) -> Result<State> {
        save_value(&self.state)
    }

    fn load_state_dict(&mut self, state: &State) -> Result<()> {
        load_value(state).map(|value| self.state = value)
    }
}

/// Builds the state of a probe function that saves a single value.
pub(super) fn save_value(value: &impl Serialize) -> Result<State> {
    let mut state = State::new();
    state.put("value", value).map(|()| state)
}

pub(super) fn load_value<T: DeserializeOwned>(state: &State) -> Result<T> {
    state.get("value")
}
