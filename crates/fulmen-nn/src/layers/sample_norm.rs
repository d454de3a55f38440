//! Per-sample normalisation layers, which have no running statistics.

use tch::Tensor;

use crate::failure::OrPanic;
use crate::{Module, Param, forward, init};

/// Normalises each group of channels, then scales and shifts each channel. With a group for each
/// channel it is PyTorch's `InstanceNorm` with `affine=True`.
#[derive(Debug, Module)]
#[module(tag = "norm")]
pub struct GroupNorm {
    /// The scale, initialised to 1.
    pub weight: Param,
    /// The shift, initialised to 0.
    pub bias: Param,
    groups: i64,
    eps: f64,
}

#[forward]
impl GroupNorm {
    /// Creates the layer for `channels` channels in `groups` groups.
    ///
    /// # Panics
    /// If `groups` does not divide `channels`.
    pub fn new(groups: i64, channels: i64) -> Self {
        assert!(
            groups > 0 && channels % groups == 0,
            "GroupNorm: `groups` ({groups}) must divide `channels` ({channels})"
        );
        let [weight, bias] = [1.0, 0.0].map(|value| init::constant(&[channels], value));
        Self { weight, bias, groups, eps: 1e-5 }
    }

    /// Sets the epsilon that is added to the variance. Default: 1e-5.
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// Normalises `[batch, channels, ..]`.
    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.f_group_norm(self.groups, Some(&*self.weight), Some(&*self.bias), self.eps, true)
            .or_panic()
    }
}

/// Divides by the root mean square over the last dimension, then scales.
#[derive(Debug, Module)]
#[module(tag = "norm")]
pub struct RMSNorm {
    /// The scale, initialised to 1.
    pub weight: Param,
    eps: Option<f64>,
}

#[forward]
impl RMSNorm {
    /// Creates the layer for a last dimension of size `width`.
    pub fn new(width: i64) -> Self {
        Self { weight: init::constant(&[width], 1.0), eps: None }
    }

    /// Sets the epsilon that is added to the mean square. Default: the dtype's machine epsilon.
    pub fn eps(self, eps: f64) -> Self {
        Self { eps: Some(eps), ..self }
    }

    /// Normalises `[.., width]`.
    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.f_rms_norm(self.weight.size(), Some(&*self.weight), self.eps).or_panic()
    }
}
