//! The loss, the metrics and the predictions for each type of [`Target`].

use fulmen::metrics::accuracy;
use fulmen::nn::functional::cross_entropy;
use fulmen::prelude::*;
use fulmen::pretrained::Export;
use fulmen::tch::Reduction;
use serde_json::json;

use crate::error::config_error;
use crate::shapes::{Shapes, Target};

/// A built-in model's predictions for a batch. Its fields are the columns of `fulmen predict`.
#[derive(Debug, Batch)]
#[non_exhaustive]
pub struct Prediction {
    /// The most probable class, the most probable next token, or the predicted values.
    pub prediction: Tensor,
    /// The probability of that class or token.
    pub probability: Option<Tensor>,
}

#[derive(Clone, Debug)]
pub(super) struct Objective {
    pub target: Target,
    /// The mean and standard deviation of each regression column, or empty for unscaled targets.
    scales: Vec<(f64, f64)>,
}

impl Objective {
    pub fn new(shapes: &Shapes) -> Self {
        let scales = match shapes.target {
            Target::Scaled { mean, std } => vec![(mean, std)],
            _ => shapes.target_scales.clone(),
        };
        Self { target: shapes.target, scales }
    }

    /// For a model whose inputs are numbers and not tokens.
    pub fn for_numeric_inputs(shapes: &Shapes, model_name: &str) -> Result<Self> {
        if let Target::Tokens(_) = shapes.target {
            return Err(config_error(format!("{model_name} cannot read text: pass --model Gpt")));
        }
        Ok(Self::new(shapes))
    }

    /// The output size of the model's last layer.
    pub fn output_size(&self) -> i64 {
        match self.target {
            Target::Classes(count) | Target::Values(count) | Target::Tokens(count) => count,
            Target::Scaled { .. } => 1,
        }
    }

    /// Calls `transform` with each column of `values`, its mean and its standard deviation.
    fn map_columns(&self, values: Tensor, transform: fn(Tensor, f64, f64) -> Tensor) -> Tensor {
        if self.scales.is_empty() {
            return values;
        }
        let columns = values.split(1, 1).into_iter().zip(&self.scales);
        let columns = columns.map(|(column, &(mean, std))| transform(column, mean, std));
        Tensor::cat(&Vec::from_iter(columns), 1)
    }

    fn standardise_targets(&self, output: &Tensor, y: &Tensor) -> Tensor {
        // One-dimensional targets would otherwise broadcast against the output's column.
        let targets =
            self.map_columns(y.reshape_as(output), |column, mean, std| (column - mean) / std);
        let is_rounded = !self.scales.is_empty() && output.kind() != Kind::Double;
        if is_rounded && targets.kind() == Kind::Double {
            targets.to_kind(Kind::Float)
        } else {
            targets
        }
    }

    pub fn compute_loss(&self, output: &Tensor, y: &Tensor) -> Tensor {
        match self.target {
            Target::Classes(_) => cross_entropy(output, y),
            Target::Tokens(_) => cross_entropy(&output.flatten(0, 1), &y.flatten(0, 1)),
            Target::Values(_) | Target::Scaled { .. } => {
                output.mse_loss(&self.standardise_targets(output, y), Reduction::Mean)
            }
        }
    }

    pub fn log_metrics(
        &self,
        split: &str,
        output: &Tensor,
        y: &Tensor,
        cx: &mut Context,
    ) -> Result<()> {
        cx.log(&format!("{split}_loss"), self.compute_loss(output, y)).prog_bar(true);
        if let Target::Classes(_) | Target::Tokens(_) = self.target {
            // A score sums counts, so equal counts give equal accuracies.
            cx.log(&format!("{split}_acc"), accuracy(&output.argmax(-1, false), y)?).prog_bar(true);
        } else {
            let errors = (output - self.standardise_targets(output, y)).abs();
            let errors = self.map_columns(errors, |column, _, std| column * std);
            cx.log(&format!("{split}_mae"), errors.mean(Kind::Float)).prog_bar(true);
        }
        Ok(())
    }

    /// Adds `target_scales.json` if the outputs of [`Target::Values`] are standardised.
    pub fn add_scales_to(&self, export: Export) -> Export {
        if self.scales.is_empty() || !matches!(self.target, Target::Values(_)) {
            return export;
        }
        let (mean, std): (Vec<f64>, Vec<f64>) = self.scales.iter().copied().unzip();
        export.file("target_scales.json", format!("{:#}\n", json!({ "mean": mean, "std": std })))
    }

    pub fn decode_output(&self, output: Tensor) -> Prediction {
        let logits = match self.target {
            Target::Classes(_) => output,
            Target::Tokens(_) => output.select(1, -1),
            Target::Values(_) | Target::Scaled { .. } => {
                let prediction = self.map_columns(output, |column, mean, std| {
                    column.to_device(Device::Cpu).to_kind(Kind::Double) * std + mean
                });
                return Prediction { prediction, probability: None };
            }
        };
        let (probability, prediction) = logits.softmax(-1, Kind::Float).max_dim(-1, false);
        Prediction { prediction, probability: Some(probability) }
    }
}
