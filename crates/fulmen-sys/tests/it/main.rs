//! Tests of the shim and the kernels, against libtorch's own ops.

mod autograd;
mod device;
mod memory;
mod optim;
mod process;
mod rng;
mod watch;

use tch::{Kind, Tensor, kind::FLOAT_CPU};

fn draw_normal(size: &[i64]) -> Tensor {
    Tensor::randn(size, FLOAT_CPU)
}

fn create_leaf(size: &[i64]) -> Tensor {
    draw_normal(size).set_requires_grad(true)
}

/// Asserts that the maximum absolute error is at most `tolerance` times the maximum of `expected`.
#[track_caller]
fn assert_close(actual: &Tensor, expected: &Tensor, tolerance: f64, label: &str) {
    assert_eq!(actual.size(), expected.size(), "{label}");
    let max_abs = |t: Tensor| t.abs().max().double_value(&[]);
    let expected = expected.to_kind(Kind::Double);
    let error = max_abs(actual.to_kind(Kind::Double) - &expected);
    let allowed = tolerance * max_abs(expected);
    assert!(error <= allowed, "{label}: off by {error:e}, allowed {allowed:e}");
}
