//! Writes TensorBoard event files.
//!
//! Each process starts a new file, because a running TensorBoard never rereads one. A resume
//! truncates the existing files to the checkpoint, so that each step appears once.

mod proto;
mod records;

use self::proto::{Content, Event, Value};
use self::records::Records;
use super::{Artifact, LogPosition, LogTarget, Logger, SYSTEM_METRIC_PREFIX, hyperparameters};
use crate::nn::State;
use crate::{Metrics, Result, Stage};
use anyhow::Context as _;
use prost::Message;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

/// Each file starts with its version, a session start event and the hyperparameters.
const PREAMBLE_EVENT_COUNT: usize = 3;

/// Writes scalars, histograms, images, texts, tables and hyperparameters for TensorBoard. The
/// events of a fit are written to the run directory, and those of other stages to
/// `tensorboard-<stage>/`. The trainer adds this logger unless `logger` is false.
#[derive(Default)]
pub struct TensorBoardLogger {
    directory: Option<PathBuf>,
    hparams: Vec<u8>,
    file: Option<(PathBuf, File)>,
    /// The number of events in all of the fit's files, excluding preambles.
    event_count: u64,
    /// The highest logged step plus one.
    next_step: u64,
}

fn get_wall_time() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

fn create_summary_event(step: u64, values: Vec<Value>) -> Event {
    let summary = Some(proto::Summary { values });
    Event { wall_time: get_wall_time(), step: step as i64, summary, ..Event::default() }
}

fn create_value(tag: &str, content: Content) -> Value {
    Value { tag: tag.to_owned(), metadata: None, content: Some(content) }
}

fn create_plugin_value(name: &str, content: Vec<u8>, tag: &str, tensor: proto::Tensor) -> Value {
    let plugin = Some(proto::Plugin { name: name.to_owned(), content });
    Value {
        metadata: Some(proto::Metadata { plugin }),
        ..create_value(tag, Content::Tensor(tensor))
    }
}

fn create_markdown_value(tag: &str, text: String) -> Value {
    let tensor = proto::Tensor { dtype: proto::DT_STRING, floats: Vec::new(), strings: vec![text] };
    create_plugin_value("text", Vec::new(), tag, tensor)
}

fn format_markdown_row(cells: &[String]) -> String {
    let escape = |c: char| match c {
        _ if c.is_ascii_punctuation() || c.is_control() => format!("&#{};", u32::from(c)),
        _ => c.to_string(),
    };
    let cell = |cell: &String| format!("| {} ", cell.chars().map(escape).collect::<String>());
    cells.iter().map(cell).collect::<String>() + "|\n"
}

fn encode_artifact(tag: &str, artifact: &Artifact) -> Result<Value> {
    Ok(match artifact {
        Artifact::Image(image) => {
            let ((width, height), mut png) = (image.size(), Vec::new());
            image.write_png(&mut png)?;
            create_value(tag, Content::Image(proto::Image { height, width, channels: 3, png }))
        }
        Artifact::Histogram(histogram) => {
            let (upper_edges, counts): (_, Vec<f64>) =
                histogram.bins().map(|(_, upper, count)| (upper, count as f64)).unzip();
            let &super::Histogram { min, max, sum, sum_of_squares, .. } = histogram;
            let count = counts.iter().sum();
            let histogram =
                proto::Histogram { min, max, count, sum, sum_of_squares, upper_edges, counts };
            create_value(tag, Content::Histogram(histogram))
        }
        // An indented code block is rendered verbatim.
        Artifact::Text(text) => create_markdown_value(
            tag,
            text.lines()
                .flat_map(|line| line.split('\r'))
                .flat_map(|line| ["    ", line, "\n"])
                .collect(),
        ),
        Artifact::Table { columns, rows } => {
            let header = format_markdown_row(columns) + &"|---".repeat(columns.len()) + "|\n";
            create_markdown_value(
                tag,
                rows.iter().fold(header, |table, row| table + &format_markdown_row(row)),
            )
        }
    })
}

fn encode_hparams(config: &serde_json::Value) -> Vec<u8> {
    let hparam = |(name, value): (String, &serde_json::Value)| {
        let (number, boolean) = (value.as_f64(), value.as_bool());
        let text =
            (number.is_none() && boolean.is_none()).then(|| hyperparameters::format_value(value));
        (name, proto::HParam { number, text, boolean })
    };
    let hparams = hyperparameters::flatten(config).into_iter().map(hparam).collect();
    let session_start = Some(proto::SessionStartInfo { hparams });
    proto::HParamsPluginData { session_start }.encode_to_vec()
}

/// Keeps the first `remaining_count` events, and deletes the files that contain none of them.
fn truncate_events(files: &[(u64, PathBuf)], mut remaining_count: u64) -> Result<u64> {
    let mut kept_count = 0;
    for (_, path) in files {
        let mut records = Records::open(path)?;
        let file_event_count = records
            .by_ref()
            .take(PREAMBLE_EVENT_COUNT + remaining_count as usize)
            .skip(PREAMBLE_EVENT_COUNT)
            .count() as u64;
        match file_event_count {
            0 => fs::remove_file(path)?,
            _ => File::options().write(true).open(path)?.set_len(records.end)?,
        }
        (remaining_count, kept_count) =
            (remaining_count - file_event_count, kept_count + file_event_count);
    }
    Ok(kept_count)
}

impl TensorBoardLogger {
    /// Passes the existing event files to `prepare_existing`, and then starts the next file.
    fn start_file(
        &mut self,
        directory: &Path,
        prepare_existing: impl FnOnce(&mut Self, &[(u64, PathBuf)]) -> Result<()>,
    ) -> Result<()> {
        fs::create_dir_all(directory)?;
        let existing_files = records::list_event_files(directory)?;
        prepare_existing(self, &existing_files)?;
        let number = existing_files.last().map_or(0, |(number, _)| number + 1);
        let path = directory.join(records::format_file_name(number));

        let empty_event = Event { wall_time: get_wall_time(), ..Event::default() };
        let placeholder =
            proto::Tensor { dtype: proto::DT_FLOAT, floats: vec![0.0], strings: vec![] };
        let tag = "_hparams_/session_start_info";
        let preamble: [Event; PREAMBLE_EVENT_COUNT] = [
            Event { file_version: Some("brain.Event:2".into()), ..empty_event.clone() },
            // Makes a running TensorBoard purge the events that it has read from this step onward.
            Event {
                step: self.next_step as i64,
                session_log: Some(proto::SessionLog { status: proto::SESSION_START }),
                ..empty_event
            },
            create_summary_event(
                0,
                vec![create_plugin_value("hparams", self.hparams.clone(), tag, placeholder)],
            ),
        ];
        let mut file = File::options().create(true).append(true).open(&path)?;
        file.write_all(&preamble.each_ref().map(records::encode_record).concat())?;
        self.file = Some((path, file));
        Ok(())
    }

    fn write_event(&mut self, step: u64, values: Vec<Value>) -> Result<()> {
        let Some(directory) = self.directory.clone() else { return Ok(()) };
        let write = || {
            if self.file.is_none() {
                self.start_file(&directory, |_, _| Ok(()))?;
            }
            let (_, file) = self.file.as_mut().context("the file is not open")?;
            file.write_all(&records::encode_record(&create_summary_event(step, values)))?;
            (self.event_count, self.next_step) =
                (self.event_count + 1, self.next_step.max(step + 1));
            anyhow::Ok(())
        };
        write().with_context(|| format_write_error(&directory))
    }

    pub(crate) fn is_event_file(path: &Path) -> bool {
        records::parse_file_number(path).is_some()
    }

    /// The events in `directory`, without timestamps, preambles and `system/` values.
    pub(crate) fn read_events(directory: &Path) -> Result<Vec<Vec<u8>>> {
        let mut contents = Vec::new();
        for (_, path) in records::list_event_files(directory)? {
            for record in Records::open(&path)?.skip(PREAMBLE_EVENT_COUNT) {
                let mut event = Event { wall_time: 0.0, ..Event::decode(&record[..])? };
                let values = event.summary.iter_mut().flat_map(|summary| &mut summary.values);
                values
                    .filter(|value| value.tag.starts_with(SYSTEM_METRIC_PREFIX))
                    .for_each(|value| value.content = None);
                contents.push(event.encode_to_vec());
            }
        }
        Ok(contents)
    }
}

fn format_write_error(directory: &Path) -> String {
    format!("could not write TensorBoard events in {}", directory.display())
}

impl Logger for TensorBoardLogger {
    fn open(&mut self, target: LogTarget) -> Result<()> {
        *self = Self { hparams: encode_hparams(target.hyperparameters), ..Self::default() };
        let Some(run_dir) = target.run_dir else { return Ok(()) };
        if target.stage != Stage::Fit {
            // In the fit's event files, an event at the best checkpoint's step would purge all
            // later steps.
            self.directory = Some(run_dir.join(format!("tensorboard-{}", target.stage)));
            return Ok(());
        }
        self.directory = Some(run_dir.to_owned());
        let prepare_existing = |this: &mut Self, existing_files: &[(u64, PathBuf)]| {
            let Some(state) = target.resumed else {
                let rename_to_backup = |(number, path): &(u64, PathBuf)| {
                    fs::rename(path, run_dir.join(format!("events.{number:06}.old")))
                };
                return Ok(existing_files.iter().try_for_each(rename_to_backup)?);
            };
            this.next_step = state.get("free_step")?;
            this.event_count = truncate_events(existing_files, state.get("events")?)?;
            Ok(())
        };
        self.start_file(run_dir, prepare_existing).with_context(|| format_write_error(run_dir))
    }

    fn log_metrics(&mut self, position: LogPosition, metrics: &Metrics) -> Result<()> {
        let scalar = |name: &str, value: f64| create_value(name, Content::Scalar(value as f32));
        self.write_event(
            position.step,
            metrics.iter().map(|(name, value)| scalar(name, *value)).collect(),
        )
    }

    fn log_artifact(
        &mut self,
        position: LogPosition,
        name: &str,
        artifact: &Artifact,
    ) -> Result<()> {
        // TensorBoard keeps one value for each tag and step, and an evaluation's batches share a step.
        let tag = match position.batch {
            Some((stage, loader, batch)) if stage != Stage::Fit => {
                format!("{name}/{stage}-{loader}-batch-{batch}")
            }
            _ => name.to_owned(),
        };
        self.write_event(position.step, vec![encode_artifact(&tag, artifact)?])
    }

    fn state_dict(&mut self) -> Result<State> {
        let mut state = State::new();
        state.put("events", &self.event_count)?;
        state.put("free_step", &self.next_step)?;
        Ok(state)
    }

    fn files(&self) -> Vec<PathBuf> {
        self.file.iter().map(|(path, _)| path.clone()).collect()
    }

    fn close(&mut self, _failed: bool) -> Result<()> {
        self.file.take().map_or(Ok(()), |(_, file)| Ok(file.sync_all()?))
    }
}
