//! Data sources of unknown length, such as a replay buffer or a generator.

use super::{Batch, BatchType, Loader, Pass, Shard};
use crate::nn::{Module, State};
use crate::{Context, Result};

/// A sequential source of batches. A stream runs on the training thread and may use the task.
/// `cx.rng()` and libtorch's RNG are seeded per batch.
pub trait Stream: 'static {
    /// The batch type that `next` returns.
    type Batch: Batch;

    /// Restricts the stream to one rank's shard, and returns whether it supports sharding. If it
    /// does not, each rank reads all batches and keeps every nth. Shards may differ in length.
    fn shard(&mut self, _shard: Shard) -> bool {
        false
    }

    /// Starts a new pass. Resuming in the middle of a pass calls `load_state_dict` instead.
    fn start(&mut self, _pass: Pass) -> Result<()> {
        Ok(())
    }

    /// Returns the next batch, or `None` on every call after the pass has ended.
    fn next(&mut self, task: &mut dyn Module, cx: &mut Context) -> Result<Option<Self::Batch>>;

    /// Returns the stream's position and any other state that determines subsequent batches.
    fn state_dict(&self) -> Result<State>;

    /// Restores the result of `state_dict`.
    fn load_state_dict(&mut self, state: &State) -> Result<()>;
}

/// Adapts a [`Stream`] to a loader. Use `limit_train_batches` to set the epoch length of an
/// infinite stream.
pub struct StreamLoader<S>(pub S);

impl<S: Stream> Loader for StreamLoader<S> {
    fn batch_type(&self) -> BatchType {
        BatchType::of::<S::Batch>()
    }

    fn num_batches(&self) -> Option<u64> {
        None
    }

    fn shard(&mut self, shard: Shard) -> bool {
        self.0.shard(shard)
    }

    fn start(&mut self, pass: Pass) -> Result<()> {
        if pass.first_batch == 0 { self.0.start(pass) } else { Ok(()) }
    }

    fn next(&mut self, task: &mut dyn Module, cx: &mut Context) -> Result<Option<Box<dyn Batch>>> {
        Ok(self.0.next(task, cx)?.map(|batch| Box::new(batch) as _))
    }

    fn state_dict(&self) -> Result<State> {
        self.0.state_dict()
    }

    fn load_state_dict(&mut self, state: &State) -> Result<()> {
        self.0.load_state_dict(state)
    }
}
