//! `completions`: prints the shell completion script for `cargo fulmen`.

use anyhow::{Result, bail};

use crate::console::print_line;
use crate::version;

/// The built-in commands and the most common cargo commands.
const COMMANDS: &str =
    "new setup doctor completions bench build check clippy doc install run test tree";

pub fn run(args: &[&str]) -> Result<()> {
    let script = match args {
        ["bash"] => include_str!("../completions/cargo-fulmen.bash"),
        ["zsh"] => include_str!("../completions/cargo-fulmen.zsh"),
        ["fish"] => include_str!("../completions/cargo-fulmen.fish"),
        _ => bail!("`completions` expects bash, zsh or fish, got `{}`", args.join(" ")),
    };
    let versions = version::list_minor_versions().join(" ");
    print_line(
        script.replace("{{commands}}", COMMANDS).replace("{{versions}}", &versions).trim_end(),
    )
}
