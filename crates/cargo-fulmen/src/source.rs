//! Selects the libtorch that a command uses.

use std::path::{self, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};

use crate::cache::CacheEntry;
use crate::config::Config;
use crate::libtorch::Libtorch;
use crate::version::{self, SUPPORTED, Version};
use crate::wheels::Flavor;

/// Variables that make tch's build script use a different libtorch than `LIBTORCH` and the rpath.
const CONFLICTING_VARIABLES: [&str; 3] =
    ["LIBTORCH_USE_PYTORCH", "LIBTORCH_LIB", "LIBTORCH_INCLUDE"];

/// The location of the selected libtorch.
pub enum LibtorchSource {
    /// The user's `LIBTORCH`, from the environment or cargo's `[env]`.
    Explicit(PathBuf),
    /// A directory outside the cache that `setup` recorded.
    Recorded(PathBuf),
    Cached(CacheEntry),
}

impl LibtorchSource {
    pub fn from_config(config: &Config) -> Result<Self> {
        if let Some(name) =
            CONFLICTING_VARIABLES.iter().find(|name| config.get_variable(name).is_some())
        {
            bail!(
                "{name} would make tch build against another libtorch; unset it, and set \
                 LIBTORCH to a libtorch directory or pip's torch directory"
            );
        }
        let requested = Version::from_environment()?;
        let Some(value) = config.get_variable("LIBTORCH") else {
            return Self::from_cache(None, None, requested);
        };
        // Do not normalize an absolute path: cargo rebuilds tch when the string changes.
        let directory = PathBuf::from(value);
        let directory =
            if directory.is_absolute() { directory } else { path::absolute(directory)? };
        if !config.is_recorded("LIBTORCH") {
            let explicit = Self::Explicit(directory);
            if let Some(requested) = requested {
                let actual = explicit.version()?;
                ensure!(
                    actual.minor() == requested.minor(),
                    "LIBTORCH contains libtorch {actual}, but {} requests {requested}; unset one",
                    version::VARIABLE
                );
            }
            return Ok(explicit);
        }
        match (CacheEntry::from_directory(&directory), requested) {
            (None, None) => Ok(Self::Recorded(directory)),
            (recorded, requested) => Self::from_cache(recorded, None, requested),
        }
    }

    /// Selects a cache entry. `flavor` and `version` fall back to `base`, then to the defaults.
    pub fn from_cache(
        base: Option<CacheEntry>,
        flavor: Option<Flavor>,
        version: Option<Version>,
    ) -> Result<Self> {
        let (base_flavor, base_version) = base.map(|base| (base.flavor, base.version)).unzip();
        Ok(Self::Cached(CacheEntry {
            flavor: flavor.or(base_flavor).map_or_else(Flavor::detect, Ok)?,
            version: version.or(base_version).unwrap_or_else(Version::newest),
        }))
    }

    /// Returns the version without downloading anything.
    pub fn version(&self) -> Result<Version> {
        match self {
            Self::Cached(entry) => Ok(entry.version.clone()),
            _ => Ok(self.open_or_install()?.version().clone()),
        }
    }

    /// Opens the libtorch, downloading it first on a cache miss.
    pub fn open_or_install(&self) -> Result<Libtorch> {
        match self {
            Self::Explicit(directory) => Libtorch::open(directory).map_err(|error| {
                anyhow!(
                    "{error}; set LIBTORCH to libtorch {SUPPORTED}, or unset it to download one"
                )
            }),
            Self::Recorded(directory) => Libtorch::open(directory)
                .map_err(|error| anyhow!("{error}; run `cargo fulmen setup` again to replace it")),
            Self::Cached(entry) => entry.open_or_install(),
        }
    }
}
