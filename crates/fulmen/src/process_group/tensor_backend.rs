//! The life cycle of the backend that carries gradients and weights.

use crate::Result;
use anyhow::Context as _;
use fulmen_sys::c10d::Backend;
use std::sync::{Once, OnceLock};

/// Connected once the run's device is known. Shut down or aborted at most once, from any thread.
pub(super) struct TensorBackend {
    backend: OnceLock<Backend>,
    closed: Once,
}

impl TensorBackend {
    pub fn new() -> Self {
        Self { backend: OnceLock::new(), closed: Once::new() }
    }

    pub fn get(&self) -> Result<&Backend> {
        self.backend.get().context("tensor collectives are unavailable before device selection")
    }

    pub fn set(&self, backend: Backend) {
        self.backend.get_or_init(|| backend);
    }

    /// All ranks must call this at the end of a run without a failure.
    pub fn shut_down(&self) -> Result<()> {
        let mut result = Ok(());
        self.close_with(|backend| result = backend.shut_down());
        result.context("could not shut down NCCL")
    }

    /// Cancels pending collectives. Errors are ignored, because the run has already failed.
    pub fn abort(&self) {
        self.close_with(|backend| drop(backend.abort()));
    }

    fn close_with(&self, close: impl FnOnce(&Backend)) {
        if let Some(backend) = self.backend.get() {
            self.closed.call_once(|| close(backend));
        }
    }
}
