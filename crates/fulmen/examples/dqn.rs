//! Deep Q-learning in a 1-D grid world with a reward in the last cell. The data is a stream that
//! steps the environment with the task's network and samples from a replay buffer.

use fulmen::Report;
use fulmen::data::{Stream, StreamLoader};
use fulmen::prelude::*;
use std::collections::VecDeque;

const CELL_COUNT: i64 = 6;
const DISCOUNT: f64 = 0.9;

#[derive(Module)]
struct Agent {
    online: nn::Linear,
    target: nn::Linear,
}

fn compute_q_values(network: &nn::Linear, cells: &Tensor) -> Tensor {
    network.forward(&cells.one_hot(CELL_COUNT).to_kind(Kind::Float))
}

#[derive(Batch)]
struct Transitions {
    state: Tensor,
    action: Tensor,
    next_state: Tensor,
}

#[fulmen::hooks]
impl Task for Agent {
    type Batch = Transitions;

    fn training_step(&mut self, batch: &Transitions, cx: &mut TrainContext) -> Result<Outcome> {
        let next_q =
            compute_q_values(&self.target, &batch.next_state).amax(1, false).detach() * DISCOUNT;
        let target_q = next_q.masked_fill(&batch.next_state.eq(CELL_COUNT - 1), 1.0);
        let predicted_q = compute_q_values(&self.online, &batch.state).gather(
            1,
            &batch.action.unsqueeze(1),
            false,
        );
        cx.log("start_value", compute_q_values(&self.online, &batch.state.zeros_like()).max());
        Ok((predicted_q.squeeze_dim(1) - target_q).square().mean(Kind::Float).into())
    }

    fn on_train_epoch_end(&mut self, _: &mut Context) -> Result<()> {
        self.target.load_weights(&self.online.weights())
    }

    fn configure_optimizers(&self, _: &Context) -> Result<Optimizers> {
        Ok(Sgd::new(self.online.parameters(), 0.5).into())
    }
}

#[derive(Default)]
struct Replay {
    cell: i64,
    /// Transitions as `[cell, action, next_cell]`.
    buffer: VecDeque<[i64; 3]>,
}

impl Stream for Replay {
    type Batch = Transitions;

    fn next(&mut self, task: &mut dyn Module, cx: &mut Context) -> Result<Option<Transitions>> {
        let agent: &Agent =
            task.downcast_ref().ok_or_else(|| fulmen::anyhow!("the task is not an Agent"))?;
        let greedy_action =
            compute_q_values(&agent.online, &Tensor::from(self.cell).to_device(cx.device()))
                .argmax(0, false);
        let action = if cx.rng().random_bool(0.8) {
            cx.rng().random_range(0..2)
        } else {
            greedy_action.int64_value(&[])
        };
        let next = (self.cell + 2 * action - 1).max(0);
        self.buffer.push_front([self.cell, action, next]);
        self.buffer.truncate(500);
        self.cell = next % (CELL_COUNT - 1);

        let transitions: Vec<_> =
            (0..32).map(|_| self.buffer[cx.rng().random_range(0..self.buffer.len())]).collect();
        let column = |index| Tensor::from_slice2(&transitions).select(1, index);
        Ok(Some(Transitions { state: column(0), action: column(1), next_state: column(2) }))
    }

    fn state_dict(&self) -> Result<State> {
        let mut state = State::new();
        state.put("replay", &(self.cell, &self.buffer))?;
        Ok(state)
    }

    fn load_state_dict(&mut self, state: &State) -> Result<()> {
        (self.cell, self.buffer) = state.get("replay")?;
        Ok(())
    }
}

/// The stream is infinite, so the trainer's `limit_train_batches` sets the epoch length.
pub fn train(mut trainer: Trainer) -> Result<Report> {
    fulmen::seed_everything(1);
    let mut agent =
        Agent { online: nn::Linear::new(CELL_COUNT, 2), target: nn::Linear::new(CELL_COUNT, 2) };
    trainer.fit(&mut agent, StreamLoader(Replay::default()))
}

fn main() -> Result<()> {
    let start_value =
        train(Trainer::new().max_epochs(20).limit_train_batches(50))?.metrics["start_value"];
    println!(
        "Value of the start state: {start_value:.3} (optimal: {:.3}).",
        DISCOUNT.powi(CELL_COUNT as i32 - 2)
    );
    Ok(())
}
