//! The task: a model, its steps and its optimizer.

use fulmen::nn::functional::cross_entropy;
use fulmen::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::data::Shapes;

/// A perceptron with one hidden layer.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ClassifierConfig {
    /// The width of the hidden layer.
    pub hidden: i64,
    /// Adam's learning rate.
    pub lr: f64,
}

impl Default for ClassifierConfig {
    fn default() -> Self {
        Self { hidden: 64, lr: 0.01 }
    }
}

#[derive(Module)]
pub struct Classifier {
    hidden: nn::Linear,
    head: nn::Linear,
    lr: f64,
}

impl Build for Classifier {
    type Config = ClassifierConfig;
    type DataInfo = Shapes;

    fn build(config: &ClassifierConfig, shapes: &Shapes) -> Result<Self> {
        fulmen::ensure!(config.hidden >= 1, "`hidden` must be at least 1, got {}", config.hidden);
        Ok(Self {
            hidden: nn::Linear::new(shapes.features, config.hidden),
            head: nn::Linear::new(config.hidden, shapes.classes),
            lr: config.lr,
        })
    }
}

#[fulmen::forward]
impl Classifier {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.head.forward(&self.hidden.forward(x).relu())
    }
}

impl Classifier {
    fn evaluate(&self, split: &str, (x, y): &(Tensor, Tensor), cx: &mut Context) -> Result<()> {
        let logits = self.forward(x);
        let accuracy = logits.argmax(1, false).eq_tensor(y).mean(Kind::Float);
        cx.log(&format!("{split}_loss"), cross_entropy(&logits, y));
        cx.log(&format!("{split}_acc"), &accuracy).prog_bar(true);
        Ok(())
    }
}

#[fulmen::hooks]
impl Task for Classifier {
    type Batch = (Tensor, Tensor);

    fn training_step(&mut self, (x, y): &Self::Batch, cx: &mut TrainContext) -> Result<Outcome> {
        let loss = cross_entropy(&self.forward(x), y);
        cx.log("train_loss", &loss).prog_bar(true);
        Ok(loss.into())
    }

    fn validation_step(&mut self, batch: &Self::Batch, cx: &mut Context) -> Result<()> {
        self.evaluate("val", batch, cx)
    }

    fn test_step(&mut self, batch: &Self::Batch, cx: &mut Context) -> Result<()> {
        self.evaluate("test", batch, cx)
    }

    fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
        Ok(Adam::new(self.parameters(), self.lr).into())
    }
}
