//! GEMM on strided operands, with a fused bias.
//!
//! The microkernel holds a tile of 6 rows by up to 4 vectors in registers. It broadcasts elements
//! of the left operand in place, and reads the right operand in panels that fit the L1 cache.

use crate::matrix::{Matrix, MatrixMut};
use crate::parallel::{ThreadPool, split_evenly};
use crate::prefetch::{Prefetch, prefetch_line};
use crate::simd::{CACHE_LINE, F32Lanes, MultiplyAdd, Scratch, Vector, for_spans, vectorized};
use crate::transpose::copy_matrix;
use pulp::Simd;
use std::cell::Cell;

const TILE_ROWS: usize = 6;
/// The tile width on AVX-512, which is the maximum over all instruction sets.
const MAX_TILE_WIDTH: usize = 64;
/// The number of floats in a panel of the right operand.
const PANEL_LENGTH: usize = 8192;
/// The maximum extent of the inner dimension in one pass.
const MAX_DEPTH: usize = 256;
/// The number of floats in a block of the left operand, which fits the L2 cache.
const BLOCK_LENGTH: usize = 50 * 1024;
/// Padding of each packed row, which avoids cache set conflicts between full-depth strips.
const ROW_PADDING: usize = 3;

thread_local! {
    static PACK_BUFFER: Cell<Scratch> = Cell::default();
}

/// The term that is added to the matrix product.
#[derive(Clone, Copy)]
pub enum Addend<'a> {
    /// No term.
    Zero,
    /// A bias, broadcast to every row.
    Bias(&'a [f32]),
    /// The output's previous contents.
    Output,
}

impl Addend<'_> {
    #[inline(always)]
    fn skip_columns(self, count: usize) -> Self {
        match self {
            Self::Bias(bias) => Self::Bias(&bias[count..]),
            other => other,
        }
    }
}

/// Whether this GEMM is faster than libtorch's BLAS for the three dimensions in `sizes`.
pub fn is_faster_than_blas(sizes: [usize; 3]) -> bool {
    let work: usize = sizes.iter().product();
    // With one very small dimension, GEMM is memory-bound and BLAS has specialized routines.
    let is_skinny = sizes.iter().any(|&size| size < 8) && work > 1 << 15;
    !is_skinny && work <= get_max_work()
}

/// The largest `m * n * k` at which this GEMM is faster than MKL. The crossover is higher on AMD
/// processors, where MKL does not use AVX-512.
fn get_max_work() -> usize {
    // No Intel processor has SSE4a.
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("sse4a") {
        let has_avx512 = matches!(crate::Isa::current(), Some(crate::Isa::Avx512(_)));
        return if has_avx512 { usize::MAX } else { 1 << 30 };
    }
    1 << 27
}

/// Computes `output = left · right + addend` in parallel. The summation order of each element is
/// independent of the thread count.
pub fn multiply_in_parallel(
    threads: &dyn ThreadPool,
    left: Matrix,
    right: Matrix,
    addend: Addend,
    output: MatrixMut,
) {
    let ([rows, columns], depth) = (output.shape(), left.shape()[1]);
    for_each_block(threads, output, rows * columns * depth / CACHE_LINE, |[row, column], block| {
        let [rows, columns] = block.shape();
        let (left, right) = (left.rows(row..row + rows), right.columns(column..column + columns));
        multiply(left, right, addend.skip_columns(column), block);
    });
}

/// Splits `output`, which costs approximately `cycles`, into one block per thread, and calls `work`
/// with each block and its offset.
pub(crate) fn for_each_block(
    threads: &dyn ThreadPool,
    output: MatrixMut,
    cycles: usize,
    work: impl Fn([usize; 2], MatrixMut) + Sync,
) {
    let ([rows, columns], worker_count) = (output.shape(), threads.count_workers(cycles));
    if worker_count == 1 {
        return work([0, 0], output);
    }
    let size = |row_blocks: usize| {
        [
            rows.div_ceil(row_blocks),
            columns.div_ceil(worker_count / row_blocks).next_multiple_of(CACHE_LINE),
        ]
    };
    // Loading a column of the right operand costs approximately as much as 8 additional rows.
    let cost = |&[rows, columns]: &[usize; 2]| (rows + 8) * (columns + 8);
    let size = (1..=worker_count).rev().map(size).min_by_key(cost).unwrap_or([rows, columns]);
    threads.for_each(output.into_blocks(size), |(start, block)| work(start, block));
}

/// Computes `output = left · right + addend` on the calling thread.
pub fn multiply(left: Matrix, right: Matrix, addend: Addend, mut output: MatrixMut) {
    multiply_f32(left, right, addend, &mut output);
}

/// [`multiply`] for [bfloat16 pairs](crate::bfloat16). It requires AVX-512 BF16.
#[cfg_attr(not(target_arch = "x86_64"), allow(unused))]
pub(crate) fn multiply_pairs(left: Matrix, right: Matrix, addend: Addend, mut output: MatrixMut) {
    #[cfg(target_arch = "x86_64")]
    if let Some(pairs) = crate::simd::Bf16Pairs::new() {
        #[target_feature(enable = "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx512bf16")]
        fn multiply_avx512(
            pairs: crate::simd::Bf16Pairs,
            operands: [Matrix; 2],
            addend: Addend,
            to: &mut MatrixMut,
        ) {
            multiply_blocks(pairs.0, pairs, operands, addend, to);
        }
        // SAFETY: the `pairs` token proves that the processor has the target features.
        return unsafe { multiply_avx512(pairs, [left, right], addend, &mut output) };
    }
    unreachable!("`multiply_pairs` requires AVX-512 BF16");
}

vectorized! {
    fn multiply_f32(simd; left: Matrix, right: Matrix, addend: Addend, output: &mut MatrixMut) {
        multiply_blocks(simd, F32Lanes, [left, right], addend, output);
    }
}

#[inline(always)]
const fn tile_vectors<S: Simd>() -> usize {
    // AVX-512 has 32 registers, the others 16.
    if S::F32_LANES == 16 { 4 } else { 2 }
}

#[inline(always)]
fn multiply_blocks<S: Simd>(
    simd: S,
    accumulator: impl MultiplyAdd<S>,
    [left, right]: [Matrix; 2],
    addend: Addend,
    output: &mut MatrixMut,
) {
    let ([rows, columns], depth) = (output.shape(), left.shape()[1]);
    assert_eq!([left.shape(), right.shape()], [[rows, depth], [depth, columns]]);
    assert!(!matches!(addend, Addend::Bias(bias) if bias.len() < columns));
    let mut packed = PACK_BUFFER.take();
    if packed.is_empty() {
        packed =
            Scratch::zeros(PANEL_LENGTH + BLOCK_LENGTH + TILE_ROWS * (MAX_DEPTH + ROW_PADDING));
    }
    let width = tile_vectors::<S>() * S::F32_LANES;
    let (packed_right, packed_left) = packed.split_at_mut(PANEL_LENGTH);
    for inner in split_evenly(depth, MAX_DEPTH.min(PANEL_LENGTH / width)) {
        let addend = if inner.start == 0 { addend } else { Addend::Output };
        for block in split_evenly(rows, BLOCK_LENGTH / (inner.len() + ROW_PADDING)) {
            let left = left.block(block.clone(), inner.clone());
            let has_large_stride =
                left.strides()[0] == 1 && left.strides()[1] * inner.len() > PANEL_LENGTH;
            let strips = if has_large_stride && columns > 2 * width && block.len() >= TILE_ROWS {
                Strips::packed(left, packed_left)
            } else {
                Strips::in_place(left)
            };
            for first in (0..columns).step_by(width) {
                let column_range = first..columns.min(first + width);
                let next = column_range.end..columns.min(column_range.end + width);
                let next = (!next.is_empty()).then(|| right.block(inner.clone(), next));
                let right = right.block(inner.clone(), column_range.clone());
                let (right, copied) = pack_panel::<S>(right, block.len(), packed_right);
                let prefetch =
                    Prefetch::new(next.filter(|_| copied), block.len().div_ceil(TILE_ROWS));
                let output = output.block(block.clone(), column_range);
                multiply_panel(
                    simd,
                    accumulator,
                    &strips,
                    right,
                    addend.skip_columns(first),
                    output,
                    prefetch,
                );
            }
        }
    }
    PACK_BUFFER.set(packed);
}

/// The left operand, split into strips of one tile's rows.
struct Strips<'a> {
    values: Matrix<'a>,
    /// The offset of a strip's start per preceding row.
    row_offset: usize,
    strides: [usize; 2],
    packed: bool,
}

impl<'a> Strips<'a> {
    #[inline(always)]
    fn in_place(values: Matrix<'a>) -> Self {
        Self { values, row_offset: values.strides()[0], strides: values.strides(), packed: false }
    }

    /// Packs a transposed operand, whose large column stride would cause cache conflict misses.
    #[inline(always)]
    fn packed(left: Matrix, packed: &'a mut [f32]) -> Self {
        let [rows, depth] = left.shape();
        let (strips, pitch) = (rows.div_ceil(TILE_ROWS), depth + ROW_PADDING);
        let packed = &mut packed[..strips * TILE_ROWS * pitch];
        let next_columns = (depth > 4).then(|| left.columns(4..depth).transposed());
        let mut prefetch = Prefetch::new(next_columns, depth);
        for step in 0..depth {
            prefetch.advance();
            let column = left.transposed().row(step);
            let (whole, rest) = column.as_chunks::<TILE_ROWS>();
            let mut slots = packed.as_chunks_mut().0[step..].iter_mut().step_by(pitch);
            for (values, slot) in whole.iter().zip(&mut slots) {
                *slot = *values;
            }
            if let Some(slot) = slots.next() {
                slot.iter_mut().zip(rest).for_each(|(slot, value)| *slot = *value);
            }
        }
        let values = Matrix::dense(packed, [rows, pitch]);
        Self { values, row_offset: pitch, strides: [1, TILE_ROWS], packed: true }
    }
}

/// Returns `right` with column stride 1, padded to whole vectors, and whether it was copied.
#[inline(always)]
fn pack_panel<'a, S: Simd>(
    right: Matrix<'a>,
    rows: usize,
    packed: &'a mut [f32],
) -> (Matrix<'a>, bool) {
    let ([depth, columns], [row_stride, column_stride]) = (right.shape(), right.strides());
    let width = columns.next_multiple_of(S::F32_LANES);
    if column_stride == 1
        && width == columns
        && (depth * row_stride <= PANEL_LENGTH || rows <= 2 * TILE_ROWS)
    {
        return (right, false);
    }
    if width != columns {
        packed[..depth * width].fill(0.0);
    }
    copy_matrix(right, MatrixMut::strided(packed, [depth, columns], width));
    (Matrix::dense(packed, [depth, width]), true)
}

#[inline(always)]
fn multiply_panel<S: Simd>(
    simd: S,
    accumulator: impl MultiplyAdd<S>,
    left: &Strips,
    right: Matrix,
    addend: Addend,
    mut output: MatrixMut,
    mut prefetch: Prefetch,
) {
    let ([rows, columns], [depth, width]) = (output.shape(), right.shape());
    let stride = output.stride();
    let mut tile = Tile {
        depth,
        left: left.values.as_ptr(),
        left_strides: left.strides,
        right: right.as_ptr(),
        right_stride: right.strides()[0],
        addend: match addend {
            Addend::Zero => None,
            Addend::Bias(bias) => Some((bias.as_ptr(), 0)),
            Addend::Output => Some((output.as_mut_ptr().cast_const(), stride)),
        },
        output: (output.as_mut_ptr(), stride),
    };
    // The temporary output of tiles whose width is not a multiple of the lane count.
    let mut edge_tile = std::mem::MaybeUninit::<[[f32; MAX_TILE_WIDTH]; TILE_ROWS]>::uninit();
    let mut row = 0;
    while row < rows {
        // A final tile of 1 or 2 rows would be latency-bound, so 7 or 8 remaining rows are split
        // evenly.
        let height = match rows - row {
            7 | 8 if !left.packed => 4,
            remaining => remaining.min(TILE_ROWS),
        };
        prefetch.advance();
        let mut current = tile;
        if columns != width {
            (current.addend, current.output) =
                (None, (edge_tile.as_mut_ptr().cast(), MAX_TILE_WIDTH));
        }
        // SAFETY: the views have bounds-checked these rows and columns of the operands and the
        // output, and `edge_tile` holds a full tile.
        unsafe { current.dispatch_shape(simd, accumulator, height, width / S::F32_LANES) };
        for i in 0..if columns != width { height } else { 0 } {
            // SAFETY: the tile has just written these values.
            let sums = unsafe {
                std::slice::from_raw_parts(current.output.0.add(i * MAX_TILE_WIDTH), width)
            };
            finish_row(simd, sums, addend, output.row(row + i));
        }
        row += height;
        tile.left = tile.left.wrapping_add(height * left.row_offset);
        tile.output.0 = tile.output.0.wrapping_add(height * stride);
        tile.addend =
            tile.addend.map(|(start, stride)| (start.wrapping_add(height * stride), stride));
    }
}

#[inline(always)]
fn finish_row<S: Simd>(simd: S, sums: &[f32], addend: Addend, output: &mut [f32]) {
    for_spans!(span in (simd, output.len()) {
        let value = match addend {
            Addend::Zero => span.load(sums),
            Addend::Bias(bias) => span.load(sums) + span.load(bias),
            Addend::Output => span.load(sums) + span.load(output),
        };
        span.store(output, value);
    });
}

/// The operands of one register tile. Each tuple is a pointer and a row stride.
#[derive(Clone, Copy)]
struct Tile {
    depth: usize,
    left: *const f32,
    left_strides: [usize; 2],
    right: *const f32,
    right_stride: usize,
    addend: Option<(*const f32, usize)>,
    output: (*mut f32, usize),
}

impl Tile {
    /// # Safety
    /// The pointers must be valid for `rows` rows and `vectors` vectors of columns, over the full
    /// depth.
    #[inline(always)]
    unsafe fn dispatch_shape<S: Simd>(
        self,
        simd: S,
        accumulator: impl MultiplyAdd<S>,
        rows: usize,
        vectors: usize,
    ) {
        macro_rules! with_rows {
            ($vectors:literal) => {
                match rows {
                    6 => self.compute_tile::<S, 6, $vectors>(simd, accumulator),
                    5 => self.compute_tile::<S, 5, $vectors>(simd, accumulator),
                    4 => self.compute_tile::<S, 4, $vectors>(simd, accumulator),
                    3 => self.compute_tile::<S, 3, $vectors>(simd, accumulator),
                    2 => self.compute_tile::<S, 2, $vectors>(simd, accumulator),
                    _ => self.compute_tile::<S, 1, $vectors>(simd, accumulator),
                }
            };
        }
        unsafe {
            match vectors {
                4 if const { tile_vectors::<S>() == 4 } => with_rows!(4),
                3 if const { tile_vectors::<S>() == 4 } => with_rows!(3),
                2 => with_rows!(2),
                _ => with_rows!(1),
            }
        }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn compute_tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
        self,
        simd: S,
        accumulator: impl MultiplyAdd<S>,
    ) {
        let zero = Vector::splat(simd, 0.0);
        let mut sums = [[zero; VECTORS]; ROWS];
        // The output's row stride is too large for the hardware prefetcher.
        for i in 0..ROWS {
            for line in 0..(VECTORS * S::F32_LANES).div_ceil(CACHE_LINE) {
                prefetch_line(self.output.0.wrapping_add(i * self.output.1 + line * CACHE_LINE));
            }
        }
        // With a single base pointer, the compiler emits a serial chain of additions for the row
        // addresses.
        let lower = std::hint::black_box(self.left.wrapping_add(3 * self.left_strides[0]));
        let (mut left, mut right) = ([self.left, lower], self.right);
        unsafe {
            for _ in 0..self.depth {
                let mut columns = [zero; VECTORS];
                for j in 0..VECTORS {
                    columns[j] = Vector::read(simd, right.add(j * S::F32_LANES));
                }
                for i in 0..ROWS {
                    let factor =
                        Vector::splat(simd, *left[i / 3].add(i % 3 * self.left_strides[0]));
                    for j in 0..VECTORS {
                        sums[i][j] = accumulator.add(factor, columns[j], sums[i][j]);
                    }
                }
                left = left.map(|rows| rows.wrapping_add(self.left_strides[1]));
                right = right.wrapping_add(self.right_stride);
            }
            if let Some((addend, stride)) = self.addend {
                for i in 0..ROWS {
                    for j in 0..VECTORS {
                        sums[i][j] = sums[i][j]
                            + Vector::read(simd, addend.add(i * stride + j * S::F32_LANES));
                    }
                }
            }
            for i in 0..ROWS {
                for j in 0..VECTORS {
                    sums[i][j].write(self.output.0.add(i * self.output.1 + j * S::F32_LANES));
                }
            }
        }
    }
}
