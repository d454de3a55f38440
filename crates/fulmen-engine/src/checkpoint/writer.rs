//! Writes checkpoints on a background thread, one save at a time.

use crate::base::files::{self, Guard, Staged, ownership};
use anyhow::{Context as _, Result, anyhow};
use fulmen_state::TensorFile;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};

pub(crate) struct Target {
    pub path: PathBuf,
    /// `path` is one of the run's reserved names, which need no ownership record.
    pub is_reserved: bool,
    /// For the recovery checkpoint: the path to which the existing file is rotated.
    pub keep_old_as: Option<PathBuf>,
}

/// One save. It syncs, writes and removes in that order, so no file is deleted before its
/// replacement is durable, and no checkpoint refers to log rows that a power failure could lose.
#[derive(Default)]
pub(crate) struct Job {
    pub run_dir: PathBuf,
    pub sync: Vec<PathBuf>,
    /// Files that this save replaces or removes, each with the path at which it is preserved.
    pub backups: Vec<(PathBuf, PathBuf)>,
    pub writes: Vec<(TensorFile, Vec<Target>)>,
    pub remove: Vec<PathBuf>,
}

impl Job {
    fn run(self) -> Result<()> {
        for path in &self.sync {
            // A log that the user has deleted must not fail the save.
            let result = File::open(path).ok().map(|file| file.sync_all()).transpose();
            result.with_context(|| files::format_write_error(path))?;
        }
        let run_guard = Guard::Run(&self.run_dir);
        for (path, backup) in &self.backups {
            if path.exists() && run_guard.check(path).is_ok() {
                ownership::record_file(&self.run_dir, backup, path, true)?;
                rotate_file(path, backup).with_context(|| files::format_write_error(backup))?;
            }
        }
        for (mut file, targets) in self.writes {
            super::format::seal_file(&mut file)?;
            for Target { path, is_reserved, keep_old_as } in targets {
                let staged = Staged::write(&path, |writer| file.write_to(writer))?;
                if let Some(previous) = keep_old_as.as_ref().filter(|_| path.exists()) {
                    staged.sync()?;
                    rotate_file(&path, previous)
                        .with_context(|| files::format_write_error(previous))?;
                }
                staged.commit(if is_reserved { Guard::Reserved } else { run_guard })?;
                if keep_old_as.is_some() {
                    ownership::mark_resumable(&self.run_dir)
                        .with_context(|| files::format_write_error(&self.run_dir))?;
                }
            }
        }
        self.remove.iter().try_for_each(|path| files::remove_if_permitted(path, run_guard))
    }
}

/// Prefers a hard link, so that `path` always exists. Some file systems have no hard links.
fn rotate_file(path: &Path, previous: &Path) -> Result<()> {
    files::remove_if_permitted(previous, Guard::Reserved)?;
    Ok(fs::hard_link(path, previous).or_else(|_| fs::rename(path, previous))?)
}

#[derive(Default)]
pub(crate) struct Writer {
    running: Option<JoinHandle<Result<()>>>,
}

impl Writer {
    pub fn start(&mut self, job: Job) -> Result<()> {
        self.wait()?;
        self.running = Some(thread::Builder::new().name("fulmen-save".into()).spawn(|| job.run())?);
        Ok(())
    }

    /// Returns the error of a finished save, without blocking on a running one.
    #[inline]
    pub fn poll(&mut self) -> Result<()> {
        if self.running.as_ref().is_some_and(JoinHandle::is_finished) {
            self.wait()
        } else {
            Ok(())
        }
    }

    pub fn wait(&mut self) -> Result<()> {
        let Some(running) = self.running.take() else { return Ok(()) };
        let result = running
            .join()
            .unwrap_or_else(|_| Err(anyhow!("the checkpoint writer thread panicked")));
        result.context("could not save a checkpoint; the existing checkpoints are unchanged")
    }
}
