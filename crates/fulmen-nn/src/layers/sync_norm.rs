//! Batch normalisation with statistics that are reduced over all ranks.

use std::cell::RefCell;
use std::rc::Rc;

use anyhow::{Result, ensure};
use tch::{Kind, Tensor};

use crate::{Buffer, Param};

type AllReduce = dyn Fn(&Tensor) -> Result<Tensor>;

thread_local! {
    static CURRENT: RefCell<Option<SharedStatistics>> = const { RefCell::new(None) };
}

/// The all-reduce that synchronised batch norms use. The trainer installs it.
#[derive(Clone)]
pub struct SharedStatistics {
    sum: Rc<AllReduce>,
    every_batch_norm: bool,
}

impl SharedStatistics {
    /// `sum` is a differentiable all-reduce. It applies to each
    /// [`SyncBatchNorm`](crate::SyncBatchNorm) or, with `every_batch_norm`, to all batch norms.
    pub fn new(sum: impl Fn(&Tensor) -> Result<Tensor> + 'static, every_batch_norm: bool) -> Self {
        Self { sum: Rc::new(sum), every_batch_norm }
    }

    /// Installs `shared` for this thread, and returns the previous value.
    pub fn install(shared: Option<Self>) -> Option<Self> {
        CURRENT.replace(shared)
    }

    pub(super) fn get_for_layer(is_sync: bool) -> Option<Self> {
        CURRENT.with_borrow(|shared| {
            shared.clone().filter(|shared| is_sync || shared.every_batch_norm)
        })
    }

    /// Normalises `x` in training mode, and updates the running statistics.
    pub(super) fn normalise(
        &self,
        x: &Tensor,
        [weight, bias]: [&Param; 2],
        running: [&Buffer; 2],
        momentum: f64,
        eps: f64,
    ) -> Result<Tensor> {
        let kind = if x.f_kind()? == Kind::Double { Kind::Double } else { Kind::Float };
        let values = x.f_to_kind(kind)?;
        let reduced_dims: Vec<i64> = (0..x.dim() as i64).filter(|dim| *dim != 1).collect();
        let (variance, mean) = values.f_var_mean_dim(&reduced_dims, false, false)?;
        // f64 avoids cancellation in `E[x²] - E[x]²`.
        let (variance, mean) = (variance.f_to_kind(Kind::Double)?, mean.f_to_kind(Kind::Double)?);
        let local_count = (x.numel() / mean.numel()) as f64;
        let sums = (self.sum)(
            &(Tensor::f_stack(&[mean.f_ones_like()?, variance + mean.f_square()?, mean], 0)?
                * local_count),
        )?;
        let count = sums.f_double_value(&[0, 0])?;
        ensure!(
            count > 1.0,
            "batch norm needs more than one value per channel in training, got {count}; set `drop_last`"
        );
        let mean = sums.f_get(2)? / count;
        let variance = (sums.f_get(1)? / count - mean.f_square()?).f_clamp_min(0.0)?;
        for (average, value) in running
            .into_iter()
            .zip([mean.f_detach()?, variance.f_detach()? * (count / (count - 1.0))])
        {
            let value = value.f_to_kind(average.f_kind()?)?;
            average.update(|average| average.lerp_(&value, momentum));
        }
        let mut shape = vec![1; x.dim()];
        shape[1] = -1;
        let per_channel = |tensor: &Tensor| tensor.f_to_kind(kind)?.f_view(&shape[..]);
        let scale = per_channel(&(variance + eps).f_rsqrt()?.f_mul(weight)?)?;
        let y = per_channel(bias)?.f_addcmul(&values.f_sub(&per_channel(&mean)?)?, &scale)?;
        Ok(y.f_to_kind(x.f_kind()?)?)
    }
}
