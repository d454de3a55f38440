//! Detection of rows that aggregate the rows above them, whatever their label.

use super::column::{Cells, Column};
use super::frame::Frame;
use super::numbers::DecimalMark;
use crate::Result;
use anyhow::ensure;

const MAX_TRAILING_ROWS: usize = 3;
/// The leading rows that are searched for subtotals and that trailing rows are compared with.
const SAMPLE_SIZE: usize = 1000;
/// After fewer rows, a single value can equal their sum by chance.
const MIN_ROWS_FOR_SINGLE_SUM: usize = 8;

/// Running statistics of a column's data rows.
struct Summary<'a> {
    column: &'a Column,
    mark: DecimalMark,
    count: f64,
    sum: f64,
    sum_of_squares: f64,
    max_magnitude: f64,
}

impl Summary<'_> {
    fn parse_cell(&self, row: usize) -> Option<f64> {
        let value = match &self.column.cells {
            Cells::Numbers(values) => values[row],
            Cells::Strings(strings) => self.mark.parse(strings.get(row))?,
        };
        value.is_finite().then_some(value)
    }

    fn add_row(&mut self, row: usize) {
        if let Some(value) = self.parse_cell(row) {
            self.count += 1.0;
            self.sum += value;
            self.sum_of_squares += value * value;
            self.max_magnitude = self.max_magnitude.max(value.abs());
        }
    }

    /// Whether the cell is not a number and is absent from the sample of rows above it.
    fn has_new_label(&self, frame: &Frame, row: usize) -> bool {
        let label = frame.get_label(self.column, row);
        self.parse_cell(row).is_none()
            && (0..row.min(SAMPLE_SIZE)).all(|other| frame.get_label(self.column, other) != label)
    }
}

fn is_totals_row(frame: &Frame, summaries: &[Summary], row: usize, is_trailing: bool) -> bool {
    let (mut value_count, mut match_count, mut outlier_count) = (0, 0, 0);
    for summary in summaries {
        let Some(value) = summary.parse_cell(row).filter(|value| *value != 0.0) else { continue };
        let mean = summary.sum / summary.count;
        // The tolerances allow for rounding to the displayed digits.
        let tolerance =
            0.01 * (summary.sum_of_squares / summary.count - mean * mean).max(0.0).sqrt();
        let is_sum = (value - summary.sum).abs() < tolerance.max(1e-3 * summary.sum.abs());
        value_count += 1;
        match_count += usize::from(is_sum || (value - mean).abs() < tolerance);
        outlier_count += usize::from(is_sum && value.abs() > 1.5 * summary.max_magnitude);
    }
    let has_label = || summaries.iter().any(|summary| summary.has_new_label(frame, row));
    let has_clear_sum = outlier_count >= 2 || outlier_count == 1 && row >= MIN_ROWS_FOR_SINGLE_SUM;
    row >= 3
        && match_count * 2 >= value_count
        && match is_trailing {
            true => has_clear_sum || match_count >= 2 && has_label(),
            false => has_clear_sum && has_label(),
        }
}

/// The trailing rows that hold column sums or means. A subtotal among the data rows is an error.
pub(super) fn find_totals_rows(frame: &Frame) -> Result<Vec<usize>> {
    let create_summary = |column| Summary {
        column,
        mark: frame.infer_decimal_mark(column).unwrap_or(DecimalMark::Point),
        count: 0.0,
        sum: 0.0,
        sum_of_squares: 0.0,
        max_magnitude: 0.0,
    };
    let mut summaries: Vec<_> = frame.columns.iter().map(create_summary).collect();
    let trailing = frame.row_count().saturating_sub(MAX_TRAILING_ROWS)..frame.row_count();
    let is_unusual = |summary: &Summary, row| {
        summary.parse_cell(row).is_some_and(|value| value.abs() > 1.5 * summary.max_magnitude)
            || summary.has_new_label(frame, row)
    };
    let mut totals = Vec::new();
    for row in 0..frame.row_count() {
        // Skips the full pass if the trailing rows resemble the sample.
        if row == SAMPLE_SIZE
            && !trailing.clone().any(|row| summaries.iter().any(|summary| is_unusual(summary, row)))
        {
            break;
        }
        let is_trailing = trailing.contains(&row);
        if (is_trailing || row < SAMPLE_SIZE) && is_totals_row(frame, &summaries, row, is_trailing)
        {
            ensure!(
                is_trailing,
                "line or row {} holds the sums of the rows above it: delete the subtotal rows, or \
                 set `keep_totals` to read them as data",
                frame.row_numbers[row]
            );
            totals.push(row);
        } else {
            summaries.iter_mut().for_each(|summary| summary.add_row(row));
        }
    }
    Ok(totals)
}
