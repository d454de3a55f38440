//! The validation at the end of a fit, and its rollback when the run is extended.

use crate::support::*;
use fulmen::callbacks::{EMAWeightAveraging, LambdaCallback, StochasticWeightAveraging};
use fulmen::nn::lr_scheduler::ReduceLROnPlateau;
use fulmen::prelude::*;
use fulmen::testing::check_resume;
use fulmen::{Checkpoint, Report};
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

// The validation loss is the weight's distance from the validation sample.
define_toy_task!(Distance and {
    fn validation_step(&mut self, x: &Tensor, cx: &mut Context) -> Result<()> {
        cx.log("val_loss", (self.weight() - x.double_value(&[0])).abs());
        Ok(())
    }
});

/// Each update subtracts 1 from the weight, and an epoch has 4 updates.
fn fit_towards(optimum: f32, mut trainer: Trainer) -> Report {
    trainer
        .fit(
            &mut Distance::new(),
            (create_scalar_loader(&[1.0; 4]), create_scalar_loader(&[optimum])),
        )
        .unwrap()
}

fn read_weight(path: impl AsRef<Path>) -> f64 {
    Checkpoint::read(path).unwrap().weights["w"].double_value(&[])
}

#[test]
fn last_updates_are_validated_for_every_stop_reason() {
    let request_stop = LambdaCallback::new().on_train_batch_end(|_, _, _, cx| {
        if cx.global_step() == 7 {
            cx.request_stop("step 7");
        }
        Ok(())
    });
    let root = create_temp_dir();
    let make_trainer = |name| create_saving_trainer(root.path().join(name)).max_epochs(3);
    for (trainer, expected_steps) in [
        (make_trainer("steps").max_steps(6), &[4, 6][..]),
        (make_trainer("first_epoch").max_steps(2), &[2]),
        (make_trainer("epochs").check_val_every_n_epoch(2), &[8, 12]),
        (make_trainer("time").max_time(std::time::Duration::ZERO).min_steps(5), &[4, 5]),
        (make_trainer("request").callback(request_stop), &[4, 7]),
        (make_trainer("already_validated"), &[4, 8, 12]),
    ] {
        let report = fit_towards(-20.0, trainer);
        let (directory, step) = (report.run_dir.unwrap(), report.global_step as f64);
        let expected: Vec<_> =
            expected_steps.iter().map(|step| (*step, 20.0 - *step as f64)).collect();
        assert_eq!(read_logged_metric(&directory, "val_loss"), expected);
        assert_eq!(report.metrics["val_loss"], 20.0 - step);
        assert_eq!(read_weight(report.best_checkpoint.unwrap()), -step);
        assert_eq!(read_weight(Checkpoint::find_in(&directory).unwrap()), -step);
    }
}

#[test]
fn custom_loop_ends_with_validation() {
    let data = (create_scalar_loader(&[1.0; 4]), create_scalar_loader(&[-20.0]));
    let report = create_bare_trainer().fit_with(&mut Distance::new(), data, |run| {
        run.scope("stage", |run| {
            run.training(|run| {
                while run.next_index("update", 3)?.is_some() {
                    run.train_batch(&Tensor::from_slice(&[1f32]))?;
                }
                Ok(())
            })
        })
    });
    assert_eq!(report.unwrap().metrics["stage/val_loss"], 17.0);
}

#[test]
fn weights_changed_by_end_hooks_are_validated() {
    fn set_weight(task: &mut dyn Module, _: &mut Context) -> Result<()> {
        task.downcast_ref::<Distance>().unwrap().w.update(|w| *w -= 15.0);
        Ok(())
    }
    let callbacks = [
        LambdaCallback::new().on_train_end(set_weight),
        LambdaCallback::new().on_fit_end(set_weight),
    ];
    for callback in callbacks {
        let directory = create_temp_dir();
        let report = fit_towards(-20.0, create_saving_trainer(&directory).callback(callback));
        assert_eq!(read_logged_metric(&directory, "val_loss"), [(4, 16.0), (4, 1.0)]);
        assert_eq!(report.metrics["val_loss"], 1.0);
        assert_eq!(read_weight(report.best_checkpoint.unwrap()), -19.0);
    }
}

#[test]
fn final_average_is_validated() {
    let directory = create_temp_dir();
    // The only scheduled validation precedes the end of the epoch, where the average is updated.
    let averaging = StochasticWeightAveraging::new(1.0).swa_epoch_start(1.0);
    let trainer =
        create_saving_trainer(&directory).max_epochs(2).val_check_interval(3).callback(averaging);
    assert_eq!(fit_towards(-20.0, trainer).metrics["val_loss"], 14.0);
    assert_eq!(read_named_checkpoint(&directory, "final").weights["w"].double_value(&[]), -6.0);
}

fn read_results(directory: &Path) -> BTreeMap<String, Vec<u8>> {
    let entries = fs::read_dir(directory.join("checkpoints")).unwrap();
    let paths = entries.map(|entry| entry.unwrap().path()).chain([directory.join("metrics.csv")]);
    paths
        .filter(|path| !path.ends_with("previous.safetensors"))
        .map(|path| {
            (path.file_name().unwrap().to_str().unwrap().to_owned(), fs::read(path).unwrap())
        })
        .collect()
}

#[test]
fn extended_run_equals_uninterrupted_run() {
    let top_two = ModelCheckpoint::new().monitor("val_loss", Mode::Min).save_top_k(2);
    for keeper in [top_two.clone().save_top_k(1), top_two] {
        let fit = |directory: &Path, max_steps| {
            let trainer = create_saving_trainer(directory).max_epochs(9).max_steps(max_steps);
            let trainer = trainer.optimizers(|task, _| {
                let plateau = ReduceLROnPlateau::new().patience(0).factor(0.5);
                let schedule = Schedule::new(plateau).monitor("val_loss").every(Span::Steps(1));
                Ok(Optimizers::from(Sgd::new(task.parameters(), 1.0)).schedule(schedule))
            });
            let trainer = trainer.callback(EarlyStopping::new("val_loss").patience(9));
            fit_towards(-9.5, trainer.callback(keeper.clone()))
        };
        let (uninterrupted, extended) = (create_temp_dir(), create_temp_dir());
        let expected = fit(uninterrupted.path(), 18);
        fit(extended.path(), 2);
        fit(extended.path(), 5);
        // No scheduled validation comes as close to the optimum as step 9 does.
        assert_eq!(read_weight(fit(extended.path(), 9).best_checkpoint.unwrap()), -9.0);
        let actual = fit(extended.path(), 18);
        assert_eq!(actual.metrics, expected.metrics);
        assert_eq!(read_weight(actual.best_checkpoint.unwrap()), -8.0);

        let [actual, expected] = [&extended, &uninterrupted].map(|run| read_results(run.path()));
        assert_eq!(Vec::from_iter(actual.keys()), Vec::from_iter(expected.keys()));
        // The other checkpoints record the `max_steps` under which they were written.
        for name in ["last.safetensors", "final.safetensors", "metrics.csv"] {
            assert!(actual[name] == expected[name], "{name} differs");
        }
    }
}

#[test]
fn best_checkpoint_of_final_validation_is_resumable() {
    let make_trainer = |directory| create_saving_trainer(directory).check_val_every_n_epoch(5);
    let (first, second) = (create_temp_dir(), create_temp_dir());
    let best = fit_towards(-20.0, make_trainer(&first)).best_checkpoint.unwrap();
    let report = fit_towards(-20.0, make_trainer(&second).max_epochs(2).ckpt_path(best));
    assert_eq!((report.global_step, report.metrics["val_loss"]), (8, 12.0));
}

#[test]
fn resume_with_final_validation_is_bit_exact() {
    check_resume(|trainer| {
        let mut trainer = apply_test_defaults(trainer)
            .max_epochs(3)
            .max_steps(5)
            .callback(EMAWeightAveraging::new(0.5));
        let data = (
            DataLoader::new(create_noisy_point_dataset(12), 4),
            DataLoader::new(create_point_dataset(4), 4),
        );
        trainer.fit(&mut Net::new(), data)
    })
    .unwrap();
}
