//! `fit`: run directories, resuming, extending and hooks.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::shell::Shell;

const SMALL_FIT: &str =
    "fit --model.hidden=[16] --model.dropout 0.2 --data.augment=[{random_crop:~1}]";

#[test]
fn fit_without_arguments_learns_digits() {
    let shell = Shell::new();
    shell.run_ok("fit");
    let accuracy = shell.run_json("test --run_dir runs/version_0")["test_acc"].as_f64().unwrap();
    assert!(accuracy >= 0.95, "{accuracy}");
    assert_eq!(shell.read_last_checkpoint("runs/version_0").epoch().unwrap(), 30);
}

#[test]
fn max_steps_overrides_default_epochs() {
    let shell = Shell::new();
    shell.run_ok(&format!(
        "{SMALL_FIT} --run_dir r --trainer.limit_train_batches 1 --trainer.max_steps 33"
    ));
    assert_eq!(shell.read_last_checkpoint("r").global_step().unwrap(), 33);
}

#[test]
fn repeated_command_reports_finished_run() {
    let shell = Shell::new();
    let fit = format!(
        "{SMALL_FIT} --run_dir r --trainer.max_epochs 2 --trainer.callbacks+=EarlyStopping \
         --trainer.callbacks.monitor val_loss --trainer.skip_hooks+=on_train_end"
    );
    let first = shell.run_json(&fit);
    let (config, metrics) = (shell.read("r/config.yaml"), shell.read("r/metrics.csv"));
    assert!(shell.run_ok(&fit).err.contains("finished"));
    assert!(shell.run_ok("fit --run_dir r").err.contains("finished"));
    assert_eq!(shell.run_json(&fit), first);
    assert_eq!(shell.run_ok(&format!("{fit} --print_config")).out, config);
    assert_eq!(shell.read("r/metrics.csv"), metrics);
}

#[test]
fn extended_run_equals_uninterrupted_run_for_any_worker_count() {
    let shell = Shell::new();
    shell.run_ok(&format!("{SMALL_FIT} --run_dir uninterrupted --trainer.max_epochs 3"));
    shell.run_ok(&format!("{SMALL_FIT} --run_dir extended --trainer.max_epochs 1"));
    assert!(!shell.have_equal_weights("uninterrupted", "extended"));
    shell.run_ok("fit --run_dir extended --trainer.max_epochs 3 --data.num_workers 2");
    assert!(shell.have_equal_weights("uninterrupted", "extended"));
    assert_eq!(shell.read("extended/metrics.csv"), shell.read("uninterrupted/metrics.csv"));
}

#[test]
fn ckpt_path_resumes_in_new_directory() {
    let shell = Shell::new();
    shell.run_ok(&format!("{SMALL_FIT} --run_dir uninterrupted --trainer.max_epochs 2"));
    shell.run_ok(&format!("{SMALL_FIT} --run_dir first --trainer.max_epochs 1"));
    shell.run_ok("fit --ckpt_path first/checkpoints/last.safetensors --trainer.max_epochs 2");
    assert!(shell.have_equal_weights("uninterrupted", "runs/version_0"));
}

#[test]
fn stored_config_reproduces_run_unless_seed_changes() {
    let shell = Shell::new();
    shell.run_ok(&format!("{SMALL_FIT} --run_dir a --trainer.max_epochs 1 --optimizer SGD"));
    shell.run_ok("fit --config a/config.yaml --run_dir b");
    shell.run_ok("fit --config a/config.yaml --run_dir c --seed_everything 1");
    assert!(shell.have_equal_weights("a", "b"));
    assert!(!shell.have_equal_weights("a", "c"));
}

#[test]
fn sigterm_exits_with_143_and_resume_is_bit_exact() {
    let shell = Shell::new();
    let fit = format!(
        "{SMALL_FIT} --run_dir interrupted --trainer.max_epochs -1 --trainer.save_every 5~steps"
    );
    let mut child = shell.command(&fit).stderr(Stdio::null()).spawn().unwrap();
    let deadline = Instant::now() + Duration::from_secs(120);
    while Instant::now() < deadline
        && !shell.path("interrupted/checkpoints/last.safetensors").exists()
    {
        assert_eq!(child.try_wait().unwrap(), None);
        std::thread::sleep(Duration::from_millis(5));
    }
    let term = format!("kill -TERM {}", child.id());
    assert!(Command::new("sh").args(["-c", &term]).status().unwrap().success());
    assert_eq!(child.wait().unwrap().code(), Some(143));

    let epochs = shell.read_last_checkpoint("interrupted").epoch().unwrap() + 2;
    shell.run_ok(&format!("fit --run_dir interrupted --trainer.max_epochs {epochs}"));
    shell.run_ok(&format!("{SMALL_FIT} --run_dir uninterrupted --trainer.max_epochs {epochs}"));
    assert!(shell.have_equal_weights("interrupted", "uninterrupted"));
}

#[test]
fn resume_rejects_fixed_option_change_by_name() {
    let shell = Shell::from_fixture("mlp");
    let yaml = "trainer: {max_epochs: 1}\nmodel: {hidden: [16, 12]}\noptimizer: Adam\n";
    shell.write("plain.yaml", yaml);
    shell.write("c.yaml", format!("{yaml}lr_scheduler: {{class_path: ExponentialLR, gamma: 0.5}}"));
    shell.run_ok("fit --config c.yaml --run_dir r");
    let config = shell.read("r/config.yaml");
    for (change, name) in [
        ("--model.dropout 0.5", "dropout"),
        ("--model.hidden=[8]", "hidden"),
        ("--data.batch_size 8", "batch_size"),
        ("--data.augment=[flip]", "augment"),
        ("--optimizer.lr 0.1", "lr"),
        ("--lr_scheduler.interval step", "interval"),
        ("--seed_everything 5", "seed"),
        ("--init_weights init.safetensors", "init_weights"),
        ("--config plain.yaml", "lr_scheduler"),
    ] {
        shell.assert_fails(&format!("fit --run_dir r --trainer.max_epochs 2 {change}"), 2, &[name]);
    }
    assert_eq!(shell.read("r/config.yaml"), config);
}

#[test]
fn resume_accepts_moved_data_and_rejects_changed_data() {
    let shell = Shell::from_fixture("gpt");
    shell.run_ok("fit --config config.json --run_dir r --trainer.max_steps 2");
    shell.write("other.txt", shell.read("text.txt").replace("rain", "snow"));
    std::fs::rename(shell.path("text.txt"), shell.path("moved.txt")).unwrap();
    shell.assert_fails(
        "fit --run_dir r --trainer.max_steps 4 --data.path other.txt",
        2,
        &["fingerprint"],
    );
    shell.run_ok("fit --run_dir r --trainer.max_steps 4 --data.path moved.txt");
    assert_eq!(shell.read_last_checkpoint("r").global_step().unwrap(), 4);
}

#[test]
fn hooks_are_traced_and_skipped() {
    let shell = Shell::new();
    let count = |run: &str, hook: &str| {
        shell.read(&format!("{run}/hooks.txt")).lines().filter(|line| *line == hook).count()
    };
    let fit = format!(
        "{SMALL_FIT} --trainer.max_epochs 2 --trainer.limit_train_batches 3 --trainer.trace_hooks true"
    );
    shell.run_ok(&format!("{fit} --run_dir all"));
    shell.run_ok(&format!("{fit} --run_dir some --trainer.skip_hooks=[on_train_epoch_end]"));
    assert_eq!([count("all", "training_step"), count("all", "on_train_epoch_end")], [6, 2]);
    assert_eq!([count("some", "training_step"), count("some", "on_train_epoch_end")], [6, 0]);
    shell.assert_fails("fit --trainer.skip_hooks=[on_keyboard_interrupt]", 2, &["on_exception"]);
}

#[test]
fn check_resume_covers_every_safe_point_and_writes_no_file() {
    let shell = Shell::new();
    let check = format!(
        "{} --optimizer AdamW --lr_scheduler OneCycleLR --lr_scheduler.max_lr 0.01 \
         --trainer.callbacks+=ModelCheckpoint --trainer.callbacks.dirpath kept",
        SMALL_FIT.replacen("fit", "check-resume", 1)
    );
    assert!(shell.run_json(&check)["safe_points"].as_u64().unwrap() > 8);
    assert_eq!(shell.path("").read_dir().unwrap().count(), 0);
}

#[test]
fn each_recipe_trains() {
    let recipes = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../recipes");
    for (name, data) in [("mlp", ""), ("cnn", "--data.path ."), ("gpt", "--data.path text.txt")] {
        let shell = Shell::from_fixture(name);
        std::fs::copy(recipes.join(format!("{name}.yaml")), shell.path("recipe.yaml")).unwrap();
        let short = "--trainer.max_epochs 2 --trainer.val_check_interval 1~steps \
                     --trainer.limit_train_batches 2";
        shell.run_ok(&format!("fit --config recipe.yaml --run_dir r {short} {data}"));
        assert!(shell.run_json("validate --run_dir r")["val_loss"].is_f64(), "{name}");
    }
}
