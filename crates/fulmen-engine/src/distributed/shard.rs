//! A process's position among the ranks, and its part of the data.

use serde::{Deserialize, Serialize};
use std::ops::Range;

/// A process's position among the ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct World {
    /// Its global rank.
    pub rank: usize,
    /// Its rank on its node.
    pub local_rank: usize,
    /// The number of ranks.
    pub size: usize,
}

impl World {
    /// The position of `rank` among `size` ranks.
    pub const fn new(rank: usize, local_rank: usize, size: usize) -> Self {
        Self { rank, local_rank, size }
    }
}

/// The part of each step's samples that one rank processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shard {
    /// The rank.
    pub rank: usize,
    /// The number of ranks.
    pub ranks: usize,
    /// The number of samples of a step, over all ranks, divided by `batch_size`. It is the number
    /// of ranks with which the run started, or 1 under `dp`.
    pub batches_per_step: usize,
}

impl Default for Shard {
    /// All samples.
    fn default() -> Self {
        Self { rank: 0, ranks: 1, batches_per_step: 1 }
    }
}

impl Shard {
    /// This rank's indices among the `samples` of a step. The lengths differ by at most 1.
    pub fn part(self, samples: usize) -> Range<usize> {
        split_range(samples, self.ranks, self.rank)
    }
}

/// Splits `0..length` into `count` consecutive ranges, longer ones first, and returns one.
pub fn split_range(length: usize, count: usize, index: usize) -> Range<usize> {
    let get_start = |index: usize| index * (length / count) + index.min(length % count);
    get_start(index)..get_start(index + 1)
}
