//! A run replaces or deletes only the files that it wrote.

use crate::support::*;
use fulmen::callbacks::{LambdaCallback, PredictionWriter};
use fulmen::prelude::*;
use fulmen::{Report, SaveRequest};
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

/// Every epoch has a better score than the previous one.
fn fit_improving(trainer: Trainer, callback: ModelCheckpoint, epochs: i64) -> Result<Report> {
    let trainer = trainer.max_epochs(epochs).callback(create_score_callback(&[4.0, 3.0, 2.0, 1.0]));
    let mut trainer = trainer.callback(callback.monitor("score", Mode::Min));
    trainer.fit(&mut Toy::new(), (create_scalar_loader(&[1.5]), create_scalar_loader(&[0.0])))
}

fn fit_default(run_dir: &Path, epochs: i64) -> Result<Report> {
    fit_improving(create_saving_trainer(run_dir), ModelCheckpoint::new(), epochs)
}

fn read_text(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap()
}

#[test]
fn first_fit_rejects_directory_with_conflicting_file() {
    for name in ["metrics.csv", "report.html", "hooks.txt", "checkpoints/model.safetensors"] {
        let directory = create_temp_dir();
        let path = directory.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, "user data").unwrap();
        // The first rejection must not turn the directory into one that the run owns.
        for _ in 0..2 {
            let mut trainer = create_saving_trainer(&directory).trace_hooks(true);
            assert_fails(
                trainer.fit(&mut Toy::new(), create_scalar_loader(&[1.0])),
                &[name, "`run_dir`"],
            );
            assert_eq!(read_text(&path), "user data");
        }
    }
}

#[test]
fn unowned_profile_trace_and_artifact_are_kept_as_backups() {
    let directory = create_temp_dir();
    fit_default(directory.path(), 1).unwrap();
    let names = ["profile.txt", "profile.json", "hooks.txt", "artifacts/note/step-000002.txt"];
    fs::create_dir_all(directory.path().join("artifacts/note")).unwrap();
    names.iter().for_each(|name| fs::write(directory.path().join(name), "user data").unwrap());
    for epochs in [2, 3] {
        let log_note = LambdaCallback::new().on_train_epoch_end(|_, cx| cx.log_text("note", "run"));
        let trainer =
            create_saving_trainer(&directory).profiler(true).trace_hooks(true).callback(log_note);
        fit_improving(trainer, ModelCheckpoint::new(), epochs).unwrap();
    }
    for name in names {
        assert_eq!(read_text(directory.path().join(format!("{name}.old"))), "user data");
        assert_ne!(read_text(directory.path().join(name)), "user data");
        assert!(!directory.path().join(format!("{name}.old.1")).exists(), "{name}");
    }
}

#[test]
fn checkpoint_replaced_by_user_is_neither_overwritten_nor_deleted() {
    let directory = create_temp_dir();
    let best = fit_default(directory.path(), 1).unwrap().best_checkpoint.unwrap();
    fs::write(&best, "user data").unwrap();
    let new_best = fit_default(directory.path(), 3).unwrap().best_checkpoint.unwrap();
    assert_eq!(read_text(&best), "user data");
    assert_eq!(fulmen::Checkpoint::read(new_best).unwrap().global_step().unwrap(), 3);
}

#[test]
fn run_without_recovery_checkpoint_is_not_restarted() {
    let directory = create_temp_dir();
    fit_default(directory.path(), 2).unwrap();
    for name in ["last", "previous", "final"] {
        fs::remove_file(directory.path().join(format!("checkpoints/{name}.safetensors"))).unwrap();
    }
    assert_fails(fit_default(directory.path(), 1), &["best.safetensors", "`init_weights`"]);
    assert_eq!(read_named_checkpoint(&directory, "best").global_step().unwrap(), 2);

    fs::remove_dir_all(directory.path().join("checkpoints")).unwrap();
    fit_default(directory.path(), 1).unwrap();
    assert!(read_text(directory.path().join("metrics.csv.old")).contains("\n1,2,"));
}

#[test]
fn failure_between_best_and_first_recovery_checkpoint_restarts_bit_exactly() {
    let (uninterrupted, failed) = (create_temp_dir(), create_temp_dir());
    fit_default(uninterrupted.path(), 2).unwrap();
    let obstacle = failed.path().join("checkpoints/.last.safetensors.tmp");
    fs::create_dir_all(&obstacle).unwrap();
    assert_fails(fit_default(failed.path(), 2), &["last.safetensors"]);
    assert_eq!(read_named_checkpoint(&failed, "best").global_step().unwrap(), 1);
    fs::remove_dir(obstacle).unwrap();
    fit_default(failed.path(), 2).unwrap();
    for name in ["checkpoints/best.safetensors", "checkpoints/last.safetensors", "metrics.csv"] {
        let [expected, actual] =
            [&uninterrupted, &failed].map(|run| fs::read(run.path().join(name)).unwrap());
        assert!(expected == actual, "{name} differs");
    }
}

#[test]
fn copied_run_keeps_original_checkpoints_in_external_dirpath() {
    let root = create_temp_dir();
    let [original, copy, shared] =
        ["original", "copy", "shared"].map(|name| root.path().join(name));
    let fit = |run_dir: &Path, epochs| {
        let callback = ModelCheckpoint::new().dirpath(&shared).filename("{step}");
        fit_improving(create_saving_trainer(run_dir), callback, epochs)
            .unwrap()
            .best_checkpoint
            .unwrap()
    };
    let original_best = fit(&original, 1);
    assert!(Command::new("cp").arg("-a").args([&original, &copy]).status().unwrap().success());
    let copy_best = fit(&copy, 2);
    assert!(original_best.exists());
    assert_eq!(fit(&original, 2), shared.join("step=2-v1.safetensors"));
    assert!(copy_best.exists() && !original_best.exists());
}

#[test]
fn moved_run_still_owns_its_checkpoints() {
    let root = create_temp_dir();
    fit_default(&root.path().join("before"), 1).unwrap();
    fs::rename(root.path().join("before"), root.path().join("after")).unwrap();
    let best = fit_default(&root.path().join("after"), 2).unwrap().best_checkpoint.unwrap();
    assert_eq!(best, root.path().join("after/checkpoints/best.safetensors"));
}

#[test]
fn save_request_does_not_replace_or_delete_user_file() {
    let directory = create_temp_dir();
    let path = directory.path().join("user.bin");
    fs::write(&path, "user data").unwrap();
    let fit = |run_dir: &str, request: SaveRequest| {
        let save = LambdaCallback::new().on_train_epoch_end(move |_, cx| {
            cx.request_checkpoint(request.clone());
            Ok(())
        });
        create_saving_trainer(directory.path().join(run_dir))
            .callback(save)
            .fit(&mut Toy::new(), create_scalar_loader(&[1.0]))
    };
    assert_fails(fit("replace", SaveRequest::new(&path)), &["user.bin", "did not write"]);
    let mut request = SaveRequest::new("extra.safetensors");
    request.replaces.push(path.clone());
    fit("delete", request).unwrap();
    assert_eq!(read_text(path), "user data");
}

#[test]
fn resume_reads_metrics_saved_by_spreadsheet() {
    let uninterrupted = create_temp_dir();
    fit_default(uninterrupted.path(), 3).unwrap();
    let conversions: [fn(&str) -> String; 4] = [
        |text| text.replace(',', ";").replace('.', ","),
        |text| text.replace(',', "\t"),
        |text| format!("\u{feff}{}", text.replace('\n', "\r\n,,\r\n")),
        |text| text.replacen('\n', ",comment\n", 1).replacen(",\n", ",,remember\n", 1),
    ];
    for convert in conversions {
        let directory = create_temp_dir();
        fit_default(directory.path(), 2).unwrap();
        let path = directory.path().join("metrics.csv");
        let converted = convert(&read_text(&path));
        fs::write(&path, &converted).unwrap();
        fit_default(directory.path(), 3).unwrap();
        assert_eq!(read_text(&path), read_text(uninterrupted.path().join("metrics.csv")));
        assert_eq!(read_text(path.with_added_extension("old")), converted);
    }
}

#[test]
fn resume_rejects_metrics_without_header() {
    let directory = create_temp_dir();
    fit_default(directory.path(), 1).unwrap();
    let path = directory.path().join("metrics.csv");
    let edited = format!("My results\n{}", read_text(&path));
    fs::write(&path, &edited).unwrap();
    assert_fails(fit_default(directory.path(), 2), &["metrics.csv", "`step`"]);
    assert_eq!(read_text(&path), edited);
}

#[test]
fn overlapping_writers_produce_complete_file_with_original_mode() {
    let directory = create_temp_dir();
    let path = directory.path().join("predictions.csv");
    fs::write(&path, "earlier").unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
    let inner_path = path.clone();
    let predict_concurrently = LambdaCallback::new().on_predict_epoch_end(move |_, _| {
        let mut trainer = create_bare_trainer().callback(PredictionWriter::new(&inner_path));
        trainer.predict(&mut Toy::new(), create_scalar_loader(&[5.0; 9]))?;
        assert_eq!(read_text(&inner_path), format!("prediction\n{}", "10.0\n".repeat(9)));
        Ok(())
    });
    let mut trainer =
        create_bare_trainer().callback(PredictionWriter::new(&path)).callback(predict_concurrently);
    trainer.predict(&mut Toy::new(), create_scalar_loader(&[1.0])).unwrap();
    assert_eq!(read_text(&path), "prediction\n2.0\n");
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o640);
    assert_eq!(directory.path().read_dir().unwrap().count(), 1);
}
