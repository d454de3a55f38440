//! Tests of `fulmen-nn`. `oracles/nn_fixtures.py` generates the expected values with PyTorch.

mod compile_errors;
mod layers;
mod modules;
mod more_layers;
mod optimizers;
mod rules;
mod rustc;
mod schedulers;
mod state;
mod tap;
mod weights;

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use tch::Tensor;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn cases<T: DeserializeOwned>(name: &str) -> Vec<T> {
    let text = std::fs::read_to_string(fixture(name)).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn ones(shape: &[i64]) -> Tensor {
    Tensor::ones(shape, tch::kind::FLOAT_CPU)
}

#[track_caller]
fn assert_close(actual: &Tensor, expected: &Tensor, label: &str) {
    assert_eq!((actual.size(), actual.kind()), (expected.size(), expected.kind()), "{label}");
    assert!(
        actual.allclose(expected, 1e-5, 2e-6, false),
        "{label}:\n{actual}\nexpected:\n{expected}"
    );
}

#[track_caller]
fn assert_fails_with<T>(result: anyhow::Result<T>, part: &str) {
    let message = format!("{:#}", result.err().expect("expected an error"));
    assert!(message.contains(part), "`{part}` is not in: {message}");
}

fn catch_panic_message<R>(body: impl FnOnce() -> R) -> String {
    let caught = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
    *caught.err().expect("expected a panic").downcast::<String>().unwrap()
}
