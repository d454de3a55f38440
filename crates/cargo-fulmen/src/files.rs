//! Atomic writes and locks for files that processes share.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::Path;
use std::process;

use anyhow::{Context, Result};

use crate::console::print_status;

/// Replaces `file` atomically, following symlinks and preserving permissions. Skips the write if
/// `file` already contains `text`, because cargo detects changes by modification time.
pub fn write_atomically(file: &Path, text: &str) -> Result<()> {
    if fs::read_to_string(file).is_ok_and(|old| old == text) {
        return Ok(());
    }
    let file = file.canonicalize().unwrap_or_else(|_| file.to_owned());
    let temporary_path = file.with_added_extension(format!("{}.tmp", process::id()));
    let write = || {
        fs::create_dir_all(file.with_file_name(""))?;
        let mut output = File::create(&temporary_path)?;
        if let Ok(metadata) = file.metadata() {
            output.set_permissions(metadata.permissions())?;
        }
        output.write_all(text.as_bytes())?;
        output.sync_all()?;
        fs::rename(&temporary_path, &file)
    };
    write()
        .inspect_err(|_| drop(fs::remove_file(&temporary_path)))
        .with_context(|| format!("cannot write {}", file.display()))
}

/// Locks `directory` exclusively; `operation` appears in the status line while blocked. The kernel
/// releases the lock when every process that holds it has exited, even after a crash.
pub fn lock_directory(directory: &Path, operation: &str) -> Result<File> {
    fs::create_dir_all(directory)?;
    let file = File::options().read(true).append(true).create(true).open(directory.join("lock"))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => {
            print_status(
                "Waiting",
                format_args!("for another {operation} in {}", directory.display()),
            );
            file.lock()?;
        }
        other => other?,
    }
    Ok(file)
}
