//! Streams predictions to a CSV file.

use crate::data::Batch;
use crate::files::{self, Guard, Staged, format_write_error};
use crate::nn::Module;
use crate::prediction_table::{Column, CsvRows, Layout};
use crate::{Callback, Context, Result, Stage};
use anyhow::Context as _;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::path::PathBuf;

/// Writes a CSV file with one row per sample, batch by batch, so that the memory use of `predict`
/// does not grow with the dataset. The file is replaced atomically when it is complete.
///
/// It never replaces a checkpoint, a run's file, or an input that the config or the trainer names.
/// A file at the default path, at a path from a config or in an input directory is replaced only
/// if it has the same header.
///
/// ```
/// use fulmen::{callbacks::PredictionWriter, prelude::*};
/// let trainer = Trainer::new().callback(PredictionWriter::new("predictions.csv"));
/// ```
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct PredictionWriter {
    /// The output file. The default is predictions.csv in the run directory.
    #[serde(deserialize_with = "crate::files::absolute_path")]
    pub path: Option<PathBuf>,
    /// Also keep the predictions in memory, for `predict` to return.
    pub return_predictions: bool,
    /// `path` comes from code or `--output`, not from a config, which may be another user's.
    #[serde(skip)]
    is_path_trusted: bool,
    #[serde(skip)]
    output: Option<OutputFile>,
    #[serde(skip)]
    layout: Layout,
    #[serde(skip)]
    row_count: usize,
    /// Rows from steps in which rank 0 had no batch, keyed by loader index and batch index.
    #[serde(skip)]
    deferred_rows: Vec<((usize, u64), Vec<Column>)>,
}

struct OutputFile {
    path: PathBuf,
    csv: CsvRows<File>,
    /// `None` for a pipe or a device.
    staged: Option<Staged>,
    /// An existing file may be replaced only if its header equals the new one.
    requires_same_header: bool,
    /// The header line, once the first batch has been written.
    header: Option<Vec<u8>>,
}

impl PredictionWriter {
    /// Creates a writer for the file at `path`. `predict` then returns no predictions.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: Some(path.into()), is_path_trusted: true, ..Self::default() }
    }

    /// The row count of the last completed file.
    pub fn rows(&self) -> usize {
        self.row_count
    }

    fn open_output(&self, cx: &mut Context) -> Result<OutputFile> {
        let path = match &self.path {
            Some(path) => files::expand_path(path)?,
            None => cx.run_dir()?.join("predictions.csv"),
        };
        let (mut staged, mut requires_same_header) = (None, false);
        let file = if path.exists() && !path.is_file() {
            // Renaming a file onto a pipe or a device would destroy it.
            File::options().write(true).open(&path).with_context(|| format_write_error(&path))?
        } else {
            let input_files = cx.input_paths().iter().filter(|input| !input.is_dir()).cloned();
            Guard::Output { inputs: &Vec::from_iter(input_files) }.check(&path)?;
            let is_in_input = Guard::Output { inputs: cx.input_paths() }.check(&path).is_err();
            requires_same_header = is_in_input || !self.is_path_trusted;
            let (temporary, file) = Staged::create(&path.canonicalize().unwrap_or(path.clone()))?;
            staged = Some(temporary);
            file
        };
        Ok(OutputFile { path, csv: CsvRows::new(file), staged, requires_same_header, header: None })
    }

    /// Does nothing on ranks other than 0.
    fn write_columns(&mut self, columns: Vec<Column>) -> Result<()> {
        let Some(output) = &mut self.output else { return Ok(()) };
        let columns = self.layout.prepend_sample_names(columns, output.csv.row_count())?;
        if output.requires_same_header && output.header.is_none() {
            let mut first_batch = CsvRows::new(Vec::new());
            first_batch.write(&columns)?;
            let (text, _) = first_batch.finish()?;
            output.header = text.split_inclusive(|byte| *byte == b'\n').next().map(Vec::from);
            // Checked again at the commit; this fails before the remaining batches are computed.
            Guard::Signature(output.header.as_deref().unwrap_or(b"\n")).check(&output.path)?;
        }
        output.csv.write(&columns).with_context(|| format_write_error(&output.path))
    }
}

#[crate::hooks]
impl Callback for PredictionWriter {
    fn on_predict_start(&mut self, _: &mut dyn Module, cx: &mut Context) -> Result<()> {
        cx.keep_predictions(self.return_predictions);
        self.deferred_rows.clear();
        self.layout = Layout::new(cx);
        if cx.rank() == 0 {
            self.output = Some(self.open_output(cx)?);
        }
        Ok(())
    }

    fn on_predict_batch_end(
        &mut self,
        _: &mut dyn Module,
        prediction: &dyn Batch,
        _: &dyn Batch,
        cx: &mut Context,
    ) -> Result<()> {
        let has_multiple_loaders = cx.dataloader_name().is_some();
        let columns = self
            .layout
            .format_batch(prediction, has_multiple_loaders.then(|| cx.dataloader_idx()))?;
        if cx.world_size() == 1 {
            return self.write_columns(columns);
        }
        let local = (cx.rank(), columns);
        let gathered = cx.group().gather(&local)?;
        if gathered[0].0 > 0 {
            self.deferred_rows.push(((cx.dataloader_idx(), cx.batch_idx()), local.1));
        }
        gathered.into_iter().try_for_each(|(_, columns)| self.write_columns(columns))
    }

    fn on_predict_end(&mut self, _: &mut dyn Module, cx: &mut Context) -> Result<()> {
        let mut deferred_rows = cx
            .group()
            .gather(&std::mem::take(&mut self.deferred_rows))?
            .into_iter()
            .flatten()
            .collect::<Vec<_>>();
        deferred_rows.sort_by_key(|(position, _)| *position);
        deferred_rows.into_iter().try_for_each(|(_, columns)| self.write_columns(columns))?;
        let Some(output) = self.output.take() else { return Ok(()) };
        let OutputFile { path, csv, staged, requires_same_header, header } = output;
        let (_, row_count) = csv.finish().with_context(|| format_write_error(&path))?;
        let guard = match requires_same_header {
            true => Guard::Signature(header.as_deref().unwrap_or(b"\n")),
            false => Guard::Output { inputs: cx.input_paths() },
        };
        staged.map_or(Ok(()), |staged| staged.commit(guard))?;
        self.row_count = row_count;
        cx.print(&format!("Wrote {row_count} predictions to {}", path.display()));
        Ok(())
    }

    fn teardown(&mut self, _: &mut dyn Module, _: Stage, _: &mut Context) -> Result<()> {
        self.output = None;
        Ok(())
    }
}
