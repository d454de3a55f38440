//! Minimal fakes of libtorch and its wheels, with the real layout and real shared libraries.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::sandbox::{expect_success, write_file};

/// The libtorch version that the tool downloads by default.
pub const VERSION: &str = "2.16.0";

/// Compiles `file`, whose function `name` returns `body` and may call into `dependencies`.
fn compile_library(file: &Path, name: &str, body: &str, dependencies: &[(&str, &Path)]) {
    let source = file.with_extension("c");
    let declarations: String =
        dependencies.iter().map(|(name, _)| format!("int {name}(void);")).collect();
    write_file(&source, &format!("{declarations} int {name}(void) {{ return {body}; }}"));
    expect_success(
        Command::new("cc")
            .args(["-shared", "-fPIC", "-Wl,-rpath,$ORIGIN/../../nvidia/cu13/lib:$ORIGIN"])
            .arg(format!("-Wl,-soname,{}", file.file_name().unwrap().display()))
            .arg("-o")
            .args([file, &source])
            .args(dependencies.iter().map(|(_, file)| file)),
    );
    fs::remove_file(source).unwrap();
}

/// Creates a `site-packages` with torch installed, and returns the `torch` directory. Its
/// `answer()` calls into `libcudart` and returns 42.
pub fn write_site_packages(directory: &Path) -> PathBuf {
    let torch = directory.join("torch");
    let [cudart, cublas] =
        ["cudart", "cublas"].map(|name| directory.join(format!("nvidia/cu13/lib/lib{name}.so.13")));
    compile_library(&cudart, "cudart", "40", &[]);
    compile_library(&cublas, "cublas", "1", &[]);
    compile_library(
        &torch.join("lib/libtorch_cpu.so"),
        "answer",
        "cudart() + 2",
        &[("cudart", &cudart)],
    );
    compile_library(&torch.join("lib/libtorch_cuda.so"), "gpu", "cublas()", &[("cublas", &cublas)]);
    compile_library(&torch.join("lib/libtorch.so"), "unused", "0", &[]);
    for file in ["lib/libc10.so", "lib/libtorch_python.so", "nn/__init__.py"] {
        write_file(&torch.join(file), "");
    }
    write_file(&torch.join("include/torch/csrc/api/include/torch/torch.h"), "");
    let version = format!("__all__ = ['__version__']\n__version__ = '{VERSION}+cu132'\n");
    write_file(&torch.join("version.py"), &version);
    torch
}

/// Writes the torch wheel and NVIDIA's wheels into `directory`, and returns the torch wheel.
pub fn write_wheels(directory: &Path) -> PathBuf {
    write_wheels_for_version(VERSION, directory)
}

pub fn write_wheels_for_version(version: &str, directory: &Path) -> PathBuf {
    let source = tempfile::tempdir().unwrap();
    let source = source.path();
    write_file(
        &write_site_packages(source).join("version.py"),
        &format!("__version__ = '{version}+cu132'"),
    );
    fs::create_dir_all(directory).unwrap();
    let write_wheel = |name: &str, version: &str, headers: &str, content: Option<&str>| {
        let root = tempfile::tempdir().unwrap();
        let stem = format!("{}-{version}", name.replace('-', "_"));
        let info = root.path().join(format!("{stem}.dist-info"));
        let metadata =
            format!("Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{headers}");
        write_file(&info.join("METADATA"), &metadata);
        write_file(&info.join("WHEEL"), "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n");
        write_file(&info.join("RECORD"), "");
        if let Some(content) = content {
            fs::create_dir_all(root.path().join(content).parent().unwrap()).unwrap();
            fs::rename(source.join(content), root.path().join(content)).unwrap();
        }
        let file = directory.join(format!("{stem}-py3-none-any.whl"));
        let entries = fs::read_dir(root.path()).unwrap().map(|entry| entry.unwrap().path());
        expect_success(
            Command::new("python3").args(["-m", "zipfile", "-c"]).arg(&file).args(entries),
        );
        file
    };
    write_wheel("nvidia-cuda-runtime", "13.2", "", Some("nvidia/cu13/lib/libcudart.so.13"));
    write_wheel("nvidia-cublas", "13.4", "", Some("nvidia/cu13/lib/libcublas.so.13"));
    let toolkit = "Provides-Extra: cudart\nProvides-Extra: cupti\n\
        Requires-Dist: nvidia-cuda-runtime==13.2.*; extra == 'cudart'\n";
    write_wheel("cuda-toolkit", "13.2", toolkit, None);
    // The installer must ignore the unsatisfiable Python version and the missing sympy wheel.
    let torch = "Requires-Python: >=99\nRequires-Dist: sympy\n\
        Requires-Dist: cuda-toolkit[cudart,cupti]==13.2; platform_system == \"Linux\"\n\
        Requires-Dist: nvidia-cublas==13.4; platform_system == \"Linux\"\n";
    write_wheel("torch", version, torch, Some("torch"))
}
