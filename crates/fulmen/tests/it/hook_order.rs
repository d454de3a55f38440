//! Compares the hook call order with traces recorded from Lightning.

use crate::support::*;
use fulmen::Backward;
use fulmen::hooks::defaults;
use fulmen::prelude::*;

/// Implements a trait with the given hooks, each of which records its own name.
macro_rules! impl_recording_hooks {
    ($trait:ident for $type:ident as $receiver:literal { $($name:ident($($arg:ty),*);)* } $($rest:tt)*) => {
        #[fulmen::hooks]
        impl $trait for $type {
            $(fn $name(&mut self, $(_: $arg,)* _: &mut Context) -> Result<()> {
                self.event_log.add(concat!($receiver, ".", stringify!($name)))
            })*
            $($rest)*
        }
    };
}

struct RecordingData {
    event_log: EventLog,
    train_batch_count: usize,
    eval_batch_count: usize,
}

impl RecordingData {
    fn create_loader(&self, hook: &str, batch_count: usize) -> Result<Loaders> {
        self.event_log
            .add(format!("data.{hook}"))
            .map(|()| create_scalar_loader(&vec![1.0; batch_count]).into())
    }
}

impl_recording_hooks! {
    DataModule for RecordingData as "data" {
        prepare_data(); setup(Stage); teardown(Stage);
        on_before_batch_transfer(&mut dyn Batch);
        transfer_batch_to_device(&mut dyn Batch);
        on_after_batch_transfer(&mut dyn Batch);
    }
    fn train_dataloader(&mut self, _: &mut Context) -> Result<Loaders> {
        self.create_loader("train_dataloader", self.train_batch_count)
    }
    fn val_dataloader(&mut self, _: &mut Context) -> Result<Loaders> {
        self.create_loader("val_dataloader", self.eval_batch_count)
    }
    fn test_dataloader(&mut self, _: &mut Context) -> Result<Loaders> {
        self.create_loader("test_dataloader", self.eval_batch_count)
    }
    fn predict_dataloader(&mut self, _: &mut Context) -> Result<Loaders> {
        self.create_loader("predict_dataloader", self.eval_batch_count)
    }
}

/// Also implements the hooks common to tasks and callbacks, given the task and batch types.
macro_rules! impl_recording_events {
    ($trait:ident for $type:ident as $receiver:literal ($($task:ty)?) $batch:ty { $($extra_hooks:tt)* } $($rest:tt)*) => {
        impl_recording_hooks! {
            $trait for $type as $receiver {
                setup($($task,)? Stage); teardown($($task,)? Stage);
                on_fit_start($($task)?); on_fit_end($($task)?);
                on_train_start($($task)?); on_train_end($($task)?);
                on_train_epoch_start($($task)?); on_train_epoch_end($($task)?);
                on_train_batch_start($($task,)? $batch); on_train_batch_end($($task,)? &Outcome, $batch);
                on_before_backward($($task,)? &Tensor); on_after_backward($($task)?);
                on_before_optimizer_step($($task,)? &mut dyn Optimizer);
                on_after_optimizer_step($($task,)? &mut dyn Optimizer);
                on_before_zero_grad($($task,)? &mut dyn Optimizer);
                on_validation_start($($task)?); on_validation_end($($task)?);
                on_validation_epoch_start($($task)?); on_validation_epoch_end($($task)?);
                on_validation_batch_start($($task,)? $batch); on_validation_batch_end($($task,)? $batch);
                on_test_start($($task)?); on_test_end($($task)?);
                on_test_epoch_start($($task)?); on_test_epoch_end($($task)?);
                on_test_batch_start($($task,)? $batch); on_test_batch_end($($task,)? $batch);
                on_predict_start($($task)?); on_predict_end($($task)?);
                on_predict_epoch_start($($task)?); on_predict_epoch_end($($task)?);
                on_predict_batch_start($($task,)? $batch); on_predict_batch_end($($task,)? $batch, $batch);
                $($extra_hooks)*
            }
            $($rest)*
        }
    };
}

struct RecordingCallback {
    event_log: EventLog,
}

impl_recording_events! {
    Callback for RecordingCallback as "callback" (&mut dyn Module) &dyn Batch {
        on_sanity_check_start(&mut dyn Module); on_sanity_check_end(&mut dyn Module);
    }
}

#[derive(Module)]
struct RecordingTask {
    w: nn::Param,
    #[module(skip)]
    event_log: EventLog,
}

impl_recording_events! {
    Task for RecordingTask as "task" () &Tensor {
        prepare_data(); configure_model(); validation_step(&Tensor); test_step(&Tensor);
        configure_gradient_clipping(&mut dyn Optimizer);
        optimizer_step(&mut dyn Optimizer); optimizer_zero_grad(&mut dyn Optimizer);
    }
    type Batch = Tensor;
    fn configure_callbacks(&self) -> Vec<Box<dyn Callback>> {
        self.event_log.add("task.configure_callbacks").map(|()| Vec::new()).unwrap()
    }
    fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
        self.event_log.add("task.configure_optimizers").map(|()| Sgd::new(self.parameters(), 1.0).into())
    }
    fn training_step(&mut self, x: &Tensor, _: &mut TrainContext) -> Result<Outcome> {
        self.event_log.add("task.training_step").map(|()| (x * &*self.w).sum(Kind::Float).into())
    }
    fn backward(&mut self, pass: &Backward, cx: &mut Context) -> Result<()> {
        self.event_log.add("task.backward").and(defaults::backward(pass, cx))
    }
    fn predict_step(&mut self, x: &Tensor, _: &mut Context) -> Result<Tensor> {
        self.event_log.add("task.predict_step").map(|()| x.copy())
    }
}

fn record_calls(
    trainer: Trainer,
    stage: Stage,
    train_batch_count: usize,
    eval_batch_count: usize,
) -> Vec<String> {
    let event_log = EventLog::default();
    let mut task =
        RecordingTask { w: nn::Param::new(Tensor::from(0f32)), event_log: event_log.clone() };
    let mut data =
        RecordingData { event_log: event_log.clone(), train_batch_count, eval_batch_count };
    let mut trainer = trainer.callback(RecordingCallback { event_log: event_log.clone() });
    trainer.run(stage, &mut task, (&mut data).into(), None).unwrap();
    event_log.take()
}

/// Parses a Lightning trace and applies fulmen's differences: there are no train/eval mode hooks,
/// and the optimizer step and zero-grad hooks follow gradient clipping.
fn parse_expected_calls(recording: &str) -> Vec<&str> {
    let after_clipping = [
        "task.optimizer_step",
        "callback.on_after_optimizer_step",
        "task.on_after_optimizer_step",
        "callback.on_before_zero_grad",
        "task.on_before_zero_grad",
        "task.optimizer_zero_grad",
    ];
    let mut calls = Vec::new();
    for call in recording
        .lines()
        .skip(1)
        .filter(|call| !call.contains("_model_") && !after_clipping.contains(call))
    {
        calls.push(call);
        if call == "task.configure_gradient_clipping" {
            calls.extend(after_clipping);
        }
    }
    calls
}

#[test]
fn fit_hook_order_matches_lightning() {
    let expected = parse_expected_calls(include_str!("../fixtures/hook-order/fit.txt"));
    assert_eq!(
        record_calls(create_bare_trainer().num_sanity_val_steps(1), Stage::Fit, 2, 1),
        expected
    );
}

#[test]
fn fit_hook_order_with_accumulation_matches_lightning() {
    let trainer = create_bare_trainer()
        .accumulate_grad_batches(2)
        .val_check_interval(2)
        .num_sanity_val_steps(0);
    assert_eq!(
        record_calls(trainer, Stage::Fit, 4, 1),
        parse_expected_calls(include_str!("../fixtures/hook-order/fit-accumulate.txt"))
    );
}

#[test]
fn evaluation_hook_order_matches_lightning() {
    for (stage, recording) in [
        (Stage::Validate, include_str!("../fixtures/hook-order/validate.txt")),
        (Stage::Test, include_str!("../fixtures/hook-order/test.txt")),
        (Stage::Predict, include_str!("../fixtures/hook-order/predict.txt")),
    ] {
        assert_eq!(
            record_calls(create_bare_trainer(), stage, 0, 2),
            parse_expected_calls(recording)
        );
    }
}

/// Returns the hook names in the output of `print_loop`.
fn extract_hook_names(outline: &str) -> Vec<&str> {
    outline
        .lines()
        .filter_map(|line| line.split_whitespace().next())
        .filter(|token| token.parse::<fulmen::Hook>().is_ok())
        .collect()
}

#[test]
fn printed_loop_matches_hook_trace() {
    for stage in [Stage::Fit, Stage::Validate, Stage::Test, Stage::Predict] {
        let directory = create_temp_dir();
        let mut trainer = create_bare_trainer()
            .run_dir(directory.path())
            .trace_hooks(true)
            .print_loop(true)
            .num_sanity_val_steps(0);
        let data = if stage == Stage::Fit {
            (create_scalar_loader(&[1.0]), create_scalar_loader(&[1.0])).into()
        } else {
            create_scalar_loader(&[1.0]).into()
        };
        let report = trainer.run(stage, &mut Toy::new(), data, None).unwrap();
        let outline =
            report.notices.iter().find(|notice| notice.contains("for each batch")).unwrap();
        let is_not_called = |hook: &&str| {
            ["sanity", "dataloader", "scheduler"].iter().any(|token| hook.contains(token))
        };
        let expected: Vec<_> =
            extract_hook_names(outline).into_iter().filter(|hook| !is_not_called(hook)).collect();
        let trace = std::fs::read_to_string(directory.path().join("hooks.txt")).unwrap();
        assert_eq!(trace.lines().collect::<Vec<_>>(), expected);
        assert!(
            outline.lines().any(|line| line.contains("_step ") && line.ends_with("Toy")),
            "{outline}"
        );
    }
}

#[test]
fn epoch_scheduler_steps_after_validation_and_before_checkpoint() {
    let directory = create_temp_dir();
    let create_optimizers = |task: &dyn Module, _: &Context| {
        Ok(Optimizers::from(Sgd::new(task.parameters(), 1.0))
            .schedule(nn::lr_scheduler::ExponentialLR::new(0.5)))
    };
    create_saving_trainer(&directory)
        .trace_hooks(true)
        .optimizers(create_optimizers)
        .fit(&mut Toy::new(), (create_scalar_loader(&[1.0]), create_scalar_loader(&[1.0])))
        .unwrap();
    let trace = std::fs::read_to_string(directory.path().join("hooks.txt")).unwrap();
    let find_last_call =
        |hook: &str| trace[..trace.find("on_train_end").unwrap()].rfind(hook).unwrap();
    assert!(find_last_call("on_validation_end") < find_last_call("lr_scheduler_step"));
    assert!(find_last_call("lr_scheduler_step") < find_last_call("on_save_checkpoint"));
}

#[test]
fn hook_reference_is_up_to_date() {
    let page_path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/hook-reference.md");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(page_path, fulmen::hooks::reference()).unwrap();
    }
    let is_current = std::fs::read_to_string(page_path).unwrap() == fulmen::hooks::reference();
    assert!(
        is_current,
        "docs/hook-reference.md is stale: run `UPDATE_DOCS=1 cargo x test hook_reference`"
    );
}
