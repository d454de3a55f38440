//! The engine's backend traits on the simulated device.

use super::device::{
    COUNTS, Operation, RECORDING, RNG_STATE, RngGuard, Tensor, launch_operation, synchronize_device,
};
use super::model::{Batch, Loader, MomentumSgd, Parameter, Regression};
use super::ranks::MeanStrategy;
use anyhow::{Result, bail};
use fulmen_engine::api::{self, Arguments, Context, Loss, Optimizers, StepResult, Target};
use fulmen_engine::backend::{self, BackwardPass, Parameter as _};
use fulmen_engine::hooks::Hook;
use fulmen_engine::optimization::{GraphCapture, TrainContext, TrainingAdapter};
use fulmen_engine::options::Precision;
use fulmen_state::TensorOps;

pub struct Fake {
    pub is_asynchronous: bool,
    pub pending_signal: Option<i32>,
}

impl backend::Backend for Fake {
    type Tensors = Tensor;
    type Task = Regression;
    type DataModule = dyn backend::DataModule<Self>;
    type Batch = Batch;
    type Parameter = Parameter;
    type Optimizer = MomentumSgd;
    type Scheduler = dyn backend::Scheduler<Self>;
    type Strategy = MeanStrategy;
    type RngGuard = RngGuard;
    type AutocastGuard = ();
    type NoGradGuard = ();

    fn reseed(seed: u64) {
        RNG_STATE.set(seed);
    }

    fn fork_rng(seed: u64) -> RngGuard {
        RngGuard(RNG_STATE.replace(seed))
    }

    fn set_autocast(&self, _: Precision, _: bool) {}

    fn disable_gradients() {}

    fn run_backward(pass: &BackwardPass<Self>) -> Result<()> {
        let Some(derivative) = pass.loss.derivative.clone() else { bail!("the loss is detached") };
        let (previous, scale) = (pass.parameters[0].get_gradient(), pass.scale);
        let gradient = Tensor::new(vec![0.0]);
        pass.parameters[0].set_gradient(Some(&gradient));
        launch_operation(move || {
            let accumulated = previous.as_ref().map_or(0.0, Tensor::to_scalar);
            gradient.set_values(vec![accumulated + scale * derivative.to_scalar()]);
        });
        Ok(())
    }

    fn release_graphs() {}

    fn is_asynchronous(&self) -> bool {
        self.is_asynchronous
    }

    fn get_shape(tensor: &Tensor) -> Vec<i64> {
        vec![tensor.to_vec().len() as i64]
    }

    fn describe_tensor(tensor: &Tensor) -> String {
        format!("{:?}", Self::get_shape(tensor))
    }

    fn is_on_host(_: &Tensor) -> bool {
        false
    }

    fn read_scalar(tensor: &Tensor) -> Result<f64> {
        synchronize_device().map(|()| tensor.to_scalar())
    }

    fn read_elements(tensors: &[&Tensor]) -> Result<Vec<f64>> {
        synchronize_device().map(|()| tensors.iter().flat_map(|tensor| tensor.to_vec()).collect())
    }

    fn add_tensors(left: &Tensor, right: &Tensor) -> Result<Tensor> {
        Ok(Tensor::new(vec![left.to_scalar() + right.to_scalar()]))
    }

    fn move_to_device(&self, tensor: &Tensor) -> Tensor {
        tensor.clone()
    }

    fn copy_to_cpu(tensor: &Tensor) -> Tensor {
        Tensor::copy(tensor)
    }

    fn describe_platform(&self) -> serde_json::Map<String, serde_json::Value> {
        serde_json::Map::new()
    }

    fn with_data_module<R>(&self, _: impl FnOnce(&mut Self::DataModule) -> R) -> Option<R> {
        None
    }

    fn catch_panic<R>(body: impl FnOnce() -> Result<R>) -> Result<R> {
        body()
    }

    fn listen_for_interrupts(&mut self) -> Result<()> {
        Ok(())
    }

    fn poll_interrupt(&self) -> Option<i32> {
        self.pending_signal
    }
}

pub struct Outcome(pub Option<Loss<Fake>>);

impl api::StepOutcome<Fake> for Outcome {
    fn from_loss(loss: Option<Loss<Fake>>) -> Self {
        Self(loss)
    }

    fn as_result(&self) -> StepResult<'_, Fake> {
        self.0.as_ref().map_or(StepResult::Skipped, StepResult::Loss)
    }
}

impl api::Adapter for Fake {
    type Callback = dyn api::Callback<Self>;
    type Loader = Loader;
    type Logger = dyn api::Logger<Self>;
    type Artifact = ();
    type Outcome = Outcome;

    fn call_hook(
        hook: Hook,
        target: Target<Self>,
        arguments: &mut Arguments<Self>,
        task: &mut Regression,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        if let Target::Task = target {
            return task.handle_hook(hook, cx);
        }
        match (hook, arguments) {
            (Hook::Backward, Arguments::Backward(pass)) => pass.run()?,
            (Hook::OptimizerStep, Arguments::Optimizer(optimizer)) => optimizer.apply_update(),
            (Hook::OptimizerZeroGrad, _) => task.weight.set_gradient(None),
            _ => {}
        }
        Ok(())
    }

    fn configure_callbacks(_: &Regression) -> Vec<Box<Self::Callback>> {
        Vec::new()
    }

    fn configure_optimizers(task: &Regression, _: &Context<Self>) -> Result<Optimizers<Self>> {
        let mut optimizers = Optimizers::default();
        optimizers.add_optimizer("sgd".to_owned(), Box::new(MomentumSgd::new(&task.weight)));
        Ok(optimizers)
    }

    fn run_evaluation_step(
        task: &mut Regression,
        batch: &Batch,
        cx: &mut Context<Self>,
    ) -> Result<Option<Box<Batch>>> {
        task.log_loss("val_loss", batch, cx);
        Ok(None)
    }

    fn create_table(_: Vec<String>, _: Vec<Vec<String>>) {}
}

impl TrainingAdapter for Fake {
    type Graph = Graph;

    fn run_training_step(
        task: &mut Regression,
        batch: &Batch,
        cx: &mut TrainContext<Self>,
    ) -> Result<Outcome> {
        task.handle_hook(Hook::TrainingStep, &mut cx.cx)?;
        let value = task.log_loss("train_loss", batch, &mut cx.cx);
        Ok(Outcome(Some(Loss { value, weight: None, retain_graph: false })))
    }
}

pub struct Graph {
    inputs: Tensor,
    operations: Vec<Operation>,
}

impl GraphCapture<Fake> for Graph {
    type BatchSignature = usize;

    fn get_signature(batch: &Batch) -> usize {
        batch.0.to_vec().len()
    }

    fn capture(
        batch: &Batch,
        cx: &mut TrainContext<Fake>,
        body: impl FnOnce(&mut TrainContext<Fake>) -> Result<Loss<Fake>>,
    ) -> Result<(Self, Loss<Fake>)> {
        COUNTS.with_borrow_mut(|counts| counts.captures += 1);
        RECORDING.set(Some(Vec::new()));
        let loss = body(cx);
        let operations = RECORDING.take().unwrap_or_default();
        Ok((Self { inputs: batch.0.clone(), operations }, loss?))
    }

    fn replay(&mut self, batch: &Batch) -> Result<()> {
        COUNTS.with_borrow_mut(|counts| counts.replays += 1);
        self.inputs.set_values(batch.0.to_vec());
        self.operations.iter().for_each(|operation| operation());
        Ok(())
    }
}
