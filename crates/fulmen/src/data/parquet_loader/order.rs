//! The row order of a pass. It is a pure function of the step, so a pass can start at any step.
//!
//! The rows are split into blocks, which are shuffled. That sequence is split into one partition per
//! rank of the initial world size, and each partition into windows, whose rows are shuffled. A step
//! takes the next `batch_size` rows of each partition, and each rank takes its shard of those.

use super::ParquetLoader;
use crate::data::{Pass, Shard, permutation};
use crate::seed;
use fulmen_engine::distributed::split_range;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

const BLOCKS_PER_WINDOW: usize = 16;
/// Bounds the memory of the block permutation.
const MAX_BLOCKS: usize = 1 << 20;
const UNSHUFFLED_WINDOW_SIZE: usize = 8192;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Window {
    pub partition: usize,
    index: usize,
}

pub(super) struct Order {
    used_row_count: usize,
    total_row_count: usize,
    global_batch_size: usize,
    partition_count: usize,
    window_size: usize,
    block_size: usize,
    /// A permutation of the full blocks. An incomplete block stays last.
    block_order: Vec<usize>,
    /// The first row of block 0. It varies by epoch, so that `drop_last` drops different rows.
    row_offset: usize,
    seed: Option<u64>,
    shard: Shard,
}

/// Splits `range` at each multiple of `size`, into chunk indices and ranges within those chunks.
fn split_into_chunks(
    range: Range<usize>,
    size: usize,
) -> impl Iterator<Item = (usize, Range<usize>)> {
    let indices =
        if range.is_empty() { 0..0 } else { range.start / size..range.end.div_ceil(size) };
    indices.map(move |index| {
        (index, range.start.saturating_sub(index * size)..size.min(range.end - index * size))
    })
}

impl Order {
    pub fn new(loader: &ParquetLoader, pass: Pass) -> Self {
        let seed = (pass.training && loader.shuffle_buffer > 0).then_some(pass.seed);
        let window_size = seed.map_or(UNSHUFFLED_WINDOW_SIZE, |_| loader.shuffle_buffer);
        let row_count = loader.files.len();
        let block_size = seed.map_or(row_count, |_| {
            window_size.div_ceil(BLOCKS_PER_WINDOW).max(row_count.div_ceil(MAX_BLOCKS))
        });
        Self {
            used_row_count: loader.used_row_count(),
            total_row_count: row_count,
            global_batch_size: loader.global_batch_size(),
            // Predictions must be in file order.
            partition_count: if pass.training { loader.shard.batches_per_step } else { 1 },
            window_size,
            block_size,
            block_order: seed
                .map_or_else(Vec::new, |seed| permutation(row_count / block_size, seed)),
            row_offset: seed
                .map_or(0, |seed| (seed::mix([seed]) % row_count.max(1) as u64) as usize),
            seed,
            shard: loader.shard,
        }
    }

    pub fn step_count(&self) -> usize {
        self.used_row_count.div_ceil(self.global_batch_size)
    }

    /// This rank's rows of `step`, as ranges of positions within windows.
    pub fn find_segments(&self, step: usize) -> Vec<(Window, Range<usize>)> {
        let size = self.global_batch_size.min(self.used_row_count - step * self.global_batch_size);
        let rank_rows = self.shard.part(size);
        let consumed_count = step * (self.global_batch_size / self.partition_count);
        let split_partition = |partition| {
            let rows = split_range(size, self.partition_count, partition);
            let to_position =
                |row: usize| consumed_count + row.clamp(rows.start, rows.end) - rows.start;
            split_into_chunks(
                to_position(rank_rows.start)..to_position(rank_rows.end),
                self.window_size,
            )
            .map(move |(index, positions)| (Window { partition, index }, positions))
        };
        (0..self.partition_count).flat_map(split_partition).collect()
    }

    /// The windows that this rank reads from `first_step` on, in order of first use.
    pub fn iter_windows(self: Arc<Self>, first_step: usize) -> impl Iterator<Item = Window> {
        let mut current = BTreeMap::new();
        let segments =
            (first_step..self.step_count()).flat_map(move |step| self.find_segments(step));
        segments
            .map(|(window, _)| window)
            .filter(move |window| current.insert(window.partition, *window) != Some(*window))
    }

    /// The global row ranges that fill `window`.
    pub fn find_row_ranges(&self, window: Window) -> Vec<Range<usize>> {
        let partition = split_range(self.used_row_count, self.partition_count, window.partition);
        let start = partition.start + window.index * self.window_size;
        let to_global_ranges = |(block, rows): (usize, Range<usize>)| {
            let first =
                self.block_order.get(block).unwrap_or(&block) * self.block_size + self.row_offset;
            split_into_chunks(first + rows.start..first + rows.end, self.total_row_count)
                .map(|(_, rows)| rows)
        };
        split_into_chunks(
            start..partition.end.min(start.saturating_add(self.window_size)),
            self.block_size,
        )
        .flat_map(to_global_ranges)
        .collect()
    }

    pub fn shuffle_window(&self, window: Window, row_count: usize) -> Vec<usize> {
        match self.seed {
            Some(seed) => permutation(
                row_count,
                seed::mix([seed, window.partition as u64, window.index as u64]),
            ),
            None => (0..row_count).collect(),
        }
    }
}
