//! The user's cache of libtorch installations.
//!
//! An installation is assembled in a staging directory under a lock and then renamed atomically,
//! so it is either complete or absent. The next installation removes a stale staging directory.

use std::env;
use std::fs::{self, File};
use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};

use crate::console::print_status;
use crate::environment::get_variable;
use crate::files;
use crate::libtorch::{self, Libtorch};
use crate::pip::Pip;
use crate::version::Version;
use crate::wheels::{self, Flavor};

pub fn resolve_root() -> Result<PathBuf> {
    let root = get_variable("FULMEN_CACHE_DIR").map(PathBuf::from).or_else(|| {
        // The XDG specification requires relative paths to be ignored.
        let xdg =
            get_variable("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        Some(xdg.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("fulmen"))
    });
    let root = root.context("cannot determine the home directory; set FULMEN_CACHE_DIR")?;
    let root = path::absolute(root)?;
    libtorch::validate_rpath(&root)
        .map_err(|error| anyhow!("{error}; set FULMEN_CACHE_DIR to another directory"))?;
    Ok(root)
}

/// A libtorch in the cache, which may not be downloaded yet.
#[derive(Clone)]
pub struct CacheEntry {
    pub flavor: Flavor,
    pub version: Version,
}

impl CacheEntry {
    /// Returns the entry whose libtorch directory is `directory`, if there is one.
    pub fn from_directory(directory: &Path) -> Option<Self> {
        let name = directory.parent()?.file_name()?.to_str()?;
        let version = Version::from_build_version(name.split('-').nth(1)?)?;
        let flavors = [Flavor::Cpu, Flavor::Cuda].into_iter();
        let mut entries = flavors.map(|flavor| Self { flavor, version: version.clone() });
        entries.find(|entry| entry.directory().is_ok_and(|path| path == directory))
    }

    /// Has the layout of `site-packages`, where libtorch's rpaths expect NVIDIA's libraries.
    fn packages_directory(&self) -> Result<PathBuf> {
        let Self { flavor, version } = self;
        let name = format!("libtorch-{version}-{}-{}", env::consts::ARCH, flavor.name());
        Ok(resolve_root()?.join(name))
    }

    pub fn directory(&self) -> Result<PathBuf> {
        Ok(self.packages_directory()?.join("torch"))
    }

    /// Opens the libtorch. Installs it first if it is absent or a required file is missing.
    pub fn open_or_install(&self) -> Result<Libtorch> {
        let directory = self.directory()?;
        if let Ok(libtorch) = Libtorch::open(&directory) {
            return Ok(libtorch);
        }
        wheels::check_platform(self.flavor)?;
        let root = resolve_root()?;
        let lock = files::lock_directory(&root, "install").with_context(|| {
            format!("cannot write to {}; set FULMEN_CACHE_DIR to another directory", root.display())
        })?;
        if Libtorch::open(&directory).is_err() {
            let staging = root.join("staging");
            remove_directory(&staging)?;
            let install_result = self.install_staged(&staging, &lock);
            let cleanup_result = remove_directory(&staging);
            install_result.and(cleanup_result)?;
            print_status("Installed", directory.display());
        }
        Libtorch::open(&directory)
    }

    fn install_staged(&self, staging: &Path, lock: &File) -> Result<()> {
        let pip = Pip::find()?;
        let packages = staging.join("packages");
        let temp_directory = staging.join("scratch");
        fs::create_dir_all(&temp_directory)?;
        wheels::assemble_libtorch(
            self.flavor,
            &self.version,
            &packages,
            |requirements, with_deps| {
                pip.install_wheels(requirements, with_deps, &packages, &temp_directory, lock)
            },
        )?;

        // Without a sync, a power failure could leave empty files under the final path. One
        // filesystem sync is much faster than an fsync for each of 10,000 headers.
        let sync_status = Command::new("sync").arg("-f").arg(&packages).status();
        let sync_status = sync_status.context("cannot run sync")?;
        ensure!(sync_status.success(), "`sync -f {}` failed: {sync_status}", packages.display());

        let destination = self.packages_directory()?;
        if destination.exists() {
            fs::rename(&destination, staging.join("corrupt"))?;
        }
        Ok(fs::rename(&packages, &destination)?)
    }
}

fn remove_directory(directory: &Path) -> Result<()> {
    if directory.exists() {
        fs::remove_dir_all(directory)
            .with_context(|| format!("cannot remove {}", directory.display()))?;
    }
    Ok(())
}
