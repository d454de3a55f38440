//! The project that `cargo fulmen new` generates. Its own test runs here too.

use crate::shell::Shell;

#[allow(dead_code)]
#[path = "../../../cargo-fulmen/template/src/main.rs"]
mod project;

#[test]
fn template_config_trains_a_spiral_classifier() {
    let shell = Shell::new();
    let config = concat!(env!("CARGO_MANIFEST_DIR"), "/../cargo-fulmen/template/config.yaml");
    let run_dir = format!("--run_dir={}", shell.path("run").display());
    let quiet = ["--trainer.enable_progress_bar=false", "--trainer.enable_model_summary=false"];
    let fit =
        ["fit", "--config", config, "--trainer.max_epochs=5", &run_dir].into_iter().chain(quiet);
    project::cli().run_with(fit).unwrap();
    project::cli().run_with(["test", &run_dir]).unwrap();
    let accuracy = shell.read_csv_column("run/metrics-test.csv", "test_acc")[0];
    assert!(accuracy > 0.9, "{accuracy}");
}
