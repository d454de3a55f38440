//! The optimizers of a run, each with its schedulers.

use super::monitor::ScheduleMonitor;
use crate::backend::{Backend, Optimizer, Parameter, Scheduler, State, Tensor};
use crate::base::Span;
use crate::config_error;
use anyhow::{Context, Result};
use serde_json::{Value, json};
use std::collections::HashMap;
use std::ops::Range;

const BORROWED: &str = "the optimizer is an argument of the running hook: use that argument";

pub(crate) type ParameterId<B> = <<B as Backend>::Parameter as Parameter<B>>::Id;

/// Named optimizers with their schedulers.
pub struct Optimizers<B: Backend> {
    pub(crate) entries: Vec<OptimizerEntry<B>>,
    has_orphan_schedule: bool,
}

pub(crate) struct OptimizerEntry<B: Backend> {
    pub name: String,
    /// `None` while it is the argument of a hook.
    pub optimizer: Option<Box<B::Optimizer>>,
    pub schedules: Vec<Schedule<B>>,
    /// The total weight of the accumulated gradients, and the divisor that was applied to them.
    pub accumulated: Option<(f64, f64)>,
    /// Its accumulated gradients of the parameters that another optimizer also has.
    pub shared_gradients: HashMap<ParameterId<B>, (B::Parameter, Tensor<B>)>,
    /// It has stepped in the current window.
    pub has_stepped: bool,
    /// The number of windows in which it has stepped.
    pub step_count: u64,
    /// `step_count` when its per-step schedulers last read their metric.
    pub monitored_step_count: u64,
}

impl<B: Backend> OptimizerEntry<B> {
    pub fn get_optimizer(&self) -> Result<&B::Optimizer> {
        self.optimizer.as_deref().context(BORROWED)
    }

    pub fn take_optimizer(&mut self) -> Result<Box<B::Optimizer>> {
        self.optimizer.take().context(BORROWED)
    }
}

impl<B: Backend> Default for Optimizers<B> {
    fn default() -> Self {
        Self { entries: Vec::new(), has_orphan_schedule: false }
    }
}

impl<B: Backend> Optimizers<B> {
    /// Adds an optimizer under `name`.
    pub fn add_optimizer(&mut self, name: String, optimizer: Box<B::Optimizer>) {
        self.entries.push(OptimizerEntry {
            name,
            optimizer: Some(optimizer),
            schedules: Vec::new(),
            accumulated: None,
            shared_gradients: HashMap::new(),
            has_stepped: false,
            step_count: 0,
            monitored_step_count: 0,
        });
    }

    /// Adds a schedule to the optimizer that was added last.
    pub fn add_schedule(&mut self, schedule: Schedule<B>) {
        match self.entries.last_mut() {
            Some(entry) => entry.schedules.push(schedule),
            None => self.has_orphan_schedule = true,
        }
    }

    /// Removes all schedules.
    pub fn clear_schedules(&mut self) {
        self.entries.iter_mut().for_each(|entry| entry.schedules.clear());
    }

    /// The intervals of the schedules of the optimizer `name`.
    pub fn list_intervals(&self, name: &str) -> Result<Vec<Span>> {
        let schedules = &self.entries[self.find_index(name)?].schedules;
        Ok(schedules.iter().map(|schedule| schedule.interval).collect())
    }

    /// Each optimizer with its name, except one that is the argument of the running hook.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&str, &mut B::Optimizer)> {
        let entries = self.entries.iter_mut();
        entries.filter_map(|entry| Some((entry.name.as_str(), entry.optimizer.as_deref_mut()?)))
    }

    /// The optimizer `name`.
    pub fn get_mut(&mut self, name: &str) -> Result<&mut B::Optimizer> {
        let index = self.find_index(name)?;
        self.entries[index].optimizer.as_deref_mut().context(BORROWED)
    }

    pub(crate) fn is_configured(&self) -> bool {
        !self.entries.is_empty()
    }

    pub(crate) fn indices(&self) -> Range<usize> {
        0..self.entries.len()
    }

    pub(crate) fn find_index(&self, name: &str) -> Result<usize> {
        self.entries.iter().position(|entry| entry.name == name).with_context(|| {
            let names: Vec<_> = self.entries.iter().map(|entry| entry.name.as_str()).collect();
            format!("there is no optimizer `{name}`: the names are [{}]", names.join(", "))
        })
    }

    pub(crate) fn list_parameters(&self, indices: Range<usize>) -> Result<Vec<B::Parameter>> {
        if let [entry] = &self.entries[indices.clone()] {
            return Ok(entry.get_optimizer()?.list_parameters());
        }
        let mut parameters = Vec::new();
        for entry in &self.entries[indices] {
            parameters.extend(entry.get_optimizer()?.list_parameters());
        }
        Ok(parameters)
    }

    /// Validates the configuration, and lets each scheduler set the initial learning rates.
    pub(crate) fn initialize(&mut self, task: &B::Task) -> Result<()> {
        if self.has_orphan_schedule {
            return Err(config_error!("a scheduler has no optimizer: add the optimizer first"));
        }
        if !self.is_configured() {
            return Err(config_error!(
                "`fit` needs an optimizer: implement `configure_optimizers`, or set `optimizer` in the config"
            ));
        }
        for index in self.indices() {
            let name = &self.entries[index].name;
            if self.find_index(name)? != index {
                return Err(config_error!("two optimizers are named `{name}`"));
            }
            let OptimizerEntry { optimizer, schedules, .. } = &mut self.entries[index];
            let optimizer = optimizer.as_deref_mut().context(BORROWED)?;
            optimizer.check_settings()?;
            // Detects parameters outside the task now, and not at the first save.
            optimizer.save_state(task)?;
            schedules.iter_mut().try_for_each(|schedule| schedule.initialize(optimizer))?;
        }
        Ok(())
    }

    /// Names each optimizer with its parameter groups and schedulers, for a message.
    pub(crate) fn format_summary(&self) -> Result<String> {
        let mut parts = Vec::new();
        for entry in &self.entries {
            let optimizer = entry.get_optimizer()?;
            let (class, _) = optimizer.describe();
            parts.push(match optimizer.count_groups() {
                1 => class.to_owned(),
                count => format!("{class} with its {count} parameter groups"),
            });
            let classes = entry.schedules.iter().map(|schedule| schedule.scheduler.describe().0);
            parts.extend(classes.map(|class| format!("the scheduler {class}")));
        }
        Ok(parts.join(" and "))
    }

    /// The values that a resume must find unchanged.
    pub(crate) fn get_settings(&self) -> Result<Value> {
        let mut all = serde_json::Map::new();
        for entry in &self.entries {
            let schedules: Vec<_> = entry.schedules.iter().map(Schedule::get_settings).collect();
            let (class, args) = entry.get_optimizer()?.describe();
            let settings =
                json!({ "class": class, "args": args.values(), "schedulers": schedules });
            all.insert(entry.name.clone(), settings);
        }
        Ok(all.into())
    }

    pub(crate) fn save_state(&self, task: &B::Task) -> Result<State<B>> {
        let mut all = State::<B>::new();
        for entry in &self.entries {
            let mut state = State::<B>::new();
            state.put("steps", &entry.step_count)?;
            state.put("monitored_steps", &entry.monitored_step_count)?;
            state.put_child("optimizer", entry.get_optimizer()?.save_state(task)?);
            for (index, schedule) in entry.schedules.iter().enumerate() {
                state.put_child(&format!("scheduler{index}"), schedule.scheduler.save_state()?);
                let count = schedule.monitor.as_ref().map(|monitor| monitor.validation_count);
                state.put(&format!("seen{index}"), &count)?;
            }
            all.put_child(&entry.name, state);
        }
        Ok(all)
    }

    pub(crate) fn load_state(&mut self, all: &State<B>, task: &B::Task) -> Result<()> {
        for entry in &mut self.entries {
            let state = all.child(&entry.name);
            entry.step_count = state.get("steps")?;
            entry.monitored_step_count = state.get("monitored_steps").unwrap_or(0);
            let optimizer = entry.optimizer.as_deref_mut().context(BORROWED)?;
            optimizer.load_state(&state.child("optimizer"), task)?;
            for (index, schedule) in entry.schedules.iter_mut().enumerate() {
                schedule
                    .scheduler
                    .load_state(&state.child(&format!("scheduler{index}")), optimizer)?;
                if let Some(monitor) = &mut schedule.monitor {
                    monitor.validation_count = state.get(&format!("seen{index}"))?;
                }
            }
        }
        Ok(())
    }
}

/// A scheduler with its interval and monitored metric.
pub struct Schedule<B: Backend> {
    pub(crate) scheduler: Box<B::Scheduler>,
    /// The interval at which it steps, in steps or epochs.
    pub interval: Span,
    pub(crate) monitor: Option<ScheduleMonitor>,
}

impl<B: Backend> Schedule<B> {
    /// A schedule without a monitored metric.
    pub fn new(scheduler: Box<B::Scheduler>, interval: Span) -> Self {
        Self { scheduler, interval, monitor: None }
    }

    /// Passes the metric `name` to the scheduler.
    pub fn set_monitor(&mut self, name: String) {
        self.monitor = Some(ScheduleMonitor { name, validation_count: 0 });
    }

    fn get_monitor_name(&self) -> Option<&str> {
        self.monitor.as_ref().map(|monitor| monitor.name.as_str())
    }

    fn initialize(&mut self, optimizer: &mut B::Optimizer) -> Result<()> {
        let ((class, _), interval) = (self.scheduler.describe(), self.interval);
        if !matches!(interval, Span::Steps(1..) | Span::Epochs(1..)) {
            return Err(config_error!(
                "{class} can step every n steps or n epochs, not every {interval}"
            ));
        }
        if self.scheduler.requires_metric() && self.monitor.is_none() {
            return Err(config_error!("{class} needs a `monitor`, such as `val_loss`"));
        }
        let monitor = self.monitor.as_ref().map(|monitor| monitor.name.as_str());
        self.scheduler.attach(optimizer, monitor)
    }

    fn get_settings(&self) -> Value {
        let (class, args) = self.scheduler.describe();
        let monitor = self.get_monitor_name();
        json!({ "class": class, "args": args.values(), "every": self.interval, "monitor": monitor })
    }
}
