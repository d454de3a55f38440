//! Decisions that depend on a monitored metric: their direction, timing and revision on resume.

use crate::support::*;
use fulmen::callbacks::LambdaCallback;
use fulmen::nn::lr_scheduler::{PlateauMode, ReduceLROnPlateau};
use fulmen::prelude::*;
use fulmen::{Report, StopReason};
use serde_json::json;
use std::time::Duration;

/// Logs `values[global_step - 1]` in each validation.
fn log_by_step(name: &'static str, values: &'static [f64]) -> LambdaCallback {
    LambdaCallback::new().on_validation_epoch_end(move |_, cx| {
        let index = cx.global_step().saturating_sub(1) as usize;
        cx.log(name, values[index]);
        Ok(())
    })
}

define_toy_task!(NoMetrics and {
    fn validation_step(&mut self, _: &Tensor, _: &mut Context) -> Result<()> {
        Ok(())
    }
});

/// Each epoch has one update.
fn fit(mut trainer: Trainer) -> Result<Report> {
    trainer.fit(&mut NoMetrics::new(), (create_scalar_loader(&[1.0]), create_scalar_loader(&[0.0])))
}

fn with_plateau(trainer: Trainer, monitor: &'static str, interval: Span) -> Trainer {
    trainer.optimizers(move |task, _| {
        let plateau = ReduceLROnPlateau::new().patience(0).factor(0.5);
        let schedule = Schedule::new(plateau).monitor(monitor).every(interval);
        Ok(Optimizers::from(Sgd::new(task.parameters(), 1.0)).schedule(schedule))
    })
}

#[test]
fn mode_is_inferred_from_metric_name() {
    for name in ["val_acc", "val/F1", "Accuracy_top5", "val_acc1/clean", "val_mAP50", "r2_epoch"] {
        assert_eq!(PlateauMode::infer(name).unwrap(), PlateauMode::Max, "{name}");
    }
    for name in ["val_loss", "val/dice_loss", "logloss", "val_rmse", "top1_error", "val_loss/0"] {
        assert_eq!(PlateauMode::infer(name).unwrap(), PlateauMode::Min, "{name}");
    }
    for name in ["score", "accumulated", "neg_mse", "recall_error"] {
        assert_fails(PlateauMode::infer(name), &["`mode`", name]);
    }
}

#[test]
fn callbacks_maximize_scores_unless_mode_is_given() {
    for (mode, best_step, stop_step) in [(json!(null), 2, 4), (json!("min"), 1, 3)] {
        let (directory, mut args) =
            (create_temp_dir(), json!({ "monitor": "val_f1", "mode": mode }));
        let checkpointing: ModelCheckpoint = serde_json::from_value(args.clone()).unwrap();
        args["patience"] = json!(2);
        let stopping: EarlyStopping = serde_json::from_value(args).unwrap();
        let trainer = create_saving_trainer(&directory)
            .max_epochs(5)
            .callback(checkpointing)
            .callback(stopping);
        let report = fit(trainer.callback(log_by_step("val_f1", &[0.2, 0.9, 0.5, 0.6, 0.7])));
        assert_eq!(report.unwrap().global_step, stop_step);
        assert_eq!(read_named_checkpoint(&directory, "best").global_step().unwrap(), best_step);
    }
}

#[test]
fn plateau_scheduler_maximizes_scores() {
    let trainer = create_bare_trainer()
        .max_epochs(4)
        .callback(log_by_step("val_auroc", &[0.5, 0.6, 0.55, 0.7]));
    let mut task = NoMetrics::new();
    with_plateau(trainer, "val_auroc", Span::Epochs(1))
        .fit(&mut task, (create_scalar_loader(&[1.0]), create_scalar_loader(&[0.0])))
        .unwrap();
    assert_eq!(task.weight(), -3.5);
}

#[test]
fn ambiguous_mode_is_rejected_before_training() {
    let (directory, mut checkpointing) = (create_temp_dir(), ModelCheckpoint::new());
    checkpointing.monitor = Some("quality".into());
    for trainer in [
        create_saving_trainer(&directory).callback(checkpointing),
        create_bare_trainer().callback(EarlyStopping::new("quality")),
        with_plateau(create_bare_trainer(), "quality", Span::Epochs(1)),
    ] {
        let trainer = trainer.callback(log_by_step("quality", &[1.0])).callback(CrashAfter(1));
        assert_fails(fit(trainer), &["`quality`", "min or max"]);
    }
}

#[test]
fn default_monitor_is_total_loss() {
    for (component, total) in
        [("val/kl_loss", "val/loss"), ("val_loss_kl", "val_total_loss"), ("loss/kl", "loss/val")]
    {
        let directory = create_temp_dir();
        let trainer = create_saving_trainer(&directory)
            .max_epochs(2)
            .callback(log_by_step(component, &[1.0, 2.0]));
        fit(trainer.callback(log_by_step(total, &[4.0, 3.0]))).unwrap();
        assert_eq!(read_named_checkpoint(&directory, "best").global_step().unwrap(), 2, "{total}");
    }
    let directory = create_temp_dir();
    let trainer = create_saving_trainer(&directory).callback(log_by_step("val_d_loss", &[1.0]));
    let report = fit(trainer.callback(log_by_step("val_g_loss", &[1.0]))).unwrap();
    assert_eq!((count_notices(&report, "no total loss"), report.best_checkpoint), (1, None));
}

#[test]
fn equal_counts_give_equal_means() {
    for batch_size in [3, 7, 10, 11, 23] {
        let correct: Vec<f32> = (0..47).map(|index| f32::from(index % 3 == 0)).collect();
        let report = create_bare_trainer()
            .validate(&mut Toy::new(), create_batched_loader(&correct, batch_size))
            .unwrap();
        assert_eq!(report.metrics["val_loss"], 16.0 / 47.0, "batch_size {batch_size}");
    }
}

#[test]
fn per_step_plateau_scheduler_affects_the_next_update() {
    // `val_mae` does not improve after update 2, so update 3 has half the learning rate.
    let trainer = create_bare_trainer()
        .val_check_interval(1)
        .callback(log_by_step("val_mae", &[1.0, 2.0, 0.5]));
    let mut task = NoMetrics::new();
    with_plateau(trainer, "val_mae", Span::Steps(1))
        .fit(&mut task, (create_scalar_loader(&[1.0; 3]), create_scalar_loader(&[0.0])))
        .unwrap();
    assert_eq!(task.weight(), -2.5);

    define_toy_task!(LogsLoss with {
        fn training_step(&mut self, x: &Tensor, cx: &mut TrainContext) -> Result<Outcome> {
            cx.log("train_loss", x);
            Ok(self.loss(x).into())
        }
    });
    let mut task = LogsLoss::new();
    with_plateau(create_bare_trainer(), "train_loss", Span::Steps(1))
        .fit(&mut task, create_scalar_loader(&[2.0, 4.0, 1.0]))
        .unwrap();
    assert_eq!(task.weight(), -6.5);
}

#[test]
fn max_time_waits_for_min_steps_and_min_epochs() {
    let make_trainer = || create_bare_trainer().max_epochs(9).max_time(Duration::ZERO);
    for (mut trainer, expected) in
        [(make_trainer().min_steps(5), 5), (make_trainer().min_epochs(2), 6)]
    {
        let report = trainer.fit(&mut Toy::new(), create_scalar_loader(&[1.0; 3])).unwrap();
        assert_eq!((report.global_step, report.stop_reason), (expected, Some(StopReason::MaxTime)));
    }
}

#[test]
fn changed_early_stopping_takes_effect_on_resume() {
    let losses = &[5.0, 4.0, 3.9, 3.8, 3.7, 3.6, 3.5, 3.4];
    let make_stopping =
        |patience, min_delta| EarlyStopping::new("val_mae").patience(patience).min_delta(min_delta);
    let mut with_threshold = make_stopping(9, 0.0);
    with_threshold.stopping_threshold = Some(3.85);
    for (first, second, expected_step) in [
        (make_stopping(2, 0.9), Some(make_stopping(4, 0.9)), 6),
        (make_stopping(2, 0.9), Some(make_stopping(2, 0.0)), 8),
        (make_stopping(2, 0.9), Some(make_stopping(1, 0.9)), 4),
        (make_stopping(2, 0.9), None, 8),
        (with_threshold, Some(make_stopping(9, 0.0)), 8),
    ] {
        let directory = create_temp_dir();
        let fit_with = |stopping: Option<EarlyStopping>| {
            let trainer = create_saving_trainer(&directory)
                .max_epochs(8)
                .callback(log_by_step("val_mae", losses));
            fit(stopping.into_iter().fold(trainer, Trainer::callback)).unwrap()
        };
        assert_eq!(fit_with(Some(first)).global_step, 4);
        let report = fit_with(second.clone());
        assert_eq!((report.global_step, report.was_finished), (expected_step, expected_step == 4));
        assert_eq!(read_logged_metric(&directory, "val_mae").len() as u64, expected_step);
        assert!(fit_with(second).was_finished);
    }
}

#[test]
fn stop_by_custom_callback_persists_until_callback_is_removed() {
    let directory = create_temp_dir();
    let make_stopper = || {
        LambdaCallback::new().on_train_epoch_end(|_, cx| {
            cx.request_stop("stop requested after the first epoch");
            Ok(())
        })
    };
    let make_trainer = || create_saving_trainer(&directory).max_epochs(3);
    assert_eq!(fit(make_trainer().callback(make_stopper())).unwrap().epochs, 1);
    assert!(fit(make_trainer().callback(make_stopper())).unwrap().was_finished);
    assert_eq!(fit(make_trainer()).unwrap().epochs, 3);
}
