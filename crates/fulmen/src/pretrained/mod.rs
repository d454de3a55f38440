//! Published models: their weights, configs and tokenizers, from disk or from the Hugging Face Hub.
//!
//! ```no_run
//! use fulmen::nn::weights::Rules;
//! use fulmen::pretrained::Pretrained;
//!
//! # fn load(model: &dyn fulmen::nn::Module) -> fulmen::Result<()> {
//! let source = Pretrained::new("timm/resnet18.a1_in1k")?;
//! let report = source.load_into(model, &Rules::new().keep("fc"))?;
//! # Ok(()) }
//! ```

mod export;
#[cfg(feature = "hub")]
mod hub;
#[cfg(feature = "tokenizers")]
mod tokenizer;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use anyhow::{Context as _, bail, ensure};
use schemars::JsonSchema;
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize};

pub use export::Export;
#[cfg(feature = "tokenizers")]
pub use tokenizer::Tokenizer;

use crate::absolute_path::AbsolutePath;
use crate::nn::Module;
use crate::nn::weights::{LoadReport, Rules};
use crate::{Result, Tensor, console};

const WEIGHTS_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";

fn read_weights(path: &Path) -> Result<BTreeMap<String, Tensor>> {
    Ok(crate::Checkpoint::read_any_weights(path)?.weights)
}

/// A file, a directory, or a model name on the Hugging Face Hub, such as `distilbert/distilgpt2` or
/// `distilbert/distilgpt2@revision`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[schemars(description = "")]
pub struct Pretrained(String);

impl Pretrained {
    /// Interprets `source` as a path if it exists or is not a valid Hub name. Nothing is read yet.
    pub fn new(source: impl AsRef<Path>) -> Result<Self> {
        let source = source.as_ref();
        let to_string = |path: &Path| {
            path.to_str().map(str::to_owned).with_context(|| format!("{path:?} is not valid UTF-8"))
        };
        let name = to_string(source)?;
        let is_hub_name = !source.exists() && parse_hub_name(&name).is_some();
        Ok(Self(if is_hub_name { name } else { to_string(&AbsolutePath::new(source)?)? }))
    }

    /// The path of one of the model's files, downloaded if necessary, or `None` if it has no such
    /// file. If the source is a file, its siblings are searched.
    pub fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        self.find_first_file(&[name])
    }

    /// Parses one of the model's JSON files, such as `config.json`.
    pub fn json<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        read_json(&self.require_file(name)?)
    }

    /// All tensors of a safetensors file, of its shards, or of a fulmen checkpoint.
    pub fn weights(&self) -> Result<BTreeMap<String, Tensor>> {
        #[derive(Deserialize)]
        struct ShardIndex {
            weight_map: BTreeMap<String, String>,
        }

        let path = match self.as_file() {
            Some(path) => path.to_owned(),
            None => self
                .find_first_file(&[WEIGHTS_FILE, INDEX_FILE])?
                .with_context(|| format!("{self} has no {WEIGHTS_FILE}. {PICKLE_MESSAGE}"))?,
        };
        match path.extension().and_then(|extension| extension.to_str()) {
            Some("json") => {}
            Some("ckpt" | "pt" | "pth" | "bin") => {
                return read_weights(&path).context(PICKLE_MESSAGE);
            }
            _ => return read_weights(&path),
        }
        let index = read_json::<ShardIndex>(&path)?.weight_map;
        let mut weights = BTreeMap::new();
        for shard in BTreeSet::from_iter(index.values()) {
            for (name, tensor) in read_weights(&self.require_file(shard)?)? {
                ensure!(
                    weights.insert(name.clone(), tensor).is_none(),
                    "two shards of {self} contain `{name}`"
                );
            }
        }
        match index.iter().find(|(name, _)| !weights.contains_key(*name)) {
            Some((name, shard)) => {
                bail!("the index of {self} maps `{name}` to {shard}, which does not contain it")
            }
            None => Ok(weights),
        }
    }

    /// Loads the [`weights`](Self::weights) with these rules, and prints the report on standard error.
    pub fn load_into(&self, module: &dyn Module, rules: &Rules) -> Result<LoadReport> {
        self.load_weights_into(module, rules, &self.weights()?)
    }

    /// Like [`load_into`](Self::load_into), for weights that the caller has read and perhaps modified.
    pub fn load_weights_into(
        &self,
        module: &dyn Module,
        rules: &Rules,
        weights: &BTreeMap<String, Tensor>,
    ) -> Result<LoadReport> {
        let report =
            rules.load(module, weights).with_context(|| format!("could not load {self}"))?;
        console::print_line(&format!("From {self}: {report}."));
        Ok(report)
    }

    fn as_file(&self) -> Option<&Path> {
        Some(Path::new(&self.0)).filter(|path| path.is_absolute() && path.is_file())
    }

    fn require_file(&self, name: &str) -> Result<PathBuf> {
        self.file(name)?.with_context(|| format!("{self} has no {name}"))
    }

    fn find_first_file(&self, names: &[&str]) -> Result<Option<PathBuf>> {
        // A shard index is untrusted input, and its file names become paths in the cache.
        if let Some(name) = names.iter().find(|name| !name.split('/').all(is_safe_component)) {
            bail!("`{name}` is not a valid file name in {self}");
        }
        if let Some((repository, revision)) = parse_hub_name(&self.0) {
            return hub::fetch_file(repository, revision, names).with_context(|| {
                format!(
                    "`{self}` is not a local path, and fetching it from the Hugging Face Hub failed"
                )
            });
        }
        let directory = self.as_file().and_then(Path::parent).unwrap_or(Path::new(&self.0));
        ensure!(directory.is_dir(), "no such file or directory: {self}");
        Ok(names.iter().map(|name| directory.join(name)).find(|path| path.is_file()))
    }
}

const PICKLE_MESSAGE: &str = "fulmen does not open PyTorch's pickles (.bin, .pt, .pth, .ckpt), which can run code: \
                       save the weights with safetensors.torch.save_file, as docs/pretrained.md shows";

#[cfg(not(feature = "hub"))]
mod hub {
    pub fn fetch_file(_: &str, _: &str, _: &[&str]) -> crate::Result<Option<std::path::PathBuf>> {
        anyhow::bail!("downloads need fulmen's cargo feature `hub`")
    }
}

/// Whether `component` is safe in both a file path and a URL.
fn is_safe_component(component: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    !component.is_empty() && !component.starts_with('.') && component.chars().all(is_allowed)
}

/// Splits a Hub name into its repository and revision.
fn parse_hub_name(text: &str) -> Option<(&str, &str)> {
    let (repository, revision) = text.split_once('@').unwrap_or((text, "main"));
    let is_file = [".safetensors", ".json", ".ckpt", ".pt", ".pth", ".bin"]
        .iter()
        .any(|extension| repository.ends_with(extension));
    let is_name = repository.split('/').count() <= 2
        && repository.split('/').chain(revision.split('/')).all(is_safe_component);
    (is_name && !is_file).then_some((repository, revision))
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || {
        anyhow::Ok(serde_json::from_str(fs::read_to_string(path)?.trim_start_matches('\u{feff}'))?)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

impl fmt::Display for Pretrained {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<'de> Deserialize<'de> for Pretrained {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::new(String::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}
