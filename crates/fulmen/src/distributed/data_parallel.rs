//! The built-in strategies.

use super::sharded::{ShardedOptimizer, is_elementwise};
use super::{Group, StrategyName};
use crate::Reduction;
use crate::api::Reducer;
use crate::nn::Module;
use crate::nn::optim::{Optimizer, gradients};
use crate::{Backward, Context, Kind, Result, Strategy};
use fulmen_engine::distributed::Topic;

/// Each rank holds a replica of the model and processes a shard of each batch. Gradients are
/// all-reduced in buckets, overlapped with the last backward pass of an accumulation window.
pub struct DataParallel {
    kind: StrategyName,
    reducer: Reducer,
    /// Whether each rank keeps only its rows of each gradient in the current run.
    shards_gradients: bool,
}

impl DataParallel {
    pub(crate) fn named(kind: StrategyName) -> Self {
        Self { kind, reducer: Reducer::default(), shards_gradients: false }
    }

    /// Each rank takes `batch_size` samples.
    pub fn ddp() -> Self {
        Self::named(StrategyName::Ddp)
    }

    /// [`ddp`](Self::ddp) with `batch_size` as the total over all ranks.
    pub fn dp() -> Self {
        Self::named(StrategyName::Dp)
    }

    /// [`ddp`](Self::ddp) with the optimizers' state sharded across the ranks.
    pub fn zero1() -> Self {
        Self::named(StrategyName::Zero1)
    }

    /// [`zero1`](Self::zero1) with the gradients sharded too.
    pub fn zero2() -> Self {
        Self::named(StrategyName::Zero2)
    }

    /// Sets the size at which a bucket of gradients is full. The default is 25 MiB.
    pub fn bucket_bytes(mut self, bytes: usize) -> Self {
        self.reducer.bucket_bytes = bytes;
        self
    }
}

impl Strategy for DataParallel {
    fn name(&self) -> &str {
        match self.kind {
            StrategyName::Dp => "dp",
            StrategyName::Zero1 => "zero1",
            StrategyName::Zero2 => "zero2",
            _ => "ddp",
        }
    }

    fn divides_batch_size(&self) -> bool {
        self.kind == StrategyName::Dp
    }

    fn start(&mut self, cx: &mut Context) -> Result<()> {
        self.reducer.reset();
        self.shards_gradients = self.kind == StrategyName::Zero2 && cx.world_size() > 1;
        if let Some(reader) = cx.gradient_reader().filter(|_| self.shards_gradients) {
            cx.notice(format!(
                "{reader} needs unsharded gradients, so zero2 shards only the optimizer state."
            ));
            self.shards_gradients = false;
        }
        Ok(())
    }

    fn wrap_optimizer(
        &mut self,
        optimizer: Box<dyn Optimizer>,
        task: &dyn Module,
        group: &Group,
    ) -> Result<Box<dyn Optimizer>> {
        if group.size() == 1 || !matches!(self.kind, StrategyName::Zero1 | StrategyName::Zero2) {
            return Ok(optimizer);
        }
        self.shards_gradients &= is_elementwise(&*optimizer);
        Ok(Box::new(ShardedOptimizer::new(optimizer, task, group)?))
    }

    fn backward(&mut self, pass: &Backward, group: &Group) -> Result<()> {
        match pass.final_factor {
            Some(factor) => self.reducer.backward(pass, factor, self.shards_gradients, group),
            None => pass.run(),
        }
    }

    fn reduce_gradients(
        &mut self,
        optimizer: &mut dyn Optimizer,
        reduction: &Reduction,
        group: &Group,
    ) -> Result<()> {
        self.reducer.all_reduce_gradients(optimizer, reduction, self.shards_gradients, group)
    }

    fn clip_by_norm(
        &mut self,
        optimizer: &mut dyn Optimizer,
        max: f64,
        group: &Group,
    ) -> Result<()> {
        if !self.shards_gradients {
            return gradients::clip_by_norm(optimizer, max);
        }
        let mut squared_norm = 0.0;
        for param in optimizer.groups().iter().flat_map(|group| &group.params) {
            // A replicated gradient is counted on rank 0 only.
            if let Some(grad) =
                param.grad().filter(|grad| group.rank() == 0 || grad.size() != param.size())
            {
                squared_norm +=
                    fulmen_sys::ops::item(&grad.f_norm_scalaropt_dtype(2, Kind::Double)?)?.powi(2);
            }
        }
        let norm = group
            .channel()
            .all_gather_checked(Topic::Metrics, &squared_norm)?
            .iter()
            .sum::<f64>()
            .sqrt();
        let factor = max / (norm + 1e-6);
        if factor < 1.0 { gradients::scale(optimizer, factor) } else { Ok(()) }
    }
}
