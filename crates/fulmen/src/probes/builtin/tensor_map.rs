//! The probe that logs a module's tensor as a heat map.

use super::heat_map;
use crate::loggers::Artifact;
use crate::nn::{Module, ModuleExt};
use crate::probes::{Capture, Direction, Firing, ProbeFn};
use crate::{Context, Result};
use anyhow::ensure;
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct HeatMap {
    #[serde(default = "default_tensor_name")]
    pub tensor: String,
}

fn default_tensor_name() -> String {
    "weight".to_owned()
}

impl ProbeFn for HeatMap {
    fn capture(&self) -> Capture {
        Capture::Kept
    }

    fn check(&self, module: &dyn Module) -> Result<()> {
        let kept = module.named_kept().into_iter().map(|(name, _)| name);
        let names: Vec<_> = module.weights().into_keys().chain(kept).collect();
        ensure!(
            names.contains(&self.tensor),
            "the module has no tensor `{}`; available tensors: [{}]",
            self.tensor,
            names.join(", ")
        );
        Ok(())
    }

    fn fire(&mut self, firing: &Firing, cx: &mut Context) -> Result<()> {
        let parameter =
            firing.module.named_parameters().into_iter().find(|(name, _)| *name == self.tensor);
        let (tensor, suffix) = match (parameter, firing.module.weights().remove(&self.tensor)) {
            (Some((_, parameter)), _) if firing.direction == Direction::Gradient => {
                (firing.gradient_of(&parameter), "_grad")
            }
            (_, Some(weight)) => (Some(weight), ""),
            _ => (Some(firing.kept(&self.tensor)?.shallow_clone()), ""),
        };
        // A frozen parameter has no gradient.
        let Some(tensor) = tensor else { return Ok(()) };
        let name = format!("{}/{}{suffix}", firing.name(), self.tensor);
        cx.log_artifact(&name, Artifact::Image(heat_map(&tensor)?))
    }
}
