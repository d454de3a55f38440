//! An autoencoder, with a callback that saves sample images. The argument is a directory of IDX files.

use fulmen::prelude::*;
use fulmen_zoo::{Idx, Stock};

#[derive(Module)]
struct Autoencoder {
    encoder: nn::Sequential,
    decoder: nn::Sequential,
}

#[fulmen::forward]
impl Autoencoder {
    fn new() -> Self {
        let create_layers = |inputs, outputs| {
            nn::Sequential::new()
                .then(nn::Linear::new(inputs, 128))
                .then(nn::ReLU::new())
                .then(nn::Linear::new(128, outputs))
        };
        Self {
            encoder: create_layers(784, 16),
            decoder: create_layers(16, 784).then(nn::Sigmoid::new()),
        }
    }

    fn forward(&self, x: &Tensor) -> Tensor {
        self.decoder.forward(&self.encoder.forward(&x.flatten(1, -1))).view_as(x)
    }

    fn compute_loss(&self, x: &Tensor) -> Tensor {
        nn::loss::MSELoss::new().forward(&self.forward(x), x)
    }
}

#[fulmen::hooks]
impl Task for Autoencoder {
    type Batch = (Tensor, Tensor);

    fn training_step(&mut self, (x, _): &Self::Batch, _: &mut TrainContext) -> Result<Outcome> {
        Ok(self.compute_loss(x).into())
    }

    fn validation_step(&mut self, (x, _): &Self::Batch, cx: &mut Context) -> Result<()> {
        cx.log("val_loss", self.compute_loss(x));
        Ok(())
    }

    fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
        Ok(Adam::new(self.parameters(), 1e-3).into())
    }
}

/// Logs eight validation images above their reconstructions.
struct SampleImages;

#[fulmen::hooks]
impl Callback for SampleImages {
    fn on_validation_batch_end(
        &mut self,
        task: &mut dyn Module,
        batch: &dyn Batch,
        cx: &mut Context,
    ) -> Result<()> {
        if cx.batch_idx() == 0 {
            let x = batch.downcast::<(Tensor, Tensor)>()?.0.narrow(0, 0, 8);
            cx.log_image("samples", &Tensor::cat(&[&x, &task.forward_tensors(&[&x])?], 0))?;
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    fulmen::seed_everything(1);
    let directory = std::env::args().nth(1).context("usage: autoencoder IDX_DIRECTORY")?;
    let mut data = Stock::new(Idx::new(directory)?);
    let report = Trainer::new()
        .max_epochs(2)
        .callback(SampleImages)
        .fit(&mut Autoencoder::new(), &mut data)?;
    println!("{:?}", report.metrics);
    Ok(())
}
