//! Validates a libtorch directory.

use std::env::consts::DLL_EXTENSION;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::version::Version;

const RPATH_FLAG: &str = "-Clink-arg=-Wl,-rpath,";

/// An official libtorch directory or pip's `torch` directory, of a supported version.
pub struct Libtorch {
    directory: String,
    version: Version,
}

impl Libtorch {
    /// Validates `directory`. Errors state the cause; the caller appends the fix.
    pub fn open(directory: &Path) -> Result<Self> {
        let name = directory.display();
        ensure!(directory.is_dir(), "{name} is not a directory");
        if let Some(missing) = find_missing_file(directory) {
            let candidates = [directory.join("torch"), directory.join("libtorch")];
            let mut candidates = candidates.iter().map(PathBuf::as_path).chain(directory.parent());
            match candidates.find(|other| find_missing_file(other).is_none()) {
                Some(other) => {
                    bail!("{name} is not a libtorch directory, but {} is", other.display())
                }
                None => {
                    bail!("{name} is not a libtorch directory: {} is missing", missing.display())
                }
            }
        }
        let build = read_version(directory).with_context(|| {
            format!("cannot read the version from build-version or version.py in {name}")
        })?;
        let version = Version::from_build_version(&build)
            .with_context(|| format!("{name} contains unsupported libtorch {build}"))?;
        Ok(Self { directory: validate_rpath(directory)?.to_owned(), version })
    }

    pub fn version(&self) -> &Version {
        &self.version
    }

    pub fn directory(&self) -> &str {
        &self.directory
    }

    /// The path of a library such as `torch_cpu`.
    pub fn library(&self, name: &str) -> PathBuf {
        Path::new(&self.directory).join(library_relative_path(name))
    }

    pub fn has_cuda(&self) -> bool {
        self.library("torch_cuda").is_file()
    }

    /// The CUDA major version that this libtorch was built for.
    pub fn cuda_major(&self) -> Option<u32> {
        let directory = Path::new(&self.directory);
        if let Some(cuda) = read_python_value(directory, "cuda") {
            return cuda.split('.').next()?.parse().ok();
        }
        // The official distribution has only a build version, such as `2.11.0+cu128`.
        Some(read_version(directory)?.split_once("+cu")?.1.parse::<u32>().ok()? / 10)
    }

    /// The rustc flag that lets a binary find these libraries without `LD_LIBRARY_PATH`.
    pub fn rpath_flag(&self) -> String {
        format!("{RPATH_FLAG}{}", Path::new(&self.directory).join("lib").display())
    }

    /// Whether `flag` would make a program load a different libtorch.
    pub fn is_conflicting_rpath(&self, flag: &str) -> bool {
        let Some(directory) = flag.strip_prefix(RPATH_FLAG) else { return false };
        let other_library =
            Path::new(directory).join(format!("libtorch_cpu.{DLL_EXTENSION}")).canonicalize();
        other_library.is_ok_and(|other_library| {
            self.library("torch_cpu").canonicalize().ok() != Some(other_library)
        })
    }
}

/// Returns `directory` as a string if it is valid in an rpath. The compiler splits linker
/// arguments at `,`, and the dynamic loader splits an rpath at `:` and expands `$`.
pub fn validate_rpath(directory: &Path) -> Result<&str> {
    directory.to_str().filter(|text| !text.contains([',', ':', '$'])).with_context(|| {
        let name = directory.display();
        format!("{name} is not a valid rpath: it must be UTF-8 without `,`, `:` or `$`")
    })
}

fn library_relative_path(name: &str) -> PathBuf {
    format!("lib/lib{name}.{DLL_EXTENSION}").into()
}

fn find_missing_file(directory: &Path) -> Option<PathBuf> {
    let libraries = ["torch_cpu", "c10", "torch"].map(library_relative_path);
    let header = PathBuf::from("include/torch/csrc/api/include/torch/torch.h");
    libraries.into_iter().chain([header]).find(|file| !directory.join(file).is_file())
}

fn read_version(directory: &Path) -> Option<String> {
    if let Ok(text) = fs::read_to_string(directory.join("build-version")) {
        return Some(text.trim().to_owned());
    }
    read_python_value(directory, "__version__")
}

fn read_python_value(directory: &Path, name: &str) -> Option<String> {
    let text = fs::read_to_string(directory.join("version.py")).ok()?;
    let line = text.lines().find(|line| line.starts_with(name))?;
    line.split(['\'', '"']).nth(1).map(String::from)
}
