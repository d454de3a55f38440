//! PyTorch's transformer layers, on `[batch, time, width]` as under `batch_first=True`.

use tch::Tensor;

use crate::failure::OrPanic;
use crate::{Dropout, GELU, LayerNorm, Linear, Mask, Module, MultiheadAttention, ReLU, forward};

/// The options of a [`TransformerEncoderLayer`] or a [`TransformerDecoderLayer`].
#[derive(Clone, Copy, Debug)]
pub struct TransformerOptions {
    width: i64,
    heads: i64,
    dim_feedforward: i64,
    dropout: f64,
    gelu: bool,
    layer_norm_eps: f64,
    norm_first: bool,
}

impl TransformerOptions {
    /// `width` and `heads` are PyTorch's `d_model` and `nhead`. Other options have PyTorch's
    /// defaults.
    pub fn new(width: i64, heads: i64) -> Self {
        let (dim_feedforward, dropout, layer_norm_eps) = (2048, 0.1, 1e-5);
        Self {
            width,
            heads,
            dim_feedforward,
            dropout,
            gelu: false,
            layer_norm_eps,
            norm_first: false,
        }
    }

    /// Sets the width of the feed-forward layer. Default: 2048.
    pub fn dim_feedforward(self, dim_feedforward: i64) -> Self {
        Self { dim_feedforward, ..self }
    }

    /// Sets the dropout probability in attention, the feed-forward layer and each residual branch.
    /// Default: 0.1.
    pub fn dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }

    /// Uses GELU instead of ReLU.
    pub fn gelu(self) -> Self {
        Self { gelu: true, ..self }
    }

    /// Sets the epsilon of the layer norms. Default: 1e-5.
    pub fn layer_norm_eps(self, layer_norm_eps: f64) -> Self {
        Self { layer_norm_eps, ..self }
    }

    /// Selects pre-norm (`true`) or post-norm (`false`, the default).
    pub fn norm_first(self, norm_first: bool) -> Self {
        Self { norm_first, ..self }
    }

    fn create_attention(&self) -> MultiheadAttention {
        MultiheadAttention::new(self.width, self.heads).dropout(self.dropout)
    }

    fn create_norm(&self) -> LayerNorm {
        LayerNorm::new(self.width).eps(self.layer_norm_eps)
    }

    fn create_activation(&self) -> Box<dyn Module> {
        if self.gelu { Box::new(GELU::new()) } else { Box::new(ReLU::new()) }
    }
}

/// Declares an encoder or decoder layer. The shared fields are direct members, to match PyTorch's
/// names.
macro_rules! transformer_layer {
    ($(#[$doc:meta])* $name:ident { attentions: $($attention:ident),*; norms: $($norm:ident),* }) => {
        $(#[$doc])*
        #[derive(Module)]
        #[module(tag = "transformer_layer")]
        pub struct $name {
            $($attention: MultiheadAttention,)*
            linear1: Linear,
            activation: Box<dyn Module>,
            dropout: Dropout,
            linear2: Linear,
            $($norm: LayerNorm,)*
            norm_first: bool,
        }

        impl $name {
            /// Creates the layer in training mode.
            pub fn new(options: TransformerOptions) -> Self {
                Self {
                    $($attention: options.create_attention(),)*
                    linear1: Linear::new(options.width, options.dim_feedforward),
                    activation: options.create_activation(),
                    dropout: Dropout::new(options.dropout),
                    linear2: Linear::new(options.dim_feedforward, options.width),
                    $($norm: options.create_norm(),)*
                    norm_first: options.norm_first,
                }
            }

            fn add_branch(&self, x: &Tensor, norm: &LayerNorm, branch: impl Fn(&Tensor) -> Tensor) -> Tensor {
                match self.norm_first {
                    true => x + self.dropout.forward(&branch(&norm.forward(x))),
                    false => norm.forward(&(x + self.dropout.forward(&branch(x)))),
                }
            }

            fn feed_forward(&self, x: &Tensor) -> Tensor {
                let hidden = self.activation.forward_tensors(&[&self.linear1.forward(x)]).or_panic();
                self.linear2.forward(&self.dropout.forward(&hidden))
            }
        }
    };
}

transformer_layer! {
    /// Self-attention and a feed-forward network, each with a residual connection and a norm.
    TransformerEncoderLayer { attentions: self_attn; norms: norm1, norm2 }
}

transformer_layer! {
    /// An encoder layer that also attends to an encoder's output.
    TransformerDecoderLayer { attentions: self_attn, multihead_attn; norms: norm1, norm2, norm3 }
}

#[forward]
impl TransformerEncoderLayer {
    /// From `[batch, time, width]` to the same shape.
    pub fn forward(&self, x: &Tensor, mask: Mask) -> Tensor {
        let x = self.add_branch(x, &self.norm1, |x| self.self_attn.forward(x, x, x, mask));
        self.add_branch(&x, &self.norm2, |x| self.feed_forward(x))
    }
}

#[forward]
impl TransformerDecoderLayer {
    /// Maps `[batch, time, width]` to the same shape. `mask` applies to self-attention, and
    /// `memory_mask` to cross-attention over `memory`.
    pub fn forward(&self, x: &Tensor, memory: &Tensor, mask: Mask, memory_mask: Mask) -> Tensor {
        let cross_attend = |x: &Tensor| self.multihead_attn.forward(x, memory, memory, memory_mask);
        let x = self.add_branch(x, &self.norm1, |x| self.self_attn.forward(x, x, x, mask));
        let x = self.add_branch(&x, &self.norm2, cross_attend);
        self.add_branch(&x, &self.norm3, |x| self.feed_forward(x))
    }
}

macro_rules! transformer_stack {
    ($(#[$doc:meta])* $name:ident of $layer:ident ($($argument:ident: $type:ty),*)) => {
        $(#[$doc])*
        #[derive(Module)]
        #[non_exhaustive]
        pub struct $name {
            /// The layers, in order.
            pub layers: Vec<$layer>,
            /// The optional final norm.
            pub norm: Option<LayerNorm>,
        }

        #[forward]
        impl $name {
            /// Creates `num_layers` independently initialised layers and no final norm.
            pub fn new(options: TransformerOptions, num_layers: usize) -> Self {
                Self { layers: (0..num_layers).map(|_| $layer::new(options)).collect(), norm: None }
            }

            /// Adds a final norm, as layers with `norm_first` need.
            pub fn norm(self, norm: LayerNorm) -> Self {
                Self { norm: Some(norm), ..self }
            }

            #[doc = concat!("Applies each [`", stringify!($layer), "::forward`] in turn.")]
            pub fn forward(&self, x: &Tensor, $($argument: $type),*) -> Tensor {
                let x = self.layers.iter().fold(x.shallow_clone(), |x, layer| layer.forward(&x, $($argument),*));
                self.norm.iter().fold(x, |x, norm| norm.forward(&x))
            }
        }
    };
}

transformer_stack! {
    /// A stack of encoder layers.
    ///
    /// ```
    /// use fulmen_nn::{Mask, TransformerEncoder, TransformerOptions};
    ///
    /// let encoder = TransformerEncoder::new(TransformerOptions::new(16, 4).dim_feedforward(64), 2);
    /// let x = tch::Tensor::ones([1, 3, 16], tch::kind::FLOAT_CPU);
    /// let padding = tch::Tensor::from_slice2(&[[false, false, true]]);
    /// assert_eq!(encoder.forward(&x, Mask::none().key_padding(&padding)).size(), [1, 3, 16]);
    /// ```
    TransformerEncoder of TransformerEncoderLayer (mask: Mask)
}

transformer_stack! {
    /// A stack of decoder layers.
    TransformerDecoder of TransformerDecoderLayer (memory: &Tensor, mask: Mask, memory_mask: Mask)
}
