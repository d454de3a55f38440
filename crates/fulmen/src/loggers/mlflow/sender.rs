//! The background thread that sends the journal to the server.
//!
//! Every request is idempotent: the server ignores a metric that repeats a timestamp, step and
//! value, and a run is searched for by its tag before it is created.

use super::client::{Client, RequestError, percent_encode};
use super::journal::{self, Entry};
use super::{DIRECTORY, OUTBOX, get_timestamp_ms};
use crate::files::{self, Guard};
use crate::{Result, console};
use anyhow::{Context as _, bail};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

/// The server's limits for a batch: 1000 entries, 100 parameters and tags, and 1 MB.
const MAX_ENTRIES: usize = 1000;
const MAX_PARAMS_AND_TAGS: usize = 100;
const MAX_JOURNAL_BYTES: u64 = 800_000;
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(15);
const MAX_WARNINGS: usize = 10;
const IDENTITY_TAG: &str = "fulmen.id";
const NOT_FOUND: &str = "RESOURCE_DOES_NOT_EXIST";

/// The MLflow run that belongs to a run directory, and how much of the journal it has accepted.
#[derive(Default, Serialize, Deserialize)]
pub struct SyncState {
    identity: String,
    server: String,
    pub run_id: Option<String>,
    artifact_uri: String,
    /// The journal offset up to which all entries except files have been sent.
    sent_bytes: u64,
    /// The offset of the first file below `sent_bytes` that has not been uploaded.
    pending_upload: Option<u64>,
    /// The run ID of an earlier fit in this directory that was killed before its first checkpoint.
    pub abandoned: Option<String>,
}

impl SyncState {
    const FILE: &str = "run.json";

    pub fn new(run_dir: &Path) -> Self {
        let nonce =
            format!("{run_dir:?} {} {:?}", std::process::id(), std::time::SystemTime::now());
        let identity = format!("{:032x}", xxhash_rust::xxh3::xxh3_128(nonce.as_bytes()));
        Self { identity, ..Self::default() }
    }

    pub fn read(directory: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(directory.join(Self::FILE)).ok()?).ok()
    }

    pub fn write(&self, directory: &Path) -> Result<()> {
        files::replace(&directory.join(Self::FILE), Guard::Reserved, |writer| {
            Ok(serde_json::to_writer_pretty(writer, self)?)
        })
    }

    pub fn has_unsent_entries(&self, directory: &Path) -> bool {
        let entries = journal::read_entries(directory, self.sent_bytes);
        self.pending_upload.is_some()
            || entries.is_ok_and(|mut entries| entries.any(|(entry, _)| entry.is_some()))
    }

    fn reset(&mut self) {
        (self.run_id, self.sent_bytes, self.pending_upload) = (None, 0, None);
    }
}

pub struct Sender {
    pub client: Client,
    pub run_dir: PathBuf,
    pub state: SyncState,
    pub experiment_name: String,
    pub run_name: String,
    pub warnings: BTreeSet<String>,
}

fn get_string(response: &Value, pointer: &str) -> Result<String> {
    let value = response.pointer(pointer).and_then(Value::as_str);
    Ok(value.with_context(|| format!("the response has no `{pointer}`"))?.to_owned())
}

impl Sender {
    /// Sends until `shutdown` delivers a deadline, and then retries transient errors until that
    /// deadline. Returns whether the server has accepted the whole journal.
    pub fn run(mut self, shutdown: &Receiver<Instant>) -> bool {
        if self.state.server != self.client.base_url {
            self.state.server.clone_from(&self.client.base_url);
            self.state.reset();
        }
        let (mut backoff, mut deadline, mut is_failing) = (POLL_INTERVAL, None, false);
        loop {
            let result = self.send_entries().and_then(|()| self.upload_files());
            let server = &self.client.base_url;
            match &result {
                Ok(()) if is_failing => console::print_line(&format!(
                    "MLflow at {server} has accepted the pending entries."
                )),
                Err(error) if !is_failing => console::print_line(&format!(
                    "MLflow at {server} is unavailable ({error:#}). The run continues, and its \
                     log stays in the journal until the server accepts it."
                )),
                _ => {}
            }
            is_failing = result.is_err();
            let error =
                result.as_ref().err().and_then(|error| error.downcast_ref::<RequestError>());
            let retry_after = error.and_then(|error| error.retry_after).unwrap_or_default();
            let delay = if is_failing { backoff.max(retry_after) } else { POLL_INTERVAL };
            backoff = if is_failing { MAX_BACKOFF.min(backoff * 2) } else { POLL_INTERVAL };
            let mut earliest_retry = Instant::now() + retry_after;
            match deadline {
                Some(_) if !error.is_some_and(RequestError::is_transient) => return !is_failing,
                Some(_) => earliest_retry = Instant::now() + delay,
                None => match shutdown.recv_timeout(delay) {
                    Err(RecvTimeoutError::Timeout) => continue,
                    received => {
                        backoff = POLL_INTERVAL;
                        deadline = Some(received.unwrap_or_else(|_| Instant::now()));
                    }
                },
            }
            let wait = earliest_retry.saturating_duration_since(Instant::now());
            if !wait.is_zero() && deadline.is_some_and(|deadline| earliest_retry >= deadline) {
                return false;
            }
            std::thread::sleep(wait);
        }
    }

    /// Sends everything except files, so that a failing artifact store does not delay metrics.
    fn send_entries(&mut self) -> Result<()> {
        let directory = self.run_dir.join(DIRECTORY);
        loop {
            let (entries, end_offset) = self.read_next_request(&directory)?;
            if entries.is_empty() {
                return Ok(());
            }
            let run_id = self.ensure_run(&directory)?;
            if let [Entry::File { .. }] = entries[..] {
                self.state.pending_upload.get_or_insert(self.state.sent_bytes);
            } else {
                self.send_valid_entries(&run_id, &entries)?;
            }
            self.state.sent_bytes = end_offset;
            self.state.write(&directory)?;
        }
    }

    /// The server rejects a whole batch for one invalid entry, so a rejected batch is bisected.
    fn send_valid_entries(&mut self, run_id: &str, entries: &[Entry]) -> Result<()> {
        let Err(error) = self.send_request(run_id, entries) else { return Ok(()) };
        if error.code == NOT_FOUND {
            self.state.reset();
        }
        if !error.is_invalid_request() {
            return Err(error.into());
        }
        // A deleted run gives the same status as an invalid entry.
        let response = self.client.get(&format!("runs/get?run_id={}", percent_encode(run_id)))?;
        if response["run"]["info"]["lifecycle_stage"] == "deleted" {
            let state_file = self.run_dir.join(DIRECTORY).join(SyncState::FILE);
            bail!(
                "the MLflow run {run_id} is deleted: restore it, or delete {} to log to a new run",
                state_file.display()
            );
        }
        if entries.len() == 1 {
            self.warn_once(format!("MLflow rejected an entry as invalid: {error}"));
            return Ok(());
        }
        let (first_half, second_half) = entries.split_at(entries.len() / 2);
        self.send_valid_entries(run_id, first_half)?;
        self.send_valid_entries(run_id, second_half)
    }

    fn warn_once(&mut self, message: String) {
        // A message may quote the rejected value, so duplicates alone do not bound their number.
        if self.warnings.len() < MAX_WARNINGS && self.warnings.insert(message.clone()) {
            console::print_line(&message);
        }
    }

    /// Returns one status, one file or a batch of other entries, and the journal offset after it.
    fn read_next_request(&self, directory: &Path) -> Result<(Vec<Entry>, u64)> {
        let start_offset = self.state.sent_bytes;
        let (mut entries, mut end_offset, mut param_and_tag_count) = (Vec::new(), start_offset, 0);
        for (entry, next_offset) in journal::read_entries(directory, start_offset)? {
            let Some(entry) = entry else { continue };
            let is_own_request = matches!(entry, Entry::Status { .. } | Entry::File { .. });
            param_and_tag_count += usize::from(!matches!(entry, Entry::Metric { .. }));
            let is_full = entries.len() == MAX_ENTRIES
                || param_and_tag_count > MAX_PARAMS_AND_TAGS
                || next_offset - start_offset > MAX_JOURNAL_BYTES;
            if !entries.is_empty() && (is_own_request || is_full) {
                break;
            }
            entries.push(entry);
            end_offset = next_offset;
            if is_own_request {
                break;
            }
        }
        Ok((entries, end_offset))
    }

    fn send_request(&self, run_id: &str, entries: &[Entry]) -> Result<(), RequestError> {
        let (mut metrics, mut params, mut tags) = (Vec::new(), Vec::new(), Vec::new());
        for entry in entries {
            match entry {
                Entry::Metric { key, value, step, time } => {
                    // Protobuf's JSON mapping encodes `NaN` and the infinities as strings.
                    let value = value.parse::<Value>().unwrap_or_else(|_| json!(value));
                    metrics.push(
                        json!({ "key": key, "value": value, "step": step, "timestamp": time }),
                    );
                }
                Entry::Param { key, value } => params.push(json!({ "key": key, "value": value })),
                Entry::Tag { key, value } => tags.push(json!({ "key": key, "value": value })),
                Entry::Status { status, time } => return self.set_status(run_id, status, *time),
                Entry::File { .. } => {}
            }
        }
        let batch = json!({ "run_id": run_id, "metrics": metrics, "params": params, "tags": tags });
        self.client.post("runs/log-batch", &batch).map(drop)
    }

    fn set_status(&self, run_id: &str, status: &str, time: u64) -> Result<(), RequestError> {
        let mut update = json!({ "run_id": run_id, "status": status });
        if status != "RUNNING" {
            update["end_time"] = time.into();
        }
        self.client.post("runs/update", &update).map(drop)
    }

    fn upload_files(&mut self) -> Result<()> {
        let Some(start_offset) = self.state.pending_upload else { return Ok(()) };
        let (directory, end_offset) = (self.run_dir.join(DIRECTORY), self.state.sent_bytes);
        let entries = journal::read_entries(&directory, start_offset)?;
        for (entry, next_offset) in entries.take_while(|(_, offset)| *offset <= end_offset) {
            if let Some(Entry::File { path, name }) = entry {
                self.upload_file(&path, &name)?;
                self.state.pending_upload = Some(next_offset);
                self.state.write(&directory)?;
            }
        }
        self.state.pending_upload = None;
        self.state.write(&directory)
    }

    fn upload_file(&mut self, path: &str, name: &str) -> Result<()> {
        let run_dir = self.run_dir.canonicalize()?;
        // A symbolic link in another user's run must not expose a file outside of it.
        let path = run_dir.join(files::contained(path)).canonicalize().ok();
        let Some(path) = path.filter(|path| path.starts_with(&run_dir)) else { return Ok(()) };
        let Ok(bytes) = fs::read(&path) else { return Ok(()) };
        let root = self.state.artifact_uri.strip_prefix("mlflow-artifacts:");
        // A host after `//` is ignored: uploads always go to the tracking server.
        let root = root.and_then(|root| match root.strip_prefix("//") {
            Some(with_host) => Some(with_host.split_once('/')?.1),
            None => Some(root.trim_start_matches('/')),
        });
        match root.map(|root| self.client.upload(&format!("{root}/{name}"), bytes)) {
            Some(Ok(_)) if path.starts_with(run_dir.join(DIRECTORY).join(OUTBOX)) => {
                files::remove_if_permitted(&path, Guard::Reserved)?
            }
            Some(Ok(_)) => {}
            Some(Err(error)) if error.is_invalid_request() => {
                self.warn_once(format!("MLflow rejected {} as invalid: {error}", path.display()))
            }
            Some(Err(error)) => return Err(error).context(format!("could not upload {name}")),
            None => self.warn_once(
                "This MLflow server does not accept uploads, so artifacts and the report stay in \
                 the run directory: start it with --serve-artifacts."
                    .to_owned(),
            ),
        }
        Ok(())
    }

    /// Returns the ID of the experiment, which is created if it does not exist.
    fn ensure_experiment(&self) -> Result<String> {
        let name = &self.experiment_name;
        let endpoint = format!("experiments/get-by-name?experiment_name={}", percent_encode(name));
        match self.client.get(&endpoint) {
            Ok(response) => {
                anyhow::ensure!(
                    response["experiment"]["lifecycle_stage"] != "deleted",
                    "the experiment `{name}` is deleted: restore it, or change `experiment_name`"
                );
                get_string(&response, "/experiment/experiment_id")
            }
            Err(error) if error.code == NOT_FOUND => {
                let response = self.client.post("experiments/create", &json!({ "name": name }))?;
                get_string(&response, "/experiment_id")
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Returns the ID of the MLflow run, which is searched for or created if it is unknown.
    fn ensure_run(&mut self, directory: &Path) -> Result<String> {
        if let Some(run_id) = &self.state.run_id {
            return Ok(run_id.clone());
        }
        let (experiment, identity) = (self.ensure_experiment()?, &self.state.identity);
        let filter = format!("tags.`{IDENTITY_TAG}` = '{identity}'");
        let search = json!({ "experiment_ids": [experiment], "filter": filter, "max_results": 1 });
        let run = match self.client.post("runs/search", &search)?.pointer_mut("/runs/0") {
            Some(existing) => existing.take(),
            None => {
                let request = json!({
                    "experiment_id": experiment,
                    "run_name": self.run_name,
                    "start_time": get_timestamp_ms(),
                    "tags": [{ "key": IDENTITY_TAG, "value": identity }],
                });
                self.client.post("runs/create", &request)?["run"].take()
            }
        };
        if let Some(abandoned) = self.state.abandoned.take() {
            let _ = self.set_status(&abandoned, "KILLED", get_timestamp_ms());
        }
        let run_id = get_string(&run, "/info/run_id")?;
        self.state.artifact_uri = get_string(&run, "/info/artifact_uri").unwrap_or_default();
        self.state.run_id = Some(run_id.clone());
        self.state.write(directory)?;
        let server = &self.client.base_url;
        console::print_line(&format!(
            "MLflow run: {server}/#/experiments/{experiment}/runs/{run_id}"
        ));
        Ok(run_id)
    }
}
