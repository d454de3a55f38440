//! Gradients through `Kept` tensors, and the lifetime of their autograd graphs.

use fulmen::Accelerator;
use fulmen::prelude::*;

/// Computes `hidden = weight * x`, and minimises `hidden + hidden² / 2`.
#[derive(Module)]
struct Regularised {
    weight: nn::Param,
    hidden: nn::Kept,
    running_sum: nn::Kept,
}

#[fulmen::forward]
impl Regularised {
    fn forward(&self, x: &Tensor) -> Tensor {
        let hidden = x * &*self.weight;
        self.hidden.keep(&hidden);
        self.running_sum.keep(&self.running_sum.get().map_or(hidden.copy(), |sum| sum + &hidden));
        hidden.mean(Kind::Float)
    }
}

#[fulmen::hooks]
impl Task for Regularised {
    type Batch = Tensor;

    fn training_step(&mut self, x: &Tensor, _: &mut TrainContext) -> Result<Outcome> {
        let has_graph = |kept: &nn::Kept| kept.get().is_some_and(|tensor| tensor.requires_grad());
        assert!(!has_graph(&self.hidden) && !has_graph(&self.running_sum));
        let loss = self.forward(x);
        Ok((loss + self.hidden.get().unwrap().square().mean(Kind::Float) / 2.0).into())
    }

    fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
        Ok(Sgd::new(self.parameters(), 0.125).into())
    }
}

fn fit_model(accumulation: u64) -> Result<Regularised> {
    let weight = nn::Param::new(Tensor::from(3f32));
    let mut model = Regularised { weight, hidden: nn::Kept::new(), running_sum: nn::Kept::new() };
    let loader = DataLoader::new(TensorDataset::new(Tensor::from_slice(&[2f32, 1.0]))?, 1);
    let trainer = Trainer::new().accelerator(Accelerator::Cpu).max_epochs(1).num_threads(1);
    let trainer = trainer.logger(false).enable_checkpointing(false).enable_progress_bar(false);
    trainer.accumulate_grad_batches(accumulation).fit(&mut model, loader)?;
    Ok(model)
}

#[test]
fn regulariser_on_kept_tensor_has_gradient() -> Result<()> {
    // The gradient is `x + weight * x²`: 14, then 2.25; accumulated, the mean of 14 and 4.
    assert_eq!(fit_model(1)?.weight.double_value(&[]), 0.96875);
    assert_eq!(fit_model(2)?.weight.double_value(&[]), 1.875);
    Ok(())
}

#[test]
fn kept_tensor_is_detached_after_its_batch_and_retains_its_value() -> Result<()> {
    let running_sum = fit_model(1)?.running_sum.get().unwrap();
    assert!(!running_sum.requires_grad());
    assert_eq!(running_sum.double_value(&[0]), 6.0 + 1.25);
    Ok(())
}
