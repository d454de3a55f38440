//! Autograd hooks that start collectives during a backward pass.

use super::ffi;
use crate::error::StripTrace;
use crate::raw::{self, as_native};
use anyhow::{Result, anyhow};
use std::mem::ManuallyDrop;
use std::sync::Mutex;
use tch::Tensor;

type OnAccumulated<'a> = dyn FnMut(usize) -> Result<()> + Send + 'a;

pub struct Observer<'a>(Mutex<&'a mut OnAccumulated<'a>>);

impl Observer<'_> {
    pub(super) fn notify(&self, index: usize) -> Result<()> {
        self.0.lock().map_err(|_| anyhow!("the `on_accumulated` callback panicked earlier"))?(index)
    }
}

/// Runs `backward`, and calls `on_accumulated` with the index of each of `leaves` as soon as its
/// gradient is accumulated. On a GPU the callback runs on the autograd thread.
pub fn observe_gradients(
    leaves: &[&Tensor],
    mut on_accumulated: impl FnMut(usize) -> Result<()> + Send,
    backward: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let observer = Observer(Mutex::new(&mut on_accumulated));
    // SAFETY: the leaves are live, and the hooks are removed before the observer is dropped.
    let _hooks =
        unsafe { ffi::register_gradient_observer(&raw::to_tensor_ptrs(leaves), &observer) }
            .strip_trace()?;
    backward()
}

type Map = dyn Fn(&Tensor) -> Result<Tensor> + Send + Sync;

pub struct GradientMap(Box<Map>);

impl GradientMap {
    pub(super) fn apply(&self, grad: &ffi::Tensor) -> Result<*mut ffi::Tensor> {
        // SAFETY: the borrowed tensor does not leave this call.
        let grad = unsafe { raw::borrow_tensor(grad) };
        Ok(raw::to_tensor_ptr(Some(&ManuallyDrop::new((self.0)(&grad)?))).tensor)
    }
}

/// Registers a hook that replaces each gradient of `tensor` with the result of `map`.
pub fn map_gradient(
    tensor: &Tensor,
    map: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<()> {
    ffi::map_gradient(as_native(tensor), Box::new(GradientMap(Box::new(map)))).strip_trace()
}
