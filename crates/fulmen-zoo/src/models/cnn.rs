use std::num::NonZeroU32;

use fulmen::prelude::*;
use fulmen::pretrained::Export;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::objective::Objective;
use crate::error::config_error;
use crate::shapes::Shapes;

/// 3×3 convolutions, each with ReLU and 2×2 max pooling, then one hidden layer. For images.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct CnnConfig {
    /// The output channels of each convolution.
    pub channels: Vec<NonZeroU32>,
    /// The width of the hidden layer.
    pub hidden: NonZeroU32,
    /// The dropout probability after the hidden layer.
    pub dropout: f64,
}

impl Default for CnnConfig {
    fn default() -> Self {
        let channels = [32, 64].into_iter().filter_map(NonZeroU32::new).collect();
        Self { channels, hidden: const { NonZeroU32::new(128).unwrap() }, dropout: 0.0 }
    }
}

/// A small convolutional network.
#[derive(Debug, Module)]
pub struct Cnn {
    convs: Vec<nn::Conv2d>,
    relus: Vec<nn::ReLU>,
    pool: nn::MaxPool2d,
    fc: nn::Linear,
    fc_relu: nn::ReLU,
    dropout: nn::Dropout,
    head: nn::Linear,
    pub(super) objective: Objective,
}

impl Build for Cnn {
    type Config = CnnConfig;
    type DataInfo = Shapes;

    fn build(config: &CnnConfig, shapes: &Shapes) -> Result<Self> {
        let objective = Objective::for_numeric_inputs(shapes, "Cnn")?;
        let image_shape = shapes.image_shape("Cnn")?;
        let [mut channels, mut height, mut width] = image_shape;
        let mut convs = Vec::new();
        for out_channels in &config.channels {
            if height.min(width) < 2 {
                let ([_, height, width], max_count) = (image_shape, convs.len());
                return Err(config_error(format!(
                    "each convolution of Cnn halves the image, so {height}×{width} pixels allow at \
                     most {max_count} convolutions: shorten `model.channels`"
                )));
            }
            convs.push(nn::Conv2d::new(channels, out_channels.get().into(), 3).padding(1));
            (channels, height, width) = (out_channels.get().into(), height / 2, width / 2);
        }
        let hidden = config.hidden.get().into();
        Ok(Self {
            relus: convs.iter().map(|_| nn::ReLU::new()).collect(),
            convs,
            pool: nn::MaxPool2d::new(2),
            fc: nn::Linear::new(channels * height * width, hidden),
            fc_relu: nn::ReLU::new(),
            dropout: super::create_dropout(config.dropout)?,
            head: nn::Linear::new(hidden, objective.output_size()),
            objective,
        })
    }

    fn export(&self) -> Result<Export> {
        Ok(self.objective.add_scales_to(Export::new(self.weights_under_all_names())))
    }
}

#[fulmen::forward]
impl Cnn {
    /// Maps `[batch, channels, height, width]` or `[batch, height, width]` to `[batch, outputs]`.
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let mut x = if x.dim() == 3 { x.unsqueeze(1) } else { x.shallow_clone() };
        for (conv, relu) in self.convs.iter().zip(&self.relus) {
            x = conv.forward_pooled(&x, relu, &self.pool);
        }
        let hidden = self.fc_relu.forward(&self.fc.forward(&x.flatten(1, -1)));
        self.head.forward(&self.dropout.forward(&hidden))
    }
}
