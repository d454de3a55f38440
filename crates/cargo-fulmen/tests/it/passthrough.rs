//! Commands that the tool forwards to cargo.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use crate::fake_libtorch::VERSION;
use crate::sandbox::{Sandbox, assert_contains, expect_success, send_signal};

#[test]
fn binaries_and_doctests_load_libtorch_through_rpath() {
    let sandbox = Sandbox::with_libtorch();
    expect_success(&mut sandbox.fulmen_command(&["build"]));
    assert_eq!(sandbox.run_built_program(), "42");
    let doctests = expect_success(
        sandbox.fulmen_command(&["test", "--doc"]).env("RUSTDOCFLAGS", "-Dwarnings"),
    );
    assert_contains(&doctests.stdout, &["1 passed"]);
    assert!(!sandbox.path("cache").exists());
}

#[test]
fn official_libtorch_is_accepted_by_relative_path() {
    let sandbox = Sandbox::with_libtorch();
    fs::remove_file(sandbox.path("site/torch/version.py")).unwrap();
    sandbox.write("site/torch/build-version", &format!("{VERSION}+cpu\n"));
    expect_success(sandbox.fulmen_command(&["build"]).env("LIBTORCH", "../site/torch/"));
    assert_eq!(sandbox.run_built_program(), "42");
}

#[test]
fn libtorch_is_read_from_cargo_env_table() {
    let sandbox = Sandbox::with_libtorch();
    let config = "[env]\nLIBTORCH = { value = 'site/torch', relative = true, force = true }";
    sandbox.write(".cargo/config.toml", config);
    expect_success(sandbox.fulmen_command(&["build"]).env("LIBTORCH", "/overridden"));
    assert_eq!(sandbox.run_built_program(), "42");
}

#[test]
fn exec_preserves_arguments_exit_status_and_signals() {
    let sandbox = Sandbox::with_libtorch();
    assert_eq!(
        expect_success(&mut sandbox.fulmen_command(&["run", "--", "--help"])).stdout,
        "--help\n"
    );
    assert_eq!(sandbox.fulmen_command(&["run", "-q", "exit"]).status().unwrap().code(), Some(7));

    let mut child =
        sandbox.fulmen_command(&["run", "-q", "wait"]).stdout(Stdio::piped()).spawn().unwrap();
    let process_id = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    send_signal("TERM", child.id().into());
    assert_eq!(child.wait().unwrap().signal(), Some(15));
    assert_eq!(process_id, child.id().to_string());
}

#[test]
fn install_uses_rustflags_of_installed_package() {
    let sandbox = Sandbox::with_libtorch();
    sandbox.write("app/.cargo/config.toml", "build.rustflags = ['--cfg=a']");
    sandbox.write("elsewhere/.cargo/config.toml", "build.rustflags = ['--cfg=b']");
    let mut install = sandbox.fulmen_command(&["install", "--debug", "--path", "../app"]);
    expect_success(install.current_dir(sandbox.path("elsewhere")));
    assert_eq!(
        expect_success(Command::new(sandbox.path("home/bin/app")).env_clear()).stdout,
        "42 a\n"
    );
}

#[test]
fn non_build_commands_do_not_download() {
    let sandbox = Sandbox::new();
    for args in [&["--color", "never", "tree"][..], &["clean"], &["build", "--help"], &["--list"]] {
        expect_success(&mut sandbox.fulmen_command(args));
    }
    assert_contains(
        &expect_success(&mut sandbox.fulmen_command(&["--help"])).stdout,
        &["setup", "LIBTORCH"],
    );
    assert!(!sandbox.path("cache").exists());
}

#[test]
fn user_rustflags_match_plain_cargo() {
    const CFG_A: &str = "build.rustflags = ['--cfg', 'a']";
    // The config in cargo's home, the project's config, a variable, and the expected output.
    let cases = [
        (CFG_A, "", ("RUSTFLAGS", "--cfg b"), "42 b"),
        (CFG_A, "", ("RUSTFLAGS", ""), "42"),
        (CFG_A, "", ("CARGO_ENCODED_RUSTFLAGS", "--cfg\x1fb"), "42 b"),
        (CFG_A, "", ("CARGO_BUILD_RUSTFLAGS", "--cfg b"), "42 a b"),
        (CFG_A, "build.rustflags = ['--cfg=b']", ("UNUSED", ""), "42 a b"),
        (CFG_A, "target.'cfg(unix)'.rustflags = '--cfg b'", ("UNUSED", ""), "42 b"),
        (CFG_A, "target.'cfg(windows)'.rustflags = '--cfg b'", ("UNUSED", ""), "42 a"),
        (CFG_A, "include = ['more.toml']", ("UNUSED", ""), "42 a b"),
        ("build.rustflags = '--cfg a'", "build.rustflags = '--cfg b'", ("UNUSED", ""), "42 b"),
    ];
    let sandbox = Sandbox::with_libtorch();
    sandbox.write("app/.cargo/more.toml", "[build]\nrustflags = ['--cfg=b']");
    for (home, project, (name, value), expected) in cases {
        sandbox.write("home/config.toml", home);
        sandbox.write("app/.cargo/config.toml", project);
        expect_success(sandbox.fulmen_command(&["build"]).env(name, value));
        assert_eq!(sandbox.run_built_program(), expected, "{home}; {project}; {name}");

        let mut plain = sandbox.cargo_command(&["run"]);
        plain.env("LIBTORCH", sandbox.path("site/torch")).env(name, value);
        plain.env("LD_LIBRARY_PATH", sandbox.path("site/torch/lib"));
        assert_eq!(expect_success(&mut plain).stdout.trim_end(), expected);
    }
}

#[test]
fn rustflags_from_config_option_are_preserved() {
    let sandbox = Sandbox::with_libtorch();
    sandbox.write("app/b.toml", "build.rustflags = ['--cfg=b']");
    let args = ["--config", "build.rustflags=['--cfg=a']", "build", "--config=b.toml"];
    expect_success(&mut sandbox.fulmen_command(&args));
    assert_eq!(sandbox.run_built_program(), "42 a b");
}

#[test]
fn rpath_to_other_libtorch_is_removed() {
    let sandbox = Sandbox::with_libtorch();
    sandbox.write("other/libtorch_cpu.so", "");
    let flag = format!("-Clink-arg=-Wl,-rpath,{}", sandbox.path("other").display());
    sandbox.write("home/config.toml", &format!("build.rustflags = ['{flag}']"));
    expect_success(&mut sandbox.fulmen_command(&["setup"]));
    expect_success(&mut sandbox.fulmen_command(&["build"]));
    assert_eq!(sandbox.run_built_program(), "42");
}
