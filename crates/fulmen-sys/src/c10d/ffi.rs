//! The bridge to `cpp/c10d.cpp`.

use super::hooks::{GradientMap, Observer};

pub use bridge::*;

#[cxx::bridge(namespace = "fulmen")]
mod bridge {
    extern "Rust" {
        type Observer<'a>;
        fn notify(self: &Observer, index: usize) -> Result<()>;

        type GradientMap;
        fn apply(self: &GradientMap, grad: &Tensor) -> Result<*mut Tensor>;
    }

    unsafe extern "C++" {
        include!("fulmen-sys/cpp/c10d.h");
        include!("fulmen-sys/src/ffi.rs.h");

        type Tensor = crate::ffi::Tensor;
        type TensorPtr = crate::ffi::TensorPtr;
        type Store;
        type Backend;
        type Work;
        type HookRegistration;

        /// Connects to a store. If `listener` is a file descriptor and not -1, also serves the
        /// store on that socket and takes ownership of it.
        unsafe fn open_store(
            host: &str,
            port: u16,
            listener: i32,
            timeout_ms: u64,
        ) -> Result<UniquePtr<Store>>;
        fn create_prefix_store(store: &Store, prefix: &str) -> Result<UniquePtr<Store>>;
        fn store_set(store: &Store, key: &str, value: &str) -> Result<()>;
        fn store_set_if_absent(store: &Store, key: &str, value: &str) -> Result<()>;
        /// Empty if the key is not set.
        fn store_get(store: &Store, key: &str) -> Result<String>;
        fn store_add(store: &Store, key: &str, amount: i64) -> Result<i64>;

        /// If `address` is empty, Gloo uses `GLOO_SOCKET_IFNAME`.
        fn connect_gloo(
            store: &Store,
            rank: i32,
            size: i32,
            address: &str,
            timeout_ms: u64,
        ) -> Result<UniquePtr<Backend>>;
        fn connect_nccl(
            store: &Store,
            rank: i32,
            size: i32,
            gpu_index: usize,
            use_loopback: bool,
            timeout_ms: u64,
        ) -> Result<UniquePtr<Backend>>;
        fn shut_down_backend(backend: &Backend) -> Result<()>;
        fn abort_backend(backend: &Backend) -> Result<()>;
        fn all_reduce(backend: &Backend, tensor: &Tensor) -> Result<UniquePtr<Work>>;
        fn broadcast(backend: &Backend, tensor: &Tensor, root: i64) -> Result<UniquePtr<Work>>;
        fn all_gather(
            backend: &Backend,
            output: &Tensor,
            input: &Tensor,
        ) -> Result<UniquePtr<Work>>;
        fn is_completed(work: &Work) -> Result<bool>;
        /// False on timeout. On a GPU it blocks the current stream, not the calling thread.
        fn wait_for(work: &Work, timeout_ms: u64) -> Result<bool>;

        /// The observer must outlive the result.
        unsafe fn register_gradient_observer(
            leaves: &[TensorPtr],
            observer: &Observer,
        ) -> Result<UniquePtr<HookRegistration>>;
        fn map_gradient(tensor: &Tensor, map: Box<GradientMap>) -> Result<()>;
    }
}

// SAFETY: c10d's stores, backends and works synchronize internally, because Python threads
// share them.
unsafe impl Send for Store {}
// SAFETY: as above.
unsafe impl Sync for Store {}
// SAFETY: as above.
unsafe impl Send for Backend {}
// SAFETY: as above.
unsafe impl Sync for Backend {}
// SAFETY: as above.
unsafe impl Send for Work {}
