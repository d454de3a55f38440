//! Forwards a command line to cargo, with libtorch in its environment.

use std::convert::Infallible;
use std::env;
use std::ffi::OsString;
use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};

use crate::command_line::{CommandLine, Requirement};
use crate::config::Config;
use crate::environment::{get_variable, is_started_by_alias};
use crate::flags::{Platform, RustTool};
use crate::libtorch::Libtorch;
use crate::source::LibtorchSource;
use crate::workspace::Workspace;
use crate::{cargo, compiler, tch};

/// Replaces this process with cargo, so that cargo receives signals and sets the exit status.
/// `text_args` is `args` converted to UTF-8.
pub fn exec_cargo(args: &[OsString], text_args: &[&str]) -> Result<Infallible> {
    let command_line = CommandLine::new(text_args);
    // Only rustup's proxy understands `+toolchain`.
    let has_toolchain_override = text_args.first().is_some_and(|arg| arg.starts_with('+'));
    let mut cargo =
        if has_toolchain_override { Command::new("cargo") } else { cargo::new_command() };
    if is_started_by_alias() {
        // Build scripts may track these variables, and would rerun after every plain cargo command.
        for (name, _) in env::vars_os() {
            let text = name.to_string_lossy();
            if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
                cargo.env_remove(&name);
            }
        }
    }
    let mut args = args.to_vec();
    if command_line.requirement() != Requirement::Nothing {
        configure_command(&mut cargo, &mut args, &command_line)?;
    }
    Err(cargo.args(args).exec()).context("cannot start cargo")
}

fn configure_command(
    cargo: &mut Command,
    args: &mut Vec<OsString>,
    command_line: &CommandLine,
) -> Result<()> {
    let config = Config::load(Some(&env::current_dir()?), &command_line.option_values("--config"))?;
    let source = LibtorchSource::from_config(&config)?;
    if command_line.requirement() == Requirement::Libtorch {
        let host = Platform::host()?;
        compiler::find(&config, &host)?;
        let libtorch = source.open_or_install()?;
        add_variables(cargo, &libtorch, &config)?;
        add_rpath(cargo, &libtorch, &config, &host, command_line)?;
    }
    let version = source.version()?;
    if command_line.command() == Some("install") {
        command_line.insert_options(args, tch::build_install_options(&version, command_line)?);
    // Outside a project, let cargo report the error.
    } else if let Ok(workspace) = Workspace::find(command_line)
        && let Some(manifest) = workspace.select_tch(&version, command_line)?
    {
        command_line.set_manifest(args, &manifest);
        const TARGET_DIR_VARIABLE: &str = "CARGO_BUILD_TARGET_DIR";
        if get_variable(TARGET_DIR_VARIABLE).is_none()
            && config.get_list(&["build", "target-dir"]).is_empty()
        {
            cargo.env(TARGET_DIR_VARIABLE, workspace.root.join("target"));
        }
    }
    Ok(())
}

fn add_variables(cargo: &mut Command, libtorch: &Libtorch, config: &Config) -> Result<()> {
    cargo.env("LIBTORCH", libtorch.directory());
    // The flags that `setup` recorded may be for another libtorch version.
    let is_recorded = config.is_recorded(tch::CXX_FLAGS);
    if is_recorded {
        cargo.env(tch::CXX_FLAGS, "");
    }
    for (name, value) in tch::prepare_build_variables(libtorch.version())? {
        let user_value =
            config.get_variable(name).filter(|_| name == tch::CXX_FLAGS && !is_recorded);
        cargo.env(name, user_value.into_iter().chain([value]).collect::<Vec<_>>().join(" "));
    }
    Ok(())
}

fn add_rpath(
    cargo: &mut Command,
    libtorch: &Libtorch,
    config: &Config,
    host: &Platform,
    command_line: &CommandLine,
) -> Result<()> {
    // `cargo install` reads the config of the installed package, not of the working directory.
    let config = if command_line.command() == Some("install") {
        let package =
            command_line.option_values("--path").pop().and_then(|path| fs::canonicalize(path).ok());
        &Config::load(package.as_deref(), &command_line.option_values("--config"))?
    } else {
        config
    };
    let mut targets = command_line.option_values("--target");
    let configured_targets = config.build_targets();
    if targets.is_empty() {
        targets.extend(configured_targets.iter().map(String::as_str));
    }
    // A cross-compilation target has separate flags and must not get the host's rpath.
    if targets.iter().all(|target| *target == host.triple || *target == "host-tuple") {
        for tool in RustTool::ALL {
            let mut flags = tool.flags_with_rpath(&libtorch.rpath_flag(), config, host);
            flags.retain(|flag| !libtorch.is_conflicting_rpath(flag));
            // Unlike `--config`, the environment also reaches clippy, nextest and other tools.
            cargo.env(tool.encoded_variable(), flags.join("\x1f"));
        }
    }
    Ok(())
}
