//! Selection of the tch release for each libtorch version, from a local registry.

use std::fs;
use std::process::Command;

use crate::fake_libtorch;
use crate::sandbox::{Sandbox, assert_contains, expect_failure, expect_success};

/// Reports its version and the build variables that were set.
const FAKE_TCH_SOURCE: &str = r#"pub fn describe() -> String {
    let is_set = |value: Option<&str>| value.is_some_and(|value| !value.is_empty());
    let bypass = if is_set(option_env!("LIBTORCH_BYPASS_VERSION_CHECK")) { " bypass" } else { "" };
    let flags = if is_set(option_env!("HOST_CXXFLAGS")) { " flags" } else { "" };
    format!("{}{bypass}{flags}", env!("CARGO_PKG_VERSION"))
}"#;

fn publish_crate(sandbox: &Sandbox, name: &str, version: &str, index: &str) -> String {
    let stem = format!("{name}-{version}");
    let (dependency, entry) = match name {
        "tch" => (
            format!("dependencies.torch-sys = '{version}'"),
            format!(
                r#""deps":[{{"name":"torch-sys","req":"^{version}","features":[],
                "optional":false,"default_features":true}}]"#
            ),
        ),
        _ => ("package.links = 'tch'".to_owned(), r#""deps":[],"links":"tch""#.to_owned()),
    };
    let manifest = format!("package.name = '{name}'\npackage.version = '{version}'\n{dependency}");
    sandbox.write(&format!("{stem}/Cargo.toml"), &manifest);
    sandbox.write(&format!("{stem}/src/lib.rs"), FAKE_TCH_SOURCE);
    if name != "tch" {
        sandbox.write(&format!("{stem}/build.rs"), "fn main() {}");
    }
    let file = sandbox.path(&format!("registry/{stem}.crate"));
    expect_success(
        Command::new("tar").arg("-czf").arg(&file).arg(&stem).current_dir(sandbox.path("")),
    );
    let checksum = expect_success(Command::new("sha256sum").arg(&file)).stdout;
    let (checksum, entry) = (&checksum[..64], entry.replace('\n', ""));
    let line =
        format!(r#""name":"{name}","vers":"{version}","cksum":"{checksum}","features":{{}}"#);
    format!("{index}{{{line},{entry}}}\n")
}

/// A project with the same requirements on tch as fulmen has.
fn create_project() -> Sandbox {
    let sandbox = Sandbox::with_libtorch();
    fs::create_dir(sandbox.path("registry")).unwrap();
    for (name, file) in [("tch", "3/t/tch"), ("torch-sys", "to/rc/torch-sys")] {
        let versions = ["0.23.0", "0.24.0", "0.26.0", "0.27.0", "0.28.0", "0.29.0"].iter();
        let index =
            versions.fold(String::new(), |index, v| publish_crate(&sandbox, name, v, &index));
        sandbox.write(&format!("registry/index/{file}"), &index);
    }
    let source =
        "source.crates-io.replace-with = 'local'\nsource.local.local-registry = 'registry'";
    sandbox.write("home/config.toml", source);
    let requirements: Vec<_> = (include_str!("../../../../Cargo.toml").lines())
        .filter(|line| line.starts_with("tch =") || line.starts_with("torch-sys ="))
        .collect();
    let manifest = sandbox.read("app/Cargo.toml") + "[dependencies]\n" + &requirements.join("\n");
    sandbox.write("app/Cargo.toml", &manifest);
    sandbox.write("app/src/main.rs", r#"fn main() { println!("{}", tch::describe()) }"#);
    sandbox
}

fn set_libtorch_version(sandbox: &Sandbox, version: &str) {
    sandbox.write("site/torch/version.py", &format!("__version__ = '{version}'"));
}

#[test]
fn lock_file_tracks_libtorch_version_unless_locked() {
    let sandbox = create_project();
    let cases = [
        ("2.11.0+cu128", "0.24.0"),
        ("2.13.0", "0.26.0"),
        ("2.12.0a0+git1f3", "0.24.0"),
        ("2.16.1", "0.28.0"),
        ("2.14.1", "0.26.0"),
        ("2.15.0", "0.27.0"),
    ];
    for (libtorch, tch) in cases {
        set_libtorch_version(&sandbox, libtorch);
        let tree = expect_success(&mut sandbox.fulmen_command(&["tree"]));
        assert_contains(&tree.stdout, &[&format!("tch v{tch}"), &format!("torch-sys v{tch}")]);
        assert_contains(&tree.stderr, &["Updated", "Cargo.lock", &format!("-> {tch}")]);
    }
    assert_eq!(expect_success(&mut sandbox.fulmen_command(&["tree", "--locked"])).stderr, "");

    set_libtorch_version(&sandbox, "2.11.0");
    let error = expect_failure(&mut sandbox.fulmen_command(&["build", "--locked"])).stderr;
    assert_contains(&error, &["requires tch 0.24.0, but Cargo.lock has 0.27.0"]);
    assert_contains(
        &expect_success(&mut sandbox.fulmen_command(&["doctor"])).stdout,
        &["would use tch 0.27"],
    );
    sandbox.write("app/Cargo.toml", "package.name = 'app'\ndependencies.tch = '0.27'");
    assert_contains(
        &expect_failure(&mut sandbox.fulmen_command(&["tree"])).stderr,
        &["use `fulmen::tch`"],
    );
}

#[test]
fn plain_cargo_builds_against_libtorch_without_matching_tch() {
    let sandbox = create_project();
    set_libtorch_version(&sandbox, "2.14.1");
    assert_contains(
        &expect_failure(&mut sandbox.fulmen_command(&["setup"])).stderr,
        &["must not contain whitespace"],
    );
    let cache = tempfile::tempdir().unwrap();
    expect_success(sandbox.fulmen_command(&["setup"]).env("FULMEN_CACHE_DIR", cache.path()));
    assert_eq!(
        expect_success(&mut sandbox.cargo_command(&["run"])).stdout,
        "0.26.0 bypass flags\n"
    );
    assert!(cache.path().join("removed_in_2_14.h").is_file());

    // That header would shadow functions that 2.13 still has.
    set_libtorch_version(&sandbox, "2.13.0");
    assert!(!expect_success(&mut sandbox.fulmen_command(&["run"])).stdout.contains("flags"));
}

#[test]
fn repository_lock_file_is_never_written() {
    let sandbox = create_project();
    sandbox.write("app/tool/Cargo.toml", "package.name = 'cargo-fulmen'");
    sandbox.write("app/tool/src/lib.rs", "");
    let manifest = sandbox.read("app/Cargo.toml") + "\n[workspace]\nmembers = ['tool']\n";
    sandbox.write("app/Cargo.toml", &manifest);
    expect_success(&mut sandbox.fulmen_command(&["tree"]));
    let read_mtime = || fs::metadata(sandbox.path("app/Cargo.lock")).unwrap().modified().unwrap();
    let before = read_mtime();

    set_libtorch_version(&sandbox, "2.11.0");
    expect_success(&mut sandbox.fulmen_command(&["run", "--locked", "argument"]));
    assert_eq!(sandbox.run_built_program(), "0.24.0");
    let member =
        expect_success(sandbox.fulmen_command(&["tree"]).current_dir(sandbox.path("app/tool")))
            .stdout;
    assert!(member.starts_with("cargo-fulmen"), "{member}");
    // Simulate a kill between copying the lock file and updating it.
    sandbox.write("app/target/tch-0.24/Cargo.lock", &sandbox.read("app/Cargo.lock"));
    let mut outside = sandbox.fulmen_command(&["tree", "--manifest-path", "app/Cargo.toml"]);
    assert_contains(
        &expect_success(outside.current_dir(sandbox.path(""))).stdout,
        &["tch v0.24.0"],
    );
    assert_contains(
        &expect_success(&mut sandbox.fulmen_command(&["setup"])).stderr,
        &["plain cargo cannot"],
    );
    assert_eq!(read_mtime(), before);
}

#[test]
fn install_selects_tch_without_changing_lock_file() {
    let sandbox = create_project();
    expect_success(&mut sandbox.fulmen_command(&["tree"]));
    let lock_file = sandbox.read("app/Cargo.lock");
    set_libtorch_version(&sandbox, "2.11.0");
    let mut install = sandbox.fulmen_command(&["install", "--debug", "--path", "."]);
    expect_success(&mut install);
    assert_eq!(expect_success(&mut Command::new(sandbox.path("home/bin/app"))).stdout, "0.24.0\n");
    assert_contains(&expect_failure(install.arg("--locked")).stderr, &["omit --locked"]);
    assert_eq!(sandbox.read("app/Cargo.lock"), lock_file);
}

#[test]
fn requested_version_is_downloaded_and_persisted() {
    let sandbox = create_project();
    fake_libtorch::write_wheels_for_version("2.12.1", &sandbox.path("wheels"));
    let fulmen_command = |args: &[&str]| sandbox.cargo_command(&[&["fulmen"], args].concat());
    let tree =
        expect_success(fulmen_command(&["tree"]).env("FULMEN_LIBTORCH_VERSION", "2.15")).stdout;
    assert_contains(&tree, &["tch v0.27.0"]);

    expect_success(&mut fulmen_command(&["setup", "--libtorch", "2.12"]));
    assert_contains(
        &expect_success(&mut fulmen_command(&["setup", "--cpu"])).stderr,
        &["libtorch-2.12.1-"],
    );
    assert_eq!(expect_success(&mut sandbox.cargo_command(&["run"])).stdout, "0.24.0 bypass\n");

    for version in ["--libtorch=2.10", "--libtorch=2.1", "--libtorch=2.12./..", "--libtorch"] {
        assert_contains(
            &expect_failure(&mut fulmen_command(&["setup", version])).stderr,
            &["from 2.11 to 2.16"],
        );
    }
    let conflict_error =
        expect_failure(sandbox.fulmen_command(&["tree"]).env("FULMEN_LIBTORCH_VERSION", "2.15"))
            .stderr;
    assert_contains(&conflict_error, &["contains libtorch 2.16.0", "requests 2.15.0"]);
}
