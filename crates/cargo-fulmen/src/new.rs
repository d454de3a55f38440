//! `new`: creates a project from the template.

use std::env;
use std::fs;
use std::path::{self, Path};

use anyhow::{Context, Result, bail, ensure};
use toml_edit::{DocumentMut, InlineTable};

use crate::console::print_status;
use crate::files;

/// The first two are stored under other names so that cargo and git do not interpret them.
const FILES: [(&str, &str); 9] = [
    ("Cargo.toml", include_str!("../template/Cargo.toml.in")),
    (".gitignore", include_str!("../template/gitignore")),
    ("README.md", include_str!("../template/README.md")),
    ("config.yaml", include_str!("../template/config.yaml")),
    ("rustfmt.toml", include_str!("../template/rustfmt.toml")),
    ("src/data.rs", include_str!("../template/src/data.rs")),
    ("src/main.rs", include_str!("../template/src/main.rs")),
    ("src/model.rs", include_str!("../template/src/model.rs")),
    ("src/tests.rs", include_str!("../template/src/tests.rs")),
];

/// The project's dependencies, and the names that cargo rejects for a binary.
const RESERVED_NAMES: &str = "fulmen schemars serde tch build deps examples incremental";

const USAGE: &str = "usage: `cargo fulmen new DIRECTORY [--git URL | --path CHECKOUT]`";

pub fn run(args: &[&str]) -> Result<()> {
    let (mut directory, mut source) = (None, None);
    let mut remaining_args = args.iter().copied();
    while let Some(arg) = remaining_args.next() {
        let (option, inline_value) = arg.split_once('=').map_or((arg, None), |(o, v)| (o, Some(v)));
        match option {
            "--git" | "--path" if source.is_none() => {
                let value = inline_value
                    .or_else(|| remaining_args.next())
                    .filter(|value| !value.is_empty());
                let value = value.with_context(|| format!("{option} requires a value; {USAGE}"))?;
                source = Some(match option {
                    "--git" => InlineTable::from_iter([("git", value)]),
                    _ => create_path_dependency(Path::new(value))?,
                });
            }
            _ if directory.is_none() && !arg.starts_with('-') => directory = Some(arg),
            _ => bail!("unexpected argument `{arg}`; {USAGE}"),
        }
    }
    let directory = directory.with_context(|| format!("missing argument DIRECTORY; {USAGE}"))?;
    let name = parse_package_name(Path::new(directory))?;
    let source = source.or_else(detect_default_dependency).context(
        "cannot determine the source of the fulmen dependency; pass --git URL or --path CHECKOUT",
    )?;
    let is_empty_or_absent = !Path::new(directory).exists()
        || fs::read_dir(directory).is_ok_and(|mut entries| entries.next().is_none());
    ensure!(is_empty_or_absent, "{directory} already exists; choose another name");

    for (file, text) in FILES {
        let text = text.replace("{{name}}", &name).replace("{{fulmen}}", &source.to_string());
        files::write_atomically(&Path::new(directory).join(file), &text)?;
    }
    print_status("Created", format_args!("{directory}, with fulmen = {source}"));
    print_status("Next", "in that directory, run `cargo fulmen run -- fit --config config.yaml`");
    Ok(())
}

fn parse_package_name(directory: &Path) -> Result<String> {
    let directory = path::absolute(directory)?;
    let name = directory.file_name().unwrap_or_default().to_string_lossy();
    ensure!(
        name.starts_with(|first: char| first.is_ascii_alphabetic())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '_'),
        "invalid package name `{name}`; use an ASCII letter, then letters, digits, `-` or `_`"
    );
    ensure!(
        !RESERVED_NAMES.split(' ').any(|reserved| reserved == name),
        "the name `{name}` is reserved by cargo or used by a dependency; choose another"
    );
    Ok(name.into_owned())
}

/// `directory` is the root of a fulmen checkout, or its `crates/fulmen`.
fn create_path_dependency(directory: &Path) -> Result<InlineTable> {
    let resolve_fulmen_package = |directory: &Path| {
        let manifest: DocumentMut =
            fs::read_to_string(directory.join("Cargo.toml")).ok()?.parse().ok()?;
        (manifest.get("package")?.get("name")?.as_str()? == "fulmen").then_some(())?;
        Some(directory.canonicalize().ok()?.to_str()?.to_owned())
    };
    let library = resolve_fulmen_package(&directory.join("crates/fulmen"))
        .or_else(|| resolve_fulmen_package(directory));
    let library = library
        .with_context(|| format!("`--path {}` is not a checkout of fulmen", directory.display()))?;
    Ok(InlineTable::from_iter([("path", library)]))
}

/// The commit that `cargo install --git` recorded for this tool, or else its source checkout.
fn detect_default_dependency() -> Option<InlineTable> {
    let manifest_directory = Path::new(env!("CARGO_MANIFEST_DIR"));
    find_installed_git_dependency()
        .or_else(|| create_path_dependency(&manifest_directory.with_file_name("fulmen")).ok())
}

fn find_installed_git_dependency() -> Option<InlineTable> {
    // Its keys look like `cargo-fulmen 0.1.0 (git+URL?branch=main#COMMIT)`.
    let install_metadata = env::current_exe().ok()?.parent()?.with_file_name(".crates.toml");
    let install_metadata: DocumentMut = fs::read_to_string(install_metadata).ok()?.parse().ok()?;
    let key_prefix = concat!(env!("CARGO_PKG_NAME"), " ", env!("CARGO_PKG_VERSION"), " (git+");
    let source = install_metadata
        .get("v1")?
        .as_table()?
        .iter()
        .find_map(|(key, _)| key.strip_prefix(key_prefix))?;
    let (url, commit) = source.strip_suffix(')')?.rsplit_once('#')?;
    Some(InlineTable::from_iter([("git", url.split('?').next()?), ("rev", commit)]))
}
