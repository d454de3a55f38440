//! Prints tables, JSON and predictions to standard output.

use std::io::{self, ErrorKind, Write};

use anyhow::Context as _;
use serde_json::{Map, Value as Json, json};

use crate::prediction_table::{Column, CsvRows};
use crate::{Metrics, Report, Result};

/// Writes to standard output. A closed pipe, as with `head`, is not an error.
pub(super) fn print(text: impl AsRef<[u8]>) -> Result<()> {
    let mut out = io::stdout().lock();
    match out.write_all(text.as_ref()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context("could not write to standard output"),
    }
}

pub(super) fn print_metrics(metrics: &Metrics, as_json: bool) -> Result<()> {
    if as_json {
        return print(format!("{}\n", json!(metrics)));
    }
    let width = metrics.keys().map(|name| name.chars().count()).max().unwrap_or(0);
    let row = |(name, value): (&String, &f64)| format!("{name:<width$}  {}\n", *value as f32);
    print(metrics.iter().map(row).collect::<String>())
}

/// Prints CSV with a row for each sample, or one JSON object with a list for each column.
pub(super) fn print_predictions(report: &Report, as_json: bool) -> Result<()> {
    let (mut csv, mut lists) = (CsvRows::new(Vec::new()), Map::new());
    let (has_multiple_loaders, mut row_count) = (report.predictions.len() > 1, 0);
    for (loader, batches) in report.predictions.iter().enumerate() {
        for batch in batches {
            let columns =
                report.layout.format_batch(&**batch, has_multiple_loaders.then_some(loader))?;
            let columns = report.layout.prepend_sample_names(columns, row_count)?;
            row_count += batch.batch_size().unwrap_or(0);
            if !as_json {
                csv.write(&columns)?;
                continue;
            }
            for Column { name, cells, is_text } in columns {
                let value = |cell: String| {
                    if is_text { cell.into() } else { cell.parse().unwrap_or(Json::Null) }
                };
                let list = lists
                    .entry(name)
                    .or_insert(json!([]))
                    .as_array_mut()
                    .context("a prediction column is not a JSON array")?;
                list.extend(cells.into_iter().map(value));
            }
        }
    }
    if as_json { print(format!("{}\n", Json::Object(lists))) } else { print(csv.finish()?.0) }
}
