//! Softmax and cross-entropy.

use crate::parallel::{ThreadPool, chunk_optional};
use crate::simd::{Vector, for_spans, vectorized};
use pulp::Simd;

/// Replaces `row` with `softmax(row * scale)`, for `scale > 0`. Returns the row's maximum and the
/// softmax denominator.
#[inline(always)]
pub(crate) fn softmax<S: Simd>(simd: S, row: &mut [f32], scale: f32) -> (f32, f32) {
    let mut maximum = Vector::splat(simd, f32::NEG_INFINITY);
    for_spans!(span in (simd, row.len()) {
        maximum = maximum.max(span.mask_tail(span.load(row), f32::NEG_INFINITY));
    });
    let maximum = maximum.reduce_max();
    let mut sum = Vector::splat(simd, 0.0);
    for_spans!(span in (simd, row.len()) {
        let exponential = span.mask_tail(((span.load(row) - maximum) * scale).exp_of_negative(), 0.0);
        span.store(row, exponential);
        sum = sum + exponential;
    });
    let sum = sum.sum();
    for_spans!(span in (simd, row.len()) {
        span.store(row, span.load(row) * sum.recip());
    });
    (maximum, sum)
}

/// Returns the cross-entropy summed over rows with a non-negative target, and writes its gradient
/// to `grad`.
pub fn cross_entropy(
    threads: &dyn ThreadPool,
    logits: &[f32],
    targets: &[i64],
    grad: Option<&mut [f32]>,
) -> f64 {
    let class_count = logits.len() / targets.len();
    let chunk_size = threads.compute_chunk_size(targets.len(), 100 + 2 * class_count);
    let mut sums = vec![0.0; targets.len().div_ceil(chunk_size)];
    let inputs = logits.chunks(chunk_size * class_count).zip(targets.chunks(chunk_size));
    let outputs = sums.iter_mut().zip(chunk_optional(grad, chunk_size * class_count));
    threads.for_each(inputs.zip(outputs), |((logits, targets), (sum, grad))| {
        *sum = match grad {
            Some(grad) => cross_entropy_rows(logits, targets, grad, class_count),
            None => cross_entropy_rows(logits, targets, &mut vec![0.0; class_count], 0),
        }
    });
    sums.iter().sum()
}

vectorized! {
    fn cross_entropy_rows(
        simd; logits: &[f32], targets: &[i64], grad: &mut [f32], grad_stride: usize
    ) -> f64 {
        let class_count = logits.len() / targets.len();
        let mut total = 0.0;
        for (row, (logits, &target)) in logits.chunks_exact(class_count).zip(targets).enumerate() {
            let grad = &mut grad[row * grad_stride..][..class_count];
            let Ok(target) = usize::try_from(target) else {
                grad.fill(0.0);
                continue;
            };
            grad.copy_from_slice(logits);
            let (maximum, sum) = softmax(simd, grad, 1.0);
            grad[target] -= 1.0;
            total += f64::from(sum.ln() - (logits[target] - maximum));
        }
        total
    }
}
