//! Steps the learning rate schedulers when they are due.

use super::{TrainContext, TrainingAdapter};
use crate::api::{Arguments, Schedule};
use crate::backend::Scheduler;
use crate::base::Span;
use crate::hooks::Hook;
use anyhow::Result;
use std::mem;

fn is_due_at_step(interval: Span, step_count: u64) -> bool {
    matches!(interval, Span::Steps(n) if step_count.is_multiple_of(n))
}

impl<B: TrainingAdapter> TrainContext<B> {
    /// Counts the step of the optimizer at `index`, and steps its schedulers that need no metric.
    pub(super) fn step_update_schedulers(
        &mut self,
        task: &mut B::Task,
        index: usize,
    ) -> Result<()> {
        let entry = &mut self.cx.optimizers.entries[index];
        if !mem::take(&mut entry.has_stepped) {
            return Ok(());
        }
        entry.step_count += 1;
        let step_count = entry.step_count;
        self.step_schedulers(task, index, |schedule| {
            is_due_at_step(schedule.interval, step_count) && !schedule.scheduler.requires_metric()
        })
    }

    /// Steps the per-step schedulers that need a metric. This runs before the next window, when the
    /// metrics and the validation of the last step are known.
    pub(super) fn step_metric_schedulers(&mut self, task: &mut B::Task) -> Result<()> {
        for index in self.cx.optimizers.indices() {
            let entry = &mut self.cx.optimizers.entries[index];
            let step_count = entry.step_count;
            if mem::replace(&mut entry.monitored_step_count, step_count) != step_count {
                self.step_schedulers(task, index, |schedule| {
                    is_due_at_step(schedule.interval, step_count)
                        && schedule.scheduler.requires_metric()
                })?;
            }
        }
        Ok(())
    }

    pub(crate) fn step_epoch_schedulers(&mut self, task: &mut B::Task) -> Result<()> {
        let epoch_count = self.cx.epoch() + 1;
        let is_due = |schedule: &Schedule<B>| matches!(schedule.interval, Span::Epochs(n) if epoch_count.is_multiple_of(n));
        self.cx.optimizers.indices().try_for_each(|index| self.step_schedulers(task, index, is_due))
    }

    fn step_schedulers(
        &mut self,
        task: &mut B::Task,
        index: usize,
        is_due: impl Fn(&Schedule<B>) -> bool,
    ) -> Result<()> {
        let mut schedules = mem::take(&mut self.cx.optimizers.entries[index].schedules);
        let result =
            schedules.iter_mut().filter(|schedule| is_due(schedule)).try_for_each(|schedule| {
                let monitor = schedule.monitor.as_mut();
                let metric =
                    monitor.map_or(Ok(None), |monitor| monitor.broadcast_next_value(&self.cx))?;
                if metric.is_none() && schedule.scheduler.requires_metric() {
                    return Ok(());
                }
                self.with_optimizer(index, |this, optimizer| {
                    let arguments =
                        Arguments::Scheduler(&mut *schedule.scheduler, optimizer, metric);
                    this.dispatch(Hook::LrSchedulerStep, task, arguments)
                })
            });
        self.cx.optimizers.entries[index].schedules = schedules;
        result
    }
}
