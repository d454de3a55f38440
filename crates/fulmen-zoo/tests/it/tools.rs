//! Loggers, callbacks, finders and reports from the command line.

use crate::shell::Shell;

const SMALL_RUN: &str = "--model.hidden=[8] --trainer.max_epochs 2 --trainer.limit_train_batches 4";

fn has_events(shell: &Shell, run: &str) -> bool {
    let mut files = shell.path(run).read_dir().unwrap();
    files.any(|file| file.unwrap().file_name().to_string_lossy().contains("tfevents"))
}

#[test]
fn lightning_callbacks_in_yaml_resume_bit_exactly() {
    let shell = Shell::new();
    shell.write(
        "c.yaml",
        "model: {hidden: [8]}
trainer:
  callbacks:
    - {class_path: lightning.pytorch.callbacks.LearningRateMonitor, init_args: {logging_interval: step}}
    - {class_path: Timer, init_args: {duration: '00:12:00:00', verbose: false}}
    - {class_path: StochasticWeightAveraging, init_args: {swa_lrs: 1e-2, swa_epoch_start: 1}}
    - {class_path: BackboneFinetuning, init_args: {head: [head], unfreeze_backbone_at_epoch: 1}}
    - {class_path: GradientAccumulationScheduler, init_args: {scheduling: {1: 2}}}
    - ThroughputMonitor
    - DeviceStatsMonitor",
    );
    assert!(shell.run_json("check-resume --config c.yaml")["safe_points"].as_u64() > Some(8));
    let command =
        "fit --config c.yaml --trainer.max_epochs 2 --trainer.log_every_n_steps 1 --run_dir r";
    shell.run_ok(command);
    assert_eq!(shell.read_csv_column("r/metrics.csv", "system/samples_per_sec").len(), 21 + 11);
    assert_eq!(shell.read_csv_column("r/metrics.csv", "lr-Adam/pg2").len(), 11);
    assert!(shell.run_ok(command).err.contains("already finished"));
}

#[test]
fn configured_loggers_replace_tensorboard_and_report_compares_runs() {
    let shell = Shell::new();
    shell.run_ok(&format!("fit {SMALL_RUN} --run_dir runs/a"));
    shell.run_ok(&format!(
        "fit {SMALL_RUN} --run_dir runs/b --trainer.logger CSVLogger --model.dropout 0.25"
    ));
    assert!(has_events(&shell, "runs/a") && !has_events(&shell, "runs/b"));
    shell.run_ok("test --run_dir runs/b");
    assert!(shell.read("runs/b/report.html").contains("<td>test_acc</td>"));

    assert_eq!(shell.run_json("report runs")["runs"], serde_json::json!(["runs/a", "runs/b"]));
    assert!(
        shell.read("comparison.html").contains("<td>model.dropout</td><td>0.0</td><td>0.25</td>")
    );
    shell.assert_fails("report runs/c", 1, &["runs/c is not a run directory"]);
}

#[test]
fn tracking_uri_with_password_is_rejected_without_echoing_it() {
    let shell = Shell::new();
    let flags =
        "--trainer.logger MLFlowLogger --trainer.logger.tracking_uri=http://ada:sesame@127.0.0.1:1";
    let output = shell.command(&format!("fit {flags}")).output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(
        message.contains("MLFLOW_TRACKING_PASSWORD") && !message.contains("sesame"),
        "{message}"
    );
    assert_eq!((output.status.code(), shell.path("").read_dir().unwrap().count()), (Some(2), 0));
}

#[test]
fn finders_print_results_without_creating_run() {
    let shell = Shell::new();
    let learning_rate = shell
        .run_json("lr-find --model.hidden=[32] --min_lr 1e-5 --num_training 60")["suggestion"]
        .as_f64();
    assert!((2e-3..0.3).contains(&learning_rate.unwrap()), "{learning_rate:?}");
    assert_eq!(
        shell.run_json("scale-batch-size --model.hidden=[8] --max_val 100")["batch_size"],
        100
    );
    let files: Vec<_> =
        shell.path("").read_dir().unwrap().map(|file| file.unwrap().file_name()).collect();
    assert_eq!(files, ["lr_find.svg"]);
    shell.assert_fails("lr-find --min_lr 20", 2, &["below `max_lr`"]);
}
