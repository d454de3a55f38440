//! The MLflow logger, which uses the REST API.

mod client;
mod journal;
mod sender;

use self::client::Client;
use self::journal::{Entry, Journal};
use self::sender::{Sender, SyncState};
use super::{Artifact, LogPosition, LogTarget, Logger, csv, hyperparameters};
use crate::files::{self, Guard, ownership};
use crate::nn::State;
use crate::{Metrics, Result, Span, Stage, console};
use anyhow::Context as _;
use fulmen_engine::config_error;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::{Duration, Instant, SystemTime};
use unicode_normalization::char::is_combining_mark;

const DIRECTORY: &str = super::TRACKER_DIRECTORY;
const OUTBOX: &str = "outbox";
const MAX_KEY_CHARS: usize = 250;
const MAX_PARAM_CHARS: usize = 6000;
const MAX_TAG_CHARS: usize = 5000;
/// A job scheduler that has sent a signal kills the process soon afterwards.
const FLUSH_TIMEOUT_AFTER_FAILURE: Duration = Duration::from_secs(3);

/// Sends metrics, hyperparameters, images, texts, tables and the report to an MLflow server.
///
/// Training never blocks on the server: log entries stay in the run directory until the server
/// accepts them. A resumed run continues the same MLflow run. Credentials come from the environment
/// variables MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct MLFlowLogger {
    /// The experiment. It is created if it does not exist.
    experiment_name: String,
    /// The run name. The default is the name of the run directory.
    run_name: Option<String>,
    /// The server URL, such as `http://localhost:5000`. The default is MLFLOW_TRACKING_URI.
    #[serde(deserialize_with = "deserialize_tracking_uri")]
    tracking_uri: Option<String>,
    /// Tags for the run.
    tags: BTreeMap<String, String>,
    /// A prefix for metric names, joined with a hyphen.
    prefix: String,
    /// The timeout for sending the remaining entries at the end of a run.
    flush_timeout: Span,
    /// `tracking_uri` comes from a stored config, not from this user.
    #[serde(skip)]
    pub(crate) is_uri_stored: bool,
    #[serde(skip)]
    session: Option<Session>,
}

fn deserialize_tracking_uri<'de, D: Deserializer<'de>>(
    from: D,
) -> Result<Option<String>, D::Error> {
    match Option::<String>::deserialize(from)? {
        Some(uri) if uri.contains(['@', '?', '#']) => Err(serde::de::Error::custom(
            "the config is stored with the run, so this URL must not contain credentials or a query: \
             set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN",
        )),
        uri => Ok(uri),
    }
}

struct Session {
    stage: Stage,
    run_dir: PathBuf,
    journal: Journal,
    /// The parameters, tags and status. An evaluation defers them until it logs something.
    initial_entries: Vec<Entry>,
    has_logged: bool,
    /// The metric name that each MLflow key was first used for.
    metric_names: BTreeMap<String, String>,
    shutdown: mpsc::Sender<Instant>,
    flush_result: mpsc::Receiver<bool>,
    /// Holds the journal of an evaluation that has no run directory.
    temporary_dir: Option<tempfile::TempDir>,
}

impl Session {
    /// False for an evaluation that appends its results to an existing MLflow run.
    fn owns_run(&self) -> bool {
        self.stage == Stage::Fit || self.journal.last_status.is_none()
    }

    fn append(&mut self, entries: impl IntoIterator<Item = Entry>) -> Result<()> {
        self.has_logged = true;
        let entries: Vec<_> = self.initial_entries.drain(..).chain(entries).collect();
        let format_error =
            || format!("could not write in {}", self.run_dir.join(DIRECTORY).display());
        self.journal.append(&entries).with_context(format_error)
    }
}

/// Milliseconds since the Unix epoch.
fn get_timestamp_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

fn create_status(status: &str) -> Entry {
    Entry::Status { status: status.to_owned(), time: get_timestamp_ms() }
}

/// Converts a name to a valid MLflow key: a relative path of letters, digits and `_-. :`.
fn sanitize_key(name: &str) -> String {
    // The server tests with Python's `\w`, which unlike `is_alphanumeric` excludes combining marks.
    let is_valid = |c: char| c.is_alphanumeric() && !is_combining_mark(c) || "_-. :/".contains(c);
    let name: String = name.chars().map(|c| if is_valid(c) { c } else { '_' }).collect();
    let name = truncate(&name, MAX_KEY_CHARS - 1).replace("..", "__");
    truncate(&files::contained(&name).to_string_lossy(), MAX_KEY_CHARS)
}

/// [`sanitize_key`], with a hash appended if `names_by_key` has the key for a different name.
fn assign_key(names_by_key: &mut BTreeMap<String, String>, name: &str) -> String {
    let key = sanitize_key(name);
    if names_by_key.entry(key.clone()).or_insert_with(|| name.to_owned()) == name {
        return key;
    }
    let hash = xxhash_rust::xxh3::xxh3_64(name.as_bytes()) as u32;
    format!("{}_{hash:08x}", truncate(&key, MAX_KEY_CHARS - 9))
}

fn truncate(text: &str, max_chars: usize) -> String {
    text.chars().take(max_chars).collect()
}

fn create_tag(name: &str, value: &str) -> Entry {
    Entry::Tag { key: sanitize_key(name), value: truncate(value, MAX_TAG_CHARS) }
}

impl Default for MLFlowLogger {
    fn default() -> Self {
        Self::new("fulmen")
    }
}

impl MLFlowLogger {
    /// Logs to this experiment, on the server that `MLFLOW_TRACKING_URI` names.
    pub fn new(experiment_name: impl Into<String>) -> Self {
        Self {
            experiment_name: experiment_name.into(),
            run_name: None,
            tracking_uri: None,
            tags: BTreeMap::new(),
            prefix: String::new(),
            flush_timeout: Span::Time(Duration::from_secs(20)),
            is_uri_stored: false,
            session: None,
        }
    }

    /// Logs to this server, such as `http://localhost:5000`.
    pub fn tracking_uri(self, uri: impl Into<String>) -> Self {
        Self { tracking_uri: Some(uri.into()), ..self }
    }

    /// Sets the run name. The default is the name of the run directory.
    pub fn run_name(self, name: impl Into<String>) -> Self {
        Self { run_name: Some(name.into()), ..self }
    }

    /// Adds a tag to the run.
    pub fn tag(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.tags.insert(key.into(), value.into());
        self
    }

    /// Sets the timeout for sending the remaining entries at the end of a run. The default is 20 s.
    pub fn flush_timeout(self, timeout: Duration) -> Self {
        Self { flush_timeout: timeout.into(), ..self }
    }

    fn get_flush_timeout(&self) -> Result<Duration> {
        match self.flush_timeout {
            Span::Time(time) => Ok(time),
            other => Err(config_error!(
                "`flush_timeout` must be a duration such as \"30 s\", got {other}"
            )),
        }
    }

    /// Opens the journal, or a new one if `is_new_run`, and starts the sender thread.
    fn start_session(
        &self,
        stage: Stage,
        run_dir: Option<&Path>,
        is_new_run: bool,
    ) -> Result<Session> {
        self.get_flush_timeout()?;
        let client = Client::new(self.tracking_uri.as_deref(), self.is_uri_stored)?;
        let temporary_dir = run_dir.is_none().then(tempfile::tempdir).transpose()?;
        let run_dir = run_dir.or(temporary_dir.as_ref().map(|temporary_dir| temporary_dir.path()));
        let run_dir = std::path::absolute(run_dir.context("the MLflow journal has no directory")?)?;
        let directory = run_dir.join(DIRECTORY);
        let state = match SyncState::read(&directory) {
            Some(state) if !is_new_run => state,
            previous => {
                let mut state = SyncState::new(&run_dir);
                if is_new_run {
                    let was_killed = |_: &SyncState| {
                        Journal::open(&directory)
                            .is_ok_and(|old| old.last_status.as_deref() == Some("RUNNING"))
                    };
                    state.abandoned =
                        previous.filter(was_killed).and_then(|previous| previous.run_id);
                    files::remove_if_permitted(&directory.join(journal::FILE), Guard::Reserved)?;
                }
                state.write(&directory).map(|()| state)?
            }
        };
        let journal = Journal::open(&directory)?;
        let default_name = match (&temporary_dir, run_dir.file_name()) {
            (None, Some(name)) => name.to_string_lossy().into_owned(),
            _ => stage.to_string(),
        };
        let sender = Sender {
            client,
            run_dir: run_dir.clone(),
            state,
            experiment_name: self.experiment_name.clone(),
            run_name: self.run_name.clone().unwrap_or(default_name),
            warnings: Default::default(),
        };
        let ((shutdown, shutdown_receiver), (result_sender, flush_result)) =
            (mpsc::channel(), mpsc::channel());
        let thread = std::thread::Builder::new().name("fulmen-mlflow".into());
        thread.spawn(move || result_sender.send(sender.run(&shutdown_receiver)))?;
        Ok(Session {
            stage,
            run_dir,
            journal,
            initial_entries: Vec::new(),
            has_logged: false,
            metric_names: BTreeMap::new(),
            shutdown,
            flush_result,
            temporary_dir,
        })
    }

    /// A new fit deletes the journal, so the unsent entries of a finished fit are sent first, or
    /// else kept in a backup.
    fn flush_previous_run(&mut self, run_dir: &Path) -> Result<()> {
        let directory = run_dir.join(DIRECTORY);
        let has_unsent = || {
            SyncState::read(&directory).is_some_and(|state| state.has_unsent_entries(&directory))
        };
        if has_unsent() && Journal::open(&directory)?.last_status.as_deref() == Some("FINISHED") {
            self.catch_up(run_dir)?;
            if has_unsent() {
                files::move_to_backup(&directory)?;
            }
        }
        Ok(())
    }

    fn flush_session(&self, session: Session, timeout: Duration) {
        let Session { run_dir, shutdown, flush_result, temporary_dir, .. } = session;
        // The clamp keeps the deadline representable.
        let _ = shutdown.send(Instant::now() + timeout.min(Duration::from_secs(u32::MAX.into())));
        if flush_result.recv_timeout(timeout) != Ok(true) {
            console::print_line(&match temporary_dir {
                Some(_) => "MLflow did not accept the results of this evaluation.".to_owned(),
                None => format!(
                    "MLflow did not accept the whole log. The unsent entries are in {}: rerun the \
                     command to send them.",
                    run_dir.join(DIRECTORY).display()
                ),
            });
        }
    }
}

impl Logger for MLFlowLogger {
    fn open(&mut self, target: LogTarget) -> Result<()> {
        let is_fit = target.stage == Stage::Fit;
        let is_new_run = is_fit && target.resumed.is_none();
        if let Some(run_dir) = target.run_dir.filter(|_| is_new_run) {
            self.flush_previous_run(run_dir)?;
        }
        let mut session = self.start_session(target.stage, target.run_dir, is_new_run)?;
        let (logged_params, owns_run) = (&session.journal.logged_params, session.owns_run());
        let mut param_names = BTreeMap::new();
        for (name, value) in hyperparameters::flatten(target.hyperparameters) {
            let key = assign_key(&mut param_names, &name);
            let value = truncate(&hyperparameters::format_value(value), MAX_PARAM_CHARS);
            session.initial_entries.extend(match logged_params.get(&key) {
                None if owns_run => Some(Entry::Param { key, value }),
                // MLflow parameters are immutable.
                Some(logged) if is_fit && *logged != value => {
                    Some(create_tag(&format!("changed.{key}"), &value))
                }
                _ => None,
            });
        }
        session
            .initial_entries
            .extend(self.tags.iter().map(|(name, value)| create_tag(name, value)));
        session.initial_entries.extend(owns_run.then(|| create_status("RUNNING")));
        if is_fit {
            session.append([])?;
        }
        self.session = Some(session);
        Ok(())
    }

    fn log_metrics(&mut self, position: LogPosition, metrics: &Metrics) -> Result<()> {
        let Some(session) = &mut self.session else { return Ok(()) };
        let hyphen = if self.prefix.is_empty() { "" } else { "-" };
        // A standalone validation evaluates one checkpoint, so it must not extend the fit's curve.
        let stage = if session.stage == Stage::Validate { "validate/" } else { "" };
        let time = get_timestamp_ms();
        let mut entries = Vec::new();
        for (name, value) in metrics {
            let key = assign_key(
                &mut session.metric_names,
                &format!("{stage}{}{hyphen}{name}", self.prefix),
            );
            // Logged metrics cannot be deleted, so steps that a resume repeats are not sent again.
            let previous = session.journal.logged_steps.get(&key);
            if session.stage != Stage::Fit || previous.is_none_or(|step| position.step > *step) {
                let value = format!("{value:?}").replace("inf", "Infinity");
                entries.push(Entry::Metric { key, value, step: position.step, time });
            }
        }
        session.append(entries)
    }

    fn log_artifact(
        &mut self,
        position: LogPosition,
        name: &str,
        artifact: &Artifact,
    ) -> Result<()> {
        let session = self.session.as_mut().filter(|_| !matches!(artifact, Artifact::Histogram(_)));
        let Some(session) = session else { return Ok(()) };
        let outbox = session.run_dir.join(DIRECTORY).join(OUTBOX);
        let file =
            csv::write_artifact(&outbox, Guard::Reserved, position, &sanitize_key(name), artifact)?;
        let name = file.strip_prefix(&outbox)?.to_string_lossy().into_owned();
        session.append([Entry::File { path: format!("{DIRECTORY}/{OUTBOX}/{name}"), name }])
    }

    /// Stores only a flag. The MLflow run ID stays in the run directory, so that equal runs write
    /// byte-equal checkpoints.
    fn state_dict(&mut self) -> Result<State> {
        let mut state = State::new();
        state.put("has_run", &true).map(|()| state)
    }

    fn files(&self) -> Vec<PathBuf> {
        self.session
            .iter()
            .map(|session| session.run_dir.join(DIRECTORY).join(journal::FILE))
            .collect()
    }

    fn close(&mut self, failed: bool) -> Result<()> {
        let Some(mut session) = self.session.take() else { return Ok(()) };
        if session.has_logged {
            let final_status = session
                .owns_run()
                .then(|| create_status(if failed { "FAILED" } else { "FINISHED" }));
            let file = |name: &str| Entry::File { path: name.to_owned(), name: name.to_owned() };
            session.append(
                final_status
                    .into_iter()
                    .chain([ownership::CONFIG_FILE, ownership::REPORT_FILE].map(file)),
            )?;
        }
        let limit = if failed { FLUSH_TIMEOUT_AFTER_FAILURE } else { Duration::MAX };
        self.flush_session(session, self.get_flush_timeout()?.min(limit));
        Ok(())
    }

    fn catch_up(&mut self, run_dir: &Path) -> Result<()> {
        if fs::exists(run_dir.join(DIRECTORY).join(journal::FILE))? {
            self.flush_session(
                self.start_session(Stage::Fit, Some(run_dir), false)?,
                self.get_flush_timeout()?,
            );
        }
        Ok(())
    }
}
