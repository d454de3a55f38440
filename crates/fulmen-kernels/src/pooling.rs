//! Max pooling, vectorized over channels. It operates on pixels (HWC layout, padded to whole
//! vectors), and converts from and to the planes (CHW layout) that tensors store.

use crate::matrix::{Matrix, MatrixMut};
use crate::parallel::{ThreadPool, chunk_optional};
use crate::simd::{Scratch, Span, Vector, round_to_lanes, vectorized};
use crate::transpose::copy_matrix;

/// The geometry of a sliding window. Each pair is `[height, width]`.
#[derive(Clone, Copy)]
pub struct Window {
    /// The input size.
    pub input: [usize; 2],
    /// The window size.
    pub kernel: [usize; 2],
    /// The step between windows.
    pub stride: [usize; 2],
    /// The padding on each side.
    pub padding: [usize; 2],
}

impl Window {
    /// The output size.
    #[inline]
    pub fn output(&self) -> [usize; 2] {
        [0, 1].map(|i| (self.input[i] + 2 * self.padding[i] - self.kernel[i]) / self.stride[i] + 1)
    }

    pub(crate) fn input_area(&self) -> usize {
        self.input[0] * self.input[1]
    }

    pub(crate) fn output_area(&self) -> usize {
        self.output().iter().product()
    }

    /// The input rows (axis 0) or columns (axis 1) in the window of output index `position`.
    #[inline(always)]
    fn input_range(&self, axis: usize, position: usize) -> std::ops::Range<usize> {
        let (start, padding) = (position * self.stride[axis], self.padding[axis]);
        start.saturating_sub(padding)..(start + self.kernel[axis] - padding).min(self.input[axis])
    }
}

pub(crate) fn planes_to_pixels(planes: &[f32], channels: usize, pixels: &mut [f32], stride: usize) {
    let area = planes.len() / channels;
    let planes = Matrix::dense(planes, [channels, area]);
    copy_matrix(planes.transposed(), MatrixMut::strided(pixels, [area, channels], stride));
}

pub(crate) fn pixels_to_planes(pixels: &[f32], stride: usize, planes: &mut [f32], channels: usize) {
    let area = planes.len() / channels;
    let pixels = Matrix::strided(pixels, [area, channels], [stride, 1]);
    copy_matrix(pixels.transposed(), MatrixMut::dense(planes, [channels, area]));
}

/// Runs `$body` for each output position and each vector of channels. The common 2×2 window has a
/// separate branch, which the compiler unrolls.
macro_rules! for_windows {
    (($position:ident, $rows:ident, $columns:ident, $span:ident) in ($simd:ident, $window:ident, $stride:ident) $body:block) => {
        let [height, width] = $window.output();
        let two_by_two = $window.kernel == [2, 2] && $window.padding == [0, 0];
        for (y, x) in (0..height).flat_map(|y| (0..width).map(move |x| (y, x))) {
            let ($position, $rows, $columns) =
                (y * width + x, $window.input_range(0, y), $window.input_range(1, x));
            if two_by_two {
                let $rows = [$rows.start, $rows.start + 1];
                let $columns = [$columns.start, $columns.start + 1];
                for first in 0..$stride / S::F32_LANES {
                    let $span = Span::new($simd, first * S::F32_LANES, S::F32_LANES);
                    let ($rows, $columns) = ($rows.into_iter(), $columns.into_iter());
                    $body
                }
            } else {
                for first in 0..$stride / S::F32_LANES {
                    let $span = Span::new($simd, first * S::F32_LANES, S::F32_LANES);
                    let ($rows, $columns) = ($rows.clone(), $columns.clone());
                    $body
                }
            }
        }
    };
}

vectorized! {
    /// Writes each window's maximum to `output` and its index within the window to `argmax`. With
    /// `relu`, a non-positive maximum becomes 0 and its index -1.
    pub(crate) fn pool_pixels(
        simd; window: &Window, relu: bool, stride: usize, input: &[f32], output: &mut [f32], argmax: &mut [f32]
    ) {
        let (zero, pitch) = (Vector::splat(simd, 0.0), window.input[1]);
        let (lowest, first) = if relu { (zero, zero.splat_like(-1.0)) } else { (zero.splat_like(f32::NEG_INFINITY), zero) };
        for_windows!((position, rows, columns, span) in (simd, window, stride) {
            let (mut maximum, mut max_index, mut index) = (lowest, first, zero);
            for y in rows {
                for x in columns.clone() {
                    let value = span.load(&input[(y * pitch + x) * stride..][..stride]);
                    let is_new_max = value.is_greater_or_nan(maximum);
                    maximum = is_new_max.select(value, maximum);
                    max_index = is_new_max.select(index, max_index);
                    index = index + 1.0;
                }
            }
            span.store(&mut output[position * stride..][..stride], maximum);
            span.store(&mut argmax[position * stride..][..stride], max_index);
        });
    }
}

vectorized! {
    /// Scatters each window's gradient to its argmax. Pixels outside all windows are not written.
    pub(crate) fn unpool_pixels(
        simd; window: &Window, stride: usize, grad: &[f32], argmax: &[f32], grad_input: &mut [f32]
    ) {
        let (zero, pitch) = (Vector::splat(simd, 0.0), window.input[1]);
        let overlap = window.kernel[0] > window.stride[0] || window.kernel[1] > window.stride[1];
        if overlap {
            grad_input[..window.input_area() * stride].fill(0.0);
        }
        for_windows!((position, rows, columns, span) in (simd, window, stride) {
            let grad = span.load(&grad[position * stride..][..stride]);
            let (max_index, mut index) = (span.load(&argmax[position * stride..][..stride]), zero);
            for y in rows {
                for x in columns.clone() {
                    let pixel = &mut grad_input[(y * pitch + x) * stride..][..stride];
                    let term = max_index.equal(index).select(grad, zero);
                    span.store(pixel, if overlap { span.load(pixel) + term } else { term });
                    index = index + 1.0;
                }
            }
        });
    }
}

/// Max pooling of a stack of planes, processed in groups of 16.
pub struct MaxPool {
    /// The pooling window.
    pub window: Window,
    /// The batch size times the channel count.
    pub planes: usize,
}

impl MaxPool {
    const GROUP_SIZE: usize = 16;

    /// The required length of the `argmax` buffer.
    pub fn argmax_length(&self) -> usize {
        self.planes.next_multiple_of(Self::GROUP_SIZE) * self.window.output_area()
    }

    /// Returns the input and output lengths of a group, and the number of groups per thread.
    fn compute_sizes(&self, threads: &dyn ThreadPool) -> (usize, usize, usize) {
        let [input, output] =
            [self.window.input_area(), self.window.output_area()].map(|a| a * Self::GROUP_SIZE);
        (input, output, threads.compute_chunk_size(self.planes.div_ceil(Self::GROUP_SIZE), input))
    }

    /// Pools `x` into `y`. `argmax` receives the indices that [`backward`](Self::backward) needs.
    pub fn forward(
        &self,
        threads: &dyn ThreadPool,
        x: &[f32],
        y: &mut [f32],
        argmax: Option<&mut [f32]>,
    ) {
        let ((input, output, chunk_size), stride) =
            (self.compute_sizes(threads), round_to_lanes(Self::GROUP_SIZE));
        let parts = x.chunks(chunk_size * input).zip(y.chunks_mut(chunk_size * output));
        threads.for_each(
            parts.zip(chunk_optional(argmax, chunk_size * output)),
            |((x, y), argmax)| {
                let [mut pixels, mut pooled, mut discarded] =
                    [input, output, output].map(Scratch::zeros);
                let groups = x.chunks(input).zip(y.chunks_mut(output));
                for ((x, y), argmax) in groups.zip(chunk_optional(argmax, output)) {
                    let planes = x.len() / self.window.input_area();
                    planes_to_pixels(x, planes, &mut pixels, stride);
                    let argmax = argmax.unwrap_or(&mut discarded);
                    pool_pixels(&self.window, false, stride, &pixels, &mut pooled, argmax);
                    pixels_to_planes(&pooled, stride, y, planes);
                }
            },
        );
    }

    /// Writes the input's gradient to `grad_x`.
    pub fn backward(
        &self,
        threads: &dyn ThreadPool,
        grad: &[f32],
        argmax: &[f32],
        grad_x: &mut [f32],
    ) {
        let ((input, output, chunk_size), stride) =
            (self.compute_sizes(threads), round_to_lanes(Self::GROUP_SIZE));
        let parts = grad.chunks(chunk_size * output).zip(argmax.chunks(chunk_size * output));
        threads.for_each(
            parts.zip(grad_x.chunks_mut(chunk_size * input)),
            |((grad, argmax), grad_x)| {
                let [mut pixels, mut pooled] = [input, output].map(Scratch::zeros);
                let groups = grad.chunks(output).zip(argmax.chunks(output));
                for ((grad, argmax), grad_x) in groups.zip(grad_x.chunks_mut(input)) {
                    let planes = grad_x.len() / self.window.input_area();
                    planes_to_pixels(grad, planes, &mut pooled, stride);
                    unpool_pixels(&self.window, stride, &pooled, argmax, &mut pixels);
                    pixels_to_planes(&pixels, stride, grad_x, planes);
                }
            },
        );
    }
}
