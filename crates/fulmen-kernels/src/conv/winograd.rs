//! 3×3 convolution by Winograd's F(2×2, 3×3), after Lavin and Gray: 16 multiplications for a tile
//! of 2×2 outputs instead of 36. Its transforms only add and halve, so it keeps the precision of
//! the direct sum, which larger tiles do not.
//!
//! Inputs and filters are transformed into 16 *points*. At each point a GEMM sums over the
//! channels, and the results are transformed back. The backward pass is the transpose of these
//! steps.

use super::transforms::{POINTS, Transform, transform_to_pixels, transform_to_points};
use super::{Algorithm, Conv};
use crate::gemm::{Addend, multiply};
use crate::matrix::{Matrix, MatrixMut};
use crate::parallel::{ThreadPool, split_evenly};
use crate::pooling::{pixels_to_planes, planes_to_pixels};
use crate::simd::{CACHE_LINE, Scratch, round_to_lanes};
use crate::transpose::copy_matrix;

/// The maximum number of tiles per transform call.
const MAX_TILES: usize = 60;

pub struct Winograd {
    conv: Conv,
    group_size: usize,
    /// The number of floats per input pixel and per output pixel.
    strides: [usize; 2],
    /// The pixel indices of each tile in a group. Out-of-image positions map to the extra last
    /// pixel.
    inputs: Vec<[u32; 16]>,
    outputs: Vec<[u32; 4]>,
    /// For each point, a matrix with a row for each channel and a column for each filter.
    weight: Scratch,
    transposed: Scratch,
}

fn count_tiles(conv: &Conv) -> usize {
    conv.window.output().iter().map(|size| size.div_ceil(2)).product()
}

/// The stride between points. One cache line of padding avoids cache set conflicts.
fn point_stride(rows: usize, stride: usize) -> usize {
    rows * stride + CACHE_LINE
}

impl Winograd {
    pub fn supports_shape(conv: &Conv, threads: &dyn ThreadPool) -> bool {
        let (window, tiles) = (conv.window, count_tiles(conv));
        // Each thread reads all the transformed filters for each chunk, and sums its own gradient.
        let min_tiles = if conv.channels * conv.filters <= 256 * 256 { 96 } else { 256 };
        let amortizes_filters = conv.channels * conv.filters <= 512 * 512
            && conv.compute_lengths(threads).chunk_size * tiles >= min_tiles;
        let fits_u32 = window.input_area().max(window.output_area()) < 1 << 24;
        window.kernel == [3, 3] && conv.channels >= 8 && amortizes_filters && fits_u32
    }

    pub fn new(conv: &Conv, weight: Matrix, needs_transposed: bool) -> Self {
        let (channels, window) = (conv.channels, conv.window);
        let group_size = (MAX_TILES / count_tiles(conv)).max(1);
        let strides @ [input_stride, output_stride] =
            [round_to_lanes(channels), round_to_lanes(conv.filters)];
        let mut taps = Scratch::zeros(conv.taps() * output_stride);
        copy_matrix(
            weight.transposed(),
            MatrixMut::strided(&mut taps, [conv.taps(), conv.filters], output_stride),
        );
        let mut weight = Scratch::zeros(POINTS * point_stride(channels, output_stride));
        transform_to_points(
            Transform::Filters(&index_filter_taps(channels)),
            &taps,
            output_stride,
            &mut weight,
        );
        let length = if needs_transposed { point_stride(conv.filters, input_stride) } else { 0 };
        let mut transposed = Scratch::zeros(POINTS * length);
        for point in 0..if needs_transposed { POINTS } else { 0 } {
            let from =
                view_point(&weight, point, [channels, conv.filters], output_stride).transposed();
            copy_matrix(from, view_point_mut(&mut transposed, point, from.shape(), input_stride));
        }
        let inputs = index_tile_pixels(conv, group_size, window.input, window.padding);
        let outputs = index_tile_pixels(conv, group_size, window.output(), [0, 0]);
        Self { conv: *conv, group_size, strides, inputs, outputs, weight, transposed }
    }

    /// The length of one image in CHW and in HWC layout.
    fn image_lengths(&self) -> [usize; 2] {
        [self.conv.channels, self.strides[0]].map(|n| n * self.conv.window.input_area())
    }

    fn load_images(&self, x: &[f32], pixels: &mut [f32]) {
        let [planes, length] = self.image_lengths();
        for (x, pixels) in x.chunks(planes).zip(pixels.chunks_mut(length)) {
            planes_to_pixels(x, self.conv.channels, pixels, self.strides[0]);
        }
    }

    fn split_tiles(&self, x: &[f32]) -> impl Iterator<Item = std::ops::Range<usize>> + use<> {
        split_evenly(x.len() / self.image_lengths()[0] * count_tiles(&self.conv), MAX_TILES)
    }
}

impl Algorithm for Winograd {
    fn group_size(&self) -> usize {
        self.group_size
    }

    fn scratch_lengths(&self) -> [usize; 4] {
        let pixels = self.group_size * self.image_lengths()[1] + self.strides[0];
        let [input_stride, output_stride] = self
            .strides
            .map(|stride| POINTS * point_stride(MAX_TILES.min(self.inputs.len()), stride));
        [pixels, if self.transposed.is_empty() { 0 } else { pixels }, input_stride, output_stride]
    }

    fn forward(&self, x: &[f32], bias: &[f32], output: &mut [f32], scratch: &mut [Scratch; 4]) {
        let ([pixels, _, inputs, outputs], [input_stride, output_stride]) = (scratch, self.strides);
        let channels = self.conv.channels;
        self.load_images(x, pixels);
        for tiles in self.split_tiles(x) {
            transform_to_points(
                Transform::Inputs(&self.inputs[tiles.clone()]),
                pixels,
                input_stride,
                inputs,
            );
            for point in 0..POINTS {
                // Point (1, 1) contributes to all four outputs with coefficient 1, so it carries
                // the bias.
                let addend = if point == 5 { Addend::Bias(bias) } else { Addend::Zero };
                let left = view_point(inputs, point, [tiles.len(), channels], input_stride);
                let right =
                    view_point(&self.weight, point, [channels, output_stride], output_stride);
                multiply(
                    left,
                    right,
                    addend,
                    view_point_mut(outputs, point, [tiles.len(), output_stride], output_stride),
                );
            }
            transform_to_pixels(
                Transform::Outputs(&self.outputs[tiles]),
                outputs,
                output_stride,
                output,
            );
        }
    }

    fn gradient_length(&self) -> usize {
        self.weight.len()
    }

    fn backward(
        &self,
        x: &[f32],
        grad: &[f32],
        mut sums: Option<&mut [f32]>,
        grad_x: Option<&mut [f32]>,
        scratch: &mut [Scratch; 4],
    ) {
        let ([pixels, grad_pixels, inputs, outputs], [input_stride, output_stride]) =
            (scratch, self.strides);
        let Conv { channels, filters, .. } = self.conv;
        self.load_images(x, pixels);
        grad_pixels.fill(0.0);
        for tiles in self.split_tiles(x) {
            let count = tiles.len();
            transform_to_points(
                Transform::Outputs(&self.outputs[tiles.clone()]),
                grad,
                output_stride,
                outputs,
            );
            if sums.is_some() {
                transform_to_points(
                    Transform::Inputs(&self.inputs[tiles.clone()]),
                    pixels,
                    input_stride,
                    inputs,
                );
            }
            for point in 0..POINTS {
                let grad = view_point(outputs, point, [count, output_stride], output_stride);
                if let Some(sums) = &mut sums {
                    let inputs =
                        view_point(inputs, point, [count, channels], input_stride).transposed();
                    multiply(
                        inputs,
                        grad,
                        Addend::Output,
                        view_point_mut(sums, point, [channels, output_stride], output_stride),
                    );
                }
                if grad_x.is_some() {
                    let weight =
                        view_point(&self.transposed, point, [filters, input_stride], input_stride);
                    let grad_inputs =
                        view_point_mut(inputs, point, [count, input_stride], input_stride);
                    multiply(grad.columns(0..filters), weight, Addend::Zero, grad_inputs);
                }
            }
            if grad_x.is_some() {
                transform_to_pixels(
                    Transform::Inputs(&self.inputs[tiles]),
                    inputs,
                    input_stride,
                    grad_pixels,
                );
            }
        }
        let [planes, length] = self.image_lengths();
        let images = grad_x.into_iter().flat_map(|grad_x| grad_x.chunks_mut(planes));
        for (grad_x, pixels) in images.zip(grad_pixels.chunks(length)) {
            pixels_to_planes(pixels, input_stride, grad_x, channels);
        }
    }

    fn write_weight_gradient(&self, sums: &[f32], grad_weight: &mut [f32]) {
        let (size, output_stride) = ([self.conv.filters, self.conv.taps()], self.strides[1]);
        let mut taps = Scratch::zeros(size[1] * output_stride);
        transform_to_pixels(
            Transform::Filters(&index_filter_taps(self.conv.channels)),
            sums,
            output_stride,
            &mut taps,
        );
        copy_matrix(
            Matrix::strided(&taps, size, [1, output_stride]),
            MatrixMut::dense(grad_weight, size),
        );
    }
}

fn view_point(points: &[f32], point: usize, shape: [usize; 2], stride: usize) -> Matrix<'_> {
    Matrix::strided(&points[point * (points.len() / POINTS)..], shape, [stride, 1])
}

fn view_point_mut(
    points: &mut [f32],
    point: usize,
    shape: [usize; 2],
    stride: usize,
) -> MatrixMut<'_> {
    let start = point * (points.len() / POINTS);
    MatrixMut::strided(&mut points[start..], shape, stride)
}

/// The `N` pixel indices of each tile, in images of `size` that are offset by `padding`.
fn index_tile_pixels<const N: usize>(
    conv: &Conv,
    group_size: usize,
    size: [usize; 2],
    padding: [usize; 2],
) -> Vec<[u32; N]> {
    let ([tile_rows, tile_columns], side) =
        (conv.window.output().map(|n| n.div_ceil(2)), N.isqrt());
    let pixels = |tile: usize| {
        let (image, row, column) = (
            tile / (tile_rows * tile_columns),
            tile / tile_columns % tile_rows,
            tile % tile_columns,
        );
        std::array::from_fn(|i| {
            let y = (2 * row + i / side).wrapping_sub(padding[0]);
            let x = (2 * column + i % side).wrapping_sub(padding[1]);
            let in_bounds = y < size[0] && x < size[1];
            (if in_bounds {
                (image * size[0] + y) * size[1] + x
            } else {
                group_size * size[0] * size[1]
            }) as u32
        })
    };
    (0..group_size * tile_rows * tile_columns).map(pixels).collect()
}

/// The row indices of each channel's 9 taps.
fn index_filter_taps(channels: usize) -> Vec<[u32; 9]> {
    (0..channels as u32)
        .map(|channel| std::array::from_fn(|tap| 9 * channel + tap as u32))
        .collect()
}
