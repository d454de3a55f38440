//! Reduces logged values over batches and ranks.

mod accumulator;
mod classification;
mod deferred;
mod regression;
mod score;
mod store;

pub use accumulator::{Metrics, Reduce};
pub use classification::{Average, ClassMeasure, ConfusionMatrix};
pub use deferred::LoggedValue;
pub use regression::ErrorMeasure;
pub use score::Score;

pub(crate) use accumulator::RankMetrics;
pub(crate) use deferred::{DeferredRead, DeferredReads, StepPosition};
pub(crate) use store::{Entry, MetricStore, Period};
