//! Console output that does not panic on a closed pipe.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::Result;

pub fn print_line(text: impl Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{text}")?)
}

/// Prints a cargo-style status line to stderr. Stdout is reserved for the forwarded command.
pub fn print_status(verb: &str, text: impl Display) {
    let _ = writeln!(io::stderr(), "{verb:>12} {text}");
}
