use fulmen_sys::ops;
use tch::Tensor;

use crate::failure::OrPanic;
use crate::{Module, Param, forward, init};

macro_rules! activations {
    ($($(#[$doc:meta])* $name:ident => $op:path;)*) => {$(
        $(#[$doc])*
        #[derive(Debug, Default, Module)]
        #[module(tag = "activation")]
        pub struct $name {
            _nonzero_size: u8,
        }

        #[forward]
        impl $name {
            /// Creates the layer.
            pub fn new() -> Self {
                Self::default()
            }

            /// Applies the function to each element.
            pub fn forward(&self, x: &Tensor) -> Tensor {
                $op(x).or_panic()
            }
        }
    )*};
}

activations! {
    /// `max(x, 0)`.
    ReLU => ops::relu;
    /// `1 / (1 + exp(-x))`.
    Sigmoid => Tensor::f_sigmoid;
    /// `x · sigmoid(x)`.
    SiLU => Tensor::f_silu;
    /// The hyperbolic tangent.
    Tanh => Tensor::f_tanh;
    /// `x` where it is positive, and `exp(x) - 1` elsewhere.
    ELU => Tensor::f_elu;
    /// A scaled ELU that keeps activations normalised.
    SELU => Tensor::f_selu;
    /// `min(max(x, 0), 6)`.
    ReLU6 => Tensor::f_relu6;
    /// `relu6(x + 3) / 6`.
    Hardsigmoid => Tensor::f_hardsigmoid;
    /// `x · hardsigmoid(x)`.
    Hardswish => Tensor::f_hardswish;
    /// `ln(1 + exp(x))`.
    Softplus => Tensor::f_softplus;
    /// `x · tanh(softplus(x))`.
    Mish => Tensor::f_mish;
}

/// `x · Φ(x)`, where Φ is the standard normal CDF.
#[derive(Debug, Default, Module)]
#[module(tag = "activation")]
pub struct GELU {
    approximate: bool,
}

#[forward]
impl GELU {
    /// Creates the exact GELU.
    pub fn new() -> Self {
        Self::default()
    }

    /// Creates the `tanh` approximation, which GPT-2 uses.
    pub fn tanh() -> Self {
        Self { approximate: true }
    }

    /// Applies the function to each element.
    pub fn forward(&self, x: &Tensor) -> Tensor {
        if self.approximate { x.f_gelu("tanh").or_panic() } else { ops::gelu(x).or_panic() }
    }
}

/// `x` where it is positive, and `negative_slope · x` elsewhere.
#[derive(Debug, Module)]
#[module(tag = "activation")]
pub struct LeakyReLU {
    negative_slope: f64,
}

#[forward]
impl LeakyReLU {
    /// PyTorch's default slope is 0.01.
    pub fn new(negative_slope: f64) -> Self {
        Self { negative_slope }
    }

    /// Applies the function to each element.
    pub fn forward(&self, x: &Tensor) -> Tensor {
        // tch's `leaky_relu` takes no slope.
        x.f_where_self(&x.gt(0.0), &(x * self.negative_slope)).or_panic()
    }
}

/// A leaky ReLU whose slope is trained.
#[derive(Debug, Module)]
#[module(tag = "activation")]
#[non_exhaustive]
pub struct PReLU {
    /// The negative slopes, initialised to 0.25.
    pub weight: Param,
}

#[forward]
impl PReLU {
    /// Creates the layer. `slopes` is 1 or the channel count.
    pub fn new(slopes: i64) -> Self {
        Self { weight: init::constant(&[slopes], 0.25) }
    }

    /// Applies the function to each element of `[batch, channels, ..]`.
    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.f_prelu(&self.weight).or_panic()
    }
}

macro_rules! dim_activations {
    ($($(#[$doc:meta])* $name:ident => $op:ident($($rest:expr)?);)*) => {$(
        $(#[$doc])*
        #[derive(Debug, Module)]
        #[module(tag = "activation")]
        pub struct $name {
            dim: i64,
        }

        #[forward]
        impl $name {
            /// Creates the layer for dimension `dim`; -1 is the last.
            pub fn new(dim: i64) -> Self {
                Self { dim }
            }

            /// Applies the function along its dimension.
            pub fn forward(&self, x: &Tensor) -> Tensor {
                x.$op(self.dim, $($rest)?).or_panic()
            }
        }
    )*};
}

dim_activations! {
    /// Converts logits to probabilities.
    Softmax => f_softmax(None);
    /// Converts logits to log-probabilities.
    LogSoftmax => f_log_softmax(None);
    /// The gated linear unit: `a * sigmoid(b)`, where `a` and `b` are the halves of dimension
    /// `dim`.
    GLU => f_glu();
}
