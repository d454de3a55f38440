//! Probes that are configured in YAML.

use std::path::Path;

use crate::shell::Shell;

#[test]
fn cnn_recipe_reports_dead_units_and_heat_maps_with_identical_weights() {
    let shell = Shell::from_fixture("cnn");
    for name in ["cnn.yaml", "cnn-probes.yaml"] {
        let recipe = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../recipes").join(name);
        std::fs::copy(recipe, shell.path(name)).unwrap();
    }
    let limit_flags = "--data.path . --trainer.max_epochs 3 --trainer.limit_train_batches 1";
    shell.run_ok(&format!("fit --config cnn.yaml {limit_flags} --run_dir plain"));
    shell.run_ok(&format!(
        "fit --config cnn.yaml --config cnn-probes.yaml {limit_flags} --trainer.profiler true --run_dir probed"
    ));
    assert!(shell.have_equal_weights("plain", "probed"));

    for relu in ["relus.0", "relus.1", "fc_relu"] {
        assert_eq!(
            shell.read_csv_column("probed/metrics.csv", &format!("dead_units/{relu}")).len(),
            3
        );
    }
    assert_eq!(
        shell.read_csv_column("probed/artifacts/dead_units/step-000003.csv", "units"),
        [128., 32., 64.]
    );
    let heat_maps = shell.path("probed/artifacts/heat_map/validate/convs.0/weight");
    assert_eq!(heat_maps.read_dir().unwrap().count(), 3);
}

#[test]
fn probing_every_module_of_gpt_in_both_directions_gives_identical_weights() {
    let shell = Shell::from_fixture("gpt");
    let probes = ["forward", "gradient"].map(|direction| {
        ["stats", "histogram", "first_non_finite"].map(|function| {
            format!(
                "{{function: {function}, direction: {direction}, name: {function}_{direction}}}"
            )
        })
    });
    shell.write("probes.yaml", format!("trainer: {{probes: [{}]}}", probes.concat().join(", ")));
    let fit = "fit --model Gpt --model.layers 1 --model.width 16 --model.dropout 0.1 --data Text \
               --data.path text.txt --data.context 8 --trainer.max_steps 3";
    shell.run_ok(&format!("{fit} --run_dir plain"));
    shell.run_ok(&format!("{fit} --config probes.yaml --run_dir probed"));
    assert!(shell.have_equal_weights("plain", "probed"));
    let norms =
        shell.read_csv_column("probed/metrics.csv", "stats_gradient/blocks.0.qkv/output_grad/norm");
    assert!(norms[0] > 0.0);
}

#[test]
fn probed_gradients_are_unaffected_by_loss_scaling_and_rank_count() {
    let shell = Shell::new();
    let format_probe = |of| {
        format!(
            "{{function: stats, name: {of}, direction: gradient, path: head, args: {{of: {of}}}}}"
        )
    };
    shell.write(
        "p.yaml",
        format!(
            "trainer: {{probes: [{}, {}]}}",
            format_probe("outputs"),
            format_probe("parameters")
        ),
    );
    let measure_norms = |run: &str, flags: &str| {
        let limit_flags = "--model.hidden=[] --data.shuffle false --trainer.max_steps 1";
        shell.run_ok(&format!("fit --config p.yaml {limit_flags} --run_dir {run} {flags}"));
        ["outputs/head/output_grad/norm", "parameters/head/weight_grad/norm"]
            .map(|name| shell.read_csv_column(&format!("{run}/metrics.csv"), name)[0])
    };
    let plain = measure_norms("plain", "");
    // Rank 0's batch is the first half of twice as many samples.
    for actual in [
        measure_norms("half", "--trainer.precision 16-mixed"),
        measure_norms("ranks", "--trainer.devices 2"),
    ] {
        assert!(
            actual.iter().zip(plain).all(|(actual, plain)| (actual / plain - 1.0).abs() < 0.01),
            "{actual:?}"
        );
    }
}
