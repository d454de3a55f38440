//! Batches a dataset, with seeded shuffling and optional prefetching on worker threads.

use super::workers::Workers;
use super::{Batch, BatchType, Dataset, Loader, NoBatch, Pass, Sample, Shard, permutation};
use crate::nn::{Module, State};
use crate::{Context, Result, panics, seed};
use anyhow::{Context as _, ensure};
use fulmen_engine::config_error;
use std::sync::Arc;

/// The maximum number of queued batches per worker.
const PREFETCH_FACTOR: usize = 2;

trait ErasedDataset: Send + Sync {
    fn len(&self) -> usize;
    fn fingerprint(&self) -> Option<u64>;
    fn fetch(&self, samples: &[Sample]) -> Result<Box<dyn Batch>>;
}

impl<D: Dataset> ErasedDataset for D {
    fn len(&self) -> usize {
        Dataset::len(self)
    }

    fn fingerprint(&self) -> Option<u64> {
        Dataset::fingerprint(self)
    }

    fn fetch(&self, samples: &[Sample]) -> Result<Box<dyn Batch>> {
        Ok(Box::new(Dataset::fetch(self, samples)?))
    }
}

/// Splits a [`Dataset`] into batches. The sample order and seeds depend only on the run's seed and
/// the epoch, so results are independent of `num_workers`, and a resume seeks directly to its
/// batch.
pub struct DataLoader {
    dataset: Arc<dyn ErasedDataset>,
    batch_type: BatchType,
    batch_size: usize,
    shuffle: bool,
    drop_last: bool,
    num_workers: usize,
    shard: Shard,
    active_pass: Option<ActivePass>,
}

impl Clone for DataLoader {
    fn clone(&self) -> Self {
        Self { dataset: self.dataset.clone(), active_pass: None, ..*self }
    }
}

impl DataLoader {
    /// Creates a loader that yields batches in dataset order and fetches on the training thread.
    pub fn new<D: Dataset>(dataset: D, batch_size: usize) -> Self {
        Self {
            dataset: Arc::new(dataset),
            batch_type: BatchType::of::<D::Batch>(),
            batch_size,
            shuffle: false,
            drop_last: false,
            num_workers: 0,
            shard: Shard::default(),
            active_pass: None,
        }
    }

    /// Reshuffles the samples in each training epoch. Evaluation and prediction always use dataset
    /// order.
    pub fn shuffle(self, shuffle: bool) -> Self {
        Self { shuffle, ..self }
    }

    /// Drops the last batch if it is incomplete.
    pub fn drop_last(self, drop_last: bool) -> Self {
        Self { drop_last, ..self }
    }

    /// Prefetches batches on `num_workers` threads. Useful when a fetch reads files or decodes
    /// data.
    pub fn num_workers(self, num_workers: usize) -> Self {
        Self { num_workers, ..self }
    }

    /// The number of samples per step, summed over all ranks.
    fn global_batch_size(&self) -> usize {
        self.batch_size.saturating_mul(self.shard.batches_per_step)
    }

    fn batch_count(&self) -> usize {
        let (len, size) = (self.dataset.len(), self.global_batch_size().max(1));
        if self.drop_last { len / size } else { len.div_ceil(size) }
    }
}

/// Determines the samples of each batch in one pass.
struct BatchPlan {
    dataset: Arc<dyn ErasedDataset>,
    order: Option<Vec<usize>>,
    global_batch_size: usize,
    shard: Shard,
    batch_count: usize,
    seed: u64,
}

impl BatchPlan {
    fn fetch_batch(&self, batch_index: usize) -> Result<Box<dyn Batch>> {
        let start = batch_index * self.global_batch_size;
        let create_sample = |position: usize| {
            let index = self.order.as_ref().map_or(position, |order| order[position]);
            Sample { index, seed: seed::mix([self.seed, index as u64]) }
        };
        let local_range = self.shard.part(self.global_batch_size.min(self.dataset.len() - start));
        let samples: Vec<Sample> =
            (start + local_range.start..start + local_range.end).map(create_sample).collect();
        if samples.is_empty() {
            return Ok(Box::new(NoBatch));
        }
        let _rng_guard = fulmen_sys::rng::fork(seed::mix([samples[0].seed]));
        // Floating-point reductions depend on the thread count, so use 1 on every fetching thread.
        let _thread_limit_guard = fulmen_sys::threads::limit_to_one();
        panics::catch(|| self.dataset.fetch(&samples))
    }
}

struct ActivePass {
    plan: Arc<BatchPlan>,
    next_index: usize,
    workers: Option<Workers<Box<dyn Batch>>>,
}

impl Loader for DataLoader {
    fn batch_type(&self) -> BatchType {
        self.batch_type
    }

    fn num_batches(&self) -> Option<u64> {
        Some(self.batch_count() as u64)
    }

    fn check(&self) -> Result<()> {
        let (len, size) = (self.dataset.len(), self.global_batch_size());
        if size == 0 {
            return Err(config_error!("`batch_size` must be at least 1, got 0"));
        }
        Workers::<()>::validate_worker_count(self.num_workers)?;
        ensure!(len > 0, "the dataset is empty");
        ensure!(
            self.batch_count() > 0,
            "the dataset has {len} samples, fewer than one batch of {size}: reduce `batch_size` or disable `drop_last`"
        );
        Ok(())
    }

    fn shard(&mut self, shard: Shard) -> bool {
        self.shard = shard;
        true
    }

    fn start(&mut self, pass: Pass) -> Result<()> {
        self.check()?;
        self.active_pass = None;
        let plan = Arc::new(BatchPlan {
            dataset: self.dataset.clone(),
            order: (self.shuffle && pass.training)
                .then(|| permutation(self.dataset.len(), pass.seed)),
            global_batch_size: self.global_batch_size(),
            shard: self.shard,
            batch_count: self.batch_count(),
            seed: pass.seed,
        });
        let first_index = pass.first_batch as usize;
        let (batch_indices, shared_plan) = (first_index..plan.batch_count, plan.clone());
        let spawn = || {
            Workers::spawn(
                self.num_workers,
                PREFETCH_FACTOR,
                move || batch_indices.clone(),
                move |batch_index| shared_plan.fetch_batch(batch_index),
            )
        };
        let workers = (self.num_workers > 0).then(spawn).transpose()?;
        self.active_pass = Some(ActivePass { plan, next_index: first_index, workers });
        Ok(())
    }

    fn next(&mut self, _: &mut dyn Module, _: &mut Context) -> Result<Option<Box<dyn Batch>>> {
        let active_pass =
            self.active_pass.as_mut().context("`DataLoader::next` was called before `start`")?;
        let batch_index = active_pass.next_index;
        if batch_index >= active_pass.plan.batch_count {
            return Ok(None);
        }
        active_pass.next_index += 1;
        active_pass
            .workers
            .as_mut()
            .map_or_else(|| active_pass.plan.fetch_batch(batch_index), Workers::next)
            .map(Some)
    }

    fn finish(&mut self) {
        self.active_pass = None;
    }

    fn resized(&self, batch_size: usize) -> Option<(Box<dyn Loader>, usize)> {
        let (sample_count, mut loader) = (self.dataset.len(), self.clone().drop_last(true));
        loader.batch_size = batch_size.min(sample_count.max(1));
        Some((Box::new(loader), sample_count))
    }

    fn settings(&self) -> Result<State> {
        let mut settings = State::new();
        settings.put("samples", &self.dataset.len())?;
        settings
            .put("fingerprint", &self.dataset.fingerprint().map(|hash| format!("{hash:016x}")))?;
        settings.put("batch_size", &self.batch_size)?;
        settings.put("shuffle", &self.shuffle)?;
        settings.put("drop_last", &self.drop_last)?;
        Ok(settings)
    }
}
