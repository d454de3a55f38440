//! The store and the worker processes that persist across trainer calls, and each call's rendezvous.

use super::launch::{self, Workers};
use super::watchdog::HEARTBEAT_TIMEOUT;
use crate::{Result, Span, console};
use anyhow::{Context as _, bail};
use fulmen_engine::distributed::cluster::{Placement, read_variable};
use fulmen_sys::c10d::Store;
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream, UdpSocket};
use std::ops::ControlFlow::{self, Break, Continue};
use std::time::{Duration, Instant};

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(5);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How long a rank waits in a rendezvous before it prints which ranks are missing.
const WAIT_MESSAGE_DELAY: Duration = Duration::from_secs(10);

/// Calls `poll` with backoff until it returns a value. Returns `None` after `timeout`.
pub(super) fn poll_until<T>(
    timeout: Duration,
    mut poll: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    let start = Instant::now();
    loop {
        let value = poll()?;
        if value.is_some() || start.elapsed() >= timeout {
            return Ok(value);
        }
        std::thread::sleep((start.elapsed() / 50).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL));
    }
}

/// Calls `poll` until it breaks with a value. It continues with the ranks that are still missing,
/// which are printed after a delay and named in the timeout error.
fn wait_for_ranks<T>(
    placement: &Placement,
    timeout: Duration,
    mut poll: impl FnMut() -> Result<ControlFlow<T, Vec<usize>>>,
) -> Result<T> {
    let Placement { world, store_address, .. } = placement;
    let (start, mut missing, mut has_printed) = (Instant::now(), String::new(), false);
    let value = poll_until(timeout, || {
        missing = match poll()? {
            Break(value) => return Ok(Some(value)),
            Continue(ranks) if ranks.len() == 1 => format!("rank {}", ranks[0]),
            Continue(ranks) => format!("ranks {ranks:?}"),
        };
        if !has_printed && start.elapsed() >= WAIT_MESSAGE_DELAY.min(timeout / 2) {
            has_printed = true;
            console::print_line_on_any_rank(&format!(
                "Rank {} of {} is waiting for {missing} at {store_address}, for up to {} (`rank_timeout`).",
                world.rank,
                world.size,
                Span::Time(timeout)
            ));
        }
        Ok(None)
    })?;
    value.with_context(|| {
        let timeout = Span::Time(timeout);
        format!("{missing} did not join at {store_address} within `rank_timeout` ({timeout})")
    })
}

pub(super) struct WorkerGroup {
    pub placement: Placement,
    store: Store,
    pub workers: Workers,
    call_count: u64,
}

/// The result of a rendezvous: three connections to the store, under a new key prefix. A connection
/// serves one request at a time, and the backends' requests can block for long.
pub(super) struct CallStores {
    pub main: Store,
    pub health: Store,
    pub backends: Store,
}

impl Drop for WorkerGroup {
    fn drop(&mut self) {
        self.workers.shut_down_workers();
    }
}

/// c10d does reverse DNS lookups while it connects, and counts them against the store's timeout.
/// A long timeout is safe, because the watchdog detects a dead store independently.
fn get_store_timeout(rank_timeout: Duration) -> Duration {
    rank_timeout.max(HEARTBEAT_TIMEOUT)
}

impl WorkerGroup {
    /// Serves the store or connects to it, and spawns this node's workers.
    pub fn start(mut placement: Placement, timeout: Duration) -> Result<Self> {
        launch::monitor_parent();
        let address = placement.store_address;
        let store = if placement.world.rank == 0 && !placement.uses_launcher_store {
            let listener = TcpListener::bind(address).with_context(|| {
                format!("rank 0 could not listen on {address}: check MASTER_ADDR, or choose another MASTER_PORT")
            })?;
            placement.store_address = listener.local_addr()?;
            Store::serve(listener, get_store_timeout(timeout))?
        } else {
            // Probes the port first, because c10d logs a stack trace for each failed attempt.
            wait_for_ranks(&placement, timeout, || {
                let probe = TcpStream::connect_timeout(&address, WAIT_MESSAGE_DELAY);
                Ok(if probe.is_ok() { Break(()) } else { Continue(vec![0]) })
            })?;
            Store::connect(address, get_store_timeout(timeout))?
        };
        let group = Self { placement, store, workers: Workers::default(), call_count: 0 };
        group.workers.spawn_workers(&group.placement)?;
        Ok(group)
    }

    /// Blocks until all ranks have called it for the same trainer call.
    pub fn rendezvous(&mut self, timeout: Duration) -> Result<CallStores> {
        if self.call_count > 0 {
            self.workers.release_workers();
        }
        self.call_count += 1;
        let Placement { world, store_address, .. } = self.placement;
        let key_prefix = format!("fulmen/{}/{}", self.placement.job_id, self.call_count);
        let store = self.store.with_prefix(&key_prefix)?;
        let describe_store_error =
            || format!("rank 0 failed: the store at {store_address} is unreachable");
        // `connect` would retry until its timeout if the server has exited since the last call.
        store.get("nonce0").with_context(describe_store_error)?;
        // Connects before the handshake, so that slow DNS cannot delay a rank's first heartbeat.
        let connect = || Store::connect(store_address, get_store_timeout(timeout));
        let (health, backends) = (connect()?, connect()?);

        let nonce = format!("{:x}", RandomState::new().hash_one(world.rank));
        store.set(&format!("nonce{}", world.rank), &nonce)?;
        let mut missing = Vec::from_iter(1..world.size);
        let session_id = wait_for_ranks(&self.placement, timeout, || {
            if let Some((rank, cause)) = self.workers.find_exited_worker() {
                bail!("rank {rank} failed: {cause} before it joined this trainer call");
            }
            let progress = match world.rank {
                0 => poll_as_rank_zero(&store, &nonce, &mut missing),
                rank => poll_as_other_rank(&store, &nonce, rank),
            };
            progress.with_context(describe_store_error)
        })?;
        let prefix = format!("{key_prefix}/{session_id}");
        Ok(CallStores {
            main: self.store.with_prefix(&prefix)?,
            health: health.with_prefix(&prefix)?,
            backends: backends.with_prefix(&prefix)?,
        })
    }

    /// The address that Gloo listens on: loopback on a single node, `None` if `GLOO_SOCKET_IFNAME`
    /// is set, and otherwise that of the interface that routes to rank 0.
    pub fn find_listen_address(&self) -> Result<Option<IpAddr>> {
        let Placement { store_address, is_single_node, .. } = self.placement;
        if is_single_node {
            return Ok(Some(Ipv4Addr::LOCALHOST.into()));
        }
        if read_variable("GLOO_SOCKET_IFNAME").is_some() {
            return Ok(None);
        }
        // Connecting a UDP socket sends no packet. It only makes the kernel select a route.
        let unspecified: IpAddr = match store_address.is_ipv4() {
            true => Ipv4Addr::UNSPECIFIED.into(),
            false => Ipv6Addr::UNSPECIFIED.into(),
        };
        let socket = UdpSocket::bind((unspecified, 0))?;
        socket.connect(store_address)?;
        Ok(Some(socket.local_addr()?.ip()))
    }
}

/// A launcher's store may hold stale keys from before a restart. Rank 0 therefore replies to each
/// rank's nonce with its own, which becomes the session id that prefixes all later keys.
fn poll_as_rank_zero(
    store: &Store,
    session_id: &str,
    missing: &mut Vec<usize>,
) -> Result<ControlFlow<String, Vec<usize>>> {
    let mut still_missing = Vec::new();
    for &rank in &*missing {
        if let Some(nonce) = store.get(&format!("nonce{rank}"))? {
            store.set(&format!("reply/{nonce}"), session_id)?;
        }
        if store.get(&format!("{session_id}/joined{rank}"))?.is_none() {
            still_missing.push(rank);
        }
    }
    *missing = still_missing;
    store.set(&format!("{session_id}/missing"), &serde_json::to_string(missing)?)?;
    Ok(if missing.is_empty() { Break(session_id.to_owned()) } else { Continue(missing.clone()) })
}

fn poll_as_other_rank(
    store: &Store,
    nonce: &str,
    rank: usize,
) -> Result<ControlFlow<String, Vec<usize>>> {
    let Some(session_id) = store.get(&format!("reply/{nonce}"))? else {
        return Ok(Continue(vec![0]));
    };
    store.set(&format!("{session_id}/joined{rank}"), "true")?;
    let Some(json) = store.get(&format!("{session_id}/missing"))? else {
        return Ok(Continue(vec![0]));
    };
    let missing: Vec<usize> = serde_json::from_str(&json)?;
    Ok(if missing.is_empty() { Break(session_id) } else { Continue(missing) })
}
