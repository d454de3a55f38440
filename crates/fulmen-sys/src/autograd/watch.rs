//! Captures the gradients at a module's boundary using only hooks. An extra autograd node would
//! change the summation order of gradients, so training would not be bit-exact.

use crate::error::StripTrace;
use crate::ffi::{self, Edge};
use crate::raw::{self, as_native};
use anyhow::Result;
use cxx::SharedPtr;
use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use tch::Tensor;

/// Starts collecting what PyTorch's full backward hook reports for one call of a module: the
/// gradient of each output, and the part of each input's gradient that flows through the module.
///
/// Call it directly after the forward, with `since` set to the [`sequence_nr`](super::sequence_nr)
/// before the forward. Later in-place modifications do not affect the reported gradients. If the
/// module returns an input unchanged, both gradients are that tensor's total gradient.
pub fn watch(inputs: &[&Tensor], outputs: &[&Tensor], since: u64) -> Result<GradientWatch> {
    let mut watch = GradientWatch { inputs: Vec::new(), outputs: Vec::new(), hooks: Vec::new() };
    let output_edges: Vec<_> =
        outputs.iter().map(|output| get_edge(output)).collect::<Result<_>>()?;
    let input_edges: Vec<_> =
        inputs.iter().map(|input| find_input_edge(input, since)).collect::<Result<_>>()?;
    let inner_edges = collect_inner_edges(&output_edges, since)?;
    for (output, output_edge) in outputs.iter().zip(&output_edges) {
        let mut slot = GradientSlot::default();
        if !output_edge.node.is_null() {
            watch.add_hook(&output_edge.node, false, output_edge.input, &slot.sum, 1.0);
            // One output may depend on another. Only uses outside the module count.
            for (node, index, _) in
                inner_edges.iter().filter(|(_, _, to)| is_same_edge(to, output_edge))
            {
                watch.add_hook(node, true, *index, &slot.sum, -1.0);
            }
            slot.base_hook = watch.add_base_hook(output, |_| true)?;
        }
        watch.outputs.push(slot);
    }
    for (input, (edge, is_modified)) in inputs.iter().zip(&input_edges) {
        let mut slot = GradientSlot::default();
        if *is_modified && let Some(base) = get_view_base(input)? {
            slot.geometry = Some(ViewGeometry::new(input, &base)?);
        }
        for (node, index, _) in inner_edges.iter().filter(|(_, _, to)| is_same_edge(to, edge)) {
            watch.add_hook(node, true, *index, &slot.sum, 1.0);
        }
        if output_edges.iter().any(|output_edge| is_same_edge(output_edge, edge)) {
            watch.add_hook(&edge.node, false, edge.input, &slot.sum, 1.0);
        }
        for output in outputs {
            if let Some(base_hook) = watch.add_base_hook(output, |base| is_same_edge(base, edge))? {
                slot.base_hook = Some(BaseHook { geometry: None, ..base_hook });
            }
        }
        watch.inputs.push(slot);
    }
    Ok(watch)
}

/// The gradients that [`watch`] collects. Dropping it removes its hooks.
pub struct GradientWatch {
    inputs: Vec<GradientSlot>,
    outputs: Vec<GradientSlot>,
    hooks: Vec<(SharedPtr<ffi::Node>, usize)>,
}

impl GradientWatch {
    /// Returns the input and output gradients, summed over the backward passes since the last call,
    /// or `None` if no output has received a gradient.
    #[allow(clippy::type_complexity)]
    pub fn take(&mut self) -> Option<(Vec<Option<Tensor>>, Vec<Option<Tensor>>)> {
        let take_all =
            |slots: &[GradientSlot]| slots.iter().map(GradientSlot::take).collect::<Vec<_>>();
        let (inputs, outputs) = (take_all(&self.inputs), take_all(&self.outputs));
        outputs.iter().any(Option::is_some).then_some((inputs, outputs))
    }

    fn add_hook(
        &mut self,
        node: &SharedPtr<ffi::Node>,
        after: bool,
        index: usize,
        sum: &GradientSum,
        sign: f64,
    ) {
        let sum = sum.clone();
        let hook = Box::new(ffi::Hook(Box::new(move |grad| sum.add_gradient(grad, sign))));
        // SAFETY: every index comes from an edge that leads into or out of this node.
        self.hooks.push((node.clone(), unsafe { ffi::add_hook(node, after, index, hook) }));
    }

    /// Registers a hook on the base of `view`, if it is a view and `predicate` accepts the base's
    /// edge.
    fn add_base_hook(
        &mut self,
        view: &Tensor,
        predicate: impl Fn(&Edge) -> bool,
    ) -> Result<Option<BaseHook>> {
        let Some(base) = get_view_base(view)? else { return Ok(None) };
        let edge = get_edge(&base)?;
        if edge.node.is_null() || !predicate(&edge) {
            return Ok(None);
        }
        let sum = GradientSum::default();
        self.add_hook(&edge.node, false, edge.input, &sum, 1.0);
        let version = ffi::version(as_native(view)).strip_trace()?;
        Ok(Some(BaseHook { geometry: Some(ViewGeometry::new(view, &base)?), base, version, sum }))
    }
}

impl Drop for GradientWatch {
    fn drop(&mut self) {
        for (node, key) in &self.hooks {
            ffi::remove_hook(node, *key);
        }
    }
}

/// The gradient of one input or output.
#[derive(Default)]
struct GradientSlot {
    sum: GradientSum,
    /// Set if `sum` is the gradient of the tensor's base.
    geometry: Option<ViewGeometry>,
    base_hook: Option<BaseHook>,
}

/// A hook on a view's base. After an in-place op on the view, autograd sends its gradient to the
/// base.
struct BaseHook {
    base: Tensor,
    version: i64,
    sum: GradientSum,
    geometry: Option<ViewGeometry>,
}

impl GradientSlot {
    fn take(&self) -> Option<Tensor> {
        let mut source = (self.sum.lock().take(), &self.geometry);
        if let Some(base_hook) = &self.base_hook
            && let Some(grad) = base_hook.sum.lock().take()
            && ffi::version(as_native(&base_hook.base)).ok() != Some(base_hook.version)
        {
            source = (Some(grad), &base_hook.geometry);
        }
        match source {
            (Some(grad), Some(geometry)) => geometry.extract_view(&grad).ok(),
            (grad, _) => grad,
        }
    }
}

/// The geometry of a view within its base.
struct ViewGeometry {
    base_strides: Vec<i64>,
    sizes: Vec<i64>,
    strides: Vec<i64>,
    offset: i64,
}

impl ViewGeometry {
    fn new(view: &Tensor, base: &Tensor) -> Result<Self> {
        let bytes = (view.data_ptr() as i64 - base.data_ptr() as i64).max(0);
        let offset = bytes / view.f_kind()?.elt_size_in_bytes() as i64;
        Ok(Self { base_strides: base.stride(), sizes: view.size(), strides: view.stride(), offset })
    }

    fn extract_view(&self, base_grad: &Tensor) -> Result<Tensor, tch::TchError> {
        let options = (base_grad.f_kind()?, base_grad.device());
        let mut strided = Tensor::f_empty_strided(base_grad.size(), &self.base_strides, options)?;
        strided.f_copy_(base_grad)?;
        strided.f_as_strided(&self.sizes, &self.strides, self.offset)
    }
}

/// Shared with the hooks, which a GPU's backward pass runs on another thread.
#[derive(Clone, Default)]
struct GradientSum(Arc<Mutex<Option<Tensor>>>);

impl GradientSum {
    fn lock(&self) -> MutexGuard<'_, Option<Tensor>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn add_gradient(&self, grad: &ffi::Tensor, sign: f64) -> Result<()> {
        // SAFETY: the borrowed tensor does not outlive this statement.
        let grad = unsafe { raw::borrow_tensor(grad) }.f_detach().strip_trace()?;
        let term = grad.f_mul_scalar(sign).strip_trace()?;
        let mut sum = self.lock();
        *sum = Some(match sum.take() {
            Some(previous) => previous.f_add(&term).strip_trace()?,
            None => term,
        });
        Ok(())
    }
}

fn get_edge(tensor: &Tensor) -> Result<Edge> {
    if !tensor.defined() {
        return Ok(Edge { node: SharedPtr::null(), input: 0 });
    }
    ffi::gradient_edge(as_native(tensor)).strip_trace()
}

fn get_view_base(tensor: &Tensor) -> Result<Option<Tensor>> {
    if !tensor.defined() || !tensor.requires_grad() {
        return Ok(None);
    }
    // SAFETY: the shim returns null or a new tensor.
    Ok(unsafe { raw::take_tensor(ffi::view_base(as_native(tensor)).strip_trace()?) })
}

fn is_same_edge(a: &Edge, b: &Edge) -> bool {
    let id = |edge: &Edge| edge.node.as_ref().map(ffi::node_id);
    id(a).is_some() && id(a) == id(b) && a.input == b.input
}

/// Returns the edge's node, if the module created it. Leaf nodes have sequence number `u64::MAX`.
fn get_node_since(edge: &Edge, since: u64) -> Option<&ffi::Node> {
    edge.node.as_ref().filter(|node| (since..u64::MAX).contains(&ffi::node_sequence_nr(node)))
}

/// Returns the edge of `input` before the forward, and whether the module modified it in place. The
/// first edge of an in-place op leads to the previous value, or to that of a view's base.
fn find_input_edge(input: &Tensor, since: u64) -> Result<(Edge, bool)> {
    let (mut edge, mut is_modified) = (get_edge(input)?, false);
    while let Some(node) = get_node_since(&edge, since).filter(|node| ffi::edge_count(node) > 0) {
        (edge, is_modified) = (ffi::next_edge(node, 0).strip_trace()?, true);
    }
    Ok((edge, is_modified))
}

/// Returns each outgoing edge of the module's nodes as (node, edge index, target).
fn collect_inner_edges(
    output_edges: &[Edge],
    since: u64,
) -> Result<Vec<(SharedPtr<ffi::Node>, usize, Edge)>> {
    let (mut edges, mut visited, mut pending) = (Vec::new(), HashSet::new(), output_edges.to_vec());
    while let Some(edge) = pending.pop() {
        let Some(node) = get_node_since(&edge, since) else { continue };
        if visited.insert(ffi::node_id(node)) {
            for index in 0..ffi::edge_count(node) {
                let next = ffi::next_edge(node, index).strip_trace()?;
                pending.push(next.clone());
                edges.push((edge.node.clone(), index, next));
            }
        }
    }
    Ok(edges)
}
