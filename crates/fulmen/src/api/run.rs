//! [`Run`], the interface on which every loop is written.

use super::backend::Torch;
use super::{Batch, Context, DynTask, Loaders, Outcome, Task, TrainContext};
use crate::nn::Module;
use crate::{Metrics, Restart, Result, Stage, Tensor};
use anyhow::Context as _;
use ciborium::Value;
use fulmen_engine::run::{EvaluationStep, TrainingStep};
use ref_cast::RefCast;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::any::Any;
use std::marker::PhantomData;

type EngineRun<'a> = fulmen_engine::run::Run<'a, Torch>;
type Body<'a, T> = Box<dyn FnOnce(&mut Run) -> Result<T> + 'a>;

/// A run in progress, which a loop drives.
///
/// A loop is a plain function, and a resume calls it again from the start. Until it reaches the
/// cursor call (`next_epoch`, `next_batch` or `next_index`) at which the checkpoint was created,
/// those calls replay their stored results, and all other calls do nothing. So store what a loop
/// must remember with [`saved`](Self::saved) and [`set`](Self::set), not only in local variables.
/// [`loops`](crate::loops) has the built-in loops.
#[derive(RefCast)]
#[repr(transparent)]
pub struct Run<'a>(pub(crate) EngineRun<'a>);

/// Gives a loop access to the task as its concrete type, so that the loop can require a trait of
/// it: `fn my_loop<T: MyTrait>(run: &mut Run, task: TaskKey<T>)`.
pub struct TaskKey<T>(pub(crate) PhantomData<fn() -> T>);

impl<T: Task> TaskKey<T> {
    fn downcast_task(self, task: &mut dyn DynTask) -> Result<&mut T> {
        let task = (task as &mut dyn Any).downcast_mut();
        task.context("the `TaskKey` was created from a different model type")
    }
}

impl<T> Clone for TaskKey<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for TaskKey<T> {}

impl<'a> Run<'a> {
    pub(crate) fn wrap_mut<'b>(inner: &'b mut EngineRun<'a>) -> &'b mut Self {
        Self::ref_cast_mut(inner)
    }

    /// The context that hooks receive, for logging and for the run's position.
    pub fn context(&mut self) -> &mut Context {
        Context::wrap_mut(self.0.context())
    }

    /// The task as a module.
    pub fn module(&mut self) -> &mut dyn Module {
        self.0.task()
    }

    /// The task as its concrete type.
    pub fn task<T: Task>(&mut self, key: TaskKey<T>) -> Result<&mut T> {
        key.downcast_task(self.0.task())
    }

    /// Runs `body` as one training: after the sanity check and `on_train_start`, and before
    /// `on_train_end`. A limit or a stop request ends `body` through the `?` on a cursor call. If
    /// there are several trainings, each needs its own [`scope`](Self::scope).
    pub fn training(&mut self, body: impl FnOnce(&mut Run) -> Result<()>) -> Result<()> {
        self.run_training(Box::new(body))
    }

    /// Runs the task's training step on a batch with all its hooks, and steps the optimizers if the
    /// batch closes an accumulation window.
    pub fn train_batch(&mut self, batch: &dyn Batch) -> Result<Outcome> {
        self.run_training_step(batch, None)
    }

    /// [`train_batch`](Self::train_batch) with `step` instead of the task's step.
    pub fn train_batch_with<T: Task>(
        &mut self,
        key: TaskKey<T>,
        batch: &dyn Batch,
        mut step: impl FnMut(&mut T, &mut TrainContext) -> Result<Outcome>,
    ) -> Result<Outcome> {
        self.run_training_step(
            batch,
            Some(&mut |task, cx| step(key.downcast_task(task)?, TrainContext::wrap_mut(cx))),
        )
    }

    /// Runs `body` as one validation, test or prediction: between its hooks, in evaluation mode and
    /// with gradients disabled. The mode of each module is restored afterwards.
    pub fn evaluating(
        &mut self,
        stage: Stage,
        body: impl FnOnce(&mut Run) -> Result<()>,
    ) -> Result<()> {
        self.run_evaluation(stage, Box::new(body))
    }

    /// Runs the stage's step on a batch, with its hooks.
    pub fn eval_batch(&mut self, batch: &dyn Batch) -> Result<()> {
        self.run_evaluation_step(batch, None)
    }

    /// [`eval_batch`](Self::eval_batch) with `step` instead of the task's step. In prediction, it
    /// returns the prediction; in other stages, return `()`.
    pub fn eval_batch_with<T: Task, P: Batch>(
        &mut self,
        key: TaskKey<T>,
        batch: &dyn Batch,
        mut step: impl FnMut(&mut T, &mut Context) -> Result<P>,
    ) -> Result<()> {
        let step: &mut EvaluationStep<Torch> = &mut |task, cx| {
            let output = step(key.downcast_task(task)?, Context::wrap_mut(cx))?;
            Ok((cx.stage() == Stage::Predict).then(|| Box::new(output) as _))
        };
        self.run_evaluation_step(batch, Some(step))
    }

    /// Uses `loaders` for `stage` from now on. With [`Loaders::none`], the stage has none. Call it
    /// outside epochs, and on every path through the loop: a checkpoint does not contain loaders.
    pub fn set_loaders(&mut self, stage: Stage, loaders: impl Into<Loaders>) -> Result<()> {
        self.install_loaders(stage, loaders.into())
    }

    /// Runs a named part of the loop once, such as a fold or a stage. It starts at epoch 0 with new
    /// callback states, and has its own checkpoint directory and metric prefix. After a resume, a
    /// finished scope returns its stored result without running.
    pub fn scope<T: Serialize + DeserializeOwned>(
        &mut self,
        name: &str,
        body: impl FnOnce(&mut Run) -> Result<T>,
    ) -> Result<T> {
        let result = self.run_scope(name, Box::new(|run| Ok(Value::serialized(&body(run)?)?)))?;
        result
            .deserialized()
            .with_context(|| format!("the result of the scope `{name}` has a different type"))
    }

    /// The value under `key`, which `init` creates on first use. All scopes share the keys.
    pub fn saved<T: Serialize + DeserializeOwned>(
        &mut self,
        key: &str,
        init: impl FnOnce() -> T,
    ) -> Result<T> {
        self.0.get_or_insert_value(key, init)
    }

    /// Replaces the value under `key`.
    pub fn set<T: Serialize>(&mut self, key: &str, value: &T) -> Result<()> {
        self.0.set_value(key, value)
    }

    /// A copy of the tensor under `key`, on the run's device, if one is set.
    pub fn saved_tensor(&self, key: &str) -> Option<Tensor> {
        self.0.get_tensor(key)
    }

    /// Stores a copy of the task under `key`: its weights, modes, frozen parameters and state.
    pub fn snapshot(&mut self, key: &str) -> Result<()> {
        self.0.save_snapshot(key)
    }

    /// Restores the task from a [`snapshot`](Self::snapshot).
    pub fn restore(&mut self, key: &str) -> Result<()> {
        self.0.restore_snapshot(key)
    }

    delegate! {
        /// Ends the current epoch, if there is one, with its validation, hooks and schedulers. Then
        /// starts the next, or returns false at `max_epochs`.
        fn next_epoch(&mut self) -> Result<bool>;
        /// The next batch of the epoch, on the device, or `None` at the end of the epoch.
        fn next_batch(&mut self) -> Result<Option<Box<dyn Batch>>>;
        /// Counts from 0 to `n - 1`, then returns `None` and restarts. `key` identifies the counter
        /// in its scope, so each call site needs its own.
        fn next_index(&mut self, key: &str, n: usize) -> Result<Option<usize>>;
        /// The next batch of the evaluation, on the device. The loaders are read in order.
        fn next_eval_batch(&mut self) -> Result<Option<Box<dyn Batch>>>;
        /// Runs the trainer's validation loop now, and returns the metrics.
        fn validate(&mut self) -> Result<Metrics>;
        /// Runs the test loop now, and returns the metrics.
        fn test(&mut self) -> Result<Metrics>;
        /// Stores a detached copy of `tensor` under `key`. With `None`, it removes the key.
        fn set_tensor(&mut self, key: &str, tensor: Option<&Tensor>);
        /// Prepares the training of the scope, which will configure new optimizers and schedulers.
        fn restart(&mut self, restart: Restart) -> Result<()>;
        /// Whether a resumed loop has not reached its checkpoint yet. Changes to the task are undone
        /// when it does, so this matters only for side effects such as printing.
        fn is_resuming(&self) -> bool;
    }
}

// These are not generic, so that the engine is not compiled again in the user's crate.
impl Run<'_> {
    fn run_training(&mut self, body: Body<()>) -> Result<()> {
        self.0.training(|run| body(Run::wrap_mut(run)))
    }

    fn run_evaluation(&mut self, stage: Stage, body: Body<()>) -> Result<()> {
        self.0.evaluating(stage, |run| body(Run::wrap_mut(run)))
    }

    fn run_scope(&mut self, name: &str, body: Body<Value>) -> Result<Value> {
        self.0.scope(name, |run| body(Run::wrap_mut(run)))
    }

    fn run_training_step(
        &mut self,
        batch: &dyn Batch,
        step: Option<&mut TrainingStep<Torch>>,
    ) -> Result<Outcome> {
        self.0.train_batch(batch, step)
    }

    fn run_evaluation_step(
        &mut self,
        batch: &dyn Batch,
        step: Option<&mut EvaluationStep<Torch>>,
    ) -> Result<()> {
        self.0.eval_batch(batch, step)
    }

    fn install_loaders(&mut self, stage: Stage, loaders: Loaders) -> Result<()> {
        self.0.set_loaders(stage, loaders.0)
    }
}
