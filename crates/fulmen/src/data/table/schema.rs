//! The encoding of a table's cells as a model's inputs and targets.

use super::categories::find_indices;
use super::column::{Column, DeclaredType};
use super::dates::{DateOrder, TimeKind};
use super::frame::{Frame, MISSING_LABELS, Numbers, is_same_name};
use super::numbers::MISSING_NUMBERS;
use super::rows::{Rows, Targets, UNKNOWN_CATEGORY};
use crate::{Kind, Result};
use anyhow::{Context as _, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// The bound on small sets: of rows, classes or categories.
pub(super) const SMALL_COUNT: usize = 20;

/// How a numeric column is parsed and standardized.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Scale {
    pub mean: f64,
    pub std: f64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time_kind: Option<TimeKind>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub date_order: Option<DateOrder>,
}

impl Scale {
    fn parse_column<'a>(&self, frame: &Frame, column: &'a Column) -> Result<Numbers<'a>> {
        let numbers = frame.parse_values(column, self.time_kind, self.date_order)?;
        frame.check_values(column, &numbers, "")?;
        // A model that was trained on plain numbers cannot convert ticks to its unit. The units
        // differ by factors of 1000, which the magnitude reveals.
        if self.time_kind.is_none() && matches!(column.declared_type, DeclaredType::Time { .. }) {
            let magnitude = numbers.values.iter().fold(0.0, |max, value| value.abs().max(max));
            let ratio = magnitude / (self.mean.abs() + self.std);
            ensure!(
                frame.format.legacy_rules || magnitude == 0.0 || (0.01..100.0).contains(&ratio),
                "column `{}` of {} has a time type whose raw values reach {magnitude}, but the \
                 model was trained on plain numbers with mean {}: convert the column to that unit",
                column.name,
                frame.path().display(),
                self.mean
            );
        }
        Ok(numbers)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Feature {
    /// One input, followed by a missing-value indicator if the training rows had missing values.
    Number {
        name: String,
        scale: Scale,
        #[serde(rename = "has_gaps")]
        has_indicator: bool,
    },
    /// One input per category. The empty name is the category of missing values.
    Category { name: String, categories: Vec<String> },
}

impl Feature {
    pub fn name(&self) -> &str {
        let (Self::Number { name, .. } | Self::Category { name, .. }) = self;
        name
    }

    pub fn is_numeric(&self) -> bool {
        matches!(self, Self::Number { .. })
    }

    pub fn input_count(&self) -> usize {
        match self {
            Self::Number { has_indicator, .. } => 1 + usize::from(*has_indicator),
            Self::Category { categories, .. } => categories.len(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Target {
    Classes(Vec<String>),
    Number(Scale),
}

/// The columns that a model reads, with their fitted scaling and categories. The inputs are the
/// standardized numeric columns, followed by the one-hot categorical columns.
// Optional fields are omitted when unset, because a resume compares the serialized schema.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Schema {
    pub(super) features: Vec<Feature>,
    pub(super) target_name: String,
    pub(super) target: Target,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) has_float64_target: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) ignore_case: Option<bool>,
    /// The `missing` option at fit time, for exports.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) missing_markers: Vec<String>,
}

impl Schema {
    /// The number of inputs.
    pub fn width(&self) -> usize {
        self.features.iter().map(Feature::input_count).sum()
    }

    /// The names of the input columns.
    pub fn input_names(&self) -> Vec<&str> {
        self.features.iter().map(Feature::name).collect()
    }

    /// The class names, by class index. Empty for a regression.
    pub fn class_names(&self) -> &[String] {
        match &self.target {
            Target::Classes(names) => names,
            Target::Number(_) => &[],
        }
    }

    /// For a regression, the mean and the standard deviation of the training targets.
    pub fn target_scale(&self) -> Option<(f64, f64)> {
        match self.target {
            Target::Number(Scale { mean, std, .. }) => Some((mean, std)),
            Target::Classes(_) => None,
        }
    }

    /// The preprocessing as JSON, for programs in other languages. `docs/tables.md` lists the keys.
    pub fn to_json(&self) -> Value {
        let (mut numeric, mut categorical) = (Vec::new(), Vec::new());
        for feature in &self.features {
            match feature {
                Feature::Number { name, scale, has_indicator } => numeric.push(json!({
                    "name": name,
                    "mean": scale.mean,
                    "std": scale.std,
                    "missing_indicator": has_indicator,
                    "time_kind": scale.time_kind,
                    "date_order": scale.date_order,
                })),
                Feature::Category { name, categories } => {
                    categorical.push(json!({ "name": name, "categories": categories }));
                }
            }
        }
        let mut target = match &self.target {
            Target::Classes(names) => json!({ "classes": names }),
            Target::Number(scale) => json!(scale),
        };
        target["name"] = json!(self.target_name);
        json!({
            "numeric": numeric,
            "categorical": categorical,
            "target": target,
            "ignore_case": self.ignore_case,
            "missing": self.missing_markers,
            "missing_numbers": MISSING_NUMBERS,
            "missing_labels": MISSING_LABELS,
        })
    }

    /// Encodes a frame's rows with their targets: class indices, or `[rows, 1]` values in the
    /// table's unit. The values are `f32`, or `f64` if their mean exceeds 1000 standard deviations.
    pub fn samples(&self, frame: &Frame) -> Result<Rows> {
        let column = frame.find_column(&self.target_name)?;
        let targets = match &self.target {
            Target::Classes(names) => {
                let require_class = |(row, index): (usize, Option<usize>)| {
                    index.map(|index| index as i64).with_context(|| {
                        let cell = frame.describe_cell(column, row);
                        format!("{cell}, which is not one of the model's classes")
                    })
                };
                let indices = find_indices(frame, column, names, self.ignore_case);
                Targets::Classes(
                    indices.into_iter().enumerate().map(require_class).collect::<Result<_>>()?,
                )
            }
            Target::Number(scale) => {
                let values = scale.parse_column(frame, column)?.values;
                if let Some(row) = values.iter().position(|value| value.is_nan()) {
                    bail!("{}, but every row needs a target", frame.describe_cell(column, row));
                }
                match self.has_float64_target {
                    true => Targets::Float64(values.into_owned()),
                    false => Targets::Float32(values.iter().map(|value| *value as f32).collect()),
                }
            }
        };
        self.encode_rows(frame, targets)
    }

    /// Encodes a frame's rows with empty targets. Columns are matched by name. An unknown category
    /// sets no input and a missing number is imputed with the mean, but a column with no usable
    /// value is an error.
    pub fn inputs(&self, frame: &Frame) -> Result<Rows> {
        let kind = if self.has_float64_target { Kind::Double } else { Kind::Float };
        self.encode_rows(frame, Targets::Empty(kind))
    }

    fn encode_rows(&self, frame: &Frame, targets: Targets) -> Result<Rows> {
        let (numeric, categorical): (Vec<_>, Vec<_>) =
            self.features.iter().partition(|feature| feature.is_numeric());
        let dense_width: usize = numeric.into_iter().map(Feature::input_count).sum();
        let (index_width, row_count) = (categorical.len(), frame.row_count());
        let mut rows = Rows {
            row_count,
            input_count: self.width(),
            dense_inputs: vec![0.0; row_count * dense_width],
            one_hot_indices: vec![UNKNOWN_CATEGORY; row_count * index_width],
            targets,
            notes: Vec::new(),
            fingerprint: 0,
        };
        let (mut dense_offset, mut index_offset, mut input_offset) = (0, 0, dense_width);
        for feature in &self.features {
            let column = frame.find_column(feature.name())?;
            let mut coverage = Coverage::default();
            match feature {
                Feature::Number { scale, has_indicator, .. } => {
                    let values = scale.parse_column(frame, column)?.values;
                    let inputs = rows.dense_inputs.chunks_exact_mut(dense_width);
                    for (row, (inputs, value)) in inputs.zip(&*values).enumerate() {
                        if !value.is_nan() {
                            inputs[dense_offset] = ((value - scale.mean) / scale.std) as f32;
                            coverage.has_known_value = true;
                        } else if *has_indicator {
                            inputs[dense_offset + 1] = 1.0;
                        } else {
                            coverage.unknown_rows.push(row);
                        }
                    }
                    dense_offset += feature.input_count();
                }
                Feature::Category { categories, .. } => {
                    let indices = find_indices(frame, column, categories, self.ignore_case);
                    let inputs = rows.one_hot_indices.chunks_exact_mut(index_width);
                    coverage.has_known_value = categories.iter().all(String::is_empty);
                    for (row, (inputs, index)) in inputs.zip(indices).enumerate() {
                        match index {
                            Some(index) => {
                                inputs[index_offset] = (input_offset + index) as u32;
                                coverage.has_known_value |= !categories[index].is_empty();
                            }
                            None => coverage.unknown_rows.push(row),
                        }
                    }
                    index_offset += 1;
                    input_offset += categories.len();
                }
            }
            rows.notes.extend(coverage.check(frame, column, feature)?);
        }
        rows.fingerprint = rows.compute_fingerprint();
        Ok(rows)
    }
}

/// How much of a column the schema can represent.
#[derive(Default)]
struct Coverage {
    has_known_value: bool,
    /// Rows with a category, or a missing value, that has no input.
    unknown_rows: Vec<usize>,
}

impl Coverage {
    /// Fails if the column has no usable value. Returns a note if only some values are unknown.
    fn check(&self, frame: &Frame, column: &Column, feature: &Feature) -> Result<Option<String>> {
        let format = &frame.format;
        // A few rows can all be missing, or all be new in a column with many categories.
        let is_plausible = frame.row_count() < SMALL_COUNT
            && (self.unknown_rows.is_empty() || feature.input_count() >= SMALL_COUNT);
        let is_allowed =
            || format.allow_unknown.iter().any(|name| is_same_name(name, &column.name));
        let first_row = self.unknown_rows.first().copied();
        ensure!(
            self.has_known_value || is_plausible || format.legacy_rules || is_allowed(),
            "{}, and every other value in the column is also missing or unknown to the model: \
             correct the column, or list it in `allow_unknown`",
            frame.describe_cell(column, first_row.unwrap_or(0))
        );
        Ok(first_row.map(|row| {
            let encoding = if feature.is_numeric() { "the training mean" } else { "no category" };
            format!(
                "Values of `{}` that are encoded as {encoding}: {} of {}, the first at {}.",
                column.name,
                self.unknown_rows.len(),
                frame.row_count(),
                frame.format_location(row)
            )
        }))
    }
}
