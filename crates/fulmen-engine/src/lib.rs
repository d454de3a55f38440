//! The training engine of fulmen: options, hooks, loops, gradient accumulation, metric reduction,
//! checkpoints and agreement between ranks. It links no tensor library.
//!
//! Programs use the `fulmen` crate. A front end implements [`backend::Backend`], [`api::Adapter`]
//! and [`optimization::TrainingAdapter`] for its tensor library, and runs a [`trainer::Session`].
//! The engine never exits the process, installs a signal handler or starts a rank.

// A module imports only modules that are declared before it.
pub mod base;

pub mod hooks;

pub mod options;

pub mod backend;

pub mod metrics;

pub mod checkpoint;

pub mod distributed;

pub mod api;

pub mod dispatch;

pub mod optimization;

pub mod run;

pub mod trainer;
