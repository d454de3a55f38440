//! Trains and evaluates the model. `--help` lists the commands and options.

mod data;
mod model;
#[cfg(test)]
mod tests;

use std::process::ExitCode;

use fulmen::Cli;

/// Registers the models and data modules that `class_path` can select in a config.
pub fn cli() -> Cli {
    Cli::new().model::<model::Classifier>().data::<data::Spirals>().default_epochs(20)
}

fn main() -> ExitCode {
    cli().run()
}
