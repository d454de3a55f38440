//! Renders the latest image, text, table or histogram logged under each name.

use super::chart::{Chart, Line};
use super::curves::Point;
use super::html::{self, format_cell};
use crate::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

const MAX_FIGURES: usize = 48;
const MAX_IMAGE_BYTES: u64 = 4_000_000;
const MAX_TEXT_BYTES: u64 = 64_000;
const MAX_TEXT_CHARS: usize = 4000;
const MAX_ROWS_AND_COLUMNS: usize = 20;

/// Finds the file with the highest step in each directory, without following symbolic links.
fn find_latest(root: &Path, name: &Path, latest_files: &mut BTreeMap<PathBuf, (u64, PathBuf)>) {
    for entry in fs::read_dir(root.join(name)).into_iter().flatten().flatten() {
        let (file_name, Ok(kind)) = (entry.file_name(), entry.file_type()) else { continue };
        let step = file_name.to_str().and_then(|name| name.strip_prefix("step-"));
        let step = step.and_then(|rest| rest.split(['-', '.']).next()?.parse::<u64>().ok());
        if kind.is_dir() {
            find_latest(root, &name.join(&file_name), latest_files);
        } else if let Some(step) = step.filter(|_| kind.is_file()) {
            let latest = latest_files.entry(name.to_owned()).or_default();
            *latest = (step, entry.path()).max(latest.clone());
        }
    }
}

fn render_histogram(rows: &[Vec<String>]) -> String {
    let corners = |row: &Vec<String>| {
        let [from, to, count] =
            [0, 1, 2].map(|index| row.get(index)?.parse().ok().filter(|n: &f64| n.is_finite()));
        Some([Point::new(from?, count?), Point::new(to?, count?)])
    };
    let points: Vec<_> = rows.iter().filter_map(corners).flatten().collect();
    let lines = vec![Line { label: "count", style: 0, points: &points }];
    Chart { lines, x_title: "value", ..Chart::default() }.to_svg()
}

fn render_csv(text: &str) -> Result<String> {
    let mut reader = csv::ReaderBuilder::new().flexible(true).from_reader(text.as_bytes());
    let cells =
        |row: &csv::StringRecord| row.iter().take(MAX_ROWS_AND_COLUMNS).map(format_cell).collect();
    let header: Vec<String> = cells(reader.headers()?);
    let rows: Vec<Vec<String>> = reader.records().flatten().map(|row| cells(&row)).collect();
    if header == ["from", "to", "count"] {
        return Ok(render_histogram(&rows));
    }
    let visible_rows = &rows[..rows.len().min(MAX_ROWS_AND_COLUMNS)];
    let note = if visible_rows.len() < rows.len() {
        r#"<p class="note">Truncated to the first rows.</p>"#
    } else {
        ""
    };
    Ok(html::render_table("", &header, visible_rows) + note)
}

/// Returns `None` for an unknown file type, or an image larger than `image_byte_budget`.
fn render_artifact(path: &Path, image_byte_budget: &mut u64) -> Result<Option<String>> {
    let read_text = || -> Result<String> {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_TEXT_BYTES).read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    };
    let size = fs::metadata(path)?.len();
    Ok(match path.extension().and_then(|extension| extension.to_str()) {
        Some("png") if size <= *image_byte_budget => {
            *image_byte_budget -= size;
            let data = BASE64_STANDARD.encode(fs::read(path)?);
            Some(format!(r#"<img alt="" src="data:image/png;base64,{data}">"#))
        }
        Some("txt") => {
            Some(format!("<pre>{}</pre>", html::escape_truncated(&read_text()?, MAX_TEXT_CHARS)))
        }
        Some("csv") => Some(render_csv(&read_text()?)?),
        _ => None,
    })
}

pub fn render_figures(run_dir: &Path) -> String {
    let mut latest_files = BTreeMap::new();
    find_latest(&run_dir.join("artifacts"), Path::new(""), &mut latest_files);
    let mut latest_files: Vec<_> = latest_files.into_iter().collect();
    latest_files.sort_by_key(|(_, (_, path))| path.extension().is_none_or(|kind| kind != "png"));
    let mut image_byte_budget = MAX_IMAGE_BYTES;
    let figure = |(name, (step, path)): &(PathBuf, (u64, PathBuf))| {
        let caption =
            format!("{} <small>step {step}</small>", format_cell(&name.to_string_lossy()));
        Some(html::render_figure(&caption, &render_artifact(path, &mut image_byte_budget).ok()??))
    };
    let figures: Vec<_> = latest_files.iter().filter_map(figure).take(MAX_FIGURES).collect();
    html::render_grid(&figures)
        + &html::render_omitted_note(latest_files.len(), figures.len(), "in artifacts/")
}
