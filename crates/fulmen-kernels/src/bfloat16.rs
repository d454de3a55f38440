//! bfloat16 conversions, and GEMM on AVX-512 BF16.
//!
//! `VDPBF16PS` multiplies two *pairs* of values and adds both products to an f32. A pair has the
//! size of an f32, so [`gemm`](crate::gemm) processes matrices of pairs as f32 matrices.

use crate::gemm::{Addend, for_each_block, multiply_pairs};
use crate::matrix::{Matrix, MatrixMut};
use crate::parallel::{ThreadPool, split_evenly};
use crate::simd::{CACHE_LINE, Scratch, vectorized};
pub use half::bf16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use pulp::bytemuck::{cast_slice_mut, try_cast_slice};
use std::cell::Cell;

/// The pair `(1, 1)`.
pub const PAIR_OF_ONES: f32 = f32::from_bits(0x3f80_3f80);

/// The shape of the block of f32 sums that is rounded while it is in the L2 cache.
const SUM_BLOCK_SHAPE: [usize; 2] = [512, 64];

thread_local! {
    static SUM_BUFFER: Cell<Scratch> = Cell::default();
}

/// Rounds to the nearest bfloat16, ties to even, in the upper 16 bits. Unlike `bf16::from_f32`, it
/// is branch-free.
#[inline(always)]
fn round_to_bits(value: f32) -> u32 {
    let bits = value.to_bits();
    if value.is_nan() { f32::NAN.to_bits() } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) }
}

vectorized! {
    /// Converts to bfloat16, rounding to nearest even.
    pub fn convert_to_bf16(_simd; from: &[f32], to: &mut [bf16]) {
        for (to, &from) in to.iter_mut().zip(from) {
            *to = bf16::from_bits((round_to_bits(from) >> 16) as u16);
        }
    }
}

vectorized! {
    /// Converts to f32.
    pub fn convert_to_f32(_simd; from: &[bf16], to: &mut [f32]) {
        for (to, from) in to.iter_mut().zip(from) {
            *to = f32::from_bits(u32::from(from.to_bits()) << 16);
        }
    }
}

vectorized! {
    /// Rounds each value to the nearest bfloat16, in place.
    pub fn round_to_bf16(_simd; values: &mut [f32]) {
        values.iter_mut().for_each(|value| *value = f32::from_bits(round_to_bits(*value) & !0xffff));
    }
}

/// Views rows of `columns` values as pairs. Returns `None` if `columns` is odd or `values` is not
/// aligned to a pair.
pub fn pair_columns(values: &[bf16], columns: usize) -> Option<Matrix<'_>> {
    let pairs =
        try_cast_slice(values.reinterpret_cast()).ok().filter(|_| columns.is_multiple_of(2))?;
    Some(Matrix::dense(pairs, [values.len() / columns, columns / 2]))
}

/// Interleaves each even row with the next row, or with zeros if there is none, into `pairs`.
pub fn pair_rows<'a>(
    threads: &dyn ThreadPool,
    values: &[bf16],
    columns: usize,
    pairs: &'a mut [f32],
) -> Matrix<'a> {
    let rows = pairs.len() / columns;
    let chunk_size = threads.compute_chunk_size(rows, columns / 2) * columns;
    threads.for_each(
        values.chunks(2 * chunk_size).zip(pairs.chunks_mut(chunk_size)),
        |(values, pairs)| {
            interleave_rows(values, columns, pairs);
        },
    );
    Matrix::dense(pairs, [rows, columns])
}

vectorized! {
    fn interleave_rows(_simd; values: &[bf16], columns: usize, pairs: &mut [f32]) {
        let bits = |value: &bf16| u32::from(value.to_bits());
        for (rows, pairs) in values.chunks(2 * columns).zip(pairs.chunks_mut(columns)) {
            let (upper, lower) = rows.split_at(columns);
            if lower.is_empty() {
                pairs.iter_mut().zip(upper).for_each(|(pair, a)| *pair = f32::from_bits(bits(a)));
            }
            for (pair, (a, b)) in pairs.iter_mut().zip(upper.iter().zip(lower)) {
                *pair = f32::from_bits(bits(a) | bits(b) << 16);
            }
        }
    }
}

/// `output = left · right + bias`, summed in f32. The operands hold pairs along the inner dimension,
/// and the output has an even number of columns.
pub fn multiply_in_parallel(
    threads: &dyn ThreadPool,
    left: Matrix,
    right: Matrix,
    bias: Option<&[f32]>,
    output: &mut [bf16],
) {
    let ([rows, depth], columns) = (left.shape(), right.shape()[1]);
    let output =
        MatrixMut::dense(cast_slice_mut(output.reinterpret_cast_mut()), [rows, columns / 2]);
    for_each_block(
        threads,
        output,
        rows * columns * depth / CACHE_LINE,
        |[first_row, first_pair], mut block| {
            let mut sums = SUM_BUFFER.take();
            if sums.is_empty() {
                sums = Scratch::zeros(SUM_BLOCK_SHAPE[0] * SUM_BLOCK_SHAPE[1]);
            }
            let [height, pairs] = block.shape();
            for rows in split_evenly(height, SUM_BLOCK_SHAPE[0]) {
                for pair in (0..pairs).step_by(SUM_BLOCK_SHAPE[1] / 2) {
                    let (first, width) =
                        (2 * (first_pair + pair), SUM_BLOCK_SHAPE[1].min(2 * (pairs - pair)));
                    multiply_pairs(
                        left.rows(first_row + rows.start..first_row + rows.end),
                        right.columns(first..first + width),
                        bias.map_or(Addend::Zero, |bias| Addend::Bias(&bias[first..])),
                        MatrixMut::dense(&mut sums, [rows.len(), width]),
                    );
                    narrow_rows(&sums, block.block(rows.clone(), pair..pair + width / 2));
                }
            }
            SUM_BUFFER.set(sums);
        },
    );
}

vectorized! {
    fn narrow_rows(_simd; sums: &[f32], pairs: MatrixMut) {
        let mut pairs = pairs;
        let [rows, columns] = pairs.shape();
        for (row, sums) in (0..rows).zip(sums.chunks(2 * columns)) {
            convert_to_bf16(sums, cast_slice_mut::<_, u16>(pairs.row(row)).reinterpret_cast_mut());
        }
    }
}
