//! Throughput and memory monitors.
//!
//! These values are nondeterministic, so they are sent directly to the loggers and excluded from
//! the run's metrics and checkpoints.

use crate::data::Batch;
use crate::nn::Module;
use crate::{Callback, Context, Outcome, Result, Stage, memory};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::time::Instant;

/// Whether the current batch completed an optimizer step at which metrics are logged.
fn ends_logged_step(step_at_start: u64, cx: &Context) -> bool {
    cx.global_step() != step_at_start
        && cx.global_step().is_multiple_of(cx.options().log_every_n_steps)
}

/// Logs `system/samples_per_sec` and `system/batches_per_sec` at each logged step: the training
/// throughput since the previous logged step, including data loading and excluding validation. With
/// multiple ranks, it is the throughput of rank 0 multiplied by the world size.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ThroughputMonitor {
    #[serde(skip)]
    window: MeasurementWindow,
    #[serde(skip)]
    step_at_start: u64,
}

#[derive(Clone, Debug, Default)]
struct MeasurementWindow {
    sample_count: f64,
    batch_count: f64,
    seconds: f64,
    /// The end of the time accumulated in `seconds`. `None` while timing is paused for validation.
    last_timestamp: Option<Instant>,
}

impl ThroughputMonitor {
    /// Creates a throughput monitor.
    pub fn new() -> Self {
        Self::default()
    }
}

#[crate::hooks]
impl Callback for ThroughputMonitor {
    fn setup(&mut self, _: &mut dyn Module, _: Stage, _: &mut Context) -> Result<()> {
        self.window = MeasurementWindow::default();
        Ok(())
    }

    fn on_train_batch_start(
        &mut self,
        _: &mut dyn Module,
        _: &dyn Batch,
        cx: &mut Context,
    ) -> Result<()> {
        self.window.last_timestamp.get_or_insert_with(Instant::now);
        self.step_at_start = cx.global_step();
        Ok(())
    }

    fn on_train_batch_end(
        &mut self,
        _: &mut dyn Module,
        _: &Outcome,
        _: &dyn Batch,
        cx: &mut Context,
    ) -> Result<()> {
        let (window, now) = (&mut self.window, Instant::now());
        window.seconds += (now - window.last_timestamp.replace(now).unwrap_or(now)).as_secs_f64();
        window.sample_count += cx.batch_size().unwrap_or(1) as f64;
        window.batch_count += 1.0;
        if !ends_logged_step(self.step_at_start, cx) {
            return Ok(());
        }
        let completed = std::mem::replace(
            window,
            MeasurementWindow { last_timestamp: Some(now), ..MeasurementWindow::default() },
        );
        let throughput_scale = cx.world_size() as f64 / completed.seconds;
        cx.log_system_metrics(&[
            ("samples_per_sec", completed.sample_count * throughput_scale),
            ("batches_per_sec", completed.batch_count * throughput_scale),
        ])
    }

    fn on_validation_start(&mut self, _: &mut dyn Module, _: &mut Context) -> Result<()> {
        self.window.last_timestamp = None;
        Ok(())
    }
}

/// Logs the process's current and peak resident memory at each logged step, as `system/memory_mib`
/// and `system/peak_memory_mib`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct DeviceStatsMonitor {
    #[serde(skip)]
    step_at_start: u64,
}

impl DeviceStatsMonitor {
    /// Creates a host memory monitor.
    pub fn new() -> Self {
        Self::default()
    }
}

#[crate::hooks]
impl Callback for DeviceStatsMonitor {
    fn on_train_batch_start(
        &mut self,
        _: &mut dyn Module,
        _: &dyn Batch,
        cx: &mut Context,
    ) -> Result<()> {
        self.step_at_start = cx.global_step();
        Ok(())
    }

    fn on_train_batch_end(
        &mut self,
        _: &mut dyn Module,
        _: &Outcome,
        _: &dyn Batch,
        cx: &mut Context,
    ) -> Result<()> {
        if !ends_logged_step(self.step_at_start, cx) {
            return Ok(());
        }
        let to_mebibytes = |bytes: Option<u64>| bytes.map_or(f64::NAN, memory::to_mebibytes);
        cx.log_system_metrics(&[
            ("memory_mib", to_mebibytes(memory::read_resident_bytes())),
            ("peak_memory_mib", to_mebibytes(memory::read_peak_bytes())),
        ])
    }
}
