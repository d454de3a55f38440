//! Parameters, buffers and the training mode: the leaves of a module tree.
//!
//! Each type contains a `PhantomPinned`, so any type that stores one is `!Unpin`. `derive(Module)`
//! uses this to detect a field that hides a member from the tree.

use std::cell::Cell;
use std::marker::PhantomPinned;
use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering};

use fulmen_sys::autograd;
use tch::Tensor;

/// The identity of a [`Param`] or a [`Buffer`]. It is unique within one process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ParamId(u64);

impl ParamId {
    fn generate() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// A tensor that is part of a module's weights but is not trained, such as a running mean.
///
/// Clones share the tensor and the identity.
#[derive(Debug)]
pub struct Buffer {
    tensor: Tensor,
    id: ParamId,
    _in_tree: PhantomPinned,
}

impl Buffer {
    /// Creates a buffer from a copy of `value`.
    pub fn new(value: Tensor) -> Self {
        fulmen_sys::tune_process();
        Self { tensor: value.detach().copy(), id: ParamId::generate(), _in_tree: PhantomPinned }
    }

    /// The identity, which clones share.
    pub fn id(&self) -> ParamId {
        self.id
    }

    /// Modifies the values in place, with gradient tracking disabled.
    ///
    /// ```
    /// let count = fulmen_nn::Buffer::new(tch::Tensor::from(0));
    /// count.update(|count| *count += 1);
    /// assert_eq!(count.int64_value(&[]), 1);
    /// ```
    pub fn update<R>(&self, modify: impl FnOnce(&mut Tensor) -> R) {
        let _no_grad = tch::no_grad_guard();
        let mut handle = self.tensor.shallow_clone();
        modify(&mut handle);
        // `*tensor = other` replaces only the handle, so its values must be copied to the storage.
        if !handle.is_set_to(&self.tensor) {
            self.tensor.shallow_clone().copy_(&handle);
        }
    }
}

impl Clone for Buffer {
    fn clone(&self) -> Self {
        Self { tensor: self.tensor.shallow_clone(), id: self.id, _in_tree: PhantomPinned }
    }
}

impl Deref for Buffer {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.tensor
    }
}

/// A tensor that optimizers train.
///
/// A clone is a tied parameter: it is listed, updated and saved once.
///
/// ```
/// use fulmen_nn::{Embedding, Linear};
///
/// let tokens = Embedding::new(100, 8);
/// let mut head = Linear::no_bias(8, 100);
/// head.weight = tokens.weight.tie();
/// assert_eq!(head.weight.id(), tokens.weight.id());
/// ```
#[derive(Clone, Debug)]
pub struct Param(Buffer);

impl Param {
    /// Creates a trainable parameter from a copy of `value`, a floating-point tensor.
    pub fn new(value: Tensor) -> Self {
        let param = Self(Buffer::new(value));
        param.set_trainable(true);
        param
    }

    /// Returns a handle to this parameter, for weight tying.
    pub fn tie(&self) -> Self {
        self.clone()
    }

    /// The identity, which tied parameters share.
    pub fn id(&self) -> ParamId {
        self.0.id
    }

    /// The accumulated gradient, if a backward pass has reached the parameter.
    pub fn grad(&self) -> Option<Tensor> {
        autograd::grad(self)
    }

    /// Sets `requires_grad`. Freezing also clears the gradient, so optimizers skip the parameter.
    pub fn set_trainable(&self, trainable: bool) {
        let _ = self.set_requires_grad(trainable);
        if !trainable {
            autograd::set_grad(self, None);
        }
    }

    /// Whether the parameter requires a gradient.
    pub fn is_trainable(&self) -> bool {
        self.requires_grad()
    }

    /// Modifies the values in place, with gradient tracking disabled.
    pub fn update<R>(&self, modify: impl FnOnce(&mut Tensor) -> R) {
        self.0.update(modify);
    }
}

impl Deref for Param {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.0
    }
}

/// The training flag of a module that behaves differently in training and evaluation.
#[derive(Clone, Debug, Default)]
pub struct Mode {
    is_evaluating: Cell<bool>,
    _in_tree: PhantomPinned,
}

impl Mode {
    /// Creates the flag in training mode.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether the module is in training mode.
    pub fn is_training(&self) -> bool {
        !self.is_evaluating.get()
    }

    /// Sets this flag only, not those of child modules.
    pub(crate) fn set_training(&self, training: bool) {
        self.is_evaluating.set(!training);
    }
}
