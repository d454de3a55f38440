//! `validate`, `test` and `predict`.

use serde_json::json;

use crate::shell::{Shell, encode_npy};

/// Aperiodic class labels. `encode_inputs` turns them into one-hot rows.
fn create_labels(count: i64) -> Vec<i64> {
    (0..count).map(|row| (row * row + row / 4) % 3).collect()
}

fn encode_inputs(labels: &[i64]) -> Vec<u8> {
    let rows = labels.iter().flat_map(|&label| [0, 1, 2].map(|class| f32::from(class == label)));
    encode_npy(&[labels.len() as u64, 3], rows)
}

/// Trains a run in `r` to 100% accuracy.
fn create_trained_run() -> Shell {
    let (shell, train, test) = (Shell::new(), create_labels(60), create_labels(23));
    let (y_train, y_test) = (encode_npy(&[60], train.clone()), encode_npy(&[23], test.clone()));
    let arrays = [
        ("x_train", encode_inputs(&train)),
        ("y_train", y_train),
        ("x_test", encode_inputs(&test)),
        ("y_test", y_test),
    ];
    shell.write_npz("data.npz", &arrays);
    shell.run_ok(
        "fit --run_dir r --data Npz --data.path data.npz --data.batch_size 10 --data.drop_last true \
         --model.hidden=[] --optimizer Adam --optimizer.lr 0.3 --trainer.max_epochs 3",
    );
    shell
}

#[test]
fn run_dir_selects_and_reports_best_checkpoint() {
    let shell = Shell::new();
    // Gradient ascent makes the first epoch the best.
    shell
        .run_ok("fit --run_dir r --trainer.max_epochs 3 --optimizer SGD --optimizer.maximize true");
    let losses = shell.read_csv_column("r/metrics.csv", "val_loss");
    let loss = |line| shell.run_json(line)["val_loss"].as_f64().unwrap();
    assert!(losses[2] - losses[0] > 1e-3);
    assert!((loss("validate --run_dir r") - losses[0]).abs() < 1e-6);
    assert!((loss("validate --ckpt_path r/checkpoints/last.safetensors") - losses[2]).abs() < 1e-6);
    assert!(shell.run_ok("test --run_dir r").err.contains("best.safetensors"));
    shell.assert_fails("validate --run_dir r --data.split_seed 1", 2, &["was trained on"]);
}

#[test]
fn last_checkpoint_is_used_without_validation() {
    let shell = Shell::new();
    shell.run_ok("fit --run_dir r --trainer.max_epochs 1 --data.val_fraction 0");
    let printed = shell.run_ok("test --run_dir r");
    assert!(printed.err.contains("last.safetensors"), "{}", printed.err);
    assert!(printed.out.starts_with("test_acc   0."), "{}", printed.out);
    shell.assert_fails("validate --run_dir r", 2, &["valid"]);
}

#[test]
fn evaluation_from_other_working_directory_leaves_run_unchanged() {
    let (original, other_directory) = (create_trained_run(), Shell::new());
    let before = [original.read("r/config.yaml"), original.read("r/metrics.csv")];
    let from_run_dir = other_directory
        .run_json(&format!("test --run_dir {} --data.batch_size 7", original.path("r").display()));
    assert_eq!(from_run_dir["test_acc"], 1.0);
    std::fs::copy(original.path("r/checkpoints/best.safetensors"), other_directory.path("model"))
        .unwrap();
    assert_eq!(
        other_directory.run_json("test --ckpt_path model --data.batch_size 7"),
        from_run_dir
    );
    assert_eq!([original.read("r/config.yaml"), original.read("r/metrics.csv")], before);
    assert_eq!(other_directory.path("").read_dir().unwrap().count(), 1);
}

#[test]
fn test_set_may_lack_classes() {
    let shell = create_trained_run();
    shell.write_npz(
        "two.npz",
        &[("x_test", encode_inputs(&[1, 0, 0, 0])), ("y_test", encode_npy(&[4], [1i64, 0, 0, 1]))],
    );
    assert_eq!(shell.run_json("test --run_dir r --data.path two.npz")["test_acc"], 0.75);
}

#[test]
fn predictions_have_one_row_per_sample_in_order() {
    let shell = create_trained_run();
    let expected: Vec<f64> = create_labels(23).into_iter().map(|label| label as f64).collect();
    let summary = shell.run_json("predict --run_dir r --output out.csv --data.num_workers 3");
    assert_eq!(summary, json!({ "output": "out.csv", "rows": 23 }));
    assert_eq!(shell.read_csv_column("out.csv", "prediction"), expected);
    assert_eq!(shell.run_ok("predict --run_dir r").out, shell.read("out.csv"));

    std::fs::remove_file(shell.path("data.npz")).unwrap();
    shell.write("new.npy", encode_inputs(&[2, 2, 0, 1]));
    let custom_input = shell.run_json("predict --run_dir r --data.predict_path new.npy");
    assert_eq!(custom_input["prediction"], json!([2, 2, 0, 1]));
}

#[test]
fn pixel_dtype_mismatch_is_rejected() {
    let shell = Shell::new();
    shell.run_ok("fit --run_dir r --trainer.max_steps 1");
    shell.write("floats.npy", encode_npy(&[1, 8, 8], [16f32; 64]));
    shell.assert_fails(
        "predict --run_dir r --data.predict_path floats.npy",
        1,
        &["floats.npy", "uint8"],
    );
    shell.write_npz(
        "d.npz",
        &[("x_test", encode_npy(&[1, 8, 8], [16f32; 64])), ("y_test", encode_npy(&[1], [0u8]))],
    );
    shell.assert_fails(
        "test --run_dir r --data Npz --data.path d.npz",
        1,
        &["training data", "uint8"],
    );
}

#[test]
fn failed_prediction_keeps_existing_output() {
    let shell = create_trained_run();
    shell.write("out.csv", "older");
    shell.write("wide.npy", encode_npy(&[1, 4], [0f32; 4]));
    shell.assert_fails(
        "predict --run_dir r --data.predict_path wide.npy --output out.csv",
        1,
        &["wide.npy", "[4]"],
    );
    assert_eq!(shell.read("out.csv"), "older");
}

#[test]
fn float_targets_select_regression() {
    let shell = Shell::new();
    let x: Vec<f32> = (0..40).map(|row| row as f32 / 20.0 - 1.0).collect();
    let y = || encode_npy(&[40, 2], x.iter().flat_map(|x| [2.0 * x, 1.0 - x]));
    let x = || encode_npy(&[40], x.clone());
    shell.write_npz(
        "line.npz",
        &[
            ("x_train", x()),
            ("y_train", y()),
            ("x_test", encode_npy(&[1], [-1.001f32])),
            ("y_test", encode_npy(&[1, 2], [-2.002f32, 2.001])),
        ],
    );
    shell.run_ok(
        "fit --run_dir r --data Npz --data.path line.npz --data.batch_size 4 --model.hidden=[] \
         --optimizer SGD --optimizer.lr 0.3 --trainer.max_epochs 10",
    );
    assert!(shell.run_json("test --run_dir r")["test_mae"].as_f64().unwrap() < 1e-3);
    shell.run_ok("predict --run_dir r --output out.csv");
    assert!((shell.read_csv_column("out.csv", "prediction_0")[0] + 2.0).abs() < 1e-2);
    assert!((shell.read_csv_column("out.csv", "prediction_1")[0] - 2.0).abs() < 1e-2);
}

#[test]
fn gpt_predicts_next_byte_of_each_window() {
    let shell = Shell::new();
    shell.write("text.txt", "abc".repeat(200));
    shell.run_ok(
        "fit --run_dir r --model Gpt --model.layers 1 --model.width 16 --data Text --data.path text.txt \
         --data.context 4 --optimizer Adam --optimizer.lr 0.03 --trainer.max_epochs 10",
    );
    shell.write("new.txt", "abcabcabcabca");
    let predicted = shell.run_json("predict --run_dir r --data.predict_path new.txt");
    assert_eq!(predicted["prediction"], json!(b"bca"));
    assert_eq!(shell.run_json("test --run_dir r --data.test_path new.txt")["test_acc"], 1.0);
    shell.assert_fails("test --run_dir r", 1, &["--data.test_path"]);
}

#[test]
fn evaluation_requires_weights() {
    let shell = Shell::from_fixture("mlp");
    shell.assert_fails("test", 2, &["--run_dir", "--ckpt_path"]);
    shell.assert_fails("test --run_dir nowhere", 1, &["nowhere", "no checkpoint"]);
    shell.assert_fails("test --ckpt_path init.safetensors", 1, &["init_weights"]);
    let plain = shell.run_json("test --init_weights sgd.safetensors --model.hidden=[16,12]");
    shell.run_ok(
        "fit --run_dir r --init_weights init.safetensors --model.hidden=[16,12] \
         --trainer.max_epochs 1",
    );
    assert_eq!(shell.run_json("test --run_dir r --init_weights sgd.safetensors"), plain);
    assert_ne!(shell.run_json("test --run_dir r"), plain);
    shell.assert_fails("test --run_dir r --init_weights init.safetensors", 2, &["began with"]);
}
