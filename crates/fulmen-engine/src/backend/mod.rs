//! The operations that the engine needs from a tensor library.

mod optimizer;
mod receiver;
mod strategy;

pub use optimizer::{Optimizer, Parameter, Scheduler};
pub use receiver::{DataInfo, DataModule, Receiver, Task};
pub use strategy::{BackwardPass, Reduction, Strategy};

use crate::hooks::HookOrder;
use crate::options::Precision;
use anyhow::Result;
use fulmen_state::TensorOps;
use std::collections::BTreeMap;

/// The tensor type of the backend `B`.
pub type Tensor<B> = <<B as Backend>::Tensors as TensorOps>::Tensor;
/// A state with the tensors of the backend `B`.
pub type State<B> = fulmen_state::State<<B as Backend>::Tensors>;
/// Parameters and buffers by name.
pub type Weights<B> = BTreeMap<String, Tensor<B>>;

/// A tensor library. A value of this type holds the device and the data module of one run.
pub trait Backend: Sized + 'static {
    /// The operations for storing tensors.
    type Tensors: TensorOps;
    /// A model with its steps.
    type Task: Task<Self> + ?Sized;
    /// A source of loaders.
    type DataModule: DataModule<Self> + ?Sized;
    /// What a loader yields and a step receives.
    type Batch: Batch<Self> + ?Sized;
    /// A handle to a trainable tensor.
    type Parameter: Parameter<Self>;
    /// An optimizer.
    type Optimizer: Optimizer<Self> + ?Sized;
    /// A learning rate scheduler.
    type Scheduler: Scheduler<Self> + ?Sized;
    /// The reduction of gradients across ranks.
    type Strategy: Strategy<Self>;
    /// Restores the previous random state when it is dropped.
    type RngGuard;
    /// Restores the previous autocast state when it is dropped.
    type AutocastGuard;
    /// Restores the previous gradient mode when it is dropped.
    type NoGradGuard;

    /// The order in which the built-in loops call hooks.
    const HOOK_ORDER: HookOrder = HookOrder::DEFAULT;

    /// Seeds the library's generators.
    fn reseed(seed: u64);
    /// Seeds the library's generators until the guard is dropped.
    fn fork_rng(seed: u64) -> Self::RngGuard;
    /// Enables or disables autocast, if `precision` is mixed.
    fn set_autocast(&self, precision: Precision, enabled: bool) -> Self::AutocastGuard;
    /// Disables gradient tracking.
    fn disable_gradients() -> Self::NoGradGuard;
    /// Accumulates the gradients of `pass` into its parameters.
    fn run_backward(pass: &BackwardPass<Self>) -> Result<()>;
    /// Frees the autograd graphs that modules have retained. Called after each training batch.
    fn release_graphs();

    /// Whether reading a value waits for the device, in which case the engine defers reads.
    fn is_asynchronous(&self) -> bool;
    /// The shape of `tensor`.
    fn get_shape(tensor: &Tensor<Self>) -> Vec<i64>;
    /// The dtype and the shape of `tensor`, as text.
    fn describe_tensor(tensor: &Tensor<Self>) -> String;
    /// Whether `tensor` is in host memory.
    fn is_on_host(tensor: &Tensor<Self>) -> bool;
    /// Reads a tensor that has one element.
    fn read_scalar(tensor: &Tensor<Self>) -> Result<f64>;
    /// Reads the concatenated elements of `tensors` with one device synchronization.
    fn read_elements(tensors: &[&Tensor<Self>]) -> Result<Vec<f64>>;
    /// Returns the elementwise sum.
    fn add_tensors(left: &Tensor<Self>, right: &Tensor<Self>) -> Result<Tensor<Self>>;
    /// Returns `tensor` on the run's device.
    fn move_to_device(&self, tensor: &Tensor<Self>) -> Tensor<Self>;
    /// Returns a copy of `tensor` on the CPU.
    fn copy_to_cpu(tensor: &Tensor<Self>) -> Tensor<Self>;
    /// Describes what determines the bits of a result, such as the device model and thread count.
    fn describe_platform(&self) -> serde_json::Map<String, serde_json::Value>;

    /// Calls `body` on the data module, unless there is none or one of its hooks is running.
    fn with_data_module<R>(&self, body: impl FnOnce(&mut Self::DataModule) -> R) -> Option<R>;
    /// Calls user code, and converts a panic in it to an error.
    fn catch_panic<R>(body: impl FnOnce() -> Result<R>) -> Result<R>;
    /// Starts recording the signals that [`poll_interrupt`](Self::poll_interrupt) reports.
    fn listen_for_interrupts(&mut self) -> Result<()>;
    /// The signal that has been received, if any.
    fn poll_interrupt(&self) -> Option<i32>;
}

/// What a loader yields and a step receives.
pub trait Batch<B: Backend>: 'static {
    /// The placeholder for a rank that has no samples in a step.
    fn create_empty() -> Box<Self>;
    /// Whether this is that placeholder.
    fn is_empty(&self) -> bool;
    /// The number of samples, which weights losses and metrics.
    fn count_samples(&self) -> usize;
    /// Converts floating-point tensors to the storage dtype of `precision`.
    fn convert(&mut self, precision: Precision);
    /// Moves all tensors to the CPU.
    fn move_to_cpu(&mut self) -> Result<()>;
    /// Serializes a prediction for another rank.
    fn serialize(&self) -> Result<State<B>>;
}
