//! The backward pass, and the reduction of its gradients across ranks.

use super::{Backend, Tensor};
use crate::hooks::HookSet;
use anyhow::Result;

/// The arguments of one backward pass, which the `backward` hook receives.
#[non_exhaustive]
pub struct BackwardPass<'a, B: Backend> {
    /// The step's loss.
    pub loss: &'a Tensor<B>,
    /// The factor for its gradients. It differs from 1 with accumulation and under `16-mixed`.
    pub scale: f64,
    /// The parameters that receive gradients.
    pub parameters: Vec<B::Parameter>,
    /// Whether the autograd graph must be retained.
    pub retain_graph: bool,
    /// For strategies: the next [`Reduction::factor`], if the run is distributed and nothing reads
    /// or adds to these gradients before they are reduced.
    pub final_factor: Option<f64>,
}

impl<B: Backend> BackwardPass<'_, B> {
    /// Accumulates this rank's gradients into the parameters.
    pub fn run(&self) -> Result<()> {
        B::run_backward(self)
    }
}

/// The weights that the ranks have agreed on before they reduce an optimizer's gradients.
#[derive(Debug)]
#[non_exhaustive]
pub struct Reduction {
    /// Multiplied by this rank's gradients, it gives this rank's term of the weighted sum.
    pub factor: f64,
    /// The total weight of all ranks' losses, by which that sum is divided. It is above 0.
    pub total_weight: f64,
    /// For each of the optimizer's parameters, in order, whether any rank has a gradient for it.
    pub reached: Vec<bool>,
}

/// Keeps the model replicas of all ranks equal.
pub trait Strategy<B: Backend>: 'static {
    /// Its name in messages.
    fn name(&self) -> &str;
    /// The hooks for which the default implementation replaces the task's.
    fn overridden_hooks(&self) -> HookSet;
    /// Whether a loader's `batch_size` is the total over all ranks.
    fn divides_batch_size(&self) -> bool;
    /// Returns the optimizer that the run uses instead of `optimizer`.
    fn wrap_optimizer(
        &mut self,
        optimizer: Box<B::Optimizer>,
        task: &B::Task,
    ) -> Result<Box<B::Optimizer>>;
    /// Called before a backward pass whose gradients will be multiplied by `factor`.
    fn prepare_backward(&mut self, factor: f64);
    /// Replaces the gradients with their weighted mean over all ranks.
    fn all_reduce_gradients(
        &mut self,
        optimizer: &mut B::Optimizer,
        reduction: &Reduction,
    ) -> Result<()>;
    /// Copies the parameters and buffers of rank 0 to all ranks.
    fn broadcast_weights(&mut self, task: &B::Task) -> Result<()>;
    /// Copies the buffers of `source_rank` to all ranks.
    fn broadcast_buffers(&mut self, task: &B::Task, source_rank: usize) -> Result<()>;
}
