use tch::Tensor;

use crate::failure::OrPanic;
use crate::{Module, forward};

/// Flattens all dimensions except the batch dimension.
#[derive(Debug, Default, Module)]
pub struct Flatten {
    _nonzero_size: u8,
}

#[forward]
impl Flatten {
    /// Creates the layer.
    pub fn new() -> Self {
        Self::default()
    }

    /// From `[batch, ..]` to `[batch, features]`, in row-major order.
    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.f_flatten(1, -1).or_panic()
    }
}
