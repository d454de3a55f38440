//! Built-in callbacks, which are independent of the task.

mod accumulation;
mod averaging;
mod early_stopping;
mod file_name;
mod finetuning;
mod lambda;
mod lr_monitor;
mod measurements;
mod model_checkpoint;
mod model_summary;
mod monitor;
mod prediction_writer;
mod progress_bar;
mod timer;

pub use accumulation::GradientAccumulationScheduler;
pub use averaging::{EMAWeightAveraging, StochasticWeightAveraging, WeightAveraging};
pub use early_stopping::EarlyStopping;
pub use finetuning::BackboneFinetuning;
pub use lambda::LambdaCallback;
pub use lr_monitor::{Interval, LearningRateMonitor};
pub use measurements::{DeviceStatsMonitor, ThroughputMonitor};
pub use model_checkpoint::ModelCheckpoint;
pub use model_summary::ModelSummary;
pub use monitor::Mode;
pub use prediction_writer::PredictionWriter;
pub use progress_bar::ProgressBar;
pub use timer::Timer;

pub use crate::api::Callback;
pub use fulmen_engine::api::CallbackRole;
