//! K-fold cross-validation: trains one model per fold, then tests the models as an ensemble.

use fulmen::Report;
use fulmen::data::Subset;
use fulmen::prelude::*;
use std::sync::Arc;

const FOLD_COUNT: usize = 3;

#[derive(Module)]
struct Classifier {
    layers: nn::Sequential,
}

#[fulmen::hooks]
impl Task for Classifier {
    type Batch = (Tensor, Tensor);

    fn training_step(&mut self, (x, y): &Self::Batch, _: &mut TrainContext) -> Result<Outcome> {
        Ok(self.layers.forward(x).cross_entropy_for_logits(y).into())
    }

    fn validation_step(&mut self, (x, y): &Self::Batch, cx: &mut Context) -> Result<()> {
        let logits = self.layers.forward(x);
        cx.log("val_loss", logits.cross_entropy_for_logits(y));
        cx.log("val_acc", logits.accuracy_for_logits(y));
        Ok(())
    }

    fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
        Ok(Adam::new(self.parameters(), 2e-2).into())
    }
}

fn cross_validate(
    run: &mut Run,
    task: TaskKey<Classifier>,
    data: &Arc<TensorDataset>,
    test: DataLoader,
) -> Result<()> {
    run.snapshot("untrained")?;
    let mut accuracies = Vec::new();
    for fold in 0..FOLD_COUNT {
        // On resume, a completed scope returns its stored accuracy without running again.
        accuracies.push(run.scope(&format!("fold{fold}"), |run| {
            let subset = |held_out: bool| {
                Subset::new(
                    data.clone(),
                    (0..data.len()).filter(|i| (i % FOLD_COUNT == fold) == held_out),
                )
            };
            run.set_loaders(Stage::Fit, DataLoader::new(subset(false)?, 32).shuffle(true))?;
            run.set_loaders(Stage::Validate, DataLoader::new(subset(true)?, 256))?;
            run.restart(Restart::new().from_snapshot("untrained"))?;
            fulmen::loops::fit(run)?;
            run.snapshot(&format!("fold{fold}"))?;
            run.context().metric("val_acc")
        })?);
    }
    run.context().log("mean_val_acc", accuracies.iter().sum::<f64>() / FOLD_COUNT as f64);

    run.set_loaders(Stage::Test, test)?;
    run.evaluating(Stage::Test, |run| {
        while let Some(batch) = run.next_eval_batch()? {
            let (x, y): &(Tensor, Tensor) = batch.downcast()?;
            let mut probabilities = Vec::new();
            for fold in 0..FOLD_COUNT {
                run.restore(&format!("fold{fold}"))?;
                probabilities.push(run.task(task)?.layers.forward(x).softmax(1, Kind::Float));
            }
            let ensemble = Tensor::stack(&probabilities, 0).mean_dim(0, false, Kind::Float);
            run.eval_batch_with(task, &*batch, |_, cx| {
                cx.log("ensemble_acc", ensemble.accuracy_for_logits(y));
                Ok(())
            })?;
        }
        Ok(())
    })
}

/// Points whose class is whether their two coordinates have the same sign.
fn generate_dataset(sample_count: i64) -> Result<TensorDataset> {
    let x = Tensor::randn([sample_count, 2], (Kind::Float, Device::Cpu));
    let y = x.prod_dim_int(1, false, Kind::Float).gt(0.0).to_kind(Kind::Int64);
    TensorDataset::new((x, y))
}

/// Trains every fold and tests the ensemble.
pub fn train(mut trainer: Trainer) -> Result<Report> {
    fulmen::seed_everything(1);
    let (data, test) =
        (Arc::new(generate_dataset(900)?), DataLoader::new(generate_dataset(300)?, 128));
    let layers = nn::Sequential::new()
        .then(nn::Linear::new(2, 32))
        .then(nn::ReLU::new())
        .then(nn::Linear::new(32, 2));
    let mut model = Classifier { layers };
    let task = TaskKey::of(&model);
    trainer.fit_with(&mut model, (), |run| cross_validate(run, task, &data, test))
}

fn main() -> Result<()> {
    for (name, value) in train(Trainer::new().max_epochs(8))?.metrics {
        println!("{name} {value:.3}");
    }
    Ok(())
}
