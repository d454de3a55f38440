//! Each test starts from a fake host with two working GPUs and injects faults.

use std::env::consts::DLL_EXTENSION;
use std::os::unix::fs::symlink;

use tempfile::TempDir;

use super::*;

struct FakeHost {
    host: Host,
    root: TempDir,
}

impl FakeHost {
    fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        let host = Host {
            root: root.path().to_owned(),
            path: root.path().join("bin").into(),
            library_path: OsString::new(),
            visible_devices: None,
        };
        let fake = Self { host, root };
        fake.write("sys/bus/pci/devices/0000:01:00.0/vendor", "0x10de\n");
        fake.write("sys/bus/pci/devices/0000:01:00.0/class", "0x030200\n");
        fake.write("proc/driver/nvidia/version", "");
        fake.write("dev/nvidiactl", "");
        fake.install_driver("580.65.06");
        for name in ["torch_cpu", "torch_cuda", "torch", "c10"] {
            fake.write(&format!("torch/lib/lib{name}.{DLL_EXTENSION}"), "");
        }
        fake.write("torch/include/torch/csrc/api/include/torch/torch.h", "");
        fake.write("torch/version.py", "__version__ = '2.16.0'\ncuda: Optional[str] = '13.2'\n");
        fake
    }

    fn write(&self, file: &str, text: &str) {
        crate::files::write_atomically(&self.root.path().join(file), text).unwrap();
    }

    fn remove(&self, file: &str) {
        fs::remove_file(self.root.path().join(file)).unwrap();
    }

    /// Writes an executable script that prints `text`.
    fn write_program(&self, file: &str, text: &str) {
        self.write(&format!("{file}.txt"), text);
        // A subprocess writes it, to avoid ETXTBSY if another test forks while the file is open.
        let write = r#"printf '#!/bin/sh\nexec /bin/cat "$0.txt"\n' > "$0"; chmod +x "$0""#;
        Command::new("sh").args(["-c", write]).arg(self.root.path().join(file)).status().unwrap();
    }

    fn write_driver_library(&self, directory: &str, file: &str) -> PathBuf {
        self.write(&format!("{directory}/{file}"), "");
        let directory = self.root.path().join(directory);
        symlink(file, directory.join("libcuda.so.1")).unwrap();
        directory
    }

    fn install_driver(&self, version: &str) {
        let gpus = ["GPU-aa11", "GPU-bb22"].map(|id| format!("{id}, {version}, NVIDIA H100\n"));
        self.write_program("bin/nvidia-smi", &gpus.concat());
        let directory = self.write_driver_library(version, &format!("libcuda.so.{version}"));
        let entry =
            format!("\tlibcuda.so.1 (libc6,x86-64) => {}/libcuda.so.1", directory.display());
        self.write_program("sbin/ldconfig", &entry);
    }

    #[track_caller]
    fn assert_diagnosis(&self, fragments: &[&str]) {
        let libtorch = Libtorch::open(&self.root.path().join("torch")).unwrap();
        let text = match self.host.diagnose(Some(&libtorch)) {
            Diagnosis::NoGpu => "no GPU".to_owned(),
            Diagnosis::Visible(gpus) => gpus,
            Diagnosis::Unavailable(reasons) => reasons.join("\n"),
        };
        assert!(fragments.iter().all(|fragment| text.contains(fragment)), "{text}");
    }
}

#[test]
fn missing_driver_is_distinguished_from_missing_gpu() {
    let fake = FakeHost::new();
    fake.assert_diagnosis(&["2 of 2 visible: NVIDIA H100, driver 580.65.06"]);
    fake.remove("proc/driver/nvidia/version");
    fake.remove("dev/nvidiactl");
    fake.assert_diagnosis(&["no driver is loaded", "install NVIDIA's driver"]);
    fake.write("sys/bus/pci/devices/0000:01:00.0/class", "0x040300\n");
    fake.assert_diagnosis(&["no GPU"]);
}

#[test]
fn driver_version_is_checked_against_cuda_version() {
    let mut fake = FakeHost::new();
    fake.install_driver("550.54.15");
    fake.assert_diagnosis(&["550.54.15 is too old", "CUDA 13", "update it to 580"]);
    fake.host.library_path = fake.write_driver_library("compat", "libcuda.so.580.65.06").into();
    fake.assert_diagnosis(&["2 of 2 visible"]);

    fake.host.library_path = OsString::new();
    fake.remove("torch/version.py");
    fake.write("torch/build-version", "2.11.0+cu128\n");
    fake.assert_diagnosis(&["2 of 2 visible"]);
    fake.install_driver("470.82.01");
    fake.assert_diagnosis(&["CUDA 12", "update it to 525"]);
}

#[test]
fn cpu_only_libtorch_and_missing_device_nodes_are_both_reported() {
    let fake = FakeHost::new();
    fake.remove(&format!("torch/lib/libtorch_cuda.{DLL_EXTENSION}"));
    fake.assert_diagnosis(&["CPU-only", "setup --cuda"]);
    fake.remove("dev/nvidiactl");
    fake.assert_diagnosis(&["CPU-only", "no /dev/nvidiactl", "--gpus all", "nvidia-modprobe"]);
}

#[test]
fn incomplete_driver_installation_is_reported() {
    let mut fake = FakeHost::new();
    fake.write_program("sbin/ldconfig", "");
    fake.assert_diagnosis(&["libcuda.so.1 is not found", "LD_LIBRARY_PATH"]);
    fake.host.library_path = fake.write_driver_library("cuda/stubs", "libcuda.so").into();
    fake.assert_diagnosis(&["only a stub"]);
    fake.write_program(
        "bin/nvidia-smi",
        "Failed to initialize NVML: Driver/library version mismatch\n",
    );
    fake.assert_diagnosis(&["version mismatch", "reboot"]);
    fake.remove("bin/nvidia-smi");
    fake.assert_diagnosis(&["cannot run nvidia-smi"]);
}

#[test]
fn visible_devices_are_parsed_up_to_first_invalid_entry() {
    let mut fake = FakeHost::new();
    for value in ["", "-1", "2", "2,0", "NoDevFiles", "GPU-cc"] {
        fake.host.visible_devices = Some(value.to_owned());
        fake.assert_diagnosis(&[&format!("is `{value}`, which hides every GPU"), "unset it"]);
    }
    for (value, expected) in
        [("1", "1 of 2"), ("1,0", "2 of 2"), ("0,-1,1", "1 of 2"), ("GPU-bb", "1 of 2")]
    {
        fake.host.visible_devices = Some(value.to_owned());
        fake.assert_diagnosis(&[expected]);
    }
}
