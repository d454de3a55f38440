//! The trait that a model implements to be trained, and its type-erased form.

use super::BatchType;
use super::hooks::{Implements, role, signature_types::*};

macro_rules! task_argument {
    ($type:ty) => {
        $type
    };
    ($type:ty, $own:ident) => {
        &Self::$own
    };
}

macro_rules! task_method {
    ($(#[$doc:meta])* $hook:ident: $kind:ident [$data:tt $callback:tt _] $($rest:tt)*) => {};
    ($(#[$doc:meta])* $hook:ident: core $who:tt $($method:tt)*) => {
        $(#[$doc])* $($method)*
    };
    ($(#[$doc:meta])* $hook:ident: event $who:tt
        fn $name:ident($($arg:ident: $type:ty $(as $own:ident)?),*)) => {
        $(#[$doc])*
        fn $name(&mut self, $($arg: task_argument!($type $(, $own)?),)* cx: &mut Context) -> Result<()> {
            Ok(())
        }
    };
    ($(#[$doc:meta])* $hook:ident: choice $who:tt
        fn $name:ident($($arg:ident: $type:ty),*) -> $output:ty = $default:path) => {
        $(#[$doc])*
        fn $name(&mut self, $($arg: $type,)* cx: &mut Context) -> Result<$output> {
            $default($($arg,)* cx)
        }
    };
}
pub(crate) use {task_argument, task_method};

/// A model and its steps. Mark the `impl` with [`#[fulmen::hooks]`](macro@crate::hooks), and
/// implement the hooks that you need. [The crate's front page](crate) has an example.
#[allow(unused_variables)]
pub trait Task: Module + Implements<role::Task> + Sized {
    /// The batch type of the training loader.
    type Batch: Batch;
    /// The batch type of the validation and test loaders. `#[hooks]` defaults it to `Batch`.
    type EvalBatch: Batch;
    /// The batch type of the prediction loaders. `#[hooks]` defaults it to `EvalBatch`.
    type PredictBatch: Batch;
    /// The return type of `predict_step`. `#[hooks]` defaults it to `Tensor`.
    type Prediction: Batch;

    for_each_hook!(task_method);
}

macro_rules! erased_declaration {
    ($(#[$doc:meta])* $hook:ident: $kind:ident [$data:tt $callback:tt _] $($rest:tt)*) => {};
    ($(#[$doc:meta])* $hook:ident: core $($rest:tt)*) => {};
    ($(#[$doc:meta])* $hook:ident: $kind:ident $who:tt
        fn $name:ident($($arg:ident: $type:ty $(as $own:ident)?),*) $(-> $output:ty = $default:path)?) => {
        $(#[$doc])*
        fn $name(&mut self, $($arg: $type,)* cx: &mut Context) -> Result<output!($($output)?)>;
    };
}

macro_rules! erased_call {
    ($(#[$doc:meta])* $hook:ident: $kind:ident [$data:tt $callback:tt _] $($rest:tt)*) => {};
    ($(#[$doc:meta])* $hook:ident: core $($rest:tt)*) => {};
    ($(#[$doc:meta])* $hook:ident: $kind:ident $who:tt
        fn $name:ident($($arg:ident: $type:ty $(as $own:ident)?),*) $(-> $output:ty = $default:path)?) => {
        fn $name(&mut self, $($arg: $type,)* cx: &mut Context) -> Result<output!($($output)?)> {
            Task::$name(self, $($arg$(.downcast::<T::$own>()?)?,)* cx)
        }
    };
}

macro_rules! output {
    () => {
        ()
    };
    ($output:ty) => {
        $output
    };
}

/// A [`Task`] without its associated types, so that the engine compiles once. Every task is one.
pub trait DynTask: Module + Implements<role::Task> {
    /// The batch type that the step of `stage` expects.
    fn batch_type(&self, stage: Stage) -> BatchType;
    /// [`Task::configure_callbacks`].
    fn configure_callbacks(&self) -> Vec<Box<dyn Callback>>;
    /// [`Task::configure_optimizers`].
    fn configure_optimizers(&self, cx: &Context) -> Result<Optimizers>;
    /// [`Task::training_step`].
    fn training_step(&mut self, batch: &dyn Batch, cx: &mut TrainContext) -> Result<Outcome>;
    /// [`Task::validation_step`].
    fn validation_step(&mut self, batch: &dyn Batch, cx: &mut Context) -> Result<()>;
    /// [`Task::test_step`].
    fn test_step(&mut self, batch: &dyn Batch, cx: &mut Context) -> Result<()>;
    /// [`Task::predict_step`].
    fn predict_step(&mut self, batch: &dyn Batch, cx: &mut Context) -> Result<Box<dyn Batch>>;
    /// Deserializes a [`Task::Prediction`] from the result of its `to_state`.
    fn prediction_from(&self, state: &State) -> Result<Box<dyn Batch>>;
    /// [`Task::state_dict`].
    fn state_dict(&self) -> Result<State>;
    /// [`Task::load_state_dict`].
    fn load_state_dict(&mut self, state: &State) -> Result<()>;

    for_each_hook!(erased_declaration);
}

impl<T: Task> DynTask for T {
    fn batch_type(&self, stage: Stage) -> BatchType {
        match stage {
            Stage::Fit => BatchType::of::<T::Batch>(),
            Stage::Validate | Stage::Test => BatchType::of::<T::EvalBatch>(),
            Stage::Predict => BatchType::of::<T::PredictBatch>(),
        }
    }

    fn configure_callbacks(&self) -> Vec<Box<dyn Callback>> {
        Task::configure_callbacks(self)
    }

    fn configure_optimizers(&self, cx: &Context) -> Result<Optimizers> {
        Task::configure_optimizers(self, cx)
    }

    fn training_step(&mut self, batch: &dyn Batch, cx: &mut TrainContext) -> Result<Outcome> {
        Task::training_step(self, batch.downcast()?, cx)
    }

    fn validation_step(&mut self, batch: &dyn Batch, cx: &mut Context) -> Result<()> {
        Task::validation_step(self, batch.downcast()?, cx)
    }

    fn test_step(&mut self, batch: &dyn Batch, cx: &mut Context) -> Result<()> {
        Task::test_step(self, batch.downcast()?, cx)
    }

    fn predict_step(&mut self, batch: &dyn Batch, cx: &mut Context) -> Result<Box<dyn Batch>> {
        Ok(Box::new(Task::predict_step(self, batch.downcast()?, cx)?))
    }

    fn prediction_from(&self, state: &State) -> Result<Box<dyn Batch>> {
        Ok(Box::new(T::Prediction::from_state(state)?))
    }

    fn state_dict(&self) -> Result<State> {
        Task::state_dict(self)
    }

    fn load_state_dict(&mut self, state: &State) -> Result<()> {
        Task::load_state_dict(self, state)
    }

    for_each_hook!(erased_call);
}
