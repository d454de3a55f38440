//! Distributes the batches of a loader that cannot shard itself. Each rank reads all batches and
//! keeps every nth, so all ranks have the same state, and any number of ranks can resume from it.

use crate::api::{Adapter, Context, Loader, Pass};
use crate::backend::{Batch, State};
use crate::base::seed;
use crate::distributed::Shard;
use anyhow::Result;

const POSITION_KEY: &str = "dealt_batches";

pub(super) struct RoundRobin {
    shard: Shard,
    seed: u64,
    /// During a pass: the number of steps served, and of inner batches consumed.
    position: Option<(u64, u64)>,
}

impl RoundRobin {
    pub fn new(shard: Shard) -> Self {
        Self { shard, seed: 0, position: None }
    }

    pub fn count_steps(&self, inner_count: u64) -> u64 {
        let (steps, consumed) = self.position.unwrap_or_default();
        steps + inner_count.saturating_sub(consumed).div_ceil(self.shard.ranks as u64)
    }

    /// Returns the pass for the inner loader.
    pub fn start_pass(&mut self, pass: Pass) -> Pass {
        let (steps, consumed) = self.position.filter(|_| pass.first_batch > 0).unwrap_or_default();
        // A resume may fetch the batch of the last step again.
        let repeated = steps.saturating_sub(pass.first_batch) * self.shard.ranks as u64;
        let consumed = consumed.saturating_sub(repeated);
        (self.seed, self.position) = (pass.seed, Some((pass.first_batch, consumed)));
        Pass { first_batch: consumed, ..pass }
    }

    pub fn fetch_batch<B: Adapter>(
        &mut self,
        inner: &mut B::Loader,
        task: &mut B::Task,
        cx: &mut Context<B>,
    ) -> Result<Option<Box<B::Batch>>> {
        let (steps, consumed) = self.position.unwrap_or_default();
        let mut local = None;
        for rank in 0..self.shard.ranks {
            let seed = seed::mix([self.seed, consumed + rank as u64]);
            let Some(batch) = cx.with_seed(seed, |cx| inner.fetch_batch(task, cx))? else { break };
            local = match rank == self.shard.rank {
                true => Some(batch),
                false => local.or_else(|| Some(B::Batch::create_empty())),
            };
        }
        if local.is_some() {
            self.position = Some((steps + 1, consumed + self.shard.ranks as u64));
        }
        Ok(local)
    }

    pub fn finish_pass(&mut self) {
        self.position = None;
    }

    pub fn save_position<B: Adapter>(&self, state: &mut State<B>) -> Result<()> {
        state.put(POSITION_KEY, &self.position)
    }

    /// Removes the position from `state`. A single process stores none, and has consumed
    /// `fetched_count` batches of its pass.
    pub fn take_position<B: Adapter>(
        &mut self,
        state: &mut State<B>,
        fetched_count: Option<u64>,
    ) -> Result<()> {
        self.position = match state.contains(POSITION_KEY) {
            true => state.get(POSITION_KEY)?,
            false => fetched_count.map(|count| (count, count)),
        };
        state.remove(POSITION_KEY);
        Ok(())
    }
}
