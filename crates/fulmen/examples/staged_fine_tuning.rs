//! Fine-tuning in two stages, each with its own optimizer, schedule and early stopping: first the
//! head on a frozen backbone, then all parameters at a lower learning rate.

use fulmen::Report;
use fulmen::nn::lr_scheduler::WarmupCosineLR;
use fulmen::prelude::*;

#[derive(Module)]
struct Regressor {
    backbone: nn::Sequential,
    head: nn::Linear,
}

impl Regressor {
    fn compute_loss(&self, (x, y): &(Tensor, Tensor)) -> Tensor {
        (self.head.forward(&self.backbone.forward(x)) - y).square().mean(Kind::Float)
    }
}

#[fulmen::hooks]
impl Task for Regressor {
    type Batch = (Tensor, Tensor);

    fn training_step(&mut self, batch: &Self::Batch, _: &mut TrainContext) -> Result<Outcome> {
        Ok(self.compute_loss(batch).into())
    }

    fn validation_step(&mut self, batch: &Self::Batch, cx: &mut Context) -> Result<()> {
        cx.log("val_loss", self.compute_loss(batch));
        Ok(())
    }

    /// Called for each stage. Checkpoints store the frozen flags, so this is correct on resume.
    fn configure_optimizers(&self, cx: &Context) -> Result<Optimizers> {
        let head_only =
            self.backbone.parameters().iter().all(|parameter| !parameter.is_trainable());
        let optimizer = match head_only {
            true => AdamW::new(self.head.parameters(), 5e-2),
            false => AdamW::new(self.parameters(), 2e-2),
        };
        let steps = cx.total_steps()?;
        Ok(Optimizers::from(optimizer).schedule(WarmupCosineLR::new(steps / 10, steps)))
    }
}

fn run_two_stages(run: &mut Run, task: TaskKey<Regressor>) -> Result<()> {
    run.scope("head", |run| {
        let backbone = &run.task(task)?.backbone;
        backbone.freeze();
        // In evaluation mode its batch statistics are frozen too.
        backbone.eval();
        run.restart(Restart::new().max_epochs(2))?;
        fulmen::loops::fit(run)
    })?;
    run.scope("all", |run| {
        let backbone = &run.task(task)?.backbone;
        backbone.unfreeze();
        backbone.train();
        run.restart(Restart::new())?;
        fulmen::loops::fit(run)
    })
}

fn create_loader(sample_count: i64) -> Result<DataLoader> {
    let x = Tensor::randn([sample_count, 4], (Kind::Float, Device::Cpu));
    let y = x.abs().sum_dim_intlist(1, true, Kind::Float);
    Ok(DataLoader::new(TensorDataset::new((x, y))?, 64).shuffle(true))
}

/// The second stage runs for the trainer's `max_epochs`.
pub fn train(trainer: Trainer) -> Result<Report> {
    fulmen::seed_everything(1);
    // A real backbone would get its weights from `Trainer::init_weights`.
    let backbone = nn::Sequential::new()
        .then(nn::Linear::new(4, 32))
        .then(nn::BatchNorm1d::new(32))
        .then(nn::ReLU::new());
    let mut model = Regressor { backbone, head: nn::Linear::new(32, 1) };
    let task = TaskKey::of(&model);
    let mut trainer = trainer.callback(EarlyStopping::new("val_loss"));
    trainer.fit_with(&mut model, (create_loader(1024)?, create_loader(256)?), |run| {
        run_two_stages(run, task)
    })
}

fn main() -> Result<()> {
    let metrics = train(Trainer::new().max_epochs(10))?.metrics;
    println!(
        "val_loss: {:.3} after training the head, {:.3} after training all parameters",
        metrics["head/val_loss"], metrics["all/val_loss"]
    );
    Ok(())
}
