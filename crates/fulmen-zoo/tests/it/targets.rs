//! How the targets of arrays become classes or regression values.

use std::collections::BTreeSet;

use crate::shell::{Shell, encode_npy};

const FIT: &str = "fit --data Npz --data.path data.npz --model.hidden=[] --data.batch_size 10 \
                   --optimizer SGD --optimizer.lr 0.2 --trainer.max_epochs 8";

fn create_inputs(count: u32) -> Vec<f64> {
    (0..count).map(|row| f64::from(row * 37 % 101) / 25.0 - 2.0).collect()
}

fn write_data(shell: &Shell, x: &[f64], y: Vec<u8>) {
    let x = || encode_npy(&[x.len() as u64], x.to_vec());
    shell.write_npz("data.npz", &[("x_train", x()), ("y_train", y)]);
    shell.write("x.npy", x());
}

fn assert_predictions(
    shell: &Shell,
    column: &str,
    expected: impl Iterator<Item = f64>,
    tolerance: f64,
) {
    shell.run_ok("predict --run_dir run --data.predict_path x.npy --output out.csv");
    let (actual, expected) = (shell.read_csv_column("out.csv", column), Vec::from_iter(expected));
    assert_eq!(actual.len(), expected.len());
    for (actual, expected) in actual.into_iter().zip(expected) {
        assert!((actual - expected).abs() < tolerance, "{column}: {actual}, expected {expected}");
    }
}

#[test]
fn large_integer_targets_need_a_task_and_then_regress() {
    let (shell, x) = (Shell::new(), create_inputs(100));
    let prices = || x.iter().map(|x| (30_000.0 + 2500.0 * x).round());
    write_data(&shell, &x, encode_npy(&[100], prices().map(|price| price as i32)));
    shell.assert_fails(FIT, 2, &["y_train", "100 distinct integers", "--data.task regression"]);
    shell.run_ok(&format!("{FIT} --data.task regression --run_dir run"));
    assert_predictions(&shell, "prediction", prices(), 1.0);
    // The checkpoint keeps the decision.
    let validate = "validate --run_dir run --data.task null";
    assert!(shell.run_json(validate)["val_mae"].as_f64().unwrap() < 1.0);
}

#[test]
fn dense_integers_and_declared_floats_are_classes() {
    let (shell, x) = (Shell::new(), create_inputs(200));
    write_data(&shell, &x, encode_npy(&[200], 1..=200i64));
    assert!(shell.run_json(&format!("{FIT} --trainer.max_epochs 1"))["val_acc"].is_number());
    write_data(&shell, &x, encode_npy(&[200], x.iter().map(|x| f32::from(*x > 0.0))));
    let accuracy = shell.run_json(&format!("{FIT} --data.task classification"))["val_acc"].as_f64();
    assert!(accuracy.unwrap() > 0.9);
}

#[test]
fn float64_targets_keep_their_precision_in_each_column() {
    let (shell, x) = (Shell::new(), create_inputs(100));
    let to_row = |x: &f64| [4e11 + 3.0 * x, 52.5 - 1e-6 * x];
    write_data(&shell, &x, encode_npy(&[100, 2], x.iter().flat_map(to_row)));
    shell.run_ok(&format!("{FIT} --run_dir run"));
    assert_predictions(&shell, "prediction_0", x.iter().map(|x| to_row(x)[0]), 1e-2);
    assert_predictions(&shell, "prediction_1", x.iter().map(|x| to_row(x)[1]), 1e-8);
    shell.run_ok("export --run_dir run --output exported");
    let scales: serde_json::Value =
        serde_json::from_str(&shell.read("exported/target_scales.json")).unwrap();
    assert!((scales["mean"][0].as_f64().unwrap() - 4e11).abs() < 1.0, "{scales}");
}

#[test]
fn initial_weights_reject_unknown_classes_and_other_tasks() {
    let (shell, x) = (Shell::new(), create_inputs(60));
    write_data(&shell, &x, encode_npy(&[60], (0..60i64).map(|row| row % 3)));
    shell.run_ok(&format!("{FIT} --run_dir run --trainer.max_epochs 1"));
    let fine_tune = format!("{FIT} --init_weights run/checkpoints/last.safetensors");
    write_data(&shell, &x, encode_npy(&[60], (0..60i64).map(|row| row % 2)));
    shell.run_ok(&fine_tune);
    write_data(&shell, &x, encode_npy(&[60], (0..60i64).map(|row| row % 5)));
    shell.assert_fails(&fine_tune, 2, &["class index 4", "3 classes"]);
    write_data(&shell, &x, encode_npy(&[60, 3], [0.5f32; 180]));
    shell.assert_fails(
        &format!("{fine_tune} --data.task regression"),
        2,
        &["rows of 3 floats", "classes"],
    );
}

#[test]
fn accuracy_does_not_depend_on_the_batch_size() {
    let shell = Shell::new();
    shell.run_ok("fit --run_dir run --model.hidden=[] --trainer.max_epochs 2");
    let accuracies = [7, 50, 359].map(|size| {
        shell.run_json(&format!("test --run_dir run --data.batch_size {size}"))["test_acc"]
            .to_string()
    });
    assert_eq!(BTreeSet::from(accuracies.clone()).len(), 1, "{accuracies:?}");
}
