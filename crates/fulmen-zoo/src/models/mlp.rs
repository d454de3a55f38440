use std::num::NonZeroU32;

use fulmen::data::table::Schema;
use fulmen::prelude::*;
use fulmen::pretrained::Export;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::objective::Objective;
use crate::shapes::Shapes;

/// Fully connected layers with ReLU, for classification or regression.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct MlpConfig {
    /// The width of each hidden layer. An empty list gives a linear model.
    pub hidden: Vec<NonZeroU32>,
    /// The dropout probability after each hidden layer.
    pub dropout: f64,
}

impl Default for MlpConfig {
    fn default() -> Self {
        Self { hidden: [256, 128].into_iter().filter_map(NonZeroU32::new).collect(), dropout: 0.0 }
    }
}

/// A multilayer perceptron on the flattened input.
#[derive(Debug, Module)]
pub struct Mlp {
    layers: Vec<nn::Linear>,
    relus: Vec<nn::ReLU>,
    dropout: nn::Dropout,
    head: nn::Linear,
    pub(super) objective: Objective,
    table: Option<Schema>,
}

impl Build for Mlp {
    type Config = MlpConfig;
    type DataInfo = Shapes;

    fn build(config: &MlpConfig, shapes: &Shapes) -> Result<Self> {
        let objective = Objective::for_numeric_inputs(shapes, "Mlp")?;
        let mut width = shapes.input.iter().product();
        let mut layers = Vec::new();
        for hidden in &config.hidden {
            layers.push(nn::Linear::new(width, hidden.get().into()));
            width = hidden.get().into();
        }
        Ok(Self {
            relus: layers.iter().map(|_| nn::ReLU::new()).collect(),
            layers,
            dropout: super::create_dropout(config.dropout)?,
            head: nn::Linear::new(width, objective.output_size()),
            objective,
            table: shapes.table.clone(),
        })
    }

    fn export(&self) -> Result<Export> {
        let mut export = self.objective.add_scales_to(Export::new(self.weights_under_all_names()));
        let Some(schema) = self.table.as_ref().map(Schema::to_json) else { return Ok(export) };
        export.metadata.insert("table".to_owned(), schema.to_string());
        Ok(export.file("table.json", format!("{schema:#}\n")))
    }
}

#[fulmen::forward]
impl Mlp {
    /// Maps `[batch, ..]` to `[batch, outputs]`.
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let mut x = x.flatten(1, -1);
        for (layer, relu) in self.layers.iter().zip(&self.relus) {
            x = self.dropout.forward(&relu.forward(&layer.forward(&x)));
        }
        self.head.forward(&x)
    }
}
