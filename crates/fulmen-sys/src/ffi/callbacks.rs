//! The Rust closures that the C++ shim calls.

use super::{Tensor, TensorPtr};
use anyhow::Result;

/// A task for libtorch's thread pool, called with the worker index.
pub struct Job<'a>(pub &'a (dyn Fn(usize) + Sync));

impl Job<'_> {
    pub fn run(&self, worker: usize) {
        (self.0)(worker);
    }
}

type HookFn = dyn Fn(&Tensor) -> Result<()> + Send + Sync;

/// An autograd hook that reads a gradient.
pub struct Hook(pub Box<HookFn>);

impl Hook {
    pub fn on_gradient(&self, grad: &Tensor) -> Result<()> {
        (self.0)(grad)
    }
}

/// The backward function of an autograd node.
pub trait BackwardFn: Send + Sync {
    /// # Safety
    /// The `saved` pointers must be null or valid. The caller owns the tensors written to `grads`.
    unsafe fn apply(
        &self,
        grad: &Tensor,
        saved: &[TensorPtr],
        needed: &[bool],
        grads: &mut [TensorPtr],
    ) -> Result<()>;

    fn name(&self) -> &str;
}

/// A sized wrapper, because the bridge cannot pass trait objects.
pub struct Backward(pub Box<dyn BackwardFn>);

impl Backward {
    /// # Safety
    /// See [`BackwardFn::apply`].
    pub unsafe fn apply(
        &self,
        grad: &Tensor,
        saved: &[TensorPtr],
        needed: &[bool],
        grads: &mut [TensorPtr],
    ) -> Result<()> {
        unsafe { self.0.apply(grad, saved, needed, grads) }
    }

    pub fn name(&self) -> &str {
        self.0.name()
    }
}
