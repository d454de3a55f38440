//! All-reduces gradients in flat buckets, overlapped with the backward pass.

use super::Backward;
use crate::nn::Param;
use crate::nn::optim::Optimizer;
use crate::process_group::buckets::{BUCKET_BYTES, select_local_rows, split_into_buckets};
use crate::process_group::{Group, Pending};
use crate::{Kind, Result, Tensor};
use fulmen_engine::backend::Reduction;
use fulmen_sys::{autograd, c10d};

struct Bucket {
    /// Each parameter with its index in the optimizer.
    members: Vec<(usize, Param)>,
    /// The number of members whose gradient is not yet accumulated.
    unready_count: usize,
    /// One view of `flat` per member, once the all-reduce has started.
    sums: Vec<Tensor>,
    flat: Option<Tensor>,
    pending: Option<Pending>,
}

impl Bucket {
    fn start_all_reduce(&mut self, factor: f64, group: &Group) -> Result<()> {
        let first = &self.members[0].1;
        // A weighted sum would overflow in half precision.
        let kind = match first.f_kind()? {
            Kind::Half | Kind::BFloat16 => Kind::Float,
            kind => kind,
        };
        let length: usize = self.members.iter().map(|(_, param)| param.numel()).sum();
        let flat = Tensor::f_empty([length as i64], (kind, first.device()))?;
        let (factor, placeholder, mut offset) = (Tensor::from(factor), Tensor::from(0f32), 0);
        for (_, param) in &self.members {
            // Fused optimizers require a gradient to have its parameter's strides.
            let mut sum = flat.f_as_strided(param.size(), param.stride(), offset)?;
            offset += param.numel() as i64;
            match param.grad() {
                Some(grad) => {
                    let _ = grad.f_detach()?.f_to_kind(kind)?.f_mul_out(&sum, &factor)?;
                    // Frees the gradient, but keeps the parameter marked as having one.
                    autograd::set_grad(param, Some(&placeholder));
                }
                None => drop(sum.f_zero_()?),
            }
            self.sums.push(sum);
        }
        (self.pending, self.flat) = (Some(group.all_reduce(&flat)?), Some(flat));
        Ok(())
    }

    /// Waits for the all-reduce. If `is_sharded`, keeps only this rank's rows of each sum.
    fn finish_all_reduce(&mut self, is_sharded: bool, group: &Group) -> Result<()> {
        self.pending.take().map_or(Ok(()), Pending::wait)?;
        if self.flat.take_if(|_| is_sharded).is_some() {
            for sum in &mut self.sums {
                *sum = select_local_rows(sum, group.world())?.copy();
            }
        }
        Ok(())
    }
}

/// The pending all-reduce operations of one optimizer step.
struct PendingReduction {
    buckets: Vec<Bucket>,
    /// All ranks start the buckets in index order, regardless of which is ready first.
    started_count: usize,
}

impl PendingReduction {
    /// Buckets are in reverse parameter order, the order in which backward produces gradients.
    fn new<'a>(params: impl Iterator<Item = &'a Param>, max_bytes: usize) -> Self {
        let members = params.cloned().enumerate().filter(|(_, param)| param.is_trainable());
        let members: Vec<_> = members.collect();
        let buckets = split_into_buckets(members.into_iter().rev(), |(_, param)| param, max_bytes)
            .into_iter();
        let bucket = |members: Vec<_>| Bucket {
            unready_count: members.len(),
            members,
            sums: Vec::new(),
            flat: None,
            pending: None,
        };
        Self { buckets: buckets.map(bucket).collect(), started_count: 0 }
    }

    fn start_ready_buckets(&mut self, factor: f64, is_sharded: bool, group: &Group) -> Result<()> {
        while let Some(bucket) =
            self.buckets.get_mut(self.started_count).filter(|next| next.unready_count == 0)
        {
            bucket.start_all_reduce(factor, group)?;
            self.started_count += 1;
            // Frees completed buckets without blocking the backward pass.
            for bucket in self.buckets[..self.started_count].iter_mut().filter(|_| is_sharded) {
                if bucket.pending.as_ref().map(Pending::is_ready).transpose()? == Some(true) {
                    bucket.finish_all_reduce(is_sharded, group)?;
                }
            }
        }
        Ok(())
    }

    fn start_remaining_buckets(
        &mut self,
        factor: f64,
        is_sharded: bool,
        group: &Group,
    ) -> Result<()> {
        self.buckets.iter_mut().for_each(|bucket| bucket.unready_count = 0);
        self.start_ready_buckets(factor, is_sharded, group)
    }
}

pub(crate) struct Reducer {
    pub(crate) bucket_bytes: usize,
    pending: Option<PendingReduction>,
}

impl Default for Reducer {
    fn default() -> Self {
        Self { bucket_bytes: BUCKET_BYTES, pending: None }
    }
}

impl Reducer {
    /// Discards the pending operations of a failed run without waiting for them.
    pub(crate) fn reset(&mut self) {
        self.pending = None;
    }

    /// Runs the backward pass, and starts each bucket's all-reduce as soon as its gradients are ready.
    pub(crate) fn backward(
        &mut self,
        pass: &Backward,
        factor: f64,
        is_sharded: bool,
        group: &Group,
    ) -> Result<()> {
        let pending =
            self.pending.insert(PendingReduction::new(pass.parameters.iter(), self.bucket_bytes));
        // A rank without a loss starts its all-reduces only after this pass. Until then an NCCL
        // kernel would block any device sync in the pass, such as a lazy kernel load: a deadlock.
        let can_overlap = match pending.buckets.len() {
            0 | 1 => !pass.loss.device().is_cuda(),
            _ => group.channel().all_ranks_run_backward()?,
        };
        if !can_overlap {
            return pass.run();
        }
        // The last bucket is ready only when the pass ends, so it needs no hooks.
        let hooked_buckets = pending.buckets.iter().enumerate().rev().skip(1);
        let (bucket_indices, leaves): (Vec<_>, Vec<_>) = hooked_buckets
            .flat_map(|(bucket_index, bucket)| {
                bucket
                    .members
                    .iter()
                    .map(move |(index, _)| (bucket_index, &*pass.parameters[*index]))
            })
            .unzip();
        let on_accumulated = |leaf: usize| {
            pending.buckets[bucket_indices[leaf]].unready_count -= 1;
            pending.start_ready_buckets(factor, is_sharded, group)
        };
        c10d::observe_gradients(&leaves, on_accumulated, || pass.run())?;
        pending.start_remaining_buckets(factor, is_sharded, group)
    }

    /// Sets each gradient that any rank computed to its weighted mean over the ranks. All ranks
    /// must call it.
    pub(crate) fn all_reduce_gradients(
        &mut self,
        optimizer: &dyn Optimizer,
        reduction: &Reduction,
        is_sharded: bool,
        group: &Group,
    ) -> Result<()> {
        let params = optimizer.groups().iter().flat_map(|group| &group.params);
        let mut pending =
            self.pending.take().unwrap_or_else(|| PendingReduction::new(params, self.bucket_bytes));
        pending.start_remaining_buckets(reduction.factor, is_sharded, group)?;
        for mut bucket in pending.buckets {
            bucket.finish_all_reduce(is_sharded, group)?;
            for sum in bucket.flat.as_mut().map_or(&mut bucket.sums[..], std::slice::from_mut) {
                let _ = sum.f_div_scalar_(reduction.total_weight)?;
            }
            for ((index, param), mean) in bucket.members.iter().zip(&bucket.sums) {
                let mean = mean.f_to_kind(param.f_kind()?)?;
                autograd::set_grad(param, reduction.reached[*index].then_some(&mean));
            }
        }
        Ok(())
    }
}
