//! Turns checkpoints and save requests into jobs for the background writer.

use crate::api::{Adapter, Context, Logger};
use crate::base::{Clock, files};
use crate::checkpoint::{
    Checkpoint, Job, RunDirectory, SafePointKind, SaveRequest, Target, Writer,
};
use anyhow::{Result, ensure};
use std::collections::BTreeSet;
use std::mem;
use std::path::PathBuf;

#[derive(Default)]
pub(super) struct Checkpointer {
    pub writer: Writer,
    /// The clock at the latest recovery checkpoint.
    pub last_save: Clock,
    /// The safe point of the latest recovery checkpoint.
    pub last_kind: SafePointKind,
    /// The recovery checkpoint is of the current safe point.
    pub is_up_to_date: bool,
    /// The files that the recovery checkpoint lists and a final validation may displace.
    pub files_to_back_up: BTreeSet<PathBuf>,
}

/// The reserved file that a job writes after the requested ones.
#[derive(Clone, Copy)]
pub(super) enum ReservedFile {
    Recovery,
    Final,
}

impl Checkpointer {
    /// Takes the save requests, and returns the job on rank 0. The requested files are written
    /// before `reserved`, whose callback states refer to them.
    pub fn create_job<B: Adapter>(
        &mut self,
        cx: &mut Context<B>,
        checkpoint: Checkpoint<B>,
        reserved: Option<ReservedFile>,
    ) -> Result<Option<Job>> {
        let requests = mem::take(&mut cx.files.save_requests);
        if cx.rank() > 0 {
            return Ok(None);
        }
        // Waiting before the encoding keeps at most one copy of the run in memory.
        self.writer.wait()?;
        let sync = cx.loggers.all.iter().flat_map(|logger| logger.list_files()).collect();
        let run_dir = cx.run_dir()?.to_owned();
        let remove = find_obsolete_files(&requests).iter().map(|path| run_dir.join(path)).collect();
        let displaced = requests.iter().flat_map(|request| &request.replaces);
        let displaced = displaced.filter(|path| self.files_to_back_up.remove(*path));
        let backups = displaced.map(|path| run_dir.join(path));
        let backups = backups
            .map(|path| (path.clone(), RunDirectory::get_backup_path(&path, cx.global_step())));
        let backups = backups.collect();

        let reserved_paths = [RunDirectory::LAST, RunDirectory::PREVIOUS, RunDirectory::FINAL]
            .map(|name| files::resolve_path(&run_dir.join(name)));
        let (mut weights_only_targets, mut full_targets) = (Vec::new(), Vec::new());
        for SaveRequest { path, weights_only, .. } in requests {
            let path = run_dir.join(path);
            let is_reserved = reserved_paths.contains(&files::resolve_path(&path));
            ensure!(
                !is_reserved,
                "{} is reserved for the run: choose another name",
                path.display()
            );
            let targets = if weights_only { &mut weights_only_targets } else { &mut full_targets };
            targets.push(Target { path, is_reserved, keep_old_as: None });
        }
        full_targets.extend(reserved.map(|file| {
            let (name, previous) = match file {
                ReservedFile::Recovery => {
                    (RunDirectory::LAST, Some(run_dir.join(RunDirectory::PREVIOUS)))
                }
                ReservedFile::Final => (RunDirectory::FINAL, None),
            };
            Target { path: run_dir.join(name), is_reserved: true, keep_old_as: previous }
        }));
        let mut writes = Vec::new();
        if !weights_only_targets.is_empty() {
            writes.push((checkpoint.without_resume_state().encode_file()?, weights_only_targets));
        }
        if !full_targets.is_empty() {
            writes.push((checkpoint.encode_file()?, full_targets));
        }
        Ok(Some(Job { run_dir, sync, backups, writes, remove }))
    }

    /// [`create_job`](Self::create_job), and starts it.
    pub fn write<B: Adapter>(
        &mut self,
        cx: &mut Context<B>,
        checkpoint: Checkpoint<B>,
        reserved: Option<ReservedFile>,
    ) -> Result<()> {
        self.create_job(cx, checkpoint, reserved)?.map_or(Ok(()), |job| self.writer.start(job))
    }
}

/// The files that `requests` replace and do not write again.
pub(super) fn find_obsolete_files(requests: &[SaveRequest]) -> Vec<PathBuf> {
    let mut obsolete = Vec::new();
    for request in requests {
        obsolete.extend(request.replaces.iter().cloned());
        obsolete.retain(|path| *path != request.path);
    }
    obsolete
}
