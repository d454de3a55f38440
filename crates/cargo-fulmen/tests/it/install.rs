//! Installing libtorch with pip.

use std::env::consts::ARCH;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use crate::fake_libtorch::{self, VERSION};
use crate::sandbox::{Sandbox, assert_contains, expect_failure, expect_success, send_signal};

fn format_install_name(flavor: &str) -> String {
    format!("libtorch-{VERSION}-{ARCH}-{flavor}")
}

fn assert_cache_contains_only_cpu_install(sandbox: &Sandbox) {
    assert_eq!(
        sandbox.list_directory("cache/fulmen"),
        [format_install_name("cpu").as_str(), "lock"]
    );
    assert_contains(
        &expect_success(&mut sandbox.fulmen_command(&["doctor"])).stdout,
        &["all resolved"],
    );
}

/// Starts an install, and returns when pip has half of the torch wheel and waits for the rest.
fn start_stalled_install(sandbox: &Sandbox) -> (Child, TcpStream) {
    let file = fake_libtorch::write_wheels(&sandbox.path("wheels"));
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let name = file.file_name().unwrap().display();
    let url = format!("http://{}/{name}", server.local_addr().unwrap());
    let mut setup = sandbox.fulmen_command(&["setup"]);
    setup.env("PIP_FIND_LINKS", url).env("PIP_RETRIES", "0").env("PIP_RESUME_RETRIES", "0");
    // pip's default timeout of 15 s can expire on a loaded host before the other installs start.
    setup.env("PIP_DEFAULT_TIMEOUT", "600").env("PIP_TIMEOUT", "600");
    fs::create_dir_all(sandbox.path("tmp")).unwrap();
    setup.env("TMPDIR", sandbox.path("tmp")).stderr(Stdio::null()).process_group(0);
    let mut child = setup.spawn().unwrap();

    server.set_nonblocking(true).unwrap();
    let deadline = Instant::now() + Duration::from_secs(600);
    let mut stream = loop {
        assert!(Instant::now() < deadline, "timed out waiting for pip to connect");
        assert_eq!(child.try_wait().unwrap(), None, "the install exited before its download");
        match server.accept() {
            Ok((stream, _)) => break stream,
            Err(_) => std::thread::sleep(Duration::from_millis(20)),
        }
    };
    BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
    let wheel = fs::read(&file).unwrap();
    write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", wheel.len()).unwrap();
    stream.write_all(&wheel[..wheel.len() / 2]).unwrap();
    (child, stream)
}

#[test]
fn first_build_installs_cpu_libraries_and_second_uses_cache() {
    let sandbox = Sandbox::with_wheels();
    assert_contains(
        &expect_success(&mut sandbox.fulmen_command(&["doctor"])).stdout,
        &["not installed", "pip"],
    );
    let first = expect_success(&mut sandbox.fulmen_command(&["run"]));
    assert_eq!(first.stdout, "42\n");
    assert_contains(&first.stderr, &["Downloading libtorch", "Installed"]);
    assert_eq!(sandbox.run_built_program(), "42");

    let install = sandbox.path("cache/fulmen").join(format_install_name("cpu"));
    assert_eq!(sandbox.list_directory(install.join("torch")), ["include", "lib", "version.py"]);
    let libraries = ["libc10.so", "libtorch.so", "libtorch_cpu.so"];
    assert_eq!(sandbox.list_directory(install.join("torch/lib")), libraries);
    assert_eq!(sandbox.list_directory(install.join("nvidia/cu13/lib")), ["libcudart.so.13"]);
    expect_success(sandbox.fulmen_command(&["build"]).env("PYTHON", "/absent"));

    fs::remove_file(install.join("torch/lib/libtorch_cpu.so")).unwrap();
    assert_eq!(expect_success(&mut sandbox.fulmen_command(&["run"])).stdout, "42\n");
    assert_cache_contains_only_cpu_install(&sandbox);
}

#[test]
fn cuda_dependencies_resolve_and_doctor_reports_missing_one() {
    let sandbox = Sandbox::with_wheels();
    let doctor = || {
        let mut doctor = sandbox.fulmen_command(&["doctor"]);
        doctor.env("FULMEN_CACHE_DIR", sandbox.path("custom"));
        doctor
    };
    expect_success(
        sandbox
            .fulmen_command(&["setup", "--cuda"])
            .env("FULMEN_CACHE_DIR", sandbox.path("custom")),
    );
    assert!(!sandbox.path("cache").exists());
    assert_contains(&expect_success(&mut doctor()).stdout, &["all resolved", "with CUDA in"]);

    let install = sandbox.path("custom").join(format_install_name("cuda"));
    fs::remove_file(install.join("nvidia/cu13/lib/libcublas.so.13")).unwrap();
    assert_contains(
        &expect_failure(&mut doctor()).stdout,
        &["libtorch_cuda.so cannot find libcublas"],
    );
}

#[test]
fn install_after_kill_succeeds_and_removes_temporary_files() {
    let sandbox = Sandbox::new();
    for _ in 0..2 {
        let (mut child, _stream) = start_stalled_install(&sandbox);
        send_signal("KILL", -i64::from(child.id()));
        child.wait().unwrap();
        assert_eq!(sandbox.list_directory("cache/fulmen"), ["lock", "staging"]);
    }
    expect_success(&mut sandbox.fulmen_command(&["setup"]));
    assert_cache_contains_only_cpu_install(&sandbox);
    assert_eq!(sandbox.list_directory("tmp"), [""; 0]);
}

#[test]
fn concurrent_installs_wait_for_orphaned_pip_and_download_once() {
    let sandbox = Sandbox::new();
    let (mut parent, stream) = start_stalled_install(&sandbox);
    parent.kill().unwrap();
    parent.wait().unwrap();

    let concurrent_installs = [(); 3].map(|()| {
        let mut child = sandbox.fulmen_command(&["setup"]).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
        assert_contains(&lines.next().unwrap(), &["Waiting for another install"]);
        (child, lines)
    });
    drop(stream);
    let mut download_count = 0;
    for (mut child, lines) in concurrent_installs {
        download_count += lines.filter(|line| line.contains("Downloading libtorch")).count();
        assert!(child.wait().unwrap().success());
    }
    assert_eq!(download_count, 1);
    assert_cache_contains_only_cpu_install(&sandbox);
}

#[test]
fn failure_after_first_wheel_leaves_no_partial_install() {
    let sandbox = Sandbox::with_wheels();
    sandbox.write("wheels/nvidia_cuda_runtime-13.2-py3-none-any.whl", "PK, truncated");
    let error = expect_failure(&mut sandbox.fulmen_command(&["build"])).stderr;
    assert_contains(&error, &["pip could not install cuda-toolkit", "set LIBTORCH to"]);
    assert_eq!(sandbox.list_directory("cache/fulmen"), ["lock"]);
}
