//! A dataset of in-memory tensors.

use super::{Batch, Dataset, Sample, SharedTensor};
use crate::{Result, Tensor};
use anyhow::{Context as _, ensure};
use std::marker::PhantomData;
use std::sync::{Arc, OnceLock};
use xxhash_rust::xxh3::Xxh3;

/// A tensor or a tuple of tensors, each with one row per sample.
pub trait Columns: Batch + Sized {
    /// Builds the value by calling `column` with each tensor index in order.
    fn from_fn(column: impl FnMut(usize) -> Result<Tensor>) -> Result<Self>;
}

impl Columns for Tensor {
    fn from_fn(mut column: impl FnMut(usize) -> Result<Tensor>) -> Result<Self> {
        column(0)
    }
}

macro_rules! tuple_columns {
    ($($type:ty => $($index:literal)+;)*) => {$(
        impl Columns for $type {
            fn from_fn(mut column: impl FnMut(usize) -> Result<Tensor>) -> Result<Self> {
                Ok(($(column($index)?,)+))
            }
        }
    )*};
}
tuple_columns! {
    (Tensor,) => 0;
    (Tensor, Tensor) => 0 1;
    (Tensor, Tensor, Tensor) => 0 1 2;
    (Tensor, Tensor, Tensor, Tensor) => 0 1 2 3;
}

/// A dataset whose samples are tensor rows. It stores a read-only copy of the tensors, shared by
/// its clones.
pub struct TensorDataset<C = (Tensor, Tensor)> {
    columns: Vec<SharedTensor>,
    len: usize,
    fingerprint: Arc<OnceLock<u64>>,
    batch: PhantomData<fn() -> C>,
}

impl<C> Clone for TensorDataset<C> {
    fn clone(&self) -> Self {
        Self { columns: self.columns.clone(), fingerprint: self.fingerprint.clone(), ..*self }
    }
}

impl<C: Columns> TensorDataset<C> {
    /// Creates a dataset whose batches have the same type as `tensors`.
    pub fn new(tensors: C) -> Result<Self> {
        let mut columns = Vec::new();
        tensors.visit("", &mut |_, tensor| columns.push(SharedTensor::new(tensor)));
        let columns = columns.into_iter().collect::<Result<Vec<_>>>()?;
        let row_counts: Option<Vec<_>> =
            columns.iter().map(|column| column.size().first()).collect();
        let row_counts = row_counts
            .context("`TensorDataset` requires tensors with one row per sample, not scalars")?;
        ensure!(
            row_counts.iter().all(|count| *count == row_counts[0]),
            "`TensorDataset` requires tensors with the same number of rows, got {row_counts:?}"
        );
        let len = *row_counts[0] as usize;
        Ok(Self { columns, len, fingerprint: Arc::default(), batch: PhantomData })
    }
}

impl<C: Columns> Dataset for TensorDataset<C> {
    type Batch = C;

    fn len(&self) -> usize {
        self.len
    }

    fn fetch(&self, samples: &[Sample]) -> Result<C> {
        let indices: Vec<usize> = samples.iter().map(|sample| sample.index).collect();
        C::from_fn(|column| fulmen_sys::ops::gather_rows(&self.columns[column], &indices))
    }

    fn fingerprint(&self) -> Option<u64> {
        Some(*self.fingerprint.get_or_init(|| {
            let mut hash = Xxh3::new();
            self.columns.iter().for_each(|column| hash.update(column.bytes()));
            hash.digest()
        }))
    }
}
