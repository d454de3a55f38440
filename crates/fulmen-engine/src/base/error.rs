//! The error types that callers distinguish, and helpers for messages.

use anyhow::Error;
use serde::{Deserialize, Serialize};

/// The options or the config are invalid. A command-line program exits with status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub String);

/// Creates an error of type [`ConfigError`](crate::base::ConfigError) from a format string.
#[macro_export]
macro_rules! config_error {
    ($($message:tt)*) => { $crate::base::ConfigError(format!($($message)*)).into_error() };
}

impl ConfigError {
    #[doc(hidden)]
    pub fn into_error(self) -> Error {
        Error::new(self)
    }
}

/// A loss or a gradient is NaN or infinite.
#[derive(Debug, thiserror::Error)]
#[error(
    "{cause} in step {step} (epoch {epoch}, batch {batch}), so training stops and no checkpoint is \
     replaced: check the data, or lower the learning rate"
)]
pub struct Diverged {
    pub(crate) cause: String,
    pub(crate) step: u64,
    pub(crate) epoch: u64,
    pub(crate) batch: u64,
}

/// A signal stopped the run.
#[derive(Debug, thiserror::Error)]
#[error("stopped by {}", signal_hook::low_level::signal_name(*.signal).unwrap_or("a signal"))]
#[non_exhaustive]
pub struct Interrupted {
    /// The signal number.
    pub signal: i32,
}

impl Interrupted {
    /// The error for the signal number `signal`.
    pub fn new(signal: i32) -> Self {
        Self { signal }
    }
}

/// Another rank has failed, which ends the run.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("rank {rank} failed: {cause}")]
#[non_exhaustive]
pub struct RankFailure {
    /// The rank that failed first.
    pub rank: usize,
    /// Its error message, or how the failure was detected.
    pub cause: String,
    status: u8,
}

impl RankFailure {
    /// A failure for which every rank exits with `status`.
    pub fn new(rank: usize, cause: String, status: u8) -> Self {
        Self { rank, cause, status }
    }
}

/// The exit status for an error: 2 for a [`ConfigError`], 128 + n for signal n, else 1.
pub fn exit_status(error: &Error) -> u8 {
    match error.downcast_ref::<Interrupted>() {
        Some(interrupted) => 128 + interrupted.signal as u8,
        None if error.is::<ConfigError>() => 2,
        None => error.downcast_ref::<RankFailure>().map_or(1, |failure| failure.status),
    }
}

/// Returns the choice with the smallest edit distance to `name`.
pub fn find_nearest<'a>(name: &str, choices: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    choices.into_iter().min_by_key(|choice| strsim::damerau_levenshtein(name, choice))
}

/// Returns the name of `T` without its module path and type parameters.
pub fn get_short_type_name<T: ?Sized>() -> &'static str {
    let name = std::any::type_name::<T>();
    let name = name.split('<').next().unwrap_or(name);
    name.rsplit("::").next().unwrap_or(name)
}
