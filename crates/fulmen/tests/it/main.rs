//! Tests of the public API. They share one binary, because each links libtorch.

#[macro_use]
mod support;

mod callbacks;
mod checkpoints;
mod checks;
mod compile_errors;
mod data;
mod examples;
mod faults;
mod file_ownership;
mod final_validation;
mod guarantees;
mod hook_order;
mod hooks;
mod isolation;
mod kept;
mod logging;
mod loops;
#[cfg(feature = "mlflow")]
mod mlflow;
mod monitoring;
mod precision;
mod probes;
mod ranks;
mod reports;
mod resume;
mod scores;
mod stored_runs;
mod strategies;
mod tuner;
mod updates;
