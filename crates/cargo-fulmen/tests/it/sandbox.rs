//! A user's project, cache and cargo home in a temporary directory.

use std::env;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::fake_libtorch;

pub fn get_tool_path() -> PathBuf {
    env::var_os("CARGO_BIN_EXE_cargo-fulmen").unwrap().into()
}

/// Finds libtorch as tch's build script does, and logs each run.
const BUILD_SCRIPT: &str = r#"
use std::io::Write;
fn main() {
    println!("cargo:rerun-if-env-changed=LIBTORCH");
    println!("cargo:rerun-if-env-changed=CARGO_PKG_NAME");
    println!("cargo:rustc-link-search=native={}/lib", std::env::var("LIBTORCH").unwrap());
    println!("cargo:rustc-link-lib=torch_cpu");
    println!("cargo:rustc-link-lib=torch");
    let log = std::fs::File::options().create(true).append(true).open("../builds");
    writeln!(log.unwrap(), "built").unwrap();
}"#;

const LIBRARY: &str = r#"
//! ```
//! assert_eq!(app::answer(), 42);
//! ```
unsafe extern "C" { pub safe fn answer() -> i32; }
"#;

/// Prints the fake libtorch's `answer()` and the active `--cfg` flags. An argument selects a mode.
const PROGRAM: &str = r#"
#![allow(unexpected_cfgs)]
fn main() {
    match std::env::args().nth(1).as_deref() {
        Some("exit") => std::process::exit(7),
        Some("wait") => { println!("{}", std::process::id()); std::thread::park() }
        Some(other) => println!("{other}"),
        None => {
            let (a, b) = (if cfg!(a) { " a" } else { "" }, if cfg!(b) { " b" } else { "" });
            println!("{}{a}{b}", app::answer());
        }
    }
}"#;

pub struct Sandbox {
    root: TempDir,
    libtorch: Option<PathBuf>,
}

impl Sandbox {
    /// Creates a sandbox with no libtorch and no wheels.
    pub fn new() -> Self {
        let root = tempfile::Builder::new().prefix("with a spacé").tempdir().unwrap();
        let sandbox = Self { root, libtorch: None };
        sandbox.write("app/Cargo.toml", "[package]\nname = 'app'\nedition = '2024'\n");
        sandbox.write("app/build.rs", BUILD_SCRIPT);
        sandbox.write("app/src/lib.rs", LIBRARY);
        sandbox.write("app/src/main.rs", PROGRAM);
        sandbox
    }

    pub fn with_wheels() -> Self {
        let sandbox = Self::new();
        fake_libtorch::write_wheels(&sandbox.path("wheels"));
        sandbox
    }

    /// Creates a sandbox whose `LIBTORCH` is a pip-style installation in `site/torch`.
    pub fn with_libtorch() -> Self {
        let sandbox = Self::new();
        Self {
            libtorch: Some(fake_libtorch::write_site_packages(&sandbox.path("site"))),
            ..sandbox
        }
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.root.path().join(path)
    }

    pub fn write(&self, path: &str, text: &str) {
        write_file(&self.path(path), text);
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap()
    }

    pub fn write_script(&self, path: &str, body: &str) -> PathBuf {
        // A subprocess writes it, to avoid ETXTBSY if another test forks while the file is open.
        let write_command = r##"printf '#!/bin/sh\n%s\n' "$1" > "$0""##;
        expect_success(
            Command::new("sh").args(["-c", write_command]).arg(self.path(path)).arg(body),
        );
        fs::set_permissions(self.path(path), fs::Permissions::from_mode(0o755)).unwrap();
        self.path(path)
    }

    /// Returns the sorted entry names of the directory at `path`.
    pub fn list_directory(&self, path: impl AsRef<Path>) -> Vec<String> {
        let entries = fs::read_dir(self.root.path().join(path)).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// The number of runs of the build script, which simulates tch's C++ build.
    pub fn count_builds(&self) -> usize {
        self.read("builds").lines().count()
    }

    /// Plain cargo in the project, isolated from this process's environment.
    pub fn cargo_command(&self, args: &[&str]) -> Command {
        let directories =
            [get_tool_path(), env!("CARGO").into()].map(|file| file.with_file_name(""));
        let inherited_path = env::var_os("PATH").unwrap();
        let path =
            env::join_paths(directories.into_iter().chain(env::split_paths(&inherited_path)));
        let inherited_variables = env::vars_os().filter(|(name, _)| {
            ["HOME", "RUSTUP_HOME", "RUSTUP_TOOLCHAIN"].iter().any(|allowed| name == allowed)
        });
        let wheels = self.path("wheels").display().to_string().replace(' ', "%20");
        let mut cargo_command = Command::new(env!("CARGO"));
        cargo_command
            .args(args)
            .current_dir(self.path("app"))
            .env_clear()
            .envs(inherited_variables);
        cargo_command
            .env("PATH", path.unwrap())
            .env("LC_ALL", "C.UTF-8")
            .env("CARGO_HOME", self.path("home"))
            .env("XDG_CACHE_HOME", self.path("cache"))
            .env("FULMEN_CUDA", "0")
            .env("PIP_CONFIG_FILE", "/dev/null")
            .env("PIP_NO_INDEX", "1")
            .env("PIP_FIND_LINKS", format!("file://{wheels}"));
        cargo_command
    }

    /// `cargo fulmen` in the project.
    pub fn fulmen_command(&self, args: &[&str]) -> Command {
        let mut cargo_command = self.cargo_command(&["fulmen"]);
        cargo_command
            .args(args)
            .envs(self.libtorch.iter().map(|directory| ("LIBTORCH", directory)));
        cargo_command
    }

    /// Runs the built program with an empty environment and returns its stdout.
    pub fn run_built_program(&self) -> String {
        let program = self.path("app/target/debug/app");
        expect_success(Command::new(program).env_clear()).stdout.trim_end().to_owned()
    }
}

pub fn write_file(file: &Path, text: &str) {
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(file, text).unwrap();
}

pub struct CapturedOutput {
    pub stdout: String,
    pub stderr: String,
}

#[track_caller]
fn expect_exit_code(code: i32, command: &mut Command) -> CapturedOutput {
    let output = command.output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert_eq!(output.status.code(), Some(code), "{command:?}\n{stdout}\n{stderr}");
    CapturedOutput { stdout, stderr }
}

#[track_caller]
pub fn expect_success(command: &mut Command) -> CapturedOutput {
    expect_exit_code(0, command)
}

#[track_caller]
pub fn expect_failure(command: &mut Command) -> CapturedOutput {
    expect_exit_code(1, command)
}

#[track_caller]
pub fn assert_contains(text: &str, fragments: &[&str]) {
    for fragment in fragments {
        assert!(text.contains(fragment), "no `{fragment}` in:\n{text}");
    }
}

/// Sends a signal to a process, or with a negative `id` to a group.
pub fn send_signal(name: &str, id: i64) {
    expect_success(Command::new("bash").arg("-c").arg(format!("kill -s {name} -- {id}")));
}
