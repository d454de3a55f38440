//! A `Cli` program with a custom model, data module, callback and loop.

use std::cell::RefCell;

use fulmen::cli::AbsolutePath;
use fulmen::prelude::*;
use fulmen::{Run, exit_status};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::shell::Shell;

thread_local! {
    /// The weight and the learning rate before each optimizer step, recorded by `StepRecorder`.
    static RECORDED_STEPS: RefCell<Vec<(f64, f64)>> = const { RefCell::new(Vec::new()) };
}

#[derive(Serialize, Deserialize, JsonSchema)]
struct ToyConfig {
    #[serde(default)]
    start: f32,
}

/// A single weight. An SGD step subtracts the learning rate times the batch mean.
#[derive(Module)]
struct Toy {
    weight: nn::Param,
}

impl Build for Toy {
    type Config = ToyConfig;
    type DataInfo = ();

    fn build(config: &ToyConfig, _: &()) -> Result<Self> {
        Ok(Self { weight: nn::Param::new(Tensor::from_slice(&[config.start])) })
    }
}

#[fulmen::hooks]
impl Task for Toy {
    type Batch = Tensor;

    fn training_step(&mut self, x: &Tensor, _: &mut TrainContext) -> Result<Outcome> {
        Ok((x * &*self.weight).mean(Kind::Float).into())
    }

    fn validation_step(&mut self, _: &Tensor, cx: &mut Context) -> Result<()> {
        cx.log("level", 1.0);
        Ok(())
    }

    fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
        Ok(Sgd::new(self.parameters(), 1.0).into())
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
struct Numbers {
    values: Vec<f32>,
    notes: Option<AbsolutePath>,
}

#[fulmen::hooks]
impl DataModule for Numbers {
    fn train_dataloader(&mut self, _: &mut Context) -> Result<Loaders> {
        Ok(DataLoader::new(TensorDataset::new(Tensor::from_slice(&self.values))?, 1).into())
    }

    fn val_dataloader(&mut self, cx: &mut Context) -> Result<Loaders> {
        self.train_dataloader(cx)
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
struct StepRecorder;

#[fulmen::hooks]
impl Callback for StepRecorder {
    fn on_before_optimizer_step(
        &mut self,
        task: &mut dyn Module,
        optimizer: &mut dyn Optimizer,
        _: &mut Context,
    ) -> Result<()> {
        let weight = task.parameters()[0].double_value(&[0]);
        RECORDED_STEPS.with_borrow_mut(|steps| steps.push((weight, optimizer.groups()[0].lr)));
        Ok(())
    }
}

pub fn program() -> Cli {
    Cli::new().model::<Toy>().data::<Numbers>().callback::<StepRecorder>()
}

/// Fits on the values 1 and 2, and returns the weights and learning rates before each step.
pub fn fit(cli: Cli, yaml: &str) -> Result<(Vec<f64>, Vec<f64>)> {
    let shell = Shell::new();
    shell.write("c.yaml", yaml);
    let arguments = [
        "fit",
        "--data.values=[1,2]",
        "--trainer.callbacks+=StepRecorder",
        "--trainer.on_signal=leave",
        "--trainer.enable_progress_bar=no",
        "--trainer.enable_model_summary=no",
    ];
    let paths = [("config", "c.yaml"), ("run_dir", "r")]
        .map(|(flag, name)| format!("--{flag}={}", shell.path(name).display()));
    RECORDED_STEPS.take();
    cli.run_with(arguments.map(String::from).into_iter().chain(paths))?;
    Ok(RECORDED_STEPS.take().into_iter().unzip())
}

#[test]
fn custom_classes_read_options_from_config() {
    let (weights, _) =
        fit(program().default_epochs(2), "model: {class_path: Toy, start: 10}").unwrap();
    assert_eq!(weights, [10.0, 9.0, 7.0, 6.0]);
}

#[test]
fn unknown_key_is_rejected_without_deny_unknown_fields() {
    let error = fit(program(), "model: {stat: 10}").unwrap_err();
    assert_eq!(exit_status(&error), 2);
    assert!(error.to_string().contains("`start`"), "{error}");
}

#[test]
fn config_optimizer_overrides_task_optimizer() {
    let half = |params, _: &StepRecorder| Ok(Sgd::new(params, 0.5));
    let (weights, _) =
        fit(program().default_epochs(1).optimizer("Half", half), "optimizer: Half").unwrap();
    assert_eq!(weights, [0.0, -0.5]);
}

#[test]
fn fit_loop_can_be_replaced() {
    let each_batch_twice = |run: &mut Run| {
        run.training(|run| {
            while run.next_epoch()? {
                while let Some(batch) = run.next_batch()? {
                    run.train_batch(&*batch)?;
                    run.train_batch(&*batch)?;
                }
            }
            Ok(())
        })
    };
    let (weights, _) =
        fit(program().fit_loop(each_batch_twice), "trainer: {max_epochs: 1}").unwrap();
    assert_eq!(weights, [0.0, -1.0, -2.0, -4.0]);
}

/// Sets the learning rate from a step count that it omits from `state_dict`.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
struct UnsavedCounter {
    #[serde(skip)]
    step_count: f64,
}

#[fulmen::hooks]
impl Callback for UnsavedCounter {
    fn on_before_optimizer_step(
        &mut self,
        _: &mut dyn Module,
        optimizer: &mut dyn Optimizer,
        _: &mut Context,
    ) -> Result<()> {
        self.step_count += 1.0;
        optimizer.groups_mut()[0].lr = 1.0 / self.step_count;
        Ok(())
    }
}

#[test]
fn check_resume_detects_unsaved_state() {
    let arguments = ["check-resume", "--data.values=[1,2]", "--trainer.callbacks=UnsavedCounter"];
    let error = program().callback::<UnsavedCounter>().run_with(arguments).unwrap_err();
    assert!(format!("{error:#}").contains("state_dict"), "{error:#}");
}

#[test]
fn trainer_customization_is_applied() {
    let cli = program().default_epochs(2).trainer(|trainer| trainer.accumulate_grad_batches(2));
    assert_eq!(fit(cli, "").unwrap().0, [0.0, -1.5]);
}
