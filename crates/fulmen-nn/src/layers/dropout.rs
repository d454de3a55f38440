use tch::Tensor;

use crate::failure::OrPanic;
use crate::{Mode, Module, forward};

pub(super) fn check_probability(p: f64) -> f64 {
    assert!((0.0..=1.0).contains(&p), "Dropout: p must be between 0 and 1, but is {p}");
    p
}

/// In training, zeroes each element with probability `p` and scales the rest by `1 / (1 - p)`.
#[derive(Debug, Module)]
#[module(tag = "dropout")]
pub struct Dropout {
    p: f64,
    mode: Mode,
}

#[forward]
impl Dropout {
    /// Creates the layer in training mode.
    ///
    /// # Panics
    /// If `p` is not between 0 and 1.
    pub fn new(p: f64) -> Self {
        Self { p: check_probability(p), mode: Mode::new() }
    }

    /// Returns `p` in training and 0 in evaluation, for an op with built-in dropout, such as
    /// attention.
    pub fn active_p(&self) -> f64 {
        if self.mode.is_training() { self.p } else { 0.0 }
    }

    /// Drops elements of `x`, or returns `x` itself in evaluation.
    pub fn forward(&self, x: &Tensor) -> Tensor {
        match self.active_p() {
            0.0 => x.shallow_clone(),
            p => x.f_dropout(p, true).or_panic(),
        }
    }
}

/// [`Dropout`] of whole channels, in `[batch, channels, ..]` with any further dimensions.
#[derive(Debug, Module)]
#[module(tag = "dropout")]
pub struct Dropout2d {
    p: f64,
    mode: Mode,
}

#[forward]
impl Dropout2d {
    /// Creates the layer in training mode.
    ///
    /// # Panics
    /// If `p` is not between 0 and 1.
    pub fn new(p: f64) -> Self {
        Self { p: check_probability(p), mode: Mode::new() }
    }

    /// Drops channels of `x`, or returns `x` itself in evaluation.
    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.f_feature_dropout(self.p, self.mode.is_training()).or_panic()
    }
}
