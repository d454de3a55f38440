//! A regression with one parameter, with its optimizer and its loader.

use super::backend::Fake;
use super::device::{Tensor, draw_uniform, launch_operation};
use anyhow::{Result, bail};
use fulmen_engine::api::{self, Context, LogOptions, Pass};
use fulmen_engine::backend::{self, Parameter as _};
use fulmen_engine::base::{Stage, seed};
use fulmen_engine::distributed::Shard;
use fulmen_engine::hooks::{Hook, HookSet};
use fulmen_engine::metrics::LoggedValue;
use fulmen_engine::options::Precision;
use std::cell::RefCell;
use std::rc::Rc;

pub type State = backend::State<Fake>;
pub type HookHandler = Box<dyn FnMut(Hook, &mut Context<Fake>) -> Result<()>>;

#[derive(Clone)]
pub struct Parameter {
    pub value: Tensor,
    gradient: Rc<RefCell<Option<Tensor>>>,
}

impl backend::Parameter<Fake> for Parameter {
    type Id = ();

    fn get_id(&self) {}

    fn requires_gradient(&self) -> bool {
        true
    }

    fn set_requires_gradient(&self, _: bool) {}

    fn get_gradient(&self) -> Option<Tensor> {
        self.gradient.borrow().clone()
    }

    fn set_gradient(&self, gradient: Option<&Tensor>) {
        self.gradient.replace(gradient.cloned());
    }

    fn is_finite(&self) -> Result<bool> {
        Ok(self.value.to_scalar().is_finite())
    }
}

/// Fits `weight * x` to `3 * x`.
pub struct Regression {
    pub weight: Parameter,
    /// The scale of a random offset on the training targets.
    pub noise: f64,
    /// The hooks for which `handler` is called, besides `training_step`.
    pub hooks: HookSet,
    pub handler: HookHandler,
    is_training: bool,
}

impl Default for Regression {
    fn default() -> Self {
        let weight = Parameter { value: Tensor::new(vec![0.0]), gradient: Rc::default() };
        let (hooks, handler) = (HookSet::of(&[]), Box::new(|_, _: &mut _| Ok(())));
        Self { weight, noise: 0.0, hooks, handler, is_training: true }
    }
}

impl Regression {
    pub fn handle_hook(&mut self, hook: Hook, cx: &mut Context<Fake>) -> Result<()> {
        (self.handler)(hook, cx)
    }

    /// Logs and returns the mean squared error, without a synchronization.
    pub fn log_loss(&self, name: &str, batch: &Batch, cx: &mut Context<Fake>) -> Tensor {
        let offset = if self.is_training { self.noise * draw_uniform() } else { 0.0 };
        let (mut loss, derivative) = (Tensor::new(vec![0.0]), Tensor::new(vec![0.0]));
        loss.derivative = Some(Box::new(derivative.clone()));
        let (output, weight, inputs) = (loss.clone(), self.weight.value.clone(), batch.0.clone());
        launch_operation(move || {
            let inputs = inputs.to_vec();
            let get_error = |x: f64| (weight.to_scalar() - 3.0) * x - offset;
            let compute_mean = |term: &dyn Fn(f64) -> f64| {
                vec![inputs.iter().map(|x| term(*x)).sum::<f64>() / inputs.len() as f64]
            };
            output.set_values(compute_mean(&|x| get_error(x).powi(2)));
            derivative.set_values(compute_mean(&|x| 2.0 * get_error(x) * x));
        });
        let value = match cx.backend.is_asynchronous {
            true => LoggedValue::OnDevice(loss.clone()),
            false => LoggedValue::Scalar(loss.to_scalar()),
        };
        cx.log(name, Ok(value), LogOptions { on_epoch: Some(true), ..LogOptions::default() });
        loss
    }
}

impl backend::Receiver<Fake> for Regression {
    fn name(&self) -> &'static str {
        "Regression"
    }

    fn hooks(&self) -> HookSet {
        let core_hooks = [Hook::TrainingStep, Hook::ValidationStep, Hook::ConfigureOptimizers];
        self.hooks.union(HookSet::of(&core_hooks))
    }

    fn save_state(&self) -> Result<State> {
        Ok(State::new())
    }

    fn load_state(&mut self, _: &State) -> Result<()> {
        Ok(())
    }
}

impl backend::Task<Fake> for Regression {
    fn get_weights(&self) -> backend::Weights<Fake> {
        [("weight".to_owned(), self.weight.value.clone())].into()
    }

    fn set_weights(&mut self, weights: &backend::Weights<Fake>) -> Result<()> {
        self.weight.value.set_values(weights["weight"].to_vec());
        Ok(())
    }

    fn hash_weights(&self) -> Result<u64> {
        Ok(self.weight.value.to_scalar().to_bits())
    }

    fn list_parameters(&self) -> Vec<(String, Parameter)> {
        vec![("weight".to_owned(), self.weight.clone())]
    }

    fn get_training_modes(&self) -> Vec<(String, bool)> {
        vec![(String::new(), self.is_training)]
    }

    fn set_training_modes(&mut self, modes: &[(String, bool)]) {
        self.is_training = modes[0].1;
    }

    fn set_evaluation_mode(&mut self) {
        self.is_training = false;
    }

    fn convert(&mut self, _: Precision) -> Result<()> {
        Ok(())
    }

    fn move_to_device(&mut self, _: &Fake) -> Result<()> {
        Ok(())
    }

    fn check_default_prediction(&self) -> Result<()> {
        bail!("the model does not predict")
    }

    fn deserialize_prediction(&self, _: &State) -> Result<Box<Batch>> {
        bail!("the model does not predict")
    }

    fn take_failed_module_path(&self) -> Option<String> {
        None
    }
}

pub struct MomentumSgd {
    pub parameter: Parameter,
    velocity: f64,
}

impl MomentumSgd {
    pub fn new(parameter: &Parameter) -> Self {
        Self { parameter: parameter.clone(), velocity: 0.0 }
    }

    pub fn read_gradient(&self) -> f64 {
        self.parameter.get_gradient().map_or(0.0, |gradient| gradient.to_scalar())
    }

    pub fn apply_update(&mut self) {
        self.velocity = 0.5 * self.velocity + self.read_gradient();
        let weight = &self.parameter.value;
        weight.set_values(vec![weight.to_scalar() - 0.01 * self.velocity]);
    }
}

impl backend::Optimizer<Fake> for MomentumSgd {
    fn describe(&self) -> (&'static str, State) {
        ("MomentumSgd", State::new())
    }

    fn check_settings(&self) -> Result<()> {
        Ok(())
    }

    fn count_groups(&self) -> usize {
        1
    }

    fn list_parameters(&self) -> Vec<Parameter> {
        vec![self.parameter.clone()]
    }

    fn save_state(&self, _: &Regression) -> Result<State> {
        let mut state = State::new();
        state.put("velocity", &self.velocity).map(|()| state)
    }

    fn load_state(&mut self, state: &State, _: &Regression) -> Result<()> {
        state.get("velocity").map(|velocity| self.velocity = velocity)
    }

    fn scale_gradients(&self, factor: f64) -> Result<()> {
        self.parameter.set_gradient(Some(&Tensor::new(vec![self.read_gradient() * factor])));
        Ok(())
    }

    fn has_finite_gradient_norm(&self) -> Result<bool> {
        Ok(self.read_gradient().is_finite())
    }

    fn find_non_finite_gradient(&self) -> Result<Option<Parameter>> {
        Ok((!self.read_gradient().is_finite()).then(|| self.parameter.clone()))
    }

    fn compute_gradient_norms(&self) -> Result<Option<(Vec<Parameter>, Tensor)>> {
        Ok(Some((self.list_parameters(), Tensor::new(vec![self.read_gradient().abs()]))))
    }
}

pub struct Batch(pub Tensor);

impl backend::Batch<Fake> for Batch {
    fn create_empty() -> Box<Self> {
        Box::new(Self(Tensor::default()))
    }

    fn is_empty(&self) -> bool {
        self.0.to_vec().is_empty()
    }

    fn count_samples(&self) -> usize {
        self.0.to_vec().len()
    }

    fn convert(&mut self, _: Precision) {}

    fn move_to_cpu(&mut self) -> Result<()> {
        Ok(())
    }

    fn serialize(&self) -> Result<State> {
        bail!("the model does not predict")
    }
}

/// Shuffles for training, and divides each batch among the ranks.
pub struct Loader {
    samples: Vec<f64>,
    batch_size: usize,
    shard: Option<Shard>,
    remaining_batches: std::vec::IntoIter<Vec<f64>>,
}

impl Loader {
    pub fn new(samples: Vec<f64>, batch_size: usize) -> Self {
        Self { samples, batch_size, shard: None, remaining_batches: Default::default() }
    }
}

impl api::Loader<Fake> for Loader {
    fn count_batches(&self) -> Option<u64> {
        Some(self.samples.len().div_ceil(self.batch_size) as u64)
    }

    fn check_settings(&self) -> Result<()> {
        Ok(())
    }

    fn find_type_mismatch(&self, _: &Regression, _: Stage) -> Option<(String, String)> {
        None
    }

    fn set_shard(&mut self, shard: Shard) -> bool {
        self.shard = Some(shard);
        true
    }

    fn start_pass(&mut self, pass: Pass) -> Result<()> {
        let mut samples = self.samples.clone();
        if pass.training {
            samples.sort_by_key(|sample| seed::mix([pass.seed, sample.to_bits()]));
        }
        let batches = samples.chunks(self.batch_size).skip(pass.first_batch as usize);
        let select_part = |batch: &[f64]| {
            batch[self.shard.map_or(0..batch.len(), |shard| shard.part(batch.len()))].to_vec()
        };
        self.remaining_batches = Vec::from_iter(batches.map(select_part)).into_iter();
        Ok(())
    }

    fn fetch_batch(
        &mut self,
        _: &mut Regression,
        _: &mut Context<Fake>,
    ) -> Result<Option<Box<Batch>>> {
        Ok(self.remaining_batches.next().map(|batch| Box::new(Batch(Tensor::new(batch)))))
    }

    fn finish_pass(&mut self) {}

    fn get_settings(&self) -> Result<State> {
        let mut state = State::new();
        state.put("batch_size", &self.batch_size).map(|()| state)
    }

    fn save_state(&self) -> Result<State> {
        Ok(State::new())
    }

    fn load_state(&mut self, _: &State) -> Result<()> {
        Ok(())
    }
}
