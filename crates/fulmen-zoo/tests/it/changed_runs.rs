//! Runs that are resumed or evaluated with changed options.

use crate::shell::Shell;

const SMALL_RUN: &str = "--model.hidden=[] --trainer.limit_train_batches 4";

fn get_validation_metric(shell: &Shell, flags: &str, metric: &str) -> f64 {
    shell.run_json(&format!("validate {flags}"))[metric].as_f64().unwrap()
}

#[test]
fn added_model_checkpoint_determines_best_checkpoint() {
    let shell = Shell::new();
    shell.run_ok(&format!("fit {SMALL_RUN} --run_dir r --trainer.max_epochs 1"));
    shell.run_ok(
        "fit --run_dir r --trainer.max_epochs 9 --trainer.callbacks+=ModelCheckpoint \
         --trainer.callbacks.monitor val_acc --trainer.callbacks.mode max",
    );
    let accuracies = shell.read_csv_column("r/metrics.csv", "val_acc");
    let best = accuracies.iter().copied().fold(0.0, f64::max);
    assert!(best > accuracies[0]);
    assert!((get_validation_metric(&shell, "--run_dir r", "val_acc") - best).abs() < 1e-6);
}

#[test]
fn resume_without_averaging_uses_trained_weights() {
    let shell = Shell::new();
    shell.run_ok(&format!("fit {SMALL_RUN} --run_dir plain --trainer.max_epochs 3"));
    let averaging = "--trainer.callbacks+=EMAWeightAveraging";
    shell.run_ok(&format!("fit {SMALL_RUN} --run_dir r --trainer.max_epochs 2 {averaging}"));
    shell.run_ok("fit --run_dir r --trainer.max_epochs 3 --trainer.callbacks null");
    assert!(shell.have_equal_weights("plain", "r"));
}

#[test]
fn removing_backbone_finetuning_is_rejected() {
    let shell = Shell::new();
    shell.run_ok(
        "fit --run_dir r --trainer.max_steps 1 --trainer.callbacks+=BackboneFinetuning \
         --trainer.callbacks.head=[head]",
    );
    let dropped = "fit --run_dir r --trainer.max_steps 2 --trainer.callbacks null";
    shell.assert_fails(dropped, 2, &["BackboneFinetuning", "`init_weights`"]);
}

#[test]
fn stored_prediction_path_does_not_overwrite_user_file() {
    let shell = Shell::new();
    shell.run_ok(&format!(
        "fit {SMALL_RUN} --run_dir r --trainer.max_steps 1 --trainer.callbacks+=PredictionWriter \
         --trainer.callbacks.path mine.csv"
    ));
    shell.write("mine.csv", "mine");
    shell.run_ok("predict --ckpt_path r/checkpoints/last.safetensors --output out.csv");
    assert_eq!(shell.read("mine.csv"), "mine");
    shell.assert_fails("predict --run_dir r", 2, &["mine.csv", "not an earlier output"]);
    std::fs::remove_file(shell.path("mine.csv")).unwrap();
    for _ in 0..2 {
        assert_eq!(shell.run_json("predict --run_dir r")["rows"], 359);
    }
}

#[test]
fn dirpath_cannot_target_reserved_checkpoint() {
    let fit = format!(
        "fit {SMALL_RUN} --run_dir r --trainer.max_epochs 1 --trainer.callbacks+=ModelCheckpoint \
         --trainer.callbacks.dirpath r/checkpoints --trainer.callbacks.filename last"
    );
    Shell::new().assert_fails(&fit, 1, &["is reserved for the run"]);
}

#[test]
fn init_weights_of_run_can_be_evaluated() {
    let shell = Shell::new();
    shell.run_ok(&format!("fit {SMALL_RUN} --run_dir first --trainer.max_epochs 1"));
    let start = "--init_weights first/checkpoints/last.safetensors";
    shell.run_ok(&format!("fit {SMALL_RUN} --run_dir r --trainer.max_epochs 2 {start}"));
    let before = get_validation_metric(&shell, "--run_dir first", "val_loss");
    assert_eq!(get_validation_metric(&shell, "--config r/config.yaml", "val_loss"), before);
    assert!(get_validation_metric(&shell, "--run_dir r", "val_loss") < before);
}

#[test]
fn timer_overrides_default_epochs() {
    let shell = Shell::new();
    shell.run_ok(
        "fit --run_dir r --model.hidden=[] --trainer.limit_train_batches 1 --trainer.callbacks+=Timer \
         --trainer.callbacks.duration 1~h --trainer.callbacks+=EarlyStopping \
         --trainer.callbacks.monitor val_loss --trainer.callbacks.min_delta 9 \
         --trainer.callbacks.patience 33",
    );
    assert_eq!(shell.read_csv_column("r/metrics.csv", "val_loss").len(), 34);
}

#[test]
fn unused_monitor_does_not_delay_scheduler() {
    let shell = Shell::new();
    let fit = format!(
        "fit {SMALL_RUN} --optimizer SGD --lr_scheduler OneCycleLR --lr_scheduler.max_lr 1"
    );
    shell.run_ok(&format!("{fit} --trainer.max_epochs 2 --run_dir plain"));
    shell.run_ok(&format!(
        "{fit} --trainer.max_epochs 2 --run_dir r --lr_scheduler.monitor val_loss"
    ));
    assert!(shell.have_equal_weights("plain", "r"));
    // A limit below the current epoch ends the run without a scheduler step.
    shell.run_ok("fit --run_dir plain --trainer.max_epochs 1");
}

#[test]
fn context_longer_than_in_training_is_rejected() {
    let shell = Shell::from_fixture("gpt");
    shell.run_ok(
        "fit --model Gpt --model.layers 1 --model.width 16 --data Text --data.path text.txt \
         --data.context 8 --trainer.max_steps 1 --run_dir r",
    );
    shell.write("new.txt", "unseen text ".repeat(9));
    shell.assert_fails(
        "test --run_dir r --data.test_path new.txt --data.context 9",
        2,
        &["`context` of 8"],
    );
}
