//! In-place initialisers, as in `torch.nn.init`.

use tch::kind::FLOAT_CPU;
use tch::{Kind, TchError, Tensor};

use crate::failure::OrPanic;

/// The pass whose variance He initialisation preserves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fan {
    /// Fan-in, which preserves the variance of the activations.
    In,
    /// Fan-out, which preserves the variance of the gradients.
    Out,
}

impl Fan {
    #[track_caller]
    fn compute_for(self, tensor: &Tensor) -> f64 {
        let size = tensor.size();
        assert!(
            size.len() >= 2,
            "computing fan-in and fan-out requires at least 2 dimensions, got shape {size:?}"
        );
        (size[usize::from(self == Self::In)] * size[2..].iter().product::<i64>()).max(1) as f64
    }
}

/// Samples in row-major order on the CPU, so the values are independent of device and layout.
#[track_caller]
fn fill_with(tensor: &Tensor, draw: impl FnOnce(&mut Tensor) -> Result<Tensor, TchError>) {
    let _no_grad = tch::no_grad_guard();
    let mut values = Tensor::f_empty(tensor.size(), FLOAT_CPU).or_panic();
    tensor.shallow_clone().f_copy_(&draw(&mut values).or_panic()).or_panic();
}

/// Sets every element to `value`.
pub fn constant_(tensor: &Tensor, value: f64) {
    let _no_grad = tch::no_grad_guard();
    let _ = tensor.shallow_clone().f_fill_(value).or_panic();
}

/// Fills `tensor` from the uniform distribution on `[low, high)`.
pub fn uniform_(tensor: &Tensor, low: f64, high: f64) {
    fill_with(tensor, |values| values.f_uniform_(low, high));
}

/// Fills `tensor` from a normal distribution.
///
/// ```
/// let layer = fulmen_nn::Linear::new(64, 64);
/// fulmen_nn::init::normal_(&layer.weight, 0.0, 0.02);
/// assert!(layer.weight.std(true).double_value(&[]) < 0.03);
/// ```
pub fn normal_(tensor: &Tensor, mean: f64, std: f64) {
    fill_with(tensor, |values| values.f_normal_(mean, std));
}

/// Fills `tensor` from a normal distribution truncated to `[low, high]`. The bounds are absolute
/// values, not multiples of `std`.
pub fn trunc_normal_(tensor: &Tensor, mean: f64, std: f64, low: f64, high: f64) {
    assert!(
        std > 0.0 && low < high,
        "`trunc_normal_` requires `std` > 0 and `low` < `high`, got {std}, {low} and {high}"
    );
    let normal_cdf =
        |bound: f64| Tensor::from((bound - mean) / std).special_ndtr().double_value(&[]);
    fill_with(tensor, |values| {
        let quantiles =
            values.f_to_kind(Kind::Double)?.f_uniform_(normal_cdf(low), normal_cdf(high))?;
        (quantiles.f_special_ndtri()? * std + mean).f_clamp(low, high)
    });
}

fn compute_xavier_std(tensor: &Tensor, gain: f64) -> f64 {
    gain * (2.0 / (Fan::In.compute_for(tensor) + Fan::Out.compute_for(tensor))).sqrt()
}

fn compute_kaiming_std(tensor: &Tensor, negative_slope: f64, fan: Fan) -> f64 {
    (2.0 / (1.0 + negative_slope * negative_slope) / fan.compute_for(tensor)).sqrt()
}

fn fill_uniform_with_std(tensor: &Tensor, std: f64) {
    uniform_(tensor, -3f64.sqrt() * std, 3f64.sqrt() * std);
}

/// Glorot initialisation, uniform. The usual gain is 1, or 5/3 before a `tanh`.
pub fn xavier_uniform_(tensor: &Tensor, gain: f64) {
    fill_uniform_with_std(tensor, compute_xavier_std(tensor, gain));
}

/// Glorot initialisation, normal.
pub fn xavier_normal_(tensor: &Tensor, gain: f64) {
    normal_(tensor, 0.0, compute_xavier_std(tensor, gain));
}

/// He initialisation, uniform, for a leaky ReLU with `negative_slope` (0 for a ReLU).
pub fn kaiming_uniform_(tensor: &Tensor, negative_slope: f64, fan: Fan) {
    fill_uniform_with_std(tensor, compute_kaiming_std(tensor, negative_slope, fan));
}

/// He initialisation, normal.
pub fn kaiming_normal_(tensor: &Tensor, negative_slope: f64, fan: Fan) {
    normal_(tensor, 0.0, compute_kaiming_std(tensor, negative_slope, fan));
}

/// Fills `tensor` with a random (semi-)orthogonal matrix times `gain`. Trailing dimensions are
/// flattened.
pub fn orthogonal_(tensor: &Tensor, gain: f64) {
    let is_wide = Fan::In.compute_for(tensor) > tensor.size()[0] as f64;
    let make_tall = |matrix: Tensor| if is_wide { matrix.tr() } else { matrix };
    fill_with(tensor, |values| {
        let matrix = make_tall(values.f_normal_(0.0, 1.0)?.f_flatten(1, -1)?);
        let (q, r) = Tensor::f_linalg_qr(&matrix, "reduced")?;
        // The sign correction makes the distribution uniform over orthogonal matrices.
        make_tall(q * r.f_diag(0)?.f_sign()? * gain).f_reshape_as(values)
    });
}
