//! Layer normalisation over the last dimension.

use crate::elementwise::add_to;
use crate::parallel::ThreadPool;
use crate::simd::{CACHE_LINE, Vector, for_spans, vectorized};

/// A row's mean, and the reciprocal of its standard deviation.
pub type Moments = [f32; 2];

/// Returns the number of rows and of values per thread.
fn partition_rows(threads: &dyn ThreadPool, x: &[f32], width: usize) -> (usize, usize) {
    let rows = threads.compute_chunk_size(x.len() / width, 50 + width);
    (rows, rows * width)
}

/// Normalises each row of `x` into `output`, and returns the moments that [`backward`] needs.
pub fn forward(
    threads: &dyn ThreadPool,
    x: &[f32],
    [weight, bias]: [&[f32]; 2],
    eps: f32,
    output: &mut [f32],
) -> Vec<Moments> {
    let (rows, chunk_length) = partition_rows(threads, x, weight.len());
    let mut moments = vec![[0.0; 2]; x.len() / weight.len()];
    let parts =
        x.chunks(chunk_length).zip(output.chunks_mut(chunk_length)).zip(moments.chunks_mut(rows));
    threads.for_each(parts, |((x, output), moments)| {
        forward_rows(x, weight, bias, eps, output, moments)
    });
    moments
}

/// Writes the gradients of the input, the weight and the bias.
pub fn backward(
    threads: &dyn ThreadPool,
    x: &[f32],
    weight: &[f32],
    moments: &[Moments],
    grad: &[f32],
    grads: [&mut [f32]; 3],
) {
    let ([grad_x, grad_weight, grad_bias], width) = (grads, weight.len());
    let ((rows, chunk_length), stride) =
        (partition_rows(threads, x, width), 2 * width + CACHE_LINE);
    let mut sums = vec![0.0; x.len().div_ceil(chunk_length) * stride];
    let inputs = x.chunks(chunk_length).zip(moments.chunks(rows)).zip(grad.chunks(chunk_length));
    let outputs = grad_x.chunks_mut(chunk_length).zip(sums.chunks_mut(stride));
    threads.for_each(inputs.zip(outputs), |(((x, moments), grad), (grad_x, sums))| {
        backward_rows(x, weight, moments, grad, grad_x, sums);
    });
    for (total, start) in [(grad_weight, 0), (grad_bias, width)] {
        total.fill(0.0);
        sums.chunks(stride).for_each(|sums| add_to(total, &sums[start..]));
    }
}

vectorized! {
    fn forward_rows(
        simd; x: &[f32], weight: &[f32], bias: &[f32], eps: f32, output: &mut [f32], moments: &mut [Moments]
    ) {
        let (width, zero) = (weight.len(), Vector::splat(simd, 0.0));
        // Each pass depends on the previous one, so rows are processed in blocks to hide the
        // latency.
        let (rows, bias) = ((2048 / width).max(1), &bias[..width]);
        let blocks = x.chunks(rows * width).zip(output.chunks_mut(rows * width));
        for ((x, output), moments) in blocks.zip(moments.chunks_mut(rows)) {
            for (x, [mean, _]) in x.chunks_exact(width).zip(&mut *moments) {
                // Summing differences from `x[0]` avoids precision loss when the mean is large.
                let mut sum = zero;
                for_spans!(span in (simd, width) {
                    sum = sum + span.mask_tail(span.load(x) - x[0], 0.0);
                });
                *mean = x[0] + sum.sum() / width as f32;
            }
            for (x, [mean, scale]) in x.chunks_exact(width).zip(&mut *moments) {
                let mut squares = zero;
                for_spans!(span in (simd, width) {
                    let deviation = span.mask_tail(span.load(x) - *mean, 0.0);
                    squares = deviation.mul_add(deviation, squares);
                });
                *scale = (squares.sum() / width as f32 + eps).sqrt().recip();
            }
            let rows = x.chunks_exact(width).zip(output.chunks_exact_mut(width));
            for ((x, output), &[mean, scale]) in rows.zip(&*moments) {
                for_spans!(span in (simd, width) {
                    let normalized = (span.load(x) - mean) * scale;
                    span.store(output, normalized.mul_add(span.load(weight), span.load(bias)));
                });
            }
        }
    }
}

vectorized! {
    /// `sums` accumulates the weight's gradient, followed by the bias's gradient.
    fn backward_rows(
        simd; x: &[f32], weight: &[f32], moments: &[Moments], grad: &[f32], grad_x: &mut [f32], sums: &mut [f32]
    ) {
        let width = weight.len();
        let (grad_weight, grad_bias) = sums[..2 * width].split_at_mut(width);
        let rows = x.chunks_exact(width).zip(grad.chunks_exact(width)).zip(moments);
        for (((x, grad), &[mean, scale]), grad_x) in rows.zip(grad_x.chunks_exact_mut(width)) {
            let (mut shift, mut slope) = (Vector::splat(simd, 0.0), Vector::splat(simd, 0.0));
            for_spans!(span in (simd, width) {
                let normalized = span.mask_tail((span.load(x) - mean) * scale, 0.0);
                let grad = span.load(grad);
                span.store(grad_weight, grad.mul_add(normalized, span.load(grad_weight)));
                span.store(grad_bias, grad + span.load(grad_bias));
                let weighted = grad * span.load(weight);
                (shift, slope) = (shift + weighted, weighted.mul_add(normalized, slope));
            });
            let (shift, slope) = (shift.sum() / width as f32, slope.sum() / width as f32);
            for_spans!(span in (simd, width) {
                let normalized = (span.load(x) - mean) * scale;
                let weighted = span.load(grad) * span.load(weight);
                span.store(grad_x, (weighted - shift - normalized * slope) * scale);
            });
        }
    }
}
