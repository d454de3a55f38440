//! Overriding, skipping and profiling hooks, and the state that hooks can access.

use crate::support::*;
use fulmen::hooks::defaults;
use fulmen::nn::lr_scheduler::{ExponentialLR, Scheduler};
use fulmen::prelude::*;
use fulmen::{Backward, Checkpoint, Hook};

#[test]
fn task_hooks_override_and_can_call_defaults() {
    define_toy_task!(OverridesDefaults with {
        fn training_step(&mut self, x: &Tensor, cx: &mut TrainContext) -> Result<Outcome> {
            self.step(x, cx)
        }
        fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
            Ok(self.create_sgd().schedule(ExponentialLR::new(0.5)))
        }
        fn backward(&mut self, pass: &Backward, _: &mut Context) -> Result<()> {
            Ok((pass.loss * 10.0).f_backward()?)
        }
        fn configure_gradient_clipping(&mut self, optimizer: &mut dyn Optimizer, cx: &mut Context) -> Result<()> {
            if cx.epoch() == 0 { defaults::configure_gradient_clipping(optimizer, cx) } else { Ok(()) }
        }
        fn optimizer_step(&mut self, optimizer: &mut dyn Optimizer, cx: &mut Context) -> Result<()> {
            defaults::optimizer_step(optimizer, cx).and(defaults::optimizer_step(optimizer, cx))
        }
        fn optimizer_zero_grad(&mut self, _: &mut dyn Optimizer, _: &mut Context) -> Result<()> {
            Ok(())
        }
        fn lr_scheduler_step(
            &mut self, scheduler: &mut dyn Scheduler, optimizer: &mut dyn Optimizer, _: Option<f64>, cx: &mut Context,
        ) -> Result<()> {
            (0..2).try_for_each(|_| defaults::lr_scheduler_step(scheduler, optimizer, None, cx))
        }
    });
    let mut task = OverridesDefaults::new();
    let trainer = create_bare_trainer().max_epochs(2).gradient_clip_val(2.0);
    trainer
        .gradient_clip_algorithm(fulmen::ClipAlgorithm::Value)
        .fit(&mut task, create_scalar_loader(&[1.0]))
        .unwrap();
    // Epoch 0: two steps with the gradient clipped to 2. Epoch 1: two steps with learning rate 0.25
    // and gradient 2 + 10.
    assert_eq!(task.weight(), -4.0 - 6.0);
}

define_toy_task!(RecordingTask and {
    fn validation_step(&mut self, _: &Tensor, _: &mut Context) -> Result<()> {
        Ok(())
    }
    fn on_train_start(&mut self, _: &mut Context) -> Result<()> {
        self.event_log.add("task start")
    }
    fn on_train_end(&mut self, _: &mut Context) -> Result<()> {
        self.event_log.add("task end")
    }
});

struct RecordingCallback(EventLog);

#[fulmen::hooks]
impl Callback for RecordingCallback {
    fn on_train_start(&mut self, _: &mut dyn Module, _: &mut Context) -> Result<()> {
        self.0.add("callback start")
    }

    #[cfg(any())]
    fn on_train_end(&mut self, _: &mut dyn Module, _: &mut Context) -> Result<()> {
        self.0.add("callback end")
    }
}

#[test]
fn cfg_disabled_method_is_not_reported_as_implemented() {
    use fulmen::hooks::Implements;
    assert_eq!(
        RecordingCallback(EventLog::default()).implemented().iter().collect::<Vec<_>>(),
        [Hook::OnTrainStart]
    );
}

#[test]
fn on_train_start_fires_with_or_without_a_sanity_check() {
    for sanity_step_count in [0, 2] {
        let mut task = RecordingTask::new();
        create_bare_trainer()
            .num_sanity_val_steps(sanity_step_count)
            .fit(&mut task, (create_scalar_loader(&[1.0]), create_scalar_loader(&[1.0])))
            .unwrap();
        assert_eq!(task.event_log.take(), ["task start", "task end"]);
    }
}

#[test]
fn on_train_end_can_log_and_load_best_weights_without_changing_last_checkpoint() {
    define_toy_task!(LoadsBest and {
        fn validation_step(&mut self, _: &Tensor, _: &mut Context) -> Result<()> {
            Ok(())
        }
        fn on_train_end(&mut self, cx: &mut Context) -> Result<()> {
            Checkpoint::read(cx.best_checkpoint().unwrap())?.load_into(self)?;
            cx.log("best_weight", self.weight());
            self.event_log.add("ended")
        }
    });
    let directory = create_temp_dir();
    for expected_events in [&["ended"][..], &[]] {
        let mut task = LoadsBest::new();
        let trainer = create_saving_trainer(&directory)
            .max_epochs(9)
            .callback(create_score_callback(&[2.0, 1.0, 3.0, 4.0, 1.0]));
        let trainer = trainer.callback(ModelCheckpoint::new().monitor("score", Mode::Min));
        let mut trainer = trainer.callback(EarlyStopping::new("score").mode(Mode::Min).patience(2));
        let report = trainer
            .fit(&mut task, (create_scalar_loader(&[1.0]), create_scalar_loader(&[1.0])))
            .unwrap();
        assert_eq!((task.weight(), report.metrics["best_weight"]), (-2.0, -2.0));
        assert_eq!(task.event_log.take(), expected_events);
        assert_eq!(read_logged_metric(&directory, "best_weight"), [(4, -2.0)]);
        assert_eq!(read_named_checkpoint(&directory, "last").weights["w"].double_value(&[]), -4.0);
    }
}

#[test]
fn skip_hooks_applies_globally_per_receiver_or_per_call() {
    let mut task = RecordingTask::new();
    let mut fit = |trainer: &mut Trainer| {
        let report = trainer.fit(&mut task, create_scalar_loader(&[1.0])).unwrap();
        (task.event_log.take(), count_notices(&report, "Skipping"))
    };
    let event_log = EventLog::default();
    let create_trainer = || create_bare_trainer().callback(RecordingCallback(event_log.clone()));
    assert_eq!(
        fit(&mut create_trainer().skip_hooks([Hook::OnTrainStart])),
        (vec!["task end".to_owned()], 1)
    );
    assert_eq!(event_log.take(), [""; 0]);
    assert_eq!(fit(&mut create_trainer().skip_hooks(["task.on_train_start"])).0, ["task end"]);
    assert_eq!(event_log.take(), ["callback start"]);
    assert_eq!(
        fit(&mut create_trainer().skip_hooks(["RecordingCallback.on_train_start"])).0,
        ["task start", "task end"]
    );
    assert_eq!(event_log.take(), [""; 0]);

    let mut trainer = create_trainer();
    assert_eq!(fit(trainer.skip_hooks_once(["on_train_end"])).0, ["task start"]);
    assert_eq!(fit(&mut trainer), (vec!["task start".to_owned(), "task end".to_owned()], 0));
}

#[test]
fn invalid_skip_hooks_entry_is_rejected_with_suggestion() {
    for (entry, fragment) in [
        ("training_step", "cannot be skipped"),
        ("on_trian_start", "did you mean `on_train_start`"),
        ("on_pretrain_routine_start", "use `on_fit_start`"),
        ("on_keyboard_interrupt", "use `on_exception`"),
        ("on_val_dataloader", "use `val_dataloader`"),
        ("Unknown.on_train_start", "Toy"),
    ] {
        let result = create_bare_trainer()
            .skip_hooks([entry])
            .fit(&mut Toy::new(), create_scalar_loader(&[1.0]));
        assert_eq!(result.as_ref().map_err(fulmen::exit_status).err(), Some(2));
        assert_fails(result, &[fragment]);
    }
}

#[test]
fn profiler_writes_table_and_chrome_trace() {
    let directory = create_temp_dir();
    let mut trainer = create_saving_trainer(&directory)
        .profiler(true)
        .callback(RecordingCallback(EventLog::default()));
    trainer.fit(&mut Toy::new(), create_scalar_loader(&[1.0; 3])).unwrap();
    let table = std::fs::read_to_string(directory.path().join("profile.txt")).unwrap();
    let rows: Vec<String> =
        table.lines().map(|row| row.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    for prefix in [
        "training_step Toy 3 ",
        "on_train_start RecordingCallback 1 ",
        "(waiting for data) training 3 ",
        "backward fulmen 3 ",
    ] {
        assert!(
            rows.iter().any(|row| row.starts_with(prefix)),
            "no row starts with `{prefix}` in: {table}"
        );
    }
    let trace: serde_json::Value =
        serde_json::from_slice(&std::fs::read(directory.path().join("profile.json")).unwrap())
            .unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    assert_eq!(
        events
            .iter()
            .filter(|event| event["name"] == "training_step" && event["dur"].is_f64())
            .count(),
        3
    );
}

#[test]
fn callback_can_access_task_forward_batch_and_data_module() {
    struct CountingDataModule(usize);
    #[fulmen::hooks]
    impl DataModule for CountingDataModule {
        fn train_dataloader(&mut self, _: &mut Context) -> Result<Loaders> {
            Ok(DataLoader::new(create_point_dataset(6), 3).into())
        }
    }
    struct AccessCheck;
    #[fulmen::hooks]
    impl Callback for AccessCheck {
        fn on_train_batch_end(
            &mut self,
            task: &mut dyn Module,
            outcome: &Outcome,
            batch: &dyn Batch,
            cx: &mut Context,
        ) -> Result<()> {
            let (x, _): &(Tensor, Tensor) = batch.downcast()?;
            assert!(
                task.forward_tensors(&[x])?.equal(&task.downcast_ref::<Net>().unwrap().forward(x))
            );
            assert_eq!(outcome.loss().unwrap().double_value(&[]), cx.metric("train_loss")?);
            cx.with_data(|data: &mut CountingDataModule| data.0 += 1)
        }
    }
    let mut data = CountingDataModule(0);
    create_bare_trainer()
        .callback(AccessCheck)
        .fit(&mut Net::without_dropout_or_norm(), &mut data)
        .unwrap();
    assert_eq!(data.0, 2);
}

#[test]
fn task_callback_replaces_trainer_callback_for_one_run() {
    define_toy_task!(ProvidesCallback and {
        fn configure_callbacks(&self) -> Vec<Box<dyn Callback>> {
            vec![Box::new(RecordingCallback(self.event_log.clone()))]
        }
    });
    let (mut task, event_log) = (ProvidesCallback::new(), EventLog::default());
    let mut trainer = create_bare_trainer().callback(RecordingCallback(event_log.clone()));
    trainer.fit(&mut task, create_scalar_loader(&[1.0])).unwrap();
    assert_eq!((task.event_log.take().len(), event_log.take().len()), (1, 0));
    trainer.fit(&mut Toy::new(), create_scalar_loader(&[1.0])).unwrap();
    assert_eq!((task.event_log.take().len(), event_log.take().len()), (0, 1));
}

#[test]
fn model_summary_counts_parameters_and_marks_frozen_modules() {
    let net = Net::new();
    net.body.freeze();
    let table = fulmen::callbacks::ModelSummary::new(1).table(&net);
    let rows: Vec<Vec<&str>> = table.lines().map(|row| row.split_whitespace().collect()).collect();
    assert_eq!(
        rows[1..3],
        [
            vec!["body", "Sequential", "48", "train,", "frozen"],
            vec!["head", "Linear", "27", "train"]
        ]
    );
    assert!(table.ends_with("75 parameters, of which 27 are trained"), "{table}");
    assert!(fulmen::callbacks::ModelSummary::new(-1).table(&net).contains("body.1"));
}
