//! Detects a rank that has failed, died or hung, and propagates its rank and the cause to all ranks.
//!
//! Each rank writes a heartbeat to the store and monitors the next rank's. The first failure that
//! is recorded in the store is the one that all ranks report.

use super::launch::{self, Workers};
use super::tensor_backend::TensorBackend;
use crate::{Result, Span, console};
use fulmen_engine::base::RankFailure;
use fulmen_engine::distributed::World;
use fulmen_sys::c10d::{self, Store};
use serde::{Deserialize, Serialize};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// Timeouts are counted in ticks of this interval, so suspending the whole job triggers none.
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);
/// A rank or a store that is unresponsive for this long is considered dead.
pub(super) const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(15);
/// The shorter heartbeat timeout that applies after a connection error.
const DISCONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// After a failure, a rank that has not left the trainer call within this period exits its process.
const GRACE_PERIOD: Duration = Duration::from_secs(10);

fn to_ticks(duration: Duration) -> u32 {
    duration.div_duration_f64(HEARTBEAT_INTERVAL) as u32
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct Heartbeat {
    tick: u64,
    collective_count: u64,
}

pub(super) struct Health {
    world: World,
    store: Store,
    workers: Workers,
    failure: OnceLock<RankFailure>,
    is_store_lost: AtomicBool,
    /// Whether `check` has returned the failure to this rank's code as an error.
    pub is_raised: AtomicBool,
    /// The number of collectives that this rank has started.
    pub collective_count: AtomicU64,
}

impl Health {
    pub fn new(world: World, store: Store, workers: Workers) -> Arc<Self> {
        let (failure, is_store_lost, is_raised, collective_count) = Default::default();
        Arc::new(Self {
            world,
            store,
            workers,
            failure,
            is_store_lost,
            is_raised,
            collective_count,
        })
    }

    pub fn failure(&self) -> Option<&RankFailure> {
        self.failure.get()
    }

    /// Returns the recorded failure, if any, as an error.
    #[inline]
    pub fn check(&self) -> Result<()> {
        let Some(failure) = self.failure() else { return Ok(()) };
        self.is_raised.store(true, Relaxed);
        Err(failure.clone().into())
    }

    fn report_failure(&self, rank: usize, cause: String) {
        self.record_failure(RankFailure::new(rank, cause, 1));
    }

    /// Records `failure`, unless any rank has recorded an earlier one.
    pub fn record_failure(&self, failure: RankFailure) {
        if self.failure().is_none() {
            let first = serde_json::to_string(&failure)
                .map_err(Into::into)
                .and_then(|json| self.store.set_if_absent("failure", &json))
                .and_then(|()| self.read_failure());
            let _ = self.failure.set(first.ok().flatten().unwrap_or(failure));
        }
    }

    fn read_failure(&self) -> Result<Option<RankFailure>> {
        Ok(self.store.get("failure")?.map(|json| serde_json::from_str(&json)).transpose()?)
    }

    pub fn has_store(&self) -> bool {
        !self.is_store_lost.load(Relaxed)
    }

    fn mark_store_lost(&self) {
        self.is_store_lost.store(true, Relaxed);
        let cause = "its process died or its node is unreachable: the store does not respond";
        let _ = self.failure.set(RankFailure::new(0, cause.into(), 1));
    }

    fn read_heartbeat(&self, rank: usize) -> Result<Heartbeat> {
        let json = self.store.get(&format!("heartbeat{rank}"))?;
        Ok(json.map(|json| serde_json::from_str(&json)).transpose()?.unwrap_or_default())
    }

    /// One heartbeat per rank, or none if the store is lost.
    fn read_heartbeats(&self) -> Vec<Heartbeat> {
        let all: Result<_> = (0..self.world.size).map(|rank| self.read_heartbeat(rank)).collect();
        all.inspect_err(|_| self.mark_store_lost()).unwrap_or_default()
    }

    /// Attributes a collective's `error` to a rank whose heartbeat has stopped, else to this rank.
    pub fn report_collective_error(&self, error: &crate::Error) {
        let earlier = self.read_heartbeats();
        for _ in 0..to_ticks(DISCONNECT_TIMEOUT) {
            if self.failure().is_some() {
                return;
            }
            thread::sleep(HEARTBEAT_INTERVAL);
        }
        match self.read_heartbeats().iter().zip(earlier).position(|(now, earlier)| *now == earlier)
        {
            Some(rank) => self.report_failure(rank, "its process or its node died".to_owned()),
            None => self.report_failure(self.world.rank, format!("a collective failed: {error:#}")),
        }
    }

    /// The rank that has started the fewest collectives. A tie goes to a rank other than this one.
    fn find_straggler(&self, heartbeats: &[Heartbeat]) -> Option<usize> {
        (0..heartbeats.len())
            .min_by_key(|rank| (heartbeats[*rank].collective_count, *rank == self.world.rank))
    }

    /// Prints which rank a slow collective is waiting for. Only the lowest waiting rank prints.
    pub fn print_straggler(&self, timeout: Duration) {
        let heartbeats = self.read_heartbeats();
        let Some(straggler) = self.find_straggler(&heartbeats) else { return };
        let lowest_count = heartbeats[straggler].collective_count;
        let first_waiting = heartbeats.iter().position(|beat| beat.collective_count > lowest_count);
        if first_waiting == Some(self.world.rank) {
            console::print_line_on_any_rank(&format!(
                "Rank {} of {} is waiting for rank {straggler}, for up to {} (`rank_timeout`).",
                self.world.rank,
                self.world.size,
                Span::Time(timeout)
            ));
        }
    }

    /// Records a failure of the rank that has blocked a collective for `timeout`.
    pub fn report_straggler(&self, timeout: Duration) {
        if let Some(rank) = self.find_straggler(&self.read_heartbeats()) {
            let timeout = Span::Time(timeout);
            self.report_failure(
                rank,
                format!("it did not reach a collective within `rank_timeout` ({timeout}); if it is slow and not hung, raise `rank_timeout`"),
            );
        }
    }

    /// Writes this rank's heartbeat, and polls for a recorded failure and for exited workers.
    fn send_heartbeat(&self, tick: u64) -> Result<()> {
        let heartbeat = Heartbeat { tick, collective_count: self.collective_count.load(Relaxed) };
        let key = format!("heartbeat{}", self.world.rank);
        self.store.set(&key, &serde_json::to_string(&heartbeat)?)?;
        if let Some(failure) = self.read_failure()? {
            let _ = self.failure.set(failure);
        }
        if let Some((rank, cause)) = self.workers.find_exited_worker() {
            self.report_failure(rank, cause);
        }
        Ok(())
    }

    /// Reports the next rank once its heartbeat has stayed at `last_tick` for the timeout.
    fn check_heartbeat(&self, last_tick: &mut u64, stale_ticks: &mut u32) -> Result<()> {
        let next_rank = (self.world.rank + 1) % self.world.size;
        let tick = self.read_heartbeat(next_rank)?.tick;
        *stale_ticks =
            if std::mem::replace(last_tick, tick) == tick { *stale_ticks + 1 } else { 0 };
        if *stale_ticks >= to_ticks(HEARTBEAT_TIMEOUT) {
            let seconds = HEARTBEAT_TIMEOUT.as_secs();
            self.report_failure(next_rank, format!("it sent no heartbeat for {seconds} s"));
        }
        Ok(())
    }
}

/// Calls `on_tick` periodically on a new thread, until it returns false or the sender is dropped.
fn spawn_ticker(
    mut on_tick: impl FnMut() -> bool + Send + 'static,
) -> Result<(Sender<()>, JoinHandle<()>)> {
    let (sender, receiver) = channel();
    let run = move || {
        while on_tick()
            && receiver.recv_timeout(HEARTBEAT_INTERVAL) == Err(RecvTimeoutError::Timeout)
        {}
    };
    Ok((sender, thread::Builder::new().name("fulmen-watchdog".into()).spawn(run)?))
}

/// A heartbeat thread and a timer thread, which run until this is dropped. A request to a store on
/// an unreachable node blocks forever, so the timer thread makes no requests.
pub(super) struct Watchdog {
    health: Arc<Health>,
    heartbeat_thread: Option<(Sender<()>, JoinHandle<()>)>,
    _timer: Sender<()>,
}

impl Watchdog {
    pub fn start(health: Arc<Health>, tensor_backend: Weak<TensorBackend>) -> Result<Self> {
        let unanswered_ticks = Arc::new(AtomicU32::new(0));
        let heartbeat_thread = spawn_ticker({
            let (health, unanswered_ticks) = (health.clone(), unanswered_ticks.clone());
            let (mut tick, mut last_tick, mut stale_ticks) = (0, 0, 0);
            move || {
                tick += 1;
                health
                    .send_heartbeat(tick)
                    .and_then(|()| health.check_heartbeat(&mut last_tick, &mut stale_ticks))
                    .unwrap_or_else(|_| health.mark_store_lost());
                unanswered_ticks.store(0, Relaxed);
                health.failure().is_none()
            }
        })?;
        let (_timer, _) = spawn_ticker({
            let (health, mut grace_ticks) = (health.clone(), to_ticks(GRACE_PERIOD));
            let mut tensor_backend = Some(tensor_backend);
            move || {
                let Some(failure) = health.failure() else {
                    if unanswered_ticks.fetch_add(1, Relaxed) >= to_ticks(HEARTBEAT_TIMEOUT) {
                        health.mark_store_lost();
                    }
                    return true;
                };
                // The main thread may be blocked on an NCCL kernel. The abort can block too.
                if let Some(backend) = tensor_backend.take().and_then(|weak| weak.upgrade()) {
                    let _ = thread::Builder::new().spawn(move || backend.abort());
                }
                if grace_ticks == 0 {
                    if !launch::is_worker() {
                        console::print_line_on_any_rank(&format!("error: {failure}"));
                    }
                    health.workers.kill_workers();
                    c10d::exit_now(1);
                }
                grace_ticks -= 1;
                true
            }
        })?;
        Ok(Self { health, heartbeat_thread: Some(heartbeat_thread), _timer })
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        let Some((sender, thread)) = self.heartbeat_thread.take() else { return };
        drop(sender);
        while !thread.is_finished() && self.health.has_store() {
            thread::sleep(Duration::from_millis(1));
        }
    }
}
