//! `cx.log` and the other methods of [`Context`] for metrics and artifacts.

use super::backend::Torch;
use super::{Artifact, Context, Histogram, Image, Logger};
use crate::{Device, Metrics, Reduce, Result, Tensor};
use anyhow::{Context as _, bail, ensure};
use fulmen_engine::api::LogOptions;
use fulmen_engine::metrics::{ConfusionMatrix, LoggedValue, Score};
use std::any::Any;
use std::borrow::Cow;

/// A number, a tensor with one element, or a metric's [`Score`].
pub struct LogValue(Result<LoggedValue<Torch>>);

impl From<&Tensor> for LogValue {
    fn from(tensor: &Tensor) -> Self {
        let convert = || match tensor.device() {
            Device::Cpu => fulmen_sys::ops::item(tensor).map(LoggedValue::Scalar),
            // A read would synchronize, and the tensor may be modified in place later.
            _ => {
                ensure!(tensor.numel() == 1);
                Ok(LoggedValue::OnDevice(tensor.f_detach()?.f_reshape([1])?.copy()))
            }
        };
        Self(convert().with_context(|| {
            let shape = tensor.size();
            format!("it has shape {shape:?}, not one element: reduce it, for example with `mean`")
        }))
    }
}

impl From<Tensor> for LogValue {
    fn from(tensor: Tensor) -> Self {
        Self::from(&tensor)
    }
}

impl From<Score> for LogValue {
    fn from(score: Score) -> Self {
        Self(Ok(LoggedValue::Score(Box::new(score))))
    }
}

macro_rules! impl_from_numbers {
    ($($type:ty),*) => {$(
        impl From<$type> for LogValue {
            fn from(value: $type) -> Self {
                Self(Ok(LoggedValue::Scalar(value as f64)))
            }
        }
    )*};
}
impl_from_numbers!(f64, f32, i64, i32, u64, u32, usize);

/// The options of one [`Context::log`] call, which takes effect when this is dropped.
pub struct Log<'a> {
    cx: &'a mut Context,
    name: &'a str,
    value: Option<LogValue>,
    options: LogOptions,
}

impl Log<'_> {
    /// Reports the value for each step. This is the default for a number in a training batch.
    pub fn on_step(&mut self, on_step: bool) -> &mut Self {
        self.options.on_step = Some(on_step);
        self
    }

    /// Reports the value reduced over the epoch. This is the default in evaluation, and in training
    /// if `on_step` is false. If both are true, the names end in `_step` and `_epoch`.
    pub fn on_epoch(&mut self, on_epoch: bool) -> &mut Self {
        self.options.on_epoch = Some(on_epoch);
        self
    }

    /// Shows the value on the progress bar.
    pub fn prog_bar(&mut self, prog_bar: bool) -> &mut Self {
        self.options.prog_bar = prog_bar;
        self
    }

    /// Sets the reduction over batches and ranks. The default is the weighted mean.
    pub fn reduce(&mut self, reduce: Reduce) -> &mut Self {
        self.options.reduce = reduce;
        self
    }

    /// Sets the value's weight in a mean, such as a token count. The default is the batch size.
    pub fn weight(&mut self, weight: f64) -> &mut Self {
        self.options.weight = Some(weight);
        self
    }
}

impl Drop for Log<'_> {
    fn drop(&mut self) {
        if let Some(LogValue(value)) = self.value.take() {
            self.cx.0.log(self.name, value, self.options);
        }
    }
}

/// # Metrics and artifacts
impl Context {
    /// Logs a number. Values from batches are weighted by batch size and summed in `f64`. An invalid
    /// value, such as a tensor with many elements, fails the hook when it returns. For F1, AUROC and
    /// other metrics that are not a mean over batches, log a score from [`metrics`](crate::metrics).
    ///
    /// ```
    /// # fn step(cx: &mut fulmen::Context, loss: &fulmen::Tensor) {
    /// cx.log("train_loss", loss);
    /// cx.log("worst_loss", loss).on_step(false).reduce(fulmen::Reduce::Max);
    /// # }
    /// ```
    pub fn log<'a>(&'a mut self, name: &'a str, value: impl Into<LogValue>) -> Log<'a> {
        Log { cx: self, name, value: Some(value.into()), options: LogOptions::default() }
    }

    /// Logs the distribution of a tensor's elements.
    pub fn log_histogram(&mut self, name: &str, values: &Tensor) -> Result<()> {
        self.log_artifact(name, Artifact::Histogram(Histogram::of(values)?))
    }

    /// Logs an image: see [`Image::from_tensor`].
    pub fn log_image(&mut self, name: &str, image: &Tensor) -> Result<()> {
        self.log_artifact(name, Artifact::Image(Image::from_tensor(image)?))
    }

    /// Logs a text.
    pub fn log_text(&mut self, name: &str, text: impl Into<String>) -> Result<()> {
        self.log_artifact(name, Artifact::Text(text.into()))
    }

    /// Logs a table.
    pub fn log_table(
        &mut self,
        name: &str,
        columns: &[&str],
        rows: Vec<Vec<String>>,
    ) -> Result<()> {
        if let Some(index) = rows.iter().position(|row| row.len() != columns.len()) {
            bail!(
                "row {index} of `{name}` needs {} cells, got {}",
                columns.len(),
                rows[index].len()
            );
        }
        let columns = columns.iter().map(|column| column.to_string()).collect();
        self.log_artifact(name, Artifact::Table { columns, rows })
    }

    /// The run's logger of type `L`, for features that only it has.
    pub fn logger<L: Logger>(&mut self) -> Option<&mut L> {
        let mut loggers = self.0.loggers_mut().iter_mut();
        loggers.find_map(|logger| (&mut **logger as &mut dyn Any).downcast_mut())
    }

    /// The metrics that are marked with [`Log::prog_bar`], or the first few if none is. It never
    /// synchronizes with the device.
    pub fn progress_bar_metrics(&self) -> impl Iterator<Item = (&str, f64)> {
        self.0.progress_bar_metrics()
    }

    delegate! {
        /// Sends an artifact to the loggers at once.
        fn log_artifact(&mut self, name: &str, artifact: Artifact) -> Result<()>;
        /// Sends hardware measurements to the loggers at once, under `system/`. They differ between
        /// equal runs, so they are not part of the run's metrics or checkpoints.
        fn log_system_metrics(&mut self, values: &[(&str, f64)]) -> Result<()>;
        /// The latest value of each metric in this scope. On a GPU, this waits for the latest step.
        fn metrics(&self) -> Cow<'_, Metrics>;
        /// The latest value of a metric, or an error that lists the logged names.
        fn metric(&self, name: &str) -> Result<f64>;
        /// Whether `name` has a value, or will have one at the end of the epoch.
        fn has_metric(&self, name: &str) -> bool;
        /// For `on_train_batch_end`, `on_validation_end` and `on_train_epoch_end`: the value of
        /// `name` if this step, validation or epoch has produced it, so that a callback receives
        /// each value once. A name that can no longer be logged is an error.
        fn monitored_value(&self, name: &str) -> Result<Option<f64>>;
        /// The values that the running evaluation has reported.
        fn evaluation_metrics(&self) -> Option<&Metrics>;
        /// The latest [confusion matrix](crate::metrics::confusion_matrix) that was logged as `name`.
        fn confusion_matrix(&self, name: &str) -> Option<&ConfusionMatrix>;
    }
}
