use anyhow::{Context, Result, ensure};
use fulmen_sys::optim::{AdamStep, fused_adam};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::group::check_unique_params;
use super::{Optimizer, ParamGroup, Store, impl_store_methods};
use crate::options::{check_below_one, check_non_negative, setters};
use crate::{Module, Param, State};

/// The names of the state tensors. Only AMSGrad uses the last.
const MOMENTS: [&str; 3] = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"];

/// One group's validated options, and whether it uses AMSGrad.
type GroupOptions = (AdamStep, bool);

macro_rules! adam {
    ($(#[$doc:meta])* $name:ident, $config:ident, decoupled: $decoupled:literal, weight_decay: $decay:literal) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(default, deny_unknown_fields)]
        #[non_exhaustive]
        pub struct $config {
            /// The learning rate.
            pub lr: f64,
            /// The decay rates of the first and second moment estimates.
            pub betas: (f64, f64),
            /// The term that is added to the denominator for numerical stability.
            pub eps: f64,
            /// The weight decay coefficient.
            pub weight_decay: f64,
            /// Whether to use AMSGrad, which divides by the maximum of past second moments.
            pub amsgrad: bool,
            /// Whether to maximise the objective.
            pub maximize: bool,
        }

        impl Default for $config {
            fn default() -> Self {
                Self {
                    lr: 1e-3,
                    betas: (0.9, 0.999),
                    eps: 1e-8,
                    weight_decay: $decay,
                    amsgrad: false,
                    maximize: false,
                }
            }
        }

        $(#[$doc])*
        #[derive(Debug)]
        pub struct $name {
            config: $config,
            store: Store,
        }

        impl $name {
            /// Creates the optimizer with PyTorch's defaults. [`check`](Optimizer::check) and the
            /// first step report invalid options.
            pub fn new(params: impl IntoIterator<Item = Param>, lr: f64) -> Self {
                let config = $config { lr, ..$config::default() };
                Self { config, store: Store::new(ParamGroup::new(params, lr)) }
            }

            /// Creates the optimizer and validates `config`.
            pub fn with_config(
                params: impl IntoIterator<Item = Param>,
                config: &$config,
            ) -> Result<Self> {
                let adam = Self { config: config.clone(), ..Self::new(params, config.lr) };
                adam.check().map(|()| adam)
            }

            setters! {
                /// Sets the betas. Default: (0.9, 0.999).
                betas: (f64, f64),
                /// Sets the denominator's epsilon. Default: 1e-8.
                eps: f64,
                #[doc = concat!("Sets the weight decay. Default: ", $decay, ".")]
                weight_decay: f64,
                /// Sets whether to use AMSGrad. Default: `false`.
                amsgrad: bool,
                /// Sets whether to maximise the objective. Default: `false`.
                maximize: bool,
            }

            fn resolve_options(&self) -> Result<Vec<GroupOptions>> {
                let $config { betas, eps, weight_decay, amsgrad, maximize, .. } = self.config;
                let groups = self.groups().iter().map(|group| {
                    let step = AdamStep {
                        lr: group.lr,
                        beta1: group.momentum.unwrap_or(betas.0),
                        beta2: group.beta2.unwrap_or(betas.1),
                        eps: group.eps.unwrap_or(eps),
                        weight_decay: group.weight_decay.unwrap_or(weight_decay),
                        maximize: group.maximize.unwrap_or(maximize),
                        decoupled: $decoupled,
                    };
                    check_options(group, &step)?;
                    Ok((step, group.amsgrad.unwrap_or(amsgrad)))
                });
                groups.collect::<Result<_>>().context(concat!("invalid option for ", stringify!($name)))
            }
        }

        impl Optimizer for $name {
            impl_store_methods!();

            fn name(&self) -> &'static str {
                stringify!($name)
            }

            fn check(&self) -> Result<()> {
                self.resolve_options()?;
                check_unique_params(self.groups())
            }

            fn step(&mut self) -> Result<()> {
                let group_options = self.resolve_options()?;
                update_groups(&mut self.store, &group_options)
            }
        }
    };
}

adam! {
    /// Adam, whose weight decay is an L2 penalty that is added to the gradient.
    Adam, AdamConfig, decoupled: false, weight_decay: 0.0
}

adam! {
    /// Adam with decoupled weight decay.
    AdamW, AdamWConfig, decoupled: true, weight_decay: 0.01
}

fn check_options(group: &ParamGroup, step: &AdamStep) -> Result<()> {
    check_non_negative("lr", step.lr)?;
    check_below_one("betas[0]", step.beta1)?;
    check_below_one("betas[1]", step.beta2)?;
    check_non_negative("eps", step.eps)?;
    check_non_negative("weight_decay", step.weight_decay)?;
    ensure!(
        group.dampening.is_none() && group.nesterov.is_none(),
        "a parameter group sets `dampening` or `nesterov`, which only SGD supports"
    );
    Ok(())
}

fn update_groups(store: &mut Store, group_options: &[GroupOptions]) -> Result<()> {
    store.check_unique_params()?;
    for (group, (settings, amsgrad)) in group_options.iter().enumerate() {
        let state_names = &MOMENTS[..if *amsgrad { 3 } else { 2 }];
        let updates = store.updates(group, |param, slot| {
            slot.steps += 1;
            state_names.iter().try_for_each(|name| slot.ensure_zeros(name, param).map(drop))
        })?;
        if updates.is_empty() {
            continue;
        }
        let (params, grads): (Vec<_>, Vec<_>) = updates.iter().map(|(p, g, _)| (&***p, g)).unzip();
        let slots = || updates.iter().map(|(.., slot)| slot);
        let [means, squares, maxima] = [0, 1, 2].map(|index| -> Vec<_> {
            slots().filter_map(|slot| slot.tensor(state_names.get(index)?)).collect()
        });
        let steps: Vec<_> = slots().map(|slot| slot.steps).collect();
        fused_adam(&params, &grads, &means, &squares, &maxima, &steps, settings)?;
    }
    Ok(())
}
