//! A GAN that learns a two-dimensional Gaussian. Its step runs the generator once, and uses the
//! output for both optimizers.

use fulmen::Report;
use fulmen::prelude::*;

const LATENT_DIM: i64 = 4;
const DATA_MEAN: [f32; 2] = [2.0, -1.0];

/// A generator and a discriminator.
#[derive(Module)]
pub struct Gan {
    generator: nn::Sequential,
    discriminator: nn::Sequential,
}

fn build_mlp(inputs: i64, outputs: i64) -> nn::Sequential {
    nn::Sequential::new()
        .then(nn::Linear::new(inputs, 16))
        .then(nn::LeakyReLU::new(0.2))
        .then(nn::Linear::new(16, outputs))
}

impl Default for Gan {
    fn default() -> Self {
        Self { generator: build_mlp(LATENT_DIM, 2), discriminator: build_mlp(2, 1) }
    }
}

impl Gan {
    /// The discriminator's logistic loss on `samples`, where `label` is 1 (real) or -1 (fake).
    fn compute_adversarial_loss(&self, samples: &Tensor, label: f64) -> Tensor {
        (self.discriminator.forward(samples) * -label).softplus().mean(Kind::Float)
    }

    /// Optimizes both networks on one batch.
    pub fn step(
        &mut self,
        real: &Tensor,
        noise: &Tensor,
        cx: &mut TrainContext,
    ) -> Result<Outcome> {
        let fake = self.generator.forward(noise);

        // Backward reaches only the named optimizer's parameters, so `fake` needs no `detach`.
        let d_loss =
            self.compute_adversarial_loss(real, 1.0) + self.compute_adversarial_loss(&fake, -1.0);
        cx.log("d_loss", &d_loss);
        cx.optimize(self, "discriminator", d_loss)?;

        let g_loss = self.compute_adversarial_loss(&fake, 1.0);
        cx.log("g_loss", &g_loss);
        cx.optimize(self, "generator", g_loss)?;
        Ok(Outcome::Optimized)
    }
}

fn sample_noise(sample_count: i64, device: Device) -> Tensor {
    Tensor::randn([sample_count, LATENT_DIM], (Kind::Float, device))
}

#[fulmen::hooks]
impl Task for Gan {
    type Batch = Tensor;

    fn training_step(&mut self, real: &Tensor, cx: &mut TrainContext) -> Result<Outcome> {
        self.step(real, &sample_noise(real.size()[0], cx.device()), cx)
    }

    fn on_train_epoch_end(&mut self, cx: &mut Context) -> Result<()> {
        let mean = self.generator.forward(&sample_noise(1024, cx.device())).mean_dim(
            0,
            false,
            Kind::Float,
        );
        let data_mean = Tensor::from_slice(&DATA_MEAN).to_device(cx.device());
        cx.log("distance", (mean - data_mean).norm());
        Ok(())
    }

    fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
        let adam =
            |network: &nn::Sequential| Adam::new(network.parameters(), 5e-3).betas((0.5, 0.999));
        Ok(Optimizers::default()
            .with("generator", adam(&self.generator))
            .with("discriminator", adam(&self.discriminator)))
    }
}

/// Trains the GAN, accumulating gradients over two batches.
pub fn train(trainer: Trainer) -> Result<Report> {
    fulmen::seed_everything(1);
    let real =
        Tensor::randn([4096, 2], (Kind::Float, Device::Cpu)) * 0.5 + Tensor::from_slice(&DATA_MEAN);
    let loader = DataLoader::new(TensorDataset::new(real)?, 32).shuffle(true);
    trainer.accumulate_grad_batches(2).fit(&mut Gan::default(), loader)
}

fn main() -> Result<()> {
    let report = train(Trainer::new().max_epochs(20))?;
    println!(
        "Distance between the generated mean and the data mean: {:.2}",
        report.metrics["distance"]
    );
    Ok(())
}
