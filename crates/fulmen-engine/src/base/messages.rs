//! Messages for the user. The front end decides how they are printed.

use std::io::Write;
use std::sync::OnceLock;

static HANDLER: OnceLock<fn(&str)> = OnceLock::new();

/// Sends all later messages to `handler` instead of standard error. Only the first call counts.
pub fn set_handler(handler: fn(&str)) {
    HANDLER.get_or_init(|| handler);
}

/// Prints one line. A write error is ignored, because a closed terminal must not end a run.
pub fn print(message: &str) {
    match HANDLER.get() {
        Some(handler) => handler(message),
        None => drop(writeln!(std::io::stderr(), "{message}")),
    }
}
