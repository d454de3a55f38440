//! Compares the built-in models with PyTorch, from the same weights on the same batches.

use fulmen::nn::weights;
use serde_json::Value;

use crate::shell::Shell;

fn assert_matches_pytorch(case: &str) {
    let shell = Shell::from_fixture(case);
    let runs: Vec<Value> = serde_json::from_str(&shell.read("runs.json")).unwrap();
    assert_eq!(runs.len(), 3);
    for run in runs {
        let optimizer = &run["optimizer"];
        let name = optimizer["class_path"].as_str().unwrap();
        shell.run_ok(&format!("fit --config config.json --optimizer {optimizer} --run_dir {name}"));
        let actual = shell.read_csv_column(&format!("{name}/metrics.csv"), "train_loss");
        let expected: Vec<f64> = serde_json::from_value(run["losses"].clone()).unwrap();
        assert_eq!((actual.len(), expected.len()), (20, 20));
        let is_close = actual.iter().zip(&expected).all(|(a, b)| (a - b).abs() <= 1e-4);
        assert!(is_close, "{name}: {actual:?}\nPyTorch: {expected:?}");
    }
    let actual = shell.read_last_checkpoint("torch.optim.SGD").weights;
    let expected = weights::read(&shell.path("sgd.safetensors")).unwrap();
    assert!(actual.keys().eq(expected.keys()));
    for (name, weight) in expected {
        let difference = (&actual[&name] - weight).abs().max().double_value(&[]);
        assert!(difference <= 1e-5, "{name} differs by {difference}");
    }
}

#[test]
fn mlp_matches_pytorch() {
    assert_matches_pytorch("mlp");
}

#[test]
fn mlp_matches_pytorch_in_regression() {
    assert_matches_pytorch("regression");
}

#[test]
fn cnn_matches_pytorch() {
    assert_matches_pytorch("cnn");
}

#[test]
fn gpt_matches_pytorch() {
    assert_matches_pytorch("gpt");
}
