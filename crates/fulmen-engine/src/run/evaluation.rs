//! Validation, testing and prediction. No checkpoint contains a partial evaluation.

use super::outputs::all_gather_outputs;
use super::{Run, loops};
use crate::api::{Arguments, Context, EvaluationPosition, Pass};
use crate::backend::{Backend, Batch, Task};
use crate::base::{Interrupted, Stage, seed};
use crate::checkpoint::SafePointKind;
use crate::config_error;
use crate::distributed::Topic;
use crate::hooks::Hook;
use crate::metrics::{Metrics, Period};
use crate::optimization::TrainingAdapter;
use anyhow::{Context as _, Result, ensure};
use std::mem;

/// Replaces the task's step for one batch. It returns a value only in the prediction stage.
pub type EvaluationStep<'a, B> = dyn FnMut(&mut <B as Backend>::Task, &mut Context<B>) -> Result<Option<Box<<B as Backend>::Batch>>>
    + 'a;

impl<B: TrainingAdapter> Run<'_, B> {
    /// Runs the trainer's validation loop, and returns the metrics.
    pub fn validate(&mut self) -> Result<Metrics> {
        self.run_validation_loop()?;
        Ok(self.get_results(Stage::Validate))
    }

    /// Runs the test loop, and returns the metrics.
    pub fn test(&mut self) -> Result<Metrics> {
        loops::test(self)?;
        Ok(self.get_results(Stage::Test))
    }

    fn run_validation_loop(&mut self) -> Result<()> {
        self.spec.validation_loop.as_deref().unwrap_or(&loops::validate)(self)
    }

    /// [`run_validation_loop`](Self::run_validation_loop), which a signal ends early.
    pub(super) fn run_interruptible_validation(&mut self) -> Result<()> {
        self.validation.is_interruptible = true;
        let result = self.run_validation_loop();
        self.validation.is_interruptible = false;
        result
    }

    fn get_results(&self, stage: Stage) -> Metrics {
        self.get_scope_progress().results.get(&stage).cloned().unwrap_or_default()
    }

    /// Runs `body` as one validation, test or prediction: between its hooks, in evaluation mode and
    /// with gradients disabled.
    pub fn evaluating(
        &mut self,
        stage: Stage,
        body: impl FnOnce(&mut Run<B>) -> Result<()>,
    ) -> Result<()> {
        if self.is_resuming() {
            return Ok(());
        }
        ensure!(
            stage != Stage::Fit,
            "`evaluating`: `stage` must be validate, test or predict, got {stage}"
        );
        ensure!(
            self.engine.cx.position.evaluation.is_none(),
            "an evaluation cannot run inside another"
        );
        self.require_loader(stage)?;
        self.ensure_loaders(stage)?;
        ensure!(self.has_loader(stage), "`{}` returned no loader", Hook::get_loader_hook(stage));
        let cx = &mut self.engine.cx;
        cx.metrics.flush_deferred(self.task)?;
        cx.write_row()?;

        let modes = self.task.get_training_modes();
        self.task.set_evaluation_mode();
        let guards = (
            B::fork_rng(seed::mix([cx.get_position_seed(), stage as u64])),
            B::disable_gradients(),
        );
        cx.metrics.store.begin_evaluation();
        let is_fit_validation =
            stage == Stage::Validate && cx.entry_point == Stage::Fit && !cx.is_sanity_check();
        let result = (self.start_evaluation(stage))
            .and_then(|()| body(self))
            .and_then(|()| if is_fit_validation { self.record_validated_weights() } else { Ok(()) })
            .and_then(|()| self.end_evaluation(stage));

        self.loaders.finish_passes(stage);
        if stage != Stage::Validate {
            // Checkpoints do not record these loaders, so every use must start like the first.
            self.loaders.drop_hook_loaders(stage);
        }
        let cx = &mut self.engine.cx;
        let results = cx.metrics.store.end_evaluation();
        (cx.position.evaluation, cx.position.batch_size) = (None, None);
        if !cx.is_sanity_check() {
            cx.progress.results.insert(stage, results);
            cx.progress.validation_count += u64::from(stage == Stage::Validate);
        }
        drop(guards);
        self.task.set_training_modes(&modes);
        result
    }

    fn start_evaluation(&mut self, stage: Stage) -> Result<()> {
        let loaders = self.loaders.list(stage);
        self.outputs.evaluation = loaders.iter().map(|_| Vec::new()).collect();
        if stage == Stage::Predict {
            self.outputs.predictions = loaders.iter().map(|_| Vec::new()).collect();
        }
        self.start_evaluation_pass(stage, 0)?;
        self.engine.dispatch_all(
            B::HOOK_ORDER.get_evaluation_hooks(stage).start,
            self.task,
            Arguments::None,
        )
    }

    fn start_evaluation_pass(&mut self, stage: Stage, loader_index: usize) -> Result<()> {
        let cx = &mut self.engine.cx;
        let mut length = self.loaders.count_limited_batches(stage, loader_index, &cx.options)?;
        if let (true, Ok(limit)) =
            (cx.is_sanity_check(), u64::try_from(cx.options.num_sanity_val_steps))
        {
            length = Some(length.map_or(limit, |length| length.min(limit)));
        }
        let has_several_loaders = self.loaders.list(stage).len() > 1;
        let loader = self.loaders.get_mut(stage, loader_index)?;
        let loader_name = has_several_loaders.then(|| loader.name.clone());
        cx.position.evaluation =
            Some(EvaluationPosition { stage, loader_index, loader_name, fetched_count: 0, length });
        let seed = seed::mix([cx.seed(), stage as u64, loader_index as u64]);
        loader.start_pass(Pass { seed, training: false, epoch: cx.epoch(), first_batch: 0 })
    }

    fn end_evaluation(&mut self, stage: Stage) -> Result<()> {
        self.engine.cx.metrics.flush_deferred(self.task)?;
        if self.engine.cx.channel.is_distributed() {
            self.all_gather_interrupt()?;
        }
        self.engine.cx.all_reduce_period(Period::Evaluation, true)?;
        let (cx, hooks) = (&self.engine.cx, B::HOOK_ORDER.get_evaluation_hooks(stage));
        let outputs = mem::take(&mut self.outputs.evaluation).into_iter();
        let outputs =
            outputs.map(|local| all_gather_outputs(cx, local)).collect::<Result<Vec<_>>>()?;
        if stage == Stage::Predict {
            self.outputs.all_gather_predictions(&cx.channel, self.task)?;
        }
        self.engine.dispatch_all(
            hooks.outputs.as_slice(),
            self.task,
            Arguments::EvaluationOutputs(&outputs),
        )?;
        self.emit_epoch_end(hooks.epoch_end)?;
        self.engine.dispatch_all(hooks.end, self.task, Arguments::None)?;
        self.engine.cx.write_row()
    }

    fn require_evaluation(&self, call: &str) -> Result<&EvaluationPosition> {
        let evaluation = self.engine.cx.position.evaluation.as_ref();
        evaluation.with_context(|| format!("`{call}` must be called inside `run.evaluating(..)`"))
    }

    fn is_evaluation_interruptible(&self) -> bool {
        self.validation.is_interruptible || self.engine.cx.entry_point != Stage::Fit
    }

    /// Waits for the last evaluation batches of the other ranks, and fails if any had a signal.
    fn all_gather_interrupt(&self) -> Result<()> {
        let cx = &self.engine.cx;
        let signal = cx.backend.poll_interrupt().filter(|_| self.is_evaluation_interruptible());
        let signals = cx.channel.all_gather_checked(Topic::EvaluationEnd, &signal)?;
        signals
            .into_iter()
            .flatten()
            .next()
            .map_or(Ok(()), |signal| Err(Interrupted::new(signal).into()))
    }

    /// The next batch of the evaluation, on the device. The loaders are read in order.
    pub fn next_eval_batch(&mut self) -> Result<Option<Box<B::Batch>>> {
        if self.is_evaluation_interruptible() {
            self.engine.cx.channel.check_health()?;
            if self.engine.cx.backend.poll_interrupt().is_some() {
                self.all_gather_interrupt()?;
            }
        }
        loop {
            let &EvaluationPosition { stage, loader_index, fetched_count, length, .. } =
                self.require_evaluation("next_eval_batch")?;
            if length.is_none_or(|length| fetched_count < length)
                && let Some(batch) = self.fetch_batch(stage, loader_index)?
            {
                if batch.is_empty() {
                    continue;
                }
                return Ok(Some(batch));
            }
            if loader_index + 1 == self.loaders.list(stage).len() {
                return Ok(None);
            }
            self.loaders.get_mut(stage, loader_index)?.finish_pass();
            self.start_evaluation_pass(stage, loader_index + 1)?;
        }
    }

    /// Runs `step`, or the task's step for the stage, on a batch with its hooks.
    pub fn eval_batch(
        &mut self,
        batch: &B::Batch,
        step: Option<&mut EvaluationStep<B>>,
    ) -> Result<()> {
        let position = self.require_evaluation("eval_batch")?;
        let (stage, loader_index) = (position.stage, position.loader_index);
        self.engine.cx.channel.set_batch_position(Some(position.to_index()));
        let (engine, task) = (&mut *self.engine, &mut *self.task);
        let hooks = B::HOOK_ORDER.get_evaluation_hooks(stage);
        engine.cx.position.batch_size = Some(batch.count_samples() as f64);
        engine.dispatch(hooks.batch_start, task, Arguments::Batch(batch))?;
        let prediction =
            engine.call_core_hook(Hook::get_step_hook(stage), task, |engine, task| match step {
                Some(step) => step(task, &mut engine.cx),
                None => B::run_evaluation_step(task, batch, &mut engine.cx),
            })?;
        let arguments = match &prediction {
            Some(prediction) => Arguments::Prediction(&**prediction, batch),
            None => Arguments::Batch(batch),
        };
        engine.dispatch(hooks.batch_end, task, arguments)?;
        if let Some(mut prediction) = prediction.filter(|_| !engine.cx.plan.discards_predictions) {
            prediction.move_to_cpu()?;
            self.outputs.predictions[loader_index].push(prediction);
        }
        let output = mem::take(&mut engine.cx.output);
        if hooks.outputs.is_some_and(|hook| engine.hooks.receivers.has_receiver(hook)) {
            self.outputs.evaluation[loader_index].push(output.deep_copy());
        }
        engine.cx.position.batch_size = None;
        engine.cx.channel.set_batch_position(None);
        engine.cx.metrics.flush_deferred_if_full(task)?;
        engine.cx.write_row()
    }

    /// Runs a validation that `val_check_interval` has scheduled, at a safe point.
    pub(super) fn run_scheduled_validation(&mut self, kind: &SafePointKind) -> Result<()> {
        // Hooks may modify any state during a validation, so a run that stops in one is saved as it
        // was before.
        let job = self.prepare_recovery_job(kind)?;
        self.engine.cx.progress.validation_due = false;
        let result = if self.engine.cx.plan.validates {
            self.run_interruptible_validation()
        } else {
            Ok(())
        };
        self.validation.last_clock = self.engine.cx.clock();
        if let (Err(_), Some(job)) = (&result, job) {
            self.checkpointer.writer.start(job)?;
        }
        result
    }

    pub(super) fn run_sanity_check(&mut self) -> Result<()> {
        let cx = &mut self.engine.cx;
        if !cx.plan.validates || cx.options.num_sanity_val_steps == 0 {
            return Ok(());
        }
        cx.write_row()?;
        let metrics = mem::take(&mut cx.metrics.store);
        cx.position.is_sanity_check = true;
        self.engine.emit_event(Hook::OnSanityCheckStart, self.task)?;
        self.ensure_loaders(Stage::Validate)?;
        if self.has_loader(Stage::Validate) {
            self.run_interruptible_validation()?;
        }
        self.engine.emit_event(Hook::OnSanityCheckEnd, self.task)?;
        let cx = &mut self.engine.cx;
        (cx.position.is_sanity_check, cx.metrics.store) = (false, metrics);
        Ok(())
    }

    fn has_evaluation_step(&self, stage: Stage) -> bool {
        self.engine.hooks.receivers.task_implements(Hook::get_step_hook(stage))
            || stage == Stage::Validate && self.spec.validation_loop.is_some()
    }

    /// Whether a fit has both a validation step and a loader. It prints a notice if it has only one.
    pub(super) fn can_validate(&mut self) -> bool {
        if self.engine.cx.options.limit_val_batches.is_zero() {
            return false;
        }
        let message =
            match (self.has_evaluation_step(Stage::Validate), self.has_loader(Stage::Validate)) {
                (true, false) => "There is no validation loader, so `validation_step` is not run.",
                (false, true) => {
                    "The task has no `validation_step`, so the validation loader is not used."
                }
                (has_both, _) => return has_both,
            };
        self.engine.cx.notice(message.into());
        false
    }

    /// Returns an error if the built-in loop of `stage` has no step to call.
    pub(super) fn check_evaluation_step(&self, stage: Stage) -> Result<()> {
        match stage {
            _ if self.has_evaluation_step(stage) => Ok(()),
            Stage::Predict => self.task.check_default_prediction(),
            _ => Err(config_error!(
                "`{stage}` needs a `{}`: add one to the task",
                Hook::get_step_hook(stage)
            )),
        }
    }
}
