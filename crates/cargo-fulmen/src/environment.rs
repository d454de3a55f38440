//! Reads the process environment.

use std::env;
use std::ffi::OsString;

/// Returns the environment variable `name`. An empty value counts as unset.
pub fn get_variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// Whether `cargo run` started this process. If so, its environment includes the config's `[env]`.
pub fn is_started_by_alias() -> bool {
    get_variable("CARGO_PKG_NAME").is_some_and(|name| name == env!("CARGO_PKG_NAME"))
}
