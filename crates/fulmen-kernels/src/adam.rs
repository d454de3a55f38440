//! The Adam update of all parameters, in one parallel region.

use crate::parallel::ThreadPool;
use crate::simd::{CACHE_LINE, Vector, for_spans, vectorized};

/// The hyperparameters of one step, named as in `torch.optim.Adam`.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Options {
    pub lr: f64,
    pub beta1: f64,
    pub beta2: f64,
    pub eps: f64,
    pub weight_decay: f64,
    /// Decay the weights directly, as AdamW does.
    pub decoupled: bool,
    pub maximize: bool,
}

/// A parameter, or a chunk of one, with its gradient and optimizer state.
pub struct ParamSlices<'a> {
    /// The parameter's values.
    pub param: &'a mut [f32],
    /// The gradient.
    pub grad: &'a [f32],
    /// The first moment estimate.
    pub exp_avg: &'a mut [f32],
    /// The second moment estimate.
    pub exp_avg_sq: &'a mut [f32],
    /// The step count, including this step.
    pub step: u64,
}

impl<'a> ParamSlices<'a> {
    fn split_off_front(&mut self, count: usize) -> Option<Self> {
        let front = ..count.min(self.param.len());
        let front = Self {
            param: self.param.split_off_mut(front)?,
            grad: self.grad.split_off(front)?,
            exp_avg: self.exp_avg.split_off_mut(front)?,
            exp_avg_sq: self.exp_avg_sq.split_off_mut(front)?,
            step: self.step,
        };
        (!front.param.is_empty()).then_some(front)
    }
}

/// Updates each of `parameters` and its moment estimates in place.
pub fn apply_step(threads: &dyn ThreadPool, parameters: Vec<ParamSlices>, options: &Options) {
    let worker_count = threads
        .count_workers(2 * parameters.iter().map(|slices| slices.param.len()).sum::<usize>());
    if worker_count == 1 {
        return update_slices(parameters, options);
    }
    // Each thread updates the chunk whose gradient it computed in the GEMM, which is still cached.
    let mut parts: Vec<Vec<ParamSlices>> =
        (0..worker_count).map(|_| Vec::with_capacity(parameters.len())).collect();
    for mut slices in parameters {
        let chunk_size = slices.param.len().div_ceil(worker_count).next_multiple_of(CACHE_LINE);
        parts.iter_mut().for_each(|part| part.extend(slices.split_off_front(chunk_size)));
    }
    threads.for_each(parts, |part| update_slices(part, options));
}

vectorized! {
    fn update_slices(simd; parameters: Vec<ParamSlices>, options: &Options) {
        let Options { lr, beta1, beta2, eps, weight_decay, decoupled, maximize } = *options;
        let (decay, penalty) = if decoupled { (1.0 - lr * weight_decay, 0.0) } else { (1.0, weight_decay) };
        let [decay, penalty, sign] = [decay as f32, penalty as f32, if maximize { -1.0 } else { 1.0 }];
        // The moments of a gradient that stays zero decay to subnormal numbers, which are slow.
        // They are negligible against `eps >= 1e-10`, so they are flushed to zero.
        let floor = Vector::splat(simd, if eps >= 1e-10 { f32::MIN_POSITIVE } else { 0.0 });
        let zero = floor.splat_like(0.0);
        let (mut corrected_step, mut step_size, mut correction) = (None, 0.0, 0.0);
        for ParamSlices { param, grad, exp_avg, exp_avg_sq, step } in parameters {
            if corrected_step.replace(step) != Some(step) {
                step_size = (lr / (1.0 - beta1.powf(step as f64))) as f32;
                correction = (1.0 - beta2.powf(step as f64)).sqrt().recip() as f32;
            }
            for_spans!(span in (simd, param.len()) {
                let (value, mut grad) = (span.load(param) * decay, span.load(grad) * sign);
                if penalty != 0.0 {
                    grad = grad + value * penalty;
                }
                let mean = span.load(exp_avg);
                let mean = (grad - mean).mul_add(mean.splat_like((1.0 - beta1) as f32), mean);
                let mean = mean.abs().less_than(floor).select(zero, mean);
                let square = (grad * (1.0 - beta2) as f32).mul_add(grad, span.load(exp_avg_sq) * beta2 as f32);
                let square = square.less_than(floor).select(zero, square);
                span.store(exp_avg, mean);
                span.store(exp_avg_sq, square);
                span.store(param, value - mean / (square.sqrt() * correction + eps as f32) * step_size);
            });
        }
    }
}
