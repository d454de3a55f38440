//! The engine's backend traits, implemented with libtorch.

mod dispatch;
mod graph;
mod optimization;
mod receivers;

pub(crate) use optimization::GroupStrategy;

use super::{Backward, Batch, DataModule, DynTask};
use crate::nn::lr_scheduler::Scheduler;
use crate::nn::optim::Optimizer;
use crate::nn::{Param, TchTensors};
use crate::{Device, Kind, Precision, Result, Tensor, panics, signals};
use fulmen_engine::backend::Backend;
use fulmen_sys::scoped_ref::ScopedRef;
use serde_json::{Map, Value};
use std::collections::BTreeMap;

/// The libtorch backend of one run.
pub struct Torch {
    pub(crate) device: Device,
    pub(crate) data_module: ScopedRef<dyn DataModule>,
    /// By name, whether each probe is still attached.
    pub(crate) active_probes: BTreeMap<String, bool>,
    pub(super) sample_names: Vec<String>,
    /// Dropped with the backend, so that a signal cannot interrupt the closing of the loggers.
    signals: Option<signals::Listener>,
}

impl Torch {
    pub(crate) fn new(data_module: ScopedRef<dyn DataModule>) -> Self {
        let (active_probes, sample_names) = Default::default();
        Self { device: Device::Cpu, data_module, active_probes, sample_names, signals: None }
    }
}

/// The dtype to which floating-point weights and batches are converted.
fn get_storage_kind(precision: Precision) -> Option<Kind> {
    match precision {
        Precision::True64 => Some(Kind::Double),
        Precision::TrueBf16 => Some(Kind::BFloat16),
        _ => None,
    }
}

impl Backend for Torch {
    type Tensors = TchTensors;
    type Task = dyn DynTask;
    type DataModule = dyn DataModule;
    type Batch = dyn Batch;
    type Parameter = Param;
    type Optimizer = dyn Optimizer;
    type Scheduler = dyn Scheduler;
    type Strategy = GroupStrategy;
    type RngGuard = fulmen_sys::rng::Fork;
    type AutocastGuard = Option<fulmen_sys::device::Autocast>;
    type NoGradGuard = tch::NoGradGuard;

    fn reseed(seed: u64) {
        fulmen_sys::rng::reseed(seed);
    }

    fn fork_rng(seed: u64) -> Self::RngGuard {
        fulmen_sys::rng::fork(seed)
    }

    fn set_autocast(&self, precision: Precision, enabled: bool) -> Self::AutocastGuard {
        let kind = match precision {
            Precision::MixedBf16 => Kind::BFloat16,
            Precision::Mixed16 => Kind::Half,
            _ => return None,
        };
        Some(fulmen_sys::device::autocast(self.device, enabled.then_some(kind)))
    }

    fn disable_gradients() -> Self::NoGradGuard {
        tch::no_grad_guard()
    }

    fn run_backward(pass: &Backward) -> Result<()> {
        let inputs: Vec<&Tensor> = pass.parameters.iter().map(|parameter| &**parameter).collect();
        fulmen_sys::autograd::backward(pass.loss, pass.scale, &inputs, pass.retain_graph)
    }

    fn release_graphs() {
        crate::nn::Kept::detach_all();
    }

    fn is_asynchronous(&self) -> bool {
        self.device.is_cuda()
    }

    fn get_shape(tensor: &Tensor) -> Vec<i64> {
        tensor.size()
    }

    fn describe_tensor(tensor: &Tensor) -> String {
        format!("{:?} {:?}", tensor.kind(), tensor.size())
    }

    fn is_on_host(tensor: &Tensor) -> bool {
        tensor.device() == Device::Cpu
    }

    fn read_scalar(tensor: &Tensor) -> Result<f64> {
        fulmen_sys::ops::item(tensor)
    }

    fn read_elements(tensors: &[&Tensor]) -> Result<Vec<f64>> {
        // Each conversion launches a kernel, so the usual case avoids them.
        let are_all_float = tensors.iter().all(|tensor| tensor.kind() == Kind::Float);
        let flat = tensors.iter().map(|tensor| tensor.flatten(0, -1));
        let flat =
            flat.map(|tensor| if are_all_float { tensor } else { tensor.to_kind(Kind::Double) });
        Ok(Tensor::f_cat(&Vec::from_iter(flat), 0)?.f_to_device(Device::Cpu)?.try_into()?)
    }

    fn add_tensors(left: &Tensor, right: &Tensor) -> Result<Tensor> {
        Ok(left.f_add(right)?)
    }

    fn move_to_device(&self, tensor: &Tensor) -> Tensor {
        tensor.to_device(self.device)
    }

    fn copy_to_cpu(tensor: &Tensor) -> Tensor {
        tensor.to_device_(Device::Cpu, tensor.kind(), false, true)
    }

    fn describe_platform(&self) -> Map<String, Value> {
        let device = match self.device {
            Device::Cpu => fulmen_sys::cpu_capability(),
            device => fulmen_sys::device::name(device).unwrap_or_else(|_| format!("{device:?}")),
        };
        Map::from_iter([
            ("device".into(), device.into()),
            ("threads".into(), tch::get_num_threads().into()),
            ("libtorch".into(), fulmen_sys::libtorch_version().into()),
        ])
    }

    fn with_data_module<R>(&self, body: impl FnOnce(&mut dyn DataModule) -> R) -> Option<R> {
        self.data_module.with(body)
    }

    fn catch_panic<R>(body: impl FnOnce() -> Result<R>) -> Result<R> {
        panics::catch(body)
    }

    fn listen_for_interrupts(&mut self) -> Result<()> {
        self.signals = Some(signals::Listener::new()?);
        Ok(())
    }

    fn poll_interrupt(&self) -> Option<i32> {
        self.signals.as_ref().and_then(signals::Listener::received)
    }
}
