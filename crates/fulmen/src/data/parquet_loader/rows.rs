//! Decoded Parquet rows in memory.

use crate::data::parquet_source::TimeType;
use crate::{Result, Tensor};
use anyhow::{Context as _, bail, ensure};
use std::ops::Range;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Values {
    Bool(Vec<bool>),
    Int(Vec<i64>),
    Float(Vec<f32>),
    Double(Vec<f64>),
    Text(Vec<String>),
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Column {
    pub name: String,
    pub values: Values,
    pub time_type: Option<TimeType>,
    /// For a list column, the index of each row's first value.
    pub offsets: Option<Vec<usize>>,
}

impl Column {
    pub fn value_count(&self) -> usize {
        match &self.values {
            Values::Bool(values) => values.len(),
            Values::Int(values) => values.len(),
            Values::Float(values) => values.len(),
            Values::Double(values) => values.len(),
            Values::Text(values) => values.len(),
        }
    }

    fn get_value_range(&self, row: usize) -> Range<usize> {
        let Some(offsets) = &self.offsets else { return row..row + 1 };
        offsets[row]..offsets.get(row + 1).copied().unwrap_or_else(|| self.value_count())
    }

    fn push_from(&mut self, other: &Self, row: usize) {
        let (start, range) = (self.value_count(), other.get_value_range(row));
        self.offsets.iter_mut().for_each(|offsets| offsets.push(start));
        match (&mut self.values, &other.values) {
            (Values::Bool(destination), Values::Bool(source)) => {
                destination.extend_from_slice(&source[range])
            }
            (Values::Int(destination), Values::Int(source)) => {
                destination.extend_from_slice(&source[range])
            }
            (Values::Float(destination), Values::Float(source)) => {
                destination.extend_from_slice(&source[range])
            }
            (Values::Double(destination), Values::Double(source)) => {
                destination.extend_from_slice(&source[range])
            }
            (Values::Text(destination), Values::Text(source)) => {
                destination.extend_from_slice(&source[range])
            }
            _ => unreachable!("all buffers of a loader have the same column types"),
        }
    }

    fn to_flat_tensor(&self) -> Result<Tensor> {
        Ok(match &self.values {
            Values::Bool(values) => Tensor::f_from_slice(values)?,
            Values::Int(values) => Tensor::f_from_slice(values)?,
            Values::Float(values) => Tensor::f_from_slice(values)?,
            Values::Double(values) => Tensor::f_from_slice(values)?,
            Values::Text(_) => bail!("column `{}` holds strings: read it with `texts`", self.name),
        })
    }
}

/// The rows of one batch, passed to the transform of a [`ParquetLoader`](super::ParquetLoader).
#[derive(Clone, Debug)]
pub struct ParquetRows {
    pub(super) columns: Vec<Column>,
    pub(super) len: usize,
}

impl ParquetRows {
    /// The number of rows.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no rows.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// A numeric column as `[rows]`, or a column of equal-length lists as `[rows, length]`. Integers
    /// become `i64`, and floats and booleans keep their type.
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let column = self.find_column(name)?;
        if column.offsets.is_none() {
            return column.to_flat_tensor();
        }
        let width = column.get_value_range(0).len();
        ensure!(
            (0..self.len).all(|row| column.get_value_range(row).len() == width),
            "the lists in column `{name}` differ in length: read them with `lists`"
        );
        Ok(column.to_flat_tensor()?.f_view([self.len as i64, width as i64])?)
    }

    /// A list column, as one tensor per row.
    pub fn lists(&self, name: &str) -> Result<Vec<Tensor>> {
        let column = self.find_column(name)?;
        let lengths: Vec<_> =
            (0..self.len).map(|row| column.get_value_range(row).len() as i64).collect();
        Ok(column.to_flat_tensor()?.f_split_with_sizes(lengths, 0)?)
    }

    /// A string column.
    pub fn texts(&self, name: &str) -> Result<&[String]> {
        match self.find_column(name)? {
            Column { values: Values::Text(texts), offsets: None, .. } => Ok(texts),
            _ => bail!("column `{name}` does not hold one string per row"),
        }
    }

    fn find_column(&self, name: &str) -> Result<&Column> {
        let column = self.columns.iter().find(|column| column.name == name);
        column.with_context(|| format!("column `{name}` was not passed to `ParquetFiles::open`"))
    }

    pub(super) fn extend_from(&mut self, other: &Self, rows: &[usize]) {
        for (destination, source) in self.columns.iter_mut().zip(&other.columns) {
            rows.iter().for_each(|row| destination.push_from(source, *row));
        }
        self.len += rows.len();
    }
}
