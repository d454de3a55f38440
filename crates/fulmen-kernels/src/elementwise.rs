//! Activations, row sums and other elementwise operations.

use crate::bfloat16::{bf16, convert_to_bf16, convert_to_f32};
use crate::matrix::Matrix;
use crate::parallel::{ThreadPool, split_evenly};
use crate::simd::{CACHE_LINE, Scratch, Vector, for_spans, vectorized};
use pulp::Simd;

/// An activation function.
#[derive(Clone, Copy)]
pub enum Activation {
    /// `max(x, 0)`.
    Relu,
    /// The exact GELU, not the tanh approximation.
    Gelu,
}

type Kernel = fn(&[f32], Option<&[f32]>, &mut [f32]);

/// The number of floats that stay in the L1 cache between two loops.
const BLOCK_LENGTH: usize = 1024;

/// Runs an f32 `kernel` on bfloat16 slices, converting one block at a time.
fn run_widened(kernel: Kernel, x: &[bf16], grad: Option<&[bf16]>, output: &mut [bf16]) {
    let mut wide = Scratch::zeros(3 * BLOCK_LENGTH);
    let (wide_x, rest) = wide.split_at_mut(BLOCK_LENGTH);
    let (wide_grad, results) = rest.split_at_mut(BLOCK_LENGTH);
    for (index, output) in output.chunks_mut(BLOCK_LENGTH).enumerate() {
        let (start, length) = (index * BLOCK_LENGTH, output.len());
        convert_to_f32(&x[start..], wide_x);
        grad.inspect(|grad| convert_to_f32(&grad[start..], wide_grad));
        kernel(&wide_x[..length], grad.map(|_| &wide_grad[..length]), &mut results[..length]);
        convert_to_bf16(results, output);
    }
}

impl Activation {
    /// Writes the activation of `x`, or, if `grad` is given, the gradient with respect to `x`.
    pub fn apply_f32(
        self,
        threads: &dyn ThreadPool,
        x: &[f32],
        grad: Option<&[f32]>,
        output: &mut [f32],
    ) {
        self.apply_chunks(threads, x, grad, output, |kernel, x, grad, output| {
            kernel(x, grad, output)
        });
    }

    /// [`apply_f32`](Self::apply_f32) for bfloat16. It computes in f32 and rounds the result.
    pub fn apply_bf16(
        self,
        threads: &dyn ThreadPool,
        x: &[bf16],
        grad: Option<&[bf16]>,
        output: &mut [bf16],
    ) {
        self.apply_chunks(threads, x, grad, output, run_widened);
    }

    fn apply_chunks<T: Send + Sync>(
        self,
        threads: &dyn ThreadPool,
        x: &[T],
        grad: Option<&[T]>,
        output: &mut [T],
        run_kernel: impl Fn(Kernel, &[T], Option<&[T]>, &mut [T]) + Sync,
    ) {
        let (kernel, cycles): (Kernel, _) = match self {
            Self::Relu => (relu, 8),
            Self::Gelu => (gelu, 24),
        };
        let chunk_size =
            threads.compute_chunk_size(x.len().div_ceil(CACHE_LINE), cycles) * CACHE_LINE;
        threads.for_each(output.chunks_mut(chunk_size).enumerate(), |(index, output)| {
            let part = index * chunk_size..index * chunk_size + output.len();
            run_kernel(kernel, &x[part.clone()], grad.map(|grad| &grad[part]), output);
        });
    }
}

vectorized! {
    fn relu(simd; x: &[f32], grad: Option<&[f32]>, output: &mut [f32]) {
        let (zero, source) = (Vector::splat(simd, 0.0), grad.unwrap_or(x));
        for_spans!(span in (simd, x.len()) {
            span.store(output, span.load(x).less_equal(zero).select(zero, span.load(source)));
        });
    }
}

vectorized! {
    fn gelu(simd; x: &[f32], grad: Option<&[f32]>, output: &mut [f32]) {
        // Two short loops over a block pipeline better than one long loop.
        for (index, (x, output)) in x.chunks(BLOCK_LENGTH).zip(output.chunks_mut(BLOCK_LENGTH)).enumerate() {
            for_spans!(span in (simd, x.len()) {
                let x = span.load(x);
                span.store(output, (x * x * -0.5).exp_of_negative());
            });
            match grad.map(|grad| &grad[index * BLOCK_LENGTH..]) {
                None => for_spans!(span in (simd, x.len()) {
                    let x = span.load(x);
                    span.store(output, x * normal_cdf(x, span.load(output)));
                }),
                Some(grad) => for_spans!(span in (simd, x.len()) {
                    let (x, gaussian) = (span.load(x), span.load(output));
                    let derivative = x.mul_add(gaussian * 0.398_942_3, normal_cdf(x, gaussian));
                    span.store(output, derivative * span.load(grad));
                }),
            }
        }
    }
}

/// The standard normal CDF, given `gaussian = e^(-x²/2)`. This is formula 7.1.26 of Abramowitz and
/// Stegun, with an error of at most 7.5e-8, which libtorch's vectorized code also uses.
#[inline(always)]
fn normal_cdf<S: Simd>(x: Vector<S>, gaussian: Vector<S>) -> Vector<S> {
    const HALF_ERFC: [f32; 5] = [0.530_702_7, -0.726_576, 0.710_706_9, -0.142_248_37, 0.127_414_8];
    let one = x.splat_like(1.0);
    let t = one / x.abs().mul_add(x.splat_like(0.327_591_1 * std::f32::consts::FRAC_1_SQRT_2), one);
    let tail = t.polynomial(HALF_ERFC) * (t * gaussian);
    x.less_than(x.splat_like(0.0)).select(tail, one - tail)
}

vectorized! {
    pub(crate) fn add_to(simd; sums: &mut [f32], terms: &[f32]) {
        for_spans!(span in (simd, sums.len()) {
            span.store(sums, span.load(sums) + span.load(terms));
        });
    }
}

vectorized! {
    /// Adds each row of `terms`, whose column stride is 1, to `sums`.
    pub(crate) fn add_rows_to(simd; sums: &mut [f32], terms: Matrix) {
        // Summing 8 rows at a time limits the rounding error and the number of prefetch streams.
        for rows in split_evenly(terms.shape()[0], 8) {
            for_spans!(span in (simd, sums.len()) {
                let mut sum = Vector::splat(simd, 0.0);
                for row in rows.clone() {
                    sum = sum + span.load(terms.row(row));
                }
                span.store(sums, span.load(sums) + sum);
            });
        }
    }
}

/// Writes the sum of the rows of `terms`, whose column stride is 1, to `sums`.
pub fn sum_rows(threads: &dyn ThreadPool, terms: Matrix, sums: &mut [f32]) {
    let [rows, columns] = terms.shape();
    let chunk_size = threads.compute_chunk_size(rows, columns / 4);
    sums.fill(0.0);
    if chunk_size >= rows {
        return add_rows_to(sums, terms);
    }
    let stride = columns.next_multiple_of(CACHE_LINE) + CACHE_LINE;
    let mut partial = vec![0.0; rows.div_ceil(chunk_size) * stride];
    threads.for_each(
        partial.chunks_mut(stride).zip((0..rows).step_by(chunk_size)),
        |(sums, first)| {
            add_rows_to(&mut sums[..columns], terms.rows(first..rows.min(first + chunk_size)));
        },
    );
    partial.chunks(stride).for_each(|terms| add_to(sums, terms));
}

vectorized! {
    /// Writes `x * factor` to `output`.
    pub fn scale_values(simd; x: &[f32], factor: f32, output: &mut [f32]) {
        for_spans!(span in (simd, x.len()) {
            span.store(output, span.load(x) * factor);
        });
    }
}

vectorized! {
    /// Whether no value is NaN or infinite.
    pub fn all_finite(_simd; values: &[f32]) -> bool {
        // The compiler vectorizes this loop because it compares integers and has no early exit.
        values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest)) < f32::INFINITY.to_bits()
    }
}
