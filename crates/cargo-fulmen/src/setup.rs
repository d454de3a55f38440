//! `setup`: writes libtorch into a project's cargo configuration.
//!
//! Host-specific paths are written to a file that git ignores. The project's configuration
//! only gains an optional `include`, which is safe to commit.

use std::fs;

use anyhow::{Context, Result, bail, ensure};
use toml_edit::{Array, DocumentMut, InlineTable, Item, Key, Value};

use crate::command_line::CommandLine;
use crate::config::{self, Config, SETUP_FILE};
use crate::console::print_status;
use crate::files::write_atomically;
use crate::flags::{Platform, RustTool};
use crate::libtorch::Libtorch;
use crate::source::LibtorchSource;
use crate::version::Version;
use crate::wheels::Flavor;
use crate::workspace::Workspace;
use crate::{compiler, tch};

/// Returns the flavor and the version that `args` request.
fn parse_args(args: &[&str]) -> Result<(Option<Flavor>, Option<Version>)> {
    let (mut flavor, mut version) = (None, None);
    let mut tokens = args.iter().flat_map(|arg| arg.splitn(2, '='));
    while let Some(token) = tokens.next() {
        match token {
            "--cpu" | "--cuda" => {
                ensure!(flavor.is_none(), "`setup` accepts only one of --cpu and --cuda");
                flavor = Some(if token == "--cpu" { Flavor::Cpu } else { Flavor::Cuda });
            }
            "--libtorch" => {
                version = Some(Version::parse_request(tokens.next().unwrap_or(""), token)?)
            }
            _ => bail!("`setup` expects --cpu, --cuda or --libtorch VERSION, got `{token}`"),
        }
    }
    Ok((flavor, version))
}

pub fn run(args: &[&str]) -> Result<()> {
    let (flavor, version) = parse_args(args)?;
    let workspace = Workspace::find(&CommandLine::default())?;
    let root = workspace.root.canonicalize()?;
    let config = Config::load(Some(&root), &[])?;
    let host = Platform::host()?;
    compiler::find(&config, &host)?;
    let source = match LibtorchSource::from_config(&config)? {
        LibtorchSource::Explicit(directory) if !args.is_empty() => bail!(
            "LIBTORCH is set to {}; unset it to download libtorch, or omit {}",
            directory.display(),
            args.join(" ")
        ),
        LibtorchSource::Cached(entry) => LibtorchSource::from_cache(Some(entry), flavor, version)?,
        LibtorchSource::Recorded(directory)
            if !args.is_empty() || Libtorch::open(&directory).is_err() =>
        {
            LibtorchSource::from_cache(None, flavor, version)?
        }
        source => source,
    };

    let config = config.without_setup();
    let settings = RustTool::ALL.map(|tool| tool.settings("", &config, &host)).concat();
    let keys: Vec<Vec<_>> =
        settings.iter().map(|(key, _)| key.iter().map(String::as_str).collect()).collect();
    let directory = root.join(".cargo");
    let project_file =
        config::resolve_config_file(directory.canonicalize().unwrap_or_else(|_| directory.clone()));
    let old_text =
        if project_file.exists() { fs::read_to_string(&project_file)? } else { String::new() };
    for key in &keys {
        if let Some(file) = config.files_with_string(key).iter().find(|f| **f != project_file) {
            bail!(
                "cargo cannot append to the string `{}` in {}; write it as an array of strings",
                key.join("."),
                file.display()
            );
        }
    }
    let new_text = add_include(&old_text, &keys)
        .with_context(|| format!("cannot edit {}", project_file.display()))?;

    let libtorch = source.open_or_install()?;
    let mirror_manifest = workspace.select_tch(libtorch.version(), &CommandLine::default())?;
    if new_text != old_text {
        write_atomically(&project_file, &new_text)?;
        print_status("Updated", project_file.display());
    }
    let setup_file = directory.join(SETUP_FILE);
    write_atomically(&setup_file.with_file_name(".gitignore"), "*\n")?;
    write_atomically(&setup_file, &format_setup_file(&libtorch, &config, &host)?)?;
    if mirror_manifest.is_some() {
        print_status("Ready", format_args!("`cargo x` now uses {}", libtorch.directory()));
        print_status(
            "Note",
            "plain cargo cannot use it: this checkout's Cargo.lock pins the newest tch",
        );
    } else {
        print_status(
            "Ready",
            format_args!("cargo and rust-analyzer now use {}", libtorch.directory()),
        );
    }
    if RustTool::ALL.iter().any(|tool| tool.environment_flags().is_some()) {
        print_status(
            "Note",
            "while RUSTFLAGS or RUSTDOCFLAGS is set, only `cargo fulmen` adds the rpath",
        );
    }
    Ok(())
}

fn format_setup_file(libtorch: &Libtorch, user_config: &Config, host: &Platform) -> Result<String> {
    let mut text = "# Written by `cargo fulmen setup` for this machine.\n".to_owned();
    let libtorch_variable = [("LIBTORCH", libtorch.directory().to_owned())];
    for (name, value) in
        libtorch_variable.into_iter().chain(tch::prepare_build_variables(libtorch.version())?)
    {
        // The user's entry may be a table, which cargo cannot merge with a string.
        if user_config.env_entry(name).is_none() {
            text += &format!("env.{name} = {}\n", Value::from(value));
        }
    }
    for tool in RustTool::ALL {
        for (key, flags) in tool.settings(&libtorch.rpath_flag(), user_config, host) {
            let parts: Vec<_> = key.iter().map(|part| Key::new(part).to_string()).collect();
            text += &format!("{} = {}\n", parts.join("."), Array::from_iter(flags));
        }
    }
    Ok(text)
}

/// Adds the setup file to the `include` list in `text`, and converts strings at `keys` to arrays.
fn add_include(text: &str, keys: &[Vec<&str>]) -> Result<String> {
    let mut document: DocumentMut = text.parse()?;
    let unedited = document.to_string();
    for key in keys {
        let item = key
            .iter()
            .try_fold(document.as_item_mut(), |item, part| item.as_table_like_mut()?.get_mut(part));
        if let Some(Item::Value(value)) = item
            && let Some(tokens) = value.as_str()
        {
            let mut array = Array::from_iter(tokens.split_whitespace());
            *array.decor_mut() = value.decor().clone();
            *value = array.into();
        }
    }
    let mut first_line = String::new();
    if !config::list_includes(&document).contains(&SETUP_FILE) {
        let entry = [("path", Value::from(SETUP_FILE)), ("optional", true.into())];
        let entry = InlineTable::from_iter(entry);
        match document.get_mut("include") {
            None => first_line = format!("include = [{entry}]\n"),
            Some(Item::Value(Value::Array(entries))) => entries.push(entry),
            Some(Item::ArrayOfTables(entries)) => entries.push(entry.into_table()),
            Some(_) => bail!("its `include` is not an array; put brackets around the value"),
        }
    }
    let edited = format!("{first_line}{document}");
    Ok(if edited == unedited {
        text.to_owned()
    } else if text.contains("\r\n") {
        edited.replace("\r\n", "\n").replace('\n', "\r\n")
    } else {
        edited
    })
}
