//! Derives a process's rank and the store's address from the options and the launcher's variables.

use super::World;
use crate::config_error;
use crate::options::TrainerOptions;
use anyhow::{Context as _, Result};
use serde::{Deserialize, Serialize};
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use xxhash_rust::xxh3::xxh3_64;

/// The environment variable that passes a [`Placement`] to a worker process.
pub const PLACEMENT_VARIABLE: &str = "FULMEN_RANK";
/// The default `MASTER_PORT` of `torch.distributed`.
const DEFAULT_PORT: u16 = 29500;

/// Reads an environment variable.
pub type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

/// An environment variable's value. An empty one counts as unset.
pub fn read_variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// A process's position in a job, and how it reaches the other ranks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    /// Its rank and the world size.
    pub world: World,
    /// With port 0, rank 0 picks a free port.
    pub store_address: SocketAddr,
    /// The launcher serves the store instead of rank 0.
    pub uses_launcher_store: bool,
    /// All ranks are on one node.
    pub is_single_node: bool,
    /// Separates the keys of jobs that share a store.
    pub job_id: String,
    /// The number of worker processes that this rank spawns. They get the following ranks.
    pub worker_count: usize,
}

/// The names of the environment variables that a launcher sets.
struct Launcher {
    name: &'static str,
    rank: &'static str,
    size: &'static str,
    local_rank: &'static str,
    /// Its value starts with the number of ranks on this node, as in SLURM's `2(x4)`.
    local_size: &'static str,
    job_id: &'static [&'static str],
}

/// Innermost launcher first, because `srun` may start `torchrun`.
const LAUNCHERS: [Launcher; 4] = [
    Launcher {
        name: "torchrun",
        rank: "RANK",
        size: "WORLD_SIZE",
        local_rank: "LOCAL_RANK",
        local_size: "LOCAL_WORLD_SIZE",
        job_id: &[],
    },
    Launcher {
        name: "mpirun",
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
        job_id: &["PMIX_NAMESPACE"],
    },
    Launcher {
        name: "mpirun",
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        local_rank: "MPI_LOCALRANKID",
        local_size: "MPI_LOCALNRANKS",
        job_id: &[],
    },
    // A batch script also has SLURM_NTASKS, but only `srun` sets the step's variables.
    Launcher {
        name: "srun",
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        local_rank: "SLURM_LOCALID",
        local_size: "SLURM_STEP_TASKS_PER_NODE",
        job_id: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

fn parse_variable<T: std::str::FromStr>(env: Environment, name: &str) -> Result<Option<T>> {
    let parse = |text: String| {
        text.trim()
            .parse()
            .map_err(|_| config_error!("{name} is `{text}`, which is not a valid number"))
    };
    env(name).map(parse).transpose()
}

/// The values of a rank variable and its size variable, if both are set.
fn parse_rank_and_size(
    env: Environment,
    rank_name: &str,
    size_name: &str,
) -> Result<Option<(usize, usize)>> {
    if env(rank_name).is_none() || env(size_name).is_none() {
        return Ok(None);
    }
    match parse_variable(env, rank_name)?.zip(parse_variable(env, size_name)?) {
        Some((rank, size)) if rank >= size => {
            Err(config_error!("{rank_name} must be below {size_name} ({size}), got {rank}"))
        }
        values => Ok(values),
    }
}

/// Whether an interactive shell started this process: it has a controlling terminal, and job
/// control moved it out of the session leader's process group.
fn is_interactive_job() -> bool {
    let stat = std::fs::read_to_string("/proc/self/stat").unwrap_or_default();
    let fields = Vec::from_iter(stat.rsplit(')').next().unwrap_or_default().split_whitespace());
    matches!(fields[..], [_state, _parent, group, session, terminal, ..] if terminal != "0" && group != session)
}

/// The launcher that started this process as one of several ranks, if any.
fn detect_launcher(env: Environment) -> Result<Option<(&'static Launcher, World)>> {
    for launcher in LAUNCHERS.iter().filter(|launcher| env(launcher.local_rank).is_some()) {
        let Some((rank, size)) = parse_rank_and_size(env, launcher.rank, launcher.size)? else {
            continue;
        };
        // `srun -n4 --pty bash` describes four tasks, but only task 0 runs the typed command.
        let is_srun_shell =
            launcher.name == "srun" && env("SLURM_PTY_PORT").is_some() && is_interactive_job();
        let local_rank = parse_variable(env, launcher.local_rank)?.unwrap_or_default();
        return Ok(
            (size > 1 && !is_srun_shell).then_some((launcher, World { rank, local_rank, size }))
        );
    }
    Ok(None)
}

/// The node index and node count under a launcher that starts one process per node and sets no
/// `LOCAL_RANK`, as Kubeflow does.
fn detect_node_launcher(env: Environment) -> Result<Option<(usize, usize)>> {
    Ok(parse_rank_and_size(env, "RANK", "WORLD_SIZE")?.filter(|(_, size)| *size > 1))
}

/// Whether this process is rank 0, or is not part of a multi-process job.
pub fn is_main(env: Environment) -> bool {
    let rank = match detect_launcher(env) {
        Ok(Some((_, world))) => world.rank,
        _ => detect_node_launcher(env).ok().flatten().map_or(0, |(rank, _)| rank),
    };
    rank == 0 && env(PLACEMENT_VARIABLE).is_none()
}

/// This process's placement, or `None` for a single-process run. With `force_group`, a
/// single-process run gets a world of size 1 instead.
pub fn resolve_placement(
    options: &TrainerOptions,
    env: Environment,
    force_group: bool,
) -> Result<Option<Placement>> {
    let (devices, num_nodes) = (options.devices.count(), options.num_nodes.map(|n| n as usize));
    if let Some((launcher, world)) = detect_launcher(env)? {
        return resolve_launched_placement(launcher, world, devices, num_nodes, env).map(Some);
    }
    let (node_rank, node_count) = resolve_node(num_nodes, env)?;
    let device_count = devices.unwrap_or(1);
    let size = device_count * node_count;
    if let Some(json) = env(PLACEMENT_VARIABLE) {
        return Ok(Some(serde_json::from_str(&json)?).filter(|_| size > 1));
    }
    let store_address = match node_count {
        1 => (Ipv4Addr::LOCALHOST, 0).into(),
        _ => resolve_master(env("MASTER_ADDR"), DEFAULT_PORT, env)?,
    };
    // Processes that reach rank 0 over loopback share its node, and each needs a different GPU.
    let shares_node = devices.is_none() && num_nodes.is_none() && store_address.ip().is_loopback();
    let local_rank = if shares_node { node_rank } else { 0 };
    Ok((size > 1 || force_group).then(|| Placement {
        world: World { rank: node_rank * device_count, local_rank, size },
        store_address,
        uses_launcher_store: false,
        is_single_node: node_count == 1,
        job_id: String::new(),
        worker_count: device_count - 1,
    }))
}

/// The node index and node count when fulmen spawns the ranks of each node.
fn resolve_node(num_nodes: Option<usize>, env: Environment) -> Result<(usize, usize)> {
    if let Some(count) = num_nodes.filter(|count| *count > 1)
        && let Some(rank) = parse_variable(env, "NODE_RANK")?
    {
        return match rank < count {
            true => Ok((rank, count)),
            false => {
                Err(config_error!("NODE_RANK must be below `num_nodes` ({count}), got {rank}"))
            }
        };
    }
    match (detect_node_launcher(env)?, num_nodes) {
        (Some((_, size)), Some(count)) if count != size => Err(config_error!(
            "`num_nodes` is {count}, but WORLD_SIZE is {size} and LOCAL_RANK is unset, which \
             describes {size} nodes: omit `num_nodes`, or unset RANK and WORLD_SIZE"
        )),
        (Some(node), _) => Ok(node),
        (None, None | Some(1)) => Ok((0, 1)),
        (None, Some(count)) => Err(config_error!(
            "`num_nodes` is {count}: start the program with torchrun, mpirun or srun, or on each \
             node with NODE_RANK (0 to {}) and MASTER_ADDR (the address of node 0)",
            count - 1
        )),
    }
}

fn resolve_launched_placement(
    launcher: &Launcher,
    world: World,
    devices: Option<usize>,
    num_nodes: Option<usize>,
    env: Environment,
) -> Result<Placement> {
    let parse_prefix =
        |text: String| text.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok();
    let local_size: Option<usize> = env(launcher.local_size).and_then(parse_prefix);
    let ranks_per_node = devices.or(local_size);
    if devices.zip(local_size).is_some_and(|(requested, started)| requested != started)
        || num_nodes.zip(ranks_per_node).is_some_and(|(nodes, ranks)| nodes * ranks != world.size)
    {
        let format_count = |count: Option<usize>| count.map_or("auto".into(), |n| n.to_string());
        return Err(config_error!(
            "{} started {} ranks{}, which conflicts with `devices` ({}) and `num_nodes` ({}): omit both options",
            launcher.name,
            world.size,
            local_size.map_or(String::new(), |count| format!(", {count} on this node")),
            format_count(devices),
            format_count(num_nodes)
        ));
    }
    let is_single_node = ranks_per_node == Some(world.size);
    let uses_launcher_store = env("TORCHELASTIC_USE_AGENT_STORE").as_deref() == Some("True");
    let job_id = launcher.job_id.iter().filter_map(|name| env(name)).collect::<Vec<_>>().join(".");
    // Below the ephemeral port range, and different for jobs that share a node.
    let default_port = match job_id.is_empty() {
        true => DEFAULT_PORT,
        false => 20000 + (xxh3_64(job_id.as_bytes()) % 9000) as u16,
    };
    let host = match is_single_node && !uses_launcher_store {
        true => Some(Ipv4Addr::LOCALHOST.to_string()),
        false => env("MASTER_ADDR")
            .or_else(|| env("SLURM_STEP_NODELIST").map(|list| parse_first_host(&list))),
    };
    Ok(Placement {
        world,
        store_address: resolve_master(host, default_port, env)?,
        uses_launcher_store,
        is_single_node,
        job_id,
        worker_count: 0,
    })
}

/// The first hostname of a SLURM host list such as `rack[1-2]-gpu[03-05,9],login`.
fn parse_first_host(list: &str) -> String {
    let mut segments = list.split('[');
    let mut host = segments.next().unwrap_or_default().to_owned();
    for (range, suffix) in segments.filter_map(|segment| segment.split_once(']')) {
        host.extend(range.split([',', '-']).next().into_iter().chain([suffix]));
    }
    host.split(',').next().unwrap_or_default().to_owned()
}

fn resolve_master(host: Option<String>, default_port: u16, env: Environment) -> Result<SocketAddr> {
    let host = host.ok_or_else(|| {
        config_error!(
            "the job spans several nodes: set MASTER_ADDR to the address of rank 0's node"
        )
    })?;
    let port = parse_variable(env, "MASTER_PORT")?.unwrap_or(default_port);
    let describe_error = || format!("could not resolve rank 0's host `{host}`: check MASTER_ADDR");
    let addresses = (host.trim(), port).to_socket_addrs().with_context(describe_error)?;
    addresses.min_by_key(SocketAddr::is_ipv6).with_context(describe_error)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_environment(variables: &str) -> impl Fn(&str) -> Option<String> {
        move |name| {
            let mut pairs = variables.split_whitespace().filter_map(|pair| pair.split_once('='));
            pairs.find(|(key, _)| *key == name).map(|(_, value)| value.to_owned())
        }
    }

    fn resolve_from(
        variables: &str,
        devices: Option<usize>,
        num_nodes: Option<u32>,
    ) -> Result<Option<Placement>> {
        let devices = devices.map(Into::into).unwrap_or_default();
        let options = TrainerOptions { devices, num_nodes, ..Default::default() };
        resolve_placement(&options, &parse_environment(variables), false)
    }

    const SRUN: &str = "SLURM_PROCID=3 SLURM_LOCALID=1 SLURM_STEP_NUM_TASKS=4 SLURM_JOB_ID=7 \
        SLURM_STEP_TASKS_PER_NODE=2(x2) SLURM_STEP_NODELIST=127.0.0.[5-6]";
    /// The address is only parsed. It is in the range that is reserved for documentation.
    const KUBEFLOW: &str = "RANK=2 WORLD_SIZE=3 MASTER_ADDR=192.0.2.1";

    #[test]
    fn srun_variables_give_the_rank_and_the_first_host() {
        // A batch script's `export RANK=$SLURM_PROCID` has the same value in all tasks.
        let variables = format!("{SRUN} RANK=0 WORLD_SIZE=4");
        let placement = resolve_from(&variables, Some(2), Some(2)).unwrap().unwrap();
        assert_eq!(placement.world, World { rank: 3, local_rank: 1, size: 4 });
        assert_eq!(placement.store_address.ip().to_string(), "127.0.0.5");
        assert_eq!(placement.worker_count, 0);
        assert_eq!(parse_first_host("rack[1-2]-gpu[03-05,9],login"), "rack1-gpu03");
        assert_eq!(parse_first_host("login,gpu[1-2]"), "login");
    }

    #[test]
    fn batch_script_without_srun_runs_in_one_process() {
        let variables = "SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=4";
        assert_eq!(resolve_from(variables, None, None).unwrap(), None);
    }

    #[test]
    fn single_node_job_uses_loopback_and_ignores_master_addr() {
        let variables = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK=1 \
            OMPI_COMM_WORLD_LOCAL_SIZE=2 MASTER_ADDR=127.0.0.9";
        let placement = resolve_from(variables, None, None).unwrap().unwrap();
        assert_eq!(placement.store_address.ip(), Ipv4Addr::LOCALHOST);
    }

    #[test]
    fn rank_without_local_rank_is_a_node_index() {
        let explicit_node = format!("{KUBEFLOW} NODE_RANK=1");
        for (variables, devices, num_nodes, expected) in [
            (KUBEFLOW, None, None, [2, 0, 3, 0]),
            (KUBEFLOW, Some(4), Some(3), [8, 0, 12, 3]),
            (&explicit_node, Some(2), Some(2), [2, 0, 4, 1]),
            ("RANK=2 WORLD_SIZE=3 MASTER_ADDR=127.0.0.1", None, None, [2, 2, 3, 0]),
        ] {
            let Placement { world, worker_count, .. } =
                resolve_from(variables, devices, num_nodes).unwrap().unwrap();
            assert_eq!([world.rank, world.local_rank, world.size, worker_count], expected);
            assert!(!is_main(&parse_environment(variables)));
        }
    }

    #[test]
    fn invalid_layout_is_rejected_with_the_fix() {
        for (variables, devices, num_nodes, expected) in [
            (SRUN, Some(4), None, "srun started 4 ranks, 2 on this node"),
            (SRUN, None, Some(3), "`num_nodes` (3): omit both options"),
            (KUBEFLOW, None, Some(1), "`num_nodes` is 1, but WORLD_SIZE is 3"),
            ("", Some(2), Some(2), "NODE_RANK (0 to 1)"),
            ("NODE_RANK=2", None, Some(2), "NODE_RANK must be below `num_nodes` (2), got 2"),
            ("RANK=2 LOCAL_RANK=0 WORLD_SIZE=2", None, None, "RANK must be below WORLD_SIZE"),
            ("RANK=0 LOCAL_RANK=0 WORLD_SIZE=two", None, None, "WORLD_SIZE is `two`"),
            ("RANK=0 LOCAL_RANK=0 WORLD_SIZE=2", None, None, "set MASTER_ADDR"),
            ("RANK=0 WORLD_SIZE=2", None, None, "set MASTER_ADDR"),
        ] {
            let message = resolve_from(variables, devices, num_nodes).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
