//! The loggers that `trainer.logger` can name.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Cli, FromConfig};
use crate::loggers::{CsvLogger, TensorBoardLogger};
use crate::{Result, console};

/// Writes to the run directory, which `run_dir` or `trainer.default_root_dir` sets.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct FileLoggerConfig {
    /// Has no effect.
    save_dir: Option<String>,
    /// Has no effect.
    name: Option<String>,
}

impl FileLoggerConfig {
    fn build_logger<L: FromConfig + Default>(&self) -> Result<L> {
        if self.save_dir.is_some() || self.name.is_some() {
            console::print_line(&format!(
                "{} ignores `save_dir` and `name`: it writes to the run directory, which --run_dir sets.",
                L::name()
            ));
        }
        Ok(L::default())
    }
}

impl FromConfig for CsvLogger {
    type Config = FileLoggerConfig;

    fn name() -> &'static str {
        "CSVLogger"
    }

    fn from_config(config: FileLoggerConfig) -> Result<Self> {
        config.build_logger()
    }
}

impl FromConfig for TensorBoardLogger {
    type Config = FileLoggerConfig;

    fn from_config(config: FileLoggerConfig) -> Result<Self> {
        config.build_logger()
    }
}

impl Cli {
    pub(super) fn with_builtin_loggers(self) -> Self {
        let cli = self.logger::<CsvLogger>().logger::<TensorBoardLogger>();
        #[cfg(feature = "mlflow")]
        let cli = cli.logger::<crate::loggers::MLFlowLogger>();
        cli
    }
}
