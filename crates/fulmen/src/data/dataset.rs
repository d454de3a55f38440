//! Indexable datasets and their adapters.

use super::{Batch, Collate};
use crate::{Result, Rng};
use anyhow::ensure;
use rand::{Rng as _, SeedableRng};
use std::sync::Arc;
use xxhash_rust::xxh3::Xxh3;

/// One sample to fetch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sample {
    /// The index in the dataset.
    pub index: usize,
    /// The seed for augmentation. It depends only on the run's seed, the epoch and `index`.
    pub seed: u64,
}

impl Sample {
    /// Returns a random number generator seeded with `seed`.
    pub fn rng(&self) -> Rng {
        Rng::seed_from_u64(self.seed)
    }
}

/// A dataset of known length, fetched one batch at a time, possibly from several threads.
pub trait Dataset: Send + Sync + 'static {
    /// The batch type that `fetch` returns.
    type Batch: Batch;

    /// The number of samples.
    fn len(&self) -> usize;

    /// Whether there are no samples.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Builds the batch for `samples`. Return copies, not views, because steps may modify a batch
    /// in place. libtorch's RNG is seeded per batch on the calling thread.
    fn fetch(&self, samples: &[Sample]) -> Result<Self::Batch>;

    /// Returns a hash of the contents, if cheap to compute, so that a resume detects changed data.
    fn fingerprint(&self) -> Option<u64> {
        None
    }

    /// Applies `transform` to each batch.
    fn map<F, B>(self, transform: F) -> Map<Self, F>
    where
        Self: Sized,
        F: Fn(Self::Batch, &[Sample]) -> Result<B> + Send + Sync + 'static,
        B: Batch,
    {
        Map { dataset: self, transform }
    }
}

impl<D: Dataset + ?Sized> Dataset for Arc<D> {
    type Batch = D::Batch;

    fn len(&self) -> usize {
        (**self).len()
    }

    fn fetch(&self, samples: &[Sample]) -> Result<D::Batch> {
        (**self).fetch(samples)
    }

    fn fingerprint(&self) -> Option<u64> {
        (**self).fingerprint()
    }
}

/// The dataset returned by [`Dataset::map`].
#[derive(Clone)]
pub struct Map<D, F> {
    dataset: D,
    transform: F,
}

impl<D, F, B> Dataset for Map<D, F>
where
    D: Dataset,
    F: Fn(D::Batch, &[Sample]) -> Result<B> + Send + Sync + 'static,
    B: Batch,
{
    type Batch = B;

    fn len(&self) -> usize {
        self.dataset.len()
    }

    fn fetch(&self, samples: &[Sample]) -> Result<B> {
        (self.transform)(self.dataset.fetch(samples)?, samples)
    }

    fn fingerprint(&self) -> Option<u64> {
        self.dataset.fingerprint()
    }
}

/// A dataset defined by a function that reads one sample, like PyTorch's `__getitem__`. libtorch's
/// RNG is seeded per sample.
///
/// ```
/// use fulmen::{data::ByItem, prelude::*};
/// let squares = ByItem::new(10, |sample| Ok((sample.index as f32, sample.index.pow(2) as f32)));
/// let loader = DataLoader::new(squares, 4);
/// ```
#[derive(Clone)]
pub struct ByItem<F> {
    len: usize,
    read: F,
}

impl<F: Fn(Sample) -> Result<I>, I: Collate> ByItem<F> {
    /// Creates a dataset of `len` samples, each loaded by `read`.
    pub fn new(len: usize, read: F) -> Self {
        Self { len, read }
    }
}

impl<F: Fn(Sample) -> Result<I> + Send + Sync + 'static, I: Collate> Dataset for ByItem<F> {
    type Batch = I::Batch;

    fn len(&self) -> usize {
        self.len
    }

    fn fetch(&self, samples: &[Sample]) -> Result<I::Batch> {
        let read = |sample: &Sample| {
            let _rng_guard = fulmen_sys::rng::fork(sample.seed);
            (self.read)(*sample).map_err(|error| error.context(format!("sample {}", sample.index)))
        };
        I::collate(samples.iter().map(read).collect::<Result<_>>()?)
    }
}

/// A subset of another dataset, selected by index.
pub struct Subset<D> {
    dataset: Arc<D>,
    indices: Arc<[usize]>,
}

impl<D> Clone for Subset<D> {
    fn clone(&self) -> Self {
        Self { dataset: self.dataset.clone(), indices: self.indices.clone() }
    }
}

impl<D: Dataset> Subset<D> {
    /// Selects the samples at `indices`, in that order.
    pub fn new(dataset: Arc<D>, indices: impl IntoIterator<Item = usize>) -> Result<Self> {
        let (indices, len): (Arc<[usize]>, _) = (indices.into_iter().collect(), dataset.len());
        if let Some(max_index) = indices.iter().max() {
            ensure!(
                *max_index < len,
                "subset index {max_index} is out of range: the dataset has {len} samples"
            );
        }
        Ok(Self { dataset, indices })
    }
}

impl<D: Dataset> Dataset for Subset<D> {
    type Batch = D::Batch;

    fn len(&self) -> usize {
        self.indices.len()
    }

    fn fetch(&self, samples: &[Sample]) -> Result<D::Batch> {
        let map_index = |sample: &Sample| Sample { index: self.indices[sample.index], ..*sample };
        self.dataset.fetch(&samples.iter().map(map_index).collect::<Vec<_>>())
    }

    fn fingerprint(&self) -> Option<u64> {
        let mut hash = Xxh3::with_seed(self.dataset.fingerprint().unwrap_or(0));
        self.indices.iter().for_each(|index| hash.update(&(*index as u64).to_le_bytes()));
        Some(hash.digest())
    }
}

/// Returns a permutation of `0..len` that depends only on `seed`.
pub fn permutation(len: usize, seed: u64) -> Vec<usize> {
    // The output of rand's `shuffle` may change between releases, which would break resuming.
    let mut rng = Rng::seed_from_u64(seed);
    let mut order: Vec<usize> = (0..len).collect();
    for last in (1..len).rev() {
        order.swap(last, ((u128::from(rng.next_u64()) * (last as u128 + 1)) >> 64) as usize);
    }
    order
}

/// Randomly holds out `fraction` of the samples, using `seed`. Returns `(remaining, held_out)`,
/// each in dataset order. A positive `fraction` holds out at least one sample.
pub fn random_split<D: Dataset>(
    dataset: D,
    fraction: f64,
    seed: u64,
) -> Result<(Subset<D>, Subset<D>)> {
    ensure!((0.0..1.0).contains(&fraction), "the split fraction must be in [0, 1), got {fraction}");
    let len = dataset.len();
    let held_out_count =
        if fraction > 0.0 { ((fraction * len as f64).round() as usize).max(1) } else { 0 };
    ensure!(
        held_out_count < len,
        "{len} samples are too few: holding out a fraction of {fraction} leaves none"
    );
    let mut order = permutation(len, seed);
    let (held_out, remaining) = order.split_at_mut(held_out_count);
    held_out.sort_unstable();
    remaining.sort_unstable();
    let dataset = Arc::new(dataset);
    Ok((
        Subset::new(dataset.clone(), remaining.to_vec())?,
        Subset::new(dataset, held_out.to_vec())?,
    ))
}
