//! The calls from the engine into user code.

use super::context::Context;
use super::loggers::Logger;
use super::optimizers::Optimizers;
use crate::backend::{Backend, BackwardPass, Receiver, State, Tensor};
use crate::base::Stage;
use crate::checkpoint::Checkpoint;
use crate::distributed::Shard;
use crate::hooks::{Hook, HookSet};
use anyhow::{Error, Result};
use std::any::Any;
use std::path::Path;

/// A [`Backend`] that can call the user's hooks.
pub trait Adapter: Backend {
    /// A callback.
    type Callback: Callback<Self> + ?Sized;
    /// A source of batches.
    type Loader: Loader<Self> + ?Sized;
    /// A destination for metrics and artifacts.
    type Logger: Logger<Self> + ?Sized;
    /// A logged histogram, image, text or table.
    type Artifact;
    /// The return value of a training step.
    type Outcome: StepOutcome<Self>;

    /// Calls an event or choice hook on `target`.
    fn call_hook(
        hook: Hook,
        target: Target<Self>,
        arguments: &mut Arguments<Self>,
        task: &mut Self::Task,
        cx: &mut Context<Self>,
    ) -> Result<()>;
    /// Calls the task's `configure_callbacks`.
    fn configure_callbacks(task: &Self::Task) -> Vec<Box<Self::Callback>>;
    /// Calls the task's `configure_optimizers`.
    fn configure_optimizers(task: &Self::Task, cx: &Context<Self>) -> Result<Optimizers<Self>>;
    /// Calls the task's step for `cx.stage()`. Only a prediction step returns a value.
    fn run_evaluation_step(
        task: &mut Self::Task,
        batch: &Self::Batch,
        cx: &mut Context<Self>,
    ) -> Result<Option<Box<Self::Batch>>>;
    /// Creates a table artifact.
    fn create_table(columns: Vec<String>, rows: Vec<Vec<String>>) -> Self::Artifact;
}

/// The object on which a hook is called.
pub enum Target<'a, B: Adapter> {
    /// The data module.
    DataModule,
    /// A callback.
    Callback(&'a mut B::Callback),
    /// The task.
    Task,
    /// The default implementation of a choice hook.
    Default,
}

/// The arguments of a hook, other than the task and the context.
pub enum Arguments<'a, B: Adapter> {
    /// No arguments.
    None,
    /// For `setup` and `teardown`.
    Stage(Stage),
    /// For the loader hooks, which store their result here.
    Loaders(&'a mut NamedLoaders<B>),
    /// For the transfer hooks.
    Transfer(&'a mut B::Batch),
    /// For the hooks around a step.
    Batch(&'a B::Batch),
    /// For `on_train_batch_end`.
    Outcome(&'a B::Outcome, &'a B::Batch),
    /// For `on_predict_batch_end`: the prediction and the batch.
    Prediction(&'a B::Batch, &'a B::Batch),
    /// For the hooks around a backward pass.
    Backward(&'a BackwardPass<'a, B>),
    /// For the hooks around an optimizer step.
    Optimizer(&'a mut B::Optimizer),
    /// For `lr_scheduler_step`, with the monitored value.
    Scheduler(&'a mut B::Scheduler, &'a mut B::Optimizer, Option<f64>),
    /// For `training_epoch_end`.
    TrainingOutputs(&'a [State<B>]),
    /// For `validation_epoch_end` and `test_epoch_end`, by loader.
    EvaluationOutputs(&'a [Vec<State<B>>]),
    /// For the checkpoint hooks.
    Checkpoint(&'a mut Checkpoint<B>),
    /// For `on_exception`.
    Error(&'a Error),
}

/// A mean loss with its weight.
pub struct Loss<B: Backend> {
    /// A tensor with one element.
    pub value: Tensor<B>,
    /// The number of items over which it is a mean. The default is the batch size.
    pub weight: Option<f64>,
    /// Whether the autograd graph must be retained after the backward pass.
    pub retain_graph: bool,
}

/// What the engine must do after a training step.
pub enum StepResult<'a, B: Backend> {
    /// Optimize this loss with every optimizer.
    Loss(&'a Loss<B>),
    /// Nothing, because the step has optimized.
    Optimized,
    /// Nothing, because the batch does not contribute.
    Skipped,
}

/// The return value of a training step.
pub trait StepOutcome<B: Backend>: Sized {
    /// The outcome with `loss`, or that of a skipped batch.
    fn from_loss(loss: Option<Loss<B>>) -> Self;
    /// What the engine must do with it.
    fn as_result(&self) -> StepResult<'_, B>;
}

/// What the trainer must know about the purpose of a callback.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CallbackRole {
    /// None of the following.
    #[default]
    Other,
    /// It keeps checkpoints. It replaces the default one, and requires `enable_checkpointing`.
    Checkpointing,
    /// It prints the model, and replaces the default summary.
    ModelSummary,
    /// It shows progress, and replaces the default progress bar.
    ProgressBar,
    /// It calls `Checkpoint::take_average` on a resume. Without one, the trainer does.
    WeightAveraging,
    /// It ends the training, so the default limit on epochs does not apply.
    TimeLimit,
    /// It freezes parameters, so it cannot be added to or removed from a resumed run.
    Finetuning,
}

/// A callback.
pub trait Callback<B: Adapter>: Receiver<B> {
    /// Identifies its type. A task's callback replaces the trainer's with the same identifier.
    fn get_type_id(&self) -> &str;
    /// Its purpose.
    fn get_role(&self) -> CallbackRole;
    /// Names its state in a checkpoint, and determines its random numbers.
    fn get_state_key(&self) -> String;
    /// Whether it runs after the task in every hook.
    fn runs_after_task(&self) -> bool;
    /// Whether its stop request still applies after a resume.
    fn confirms_stop_request(&self, cx: &Context<B>) -> bool;
    /// Whether it keeps the checkpoint at `path`.
    fn keeps_checkpoint_at(&self, path: &Path) -> bool;
    /// Discards its list of checkpoints, which belong to another run.
    fn clear_checkpoint_list(&mut self);
}

/// The start of one iteration over a loader.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Pass {
    /// Determines order and augmentation. It differs between training epochs, and is the same in
    /// every evaluation.
    pub seed: u64,
    /// Whether the batches are for training, as opposed to evaluation or prediction.
    pub training: bool,
    /// The training epoch.
    pub epoch: u64,
    /// The index of the first batch. Above zero, the pass resumes one from a checkpoint.
    pub first_batch: u64,
}

/// The loaders of one stage, with their names.
pub type NamedLoaders<B> = Vec<(String, Box<<B as Adapter>::Loader>)>;

/// A source of batches. It resumes by seeking to [`Pass::first_batch`] or from its saved state.
pub trait Loader<B: Adapter>: 'static {
    /// The number of batches in a pass. A loader that knows it must be able to seek.
    fn count_batches(&self) -> Option<u64>;
    /// Returns an error if the loader cannot be used.
    fn check_settings(&self) -> Result<()>;
    /// The loader's batch type and the type that `task` expects in `stage`, if they differ.
    fn find_type_mismatch(&self, task: &B::Task, stage: Stage) -> Option<(String, String)>;
    /// Restricts it to one rank's samples, and returns whether it supports that.
    fn set_shard(&mut self, shard: Shard) -> bool;
    /// Starts a pass.
    fn start_pass(&mut self, pass: Pass) -> Result<()>;
    /// The next batch, or `None` at the end of the pass.
    fn fetch_batch(
        &mut self,
        task: &mut B::Task,
        cx: &mut Context<B>,
    ) -> Result<Option<Box<B::Batch>>>;
    /// Ends a pass, possibly before its last batch.
    fn finish_pass(&mut self);
    /// The values that determine its batches, which a resume must find unchanged.
    fn get_settings(&self) -> Result<State<B>>;
    /// The state that it needs, besides a [`Pass`], to resume.
    fn save_state(&self) -> Result<State<B>>;
    /// Restores the result of [`save_state`](Self::save_state).
    fn load_state(&mut self, state: &State<B>) -> Result<()>;
}

/// Observes hook calls and the modules that run in them. It implements probes.
pub trait HookObserver<B: Adapter>: Any {
    /// The hooks for which [`trigger`](Self::trigger) must be called.
    fn triggers(&self) -> HookSet;
    /// Whether it reads gradients after a backward pass.
    fn reads_gradients(&self) -> bool;
    /// Called once, when the module tree is complete.
    fn attach(&mut self, task: &B::Task, cx: &mut Context<B>) -> Result<()>;
    /// Called when `hook` is dispatched, before its receivers.
    fn trigger(&mut self, hook: Hook, task: &B::Task, cx: &mut Context<B>) -> Result<()>;
    /// Called before each receiver.
    fn enter_call(&mut self, task: &B::Task, cx: &mut Context<B>) -> Result<()>;
    /// Called after each receiver, also one that has failed.
    fn exit_call(&mut self, task: &B::Task, cx: &mut Context<B>) -> Result<()>;
    /// Processes what it has captured. Called before each backward pass.
    fn flush(&mut self, task: &B::Task, cx: &mut Context<B>) -> Result<()>;
    /// Called after each training batch.
    fn end_batch(&mut self);
    /// Returns its state.
    fn save_state(&mut self, cx: &Context<B>) -> Result<State<B>>;
    /// Restores the result of [`save_state`](Self::save_state).
    fn load_state(&mut self, state: &State<B>, cx: &mut Context<B>) -> Result<()>;
}
