//! A rank's membership in the group for one trainer call, from the rendezvous to the shutdown.

use super::Group;
use super::group::Link;
use super::launch::{self, Workers};
use super::tensor_backend::TensorBackend;
use super::watchdog::{Health, Watchdog};
use super::worker_group::{WorkerGroup, poll_until};
use crate::{Error, Interrupted, Result, Span, Stage, TrainerOptions};
use anyhow::bail;
use fulmen_engine::config_error;
use fulmen_engine::distributed::Topic;
use fulmen_engine::distributed::cluster::{self, read_variable};
use fulmen_engine::options::StrategyName;
use fulmen_sys::c10d::Store;
use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// How long each node's first rank waits for the other ranks to leave a trainer call.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(4);

thread_local! {
    static WORKER_GROUP: RefCell<Option<WorkerGroup>> = const { RefCell::new(None) };
    static IS_IN_CALL: Cell<bool> = const { Cell::new(false) };
}

pub(crate) struct Membership {
    pub group: Group,
    health: Arc<Health>,
    tensor_backend: Arc<TensorBackend>,
    watchdog: Watchdog,
    store: Store,
    workers: Workers,
}

impl Membership {
    /// Spawns the workers if necessary and blocks until all ranks have joined. Returns `None` for a
    /// single-process call. `checks_resume` is true for the calls that `check_resume` makes.
    pub fn join(
        options: &TrainerOptions,
        stage: Stage,
        checks_resume: bool,
    ) -> Result<Option<Self>> {
        // A nested trainer, called from a hook, runs on the calling rank only.
        if IS_IN_CALL.get() {
            return Ok(None);
        }
        // Under a launcher, one rank may evaluate alone, but independent fits are a user error.
        let is_single_process = options.devices.count() == Some(1) && options.num_nodes == Some(1);
        let force_group = options.strategy != StrategyName::Auto;
        let placement = match is_single_process && stage != Stage::Fit {
            true => None,
            false => cluster::resolve_placement(options, &read_variable, force_group)?,
        };
        let Some(placement) = placement else { return Ok(None) };
        let size = placement.world.size;
        if checks_resume && size > 1 {
            return Err(config_error!(
                "a resume check runs in one process, but the run has {size} ranks: set `devices` to 1"
            ));
        }
        let Span::Time(timeout) = options.rank_timeout else {
            bail!("`rank_timeout` must be a duration, got {}", options.rank_timeout)
        };
        // A world of size 1 has no workers, and caching it would block a later, larger world.
        if size == 1 {
            return Self::connect(&mut WorkerGroup::start(placement, timeout)?, timeout).map(Some);
        }
        crate::console::record_rank(placement.world.rank);
        WORKER_GROUP.with_borrow_mut(|cached| {
            let worker_group = match cached {
                Some(worker_group) => worker_group,
                None => cached.insert(WorkerGroup::start(placement, timeout)?),
            };
            let previous_size = worker_group.placement.world.size;
            if previous_size != size {
                return Err(config_error!(
                    "this program has already run on {previous_size} ranks, so it cannot run on {size}: use a separate process"
                ));
            }
            let membership = Self::connect(worker_group, timeout);
            membership.inspect_err(|_| worker_group.workers.kill_workers()).map(Some)
        })
    }

    fn connect(worker_group: &mut WorkerGroup, timeout: Duration) -> Result<Self> {
        let stores = worker_group.rendezvous(timeout)?;
        let (placement, workers) = (&worker_group.placement, worker_group.workers.clone());
        let health = Health::new(placement.world, stores.health, workers.clone());
        let tensor_backend = Arc::new(TensorBackend::new());
        let watchdog = Watchdog::start(health.clone(), Arc::downgrade(&tensor_backend))?;
        let link = Link::connect(
            placement,
            stores.backends,
            health.clone(),
            tensor_backend.clone(),
            worker_group.find_listen_address()?,
            timeout,
        )?;
        IS_IN_CALL.set(true);
        let group = Group::new(link);
        Ok(Self { group, health, tensor_backend, watchdog, store: stores.main, workers })
    }

    /// Shuts the backends down on all ranks. Returns `result`, or the rank failure that caused it.
    pub fn leave<T>(self, result: Result<T>) -> Result<T> {
        let Self { group, health, tensor_backend, watchdog, store, workers } = self;
        let shut_down_on_all_ranks = || {
            group.channel().barrier(Topic::End)?;
            tensor_backend.shut_down()?;
            // Heartbeats must continue until the slowest rank's shutdown has completed.
            group.channel().barrier(Topic::End)
        };
        let result = match result {
            Err(error) if !error.is::<Interrupted>() => Err(error),
            result => shut_down_on_all_ranks().and(result),
        };
        let result = result.map_err(|error| {
            group.channel().report_error(&error);
            match health.failure() {
                Some(failure) if health.is_raised.load(Relaxed) => Error::new(failure.clone()),
                Some(_) => error.context(format!("rank {} failed", group.rank())),
                None => error,
            }
        });
        // Before the watchdog stops, so that it terminates the process if the abort hangs.
        if health.failure().is_some() {
            tensor_backend.abort();
        }
        drop(watchdog);
        IS_IN_CALL.set(false);
        launch::expect_shutdown();
        let world = group.world();
        // The store must stay up until the other ranks have read a failure from it.
        let all_left = health.has_store().then(|| {
            store.add("left", 1)?;
            let timeout = if world.local_rank == 0 { SHUTDOWN_TIMEOUT } else { Duration::ZERO };
            poll_until(timeout, || {
                let exited_count = i64::from(workers.find_exited_worker().is_some());
                Ok((store.add("left", 0)? + exited_count >= world.size as i64).then_some(()))
            })
        });
        if health.failure().is_some() {
            if !matches!(all_left, Some(Ok(Some(())))) || workers.find_exited_worker().is_some() {
                workers.kill_workers();
            }
            // Gloo has no abort, and its destructor would wait for collectives that cannot complete.
            std::mem::forget(group);
        }
        launch::wait_for_parent();
        result
    }
}
