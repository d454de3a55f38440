//! The write-ahead log of requests to the server, as JSON lines in the run directory, so that it
//! survives outages and kills. The training thread appends; the sender reads from its offset.

use crate::Result;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom, Write};
use std::path::Path;

pub const FILE: &str = "journal.jsonl";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    /// `value` is a string, because JSON has no NaN.
    Metric {
        key: String,
        value: String,
        step: u64,
        time: u64,
    },
    Param {
        key: String,
        value: String,
    },
    Tag {
        key: String,
        value: String,
    },
    Status {
        status: String,
        time: u64,
    },
    /// `path` is relative to the run directory. A file in the outbox is deleted after its upload.
    File {
        path: String,
        name: String,
    },
}

/// The entries from `offset`, each with the offset of the next. A corrupt line gives `None`.
pub fn read_entries(
    directory: &Path,
    mut offset: u64,
) -> Result<impl Iterator<Item = (Option<Entry>, u64)>> {
    let mut file = BufReader::new(File::open(directory.join(FILE))?);
    file.seek(SeekFrom::Start(offset))?;
    let mut line = Vec::new();
    Ok(std::iter::from_fn(move || {
        line.clear();
        offset += file.read_until(b'\n', &mut line).ok()? as u64;
        line.ends_with(b"\n").then(|| (serde_json::from_slice(&line).ok(), offset))
    }))
}

pub struct Journal {
    file: File,
    /// The last step that earlier processes logged for each metric.
    pub logged_steps: BTreeMap<String, u64>,
    pub logged_params: BTreeMap<String, String>,
    pub last_status: Option<String>,
}

impl Journal {
    pub fn open(directory: &Path) -> Result<Self> {
        let mut file = File::options().create(true).append(true).open(directory.join(FILE))?;
        // Terminates a line that a power failure has truncated.
        file.write_all(b"\n")?;
        let (mut logged_steps, mut logged_params) = (BTreeMap::new(), BTreeMap::new());
        let mut last_status = None;
        for (entry, _) in read_entries(directory, 0)? {
            match entry {
                Some(Entry::Metric { key, step, .. }) => drop(logged_steps.insert(key, step)),
                Some(Entry::Param { key, value }) => drop(logged_params.insert(key, value)),
                Some(Entry::Status { status, .. }) => last_status = Some(status),
                _ => {}
            }
        }
        Ok(Self { file, logged_steps, logged_params, last_status })
    }

    /// Uses a single `write`, so that a kill leaves all of the entries or none.
    pub fn append(&mut self, entries: &[Entry]) -> Result<()> {
        let mut lines = Vec::new();
        for entry in entries {
            serde_json::to_writer(&mut lines, entry)?;
            lines.push(b'\n');
        }
        Ok(self.file.write_all(&lines)?)
    }
}
