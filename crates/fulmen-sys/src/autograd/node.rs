//! Autograd nodes whose backward pass is written in Rust.

use crate::error::StripTrace;
use crate::ffi;
use crate::raw::{self, Dense, DenseF32, Element, Memory, as_native};
use anyhow::{Context, Result, anyhow};
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use tch::{TchError, Tensor};

/// The maximum number of inputs of an op.
const MAX_INPUTS: usize = 3;
/// The maximum number of tensors that an op saves.
const MAX_SAVED: usize = MAX_INPUTS + 1;

pub(crate) type Inputs<'a> = [Option<&'a Tensor>; MAX_INPUTS];

/// A gradient for each input of an op, where one is needed.
pub(crate) type Grads = [Option<Tensor>; MAX_INPUTS];

/// The arguments of an op's backward function.
pub(crate) struct BackwardArgs<'a> {
    /// The gradient of the output.
    pub grad: &'a Tensor,
    pub saved: [Option<&'a Tensor>; MAX_SAVED],
    pub needed: [bool; MAX_INPUTS],
}

impl<'a> BackwardArgs<'a> {
    pub fn saved(&self, index: usize) -> Result<&'a Tensor> {
        self.saved[index].context(SAVED_TENSOR_CHANGED)
    }

    pub fn saved_floats(&self, index: usize) -> Result<DenseF32<'a>> {
        self.saved_values(index)
    }

    pub fn saved_values<T: Element>(&self, index: usize) -> Result<Dense<'a, T>> {
        Dense::from_tensor(self.saved(index)?).context(SAVED_TENSOR_CHANGED)
    }

    /// The output's gradient, copied into `buffer` if it is not contiguous.
    pub fn contiguous_grad<'b, T: Element>(
        &'b self,
        buffer: &'b mut Option<Tensor>,
    ) -> Result<Dense<'b, T>> {
        match Dense::from_tensor(self.grad) {
            Some(grad) => Ok(grad),
            None => Dense::from_tensor(buffer.insert(raw::copy_contiguous(self.grad)?))
                .context(SAVED_TENSOR_CHANGED),
        }
    }
}

/// `set_data` can replace a saved tensor without incrementing its version.
pub(crate) const SAVED_TENSOR_CHANGED: &str =
    "a tensor's shape, dtype or device changed between the forward and the backward pass";

/// Whether grad mode is enabled. In a backward pass, this means `create_graph=True`.
pub(crate) fn is_recording() -> bool {
    ffi::modes().grad_enabled
}

/// Returns, for each input, whether it requires a gradient in the current grad mode.
pub(crate) fn get_required_grads(inputs: Inputs) -> [bool; MAX_INPUTS] {
    let recording = is_recording();
    inputs.map(|input| {
        recording && input.and_then(Memory::from_tensor).is_some_and(|m| m.layout.requires_grad)
    })
}

#[cfg(test)]
thread_local! {
    /// Counts recorded nodes, so that tests can assert that the custom kernel ran and not the
    /// fallback.
    pub(crate) static RECORDED_NODE_COUNT: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

/// Registers `derivative` as the backward function of `output`, if any input requires a gradient.
pub(crate) fn record_node(
    name: &'static str,
    output: &Tensor,
    inputs: Inputs,
    saved: [Option<&Tensor>; MAX_SAVED],
    derivative: impl Fn(&BackwardArgs) -> Result<Grads> + Send + Sync + 'static,
) -> Result<()> {
    if !get_required_grads(inputs).contains(&true) {
        return Ok(());
    }
    #[cfg(test)]
    RECORDED_NODE_COUNT.set(RECORDED_NODE_COUNT.get() + 1);
    let backward = Box::new(ffi::Backward(Box::new(Node { name, derivative })));
    let (inputs, saved) = (inputs.map(raw::to_tensor_ptr), saved.map(raw::to_tensor_ptr));
    // SAFETY: the pointers are null or valid.
    unsafe { ffi::record(backward, &inputs, &saved, as_native(output)) }.strip_trace()
}

/// Like [`record_node`], for an op that saves its inputs followed by `extra`. With `create_graph`,
/// the gradients come from differentiating `fallback`, the same op on libtorch's kernels.
pub(crate) fn record_with_fallback(
    name: &'static str,
    output: &Tensor,
    inputs @ [a, b, c]: Inputs,
    extra: Option<&Tensor>,
    fallback: impl Fn(&Tensor, [Option<&Tensor>; 2]) -> Result<Tensor, TchError> + Send + Sync + 'static,
    derivative: impl Fn(&BackwardArgs) -> Result<Grads> + Send + Sync + 'static,
) -> Result<()> {
    record_node(name, output, inputs, [a, b, c, extra], move |args| {
        if is_recording() { differentiate_fallback(args, &fallback) } else { derivative(args) }
    })
}

type Fallback = dyn Fn(&Tensor, [Option<&Tensor>; 2]) -> Result<Tensor, TchError>;

#[cold]
fn differentiate_fallback(args: &BackwardArgs, fallback: &Fallback) -> Result<Grads> {
    // Aliases keep the derivatives partial where one input was computed from another.
    let alias = |i: usize| args.saved[i].map(Tensor::f_alias).transpose().strip_trace();
    let inputs = [alias(0)?, alias(1)?, alias(2)?];
    let [first, second, third] = inputs.each_ref().map(Option::as_ref);
    let output = fallback(first.context(SAVED_TENSOR_CHANGED)?, [second, third]).strip_trace()?;
    let needed: Vec<_> = (0..MAX_INPUTS).filter(|&i| args.needed[i]).collect();
    let input_ptrs: Vec<_> =
        needed.iter().map(|&i| raw::to_tensor_ptr(inputs[i].as_ref())).collect();
    let (mut results, mut grads) = ([raw::to_tensor_ptr(None); MAX_INPUTS], Grads::default());
    // SAFETY: the inputs are valid, and each gradient is null or newly allocated.
    unsafe {
        ffi::differentiate(as_native(&output), as_native(args.grad), &input_ptrs, &mut results)
            .strip_trace()?;
        needed.iter().zip(results).for_each(|(&i, grad)| grads[i] = raw::take_tensor(grad.tensor));
    }
    Ok(grads)
}

struct Node<F> {
    name: &'static str,
    derivative: F,
}

impl<F: Fn(&BackwardArgs) -> Result<Grads> + Send + Sync> ffi::BackwardFn for Node<F> {
    fn name(&self) -> &str {
        self.name
    }

    unsafe fn apply(
        &self,
        grad: &ffi::Tensor,
        saved: &[ffi::TensorPtr],
        needed: &[bool],
        grads: &mut [ffi::TensorPtr],
    ) -> Result<()> {
        // SAFETY: the borrowed tensors do not outlive this call.
        let (grad, saved) = unsafe {
            let saved: [_; MAX_SAVED] =
                std::array::from_fn(|i| Some(raw::borrow_tensor(saved.get(i)?.tensor.as_ref()?)));
            (raw::borrow_tensor(grad), saved)
        };
        let args = BackwardArgs {
            grad: &grad,
            saved: saved.each_ref().map(Option::as_deref),
            needed: std::array::from_fn(|i| needed.get(i) == Some(&true)),
        };
        // A panic must not unwind through C++.
        let computed = catch_unwind(AssertUnwindSafe(|| (self.derivative)(&args)));
        let computed =
            computed.map_err(|_| anyhow!("{} failed: {SAVED_TENSOR_CHANGED}", self.name))??;
        for (slot, computed) in grads.iter_mut().zip(computed) {
            *slot = raw::to_tensor_ptr(computed.map(ManuallyDrop::new).as_deref());
        }
        Ok(())
    }
}
