//! The convolutions other than `Conv2d`.

use tch::Tensor;

use crate::failure::OrPanic;
use crate::{Module, Param, forward, init};

/// A size in each of `N` dimensions: an array, or one integer for all dimensions.
pub trait Size<const N: usize> {
    /// The size in each dimension.
    fn each(self) -> [i64; N];
}

impl<const N: usize> Size<N> for i64 {
    fn each(self) -> [i64; N] {
        [self; N]
    }
}

impl<const N: usize> Size<N> for [i64; N] {
    fn each(self) -> [i64; N] {
        self
    }
}

/// Chained setters for fields that hold a size in each dimension.
macro_rules! size_setters {
    ($n:literal: $($(#[$doc:meta])* $field:ident),*) => {$(
        $(#[$doc])*
        pub fn $field(self, $field: impl Size<$n>) -> Self {
            Self { $field: $field.each(), ..self }
        }
    )*};
}
pub(super) use size_setters;

macro_rules! convolution {
    ($(#[$doc:meta])* $name:ident, $n:literal, transposed: $transposed:literal) => {
        $(#[$doc])*
        #[derive(Debug, Module)]
        #[module(tag = "conv")]
        pub struct $name {
            /// `[out_channels, in_channels / groups, kernel..]`; in a transposed convolution,
            /// `[in_channels, out_channels / groups, kernel..]`.
            pub weight: Param,
            /// `[out_channels]`.
            pub bias: Option<Param>,
            stride: [i64; $n],
            padding: [i64; $n],
            output_padding: [i64; $n],
            dilation: [i64; $n],
            groups: i64,
        }

        #[forward]
        impl $name {
            /// Creates the layer with a bias, stride 1 and no padding.
            pub fn new(in_channels: i64, out_channels: i64, kernel_size: impl Size<$n>) -> Self {
                Self::grouped(in_channels, out_channels, kernel_size, 1, true)
            }

            /// Creates the layer without a bias.
            pub fn no_bias(in_channels: i64, out_channels: i64, kernel: impl Size<$n>) -> Self {
                Self::grouped(in_channels, out_channels, kernel, 1, false)
            }

            /// Creates a grouped convolution.
            ///
            /// # Panics
            /// If `groups` does not divide both channel counts.
            pub fn grouped(
                in_channels: i64,
                out_channels: i64,
                kernel_size: impl Size<$n>,
                groups: i64,
                bias: bool,
            ) -> Self {
                let channels = [in_channels, out_channels];
                let (weight, bias) =
                    create_parameters(channels, &kernel_size.each(), groups, bias, $transposed);
                let (stride, padding) = ([1; $n], [0; $n]);
                Self { weight, bias, stride, padding, output_padding: padding, dilation: stride, groups }
            }

            /// Convolves `[batch, in_channels, ..]`.
            pub fn forward(&self, x: &Tensor) -> Tensor {
                let Self { weight, bias, stride, padding, output_padding, dilation, groups } = self;
                let (bias, extra) = (bias.as_deref(), *output_padding);
                x.f_convolution(weight, bias, *stride, *padding, *dilation, $transposed, extra, *groups)
                    .or_panic()
            }
        }

        impl $name {
            size_setters! { $n:
                /// Sets the stride.
                stride,
                /// Sets the zero padding on each side. A transposed convolution crops the output by
                /// this amount.
                padding,
                /// Sets the dilation.
                dilation
            }
        }
    };
}

macro_rules! transposed_convolution {
    ($(#[$doc:meta])* $name:ident, $n:literal) => {
        convolution!($(#[$doc])* $name, $n, transposed: true);

        impl $name {
            size_setters! { $n:
                /// Sets the size added to one side of the output, which resolves the ambiguity of a
                /// stride above 1.
                output_padding
            }
        }
    };
}

convolution! {
    /// A convolution over sequences, `[batch, channels, length]`.
    Conv1d, 1, transposed: false
}
convolution! {
    /// A convolution over volumes, `[batch, channels, depth, height, width]`.
    Conv3d, 3, transposed: false
}
transposed_convolution! {
    /// The transpose of [`Conv1d`].
    ConvTranspose1d, 1
}
transposed_convolution! {
    /// The transpose of [`Conv2d`](crate::Conv2d), for upsampling images.
    ///
    /// ```
    /// let up = fulmen_nn::ConvTranspose2d::new(8, 3, 4).stride(2).padding(1);
    /// let x = tch::Tensor::ones([1, 8, 16, 16], tch::kind::FLOAT_CPU);
    /// assert_eq!(up.forward(&x).size(), [1, 3, 32, 32]);
    /// ```
    ConvTranspose2d, 2
}
transposed_convolution! {
    /// The transpose of [`Conv3d`].
    ConvTranspose3d, 3
}

pub(super) fn create_parameters(
    [inputs, outputs]: [i64; 2],
    kernel: &[i64],
    groups: i64,
    bias: bool,
    transposed: bool,
) -> (Param, Option<Param>) {
    assert!(
        groups > 0 && inputs % groups == 0 && outputs % groups == 0,
        "`groups` ({groups}) must divide `in_channels` ({inputs}) and `out_channels` ({outputs})"
    );
    let channels = if transposed { [inputs, outputs / groups] } else { [outputs, inputs / groups] };
    let shape = [&channels, kernel].concat();
    let (weight, _) = init::create_weight_and_bias(&shape, false);
    (weight, bias.then(|| init::uniform(&[outputs], init::compute_default_bound(&shape))))
}
