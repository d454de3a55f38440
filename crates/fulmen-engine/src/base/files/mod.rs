//! Atomic file replacement: after a crash, the destination is either the old or the new file.
//! Every replacement and deletion is authorized by [`Guard::check`].

mod guard;
pub mod ownership;
mod paths;

pub use guard::{Guard, find_input_paths};
pub use paths::{absolute_path, contained, expand_path, make_absolute, resolve_path};

use super::messages;
use anyhow::{Context as _, Result};
use std::fs::{self, File, TryLockError};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// A temporary file in the directory of its destination. Dropping it uncommitted deletes it.
pub struct Staged {
    /// `None` after the commit, when another writer may already be using the name.
    temporary: Option<PathBuf>,
    destination: PathBuf,
    /// Holds the lock on the temporary file.
    file: File,
    /// Whether the commit calls `fsync`.
    is_durable: bool,
}

impl Staged {
    /// Creates an empty temporary file with the permissions of the file that it will replace.
    pub fn create(destination: &Path) -> Result<(Self, File)> {
        let create = || {
            fs::create_dir_all(get_parent(destination))?;
            let (temporary, file) = open_temporary(destination)?;
            let (temporary, destination) = (Some(temporary), destination.to_owned());
            let staged = Self { temporary, destination, file, is_durable: true };
            if staged.file.metadata()?.is_file() {
                staged.file.set_len(0)?;
                if let Ok(existing) = fs::metadata(&staged.destination) {
                    // FAT and some FUSE file systems reject `chmod`.
                    let _ = staged.file.set_permissions(existing.permissions());
                }
            }
            staged.file.try_clone().map(|file| (staged, file))
        };
        create().with_context(|| format_write_error(destination))
    }

    /// Creates the temporary file, and fills it with `write_contents`.
    pub fn write(
        destination: &Path,
        write_contents: impl FnOnce(&mut dyn Write) -> Result<()>,
    ) -> Result<Self> {
        let (staged, file) = Self::create(destination)?;
        let mut writer = BufWriter::new(file);
        let result = write_contents(&mut writer).and_then(|()| Ok(writer.flush()?));
        result.with_context(|| format_write_error(destination))?;
        Ok(staged)
    }

    /// Skips `fsync`, for frequent writes that no checkpoint depends on.
    pub fn without_sync(mut self) -> Self {
        self.is_durable = false;
        self
    }

    /// Makes the contents durable.
    pub fn sync(&self) -> Result<()> {
        let result = if self.is_durable { self.file.sync_all() } else { Ok(()) };
        result.with_context(|| format_write_error(&self.destination))
    }

    /// Renames the temporary file to the destination, if `guard` permits it.
    pub fn commit(mut self, guard: Guard) -> Result<()> {
        self.sync()?;
        guard.check(&self.destination)?;
        let destination = self.destination.clone();
        let mut commit = || {
            let temporary = self.temporary.as_ref().ok_or(ErrorKind::NotFound)?;
            // Recorded first, so that a kill never leaves a file without its record.
            if let Guard::Run(run_dir) = guard {
                ownership::record_file(run_dir, &destination, temporary, self.is_durable)?;
            }
            fs::rename(temporary, &destination)?;
            self.temporary = None;
            if self.is_durable { sync_directory(get_parent(&destination)) } else { Ok(()) }
        };
        commit().with_context(|| format_write_error(&destination))
    }

    /// Like [`commit`](Self::commit), but a file that `guard` protects is renamed to a backup.
    pub fn commit_with_backup(self, guard: Guard) -> Result<()> {
        if guard.check(&self.destination).is_err() {
            let read = |path: &Path| path.is_file().then(|| fs::read(path).ok()).flatten();
            match (read(&self.destination), self.temporary.as_deref().and_then(read)) {
                (Some(old), Some(new)) if old == new => return Ok(()),
                _ => move_to_backup(&self.destination)?,
            }
        }
        self.commit(guard)
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        let _ = self.temporary.as_ref().map(fs::remove_file);
    }
}

/// Opens and locks the first of `.NAME.tmp`, `.NAME.1.tmp`, ... that no other writer has locked.
/// The names are deterministic so that a retry reuses the file of a killed process.
fn open_temporary(destination: &Path) -> io::Result<(PathBuf, File)> {
    let name = destination.file_name().unwrap_or_default().to_string_lossy();
    let mut index = 0;
    loop {
        let suffix = if index == 0 { String::new() } else { format!(".{index}") };
        let path = destination.with_file_name(format!(".{name}{suffix}.tmp"));
        index += 1;
        let (file, is_new) = match File::create_new(&path) {
            Ok(file) => (file, true),
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            Err(_) => match File::options().write(true).open(&path) {
                Ok(file) => (file, false),
                Err(error) if error.kind() == ErrorKind::IsADirectory => return Err(error),
                Err(_) => continue,
            },
        };
        let is_exclusive = match file.try_lock() {
            Ok(()) => true,
            Err(TryLockError::WouldBlock) => false,
            // Without lock support, an existing file may belong to a running writer.
            Err(TryLockError::Error(_)) => is_new,
        };
        // The previous holder of the lock may have renamed the file, or `path` may be a link.
        let opened = file.metadata()?;
        let is_at_path = fs::symlink_metadata(&path)
            .is_ok_and(|entry| entry.ino() == opened.ino() && entry.nlink() <= 1);
        if is_exclusive && (is_new || is_at_path || !opened.is_file()) {
            return Ok((path, file));
        }
    }
}

fn get_parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Some network and FUSE file systems do not support `fsync` on a directory, and a write-only
/// directory cannot be opened.
fn sync_directory(directory: &Path) -> io::Result<()> {
    use ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
    match File::open(directory).and_then(|directory| directory.sync_all()) {
        Err(error) if matches!(error.kind(), InvalidInput | PermissionDenied | Unsupported) => {
            Ok(())
        }
        result => result,
    }
}

/// The context of an error in writing `path`.
pub fn format_write_error(path: &Path) -> String {
    format!("could not write {}", path.display())
}

/// Atomically replaces `path`, if `guard` permits it.
pub fn replace(
    path: &Path,
    guard: Guard,
    write_contents: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    Staged::write(path, write_contents)?.commit(guard)
}

/// Deletes `path`, unless it does not exist or `guard` protects it.
pub fn remove_if_permitted(path: &Path, guard: Guard) -> Result<()> {
    if guard.check(path).is_err() {
        return Ok(());
    }
    match fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            return Err(error).with_context(|| format!("could not delete {}", path.display()));
        }
        _ => {}
    }
    if let Guard::Run(run_dir) = guard {
        ownership::remove_record(run_dir, path);
    }
    Ok(())
}

/// The first of `path`, `path.1`, `path.2`, ... that does not exist.
pub fn find_unused_path(path: &Path) -> PathBuf {
    let numbered = (1..).map(|index| path.with_added_extension(index.to_string()));
    let mut candidates = std::iter::once(path.to_owned()).chain(numbered);
    candidates.find(|candidate| candidate.symlink_metadata().is_err()).unwrap_or_default()
}

/// Renames `path` to `path.old`, numbered if that exists, and prints the new name.
pub fn move_to_backup(path: &Path) -> Result<()> {
    let backup = find_unused_path(&path.with_added_extension("old"));
    let (from, to) = (path.display(), backup.display());
    fs::rename(path, &backup).with_context(|| format!("could not rename {from} to {to}"))?;
    messages::print(&format!("Renamed the existing {from} to {to}."));
    Ok(())
}

/// Opens a log of the run in `run_dir` for appending. Without `append`, the log is truncated.
pub fn open_run_log(run_dir: &Path, name: &str, append: bool) -> Result<File> {
    let path = run_dir.join(name);
    if Guard::Run(run_dir).check(&path).is_err() {
        move_to_backup(&path)?;
    }
    let open = || {
        ownership::record_log(run_dir, &path)?;
        File::options().create(true).write(true).append(append).truncate(!append).open(&path)
    };
    open().with_context(|| format_write_error(&path))
}

#[test]
fn unsupported_directory_sync_is_ignored() {
    let error = File::open("/proc").unwrap().sync_all().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    sync_directory(Path::new("/proc")).unwrap();
    assert!(sync_directory(Path::new("/proc/missing")).is_err());
}
