//! The destinations of metrics, images and tables.

mod csv;
pub(crate) mod hyperparameters;
#[cfg(feature = "mlflow")]
mod mlflow;
mod tensorboard;

pub use self::csv::CsvLogger;
pub(crate) use self::csv::{MetricsReader, escape_formula};
pub use crate::api::{Artifact, Histogram, Image, LogTarget, Logger};
pub use fulmen_engine::api::LogPosition;
#[cfg(feature = "mlflow")]
pub use mlflow::MLFlowLogger;
pub use tensorboard::TensorBoardLogger;

pub(crate) use fulmen_engine::api::SYSTEM_METRIC_PREFIX;

/// The subdirectory of a run in which the MLflow logger keeps its journal.
pub(crate) const TRACKER_DIRECTORY: &str = "mlflow";
