//! Pins the matching release of tch in a workspace's lock file, or in a copy of it.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use toml_edit::{DocumentMut, Table};

use crate::command_line::CommandLine;
use crate::console::print_status;
use crate::version::{Version, minor};
use crate::{cargo, files};

/// The workspace that a command operates on.
pub struct Workspace {
    pub root: PathBuf,
    /// The manifest that cargo starts from, which may be a member's.
    manifest: PathBuf,
}

impl Workspace {
    pub fn find(command_line: &CommandLine) -> Result<Self> {
        let locate = |options: &[&str]| {
            let mut cargo = cargo::new_command();
            cargo.args(["locate-project", "--message-format", "plain"]).args(options);
            cargo.args(
                command_line
                    .option_values("--manifest-path")
                    .iter()
                    .flat_map(|v| ["--manifest-path", v]),
            );
            let text = cargo::capture_stdout(&mut cargo)
                .context("this command must run inside a cargo project")?;
            anyhow::Ok(PathBuf::from(text.trim_end()))
        };
        let mut root = locate(&["--workspace"])?;
        root.pop();
        Ok(Self { root, manifest: locate(&[])? })
    }

    pub fn lock_file(&self) -> LockFile {
        LockFile::read(&self.root)
    }

    /// Makes cargo use the tch for `libtorch`, and returns the manifest to pass to cargo if it
    /// differs from the workspace's.
    pub fn select_tch(
        &self,
        libtorch: &Version,
        command_line: &CommandLine,
    ) -> Result<Option<PathBuf>> {
        let is_locked = command_line.is_locked();
        if self.lock_file().tch().is_none() && !is_locked {
            // The lock file may be older than the dependency on fulmen.
            run_cargo_update(&self.root, &["--workspace"], command_line)?;
        }
        let lock_file = self.lock_file();
        let Some(locked) = lock_file.find_mismatched_tch(libtorch) else { return Ok(None) };
        if lock_file.is_fulmen_checkout() {
            let mirror = self.update_mirror(&lock_file, libtorch, command_line)?;
            return Ok(Some(mirror.join(self.manifest.strip_prefix(&self.root)?)));
        }
        let tch = libtorch.tch();
        ensure!(
            !is_locked,
            "libtorch {libtorch} requires tch {tch}, but Cargo.lock has {locked} and --locked or \
             --frozen is set; run `cargo fulmen setup`, or use the libtorch that matches Cargo.lock"
        );
        set_tch(&self.root, libtorch, command_line)?;
        let file = self.root.join("Cargo.lock");
        let change = format!("tch {locked} -> {tch}, for libtorch {libtorch}");
        print_status("Updated", format_args!("{}: {change}", file.display()));
        Ok(None)
    }

    /// Maintains a directory of symlinks to the workspace with a separate lock file. Stable cargo
    /// has no other way to use a second lock file.
    fn update_mirror(
        &self,
        lock_file: &LockFile,
        libtorch: &Version,
        command_line: &CommandLine,
    ) -> Result<PathBuf> {
        let mirror = self.root.join(format!("target/tch-{}", minor(libtorch.tch())));
        let write_error = || format!("cannot write to {}", mirror.display());
        let _lock = files::lock_directory(&mirror, "command").with_context(write_error)?;
        for entry in fs::read_dir(&self.root)? {
            let name = entry?.file_name();
            let is_excluded = ["target", "Cargo.lock", ".git", ".cargo"].iter().any(|n| name == *n);
            if !is_excluded && fs::symlink_metadata(mirror.join(&name)).is_err() {
                symlink(self.root.join(&name), mirror.join(&name)).with_context(write_error)?;
            }
        }
        // Written last, so that the next command repeats an interrupted update.
        let origin = mirror.join("Cargo.lock.origin");
        let is_current = fs::read_to_string(&origin).is_ok_and(|text| text == lock_file.text);
        if !is_current || LockFile::read(&mirror).tch() != Some(libtorch.tch()) {
            files::write_atomically(&mirror.join("Cargo.lock"), &lock_file.text)?;
            set_tch(&mirror, libtorch, command_line)?;
            files::write_atomically(&origin, &lock_file.text)?;
        }
        Ok(mirror)
    }
}

fn set_tch(root: &Path, libtorch: &Version, command_line: &CommandLine) -> Result<()> {
    let tch = libtorch.tch();
    run_cargo_update(root, &["tch", "--precise", tch], command_line).map_err(|error| {
        anyhow!(
            "libtorch {libtorch} requires tch {tch}, which cargo cannot select. If your project \
             depends on tch itself, use `fulmen::tch` instead, or allow that version. \
              Cargo's error: {error}"
        )
    })
}

fn run_cargo_update(root: &Path, args: &[&str], command_line: &CommandLine) -> Result<()> {
    let mut cargo = cargo::new_command();
    cargo.arg("update").args(args).args(command_line.source_options());
    cargo::capture_stdout(cargo.arg("--manifest-path").arg(root.join("Cargo.toml"))).map(drop)
}

/// A `Cargo.lock`. A missing or corrupt file is treated as empty and left for cargo to handle.
pub struct LockFile {
    text: String,
    document: DocumentMut,
}

impl LockFile {
    fn read(root: &Path) -> Self {
        let text = fs::read_to_string(root.join("Cargo.lock")).unwrap_or_default();
        Self { document: text.parse().unwrap_or_default(), text }
    }

    fn package(&self, name: &str) -> Option<&Table> {
        let mut packages = self.document.get("package")?.as_array_of_tables()?.iter();
        packages.find(|package| package.get("name").and_then(|item| item.as_str()) == Some(name))
    }

    /// The version of tch, unless the user overrides it with a git or path source.
    fn tch(&self) -> Option<&str> {
        let package = self.package("tch")?;
        let source = package.get("source")?.as_str()?;
        package.get("version")?.as_str().filter(|_| !source.starts_with("git+"))
    }

    /// The version of tch, if it is not the one for `libtorch`.
    pub fn find_mismatched_tch(&self, libtorch: &Version) -> Option<&str> {
        self.tch().filter(|locked| minor(locked) != minor(libtorch.tch()))
    }

    /// Whether this is the committed lock file of the fulmen repository, which must not change.
    pub fn is_fulmen_checkout(&self) -> bool {
        self.package(env!("CARGO_PKG_NAME")).is_some_and(|tool| !tool.contains_key("source"))
    }
}
