//! Creates and locks the run directory, and finds the checkpoint to resume from.

use super::{Checkpoint, NewerFormat};
use crate::backend::Backend;
use crate::base::files::{self, Guard, ownership};
use crate::base::messages;
use crate::config_error;
use anyhow::{Context as _, Result, bail};
use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

/// The directory of a run, which is created on first use.
pub struct RunDirectory {
    root: PathBuf,
    path: Option<PathBuf>,
    lock: Option<File>,
}

impl RunDirectory {
    /// The default directory of checkpoints.
    pub const CHECKPOINTS: &str = "checkpoints";
    /// The recovery checkpoint.
    pub const LAST: &str = ownership::LAST_CHECKPOINT;
    /// The preceding recovery checkpoint, used if `LAST` is corrupt.
    pub const PREVIOUS: &str = ownership::PREVIOUS_CHECKPOINT;
    /// The weights at the end of the fit. It exists only while the run is finished.
    pub const FINAL: &str = "checkpoints/final.safetensors";
    const CORRUPT: &str = "checkpoints/last.damaged";

    /// Does not access the file system. Without `path`, the directory is a new one under `root`.
    pub fn new(root: &Path, path: Option<PathBuf>) -> Self {
        Self { root: root.to_owned(), path, lock: None }
    }

    /// The path, once it is chosen.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// Creates the directory if it does not exist.
    pub fn ensure(&mut self) -> Result<&Path> {
        match &self.path {
            Some(path) => create_directory(path)?,
            None => {
                self.path = Some(self.create_version_directory()?);
                self.lock()?;
                self.start_run(false)?;
            }
        }
        self.path().context("the run has no directory")
    }

    fn create_version_directory(&self) -> Result<PathBuf> {
        let root = files::expand_path(&self.root)
            .map_err(|error| config_error!("`default_root_dir`: {error}"))?;
        create_directory(&root)?;
        let parse_version = |entry: fs::DirEntry| {
            entry.file_name().to_str()?.strip_prefix("version_")?.parse::<u32>().ok()
        };
        let latest = fs::read_dir(&root)?.flatten().filter_map(parse_version).max();
        let mut version = latest.map_or(0, |latest| u64::from(latest) + 1);
        loop {
            let path = root.join(format!("version_{version}"));
            match fs::create_dir(&path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => version += 1,
                Err(error) => return Err(error).with_context(|| format_create_error(&path)),
                Ok(()) => return Ok(path),
            }
        }
    }

    /// Rejects the first fit in a directory that has a user's file under one of `output_names`.
    /// Call it before [`lock`](Self::lock), which turns the directory into a run directory.
    pub fn check_unused(&self, output_names: &[&str]) -> Result<()> {
        let Some(path) = self.path().filter(|path| !ownership::is_run_directory(path)) else {
            return Ok(());
        };
        match output_names.iter().find(|name| Guard::Run(path).check(&path.join(name)).is_err()) {
            None => Ok(()),
            Some(name) => Err(config_error!(
                "`run_dir` {} already contains {name}, which the run would overwrite: move that \
                 file, or choose another `run_dir`",
                path.display()
            )),
        }
    }

    /// Excludes other fits until this is dropped or the process exits.
    pub fn lock(&mut self) -> Result<()> {
        let path = self.ensure()?.to_owned();
        if self.lock.is_some() {
            return Ok(());
        }
        let file = File::options().create(true).append(true).open(path.join(ownership::LOCK_FILE));
        let path = path.display();
        let file = file.with_context(|| format!("could not write in the run directory {path}"))?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                bail!("another fit is running in {path}: wait for it, or choose another `run_dir`")
            }
            // Some cluster file systems are mounted without lock support.
            Err(TryLockError::Error(error)) => messages::print(&format!(
                "{path} cannot be locked ({error}): make sure that no other fit uses it"
            )),
        }
        self.lock = Some(file);
        Ok(())
    }

    /// Starts a new run in a directory that has no recovery checkpoint. If it `saves_checkpoints`,
    /// the only checkpoints allowed there are those of an attempt that was killed before it became
    /// resumable.
    pub fn start_run(&self, saves_checkpoints: bool) -> Result<()> {
        let Some(path) = self.path() else { return Ok(()) };
        let entries = fs::read_dir(path.join(Self::CHECKPOINTS)).into_iter().flatten().flatten();
        let is_from_other_run = |file: &PathBuf| {
            file.extension() == Some("safetensors".as_ref())
                && (ownership::was_resumable(path) || Guard::Run(path).check(file).is_err())
        };
        let existing = entries.map(|entry| entry.path()).filter(is_from_other_run).min();
        if let Some(existing) = existing.filter(|_| saves_checkpoints) {
            return Err(config_error!(
                "{} exists, but there is no {} to resume from: choose another `run_dir`, and give \
                 that file as `ckpt_path` or `init_weights` to continue from it",
                existing.display(),
                Self::LAST
            ));
        }
        ownership::start_records(path).with_context(|| files::format_write_error(path))
    }

    /// Returns the newest recovery checkpoint that loads, and the error of a newer one.
    pub(crate) fn recover<B: Backend>(&self) -> Result<Option<(Checkpoint<B>, Option<String>)>> {
        let Some(directory) = self.path() else { return Ok(None) };
        let [last, previous] = [Self::LAST, Self::PREVIOUS].map(|name| directory.join(name));
        let evidence_of_run = [Self::PREVIOUS, Self::FINAL, Self::CORRUPT];
        let last_error = match last.exists().then(|| Checkpoint::read(&last)) {
            Some(Ok(checkpoint)) => return Ok(Some((checkpoint, None))),
            // These errors do not imply corruption, and a fallback would discard valid progress.
            Some(Err(error)) if error.is::<NewerFormat>() || error.is::<std::io::Error>() => {
                return Err(error);
            }
            Some(Err(error)) => format!("{error:#}"),
            None if evidence_of_run.iter().any(|name| directory.join(name).exists()) => {
                format!("{} is missing", last.display())
            }
            None => return Ok(None),
        };
        let checkpoint = Checkpoint::read(&previous).with_context(|| {
            format!(
                "{last_error}, and there is no earlier one to resume from: choose another `run_dir`"
            )
        })?;
        Ok(Some((checkpoint, Some(last_error))))
    }

    /// Prepares a resume: deletes the `obsolete` files and `FINAL`. With `is_last_corrupt`, it
    /// renames `LAST`, so that the next save does not rotate it to `PREVIOUS`.
    pub(crate) fn reopen(&mut self, obsolete: &[PathBuf], is_last_corrupt: bool) -> Result<()> {
        let run_dir = self.ensure()?;
        for path in obsolete {
            files::remove_if_permitted(&run_dir.join(path), Guard::Run(run_dir))?;
        }
        files::remove_if_permitted(&run_dir.join(Self::FINAL), Guard::Reserved)?;
        let last = run_dir.join(Self::LAST);
        if is_last_corrupt && last.exists() {
            fs::rename(last, files::find_unused_path(&run_dir.join(Self::CORRUPT)))?;
        }
        Ok(())
    }

    /// The path at which `path` is preserved after a final validation at `step` has displaced it.
    pub(crate) fn get_backup_path(path: &Path, step: u64) -> PathBuf {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        path.with_file_name(format!(".{name}.{step}.bak"))
    }

    /// Undoes the effects of a final validation at `step`: restores the `kept` checkpoints from
    /// their backups, and deletes the other `finished_files`.
    pub(crate) fn roll_back_checkpoints(
        &mut self,
        kept: &BTreeSet<PathBuf>,
        finished_files: &[PathBuf],
        step: u64,
    ) -> Result<()> {
        let run_dir = self.ensure()?;
        let guard = Guard::Run(run_dir);
        for path in kept.iter().map(|path| run_dir.join(path)) {
            let backup = Self::get_backup_path(&path, step);
            if backup.exists() && guard.check(&backup).and(guard.check(&path)).is_ok() {
                ownership::record_file(run_dir, &path, &backup, true)?;
                fs::rename(&backup, &path)
                    .with_context(|| format!("could not restore {}", path.display()))?;
                // `rename` leaves both names if they are links to one file.
                files::remove_if_permitted(&backup, guard)?;
            }
        }
        let mut added = finished_files.iter().filter(|path| !kept.contains(*path));
        added.try_for_each(|path| files::remove_if_permitted(&run_dir.join(path), guard))
    }

    /// Whether the run may write `path`, which is absolute or relative to the run directory.
    pub fn may_write(&self, path: &Path) -> bool {
        match self.path() {
            Some(directory) => Guard::Run(directory).check(&directory.join(path)).is_ok(),
            None => path.is_relative() || !path.exists(),
        }
    }

    /// Whether `path` is a directory in which no file can be created.
    pub fn is_read_only(path: &Path) -> bool {
        path.is_dir() && tempfile::tempfile_in(path).is_err()
    }
}

impl Drop for RunDirectory {
    fn drop(&mut self) {
        // Closing does not release the lock while a child forked by another thread has the file.
        let _ = self.lock.as_ref().map(File::unlock);
    }
}

fn create_directory(path: &Path) -> Result<()> {
    fs::create_dir_all(path).with_context(|| format_create_error(path))
}

fn format_create_error(path: &Path) -> String {
    format!("could not create the directory {}", path.display())
}

pub(super) fn find_best_or_last<B: Backend>(run_dir: &Path) -> Result<PathBuf> {
    let find_file = |path: &Path| Some(run_dir.join(path)).filter(|path| path.exists());
    let reserved = [RunDirectory::LAST, RunDirectory::PREVIOUS, RunDirectory::FINAL];
    let default_best = Path::new(RunDirectory::CHECKPOINTS).join("best.safetensors");
    let Some(newest) = reserved.into_iter().find_map(|name| find_file(name.as_ref())) else {
        return find_file(&default_best)
            .with_context(|| format!("{} has no checkpoint: run `fit` first", run_dir.display()));
    };
    // A final validation can change the best checkpoint after the last one is written.
    let finished = Checkpoint::<B>::read(run_dir.join(RunDirectory::FINAL));
    match finished.or_else(|_| Checkpoint::read(&newest)) {
        Ok(checkpoint) => {
            let best = checkpoint.get_summary()?.best_checkpoint;
            Ok(best.and_then(|best| find_file(&best)).unwrap_or(newest))
        }
        Err(error) => find_file(&default_best).ok_or(error),
    }
}
