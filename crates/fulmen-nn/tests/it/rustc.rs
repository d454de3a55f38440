//! Compiles invalid code with rustc against the already built library. A separate cargo project
//! would recompile tch's C++.

use std::io::Write;
use std::process::{Command, Stdio};

/// Asserts that `source`, which uses `library`, gives exactly one short error that contains `fix`.
#[track_caller]
pub fn assert_compile_error(library: &str, source: &str, fix: &str) {
    let deps = std::env::current_exe().unwrap().parent().unwrap().to_owned();
    let files = std::fs::read_dir(&deps).unwrap().map(Result::unwrap);
    let libraries = files.filter(|file| {
        let name = file.file_name().into_string().unwrap();
        name.starts_with(&format!("lib{library}-")) && name.ends_with(".rlib")
    });
    let newest = libraries.max_by_key(|file| file.metadata().unwrap().modified().unwrap()).unwrap();
    let out = tempfile::tempdir().unwrap();
    // The macros read the manifest to resolve the library's path.
    let manifest = format!("[dependencies]\n{} = \"*\"", library.replace('_', "-"));
    std::fs::write(out.path().join("Cargo.toml"), manifest).unwrap();
    let mut rustc = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()))
        .args(["-", "--edition=2024", "--crate-type=lib", "--emit=metadata", "-Awarnings"])
        .arg(format!("--out-dir={}", out.path().display()))
        .arg(format!("-Ldependency={}", deps.display()))
        .arg(format!("--extern={library}={}", newest.path().display()))
        .env("CARGO_MANIFEST_DIR", out.path())
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    write!(rustc.stdin.take().unwrap(), "{source}").unwrap();
    let errors = String::from_utf8(rustc.wait_with_output().unwrap().stderr).unwrap();
    let is_short = errors.lines().count() <= 30 && errors.contains("due to 1 previous error");
    assert!(errors.contains(fix) && is_short, "{source}\n{errors}");
}
