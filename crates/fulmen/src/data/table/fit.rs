//! Inference of column types, and fitting of scaling and categories.

use super::categories::{Category, count_categories, normalize_name};
use super::column::{Cells, Column, DeclaredType};
use super::dates::{SECONDS_PER_DAY, TimeKind};
use super::frame::{Frame, Numbers, truncate_cell};
use super::options::{ColumnRoles, Goal};
use super::schema::{Feature, SMALL_COUNT, Scale, Schema, Target};
use crate::Result;
use anyhow::{bail, ensure};
use fulmen_engine::config_error;
use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

const MAX_CLASSES: usize = 10_000;
const MAX_LISTED_NAMES: usize = 12;
/// Above this ratio of mean to standard deviation, `f32` rounding is a visible part of the error.
const MAX_FLOAT32_TARGET_RATIO: f64 = 1000.0;

impl Scale {
    /// Returns `None` if all of `rows` are missing.
    fn fit(numbers: &Numbers, rows: &[usize]) -> Option<Self> {
        let values = rows.iter().map(|row| numbers.values[*row]).filter(|value| !value.is_nan());
        let (count, first) = (values.clone().count() as f64, values.clone().next()?);
        // Shifting by the first value gives a constant column a variance of exactly 0.
        let mean = first + values.clone().map(|value| value - first).sum::<f64>() / count;
        let std = (values.map(|value| (value - mean).powi(2)).sum::<f64>() / count).sqrt();
        let Numbers { time_kind, date_order, .. } = *numbers;
        Some(Self { mean, std: if std > 0.0 { std } else { 1.0 }, time_kind, date_order })
    }
}

/// Whether a column numbers the rows, which leaks the target of a table that is sorted by it.
#[derive(PartialEq)]
enum RowCounter {
    No,
    /// The values are sorted or unique, as both identifiers and measurements can be.
    Possible,
    Certain,
}

fn detect_row_counter(numbers: &Numbers) -> RowCounter {
    const MIN_ROWS: usize = 8;
    let present = numbers.values.iter().copied().filter(|value| !value.is_nan());
    let (is_time, is_integer) =
        (numbers.time_kind == Some(TimeKind::Timestamp), !has_fractions(numbers));
    if !is_time && !is_integer {
        return RowCounter::No;
    }
    let (values, mut distinct, mut repeat_count) = (Vec::from_iter(present), HashSet::new(), 0);
    for value in &values {
        repeat_count += usize::from(!distinct.insert(value.to_bits()));
        if repeat_count * 20 > values.len() {
            return RowCounter::No;
        }
    }
    let has_constant_step =
        || values.windows(2).all(|pair| pair[1] - pair[0] == values[1] - values[0]);
    if values.len() >= MIN_ROWS && has_constant_step() {
        return RowCounter::Certain;
    }
    if values.len() < SMALL_COUNT {
        return RowCounter::No;
    }
    let is_daily = is_time && values.iter().all(|value| value % SECONDS_PER_DAY == 0.0);
    let (min, max) =
        values.iter().fold((f64::MAX, f64::MIN), |(min, max), v| (v.min(min), v.max(max)));
    let (count, range) =
        (values.len() as f64, (max - min) / if is_daily { SECONDS_PER_DAY } else { 1.0 });
    // Independent integers in this range would repeat at least this often (the birthday problem).
    let expected_repeats = count * count / (2.0 * range);
    let is_unique = is_integer && expected_repeats > 8.0 * (repeat_count + 1) as f64;
    let is_sorted = values.is_sorted() || values.iter().rev().is_sorted();
    match is_unique || is_sorted {
        true if is_time || range <= 2.0 * count => RowCounter::Certain,
        true => RowCounter::Possible,
        false => RowCounter::No,
    }
}

/// Whether the cells are identifiers such as `349909` and `PC 17599`, not numbers with typos.
fn has_mixed_codes(frame: &Frame, column: &Column, numbers: &Numbers) -> bool {
    const MIN_DISTINCT_CODES: usize = 5;
    let labels = numbers.invalid_rows.iter().map(|row| frame.get_label(column, *row));
    let codes: HashSet<_> = labels.filter(|label| label.starts_with(char::is_alphabetic)).collect();
    codes.len() >= MIN_DISTINCT_CODES && !has_fractions(numbers)
}

fn has_fractions(numbers: &Numbers) -> bool {
    numbers.values.iter().any(|value| value.fract().abs() > 0.0)
}

fn format_list(names: &[String]) -> String {
    let listed: Vec<_> =
        names.iter().take(MAX_LISTED_NAMES).map(|name| truncate_cell(name)).collect();
    match names.len() - listed.len() {
        0 => listed.join(", "),
        remaining => format!("{}, and {remaining} more", listed.join(", ")),
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Target,
    Ignored,
    Numeric,
    Categorical,
    Inferred,
}

impl ColumnRoles {
    /// Each column's role, and the task if the options set or imply one.
    fn resolve_roles(&self, frame: &Frame) -> Result<(Vec<Role>, Option<Goal>)> {
        let mut roles = vec![Role::Inferred; frame.columns.len()];
        for (role, names) in [
            (Role::Categorical, &self.categorical),
            (Role::Numeric, &self.numeric),
            (Role::Ignored, &self.ignore),
        ] {
            for name in names {
                roles[frame.find_column_index(name)?] = role;
            }
        }
        let target_index = frame.find_column_index(&self.target)?;
        let implied_goal = match std::mem::replace(&mut roles[target_index], Role::Target) {
            Role::Categorical => Some(Goal::Classification),
            Role::Numeric => Some(Goal::Regression),
            _ => None,
        };
        Ok((roles, self.task.or(implied_goal)))
    }
}

enum FittedColumn {
    /// The feature, and the parsed values.
    Numeric(Feature, Vec<f64>),
    Categorical(Feature),
    /// The reason.
    Excluded(&'static str),
}

struct Fitter<'a> {
    options: &'a ColumnRoles,
    training_rows: &'a [usize],
    merged_spellings: Vec<String>,
    /// Whether two categories, such as `CD4` and `Cd4`, are kept apart only by case.
    has_case_sensitive_codes: bool,
}

impl Fitter<'_> {
    fn count_categories(
        &self,
        frame: &Frame,
        column: &Column,
        rows: impl Iterator<Item = usize>,
        max_count: usize,
    ) -> Option<Vec<Category>> {
        count_categories(frame, column, rows, max_count, self.options.ignore_case == Some(true))
    }

    /// The names of `categories`, in an order that does not depend on the order of the rows.
    fn collect_names(&mut self, column: &Column, categories: Vec<Category>) -> Result<Vec<String>> {
        let mut names_by_key = HashMap::new();
        for Category { name, other_spellings, .. } in &categories {
            let merged = other_spellings.iter().map(|other| format!("`{other}` as `{name}`"));
            self.merged_spellings.extend(merged);
            let key = normalize_name(name, self.options.ignore_case);
            let Some(other) = names_by_key.insert(key, name) else { continue };
            if !name.chars().all(char::is_alphanumeric) || !name.contains(char::is_numeric) {
                return Err(config_error!(
                    "column `{}` has `{}` and `{}`, which differ only in letter case: set \
                     `ignore_case` to true to merge them, or to false to keep them distinct",
                    column.name,
                    truncate_cell(other),
                    truncate_cell(name)
                ));
            }
            self.has_case_sensitive_codes = true;
        }
        let mut names: Vec<_> = categories.into_iter().map(|category| category.name).collect();
        names.sort_by_cached_key(|name| (normalize_name(name, None), name.clone()));
        Ok(names)
    }

    fn fit_target(&mut self, frame: &Frame, column: &Column, goal: Option<Goal>) -> Result<Target> {
        let is_declared_time = matches!(column.declared_type, DeclaredType::Time { .. });
        let time_kind = (frame.infer_time_kind(column))
            .filter(|_| goal.map_or(is_declared_time, |goal| goal == Goal::Regression));
        let numbers = frame.parse_values(column, time_kind, None)?;
        let is_numeric = match goal {
            Some(goal) => goal == Goal::Regression,
            None => numbers.is_mostly_valid() && column.declared_type != DeclaredType::String,
        };
        let row_count = frame.row_count();
        let max_count = match goal {
            _ if is_numeric => SMALL_COUNT.min(row_count / 2),
            None => (row_count / 2).clamp(SMALL_COUNT, MAX_CLASSES),
            Some(_) => MAX_CLASSES,
        };
        // Classes are taken from all rows, so that a rare class can be validated.
        let classes = self.count_categories(frame, column, 0..row_count, max_count);
        if is_numeric {
            frame.check_values(column, &numbers, ", or set `task` to classification")?;
            let is_class_index =
                classes.is_some() && time_kind.is_none() && !has_fractions(&numbers);
            let scale = Scale::fit(&numbers, self.training_rows);
            if let Some(scale) = scale.filter(|_| goal.is_some() || !is_class_index) {
                return Ok(Target::Number(scale));
            }
        }
        let name = &column.name;
        let Some(classes) = classes else {
            bail!(
                "the target `{name}` has more than {max_count} distinct values: set `task` to \
                 regression, or to classification for up to {MAX_CLASSES} classes"
            );
        };
        ensure!(classes.len() > 1, "the target `{name}` needs at least 2 classes, got 1");
        let mut names = self.collect_names(column, classes)?;
        names.sort_by_key(|name| name.parse::<i64>().unwrap_or(i64::MAX));
        Ok(Target::Classes(names))
    }

    fn fit_column(&mut self, frame: &Frame, column: &Column, role: Role) -> Result<FittedColumn> {
        if role == Role::Categorical {
            return self.fit_categorical(frame, column, usize::MAX);
        }
        if role == Role::Inferred && column.declared_type == DeclaredType::Index {
            return Ok(FittedColumn::Excluded("row index"));
        }
        let numbers = frame.parse_values(column, frame.infer_time_kind(column), None)?;
        let is_string = column.declared_type == DeclaredType::String && numbers.time_kind.is_none();
        let is_numeric = numbers.invalid_rows.is_empty()
            || numbers.is_mostly_valid() && !has_mixed_codes(frame, column, &numbers);
        if role == Role::Numeric || is_numeric && !is_string {
            return self.fit_numeric(frame, column, role, numbers);
        }
        let max_count = SMALL_COUNT.max(self.training_rows.len() / 2);
        let fitted = self.fit_categorical(frame, column, max_count)?;
        if matches!(fitted, FittedColumn::Excluded(_)) && is_numeric && has_fractions(&numbers) {
            return Err(config_error!(
                "column `{}` is declared as strings but holds decimal numbers: list it in \
                 `numeric`, `categorical` or `ignore`",
                column.name
            ));
        }
        Ok(fitted)
    }

    fn fit_numeric(
        &self,
        frame: &Frame,
        column: &Column,
        role: Role,
        numbers: Numbers,
    ) -> Result<FittedColumn> {
        frame.check_values(
            column,
            &numbers,
            ", or list the column in `categorical` or `ignore`",
        )?;
        let name = column.name.clone();
        let Some(scale) = Scale::fit(&numbers, self.training_rows) else {
            return Ok(FittedColumn::Excluded("empty"));
        };
        match if role == Role::Numeric { RowCounter::No } else { detect_row_counter(&numbers) } {
            RowCounter::Certain => Ok(FittedColumn::Excluded("row counter")),
            RowCounter::Possible => Err(config_error!(
                "column `{name}` holds sorted or unique integers, so it may be a row identifier \
                 that leaks the target: list it in `ignore`, or in `numeric` to use it as an input"
            )),
            RowCounter::No => {
                let values = numbers.values.into_owned();
                let has_indicator = self.training_rows.iter().any(|row| values[*row].is_nan());
                Ok(FittedColumn::Numeric(Feature::Number { name, scale, has_indicator }, values))
            }
        }
    }

    fn fit_categorical(
        &mut self,
        frame: &Frame,
        column: &Column,
        max_count: usize,
    ) -> Result<FittedColumn> {
        let rows = self.training_rows.iter().copied();
        let Some(mut categories) = self.count_categories(frame, column, rows, max_count) else {
            return Ok(FittedColumn::Excluded("mostly unique text"));
        };
        categories.sort_by_cached_key(|Category { name, row_count, .. }| {
            (Reverse(*row_count), normalize_name(name, None), name.clone())
        });
        categories.truncate(self.options.max_categories);
        let categories = self.collect_names(column, categories)?;
        Ok(FittedColumn::Categorical(Feature::Category { name: column.name.clone(), categories }))
    }
}

impl Schema {
    /// Infers the column types, and fits scaling and categories on `training_rows` only. A summary
    /// is added to the frame's [notes](Frame::notes).
    pub fn fit(frame: &mut Frame, options: &ColumnRoles, training_rows: &[usize]) -> Result<Self> {
        let row_count = frame.row_count();
        ensure!(
            training_rows.iter().max().is_some_and(|row| *row < row_count),
            "`training_rows` must be a non-empty list of indices below {row_count}"
        );
        if options.max_categories == 0 {
            return Err(config_error!("`max_categories` must be at least 1, got 0"));
        }
        let (roles, goal) = options.resolve_roles(frame)?;
        let mut fitter = Fitter {
            options,
            training_rows,
            merged_spellings: Vec::new(),
            has_case_sensitive_codes: false,
        };
        let target_column = frame.find_column(&options.target)?;
        let target_name = target_column.name.clone();
        let target = fitter.fit_target(frame, target_column, goal)?;

        let mut features = Vec::new();
        let [mut numeric, mut categorical, mut excluded] = [const { Vec::new() }; 3];
        for (index, role) in roles.into_iter().enumerate() {
            if matches!(role, Role::Target | Role::Ignored) {
                continue;
            }
            let fitted = fitter.fit_column(frame, &frame.columns[index], role)?;
            let column = &mut frame.columns[index];
            match fitted {
                FittedColumn::Numeric(feature, values) => {
                    // Caches the values, so that `samples` does not parse the column again.
                    column.cells = Cells::Numbers(values);
                    if let Feature::Number { scale: Scale { time_kind: Some(kind), .. }, .. } =
                        feature
                    {
                        column.declared_type = DeclaredType::Time { kind, ticks_per_second: 1.0 };
                    }
                    numeric.push(column.name.clone());
                    features.push(feature);
                }
                FittedColumn::Categorical(feature) => {
                    categorical.push(format!("{} ({})", column.name, feature.input_count()));
                    features.push(feature);
                }
                FittedColumn::Excluded(reason) => {
                    excluded.push(format!("{} ({reason})", column.name))
                }
            }
        }
        let path = frame.path().display();
        ensure!(
            !features.is_empty(),
            "{path} has no input column for the target `{target_name}`; list one in `numeric` or \
             `categorical`. Excluded columns: {}",
            format_list(&excluded)
        );
        let mut summary = format!("{path} has {row_count} rows. `{target_name}` ");
        summary += &match &target {
            Target::Classes(names) => {
                format!("has {} classes: {}", names.len(), format_list(names))
            }
            Target::Number(_) => "is numeric, so the task is regression".to_owned(),
        };
        for (heading, names) in [
            ("numeric", &numeric),
            ("categorical", &categorical),
            ("excluded", &excluded),
            ("merged", &fitter.merged_spellings),
        ] {
            if !names.is_empty() {
                summary += &format!("\n  {heading}: {}", format_list(names));
            }
        }
        frame.notes.push(summary);
        let has_float64_target = matches!(
            target,
            Target::Number(Scale { mean, std, .. }) if mean.abs() > MAX_FLOAT32_TARGET_RATIO * std
        );
        Ok(Self {
            features,
            target_name,
            target,
            has_float64_target,
            ignore_case: options.ignore_case.or(fitter.has_case_sensitive_codes.then_some(false)),
            missing_markers: frame.format.missing.clone(),
        })
    }

    /// Checks that this schema, fitted on other data, can be used to train on `frame` with
    /// `options`. Columns that it does not use are listed in the frame's [notes](Frame::notes).
    pub fn check_reuse(&self, frame: &mut Frame, options: &ColumnRoles) -> Result<()> {
        let (mut roles, goal) = options.resolve_roles(frame)?;
        let saved_goal = self.target_scale().map_or(Goal::Classification, |_| Goal::Regression);
        let target_role = frame.find_column_index(&self.target_name).map(|index| roles[index]);
        if target_role.ok() != Some(Role::Target) || goal.is_some_and(|goal| goal != saved_goal) {
            return Err(config_error!(
                "the model was trained with `target` {} and `task` {}, and these cannot change",
                self.target_name,
                serde_json::json!(saved_goal)
            ));
        }
        for feature in &self.features {
            let (name, index) = (feature.name(), frame.find_column_index(feature.name())?);
            let saved_role = if feature.is_numeric() { Role::Numeric } else { Role::Categorical };
            let role = std::mem::replace(&mut roles[index], Role::Ignored);
            if role != Role::Inferred && role != saved_role {
                let kind = if feature.is_numeric() { "numeric" } else { "categorical" };
                return Err(config_error!(
                    "the model has `{name}` as a {kind} input, so `ignore`, `numeric` and \
                     `categorical` cannot give it another role"
                ));
            }
            if role == Role::Inferred
                && feature.is_numeric()
                && detect_row_counter(&frame.parse_numbers(&frame.columns[index])?)
                    == RowCounter::Certain
            {
                return Err(config_error!(
                    "the model's input `{name}` is a row counter, which can leak the target: train \
                     a new model, or list the column in `numeric` to keep it"
                ));
            }
        }
        let unused: Vec<_> = (frame.columns.iter().zip(roles))
            .filter(|(_, role)| !matches!(role, Role::Target | Role::Ignored))
            .map(|(column, _)| column.name.clone())
            .collect();
        if !unused.is_empty() {
            frame.notes.push(format!("The model has no input for: {}.", format_list(&unused)));
        }
        Ok(())
    }
}
