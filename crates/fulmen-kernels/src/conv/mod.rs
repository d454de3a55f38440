//! Convolution with stride 1 of contiguous `[batch, channels, height, width]` tensors.
//!
//! Each thread processes a group of images, which stay in its cache in HWC layout (see
//! [`pooling`](crate::pooling)). ReLU and max pooling can be fused before the output is written.

mod im2col;
mod transforms;
mod winograd;

use crate::bfloat16::round_to_bf16;
use crate::elementwise::{add_rows_to, add_to};
use crate::matrix::Matrix;
use crate::parallel::{ThreadPool, chunk_optional};
use crate::pooling::{Window, pixels_to_planes, planes_to_pixels, pool_pixels, unpool_pixels};
use crate::simd::{Scratch, round_to_lanes};
use im2col::Im2col;
use winograd::Winograd;

/// The shape of a convolution and its fused operations.
#[derive(Clone, Copy)]
pub struct Conv {
    /// The number of images.
    pub batch: usize,
    /// The number of input channels.
    pub channels: usize,
    /// The number of output channels.
    pub filters: usize,
    /// The convolution window.
    pub window: Window,
    /// The window of a fused ReLU and max pooling, if any.
    pub pool: Option<Window>,
    /// Whether values and gradients between the convolution and the pooling are rounded to
    /// bfloat16.
    pub rounds_to_bf16: bool,
}

/// A convolution algorithm. Inputs are CHW. Outputs are HWC, with one extra pixel of padding.
trait Algorithm: Sync {
    /// The number of images per call.
    fn group_size(&self) -> usize;
    /// The lengths of the scratch buffers that each thread needs.
    fn scratch_lengths(&self) -> [usize; 4];
    fn forward(&self, x: &[f32], bias: &[f32], output: &mut [f32], scratch: &mut [Scratch; 4]);
    /// The length of the weight gradient in the algorithm's internal layout.
    fn gradient_length(&self) -> usize;
    /// Adds to `sums` and writes `grad_x`.
    fn backward(
        &self,
        x: &[f32],
        grad: &[f32],
        sums: Option<&mut [f32]>,
        grad_x: Option<&mut [f32]>,
        scratch: &mut [Scratch; 4],
    );
    fn write_weight_gradient(&self, sums: &[f32], grad_weight: &mut [f32]);
}

impl Conv {
    /// Whether one of the algorithms supports this shape and is faster than libtorch on it.
    pub fn is_faster_than_libtorch(&self, threads: &dyn ThreadPool) -> bool {
        // Work is partitioned by image, so each thread needs at least one.
        let uses_all_threads =
            self.batch >= threads.count_workers(self.batch * self.cycles_per_image() / 16);
        uses_all_threads
            && self.window.stride == [1, 1]
            && self.filters >= 8
            && (Winograd::supports_shape(self, threads) || Im2col::supports_shape(self))
    }

    /// The height and width of the result.
    pub fn output(&self) -> [usize; 2] {
        self.pool.unwrap_or(self.window).output()
    }

    /// The required length of the `argmax` buffer.
    pub fn argmax_length(&self) -> usize {
        self.batch * self.output_area() * round_to_lanes(self.filters)
    }

    fn output_area(&self) -> usize {
        self.output().iter().product()
    }

    fn taps(&self) -> usize {
        self.channels * self.window.kernel[0] * self.window.kernel[1]
    }

    fn cycles_per_image(&self) -> usize {
        self.window.output_area() * self.filters * (self.taps() / 16 + 1)
    }

    fn create_algorithm(
        &self,
        threads: &dyn ThreadPool,
        weight: &[f32],
        needs_transposed: bool,
    ) -> Box<dyn Algorithm> {
        let weight = Matrix::dense(weight, [self.filters, self.taps()]);
        if Winograd::supports_shape(self, threads) {
            Box::new(Winograd::new(self, weight, needs_transposed))
        } else {
            Box::new(Im2col::new(self, weight))
        }
    }

    fn compute_lengths(&self, threads: &dyn ThreadPool) -> Lengths {
        let stride = round_to_lanes(self.filters);
        Lengths {
            stride,
            input: self.channels * self.window.input_area(),
            output: self.filters * self.output_area(),
            pixels: stride * self.window.output_area(),
            pooled: stride * self.output_area(),
            chunk_size: threads.compute_chunk_size(self.batch, self.cycles_per_image()),
        }
    }

    /// Writes the result to `y`, and the pooling indices that the backward pass needs to `argmax`.
    pub fn forward(
        &self,
        threads: &dyn ThreadPool,
        x: &[f32],
        weight: &[f32],
        bias: Option<&[f32]>,
        y: &mut [f32],
        argmax: Option<&mut [f32]>,
    ) {
        let Lengths { stride, input, output, pixels, pooled, chunk_size } =
            self.compute_lengths(threads);
        let algorithm = self.create_algorithm(threads, weight, false);
        let group_size = algorithm.group_size();
        let mut padded_bias = Scratch::zeros(stride);
        bias.inspect(|bias| padded_bias[..self.filters].copy_from_slice(bias));
        let parts = x.chunks(chunk_size * input).zip(y.chunks_mut(chunk_size * output));
        threads.for_each(
            parts.zip(chunk_optional(argmax, chunk_size * pooled)),
            |((x, y), argmax)| {
                let mut scratch = algorithm.scratch_lengths().map(Scratch::zeros);
                let mut images = Scratch::zeros(group_size * pixels + stride);
                let [mut maxima, mut discarded] =
                    [self.pool.map_or(0, |_| pooled); 2].map(Scratch::zeros);
                let mut results = y.chunks_mut(output).zip(chunk_optional(argmax, pooled));
                for x in x.chunks(group_size * input) {
                    algorithm.forward(x, &padded_bias, &mut images, &mut scratch);
                    self.rounds_to_bf16.then(|| round_to_bf16(&mut images));
                    for (mut image, (y, argmax)) in
                        images.chunks(pixels).take(x.len() / input).zip(&mut results)
                    {
                        if let Some(pool) = &self.pool {
                            pool_pixels(
                                pool,
                                true,
                                stride,
                                image,
                                &mut maxima,
                                argmax.unwrap_or(&mut discarded),
                            );
                            image = &maxima;
                        }
                        pixels_to_planes(image, stride, y, self.filters);
                    }
                }
            },
        );
    }

    /// Writes the input, weight and bias gradients to the entries of `grads` that are `Some`.
    pub fn backward(
        &self,
        threads: &dyn ThreadPool,
        x: &[f32],
        weight: &[f32],
        grad: &[f32],
        argmax: &[f32],
        grads: [Option<&mut [f32]>; 3],
    ) {
        let [grad_x, grad_weight, grad_bias] = grads;
        let Lengths { stride, input, output, pixels, pooled, chunk_size } =
            self.compute_lengths(threads);
        let algorithm = self.create_algorithm(threads, weight, grad_x.is_some());
        let (group_size, area) = (algorithm.group_size(), self.window.output_area());
        let mut sums: Vec<[Scratch; 2]> =
            x.chunks(chunk_size * input).map(|_| Default::default()).collect();
        let parts = x.chunks(chunk_size * input).zip(chunk_optional(grad_x, chunk_size * input));
        threads.for_each(parts.zip(&mut sums).enumerate(), |(part, ((x, grad_x), sums))| {
            *sums = [grad_weight.as_ref().map_or(0, |_| algorithm.gradient_length()), stride]
                .map(Scratch::zeros);
            let [weight_sums, bias_sums] = sums;
            let mut scratch = algorithm.scratch_lengths().map(Scratch::zeros);
            let mut images = Scratch::zeros(group_size * pixels + stride);
            let mut maxima = Scratch::zeros(self.pool.map_or(0, |_| pooled));
            let mut indices = part * chunk_size..;
            for (x, grad_x) in
                x.chunks(group_size * input).zip(chunk_optional(grad_x, group_size * input))
            {
                for (image, index) in
                    images.chunks_mut(pixels).take(x.len() / input).zip(&mut indices)
                {
                    let grad = &grad[index * output..][..output];
                    if let Some(pool) = &self.pool {
                        planes_to_pixels(grad, self.filters, &mut maxima, stride);
                        unpool_pixels(pool, stride, &maxima, &argmax[index * pooled..], image);
                        // Only overlapping windows sum several gradients, which then need rounding.
                        let overlaps = (0..2).any(|i| pool.stride[i] < pool.kernel[i]);
                        (self.rounds_to_bf16 && overlaps).then(|| round_to_bf16(image));
                    } else {
                        planes_to_pixels(grad, self.filters, image, stride);
                    }
                    if grad_bias.is_some() {
                        add_rows_to(bias_sums, Matrix::dense(image, [area, stride]));
                    }
                }
                let weight_sums = grad_weight.as_ref().map(|_| &mut weight_sums[..]);
                algorithm.backward(x, &images, weight_sums, grad_x, &mut scratch);
            }
        });
        let totals = sums.into_iter().reduce(|mut totals, part| {
            totals.iter_mut().zip(&part).for_each(|(total, terms)| add_to(total, terms));
            totals
        });
        let [weight_sums, bias_sums] = totals.unwrap_or_default();
        if let Some(grad_weight) = grad_weight {
            algorithm.write_weight_gradient(&weight_sums, grad_weight);
        }
        if let Some(grad_bias) = grad_bias {
            grad_bias.copy_from_slice(&bias_sums[..self.filters]);
        }
    }
}

/// Buffer lengths in floats, per image unless stated otherwise.
struct Lengths {
    /// The number of floats per output pixel.
    stride: usize,
    input: usize,
    output: usize,
    /// The HWC output before pooling; `pooled` is its length after pooling.
    pixels: usize,
    pooled: usize,
    /// The number of images per thread.
    chunk_size: usize,
}
