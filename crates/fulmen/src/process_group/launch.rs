//! Spawns a node's other ranks as worker processes that run the same executable.
//!
//! A worker runs the program from `main`. After each trainer call it blocks on its standard input,
//! a pipe from its parent: one byte releases it to the next call, and EOF terminates it. Code after
//! the last call therefore runs only in the parent, and no worker outlives its parent.

use crate::Result;
use anyhow::Context as _;
use fulmen_engine::distributed::World;
use fulmen_engine::distributed::cluster::{PLACEMENT_VARIABLE, Placement, read_variable};
use std::ffi::OsString;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock, PoisonError};

/// The worker processes that this process spawned, with their ranks.
#[derive(Clone, Default)]
pub(super) struct Workers(Arc<Mutex<Vec<(usize, Child)>>>);

impl Workers {
    fn lock(&self) -> MutexGuard<'_, Vec<(usize, Child)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn spawn_workers(&self, parent: &Placement) -> Result<()> {
        for local_rank in 1..=parent.worker_count {
            let world = World::new(parent.world.rank + local_rank, local_rank, parent.world.size);
            let placement = Placement { world, worker_count: 0, ..parent.clone() };
            let child = Command::new(std::env::current_exe()?)
                .args(get_worker_arguments())
                .env(PLACEMENT_VARIABLE, serde_json::to_string(&placement)?)
                .stdin(Stdio::piped())
                .stdout(Stdio::null())
                .spawn();
            let child = child.with_context(|| format!("could not spawn rank {}", world.rank))?;
            self.lock().push((world.rank, child));
        }
        Ok(())
    }

    /// Lets the workers proceed to the next trainer call. Write errors are ignored, because
    /// `find_exited_worker` reports a dead worker.
    pub fn release_workers(&self) {
        for pipe in self.lock().iter_mut().filter_map(|(_, child)| child.stdin.as_mut()) {
            let _ = pipe.write_all(&[0]);
        }
    }

    /// The rank of the first worker that has exited, and a message with its exit status.
    pub fn find_exited_worker(&self) -> Option<(usize, String)> {
        self.lock().iter_mut().find_map(|(rank, child)| {
            Some((*rank, format!("its process exited with {}", child.try_wait().ok()??)))
        })
    }

    /// Closes the workers' standard input and waits for them to exit.
    pub fn shut_down_workers(&self) {
        let mut children = self.lock();
        children.iter_mut().for_each(|(_, child)| drop(child.stdin.take()));
        children.iter_mut().for_each(|(_, child)| drop(child.wait()));
    }

    pub fn kill_workers(&self) {
        let mut children = self.lock();
        children.iter_mut().for_each(|(_, child)| drop(child.kill()));
        children.iter_mut().for_each(|(_, child)| drop(child.wait()));
    }
}

/// This process's arguments or, in a `cargo test` binary, arguments that run only the calling test.
fn get_worker_arguments() -> Vec<OsString> {
    let is_in_deps = |program: PathBuf| program.parent().is_some_and(|dir| dir.ends_with("deps"));
    match std::thread::current().name() {
        Some(test) if test != "main" && std::env::current_exe().is_ok_and(is_in_deps) => {
            [test, "--exact", "--include-ignored", "--nocapture"].map(Into::into).into()
        }
        _ => std::env::args_os().skip(1).collect(),
    }
}

/// Whether another fulmen process spawned this one.
pub(crate) fn is_worker() -> bool {
    read_variable(PLACEMENT_VARIABLE).is_some()
}

static SCRATCH_DIRECTORY: OnceLock<PathBuf> = OnceLock::new();

/// A temporary directory for the output of single-process calls that a worker re-executes. It is
/// removed when the worker shuts down.
pub(crate) fn get_scratch_directory() -> Result<&'static Path> {
    monitor_parent();
    match SCRATCH_DIRECTORY.get() {
        Some(directory) => Ok(directory),
        None => {
            let directory = tempfile::tempdir()?.keep();
            Ok(SCRATCH_DIRECTORY.get_or_init(|| directory))
        }
    }
}

static EXPECTS_SHUTDOWN: AtomicBool = AtomicBool::new(false);

static RELEASES: LazyLock<Mutex<Receiver<()>>> = LazyLock::new(|| {
    let (sender, releases) = channel();
    std::thread::spawn(move || {
        while std::io::stdin().read_exact(&mut [0]).is_ok() && sender.send(()).is_ok() {}
        let placement = read_variable(PLACEMENT_VARIABLE)
            .and_then(|json| serde_json::from_str::<Placement>(&json).ok());
        if let Some(Placement { world, .. }) = placement
            && world.local_rank == 1
            && !EXPECTS_SHUTDOWN.load(SeqCst)
        {
            let parent_rank = world.rank - 1;
            crate::console::print_line_on_any_rank(&format!(
                "error: rank {parent_rank} failed: its process exited, so its worker processes exit too"
            ));
        }
        let _ = SCRATCH_DIRECTORY.get().map(std::fs::remove_dir_all);
        fulmen_sys::c10d::exit_now(1)
    });
    Mutex::new(releases)
});

/// In a worker, starts the thread that exits the process when the parent exits.
pub(super) fn monitor_parent() {
    if is_worker() {
        LazyLock::force(&RELEASES);
    }
}

/// Until the next trainer call, the parent's exit is a normal shutdown and not a failure.
pub(super) fn expect_shutdown() {
    EXPECTS_SHUTDOWN.store(true, SeqCst);
}

/// In a worker, blocks until the parent starts another multi-rank trainer call.
pub(super) fn wait_for_parent() {
    if is_worker() {
        let _ = RELEASES.lock().unwrap_or_else(PoisonError::into_inner).recv();
        EXPECTS_SHUTDOWN.store(false, SeqCst);
    }
}
