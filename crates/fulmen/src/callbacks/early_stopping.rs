//! Early stopping on a monitored metric.

use super::monitor::{self, Mode};
use crate::nn::{Module, State};
use crate::{Callback, Context, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Stops training when a metric has not improved for `patience` consecutive checks. The metric is
/// checked after each validation or, if it is logged during training, after each epoch.
///
/// ```
/// use fulmen::prelude::*;
/// let trainer = Trainer::new().callback(EarlyStopping::new("val_loss").patience(5));
/// ```
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct EarlyStopping {
    /// The metric to monitor.
    pub monitor: String,
    /// Whether the metric is minimized or maximized. If unset, inferred from `monitor`.
    #[serde(skip)]
    pub mode: Mode,
    /// Minimize ("min") or maximize ("max") the metric. By default, inferred from `monitor`.
    #[serde(rename = "mode")]
    configured_mode: Option<Mode>,
    /// The number of consecutive checks without improvement after which training stops.
    pub patience: u64,
    /// The threshold that a change must exceed to count as an improvement.
    pub min_delta: f64,
    /// Stop when the metric is NaN or infinite.
    pub check_finite: bool,
    /// Stop as soon as the metric is better than this threshold.
    pub stopping_threshold: Option<f64>,
    /// Stop as soon as the metric is worse than this threshold.
    pub divergence_threshold: Option<f64>,
    /// Fail if the monitored metric is not logged.
    pub strict: bool,
    /// Print a message when the metric improves.
    pub verbose: bool,
    #[serde(skip)]
    best_score: Option<f64>,
    #[serde(skip)]
    wait_count: u64,
}

impl Default for EarlyStopping {
    fn default() -> Self {
        Self::new("val_loss")
    }
}

impl EarlyStopping {
    /// Creates a callback that monitors the metric `monitor` with a `patience` of 3.
    pub fn new(monitor: impl Into<String>) -> Self {
        Self {
            monitor: monitor.into(),
            mode: Mode::Min,
            configured_mode: None,
            patience: 3,
            min_delta: 0.0,
            check_finite: true,
            stopping_threshold: None,
            divergence_threshold: None,
            strict: true,
            verbose: false,
            best_score: None,
            wait_count: 0,
        }
    }

    /// Sets [`mode`](Self#structfield.mode).
    pub fn mode(self, mode: Mode) -> Self {
        Self { mode, configured_mode: Some(mode), ..self }
    }

    /// Sets [`patience`](Self#structfield.patience).
    pub fn patience(self, patience: u64) -> Self {
        Self { patience, ..self }
    }

    /// Sets [`min_delta`](Self#structfield.min_delta).
    pub fn min_delta(self, min_delta: f64) -> Self {
        Self { min_delta, ..self }
    }

    fn check_metric(&mut self, value: Result<Option<f64>>, cx: &mut Context) -> Result<()> {
        let value = match value {
            Ok(Some(value)) => value,
            Ok(None) => return Ok(()),
            Err(error) if self.strict => return Err(error),
            Err(error) => {
                cx.notice(format!(
                    "EarlyStopping skipped its check of `{}`: {error:#}",
                    self.monitor
                ));
                return Ok(());
            }
        };
        let mode = self.resolve_mode()?;
        let best_cost =
            self.best_score.map_or(f64::INFINITY, |best_score| mode.to_cost(best_score));
        if mode.to_cost(value) + self.min_delta.abs() < best_cost {
            (self.best_score, self.wait_count) = (Some(value), 0);
            if self.verbose {
                cx.print(&format!("`{}` improved to {value}.", self.monitor));
            }
        } else {
            self.wait_count += 1;
        }
        if let Some(reason) = self.find_stop_reason(value, mode) {
            cx.request_stop(reason);
        }
        Ok(())
    }

    fn resolve_mode(&self) -> Result<Mode> {
        self.mode.resolve(self.configured_mode, &self.monitor)
    }

    /// `value` is the latest metric value, which is already included in `wait_count`.
    fn find_stop_reason(&self, value: f64, mode: Mode) -> Option<String> {
        let (name, to_cost) = (&self.monitor, |value| mode.to_cost(value));
        if self.check_finite && !value.is_finite() {
            Some(format!("`{name}` is {value}"))
        } else if let Some(threshold) =
            self.stopping_threshold.filter(|threshold| to_cost(value) < to_cost(*threshold))
        {
            Some(format!("`{name}` is {value}, which is better than {threshold}"))
        } else if let Some(threshold) =
            self.divergence_threshold.filter(|threshold| to_cost(value) > to_cost(*threshold))
        {
            Some(format!("`{name}` is {value}, which is worse than {threshold}"))
        } else {
            (self.wait_count >= self.patience.max(1))
                .then(|| format!("`{name}` did not improve in its last {} values", self.wait_count))
        }
    }
}

#[crate::hooks]
impl Callback for EarlyStopping {
    fn state_key(&self) -> String {
        format!("EarlyStopping({}, {:?})", self.monitor, self.resolve_mode().unwrap_or_default())
    }

    fn observes_metrics(&self) -> bool {
        true
    }

    fn confirms_stop(&self, cx: &Context) -> bool {
        match (cx.metric(&self.monitor), self.resolve_mode()) {
            (Ok(value), Ok(mode)) => self.find_stop_reason(value, mode).is_some(),
            _ => true,
        }
    }

    fn on_validation_end(&mut self, _: &mut dyn Module, cx: &mut Context) -> Result<()> {
        if cx.is_sanity_check() && cx.has_metric(&self.monitor) {
            self.resolve_mode()?;
        }
        if monitor::is_training(cx) {
            self.check_metric(cx.monitored_value(&self.monitor), cx)
        } else {
            Ok(())
        }
    }

    fn on_train_epoch_end(&mut self, _: &mut dyn Module, cx: &mut Context) -> Result<()> {
        self.check_metric(cx.monitored_value(&self.monitor), cx)
    }

    fn state_dict(&self) -> Result<State> {
        let mut state = State::new();
        state.put("best", &self.best_score)?;
        state.put("wait", &self.wait_count)?;
        state.put("min_delta", &self.min_delta)?;
        Ok(state)
    }

    fn load_state_dict(&mut self, state: &State) -> Result<()> {
        (self.best_score, self.wait_count) = (state.get("best")?, state.get("wait")?);
        // Values that did not exceed a larger stored `min_delta` may be improvements under the
        // current one.
        if state.get::<f64>("min_delta").is_ok_and(|stored| stored.abs() > self.min_delta.abs()) {
            self.wait_count = 0;
        }
        Ok(())
    }
}
