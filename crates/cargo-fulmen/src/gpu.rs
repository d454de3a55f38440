//! Diagnoses why an NVIDIA GPU is unavailable to programs.

use std::env;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::environment::get_variable;
use crate::libtorch::Libtorch;

#[cfg(test)]
mod tests;

/// The minimum driver branch for each major version of CUDA, from the toolkit's release notes.
/// A driver supports all minor versions of that major version.
const MIN_DRIVER_VERSIONS: [(u32, u32); 2] = [(12, 525), (13, 580)];

const CONTAINER_HINT: &str = "start a container with `docker run --gpus all` or `apptainer --nv`";

/// A host's filesystem root and environment, which tests can substitute.
pub struct Host {
    root: PathBuf,
    /// `PATH`, `LD_LIBRARY_PATH` and `CUDA_VISIBLE_DEVICES`.
    path: OsString,
    library_path: OsString,
    visible_devices: Option<String>,
}

/// A GPU that `nvidia-smi` lists.
struct Gpu {
    uuid: String,
    driver: String,
    name: String,
}

pub enum Diagnosis {
    NoGpu,
    /// A description of the visible GPUs.
    Visible(String),
    /// Each reason why no GPU is usable, with its fix.
    Unavailable(Vec<String>),
}

impl Host {
    pub fn current() -> Self {
        Self {
            root: "/".into(),
            path: get_variable("PATH").unwrap_or_default(),
            library_path: get_variable("LD_LIBRARY_PATH").unwrap_or_default(),
            // An empty value is significant: it hides every GPU.
            visible_devices: env::var("CUDA_VISIBLE_DEVICES").ok(),
        }
    }

    /// Whether this host, container or WSL guest has an NVIDIA driver.
    pub fn has_driver(&self) -> bool {
        self.has_any_file(&[
            "proc/driver/nvidia/version",
            "dev/nvidiactl",
            "usr/lib/wsl/lib/libcuda.so.1",
        ])
    }

    /// `libtorch` is `None` if it has not been downloaded yet.
    pub fn diagnose(&self, libtorch: Option<&Libtorch>) -> Diagnosis {
        if !self.has_driver() && !self.has_pci_gpu() {
            return Diagnosis::NoGpu;
        }
        let mut reasons = Vec::new();
        if libtorch.is_some_and(|libtorch| !libtorch.has_cuda()) {
            reasons.push(
                "this libtorch is CPU-only; run `cargo fulmen setup --cuda`, or set \
                 LIBTORCH to a CUDA build"
                    .to_owned(),
            );
        }
        let gpus = match self.query_gpus() {
            Ok(gpus) => gpus,
            Err(reason) => return Diagnosis::Unavailable([reasons, vec![reason]].concat()),
        };
        let driver = &gpus[0].driver;
        match self.find_driver_library() {
            None => reasons.push(format!(
                "the driver's libcuda.so.1 is not found; install the libraries of driver {driver} \
                 (on Debian, `apt install libcuda1`), or add their directory to LD_LIBRARY_PATH"
            )),
            Some(library) if library.iter().any(|directory| directory == "stubs") => reasons.push(
                format!("{} is only a stub; remove it from LD_LIBRARY_PATH", library.display()),
            ),
            Some(library) => reasons.extend(check_driver_version(&library, driver, libtorch)),
        }
        let visible_count = self.count_visible_gpus(&gpus);
        if let (0, Some(value)) = (visible_count, &self.visible_devices) {
            reasons.push(format!(
                "CUDA_VISIBLE_DEVICES is `{value}`, which hides every GPU; unset it, or list \
                 indices below {}. In a cluster job, request a GPU from the scheduler",
                gpus.len()
            ));
        }
        if !reasons.is_empty() {
            return Diagnosis::Unavailable(reasons);
        }
        Diagnosis::Visible(format!(
            "{visible_count} of {} visible: {}, driver {driver}",
            gpus.len(),
            gpus[0].name
        ))
    }

    fn has_any_file(&self, files: &[&str]) -> bool {
        files.iter().any(|file| self.root.join(file).exists())
    }

    /// Whether the PCI bus has an NVIDIA display controller (class 3).
    fn has_pci_gpu(&self) -> bool {
        let devices = fs::read_dir(self.root.join("sys/bus/pci/devices")).into_iter().flatten();
        devices.flatten().any(|device| {
            let read = |name| fs::read_to_string(device.path().join(name)).unwrap_or_default();
            read("vendor").trim() == "0x10de" && read("class").starts_with("0x03")
        })
    }

    /// Returns at least one GPU, or the reason why the driver lists none.
    fn query_gpus(&self) -> Result<Vec<Gpu>, String> {
        if !self.has_driver() {
            return Err("an NVIDIA GPU is present, but no driver is loaded; install NVIDIA's \
                driver, and reboot"
                .to_owned());
        }
        // Like CUDA initialization, nvidia-smi creates the device nodes if it has permission.
        let output = Command::new("nvidia-smi")
            .args(["--query-gpu=uuid,driver_version,name", "--format=csv,noheader"])
            .env("PATH", &self.path)
            .output();
        if !self.has_any_file(&["dev/nvidiactl", "dev/dxg"]) {
            return Err(format!(
                "the driver is loaded, but there is no /dev/nvidiactl; {CONTAINER_HINT}, or on the \
                 host run `sudo nvidia-modprobe -u -c 0`"
            ));
        }
        let output = output.map_err(|_| {
            format!("cannot run nvidia-smi; install NVIDIA's driver utilities, or {CONTAINER_HINT}")
        })?;
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        let gpus = text.lines().filter(|line| line.starts_with("GPU-")).filter_map(|line| {
            let mut fields = line.splitn(3, ", ").map(String::from);
            Some(Gpu { uuid: fields.next()?, driver: fields.next()?, name: fields.next()? })
        });
        Some(gpus.collect::<Vec<_>>()).filter(|gpus| !gpus.is_empty()).ok_or_else(|| {
            format!(
                "nvidia-smi reports `{}`; reboot after a driver update, and in a cluster job \
                 request a GPU from the scheduler",
                text.trim().lines().next().unwrap_or_default()
            )
        })
    }

    /// Returns the file that the dynamic loader resolves `libcuda.so.1` to.
    fn find_driver_library(&self) -> Option<PathBuf> {
        let cache = Command::new(self.root.join("sbin/ldconfig")).arg("-p").output();
        let cache = cache.map(|output| output.stdout).unwrap_or_default();
        let cache = String::from_utf8_lossy(&cache);
        // A 32-bit library has a bare `(libc6)`.
        let cached = cache.lines().filter(|line| line.trim().starts_with("libcuda.so.1 (libc6,"));
        let cached = cached.filter_map(|line| line.split(" => ").nth(1)).map(PathBuf::from);
        let search_path_files =
            env::split_paths(&self.library_path).map(|directory| directory.join("libcuda.so.1"));
        search_path_files.chain(cached).find_map(|file| file.canonicalize().ok())
    }

    /// CUDA reads `CUDA_VISIBLE_DEVICES` up to the first invalid entry.
    fn count_visible_gpus(&self, gpus: &[Gpu]) -> usize {
        let Some(value) = &self.visible_devices else { return gpus.len() };
        let is_valid_entry = |entry: &&str| {
            entry.parse().is_ok_and(|index: usize| index < gpus.len())
                || entry.starts_with("MIG-")
                || entry.starts_with("GPU-") && gpus.iter().any(|gpu| gpu.uuid.starts_with(entry))
        };
        value.split(',').map(str::trim).take_while(is_valid_entry).count()
    }
}

fn check_driver_version(
    library: &Path,
    driver: &str,
    libtorch: Option<&Libtorch>,
) -> Option<String> {
    let cuda = libtorch?.cuda_major()?;
    let (_, min_version) = MIN_DRIVER_VERSIONS.iter().find(|(major, _)| *major == cuda)?;
    // NVIDIA's cuda-compat package can provide a `libcuda.so.VERSION` newer than the kernel module.
    let library_version = library.file_name()?.to_str()?.strip_prefix("libcuda.so.");
    let version = library_version.filter(|version| !version.starts_with("1.") && *version != "1");
    let version = version.unwrap_or(driver);
    (version.split('.').next()?.parse::<u32>().ok()? < *min_version).then(|| {
        format!(
            "driver {version} is too old for this libtorch's CUDA {cuda}; update it to \
             {min_version} or newer, or set LIBTORCH to a torch built for an older CUDA"
        )
    })
}
