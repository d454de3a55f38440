//! libtorch's c10d: the rendezvous key-value store, and collectives on Gloo and NCCL.

mod ffi;
mod hooks;

pub use hooks::{map_gradient, observe_gradients};

use crate::error::StripTrace;
use crate::raw::as_native;
use anyhow::Result;
use cxx::UniquePtr;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::os::fd::IntoRawFd;
use std::time::Duration;
use tch::Tensor;

/// At least 1, because c10d interprets 0 as no timeout.
fn to_milliseconds(timeout: Duration) -> u64 {
    timeout.as_millis().clamp(1, i32::MAX as u128) as u64
}

/// A connection to a `TCPStore`, which maps string keys to string values.
pub struct Store(UniquePtr<ffi::Store>);

impl Store {
    /// Serves a store on `listener` until the result and all its prefixed views are dropped.
    pub fn serve(listener: TcpListener, timeout: Duration) -> Result<Self> {
        let address = listener.local_addr()?;
        Self::open(address, listener.into_raw_fd(), timeout)
    }

    /// Connects to a store. `timeout` applies to the connection and to each later request.
    pub fn connect(address: SocketAddr, timeout: Duration) -> Result<Self> {
        Self::open(address, -1, timeout)
    }

    fn open(address: SocketAddr, listener: i32, timeout: Duration) -> Result<Self> {
        let host = address.ip().to_string();
        // SAFETY: the descriptor is -1, or a listening socket that has no other owner.
        unsafe { ffi::open_store(&host, address.port(), listener, to_milliseconds(timeout)) }
            .strip_trace()
            .map(Self)
    }

    /// A view of the keys that start with `prefix`, over the same connection.
    pub fn with_prefix(&self, prefix: &str) -> Result<Self> {
        ffi::create_prefix_store(&self.0, prefix).strip_trace().map(Self)
    }

    /// Sets a key.
    pub fn set(&self, key: &str, value: &str) -> Result<()> {
        ffi::store_set(&self.0, key, value).strip_trace()
    }

    /// Sets a key unless it already exists.
    pub fn set_if_absent(&self, key: &str, value: &str) -> Result<()> {
        ffi::store_set_if_absent(&self.0, key, value).strip_trace()
    }

    /// A key's value, or `None` if it is not set. Does not wait for the key.
    pub fn get(&self, key: &str) -> Result<Option<String>> {
        Ok(Some(ffi::store_get(&self.0, key).strip_trace()?).filter(|value| !value.is_empty()))
    }

    /// Adds to a counter that starts at 0, and returns the sum.
    pub fn add(&self, key: &str, amount: i64) -> Result<i64> {
        ffi::store_add(&self.0, key, amount).strip_trace()
    }
}

/// A communicator. All ranks must start the same collectives in the same order, on dense tensors of
/// equal size. Dropping it blocks until pending collectives complete.
pub struct Backend(UniquePtr<ffi::Backend>);

impl Backend {
    /// Connects CPU ranks. Listens on `address`, or if `None` on the `GLOO_SOCKET_IFNAME` interface.
    /// Blocks until all ranks have called it.
    pub fn gloo(
        store: &Store,
        [rank, size]: [usize; 2],
        address: Option<IpAddr>,
        timeout: Duration,
    ) -> Result<Self> {
        let address = address.map_or(String::new(), |address| address.to_string());
        let (rank, size) = (rank.try_into()?, size.try_into()?);
        // Gloo's socket thread spins on a lock that its sender thread holds. If it could preempt the
        // sender, each message would cost a full time slice when all cores are busy.
        let connect =
            || ffi::connect_gloo(&store.0, rank, size, &address, to_milliseconds(timeout));
        crate::threads::run_with_batch_scheduling(connect).strip_trace().map(Self)
    }

    /// Connects GPU ranks, with this rank bound to `gpu_index`. Blocks until all ranks have called
    /// it. Requires [`cuda::load`](crate::cuda::load).
    pub fn nccl(
        store: &Store,
        [rank, size]: [usize; 2],
        gpu_index: usize,
        use_loopback: bool,
        timeout: Duration,
    ) -> Result<Self> {
        let (rank, size) = (rank.try_into()?, size.try_into()?);
        ffi::connect_nccl(&store.0, rank, size, gpu_index, use_loopback, to_milliseconds(timeout))
            .strip_trace()
            .map(Self)
    }

    /// Waits for pending collectives and destroys the communicator, as `destroy_process_group`
    /// does. All ranks must call it. A no-op on Gloo.
    pub fn shut_down(&self) -> Result<()> {
        ffi::shut_down_backend(&self.0).strip_trace()
    }

    /// Cancels pending collectives, which unblocks threads that wait for the GPU. Their tensors are
    /// undefined afterwards. A no-op on Gloo.
    pub fn abort(&self) -> Result<()> {
        ffi::abort_backend(&self.0).strip_trace()
    }

    /// Starts an in-place sum of `tensor` over the ranks.
    pub fn all_reduce(&self, tensor: &Tensor) -> Result<Work> {
        ffi::all_reduce(&self.0, as_native(tensor)).strip_trace().map(Work)
    }

    /// Starts an in-place broadcast of `tensor` from rank `root`.
    pub fn broadcast(&self, tensor: &Tensor, root: usize) -> Result<Work> {
        ffi::broadcast(&self.0, as_native(tensor), root.try_into()?).strip_trace().map(Work)
    }

    /// Starts an all-gather that writes the `input` of rank `i` to `output[i]`.
    pub fn all_gather(&self, output: &Tensor, input: &Tensor) -> Result<Work> {
        ffi::all_gather(&self.0, as_native(output), as_native(input)).strip_trace().map(Work)
    }
}

/// A pending collective. Its tensors must not be accessed until it completes.
#[must_use = "the tensors are ready only after a wait"]
pub struct Work(UniquePtr<ffi::Work>);

impl Work {
    /// Whether a wait would return immediately.
    pub fn is_completed(&self) -> Result<bool> {
        ffi::is_completed(&self.0).strip_trace()
    }

    /// Waits up to `timeout` and returns whether the collective completed. On a GPU it returns true
    /// immediately, and the current stream waits instead.
    pub fn wait_for(&self, timeout: Duration) -> Result<bool> {
        ffi::wait_for(&self.0, to_milliseconds(timeout)).strip_trace()
    }
}

/// Exits the process without running destructors, which could block on a dead rank.
pub fn exit_now(status: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status) }
}
