//! `doctor`: reports the toolchain that a build would use and any problems with it. Read-only.

use std::env;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::command_line::CommandLine;
use crate::compiler;
use crate::config::Config;
use crate::console::print_line;
use crate::environment::get_variable;
use crate::flags::{Platform, RustTool};
use crate::gpu::{Diagnosis, Host};
use crate::libtorch::Libtorch;
use crate::pip::Pip;
use crate::source::LibtorchSource;
use crate::workspace::Workspace;

pub fn run() -> Result<()> {
    let config = Config::load(Some(&env::current_dir()?), &[])?;
    let host = Platform::host()?;
    let mut results = vec![("compiler", compiler::find(&config, &host))];
    match find_libtorch(&config) {
        Ok(Some(libtorch)) => results.extend([
            ("libtorch", Ok(describe_libtorch(&libtorch))),
            ("libraries", check_libraries(&libtorch)),
            ("GPU", check_gpu(Some(&libtorch))),
            ("plain cargo", Ok(describe_plain_cargo(&libtorch, &config, &host))),
        ]),
        Ok(None) => results.extend([
            ("libtorch", Ok("not installed; the first build downloads it".to_owned())),
            ("pip", Pip::find().map(|pip| pip.description)),
            ("GPU", check_gpu(None)),
        ]),
        Err(error) => results.push(("libtorch", Err(error))),
    }
    let mut failed_checks = Vec::new();
    for (check_name, result) in results {
        let text = result.unwrap_or_else(|error| {
            failed_checks.push(check_name);
            format!("PROBLEM: {error:#}")
        });
        print_line(format_args!("{check_name:<12} {text}"))?;
    }
    ensure!(failed_checks.is_empty(), "failed checks: {}", failed_checks.join(", "));
    Ok(())
}

fn find_libtorch(config: &Config) -> Result<Option<Libtorch>> {
    match LibtorchSource::from_config(config)? {
        LibtorchSource::Cached(entry) => Ok(Libtorch::open(&entry.directory()?).ok()),
        source => source.open_or_install().map(Some),
    }
}

fn describe_libtorch(libtorch: &Libtorch) -> String {
    let (version, directory) = (libtorch.version(), libtorch.directory());
    let flavor = if libtorch.has_cuda() { "with CUDA" } else { "for the CPU" };
    format!("{version} {flavor} in {directory}, which requires tch {}", version.tch())
}

/// Checks that the dynamic loader resolves this libtorch and all of its dependencies.
fn check_libraries(libtorch: &Libtorch) -> Result<String> {
    if !cfg!(target_os = "linux") {
        return Ok("not checked on this platform".to_owned());
    }
    let cpu_library = libtorch.library("torch_cpu");
    // The loader searches this variable before the rpath.
    let search_path = get_variable("LD_LIBRARY_PATH").unwrap_or_default();
    let mut candidates =
        env::split_paths(&search_path).map(|directory| directory.join("libtorch_cpu.so"));
    if let Some(other) = candidates.find_map(|file| file.canonicalize().ok())
        && other != cpu_library.canonicalize()?
    {
        bail!("programs would load {}; remove its directory from LD_LIBRARY_PATH", other.display());
    }
    check_dependencies(&cpu_library)?;
    if libtorch.has_cuda() {
        check_dependencies(&libtorch.library("torch_cuda"))?;
    }
    Ok("all resolved without LD_LIBRARY_PATH".to_owned())
}

fn check_dependencies(library: &Path) -> Result<()> {
    const FIX_HINT: &str = "reinstall this torch with its dependencies, or delete it if it is in \
        fulmen's cache";
    let mut ldd = Command::new("ldd");
    let output =
        ldd.arg(library).env_remove("LD_LIBRARY_PATH").output().context("cannot run ldd")?;
    ensure!(
        output.status.success(),
        "{} cannot be loaded on this host; {FIX_HINT}",
        library.display()
    );
    let text = String::from_utf8_lossy(&output.stdout);
    let mut missing: Vec<_> = text
        .lines()
        .filter_map(|command_line| command_line.trim().strip_suffix(" => not found"))
        .collect();
    // libcuda belongs to the driver, which a build-only host does not need.
    missing.retain(|name| *name != "libcuda.so.1");
    missing.sort_unstable();
    missing.dedup();
    ensure!(
        missing.is_empty(),
        "{} cannot find {}; {FIX_HINT}",
        library.display(),
        missing.join(", ")
    );
    Ok(())
}

fn check_gpu(libtorch: Option<&Libtorch>) -> Result<String> {
    match Host::current().diagnose(libtorch) {
        Diagnosis::NoGpu => Ok("no NVIDIA GPU or driver on this host".to_owned()),
        Diagnosis::Visible(gpus) => Ok(gpus),
        Diagnosis::Unavailable(reasons) => {
            let reasons = reasons.join("\n             and: ");
            ensure!(get_variable("FULMEN_CUDA").is_some_and(|value| value == "0"), "{reasons}");
            Ok(format!("disabled by FULMEN_CUDA=0. Also: {reasons}"))
        }
    }
}

fn describe_plain_cargo(libtorch: &Libtorch, config: &Config, host: &Platform) -> String {
    if let Ok(workspace) = Workspace::find(&CommandLine::default())
        && let lock_file = workspace.lock_file()
        && let Some(tch) = lock_file.find_mismatched_tch(libtorch.version())
    {
        let fix_hint = if lock_file.is_fulmen_checkout() {
            "use `cargo x`"
        } else {
            "run `cargo fulmen setup`"
        };
        return format!("would use tch {tch} from Cargo.lock; {fix_hint}");
    }
    let has_rpath = |tool: &RustTool| tool.flags(config, host).contains(&libtorch.rpath_flag());
    let text = match RustTool::ALL.iter().find(|tool| !has_rpath(tool)) {
        None if config.get_variable("LIBTORCH").is_some() => "configured, including rust-analyzer",
        Some(tool) if tool.environment_flags().is_some() => {
            "adds no rpath while RUSTFLAGS or RUSTDOCFLAGS is set; unset it, or use `cargo fulmen`"
        }
        _ => "not configured for this libtorch; run `cargo fulmen setup` in the project",
    };
    text.to_owned()
}
