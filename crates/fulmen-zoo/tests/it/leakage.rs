//! No built-in data module scores a model on its training samples.

use std::ops::Range;

use fulmen::Rng;
use fulmen::rand::{RngExt, SeedableRng};

use crate::shell::{Shell, encode_npy};

const FIT_NPZ: &str = "fit --data Npz --data.path data.npz --model.hidden=[64] --optimizer Adam";
const FIT_TEXT: &str = "fit --model Gpt --model.layers 0 --model.width 4 --data Text \
                        --data.context 16 --trainer.max_steps 1";

/// Random inputs and random labels, which a model can only memorise.
fn create_noise(rows: Range<u64>) -> [Vec<u8>; 2] {
    let count = rows.end - rows.start;
    let draw_row = |row| {
        let mut rng = Rng::seed_from_u64(row);
        (0..32).map(move |_| rng.random_range(-1f32..1.0))
    };
    let draw_label = |row: u64| Rng::seed_from_u64(!row).random_range(0..8i64);
    [
        encode_npy(&[count, 32], rows.clone().flat_map(draw_row)),
        encode_npy(&[count], rows.map(draw_label)),
    ]
}

fn write_noise(shell: &Shell, splits: &[(&str, Range<u64>)]) {
    let names = Vec::from_iter(
        splits.iter().flat_map(|(split, _)| ["x", "y"].map(|a| format!("{a}_{split}"))),
    );
    let arrays = splits.iter().flat_map(|(_, rows)| create_noise(rows.clone()));
    shell.write_npz("data.npz", &Vec::from_iter(names.iter().map(String::as_str).zip(arrays)));
}

fn create_text(lines: Range<u64>) -> String {
    lines.map(|line| format!("{}\n", Rng::seed_from_u64(line).random::<u64>())).collect()
}

#[test]
fn validation_after_adding_samples_excludes_trained_ones() {
    let shell = Shell::new();
    let fit = format!("{FIT_NPZ} --data.val_fraction 0.3");
    write_noise(&shell, &[("train", 20..170)]);
    let first = format!("{fit} --optimizer.lr 0.02 --trainer.max_epochs 25 --run_dir first");
    assert!(shell.run_json(&first)["train_loss"].as_f64().unwrap() < 0.1);
    write_noise(&shell, &[("train", 0..200)]);
    let fit =
        format!("{fit} --optimizer.lr 1e-5 --init_weights first/checkpoints/last.safetensors");
    let metrics = shell.run_json(&format!("{fit} --trainer.max_epochs 2 --run_dir second"));
    assert!(metrics["val_acc"].as_f64().unwrap() < 0.3, "{metrics}");

    shell.run_ok(&format!("{fit} --trainer.max_epochs 1 --run_dir resumed"));
    shell.run_ok("fit --run_dir resumed --trainer.max_epochs 2");
    assert!(shell.have_equal_weights("second", "resumed"));
    assert_eq!(shell.run_json("validate --run_dir second")["val_acc"], metrics["val_acc"]);
}

#[test]
fn separate_sets_with_training_samples_are_rejected() {
    let shell = Shell::new();
    let fit = format!("{FIT_NPZ} --trainer.max_steps 1 --data.val_fraction 0");
    write_noise(&shell, &[("train", 0..100), ("val", 90..130)]);
    shell.assert_fails(&fit, 2, &["25% of the validation set"]);
    write_noise(&shell, &[("train", 0..100), ("test", 100..140)]);
    shell.run_ok(&format!("{fit} --run_dir run"));
    shell.run_ok("test --run_dir run");
    // The checkpoint identifies its training samples without the training data.
    write_noise(&shell, &[("test", 80..120)]);
    shell.assert_fails("test --run_dir run", 2, &["50% of the test set"]);
}

#[test]
fn idx_training_files_are_rejected_as_test_files() {
    let shell = Shell::from_fixture("cnn");
    for name in ["images-idx3-ubyte.gz", "labels-idx1-ubyte.gz"] {
        std::fs::copy(shell.path(format!("train-{name}")), shell.path(format!("t10k-{name}")))
            .unwrap();
    }
    shell.run_ok("fit --data Idx --data.path . --trainer.max_steps 1 --run_dir run");
    shell.assert_fails("test --run_dir run", 2, &["also training samples"]);
}

#[test]
fn trained_text_is_recognised_at_any_offset() {
    let shell = Shell::new();
    shell.write("train.txt", create_text(10..200));
    shell.write("excerpt.txt", &create_text(50..100)[3..]);
    shell.write("new.txt", create_text(200..250));
    shell.run_ok(&format!("{FIT_TEXT} --data.path train.txt --run_dir run"));
    shell.run_ok("test --run_dir run --data.test_path new.txt");
    for file in ["train.txt", "excerpt.txt"] {
        shell.assert_fails(
            &format!("test --run_dir run --data.test_path {file}"),
            2,
            &["test set"],
        );
    }

    let fine_tune = format!("{FIT_TEXT} --init_weights run/checkpoints/last.safetensors");
    shell.run_ok(&format!("{fine_tune} --data.path train.txt"));
    shell.assert_fails(
        &format!("{fine_tune} --data.path train.txt --data.split_seed 1"),
        2,
        &["all of this data"],
    );
    shell.write("longer.txt", create_text(0..200));
    let stderr = shell.run_ok(&format!("{fine_tune} --data.path longer.txt")).err;
    assert!(stderr.contains("to exclude those that the initial weights"), "{stderr}");
}
