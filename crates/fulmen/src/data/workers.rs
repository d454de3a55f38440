//! Worker threads that prefetch the results of a job sequence and return them in order.

use crate::Result;
use anyhow::Context as _;
use fulmen_engine::config_error;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::{self, JoinHandle};

const MAX_WORKERS: usize = 1024;

pub(super) struct Workers<T> {
    receivers: Vec<Receiver<Result<T>>>,
    threads: Vec<JoinHandle<()>>,
    received_count: usize,
}

impl<T: Send + 'static> Workers<T> {
    pub fn validate_worker_count(worker_count: usize) -> Result<()> {
        match worker_count <= MAX_WORKERS {
            true => Ok(()),
            false => Err(config_error!(
                "`num_workers` must be at most {MAX_WORKERS}, got {worker_count}"
            )),
        }
    }

    /// Spawns `worker_count` threads and assigns the jobs round-robin. Each thread buffers up to
    /// `queue_capacity` results, in addition to the one in progress.
    pub fn spawn<J, I: Iterator<Item = J>>(
        worker_count: usize,
        queue_capacity: usize,
        create_jobs: impl Fn() -> I + Send + Sync + 'static,
        run_job: impl Fn(J) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Self> {
        let shared = Arc::new((create_jobs, run_job));
        let mut workers = Self { receivers: Vec::new(), threads: Vec::new(), received_count: 0 };
        for worker_index in 0..worker_count {
            let ((sender, receiver), shared) = (sync_channel(queue_capacity), shared.clone());
            let run = move || {
                let (create_jobs, run_job) = &*shared;
                create_jobs()
                    .skip(worker_index)
                    .step_by(worker_count)
                    .all(|job| sender.send(run_job(job)).is_ok());
            };
            let thread = thread::Builder::new().name("fulmen-loader".into()).spawn(run);
            workers
                .threads
                .push(thread.context("failed to spawn a loader thread: reduce `num_workers`")?);
            workers.receivers.push(receiver);
        }
        Ok(workers)
    }

    pub fn next(&mut self) -> Result<T> {
        let receiver = &self.receivers[self.received_count % self.receivers.len()];
        self.received_count += 1;
        receiver.recv().context("a loader thread exited before sending its result")?
    }
}

impl<T> Drop for Workers<T> {
    fn drop(&mut self) {
        // Disconnect all channels before joining any thread.
        self.receivers.clear();
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}
