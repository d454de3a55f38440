//! Formatting of predictions as a table with one row per sample.

use crate::data::Batch;
use crate::loggers::escape_formula;
use crate::{Device, Kind, Result, Tensor};
use anyhow::{Context as _, ensure};
use serde::Deserialize;
use std::io::Write;

/// The name of the class column, and the default name of a tensor that is not a struct field.
const PREDICTION: &str = "prediction";

#[derive(serde::Serialize, serde::Deserialize)]
pub(crate) struct Column {
    pub name: String,
    pub cells: Vec<String>,
    /// Whether the cells are strings rather than numbers.
    pub is_text: bool,
}

/// The part of a model's `DataInfo` that determines how predictions are formatted.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Layout {
    class_names: Vec<String>,
    /// Set by `Context::name_samples`.
    #[serde(skip)]
    sample_names: Vec<String>,
}

impl Layout {
    pub fn new(cx: &crate::Context) -> Self {
        let layout = cx.data_info().and_then(|info| info.read().ok()).unwrap_or_default();
        Self { sample_names: cx.sample_names().to_vec(), ..layout }
    }

    /// Prepends the `sample` column to a batch whose first row has the index `first_row`.
    pub fn prepend_sample_names(
        &self,
        mut columns: Vec<Column>,
        first_row: usize,
    ) -> Result<Vec<Column>> {
        if let Some(first) = columns.first().filter(|_| !self.sample_names.is_empty()) {
            let names = self.sample_names.get(first_row..first_row + first.cells.len());
            let cells = names
                .with_context(|| {
                    format!(
                        "there are more predictions than the {} names passed to `name_samples`",
                        self.sample_names.len()
                    )
                })?
                .to_vec();
            columns.insert(0, Column { name: "sample".to_owned(), cells, is_text: true });
        }
        Ok(columns)
    }

    /// Converts a batch to columns of equal length. Each column is named after its tensor's
    /// field, with an index suffix if several columns have that name.
    pub fn format_batch(&self, batch: &dyn Batch, loader: Option<usize>) -> Result<Vec<Column>> {
        let mut tensors = Vec::new();
        batch.visit(PREDICTION, &mut |name, tensor| tensors.push((name.to_owned(), tensor)));
        let row_count = batch
            .batch_size()
            .context("`predict_step` must return a tensor with a row per sample")?;
        let mut columns = Vec::new();
        for same_name in tensors.chunk_by(|a, b| a.0 == b.0) {
            let (name, first) = (&same_name[0].0, columns.len());
            for (_, tensor) in same_name {
                columns.extend(self.format_tensor(tensor, row_count, name)?);
            }
            if let repeated @ [_, _, ..] = &mut columns[first..] {
                (0..).zip(repeated).for_each(|(index, column)| column.name += &format!("_{index}"));
            }
        }
        columns.extend(loader.map(|loader| Column {
            name: "dataloader_idx".to_owned(),
            cells: vec![loader.to_string(); row_count],
            is_text: false,
        }));
        Ok(columns)
    }

    /// Floats use the shortest representation that round-trips.
    fn format_tensor(&self, tensor: &Tensor, row_count: usize, name: &str) -> Result<Vec<Column>> {
        let shape = tensor.size();
        ensure!(
            shape.first() == Some(&(row_count as i64)),
            "`{name}` has shape {shape:?}, expected {row_count} rows"
        );
        let flat = tensor.to_device(Device::Cpu).flatten(0, -1);
        let is_text =
            name == PREDICTION && tensor.kind() == Kind::Int64 && !self.class_names.is_empty();
        let text: Vec<String> = match tensor.kind() {
            Kind::Double => {
                Vec::<f64>::try_from(flat)?.iter().map(|value| format!("{value:?}")).collect()
            }
            _ if tensor.is_floating_point() => {
                Vec::<f32>::try_from(flat)?.iter().map(|value| format!("{value:?}")).collect()
            }
            _ => {
                let format_integer = |value: &i64| {
                    let class = self.class_names.get(*value as usize).filter(|_| is_text);
                    class.cloned().unwrap_or_else(|| value.to_string())
                };
                Vec::<i64>::try_from(flat)?.iter().map(format_integer).collect()
            }
        };
        let width = text.len() / row_count.max(1);
        let create_column = |index: usize| {
            let cells = text[index..].iter().step_by(width).cloned().collect();
            Column { name: name.to_owned(), cells, is_text }
        };
        Ok((0..width).map(create_column).collect())
    }
}

/// Writes batches of columns under one header.
pub(crate) struct CsvRows<W: Write> {
    csv: csv::Writer<W>,
    header: Vec<String>,
    row_count: usize,
}

impl<W: Write> CsvRows<W> {
    pub fn new(writer: W) -> Self {
        Self { csv: csv::Writer::from_writer(writer), header: Vec::new(), row_count: 0 }
    }

    pub fn row_count(&self) -> usize {
        self.row_count
    }

    pub fn write(&mut self, columns: &[Column]) -> Result<()> {
        let Some(first) = columns.first() else { return Ok(()) };
        let names = || columns.iter().map(|column| &column.name);
        if self.header.is_empty() {
            self.header = names().cloned().collect();
            self.csv.write_record(names().map(|name| escape_formula(name).into_owned()))?;
        }
        ensure!(
            names().eq(&self.header),
            "the predictions differ in shape: this batch has {} columns, and the header is {:?}",
            columns.len(),
            self.header
        );
        for row in 0..first.cells.len() {
            for Column { cells, is_text, .. } in columns {
                let cell =
                    if *is_text { escape_formula(&cells[row]) } else { cells[row].as_str().into() };
                self.csv.write_field(&*cell)?;
            }
            self.csv.write_record(None::<&str>)?;
            self.row_count += 1;
        }
        Ok(())
    }

    /// Flushes and returns the writer, with the number of rows written.
    pub fn finish(self) -> Result<(W, usize)> {
        Ok((self.csv.into_inner().map_err(|error| error.into_error())?, self.row_count))
    }
}
