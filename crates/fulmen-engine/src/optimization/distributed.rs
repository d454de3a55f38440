//! Optimizer steps on several ranks.
//!
//! A rank that has reached the end of its step keeps joining the optimizer steps that other ranks
//! request. So a rank that skips its batch, or has none, causes no deadlock.

use super::{TrainContext, TrainingAdapter};
use crate::backend::{Parameter, Reduction, Strategy};
use crate::distributed::{Message, Topic, check_topics};
use crate::hooks::Hook;
use crate::metrics::{Period, RankMetrics};
use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use std::mem;

const FROZEN: char = '-';
const WITHOUT_GRADIENT: char = '0';
const WITH_GRADIENT: char = '1';

/// A rank's message for one optimizer step.
#[derive(Serialize, Deserialize)]
struct Contribution {
    weight: f64,
    call_index: u64,
    /// One of the three status characters per parameter.
    statuses: String,
}

/// A rank's message at the end of a window.
#[derive(Serialize, Deserialize)]
struct WindowEnd {
    /// The first optimizer with gradients that have not been applied.
    pending_optimizer: Option<usize>,
    has_batch: bool,
    metrics: RankMetrics,
}

fn get_update_index(topic: Topic) -> Option<usize> {
    if let Topic::Update(index) = topic { Some(index) } else { None }
}

impl<B: TrainingAdapter> TrainContext<B> {
    /// Whether nothing reads or changes the gradients between the next backward pass and their reduction.
    pub(super) fn can_reduce_during_backward(&self) -> bool {
        self.cx.channel.is_distributed()
            && self.window.is_closing
            && !self.hooks.observer.as_ref().is_some_and(|observer| observer.reads_gradients())
            && !self.hooks.is_observed(Hook::Backward)
            && !self.hooks.is_observed(Hook::OnAfterBackward)
    }

    /// Names what reads the reduced gradients, if anything does.
    pub(crate) fn find_gradient_reader(&self) -> Option<String> {
        let mut hooks = B::HOOK_ORDER.list_update_hooks().into_iter();
        let hook = hooks.find(|hook| self.hooks.is_observed(*hook));
        let loss_scaling = self.cx.loss_scale().map(|_| "The loss scaling of 16-mixed".to_owned());
        hook.map(|hook| format!("`{hook}`")).or(loss_scaling)
    }

    /// Steps the optimizer at `index`, if any rank has gradients for it.
    pub(super) fn step_optimizer_on_all_ranks(
        &mut self,
        task: &mut B::Task,
        index: usize,
    ) -> Result<()> {
        let (weight, divisor) = self.cx.optimizers.take_accumulated(index).unwrap_or_default();
        let get_status = |parameter: &B::Parameter| match parameter.requires_gradient() {
            true if parameter.get_gradient().is_some() => WITH_GRADIENT,
            true => WITHOUT_GRADIENT,
            false => FROZEN,
        };
        let statuses =
            self.cx.optimizers.list_parameters(index..index + 1)?.iter().map(get_status).collect();
        let local = Contribution { weight, call_index: self.cx.position.call_index, statuses };
        let topic = Topic::Update(index);
        let all: Vec<Contribution> = loop {
            let messages = self.cx.channel.all_gather_unchecked(topic, &local)?;
            check_topics(&messages, topic, |other| other == Topic::WindowEnd)?;
            if messages.iter().all(|message| message.topic == topic) {
                break messages.iter().map(Message::decode).collect::<Result<_>>()?;
            }
        };

        let mut reached = vec![false; local.statuses.len()];
        for (rank, Contribution { statuses, .. }) in all.iter().enumerate() {
            let is_frozen = |status| status == FROZEN;
            ensure!(
                statuses.chars().map(is_frozen).eq(local.statuses.chars().map(is_frozen)),
                "ranks {} and {rank} train different parameters: freeze, unfreeze and add them in a \
                 hook that every rank runs, such as `on_train_epoch_start`",
                self.cx.rank()
            );
            for (has_gradient, status) in reached.iter_mut().zip(statuses.chars()) {
                *has_gradient |= status == WITH_GRADIENT;
            }
        }
        let total_weight = all.iter().map(|contribution| contribution.weight).sum();
        if total_weight == 0.0 {
            return Ok(());
        }
        // The hooks of an update must draw the same numbers on all ranks, or the weights would diverge.
        let call_index = all.iter().map(|contribution| contribution.call_index).fold(0, u64::max);
        let outer_call_index = mem::replace(&mut self.cx.position.call_index, call_index);
        let outer_rank = mem::take(&mut self.cx.seeds.rank);
        let factor = divisor / self.cx.loss_scale().unwrap_or(1.0);
        let reduction = Reduction { factor, total_weight, reached };
        let result = self.apply_update(task, index, |cx, optimizer| {
            cx.strategy.all_reduce_gradients(optimizer, &reduction)
        });
        (self.cx.position.call_index, self.cx.seeds.rank) = (outer_call_index, outer_rank);
        result
    }

    /// Joins optimizer steps until no rank has one pending, then synchronizes the buffers.
    pub(super) fn finish_window_on_all_ranks(&mut self, task: &mut B::Task) -> Result<()> {
        let all = loop {
            self.cx.metrics.flush_deferred(task)?;
            let entries = &self.cx.optimizers.entries;
            let local = WindowEnd {
                pending_optimizer: entries.iter().position(|entry| entry.accumulated.is_some()),
                has_batch: self.cx.position.batch_size != Some(0.0),
                metrics: self.cx.metrics.store.collect_rank_metrics(Period::Step),
            };
            let messages = self.cx.channel.all_gather_unchecked(Topic::WindowEnd, &local)?;
            check_topics(&messages, Topic::WindowEnd, |other| get_update_index(other).is_some())?;
            if let Some(index) = messages.iter().find_map(|message| get_update_index(message.topic))
            {
                self.step_optimizer_on_all_ranks(task, index)?;
                continue;
            }
            let all: Vec<WindowEnd> =
                messages.iter().map(Message::decode).collect::<Result<_>>()?;
            match all.iter().filter_map(|end| end.pending_optimizer).min() {
                Some(index) => self.step_optimizer_on_all_ranks(task, index)?,
                None => break all,
            }
        };
        let source_rank = all.iter().position(|end| end.has_batch).unwrap_or(0);
        self.cx.strategy.broadcast_buffers(task, source_rank)?;
        self.cx.metrics.window_metrics = Some(all.into_iter().map(|end| end.metrics).collect());
        Ok(())
    }
}
