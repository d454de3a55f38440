//! Errors, panics and non-finite values.

use crate::support::*;
use fulmen::Error;
use fulmen::data::ByItem;
use fulmen::loggers::{LogPosition, Logger};
use fulmen::prelude::*;

struct LifecycleRecorder(EventLog);

#[fulmen::hooks]
impl Callback for LifecycleRecorder {
    fn on_exception(&mut self, _: &mut dyn Module, error: &Error, _: &mut Context) -> Result<()> {
        self.0.add(error.root_cause().to_string().split(" (").next().unwrap())
    }

    fn teardown(&mut self, _: &mut dyn Module, _: Stage, _: &mut Context) -> Result<()> {
        self.0.add("teardown")
    }

    fn on_fit_end(&mut self, _: &mut dyn Module, _: &mut Context) -> Result<()> {
        self.0.add("fit end")
    }
}

impl Logger for LifecycleRecorder {
    fn log_metrics(&mut self, position: LogPosition, _: &fulmen::Metrics) -> Result<()> {
        self.0.add(format!("row {}", position.step))
    }

    fn close(&mut self, failed: bool) -> Result<()> {
        self.0.add(format!("closed, failed: {failed}"))
    }
}

#[test]
fn error_or_panic_calls_on_exception_and_teardown_and_closes_loggers() {
    define_toy_task!(Failing and {
        fn on_train_batch_start(&mut self, x: &Tensor, _: &mut Context) -> Result<()> {
            assert!(x.double_value(&[0]) != 2.0, "injected panic");
            fulmen::ensure!(x.double_value(&[0]) != 3.0, "injected error");
            Ok(())
        }
    });
    for (failing_input, cause) in [(2.0, "injected panic"), (3.0, "injected error")] {
        let (event_log, directory) = (EventLog::default(), create_temp_dir());
        let trainer = create_bare_trainer().run_dir(directory.path());
        let mut trainer = trainer
            .callback(LifecycleRecorder(event_log.clone()))
            .add_logger(LifecycleRecorder(event_log.clone()));
        let result = trainer.fit(&mut Failing::new(), create_scalar_loader(&[1.0, failing_input]));
        assert_fails(result, &["`on_train_batch_start` of Failing", "epoch 0", "batch 1", cause]);
        assert_eq!(event_log.take(), ["row 1", cause, "teardown", "closed, failed: true"]);
    }
}

#[test]
fn shape_error_names_module_and_omits_cpp_stack_trace() {
    let mut net = Net::new();
    net.head = nn::Linear::new(5, 3);
    let message = format!(
        "{:#}",
        create_bare_trainer()
            .fit(&mut net, DataLoader::new(create_point_dataset(4), 4))
            .unwrap_err()
    );
    assert!(
        message.contains("`training_step` of Net") && message.contains("module `head`"),
        "{message}"
    );
    assert!(
        message.contains("4x8") && !message.contains("frame #") && message.len() < 300,
        "{message}"
    );

    let invalid_dataset = create_point_dataset(4).map(|(x, y), _| Ok((x, y + 7)));
    let message = format!(
        "{:#}",
        create_bare_trainer()
            .fit(&mut Net::new(), DataLoader::new(invalid_dataset, 4))
            .unwrap_err()
    );
    assert!(
        message.contains("out of bounds") && !message.contains("frame #") && message.len() < 300,
        "{message}"
    );
}

#[test]
fn worker_thread_failure_reports_batch_index() {
    for worker_count in [0, 2] {
        let failing_dataset = ByItem::new(9, |sample| {
            Ok(1.0
                / f32::from(u8::try_from(5 - sample.index as i64).expect("sample index exceeds 5")))
        });
        let result = create_bare_trainer().fit(
            &mut Toy::new(),
            DataLoader::new(failing_dataset.map(|x, _| Ok(x.clamp(0.0, 1.0))), 2)
                .num_workers(worker_count),
        );
        assert_fails(result, &["training loader failed at batch 3", "sample index exceeds 5"]);
    }
}

#[test]
fn non_finite_value_reports_its_step_and_is_never_checkpointed() {
    define_toy_task!(SqrtLoss with {
        fn training_step(&mut self, x: &Tensor, _: &mut TrainContext) -> Result<Outcome> {
            // At x = 0 the loss is finite and its gradient is not.
            Ok(((&*self.w - self.w.detach()) + x).sqrt().mean(Kind::Float).into())
        }
        fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
            Ok(Sgd::new(self.parameters(), 1e30).into())
        }
    });
    for (x, fragment) in [
        (-1.0, "the loss is NaN in step 3"),
        (f32::INFINITY, "the loss is inf in step 3"),
        (0.0, "the gradient of `w` is NaN or infinite in step 3"),
        (1e-30, "`w` is NaN or infinite after step 3"),
    ] {
        let directory = create_temp_dir();
        let result = create_saving_trainer(&directory)
            .save_every(Span::Steps(1))
            .fit(&mut SqrtLoss::new(), create_scalar_loader(&[1.0, 1.0, x, 1.0]));
        assert_fails(result, &[fragment]);
        assert_eq!(read_named_checkpoint(&directory, "last").global_step().unwrap(), 2);
    }
}

#[test]
fn non_scalar_loss_error_suggests_reduction() {
    define_toy_task!(Unreduced with {
        fn training_step(&mut self, x: &Tensor, _: &mut TrainContext) -> Result<Outcome> {
            Ok((x * &*self.w).into())
        }
        fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
            Ok(self.create_sgd())
        }
    });
    assert_fails(
        create_bare_trainer().fit(&mut Unreduced::new(), create_batched_loader(&[1.0, 2.0], 2)),
        &["shape [2]", "mean"],
    );
}

#[test]
fn trainer_and_task_are_reusable_after_validation_failure() {
    let (mut net, mut trainer) = (Net::new(), create_bare_trainer());
    let invalid_dataset = create_point_dataset(4).map(|(x, y), _| Ok((x, y + 7)));
    assert!(
        trainer
            .fit(
                &mut net,
                (DataLoader::new(create_point_dataset(4), 4), DataLoader::new(invalid_dataset, 4))
            )
            .is_err()
    );
    assert!(net.modes().iter().all(|(_, training)| *training));
    assert_eq!(
        trainer.fit(&mut net, DataLoader::new(create_point_dataset(4), 4)).unwrap().global_step,
        1
    );
}
