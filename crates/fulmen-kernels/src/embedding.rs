//! Embedding lookup in a row-major table of `width` columns.

use crate::ThreadPool;
use crate::elementwise::add_to;

/// Copies the rows of `table` at `indices` to `output`.
pub fn forward(
    threads: &dyn ThreadPool,
    table: &[f32],
    width: usize,
    indices: &[i64],
    output: &mut [f32],
) {
    let chunk_size = threads.compute_chunk_size(indices.len(), width / 2);
    let parts = indices.chunks(chunk_size).zip(output.chunks_mut(chunk_size * width));
    threads.for_each(parts, |(indices, output)| {
        for (&index, row) in indices.iter().zip(output.chunks_exact_mut(width)) {
            row.copy_from_slice(&table[index as usize * width..][..width]);
        }
    });
}

/// Writes the table's gradient: the rows of `grad`, summed by their entry in `indices`.
pub fn backward(
    threads: &dyn ThreadPool,
    grad: &[f32],
    width: usize,
    indices: &[i64],
    grad_table: &mut [f32],
) {
    let row_count = grad_table.len() / width;
    let cycles_per_row = (row_count + indices.len()) * width / 4 / row_count;
    let chunk_size = threads.compute_chunk_size(row_count, cycles_per_row);
    threads.for_each(grad_table.chunks_mut(chunk_size * width).enumerate(), |(part, sums)| {
        sums.fill(0.0);
        for (&index, terms) in indices.iter().zip(grad.chunks_exact(width)) {
            let row = (index as usize).checked_sub(part * chunk_size);
            if let Some(row) = row.filter(|&row| row < chunk_size) {
                add_to(&mut sums[row * width..][..width], terms);
            }
        }
    });
}
