//! Statistics and histograms.

use crate::nn::ModuleExt;
use crate::probes::{Capture, Direction, Firing, ProbeFn};
use crate::{Context, Device, Kind, Result, Tensor};
use serde::Deserialize;

/// Selects the tensors of a module to summarize. A gradient probe summarizes their gradients.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Subject {
    /// The outputs of `forward`.
    #[default]
    Outputs,
    /// The inputs of `forward`.
    Inputs,
    /// The parameters of the module and its submodules.
    Parameters,
    /// The `Kept` tensors. They have no gradients, so a gradient probe also uses their values.
    Kept,
}

impl Subject {
    fn capture(self) -> Capture {
        match self {
            Self::Inputs => Capture::All,
            Self::Outputs => Capture::Outputs,
            Self::Parameters | Self::Kept => Capture::Kept,
        }
    }

    /// Returns the non-empty tensors, each with its log name.
    fn collect_tensors(self, firing: &Firing) -> Vec<(String, Tensor)> {
        let name_by_index = |kind: &str, tensors: &[Option<Tensor>]| {
            let format_name =
                |index| if tensors.len() == 1 { kind.to_owned() } else { format!("{kind}{index}") };
            let indexed = tensors.iter().enumerate();
            indexed
                .filter_map(|(index, tensor)| {
                    Some((format_name(index), tensor.as_ref()?.shallow_clone()))
                })
                .collect()
        };
        let uses_gradients = firing.direction == Direction::Gradient && self != Self::Kept;
        let tensors: Vec<_> = match self {
            Self::Outputs => name_by_index("output", firing.outputs),
            Self::Inputs => name_by_index("input", firing.inputs),
            Self::Kept => firing
                .kept
                .iter()
                .map(|(name, kept)| (name.clone(), kept.shallow_clone()))
                .collect(),
            Self::Parameters => (firing.module.named_parameters().into_iter())
                .filter_map(|(name, param)| {
                    Some((
                        name,
                        if uses_gradients { firing.gradient_of(&param)? } else { param.detach() },
                    ))
                })
                .collect(),
        };
        let suffix = if uses_gradients { "_grad" } else { "" };
        let non_empty = tensors.into_iter().filter(|(_, tensor)| tensor.numel() > 0);
        non_empty
            .map(|(name, tensor)| (format!("{}/{name}{suffix}", firing.name()), tensor))
            .collect()
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Stats {
    #[serde(default)]
    pub of: Subject,
}

impl ProbeFn for Stats {
    fn capture(&self) -> Capture {
        self.of.capture()
    }

    fn fire(&mut self, firing: &Firing, cx: &mut Context) -> Result<()> {
        for (name, tensor) in self.of.collect_tensors(firing) {
            let x = tensor.f_to_device(Device::Cpu)?.f_to_kind(Kind::Double)?;
            let values =
                Tensor::stack(&[x.mean(None), x.std(false), x.min(), x.max(), x.norm()], 0);
            let values = Vec::<f64>::try_from(values)?;
            for (statistic, value) in ["mean", "std", "min", "max", "norm"].into_iter().zip(values)
            {
                cx.log(&format!("{name}/{statistic}"), value);
            }
        }
        Ok(())
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Histograms {
    #[serde(default)]
    pub of: Subject,
}

impl ProbeFn for Histograms {
    fn capture(&self) -> Capture {
        self.of.capture()
    }

    fn fire(&mut self, firing: &Firing, cx: &mut Context) -> Result<()> {
        self.of
            .collect_tensors(firing)
            .iter()
            .try_for_each(|(name, tensor)| cx.log_histogram(name, tensor))
    }
}
