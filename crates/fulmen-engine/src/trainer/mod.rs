//! One call of a trainer, from set-up to teardown.

mod receivers;
mod set_up;
mod start;

use crate::api::{Arguments, CallbackRole, Context, HookObserver, NamedLoaders};
use crate::backend::{DataInfo, Parameter, State, Task};
use crate::base::{Interrupted, Stage, messages};
use crate::checkpoint::{
    Checkpoint, RunDirectory, load_data_state, restore_task, save_data_state, snapshot_task,
};
use crate::hooks::Hook;
use crate::optimization::{TrainContext, TrainingAdapter};
use crate::run::{Loop, LoopResult, Run, RunSpec, loops};
use anyhow::{Context as _, Error, Result};
use fulmen_state::TensorOps;
use std::path::PathBuf;

/// A task, or the means to build one after the data module's `setup`.
pub trait Model<B: TrainingAdapter> {
    /// The task, if it is built.
    fn get_task(&mut self) -> Option<&mut B::Task>;
    /// Builds the task with weights drawn from `seed`. `start` will be loaded into it.
    fn build_task(
        &mut self,
        info: DataInfo,
        start: Option<&Checkpoint<B>>,
        seed: u64,
    ) -> Result<()>;
    /// The `config` and `data_info` from which the task is built. Empty for a plain task.
    fn get_blueprint(&self) -> Result<State<B>>;
    /// A stored blueprint, with the default of each config field that it lacks.
    fn add_blueprint_defaults(&self, stored: &State<B>) -> Result<State<B>>;
}

/// The steps of a session that depend on the front end.
pub trait Frontend<B: TrainingAdapter> {
    /// Selects the device and the thread count.
    fn prepare_device(&mut self, cx: &mut Context<B>) -> Result<()>;
    /// Connects the devices of the ranks. It is called only if the run is distributed.
    fn connect_devices(&mut self, cx: &mut Context<B>) -> Result<()>;
    /// Called at the end of the set-up of a fit.
    fn start_strategy(&mut self, cx: &mut Context<B>) -> Result<()>;
    /// A task without hooks, which is used until the model is built.
    fn create_placeholder_task(&self) -> Box<B::Task>;
    /// The default callback for `role`, if there is one.
    fn create_default_callback(&self, role: CallbackRole) -> Option<Box<B::Callback>>;
    /// The seed of a run that has none.
    fn get_default_seed(&self) -> u64;
    /// Adds advice to the error that ends a run.
    fn annotate_error(&self, error: Error) -> Error;
    /// Called after `teardown`, if the loggers are open.
    fn write_report(&mut self, cx: &mut Context<B>);
}

/// What a session starts from.
#[derive(Default)]
pub struct StartOptions {
    /// The seed. The default is that of an evaluated checkpoint, else the front end's.
    pub seed: Option<u64>,
    /// A checkpoint to resume or evaluate.
    pub ckpt_path: Option<PathBuf>,
    /// The initial weights, unless the run resumes.
    pub init_weights: Option<PathBuf>,
    /// Ignore the task's callbacks, and restore the task and the data module afterwards.
    pub is_dry_run: bool,
}

/// The objects that a trainer lends to a session.
pub struct Components<B: TrainingAdapter> {
    /// The context, with the loggers.
    pub cx: Context<B>,
    /// The trainer's callbacks.
    pub callbacks: Vec<Box<B::Callback>>,
    /// The probes.
    pub observer: Option<Box<dyn HookObserver<B>>>,
}

/// The results of a session that are not in its context.
pub struct SessionResult<B: TrainingAdapter> {
    /// The run directory held a finished run, so nothing was trained.
    pub was_finished: bool,
    /// The prediction of each batch, by loader.
    pub predictions: Vec<Vec<Box<B::Batch>>>,
    /// The notices that were printed.
    pub notices: Vec<String>,
}

/// One call of a trainer.
pub struct Session<'a, B: TrainingAdapter> {
    engine: TrainContext<B>,
    spec: &'a mut RunSpec<B>,
    frontend: &'a mut dyn Frontend<B>,
    start: StartOptions,
    trainer_callback_count: usize,
    /// A `setup` hook may have run, so `teardown` must run.
    needs_teardown: bool,
}

impl<'a, B: TrainingAdapter> Session<'a, B> {
    /// Prepares a session, without calling any hook.
    pub fn new(
        Components { mut cx, callbacks, observer }: Components<B>,
        spec: &'a mut RunSpec<B>,
        frontend: &'a mut dyn Frontend<B>,
        start: StartOptions,
    ) -> Self {
        cx.plan.is_silent = spec.safe_point_observer.is_some();
        let trainer_callback_count = callbacks.len();
        let engine = TrainContext::new(cx, callbacks, observer);
        Self { engine, spec, frontend, start, trainer_callback_count, needs_teardown: false }
    }

    /// Returns the objects that [`new`](Self::new) received.
    pub fn into_components(self) -> Components<B> {
        let TrainContext { cx, hooks, .. } = self.engine;
        let mut callbacks = hooks.receivers.callbacks;
        callbacks.truncate(self.trainer_callback_count);
        Components { cx, callbacks, observer: hooks.observer }
    }

    /// Sets up, runs `body` or the built-in loop, and tears down. `loaders` are those of the entry
    /// point and, for a fit, of its validation.
    pub fn run(
        &mut self,
        model: &mut dyn Model<B>,
        loaders: [NamedLoaders<B>; 2],
        body: Option<Loop<B>>,
    ) -> Result<SessionResult<B>> {
        self.spec.has_custom_loop = body.is_some();
        let result = B::catch_panic(|| self.set_up_and_run(model, loaders, body));
        let result = result.map_err(|error| self.frontend.annotate_error(error));
        if let Err(error) = &result {
            self.engine.cx.channel.report_error(error);
        }
        let mut placeholder = self.frontend.create_placeholder_task();
        let task = model.get_task().unwrap_or(&mut placeholder);
        let teardown_result = self.tear_down(task, result.as_ref().err());
        if let (Err(_), Err(error)) = (&result, &teardown_result) {
            messages::print(&format!("The teardown has also failed: {error:#}"));
        }
        let LoopResult { was_finished, predictions } = result?;
        let notices = std::mem::take(&mut self.engine.cx.notices);
        teardown_result.map(|()| SessionResult { was_finished, predictions, notices })
    }

    fn set_up_and_run(
        &mut self,
        model: &mut dyn Model<B>,
        loaders: [NamedLoaders<B>; 2],
        body: Option<Loop<B>>,
    ) -> Result<LoopResult<B>> {
        let start = self.set_up(model)?;
        let task = model.get_task().context("the model has not been built")?;
        let stage = self.engine.cx.entry_point;
        let body = body.unwrap_or_else(|| match stage {
            Stage::Fit => Box::new(loops::fit),
            Stage::Validate => Box::new(|run| run.validate().map(drop)),
            Stage::Test => Box::new(loops::test),
            Stage::Predict => Box::new(loops::predict),
        });
        if self.start.is_dry_run {
            return self.run_and_restore(task, |engine, spec, task| {
                Run::new(task, engine, spec).execute(loaders, start, body)
            });
        }
        let result = Run::new(task, &mut self.engine, self.spec).execute(loaders, start, body)?;
        let cx = &self.engine.cx;
        let is_interactive = cx.options.enable_progress_bar || self.spec.config.is_some();
        if let Some(run_dir) =
            cx.existing_run_dir().filter(|_| stage == Stage::Fit && is_interactive)
        {
            cx.print(&format!("The run is in {}.", run_dir.display()));
        }
        Ok(result)
    }

    /// Calls `body`, then restores the task with its gradients, and the data module.
    fn run_and_restore<R>(
        &mut self,
        task: &mut B::Task,
        body: impl FnOnce(&mut TrainContext<B>, &RunSpec<B>, &mut B::Task) -> Result<R>,
    ) -> Result<R> {
        // On the device, the copy would reduce the memory that the batch size finder measures.
        let snapshot = snapshot_task::<B>(task, B::copy_to_cpu)?;
        let data_state = save_data_state(&self.engine.cx.backend)?.deep_copy();
        let parameters = task.list_parameters().into_iter().map(|(_, parameter)| parameter);
        let gradients: Vec<_> = parameters
            .map(|parameter| (parameter.get_gradient().as_ref().map(B::Tensors::copy), parameter))
            .collect();
        let result = body(&mut self.engine, self.spec, task);
        restore_task::<B>(task, &snapshot)?;
        gradients
            .iter()
            .for_each(|(gradient, parameter)| parameter.set_gradient(gradient.as_ref()));
        load_data_state(&self.engine.cx.backend, &data_state).and(result)
    }

    fn tear_down(&mut self, task: &mut B::Task, error: Option<&Error>) -> Result<()> {
        let (stage, engine) = (self.engine.cx.entry_point, &mut self.engine);
        let mut result = error.map_or(Ok(()), |error| {
            engine.dispatch(Hook::OnException, task, Arguments::Error(error))
        });
        if self.needs_teardown {
            result = result.and(engine.dispatch(Hook::Teardown, task, Arguments::Stage(stage)));
        }
        let cx = &mut engine.cx;
        if cx.loggers.is_open {
            self.frontend.write_report(cx);
        }
        result = result.and(cx.loggers.close(error.is_some()));
        if let Some(interrupted) = error.and_then(|error| error.downcast_ref::<Interrupted>()) {
            let run_dir = cx
                .existing_run_dir()
                .filter(|path| stage == Stage::Fit && path.join(RunDirectory::LAST).exists());
            let advice = run_dir
                .map_or(String::new(), |path| format!(" It can resume from {}.", path.display()));
            cx.notice(format!("The run was {interrupted}.{advice}"));
        }
        if let Some(profiler) =
            engine.hooks.profiler.take().filter(|_| cx.rank() == 0 && self.needs_teardown)
        {
            cx.notice(profiler.format_table());
            let stem =
                if stage == Stage::Fit { "profile".to_owned() } else { format!("profile-{stage}") };
            if let Err(error) =
                cx.run_dir().and_then(|run_dir| profiler.write_files(run_dir, &stem))
            {
                cx.notice(format!("The profile was not saved: {error:#}"));
            }
        }
        result
    }
}
