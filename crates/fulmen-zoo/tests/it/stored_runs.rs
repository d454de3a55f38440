//! Run directories of format version 1 resume to the weights that their release reached.

use std::fs;

use fulmen::Checkpoint;

use crate::shell::{Shell, get_fixture_path};

/// The fixtures were written on AVX2, and other instruction sets round differently.
const TOLERANCE: f64 = 1e-5;

fn assert_resumes_to_expected_weights(run_name: &str, stored_step: u64) {
    let (shell, source) = (Shell::new(), get_fixture_path("version-1"));
    for entry in walkdir::WalkDir::new(&source).into_iter().map(Result::unwrap) {
        if entry.file_type().is_file() {
            let name = entry.path().strip_prefix(&source).unwrap().to_str().unwrap();
            shell.write(name, fs::read(entry.path()).unwrap());
        }
    }
    let stored_losses = shell.read_csv_column(&format!("{run_name}/metrics.csv"), "train_loss");

    let command = format!("fit --run_dir {run_name} --data.path rows.csv --trainer.max_steps -1");
    let stderr = shell.run_ok(&command).err;
    assert!(stderr.contains(&format!("Resuming from step {stored_step}")), "{stderr}");

    let [actual, expected] = ["/checkpoints/final", "-expected"]
        .map(|suffix| Checkpoint::read(shell.path(format!("{run_name}{suffix}.safetensors"))))
        .map(Result::unwrap);
    assert_eq!(actual.global_step().unwrap(), expected.global_step().unwrap());
    assert!(actual.weights.keys().eq(expected.weights.keys()));
    for (name, weight) in &actual.weights {
        let difference = (weight - &expected.weights[name]).abs().max().double_value(&[]);
        assert!(difference < TOLERANCE, "`{name}` differs by {difference}");
    }
    let losses = shell.read_csv_column(&format!("{run_name}/metrics.csv"), "train_loss");
    assert!(losses.len() > stored_losses.len() && losses.starts_with(&stored_losses));
}

#[test]
fn table_run_resumes() {
    assert_resumes_to_expected_weights("table", 8);
}

#[test]
fn two_rank_zero_run_resumes() {
    assert_resumes_to_expected_weights("zero", 4);
}

#[test]
fn weight_averaging_run_resumes() {
    assert_resumes_to_expected_weights("averaging", 8);
}
