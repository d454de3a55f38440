//! Checkpoint retention, and the handling of write and read failures.

use crate::support::*;
use fulmen::prelude::*;
use fulmen::{Checkpoint, Report, SaveRequest};
use proptest::prelude::*;
use std::fs;
use std::path::Path;

fn fit_with_scores(
    trainer: Trainer,
    checkpointing: ModelCheckpoint,
    steps_per_epoch: usize,
    score_values: &[f64],
) -> Result<Report> {
    let mut trainer = trainer.callback(create_score_callback(score_values)).callback(checkpointing);
    trainer.fit(
        &mut Toy::new(),
        (create_scalar_loader(&vec![1.0; steps_per_epoch]), create_scalar_loader(&[0.0])),
    )
}

fn monitor_score() -> ModelCheckpoint {
    ModelCheckpoint::new().monitor("score", Mode::Min)
}

/// The sorted checkpoint names in `directory`, excluding `last`, `previous` and `final`.
fn list_checkpoints(directory: impl AsRef<Path>) -> Vec<String> {
    let names = fs::read_dir(directory)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let names = names.map(|name| name.replace(".safetensors", ""));
    let mut names: Vec<_> =
        names.filter(|name| !["last", "previous", "final"].contains(&name.as_str())).collect();
    names.sort();
    names
}

fn read_step(directory: impl AsRef<Path>, name: &str) -> u64 {
    read_named_checkpoint(directory, name).global_step().unwrap()
}

#[test]
fn periodic_checkpoint_uses_score_of_same_step() {
    let directory = create_temp_dir();
    let checkpointing = monitor_score().every(Span::Steps(2)).filename("{step}-{score:.0f}");
    let report = fit_with_scores(
        create_saving_trainer(&directory).val_check_interval(2),
        checkpointing,
        6,
        &[3.0, 1.0, 2.0],
    )
    .unwrap();
    assert_eq!(list_checkpoints(directory.path().join("checkpoints")), ["step=4-score=1"]);
    assert_eq!(
        Checkpoint::read(report.best_checkpoint.unwrap()).unwrap().weights["w"].double_value(&[]),
        -4.0
    );
}

#[test]
fn last_and_best_are_separate() {
    let directory = create_temp_dir();
    fit_with_scores(
        create_saving_trainer(&directory).max_epochs(3),
        monitor_score(),
        2,
        &[1.0, 2.0, 3.0],
    )
    .unwrap();
    assert_eq!((read_step(&directory, "last"), read_step(&directory, "best")), (6, 2));
}

#[test]
fn nan_is_never_better_than_a_number() {
    for (mode, best_step) in [(Mode::Min, 3), (Mode::Max, 2)] {
        let directory = create_temp_dir();
        fit_with_scores(
            create_saving_trainer(&directory).max_epochs(4),
            monitor_score().monitor("score", mode),
            1,
            &[f64::NAN, 3.0, 2.0, f64::NAN],
        )
        .unwrap();
        assert_eq!(read_step(&directory, "best"), best_step);
    }
}

#[test]
fn top_k_filename_patterns_and_intervals_match_lightning() {
    let list_retained = |checkpointing: ModelCheckpoint| {
        let directory = create_temp_dir();
        let report = fit_with_scores(
            create_saving_trainer(&directory).max_epochs(4),
            checkpointing,
            2,
            &[2.0, 0.5, 3.0, 1.0],
        )
        .unwrap();
        assert_eq!(
            Checkpoint::find_in(&directory).ok(),
            report.best_checkpoint.or(report.last_checkpoint)
        );
        list_checkpoints(directory.path().join("checkpoints"))
    };
    assert_eq!(list_retained(monitor_score().save_top_k(2)), ["epoch=1-step=4", "epoch=3-step=8"]);
    assert_eq!(
        list_retained(monitor_score().save_top_k(2).filename("m{epoch:02d}_{score:.2f}")),
        ["mepoch=01_score=0.50", "mepoch=03_score=1.00"]
    );
    assert_eq!(list_retained(monitor_score().save_top_k(2).filename("same")), ["same", "same-v1"]);
    assert_eq!(list_retained(monitor_score().save_top_k(0)), [""; 0]);
    assert_eq!(list_retained(ModelCheckpoint::new()), ["epoch=3-step=8"]);
    let keep_all = || ModelCheckpoint::new().save_top_k(-1).filename("{step}");
    assert_eq!(list_retained(keep_all().every(Span::Epochs(2))), ["step=4", "step=8"]);
    assert_eq!(list_retained(keep_all().every(Span::Steps(3))), ["step=3", "step=6"]);
    assert_eq!(list_retained(keep_all().every("1 h".parse().unwrap())), [""; 0]);
    assert_eq!(list_retained(keep_all().every("0 s".parse().unwrap())).len(), 8);

    let directory = create_temp_dir();
    assert_fails(
        fit_with_scores(
            create_saving_trainer(&directory),
            monitor_score().filename("{score:.2x}"),
            1,
            &[1.0],
        ),
        &["`score:.2x`"],
    );
    assert_fails(
        fit_with_scores(
            create_saving_trainer(&directory),
            monitor_score().filename("last"),
            1,
            &[1.0],
        ),
        &["is reserved for the run"],
    );
}

#[test]
fn deletion_interrupted_by_kill_completes_on_resume() {
    let directory = create_temp_dir();
    let fit = |epochs| {
        fit_with_scores(
            create_saving_trainer(&directory).max_epochs(epochs),
            monitor_score().filename("{step}"),
            1,
            &[2.0, 1.0, 3.0],
        )
        .unwrap()
    };
    fit(1);
    // A kill before the deletion leaves the replaced file and its ownership record.
    let records = fs::read_dir(directory.path().join(".fulmen")).unwrap();
    let paths = records.map(|entry| entry.unwrap().path());
    let paths = paths.chain([directory.path().join("checkpoints/step=1.safetensors")]);
    let contents: Vec<_> = paths.map(|path| (fs::read(&path).unwrap(), path)).collect();
    fit(2);
    contents.iter().for_each(|(bytes, path)| fs::write(path, bytes).unwrap());
    fit(3);
    assert_eq!(list_checkpoints(directory.path().join("checkpoints")), ["step=2"]);
}

#[test]
fn two_callbacks_never_write_one_file() {
    let directory = create_temp_dir();
    let trainer = create_saving_trainer(&directory).max_epochs(2).callback(monitor_score());
    fit_with_scores(trainer, monitor_score().monitor("score", Mode::Max), 1, &[1.0, 2.0]).unwrap();
    assert_eq!((read_step(&directory, "best"), read_step(&directory, "best-v1")), (1, 2));
}

#[test]
fn weights_only_checkpoint_supports_evaluation_and_init_but_not_resume() {
    let directory = create_temp_dir();
    let best = fit_with_scores(
        create_saving_trainer(&directory),
        monitor_score().save_weights_only(true),
        2,
        &[1.0],
    )
    .unwrap()
    .best_checkpoint
    .unwrap();
    assert_eq!(
        create_bare_trainer()
            .ckpt_path(&best)
            .test(&mut Toy::new(), create_scalar_loader(&[1.0]))
            .unwrap()
            .metrics["test_w"],
        -2.0
    );
    assert_fails(
        create_bare_trainer().ckpt_path(&best).fit(&mut Toy::new(), create_scalar_loader(&[1.0])),
        &["only weights", "init_weights"],
    );
    let mut toy = Toy::new();
    create_bare_trainer().init_weights(&best).fit(&mut toy, create_scalar_loader(&[1.0])).unwrap();
    assert_eq!(toy.weight(), -3.0);
}

#[test]
fn files_of_other_runs_are_preserved_in_shared_directory() {
    let (root, score_values) = (create_temp_dir(), [4.0, 3.0, 2.0, 1.0]);
    let shared = root.path().join("shared");
    let first = fit_with_scores(
        create_saving_trainer(root.path().join("a")).max_epochs(2),
        monitor_score().dirpath(&shared),
        1,
        &score_values,
    );
    let source = first.unwrap().best_checkpoint.unwrap();
    let original_bytes = fs::read(&source).unwrap();
    for was_finished in [false, true] {
        let trainer = create_saving_trainer(root.path().join("b")).max_epochs(4).ckpt_path(&source);
        let report =
            fit_with_scores(trainer, monitor_score().dirpath(&shared), 1, &score_values).unwrap();
        assert_eq!((report.global_step, report.was_finished), (4, was_finished));
    }
    assert_eq!(fs::read(&source).unwrap(), original_bytes);
    assert_eq!(list_checkpoints(&shared), ["best", "best-v1"]);

    let unrelated_run =
        create_saving_trainer(root.path().join("a")).ckpt_path(shared.join("best-v1.safetensors"));
    assert_fails(
        fit_with_scores(unrelated_run, monitor_score(), 1, &score_values),
        &["did not start from `ckpt_path`"],
    );
}

#[test]
fn failed_save_returns_error_and_preserves_previous_file() {
    type FaultInjector = fn(&Path) -> std::io::Result<()>;
    let path_is_directory: FaultInjector = |path| fs::create_dir(path);
    let disk_full: FaultInjector = |path| std::os::unix::fs::symlink("/dev/full", path);
    for (inject_fault, name) in [
        (path_is_directory, "last"),
        (disk_full, "last"),
        (path_is_directory, "best"),
        (disk_full, "best"),
    ] {
        let directory = create_temp_dir();
        fit_with_scores(create_saving_trainer(&directory), monitor_score(), 1, &[2.0, 1.0])
            .unwrap();
        inject_fault(&directory.path().join(format!("checkpoints/.{name}.safetensors.tmp")))
            .unwrap();
        let result = fit_with_scores(
            create_saving_trainer(&directory).max_epochs(2),
            monitor_score(),
            1,
            &[2.0, 1.0],
        );
        assert_fails(result, &["could not write", name]);
        assert_eq!((read_step(&directory, name), read_step(&directory, "last")), (1, 1));
    }
}

#[test]
fn background_save_writes_weights_of_requesting_step() {
    /// Blocks the writer on a FIFO at step 1, and reads the FIFO at step 3.
    struct BlockedWriter(Vec<u8>);
    #[fulmen::hooks]
    impl Callback for BlockedWriter {
        fn on_train_batch_end(
            &mut self,
            _: &mut dyn Module,
            _: &Outcome,
            _: &dyn Batch,
            cx: &mut Context,
        ) -> Result<()> {
            let pipe = cx.run_dir()?.join(".slow.tmp");
            if cx.global_step() == 1 {
                assert!(std::process::Command::new("mkfifo").arg(&pipe).status()?.success());
                cx.request_checkpoint(SaveRequest::new("slow"));
            } else if cx.global_step() == 3 {
                self.0 = fs::read(pipe)?;
            }
            Ok(())
        }
    }
    let directory = create_temp_dir();
    let mut trainer = create_saving_trainer(&directory).callback(BlockedWriter(Vec::new()));
    // `fsync` fails on a FIFO.
    assert_fails(
        trainer.fit(&mut Toy::new(), create_scalar_loader(&[1.0; 3])),
        &["could not write"],
    );
    let written =
        Checkpoint::from_bytes(&trainer.find_callback::<BlockedWriter>().unwrap().0).unwrap();
    assert_eq!((written.global_step().unwrap(), written.weights["w"].double_value(&[])), (1, -1.0));
}

#[test]
fn corrupt_last_checkpoint_warns_and_falls_back_to_previous() {
    let corruptions: [fn(&mut Vec<u8>); 3] =
        [|bytes| bytes.truncate(100), Vec::clear, |bytes| *bytes.last_mut().unwrap() ^= 1];
    for corrupt in corruptions {
        let (directory, mut toy) = (create_temp_dir(), Toy::new());
        let make_trainer = || create_saving_trainer(&directory).save_every(Span::Steps(1));
        make_trainer().max_steps(3).fit(&mut Toy::new(), create_scalar_loader(&[1.0; 5])).unwrap();
        let last = directory.path().join("checkpoints/last.safetensors");
        let mut bytes = fs::read(&last).unwrap();
        corrupt(&mut bytes);
        fs::write(&last, bytes).unwrap();

        let report = make_trainer().fit(&mut toy, create_scalar_loader(&[1.0; 5])).unwrap();
        assert_eq!(
            (count_notices(&report, "last.safetensors"), count_notices(&report, "from step 2")),
            (1, 1)
        );
        assert_eq!((toy.weight(), read_logged_metric(&directory, "x").len()), (-5.0, 5));
    }
}

#[test]
fn run_without_usable_checkpoint_is_not_restarted() {
    let directory = create_temp_dir();
    let last = create_saving_trainer(&directory)
        .fit(&mut Toy::new(), create_scalar_loader(&[1.0]))
        .unwrap()
        .last_checkpoint
        .unwrap();
    let bytes = fs::read(&last).unwrap();
    let offset = bytes.windows(11).position(|window| window == br#"version\":1"#).unwrap();
    fs::write(&last, [&bytes[..offset + 10], b"9", &bytes[offset + 11..]].concat()).unwrap();
    assert_fails(
        create_saving_trainer(&directory).fit(&mut Toy::new(), create_scalar_loader(&[1.0])),
        &["version 9", "upgrade"],
    );
    fs::write(&last, "junk").unwrap();
    assert_fails(
        create_saving_trainer(&directory).fit(&mut Toy::new(), create_scalar_loader(&[1.0])),
        &["no earlier one"],
    );
    fs::remove_file(&last).unwrap();
    assert_fails(
        create_saving_trainer(&directory).fit(&mut Toy::new(), create_scalar_loader(&[1.0])),
        &["is missing"],
    );
    assert_eq!(read_logged_metric(&directory, "x"), [(1, 1.0)]);
}

#[test]
fn concurrent_fits_cannot_share_run_directory() {
    struct NestedFit;
    #[fulmen::hooks]
    impl Callback for NestedFit {
        fn on_train_start(&mut self, _: &mut dyn Module, cx: &mut Context) -> Result<()> {
            create_saving_trainer(cx.run_dir()?)
                .fit(&mut Toy::new(), create_scalar_loader(&[1.0]))
                .map(drop)
        }
    }
    let directory = create_temp_dir();
    assert_fails(
        create_saving_trainer(&directory)
            .callback(NestedFit)
            .fit(&mut Toy::new(), create_scalar_loader(&[1.0])),
        &["another fit is running"],
    );
    create_saving_trainer(&directory).fit(&mut Toy::new(), create_scalar_loader(&[1.0])).unwrap();
}

#[test]
fn custom_checkpoint_state_round_trips_through_hooks() {
    define_toy_task!(CustomState and {
        fn on_save_checkpoint(&mut self, checkpoint: &mut Checkpoint, _: &mut Context) -> Result<()> {
            checkpoint.state.put("custom", &f64::NEG_INFINITY)
        }
        fn on_load_checkpoint(&mut self, checkpoint: &mut Checkpoint, _: &mut Context) -> Result<()> {
            self.event_log.add(checkpoint.state.get::<f64>("custom")?)
        }
    });
    let (directory, mut task) = (create_temp_dir(), CustomState::new());
    for epochs in [1, 2] {
        create_saving_trainer(&directory)
            .max_epochs(epochs)
            .fit(&mut task, create_scalar_loader(&[1.0]))
            .unwrap();
    }
    assert_eq!(task.event_log.take(), ["-inf"]);
}

#[test]
fn checkpoint_corruption_is_always_detected() {
    let directory = create_temp_dir();
    let last = create_saving_trainer(&directory)
        .fit(&mut Net::new(), DataLoader::new(create_point_dataset(4), 4))
        .unwrap()
        .last_checkpoint
        .unwrap();
    let bytes = fs::read(last).unwrap();
    proptest!(crate::guarantees::create_proptest_config(300), |(offset in 0..bytes.len(), xor_mask in 1..=255u8, is_truncated in any::<bool>())| {
        let mut corrupted = bytes.clone();
        if is_truncated { corrupted.truncate(offset) } else { corrupted[offset] ^= xor_mask }
        let is_padding = !is_truncated && bytes[offset] == b' ' && corrupted[offset].is_ascii_whitespace();
        prop_assert!(is_padding || Checkpoint::from_bytes(&corrupted).is_err());
    });
    let oversized_header = [&(1u64 << 40).to_le_bytes(), &bytes[8..]].concat();
    assert_fails(Checkpoint::from_bytes(&oversized_header), &["not a safetensors file"]);
}
