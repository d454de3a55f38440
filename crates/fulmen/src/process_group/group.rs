//! The process group and its collectives, as used by hooks and strategies.

use super::buckets::{BUCKET_BYTES, split_into_buckets};
use super::tensor_backend::TensorBackend;
use super::watchdog::Health;
use crate::nn::State;
use crate::{Device, Kind, Result, Tensor};
use anyhow::{Context as _, bail, ensure};
use fulmen_engine::base::RankFailure;
use fulmen_engine::distributed::cluster::Placement;
use fulmen_engine::distributed::{Call, Communicator, ControlChannel, Message, Topic, World};
use fulmen_sys::c10d::{self, Backend, Store, Work};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// How often a waiting rank checks for another rank's failure.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long a rank waits in a collective before it prints which rank it is waiting for.
const WAIT_MESSAGE_DELAY: Duration = Duration::from_secs(60);
/// Added to c10d's timeout, so that `rank_timeout`, whose error names the rank, expires first.
const C10D_TIMEOUT_MARGIN: Duration = Duration::from_secs(60);
/// The stored batch position between batches.
const NO_BATCH: u64 = u64::MAX;

/// This rank's connections to the other ranks.
pub(super) struct Link {
    world: World,
    /// Carries control messages. Gradients use a separate backend, so that the two can overlap.
    control: Backend,
    tensor_backend: Arc<TensorBackend>,
    store: Store,
    health: Arc<Health>,
    listen_address: Option<IpAddr>,
    is_single_node: bool,
    timeout: Duration,
    position: AtomicU64,
    /// The `f64` bits of the weight that the current backward pass gets in the gradient reduction.
    gradient_factor: AtomicU64,
}

impl Link {
    /// Blocks until all ranks have connected their control backend.
    pub fn connect(
        placement: &Placement,
        store: Store,
        health: Arc<Health>,
        tensor_backend: Arc<TensorBackend>,
        listen_address: Option<IpAddr>,
        timeout: Duration,
    ) -> Result<Self> {
        let Placement { world, is_single_node, .. } = *placement;
        let control = Backend::gloo(
            &store.with_prefix("control")?,
            [world.rank, world.size],
            listen_address,
            timeout.saturating_add(C10D_TIMEOUT_MARGIN),
        )
        .context("the rendezvous succeeded, but Gloo could not connect the ranks")?;
        Ok(Self {
            world,
            control,
            tensor_backend,
            store,
            health,
            listen_address,
            is_single_node,
            timeout,
            position: NO_BATCH.into(),
            gradient_factor: 1f64.to_bits().into(),
        })
    }

    /// Starts a collective, unless a rank has failed.
    pub fn start(&self, collective: impl FnOnce() -> Result<Work>) -> Result<Work> {
        self.health.check()?;
        self.health.collective_count.fetch_add(1, Relaxed);
        collective()
    }

    /// Blocks until `work` completes, a rank fails or `rank_timeout` expires.
    pub fn wait(&self, work: &Work) -> Result<()> {
        let message_delay = WAIT_MESSAGE_DELAY.min(self.timeout / 2);
        let mut elapsed = Duration::ZERO;
        loop {
            match work.wait_for(POLL_INTERVAL) {
                Ok(true) => return Ok(()),
                Ok(false) if elapsed < self.timeout => {
                    if (elapsed..elapsed + POLL_INTERVAL).contains(&message_delay) {
                        self.health.print_straggler(self.timeout);
                    }
                    elapsed += POLL_INTERVAL;
                }
                Ok(false) => self.health.report_straggler(self.timeout),
                Err(error) => self.health.report_collective_error(&error),
            }
            self.health.check()?;
        }
    }

    fn start_tensor_collective(
        self: &Arc<Self>,
        collective: impl FnOnce(&Backend) -> Result<Work>,
    ) -> Result<Pending> {
        let backend = self.tensor_backend.get()?;
        Ok(Pending(Some((self.clone(), self.start(|| collective(backend))?))))
    }
}

impl Communicator for Link {
    fn world(&self) -> World {
        self.world
    }

    fn all_gather_bytes(&self, bytes: &[u8]) -> Result<Vec<u8>> {
        let shape = [self.world.size as i64, bytes.len() as i64];
        let rows = Tensor::f_empty(shape, (Kind::Uint8, Device::Cpu))?;
        let local = Tensor::f_from_slice(bytes)?;
        self.wait(&self.start(|| self.control.all_gather(&rows, &local))?)?;
        let mut gathered = vec![0; rows.numel()];
        rows.f_copy_data_u8(&mut gathered, rows.numel())?;
        Ok(gathered)
    }

    fn broadcast_bytes(&self, bytes: &mut [u8]) -> Result<()> {
        let tensor = Tensor::f_from_slice(bytes)?;
        self.wait(&self.start(|| self.control.broadcast(&tensor, 0))?)?;
        Ok(tensor.f_copy_data_u8(bytes, tensor.numel())?)
    }

    fn check_health(&self) -> Result<()> {
        self.health.check()
    }

    fn report_failure(&self, failure: RankFailure) {
        self.health.record_failure(failure);
    }

    fn batch_position(&self) -> Option<u64> {
        Some(self.position.load(Relaxed)).filter(|position| *position != NO_BATCH)
    }

    fn set_batch_position(&self, position: Option<u64>) {
        self.position.store(position.unwrap_or(NO_BATCH), Relaxed);
    }
}

/// The process group of a run. In a single-process run, each collective returns its input.
///
/// All ranks must call [`barrier`](Self::barrier), [`broadcast`](Self::broadcast) and the gathers
/// in the same order, or the run fails with an error that names each rank's call. A rank whose batch
/// is empty, or that has returned from its step, does not take part in that step's calls.
///
/// ```
/// # fn hook(cx: &mut fulmen::Context, local_count: u64) -> fulmen::Result<()> {
/// let count: u64 = cx.group().gather(&local_count)?.iter().sum();
/// # Ok(()) }
/// ```
#[derive(Clone, Default)]
pub struct Group(Option<Arc<Link>>);

/// An asynchronous tensor collective that has been started.
#[must_use = "the tensor is ready only after `wait`"]
pub struct Pending(Option<(Arc<Link>, Work)>);

impl Pending {
    /// Whether `wait` would return immediately.
    pub fn is_ready(&self) -> Result<bool> {
        self.0.as_ref().map_or(Ok(true), |(_, work)| work.is_completed())
    }

    /// Waits for completion. The error names the rank that failed or timed out.
    pub fn wait(self) -> Result<()> {
        self.0.map_or(Ok(()), |(link, work)| link.wait(&work))
    }
}

impl Group {
    pub(super) fn new(link: Link) -> Self {
        Self(Some(Arc::new(link)))
    }

    pub(super) fn link(&self) -> Option<&Arc<Link>> {
        self.0.as_ref()
    }

    /// The control messages between the ranks.
    pub(crate) fn channel(&self) -> ControlChannel {
        self.0.clone().map_or_else(ControlChannel::default, |link| ControlChannel::new(link))
    }

    /// This process's rank, local rank and world size.
    pub fn world(&self) -> World {
        self.link().map_or(World::new(0, 0, 1), |link| link.world)
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.world().rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.world().size
    }

    /// Blocks until all ranks have called it.
    pub fn barrier(&self) -> Result<()> {
        self.channel().all_gather_call_bytes(Call::Barrier, Vec::new()).map(drop)
    }

    /// Each rank's value, in rank order.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        self.channel().all_gather_call(Call::Gather, value)?.iter().map(Message::decode).collect()
    }

    /// Returns the `value` of rank `from` on all ranks.
    pub fn broadcast<T: Serialize + DeserializeOwned>(&self, value: &T, from: usize) -> Result<T> {
        let payload = (self.rank() == from).then_some([value]);
        let messages = self.channel().all_gather_call(Call::Broadcast, &payload)?;
        let received = messages.iter().find(|message| message.rank == from).map(Message::decode);
        let received: Option<[T; 1]> = received.transpose()?.flatten();
        received.map(|[value]| value).with_context(|| {
            format!("`broadcast`: the source rank {from} does not take part in this call")
        })
    }

    /// Each rank's tensor, detached and on the device of `tensor`. The shapes may differ.
    pub fn gather_tensors(&self, tensor: &Tensor) -> Result<Vec<Tensor>> {
        self.all_gather_tensors(Call::Gather, tensor)
    }

    fn all_gather_tensors(&self, call: Call, tensor: &Tensor) -> Result<Vec<Tensor>> {
        let mut state = State::new();
        state.put_tensor("tensor", tensor);
        let messages = self.channel().all_gather_call_bytes(call, state.to_bytes()?)?;
        let read = |message: &Message| {
            Ok(State::from_bytes(&message.bytes)?.tensor("tensor")?.f_to_device(tensor.device())?)
        };
        messages.iter().map(read).collect()
    }

    /// For strategies: starts an in-place sum of a dense tensor over the ranks, on Gloo or NCCL.
    /// Every rank must call it, including one with an empty batch.
    pub fn all_reduce(&self, tensor: &Tensor) -> Result<Pending> {
        let start =
            |link: &Arc<Link>| link.start_tensor_collective(|backend| backend.all_reduce(tensor));
        self.link().map_or(Ok(Pending(None)), start)
    }

    /// For strategies: overwrites `tensors`, which must be on the run's device, with their values on
    /// rank `from`. Every rank must call it, including one with an empty batch.
    pub fn broadcast_tensors(&self, tensors: &[Tensor], from: usize) -> Result<()> {
        let Some(link) = self.link() else { return Ok(()) };
        ensure!(
            from < self.size(),
            "`broadcast_tensors`: `from` must be below the world size {}, got {from}",
            self.size()
        );
        let _no_grad = tch::no_grad_guard();
        let non_empty = tensors.iter().filter(|tensor| tensor.numel() > 0);
        for bucket in split_into_buckets(non_empty, |tensor| tensor, BUCKET_BYTES) {
            let lengths: Vec<_> = bucket.iter().map(|tensor| tensor.numel() as i64).collect();
            let flat =
                Tensor::f_empty([lengths.iter().sum()], (bucket[0].f_kind()?, bucket[0].device()))?;
            let views = bucket.iter().zip(flat.f_split_with_sizes(&lengths, 0)?);
            let mut views =
                views.map(|(tensor, view)| (tensor.shallow_clone(), view.view_as(tensor)));
            if self.rank() == from {
                views.try_for_each(|(tensor, mut view)| view.f_copy_(&tensor))?;
            }
            let bytes = flat.f_view_dtype(Kind::Uint8)?;
            link.start_tensor_collective(|backend| backend.broadcast(&bytes, from))?.wait()?;
            views.try_for_each(|(mut tensor, view)| tensor.f_copy_(&view))?;
        }
        Ok(())
    }

    /// Connects the backend for gradients and weights. All ranks must call it.
    pub(crate) fn connect_device(&self, device: Device) -> Result<()> {
        let Some(link) = self.link() else { return Ok(()) };
        ensure!(device != Device::Mps, "c10d has no backend for MPS: set `accelerator` to cpu");
        let uses_gpu = self.channel().all_gather_checked(Topic::SetUp, &device.is_cuda())?;
        let find_rank = |is_gpu| uses_gpu.iter().position(|uses_gpu| *uses_gpu == is_gpu);
        if let Some((gpu_rank, cpu_rank)) = find_rank(true).zip(find_rank(false)) {
            bail!(
                "rank {gpu_rank} uses a GPU, but rank {cpu_rank} uses the CPU: set `accelerator`"
            );
        }
        let store = link.store.with_prefix("tensors")?;
        let rank_and_size = [self.rank(), self.size()];
        let timeout = link.timeout.saturating_add(C10D_TIMEOUT_MARGIN);
        link.tensor_backend.set(match device {
            Device::Cuda(index) => {
                Backend::nccl(&store, rank_and_size, index, link.is_single_node, timeout)
                    .with_context(|| format!("could not start NCCL on GPU {index}"))?
            }
            _ => Backend::gloo(&store, rank_and_size, link.listen_address, timeout)?,
        });
        Ok(())
    }

    pub(crate) fn set_gradient_factor(&self, factor: f64) {
        self.link().inspect(|link| link.gradient_factor.store(factor.to_bits(), Relaxed));
    }

    /// A differentiable sum of `local` over the ranks with a non-empty batch, which all must call it.
    pub(crate) fn all_reduce_differentiable(&self, local: &Tensor) -> Result<Tensor> {
        let sum = |group: &Self, call, local: &Tensor| {
            let all = Tensor::f_stack(&group.all_gather_tensors(call, local)?, 0)?;
            Result::<_>::Ok(all.f_sum_dim_intlist(0, false, None)?)
        };
        let total = local.f_sub(&local.f_detach()?)?.f_add(&sum(self, Call::Statistics, local)?)?;
        if let Some(link) = self.link().filter(|_| total.requires_grad()) {
            // Weak, so that an autograd graph that the task retains does not keep the sockets open.
            let link = Arc::downgrade(link);
            c10d::map_gradient(&total, move |grad| {
                let link = link
                    .upgrade()
                    .context("backward through SyncBatchNorm after its run has ended")?;
                // Each rank's loss is a mean over its local samples, so its gradient is reweighted.
                let factor = f64::from_bits(link.gradient_factor.load(Relaxed));
                Ok(sum(&Self(Some(link)), Call::StatisticsGradient, &(grad * factor))? / factor)
            })?;
        }
        Ok(total)
    }
}
