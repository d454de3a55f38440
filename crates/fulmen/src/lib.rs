//! A training framework on libtorch. You write a model and its steps; fulmen manages the loops,
//! hooks, devices, logging and checkpoints, and a killed run resumes bit-exactly.
//!
//! ```
//! use fulmen::prelude::*;
//!
//! #[derive(Module)]
//! struct Classifier {
//!     hidden: nn::Linear,
//!     head: nn::Linear,
//! }
//!
//! #[fulmen::forward]
//! impl Classifier {
//!     fn forward(&self, x: &Tensor) -> Tensor {
//!         self.head.forward(&self.hidden.forward(x).relu())
//!     }
//! }
//!
//! #[fulmen::hooks]
//! impl Task for Classifier {
//!     type Batch = (Tensor, Tensor);
//!
//!     fn training_step(&mut self, (x, y): &Self::Batch, cx: &mut TrainContext) -> Result<Outcome> {
//!         let loss = nn::functional::cross_entropy(&self.forward(x), y);
//!         cx.log("train_loss", &loss);
//!         Ok(loss.into())
//!     }
//!
//!     fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
//!         Ok(Adam::new(self.parameters(), 1e-2).into())
//!     }
//! }
//!
//! fulmen::seed_everything(1);
//! let x = Tensor::randn([512, 8], (Kind::Float, Device::Cpu));
//! let y = x.argmax(1, false);
//! let loader = DataLoader::new(TensorDataset::new((x, y))?, 32).shuffle(true);
//! let mut model = Classifier { hidden: nn::Linear::new(8, 64), head: nn::Linear::new(64, 8) };
//! # let runs = tempfile::tempdir()?; std::env::set_current_dir(&runs)?;
//! let report = Trainer::new().max_epochs(10).fit(&mut model, loader)?;
//! assert!(report.metrics["train_loss"] < 0.5);
//! # Result::<()>::Ok(())
//! ```

// Makes the `::fulmen` paths that the macros generate resolve inside this crate.
extern crate self as fulmen;

mod absolute_path;
mod api;
pub mod callbacks;
pub mod cli;
mod console;
pub mod data;
pub mod distributed;
pub mod hooks;
pub mod loggers;
pub mod loops;
mod memory;
pub mod metrics;
mod model;
mod panics;
mod prediction_table;
pub mod pretrained;
pub mod probes;
mod process_group;
pub mod reports;
mod seed;
mod signals;
pub mod testing;
#[cfg(any(feature = "hub", feature = "mlflow"))]
mod tls;
mod trainer;
pub mod tuner;

use fulmen_engine::base::files;

pub use anyhow::{Error, Result, anyhow, bail, ensure};
pub use api::{
    Backward, Callback, Checkpoint, Context, DataModule, DynTask, Log, LogValue, Loss, Optimizers,
    Outcome, Run, Schedule, Strategy, Task, TaskKey, TrainContext,
};
pub use cli::Cli;
pub use data::Data;
#[doc(hidden)]
pub use fulmen_engine::__hook_table;
pub use fulmen_engine::backend::Reduction;
pub use fulmen_engine::base::seed::Rng;
pub use fulmen_engine::base::{Clock, ConfigError, Interrupted, Span, Stage, exit_status};
pub use fulmen_engine::checkpoint::{SaveRequest, StopReason, TrainingPhase};
pub use fulmen_engine::hooks::Hook;
pub use fulmen_engine::metrics::{Metrics, Reduce};
pub use fulmen_engine::options::{
    Accelerator, Accumulation, ClipAlgorithm, OnSignal, Precision, TrainerOptions,
};
pub use fulmen_engine::run::{Restart, RunConfig};
pub use fulmen_macros::{Batch, Module, forward, hooks};
pub use fulmen_nn as nn;
pub use fulmen_nn::State;
pub use model::{Build, DynModel, Lazy, Model};
pub use seed::seed_everything;
pub use tch::{Device, Kind, Tensor};
pub use trainer::{Loop, Predictions, Report, Trainer};
pub use {rand, tch};

/// The most commonly used types, traits and macros.
pub mod prelude {
    pub use crate::callbacks::{EarlyStopping, Mode, ModelCheckpoint};
    pub use crate::data::{Batch, DataInfo, DataLoader, Dataset, Loaders, Sample, TensorDataset};
    pub use crate::nn::optim::{Adam, AdamW, Optimizer, Sgd};
    pub use crate::nn::{self, Module, ModuleExt};
    pub use crate::{
        Batch, Build, Callback, Cli, Context, DataModule, Device, Kind, Lazy, Loss, Optimizers,
        Outcome, Reduce, Restart, Result, Run, Schedule, Span, Stage, State, Task, TaskKey, Tensor,
        TrainContext, Trainer,
    };
    pub use anyhow::Context as _;
    pub use rand::RngExt as _;
}

#[doc(hidden)]
pub mod __private {
    pub use fulmen_macros::implement_hooks;
}

/// Runs the Rust code blocks of the README and `docs/` as doctests.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../../README.md")]
    struct Readme;
    #[doc = include_str!("../../../docs/callbacks.md")]
    struct Callbacks;
    #[doc = include_str!("../../../docs/command-line.md")]
    struct CommandLine;
    #[doc = include_str!("../../../docs/data.md")]
    struct Data;
    #[doc = include_str!("../../../docs/distributed.md")]
    struct Distributed;
    #[doc = include_str!("../../../docs/first-model.md")]
    struct FirstModel;
    #[doc = include_str!("../../../docs/hooks.md")]
    struct Hooks;
    #[doc = include_str!("../../../docs/layers.md")]
    struct Layers;
    #[doc = include_str!("../../../docs/logging.md")]
    struct Logging;
    #[doc = include_str!("../../../docs/loops.md")]
    struct Loops;
    #[doc = include_str!("../../../docs/metrics.md")]
    struct Metrics;
    #[doc = include_str!("../../../docs/modules.md")]
    struct Modules;
    #[doc = include_str!("../../../docs/optimizers.md")]
    struct Optimizers;
    #[cfg(feature = "parquet")]
    #[doc = include_str!("../../../docs/parquet.md")]
    struct Parquet;
    #[cfg(feature = "tokenizers")]
    #[doc = include_str!("../../../docs/pretrained.md")]
    struct Pretrained;
    #[doc = include_str!("../../../docs/probes.md")]
    struct Probes;
    #[doc = include_str!("../../../docs/tensors.md")]
    struct Tensors;
}
