use fulmen_sys::ops;
use tch::Tensor;

use crate::failure::OrPanic;
use crate::{Module, Param, forward, init};

/// `x · weightᵀ + bias`, over the last dimension.
///
/// ```
/// let x = tch::Tensor::ones([5, 3], tch::kind::FLOAT_CPU);
/// assert_eq!(fulmen_nn::Linear::new(3, 2).forward(&x).size(), [5, 2]);
/// ```
#[derive(Debug, Module)]
#[module(tag = "linear")]
#[non_exhaustive]
pub struct Linear {
    /// `[out_features, in_features]`.
    pub weight: Param,
    /// `[out_features]`.
    pub bias: Option<Param>,
}

#[forward]
impl Linear {
    /// Creates the layer with a bias.
    pub fn new(in_features: i64, out_features: i64) -> Self {
        let (weight, bias) = init::create_weight_and_bias(&[out_features, in_features], true);
        Self::from_parameters(weight, bias)
    }

    /// Creates the layer without a bias.
    pub fn no_bias(in_features: i64, out_features: i64) -> Self {
        let (weight, bias) = init::create_weight_and_bias(&[out_features, in_features], false);
        Self::from_parameters(weight, bias)
    }

    /// Creates the layer from existing parameters, for weight tying or custom initialisation.
    pub fn from_parameters(weight: Param, bias: Option<Param>) -> Self {
        Self { weight, bias }
    }

    /// From `[.., in_features]` to `[.., out_features]`.
    pub fn forward(&self, x: &Tensor) -> Tensor {
        ops::linear(x, &self.weight, self.bias.as_deref()).or_panic()
    }
}
