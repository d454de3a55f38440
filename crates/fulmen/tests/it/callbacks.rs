//! The built-in callbacks that are not enabled by default.

use crate::support::*;
use fulmen::callbacks::*;
use fulmen::prelude::*;
use fulmen::testing::check_resume;
use fulmen::{Checkpoint, StopReason};
use std::fs;
use std::time::Duration;

fn make_loaders() -> (DataLoader, DataLoader) {
    (
        DataLoader::new(create_noisy_point_dataset(12), 4).shuffle(true),
        DataLoader::new(create_point_dataset(4), 4),
    )
}

fn assert_resumes_exactly(configure: impl Fn(Trainer) -> Trainer) {
    let fit = |trainer| {
        configure(apply_test_defaults(trainer).max_epochs(3)).fit(&mut Net::new(), make_loaders())
    };
    assert!(check_resume(fit).unwrap().safe_points > 10);
}

fn extract_values(rows: Vec<(u64, f64)>) -> Vec<f64> {
    rows.into_iter().map(|(_, value)| value).collect()
}

#[track_caller]
fn assert_close(actual: &[f64], expected: &[f64]) {
    let is_close = actual.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-6);
    assert!(is_close && actual.len() == expected.len(), "expected {expected:?}, got {actual:?}");
}

fn add_monitors(trainer: Trainer) -> Trainer {
    let mut timer = Timer::new();
    timer.verbose = false;
    let trainer = trainer.callback(LearningRateMonitor::new()).callback(timer);
    trainer.callback(ThroughputMonitor::new()).callback(DeviceStatsMonitor::new())
}

#[test]
fn monitors_do_not_affect_training_and_checkpoints_are_deterministic() {
    let fit = |configure: fn(Trainer) -> Trainer| {
        let (directory, _) = (create_temp_dir(), fulmen::seed_everything(0));
        let mut net = Net::new();
        configure(create_saving_trainer(&directory).max_epochs(2))
            .fit(&mut net, make_loaders())
            .unwrap();
        (net, fs::read(directory.path().join("checkpoints/last.safetensors")).unwrap(), directory)
    };
    let (baseline, monitored, repeated) =
        (fit(|trainer| trainer), fit(add_monitors), fit(add_monitors));
    assert_eq!(compute_max_weight_difference(&baseline.0, &monitored.0), 0.0);
    assert!(monitored.1 == repeated.1);
    let [samples, batches, memory] = ["samples_per_sec", "batches_per_sec", "memory_mib"]
        .map(|name| extract_values(read_logged_metric(&monitored.2, &format!("system/{name}"))));
    assert_close(&samples.iter().zip(batches).map(|(a, b)| a / b).collect::<Vec<_>>(), &[4.0; 6]);
    assert!(memory.len() == 6 && memory.iter().all(|mebibytes| (10.0..1e6).contains(mebibytes)));
}

#[test]
fn monitors_resume_exactly() {
    assert_resumes_exactly(add_monitors);
}

#[test]
fn logged_learning_rate_matches_the_applied_update() {
    let (directory, mut monitor) = (create_temp_dir(), LearningRateMonitor::new());
    monitor.log_momentum = true;
    create_saving_trainer(&directory)
        .max_epochs(2)
        .callback(monitor)
        .fit(&mut Net::new(), make_loaders())
        .unwrap();
    assert_eq!(
        extract_values(read_logged_metric(&directory, "lr-SGD")),
        [0.1, 0.1, 0.1, 0.1, 0.1, 0.05]
    );
    assert_eq!(extract_values(read_logged_metric(&directory, "lr-SGD-momentum")), [0.9; 6]);
}

#[test]
fn timer_stops_at_step_or_epoch_boundary() {
    let fit = |interval| {
        // The run resumes in mid-epoch, with `limit` already exceeded.
        let (directory, make_data) = (create_temp_dir(), || create_scalar_loader(&[1.0; 4]));
        let make_trainer = || create_saving_trainer(&directory).max_epochs(3);
        make_trainer().max_steps(1).fit(&mut Toy::new(), make_data()).unwrap();
        let limit = Duration::from_nanos(1);
        let mut trainer = make_trainer().callback(Timer::new().stop_after(limit, interval));
        let report = trainer.fit(&mut Toy::new(), make_data()).unwrap();
        assert_eq!(report.stop_reason, Some(StopReason::MaxTime));
        assert!(trainer.find_callback::<Timer>().unwrap().time_elapsed(Stage::Fit) >= limit);
        report.global_step
    };
    assert_eq!([Interval::Step, Interval::Epoch].map(fit), [1, 4]);
}

#[test]
fn total_steps_accounts_for_accumulation_schedule() {
    let make_schedule = || GradientAccumulationScheduler::new([(0, 4), (1, 2)]);
    let total_steps_check = LambdaCallback::new()
        .on_train_start(|_, cx| cx.total_steps().map(|steps| assert_eq!(steps, 5)));
    let mut trainer =
        create_bare_trainer().max_epochs(3).callback(make_schedule()).callback(total_steps_check);
    assert_eq!(
        trainer.fit(&mut Toy::new(), create_scalar_loader(&[1.0; 4])).unwrap().global_step,
        5
    );
    let mut conflicting =
        create_bare_trainer().accumulate_grad_batches(2).callback(make_schedule());
    assert_fails(conflicting.fit(&mut Toy::new(), create_scalar_loader(&[1.0])), &["only one of"]);
}

#[test]
fn lambda_callbacks_receive_hook_arguments_in_registration_order() {
    let event_log = EventLog::default();
    let (first, second) = (event_log.clone(), event_log.clone());
    let closures = LambdaCallback::new()
        .on_train_batch_start(move |_, batch, _| {
            first.add(batch.downcast::<Tensor>()?.double_value(&[0]))
        })
        .on_train_batch_start(move |task, _, _| {
            second.add(task.downcast_ref::<Toy>().unwrap().weight())
        });
    create_bare_trainer()
        .callback(closures)
        .fit(&mut Toy::new(), create_scalar_loader(&[3.0, 5.0]))
        .unwrap();
    assert_eq!(event_log.take(), ["3", "0", "5", "-3"]);
}

define_toy_task!(LogsWeight and {
    fn validation_step(&mut self, _: &Tensor, cx: &mut Context) -> Result<()> {
        cx.log("val_loss", self.weight());
        Ok(())
    }
});

fn read_weight(checkpoint: Checkpoint) -> f64 {
    checkpoint.weights["w"].double_value(&[])
}

#[test]
fn ema_weights_are_validated_and_saved_while_training_uses_raw_weights() {
    let (directory, mut task) = (create_temp_dir(), LogsWeight::new());
    let make_data = || (create_scalar_loader(&[1.0; 2]), create_scalar_loader(&[0.0]));
    let make_trainer = |epochs| {
        create_saving_trainer(&directory).max_epochs(epochs).callback(EMAWeightAveraging::new(0.5))
    };
    // The weight is -1, -2, -3, -4 after each step, so its EMA is -1, -1.5, -2.25, -3.125.
    make_trainer(1).fit(&mut task, make_data()).unwrap();
    assert_eq!(task.weight(), -1.5);
    make_trainer(2).fit(&mut task, make_data()).unwrap();
    assert_eq!(extract_values(read_logged_metric(&directory, "val_loss")), [-1.5, -3.125]);
    let saved =
        ["best", "last", "final"].map(|name| read_weight(read_named_checkpoint(&directory, name)));
    assert_eq!((task.weight(), saved), (-3.125, [-3.125; 3]));

    let mut untrained = LogsWeight::new();
    let mut evaluator =
        make_trainer(2).ckpt_path(directory.path().join("checkpoints/last.safetensors"));
    assert_eq!(
        evaluator.validate(&mut untrained, create_scalar_loader(&[0.0])).unwrap().metrics["val_loss"],
        -3.125
    );
}

#[test]
fn uniform_average_counts_each_update_once() {
    let mut task = Toy::new();
    let mut trainer =
        create_bare_trainer().accumulate_grad_batches(2).callback(WeightAveraging::default());
    trainer.fit(&mut task, create_scalar_loader(&[1.0; 5])).unwrap();
    assert_eq!(task.weight(), -2.0);
}

#[derive(Module)]
struct Masked {
    w: nn::Param,
    mask: nn::Buffer,
}

#[fulmen::hooks]
impl Task for Masked {
    type Batch = Tensor;

    fn training_step(&mut self, x: &Tensor, _: &mut TrainContext) -> Result<Outcome> {
        Ok((x * &*self.w).sum(Kind::Float).into())
    }

    fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
        Ok(Sgd::new(self.parameters(), 1.0).into())
    }
}

#[test]
fn averaging_preserves_infinite_buffer_values() {
    let mask = nn::Buffer::new(Tensor::from(f32::NEG_INFINITY));
    let mut task = Masked { w: nn::Param::new(Tensor::from(0f32)), mask };
    create_bare_trainer()
        .callback(EMAWeightAveraging::new(0.9))
        .fit(&mut task, create_scalar_loader(&[1.0; 3]))
        .unwrap();
    assert_eq!(task.mask.double_value(&[]), f64::NEG_INFINITY);
}

#[test]
fn swa_anneals_learning_rate_and_averages_epoch_end_weights() {
    let (directory, mut task) = (create_temp_dir(), LogsWeight::new());
    let swa = StochasticWeightAveraging::new(0.2).swa_epoch_start(2.0).annealing_epochs(3);
    let mut trainer = create_saving_trainer(&directory)
        .max_epochs(5)
        .callback(swa)
        .callback(LearningRateMonitor::new());
    trainer.fit(&mut task, (create_scalar_loader(&[1.0]), create_scalar_loader(&[0.0]))).unwrap();
    assert_close(
        &extract_values(read_logged_metric(&directory, "lr-SGD")),
        &[1.0, 1.0, 0.8, 0.4, 0.2],
    );
    // The weight is -1, -2, -2.8, -3.2, -3.4 after each epoch.
    assert_close(
        &extract_values(read_logged_metric(&directory, "val_loss")),
        &[-1.0, -2.0, -2.4, -8.0 / 3.0, -2.85],
    );
    assert_close(
        &[task.weight(), read_weight(read_named_checkpoint(&directory, "best"))],
        &[-2.85; 2],
    );
}

#[test]
fn weight_averaging_resumes_exactly() {
    assert_resumes_exactly(|trainer| {
        trainer.val_check_interval(2).callback(EMAWeightAveraging::new(0.7))
    });
    assert_resumes_exactly(|trainer| {
        trainer.callback(StochasticWeightAveraging::new(0.01).swa_epoch_start(2.0))
    });
}

#[test]
fn backbone_is_frozen_until_unfreeze_epoch_then_ramps_to_head_learning_rate() {
    let copy_backbone =
        |net: &Net| State::from_parts(Default::default(), net.body.weights()).deep_copy();
    let (directory, mut net) = (create_temp_dir(), Net::new());
    let initial = copy_backbone(&net);
    let count_changed = |net: &Net| {
        let current = copy_backbone(net);
        initial
            .tensors()
            .iter()
            .filter(|(name, tensor)| !tensor.equal(&current.tensors()[*name]))
            .count()
    };
    let make_trainer = |epochs| {
        let finetuning = BackboneFinetuning::new(1).head(["head"]).train_bn(false);
        let monitor = LearningRateMonitor::new().logging_interval(Interval::Epoch);
        create_saving_trainer(&directory).max_epochs(epochs).callback(finetuning).callback(monitor)
    };
    make_trainer(1).fit(&mut net, make_loaders()).unwrap();
    assert_eq!(count_changed(&net), 0);
    make_trainer(6).fit(&mut net, make_loaders()).unwrap();
    // The bias that precedes a batch norm has zero gradient.
    assert!(count_changed(&net) >= initial.tensors().len() - 1);
    let [head, body] = ["lr-SGD/pg1", "lr-SGD/pg2"]
        .map(|name| extract_values(read_logged_metric(&directory, name)));
    let ratios: Vec<_> = body.iter().zip(head).map(|(body, head)| body / head).collect();
    assert_close(&ratios, &[0.1, 0.2, 0.4, 0.8, 1.0]);
}

#[test]
fn fine_tuning_in_two_stages_resumes_exactly() {
    assert_resumes_exactly(|trainer| {
        let norm = BackboneFinetuning::new(1).backbone(["body.1"]).train_bn(false);
        trainer.callback(norm).callback(BackboneFinetuning::new(2).backbone(["body.0"]))
    });
}

#[test]
fn unknown_backbone_path_is_named_in_error() {
    let mut trainer = create_bare_trainer().callback(BackboneFinetuning::new(1).backbone(["bodi"]));
    assert_fails(trainer.fit(&mut Net::new(), make_loaders()), &["`bodi`", "`body`"]);
}

#[test]
fn prediction_writer_streams_without_retaining_predictions() {
    let directory = create_temp_dir();
    let path = directory.path().join("out.csv");
    let mut trainer = create_bare_trainer().callback(PredictionWriter::new(&path));
    let predictions =
        trainer.predict(&mut Toy::new(), create_batched_loader(&[1.0, 2.0, 0.25], 2)).unwrap();
    assert!(predictions.into_batches().is_empty());
    assert_eq!(fs::read_to_string(&path).unwrap(), "prediction\n2.0\n4.0\n0.5\n");

    let failing =
        LambdaCallback::new().on_predict_epoch_end(|_, _| fulmen::bail!("injected failure"));
    assert_fails(
        trainer.callback(failing).predict(&mut Toy::new(), create_scalar_loader(&[7.0])),
        &["injected failure"],
    );
    assert_eq!(fs::read_to_string(&path).unwrap(), "prediction\n2.0\n4.0\n0.5\n");
    assert_eq!(directory.path().read_dir().unwrap().count(), 1);
}
