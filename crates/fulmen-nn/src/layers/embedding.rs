use fulmen_sys::ops;
use tch::Tensor;

use crate::failure::OrPanic;
use crate::{Module, Param, forward, init};

/// A lookup table with one trainable vector per index.
#[derive(Debug, Module)]
#[module(tag = "embedding")]
pub struct Embedding {
    /// `[count, width]`.
    pub weight: Param,
    padding_idx: Option<i64>,
}

#[forward]
impl Embedding {
    /// Creates `count` vectors of size `width` from the standard normal distribution.
    pub fn new(count: i64, width: i64) -> Self {
        Self { weight: init::normal(&[count, width], 1.0), padding_idx: None }
    }

    /// Zeroes the vector at `index` and excludes it from gradients. -1 is the last index.
    pub fn padding_idx(self, index: i64) -> Self {
        init::constant_(&self.weight.detach().f_select(0, index).or_panic(), 0.0);
        Self { padding_idx: Some(index.rem_euclid(self.weight.size()[0])), ..self }
    }

    /// Maps `indices` of any shape to `[.., width]`.
    pub fn forward(&self, indices: &Tensor) -> Tensor {
        match self.padding_idx {
            Some(index) => {
                Tensor::f_embedding(&self.weight, indices, index, false, false).or_panic()
            }
            None => ops::embedding(&self.weight, indices).or_panic(),
        }
    }
}
