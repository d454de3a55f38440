//! Decides which receivers each hook has in a session, and reports the decisions.

use super::Session;
use crate::api::{Callback, CallbackRole};
use crate::backend::{DataModule, Receiver, Strategy};
use crate::base::Stage;
use crate::config_error;
use crate::dispatch::ReceiverId;
use crate::hooks::{Hook, HookSet, SkipRule};
use crate::optimization::TrainingAdapter;
use crate::options::Accumulation;
use anyhow::Result;

impl<B: TrainingAdapter> Session<'_, B> {
    /// Replaces all receivers with the data module and `task`.
    pub(super) fn register_data_module_and_task(&mut self, task: &B::Task) -> Result<()> {
        let receivers = &mut self.engine.hooks.receivers;
        receivers.entries.clear();
        self.engine
            .cx
            .backend
            .with_data_module(|data| receivers.register(ReceiverId::DataModule, data));
        receivers.register(ReceiverId::Task, task);
        self.apply_skip_rules().map(drop)
    }

    fn apply_skip_rules(&mut self) -> Result<Vec<SkipRule>> {
        let entries = self.engine.cx.options.skip_hooks.iter();
        let rules = entries.map(|entry| SkipRule::parse(entry)).collect::<Result<Vec<_>>>()?;
        rules.iter().for_each(|rule| self.engine.hooks.receivers.apply_skip_rule(rule));
        self.engine.hooks.update_active_hooks();
        Ok(rules)
    }

    /// Registers the trainer's callbacks, the task's, and the default ones.
    pub(super) fn register_callbacks(&mut self, task: &mut B::Task) -> Result<()> {
        let mut added = self.engine.call_core_hook(Hook::ConfigureCallbacks, task, |_, task| {
            Ok(B::configure_callbacks(task))
        })?;
        if self.start.is_dry_run {
            added.clear();
        }
        let (cx, receivers) = (&mut self.engine.cx, &mut self.engine.hooks.receivers);
        let trainer_count = receivers.callbacks.len();
        for index in 0..trainer_count {
            let callback = &receivers.callbacks[index];
            match added.iter().any(|other| other.get_type_id() == callback.get_type_id()) {
                true => cx.notice(format!(
                    "The task's {} is used in place of the trainer's.",
                    callback.name()
                )),
                false => receivers.register_callback(index),
            }
        }
        receivers.callbacks.extend(added);

        let options = &cx.options;
        if receivers.has_role(CallbackRole::Checkpointing)
            && !options.enable_checkpointing
            && options.fast_dev_run == 0
        {
            return Err(config_error!(
                "there is a ModelCheckpoint, but `enable_checkpointing` is false"
            ));
        }
        for (is_enabled, role) in [
            (options.enable_checkpointing, CallbackRole::Checkpointing),
            (options.enable_model_summary, CallbackRole::ModelSummary),
            (options.enable_progress_bar, CallbackRole::ProgressBar),
        ] {
            if is_enabled && !receivers.has_role(role) {
                receivers.callbacks.extend(self.frontend.create_default_callback(role));
            }
        }
        (trainer_count..receivers.callbacks.len())
            .for_each(|index| receivers.register_callback(index));
        receivers.initial_states = receivers.save_callback_states()?.deep_copy();

        let rules = self.apply_skip_rules()?;
        rules.iter().try_for_each(|rule| self.engine.hooks.receivers.check_skip_rule(rule))?;
        if !rules.is_empty() {
            let cx = &mut self.engine.cx;
            cx.notice(format!("Skipping these hooks: {}.", cx.options.skip_hooks.join(", ")));
        }
        Ok(())
    }

    /// Removes the choice hooks that the data module cannot serve or that the strategy overrides.
    pub(super) fn resolve_choice_hooks(&mut self) {
        let (cx, receivers) = (&mut self.engine.cx, &mut self.engine.hooks.receivers);
        for stage in Stage::ALL {
            if cx.backend.with_data_module(|data| data.lacks_stage(stage)) == Some(true) {
                receivers.remove_hooks(
                    ReceiverId::DataModule,
                    HookSet::of(&[Hook::get_loader_hook(stage)]),
                );
            }
        }
        for hook in B::HOOK_ORDER
            .transfer
            .iter()
            .filter(|hook| receivers.iter_receivers(**hook).count() > 1)
        {
            cx.notice(format!(
                "Both the data module and the task have `{hook}`: the data module's is used."
            ));
        }
        let overridden = cx.strategy.overridden_hooks();
        for hook in overridden.iter().filter(|hook| receivers.task_implements(*hook)) {
            cx.notice(format!(
                "The strategy {} overrides `{hook}`, so the task's is skipped.",
                cx.strategy.name()
            ));
        }
        receivers.remove_hooks(ReceiverId::Task, overridden);

        let per_step_hooks = [Hook::OptimizerStep, Hook::OptimizerZeroGrad].into_iter();
        let implemented = per_step_hooks.filter(|hook| receivers.task_implements(*hook));
        let names = Vec::from_iter(implemented.map(|hook| format!("`{hook}`"))).join(" and ");
        let accumulates = cx.options.accumulate_grad_batches != Accumulation::Fixed(1);
        if accumulates && !names.is_empty() && cx.entry_point == Stage::Fit {
            cx.notice(format!("Batches accumulate, so the task's {names} will run once per optimizer step, not per batch."));
        }
        let may_log_in =
            |hook| receivers.iter_receivers(hook).any(|entry| !receivers.runs_after_task(entry));
        cx.plan.logs_at_batch_end = may_log_in(Hook::OnTrainBatchEnd);
        cx.plan.logs_at_epoch_end =
            may_log_in(Hook::TrainingEpochEnd) || may_log_in(Hook::OnTrainEpochEnd);
        self.engine.hooks.update_active_hooks();
    }
}
