//! Fetches wheels with the user's pip, so that its mirror, proxy and certificate settings apply.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, anyhow, bail, ensure};

use crate::environment::get_variable;

/// The Python version that wheels are selected for. Their Python code never runs, so the
/// local Python may be older or newer.
const WHEEL_PYTHON_VERSION: &str = "3.11";
const MIN_PYTHON_VERSION: (u32, u32) = (3, 6);
/// Older versions may not recognize the wheel tags `cp311` and `manylinux_2_28`.
const MIN_PIP_VERSION: (u32, u32) = (21, 0);

/// A pip of at least `MIN_PIP_VERSION`.
pub struct Pip {
    python: OsString,
    /// The versions of pip and Python, formatted for display.
    pub description: String,
}

impl Pip {
    pub fn find() -> Result<Self> {
        let python = get_variable("PYTHON").unwrap_or_else(|| "python3".into());
        let name = python.display();
        // The second word of `Python 3.11.7` or `pip 23.2.1 from ...`. Python 2 uses stderr.
        let query_version = |args: &[&str]| {
            let output = Command::new(&python).args(args).output().ok()?;
            let text = [output.stdout, output.stderr].concat();
            let version = String::from_utf8_lossy(&text).split_whitespace().nth(1)?.to_owned();
            let mut numbers = version.split('.').map(|number| number.parse::<u32>().ok());
            let numbers = (numbers.next()??, numbers.next()??);
            output.status.success().then_some((numbers, version))
        };
        let (major, minor) = MIN_PYTHON_VERSION;
        let install_hint = format!("install Python {major}.{minor} or newer, or set PYTHON");
        let Some((numbers, python_version)) = query_version(&["--version"]) else {
            bail!("cannot run `{name}` to download libtorch; {install_hint}");
        };
        ensure!(
            numbers >= MIN_PYTHON_VERSION,
            "`{name}` is Python {python_version}, too old to download libtorch; {install_hint}"
        );
        let (numbers, pip_version) =
            query_version(&["-m", "pip", "--version"]).ok_or_else(|| {
                anyhow!(
                    "downloading libtorch requires pip, which `{name}` lacks; install it with \
                     `{name} -m ensurepip`, or on Debian and Ubuntu with `apt install python3-pip`"
                )
            })?;
        ensure!(
            numbers >= MIN_PIP_VERSION,
            "pip {pip_version} is too old to download libtorch; run \
             `{name} -m pip install --upgrade pip`"
        );
        Ok(Self { description: format!("pip {pip_version} on Python {python_version}"), python })
    }

    /// Unpacks wheels into `target`, and writes temporary files only to `temp_directory`.
    pub fn install_wheels(
        &self,
        requirements: &[String],
        with_dependencies: bool,
        target: &Path,
        temp_directory: &Path,
        lock: &File,
    ) -> Result<()> {
        let status = Command::new(&self.python)
            .args(["-m", "pip", "install", "--only-binary=:all:", "--implementation=cp"])
            .args(["--python-version", WHEEL_PYTHON_VERSION])
            .arg(format!("--abi=cp{}", WHEEL_PYTHON_VERSION.replace('.', "")))
            // Some pip versions check `Requires-Python` locally despite `--python-version`.
            .arg("--ignore-requires-python")
            .args(["--no-user", "--no-compile", "--no-cache-dir", "--no-input"])
            .args(["--no-warn-conflicts", "--disable-pip-version-check"])
            .args((!with_dependencies).then_some("--no-deps"))
            .arg("--target")
            .arg(target)
            .args(requirements)
            .env("TMPDIR", temp_directory)
            // Both checks protect the interpreter's packages, which `--target` does not touch.
            .env("PIP_REQUIRE_VIRTUALENV", "0")
            .env("PIP_ROOT_USER_ACTION", "ignore")
            // pip inherits the lock, so an orphaned pip blocks other installations until it exits.
            .stdin(lock.try_clone()?)
            .stdout(io::stderr())
            .status()
            .context("cannot start pip")?;
        ensure!(
            status.success(),
            "pip could not install {}; fix the error above (the wheels require glibc 2.28 or \
             macOS 14), or set LIBTORCH to an existing libtorch",
            requirements.join(" ")
        );
        Ok(())
    }
}
