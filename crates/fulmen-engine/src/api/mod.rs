//! [`Context`], which every hook receives, and the traits that refer to it.

mod adapter;
mod checkpoints;
mod context;
mod loggers;
mod logging;
mod monitor;
mod optimizers;
mod position;

pub use adapter::{
    Adapter, Arguments, Callback, CallbackRole, HookObserver, Loader, Loss, NamedLoaders, Pass,
    StepOutcome, StepResult, Target,
};
pub use context::{Context, DataMetadata};
pub use loggers::{LogPosition, LogTarget, Logger, SYSTEM_METRIC_PREFIX};
pub use logging::LogOptions;
pub use optimizers::{Optimizers, Schedule};

pub(crate) use context::RngScope;
pub(crate) use optimizers::ParameterId;
pub(crate) use position::EvaluationPosition;
