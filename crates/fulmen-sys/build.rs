//! Compiles the C++ shim against the libtorch that tch was built with.

use std::{env, fs, io, path::PathBuf};

const BRIDGES: &[&str] = &["src/ffi.rs", "src/c10d/ffi.rs", "src/device/ffi.rs"];
const SOURCES: &[&str] =
    &["cpp/autograd.cpp", "cpp/c10d.cpp", "cpp/device.cpp", "cpp/runtime.cpp", "cpp/tensor.cpp"];
/// Stubs for headers that `ProcessGroupGloo.hpp` includes. No wheel ships Gloo's headers, so
/// `cpp/c10d.cpp` declares the types it needs. The real `logger.hpp` would include all of libtorch.
const STUB_HEADERS: [(&str, &str); 6] = [
    ("gloo/algorithm.h", ""),
    ("gloo/common/error.h", ""),
    ("gloo/context.h", ""),
    ("gloo/rendezvous/store.h", ""),
    ("gloo/transport/device.h", ""),
    ("torch/csrc/distributed/c10d/logger.hpp", "namespace c10d { struct ProcessGroupStatus {}; }"),
];

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=cpp");
    BRIDGES.iter().for_each(|bridge| println!("cargo::rerun-if-changed={bridge}"));
    let libraries = PathBuf::from(env::var_os("DEP_TCH_LIBTORCH_LIB").unwrap_or_default());
    let headers = libraries.with_file_name("include");
    if !headers.join("ATen/core/Tensor.h").is_file() {
        println!("cargo::error=LIBTORCH is not a libtorch directory; run `cargo fulmen setup`.");
        return Ok(());
    }
    let stub_directory =
        PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default()).join("stub-headers");
    for (header, text) in STUB_HEADERS.map(|(name, text)| (stub_directory.join(name), text)) {
        header.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::write(header, text)?;
    }
    // The shim has no numeric loops, so debug builds skip optimization to compile faster.
    let release = env::var("PROFILE").is_ok_and(|profile| profile == "release");
    // Apple's compiler lacks OpenMP. Only the custom kernels need it, and they target x86-64.
    let openmp = env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux");
    cxx_build::bridges(BRIDGES)
        .include(stub_directory)
        .files(SOURCES)
        .std("c++20")
        .opt_level(if release { 2 } else { 0 })
        .flag("-isystem")
        .flag(&headers)
        .flags(openmp.then_some("-fopenmp"))
        .define("NDEBUG", None)
        .compile("fulmen_shim");
    Ok(())
}
