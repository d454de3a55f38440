//! `new`. The tests of `fulmen-zoo` compile and run the template's source.

use std::fs;
use std::path::Path;

use crate::sandbox::{Sandbox, assert_contains, expect_failure, expect_success, get_tool_path};

#[test]
fn new_project_is_separate_workspace_with_path_dependency() {
    let sandbox = Sandbox::new();
    sandbox.write("app/Cargo.toml", "[workspace]");
    expect_success(&mut sandbox.fulmen_command(&["new", "my-model"]));
    let files = [".gitignore", "Cargo.toml", "README.md", "config.yaml", "rustfmt.toml", "src"];
    assert_eq!(sandbox.list_directory("app/my-model"), files);
    let template = Path::new(env!("CARGO_MANIFEST_DIR")).join("template");
    assert_eq!(
        sandbox.list_directory("app/my-model/src"),
        sandbox.list_directory(template.join("src"))
    );

    let mut metadata = sandbox.cargo_command(&["metadata", "--no-deps", "--format-version=1"]);
    let metadata = expect_success(metadata.current_dir(sandbox.path("app/my-model"))).stdout;
    let library = template.join("../../fulmen").canonicalize().unwrap();
    assert_contains(&metadata, &[r#""name":"my-model""#, &format!(r#""path":{library:?}"#)]);
}

#[test]
fn dependency_source_is_option_or_installed_commit() {
    let sandbox = Sandbox::new();
    sandbox.write("checkout/crates/fulmen/Cargo.toml", "package.name = 'fulmen'");
    expect_success(&mut sandbox.fulmen_command(&["new", "--path", "../checkout", "a"]));
    assert_contains(&sandbox.read("app/a/Cargo.toml"), &["spacé", "/checkout/crates/fulmen\" }"]);
    expect_success(&mut sandbox.fulmen_command(&["new", "b", "--git=file:///srv/b"]));
    assert_contains(&sandbox.read("app/b/Cargo.toml"), &[r#"fulmen = { git = "file:///srv/b" }"#]);

    let version = env!("CARGO_PKG_VERSION");
    let key = format!("cargo-fulmen {version} (git+file:///srv/c?branch=main#1f3)");
    sandbox.write("home/.crates.toml", &format!("v1.'{key}' = ['cargo-fulmen']"));
    fs::create_dir(sandbox.path("home/bin")).unwrap();
    expect_success(
        std::process::Command::new("cp").arg(get_tool_path()).arg(sandbox.path("home/bin")),
    );
    expect_success(&mut sandbox.fulmen_command(&["new", "c"]));
    assert_contains(&sandbox.read("app/c/Cargo.toml"), &[r#"git = "file:///srv/c", rev = "1f3""#]);
}

#[test]
fn invalid_name_or_source_is_rejected_without_writing() {
    let sandbox = Sandbox::new();
    let before = sandbox.list_directory("app");
    let cases: [(&[&str], &str); 7] = [
        (&[], "missing argument DIRECTORY"),
        (&["src"], "already exists"),
        (&["my model"], "invalid package name"),
        (&["fulmen"], "is reserved"),
        (&["a", "--git"], "requires a value"),
        (&["a", "--path", "."], "not a checkout"),
        (&["a", "--git", "b", "--path", "c"], "unexpected argument `--path`"),
    ];
    for (args, cause) in cases {
        assert_contains(
            &expect_failure(sandbox.fulmen_command(&["new"]).args(args)).stderr,
            &[cause],
        );
    }
    assert_eq!(sandbox.list_directory("app"), before);
}
