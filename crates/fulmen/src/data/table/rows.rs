//! Encoded rows as a dataset.

use crate::data::{Dataset, Sample};
use crate::{Kind, Result, Tensor};
use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed};
use zerocopy::IntoBytes;

/// The one-hot index of a category that has no input.
pub(super) const UNKNOWN_CATEGORY: u32 = u32::MAX;

pub(super) enum Targets {
    Classes(Vec<i64>),
    Float32(Vec<f32>),
    Float64(Vec<f64>),
    /// For prediction. The empty tensor still has the dtype of the targets.
    Empty(Kind),
}

/// A table's rows as a dataset of `(inputs, targets)`.
pub struct Rows {
    pub(super) row_count: usize,
    pub(super) input_count: usize,
    /// The numeric inputs, in row-major order.
    pub(super) dense_inputs: Vec<f32>,
    /// For each row and categorical column, the index of the input that is 1. Dense one-hot rows
    /// could take a hundred times the memory.
    pub(super) one_hot_indices: Vec<u32>,
    pub(super) targets: Targets,
    pub(super) notes: Vec<String>,
    pub(super) fingerprint: u64,
}

impl Rows {
    fn get_buffers(&self) -> [&[u8]; 3] {
        let targets = match &self.targets {
            Targets::Classes(classes) => classes.as_bytes(),
            Targets::Float32(values) => values.as_bytes(),
            Targets::Float64(values) => values.as_bytes(),
            Targets::Empty(_) => &[],
        };
        [self.dense_inputs.as_bytes(), self.one_hot_indices.as_bytes(), targets]
    }

    pub(super) fn compute_fingerprint(&self) -> u64 {
        let mut hasher = Xxh3::new();
        self.get_buffers().iter().for_each(|buffer| hasher.update(buffer));
        hasher.digest()
    }

    /// A hash of each row's inputs and target. Under one schema, it is independent of the file's
    /// format and of the order of its rows and columns.
    pub fn hash_rows(&self) -> Vec<u64> {
        let buffers = self.get_buffers().map(|buffer| (buffer, buffer.len() / self.row_count));
        let hash_row = |row: usize| {
            buffers.iter().fold(0, |seed, (buffer, stride)| {
                xxh3_64_with_seed(&buffer[row * stride..][..*stride], seed)
            })
        };
        (0..self.row_count).map(hash_row).collect()
    }

    /// Messages for the user about values that the training rows did not have.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }
}

fn gather_values<T: Copy>(values: &[T], samples: &[Sample]) -> Vec<T> {
    samples.iter().map(|sample| values[sample.index]).collect()
}

impl Dataset for Rows {
    type Batch = (Tensor, Tensor);

    fn len(&self) -> usize {
        self.row_count
    }

    fn fetch(&self, samples: &[Sample]) -> Result<Self::Batch> {
        let dense_width = self.dense_inputs.len() / self.row_count;
        let index_width = self.one_hot_indices.len() / self.row_count;
        let mut inputs = vec![0f32; samples.len() * self.input_count];
        for (row, Sample { index, .. }) in inputs.chunks_exact_mut(self.input_count).zip(samples) {
            row[..dense_width]
                .copy_from_slice(&self.dense_inputs[index * dense_width..][..dense_width]);
            let indices = self.one_hot_indices[index * index_width..][..index_width].iter();
            indices
                .filter(|index| **index != UNKNOWN_CATEGORY)
                .for_each(|index| row[*index as usize] = 1.0);
        }
        let batch_size = samples.len() as i64;
        let targets = match &self.targets {
            Targets::Classes(classes) => Tensor::f_from_slice(&gather_values(classes, samples))?,
            Targets::Float32(values) => {
                Tensor::f_from_slice(&gather_values(values, samples))?.f_view([batch_size, 1])?
            }
            Targets::Float64(values) => {
                Tensor::f_from_slice(&gather_values(values, samples))?.f_view([batch_size, 1])?
            }
            Targets::Empty(kind) => Tensor::f_zeros([batch_size, 0], (*kind, crate::Device::Cpu))?,
        };
        Ok((Tensor::f_from_slice(&inputs)?.f_view([batch_size, self.input_count as i64])?, targets))
    }

    fn fingerprint(&self) -> Option<u64> {
        Some(self.fingerprint)
    }
}
