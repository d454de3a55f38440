//! Logs the learning rates.

use crate::data::Batch;
use crate::nn::Module;
use crate::{Callback, Context, Reduce, Result, Span};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Whether an action runs per optimizer step or per epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Interval {
    /// Per optimizer step.
    Step,
    /// Per epoch.
    Epoch,
}

/// Logs each optimizer's learning rate as `lr-Adam`, or as `lr-Adam/pg1` and so on if it has
/// multiple parameter groups. With multiple optimizers, their registered names replace the type
/// name.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct LearningRateMonitor {
    /// Log at each logged "step", or at the start of each "epoch". By default, the scheduler's
    /// interval.
    pub logging_interval: Option<Interval>,
    /// Also log SGD's momentum, or Adam's first beta.
    pub log_momentum: bool,
    /// Also log the weight decay.
    pub log_weight_decay: bool,
}

impl LearningRateMonitor {
    /// Creates a monitor that logs each learning rate at its scheduler's interval.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets [`logging_interval`](Self#structfield.logging_interval).
    pub fn logging_interval(self, interval: Interval) -> Self {
        Self { logging_interval: Some(interval), ..self }
    }

    fn log_learning_rates(&self, current_interval: Interval, cx: &mut Context) -> Result<()> {
        let (optimizers, mut values) = (cx.optimizers(), Vec::new());
        let names: Vec<String> = optimizers.iter_mut().map(|(name, _)| name.to_owned()).collect();
        for name in &names {
            let intervals = optimizers.list_intervals(name)?;
            let has_step_scheduler =
                intervals.iter().any(|interval| matches!(interval, Span::Steps(_)));
            let default_interval =
                if has_step_scheduler { Interval::Step } else { Interval::Epoch };
            if self.logging_interval.unwrap_or(default_interval) != current_interval {
                continue;
            }
            let optimizer = optimizers.get_mut(name)?;
            let (groups, settings) = (optimizer.groups(), optimizer.settings());
            let betas = settings.get::<(f64, f64)>("betas");
            let momentum = betas.map(|betas| betas.0).or_else(|_| settings.get("momentum"));
            let momentum = momentum.unwrap_or(0.0);
            let weight_decay = settings.get("weight_decay").unwrap_or(0.0);
            let optimizer_name = if names.len() == 1 { optimizer.name() } else { name };
            for (group_number, group) in (1..).zip(groups) {
                let group_suffix =
                    if groups.len() == 1 { String::new() } else { format!("/pg{group_number}") };
                let candidates = [
                    (true, "", group.lr),
                    (self.log_momentum, "-momentum", group.momentum.unwrap_or(momentum)),
                    (
                        self.log_weight_decay,
                        "-weight_decay",
                        group.weight_decay.unwrap_or(weight_decay),
                    ),
                ];
                let enabled = candidates.into_iter().filter(|(is_enabled, ..)| *is_enabled);
                values.extend(enabled.map(|(_, suffix, value)| {
                    (format!("lr-{optimizer_name}{group_suffix}{suffix}"), value)
                }));
            }
        }
        for (name, value) in values {
            // All batches of an accumulation window have the same learning rate. `Max` avoids the
            // rounding error of a mean.
            cx.log(&name, value).reduce(Reduce::Max);
        }
        Ok(())
    }
}

#[crate::hooks]
impl Callback for LearningRateMonitor {
    /// Runs after the task and the callbacks that set learning rates.
    fn observes_metrics(&self) -> bool {
        true
    }

    fn on_train_epoch_start(&mut self, _: &mut dyn Module, cx: &mut Context) -> Result<()> {
        self.log_learning_rates(Interval::Epoch, cx)
    }

    fn on_train_batch_start(
        &mut self,
        _: &mut dyn Module,
        _: &dyn Batch,
        cx: &mut Context,
    ) -> Result<()> {
        let is_logged = (cx.global_step() + 1).is_multiple_of(cx.options().log_every_n_steps);
        if is_logged { self.log_learning_rates(Interval::Step, cx) } else { Ok(()) }
    }
}
