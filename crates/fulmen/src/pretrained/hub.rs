//! Downloads into the cache of `huggingface_hub`, configured by that library's environment variables.
//!
//! The `hf-hub` crate is not used: version 1 restarts an interrupted download and needs an async
//! runtime, and version 0.5 waits only 5 seconds for another process's download.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context as _, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Deserialize;
use ureq::http::{Response, StatusCode, Uri};
use ureq::{Agent, Body};

use crate::{Error, Result, console, files};

const MAX_MODEL_INFO_BYTES: u64 = 64 << 20;
const MAX_REDIRECTS: usize = 10;
/// The backoff between consecutive failed attempts, as in `huggingface_hub`.
const RETRY_DELAY_SECONDS: [u64; 5] = [1, 2, 4, 8, 8];

fn read_variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// Reads a path from an environment variable and expands `~`, as the Python client does.
fn read_path_variable(name: &str) -> Option<PathBuf> {
    Some(crate::absolute_path::AbsolutePath::new(read_variable(name)?).ok()?.to_path_buf())
}

fn find_hf_home() -> Result<PathBuf> {
    let user_cache =
        || read_path_variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    read_path_variable("HF_HOME")
        .or_else(|| Some(user_cache()?.join("huggingface")))
        .context("the home directory is unknown: set HF_HOME to a cache directory")
}

/// The name of the environment variable that enables offline mode, if one does.
fn find_offline_variable() -> Option<&'static str> {
    let (name, value) = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]
        .into_iter()
        .find_map(|name| Some((name, read_variable(name)?.to_uppercase())))?;
    ["1", "ON", "YES", "TRUE"].contains(&&*value).then_some(name)
}

/// Returns the path of the first of `file_names` that the repository contains. A cache hit sends no
/// request, and a revision stays pinned to its first commit, so a model never changes during a run.
pub(super) fn fetch_file(
    repository: &str,
    revision: &str,
    file_names: &[&str],
) -> Result<Option<PathBuf>> {
    let root = read_path_variable("HF_HUB_CACHE")
        .map_or_else(|| find_hf_home().map(|home| home.join("hub")), Ok)?;
    let directory_name = format!("models--{}", repository.replace('/', "--"));
    let cache = ModelCache { directory: root.join(&directory_name), revision };
    if let Some(cached) = cache.look_up(file_names) {
        return Ok(cached);
    }
    if let Some(variable) = find_offline_variable() {
        bail!("{variable} is set, and {} has no {}", cache.directory.display(), file_names[0]);
    }
    let _lock = acquire_lock(&root.join(".locks").join(directory_name).join("fulmen.lock"))?;
    // The previous holder of the lock may have downloaded the file.
    if let Some(cached) = cache.look_up(file_names) {
        return Ok(cached);
    }

    let client = Client::new()?;
    let pinned_commit = cache.read_pinned_commit();
    let info = client.fetch_model_info(repository, pinned_commit.as_deref().unwrap_or(revision))?;
    let commit = &info.sha;
    if pinned_commit.is_none() && revision != commit {
        write_cache_entry(&cache.ref_path(), commit)?;
    }
    for name in file_names {
        if !info.siblings.iter().any(|file| file.rfilename == *name) {
            write_cache_entry(&cache.missing_marker_path(commit, name), "")?;
            continue;
        }
        let path = cache.snapshot_path(commit, name);
        if !path.is_file() {
            client
                .download_file(&format!("{repository}/resolve/{commit}/{name}"), &path)
                .with_context(|| format!("could not download {name}"))?;
        }
        return Ok(Some(path));
    }
    Ok(None)
}

/// One revision of one model in the cache.
struct ModelCache<'a> {
    directory: PathBuf,
    revision: &'a str,
}

impl ModelCache<'_> {
    fn ref_path(&self) -> PathBuf {
        self.directory.join("refs").join(self.revision)
    }

    fn snapshot_path(&self, commit: &str, name: &str) -> PathBuf {
        self.directory.join("snapshots").join(commit).join(name)
    }

    fn missing_marker_path(&self, commit: &str, name: &str) -> PathBuf {
        self.directory.join(".no_exist").join(commit).join(name)
    }

    fn read_pinned_commit(&self) -> Option<String> {
        fs::read_to_string(self.ref_path()).ok().filter(|commit| is_commit_hash(commit))
    }

    /// `None` is a cache miss. `Some(None)` means that the repository has none of the files.
    fn look_up(&self, file_names: &[&str]) -> Option<Option<PathBuf>> {
        let commit = self.read_pinned_commit().unwrap_or_else(|| self.revision.to_owned());
        let mut paths = file_names.iter().map(|name| self.snapshot_path(&commit, name));
        let path = paths.find(|path| path.is_file());
        let is_missing = |name: &&str| self.missing_marker_path(&commit, name).exists();
        (path.is_some() || file_names.iter().all(is_missing)).then_some(path)
    }
}

fn is_commit_hash(text: &str) -> bool {
    text.len() >= 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn open_without_truncation(path: &Path) -> Result<File> {
    let file = fs::create_dir_all(path.parent().unwrap_or(path))
        .and_then(|()| File::options().create(true).write(true).truncate(false).open(path));
    file.with_context(|| format!("could not open {} for writing", path.display()))
}

fn write_cache_entry(path: &Path, contents: &str) -> Result<()> {
    files::replace(path, files::Guard::Reserved, |out| Ok(out.write_all(contents.as_bytes())?))
}

/// Blocks until no other process downloads this model. On a file system without locks, each process
/// downloads; that is safe, because all of them write the same bytes at the same offsets.
fn acquire_lock(path: &Path) -> Result<File> {
    let file = open_without_truncation(path)?;
    if let Err(fs::TryLockError::WouldBlock) = file.try_lock() {
        console::print_line(&format!("Waiting for the download that holds {}", path.display()));
        file.lock().with_context(|| format!("could not lock {}", path.display()))?;
    }
    Ok(file)
}

/// Whether a later attempt may succeed: a timeout, a broken connection or an overloaded server.
fn is_transient(error: &Error) -> bool {
    use io::ErrorKind::*;
    let is_connection_error = |error: &io::Error| {
        matches!(
            error.kind(),
            UnexpectedEof | ConnectionReset | ConnectionAborted | BrokenPipe | TimedOut
        )
    };
    // The body's reader wraps ureq's errors in `io::Error`.
    let io_error = error.downcast_ref::<io::Error>();
    match error.downcast_ref::<ureq::Error>().or_else(|| io_error?.get_ref()?.downcast_ref()) {
        Some(ureq::Error::StatusCode(408 | 429 | 500 | 502..=504) | ureq::Error::Timeout(_)) => {
            true
        }
        Some(ureq::Error::Io(error)) => is_connection_error(error),
        _ => io_error.is_some_and(is_connection_error),
    }
}

/// Repeats `attempt` after transient errors. The backoff restarts whenever `get_progress` increases.
fn retry_with_backoff<T>(
    get_progress: impl Fn() -> u64,
    attempt: impl Fn() -> Result<T>,
) -> Result<T> {
    let (mut progress, mut delays) = (get_progress(), RETRY_DELAY_SECONDS.iter());
    loop {
        let error = match attempt() {
            Err(error) if is_transient(&error) => error,
            result => return result,
        };
        if get_progress() > progress {
            (progress, delays) = (get_progress(), RETRY_DELAY_SECONDS.iter());
        }
        let Some(&seconds) = delays.next() else { return Err(error) };
        console::print_line(&format!(
            "Retrying the request in {seconds} s: {}",
            error.root_cause()
        ));
        thread::sleep(Duration::from_secs(seconds));
    }
}

#[derive(Deserialize)]
struct ModelInfo {
    sha: String,
    siblings: Vec<RepositoryFile>,
}

#[derive(Deserialize)]
struct RepositoryFile {
    rfilename: String,
}

struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
}

impl Client {
    fn new() -> Result<Self> {
        let timeout_seconds =
            read_variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse::<u32>().ok());
        let timeout = Some(Duration::from_secs(timeout_seconds.unwrap_or(30).into()));
        let config = Agent::config_builder()
            .tls_config(crate::tls::config())
            .user_agent(concat!("fulmen/", env!("CARGO_PKG_VERSION")))
            // ureq would forward the token to another port of the same host.
            .max_redirects(0)
            .timeout_connect(timeout)
            .timeout_per_read(timeout);
        let token_path = read_path_variable("HF_TOKEN_PATH")
            .or_else(|| Some(find_hf_home().ok()?.join("token")));
        let token = read_variable("HF_TOKEN").or_else(|| fs::read_to_string(token_path?).ok());
        let endpoint =
            read_variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        Ok(Self {
            agent: config.build().into(),
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
        })
    }

    /// Requests `path` from byte `offset` on, and follows redirects. Only the endpoint's origin
    /// receives the token, since large files are served by other hosts.
    fn send_request(&self, path: &str, offset: u64) -> Result<Response<Body>> {
        let get_origin = |url: &Uri| Some(format!("{}://{}", url.scheme()?, url.authority()?));
        let mut url: Uri =
            format!("{}/{path}", self.endpoint).parse().context("HF_ENDPOINT is not a URL")?;
        let endpoint_origin = get_origin(&url);
        for _ in 0..=MAX_REDIRECTS {
            let (mut request, origin) = (self.agent.get(&url), get_origin(&url));
            if let Some(token) = self.token.as_ref().filter(|_| origin == endpoint_origin) {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            if offset > 0 {
                request = request.header("Range", format!("bytes={offset}-"));
            }
            let response = match request.call() {
                Err(ureq::Error::StatusCode(status @ (401 | 403 | 404))) => bail!(
                    "HTTP status {status}: check the model's name, and set HF_TOKEN if it is private or gated"
                ),
                response => response.context(
                    "the request failed; without network access, pass a directory with the model's files",
                )?,
            };
            if !response.status().is_redirection() {
                return Ok(response);
            }
            let location = response.headers().get("Location");
            let location = location.context("a redirect has no `Location` header")?.to_str()?;
            let base = origin.filter(|_| location.starts_with('/')).unwrap_or_default();
            url = format!("{base}{location}").parse().context("a redirect has an invalid URL")?;
        }
        bail!("the request was redirected more than {MAX_REDIRECTS} times")
    }

    fn fetch_model_info(&self, repository: &str, revision: &str) -> Result<ModelInfo> {
        let path = format!("api/models/{repository}/revision/{}", revision.replace('/', "%2F"));
        let read_body = || {
            let mut body = self.send_request(&path, 0)?.into_body();
            anyhow::Ok(body.with_config().limit(MAX_MODEL_INFO_BYTES).read_to_vec()?)
        };
        let info = serde_json::from_slice::<ModelInfo>(&retry_with_backoff(|| 0, read_body)?).ok();
        info.filter(|info| is_commit_hash(&info.sha))
            .with_context(|| format!("the response to {path} is not a model's metadata"))
    }

    /// Downloads to a partial file, which a retry or a later process resumes, and then renames it.
    fn download_file(&self, path: &str, destination: &Path) -> Result<()> {
        let partial_path = destination.with_added_extension("incomplete");
        let file = open_without_truncation(&partial_path)?;
        console::print_line(&format!("Downloading {}", destination.display()));
        let get_length = || file.metadata().map_or(0, |metadata| metadata.len());
        // Requesting the last byte again keeps the range satisfiable if the file is complete.
        retry_with_backoff(get_length, || {
            self.download_range(path, &file, get_length().saturating_sub(1))
        })?;
        file.sync_all()?;
        match fs::rename(&partial_path, destination) {
            Err(_) if destination.is_file() => Ok(()),
            result => result.with_context(|| format!("could not create {}", destination.display())),
        }
    }

    fn download_range(&self, path: &str, mut file: &File, offset: u64) -> Result<()> {
        let response = self.send_request(path, offset)?;
        // A server that does not support ranges sends the whole file.
        let offset = if response.status() == StatusCode::PARTIAL_CONTENT { offset } else { 0 };
        let (body, start) = (response.into_body(), file.seek(SeekFrom::Start(offset))?);
        let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {eta} left")?;
        let bar = ProgressBar::new(start + body.content_length().unwrap_or(0));
        let bar = console::BARS.add(bar.with_style(style).with_position(start));
        let copied = io::copy(&mut bar.wrap_read(body.into_reader()), &mut file);
        bar.finish_and_clear();
        ensure!(start + copied? >= file.metadata()?.len(), "the response is truncated");
        Ok(())
    }
}
