//! Reads cargo's configuration files in cargo's order. `cargo config` is unstable.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use toml_edit::{DocumentMut, Item};

use crate::environment;

/// The file that `setup` writes, relative to the project's `.cargo` directory.
pub const SETUP_FILE: &str = "fulmen/libtorch.toml";

/// One configuration file, or one `--config` argument.
#[derive(Clone)]
struct Layer {
    file: Option<PathBuf>,
    document: DocumentMut,
}

impl Layer {
    fn get(&self, key: &[&str]) -> Option<&Item> {
        key.iter().try_fold(self.document.as_item(), |item, part| item.get(part))
    }

    fn is_from_setup(&self) -> bool {
        self.file.as_ref().is_some_and(|file| file.ends_with(SETUP_FILE))
    }
}

/// A value of the `[env]` table.
pub struct EnvEntry {
    value: String,
    /// Whether it overrides the process's environment.
    force: bool,
    from_setup: bool,
}

/// Cargo's configuration, with layers in order of increasing precedence.
pub struct Config(Vec<Layer>);

impl Config {
    /// Loads the configuration that applies in `directory`, with the `--config` `overrides`.
    pub fn load(directory: Option<&Path>, overrides: &[&str]) -> Result<Self> {
        let parents = directory.into_iter().flat_map(Path::ancestors);
        let mut directories: Vec<_> = parents.map(|parent| parent.join(".cargo")).collect();
        let home = environment::get_variable("CARGO_HOME").map(PathBuf::from);
        directories.extend(home.or_else(|| Some(env::home_dir()?.join(".cargo"))));

        let mut files = Vec::new();
        for file in directories
            .iter()
            .filter_map(|directory| directory.canonicalize().ok())
            .map(resolve_config_file)
        {
            if file.exists() && !files.contains(&file) {
                files.push(file);
            }
        }
        let mut config = Self(Vec::new());
        for file in files.iter().rev() {
            config.add_file(file, &[])?;
        }
        for text in overrides {
            if Path::new(text).is_file() {
                config.add_file(&std::path::absolute(text)?, &[])?;
            } else {
                let parse_error = || format!("`--config {text}` is neither a file nor KEY=VALUE");
                config
                    .0
                    .push(Layer { file: None, document: text.parse().with_context(parse_error)? });
            }
        }
        Ok(config)
    }

    fn add_file(&mut self, file: &Path, include_stack: &[PathBuf]) -> Result<()> {
        let read_error = || format!("cannot read {}", file.display());
        let canonical_path = file.canonicalize().with_context(read_error)?;
        ensure!(!include_stack.contains(&canonical_path), "{} includes itself", file.display());
        let text = fs::read_to_string(file).with_context(read_error)?;
        let document: DocumentMut = text.parse().with_context(read_error)?;
        let include_stack = [include_stack, &[canonical_path]].concat();
        // Cargo itself reports a missing include that is not optional.
        for included in list_includes(&document).into_iter().map(|path| file.with_file_name(path)) {
            if included.exists() {
                self.add_file(&included, &include_stack)?;
            }
        }
        self.0.push(Layer { file: Some(file.to_owned()), document });
        Ok(())
    }

    /// Returns the configuration without the layer that `setup` wrote.
    pub fn without_setup(&self) -> Self {
        Self(self.0.iter().filter(|layer| !layer.is_from_setup()).cloned().collect())
    }

    /// Returns the list at `key`. Arrays are concatenated; a string overrides lower layers.
    pub fn get_list(&self, key: &[&str]) -> Vec<String> {
        let mut values = Vec::new();
        for item in self.0.iter().filter_map(|layer| layer.get(key)) {
            if let Some(text) = item.as_str() {
                values = text.split_whitespace().map(String::from).collect();
            }
            let array = item.as_array().into_iter().flatten();
            values.extend(array.filter_map(|value| value.as_str().map(String::from)));
        }
        values
    }

    /// The files in which `key` is a string, which cargo cannot merge with an array.
    pub fn files_with_string(&self, key: &[&str]) -> Vec<&Path> {
        let layers = self.0.iter().filter(|layer| layer.get(key).is_some_and(Item::is_str));
        layers.filter_map(|layer| layer.file.as_deref()).collect()
    }

    /// The names of the `[target.*]` tables, sorted as cargo applies them.
    pub fn target_tables(&self) -> Vec<&str> {
        let tables = self.0.iter().filter_map(|layer| layer.get(&["target"])?.as_table_like());
        let mut names: Vec<_> =
            tables.flat_map(|table| table.iter()).map(|(name, _)| name).collect();
        names.sort_unstable();
        names.dedup();
        names
    }

    /// The targets that cargo builds for when there is no `--target` option.
    pub fn build_targets(&self) -> Vec<String> {
        match env::var("CARGO_BUILD_TARGET") {
            Ok(target) => vec![target],
            Err(_) => self.get_list(&["build", "target"]),
        }
    }

    /// Returns the `[env]` entry for the variable `name`.
    pub fn env_entry(&self, name: &str) -> Option<EnvEntry> {
        let (layer, item) =
            self.0.iter().rev().find_map(|layer| Some((layer, layer.get(&["env", name])?)))?;
        let is_enabled = |option| item.get(option).and_then(Item::as_bool).unwrap_or(false);
        let mut value = item.get("value").unwrap_or(item).as_str()?.to_owned();
        if is_enabled("relative")
            && let Some(root) = layer.file.as_ref().and_then(|file| file.ancestors().nth(2))
        {
            value = root.join(value).to_string_lossy().into_owned();
        }
        Some(EnvEntry { value, force: is_enabled("force"), from_setup: layer.is_from_setup() })
    }

    /// Whether the variable `name` was set by `setup` rather than by the user.
    pub fn is_recorded(&self, name: &str) -> bool {
        let entry = self.env_entry(name).filter(|entry| entry.from_setup);
        entry.is_some_and(|entry| Some(entry.value) == self.get_variable(name))
            && (environment::get_variable(name).is_none() || environment::is_started_by_alias())
    }

    /// The value of the variable `name` that a build script will see.
    pub fn get_variable(&self, name: &str) -> Option<String> {
        let inherited =
            environment::get_variable(name).map(|value| value.to_string_lossy().into_owned());
        match self.env_entry(name) {
            Some(entry) if entry.force || inherited.is_none() => Some(entry.value),
            _ => inherited,
        }
    }
}

/// The configuration file of a `.cargo` directory. Cargo prefers the legacy name `config`.
pub fn resolve_config_file(directory: PathBuf) -> PathBuf {
    let legacy_file = directory.join("config");
    if legacy_file.is_file() { legacy_file } else { directory.join("config.toml") }
}

/// The paths that a file's `include` key lists.
pub fn list_includes(document: &DocumentMut) -> Vec<&str> {
    let entries = (0..).map_while(|index| document.get("include")?.get(index));
    entries.filter_map(|entry| entry.get("path").unwrap_or(entry).as_str()).collect()
}
