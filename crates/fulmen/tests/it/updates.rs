//! Accumulation, clipping, schedulers and limits.

use crate::support::*;
use fulmen::nn::lr_scheduler::{
    ExponentialLR, PlateauMode, ReduceLROnPlateau, StepLR, WarmupCosineLR,
};
use fulmen::nn::optim::ParamGroup;
use fulmen::prelude::*;
use fulmen::testing::check_resume;
use fulmen::{ClipAlgorithm, StopReason};
use std::time::Duration;

fn fit_and_get_weight(mut trainer: Trainer, data: impl Into<fulmen::Data<'static>>) -> f64 {
    let mut task = Toy::new();
    trainer.fit(&mut task, data).unwrap();
    task.weight()
}

#[test]
fn partial_accumulation_window_is_averaged_over_its_batches() {
    assert_eq!(
        fit_and_get_weight(
            create_bare_trainer().accumulate_grad_batches(2),
            create_scalar_loader(&[1.0; 3])
        ),
        -2.0
    );
}

#[test]
fn uneven_batches_accumulate_as_one_batch() {
    assert_eq!(
        fit_and_get_weight(
            create_bare_trainer().accumulate_grad_batches(2),
            create_batched_loader(&[1.0, 1.0, 1.0, 5.0], 3)
        ),
        -2.0
    );
}

#[test]
fn custom_loss_weights_apply_and_zero_weight_is_ignored() {
    define_toy_task!(Weighted with {
        fn training_step(&mut self, x: &Tensor, cx: &mut TrainContext) -> Result<Outcome> {
            Ok(Loss::new(self.loss(x)).weight([3.0, 0.0, 1.0][cx.batch_idx() as usize]).into())
        }
        fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
            Ok(self.create_sgd())
        }
    });
    let mut task = Weighted::new();
    create_bare_trainer()
        .accumulate_grad_batches(3)
        .fit(&mut task, create_scalar_loader(&[1.0, f32::NAN, 5.0]))
        .unwrap();
    assert!((task.weight() + 2.0).abs() < 1e-6);
}

#[test]
fn skipped_batch_has_no_weight_and_does_not_delay_optimizer_step() {
    define_toy_task!(SkipsSecondBatch with {
        fn training_step(&mut self, x: &Tensor, cx: &mut TrainContext) -> Result<Outcome> {
            if cx.batch_idx() == 1 { Ok(Outcome::Skipped) } else { self.step(x, cx) }
        }
        fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
            Ok(self.create_sgd())
        }
    });
    let mut task = SkipsSecondBatch::new();
    let report = create_bare_trainer()
        .accumulate_grad_batches(2)
        .fit(&mut task, create_scalar_loader(&[4.0, 100.0]))
        .unwrap();
    assert_eq!((task.weight(), report.global_step), (-4.0, 1));
}

#[test]
fn validation_is_deferred_to_end_of_accumulation_window() {
    let trainer = create_bare_trainer().accumulate_grad_batches(4).val_check_interval(2);
    assert_eq!(
        fit_and_get_weight(
            trainer,
            (create_scalar_loader(&[1.0, 2.0, 3.0, 4.0]), create_scalar_loader(&[0.0]))
        ),
        -2.5
    );
}

#[test]
fn total_steps_accounts_for_accumulation_schedule() {
    define_toy_task!(RecordsTotalSteps and {
        fn on_train_start(&mut self, cx: &mut Context) -> Result<()> {
            self.event_log.add(cx.total_steps()?)
        }
    });
    let mut task = RecordsTotalSteps::new();
    let mut trainer = create_bare_trainer().max_epochs(4).accumulate_grad_batches([(1, 2), (3, 5)]);
    assert_eq!(
        trainer.fit(&mut task, create_scalar_loader(&[1.0; 5])).unwrap().global_step,
        5 + 3 + 3 + 1
    );
    assert_eq!(task.event_log.take(), ["12"]);
}

#[test]
fn clipping_applies_to_the_accumulated_gradient() {
    let create_loader = || create_scalar_loader(&[10.0, -4.0]);
    let create_trainer = || create_bare_trainer().accumulate_grad_batches(2).gradient_clip_val(2.0);
    assert!((fit_and_get_weight(create_trainer(), create_loader()) + 2.0).abs() < 1e-5);
    assert_eq!(
        fit_and_get_weight(
            create_trainer().gradient_clip_algorithm(ClipAlgorithm::Value),
            create_loader()
        ),
        -2.0
    );
    assert_eq!(fit_and_get_weight(create_trainer().gradient_clip_val(5.0), create_loader()), -3.0);
}

/// Records the learning rate at the start of each epoch and at the end of training.
struct LearningRateRecorder(EventLog);

#[fulmen::hooks]
impl Callback for LearningRateRecorder {
    fn on_train_epoch_start(&mut self, _: &mut dyn Module, cx: &mut Context) -> Result<()> {
        self.0.add(cx.optimizer("optimizer")?.groups()[0].lr)
    }

    fn on_train_end(&mut self, task: &mut dyn Module, cx: &mut Context) -> Result<()> {
        self.on_train_epoch_start(task, cx)
    }
}

fn add_scheduler(
    trainer: Trainer,
    learning_rates: &EventLog,
    create_schedule: impl Fn(&Context) -> Result<Schedule> + 'static,
) -> Trainer {
    let create_sgd = |task: &dyn Module| Optimizers::from(Sgd::new(task.parameters(), 1.0));
    trainer
        .callback(LearningRateRecorder(learning_rates.clone()))
        .optimizers(move |task, cx| Ok(create_sgd(task).schedule(create_schedule(cx)?)))
}

#[test]
fn scheduler_step_interval_spans_epochs() {
    let learning_rates = EventLog::default();
    let create_schedule =
        |_: &Context| Ok(Schedule::new(StepLR::new(1, 0.5)).every(Span::Steps(3)));
    add_scheduler(create_bare_trainer().max_epochs(3), &learning_rates, create_schedule)
        .fit(&mut Toy::new(), create_scalar_loader(&[1.0; 2]))
        .unwrap();
    assert_eq!(learning_rates.take(), ["1", "1", "0.5", "0.25"]);
}

#[test]
fn scheduler_state_is_restored_on_resume() {
    let (directory, learning_rates) = (create_temp_dir(), EventLog::default());
    for max_epochs in [2, 4] {
        learning_rates.take();
        let create_schedule = |_: &Context| Ok(ExponentialLR::new(0.5).into());
        add_scheduler(
            create_saving_trainer(&directory).max_epochs(max_epochs),
            &learning_rates,
            create_schedule,
        )
        .fit(&mut Toy::new(), create_scalar_loader(&[1.0]))
        .unwrap();
    }
    assert_eq!(learning_rates.take(), ["0.25", "0.125", "0.0625"]);
}

#[test]
fn scheduler_can_query_total_steps() {
    let learning_rates = EventLog::default();
    let create_schedule = |cx: &Context| Ok(WarmupCosineLR::new(0, cx.total_steps()?).into());
    let mut trainer = add_scheduler(
        create_bare_trainer().max_epochs(2).accumulate_grad_batches(2),
        &learning_rates,
        create_schedule,
    );
    trainer.fit(&mut Toy::new(), create_scalar_loader(&[1.0; 5])).unwrap();
    assert_eq!(learning_rates.take(), ["1", "0.5", "0"]);
}

#[test]
fn extended_run_uses_learning_rate_of_longer_schedule() {
    let (directory, learning_rates) = (create_temp_dir(), EventLog::default());
    for max_epochs in [1, 2] {
        let create_schedule = |cx: &Context| Ok(WarmupCosineLR::new(0, cx.total_steps()?).into());
        add_scheduler(
            create_saving_trainer(&directory).max_epochs(max_epochs),
            &learning_rates,
            create_schedule,
        )
        .fit(&mut Toy::new(), create_scalar_loader(&[1.0; 2]))
        .unwrap();
    }
    assert_eq!(learning_rates.take(), ["1", "0", "0.5", "0"]);
}

#[test]
fn plateau_scheduler_steps_once_per_validation() {
    let learning_rates = EventLog::default();
    let create_schedule = |_: &Context| {
        let plateau = ReduceLROnPlateau::new().mode(PlateauMode::Min).patience(0).factor(0.5);
        Ok(Schedule::new(plateau).monitor("score"))
    };
    let trainer = create_bare_trainer()
        .max_epochs(6)
        .check_val_every_n_epoch(2)
        .callback(create_score_callback(&[1.0, 2.0, 0.5]));
    add_scheduler(trainer, &learning_rates, create_schedule)
        .fit(&mut Toy::new(), (create_scalar_loader(&[1.0]), create_scalar_loader(&[0.0])))
        .unwrap();
    assert_eq!(learning_rates.take(), ["1", "1", "1", "1", "0.5", "0.5", "0.5"]);
}

#[test]
fn batch_norm_in_eval_mode_keeps_running_statistics() {
    let mut net = Net::new();
    net.body.eval();
    let data =
        (DataLoader::new(create_point_dataset(8), 4), DataLoader::new(create_point_dataset(4), 4));
    create_bare_trainer().max_epochs(2).fit(&mut net, data).unwrap();
    assert_eq!(net.weights()["body.1.running_mean"].abs().max().double_value(&[]), 0.0);
    assert!(net.modes().iter().all(|(_, training)| !training));
}

#[test]
fn evaluation_restores_each_module_mode() {
    let mut net = Net::new();
    net.set_modes(&[("body.1".to_owned(), false)]);
    let initial_modes = net.modes();
    create_bare_trainer().validate(&mut net, DataLoader::new(create_point_dataset(4), 4)).unwrap();
    assert_eq!(net.modes(), initial_modes);
    assert!(initial_modes.iter().any(|(_, training)| *training));
}

#[test]
fn added_parameter_group_and_unfrozen_layer_are_restored_on_resume() {
    struct Unfreeze;
    #[fulmen::hooks]
    impl Callback for Unfreeze {
        fn on_train_epoch_start(&mut self, task: &mut dyn Module, cx: &mut Context) -> Result<()> {
            let body = &task.downcast_ref::<Net>().unwrap().body;
            if cx.epoch() == 1 {
                body.unfreeze();
                body.train();
                cx.set_accumulation(2)?;
                cx.optimizer("optimizer")?
                    .add_param_group(ParamGroup::new(body.parameters(), 0.05))?;
            }
            Ok(())
        }
    }
    check_resume(|trainer| {
        let mut net = Net::new();
        net.body.freeze();
        net.body.eval();
        let head = net.head.parameters();
        let initial_weight = net.weights()["body.0.weight"].copy();
        let trainer = apply_test_defaults(trainer).max_epochs(3).callback(Unfreeze);
        let mut trainer = trainer.optimizers(move |_, _| Ok(Adam::new(head.clone(), 0.1).into()));
        let report = trainer.fit(&mut net, DataLoader::new(create_point_dataset(12), 4))?;
        assert!(
            report.global_step == 3 + 2 + 2
                && !net.weights()["body.0.weight"].equal(&initial_weight)
        );
        Ok(report)
    })
    .unwrap();
}

#[test]
fn stop_request_before_min_epochs_is_discarded() {
    let fit_with_losses = |losses: &[f64]| {
        let trainer = create_bare_trainer()
            .min_epochs(5)
            .max_epochs(8)
            .callback(create_score_callback(losses));
        let mut trainer = trainer.callback(EarlyStopping::new("score").mode(Mode::Min).patience(2));
        trainer
            .fit(&mut Toy::new(), (create_scalar_loader(&[1.0]), create_scalar_loader(&[0.0])))
            .unwrap()
    };
    assert_eq!(fit_with_losses(&[5.0, 6.0, 7.0, 4.0, 3.0, 2.0, 1.0, 0.5]).epochs, 8);
    let stopped = fit_with_losses(&[5.0, 6.0, 7.0, 8.0, 9.0, 2.0, 1.0, 0.5]);
    assert_eq!(stopped.epochs, 5);
    assert!(matches!(stopped.stop_reason, Some(StopReason::Requested(_))));
}

#[test]
fn early_stopping_respects_mode_min_delta_and_non_finite_values() {
    let count_epochs = |early_stopping: EarlyStopping, values: &[f64]| {
        let mut trainer = create_bare_trainer()
            .max_epochs(values.len() as i64)
            .callback(create_score_callback(values))
            .callback(early_stopping);
        trainer
            .fit(&mut Toy::new(), (create_scalar_loader(&[1.0]), create_scalar_loader(&[0.0])))
            .unwrap()
            .epochs
    };
    let create_early_stopping = || EarlyStopping::new("score").mode(Mode::Min).patience(1);
    assert_eq!(count_epochs(create_early_stopping().mode(Mode::Max), &[1.0, 2.0, 2.0, 3.0]), 3);
    assert_eq!(count_epochs(create_early_stopping().min_delta(0.5), &[3.0, 2.0, 1.9, 0.0]), 3);
    assert_eq!(count_epochs(create_early_stopping().patience(9), &[3.0, f64::NAN, 1.0]), 2);
}

#[test]
fn limits_truncate_epochs_and_run() {
    let create_loader = || create_scalar_loader(&[1.0; 10]);
    assert_eq!(
        fit_and_get_weight(create_bare_trainer().limit_train_batches(3), create_loader()),
        -3.0
    );
    assert_eq!(
        fit_and_get_weight(create_bare_trainer().limit_train_batches(0.5), create_loader()),
        -5.0
    );
    assert_eq!(
        fit_and_get_weight(create_bare_trainer().limit_train_batches(0.01), create_loader()),
        -1.0
    );
    assert_eq!(
        fit_and_get_weight(create_bare_trainer().max_epochs(-1).max_steps(13), create_loader()),
        -13.0
    );
    assert_eq!(fit_and_get_weight(create_bare_trainer().max_epochs(0), create_loader()), 0.0);
    assert_eq!(
        fit_and_get_weight(create_bare_trainer().max_time(Duration::ZERO), create_loader()),
        0.0
    );
}

#[test]
fn validation_runs_at_each_interval_type() {
    let collect_validation_steps = |configure: fn(Trainer) -> Trainer| {
        let directory = create_temp_dir();
        configure(create_saving_trainer(&directory).max_epochs(3))
            .fit(&mut Toy::new(), (create_scalar_loader(&[1.0; 4]), create_scalar_loader(&[0.0])))
            .unwrap();
        read_logged_metric(&directory, "val_loss")
            .into_iter()
            .map(|(step, _)| step)
            .collect::<Vec<_>>()
    };
    assert_eq!(collect_validation_steps(|trainer| trainer), [4, 8, 12]);
    assert_eq!(
        collect_validation_steps(|trainer| trainer.val_check_interval(0.5)),
        [2, 4, 6, 8, 10, 12]
    );
    assert_eq!(collect_validation_steps(|trainer| trainer.val_check_interval(3)), [3, 7, 11, 12]);
    assert_eq!(
        collect_validation_steps(|trainer| trainer
            .val_check_interval(3)
            .check_val_every_n_epoch(None)),
        [3, 6, 9, 12]
    );
    assert_eq!(collect_validation_steps(|trainer| trainer.val_check_interval(5)), [5, 10, 12]);
    assert_eq!(
        collect_validation_steps(|trainer| trainer
            .val_check_interval(Span::Steps(4))
            .accumulate_grad_batches(2)),
        [4, 6]
    );
    assert_eq!(collect_validation_steps(|trainer| trainer.check_val_every_n_epoch(2)), [8, 12]);
    assert_eq!(
        collect_validation_steps(|trainer| trainer.val_check_interval(Span::Epochs(3))),
        [12]
    );
}

#[test]
fn fast_dev_run_limits_batches_and_writes_no_files() {
    let root_dir = create_temp_dir();
    let mut trainer = apply_test_defaults(Trainer::new())
        .default_root_dir(root_dir.path())
        .max_epochs(9)
        .fast_dev_run(2);
    let report = trainer
        .fit(
            &mut Toy::new(),
            (create_scalar_loader(&[1.0; 5]), create_scalar_loader(&[1.0, 3.0, 50.0])),
        )
        .unwrap();
    assert_eq!((report.global_step, report.metrics["val_loss"]), (2, 2.0));
    assert_eq!(root_dir.path().read_dir().unwrap().count(), 0);
}

#[test]
fn span_parses_and_round_trips() {
    let from_minutes = |count: u64| Span::Time(Duration::from_secs(60 * count));
    for (text, span) in [
        ("20 steps", Span::Steps(20)),
        ("1Epoch", Span::Epochs(1)),
        ("step", Span::Steps(1)),
        ("1", Span::Batches(1)),
        ("1.0", Span::Share(1.0)),
        ("0.5 epochs", Span::Share(0.5)),
        (" 30 min ", from_minutes(30)),
        ("00:12:00:00", from_minutes(720)),
    ] {
        assert_eq!(text.parse::<Span>().unwrap(), span, "{text}");
        assert_eq!(span.to_string().parse::<Span>().unwrap(), span);
        assert_eq!(
            serde_json::from_value::<Span>(serde_json::to_value(span).unwrap()).unwrap(),
            span
        );
    }
    for text in ["", "-1", "1.5", "2.5 steps", "3 parsecs", "1e400 s"] {
        assert_fails(text.parse::<Span>(), &["500 steps"]);
    }
}
