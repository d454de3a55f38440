//! A missing prerequisite or an invalid setting gives a one-line error with the cause and the fix.

use std::fs;
use std::process::Command;

use crate::sandbox::{Sandbox, assert_contains, expect_failure};

#[track_caller]
fn assert_error_line(command: &mut Command, fragments: &[&str]) {
    let error = expect_failure(command).stderr;
    assert_eq!(error.lines().count(), 1, "{error}");
    assert_contains(&error, fragments);
}

#[test]
fn invalid_libtorch_error_states_cause_and_fix() {
    let sandbox = Sandbox::with_libtorch();
    let fix = "set LIBTORCH to libtorch 2.11 to 2.16, or unset it";
    let assert_rejected = |directory: &str, cause: &str| {
        let mut build = sandbox.fulmen_command(&["build"]);
        assert_error_line(build.env("LIBTORCH", sandbox.path(directory)), &[cause, fix]);
    };
    assert_rejected("absent", "absent is not a directory");
    assert_rejected("app", "lib/libtorch_cpu.so is missing");
    assert_rejected("site", "site/torch is;");
    assert_rejected("site/torch/lib", "site/torch is;");
    fs::rename(sandbox.path("site"), sandbox.path("a,b")).unwrap();
    assert_rejected("a,b/torch", "is not a valid rpath");
    sandbox.write("a,b/torch/version.py", "__version__ = \"2.9.1+cpu\"");
    assert_rejected("a,b/torch", "unsupported libtorch 2.9.1+cpu");
    fs::remove_file(sandbox.path("a,b/torch/version.py")).unwrap();
    assert_rejected("a,b/torch", "cannot read the version");
}

#[test]
fn missing_or_old_compiler_is_reported_before_download() {
    let sandbox = Sandbox::new();
    let mut build = sandbox.fulmen_command(&["build"]);
    assert_error_line(
        build.env("CXX", "absent++"),
        &["cannot run the C++ compiler `absent++`", "apt install g++"],
    );
    let old = sandbox.write_script("old++", r#"exec c++ "$@" -std=c++17"#);
    assert_error_line(build.env("CXX", old), &["requires C++20", "too old", "apt install g++"]);
    assert!(!sandbox.path("cache").exists());
}

#[test]
fn missing_or_old_python_or_pip_is_reported() {
    let sandbox = Sandbox::new();
    let mut build = sandbox.fulmen_command(&["build"]);
    assert_error_line(build.env("PYTHON", "absent"), &["cannot run `absent`", "install Python"]);
    let cases = [
        ("echo Python 2.7.18 >&2", ["Python 2.7.18, too old", "install Python 3.6"]),
        (r#"exec python3 -S "$@""#, ["requires pip", "ensurepip"]),
        (
            r#"[ "$1" = -m ] && echo pip 18.1 from here || echo Python 3.6.15"#,
            ["pip 18.1 is too old", "install --upgrade pip"],
        ),
    ];
    for (body, fragments) in cases {
        assert_error_line(build.env("PYTHON", sandbox.write_script("python", body)), &fragments);
    }
}

#[test]
fn invalid_settings_are_rejected() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "");
    let assert_build_fails = |name: &str, value: &str, fragments: &[&str]| {
        assert_error_line(sandbox.fulmen_command(&["build"]).env(name, value), fragments);
    };
    assert_build_fails("FULMEN_CUDA", "yes", &["1 or 0"]);
    assert_build_fails(
        "FULMEN_CACHE_DIR",
        "../file/cache",
        &["cannot write", "set FULMEN_CACHE_DIR"],
    );
    assert_build_fails("XDG_CACHE_HOME", "/a:b", &["is not a valid rpath", "set FULMEN_CACHE_DIR"]);
    assert_build_fails("LIBTORCH_USE_PYTORCH", "1", &["unset it"]);
    assert_error_line(
        &mut sandbox.fulmen_command(&["setup", "--cpu", "--cuda"]),
        &["only one of --cpu and --cuda"],
    );
    assert_error_line(
        sandbox.fulmen_command(&["setup", "--cpu"]).env("LIBTORCH", "/a"),
        &["omit --cpu"],
    );
    assert_error_line(
        sandbox.fulmen_command(&["setup"]).current_dir(sandbox.path("")),
        &["a cargo project"],
    );
}

#[test]
fn doctor_lists_every_problem() {
    let sandbox = Sandbox::with_libtorch();
    sandbox.write("other/libtorch_cpu.so", "");
    let mut doctor = sandbox.fulmen_command(&["doctor"]);
    let report =
        expect_failure(doctor.env("CXX", "absent++").env("LD_LIBRARY_PATH", sandbox.path("other")));
    assert_contains(
        &report.stdout,
        &["cannot run the C++ compiler `absent++`", "from LD_LIBRARY_PATH"],
    );
    assert_contains(&report.stderr, &["compiler, libraries"]);
}
