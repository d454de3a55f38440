use anyhow::{Context, Result, ensure};
use fulmen_sys::optim::{SgdStep, fused_sgd};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::group::check_unique_params;
use super::{Optimizer, ParamGroup, Store, impl_store_methods};
use crate::options::{check_fraction, check_non_negative, setters};
use crate::{Module, Param, State};

const MOMENTUM_BUFFER: &str = "momentum_buffer";

/// Stochastic gradient descent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct SgdConfig {
    /// The learning rate.
    pub lr: f64,
    /// The momentum factor.
    pub momentum: f64,
    /// The fraction of each gradient that is excluded from the momentum buffer.
    pub dampening: f64,
    /// The L2 penalty, which is added to the gradient.
    pub weight_decay: f64,
    /// Whether to use Nesterov momentum.
    pub nesterov: bool,
    /// Whether to maximise the objective.
    pub maximize: bool,
}

impl Default for SgdConfig {
    fn default() -> Self {
        Self {
            lr: 1e-3,
            momentum: 0.0,
            dampening: 0.0,
            weight_decay: 0.0,
            nesterov: false,
            maximize: false,
        }
    }
}

/// Stochastic gradient descent, as `torch.optim.SGD`.
#[derive(Debug)]
pub struct Sgd {
    config: SgdConfig,
    store: Store,
}

impl Sgd {
    /// Creates SGD without momentum. [`check`](Optimizer::check) and the first step report invalid
    /// options.
    pub fn new(params: impl IntoIterator<Item = Param>, lr: f64) -> Self {
        let config = SgdConfig { lr, ..SgdConfig::default() };
        Self { config, store: Store::new(ParamGroup::new(params, lr)) }
    }

    /// Creates the optimizer and validates `config`.
    pub fn with_config(
        params: impl IntoIterator<Item = Param>,
        config: &SgdConfig,
    ) -> Result<Self> {
        let sgd = Self { config: config.clone(), ..Self::new(params, config.lr) };
        sgd.check().map(|()| sgd)
    }

    setters! {
        /// Sets the momentum factor. Default: 0.
        momentum: f64,
        /// Sets the dampening. Default: 0.
        dampening: f64,
        /// Sets the L2 penalty. Default: 0.
        weight_decay: f64,
        /// Sets whether to use Nesterov momentum. Default: `false`.
        nesterov: bool,
        /// Sets whether to maximise the objective. Default: `false`.
        maximize: bool,
    }

    /// Returns each group's validated options.
    fn resolve_options(&self) -> Result<Vec<SgdStep>> {
        let resolve = |group: &ParamGroup| {
            let step = SgdStep {
                lr: group.lr,
                momentum: group.momentum.unwrap_or(self.config.momentum),
                dampening: group.dampening.unwrap_or(self.config.dampening),
                weight_decay: group.weight_decay.unwrap_or(self.config.weight_decay),
                nesterov: group.nesterov.unwrap_or(self.config.nesterov),
                maximize: group.maximize.unwrap_or(self.config.maximize),
                first_step: false,
            };
            check_non_negative("lr", step.lr)?;
            check_non_negative("momentum", step.momentum)?;
            check_fraction("dampening", step.dampening)?;
            check_non_negative("weight_decay", step.weight_decay)?;
            ensure!(
                !step.nesterov || (step.momentum > 0.0 && step.dampening == 0.0),
                "`nesterov` needs a `momentum` above 0 and a `dampening` of 0, got {} and {}",
                step.momentum,
                step.dampening
            );
            ensure!(
                group.beta2.is_none() && group.eps.is_none() && group.amsgrad.is_none(),
                "a parameter group sets `betas`, `eps` or `amsgrad`, which only Adam supports"
            );
            Ok(step)
        };
        self.groups().iter().map(resolve).collect::<Result<_>>().context("invalid option for SGD")
    }
}

impl Optimizer for Sgd {
    impl_store_methods!();

    fn name(&self) -> &'static str {
        "SGD"
    }

    fn check(&self) -> Result<()> {
        self.resolve_options()?;
        check_unique_params(self.groups())
    }

    fn step(&mut self) -> Result<()> {
        self.store.check_unique_params()?;
        for (group, mut settings) in self.resolve_options()?.into_iter().enumerate() {
            // A new momentum buffer is initialised to the gradient, which requires a separate
            // kernel call.
            let mut is_first_step = Vec::new();
            let updates = self.store.updates(group, |param, slot| {
                is_first_step
                    .push(settings.momentum > 0.0 && slot.ensure_zeros(MOMENTUM_BUFFER, param)?);
                Ok(())
            })?;
            for first_step in
                [true, false].into_iter().filter(|first| is_first_step.contains(first))
            {
                let select_updates = || {
                    let marked = updates.iter().zip(&is_first_step);
                    marked.filter(|(_, first)| **first == first_step).map(|(update, _)| update)
                };
                let (params, grads): (Vec<_>, Vec<_>) =
                    select_updates().map(|(p, g, _)| (&***p, g)).unzip();
                let buffers: Vec<_> = select_updates()
                    .filter_map(|(.., slot)| slot.tensor(MOMENTUM_BUFFER))
                    .collect();
                settings.first_step = first_step;
                fused_sgd(&params, &grads, &buffers, &settings)?;
            }
        }
        Ok(())
    }
}
