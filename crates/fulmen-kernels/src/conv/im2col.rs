//! Convolution as im2col and GEMM, for input layers. Their channel count is too small for
//! libtorch's kernels, which vectorize over channels.

use super::{Algorithm, Conv};
use crate::elementwise::add_to;
use crate::gemm::{Addend, multiply};
use crate::matrix::{Matrix, MatrixMut};
use crate::parallel::split_evenly;
use crate::simd::{Scratch, round_to_lanes};
use crate::transpose::copy_matrix;
use std::ops::Range;

/// The approximate number of output pixels per GEMM.
const PIXELS_PER_GEMM: usize = 400;

pub struct Im2col {
    conv: Conv,
    /// The transposed weight: one row per tap and one column per filter.
    weight: Scratch,
    stride: usize,
    /// The height and width of a plane with its padding.
    padded_size: [usize; 2],
    /// The number of output rows per GEMM.
    band_height: usize,
}

impl Im2col {
    pub fn supports_shape(conv: &Conv) -> bool {
        conv.taps() <= 36
    }

    pub fn new(conv: &Conv, weight: Matrix) -> Self {
        let (taps, stride, window) = (conv.taps(), round_to_lanes(conv.filters), conv.window);
        let mut transposed = Scratch::zeros(taps * stride);
        copy_matrix(
            weight.transposed(),
            MatrixMut::strided(&mut transposed, [taps, conv.filters], stride),
        );
        let padded_size = [0, 1].map(|i| window.input[i] + 2 * window.padding[i]);
        let [height, width] = window.output();
        Self {
            conv: *conv,
            weight: transposed,
            stride,
            padded_size,
            band_height: (PIXELS_PER_GEMM / width).clamp(1, height),
        }
    }

    /// The offset of each plane's first unpadded element in the padded image.
    fn plane_offsets(&self) -> impl Iterator<Item = usize> + use<> {
        let ([height, width], [top, left]) = (self.padded_size, self.conv.window.padding);
        (0..self.conv.channels).map(move |channel| (channel * height + top) * width + left)
    }

    fn pad_image(&self, x: &[f32], padded_image: &mut [f32]) {
        let size = self.conv.window.input;
        for (plane, start) in x.chunks(size[0] * size[1]).zip(self.plane_offsets()) {
            copy_matrix(
                Matrix::dense(plane, size),
                MatrixMut::strided(&mut padded_image[start..], size, self.padded_size[1]),
            );
        }
    }

    /// Each tap's offset in the padded image, for the first pixel of output row `row`.
    fn tap_offsets(&self, row: usize) -> impl Iterator<Item = usize> + use<> {
        let ([height, width], kernel) = (self.padded_size, self.conv.window.kernel);
        let lines = (0..self.conv.channels)
            .flat_map(move |channel| (0..kernel[0]).map(move |y| channel * height + row + y));
        lines.flat_map(move |line| line * width..line * width + kernel[1])
    }

    /// im2col: returns one row per tap and one column per pixel of the output `rows`.
    fn gather_patches<'a>(
        &self,
        padded_image: &[f32],
        rows: &Range<usize>,
        patches: &'a mut [f32],
    ) -> Matrix<'a> {
        let (size, strides) =
            ([rows.len(), self.conv.window.output()[1]], [self.padded_size[1], 1]);
        for (start, row) in self.tap_offsets(rows.start).zip(patches.chunks_mut(size[0] * size[1]))
        {
            copy_matrix(
                Matrix::strided(&padded_image[start..], size, strides),
                MatrixMut::dense(row, size),
            );
        }
        Matrix::dense(patches, [self.conv.taps(), size[0] * size[1]])
    }

    /// col2im, the transpose of [`Self::gather_patches`]: adds each patch to its source pixels.
    fn scatter_patches(&self, patches: &[f32], rows: &Range<usize>, padded_image: &mut [f32]) {
        let width = self.conv.window.output()[1];
        for (start, tap) in self.tap_offsets(rows.start).zip(patches.chunks(rows.len() * width)) {
            let lines = padded_image[start..].chunks_mut(self.padded_size[1]);
            for (line, terms) in lines.zip(tap.chunks(width)) {
                add_to(&mut line[..width], terms);
            }
        }
    }

    fn weight(&self) -> Matrix<'_> {
        Matrix::dense(&self.weight, [self.conv.taps(), self.stride])
    }
}

impl Algorithm for Im2col {
    fn group_size(&self) -> usize {
        1
    }

    fn scratch_lengths(&self) -> [usize; 4] {
        let padded_image = self.conv.channels * self.padded_size[0] * self.padded_size[1];
        [
            padded_image,
            padded_image,
            self.conv.taps() * self.band_height * self.conv.window.output()[1],
            0,
        ]
    }

    fn forward(&self, x: &[f32], bias: &[f32], output: &mut [f32], scratch: &mut [Scratch; 4]) {
        let ([padded_image, _, patches, _], [height, width]) = (scratch, self.conv.window.output());
        self.pad_image(x, padded_image);
        let mut output = MatrixMut::dense(output, [height * width, self.stride]);
        for rows in split_evenly(height, self.band_height) {
            let patches = self.gather_patches(padded_image, &rows, patches).transposed();
            let output = output.rows(rows.start * width..rows.end * width);
            multiply(patches, self.weight(), Addend::Bias(bias), output);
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
        let ([padded_image, grad_padded, patches, _], [height, width]) =
            (scratch, self.conv.window.output());
        self.pad_image(x, padded_image);
        grad_padded.fill(0.0);
        for rows in split_evenly(height, self.band_height) {
            let grad = Matrix::dense(
                &grad[rows.start * width * self.stride..],
                [rows.len() * width, self.stride],
            );
            if let Some(sums) = &mut sums {
                let sums = MatrixMut::dense(sums, self.weight().shape());
                multiply(
                    self.gather_patches(padded_image, &rows, patches),
                    grad,
                    Addend::Output,
                    sums,
                );
            }
            if grad_x.is_some() {
                let grad_patches =
                    MatrixMut::dense(patches, [self.conv.taps(), rows.len() * width]);
                multiply(self.weight(), grad.transposed(), Addend::Zero, grad_patches);
                self.scatter_patches(patches, &rows, grad_padded);
            }
        }
        let size = self.conv.window.input;
        let planes = grad_x.into_iter().flat_map(|grad_x| grad_x.chunks_mut(size[0] * size[1]));
        for (plane, start) in planes.zip(self.plane_offsets()) {
            let interior = Matrix::strided(&grad_padded[start..], size, [self.padded_size[1], 1]);
            copy_matrix(interior, MatrixMut::dense(plane, size));
        }
    }

    fn write_weight_gradient(&self, sums: &[f32], grad_weight: &mut [f32]) {
        let size = [self.conv.filters, self.conv.taps()];
        copy_matrix(
            Matrix::strided(sums, size, [1, self.stride]),
            MatrixMut::dense(grad_weight, size),
        );
    }
}
