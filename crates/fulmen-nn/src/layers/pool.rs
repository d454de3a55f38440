use fulmen_sys::ops;
use tch::Tensor;

use crate::failure::OrPanic;
use crate::{Module, Size, forward};

/// 2-D max pooling.
#[derive(Debug, Module)]
#[module(tag = "pool")]
pub struct MaxPool2d {
    pub(super) kernel_size: [i64; 2],
    pub(super) stride: [i64; 2],
    pub(super) padding: [i64; 2],
}

#[forward]
impl MaxPool2d {
    /// Creates the layer with a stride of `kernel_size` and no padding.
    pub fn new(kernel_size: impl Size<2>) -> Self {
        let kernel_size = kernel_size.each();
        Self { kernel_size, stride: kernel_size, padding: [0; 2] }
    }

    /// Sets the stride.
    pub fn stride(self, stride: impl Size<2>) -> Self {
        Self { stride: stride.each(), ..self }
    }

    /// Sets the padding on each side, whose value is negative infinity.
    pub fn padding(self, padding: impl Size<2>) -> Self {
        Self { padding: padding.each(), ..self }
    }

    /// Pools `[batch, channels, height, width]`.
    pub fn forward(&self, x: &Tensor) -> Tensor {
        ops::max_pool2d(x, self.kernel_size, self.stride, self.padding).or_panic()
    }
}
