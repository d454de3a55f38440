//! Matrix copy, with a vectorized transpose for column-major sources.

use crate::matrix::{Matrix, MatrixMut};
use crate::simd::{Vector, for_spans, vectorized};

pub fn copy_matrix(from: Matrix, mut to: MatrixMut) {
    assert_eq!(from.shape(), to.shape());
    let [rows, columns] = from.shape();
    if from.strides()[1] == 1 {
        return copy_rows(from, &mut to);
    }
    #[cfg(target_arch = "x86_64")]
    if from.strides()[0] == 1 && rows >= 8 && columns >= 8 && is_x86_feature_detected!("avx") {
        // SAFETY: the condition and the assertion above are the function's preconditions.
        return unsafe { x86::transpose(from, to) };
    }
    for row in 0..rows {
        for (column, value) in to.row(row)[..columns].iter_mut().enumerate() {
            *value = from.at(row, column);
        }
    }
}

vectorized! {
    fn copy_rows(simd; from: Matrix, to: &mut MatrixMut) {
        let [rows, columns] = from.shape();
        if columns.is_multiple_of(2 * S::F32_LANES) {
            // Rows of panels and heads are so short that a bounds check per row would double the
            // time.
            for row in 0..rows {
                let source = from.as_ptr().wrapping_add(row * from.strides()[0]);
                let target = to.as_mut_ptr().wrapping_add(row * to.stride());
                for pair in 0..columns / (2 * S::F32_LANES) {
                    let offsets = [2 * pair, 2 * pair + 1].map(|vector| vector * S::F32_LANES);
                    // SAFETY: this row and these columns are in bounds, and both column strides are
                    // 1.
                    unsafe {
                        let first = Vector::read(simd, source.add(offsets[0]));
                        let second = Vector::read(simd, source.add(offsets[1]));
                        first.write(target.add(offsets[0]));
                        second.write(target.add(offsets[1]));
                    }
                }
            }
            return;
        }
        for row in 0..rows {
            let (from, to) = (from.row(row), to.row(row));
            for_spans!(span in (simd, from.len()) {
                span.store(to, span.load(from));
            });
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use super::{Matrix, MatrixMut};
    use std::arch::x86_64::*;

    /// # Safety
    /// Requires AVX, equal shapes of at least 8×8, and a row stride of 1 in `from`.
    #[target_feature(enable = "avx")]
    pub unsafe fn transpose(from: Matrix, mut to: MatrixMut) {
        let ([rows, columns], read_stride, write_stride) =
            (to.shape(), from.strides()[1], to.stride());
        let (source, target) = (from.as_ptr(), to.as_mut_ptr());
        // The matrix with the larger stride is traversed in memory order.
        let is_column_order = read_stride >= write_stride;
        let [outer, inner] = if is_column_order { [columns, rows] } else { [rows, columns] };
        for i in 0..outer.div_ceil(8) {
            for j in 0..inner.div_ceil(8) {
                // The last block of a dimension overlaps the previous one, to stay in bounds.
                let (i, j) = ((i * 8).min(outer - 8), (j * 8).min(inner - 8));
                let (row, column) = if is_column_order { (j, i) } else { (i, j) };
                for row in [row, row + 4] {
                    // SAFETY: rows `row..row + 4` and columns `column..column + 8` exist in both.
                    unsafe {
                        let from = source.add(column * read_stride + row);
                        transpose_four_rows(
                            from,
                            read_stride,
                            target.add(row * write_stride + column),
                            write_stride,
                        );
                    }
                }
            }
        }
    }

    /// Reads eight runs of four values, and writes four runs of eight.
    #[inline]
    #[target_feature(enable = "avx")]
    unsafe fn transpose_four_rows(
        from: *const f32,
        read_stride: usize,
        to: *mut f32,
        write_stride: usize,
    ) {
        unsafe {
            let load = |i: usize| {
                _mm256_loadu2_m128(from.add((i + 4) * read_stride), from.add(i * read_stride))
            };
            let [a, b, c, d] = [load(0), load(1), load(2), load(3)];
            let (low_ab, high_ab) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let (low_cd, high_cd) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            _mm256_storeu_ps(to, _mm256_shuffle_ps::<0x44>(low_ab, low_cd));
            _mm256_storeu_ps(to.add(write_stride), _mm256_shuffle_ps::<0xee>(low_ab, low_cd));
            _mm256_storeu_ps(to.add(2 * write_stride), _mm256_shuffle_ps::<0x44>(high_ab, high_cd));
            _mm256_storeu_ps(to.add(3 * write_stride), _mm256_shuffle_ps::<0xee>(high_ab, high_cd));
        }
    }
}
