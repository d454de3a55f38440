use tch::Tensor;

use crate::{Module, forward};

/// Returns its input. It is a placeholder for a removed layer.
#[derive(Debug, Default, Module)]
pub struct Identity {
    _nonzero_size: u8,
}

#[forward]
impl Identity {
    /// Creates the layer.
    pub fn new() -> Self {
        Self::default()
    }

    /// Returns `x` without copying it.
    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.shallow_clone()
    }
}
