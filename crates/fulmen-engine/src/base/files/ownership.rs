//! Records which files a run has written.
//!
//! `.fulmen/` in the run directory has one record per file: its name is a hash of the file's path,
//! and its lines are fingerprints of the contents that the run wrote there. Nothing of this is
//! stored in checkpoints, so equal runs still write byte-equal checkpoints.

use super::{resolve_path, sync_directory};
use serde_json::Value;
use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use xxhash_rust::xxh3::xxh3_128;

/// The directory of the records, in the run directory.
pub const RECORD_DIRECTORY: &str = ".fulmen";
pub(crate) const LOCK_FILE: &str = ".lock";
pub(crate) const LAST_CHECKPOINT: &str = "checkpoints/last.safetensors";
pub(crate) const PREVIOUS_CHECKPOINT: &str = "checkpoints/previous.safetensors";
/// The name of the stored config.
pub const CONFIG_FILE: &str = "config.yaml";
/// The name of the report.
pub const REPORT_FILE: &str = "report.html";
/// Exists if the run has recorded its files from the start.
const STARTED_MARKER: &str = ".fulmen/started";
/// Exists once the run has written a recovery checkpoint.
const RESUMABLE_MARKER: &str = ".fulmen/resumable";
/// The fingerprint of an append-only log, which matches any contents.
const ANY_CONTENTS: &str = "*";
/// Covers the header of a checkpoint, which contains the checksum of the rest.
const FINGERPRINT_BYTES: u64 = 1 << 20;

/// A file inside the run directory is keyed by its relative path, so a moved or copied run owns
/// its own copy. A file outside is keyed by both absolute paths, so only the original run owns it.
fn get_record_path(run_dir: &Path, path: &Path) -> PathBuf {
    let (root, path) = (resolve_path(&run_dir.join(RECORD_DIRECTORY)), resolve_path(path));
    let key = match root.parent().and_then(|run_dir| path.strip_prefix(run_dir).ok()) {
        Some(relative) => relative.as_os_str().as_bytes().to_vec(),
        None => [root.as_os_str().as_bytes(), path.as_os_str().as_bytes()].join(&0),
    };
    root.join(format!("{:032x}", xxh3_128(&key)))
}

fn compute_fingerprint(path: &Path) -> io::Result<String> {
    let (file, mut prefix) = (File::open(path)?, Vec::new());
    let length = file.metadata()?.len();
    file.take(FINGERPRINT_BYTES).read_to_end(&mut prefix)?;
    Ok(format!("{length}-{:032x}", xxh3_128(&prefix)))
}

fn append_line(record: &Path, line: &str, is_durable: bool) -> io::Result<()> {
    let directory = super::get_parent(record);
    fs::create_dir_all(directory)?;
    let is_new = !record.exists();
    let mut file = File::options().create(true).append(true).open(record)?;
    // The leading newline terminates a line that a power failure has truncated.
    file.write_all(format!("\n{line}").as_bytes())?;
    if is_durable {
        file.sync_all()?;
    }
    if is_durable && is_new { sync_directory(directory) } else { Ok(()) }
}

/// Records that the file `contents` is about to be renamed to `path`.
pub fn record_file(
    run_dir: &Path,
    path: &Path,
    contents: &Path,
    is_durable: bool,
) -> io::Result<()> {
    append_line(&get_record_path(run_dir, path), &compute_fingerprint(contents)?, is_durable)
}

pub(super) fn record_log(run_dir: &Path, path: &Path) -> io::Result<()> {
    append_line(&get_record_path(run_dir, path), ANY_CONTENTS, false)
}

pub(super) fn remove_record(run_dir: &Path, path: &Path) {
    let _ = fs::remove_file(get_record_path(run_dir, path));
}

pub(super) fn is_owned(run_dir: &Path, path: &Path) -> bool {
    // The checkpoint writer may delete the file at any time, so the record is read on both sides.
    let record = get_record_path(run_dir, path);
    let earlier_lines = fs::read_to_string(&record).ok();
    let fingerprint = match path.symlink_metadata() {
        Ok(entry) if !entry.is_file() => return false,
        _ => match compute_fingerprint(path) {
            Ok(fingerprint) => fingerprint,
            Err(error) => return error.kind() == io::ErrorKind::NotFound,
        },
    };
    match fs::read_to_string(&record).ok().or(earlier_lines) {
        Some(lines) => lines.lines().any(|line| line == fingerprint || line == ANY_CONTENTS),
        None => is_owned_without_record(run_dir, path),
    }
}

/// A resumable run without records (from version 0.1, or copied without its hidden files) owns
/// the checkpoints and standard files in its directory. Its config may have been edited.
fn is_owned_without_record(run_dir: &Path, path: &Path) -> bool {
    let (Ok(run_dir), path) = (run_dir.canonicalize(), resolve_path(path)) else { return false };
    let Ok(relative) = path.strip_prefix(&run_dir) else { return false };
    !run_dir.join(STARTED_MARKER).exists()
        && has_recovery_checkpoint(&run_dir)
        && relative != CONFIG_FILE
        && (has_standard_name(relative) || is_checkpoint(&path))
}

/// Whether a fit can resume in `run_dir`.
pub fn has_recovery_checkpoint(run_dir: &Path) -> bool {
    [LAST_CHECKPOINT, PREVIOUS_CHECKPOINT].iter().any(|name| run_dir.join(name).exists())
}

/// Whether a fit has ever started in `directory`.
pub fn is_run_directory(directory: &Path) -> bool {
    directory.join(LOCK_FILE).exists() || has_recovery_checkpoint(directory)
}

fn has_standard_name(relative: &Path) -> bool {
    const NAMES: [&str; 9] = [
        CONFIG_FILE,
        LOCK_FILE,
        RECORD_DIRECTORY,
        "artifacts",
        "checkpoints",
        "hooks.txt",
        "metrics.csv",
        "mlflow",
        REPORT_FILE,
    ];
    const PREFIXES: [&str; 5] = ["events.", "metrics-", "profile.", "profile-", "tensorboard-"];
    let name = relative.iter().next().and_then(|name| name.to_str()).unwrap_or_default();
    NAMES.contains(&name) || PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// The run directory in which the canonical `path` is a standard file.
pub(super) fn find_owning_run(path: &Path) -> Option<&Path> {
    path.ancestors().skip(1).find(|directory| {
        path.strip_prefix(directory).is_ok_and(has_standard_name) && is_run_directory(directory)
    })
}

/// Reads only the safetensors header.
pub(super) fn is_checkpoint(path: &Path) -> bool {
    let read_header = || -> Option<Value> {
        let (mut file, mut length) = (BufReader::new(File::open(path).ok()?), [0; 8]);
        file.read_exact(&mut length).ok()?;
        serde_json::from_reader(file.take(u64::from_le_bytes(length))).ok()
    };
    path.is_file()
        && read_header().is_some_and(|header| header["__metadata__"]["fulmen"].is_string())
}

pub(crate) fn was_resumable(run_dir: &Path) -> bool {
    run_dir.join(RESUMABLE_MARKER).exists()
}

pub(crate) fn mark_resumable(run_dir: &Path) -> io::Result<()> {
    match was_resumable(run_dir) {
        true => Ok(()),
        false => append_line(&run_dir.join(RESUMABLE_MARKER), "", true),
    }
}

/// Starts the records of a new run. It inherits those of an attempt that was killed before its
/// first recovery checkpoint, but not those of an earlier run whose checkpoints were deleted.
pub fn start_records(run_dir: &Path) -> io::Result<()> {
    if was_resumable(run_dir) {
        fs::remove_dir_all(run_dir.join(RECORD_DIRECTORY))?;
    }
    append_line(&run_dir.join(STARTED_MARKER), "", false)
}
