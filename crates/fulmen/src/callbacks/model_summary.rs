//! The model summary that is printed at the start of `fit`.

use super::CallbackRole;
use crate::nn::{Module, ModuleExt};
use crate::{Callback, Context, Device, Result};
use indicatif::HumanCount;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::fmt::Write;

/// Prints the model's modules with their parameter counts. The trainer adds one unless
/// `enable_model_summary` is off.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ModelSummary {
    /// The maximum module nesting depth to list; -1 lists all modules.
    pub max_depth: i64,
}

impl Default for ModelSummary {
    fn default() -> Self {
        Self::new(1)
    }
}

fn count_parameters(module: &dyn Module, only_trainable: bool) -> HumanCount {
    let parameters = module
        .parameters()
        .into_iter()
        .filter(|parameter| !only_trainable || parameter.is_trainable());
    HumanCount(parameters.map(|parameter| parameter.numel() as u64).sum())
}

impl ModelSummary {
    /// Creates a summary that lists modules up to `max_depth`.
    pub fn new(max_depth: i64) -> Self {
        Self { max_depth }
    }

    /// Formats the summary table of `model`.
    pub fn table(&self, model: &dyn Module) -> String {
        let modules = model.named_modules();
        let is_descendant = |path: &str, ancestor: &str| {
            path.strip_prefix(ancestor).is_some_and(|suffix| suffix.starts_with('.'))
        };
        let get_depth = |path: &str| {
            1 + modules.iter().filter(|(ancestor, _)| is_descendant(path, ancestor)).count() as i64
        };
        let mut rows = vec![["name", "type", "parameters", "mode"].map(String::from)];
        for (path, module) in &modules {
            if !path.is_empty() && (self.max_depth < 0 || get_depth(path) <= self.max_depth) {
                let is_frozen = count_parameters(*module, true).0 == 0
                    && count_parameters(*module, false).0 > 0;
                let modes = module.modes();
                let is_eval_mode = !modes.is_empty() && modes.iter().all(|(_, training)| !training);
                let mode = [
                    if is_eval_mode { "eval" } else { "train" },
                    if is_frozen { ", frozen" } else { "" },
                ]
                .concat();
                rows.push([
                    path.clone(),
                    module.type_name().to_owned(),
                    count_parameters(*module, false).to_string(),
                    mode,
                ]);
            }
        }
        let [name_width, type_width, count_width] = [0, 1, 2]
            .map(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
        let mut table = String::new();
        for [name, type_name, parameters, mode] in rows.iter().filter(|_| rows.len() > 1) {
            let _ = writeln!(
                table,
                "{name:<name_width$}  {type_name:<type_width$}  {parameters:>count_width$}  {mode}"
            );
        }
        let (total, trainable) = (count_parameters(model, false), count_parameters(model, true));
        table
            + &format!(
                "{} has {total} parameters, of which {trainable} are trained",
                model.type_name()
            )
    }
}

#[crate::hooks]
impl Callback for ModelSummary {
    fn role(&self) -> CallbackRole {
        CallbackRole::ModelSummary
    }

    fn on_fit_start(&mut self, task: &mut dyn Module, cx: &mut Context) -> Result<()> {
        let device = match (cx.device(), tch::get_num_threads()) {
            (Device::Cuda(index), _) => format!("GPU {index}"),
            (_, 1) => "the CPU with 1 thread".to_owned(),
            (_, threads) => format!("the CPU with {threads} threads"),
        };
        cx.print(&format!("{} on {device}.", self.table(task)));
        Ok(())
    }
}
