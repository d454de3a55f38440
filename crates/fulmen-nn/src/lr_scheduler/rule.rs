//! The common implementation of schedulers that compute the learning rate from a step index.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::optim::{Optimizer, ParamGroup};

/// The arguments for computing one group's next learning rate.
pub(super) struct RuleInput<'a> {
    pub position: u64,
    pub group: &'a mut ParamGroup,
    pub index: usize,
    /// The group's learning rate before any scheduler changed it.
    pub initial_lr: f64,
    /// Whether the group was added after `start`.
    pub added_later: bool,
}

pub(super) trait LrRule: Sized {
    /// Validates the options. `groups` is the number of parameter groups, if known.
    fn check(&self, groups: Option<usize>) -> Result<()>;

    /// Returns the group's new learning rate. As in PyTorch, some rules derive it from the current
    /// one, which preserves external changes.
    fn compute_lr(&self, at: RuleInput) -> Result<f64>;

    /// The schedule's total step count, for rules that depend on one.
    fn total_steps(&self) -> Option<u64> {
        None
    }

    /// Sets a missing total step count to that of the run.
    fn with_total_steps(self, _total_steps: &dyn Fn() -> Result<u64>) -> Result<Self> {
        Ok(self)
    }
}

/// The saved state of a schedule.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct ScheduleState {
    steps: u64,
    groups_at_start: usize,
    /// The total step count with which the current learning rates were computed.
    total_steps: Option<u64>,
}

impl ScheduleState {
    pub fn start(
        &mut self,
        name: &str,
        rule: &impl LrRule,
        optimizer: &mut dyn Optimizer,
    ) -> Result<()> {
        self.groups_at_start = optimizer.groups().len();
        add_option_context(name, rule.check(Some(self.groups_at_start)))?;
        self.set_position(0, rule, optimizer)
    }

    pub fn step(
        &mut self,
        name: &str,
        rule: &impl LrRule,
        optimizer: &mut dyn Optimizer,
    ) -> Result<()> {
        anyhow::ensure!(self.groups_at_start > 0, "call `start` on {name} before its first step");
        self.set_position(self.steps.saturating_add(1), rule, optimizer)
    }

    pub fn resume(&mut self, rule: &impl LrRule, optimizer: &mut dyn Optimizer) -> Result<()> {
        // A run that is beyond its new total step count takes no further step.
        let total = rule.total_steps();
        if self.total_steps == total || total.is_some_and(|total| self.steps > total) {
            return Ok(());
        }
        self.set_position(self.steps, rule, optimizer)
    }

    fn set_position(
        &mut self,
        position: u64,
        rule: &impl LrRule,
        optimizer: &mut dyn Optimizer,
    ) -> Result<()> {
        for (index, group) in optimizer.groups_mut().iter_mut().enumerate() {
            let initial_lr = *group.initial_lr.get_or_insert(group.lr);
            let added_later = index >= self.groups_at_start;
            group.lr =
                rule.compute_lr(RuleInput { position, group, index, initial_lr, added_later })?;
        }
        (self.steps, self.total_steps) = (position, rule.total_steps());
        Ok(())
    }
}

pub(super) fn add_option_context(scheduler: &str, check: Result<()>) -> Result<()> {
    check.with_context(|| format!("invalid option for {scheduler}"))
}

/// Cosine interpolation from `start` at `progress` 0 to `end` at `progress` 1.
pub(super) fn interpolate_cosine(start: f64, end: f64, progress: f64) -> f64 {
    end + (start - end) / 2.0 * ((std::f64::consts::PI * progress).cos() + 1.0)
}

/// Declares a scheduler for a config that implements [`LrRule`].
macro_rules! scheduler {
    ($(#[$doc:meta])* $name:ident, $config:ident) => {
        $(#[$doc])*
        #[derive(Debug)]
        pub struct $name {
            config: $config,
            position: super::rule::ScheduleState,
        }

        impl From<$config> for $name {
            fn from(config: $config) -> Self {
                Self { config, position: Default::default() }
            }
        }

        impl $config {
            /// Validates the options and builds the scheduler. `total_steps` returns the run's
            /// length, and is called only if the schedule requires one that the config does not
            /// set.
            pub fn build(
                &self,
                total_steps: &dyn Fn() -> Result<u64>,
            ) -> Result<Box<dyn super::Scheduler>> {
                let config = self.clone().with_total_steps(total_steps)?;
                super::rule::add_option_context(stringify!($name), config.check(None))?;
                Ok(Box::new($name::from(config)))
            }
        }

        super::rule::impl_scheduler!($name, |config| {
            let mut settings = crate::State::from_fields(config).expect("a config is a struct");
            ["total_steps", "epochs", "steps_per_epoch"].iter().for_each(|key| settings.remove(key));
            settings
        });
    };
}

/// Implements `Scheduler` for a type with the fields `config`, an [`LrRule`], and `position`.
macro_rules! impl_scheduler {
    ($name:ident, |$config:ident| $settings:expr) => {
        impl super::Scheduler for $name {
            fn name(&self) -> &'static str {
                stringify!($name)
            }

            fn start(&mut self, optimizer: &mut dyn crate::optim::Optimizer) -> Result<()> {
                self.position.start(stringify!($name), &self.config, optimizer)
            }

            fn step(
                &mut self,
                optimizer: &mut dyn crate::optim::Optimizer,
                _: Option<f64>,
            ) -> Result<()> {
                self.position.step(stringify!($name), &self.config, optimizer)
            }

            fn steps_per_update(&self) -> bool {
                self.config.total_steps().is_some()
            }

            fn settings(&self) -> crate::State {
                let $config = &self.config;
                $settings
            }

            fn state_dict(&self) -> Result<crate::State> {
                let mut state = crate::State::new();
                state.put("position", &self.position).map(|()| state)
            }

            fn load_state_dict(&mut self, state: &crate::State) -> Result<()> {
                self.position = state.get("position")?;
                Ok(())
            }

            fn resume(&mut self, optimizer: &mut dyn crate::optim::Optimizer) -> Result<()> {
                self.position.resume(&self.config, optimizer)
            }
        }
    };
}
pub(super) use {impl_scheduler, scheduler};
