//! Staged fine-tuning.

use super::CallbackRole;
use crate::data::Batch;
use crate::nn::optim::ParamGroup;
use crate::nn::{Module, ModuleExt, Param, State};
use crate::{Callback, Context, Result};
use fulmen_engine::base::find_nearest;
use fulmen_engine::config_error;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

/// Trains with the backbone frozen, then unfreezes it at a lower learning rate that increases to
/// the head's. For multiple stages, add one instance per group of modules.
///
/// ```
/// use fulmen::{callbacks::BackboneFinetuning, prelude::*};
/// let trainer = Trainer::new()
///     .callback(BackboneFinetuning::new(2).backbone(["layer4"]))
///     .callback(BackboneFinetuning::new(5).head(["layer4", "fc"]));
/// ```
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct BackboneFinetuning {
    /// The paths of the modules or parameters to freeze. By default, the module named backbone.
    pub backbone: Vec<String>,
    /// The paths to exclude from freezing. If `backbone` is empty, all other parameters are frozen.
    pub head: Vec<String>,
    /// The zero-based epoch at which the backbone is unfrozen.
    pub unfreeze_backbone_at_epoch: u64,
    /// The backbone's initial learning rate, as a fraction of the head's.
    pub backbone_initial_ratio_lr: f64,
    /// The backbone's absolute initial learning rate. It overrides `backbone_initial_ratio_lr`.
    pub backbone_initial_lr: Option<f64>,
    /// The factor by which the backbone-to-head learning rate ratio is multiplied in each later
    /// epoch.
    pub lr_growth: f64,
    /// Cap the backbone's learning rate at the head's.
    pub should_align: bool,
    /// Keep training the backbone's batch norm layers while it is frozen.
    pub train_bn: bool,
    /// Print a message when the backbone is unfrozen.
    pub verbose: bool,
    #[serde(skip)]
    unfrozen_groups: Option<Vec<UnfrozenGroup>>,
}

/// A parameter group of backbone parameters split from `source_index`, whose learning rate it
/// tracks.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct UnfrozenGroup {
    optimizer: String,
    #[serde(rename = "group")]
    group_index: usize,
    #[serde(rename = "leader")]
    source_index: usize,
    epoch: u64,
    ratio: f64,
}

impl Default for BackboneFinetuning {
    fn default() -> Self {
        Self::new(10)
    }
}

fn has_path_prefix(path: &str, prefixes: &[String]) -> bool {
    let mut suffixes = prefixes.iter().filter_map(|prefix| path.strip_prefix(prefix.as_str()));
    suffixes.any(|suffix| suffix.is_empty() || suffix.starts_with('.'))
}

impl BackboneFinetuning {
    /// Freezes the module named `backbone` until epoch `unfreeze_backbone_at_epoch`.
    pub fn new(unfreeze_backbone_at_epoch: u64) -> Self {
        Self {
            backbone: Vec::new(),
            head: Vec::new(),
            unfreeze_backbone_at_epoch,
            backbone_initial_ratio_lr: 0.1,
            backbone_initial_lr: None,
            lr_growth: 2.0,
            should_align: true,
            train_bn: true,
            verbose: false,
            unfrozen_groups: None,
        }
    }

    /// Sets [`backbone`](Self#structfield.backbone).
    pub fn backbone(self, paths: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { backbone: paths.into_iter().map(Into::into).collect(), ..self }
    }

    /// Sets [`head`](Self#structfield.head).
    pub fn head(self, paths: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { head: paths.into_iter().map(Into::into).collect(), ..self }
    }

    /// Sets [`train_bn`](Self#structfield.train_bn).
    pub fn train_bn(self, train_bn: bool) -> Self {
        Self { train_bn, ..self }
    }

    fn resolve_backbone_paths(&self) -> Vec<String> {
        let is_unset = self.backbone.is_empty() && self.head.is_empty();
        if is_unset { vec!["backbone".to_owned()] } else { self.backbone.clone() }
    }

    fn validate_options(&self, task: &dyn Module) -> Result<()> {
        let lr_options = [
            ("backbone_initial_ratio_lr", self.backbone_initial_ratio_lr),
            ("backbone_initial_lr", self.backbone_initial_lr.unwrap_or(1.0)),
            ("lr_growth", self.lr_growth),
        ];
        for (option, value) in lr_options {
            if !(value > 0.0 && value.is_finite()) {
                return Err(config_error!("`{option}` must be positive and finite, got {value}"));
            }
        }
        let modules = task.named_modules().into_iter().map(|(path, _)| path).skip(1);
        let paths: Vec<_> =
            modules.chain(task.named_parameters().into_iter().map(|(path, _)| path)).collect();
        for configured_path in self.resolve_backbone_paths().iter().chain(&self.head) {
            if !paths
                .iter()
                .any(|path| has_path_prefix(path, std::slice::from_ref(configured_path)))
            {
                let nearest_path = find_nearest(configured_path, paths.iter().map(String::as_str))
                    .unwrap_or_default();
                return Err(config_error!(
                    "{} has no module or parameter `{configured_path}`: `backbone` and `head` \
                     take paths such as `{nearest_path}`",
                    task.type_name()
                ));
            }
        }
        Ok(())
    }

    /// Freezes or unfreezes the backbone, and returns the affected parameters.
    fn set_frozen(&self, task: &dyn Module, frozen: bool) -> Vec<Param> {
        let backbone = self.resolve_backbone_paths();
        let is_in_backbone = |path: &str| {
            (backbone.is_empty() || has_path_prefix(path, &backbone))
                && !has_path_prefix(path, &self.head)
        };
        let mut batch_norms = task.named_modules();
        batch_norms
            .retain(|(path, module)| module.tags().contains(&"batch_norm") && is_in_backbone(path));
        let mut excluded_paths = Vec::new();
        for (path, batch_norm) in batch_norms {
            if self.train_bn {
                excluded_paths.push(path)
            } else {
                batch_norm.freeze_statistics(frozen)
            }
        }
        let mut parameters = task.named_parameters();
        parameters
            .retain(|(path, _)| is_in_backbone(path) && !has_path_prefix(path, &excluded_paths));
        parameters.iter().for_each(|(_, parameter)| parameter.set_trainable(!frozen));
        parameters.into_iter().map(|(_, parameter)| parameter).collect()
    }

    fn freeze_backbone(&self, task: &dyn Module) -> Result<()> {
        self.validate_options(task)?;
        self.set_frozen(task, true);
        let has_trainable_parameters = task.parameters().iter().any(Param::is_trainable);
        if !has_trainable_parameters && self.unfreeze_backbone_at_epoch > 0 {
            return Err(config_error!(
                "no trainable parameters remain after freezing the backbone: check `backbone` \
                 ({:?}) and `head` ({:?})",
                self.resolve_backbone_paths(),
                self.head
            ));
        }
        Ok(())
    }

    /// Moves the backbone parameters into new groups, which inherit the options of their source
    /// groups.
    fn unfreeze_backbone(&self, task: &dyn Module, cx: &mut Context) -> Result<Vec<UnfrozenGroup>> {
        let (backbone, epoch) = (self.set_frozen(task, false), cx.epoch());
        let backbone_ids: BTreeSet<_> = backbone.iter().map(Param::id).collect();
        let groups = cx.optimizers().iter_mut().flat_map(|(_, optimizer)| optimizer.groups_mut());
        let registered_ids: BTreeSet<_> =
            groups.flat_map(|group| &group.params).map(Param::id).collect();
        // Parameters that are in no optimizer use the first optimizer's first group as their
        // source.
        let mut unregistered = backbone;
        unregistered.retain(|parameter| !registered_ids.contains(&parameter.id()));
        let mut unfrozen_groups = Vec::new();
        for (name, optimizer) in cx.optimizers().iter_mut() {
            for source_index in 0..optimizer.groups().len() {
                let source = &mut optimizer.groups_mut()[source_index];
                let extracted = source
                    .params
                    .extract_if(.., |parameter| backbone_ids.contains(&parameter.id()));
                let params: Vec<_> = extracted.chain(unregistered.drain(..)).collect();
                if params.is_empty() {
                    continue;
                }
                let explicit_ratio =
                    self.backbone_initial_lr.filter(|_| source.lr > 0.0).map(|lr| lr / source.lr);
                let ratio = explicit_ratio.unwrap_or(self.backbone_initial_ratio_lr);
                let mut group: ParamGroup = source.clone();
                group.params = params;
                optimizer.add_param_group(group)?;
                let group_index = optimizer.groups().len() - 1;
                unfrozen_groups.push(UnfrozenGroup {
                    optimizer: name.to_owned(),
                    group_index,
                    source_index,
                    epoch,
                    ratio,
                });
            }
        }
        if self.verbose {
            cx.print(&format!("Unfreezing the backbone at epoch {epoch}."));
        }
        Ok(unfrozen_groups)
    }

    fn set_learning_rates(&self, cx: &mut Context) -> Result<()> {
        for UnfrozenGroup { optimizer, group_index, source_index, epoch, ratio } in
            self.unfrozen_groups.iter().flatten()
        {
            let ratio = ratio * self.lr_growth.powi((cx.epoch() - epoch) as i32);
            let ratio = if self.should_align { ratio.min(1.0) } else { ratio };
            let groups = cx.optimizer(optimizer)?.groups_mut();
            groups[*group_index].lr = groups[*source_index].lr * ratio;
        }
        Ok(())
    }
}

#[crate::hooks]
impl Callback for BackboneFinetuning {
    fn role(&self) -> CallbackRole {
        CallbackRole::Finetuning
    }

    fn state_key(&self) -> String {
        format!("BackboneFinetuning({:?}, {:?})", self.backbone, self.head)
    }

    /// Freezes here so that the model summary shows the frozen parameters. A resume later restores
    /// the stored flags.
    fn on_fit_start(&mut self, task: &mut dyn Module, _: &mut Context) -> Result<()> {
        self.freeze_backbone(task)
    }

    fn on_train_start(&mut self, task: &mut dyn Module, _: &mut Context) -> Result<()> {
        self.freeze_backbone(task)
    }

    fn on_train_epoch_start(&mut self, task: &mut dyn Module, cx: &mut Context) -> Result<()> {
        if self.unfrozen_groups.is_none() && cx.epoch() >= self.unfreeze_backbone_at_epoch {
            self.unfrozen_groups = Some(self.unfreeze_backbone(task, cx)?);
        }
        self.set_learning_rates(cx)
    }

    fn on_train_batch_start(
        &mut self,
        _: &mut dyn Module,
        _: &dyn Batch,
        cx: &mut Context,
    ) -> Result<()> {
        self.set_learning_rates(cx)
    }

    fn state_dict(&self) -> Result<State> {
        let mut state = State::new();
        state.put("thawed", &self.unfrozen_groups).map(|()| state)
    }

    fn load_state_dict(&mut self, state: &State) -> Result<()> {
        self.unfrozen_groups = state.get("thawed")?;
        Ok(())
    }
}
