//! The config and the weights of GPT-2, as transformers saves them.

use anyhow::Context as _;
use fulmen::Result;
use fulmen::nn::weights::Rules;
use serde::Deserialize;
use serde_json::Value;

use super::objective::Objective;
use crate::error::config_error;
use crate::shapes::Shapes;

/// Models pad their vocabulary for speed, by at most this many tokens.
const MAX_UNUSED_TOKENS: i64 = 1024;

pub(super) struct Architecture {
    pub layers: u16,
    pub width: i64,
    pub heads: i64,
    pub hidden: i64,
    pub positions: i64,
    pub vocabulary: i64,
    pub eps: f64,
    pub tanh_gelu: bool,
    pub tied_head: bool,
}

/// The relevant keys of `config.json`. Keys that older files lack have transformers' defaults.
#[derive(Deserialize)]
struct Config {
    n_layer: u16,
    n_head: u16,
    n_embd: u16,
    n_inner: Option<u32>,
    n_positions: u32,
    vocab_size: u32,
    activation_function: Option<String>,
    layer_norm_epsilon: Option<f64>,
    scale_attn_weights: Option<bool>,
    scale_attn_by_inverse_layer_idx: Option<bool>,
    tie_word_embeddings: Option<bool>,
}

pub(super) fn parse_architecture(json: &Value) -> Result<Architecture> {
    let unsupported = |feature: &str| {
        config_error(format!("Gpt supports GPT-2 models, but this one has {feature}"))
    };
    if json["model_type"] != "gpt2" {
        return Err(unsupported(&format!("the `model_type` {}", json["model_type"])));
    }
    let config = Config::deserialize(json).context("config.json is not a valid GPT-2 config")?;
    if config.scale_attn_weights == Some(false)
        || config.scale_attn_by_inverse_layer_idx == Some(true)
    {
        return Err(unsupported("non-default attention scaling"));
    }
    if config.tie_word_embeddings == Some(false) {
        return Err(unsupported("`tie_word_embeddings` set to false"));
    }
    let tanh_gelu = match config.activation_function.as_deref() {
        None | Some("gelu_new" | "gelu_fast" | "gelu_pytorch_tanh") => true,
        Some("gelu") => false,
        Some(other) => return Err(unsupported(&format!("the activation `{other}`"))),
    };
    let width = i64::from(config.n_embd);
    Ok(Architecture {
        layers: config.n_layer,
        width,
        heads: config.n_head.into(),
        hidden: config.n_inner.map_or(4 * width, i64::from),
        positions: config.n_positions.into(),
        vocabulary: config.vocab_size.into(),
        eps: config.layer_norm_epsilon.unwrap_or(1e-5),
        tanh_gelu,
        tied_head: true,
    })
}

/// Rejects data whose vocabulary or context length does not match the model.
pub(super) fn check_data(model: &Architecture, shapes: &Shapes, source: &str) -> Result<()> {
    let (context, tokens, vocabulary_size) =
        (shapes.input[0], Objective::new(shapes).output_size(), model.vocabulary);
    let max_unused = if shapes.tokenizer.is_some() { MAX_UNUSED_TOKENS } else { 0 };
    if !(0..=max_unused).contains(&(vocabulary_size - tokens)) {
        return Err(config_error(format!(
            "{source} has a vocabulary of {vocabulary_size} tokens, but the data has {tokens}: pass --data.tokenizer {source}"
        )));
    }
    if context > model.positions {
        let max_length = model.positions;
        return Err(config_error(format!(
            "{source} supports at most {max_length} tokens, but `data.context` is {context}"
        )));
    }
    Ok(())
}

/// Maps GPT-2's tensor names, with or without their prefix, to `Gpt`'s.
pub(super) fn build_rules() -> Rules {
    let rules = Rules::new()
        // In this order, an export adds the prefix to every name except the head.
        .rename("lm_head", "transformer.head")
        .rename("transformer", "")
        .rename("wte", "tokens")
        .rename("wpe", "positions")
        .rename("ln_f", "norm")
        .rename("h", "blocks")
        .rename("blocks.*.ln_1", "blocks.*.norm1")
        .rename("blocks.*.ln_2", "blocks.*.norm2")
        // The causal mask and its fill value, which older files contain.
        .ignore("blocks.*.attn.bias")
        .ignore("blocks.*.attn.masked_bias");
    // GPT-2 stores projection weights as `[in, out]`.
    let projections = [
        ("attn.c_attn", "qkv"),
        ("attn.c_proj", "proj"),
        ("mlp.c_fc", "up"),
        ("mlp.c_proj", "down"),
    ];
    projections.iter().fold(rules, |rules, (gpt2_name, name)| {
        let (gpt2_name, name) = (format!("blocks.*.{gpt2_name}"), format!("blocks.*.{name}"));
        rules.transpose(&format!("{gpt2_name}.weight")).rename(&gpt2_name, &name)
    })
}
