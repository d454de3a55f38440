//! Strided views of slices. Bounds are checked at construction, not at each access.

use std::marker::PhantomData;
use std::ops::Range;

/// A read-only strided matrix.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    values: &'a [f32],
    shape: [usize; 2],
    strides: [usize; 2],
}

#[inline]
fn check_extent(length: usize, [rows, columns]: [usize; 2], strides: [usize; 2]) {
    let last = (rows - 1) * strides[0] + (columns - 1) * strides[1];
    assert!(rows > 0 && columns > 0 && last < length, "matrix shape is empty or exceeds its slice");
}

#[inline(always)]
fn check_block(shape: [usize; 2], rows: &Range<usize>, columns: &Range<usize>) {
    let in_bounds = rows.end <= shape[0] && columns.end <= shape[1];
    assert!(
        in_bounds && !rows.is_empty() && !columns.is_empty(),
        "block range is empty or out of bounds"
    );
}

impl<'a> Matrix<'a> {
    /// Views `values` with the given row and column `strides`. Panics if they exceed the slice.
    #[inline]
    pub fn strided(values: &'a [f32], shape: [usize; 2], strides: [usize; 2]) -> Self {
        check_extent(values.len(), shape, strides);
        Self { values, shape, strides }
    }

    /// Views `values` as a contiguous row-major matrix.
    #[inline]
    pub fn dense(values: &'a [f32], shape: [usize; 2]) -> Self {
        Self::strided(values, shape, [shape[1], 1])
    }

    /// The row count and the column count.
    #[inline(always)]
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    #[inline(always)]
    pub(crate) fn strides(&self) -> [usize; 2] {
        self.strides
    }

    #[inline(always)]
    pub(crate) fn as_ptr(&self) -> *const f32 {
        self.values.as_ptr()
    }

    /// The transposed view of the same values.
    #[inline(always)]
    pub fn transposed(self) -> Self {
        let ([rows, columns], [row_stride, column_stride]) = (self.shape, self.strides);
        Self { values: self.values, shape: [columns, rows], strides: [column_stride, row_stride] }
    }

    #[inline(always)]
    pub(crate) fn block(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        check_block(self.shape, &rows, &columns);
        let start = rows.start * self.strides[0] + columns.start * self.strides[1];
        Self { values: &self.values[start..], shape: [rows.len(), columns.len()], ..self }
    }

    #[inline(always)]
    pub(crate) fn rows(self, rows: Range<usize>) -> Self {
        self.block(rows, 0..self.shape[1])
    }

    #[inline(always)]
    pub(crate) fn columns(self, columns: Range<usize>) -> Self {
        self.block(0..self.shape[0], columns)
    }

    #[inline(always)]
    pub(crate) fn at(&self, row: usize, column: usize) -> f32 {
        self.values[row * self.strides[0] + column * self.strides[1]]
    }

    /// Returns one row. The column stride must be 1.
    #[inline(always)]
    pub(crate) fn row(&self, row: usize) -> &'a [f32] {
        &self.values[row * self.strides[0]..][..self.shape[1]]
    }
}

/// A mutable matrix with column stride 1. Disjoint blocks can be sent to different threads.
pub struct MatrixMut<'a> {
    start: *mut f32,
    shape: [usize; 2],
    stride: usize,
    _borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: a view has exclusive access to its elements, like the `&mut` that it was created from.
unsafe impl Send for MatrixMut<'_> {}

impl<'a> MatrixMut<'a> {
    #[inline]
    pub(crate) fn strided(values: &'a mut [f32], shape: [usize; 2], stride: usize) -> Self {
        assert!(shape[1] <= stride, "row stride is less than the column count");
        check_extent(values.len(), shape, [stride, 1]);
        Self { start: values.as_mut_ptr(), shape, stride, _borrow: PhantomData }
    }

    /// Views `values` as a contiguous row-major matrix.
    #[inline]
    pub fn dense(values: &'a mut [f32], shape: [usize; 2]) -> Self {
        Self::strided(values, shape, shape[1])
    }

    /// The row count and the column count.
    #[inline(always)]
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    #[inline(always)]
    pub(crate) fn stride(&self) -> usize {
        self.stride
    }

    #[inline(always)]
    pub(crate) fn as_mut_ptr(&mut self) -> *mut f32 {
        self.start
    }

    #[inline(always)]
    pub(crate) fn block(&mut self, rows: Range<usize>, columns: Range<usize>) -> MatrixMut<'_> {
        // SAFETY: the block borrows `self` for as long as it lives.
        unsafe { self.alias_block(rows, columns) }
    }

    #[inline(always)]
    pub(crate) fn rows(&mut self, rows: Range<usize>) -> MatrixMut<'_> {
        self.block(rows, 0..self.shape[1])
    }

    #[inline(always)]
    pub(crate) fn row(&mut self, row: usize) -> &mut [f32] {
        // SAFETY: `rows` has bounds-checked `row`.
        unsafe { std::slice::from_raw_parts_mut(self.rows(row..row + 1).start, self.shape[1]) }
    }

    /// Splits the matrix into blocks of at most `size`, in row-major order, each with its offset.
    pub fn into_blocks(self, size: [usize; 2]) -> impl Iterator<Item = ([usize; 2], Self)> {
        let [rows, columns] = self.shape;
        let blocks_per_row = columns.div_ceil(size[1]);
        (0..rows.div_ceil(size[0]) * blocks_per_row).map(move |index| {
            let [row, column] =
                [index / blocks_per_row * size[0], index % blocks_per_row * size[1]];
            let ends = [rows.min(row + size[0]), columns.min(column + size[1])];
            // SAFETY: the blocks are disjoint, and `self` is consumed.
            ([row, column], unsafe { self.alias_block(row..ends[0], column..ends[1]) })
        })
    }

    /// # Safety
    /// The block's elements must not be accessed through another view during its lifetime.
    #[inline(always)]
    unsafe fn alias_block(&self, rows: Range<usize>, columns: Range<usize>) -> Self {
        check_block(self.shape, &rows, &columns);
        let start = self.start.wrapping_add(rows.start * self.stride + columns.start);
        Self {
            start,
            shape: [rows.len(), columns.len()],
            stride: self.stride,
            _borrow: PhantomData,
        }
    }
}
