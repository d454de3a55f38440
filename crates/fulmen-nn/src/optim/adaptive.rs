//! RMSprop, Adagrad and Adadelta, which scale each element's step by its past gradients.

use anyhow::{Context, Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tch::Tensor;

use super::group::check_unique_params;
use super::{Optimizer, ParamGroup, Slot, Store, impl_store_methods};
use crate::options::{check_fraction, check_non_negative, setters};
use crate::{Module, Param, State};

/// The update rule, implemented by each config after a group's overrides are applied to it.
trait UpdateRule {
    /// Applies the overrides of `group` to the rule-specific options, and validates them.
    fn apply_overrides(&mut self, group: &ParamGroup) -> Result<()>;

    /// The names of the per-parameter state tensors, which are initialised to zero.
    fn state_names(&self) -> Vec<&'static str>;

    /// Updates the state, and returns the update before scaling by the learning rate.
    fn compute_update(&self, grad: &Tensor, slot: &Slot) -> Result<Tensor>;
}

macro_rules! adaptive {
    (
        $(#[$doc:meta])* $name:ident, $config:ident, lr: $lr:literal, eps: $eps:literal,
        $($(#[$option_doc:meta])* $option:ident: $type:ty = $default:literal),*
    ) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(default, deny_unknown_fields)]
        #[non_exhaustive]
        pub struct $config {
            /// The learning rate.
            pub lr: f64,
            $($(#[$option_doc])* pub $option: $type,)*
            /// The term that is added to the denominator for numerical stability.
            pub eps: f64,
            /// The L2 penalty, which is added to the gradient.
            pub weight_decay: f64,
            /// Whether to maximise the objective.
            pub maximize: bool,
        }

        impl Default for $config {
            fn default() -> Self {
                Self { lr: $lr, $($option: $default,)* eps: $eps, weight_decay: 0.0, maximize: false }
            }
        }

        $(#[$doc])*
        #[derive(Debug)]
        pub struct $name {
            config: $config,
            store: Store,
        }

        impl $name {
            /// Creates the optimizer with PyTorch's defaults and the learning rate `lr`.
            pub fn new(params: impl IntoIterator<Item = Param>, lr: f64) -> Self {
                let store = Store::new(ParamGroup::new(params, lr));
                Self { store, config: $config { lr, ..Default::default() } }
            }

            /// Creates the optimizer and validates `config`.
            pub fn with_config(params: impl IntoIterator<Item = Param>, config: &$config) -> Result<Self> {
                let mut optimizer = Self::new(params, config.lr);
                optimizer.config.clone_from(config);
                optimizer.check().map(|()| optimizer)
            }

            setters! {
                $($(#[$option_doc])* $option: $type,)*
                #[doc = concat!("Sets the denominator's epsilon. Default: ", $eps, ".")]
                eps: f64,
                /// Sets the L2 penalty. Default: 0.
                weight_decay: f64,
                /// Whether to maximise the objective.
                maximize: bool,
            }

            /// Returns each group's validated options.
            fn resolve_rules(&self) -> Result<Vec<$config>> {
                let rule = |group: &ParamGroup| {
                    let mut rule = self.config.clone();
                    rule.lr = group.lr;
                    rule.eps = group.eps.unwrap_or(rule.eps);
                    rule.weight_decay = group.weight_decay.unwrap_or(rule.weight_decay);
                    rule.maximize = group.maximize.unwrap_or(rule.maximize);
                    rule.apply_overrides(group)?;
                    check_common_options(group, rule.eps, rule.weight_decay).map(|()| rule)
                };
                let rules: Result<_> = self.groups().iter().map(rule).collect();
                rules.context(concat!("invalid option for ", stringify!($name)))
            }
        }

        impl Optimizer for $name {
            fn name(&self) -> &'static str {
                stringify!($name)
            }

            fn step(&mut self) -> Result<()> {
                self.store.check_unique_params()?;
                self.resolve_rules()?.iter().enumerate().try_for_each(|(group, rule)| {
                    update_group(&mut self.store, group, rule, rule.weight_decay, rule.maximize)
                })
            }

            fn check(&self) -> Result<()> {
                self.resolve_rules().and_then(|_| check_unique_params(self.groups()))
            }

            impl_store_methods!();
        }
    };
}

adaptive! {
    /// Divides the gradient by the root of a running average of its square.
    RMSprop, RMSpropConfig, lr: 1e-2, eps: 1e-8,
    /// The decay rate of the running average.
    alpha: f64 = 0.99,
    /// The momentum factor.
    momentum: f64 = 0.0,
    /// Whether to divide by the gradient's standard deviation instead.
    centered: bool = false
}

adaptive! {
    /// Divides the gradient by the root of the sum of all its squares so far.
    Adagrad, AdagradConfig, lr: 1e-2, eps: 1e-10,
    /// The learning rate decay: after n steps, the learning rate is divided by `1 + n * lr_decay`.
    lr_decay: f64 = 0.0,
    /// The initial value of the sum of squares.
    initial_accumulator_value: f64 = 0.0
}

adaptive! {
    /// Scales the gradient by the ratio of running averages of past updates and past gradients.
    Adadelta, AdadeltaConfig, lr: 1.0, eps: 1e-6,
    /// The decay rate of the running averages.
    rho: f64 = 0.9
}

fn check_common_options(group: &ParamGroup, eps: f64, weight_decay: f64) -> Result<()> {
    let has_unsupported_option =
        group.beta2.or(group.dampening).is_some() || group.nesterov.or(group.amsgrad).is_some();
    ensure!(
        !has_unsupported_option,
        "a parameter group sets `betas`, `amsgrad`, `dampening` or `nesterov`, which only Adam or SGD supports"
    );
    check_non_negative("lr", group.lr)?;
    check_non_negative("eps", eps)?;
    check_non_negative("weight_decay", weight_decay)
}

fn reject_momentum(group: &ParamGroup) -> Result<()> {
    ensure!(
        group.momentum.is_none(),
        "a parameter group sets `momentum`, which this optimizer does not support; with OneCycleLR, \
         set `cycle_momentum` to false"
    );
    Ok(())
}

fn update_group(
    store: &mut Store,
    group: usize,
    rule: &dyn UpdateRule,
    decay: f64,
    maximize: bool,
) -> Result<()> {
    let _no_grad = tch::no_grad_guard();
    let (lr, names) = (store.groups[group].lr, rule.state_names());
    let updates = store.updates(group, |param, slot| {
        slot.steps += 1;
        names.iter().try_for_each(|name| slot.ensure_zeros(name, param).map(drop))
    })?;
    ensure!(
        !updates.iter().any(|(_, grad, _)| grad.is_sparse()),
        "sparse gradients are not supported"
    );
    for (param, grad, slot) in updates {
        let grad = if maximize { grad.f_neg()? } else { grad };
        let grad = if decay == 0.0 { grad } else { grad.f_add(&param.f_mul_scalar(decay)?)? };
        let _ =
            param.shallow_clone().f_sub_(&rule.compute_update(&grad, slot)?.f_mul_scalar(lr)?)?;
    }
    Ok(())
}

fn get_state(slot: &Slot, name: &str) -> Result<Tensor> {
    slot.tensor(name)
        .map(Tensor::shallow_clone)
        .with_context(|| format!("the optimizer state has no tensor `{name}`"))
}

/// Updates the exponential moving average `name` with `value`, and returns it.
fn update_average(slot: &Slot, name: &str, value: &Tensor, decay_rate: f64) -> Result<Tensor> {
    Ok(get_state(slot, name)?.f_lerp_(value, 1.0 - decay_rate)?)
}

impl UpdateRule for RMSpropConfig {
    fn apply_overrides(&mut self, group: &ParamGroup) -> Result<()> {
        self.momentum = group.momentum.unwrap_or(self.momentum);
        check_non_negative("momentum", self.momentum).and(check_fraction("alpha", self.alpha))
    }

    fn state_names(&self) -> Vec<&'static str> {
        let optional = [
            self.centered.then_some("grad_avg"),
            (self.momentum > 0.0).then_some("momentum_buffer"),
        ];
        optional.into_iter().flatten().chain(["square_avg"]).collect()
    }

    fn compute_update(&self, grad: &Tensor, slot: &Slot) -> Result<Tensor> {
        let mut variance = update_average(slot, "square_avg", &grad.f_mul(grad)?, self.alpha)?;
        if self.centered {
            // Under a steady gradient, rounding can take the difference below zero.
            let mean = update_average(slot, "grad_avg", grad, self.alpha)?;
            variance = variance.f_sub(&mean.f_square()?)?.f_clamp_min_(0.0)?;
        }
        let scaled = grad.f_div(&variance.f_sqrt()?.f_add_scalar_(self.eps)?)?;
        if self.momentum == 0.0 {
            return Ok(scaled);
        }
        Ok(get_state(slot, "momentum_buffer")?.f_mul_scalar_(self.momentum)?.f_add_(&scaled)?)
    }
}

impl UpdateRule for AdagradConfig {
    fn apply_overrides(&mut self, group: &ParamGroup) -> Result<()> {
        check_non_negative("lr_decay", self.lr_decay)?;
        check_non_negative("initial_accumulator_value", self.initial_accumulator_value)
            .and(reject_momentum(group))
    }

    fn state_names(&self) -> Vec<&'static str> {
        vec!["sum"]
    }

    fn compute_update(&self, grad: &Tensor, slot: &Slot) -> Result<Tensor> {
        let mut sum = get_state(slot, "sum")?;
        if slot.steps == 1 {
            let _ = sum.f_fill_(self.initial_accumulator_value)?;
        }
        let root = sum.f_addcmul_(grad, grad)?.f_sqrt()?.f_add_scalar_(self.eps)?;
        Ok(grad.f_div(&root)?.f_div_scalar_(1.0 + (slot.steps - 1) as f64 * self.lr_decay)?)
    }
}

impl UpdateRule for AdadeltaConfig {
    fn apply_overrides(&mut self, group: &ParamGroup) -> Result<()> {
        check_fraction("rho", self.rho).and(reject_momentum(group))
    }

    fn state_names(&self) -> Vec<&'static str> {
        vec!["square_avg", "acc_delta"]
    }

    fn compute_update(&self, grad: &Tensor, slot: &Slot) -> Result<Tensor> {
        let root = |squares: Tensor| squares.f_add_scalar(self.eps)?.f_sqrt_();
        let gradients = root(update_average(slot, "square_avg", &grad.f_mul(grad)?, self.rho)?)?;
        let delta = root(get_state(slot, "acc_delta")?)?.f_div_(&gradients)?.f_mul_(grad)?;
        let _ = update_average(slot, "acc_delta", &delta.f_mul(&delta)?, self.rho)?;
        Ok(delta)
    }
}
