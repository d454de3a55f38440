//! Merging of configs and flags, and config errors.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::shell::Shell;

fn resolve_config(shell: &Shell, flags: &str) -> Value {
    shell.run_json(&format!("fit --print_config {flags}"))
}

#[test]
fn later_files_override_earlier_files_and_flags_override_both() {
    let shell = Shell::new();
    shell.write(
        "a.yaml",
        "trainer: {max_epochs: 1, min_epochs: 1, accumulate_grad_batches: {0: 4, 3: 2}}\n\
         model: {dropout: 0.1}",
    );
    shell.write(
        "b.yaml",
        "trainer.max_epochs: 2\ntrainer: {max_steps: 2, accumulate_grad_batches: {1: 8}}\n\
         model:\ndata:",
    );
    let config = resolve_config(
        &shell,
        "--trainer.max_steps 3 --config a.yaml -c b.yaml --model.hidden=[64,64]",
    );
    let limits =
        ["min_epochs", "max_epochs", "max_steps"].map(|key| config["trainer"][key].clone());
    assert_eq!(limits, [1, 2, 3]);
    assert_eq!(config["trainer"]["accumulate_grad_batches"], json!({ "1": 8 }));
    assert_eq!(
        config["model"],
        json!({ "class_path": "Mlp", "init_args": { "hidden": [64, 64], "dropout": 0.1 } })
    );
    assert_eq!(config["seed_everything"], 0);
}

#[test]
fn class_change_keeps_compatible_arguments() {
    let shell = Shell::new();
    shell.write(
        "c.yaml",
        "model: {class_path: Cnn, init_args: {channels: [8], hidden: 4, dropout: 0.3}}",
    );
    assert_eq!(
        resolve_config(&shell, "-c c.yaml --model Gpt")["model"]["init_args"]["dropout"],
        0.3
    );
    assert!(
        shell.run_ok("fit --print_config -c c.yaml --model Gpt").err.contains("channels, hidden")
    );
    shell.write(
        "adam.yaml",
        shell.run_ok("fit --print_config --optimizer Adam --optimizer.lr 0.5").out,
    );
    let adamw = &resolve_config(&shell, "-c adam.yaml --optimizer AdamW")["optimizer"]["init_args"];
    assert_eq!([&adamw["lr"], &adamw["weight_decay"]], [0.5, 0.01]);
    shell.assert_fails("fit -c c.yaml --model.hidden 3 --model Gpt", 2, &["--model.hidden"]);
}

#[test]
fn lightning_class_paths_and_list_flags_are_accepted() {
    let config = resolve_config(
        &Shell::new(),
        "--trainer.callbacks+=lightning.pytorch.callbacks.EarlyStopping --trainer.callbacks.monitor val_acc \
         --trainer.callbacks+=ModelCheckpoint --trainer.callbacks.0.init_args.patience 7 \
         --optimizer torch.optim.AdamW --lr_scheduler lightning.pytorch.cli.ReduceLROnPlateau \
         --lr_scheduler.init_args.monitor val_loss",
    );
    let callbacks = &config["trainer"]["callbacks"];
    assert_eq!(
        [&callbacks[0]["class_path"], &callbacks[1]["class_path"]],
        ["EarlyStopping", "ModelCheckpoint"]
    );
    assert_eq!(callbacks[0]["init_args"]["patience"], 7);
    assert_eq!(config["optimizer"]["init_args"]["weight_decay"], 0.01);
    assert_eq!(config["lr_scheduler"]["monitor"], "val_loss");
}

#[test]
fn dotted_flag_modifies_last_list_item_and_full_value_replaces_list() {
    let shell = Shell::new();
    shell.write("c.yaml", "data: {augment: [flip, {random_crop: 1}]}");
    let augment = |flag| {
        resolve_config(&shell, &format!("-c c.yaml {flag}"))["data"]["init_args"]["augment"].take()
    };
    assert_eq!(augment("--data.augment.random_crop 2"), json!(["flip", { "random_crop": 2 }]));
    assert_eq!(augment("--data.augment={random_crop:~2}"), json!([{ "random_crop": 2 }]));
    shell.assert_fails("fit -c c.yaml --data.augment.2 flip", 2, &["2 items"]);
}

#[test]
fn config_encodings_and_spellings_resolve_identically() {
    let shell = Shell::new();
    let clean = "trainer:\n  max_steps: 1000\n  logger: false\ndata:\n  class_path: Npz\n  path: '007'\n  \
                 drop_last: true\n  batch_size: 1000\noptimizer:\n  class_path: Adam\n  lr: 0.001\n";
    shell.write("clean.yaml", clean);
    let expected = resolve_config(&shell, "-c clean.yaml");
    let respelled = (clean.replace("1000", "1e3").replace("false", "No").replace("true", "Yes"))
        .replace("'007'", "007")
        .replace("0.001", "'1e-3'  # as PyYAML writes it");
    let utf16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let windows = format!("\u{feff}---\n{clean}\n\n").replace('\n', "\r\n");
    for content in [
        respelled.into_bytes(),
        utf16,
        windows.into_bytes(),
        [b"# caf\xe9\n", clean.as_bytes()].concat(),
    ] {
        shell.write("c.yaml", &content);
        assert_eq!(
            resolve_config(&shell, "-c c.yaml"),
            expected,
            "{}",
            String::from_utf8_lossy(&content)
        );
    }
    shell.write("empty.yaml", "");
    shell.write("comments.yaml", "---\n# nothing yet\n");
    assert_eq!(resolve_config(&shell, "-c clean.yaml -c empty.yaml -c comments.yaml"), expected);
    assert!(shell.run_ok("fit --print_config -c empty.yaml").err.contains("empty.yaml is empty"));
}

#[test]
fn printed_config_round_trips() {
    let shell = Shell::new();
    let flags = "--trainer.limit_val_batches 1 --trainer.limit_test_batches 1.0 --trainer.max_time 90~min \
                 --trainer.default_root_dir no --data.augment=[{random_crop:~2},flip] --optimizer SGD \
                 --lr_scheduler LambdaLR --lr_scheduler.lr_lambda={0:~1e-9,10:~1}";
    shell.write("c.yaml", shell.run_ok(&format!("fit --print_config {flags}")).out);
    let config = resolve_config(&shell, "-c c.yaml");
    assert_eq!(config, resolve_config(&shell, flags));
    assert_ne!(config["trainer"]["limit_val_batches"], config["trainer"]["limit_test_batches"]);
}

#[test]
fn config_error_reports_line_and_fix() {
    let shell = Shell::new();
    let cases: &[(&str, &[&str])] = &[
        ("trainer:\n  max_epoch: 3", &["c.yaml:2", "trainer.max_epoch", "`max_epochs`"]),
        ("\nmax_epochs: 3", &["c.yaml:2", "`trainer.max_epochs`"]),
        ("model:\n  class_path: Cnnn", &["c.yaml:2", "`Cnn`"]),
        ("model:\n  class_path: Cnn\n  init_arg: {}", &["c.yaml:3", "`init_args`"]),
        ("data:\n  init_args:\n    batchsize: 3", &["c.yaml:3", "`batch_size`"]),
        (
            "data:\n  shuffle: true\n  batch_size: 0",
            &["c.yaml:3", "batch_size", "positive integer"],
        ),
        ("data:\n  augment:\n    - flip\n    - flop", &["c.yaml:4", "augment.1", "`flip`"]),
        ("data: Idx", &["c.yaml:1", "`path` is required"]),
        ("model: {dropout: lots}", &["c.yaml:1", "dropout", "a number"]),
        ("trainer:\n  min_steps: 1\n  log_every_n_steps: 0", &["c.yaml:3", "at least 1"]),
        ("trainer:\n\tmax_epochs: 3", &["c.yaml", "line 2", "tabs"]),
        ("trainer:\n  max_epochs:3", &["c.yaml:1", "`key: value`"]),
        ("seed_everything:\u{a0}1\nmodel: Mlp", &["line 1", "no-break space"]),
        ("model: Mlp\nmodel: Cnn", &["c.yaml", "line 2", "duplicate"]),
        ("optimizer: transformers.AdamW", &["c.yaml:1", "unknown optimizer"]),
        ("optimizer: {class_path: SGD, lr: -1}", &["c.yaml:1", "lr"]),
        ("optimizer: [SGD, Adam]", &["c.yaml:1", "one optimizer"]),
        ("optimizer: SGD\nlr_scheduler: [LinearLR, LinearLR]", &["c.yaml:2", "one lr_scheduler"]),
        ("lr_scheduler: LinearLR", &["c.yaml:1", "needs an `optimizer`"]),
        ("optimizer: SGD\nlr_scheduler: ReduceLROnPlateau", &["c.yaml:2", "`monitor`"]),
    ];
    for (yaml, fragments) in cases {
        shell.write("c.yaml", yaml);
        shell.assert_fails("fit --config c.yaml", 2, fragments);
    }
    assert!(!shell.path("runs").exists());
}

#[test]
fn unsupported_lightning_name_reports_alternative() {
    let shell = Shell::new();
    shell.assert_fails(
        "fit --trainer.detect_anomaly",
        2,
        &["`detect_anomaly`", "`first_non_finite`"],
    );
    let callback = "fit --trainer.callbacks+=lightning.pytorch.callbacks.LearningRateFinder";
    shell.assert_fails(callback, 2, &["run `lr-find`"]);
}

#[test]
fn usage_error_exits_with_status_2() {
    let shell = Shell::new();
    let cases: &[(&str, &[&str])] = &[
        ("", &["fit", "--help"]),
        ("tset", &["`test`"]),
        ("fit c.yaml", &["--config"]),
        ("fit --config absent.yaml", &["absent.yaml"]),
        ("fit --confg c.yaml", &["`config`"]),
        ("fit --run_dir", &["--run_dir"]),
        ("fit --output x.csv", &["predict"]),
        ("fit --model.hidden 64,64", &["--model.hidden", "[1, 2]"]),
        ("fit --model.dropout 1.5", &["dropout"]),
        ("fit --data.val_fraction 1", &["val_fraction"]),
        ("fit --model Gpt", &["--data Text"]),
        ("fit --model Cnn --model.channels=[2,2,2,2]", &["at most 3"]),
    ];
    cases.iter().for_each(|(line, fragments)| shell.assert_fails(line, 2, fragments));
}

#[test]
fn config_exceeding_limits_is_rejected() {
    let shell = Shell::new();
    let aliases =
        (1..30).map(|level| format!("a{level}: &a{level} [*a{0}, *a{0}, *a{0}]\n", level - 1));
    for (yaml, fragment) in [
        ("#".repeat(2 << 20), "1 MiB"),
        (format!("model: {}{}", "[".repeat(50), "]".repeat(50)), "nest"),
        (format!("a0: &a0 [1]\n{}", aliases.collect::<String>()), "values"),
        (format!("{}b: 1", "a.".repeat(100)), "32 parts"),
    ] {
        shell.write("c.yaml", yaml);
        shell.assert_fails("fit --config c.yaml", 2, &[fragment]);
    }
}

#[test]
fn help_and_schema_cover_every_option() {
    let shell = Shell::new();
    let (help, schema) = (shell.run_ok("fit --help").out, shell.run_json("schema"));
    let config = resolve_config(&shell, "--optimizer AdamW --lr_scheduler LinearLR");
    let keys = |map: &Value| map.as_object().unwrap().keys().cloned().collect::<Vec<_>>();
    for section in ["model", "data", "optimizer", "lr_scheduler"] {
        for key in keys(&config[section]["init_args"]) {
            assert!(help.contains(&format!("--{section}.{key} ")), "{key}");
            assert!(
                schema["properties"][section].to_string().contains(&format!("\"{key}\"")),
                "{key}"
            );
        }
    }
    for key in keys(&config["trainer"]) {
        assert!(help.contains(&format!("--trainer.{key}")), "{key}");
        assert!(schema["properties"]["trainer"]["properties"][&key].is_object(), "{key}");
    }
    let cnn = shell.run_ok("fit --model.help Cnn").out;
    assert!(cnn.contains(
        "--model.hidden INTEGER  (default: 128)\n        The width of the hidden layer.\n"
    ));
    assert!(!cnn.contains("Mlp"));
}

const SECTIONS: &[&str] = &[
    "model",
    "data",
    "optimizer",
    "lr_scheduler",
    "trainer",
    "trainer.callbacks",
    "trainer.callbacks+",
];
const KEYS: &[&str] = &[
    "",
    "",
    "",
    ".class_path",
    ".init_args",
    ".0",
    ".hidden",
    ".augment+",
    ".lr",
    ".betas",
    ".schedulers",
    ".milestones",
    ".lr_lambda",
    ".max_lr",
    ".total_steps",
    ".T_0",
    ".max_time",
    ".probes",
    ".interval",
];
const SCALARS: &[&str] = &[
    "",
    "null",
    "true",
    "0",
    "1",
    "-1",
    "0.5",
    "1e300",
    "18446744073709551615",
    "é",
    "Cnn",
    "Text",
    "SGD",
    "SequentialLR",
    "LambdaLR",
    "OneCycleLR",
    "CosineAnnealingWarmRestarts",
    "EarlyStopping",
    "flip",
    "*a",
];

fn flag_strategy() -> impl Strategy<Value = String> {
    let value = select(SCALARS).prop_map(String::from).prop_recursive(3, 8, 2, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3)
                .prop_map(|items| format!("[{}]", items.join(", "))),
            (select(KEYS), inner)
                .prop_map(|(key, value)| format!("{{{}: {value}}}", key.trim_start_matches('.'))),
        ]
    });
    (select(SECTIONS), select(KEYS), value)
        .prop_map(|(section, key, value)| format!("--{section}{key}={value}"))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    /// `test` without weights always ends in a config error (status 2); a panic has status 1.
    #[test]
    fn arbitrary_flags_do_not_panic(flags in prop::collection::vec(flag_strategy(), 1..4)) {
        let arguments = ["test".to_owned(), "--optimizer=Adam".to_owned()].into_iter().chain(flags);
        let error = fulmen_zoo::cli().run_with(arguments).unwrap_err();
        prop_assert_eq!(fulmen::exit_status(&error), 2, "{:#}", error);
        prop_assert!(!error.to_string().contains("panic"), "{}", error);
    }
}
