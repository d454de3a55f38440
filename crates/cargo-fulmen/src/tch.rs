//! The variables and cargo options that tch requires to build against an older libtorch.

use std::ffi::OsString;

use anyhow::{Context, Result, ensure};
use toml_edit::Value;

use crate::command_line::CommandLine;
use crate::version::Version;
use crate::{cache, cargo, files};

/// The `cc` crate adds these flags to those of `CXXFLAGS`, except in a cross build.
pub const CXX_FLAGS: &str = "HOST_CXXFLAGS";

/// The variables that let tch compile against a libtorch that it was not released for.
pub fn prepare_build_variables(libtorch: &Version) -> Result<Vec<(&'static str, String)>> {
    let mut variables = Vec::new();
    if !libtorch.is_expected_by_tch() {
        variables.push(("LIBTORCH_BYPASS_VERSION_CHECK", "1".to_owned()));
    }
    if libtorch.minor() == "2.14" {
        let header = cache::resolve_root()?.join("removed_in_2_14.h");
        let name = header.to_string_lossy();
        ensure!(
            !name.contains(char::is_whitespace),
            "libtorch 2.14 requires the header {name}, whose path must not contain whitespace; \
             set FULMEN_CACHE_DIR to another directory"
        );
        files::write_atomically(&header, include_str!("removed_in_2_14.h"))?;
        variables.push((CXX_FLAGS, format!("-std=c++20 -include {name}")));
    }
    Ok(variables)
}

/// The options that make `cargo install` use the tch for `libtorch`. It has no lock file to edit,
/// but a `[patch]` entry takes precedence over the newest release.
pub fn build_install_options(
    libtorch: &Version,
    command_line: &CommandLine,
) -> Result<Vec<OsString>> {
    let tch = libtorch.tch();
    if tch == Version::newest().tch() {
        return Ok(Vec::new());
    }
    ensure!(
        !command_line.is_locked(),
        "libtorch {libtorch} requires tch {tch}, but the package's lock file would override it; \
         omit --locked and --frozen"
    );
    // Cargo downloads the two crates for this empty package, and reports their paths.
    let manifest = cache::resolve_root()?.join(format!("tch-{tch}/Cargo.toml"));
    let package = "package = { name = 'fetch', edition = '2024' }\nlib.path = 'absent.rs'";
    files::write_atomically(
        &manifest,
        &format!("{package}\ndependencies.tch = '={tch}'\n[workspace]\n"),
    )?;
    let mut cargo = cargo::new_command();
    cargo.args(["metadata", "--format-version=1", "--filter-platform=host-tuple"]);
    cargo.args(command_line.source_options()).arg("--manifest-path").arg(&manifest);
    let metadata =
        cargo::capture_stdout(&mut cargo).with_context(|| format!("cannot download tch {tch}"))?;
    let metadata: serde_json::Value = serde_json::from_str(&metadata)?;
    let patch = |name: &str| {
        let package = metadata["packages"].as_array()?.iter().find(|p| p["name"] == name)?;
        let directory = package["manifest_path"].as_str()?.strip_suffix("/Cargo.toml")?;
        Some(format!("--config=patch.crates-io.{name}.path={}", Value::from(directory)).into())
    };
    let patches: Option<_> = ["tch", "torch-sys"].into_iter().map(patch).collect();
    patches.with_context(|| format!("`cargo metadata` reported no path for tch {tch}"))
}
