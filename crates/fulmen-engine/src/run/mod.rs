//! [`Run`], the interface on which every loop is written, and the built-in loops.

mod checkpointer;
mod cursor;
mod evaluation;
mod final_validation;
mod lifecycle;
mod loader_set;
mod loading;
pub mod loops;
mod outputs;
mod resume;
mod round_robin;
mod safe_point;
mod scope;
mod seek;
mod training;
mod training_batch;

pub use evaluation::EvaluationStep;
pub(crate) use lifecycle::LoopResult;
pub(crate) use resume::{Resume, ResumeSource};
pub use scope::Restart;
pub use training_batch::TrainingStep;

use crate::api::{Context, Optimizers};
use crate::backend::State;
use crate::base::Clock;
use crate::optimization::{TrainContext, TrainingAdapter};
use anyhow::Result;
use checkpointer::Checkpointer;
use fulmen_state::TensorFile;
use loader_set::LoaderSet;
use outputs::StepOutputs;
use resume::ResumeProgress;
use scope::Scopes;
use serde_json::Value;
use std::rc::Rc;

/// A loop for one call of the trainer.
pub type Loop<'a, B> = Box<dyn FnOnce(&mut Run<B>) -> Result<()> + 'a>;
/// A loop that can run many times.
pub type SharedLoop<B> = Rc<dyn Fn(&mut Run<B>) -> Result<()>>;
/// Replaces the task's `configure_optimizers`.
pub type OptimizerFactory<B> =
    Rc<dyn Fn(&<B as crate::backend::Backend>::Task, &Context<B>) -> Result<Optimizers<B>>>;
/// Computes [`RunConfig::fixed`] from a stored document, with the current defaults.
pub type FixedConfigParser = Rc<dyn Fn(&Value) -> Result<Value>>;
/// Receives the encoded checkpoint of each safe point. An error stops the run like a signal.
pub type SafePointObserver = Rc<dyn Fn(TensorFile) -> Result<()>>;

/// The config from which a run was created.
#[derive(Clone, Debug)]
pub struct RunConfig {
    /// The whole config. It is written to `config.yaml` and into each checkpoint.
    pub document: Value,
    /// The part that cannot change in mid-run. A resume is rejected if it differs.
    pub fixed: Value,
}

/// The parts of a trainer that a run reads and does not modify.
pub struct RunSpec<B: TrainingAdapter> {
    /// Replaces the task's `configure_optimizers`.
    pub optimizer_factory: Option<OptimizerFactory<B>>,
    /// Replaces [`loops::validate`].
    pub validation_loop: Option<SharedLoop<B>>,
    /// The config, if the run has one.
    pub config: Option<RunConfig>,
    /// Lets a resume compare configs that were written by different releases.
    pub fixed_config_parser: Option<FixedConfigParser>,
    /// For testing that a run resumes exactly. It also suppresses messages.
    pub safe_point_observer: Option<SafePointObserver>,
    /// The config and data info from which the task was built.
    pub(crate) blueprint: State<B>,
    /// The checkpoint's blueprint with the current defaults, if the model can parse it.
    pub(crate) stored_blueprint: Option<State<B>>,
    pub(crate) has_custom_loop: bool,
}

impl<B: TrainingAdapter> Default for RunSpec<B> {
    fn default() -> Self {
        Self {
            optimizer_factory: None,
            validation_loop: None,
            config: None,
            fixed_config_parser: None,
            safe_point_observer: None,
            blueprint: Default::default(),
            stored_blueprint: None,
            has_custom_loop: false,
        }
    }
}

/// A run in progress, which a loop drives.
///
/// A resume calls the loop again from the start. Until the loop reaches the cursor call at which
/// the checkpoint was created, cursor calls replay their stored results and all other calls do
/// nothing.
pub struct Run<'a, B: TrainingAdapter> {
    task: &'a mut B::Task,
    engine: &'a mut TrainContext<B>,
    spec: &'a RunSpec<B>,
    loaders: LoaderSet<B>,
    scopes: Scopes<B>,
    outputs: StepOutputs<B>,
    checkpointer: Checkpointer,
    validation: ValidationState,
    resume: ResumeProgress<B>,
}

#[derive(Default)]
struct ValidationState {
    /// The clock at the end of the latest scheduled validation.
    last_clock: Clock,
    /// A signal ends the running validation.
    is_interruptible: bool,
}

/// Propagates through a loop as an error, so that a partial epoch is never treated as complete.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
enum Unwind {
    /// Caught by [`Run::training`].
    #[error("the training is stopping: a loop must propagate this error with `?`")]
    Stop,
    /// Caught outside the loop.
    #[error("the run is already finished: a loop must propagate this error with `?`")]
    Finished,
}

impl<'a, B: TrainingAdapter> Run<'a, B> {
    pub(crate) fn new(
        task: &'a mut B::Task,
        engine: &'a mut TrainContext<B>,
        spec: &'a RunSpec<B>,
    ) -> Self {
        Self {
            task,
            engine,
            spec,
            loaders: LoaderSet::default(),
            scopes: Scopes::default(),
            outputs: StepOutputs::default(),
            checkpointer: Checkpointer::default(),
            validation: ValidationState::default(),
            resume: ResumeProgress::default(),
        }
    }

    /// The context that hooks receive.
    pub fn context(&mut self) -> &mut Context<B> {
        &mut self.engine.cx
    }

    /// The task.
    pub fn task(&mut self) -> &mut B::Task {
        self.task
    }

    /// Whether a resumed loop has not reached its checkpoint yet.
    pub fn is_resuming(&self) -> bool {
        self.resume.seek.is_some()
    }
}
