//! The running moments of regression metrics.

use serde::{Deserialize, Serialize};

/// A metric of regression errors.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum ErrorMeasure {
    /// The mean absolute error.
    Mae,
    /// The mean squared error.
    Mse,
    /// The root mean squared error.
    Rmse,
    /// The coefficient of determination.
    R2,
}

/// The summed errors of one output, and the mean and summed squared deviation of its targets.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Moments {
    count: f64,
    #[serde(rename = "absolute")]
    absolute_error: f64,
    #[serde(rename = "squared")]
    squared_error: f64,
    mean: f64,
    #[serde(rename = "spread")]
    squared_deviation: f64,
}

impl Moments {
    pub fn new(prediction: f64, target: f64) -> Self {
        let error = prediction - target;
        let (absolute_error, squared_error) = (error.abs(), error * error);
        Self { count: 1.0, absolute_error, squared_error, mean: target, squared_deviation: 0.0 }
    }

    /// Chan's update. Plain sums of squares would cancel for large targets with a small variance.
    pub fn merge(&mut self, other: Self) {
        let (count, delta) = (self.count + other.count, other.mean - self.mean);
        let fraction = other.count / count.max(1.0);
        let correction = delta * delta * self.count * fraction;
        *self = Self {
            count,
            absolute_error: self.absolute_error + other.absolute_error,
            squared_error: self.squared_error + other.squared_error,
            mean: self.mean + delta * fraction,
            squared_deviation: self.squared_deviation + other.squared_deviation + correction,
        };
    }

    pub fn compute_measure(&self, measure: ErrorMeasure) -> f64 {
        match measure {
            ErrorMeasure::Mae => self.absolute_error / self.count,
            ErrorMeasure::Mse => self.squared_error / self.count,
            ErrorMeasure::Rmse => (self.squared_error / self.count).sqrt(),
            ErrorMeasure::R2 if self.count < 2.0 || self.squared_error.is_nan() => f64::NAN,
            ErrorMeasure::R2 if self.squared_deviation == 0.0 => {
                f64::from(self.squared_error == 0.0)
            }
            ErrorMeasure::R2 => 1.0 - self.squared_error / self.squared_deviation,
        }
    }
}
