//! The pooling layers other than `MaxPool2d`.

use tch::Tensor;

use super::conv_nd::size_setters;
use crate::failure::OrPanic;
use crate::{Module, Size, forward};

macro_rules! windowed_pools {
    ($($(#[$doc:meta])* $name:ident, $n:literal => $op:ident($($rest:expr),*);)*) => {$(
        $(#[$doc])*
        #[derive(Debug, Module)]
        #[module(tag = "pool")]
        pub struct $name {
            kernel_size: [i64; $n],
            stride: [i64; $n],
            padding: [i64; $n],
        }

        #[forward]
        impl $name {
            /// Creates the layer with a stride of `kernel_size` and no padding.
            pub fn new(kernel_size: impl Size<$n>) -> Self {
                let kernel_size = kernel_size.each();
                Self { kernel_size, stride: kernel_size, padding: [0; $n] }
            }

            /// Pools each channel of `[batch, channels, ..]`.
            pub fn forward(&self, x: &Tensor) -> Tensor {
                x.$op(self.kernel_size, self.stride, self.padding, $($rest),*).or_panic()
            }
        }

        impl $name {
            size_setters! { $n:
                /// Sets the stride.
                stride,
                /// Sets the padding on each side: zeros for average pooling, negative infinity for
                /// max pooling.
                padding
            }
        }
    )*};
}

windowed_pools! {
    /// 1-D max pooling.
    MaxPool1d, 1 => f_max_pool1d(1, false);
    /// 3-D max pooling.
    MaxPool3d, 3 => f_max_pool3d(1, false);
    /// 1-D average pooling.
    AvgPool1d, 1 => f_avg_pool1d(false, true);
    /// 2-D average pooling.
    AvgPool2d, 2 => f_avg_pool2d(false, true, None);
    /// 3-D average pooling.
    AvgPool3d, 3 => f_avg_pool3d(false, true, None);
}

macro_rules! adaptive_pools {
    ($($(#[$doc:meta])* $name:ident, $n:literal => $op:ident $(.$values:tt)?;)*) => {$(
        $(#[$doc])*
        #[derive(Debug, Module)]
        #[module(tag = "pool")]
        pub struct $name {
            output_size: [i64; $n],
        }

        #[forward]
        impl $name {
            /// Creates the layer with the given `output_size`.
            pub fn new(output_size: impl Size<$n>) -> Self {
                Self { output_size: output_size.each() }
            }

            /// Pools each channel of `[batch, channels, ..]`.
            pub fn forward(&self, x: &Tensor) -> Tensor {
                x.$op(self.output_size).or_panic()$(.$values)?
            }
        }
    )*};
}

adaptive_pools! {
    /// Averages a sequence of any length down to a fixed length.
    AdaptiveAvgPool1d, 1 => f_adaptive_avg_pool1d;
    /// Averages an image of any size down to a fixed size.
    AdaptiveAvgPool2d, 2 => f_adaptive_avg_pool2d;
    /// Averages a volume of any size down to a fixed size.
    AdaptiveAvgPool3d, 3 => f_adaptive_avg_pool3d;
    /// Reduces a sequence of any length to a fixed number of maxima.
    AdaptiveMaxPool1d, 1 => f_adaptive_max_pool1d.0;
    /// Reduces an image of any size to a fixed grid of maxima.
    AdaptiveMaxPool2d, 2 => f_adaptive_max_pool2d.0;
    /// Reduces a volume of any size to a fixed grid of maxima.
    AdaptiveMaxPool3d, 3 => f_adaptive_max_pool3d.0;
}
