//! Stage timing and the training time limit.

use super::CallbackRole;
use super::Interval;
use crate::nn::Module;
use crate::{Callback, Context, Result, Span, Stage};
use fulmen_engine::config_error;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::time::{Duration, Instant};

/// Measures the elapsed time of each stage, and stops training after `duration`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Timer {
    /// The training time limit, cumulative across resumes, such as "12 h" or "00:12:00:00".
    pub duration: Option<Span>,
    /// Stop after the next "step", or at the end of the "epoch".
    pub interval: Interval,
    /// Print the elapsed time when the stage ends.
    pub verbose: bool,
    /// Indexed by `Stage`.
    #[serde(skip)]
    elapsed: [Duration; 4],
    #[serde(skip)]
    start_time: Option<Instant>,
    #[serde(skip)]
    validation_start_time: Option<Instant>,
}

impl Default for Timer {
    fn default() -> Self {
        let (duration, start_time, validation_start_time) = (None, None, None);
        let elapsed = Default::default();
        Self {
            duration,
            interval: Interval::Step,
            verbose: true,
            elapsed,
            start_time,
            validation_start_time,
        }
    }
}

impl Timer {
    /// Creates a timer with no time limit.
    pub fn new() -> Self {
        Self::default()
    }

    /// Stops training at the first step or epoch boundary after `duration`.
    pub fn stop_after(self, duration: Duration, interval: Interval) -> Self {
        Self { duration: Some(duration.into()), interval, ..self }
    }

    /// The time that this process has spent in `stage`. `Stage::Fit` includes validation time.
    pub fn time_elapsed(&self, stage: Stage) -> Duration {
        self.elapsed[stage as usize]
    }
}

#[crate::hooks]
impl Callback for Timer {
    fn role(&self) -> CallbackRole {
        if self.duration.is_some() { CallbackRole::TimeLimit } else { CallbackRole::Other }
    }

    fn setup(&mut self, _: &mut dyn Module, stage: Stage, cx: &mut Context) -> Result<()> {
        self.start_time = Some(Instant::now());
        // The trainer's clock is restored on resume, and its limit can be raised to extend the run.
        match self.duration.filter(|_| stage == Stage::Fit) {
            None => Ok(()),
            Some(Span::Time(limit)) => cx.set_time_limit(limit, self.interval == Interval::Epoch),
            Some(span) => {
                Err(config_error!("Timer: `duration` must be a time such as \"12 h\", got {span}"))
            }
        }
    }

    fn on_validation_start(&mut self, _: &mut dyn Module, cx: &mut Context) -> Result<()> {
        self.validation_start_time = (cx.entry_point() == Stage::Fit).then(Instant::now);
        Ok(())
    }

    fn on_validation_end(&mut self, _: &mut dyn Module, _: &mut Context) -> Result<()> {
        let stage_time = self.validation_start_time.take().map(|start_time| start_time.elapsed());
        self.elapsed[Stage::Validate as usize] += stage_time.unwrap_or_default();
        Ok(())
    }

    fn teardown(&mut self, _: &mut dyn Module, stage: Stage, cx: &mut Context) -> Result<()> {
        let Some(stage_time) = self.start_time.take().map(|start_time| start_time.elapsed()) else {
            return Ok(());
        };
        self.elapsed[stage as usize] += stage_time;
        if self.verbose {
            let validation_suffix = match self.time_elapsed(Stage::Validate) {
                time if stage != Stage::Fit || time.is_zero() => String::new(),
                time => format!(", of which validation took {time:.1?}"),
            };
            cx.print(&format!("`{stage}` took {stage_time:.1?}{validation_suffix}."));
        }
        Ok(())
    }
}
