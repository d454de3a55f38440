//! Operations without parameters. Like the layers, they panic on a shape error.

use fulmen_sys::ops;
use tch::Tensor;

use crate::failure::OrPanic;

/// The mean cross-entropy, as `torch.nn.functional.cross_entropy` computes it.
///
/// `logits` is `[batch, classes, ..]`. `target` holds class indices, of which -100 is ignored, or
/// class probabilities.
#[track_caller]
pub fn cross_entropy(logits: &Tensor, target: &Tensor) -> Tensor {
    ops::cross_entropy(logits, target).or_panic()
}

/// Scaled dot-product attention on `[batch, heads, time, width]` with a causal mask: position `i`
/// attends to positions `0..=i`. Pass a `dropout_p` of 0 in evaluation.
#[track_caller]
pub fn causal_attention(query: &Tensor, key: &Tensor, value: &Tensor, dropout_p: f64) -> Tensor {
    ops::causal_attention(query, key, value, dropout_p).or_panic()
}

/// [`causal_attention`] on one projection, `[batch, time, 3 × heads × width]`, that concatenates
/// queries, keys and values. It returns `[batch, time, heads × width]`, and avoids the copies for
/// splitting and merging the heads.
#[track_caller]
pub fn causal_self_attention(qkv: &Tensor, heads: i64, dropout_p: f64) -> Tensor {
    ops::causal_self_attention(qkv, heads, dropout_p).or_panic()
}
