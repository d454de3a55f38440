//! Parameter initialisers. They create CPU `f32` tensors, with the same random draws as PyTorch.
//!
//! Functions whose names end in `_` modify an existing tensor in place, like `torch.nn.init`.

mod in_place;

use tch::Tensor;
use tch::kind::FLOAT_CPU;

pub use in_place::*;

use crate::Param;
use crate::failure::OrPanic;

fn create_param(
    shape: &[i64],
    fill: impl FnOnce(&mut Tensor) -> Result<Tensor, tch::TchError>,
) -> Param {
    Param::new(fill(&mut Tensor::f_empty(shape, FLOAT_CPU).or_panic()).or_panic())
}

/// Creates a parameter filled with `value`.
pub fn constant(shape: &[i64], value: f64) -> Param {
    create_param(shape, |tensor| tensor.f_fill_(value))
}

/// Creates a parameter from the uniform distribution on `[-bound, bound)`.
pub fn uniform(shape: &[i64], bound: f64) -> Param {
    create_param(shape, |tensor| tensor.f_uniform_(-bound, bound))
}

/// Creates a parameter from the normal distribution with mean 0.
pub fn normal(shape: &[i64], std: f64) -> Param {
    create_param(shape, |tensor| tensor.f_normal_(0.0, std))
}

/// Creates a parameter with He initialisation, for a leaky ReLU with `negative_slope` (0 for a
/// ReLU).
pub fn kaiming_uniform(shape: &[i64], negative_slope: f64) -> Param {
    let gain = (2.0 / (1.0 + negative_slope * negative_slope)).sqrt();
    uniform(shape, 3f64.sqrt() * gain * compute_default_bound(shape))
}

/// Creates the weight and the optional bias of a linear or convolutional layer.
pub(crate) fn create_weight_and_bias(shape: &[i64], bias: bool) -> (Param, Option<Param>) {
    let weight = kaiming_uniform(shape, 5f64.sqrt());
    (weight, bias.then(|| uniform(&shape[..1], compute_default_bound(shape))))
}

pub(crate) fn compute_default_bound(shape: &[i64]) -> f64 {
    let fan_in: f64 = shape.iter().skip(1).map(|&size| size as f64).product();
    if fan_in > 0.0 { 1.0 / fan_in.sqrt() } else { 0.0 }
}
