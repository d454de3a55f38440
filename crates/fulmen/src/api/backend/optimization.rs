//! Parameters, optimizers, schedulers and strategies, as the engine uses them.

use super::Torch;
use crate::api::{DynTask, Strategy};
use crate::nn::lr_scheduler::Scheduler;
use crate::nn::optim::{Optimizer, gradients};
use crate::nn::{ModuleExt, Param, ParamId, State};
use crate::process_group::Group;
use crate::{Reduction, Result, Tensor};
use fulmen_engine::hooks::HookSet;
use fulmen_engine::{backend, config_error};
use fulmen_sys::ops::all_finite;

impl backend::Parameter<Torch> for Param {
    type Id = ParamId;

    fn get_id(&self) -> ParamId {
        self.id()
    }

    fn requires_gradient(&self) -> bool {
        self.is_trainable()
    }

    fn set_requires_gradient(&self, requires_gradient: bool) {
        self.set_trainable(requires_gradient);
    }

    fn get_gradient(&self) -> Option<Tensor> {
        self.grad()
    }

    fn set_gradient(&self, gradient: Option<&Tensor>) {
        fulmen_sys::autograd::set_grad(self, gradient);
    }

    fn is_finite(&self) -> Result<bool> {
        all_finite(self)
    }
}

impl backend::Optimizer<Torch> for dyn Optimizer {
    fn describe(&self) -> (&'static str, State) {
        (self.name(), self.settings())
    }

    fn check_settings(&self) -> Result<()> {
        self.check()
    }

    fn count_groups(&self) -> usize {
        self.groups().len()
    }

    fn list_parameters(&self) -> Vec<Param> {
        self.groups().iter().flat_map(|group| &group.params).cloned().collect()
    }

    fn save_state(&self, task: &dyn DynTask) -> Result<State> {
        self.state_dict(task)
    }

    fn load_state(&mut self, state: &State, task: &dyn DynTask) -> Result<()> {
        self.load_state_dict(state, task)
    }

    fn scale_gradients(&self, factor: f64) -> Result<()> {
        gradients::scale(self, factor)
    }

    fn has_finite_gradient_norm(&self) -> Result<bool> {
        gradients::norm(self)?.map_or(Ok(true), |norm| all_finite(&norm))
    }

    fn find_non_finite_gradient(&self) -> Result<Option<Param>> {
        gradients::first_non_finite(self)
    }

    fn compute_gradient_norms(&self) -> Result<Option<(Vec<Param>, Tensor)>> {
        gradients::norm_of_each(self)
    }
}

impl backend::Scheduler<Torch> for dyn Scheduler {
    fn describe(&self) -> (&'static str, State) {
        (self.name(), self.settings())
    }

    fn requires_metric(&self) -> bool {
        self.needs_metric()
    }

    fn attach(&mut self, optimizer: &mut dyn Optimizer, monitor: Option<&str>) -> Result<()> {
        if let Some(name) = monitor {
            self.set_monitor(name).map_err(|error| config_error!("{error:#}"))?;
        }
        self.start(optimizer)
    }

    fn save_state(&self) -> Result<State> {
        self.state_dict()
    }

    fn load_state(&mut self, state: &State, optimizer: &mut dyn Optimizer) -> Result<()> {
        self.load_state_dict(state)?;
        self.resume(optimizer)
    }
}

/// A strategy with the process group that its methods receive.
pub struct GroupStrategy {
    pub(crate) inner: Box<dyn Strategy>,
    pub(crate) group: Group,
}

impl backend::Strategy<Torch> for GroupStrategy {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn overridden_hooks(&self) -> HookSet {
        self.inner.takes_over()
    }

    fn divides_batch_size(&self) -> bool {
        self.inner.divides_batch_size()
    }

    fn wrap_optimizer(
        &mut self,
        optimizer: Box<dyn Optimizer>,
        task: &dyn DynTask,
    ) -> Result<Box<dyn Optimizer>> {
        self.inner.wrap_optimizer(optimizer, task, &self.group)
    }

    fn prepare_backward(&mut self, factor: f64) {
        self.group.set_gradient_factor(factor);
    }

    fn all_reduce_gradients(
        &mut self,
        optimizer: &mut dyn Optimizer,
        reduction: &Reduction,
    ) -> Result<()> {
        self.inner.reduce_gradients(optimizer, reduction, &self.group)
    }

    fn broadcast_weights(&mut self, task: &dyn DynTask) -> Result<()> {
        self.group.broadcast_tensors(&Vec::from_iter(task.weights().into_values()), 0)
    }

    fn broadcast_buffers(&mut self, task: &dyn DynTask, source_rank: usize) -> Result<()> {
        let buffers: Vec<_> =
            task.named_buffers().iter().map(|(_, buffer)| buffer.detach()).collect();
        self.group.broadcast_tensors(&buffers, source_rank)
    }
}
