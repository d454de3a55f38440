//! Causal attention, one head at a time. The scores of a block of queries stay in cache, and fully
//! masked keys are skipped.

use crate::gemm::{Addend, multiply};
use crate::matrix::{Matrix, MatrixMut};
use crate::parallel::ThreadPool;
use crate::simd::{Scratch, Vector, for_spans, round_to_lanes, vectorized};
use crate::softmax::softmax;
use crate::transpose::copy_matrix;
use std::ops::Range;

/// One head's queries, keys and values, each with a row for each position.
pub type Head<'a> = [Matrix<'a>; 3];

/// Writes each head's output to the matrix that is paired with it.
pub fn forward(threads: &dyn ThreadPool, heads: Vec<(Head, MatrixMut)>) {
    for_each_head(threads, heads, |workspace, [queries, keys, values], mut output| {
        workspace.load_head([queries, keys, values]);
        for rows in workspace.iter_blocks() {
            workspace.compute_weights(&rows);
            let weights = workspace.view_scores(&workspace.weights, &rows);
            let values = workspace.view_input(2).rows(0..rows.end);
            multiply(weights, values, Addend::Zero, output.rows(rows));
        }
    });
}

/// Writes the query, key and value gradients of each head, given its output's gradient.
pub fn backward(threads: &dyn ThreadPool, heads: Vec<(Head, (Matrix, [MatrixMut; 3]))>) {
    for_each_head(
        threads,
        heads,
        |workspace, head, (grad, [mut grad_queries, mut grad_keys, mut grad_values])| {
            let [length, width] = workspace.shape;
            workspace.load_head(head);
            // Only the transposed values are needed, so `grad` reuses their buffer.
            copy_matrix(
                head[2].transposed(),
                MatrixMut::strided(
                    &mut workspace.values_transposed,
                    [width, length],
                    workspace.stride,
                ),
            );
            copy_matrix(grad, MatrixMut::dense(&mut workspace.inputs[2], workspace.shape));
            // The last block attends to every key, so it runs first and initialises their
            // gradients.
            for rows in workspace.iter_blocks().rev() {
                let addend = if rows.end == length { Addend::Zero } else { Addend::Output };
                workspace.compute_weights(&rows);
                let size = [rows.len(), round_to_lanes(rows.end)];
                let values = Matrix::strided(
                    &workspace.values_transposed,
                    [width, size[1]],
                    [workspace.stride, 1],
                );
                let grad = Matrix::dense(&workspace.inputs[2], workspace.shape).rows(rows.clone());
                let grad_weights =
                    MatrixMut::strided(&mut workspace.grad_scores, size, workspace.stride);
                multiply(grad, values, Addend::Zero, grad_weights);
                softmax_backward(
                    &workspace.weights,
                    &mut workspace.grad_scores,
                    workspace.stride,
                    rows.clone(),
                    workspace.scale,
                );

                let [weights, grad_scores] = [&workspace.weights, &workspace.grad_scores]
                    .map(|s| workspace.view_scores(s, &rows));
                let (queries, keys) = (
                    workspace.view_input(0).rows(rows.clone()),
                    workspace.view_input(1).rows(0..rows.end),
                );
                multiply(weights.transposed(), grad, addend, grad_values.rows(0..rows.end));
                multiply(grad_scores.transposed(), queries, addend, grad_keys.rows(0..rows.end));
                multiply(grad_scores, keys, Addend::Zero, grad_queries.rows(rows));
            }
        },
    );
}

fn for_each_head<T: Send>(
    threads: &dyn ThreadPool,
    heads: Vec<(Head, T)>,
    process: impl Fn(&mut Workspace, Head, T) + Sync,
) {
    let Some(shape) = heads.first().map(|(head, _)| head[0].shape()) else { return };
    let chunk_size =
        threads.compute_chunk_size(heads.len(), shape[0] * shape[0] * (shape[1] / 8 + 2));
    let mut heads = heads.into_iter().peekable();
    let parts = std::iter::from_fn(|| {
        heads.peek()?;
        Some(heads.by_ref().take(chunk_size).collect::<Vec<_>>())
    });
    threads.for_each(parts, |part| {
        let mut workspace = Workspace::new(shape);
        part.into_iter().for_each(|(head, outputs)| process(&mut workspace, head, outputs));
    });
}

struct Workspace {
    shape: [usize; 2],
    /// The number of queries per block.
    block_size: usize,
    /// The row stride of the buffers that have one column per key.
    stride: usize,
    scale: f32,
    /// Contiguous copies of the head's matrices, whose row strides may be large.
    inputs: [Scratch; 3],
    keys_transposed: Scratch,
    values_transposed: Scratch,
    weights: Scratch,
    grad_scores: Scratch,
}

impl Workspace {
    fn new(shape @ [length, width]: [usize; 2]) -> Self {
        let (block_size, stride) =
            (if length <= 128 { 24 } else { 48 }, round_to_lanes(length + 1));
        Self {
            shape,
            block_size,
            stride,
            scale: (width as f32).sqrt().recip(),
            inputs: [(); 3].map(|()| Scratch::zeros(length * width)),
            keys_transposed: Scratch::zeros(width * stride),
            values_transposed: Scratch::zeros(width * stride),
            weights: Scratch::zeros(block_size * stride),
            grad_scores: Scratch::zeros(block_size * stride),
        }
    }

    fn iter_blocks(&self) -> impl DoubleEndedIterator<Item = Range<usize>> + use<> {
        let (length, block_size) = (self.shape[0], self.block_size);
        (0..length).step_by(block_size).map(move |first| first..length.min(first + block_size))
    }

    fn load_head(&mut self, head: Head) {
        let [length, width] = self.shape;
        for (from, to) in head.into_iter().zip(&mut self.inputs) {
            copy_matrix(from, MatrixMut::dense(to, self.shape));
        }
        let keys = Matrix::dense(&self.inputs[1], self.shape).transposed();
        copy_matrix(
            keys,
            MatrixMut::strided(&mut self.keys_transposed, [width, length], self.stride),
        );
    }

    fn view_input(&self, index: usize) -> Matrix<'_> {
        Matrix::dense(&self.inputs[index], self.shape)
    }

    /// A view of `values` with one row per query in `rows` and one column per unmasked key.
    fn view_scores<'a>(&self, values: &'a [f32], rows: &Range<usize>) -> Matrix<'a> {
        Matrix::strided(values, [rows.len(), rows.end], [self.stride, 1])
    }

    /// Computes the attention weights of the queries in `rows`.
    fn compute_weights(&mut self, rows: &Range<usize>) {
        let size = [rows.len(), round_to_lanes(rows.end)];
        let queries = Matrix::dense(&self.inputs[0], self.shape).rows(rows.clone());
        let keys =
            Matrix::strided(&self.keys_transposed, [self.shape[1], size[1]], [self.stride, 1]);
        multiply(
            queries,
            keys,
            Addend::Zero,
            MatrixMut::strided(&mut self.weights, size, self.stride),
        );
        causal_softmax(&mut self.weights, self.stride, rows.clone(), self.scale);
    }
}

vectorized! {
    fn causal_softmax(simd; scores: &mut [f32], stride: usize, rows: Range<usize>, scale: f32) {
        let end = rows.end.next_multiple_of(S::F32_LANES);
        // All rows are masked first, so that the scalar stores complete before the vector loads.
        for (row, position) in scores.chunks_exact_mut(stride).zip(rows.clone()) {
            row[position + 1..end].fill(f32::NEG_INFINITY);
        }
        for row in scores.chunks_exact_mut(stride).take(rows.len()) {
            softmax(simd, &mut row[..end], scale);
        }
    }
}

vectorized! {
    /// Converts the gradient of the weights into the gradient of the unscaled scores.
    fn softmax_backward(
        simd; weights: &[f32], grads: &mut [f32], stride: usize, rows: Range<usize>, scale: f32
    ) {
        let end = rows.end.next_multiple_of(S::F32_LANES);
        let pairs = weights.chunks_exact(stride).zip(grads.chunks_exact_mut(stride));
        for (weights, grads) in pairs.take(rows.len()) {
            let mut mean = Vector::splat(simd, 0.0);
            for_spans!(span in (simd, end) {
                mean = span.load(weights).mul_add(span.load(grads), mean);
            });
            let mean = mean.sum();
            for_spans!(span in (simd, end) {
                span.store(grads, (span.load(grads) - mean) * scale * span.load(weights));
            });
        }
    }
}
