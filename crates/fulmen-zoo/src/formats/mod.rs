//! Readers of array files. A header's shape is checked against the memory limit before allocating.

pub(crate) mod idx;
pub(crate) mod npz;

use anyhow::{Context, Result};
use fulmen::data::check_memory;
use xxhash_rust::xxh3::Xxh3;
use zerocopy::IntoBytes;

/// An array in row-major order.
#[derive(Debug, PartialEq)]
pub(crate) struct Array {
    pub shape: Vec<usize>,
    pub values: Values,
}

/// An array with its name for error messages.
pub(crate) struct NamedArray {
    pub name: String,
    pub array: Array,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Values {
    Bytes(Vec<u8>),
    Integers(Vec<i64>),
    Floats(Vec<f32>),
    Doubles(Vec<f64>),
}

impl Values {
    pub fn is_float(&self) -> bool {
        matches!(self, Self::Floats(_) | Self::Doubles(_))
    }

    /// Floats of any width are hashed as float32. Checkpoints store the result.
    pub fn hash_into(&self, hasher: &mut Xxh3) {
        match self {
            Self::Bytes(values) => hasher.update(values),
            Self::Integers(values) => hasher.update(values.as_bytes()),
            Self::Floats(values) => hasher.update(values.as_bytes()),
            Self::Doubles(values) => {
                values.iter().for_each(|v| hasher.update((*v as f32).as_bytes()))
            }
        }
    }
}

impl Array {
    /// Returns the array whose axis `i` is this array's axis `axes[i]`.
    pub fn permute_axes(&self, axes: &[usize]) -> Result<Array> {
        let shape: Vec<usize> = axes.iter().map(|&axis| self.shape[axis]).collect();
        let strides: Vec<usize> =
            axes.iter().map(|&axis| self.shape[axis + 1..].iter().product()).collect();
        let values = match &self.values {
            Values::Bytes(values) => Values::Bytes(copy_strided(values, &shape, &strides)?),
            Values::Integers(values) => Values::Integers(copy_strided(values, &shape, &strides)?),
            Values::Floats(values) => Values::Floats(copy_strided(values, &shape, &strides)?),
            Values::Doubles(values) => Values::Doubles(copy_strided(values, &shape, &strides)?),
        };
        Ok(Array { shape, values })
    }
}

fn copy_strided<T: Copy>(values: &[T], shape: &[usize], strides: &[usize]) -> Result<Vec<T>> {
    fn copy_axis<T: Copy>(values: &[T], shape: &[usize], strides: &[usize], output: &mut Vec<T>) {
        match shape {
            [] => output.push(values[0]),
            [count] => output.extend(values.iter().step_by(strides[0]).take(*count)),
            [count, inner @ ..] => (0..*count)
                .for_each(|i| copy_axis(&values[i * strides[0]..], inner, &strides[1..], output)),
        }
    }
    let (mut output, _) = allocate_array(&[values.len()])?;
    if !values.is_empty() {
        copy_axis(values, shape, strides, &mut output);
    }
    Ok(output)
}

pub(crate) fn convert_values<S: Copy, T>(values: &[S], convert: impl Fn(S) -> T) -> Result<Vec<T>> {
    let (mut converted, _) = allocate_array(&[values.len()])?;
    converted.extend(values.iter().copied().map(convert));
    Ok(converted)
}

/// Returns an empty vector with the capacity for an array of this shape, and its element count.
pub(crate) fn allocate_array<T>(shape: &[usize]) -> Result<(Vec<T>, usize)> {
    let count = shape.iter().fold(1usize, |count, &size| count.saturating_mul(size));
    let byte_count = count.saturating_mul(size_of::<T>());
    check_memory(byte_count as u64)?;
    let mut values = Vec::new();
    values.try_reserve_exact(count).ok().with_context(|| {
        let mebibytes = byte_count >> 20;
        format!("the data does not fit in memory: {mebibytes} MiB exceed the address space limit")
    })?;
    Ok((values, count))
}
