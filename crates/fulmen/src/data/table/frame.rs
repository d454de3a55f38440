//! A table in memory, and the interpretation of its cells as labels, numbers or times.

use super::column::{Cells, Column, DeclaredType};
use super::dates::{DateOrder, TimeKind, depends_on_order};
use super::limits::MemoryLimit;
use super::numbers::{DecimalMark, is_missing_number};
use super::options::Format;
use crate::Result;
use anyhow::{Context as _, bail, ensure};
use flate2::read::MultiGzDecoder;
use fulmen_engine::base::find_nearest;
use fulmen_engine::config_error;
use std::borrow::Cow;
use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

/// Missing-value markers in categorical columns. `None`, `Na` and `-` are common category names.
pub(super) const MISSING_LABELS: [&str; 11] =
    ["NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "<NA>", "\\N", "?"];

/// A column parsed as numbers, with NaN for each missing or invalid cell.
pub(super) struct Numbers<'a> {
    pub values: Cow<'a, [f64]>,
    pub invalid_rows: Vec<usize>,
    /// Set if the values are seconds.
    pub time_kind: Option<TimeKind>,
    /// Set if the cells needed it.
    pub date_order: Option<DateOrder>,
}

impl Numbers<'_> {
    /// Whether more cells are valid than invalid.
    pub fn is_mostly_valid(&self) -> bool {
        self.values.iter().filter(|value| !value.is_nan()).count() > self.invalid_rows.len()
    }
}

/// The cells of a CSV or Parquet table.
pub struct Frame {
    path: PathBuf,
    pub(super) format: Format,
    pub(super) columns: Vec<Column>,
    /// One-based: a line in a CSV file, or a row in a Parquet table.
    pub(super) row_numbers: Vec<usize>,
    /// `None` for Parquet.
    pub(super) delimiter: Option<u8>,
    pub(super) notes: Vec<String>,
}

/// Compares column names, ignoring case and the kind of whitespace between words.
pub(super) fn is_same_name(a: &str, b: &str) -> bool {
    let split_words =
        |name: &str| name.split_whitespace().map(str::to_lowercase).collect::<Vec<_>>();
    a == b || split_words(a) == split_words(b)
}

impl Frame {
    /// Reads a CSV file, optionally gzipped, a Parquet file or a directory of Parquet files. A CSV
    /// header is the first row that contains the most of `names`.
    pub fn read(path: impl AsRef<Path>, format: &Format, names: &[&str]) -> Result<Self> {
        let path = path.as_ref();
        let mut frame = Self {
            path: path.to_owned(),
            format: format.clone(),
            columns: Vec::new(),
            row_numbers: Vec::new(),
            delimiter: None,
            notes: Vec::new(),
        };
        (frame.read_cells(names).and_then(|()| frame.clean_cells()))
            .with_context(|| format!("could not read {}", path.display()))?;
        Ok(frame)
    }

    fn read_cells(&mut self, names: &[&str]) -> Result<()> {
        if self.path.is_dir() {
            return self.read_parquet();
        }
        let (mut file, mut magic) = (File::open(&self.path)?, Vec::new());
        file.by_ref().take(4).read_to_end(&mut magic)?;
        let (file_size, stream) = (file.metadata()?.len(), magic.as_slice().chain(file));
        let reader: Box<dyn Read + '_> = match &magic[..] {
            b"PAR1" => return self.read_parquet(),
            b"PK\x03\x04" | b"\xd0\xcf\x11\xe0" => {
                bail!("the file is a workbook or a ZIP archive: save the table as CSV")
            }
            [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(stream)),
            _ => Box::new(stream),
        };
        // The text is held twice: as it was read, and split into columns.
        let (limit, mut bytes) = (MemoryLimit::detect(), Vec::new());
        limit.check(0, 0, file_size.saturating_mul(2))?;
        bytes.try_reserve_exact(file_size as usize)?;
        reader.take(limit.0 / 2 + 1).read_to_end(&mut bytes)?;
        limit.check(0, 0, bytes.len() as u64 * 2)?;
        super::csv::read_into(self, &bytes, names, limit)
    }

    fn read_parquet(&mut self) -> Result<()> {
        #[cfg(feature = "parquet")]
        return super::parquet::read_into(self);
        #[cfg(not(feature = "parquet"))]
        bail!("reading Parquet requires fulmen's cargo feature `parquet`");
    }

    fn clean_cells(&mut self) -> Result<()> {
        let markers: Vec<f64> = self.format.missing.iter().flat_map(|text| text.parse()).collect();
        let mut names = HashSet::new();
        for Column { name, cells, .. } in &mut self.columns {
            ensure!(names.insert(name.clone()), "two columns are named `{name}`: rename one");
            if let Cells::Numbers(values) = cells {
                let marked = values.iter_mut().filter(|value| markers.contains(value));
                marked.for_each(|value| *value = f64::NAN);
            }
        }
        ensure!(self.row_count() > 0, "the table has a header but no rows");
        if self.format.keep_totals || self.format.legacy_rules {
            return Ok(());
        }
        let totals = super::totals::find_totals_rows(self)?;
        if let Some(first) = totals.first() {
            self.notes.push(format!(
                "Skipped rows that hold the column sums or means: {}, the first at {}. Set \
                 `keep_totals` to read them as data.",
                totals.len(),
                self.format_location(*first)
            ));
            self.select_rows(&Vec::from_iter(
                (0..self.row_count()).filter(|row| !totals.contains(row)),
            ));
        }
        Ok(())
    }

    /// The number of rows.
    pub fn row_count(&self) -> usize {
        self.row_numbers.len()
    }

    /// Each row's line number in a CSV file, or its row number in a Parquet table, counted from 1.
    pub fn places(&self) -> &[usize] {
        &self.row_numbers
    }

    /// Messages for the user about skipped rows and columns, and about inferred types.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Drops the rows in which the column `name`, such as the target, is missing.
    pub fn drop_rows_without(&mut self, name: &str) -> Result<()> {
        let column = self.find_column(name)?;
        let numbers = self.parse_numbers(column)?;
        let is_numeric = numbers.is_mostly_valid()
            && (column.declared_type != DeclaredType::String || self.format.legacy_rules);
        let has_value = |row: &usize| match is_numeric {
            true => {
                !numbers.values[*row].is_nan() || numbers.invalid_rows.binary_search(row).is_ok()
            }
            false => {
                let label = self.get_label(column, *row);
                !matches!(&*label, "" | "#N/A") && !self.is_missing_label(column, &label)
            }
        };
        let (kept, dropped): (Vec<_>, Vec<_>) = (0..self.row_count()).partition(has_value);
        let Some(first_dropped) = dropped.first() else { return Ok(()) };
        ensure!(!kept.is_empty(), "column `{name}` of {} is empty", self.path.display());
        let is_region_code = |row: &usize| {
            matches!(self.get_label(column, *row).as_bytes(), [b'A'..=b'Z', b'A'..=b'Z'])
        };
        if let Some(row) = dropped.iter().find(|row| is_region_code(row))
            && kept.iter().all(is_region_code)
        {
            bail!(
                "{}, which may be a two-letter code like the other values or a missing value: \
                 list it in `not_missing` or in `missing`",
                self.describe_cell(column, *row)
            );
        }
        let (count, location) = (dropped.len(), self.format_location(*first_dropped));
        self.notes.push(format!(
            "Skipped rows in which `{name}` is missing: {count}, the first at {location}."
        ));
        self.select_rows(&kept);
        Ok(())
    }

    fn select_rows(&mut self, rows: &[usize]) {
        self.row_numbers = rows.iter().map(|row| self.row_numbers[*row]).collect();
        self.columns = self.columns.drain(..).map(|column| column.select_rows(rows)).collect();
    }

    pub(super) fn find_column_index(&self, name: &str) -> Result<usize> {
        let names = self.columns.iter().map(|column| column.name.as_str());
        let exact_match = names.clone().position(|candidate| candidate == name);
        let find_inexact = || names.clone().position(|candidate| is_same_name(candidate, name));
        exact_match.or_else(find_inexact).ok_or_else(|| {
            let closest = truncate_cell(find_nearest(name, names.clone()).unwrap_or_default());
            let path = self.path.display();
            config_error!("{path} has no column `{name}`; the closest match is `{closest}`")
        })
    }

    pub(super) fn find_column(&self, name: &str) -> Result<&Column> {
        Ok(&self.columns[self.find_column_index(name)?])
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn format_location(&self, row: usize) -> String {
        let unit = if self.delimiter.is_some() { "line" } else { "row" };
        format!("{unit} {} of {}", self.row_numbers[row], self.path.display())
    }

    /// The location, column and value of a cell, as the prefix of an error message.
    pub(super) fn describe_cell(&self, column: &Column, row: usize) -> String {
        let cell = truncate_cell(&self.get_label(column, row));
        format!("{}: column `{}` has `{cell}`", self.format_location(row), column.name)
    }

    /// A cell as a category name. Integers and booleans are normalized: `1.0` is `1`, `True` is `true`.
    pub(super) fn get_label<'a>(&self, column: &'a Column, row: usize) -> Cow<'a, str> {
        let cell = match &column.cells {
            Cells::Numbers(values) if values[row].is_nan() => return "".into(),
            Cells::Numbers(values) => return values[row].to_string().into(),
            Cells::Strings(strings) => strings.get(row),
        };
        if self.is_listed_as_missing(cell) {
            return "".into();
        }
        let integer = (cell.trim_end_matches('0').strip_suffix(['.', ',']))
            .filter(|integer| integer.parse::<i64>().is_ok() && cell.len() <= integer.len() + 3);
        let boolean = ["true", "false"].into_iter().find(|name| name.eq_ignore_ascii_case(cell));
        integer.or(boolean).unwrap_or(cell).into()
    }

    /// Whether `label` is a default missing-value marker. Declared strings have real nulls instead.
    pub(super) fn is_missing_label(&self, column: &Column, label: &str) -> bool {
        MISSING_LABELS.contains(&label)
            && column.declared_type != DeclaredType::String
            && !self.format.legacy_rules
            && !self.format.not_missing.iter().any(|name| name == label)
    }

    fn is_listed_as_missing(&self, cell: &str) -> bool {
        self.format.missing.iter().any(|marker| marker == cell)
    }

    fn is_missing_value(&self, cell: &str) -> bool {
        is_missing_number(cell) || self.is_listed_as_missing(cell)
    }

    /// The mark that the column implies, else `decimal`, else the one that all other columns imply.
    pub(super) fn infer_decimal_mark(&self, column: &Column) -> Option<DecimalMark> {
        column.decimal_evidence.mark.or(self.format.decimal).or_else(|| {
            let mut marks = self.columns.iter().filter_map(|other| other.decimal_evidence.mark);
            marks.next().filter(|first| marks.all(|mark| mark == *first))
        })
    }

    fn parse_cells<'a>(
        &self,
        column: &'a Column,
        parse: impl Fn(&str) -> Option<f64>,
    ) -> Numbers<'a> {
        let mut invalid_rows = Vec::new();
        let parse_cell = |(row, cell): (usize, &str)| {
            parse(cell).filter(|_| !self.is_listed_as_missing(cell)).unwrap_or_else(|| {
                invalid_rows.extend((!self.is_missing_value(cell)).then_some(row));
                f64::NAN
            })
        };
        let values = match &column.cells {
            Cells::Numbers(values) => values.into(),
            Cells::Strings(strings) => strings.iter().enumerate().map(parse_cell).collect(),
        };
        Numbers { values, invalid_rows, time_kind: None, date_order: None }
    }

    pub(super) fn parse_numbers<'a>(&self, column: &'a Column) -> Result<Numbers<'a>> {
        let inferred_mark = self.infer_decimal_mark(column);
        let mark = inferred_mark.unwrap_or(DecimalMark::Point);
        let numbers = self.parse_cells(column, |cell| mark.parse(cell));
        if let (None, Some(row), Cells::Strings(strings)) =
            (inferred_mark, column.decimal_evidence.ambiguous_row, &column.cells)
        {
            // A comma delimiter implies a decimal point.
            let is_point_implied =
                matches!(self.delimiter, None | Some(b',')) && !strings.buffer.contains(',');
            ensure!(
                is_point_implied || !numbers.is_mostly_valid(),
                "{}, in which the mark may be a decimal mark or a thousands separator: set \
                 `decimal` to point or comma",
                self.describe_cell(column, row)
            );
        }
        Ok(numbers)
    }

    /// The declared kind of time, else the kind that most of the first values parse as.
    pub(super) fn infer_time_kind(&self, column: &Column) -> Option<TimeKind> {
        const SAMPLE_SIZE: usize = 20;
        let strings = match (column.declared_type, &column.cells) {
            (DeclaredType::Time { kind, .. }, _) => return Some(kind),
            (_, Cells::Strings(strings)) => strings,
            (_, Cells::Numbers(_)) => return None,
        };
        let present = strings.iter().filter(|cell| !self.is_missing_value(cell));
        let sample: Vec<_> = present.take(SAMPLE_SIZE).collect();
        [TimeKind::Timestamp, TimeKind::Duration].into_iter().find(|kind| {
            let is_valid = |cell: &&&str| {
                let orders = [DateOrder::DayFirst, DateOrder::MonthFirst];
                orders.into_iter().any(|order| kind.parse(cell, order).is_some())
            };
            sample.iter().filter(is_valid).count() * 2 > sample.len()
        })
    }

    /// The order that the column implies, else `date_order`, else `default`.
    fn infer_date_order(
        &self,
        column: &Column,
        default: Option<DateOrder>,
    ) -> Result<Option<DateOrder>> {
        let Cells::Strings(strings) = &column.cells else { return Ok(None) };
        let mut ambiguous_row = None;
        for (row, cell) in strings.iter().enumerate().filter(|(_, cell)| depends_on_order(cell)) {
            let orders = [DateOrder::DayFirst, DateOrder::MonthFirst];
            match orders.map(|order| TimeKind::Timestamp.parse(cell, order)) {
                [Some(_), None] => return Ok(Some(DateOrder::DayFirst)),
                [None, Some(_)] => return Ok(Some(DateOrder::MonthFirst)),
                [a, b] if a != b => ambiguous_row = ambiguous_row.or(Some(row)),
                _ => {}
            }
        }
        let Some(row) = ambiguous_row else { return Ok(None) };
        self.format.date_order.or(default).map(Some).with_context(|| {
            format!(
                "{}, in which the order of day and month is ambiguous: set `date_order` to \
                 day_first or month_first",
                self.describe_cell(column, row)
            )
        })
    }

    /// Parses a column as seconds if `time_kind` is set, else as plain numbers.
    pub(super) fn parse_values<'a>(
        &self,
        column: &'a Column,
        time_kind: Option<TimeKind>,
        default_order: Option<DateOrder>,
    ) -> Result<Numbers<'a>> {
        let Some(kind) = time_kind else { return self.parse_numbers(column) };
        let date_order = self.infer_date_order(column, default_order)?;
        let order = date_order.unwrap_or(DateOrder::DayFirst);
        let mut numbers = self.parse_cells(column, |cell| kind.parse(cell, order));
        match (&column.cells, column.declared_type) {
            (Cells::Strings(_), _) => {}
            (_, DeclaredType::Time { kind: declared, ticks_per_second }) if declared == kind => {
                numbers.values.to_mut().iter_mut().for_each(|value| *value /= ticks_per_second);
            }
            _ => {
                let present = (0..self.row_count()).filter(|row| !numbers.values[*row].is_nan());
                numbers.invalid_rows = present.collect();
            }
        }
        Ok(Numbers { time_kind, date_order, ..numbers })
    }

    /// Fails on the first invalid or out-of-range cell. `advice` extends the message.
    pub(super) fn check_values(
        &self,
        column: &Column,
        numbers: &Numbers,
        advice: &str,
    ) -> Result<()> {
        if let Some(row) = numbers.invalid_rows.first() {
            let expected = match numbers.time_kind {
                None => "number",
                Some(TimeKind::Timestamp) => "date",
                Some(TimeKind::Duration) => "duration",
            };
            bail!(
                "{}, which is not a {expected}: correct it, or list it in `missing`{advice}",
                self.describe_cell(column, *row)
            );
        }
        match numbers.values.iter().position(|value| value.abs() > f64::from(f32::MAX)) {
            Some(row) => {
                bail!("{}, which exceeds the float32 range", self.describe_cell(column, row))
            }
            None => Ok(()),
        }
    }
}

/// Shortens user text for a message and replaces its control characters.
pub(super) fn truncate_cell(text: &str) -> String {
    const MAX_CHARS: usize = 60;
    let mut truncated: String =
        text.chars().take(MAX_CHARS).map(|c| if c.is_control() { ' ' } else { c }).collect();
    truncated.extend(text.chars().nth(MAX_CHARS).map(|_| '…'));
    truncated
}
