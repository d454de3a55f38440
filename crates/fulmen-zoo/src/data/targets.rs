//! The targets of array datasets: class indices or regression values.

use std::collections::BTreeSet;

use anyhow::{bail, ensure};
use fulmen::data::table::Goal;
use fulmen::{Result, Tensor};
use xxhash_rust::xxh3::Xxh3;
use zerocopy::IntoBytes;

use crate::error::config_error;
use crate::formats::{NamedArray, Values, convert_values};
use crate::shapes::{Shapes, Target};

const MAX_CLASS_COUNT: usize = 100_000;
/// Integers below this are class indices unless `task` is set.
const SMALL_CLASS_COUNT: usize = 100;
/// Integers up to this are class indices if every value occurs, as in ImageNet.
const DENSE_CLASS_COUNT: usize = 1000;
const REGRESSION_HINT: &str = "For regression, pass --data.task regression";

pub(super) enum Targets {
    Classes(Vec<i64>),
    Values { values: Vec<f64>, width: usize, is_float32: bool },
}

/// Decides between classification and regression from the dtype and the values of all splits.
pub(super) fn infer_task(arrays: &[&NamedArray]) -> Result<Goal> {
    let mut labels = BTreeSet::<i64>::new();
    for NamedArray { array, .. } in arrays {
        match &array.values {
            Values::Floats(_) | Values::Doubles(_) => return Ok(Goal::Regression),
            Values::Bytes(values) => labels.extend(values.iter().map(|value| i64::from(*value))),
            Values::Integers(values) => labels.extend(values),
        }
    }
    let (Some(&min), Some(&max)) = (labels.first(), labels.last()) else {
        return Ok(Goal::Classification);
    };
    let is_dense = max <= DENSE_CLASS_COUNT as i64 && labels.len() as i64 >= max;
    if max < SMALL_CLASS_COUNT as i64 || is_dense {
        return Ok(Goal::Classification);
    }
    Err(config_error(format!(
        "{} holds {} distinct integers from {min} to {max}, which could be class indices or \
         quantities: pass --data.task classification or --data.task regression",
        arrays[0].name,
        labels.len()
    )))
}

impl Targets {
    pub fn new(NamedArray { name, array }: NamedArray, task: Goal) -> Result<Self> {
        let (shape, width) = (&array.shape, array.shape.iter().skip(1).product::<usize>());
        ensure!(width > 0, "{name} is empty: its shape is {shape:?}");
        let is_float32 = matches!(array.values, Values::Floats(_));
        let values = match array.values {
            Values::Bytes(values) => convert_values(&values, f64::from)?,
            Values::Integers(values) => convert_values(&values, |value| value as f64)?,
            Values::Floats(values) => convert_values(&values, f64::from)?,
            Values::Doubles(values) => values,
        };
        if let Some(index) = values.iter().position(|value| !value.is_finite()) {
            let (value, row) = (values[index], index / width);
            bail!("{name} has {value} in row {row}: remove the row or impute the value");
        }
        if task == Goal::Regression {
            return Ok(Self::Values { values, width, is_float32 });
        }
        ensure!(
            width == 1,
            "{name} has the shape {shape:?}, but each sample needs one class index: take the \
             argmax. {REGRESSION_HINT}"
        );
        let is_label =
            |value: &f64| value.fract() == 0.0 && (0.0..MAX_CLASS_COUNT as f64).contains(value);
        if let Some(row) = values.iter().position(|value| !is_label(value)) {
            bail!(
                "{name} has {} in row {row}, but class indices are integers in \
                 [0, {MAX_CLASS_COUNT}). {REGRESSION_HINT}",
                values[row]
            );
        }
        Ok(Self::Classes(convert_values(&values, |value| value as i64)?))
    }

    pub fn target(&self) -> Target {
        match self {
            Self::Classes(labels) => Target::Classes(labels.iter().max().map_or(0, |max| max + 1)),
            Self::Values { width, .. } => Target::Values(*width as i64),
        }
    }

    pub fn resemble_classes(&self) -> bool {
        let is_label =
            |value: &f64| value.fract() == 0.0 && (0.0..SMALL_CLASS_COUNT as f64).contains(value);
        matches!(self, Self::Values { values, .. } if values.iter().all(is_label))
    }

    /// The mean and standard deviation of each column, if `is_required` or if float32 would round
    /// the values noticeably. Otherwise empty.
    pub fn fit_scales(&self, is_required: bool) -> Vec<(f64, f64)> {
        let Self::Values { values, width, is_float32 } = self else { return Vec::new() };
        let row_count = (values.len() / width) as f64;
        let fit_column = |column: usize| {
            let (first, cells) = (values[column], || values[column..].iter().step_by(*width));
            // Subtracting the first value gives a constant column a deviation of exactly 0.
            let mean = first + cells().map(|value| value - first).sum::<f64>() / row_count;
            let std = (cells().map(|value| (value - mean).powi(2)).sum::<f64>() / row_count).sqrt();
            (mean, if std > 0.0 { std } else { 1.0 })
        };
        let scales: Vec<_> = (0..*width).map(fit_column).collect();
        let max_exact_integer = f64::from(1 << f32::MANTISSA_DIGITS);
        let loses_precision = |(mean, std): &(f64, f64)| {
            mean.abs() > 1000.0 * std || mean.abs() + std > max_exact_integer
        };
        let is_needed = is_required || !is_float32 && scales.iter().any(loses_precision);
        if is_needed { scales } else { Vec::new() }
    }

    /// Hashes the digits of regression targets that float32 drops.
    pub fn hash_doubles_into(&self, hasher: &mut Xxh3) {
        if let Self::Values { values, .. } = self {
            hasher.update(values.as_bytes());
        }
    }

    /// Regression targets are float64 if the model standardises them, and float32 otherwise.
    pub fn gather(&self, rows: impl Iterator<Item = usize>, is_standardised: bool) -> Tensor {
        match self {
            Self::Classes(labels) => {
                Tensor::from_slice(&Vec::from_iter(rows.map(|row| labels[row])))
            }
            Self::Values { values, width, .. } => {
                let values = rows.flat_map(|row| &values[row * width..][..*width]);
                let flat = match is_standardised {
                    true => Tensor::from_slice(&Vec::from_iter(values.copied())),
                    false => Tensor::from_slice(&Vec::from_iter(values.map(|value| *value as f32))),
                };
                flat.view([-1, *width as i64])
            }
        }
    }
}

/// The task that a checkpoint's model was trained for.
pub(super) fn get_trained_task(shapes: &Shapes) -> Goal {
    match shapes.target {
        Target::Classes(_) | Target::Tokens(_) => Goal::Classification,
        Target::Values(_) | Target::Scaled { .. } => Goal::Regression,
    }
}
