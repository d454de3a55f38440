//! Truncated backpropagation through time: each batch of long sequences is trained in chunks, and
//! the hidden state is carried between chunks. The loop accepts any task that is `Recurrent`.

use fulmen::Report;
use fulmen::prelude::*;

/// The interface that the loop requires of its task.
trait Recurrent: Task<Batch = (Tensor, Tensor)> {
    /// Returns the loss of `chunk` and its final hidden state.
    fn chunk_step(&mut self, chunk: &Self::Batch, hidden: Option<&Tensor>) -> (Tensor, Tensor);
}

fn run_truncated_bptt<T: Recurrent>(
    run: &mut Run,
    task: TaskKey<T>,
    chunk_length: i64,
) -> Result<()> {
    run.training(|run| {
        while run.next_epoch()? {
            while let Some(batch) = run.next_batch()? {
                let (inputs, targets): &T::Batch = batch.downcast()?;
                let (inputs, targets) =
                    (inputs.split(chunk_length, 1), targets.split(chunk_length, 1));
                // The run checkpoints the hidden state, so it can resume between two chunks.
                run.set_tensor("hidden", None);
                while let Some(index) = run.next_index("chunk", inputs.len())? {
                    let chunk = (inputs[index].shallow_clone(), targets[index].shallow_clone());
                    let mut hidden = run.saved_tensor("hidden");
                    run.train_batch_with(task, &chunk, |task, cx| {
                        let (loss, next) = task.chunk_step(&chunk, hidden.as_ref());
                        cx.log("train_loss", &loss).on_step(false);
                        hidden = Some(next);
                        Ok(loss.into())
                    })?;
                    run.set_tensor("hidden", hidden.as_ref());
                }
            }
        }
        Ok(())
    })
}

#[derive(Module)]
struct Elman {
    input: nn::Linear,
    recurrence: nn::Linear,
    output: nn::Linear,
}

impl Recurrent for Elman {
    fn chunk_step(
        &mut self,
        (inputs, targets): &Self::Batch,
        hidden: Option<&Tensor>,
    ) -> (Tensor, Tensor) {
        let projected = self.input.forward(inputs);
        let mut hidden =
            hidden.map_or_else(|| projected.select(1, 0).zeros_like(), Tensor::shallow_clone);
        let mut states = Vec::new();
        for input in projected.unbind(1) {
            hidden = (input + self.recurrence.forward(&hidden)).tanh();
            states.push(hidden.shallow_clone());
        }
        let predicted = self.output.forward(&Tensor::stack(&states, 1));
        ((predicted - targets).square().mean(Kind::Float), hidden)
    }
}

#[fulmen::hooks]
impl Task for Elman {
    type Batch = (Tensor, Tensor);

    fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
        Ok(Adam::new(self.parameters(), 1e-2).into())
    }
}

/// Trains the network to output its input with a delay of two steps. At the start of a chunk, this
/// requires the previous chunk's hidden state.
pub fn train(trainer: Trainer) -> Result<Report> {
    fulmen::seed_everything(1);
    let inputs = Tensor::randn([256, 24, 1], (Kind::Float, Device::Cpu));
    let targets = inputs.constant_pad_nd([0, 0, 2, -2]);
    let loader = DataLoader::new(TensorDataset::new((inputs, targets))?, 16).shuffle(true);
    let mut model = Elman {
        input: nn::Linear::new(1, 16),
        recurrence: nn::Linear::new(16, 16),
        output: nn::Linear::new(16, 1),
    };
    let task = TaskKey::of(&model);
    trainer
        .gradient_clip_val(1.0)
        .fit_with(&mut model, loader, |run| run_truncated_bptt(run, task, 8))
}

fn main() -> Result<()> {
    let report = train(Trainer::new().max_epochs(8))?;
    println!("The mean squared error is {:.4}.", report.metrics["train_loss"]);
    Ok(())
}
