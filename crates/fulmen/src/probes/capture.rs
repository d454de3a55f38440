//! The module observer of the probes. It only copies tensors and registers gradient hooks, so no
//! user code runs inside a forward or backward pass.

use super::{Capture, Direction};
use crate::nn::Kept;
use crate::nn::tap::{ModuleId, Observer, OnReturn};
use crate::{Error, Result, Tensor};
use fulmen_sys::autograd::{self, GradientWatch};
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::mem;
use std::rc::Rc;

/// A module that one probe observes.
pub(super) struct Target {
    /// The index of the probe in the run's probe list.
    pub probe_index: usize,
    pub path: String,
    pub module: ModuleId,
    pub direction: Direction,
    pub capture: Capture,
    pub kept: Vec<(String, Kept)>,
    pub is_captured: Cell<bool>,
}

/// The tensors captured from one call of a target module.
pub(super) struct CapturedCall {
    pub target: Rc<Target>,
    pub inputs: Vec<Option<Tensor>>,
    pub outputs: Vec<Option<Tensor>>,
    pub kept: Rc<[(String, Tensor)]>,
    /// The call counts as a firing, but is not passed to the probe function.
    pub is_skipped: bool,
}

/// A call whose gradients have not been computed yet.
struct PendingGradient {
    entry_index: u64,
    target: Rc<Target>,
    kept: Rc<[(String, Tensor)]>,
    watch: GradientWatch,
}

/// The calls captured since the last `take_calls`.
#[derive(Default)]
pub(super) struct CaptureBuffer {
    entry_count: u64,
    calls: Vec<CapturedCall>,
    pending_gradients: Vec<PendingGradient>,
    error: Option<Error>,
}

impl CaptureBuffer {
    /// Returns the forward calls in return order, followed by the calls whose gradients are
    /// available, in reverse entry order.
    pub fn take_calls(&mut self) -> Result<Vec<CapturedCall>> {
        let mut calls = mem::take(&mut self.calls);
        self.pending_gradients.sort_by_key(|pending| std::cmp::Reverse(pending.entry_index));
        for PendingGradient { target, kept, watch, .. } in &mut self.pending_gradients {
            if let Some((inputs, outputs)) = watch.take() {
                let is_skipped = should_skip_call(target, inputs.iter().chain(&outputs).flatten())?;
                calls.push(CapturedCall {
                    target: target.clone(),
                    inputs,
                    outputs,
                    kept: kept.clone(),
                    is_skipped,
                });
            }
        }
        self.error.take().map_or(Ok(calls), Err)
    }

    /// Drops the pending gradient watches, which releases their autograd graphs.
    pub fn clear_gradient_watches(&mut self) {
        self.pending_gradients.clear();
    }
}

pub(super) struct ProbeObserver {
    pub targets: HashMap<ModuleId, Vec<Rc<Target>>>,
    pub buffer: Rc<RefCell<CaptureBuffer>>,
}

impl Observer for ProbeObserver {
    fn watches(&self, module: ModuleId) -> bool {
        self.targets.contains_key(&module)
    }

    fn enter(&self, module: ModuleId, inputs: &[Tensor]) -> OnReturn {
        let buffer = self.buffer.clone();
        let entry_index = buffer.borrow().entry_count;
        buffer.borrow_mut().entry_count += 1;
        let targets = self
            .targets
            .get(&module)
            .into_iter()
            .flatten()
            .filter(|target| !target.is_captured.get());
        let open_calls: Vec<_> =
            targets.map(|target| OpenCall::new(target, inputs, entry_index)).collect();
        Box::new(move |outputs| {
            let buffer = &mut *buffer.borrow_mut();
            if let Err(error) =
                open_calls.into_iter().try_for_each(|call| call.close(outputs, buffer))
            {
                buffer
                    .error
                    .get_or_insert(error.context("failed to capture a module call for a probe"));
            }
        })
    }
}

/// A call that has not returned yet.
struct OpenCall {
    target: Rc<Target>,
    entry_index: u64,
    sequence_nr: u64,
    inputs: Vec<Tensor>,
}

impl OpenCall {
    fn new(target: &Rc<Target>, inputs: &[Tensor], entry_index: u64) -> Self {
        let inspects_every_call =
            target.direction == Direction::Gradient || target.capture == Capture::NonFinite;
        target.is_captured.set(!inspects_every_call);
        let inputs = match target.capture {
            _ if inspects_every_call => inputs.iter().map(Tensor::shallow_clone).collect(),
            // Copy on entry, because the module may modify its inputs in place.
            Capture::All => inputs.iter().map(copy_tensor).collect(),
            _ => Vec::new(),
        };
        Self { target: target.clone(), entry_index, sequence_nr: autograd::sequence_nr(), inputs }
    }

    fn close(self, outputs: &[Tensor], buffer: &mut CaptureBuffer) -> Result<()> {
        let Self { target, entry_index, sequence_nr, inputs } = self;
        let kept = || {
            target
                .kept
                .iter()
                .filter_map(|(name, kept)| Some((name.clone(), tch::no_grad(|| kept.get())?)))
                .collect()
        };
        if target.direction == Direction::Gradient {
            if outputs.iter().any(Tensor::requires_grad) {
                let needs_inputs = matches!(target.capture, Capture::All | Capture::NonFinite);
                let inputs: Vec<_> = inputs.iter().filter(|_| needs_inputs).collect();
                let watch = autograd::watch(&inputs, &Vec::from_iter(outputs), sequence_nr)?;
                buffer.pending_gradients.push(PendingGradient {
                    entry_index,
                    kept: kept(),
                    target,
                    watch,
                });
            }
            return Ok(());
        }
        let copy_all =
            |tensors: &[Tensor]| tensors.iter().map(|tensor| Some(copy_tensor(tensor))).collect();
        let is_skipped = should_skip_call(&target, outputs.iter())?;
        let (inputs, outputs, kept) = match target.capture {
            _ if is_skipped => Default::default(),
            Capture::NonFinite => (copy_all(&inputs), copy_all(outputs), kept()),
            Capture::Kept => (Vec::new(), Vec::new(), kept()),
            _ => (inputs.into_iter().map(Some).collect(), copy_all(outputs), kept()),
        };
        buffer.calls.push(CapturedCall { target, inputs, outputs, kept, is_skipped });
        Ok(())
    }
}

fn copy_tensor(tensor: &Tensor) -> Tensor {
    let source = tensor.detach();
    let mut copy = source.empty_like();
    copy.copy_(&source);
    copy
}

fn should_skip_call<'a>(
    target: &Target,
    tensors: impl Iterator<Item = &'a Tensor>,
) -> Result<bool> {
    Ok(target.capture == Capture::NonFinite && all_finite(tensors)?)
}

pub(super) fn all_finite<'a>(mut tensors: impl Iterator<Item = &'a Tensor>) -> Result<bool> {
    tensors.try_fold(true, |finite, tensor| Ok(finite && fulmen_sys::ops::all_finite(tensor)?))
}
