use fulmen_sys::ops;
use tch::{Kind, Tensor};

use crate::failure::OrPanic;
use crate::{Linear, Mode, Module, Param, forward, init};

/// An attention mask. As in `torch.nn.MultiheadAttention`, `true` masks a position, and a
/// floating-point mask is added to the scores.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mask<'a> {
    causal: bool,
    key_padding: Option<&'a Tensor>,
    pairs: Option<&'a Tensor>,
}

impl<'a> Mask<'a> {
    /// No mask.
    pub fn none() -> Self {
        Self::default()
    }

    /// Causal mask: position `i` attends to positions `0..=i`.
    pub fn causal() -> Self {
        Self { causal: true, ..Self::default() }
    }

    /// Adds PyTorch's `key_padding_mask`, of shape `[batch, keys]`.
    pub fn key_padding(self, mask: &'a Tensor) -> Self {
        Self { key_padding: Some(mask), ..self }
    }

    /// Adds PyTorch's `attn_mask`, of shape `[queries, keys]` or `[batch × heads, queries, keys]`.
    pub fn pairs(self, mask: &'a Tensor) -> Self {
        Self { pairs: Some(mask), ..self }
    }

    /// Combines the masks into one additive bias. `query` and `key` are `[batch, heads, time,
    /// width]`.
    fn to_bias(self, query: &Tensor, key: &Tensor) -> Tensor {
        let ((batch, heads, queries, _), keys) = (query.size4().or_panic(), key.size()[2]);
        let options = (query.kind(), query.device());
        let attention_bias = |mask: &Tensor| match mask.kind() {
            Kind::Bool => Tensor::zeros(mask.size(), options).masked_fill(mask, f64::NEG_INFINITY),
            _ if mask.is_floating_point() => mask.to_kind(query.kind()),
            // A tokenizer's `attention_mask` is an integer tensor in which 1 means unmasked.
            kind => panic!(
                "a mask must be Bool (`true` masks a position) or floating-point, got {kind:?}"
            ),
        };
        // Each term may broadcast the sum to a larger shape, so none is added in place.
        let mut sum = Tensor::zeros([1, 1, 1, keys], options);
        if self.causal {
            sum = &sum + Tensor::full([queries, keys], f64::NEG_INFINITY, options).triu(1);
        }
        if let Some(mask) = self.key_padding {
            let (size, expected) = (mask.size(), [batch, keys]);
            assert!(
                size == expected,
                "the shape of `key_padding` must be {expected:?}, got {size:?}"
            );
            sum = &sum + attention_bias(mask).reshape([batch, 1, 1, keys]);
        }
        if let Some(mask) = self.pairs {
            let (size, full) = (mask.size(), [batch * heads, queries, keys]);
            let shared = &full[1..];
            assert!(
                size == full || size == shared,
                "the shape of `pairs` must be {shared:?} or {full:?}, got {size:?}"
            );
            sum = &sum
                + if size == full {
                    attention_bias(mask).unflatten(0, [batch, heads])
                } else {
                    attention_bias(mask)
                };
        }
        sum
    }
}

/// Multi-head attention on `[batch, time, width]`, as under PyTorch's `batch_first=True`.
///
/// ```
/// use fulmen_nn::{Mask, MultiheadAttention};
///
/// let x = tch::Tensor::ones([2, 5, 16], tch::kind::FLOAT_CPU);
/// let y = MultiheadAttention::new(16, 4).forward(&x, &x, &x, Mask::causal());
/// assert_eq!(y.size(), [2, 5, 16]);
/// ```
#[derive(Debug, Module)]
#[module(tag = "attention")]
pub struct MultiheadAttention {
    /// The concatenated query, key and value projections: `[3 × width, width]`.
    pub in_proj_weight: Param,
    /// `[3 × width]`.
    pub in_proj_bias: Option<Param>,
    /// The output projection of the concatenated heads.
    pub out_proj: Linear,
    dropout: f64,
    mode: Mode,
    heads: i64,
}

#[forward]
impl MultiheadAttention {
    /// Creates the layer with biases and no dropout.
    ///
    /// # Panics
    /// If `heads` does not divide `width`.
    pub fn new(width: i64, heads: i64) -> Self {
        let out_proj = Linear::new(width, width);
        out_proj.bias.iter().for_each(|bias| init::constant_(bias, 0.0));
        let in_proj_bias = Some(init::constant(&[3 * width], 0.0));
        Self { in_proj_bias, ..Self::with_out_proj(out_proj, width, heads) }
    }

    /// Creates the layer without biases.
    pub fn no_bias(width: i64, heads: i64) -> Self {
        Self::with_out_proj(Linear::no_bias(width, width), width, heads)
    }

    fn with_out_proj(out_proj: Linear, width: i64, heads: i64) -> Self {
        assert!(heads > 0 && width % heads == 0, "`heads` ({heads}) must divide `width` ({width})");
        let in_proj_weight = init::constant(&[3 * width, width], 0.0);
        init::xavier_uniform_(&in_proj_weight, 1.0);
        Self {
            in_proj_weight,
            in_proj_bias: None,
            out_proj,
            dropout: 0.0,
            mode: Mode::new(),
            heads,
        }
    }

    /// Sets the dropout probability of the attention weights.
    pub fn dropout(self, p: f64) -> Self {
        Self { dropout: super::dropout::check_probability(p), ..self }
    }

    /// Computes attention. The output has the shape of `query`.
    pub fn forward(&self, query: &Tensor, key: &Tensor, value: &Tensor, mask: Mask) -> Tensor {
        let [query, key, value] = self.project_inputs([query, key, value]);
        // The fastest kernels support only `is_causal`, not an explicit mask.
        let has_no_tensor_mask = mask.key_padding.is_none() && mask.pairs.is_none();
        let attention_bias = (!has_no_tensor_mask).then(|| mask.to_bias(&query, &key));
        let p = if self.mode.is_training() { self.dropout } else { 0.0 };
        let causal = has_no_tensor_mask && mask.causal;
        let attended = Tensor::f_scaled_dot_product_attention(
            &query,
            &key,
            &value,
            attention_bias,
            p,
            causal,
            None,
            false,
        );
        self.out_proj.forward(&attended.or_panic().transpose(1, 2).flatten(2, 3))
    }

    /// Returns the attention weights before dropout: `[batch, heads, queries, keys]`.
    pub fn attention_weights(&self, query: &Tensor, key: &Tensor, mask: Mask) -> Tensor {
        let [query, key, _] = self.project_inputs([query, key, key]);
        let scores = query.matmul(&key.transpose(2, 3)) / (query.size()[3] as f64).sqrt();
        (scores + mask.to_bias(&query, &key)).softmax(-1, None)
    }

    /// Projects query, key and value to `[batch, heads, time, width / heads]`.
    fn project_inputs(&self, inputs: [&Tensor; 3]) -> [Tensor; 3] {
        let [q, k, v] = inputs.map(Tensor::size);
        assert!(
            q.len() == 3 && k.len() == 3 && k == v && q[0] == k[0],
            "`query`, `key` and `value` must be [batch, time, width] with one batch size, and `key` and \
             `value` must have equal shapes; got {q:?}, {k:?} and {v:?}"
        );
        let (weight, bias) = (&*self.in_proj_weight, self.in_proj_bias.as_deref());
        let parts = if inputs.iter().all(|input| std::ptr::eq(*input, inputs[0])) {
            ops::linear(inputs[0], weight, bias).or_panic().chunk(3, 2)
        } else {
            let (weights, biases) = (weight.chunk(3, 0), bias.map(|bias| bias.chunk(3, 0)));
            let part =
                |i: usize| ops::linear(inputs[i], &weights[i], biases.as_ref().map(|b| &b[i]));
            (0..3).map(|i| part(i).or_panic()).collect()
        };
        [0, 1, 2].map(|i| parts[i].unflatten(2, [self.heads, -1]).transpose(1, 2))
    }
}
