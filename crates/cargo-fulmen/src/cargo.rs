//! Runs cargo as a subprocess.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::environment::get_variable;

pub fn new_command() -> Command {
    Command::new(get_variable("CARGO").unwrap_or_else(|| "cargo".into()))
}

/// Runs `cargo` and returns its stdout. If it fails, its stderr becomes the error message.
pub fn capture_stdout(cargo: &mut Command) -> Result<String> {
    let output = cargo.args(["--quiet", "--color=never"]).output().context("cannot start cargo")?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{}", stderr.trim().trim_start_matches("error: "));
    Ok(String::from_utf8(output.stdout)?)
}
