//! `setup`, and plain cargo after it.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use crate::sandbox::{Sandbox, assert_contains, expect_failure, expect_success, get_tool_path};

const INCLUDE: &str = r#"{ path = "fulmen/libtorch.toml", optional = true }"#;

#[test]
fn plain_cargo_shares_build_cache_after_setup() {
    let sandbox = Sandbox::with_libtorch();
    expect_success(&mut sandbox.fulmen_command(&["build"]));
    assert_contains(
        &expect_success(&mut sandbox.fulmen_command(&["doctor"])).stdout,
        &["not configured"],
    );
    expect_success(sandbox.fulmen_command(&["setup"]).current_dir(sandbox.path("app/src")));

    assert_contains(
        &expect_success(&mut sandbox.cargo_command(&["test", "--doc"])).stdout,
        &["1 passed"],
    );
    expect_success(sandbox.fulmen_command(&["build"]).env_remove("LIBTORCH"));
    expect_success(&mut sandbox.cargo_command(&["build"]));
    assert_eq!(sandbox.run_built_program(), "42");
    assert_eq!(sandbox.count_builds(), 1);
    assert_contains(
        &expect_success(&mut sandbox.cargo_command(&["fulmen", "doctor"])).stdout,
        &["configured, including"],
    );
}

#[test]
fn alias_shares_build_cache_and_keeps_worktree_clean() {
    let sandbox = Sandbox::with_wheels();
    sandbox.write("app/.cargo/config.toml", include_str!("../../../../.cargo/config.toml"));
    sandbox.write("app/.gitignore", "target\nCargo.lock\n");
    // A member named `cargo-fulmen` execs the built tool, so the alias does not recompile it.
    sandbox.write("app/tool/Cargo.toml", "[package]\nname = 'cargo-fulmen'\nedition = '2024'");
    let wrapper_source = format!(
        "use std::os::unix::process::CommandExt; fn main() {{
            let _ = std::process::Command::new({:?}).args(std::env::args().skip(1)).exec();
        }}",
        get_tool_path()
    );
    sandbox.write("app/tool/src/main.rs", &wrapper_source);
    let manifest = sandbox.read("app/Cargo.toml") + "[workspace]\nmembers = ['tool']";
    sandbox.write("app/Cargo.toml", &manifest);
    let git = |args: &[&str]| {
        let mut git = Command::new("git");
        git.env_remove("GIT_DIR").env_remove("GIT_INDEX_FILE").env_remove("GIT_WORK_TREE");
        expect_success(git.args(args).current_dir(sandbox.path("app"))).stdout
    };
    git(&["init"]);
    git(&["add", "."]);
    let before = git(&["status", "--short"]);

    assert_eq!(expect_success(&mut sandbox.cargo_command(&["x", "run"])).stdout, "42\n");
    expect_success(&mut sandbox.cargo_command(&["x", "setup"]));
    expect_success(&mut sandbox.cargo_command(&["build"]));
    expect_success(sandbox.cargo_command(&["x", "build"]).current_dir(sandbox.path("app/src")));
    assert_eq!(sandbox.count_builds(), 1);
    assert_eq!(git(&["status", "--short"]), before);

    // The alias exports the recorded directory as LIBTORCH, which must not count as user-set.
    assert_contains(
        &expect_success(&mut sandbox.cargo_command(&["x", "setup", "--cuda"])).stderr,
        &["-cuda/"],
    );
    assert_contains(
        &expect_success(&mut sandbox.cargo_command(&["x", "setup"])).stderr,
        &["-cuda/"],
    );
}

#[test]
fn setup_preserves_user_rustflags() {
    let host = expect_success(Command::new("rustc").args(["--print", "host-tuple"])).stdout;
    let target = format!("[target.{}]\n", host.trim());
    let configs = [
        "[build]\nrustflags = ['--cfg=a']".to_owned(),
        "[build]\nrustflags = '--cfg a'\nrustdocflags = '--cfg a'".to_owned(),
        "[target.'cfg(target_os = \"linux\")']\nrustflags = ['--cfg=a']".to_owned(),
        format!("{target}rustflags = '--cfg a'\nrustdocflags = ['--cfg=a']"),
    ];
    for config in configs {
        let sandbox = Sandbox::with_libtorch();
        sandbox.write("app/.cargo/config.toml", &config);
        expect_success(&mut sandbox.fulmen_command(&["build"]));
        expect_success(&mut sandbox.fulmen_command(&["setup"]));
        expect_success(&mut sandbox.cargo_command(&["test", "--doc"]));
        expect_success(&mut sandbox.cargo_command(&["build"]));
        assert_eq!(
            (sandbox.run_built_program().as_str(), sandbox.count_builds()),
            ("42 a", 1),
            "{config}"
        );
    }
}

#[test]
fn setup_adds_include_once_and_preserves_formatting() {
    let rest = "# Mine.\n[alias]\nb   =  'build' # short\n";
    let cases = [
        (rest.to_owned(), format!("include = [{INCLUDE}]\n{rest}")),
        (
            format!("\u{feff}{rest}").replace('\n', "\r\n"),
            format!("include = [{INCLUDE}]\n{rest}").replace('\n', "\r\n"),
        ),
        (
            format!("include = ['a.toml'] # too\n{rest}"),
            format!("include = ['a.toml', {INCLUDE}] # too\n{rest}"),
        ),
        (
            "[[include]]\npath = 'a.toml'\n".to_owned(),
            "[[include]]\npath = 'a.toml'\n\n\
             [[include]]\npath = \"fulmen/libtorch.toml\"\noptional = true\n"
                .to_owned(),
        ),
    ];
    let sandbox = Sandbox::with_libtorch();
    sandbox.write("app/.cargo/a.toml", "");
    symlink("../../linked.toml", sandbox.path("app/.cargo/config.toml")).unwrap();
    for (before, after) in cases {
        sandbox.write("linked.toml", &before);
        for _ in 0..2 {
            expect_success(&mut sandbox.fulmen_command(&["setup"]));
            assert_eq!(sandbox.read("linked.toml"), after);
        }
    }
    assert_eq!(sandbox.list_directory("app/.cargo"), ["a.toml", "config.toml", "fulmen"]);
}

#[test]
fn setup_rejects_unmergeable_flags_without_writing() {
    let sandbox = Sandbox::with_libtorch();
    sandbox.write("home/config.toml", "build.rustflags = '--cfg a'");
    let error = expect_failure(&mut sandbox.fulmen_command(&["setup"])).stderr;
    assert_contains(&error, &["build.rustflags", "home/config.toml", "as an array"]);
    assert!(!sandbox.path("app/.cargo").exists());
}

#[test]
fn recorded_libtorch_is_overridden_by_variable_and_replaced_if_missing() {
    let sandbox = Sandbox::with_libtorch();
    expect_success(&mut sandbox.fulmen_command(&["setup"]));
    fs::rename(sandbox.path("site"), sandbox.path("moved")).unwrap();
    let error = expect_failure(&mut sandbox.cargo_command(&["fulmen", "build"])).stderr;
    assert_contains(&error, &["site/torch is not a directory", "`cargo fulmen setup` again"]);

    expect_success(sandbox.fulmen_command(&["build"]).env("LIBTORCH", sandbox.path("moved/torch")));
    assert_eq!(sandbox.run_built_program(), "42");

    crate::fake_libtorch::write_wheels(&sandbox.path("wheels"));
    expect_success(&mut sandbox.cargo_command(&["fulmen", "setup"]));
    assert_contains(&sandbox.read("app/.cargo/fulmen/libtorch.toml"), &["cache/fulmen"]);
}

#[test]
fn cross_build_after_setup_has_user_flags_and_no_rpath() {
    const BUILD: &str = "build.rustflags = ['--cfg=a']\n";
    let cases = [
        (String::new(), [false, false]),
        (BUILD.to_owned(), [true, false]),
        (format!("{BUILD}target.wasm32-unknown-unknown.rustflags = ['--cfg=b']"), [false, true]),
        (format!("{BUILD}target.'cfg(not(windows))'.rustflags = ['--cfg=b']"), [false, true]),
    ];
    let sandbox = Sandbox::with_libtorch();
    fs::remove_file(sandbox.path("app/build.rs")).unwrap();
    for (config, expected) in cases {
        sandbox.write("app/.cargo/config.toml", &config);
        expect_success(&mut sandbox.fulmen_command(&["setup"]));
        // Cargo shows the command whether or not the target is installed.
        let mut check =
            sandbox.cargo_command(&["check", "-v", "--lib", "--target=wasm32-unknown-unknown"]);
        let log = String::from_utf8(check.output().unwrap().stderr).unwrap();
        assert!(log.contains("Running") && !log.contains("-rpath"), "{log}");
        assert_eq!(["--cfg=a", "--cfg=b"].map(|flag| log.contains(flag)), expected, "{log}");
    }
}
