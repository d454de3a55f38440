//! Writes metrics to `metrics.csv`, and artifacts to files in the same directory.

use super::{Artifact, LogPosition, LogTarget, Logger};
use crate::files::{self, Guard, Staged};
use crate::nn::State;
use crate::{Metrics, Result, Stage, console};
use anyhow::{Context as _, bail};
use std::borrow::Cow;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

/// The start of every metrics file that this logger writes.
const SIGNATURE: &[u8] = b"epoch,step";

/// Writes the metrics of a fit to `metrics.csv` in the run directory, with the columns `epoch`,
/// `step` and one per metric. Other stages append to `metrics-<stage>.csv`. Artifacts are written
/// to `artifacts/<name>/`. The trainer adds this logger unless `logger` is false.
#[derive(Default)]
pub struct CsvLogger {
    path: Option<PathBuf>,
    columns: Vec<String>,
    row_count: u64,
    file: Option<csv::Writer<File>>,
}

/// Prefixes an apostrophe to a cell that a spreadsheet would evaluate as a formula.
pub(crate) fn escape_formula(cell: &str) -> Cow<'_, str> {
    let is_formula = cell.starts_with(['=', '+', '-', '@', '\t', '\r'])
        && cell.len() > 1
        && cell.parse::<f64>().is_err();
    if is_formula { format!("'{cell}").into() } else { cell.into() }
}

/// Reads a metrics file, also after a spreadsheet has saved it with another delimiter.
pub(crate) struct MetricsReader {
    pub columns: Vec<String>,
    pub step_index: usize,
    reader: csv::Reader<File>,
    delimiter: u8,
}

impl MetricsReader {
    /// Returns `None` if the file is missing or empty.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        if !path.metadata().is_ok_and(|metadata| metadata.len() > 0) {
            return Ok(None);
        }
        for delimiter in *b",;\t" {
            // `flexible`, because a kill can truncate the last row.
            let mut builder = csv::ReaderBuilder::new();
            builder.flexible(true).trim(csv::Trim::Fields).delimiter(delimiter);
            let mut reader = builder.from_path(path)?;
            let decode = |name| String::from_utf8_lossy(name).into_owned();
            let columns: Vec<_> = reader.byte_headers()?.iter().map(decode).collect();
            if let Some(step_index) = columns.iter().position(|name| name == "step") {
                return Ok(Some(Self { columns, step_index, reader, delimiter }));
            }
        }
        bail!(
            "the first line of {} has no column `step`, so another program has rewritten it: save \
             it as UTF-8 CSV with its original header, or move it away",
            path.display()
        )
    }

    /// The rows that are not blank, with decimal commas converted to points.
    pub fn read_rows(&mut self) -> impl Iterator<Item = Result<Vec<String>>> {
        let has_decimal_commas = self.delimiter != b',';
        let decode = move |cell: &[u8]| {
            let cell = String::from_utf8_lossy(cell);
            if has_decimal_commas { cell.replace(',', ".") } else { cell.into_owned() }
        };
        let rows = self.reader.byte_records();
        let rows = rows.filter(|row| !row.as_ref().is_ok_and(|row| row.as_slice().is_empty()));
        rows.map(move |row| Ok(row?.iter().map(decode).collect()))
    }
}

impl CsvLogger {
    /// Rewrites the file with the current columns and its first `max_rows` rows. If it has been
    /// edited, the original is kept as a backup.
    fn rewrite(&mut self, path: &Path, max_rows: u64) -> Result<()> {
        self.file = None;
        self.row_count = 0;
        let (reader, mut is_edited) = (MetricsReader::open(path)?, false);
        let staged = Staged::write(path, |writer| {
            let mut writer = csv::Writer::from_writer(writer);
            writer.write_record(&self.columns)?;
            if let Some(reader) = reader {
                is_edited = self.copy_rows(reader, &mut writer, max_rows)?;
            }
            Ok(writer.flush()?)
        })?;
        if is_edited {
            files::move_to_backup(path)?;
        }
        staged.commit_with_backup(Guard::Signature(SIGNATURE))?;
        self.file = Some(csv::Writer::from_writer(File::options().append(true).open(path)?));
        Ok(())
    }

    /// Returns whether it dropped a cell that cannot have been logged after the last copied row.
    fn copy_rows(
        &mut self,
        mut reader: MetricsReader,
        writer: &mut csv::Writer<&mut dyn Write>,
        max_rows: u64,
    ) -> Result<bool> {
        let find_column = |column| reader.columns.iter().position(|name| name == column);
        let sources: Vec<_> = self.columns.iter().map(find_column).collect();
        let dropped = (0..reader.columns.len()).filter(|index| !sources.contains(&Some(*index)));
        let dropped: Vec<_> = dropped.collect();
        let (step_index, mut last_step, mut is_edited) = (reader.step_index, None, false);
        for row in reader.read_rows() {
            let row = row?;
            let get_cell = |index: usize| row.get(index).map_or("", String::as_str);
            let step = get_cell(step_index).parse::<u64>().ok();
            if self.row_count < max_rows {
                writer.write_record(sources.iter().map(|index| index.map_or("", get_cell)))?;
                is_edited |= dropped.iter().any(|index| !get_cell(*index).is_empty());
                (self.row_count, last_step) = (self.row_count + 1, step);
            } else {
                let is_text = |cell: &String| !cell.is_empty() && cell.parse::<f64>().is_err();
                is_edited |= step < last_step || row.iter().any(is_text);
            }
        }
        Ok(is_edited)
    }

    fn append_row(&mut self, path: &Path, position: LogPosition, metrics: &Metrics) -> Result<()> {
        let mut cells = vec![String::new(); self.columns.len()];
        let column_count = self.columns.len();
        let counters = [("epoch", position.epoch.to_string()), ("step", position.step.to_string())];
        let values = metrics.iter().map(|(name, value)| (name.as_str(), format!("{value:?}")));
        for (name, cell) in counters.into_iter().chain(values) {
            let name = escape_formula(name);
            match self.columns.iter().position(|column| *column == name) {
                Some(index) => cells[index] = cell,
                None => {
                    self.columns.push(name.into_owned());
                    cells.push(cell);
                }
            }
        }
        if self.columns.len() > column_count || self.file.is_none() {
            self.rewrite(path, u64::MAX)?;
        }
        let file = self.file.as_mut().context("the file is not open")?;
        file.write_record(&cells)?;
        self.row_count += 1;
        Ok(file.flush()?)
    }
}

/// Writes an artifact to `root/name/`, and returns the path of the file.
pub(super) fn write_artifact(
    root: &Path,
    guard: Guard,
    position: LogPosition,
    name: &str,
    artifact: &Artifact,
) -> Result<PathBuf> {
    let directory = root.join(files::contained(name));
    let stem = match position.batch {
        None => format!("step-{:06}", position.step),
        Some((Stage::Fit, _, batch)) => format!("step-{:06}-batch-{batch}", position.step),
        Some((stage, loader, batch)) => {
            format!("step-{:06}-{stage}-{loader}-batch-{batch}", position.step)
        }
    };
    let path = directory.join(stem).with_extension(match artifact {
        Artifact::Image(_) => "png",
        Artifact::Text(_) => "txt",
        Artifact::Table { .. } | Artifact::Histogram(_) => "csv",
    });
    let staged = Staged::write(&path, |writer| encode_artifact(artifact, writer))?;
    staged.without_sync().commit_with_backup(guard)?;
    Ok(path)
}

fn encode_artifact(artifact: &Artifact, file: &mut dyn Write) -> Result<()> {
    let write_table = |file: &mut dyn Write, rows: &mut dyn Iterator<Item = Vec<String>>| {
        let mut out = csv::Writer::from_writer(file);
        for row in rows {
            out.write_record(row.iter().map(|cell| escape_formula(cell).into_owned()))?;
        }
        Ok(out.flush()?)
    };
    match artifact {
        Artifact::Image(image) => image.write_png(file),
        Artifact::Text(text) => Ok(file.write_all(text.as_bytes())?),
        Artifact::Table { columns, rows } => {
            write_table(file, &mut [columns].into_iter().chain(rows).cloned())
        }
        Artifact::Histogram(histogram) => {
            let header = ["from", "to", "count"].map(String::from).to_vec();
            let non_finite =
                (histogram.non_finite > 0).then_some((f64::NAN, f64::NAN, histogram.non_finite));
            let row = |(from, to, count): (f64, f64, u64)| {
                vec![format!("{from:?}"), format!("{to:?}"), count.to_string()]
            };
            write_table(
                file,
                &mut [header].into_iter().chain(histogram.bins().chain(non_finite).map(row)),
            )
        }
    }
}

impl Logger for CsvLogger {
    fn open(&mut self, target: LogTarget) -> Result<()> {
        *self = Self { columns: vec!["epoch".into(), "step".into()], ..Self::default() };
        let Some(directory) = target.run_dir else { return Ok(()) };
        let path = match target.stage {
            Stage::Fit => directory.join("metrics.csv"),
            stage => directory.join(format!("metrics-{stage}.csv")),
        };
        self.path = Some(path.clone());
        match (target.stage, target.resumed) {
            (Stage::Fit, Some(state)) => {
                self.columns = state.get("columns")?;
                let rows = state.get("rows")?;
                self.rewrite(&path, rows)?;
                if self.row_count < rows {
                    console::print_line(&format!(
                        "{} lacks {} of the rows that were logged before the checkpoint.",
                        path.display(),
                        rows - self.row_count
                    ));
                }
            }
            (Stage::Fit, None) => {
                // A header without rows is from an attempt that was killed before it logged.
                if path.exists() && !std::fs::read(&path)?.eq(&[SIGNATURE, b"\n"].concat()) {
                    files::move_to_backup(&path)?;
                }
                self.rewrite(&path, 0)?;
            }
            _ => {
                if let Some(reader) = MetricsReader::open(&path)? {
                    let (position, other_columns) = (&self.columns, reader.columns.into_iter());
                    let other_columns: Vec<_> =
                        other_columns.filter(|name| !position.contains(name)).collect();
                    self.columns.extend(other_columns);
                }
            }
        }
        Ok(())
    }

    fn log_metrics(&mut self, position: LogPosition, metrics: &Metrics) -> Result<()> {
        let Some(path) = self.path.clone() else { return Ok(()) };
        self.append_row(&path, position, metrics).with_context(|| files::format_write_error(&path))
    }

    fn log_artifact(
        &mut self,
        position: LogPosition,
        name: &str,
        artifact: &Artifact,
    ) -> Result<()> {
        let Some(run_dir) = self.path.as_deref().and_then(Path::parent) else { return Ok(()) };
        write_artifact(&run_dir.join("artifacts"), Guard::Run(run_dir), position, name, artifact)
            .map(drop)
    }

    fn state_dict(&mut self) -> Result<State> {
        let mut state = State::new();
        state.put("columns", &self.columns)?;
        state.put("rows", &self.row_count)?;
        Ok(state)
    }

    fn files(&self) -> Vec<PathBuf> {
        self.path.iter().filter(|_| self.file.is_some()).cloned().collect()
    }

    fn close(&mut self, _failed: bool) -> Result<()> {
        self.file.take().map_or(Ok(()), |file| Ok(file.get_ref().sync_all()?))
    }
}
