//! The run directory and checkpoint requests, as hooks use them.

use super::adapter::Adapter;
use super::context::Context;
use crate::base::Stage;
use crate::checkpoint::{RunDirectory, SaveRequest};
use anyhow::Result;
use std::path::{Path, PathBuf};

pub(crate) struct RunFiles {
    pub directory: RunDirectory,
    /// The checkpoints to write at the next safe point.
    pub save_requests: Vec<SaveRequest>,
    pub input_paths: Vec<PathBuf>,
}

impl RunFiles {
    pub fn new(directory: RunDirectory) -> Self {
        Self { directory, save_requests: Vec::new(), input_paths: Vec::new() }
    }
}

impl<B: Adapter> Context<B> {
    /// The run directory, which is created if necessary.
    pub fn run_dir(&mut self) -> Result<&Path> {
        self.files.directory.ensure()
    }

    /// The run directory, if one has been chosen.
    pub fn existing_run_dir(&self) -> Option<&Path> {
        self.files.directory.path()
    }

    /// The files and directories that this call reads, which no output may replace.
    pub fn input_paths(&self) -> &[PathBuf] {
        &self.files.input_paths
    }

    /// The best checkpoint so far.
    pub fn best_checkpoint(&self) -> Option<PathBuf> {
        Some(self.existing_run_dir()?.join(self.best_checkpoint_request()?))
    }

    /// The path with which the best checkpoint was requested.
    pub fn best_checkpoint_request(&self) -> Option<&Path> {
        self.progress.best_checkpoint.as_deref()
    }

    /// Requests a checkpoint at the next safe point of a fit.
    pub fn request_checkpoint(&mut self, request: SaveRequest) {
        if self.writes_checkpoints() && !self.is_sanity_check() {
            self.files.save_requests.push(request);
        }
    }

    /// Requests a checkpoint that the calling callback keeps, and reserves its path.
    pub fn request_kept_checkpoint(&mut self, request: SaveRequest, is_best: bool) {
        let progress = &mut self.progress;
        progress.kept_checkpoints.retain(|path| !request.replaces.contains(path));
        progress.kept_checkpoints.insert(request.path.clone());
        if is_best {
            progress.best_checkpoint = Some(request.path.clone());
        }
        self.request_checkpoint(request);
    }

    /// Whether a request that deletes `replaces` can write `path`.
    pub fn is_checkpoint_path_available(&self, path: &Path, replaces: &[PathBuf]) -> bool {
        let is_reserved = self.progress.kept_checkpoints.contains(path);
        (!is_reserved || replaces.iter().any(|replaced| replaced == path))
            && self.files.directory.may_write(path)
    }

    pub(crate) fn writes_checkpoints(&self) -> bool {
        self.options.enable_checkpointing && self.entry_point == Stage::Fit
    }

    /// Whether this is a fit that needs a run directory on rank 0.
    pub(crate) fn writes_run_files(&self) -> bool {
        self.writes_checkpoints() || self.entry_point == Stage::Fit && !self.loggers.all.is_empty()
    }
}
