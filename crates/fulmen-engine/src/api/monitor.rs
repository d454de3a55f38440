//! Reads a monitored metric so that a callback or scheduler receives each of its values once.

use super::adapter::Adapter;
use super::context::Context;
use crate::distributed::Topic;
use anyhow::{Context as _, Result};

const INVALID_MONITOR: &str = "its `monitor` is invalid";

impl<B: Adapter> Context<B> {
    /// The value of `name`, if the step, validation or epoch that is ending has produced one.
    pub fn monitored_value(&self, name: &str) -> Result<Option<f64>> {
        let store = &self.metrics.store;
        let is_available = if let Some(results) = store.evaluation_results() {
            let may_appear = store.is_logged(name) || self.plan.logs_at_epoch_end;
            results.contains_key(name) || !may_appear
        } else if self.position.batch_size.is_some() {
            store.is_from_step(name) || self.metrics.deferred.has_step_metric(name)
        } else {
            let may_appear = self.awaits_first_validation() && !store.is_logged(name);
            !may_appear && !store.is_from_evaluation(name)
        };
        is_available.then(|| self.metric(name).context(INVALID_MONITOR)).transpose()
    }

    fn awaits_first_validation(&self) -> bool {
        self.plan.validates && self.progress.validation_count == 0
    }
}

/// The metric of a scheduler, which may step at a different interval than the metric is produced.
pub(crate) struct ScheduleMonitor {
    pub name: String,
    /// The validation count at which it last returned a value.
    pub validation_count: u64,
}

impl ScheduleMonitor {
    /// Returns the next value of rank 0, so that all ranks keep the same learning rate.
    pub fn broadcast_next_value<B: Adapter>(&mut self, cx: &Context<B>) -> Result<Option<f64>> {
        let value = if cx.rank() == 0 { self.take_next_value(cx)? } else { None };
        match cx.channel.is_distributed() {
            true => cx.channel.broadcast_from_rank_zero(Topic::Metrics, &value),
            false => Ok(value),
        }
    }

    fn take_next_value<B: Adapter>(&mut self, cx: &Context<B>) -> Result<Option<f64>> {
        let (store, validation_count) = (&cx.metrics.store, cx.progress.validation_count);
        let is_pending = match cx.metrics().contains_key(&self.name) {
            true => {
                store.is_from_evaluation(&self.name) && validation_count == self.validation_count
            }
            false => cx.awaits_first_validation() || store.is_logged(&self.name),
        };
        if is_pending {
            return Ok(None);
        }
        self.validation_count = validation_count;
        cx.metric(&self.name).context("a scheduler's `monitor` is invalid").map(Some)
    }
}
