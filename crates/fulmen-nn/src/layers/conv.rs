use fulmen_sys::ops::{self, WindowOptions};
use tch::Tensor;

use super::conv_nd::create_parameters;
use crate::failure::OrPanic;
use crate::{MaxPool2d, Module, Param, ReLU, Size, forward, tap};

/// A convolution over images.
///
/// ```
/// let conv = fulmen_nn::Conv2d::new(3, 8, 3).padding(1).stride(2);
/// let x = tch::Tensor::ones([1, 3, 32, 32], tch::kind::FLOAT_CPU);
/// assert_eq!(conv.forward(&x).size(), [1, 8, 16, 16]);
/// ```
#[derive(Debug, Module)]
#[module(tag = "conv")]
pub struct Conv2d {
    /// `[out_channels, in_channels / groups, height, width]`.
    pub weight: Param,
    /// `[out_channels]`.
    pub bias: Option<Param>,
    stride: [i64; 2],
    padding: [i64; 2],
    dilation: [i64; 2],
    groups: i64,
}

#[forward]
impl Conv2d {
    /// Creates the layer with a bias, stride 1 and no padding.
    pub fn new(in_channels: i64, out_channels: i64, kernel_size: impl Size<2>) -> Self {
        Self::grouped(in_channels, out_channels, kernel_size, 1, true)
    }

    /// Creates the layer without a bias.
    pub fn no_bias(in_channels: i64, out_channels: i64, kernel_size: impl Size<2>) -> Self {
        Self::grouped(in_channels, out_channels, kernel_size, 1, false)
    }

    /// Creates a grouped convolution.
    ///
    /// # Panics
    /// If `groups` does not divide both channel counts.
    pub fn grouped(
        in_channels: i64,
        out_channels: i64,
        kernel_size: impl Size<2>,
        groups: i64,
        bias: bool,
    ) -> Self {
        let channels = [in_channels, out_channels];
        let (weight, bias) = create_parameters(channels, &kernel_size.each(), groups, bias, false);
        Self { weight, bias, stride: [1; 2], padding: [0; 2], dilation: [1; 2], groups }
    }

    /// Sets the stride.
    pub fn stride(self, stride: impl Size<2>) -> Self {
        Self { stride: stride.each(), ..self }
    }

    /// Sets the zero padding on each side.
    pub fn padding(self, padding: impl Size<2>) -> Self {
        Self { padding: padding.each(), ..self }
    }

    /// Sets the dilation.
    pub fn dilation(self, dilation: impl Size<2>) -> Self {
        Self { dilation: dilation.each(), ..self }
    }

    /// Convolves `[batch, in_channels, height, width]`.
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let Self { weight, bias, stride, padding, dilation, groups } = self;
        ops::conv2d(x, weight, bias.as_deref(), *stride, *padding, *dilation, *groups).or_panic()
    }

    /// Computes `pool.forward(&relu.forward(&self.forward(x)))`, bit-exact, without allocating the
    /// two intermediate tensors. While a probe observes one of the layers, they run unfused.
    pub fn forward_pooled(&self, x: &Tensor, relu: &ReLU, pool: &MaxPool2d) -> Tensor {
        let watched = [self as &dyn Module, relu, pool].into_iter().any(tap::is_watched);
        let fused = (!watched && self.dilation == [1, 1] && self.groups == 1).then(|| {
            let conv = WindowOptions { stride: self.stride, padding: self.padding };
            let window = WindowOptions { stride: pool.stride, padding: pool.padding };
            let bias = self.bias.as_deref();
            ops::conv2d_relu_max_pool2d(x, &self.weight, bias, conv, pool.kernel_size, window)
        });
        // On an error, the unfused path runs so that the panic names the failing layer.
        fused.and_then(Result::ok).unwrap_or_else(|| pool.forward(&relu.forward(&self.forward(x))))
    }
}
