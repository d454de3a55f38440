//! A streaming loader for Parquet datasets that are larger than memory.

mod files;
mod order;
mod rows;

pub use files::ParquetFiles;
pub use rows::ParquetRows;

use super::workers::Workers;
use super::{Batch, BatchType, Data, Loader, Loaders, NoBatch, Pass, Shard};
use crate::nn::{Module, State};
use crate::{Context, Result};
use anyhow::{Context as _, ensure};
use fulmen_engine::config_error;
use order::{Order, Window};
use std::collections::BTreeMap;
use std::sync::Arc;

type Transform = dyn Fn(ParquetRows) -> Result<Box<dyn Batch>>;

/// Streams the rows of many Parquet files, with only a few buffers in memory.
///
/// The order depends only on the run's seed, the epoch and the initial world size, so a resume is
/// a seek. In training, each rank reads only its shard.
///
/// ```no_run
/// use fulmen::data::{ParquetFiles, ParquetLoader};
///
/// let files = ParquetFiles::open("data/train", &["pixels", "label"])?;
/// let loader = ParquetLoader::new(files, 64, |rows| {
///     Ok((rows.tensor("pixels")? / 255.0, rows.tensor("label")?))
/// });
/// let loader = loader.shuffle_buffer(50_000).num_workers(2);
/// # fulmen::Result::<()>::Ok(())
/// ```
pub struct ParquetLoader {
    files: Arc<ParquetFiles>,
    transform: Box<Transform>,
    batch_type: BatchType,
    batch_size: usize,
    shuffle_buffer: usize,
    drop_last: bool,
    num_workers: usize,
    shard: Shard,
    pass: Option<PassState>,
}

struct PassState {
    order: Arc<Order>,
    step: usize,
    /// For each partition: the current window, its rows and their shuffled indices.
    buffers: BTreeMap<usize, (Window, ParquetRows, Vec<usize>)>,
    readers: Option<Workers<ParquetRows>>,
}

impl ParquetLoader {
    /// Loads batches in file order. `transform` builds each batch from its rows. It runs on the
    /// training thread, where libtorch's RNG is seeded per batch.
    pub fn new<B: Batch>(
        files: ParquetFiles,
        batch_size: usize,
        transform: impl Fn(ParquetRows) -> Result<B> + 'static,
    ) -> Self {
        Self {
            files: Arc::new(files),
            transform: Box::new(move |rows| Ok(Box::new(transform(rows)?))),
            batch_type: BatchType::of::<B>(),
            batch_size,
            shuffle_buffer: 0,
            drop_last: false,
            num_workers: 0,
            shard: Shard::default(),
            pass: None,
        }
    }

    /// Shuffles each training epoch in buffers of this many rows, each filled from 16 random
    /// blocks of rows. 0 disables shuffling.
    pub fn shuffle_buffer(self, rows: usize) -> Self {
        Self { shuffle_buffer: rows, ..self }
    }

    /// Drops the last batch if it is incomplete.
    pub fn drop_last(self, drop_last: bool) -> Self {
        Self { drop_last, ..self }
    }

    /// Prefetches on this many threads, each of which holds one more buffer.
    pub fn num_workers(self, num_workers: usize) -> Self {
        Self { num_workers, ..self }
    }

    fn global_batch_size(&self) -> usize {
        self.batch_size.saturating_mul(self.shard.batches_per_step).max(1)
    }

    /// The number of rows in one pass.
    fn used_row_count(&self) -> usize {
        self.files.len()
            - if self.drop_last { self.files.len() % self.global_batch_size() } else { 0 }
    }
}

impl From<ParquetLoader> for Data<'_> {
    fn from(loader: ParquetLoader) -> Self {
        Loaders::from(loader).into()
    }
}

impl Loader for ParquetLoader {
    fn batch_type(&self) -> BatchType {
        self.batch_type
    }

    fn num_batches(&self) -> Option<u64> {
        Some(self.used_row_count().div_ceil(self.global_batch_size()) as u64)
    }

    fn check(&self) -> Result<()> {
        if self.batch_size == 0 {
            return Err(config_error!("`batch_size` must be at least 1, got 0"));
        }
        Workers::<ParquetRows>::validate_worker_count(self.num_workers)?;
        let (row_count, batch_size) = (self.files.len(), self.global_batch_size());
        ensure!(row_count > 0, "the Parquet files have no rows");
        ensure!(
            self.used_row_count() > 0,
            "{row_count} rows do not fill one batch of {batch_size}: lower `batch_size` or disable `drop_last`"
        );
        Ok(())
    }

    fn shard(&mut self, shard: Shard) -> bool {
        self.shard = shard;
        true
    }

    fn start(&mut self, pass: Pass) -> Result<()> {
        self.check()?;
        self.pass = None;
        let (order, step) = (Arc::new(Order::new(self, pass)), pass.first_batch as usize);
        let spawn_readers = || {
            let (files, order) = (self.files.clone(), order.clone());
            let windows = {
                let order = order.clone();
                move || order.clone().iter_windows(step)
            };
            Workers::spawn(self.num_workers, 0, windows, move |window| {
                files.read_ranges(order.find_row_ranges(window))
            })
        };
        let readers = (self.num_workers > 0).then(spawn_readers).transpose()?;
        self.pass = Some(PassState { order, step, buffers: BTreeMap::new(), readers });
        Ok(())
    }

    fn next(&mut self, _: &mut dyn Module, _: &mut Context) -> Result<Option<Box<dyn Batch>>> {
        let PassState { order, step, buffers, readers } =
            self.pass.as_mut().context("`ParquetLoader::next` was called before `start`")?;
        if *step >= order.step_count() {
            return Ok(None);
        }
        let mut batch = self.files.create_empty_rows();
        for (window, positions) in order.find_segments(*step) {
            // The previous buffer is dropped before the next one is read, to bound memory.
            let cached =
                buffers.remove(&window.partition).filter(|(current, ..)| *current == window);
            let (_, rows, shuffled) = buffers.entry(window.partition).or_insert(match cached {
                Some(cached) => cached,
                None => {
                    let rows = readers.as_mut().map_or_else(
                        || self.files.read_ranges(order.find_row_ranges(window)),
                        Workers::next,
                    )?;
                    let shuffled = order.shuffle_window(window, rows.len());
                    (window, rows, shuffled)
                }
            });
            batch.extend_from(rows, &shuffled[positions]);
        }
        *step += 1;
        if batch.is_empty() {
            Ok(Some(Box::new(NoBatch)))
        } else {
            (self.transform)(batch).map(Some)
        }
    }

    fn finish(&mut self) {
        self.pass = None;
    }

    fn settings(&self) -> Result<State> {
        let mut settings = State::new();
        settings.put("samples", &self.files.len())?;
        settings.put("fingerprint", &format!("{:016x}", self.files.fingerprint()))?;
        settings.put("batch_size", &self.batch_size)?;
        settings.put("shuffle_buffer", &self.shuffle_buffer)?;
        settings.put("drop_last", &self.drop_last)?;
        Ok(settings)
    }
}
