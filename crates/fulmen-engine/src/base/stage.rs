//! The four stages.

use serde::{Deserialize, Serialize};
use std::fmt;

/// One of the trainer's four entry points, or the kind of batch that is running.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    /// Training, with its validation.
    Fit,
    /// Validation.
    Validate,
    /// Testing.
    Test,
    /// Prediction.
    Predict,
}

impl Stage {
    pub(crate) const ALL: [Self; 4] = [Self::Fit, Self::Validate, Self::Test, Self::Predict];

    /// Names the stage's loaders in messages and in checkpoint keys.
    pub(crate) fn loader_kind(self) -> &'static str {
        ["training", "validation", "test", "prediction"][self as usize]
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(["fit", "validate", "test", "predict"][*self as usize])
    }
}
