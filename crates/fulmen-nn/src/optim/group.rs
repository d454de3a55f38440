use std::collections::HashSet;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::Param;

/// Parameters that share a learning rate. An option that is `None` inherits the optimizer's value.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ParamGroup {
    /// The parameters. Each may appear only once in the optimizer.
    #[serde(skip)]
    pub params: Vec<Param>,
    /// The current learning rate.
    pub lr: f64,
    /// The base learning rate of schedules. The first scheduler that updates the group sets it.
    pub initial_lr: Option<f64>,
    /// The weight decay.
    pub weight_decay: Option<f64>,
    /// SGD's momentum, or Adam's first beta.
    pub momentum: Option<f64>,
    /// SGD's dampening.
    pub dampening: Option<f64>,
    /// Whether SGD uses Nesterov momentum.
    pub nesterov: Option<bool>,
    /// Adam's second beta.
    pub beta2: Option<f64>,
    /// Adam's epsilon.
    pub eps: Option<f64>,
    /// Whether Adam uses AMSGrad.
    pub amsgrad: Option<bool>,
    /// Whether to maximise the objective.
    pub maximize: Option<bool>,
}

macro_rules! overrides {
    ($($name:ident: $ty:ty),*) => {$(
        #[doc = concat!("Overrides `", stringify!($name), "` for this group.")]
        pub fn $name(self, $name: $ty) -> Self {
            Self { $name: Some($name), ..self }
        }
    )*};
}

impl ParamGroup {
    /// Creates a group without overrides. Duplicate parameters are removed.
    pub fn new(params: impl IntoIterator<Item = Param>, lr: f64) -> Self {
        let mut seen = HashSet::new();
        let params = params.into_iter().filter(|param| seen.insert(param.id())).collect();
        Self { params, lr, ..Self::default() }
    }

    /// Overrides `betas` for this group.
    pub fn betas(self, (beta1, beta2): (f64, f64)) -> Self {
        Self { momentum: Some(beta1), beta2: Some(beta2), ..self }
    }

    overrides!(
        weight_decay: f64, momentum: f64, dampening: f64, nesterov: bool, eps: f64, amsgrad: bool,
        maximize: bool
    );
}

pub(super) fn check_unique_params(groups: &[ParamGroup]) -> Result<()> {
    let mut seen = HashSet::new();
    for (index, group) in groups.iter().enumerate() {
        for param in &group.params {
            ensure!(
                seen.insert(param.id()),
                "group {index} has a parameter of shape {:?} that the optimizer already has; \
                 give each parameter to one group only",
                param.size()
            );
        }
    }
    ensure!(!seen.is_empty(), "the optimizer has no parameters: pass it `module.parameters()`");
    Ok(())
}
