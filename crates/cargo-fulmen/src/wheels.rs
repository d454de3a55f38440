//! Assembles a libtorch from the `torch` wheel and the NVIDIA wheels that it depends on.

use std::env::consts::{ARCH, OS};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};

use crate::console::print_status;
use crate::environment::get_variable;
use crate::gpu::Host;
use crate::libtorch::Libtorch;
use crate::version::Version;

/// Substrings that identify the Python-only libraries in `torch/lib`.
const PYTHON_LIBRARIES: [&str; 3] = ["libtorch_python", "libshm", "global_deps"];
/// Substrings that identify the GPU-only libraries in `torch/lib`.
const GPU_LIBRARIES: [&str; 3] = ["cuda", "nvrtc", "nvshmem"];
/// The Linux wheel is a CUDA build, whose `libtorch_cpu` needs these two even without a GPU. Each
/// is an extra of the `cuda-toolkit` wheel and the name of a library.
const CUDA_LIBRARIES_FOR_CPU: [&str; 2] = ["cudart", "cupti"];

/// Whether an installation includes the CUDA libraries.
#[derive(Clone, Copy, PartialEq)]
pub enum Flavor {
    Cpu,
    Cuda,
}

impl Flavor {
    pub fn detect() -> Result<Self> {
        match get_variable("FULMEN_CUDA") {
            None if Host::current().has_driver() => Ok(Self::Cuda),
            None => Ok(Self::Cpu),
            Some(value) if value == "1" => Ok(Self::Cuda),
            Some(value) if value == "0" => Ok(Self::Cpu),
            Some(value) => bail!("FULMEN_CUDA must be 1 or 0, got `{}`", value.display()),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
        }
    }
}

/// Rejects a platform for which there is no wheel.
pub fn check_platform(flavor: Flavor) -> Result<()> {
    ensure!(
        matches!((OS, ARCH), ("linux", "x86_64" | "aarch64") | ("macos", "aarch64")),
        "there is no torch wheel for {OS} on {ARCH}; set LIBTORCH to an existing libtorch"
    );
    ensure!(
        flavor == Flavor::Cpu || OS == "linux",
        "CUDA is not available on {OS}; use --cpu or FULMEN_CUDA=0"
    );
    Ok(())
}

/// Builds a libtorch in `packages`. `fetch(requirements, with_dependencies)` unpacks wheels there.
pub fn assemble_libtorch(
    flavor: Flavor,
    version: &Version,
    packages: &Path,
    fetch: impl Fn(&[String], bool) -> Result<()>,
) -> Result<()> {
    let description = match flavor {
        Flavor::Cpu => "for the CPU (once; about 550 MB)",
        Flavor::Cuda => "with CUDA (once; about 4.5 GB)",
    };
    print_status("Downloading", format_args!("libtorch {version} {description}"));
    fetch(&[format!("torch=={version}")], false)?;
    let torch = packages.join("torch");
    let libtorch = Libtorch::open(&torch)
        .map_err(|error| anyhow!("{error}; check which index pip downloads torch from"))?;
    ensure!(
        flavor == Flavor::Cpu || libtorch.has_cuda(),
        "pip's torch wheel has no CUDA support; configure a pip index that has a CUDA build, or \
         set FULMEN_CUDA=0"
    );

    prune_directory(&torch, |name| ["include", "lib", "version.py"].contains(&name))?;
    let contains_any =
        |name: &str, substrings: &[&str]| substrings.iter().any(|part| name.contains(part));
    prune_directory(&torch.join("lib"), |name| {
        !contains_any(name, &PYTHON_LIBRARIES)
            && (flavor == Flavor::Cuda || !contains_any(name, &GPU_LIBRARIES))
    })?;
    if OS == "linux" {
        // The wheel's libtorch.so links libtorch_cuda, which a program should load only
        // when it uses a GPU. Replace it with a linker script.
        fs::write(libtorch.library("torch"), "INPUT(-ltorch_cpu)\n")?;
    }
    // The `.dist-info` directories contain the licenses.
    prune_directory(packages, |name| {
        name.starts_with("torch.") || name == "torch" || is_dist_info(name)
    })?;

    let requirements = list_nvidia_requirements(&read_metadata(packages)?, flavor);
    if OS == "linux" && !requirements.is_empty() {
        print_status("Downloading", "the NVIDIA libraries that libtorch links to");
        fetch(&requirements, true)?;
        if flavor == Flavor::Cpu {
            for package in
                list_entries(&packages.join("nvidia"))?.iter().filter(|path| path.is_dir())
            {
                prune_directory(package, |name| name == "lib")?;
                prune_directory(&package.join("lib"), |name| {
                    CUDA_LIBRARIES_FOR_CPU
                        .iter()
                        .any(|part| name.starts_with(&format!("lib{part}.so")))
                })?;
            }
        }
    }
    Ok(())
}

fn is_dist_info(name: &str) -> bool {
    name.ends_with(".dist-info")
}

fn read_metadata(packages: &Path) -> Result<String> {
    let dist_info =
        list_entries(packages)?.into_iter().find(|path| is_dist_info(&path.to_string_lossy()));
    let file = dist_info.context("the torch wheel has no .dist-info directory")?.join("METADATA");
    fs::read_to_string(&file).with_context(|| format!("cannot read {}", file.display()))
}

/// The pip requirements for `flavor`, with the versions and markers from the wheel's `metadata`.
fn list_nvidia_requirements(metadata: &str, flavor: Flavor) -> Vec<String> {
    let headers = metadata.lines().take_while(|line| !line.is_empty());
    let requirements = headers.filter_map(|line| line.strip_prefix("Requires-Dist: "));
    let select_requirement = |requirement: &str| match flavor {
        Flavor::Cuda => ["cuda-toolkit", "nvidia-"]
            .iter()
            .any(|prefix| requirement.starts_with(prefix))
            .then(|| requirement.to_owned()),
        Flavor::Cpu => {
            let (_, version) = requirement.strip_prefix("cuda-toolkit[")?.split_once(']')?;
            Some(format!("cuda-toolkit[{}]{version}", CUDA_LIBRARIES_FOR_CPU.join(",")))
        }
    };
    requirements.filter_map(select_requirement).collect()
}

/// Lists `directory`. Returns an empty list if it does not exist.
fn list_entries(directory: &Path) -> Result<Vec<PathBuf>> {
    if !directory.exists() {
        return Ok(Vec::new());
    }
    fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect()
}

/// Deletes each entry of `directory` for whose name `keep` returns false.
fn prune_directory(directory: &Path, keep: impl Fn(&str) -> bool) -> Result<()> {
    for path in list_entries(directory)? {
        if !keep(&path.file_name().unwrap_or_default().to_string_lossy()) {
            let removed =
                if path.is_dir() { fs::remove_dir_all(&path) } else { fs::remove_file(&path) };
            removed.with_context(|| format!("cannot remove {}", path.display()))?;
        }
    }
    Ok(())
}
