//! The argument of a probe function.

use super::Direction;
use crate::nn::{Module, Param};
use crate::{Kind, Result, Stage, Tensor};
use anyhow::Context as _;

/// One call of one module. The tensors are copies, detached from the graph.
#[non_exhaustive]
pub struct Firing<'a> {
    /// The module. Its parameters have their values after the step or the backward pass, and before
    /// the optimizer step.
    pub module: &'a dyn Module,
    /// The module's path in the task, such as `convs.0`. Empty for the task itself.
    pub path: &'a str,
    /// Whether `inputs` and `outputs` are values or gradients.
    pub direction: Direction,
    /// One entry per tensor argument of `forward`; `None` for a tensor that has no gradient.
    pub inputs: &'a [Option<Tensor>],
    /// One entry per tensor returned by `forward`; `None` for a tensor that has no gradient.
    pub outputs: &'a [Option<Tensor>],
    /// The [`Kept`](crate::nn::Kept) tensors of the module and its submodules when the call
    /// returned, with their paths relative to the module.
    pub kept: &'a [(String, Tensor)],
    pub(super) log_prefix: &'a str,
    pub(super) loss_scale: Option<f64>,
}

impl Firing<'_> {
    /// Returns the first input or, for a gradient probe, the first available input gradient.
    pub fn input(&self) -> Result<&Tensor> {
        self.inputs
            .iter()
            .flatten()
            .next()
            .context("the module has no input tensor, or none with a gradient")
    }

    /// Returns the first output or, for a gradient probe, the first available output gradient.
    pub fn output(&self) -> Result<&Tensor> {
        let first = self.outputs.iter().flatten().next();
        first.context("the module's output contains no tensor: implement `nn::tap::Tensors` for the output type")
    }

    /// Returns the tensor stored in the module's [`Kept`](crate::nn::Kept) field `name`.
    pub fn kept(&self, name: &str) -> Result<&Tensor> {
        let entry = self.kept.iter().find(|(kept, _)| kept == name);
        entry
            .map(|(_, tensor)| tensor)
            .with_context(|| format!("the module has no `Kept` tensor `{name}`"))
    }

    /// Returns the accumulated gradient of `parameter`, with the `16-mixed` loss scale removed.
    pub fn gradient_of(&self, parameter: &Param) -> Option<Tensor> {
        Some(unscale_gradient(&parameter.grad()?, self.loss_scale))
    }

    /// Returns the name for logging: `probe/path` in training, and `probe/STAGE/path`, such as
    /// `probe/validate/path`, in other stages.
    pub fn name(&self) -> String {
        format_log_name(self.log_prefix, self.path)
    }
}

/// Divides by `loss_scale` in `f32`, because the unscaled gradient may underflow in `f16`.
pub(super) fn unscale_gradient(gradient: &Tensor, loss_scale: Option<f64>) -> Tensor {
    loss_scale
        .map_or_else(|| gradient.shallow_clone(), |scale| gradient.to_kind(Kind::Float) / scale)
}

pub(super) fn format_log_prefix(probe: &str, stage: Stage) -> String {
    if stage == Stage::Fit { probe.to_owned() } else { format!("{probe}/{stage}") }
}

pub(super) fn format_log_name(prefix: &str, path: &str) -> String {
    if path.is_empty() { prefix.to_owned() } else { format!("{prefix}/{path}") }
}

/// Formats a module path for messages.
pub(super) fn format_module_path(path: &str) -> String {
    if path.is_empty() { "the task".to_owned() } else { format!("`{path}`") }
}
