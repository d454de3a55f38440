//! `cargo fulmen`: installs libtorch and runs cargo against it.

#[cfg(not(unix))]
compile_error!("cargo-fulmen runs on Linux and macOS; on Windows, use WSL");

mod cache;
mod cargo;
mod command_line;
mod compiler;
mod completions;
mod config;
mod console;
mod doctor;
mod environment;
mod files;
mod flags;
mod gpu;
mod libtorch;
mod new;
mod passthrough;
mod pip;
mod setup;
mod source;
mod tch;
mod version;
mod wheels;
mod workspace;

use std::env;
use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, bail};

use crate::console::print_line;

const BUILT_IN_COMMANDS: [&str; 4] = ["new", "setup", "doctor", "completions"];

const HELP: &str = "\
Installs libtorch and runs cargo against it.

Usage: cargo fulmen <command> [arguments]
       cargo x <command> [arguments]       (in a checkout of fulmen)

Commands:
  build, run, test, install, ...   Any cargo command, with its usual arguments
  new DIRECTORY [--git URL | --path CHECKOUT]
                                   Create a project that depends on fulmen from that source
                                   [default: the source that this tool was built from]
  setup [--cpu | --cuda] [--libtorch VERSION]
                                   Configure this project for plain cargo and rust-analyzer
  doctor                           Check the compiler, libtorch, the GPU and this project
  completions bash | zsh | fish    Print the shell completion script

Options:
  -h, --help      Print help
  -V, --version   Print the version and the supported libtorch versions

Environment:
  LIBTORCH           A libtorch directory, or pip's torch directory, to use instead of a download
  FULMEN_LIBTORCH_VERSION
                     The version to download, such as 2.13 [default: the newest]
  FULMEN_CUDA        1 or 0: download the CUDA libraries or not [default: 1 with an NVIDIA driver]
  FULMEN_CACHE_DIR   The download cache [default: $XDG_CACHE_HOME/fulmen or ~/.cache/fulmen]
  PYTHON             The Python interpreter that runs pip [default: python3]
  CXX                The C++20 compiler [default: c++]";

fn main() -> ExitCode {
    let mut args: Vec<OsString> = env::args_os().skip(1).collect();
    // Cargo passes the name of an external subcommand as its first argument.
    if args.first().is_some_and(|first| first == "fulmen") {
        args.remove(0);
    }
    match run(&args) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(args: &[OsString]) -> Result<()> {
    let text_args: Vec<_> = args.iter().map(|arg| arg.to_string_lossy()).collect();
    let text_args: Vec<&str> = text_args.iter().map(AsRef::as_ref).collect();
    match text_args[..] {
        [] | ["-h" | "--help" | "help"] => print_line(HELP),
        [command, "-h" | "--help"] | ["help", command] if BUILT_IN_COMMANDS.contains(&command) => {
            print_line(HELP)
        }
        ["-V" | "--version"] => print_line(format_args!(
            "cargo-fulmen {} (libtorch {})",
            env!("CARGO_PKG_VERSION"),
            version::SUPPORTED
        )),
        ["new", ..] => new::run(&text_args[1..]),
        ["completions", ..] => completions::run(&text_args[1..]),
        ["setup", ..] => setup::run(&text_args[1..]),
        ["doctor"] => doctor::run(),
        ["doctor", extra, ..] => bail!("`doctor` takes no arguments, got `{extra}`"),
        _ => match passthrough::exec_cargo(args, &text_args)? {},
    }
}
