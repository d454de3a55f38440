use fulmen_sys::ops;
use tch::Tensor;
use tch::kind::FLOAT_CPU;

use super::SharedStatistics;
use crate::failure::OrPanic;
use crate::{Buffer, Mode, Module, Param, forward, init};

/// Normalises over the last dimension, then scales and shifts.
#[derive(Debug, Module)]
#[module(tag = "norm")]
pub struct LayerNorm {
    /// The scale, initialised to 1.
    pub weight: Param,
    /// The shift, initialised to 0.
    pub bias: Param,
    eps: f64,
}

#[forward]
impl LayerNorm {
    /// Creates the layer for a last dimension of size `width`.
    pub fn new(width: i64) -> Self {
        let (weight, bias) = (init::constant(&[width], 1.0), init::constant(&[width], 0.0));
        Self { weight, bias, eps: 1e-5 }
    }

    /// Sets the epsilon that is added to the variance. Default: 1e-5.
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// Normalises `[.., width]`.
    pub fn forward(&self, x: &Tensor) -> Tensor {
        ops::layer_norm(x, &self.weight, &self.bias, self.eps).or_panic()
    }
}

macro_rules! batch_norm {
    ($(#[$doc:meta])* $name:ident, $dimensions:expr, $shapes:literal $(, sync: $sync:literal)?) => {
        #[doc = concat!("Normalises each channel of `", $shapes, "`: by the batch's statistics")]
        /// in training, and by their running averages in evaluation.
        $(#[$doc])*
        #[derive(Debug, Module)]
        #[module(tag = "norm", tag = "batch_norm")]
        pub struct $name {
            /// The scale, initialised to 1.
            pub weight: Param,
            /// The shift, initialised to 0.
            pub bias: Param,
            /// The running average of the batches' means.
            pub running_mean: Buffer,
            /// The running average of the batches' unbiased variances.
            pub running_var: Buffer,
            /// The number of batches in the running statistics.
            pub num_batches_tracked: Buffer,
            momentum: f64,
            eps: f64,
            mode: Mode,
        }

        #[forward]
        impl $name {
            /// Creates the layer for `features` channels, in training mode.
            pub fn new(features: i64) -> Self {
                Self {
                    weight: init::constant(&[features], 1.0),
                    bias: init::constant(&[features], 0.0),
                    running_mean: Buffer::new(Tensor::zeros([features], FLOAT_CPU)),
                    running_var: Buffer::new(Tensor::ones([features], FLOAT_CPU)),
                    num_batches_tracked: Buffer::new(Tensor::from(0i64)),
                    momentum: 0.1,
                    eps: 1e-5,
                    mode: Mode::new(),
                }
            }

            /// Sets the weight of each batch in the running statistics. Default: 0.1.
            pub fn momentum(self, momentum: f64) -> Self {
                Self { momentum, ..self }
            }

            /// Sets the epsilon that is added to the variance. Default: 1e-5.
            pub fn eps(self, eps: f64) -> Self {
                Self { eps, ..self }
            }

            /// Normalises `x` and, in training, updates the running statistics.
            pub fn forward(&self, x: &Tensor) -> Tensor {
                let (name, size, training) = (self.type_name(), x.size(), self.mode.is_training());
                assert!(
                    $dimensions.contains(&size.len()),
                    "{name} expects shape {}, got {size:?}",
                    $shapes
                );
                if training && let Some(shared) = SharedStatistics::get_for_layer(false $(|| $sync)?) {
                    self.num_batches_tracked.update(|count| *count += 1);
                    let (affine, running) =
                        ([&self.weight, &self.bias], [&self.running_mean, &self.running_var]);
                    return shared.normalise(x, affine, running, self.momentum, self.eps).or_panic();
                }
                // The unbiased variance of one value is NaN, which would persist in the running
                // statistics.
                assert!(
                    !training || size[0] * size[2..].iter().product::<i64>() != 1,
                    "{name} needs more than one value per channel in training, but got {size:?}; \
                     if this is an epoch's last batch, set `drop_last`"
                );
                let [weight, bias] = [&self.weight, &self.bias].map(|param| Some(&**param));
                let [mean, var] = [&self.running_mean, &self.running_var].map(|b| Some(&**b));
                let (momentum, eps) = (self.momentum, self.eps);
                let y = x.f_batch_norm(weight, bias, mean, var, training, momentum, eps, true);
                let y = y.or_panic();
                if training {
                    self.num_batches_tracked.update(|count| *count += 1);
                }
                y
            }
        }
    };
}

batch_norm!(BatchNorm1d, [2, 3], "[batch, channels] or [batch, channels, length]");
batch_norm!(BatchNorm2d, [4], "[batch, channels, height, width]");
batch_norm!(BatchNorm3d, [5], "[batch, channels, depth, height, width]");
batch_norm!(
    ///
    /// In distributed training, the statistics are computed over the batches of all ranks.
    SyncBatchNorm, [2, 3, 4, 5], "[batch, channels, ..]", sync: true
);
