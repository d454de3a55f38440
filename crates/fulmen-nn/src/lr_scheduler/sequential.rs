use anyhow::{Result, ensure};

use super::Scheduler;
use super::rule::add_option_context;
use crate::State;
use crate::optim::Optimizer;

/// Runs schedulers in sequence. Each starts from the groups' initial learning rates.
///
/// ```
/// use fulmen_nn::lr_scheduler::{CosineAnnealingLR, LinearLR, SequentialLR};
///
/// let warm_up = LinearLR::new(0.1, 1.0, 5);
/// let schedule = SequentialLR::new(vec![warm_up.into(), CosineAnnealingLR::new(95).into()], [5]);
/// ```
pub struct SequentialLR {
    schedulers: Vec<Box<dyn Scheduler>>,
    milestones: Vec<u64>,
    position: u64,
}

impl SequentialLR {
    /// `milestones` are the steps at which the next scheduler becomes active.
    pub fn new(schedulers: Vec<Box<dyn Scheduler>>, milestones: impl Into<Vec<u64>>) -> Self {
        Self { schedulers, milestones: milestones.into(), position: 0 }
    }

    fn check(&self) -> Result<()> {
        let (schedulers, milestones) = (self.schedulers.len(), self.milestones.len());
        ensure!(
            schedulers == milestones + 1,
            "{schedulers} schedulers require one milestone fewer, but `milestones` has {milestones}"
        );
        ensure!(
            self.milestones.is_sorted(),
            "`milestones` must be sorted, got {:?}",
            self.milestones
        );
        Ok(())
    }

    fn get_active(&mut self) -> Result<&mut dyn Scheduler> {
        add_option_context(self.name(), self.check())?;
        let index = self.milestones.partition_point(|&milestone| milestone <= self.position);
        Ok(&mut *self.schedulers[index])
    }

    fn start_active(&mut self, optimizer: &mut dyn Optimizer) -> Result<()> {
        for group in optimizer.groups_mut() {
            group.lr = *group.initial_lr.get_or_insert(group.lr);
        }
        self.get_active()?.start(optimizer)
    }
}

impl Scheduler for SequentialLR {
    fn name(&self) -> &'static str {
        "SequentialLR"
    }

    fn start(&mut self, optimizer: &mut dyn Optimizer) -> Result<()> {
        // A dry run of each `start` reports invalid options before training, not at the milestone.
        let groups = optimizer.groups().to_vec();
        let dry_run =
            self.schedulers.iter_mut().try_for_each(|scheduler| scheduler.start(optimizer));
        *optimizer.groups_mut() = groups;
        dry_run?;
        self.position = 0;
        self.start_active(optimizer)
    }

    fn step(&mut self, optimizer: &mut dyn Optimizer, metric: Option<f64>) -> Result<()> {
        self.position += 1;
        if self.milestones.contains(&self.position) {
            self.start_active(optimizer)
        } else {
            self.get_active()?.step(optimizer, metric)
        }
    }

    fn needs_metric(&self) -> bool {
        self.schedulers.iter().any(|scheduler| scheduler.needs_metric())
    }

    fn set_monitor(&mut self, name: &str) -> Result<()> {
        self.schedulers.iter_mut().try_for_each(|scheduler| scheduler.set_monitor(name))
    }

    fn steps_per_update(&self) -> bool {
        self.schedulers.iter().any(|scheduler| scheduler.steps_per_update())
    }

    fn settings(&self) -> State {
        let names: Vec<_> = self.schedulers.iter().map(|scheduler| scheduler.name()).collect();
        let mut settings = State::new();
        (settings.put("schedulers", &names).and(settings.put("milestones", &self.milestones)))
            .expect("strings and integers are serializable");
        for (index, scheduler) in self.schedulers.iter().enumerate() {
            settings.put_child(&index.to_string(), scheduler.settings());
        }
        settings
    }

    fn state_dict(&self) -> Result<State> {
        let mut state = State::new();
        state.put("position", &self.position)?;
        for (index, scheduler) in self.schedulers.iter().enumerate() {
            state.put_child(&index.to_string(), scheduler.state_dict()?);
        }
        Ok(state)
    }

    fn load_state_dict(&mut self, state: &State) -> Result<()> {
        self.position = state.get("position")?;
        let mut schedulers = self.schedulers.iter_mut().enumerate();
        schedulers.try_for_each(|(index, s)| s.load_state_dict(&state.child(&index.to_string())))
    }

    fn resume(&mut self, optimizer: &mut dyn Optimizer) -> Result<()> {
        self.get_active()?.resume(optimizer)
    }
}
