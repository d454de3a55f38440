//! Intermediate tensors that a module exposes to the loss and to probes.

use std::cell::RefCell;
use std::marker::PhantomPinned;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use tch::Tensor;

type Slot = Mutex<Option<Tensor>>;

thread_local! {
    /// The slots that reference an autograd graph. Walking the module tree in each step costs more.
    static ATTACHED_SLOTS: RefCell<Vec<Weak<Slot>>> = const { RefCell::new(Vec::new()) };
}

/// A field in which `forward` stores an intermediate tensor, like `self.hidden = hidden` in PyTorch.
///
/// The tensor stays in the autograd graph, so a loss term computed from it has gradients. The
/// trainer detaches it after each training batch. It is not saved in checkpoints: state that a later
/// step reads belongs in a [`Buffer`](crate::Buffer). Clones share the tensor.
///
/// ```
/// use fulmen_nn::{Kept, Param};
///
/// let (weight, hidden) = (Param::new(tch::Tensor::from(3f32)), Kept::new());
/// hidden.keep(&(&*weight * 2.0));
/// hidden.get().unwrap().square().backward();
/// assert_eq!(weight.grad().unwrap().double_value(&[]), 24.0);
/// ```
#[derive(Clone, Debug, Default)]
pub struct Kept {
    slot: Arc<Slot>,
    _in_tree: PhantomPinned,
}

impl Kept {
    /// Creates an empty field.
    pub fn new() -> Self {
        Self::default()
    }

    /// Replaces the stored tensor with `tensor`, without copying it.
    pub fn keep(&self, tensor: &Tensor) {
        *lock_slot(&self.slot) = Some(tensor.shallow_clone());
        if tensor.requires_grad() {
            let slot = Arc::downgrade(&self.slot);
            ATTACHED_SLOTS.with_borrow_mut(|slots| {
                slots.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&slot));
                slots.push(slot);
            });
        }
    }

    /// Returns a differentiable copy of the stored tensor, or `None` before the first `keep`.
    pub fn get(&self) -> Option<Tensor> {
        lock_slot(&self.slot).as_ref().map(Tensor::copy)
    }

    /// Detaches every tensor that this thread has stored, which frees their graphs and retains their
    /// values. The trainer calls it after each training batch.
    pub fn detach_all() {
        for slot in ATTACHED_SLOTS.take().iter().filter_map(Weak::upgrade) {
            let mut tensor = lock_slot(&slot);
            *tensor = tensor.as_ref().map(Tensor::detach);
        }
    }
}

fn lock_slot(slot: &Slot) -> MutexGuard<'_, Option<Tensor>> {
    slot.lock().unwrap_or_else(PoisonError::into_inner)
}
