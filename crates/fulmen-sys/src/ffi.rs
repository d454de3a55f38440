//! The bridge to the C++ in `cpp/`. A returned `*mut Tensor` is null or owned by the caller.

mod callbacks;
mod generator;

pub use bridge::*;
pub use callbacks::{Backward, BackwardFn, Hook, Job};
use generator::thread_generator;
pub use generator::{STREAM, Stream};

#[cxx::bridge(namespace = "fulmen")]
mod bridge {
    /// A tensor in a list, or null for none.
    #[derive(Clone, Copy)]
    struct TensorPtr {
        tensor: *mut Tensor,
    }

    /// A tensor's memory layout. All fields are zero unless `in_memory` is set.
    #[derive(Clone, Copy)]
    struct Layout {
        /// The tensor is a strided CPU tensor.
        in_memory: bool,
        contiguous: bool,
        /// The elements are non-overlapping and dense, in any dimension order.
        dense: bool,
        requires_grad: bool,
        scalar_type: i8,
        dims: usize,
        numel: usize,
        data: *mut u8,
        sizes: *const i64,
        strides: *const i64,
    }

    /// The calling thread's libtorch modes.
    struct Modes {
        grad_enabled: bool,
        /// A tracer or another dispatch mode must observe each libtorch op.
        intercepted: bool,
        /// CPU autocast is enabled.
        autocast: bool,
        /// CPU autocast is enabled with dtype bfloat16.
        to_bfloat16: bool,
    }

    /// An input of a node of the autograd graph. The node is null where no gradient flows.
    #[derive(Clone)]
    struct Edge {
        node: SharedPtr<Node>,
        input: usize,
    }

    /// The hyperparameters of one Adam step, named as in `torch.optim.Adam`.
    #[derive(Clone, Copy, Debug)]
    struct AdamStep {
        /// The learning rate.
        lr: f64,
        /// The decay rate of the first moment estimate.
        beta1: f64,
        /// The decay rate of the second moment estimate.
        beta2: f64,
        /// Added to the denominator.
        eps: f64,
        /// The L2 penalty, or the decay if `decoupled`.
        weight_decay: f64,
        /// Decay the weights directly, as AdamW does.
        decoupled: bool,
        /// Maximize the objective.
        maximize: bool,
    }

    /// The hyperparameters of one SGD step, named as in `torch.optim.SGD`.
    #[derive(Clone, Copy, Debug)]
    struct SgdStep {
        /// The learning rate.
        lr: f64,
        /// The momentum factor.
        momentum: f64,
        /// The fraction of the gradient that is excluded from the momentum buffer.
        dampening: f64,
        /// The L2 penalty.
        weight_decay: f64,
        /// Use Nesterov's momentum.
        nesterov: bool,
        /// Maximize the objective.
        maximize: bool,
        /// The momentum buffers are new, and are overwritten with the gradients.
        first_step: bool,
    }

    extern "Rust" {
        type Job<'a>;
        fn run(self: &Job, worker: usize);

        type Hook;
        fn on_gradient(self: &Hook, grad: &Tensor) -> Result<()>;

        type Backward;
        fn name(self: &Backward) -> &str;
        unsafe fn apply(
            self: &Backward,
            grad: &Tensor,
            saved: &[TensorPtr],
            needed: &[bool],
            grads: &mut [TensorPtr],
        ) -> Result<()>;

        fn thread_generator() -> *const Generator;
    }

    unsafe extern "C++" {
        include!("fulmen-sys/cpp/shim.h");

        type Tensor;
        type Generator;
        type Node;

        fn layout(tensor: &Tensor) -> Layout;
        /// An uninitialised CPU tensor; contiguous if `strides` is empty.
        fn empty(sizes: &[i64], strides: &[i64], scalar_type: i8) -> Result<*mut Tensor>;
        /// Increments the version counter, which marks an in-place modification for autograd.
        fn bump_version(tensor: &Tensor) -> Result<()>;
        unsafe fn fused_adam(
            params: &[TensorPtr],
            grads: &[TensorPtr],
            exp_avgs: &[TensorPtr],
            exp_avg_sqs: &[TensorPtr],
            max_exp_avg_sqs: &[TensorPtr],
            steps: &[TensorPtr],
            step: &AdamStep,
        ) -> Result<()>;
        unsafe fn fused_sgd(
            params: &[TensorPtr],
            grads: &[TensorPtr],
            momentum_buffers: &[TensorPtr],
            step: &SgdStep,
        ) -> Result<()>;

        fn modes() -> Modes;
        /// The number of threads that an op on the calling thread may use.
        fn thread_count() -> usize;
        /// Runs the job once for each worker, on libtorch's OpenMP pool.
        fn run_parallel(workers: usize, job: &Job);
        fn libtorch_version() -> String;
        fn cpu_capability() -> String;
        /// An address inside libtorch_cpu.
        fn libtorch_address() -> usize;
        /// Whether libtorch_cuda was loaded at libtorch's first CUDA query, whose result is cached.
        fn cuda_is_registered() -> Result<bool>;
        fn cuda_device_count() -> Result<usize>;
        fn seeded_generator(seed: u64) -> UniquePtr<Generator>;
        fn filled_generator(seed: u64, state: &[u32]) -> UniquePtr<Generator>;
        /// Exchanges the seed and offset with those of the device's default generator.
        fn swap_cuda_stream(device: usize, seed: &mut u64, offset: &mut u64) -> Result<()>;

        unsafe fn backward(
            root: &Tensor,
            root_grad: &Tensor,
            inputs: &[TensorPtr],
            retain_graph: bool,
        ) -> Result<()>;
        /// Fills `grads` with owned gradients that are themselves differentiable.
        unsafe fn differentiate(
            output: &Tensor,
            output_grad: &Tensor,
            inputs: &[TensorPtr],
            grads: &mut [TensorPtr],
        ) -> Result<()>;
        fn grad(tensor: &Tensor) -> Result<*mut Tensor>;
        unsafe fn set_grad(tensor: &Tensor, grad: *const Tensor) -> Result<()>;
        /// Makes `backward` the gradient function of `output`.
        unsafe fn record(
            backward: Box<Backward>,
            inputs: &[TensorPtr],
            saved: &[TensorPtr],
            output: &Tensor,
        ) -> Result<()>;
        fn view_base(tensor: &Tensor) -> Result<*mut Tensor>;
        fn version(tensor: &Tensor) -> Result<i64>;
        fn next_sequence_nr() -> u64;
        fn gradient_edge(tensor: &Tensor) -> Result<Edge>;
        fn node_id(node: &Node) -> usize;
        fn node_sequence_nr(node: &Node) -> u64;
        fn edge_count(node: &Node) -> usize;
        fn next_edge(node: &Node, index: usize) -> Result<Edge>;
        /// Registers `hook` on the node's incoming gradient `index`, or, with `after`, on its
        /// outgoing gradient `index`. Returns the key for `remove_hook`.
        unsafe fn add_hook(node: &Node, after: bool, index: usize, hook: Box<Hook>) -> usize;
        fn remove_hook(node: &Node, key: usize);
    }
}
