//! Multi-rank runs, with real processes on loopback.
//!
//! The trainer spawns this binary as workers that run only the calling test. Each worker re-executes
//! the test, including its assertions, up to the last trainer call.

mod faults;
mod launchers;
mod metrics;
#[cfg(feature = "parquet")]
mod parquet_stream;
mod resume;
mod updates;
mod workers;

use fulmen::distributed::{DataParallel, is_main_process};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

const SCENARIO_VARIABLE: &str = "FULMEN_TEST_SCENARIO";

/// Uses one bucket per parameter, so that all-reduces overlap the backward pass.
fn make_strategies() -> [DataParallel; 4] {
    [DataParallel::ddp(), DataParallel::dp(), DataParallel::zero1(), DataParallel::zero2()]
        .map(|strategy| strategy.bucket_bytes(16))
}

fn get_test_name() -> String {
    std::thread::current().name().unwrap().to_owned()
}

/// A directory that all processes of a test share. The top-level process empties it.
fn get_shared_directory() -> PathBuf {
    let directory =
        PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(get_test_name().replace("::", "-"));
    if is_main_process() && get_scenario().is_none() {
        let _ = std::fs::remove_dir_all(&directory);
        std::fs::create_dir_all(&directory).unwrap();
    }
    directory
}

/// The scenario that was passed to [`spawn_subprocess`], or `None` in the top-level process.
fn get_scenario() -> Option<String> {
    std::env::var(SCENARIO_VARIABLE).ok()
}

/// Re-runs the calling test in a subprocess.
fn spawn_subprocess(scenario: &str, variables: &[(&str, String)]) -> Child {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args([&get_test_name(), "--exact", "--nocapture"])
        .env(SCENARIO_VARIABLE, scenario)
        .envs(variables.iter().cloned());
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// The exit status and the output. Workers inherit the pipes, so this also waits for them to exit.
fn wait_for_output(child: Child) -> (Option<i32>, String) {
    let output = child.wait_with_output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[track_caller]
fn run_scenario(scenario: &str) -> String {
    let (status, output) = wait_for_output(spawn_subprocess(scenario, &[]));
    assert_eq!(status, Some(0), "{output}");
    output
}

/// The variables that `torchrun` sets for one of four ranks on two nodes.
fn make_torchrun_variables(rank: usize, port: u16) -> Vec<(&'static str, String)> {
    let numbers = [
        ("RANK", rank),
        ("LOCAL_RANK", rank % 2),
        ("WORLD_SIZE", 4),
        ("LOCAL_WORLD_SIZE", 2),
        ("MASTER_PORT", port.into()),
    ];
    let numbers = numbers.map(|(name, number)| (name, number.to_string()));
    numbers.into_iter().chain([("MASTER_ADDR", "127.0.0.1".to_owned())]).collect()
}

fn find_free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}
