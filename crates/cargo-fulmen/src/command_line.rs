//! Parses and edits cargo's command line.

use std::ffi::OsString;
use std::path::Path;

/// Commands that show or fetch dependencies, which requires the matching tch but no libtorch.
const RESOLVE_COMMANDS: &str = "fetch metadata pkgid tree vendor";
/// Other commands that compile nothing.
const NON_BUILD_COMMANDS: &str = "add clean fmt generate-lockfile help info init locate-project \
    login logout owner remove rm search uninstall update version yank";

/// Global options whose value is a separate argument.
const OPTIONS_WITH_VALUE: [&str; 5] = ["--config", "--color", "--explain", "-C", "-Z"];

/// What must be set up before a cargo command runs.
#[derive(PartialEq)]
pub enum Requirement {
    Nothing,
    Tch,
    Libtorch,
}

/// The arguments before any `--`, which cargo itself parses.
#[derive(Default)]
pub struct CommandLine<'a>(&'a [&'a str]);

impl<'a> CommandLine<'a> {
    pub fn new(args: &'a [&'a str]) -> Self {
        Self(args.split(|arg| *arg == "--").next().unwrap_or_default())
    }

    fn command_index(&self) -> Option<usize> {
        let mut args = self.0.iter().enumerate();
        while let Some((index, arg)) = args.next() {
            if OPTIONS_WITH_VALUE.contains(arg) {
                args.next();
            } else if !arg.starts_with(['-', '+']) {
                return Some(index);
            }
        }
        None
    }

    pub fn command(&self) -> Option<&'a str> {
        Some(self.0[self.command_index()?])
    }

    pub fn requirement(&self) -> Requirement {
        let is_command_in = |names: &str| names.split(' ').any(|name| Some(name) == self.command());
        if self.command().is_none()
            || self.has_any_flag(&["-h", "--help"])
            || is_command_in(NON_BUILD_COMMANDS)
        {
            Requirement::Nothing
        } else if is_command_in(RESOLVE_COMMANDS) {
            Requirement::Tch
        } else {
            Requirement::Libtorch
        }
    }

    pub fn is_locked(&self) -> bool {
        self.has_any_flag(&["--locked", "--frozen"])
    }

    fn has_any_flag(&self, flags: &[&str]) -> bool {
        self.0.iter().any(|arg| flags.contains(arg))
    }

    /// Every value of `option`, written as `option value` or `option=value`.
    pub fn option_values(&self, option: &str) -> Vec<&'a str> {
        let value = |(index, arg): (usize, &&'a str)| match arg.strip_prefix(option)? {
            "" => self.0.get(index + 1).copied(),
            rest => rest.strip_prefix('='),
        };
        self.0.iter().enumerate().filter_map(value).collect()
    }

    /// The options that select package sources, to forward to internal cargo invocations.
    pub fn source_options(&self) -> Vec<String> {
        let configs =
            self.option_values("--config").into_iter().map(|value| format!("--config={value}"));
        configs
            .chain(self.has_any_flag(&["--offline", "--frozen"]).then(|| "--offline".into()))
            .collect()
    }

    /// Inserts `options` after the subcommand in `args`, the unparsed form of this command line.
    pub fn insert_options(&self, args: &mut Vec<OsString>, options: Vec<OsString>) {
        // nextest accepts cargo's options only after its nested subcommand.
        let offset = if self.command() == Some("nextest") { 2 } else { 1 };
        let index = self.command_index().map_or(0, |index| index + offset).min(self.0.len());
        args.splice(index..index, options);
    }

    /// Sets `--manifest-path` to `manifest` in `args`, replacing any existing value.
    pub fn set_manifest(&self, args: &mut Vec<OsString>, manifest: &Path) {
        let mut option = OsString::from("--manifest-path=");
        option.push(manifest);
        match self.0.iter().position(|arg| arg.split('=').next() == Some("--manifest-path")) {
            Some(index) => {
                let arg_count = if self.0[index].contains('=') { 1 } else { 2 };
                args.splice(index..(index + arg_count).min(self.0.len()), [option]);
            }
            None => self.insert_options(args, vec![option]),
        }
    }
}
