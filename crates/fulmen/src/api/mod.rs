//! The public types and traits that refer to each other, and the libtorch backend that connects
//! them to the engine. The public modules re-export them.

/// Defines methods that call the engine's method of the same name on `self.0`.
macro_rules! delegate {
    () => {};
    ($(#[$doc:meta])* fn $name:ident(&self $(, $arg:ident: $type:ty)*) $(-> $output:ty)?; $($rest:tt)*) => {
        $(#[$doc])*
        pub fn $name(&self $(, $arg: $type)*) $(-> $output)? { self.0.$name($($arg),*) }
        delegate! { $($rest)* }
    };
    ($(#[$doc:meta])* fn $name:ident(&mut self $(, $arg:ident: $type:ty)*) $(-> $output:ty)?; $($rest:tt)*) => {
        $(#[$doc])*
        pub fn $name(&mut self $(, $arg: $type)*) $(-> $output)? { self.0.$name($($arg),*) }
        delegate! { $($rest)* }
    };
}

mod artifact;
pub(crate) mod backend;
mod batch;
mod callback;
mod context;
mod data_module;
pub mod defaults;
pub(crate) mod hooks;
mod loader;
mod logger;
mod logging;
mod optimizers;
mod reducer;
mod run;
mod step;
mod strategy;
mod task;

pub use artifact::{Artifact, Histogram, Image};
pub use batch::{Batch, BatchType, Collate, NoBatch};
pub use callback::Callback;
pub use context::Context;
pub(crate) use context::EngineContext;
pub use data_module::DataModule;
pub use loader::{Loader, Loaders};
pub use logger::{LogTarget, Logger};
pub use logging::{Log, LogValue};
pub use optimizers::{Optimizers, Schedule};
pub use run::{Run, TaskKey};
pub use step::{Backward, Loss, Outcome, TrainContext};
pub use strategy::Strategy;
pub use task::{DynTask, Task};

pub(crate) use reducer::Reducer;
pub(crate) use strategy::SingleDevice;

/// The weights and the state of a run at one step. [`fulmen_engine::checkpoint::Checkpoint`]
/// documents its fields and methods.
///
/// ```no_run
/// # fn load(model: &mut impl fulmen::Task) -> fulmen::Result<()> {
/// let checkpoint = fulmen::Checkpoint::read("runs/version_0/checkpoints/best.safetensors")?;
/// println!("from step {}", checkpoint.global_step()?);
/// checkpoint.load_into(model)?;
/// # Ok(()) }
/// ```
pub type Checkpoint = fulmen_engine::checkpoint::Checkpoint<backend::Torch>;
