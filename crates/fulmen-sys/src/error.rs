//! libtorch's errors, without their C++ trace.

use anyhow::{Result, anyhow};

pub(crate) trait StripTrace<T> {
    /// Converts the error to libtorch's message without the C++ backtrace.
    fn strip_trace(self) -> Result<T>;
}

impl<T> StripTrace<T> for Result<T, cxx::Exception> {
    fn strip_trace(self) -> Result<T> {
        self.map_err(|error| create_error(error.what()))
    }
}

impl<T> StripTrace<T> for Result<T, tch::TchError> {
    fn strip_trace(self) -> Result<T> {
        self.map_err(|error| match error {
            tch::TchError::Torch(message) => create_error(&message),
            other => other.into(),
        })
    }
}

#[cold]
fn create_error(text: &str) -> anyhow::Error {
    anyhow!("{}", without_trace(text))
}

/// Returns `text` up to its C++ backtrace, or all of it if `FULMEN_BACKTRACE` is set.
pub fn without_trace(text: &str) -> &str {
    let starts = ["\nException raised from", "\nframe #0"].map(|start| text.find(start));
    match starts.into_iter().flatten().min() {
        Some(start) if !is_backtrace_enabled() => text[..start].trim_end(),
        _ => text,
    }
}

/// Whether the environment variable `FULMEN_BACKTRACE` is set.
pub fn is_backtrace_enabled() -> bool {
    std::env::var_os("FULMEN_BACKTRACE").is_some()
}
