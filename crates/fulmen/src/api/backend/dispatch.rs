//! Calls the trait method of a hook. The match over all hooks is generated from the hook table.

use super::Torch;
use super::graph::StepGraph;
use crate::api::context::EngineContext;
use crate::api::hooks::signature_types::*;
use crate::api::step::EngineTrainContext;
use crate::api::{Artifact, DynTask, Loader, Logger};
use anyhow::{Context as _, bail};
use fulmen_engine::api::{self, Adapter, Arguments, Target};
use fulmen_engine::optimization::TrainingAdapter;

/// The parameters of a hook method, as a tuple.
trait Parameters<'a>: Sized {
    fn extract(arguments: &'a mut Arguments<Torch>) -> Option<Self>;
}

macro_rules! impl_parameters {
    ($($type:ty { $($pattern:pat => $value:expr),* })*) => {$(
        impl<'a> Parameters<'a> for $type {
            #[allow(unreachable_patterns)]
            fn extract(arguments: &'a mut Arguments<Torch>) -> Option<Self> {
                match arguments {
                    $($pattern => Some($value),)*
                    _ => None,
                }
            }
        }
    )*};
}

impl_parameters! {
    () { _ => () }
    (Stage,) { Arguments::Stage(stage) => (*stage,) }
    (&'a mut dyn Batch,) { Arguments::Transfer(batch) => (*batch,) }
    (&'a dyn Batch,) { Arguments::Batch(batch) => (*batch,) }
    (&'a Outcome, &'a dyn Batch) { Arguments::Outcome(outcome, batch) => (*outcome, *batch) }
    (&'a dyn Batch, &'a dyn Batch) { Arguments::Prediction(prediction, batch) => (*prediction, *batch) }
    (&'a Tensor,) { Arguments::Backward(pass) => (pass.loss,) }
    (&'a Backward<'a>,) { Arguments::Backward(pass) => (*pass,) }
    (&'a mut dyn Optimizer,) { Arguments::Optimizer(optimizer) => (*optimizer,) }
    (&'a mut dyn Scheduler, &'a mut dyn Optimizer, Option<f64>) {
        Arguments::Scheduler(scheduler, optimizer, metric) => (*scheduler, *optimizer, *metric)
    }
    (&'a [State],) { Arguments::TrainingOutputs(outputs) => (*outputs,) }
    (&'a [Vec<State>],) { Arguments::EvaluationOutputs(outputs) => (*outputs,) }
    (&'a mut Checkpoint,) { Arguments::Checkpoint(checkpoint) => (*checkpoint,) }
    (&'a Error,) { Arguments::Error(error) => (*error,) }
}

/// The return value of a hook method.
trait Output: Sized {
    fn store(self, _arguments: &mut Arguments<Torch>) {}
}

impl Output for () {}

impl Output for Loaders {
    fn store(self, arguments: &mut Arguments<Torch>) {
        if let Arguments::Loaders(result) = arguments {
            **result = self.0;
        }
    }
}

/// Expands to `$call` if the table lists the receiver for the hook, and to an error otherwise.
macro_rules! call_if_listed {
    (_, $call:expr) => {
        bail!("the receiver does not have this hook")
    };
    ($receiver:ident, $call:expr) => {
        $call
    };
}

macro_rules! call_row {
    ($context:tt core $($signature:tt)*) => {
        bail!("a core hook has its own entry point")
    };
    (($target:ident, $arguments:ident, $task:ident, $cx:ident)
        $kind:ident [$has_data:tt $has_callback:tt $has_task:tt]
        fn $name:ident($($arg:ident: $type:ty $(as $own:ident)?),*) $(-> $output:ty = $default:path)?) => {{
        let ($($arg,)*): ($($type,)*) = Parameters::extract($arguments).context("invalid hook arguments")?;
        let output = match $target {
            Target::DataModule => call_if_listed!($has_data, {
                let data_module = $cx.0.backend.data_module.clone();
                data_module.with(|data| data.$name($($arg,)* $cx)).context("the data module is in use")?
            }),
            #[allow(unused_variables)]
            Target::Callback(callback) => call_if_listed!($has_callback, callback.$name($task, $($arg,)* $cx)),
            Target::Task => call_if_listed!($has_task, $task.$name($($arg,)* $cx)),
            Target::Default => call_default!(($($arg,)* $cx) $($default)?),
        };
        output.map(|output| output.store($arguments))
    }};
}

macro_rules! call_default {
    ($arguments:tt) => {
        Ok(())
    };
    (($($argument:ident),*) $default:path) => {
        $default($($argument),*)
    };
}

macro_rules! match_hook {
    ({ $hook:ident, $context:tt } hooks { $({ $(#[$doc:meta])* $variant:ident: $($row:tt)* })* } retired $retired:tt) => {
        match $hook {
            $(Hook::$variant => call_row!($context $($row)*),)*
            _ => bail!("`{}` is not in the hook table", $hook),
        }
    };
}

impl Adapter for Torch {
    type Callback = dyn Callback;
    type Loader = dyn Loader;
    type Logger = dyn Logger;
    type Artifact = Artifact;
    type Outcome = Outcome;

    fn call_hook(
        hook: Hook,
        target: Target<Self>,
        arguments: &mut Arguments<Self>,
        task: &mut dyn DynTask,
        cx: &mut EngineContext,
    ) -> Result<()> {
        let cx = Context::wrap_mut(cx);
        fulmen_engine::__hook_table! { match_hook { hook, (target, arguments, task, cx) } }
    }

    fn configure_callbacks(task: &dyn DynTask) -> Vec<Box<dyn Callback>> {
        task.configure_callbacks()
    }

    fn configure_optimizers(
        task: &dyn DynTask,
        cx: &EngineContext,
    ) -> Result<api::Optimizers<Self>> {
        Ok(task.configure_optimizers(Context::wrap(cx))?.0)
    }

    fn run_evaluation_step(
        task: &mut dyn DynTask,
        batch: &dyn Batch,
        cx: &mut EngineContext,
    ) -> Result<Option<Box<dyn Batch>>> {
        let cx = Context::wrap_mut(cx);
        match cx.stage() {
            Stage::Predict => task.predict_step(batch, cx).map(Some),
            Stage::Test => task.test_step(batch, cx).map(|()| None),
            _ => task.validation_step(batch, cx).map(|()| None),
        }
    }

    fn create_table(columns: Vec<String>, rows: Vec<Vec<String>>) -> Artifact {
        Artifact::Table { columns, rows }
    }
}

impl TrainingAdapter for Torch {
    type Graph = StepGraph;

    fn run_training_step(
        task: &mut dyn DynTask,
        batch: &dyn Batch,
        cx: &mut EngineTrainContext,
    ) -> Result<Outcome> {
        task.training_step(batch, TrainContext::wrap_mut(cx))
    }
}
