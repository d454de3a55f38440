//! Configuration errors and warnings.

use crate::support::*;
use fulmen::hooks::defaults;
use fulmen::nn::lr_scheduler::{ReduceLROnPlateau, StepLR};
use fulmen::prelude::*;

define_toy_task!(NoHooks with {});
define_toy_task!(TrainOnly);

#[test]
fn fit_error_lists_missing_requirements() {
    assert_fails(
        create_bare_trainer().fit(&mut NoHooks::new(), ()),
        &["training_step", "train_dataloader", "configure_optimizers"],
    );
    let message = create_bare_trainer().fit(&mut Toy::new(), ()).unwrap_err().to_string();
    assert!(message.contains("training loader") && !message.contains("optimizer"), "{message}");
}

#[test]
fn fit_warns_and_skips_validation_without_step_or_loader() {
    let report = create_bare_trainer()
        .fit(&mut TrainOnly::new(), (create_scalar_loader(&[1.0]), create_scalar_loader(&[1.0])))
        .unwrap();
    assert_eq!(count_notices(&report, "no `validation_step`"), 1);
    let report = create_bare_trainer()
        .max_epochs(2)
        .fit(&mut Toy::new(), create_scalar_loader(&[1.0]))
        .unwrap();
    assert_eq!((count_notices(&report, "no validation loader"), report.global_step), (1, 2));
}

#[test]
fn evaluation_rejects_missing_step_or_loader() {
    assert_fails(
        create_bare_trainer().validate(&mut NoHooks::new(), create_scalar_loader(&[1.0])),
        &["validation_step"],
    );
    assert_fails(
        create_bare_trainer().test(&mut NoHooks::new(), create_scalar_loader(&[1.0])),
        &["test_step"],
    );
    assert_fails(
        create_bare_trainer().predict(&mut NoHooks::new(), create_scalar_loader(&[1.0])),
        &["predict_step", "#[fulmen::forward]"],
    );
    assert_fails(create_bare_trainer().validate(&mut Toy::new(), ()), &["val_dataloader"]);
    assert_fails(create_bare_trainer().test(&mut Toy::new(), ()), &["test_dataloader"]);
    assert_fails(create_bare_trainer().predict(&mut Toy::new(), ()), &["predict_dataloader"]);
}

#[test]
fn predict_defaults_to_forward() {
    let mut net = Net::without_dropout_or_norm();
    let predictions = create_bare_trainer()
        .predict(&mut net, DataLoader::new(create_point_dataset(5), 2))
        .unwrap()
        .concat()
        .unwrap();
    let samples: Vec<_> = (0..5).map(|index| Sample { index, seed: 0 }).collect();
    assert!(predictions.allclose(
        &net.forward(&create_point_dataset(5).fetch(&samples).unwrap().0),
        1e-6,
        1e-6,
        false
    ));
}

#[test]
fn mistyped_or_empty_loader_is_rejected() {
    let create_tuple_loader = || DataLoader::new(create_point_dataset(4), 2);
    assert_fails(
        create_bare_trainer().fit(&mut Toy::new(), create_tuple_loader()),
        &["training loader yields `(Tensor, Tensor)`", "takes `Tensor`"],
    );
    assert_fails(
        create_bare_trainer()
            .fit(&mut Toy::new(), (create_scalar_loader(&[1.0]), create_tuple_loader())),
        &["validation loader yields"],
    );
    assert_fails(
        create_bare_trainer().fit(&mut Toy::new(), create_scalar_loader(&[])),
        &["training loader", "empty"],
    );
    assert_fails(
        create_bare_trainer()
            .fit(&mut Toy::new(), create_batched_loader(&[1.0], 2).drop_last(true)),
        &["drop_last"],
    );
    assert_fails(
        create_bare_trainer().fit(&mut Toy::new(), create_batched_loader(&[1.0], 0)),
        &["batch_size"],
    );
}

#[test]
fn accumulation_with_custom_optimizer_step_warns_once() {
    define_toy_task!(CustomOptimizerStep and {
        fn optimizer_step(&mut self, optimizer: &mut dyn Optimizer, cx: &mut Context) -> Result<()> {
            defaults::optimizer_step(optimizer, cx)
        }
    });
    for (batch_count, expected_count) in [(1, 0), (2, 1)] {
        let report = create_bare_trainer()
            .accumulate_grad_batches(batch_count)
            .fit(&mut CustomOptimizerStep::new(), create_scalar_loader(&[1.0; 4]))
            .unwrap();
        assert_eq!(count_notices(&report, "once per optimizer step"), expected_count);
    }
}

#[test]
fn unknown_monitor_fails_at_first_validation_and_lists_logged_metrics() {
    let directory = create_temp_dir();
    let early_stopping_trainer =
        create_saving_trainer(directory.path().join("a")).callback(EarlyStopping::new("val_los"));
    let checkpoint_trainer = create_saving_trainer(directory.path().join("b"))
        .callback(ModelCheckpoint::new().monitor("val_los", Mode::Min));
    for trainer in [early_stopping_trainer, checkpoint_trainer] {
        let result = trainer
            .val_check_interval(2)
            .fit(&mut Toy::new(), (create_scalar_loader(&[1.0; 9]), create_scalar_loader(&[1.0])));
        assert_fails(result, &["after 2 steps", "`val_los`", "val_loss, x"]);
    }
    let mut without_validation =
        create_bare_trainer().max_epochs(5).callback(EarlyStopping::new("val_loss"));
    assert_fails(
        without_validation.fit(&mut Toy::new(), create_scalar_loader(&[1.0])),
        &["epoch 0", "names are x"],
    );
}

#[test]
fn configured_optimizer_overrides_task_with_notice_and_is_rebuilt_per_fit() {
    let create_momentum_sgd =
        |task: &dyn Module, _: &Context| Ok(Sgd::new(task.parameters(), 2.0).momentum(0.5).into());
    let (mut task, mut trainer) =
        (Toy::new(), create_bare_trainer().optimizers(create_momentum_sgd));
    for expected in [-2.0, -4.0] {
        let report = trainer.fit(&mut task, create_scalar_loader(&[1.0])).unwrap();
        assert_eq!(
            (task.weight(), count_notices(&report, "in place of the task's")),
            (expected, 1)
        );
    }
}

#[test]
fn invalid_optimizer_configuration_is_rejected() {
    let assert_rejected = |create_optimizers: fn(Sgd, &dyn Module) -> Optimizers, fragment| {
        let mut trainer = create_bare_trainer().optimizers(move |task, _| {
            Ok(create_optimizers(Sgd::new(task.parameters(), 1.0), task))
        });
        assert_fails(trainer.fit(&mut Toy::new(), create_scalar_loader(&[1.0])), &[fragment]);
    };
    assert_rejected(|_, _| Optimizers::default().schedule(StepLR::new(1, 0.5)), "no optimizer");
    assert_rejected(
        |sgd, _| Optimizers::from(sgd).schedule(ReduceLROnPlateau::new()),
        "needs a `monitor`",
    );
    assert_rejected(
        |sgd, task| Optimizers::from(sgd).with("optimizer", Sgd::new(task.parameters(), 1.0)),
        "two optimizers",
    );
    assert_rejected(|_, _| Sgd::new(nn::Linear::new(1, 1).parameters(), 1.0).into(), "parameter");
}

#[test]
fn invalid_option_error_names_the_option() {
    for (mut trainer, option_name) in [
        (create_bare_trainer().accumulate_grad_batches(0), "accumulate_grad_batches"),
        (create_bare_trainer().log_every_n_steps(0), "log_every_n_steps"),
        (create_bare_trainer().limit_val_batches(1.5), "limit_val_batches"),
        (create_bare_trainer().val_check_interval(0), "val_check_interval"),
        (create_bare_trainer().gradient_clip_val(f64::NAN), "gradient_clip_val"),
        (create_bare_trainer().max_epochs(-2), "max_epochs"),
        (create_bare_trainer().callback(ModelCheckpoint::new()), "enable_checkpointing"),
    ] {
        assert_fails(trainer.fit(&mut Toy::new(), create_scalar_loader(&[1.0])), &[option_name]);
    }
}
