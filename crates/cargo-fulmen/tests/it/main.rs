//! End-to-end tests of the tool, with the real cargo, pip and compiler and a fake libtorch.
//!
//! The fake reproduces the layout of the Linux wheels.
#![cfg(target_os = "linux")]

mod completions;
mod errors;
mod fake_libtorch;
mod install;
mod new;
mod passthrough;
mod sandbox;
mod setup;
mod versions;
