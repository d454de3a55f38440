//! The trainer and its four entry points.

mod builder;
mod frontend;
mod hardware;
mod probes;
mod report;
mod session;

pub use report::{Predictions, Report};

use crate::api::backend::Torch;
use crate::loggers::Logger;
use crate::nn::State;
use crate::probes::ProbeList;
use crate::{Callback, Data, DynModel, Model, Result, Run, Stage, Strategy, Task, TrainerOptions};
use fulmen_engine::run::RunSpec;
use fulmen_engine::trainer::StartOptions;
use session::Call;
use std::any::Any;
use std::path::PathBuf;

/// A loop for one call of the trainer.
pub type Loop<'a> = Box<dyn FnOnce(&mut Run) -> Result<()> + 'a>;

/// Runs a task's loops, hooks, logs and checkpoints.
///
/// Each fit gets a new directory under `runs/`. With [`run_dir`](Self::run_dir), the same program
/// resumes the run in that directory instead.
#[derive(Default)]
pub struct Trainer {
    /// Replaces the default epoch limit of a fit that has no other limit.
    pub(crate) default_epochs: Option<u32>,
    pub(crate) spec: RunSpec<Torch>,
    options: TrainerOptions,
    callbacks: Vec<Box<dyn Callback>>,
    /// Each callback's state when it was added, from which every new fit starts.
    initial_states: Vec<Result<State>>,
    loggers: Vec<Box<dyn Logger>>,
    /// The user has listed the loggers, so TensorBoard's is not added.
    has_explicit_loggers: bool,
    probes: ProbeList,
    strategy: Option<Box<dyn Strategy>>,
    start: StartOptions,
    run_dir: Option<PathBuf>,
    /// The directory of the latest fit, in which later evaluations log.
    latest_run_dir: Option<PathBuf>,
    hooks_to_skip_once: Vec<String>,
}

type PredictionOf<M> = <<M as Model>::Task as Task>::Prediction;

impl Trainer {
    /// Trains a model, or resumes its training from the run directory.
    pub fn fit<'a>(&mut self, model: &mut impl Model, data: impl Into<Data<'a>>) -> Result<Report> {
        self.run(Stage::Fit, model, data.into(), None)
    }

    /// Runs the validation step over the data.
    pub fn validate<'a>(
        &mut self,
        model: &mut impl Model,
        data: impl Into<Data<'a>>,
    ) -> Result<Report> {
        self.run(Stage::Validate, model, data.into(), None)
    }

    /// Runs the test step over the data.
    pub fn test<'a>(
        &mut self,
        model: &mut impl Model,
        data: impl Into<Data<'a>>,
    ) -> Result<Report> {
        self.run(Stage::Test, model, data.into(), None)
    }

    /// Predicts the data, in its order.
    pub fn predict<'a, M: Model>(
        &mut self,
        model: &mut M,
        data: impl Into<Data<'a>>,
    ) -> Result<Predictions<PredictionOf<M>>> {
        Predictions::from_report(self.run(Stage::Predict, model, data.into(), None)?)
    }

    /// [`fit`](Self::fit) with another loop than [`loops::fit`](crate::loops::fit).
    pub fn fit_with<'a>(
        &mut self,
        model: &mut impl Model,
        data: impl Into<Data<'a>>,
        body: impl FnOnce(&mut Run) -> Result<()>,
    ) -> Result<Report> {
        self.run(Stage::Fit, model, data.into(), Some(Box::new(body)))
    }

    /// [`validate`](Self::validate) with another loop. To use it within a fit too, see
    /// [`validation_loop`](Self::validation_loop).
    pub fn validate_with<'a>(
        &mut self,
        model: &mut impl Model,
        data: impl Into<Data<'a>>,
        body: impl FnOnce(&mut Run) -> Result<()>,
    ) -> Result<Report> {
        self.run(Stage::Validate, model, data.into(), Some(Box::new(body)))
    }

    /// [`test`](Self::test) with another loop.
    pub fn test_with<'a>(
        &mut self,
        model: &mut impl Model,
        data: impl Into<Data<'a>>,
        body: impl FnOnce(&mut Run) -> Result<()>,
    ) -> Result<Report> {
        self.run(Stage::Test, model, data.into(), Some(Box::new(body)))
    }

    /// [`predict`](Self::predict) with another loop.
    pub fn predict_with<'a, M: Model>(
        &mut self,
        model: &mut M,
        data: impl Into<Data<'a>>,
        body: impl FnOnce(&mut Run) -> Result<()>,
    ) -> Result<Predictions<PredictionOf<M>>> {
        Predictions::from_report(self.run(
            Stage::Predict,
            model,
            data.into(),
            Some(Box::new(body)),
        )?)
    }

    /// Any of the entry points, for a model and a loop that are chosen at run time.
    pub fn run(
        &mut self,
        stage: Stage,
        model: &mut dyn DynModel,
        data: Data,
        body: Option<Loop>,
    ) -> Result<Report> {
        self.run_call(Call { stage, model, data, body })
    }

    /// A trainer that makes the same optimizer steps, but validates nothing, writes nothing, and
    /// restores the model and the data module afterwards.
    pub(crate) fn create_dry_run_trainer(&self) -> Self {
        let mut trainer = Self::from_options(self.options.clone())
            .limit_val_batches(0)
            .fast_dev_run(0)
            .logger(false)
            .enable_checkpointing(false)
            .enable_progress_bar(false)
            .enable_model_summary(false)
            .trace_hooks(false)
            .print_loop(false)
            .profiler(false)
            .cuda_graphs(false);
        (trainer.options.max_time, trainer.options.probes) = (None, Vec::new());
        trainer.spec.optimizer_factory = self.spec.optimizer_factory.clone();
        let init_weights = self.start.ckpt_path.clone().or(self.start.init_weights.clone());
        trainer.start =
            StartOptions { ckpt_path: None, init_weights, is_dry_run: true, ..self.start };
        trainer
    }

    /// The first of the trainer's callbacks that is a `C`, to read its state.
    pub fn find_callback<C: Callback>(&self) -> Option<&C> {
        self.callbacks.iter().find_map(|callback| (&**callback as &dyn Any).downcast_ref())
    }
}
