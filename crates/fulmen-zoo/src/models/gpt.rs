use std::num::{NonZeroU16, NonZeroU32};

use fulmen::nn::functional::causal_self_attention;
use fulmen::prelude::*;
use fulmen::pretrained::{Export, Pretrained, Tokenizer};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::gpt2::{self, Architecture};
use super::objective::Objective;
use crate::error::config_error;
use crate::shapes::{Shapes, Target};

const GPT2_CONFIG: &str = "gpt2_config";

/// A causal transformer that predicts the next token. For text.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct GptConfig {
    /// The number of blocks.
    pub layers: u16,
    /// The width of the embeddings and of each block.
    pub width: NonZeroU32,
    /// Attention heads per block. The count must divide `width`.
    pub heads: NonZeroU16,
    /// The dropout probability of the embeddings, the attention weights and each residual branch.
    pub dropout: f64,
    /// A pretrained GPT-2, which determines the sizes: a directory, or a model on the Hugging Face
    /// Hub such as distilbert/distilgpt2.
    pub pretrained: Option<Pretrained>,
}

impl Default for GptConfig {
    fn default() -> Self {
        let (width, heads) = const { (NonZeroU32::new(128).unwrap(), NonZeroU16::new(4).unwrap()) };
        Self { layers: 4, width, heads, dropout: 0.0, pretrained: None }
    }
}

impl GptConfig {
    fn sizes(&self) -> [i64; 3] {
        [self.layers.into(), self.width.get().into(), self.heads.get().into()]
    }

    /// Rejects a size that the user has set and the pretrained model would override.
    fn check_sizes_match(&self, model: &Architecture) -> Result<()> {
        let pretrained_sizes =
            [("layers", model.layers.into()), ("width", model.width), ("heads", model.heads)];
        for ((name, size), (configured, default)) in
            pretrained_sizes.into_iter().zip(self.sizes().into_iter().zip(Self::default().sizes()))
        {
            if configured != default && configured != size {
                return Err(config_error(format!(
                    "the pretrained model's `{name}` is {size}, not {configured}: remove the option"
                )));
            }
        }
        Ok(())
    }
}

/// A decoder-only transformer with learned position embeddings and pre-normalisation.
#[derive(Debug, Module)]
pub struct Gpt {
    tokens: nn::Embedding,
    positions: nn::Embedding,
    dropout: nn::Dropout,
    blocks: Vec<Block>,
    norm: nn::LayerNorm,
    head: nn::Linear,
    pub(super) objective: Objective,
    /// The `config.json` of a pretrained model.
    gpt2_config: Option<Value>,
    tokenizer: Option<String>,
}

impl Build for Gpt {
    type Config = GptConfig;
    type DataInfo = Shapes;

    fn build(config: &GptConfig, shapes: &Shapes) -> Result<Self> {
        let Some(source) = &config.pretrained else { return Self::new(config, shapes, None) };
        let gpt = Self::new(config, shapes, Some(source.json("config.json")?))?;
        source.load_into(&gpt, &gpt2::build_rules()).map(|_| gpt)
    }

    fn rebuild(config: &GptConfig, shapes: &Shapes, saved: &State) -> Result<Self> {
        Self::new(
            config,
            shapes,
            saved.contains(GPT2_CONFIG).then(|| saved.get(GPT2_CONFIG)).transpose()?,
        )
    }

    /// A pretrained model is exported in GPT-2's layout, with its `config.json`.
    fn export(&self) -> Result<Export> {
        let export = match &self.gpt2_config {
            Some(json) => Export::new(gpt2::build_rules().export(self)?)
                .file("config.json", format!("{json:#}\n")),
            None => Export::new(self.weights()),
        };
        Ok(self.tokenizer.iter().fold(export, |export, json| export.file(Tokenizer::FILE, json)))
    }
}

impl Gpt {
    fn new(config: &GptConfig, shapes: &Shapes, gpt2_config: Option<Value>) -> Result<Self> {
        let (&[context], Target::Tokens(vocabulary)) = (&shapes.input[..], shapes.target) else {
            return Err(config_error("Gpt reads text: pass --data Text --data.path FILE"));
        };
        let [_, width, heads] = config.sizes();
        let model = match &gpt2_config {
            Some(json) => gpt2::parse_architecture(json)?,
            None => Architecture {
                layers: config.layers,
                width,
                heads,
                hidden: 4 * width,
                positions: context,
                vocabulary,
                eps: 1e-5,
                tanh_gelu: false,
                tied_head: false,
            },
        };
        if let Some(source) = &config.pretrained {
            config.check_sizes_match(&model)?;
            gpt2::check_data(&model, shapes, &source.to_string())?;
        }
        let Architecture { width, heads, vocabulary, .. } = model;
        if width.checked_rem(heads) != Some(0) {
            return Err(config_error(format!(
                "`model.heads` ({heads}) must divide `model.width` ({width})"
            )));
        }
        let tokens = nn::Embedding::new(vocabulary, width);
        Ok(Self {
            positions: nn::Embedding::new(model.positions, width),
            dropout: super::create_dropout(config.dropout)?,
            blocks: (0..model.layers)
                .map(|_| Block::new(&model, config.dropout))
                .collect::<Result<_>>()?,
            norm: nn::LayerNorm::new(width).eps(model.eps),
            head: match model.tied_head {
                true => nn::Linear::from_parameters(tokens.weight.tie(), None),
                false => nn::Linear::new(width, vocabulary),
            },
            tokens,
            objective: Objective::new(shapes),
            gpt2_config,
            tokenizer: shapes.tokenizer.clone().map(|(_, json)| json),
        })
    }

    /// Rejects an input that is longer than the position embedding.
    pub(super) fn check_input_length(&self, tokens: &Tensor) -> Result<()> {
        let (length, max_length) = (tokens.size2()?.1, self.positions.weight.size()[0]);
        if length > max_length {
            return Err(config_error(format!(
                "the model supports a `context` of {max_length} tokens, but the data's is {length}"
            )));
        }
        Ok(())
    }

    /// The state that `rebuild` needs in addition to the config.
    pub(super) fn save_architecture(&self) -> Result<State> {
        let mut state = State::new();
        self.gpt2_config.iter().try_for_each(|json| state.put(GPT2_CONFIG, json))?;
        Ok(state)
    }
}

#[fulmen::forward]
impl Gpt {
    /// Maps tokens, `[batch, time]`, to next-token logits, `[batch, time, vocabulary]`.
    pub fn forward(&self, tokens: &Tensor) -> Tensor {
        let positions = Tensor::arange(tokens.size()[1], (Kind::Int64, tokens.device()));
        let x = self
            .dropout
            .forward(&(self.tokens.forward(tokens) + self.positions.forward(&positions)));
        let x = self.blocks.iter().fold(x, |x, block| block.forward(&x));
        self.head.forward(&self.norm.forward(&x))
    }
}

#[derive(Debug, Module)]
struct Block {
    norm1: nn::LayerNorm,
    qkv: nn::Linear,
    proj: nn::Linear,
    norm2: nn::LayerNorm,
    up: nn::Linear,
    gelu: nn::GELU,
    down: nn::Linear,
    dropout: nn::Dropout,
    heads: i64,
}

#[fulmen::forward]
impl Block {
    fn new(model: &Architecture, dropout: f64) -> Result<Self> {
        let &Architecture { width, heads, hidden, eps, .. } = model;
        Ok(Self {
            norm1: nn::LayerNorm::new(width).eps(eps),
            qkv: nn::Linear::new(width, 3 * width),
            proj: nn::Linear::new(width, width),
            norm2: nn::LayerNorm::new(width).eps(eps),
            up: nn::Linear::new(width, hidden),
            gelu: if model.tanh_gelu { nn::GELU::tanh() } else { nn::GELU::new() },
            down: nn::Linear::new(hidden, width),
            dropout: super::create_dropout(dropout)?,
            heads,
        })
    }

    fn forward(&self, x: &Tensor) -> Tensor {
        let x = x + self.dropout.forward(&self.apply_attention(&self.norm1.forward(x)));
        let hidden = self.gelu.forward(&self.up.forward(&self.norm2.forward(&x)));
        x + self.dropout.forward(&self.down.forward(&hidden))
    }

    fn apply_attention(&self, x: &Tensor) -> Tensor {
        let qkv = self.qkv.forward(x);
        self.proj.forward(&causal_self_attention(&qkv, self.heads, self.dropout.active_p()))
    }
}
