//! The `fulmen` command with one more model, which classifies an image by reading it row by row:
//! `recurrent fit --model Recurrent --model.cell gru`.

use fulmen::prelude::*;
use fulmen_zoo::{Shapes, Target};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const HIDDEN_SIZE: i64 = 64;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Cell {
    #[default]
    Lstm,
    Gru,
}

/// A two-layer bidirectional LSTM or GRU over the rows of an image.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct RecurrentConfig {
    /// The type of the recurrent layers.
    cell: Cell,
    /// The dropout probability between the layers.
    dropout: f64,
    /// Truncates the images of a training batch to different lengths, as an augmentation.
    truncate: bool,
}

#[derive(Module)]
struct Recurrent {
    lstm: Option<nn::LSTM>,
    gru: Option<nn::GRU>,
    head: nn::Linear,
    truncate: bool,
}

impl Build for Recurrent {
    type Config = RecurrentConfig;
    type DataInfo = Shapes;

    fn build(config: &RecurrentConfig, shapes: &Shapes) -> Result<Self> {
        let (Target::Classes(class_count), Some(&width)) = (shapes.target, shapes.input.last())
        else {
            fulmen::bail!("Recurrent needs images with class labels")
        };
        let options =
            nn::RecurrentOptions::new().num_layers(2).bidirectional(true).dropout(config.dropout);
        let is_lstm = config.cell == Cell::Lstm;
        Ok(Self {
            lstm: is_lstm.then(|| nn::LSTM::with_options(width, HIDDEN_SIZE, options)),
            gru: (!is_lstm).then(|| nn::GRU::with_options(width, HIDDEN_SIZE, options)),
            head: nn::Linear::new(2 * HIDDEN_SIZE, class_count),
            truncate: config.truncate,
        })
    }
}

impl Recurrent {
    fn compute_loss(&self, (x, y): &(Tensor, Tensor), truncate: bool) -> Tensor {
        let rows = x.flatten(1, -2);
        let (batch_size, row_count) = (rows.size()[0], rows.size()[1]);
        // The lengths stay on the CPU, so packing does not synchronize with a GPU.
        let cpu_indices = (Kind::Int64, Device::Cpu);
        let lengths = truncate.then(|| {
            Tensor::randint_low(row_count / 2 + 1, row_count + 1, [batch_size], cpu_indices)
        });
        let output = match (&self.lstm, &self.gru) {
            (Some(lstm), _) => lstm.forward(&rows, None, lengths.as_ref()).0,
            (_, Some(gru)) => gru.forward(&rows, None, lengths.as_ref()).0,
            _ => unreachable!("`build` creates one of the two layers"),
        };
        self.head.forward(&output.mean_dim(1, false, None)).cross_entropy_for_logits(y)
    }
}

#[fulmen::hooks]
impl Task for Recurrent {
    type Batch = (Tensor, Tensor);

    fn training_step(&mut self, batch: &Self::Batch, cx: &mut TrainContext) -> Result<Outcome> {
        let loss = self.compute_loss(batch, self.truncate);
        cx.log("train_loss", &loss);
        Ok(loss.into())
    }

    fn validation_step(&mut self, batch: &Self::Batch, cx: &mut Context) -> Result<()> {
        cx.log("val_loss", self.compute_loss(batch, false));
        Ok(())
    }

    fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
        Ok(Adam::new(self.parameters(), 1e-3).into())
    }
}

fn main() -> std::process::ExitCode {
    fulmen_zoo::cli().model::<Recurrent>().run()
}
