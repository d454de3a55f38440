//! Launcher environments other than `torchrun`'s, and slow or incomplete rendezvous.

use super::{
    SCENARIO_VARIABLE, find_free_port, get_scenario, get_test_name, spawn_subprocess,
    wait_for_output,
};
use crate::support::*;
use std::process::{Command, Stdio};
use std::time::Duration;

/// The variables that Kubeflow sets in each pod. There is no `LOCAL_RANK`.
fn make_kubeflow_variables(rank: usize, size: usize, port: u16) -> Vec<(&'static str, String)> {
    vec![
        ("RANK", rank.to_string()),
        ("WORLD_SIZE", size.to_string()),
        ("MASTER_ADDR", "127.0.0.1".to_owned()),
        ("MASTER_PORT", port.to_string()),
    ]
}

/// Runs the calling test as a job of two pods, and asserts that both succeed.
fn run_two_pods(extra_variables: &[(&'static str, String)]) {
    let port = find_free_port();
    let pods = [0, 1].map(|rank| {
        let variables = [&make_kubeflow_variables(rank, 2, port), extra_variables].concat();
        spawn_subprocess(&rank.to_string(), &variables)
    });
    for (status, output) in pods.map(wait_for_output) {
        assert_eq!(status, Some(0), "{output}");
    }
}

/// The final weight, which is minus the sum of the steps' means and so depends on the world size.
fn fit_toy(mut trainer: fulmen::Trainer) -> f64 {
    let mut task = Toy::new();
    trainer.fit(&mut task, create_scalar_loader(&[1.0, 3.0, 5.0, 7.0])).unwrap();
    task.weight()
}

#[test]
fn ranks_without_local_rank_form_one_job() {
    let Some(rank) = get_scenario() else { return run_two_pods(&[]) };
    assert_eq!(fulmen::distributed::is_main_process(), rank == "0");
    assert_eq!(fit_toy(create_bare_trainer()), -8.0);
}

#[test]
fn each_pod_without_local_rank_spawns_its_devices() {
    match get_scenario() {
        None => run_two_pods(&[]),
        Some(_) => assert_eq!(fit_toy(create_bare_trainer().devices(2)), -4.0),
    }
}

#[test]
fn ranks_connect_when_reverse_dns_exceeds_the_heartbeat_timeout() {
    const SLOW_RESOLVER: &str = "#include <unistd.h>
        int getnameinfo() { static int calls; if (!calls++) sleep(16); return -3; }";
    if get_scenario().is_some() {
        return assert_eq!(fit_toy(create_bare_trainer()), -8.0);
    }
    let directory = create_temp_dir();
    let [source, library] = ["resolver.c", "resolver.so"].map(|name| directory.path().join(name));
    std::fs::write(&source, SLOW_RESOLVER).unwrap();
    let compiler =
        Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([&library, &source]).status();
    assert!(compiler.unwrap().success());
    run_two_pods(&[("LD_PRELOAD", library.display().to_string())]);
}

#[test]
fn waiting_ranks_name_the_missing_rank() {
    if let Some(rank) = get_scenario() {
        let mut trainer = create_bare_trainer().rank_timeout(Duration::from_secs(20));
        let expected = if rank == "0" { "rank 2 did not join at 127.0.0.1:" } else { "127.0.0.1:" };
        return assert_fails(
            trainer.fit(&mut Toy::new(), create_scalar_loader(&[1.0])),
            &[expected],
        );
    }
    let (port, unserved_port) = (find_free_port(), find_free_port());
    // Two ranks of a job that lacks rank 2, and one rank of a job that lacks rank 0.
    let processes =
        [(0, port, 2), (1, port, 2), (2, unserved_port, 0)].map(|(rank, port, missing)| {
            let process =
                spawn_subprocess(&rank.to_string(), &make_kubeflow_variables(rank, 3, port));
            (process, format!("Rank {rank} of 3 is waiting for rank {missing} at 127.0.0.1:{port}"))
        });
    for (process, expected) in processes {
        let (status, output) = wait_for_output(process);
        assert!(status == Some(0) && output.contains(&expected), "{output}");
    }
}

#[test]
fn command_in_an_srun_shell_runs_in_one_process() {
    match get_scenario().as_deref() {
        Some("interactive") => {
            return assert_eq!(
                fit_toy(create_bare_trainer().rank_timeout(Duration::from_secs(1))),
                -16.0
            );
        }
        Some(_) => {
            let result = create_bare_trainer()
                .rank_timeout(Duration::from_secs(1))
                .fit(&mut Toy::new(), create_scalar_loader(&[1.0]));
            return assert_fails(result, &["ranks [1, 2, 3] did not join"]);
        }
        None => {}
    }
    let program = std::env::current_exe().unwrap();
    let command =
        format!("'{}' {} --exact --nocapture; exit $?", program.display(), get_test_name());
    // `script` provides the terminal. A wrapper script under `srun --pty` runs in every task.
    for (scenario, shell) in [("interactive", "sh -ic"), ("wrapper script", "sh -c")] {
        let mut script = Command::new("script");
        script.args(["-qec", &format!("exec {shell} \"$TEST_COMMAND\""), "/dev/null"]);
        script.env(SCENARIO_VARIABLE, scenario).env("TEST_COMMAND", &command);
        script.env("MASTER_PORT", find_free_port().to_string()).envs([
            ("SHELL", "/bin/sh"),
            ("SLURM_PROCID", "0"),
            ("SLURM_LOCALID", "0"),
            ("SLURM_STEP_NUM_TASKS", "4"),
            ("SLURM_STEP_TASKS_PER_NODE", "4"),
            ("SLURM_PTY_PORT", "40405"),
        ]);
        let child =
            script.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let (status, output) = wait_for_output(child.unwrap());
        assert!(status == Some(0) && output.contains("1 passed"), "{output}");
    }
}
