//! Operations on a module tree.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::{Context, Result, ensure};
use fulmen_sys::autograd;
use tch::{Device, Tensor};

use crate::module::join_path;
use crate::{Buffer, Kept, Member, Mode, Module, Param, ParamId};

/// Operations on a module and its descendants. Lists are in declaration order, and a tied parameter
/// appears once, under its first name.
pub trait ModuleExt: Module {
    /// Every parameter, frozen ones included.
    fn parameters(&self) -> Vec<Param> {
        self.named_parameters().into_iter().map(|(_, param)| param).collect()
    }

    /// Every parameter with its path, such as `layers.0.weight`.
    fn named_parameters(&self) -> Vec<(String, Param)> {
        let mut seen = HashSet::new();
        collect_members(self.as_dyn_module(), |member| match member {
            Member::Parameter(param) if seen.insert(param.id()) => Some(param.clone()),
            _ => None,
        })
    }

    /// Every buffer with its path.
    fn named_buffers(&self) -> Vec<(String, Buffer)> {
        let mut seen = HashSet::new();
        collect_members(self.as_dyn_module(), |member| match member {
            Member::Buffer(buffer) if seen.insert(buffer.id()) => Some(buffer.clone()),
            _ => None,
        })
    }

    /// Every [`Kept`] field with its path.
    fn named_kept(&self) -> Vec<(String, Kept)> {
        collect_members(self.as_dyn_module(), |member| match member {
            Member::Kept(kept) => Some(kept.clone()),
            _ => None,
        })
    }

    /// This module, with an empty path, and all of its descendants in pre-order.
    fn named_modules(&self) -> Vec<(String, &dyn Module)> {
        let mut modules = vec![(String::new(), self.as_dyn_module())];
        modules.extend(collect_members(self.as_dyn_module(), |member| match member {
            Member::Child(child) => Some(child),
            _ => None,
        }));
        modules
    }

    /// Puts every module in training mode.
    fn train(&self) {
        for_each_mode(self.as_dyn_module(), |_, mode| mode.set_training(true));
    }

    /// Puts every module in evaluation mode.
    fn eval(&self) {
        for_each_mode(self.as_dyn_module(), |_, mode| mode.set_training(false));
    }

    /// Disables gradients for every parameter. Batch norm statistics are frozen separately, with
    /// [`freeze_statistics`](Self::freeze_statistics).
    fn freeze(&self) {
        self.parameters().iter().for_each(|param| param.set_trainable(false));
    }

    /// Enables gradients for every parameter.
    fn unfreeze(&self) {
        self.parameters().iter().for_each(|param| param.set_trainable(true));
    }

    /// Freezes or unfreezes batch norm statistics, by setting the mode of each module that has
    /// buffers. Dropout is not affected.
    fn freeze_statistics(&self, frozen: bool) {
        for (_, module) in self.named_modules() {
            let (mut modes, mut has_buffer) = (Vec::new(), false);
            module.visit(&mut |_, member| match member {
                Member::Mode(mode) => modes.push(mode),
                Member::Buffer(_) => has_buffer = true,
                _ => {}
            });
            if has_buffer {
                modes.iter().for_each(|mode| mode.set_training(!frozen));
            }
        }
    }

    /// The path of each module that has a [`Mode`], and whether it is training.
    fn modes(&self) -> Vec<(String, bool)> {
        let mut modes = Vec::new();
        for_each_mode(self.as_dyn_module(), |path, mode| {
            modes.push((path.into(), mode.is_training()))
        });
        modes
    }

    /// Restores the result of [`modes`](Self::modes). Modules that are not listed keep their mode.
    fn set_modes(&self, modes: &[(String, bool)]) {
        let mut by_path: HashMap<&str, Vec<bool>> = HashMap::new();
        for (path, training) in modes.iter().rev() {
            by_path.entry(path).or_default().push(*training);
        }
        for_each_mode(self.as_dyn_module(), |path, mode| {
            if let Some(training) = by_path.get_mut(path).and_then(Vec::pop) {
                mode.set_training(training);
            }
        });
    }

    /// Moves parameters, their gradients and buffers to `device`, preserving their identities.
    fn to_device(&self, device: Device) -> Result<()> {
        let _no_grad = tch::no_grad_guard();
        for (name, (_, tensor)) in collect_saved_tensors(self.as_dyn_module()) {
            if tensor.device() != device {
                convert_with_gradient(tensor, |values| values.f_to_device(device))
                    .with_context(|| format!("cannot move `{name}` to {device:?}"))?;
            }
        }
        Ok(())
    }

    /// Converts floating-point parameters, their gradients and buffers to `kind`, preserving their
    /// identities.
    fn to_kind(&self, kind: tch::Kind) -> Result<()> {
        let _no_grad = tch::no_grad_guard();
        for (name, (_, tensor)) in collect_saved_tensors(self.as_dyn_module()) {
            if tensor.is_floating_point() && tensor.kind() != kind {
                convert_with_gradient(tensor, |values| values.f_to_kind(kind))
                    .with_context(|| format!("cannot convert `{name}` to {kind:?}"))?;
            }
        }
        Ok(())
    }

    /// Parameters and buffers under the names of PyTorch's `state_dict`. The tensors are
    /// detached, and share the module's storage.
    fn weights(&self) -> BTreeMap<String, Tensor> {
        let mut seen = HashSet::new();
        let tensors = collect_saved_tensors(self.as_dyn_module()).into_iter();
        let first_names = tensors.filter(|(_, (id, _))| seen.insert(*id));
        first_names.map(|(name, (_, tensor))| (name, tensor.detach())).collect()
    }

    /// [`weights`](Self::weights) with a tied parameter under each of its names, as PyTorch's
    /// strict `load_state_dict` requires.
    fn weights_under_all_names(&self) -> BTreeMap<String, Tensor> {
        let tensors = collect_saved_tensors(self.as_dyn_module()).into_iter();
        tensors.map(|(name, (_, tensor))| (name, tensor.detach())).collect()
    }

    /// Copies `weights` into the module. Names and shapes must match exactly, or nothing is copied.
    ///
    /// A tied parameter may appear under any of its names, or under several with equal values.
    fn load_weights(&self, weights: &BTreeMap<String, Tensor>) -> Result<()> {
        let _no_grad = tch::no_grad_guard();
        for (name, target, source) in match_weights(self.as_dyn_module(), weights)? {
            let copied = target.shallow_clone().f_copy_(source);
            copied.with_context(|| format!("cannot load `{name}`"))?;
        }
        Ok(())
    }
}

impl<T: Module + ?Sized> ModuleExt for T {}

/// Calls `f` with the owner's path, the name and the member, for all members at any depth.
fn walk_tree<'a>(module: &'a dyn Module, path: &str, f: &mut dyn FnMut(&str, &str, Member<'a>)) {
    module.visit(&mut |name, member| {
        f(path, name, member);
        if let Member::Child(child) = member {
            walk_tree(child, &join_path(path, name), f);
        }
    });
}

fn collect_members<'a, T>(
    root: &'a dyn Module,
    mut select: impl FnMut(Member<'a>) -> Option<T>,
) -> Vec<(String, T)> {
    let mut selected = Vec::new();
    walk_tree(root, "", &mut |path, name, member| {
        selected.extend(select(member).map(|value| (join_path(path, name), value)));
    });
    selected
}

fn for_each_mode(root: &dyn Module, mut f: impl FnMut(&str, &Mode)) {
    walk_tree(root, "", &mut |path, _, member| {
        if let Member::Mode(mode) = member {
            f(path, mode);
        }
    });
}

/// Lists parameters and buffers, with a tied one under each of its names.
fn collect_saved_tensors(root: &dyn Module) -> Vec<(String, (ParamId, &Tensor))> {
    collect_members(root, |member| match member {
        Member::Parameter(param) => Some((param.id(), &**param)),
        Member::Buffer(buffer) => Some((buffer.id(), &**buffer)),
        _ => None,
    })
}

fn convert_with_gradient(
    tensor: &Tensor,
    to: impl Fn(&Tensor) -> Result<Tensor, tch::TchError>,
) -> Result<()> {
    let grad = autograd::grad(tensor).as_ref().map(&to).transpose()?;
    tensor.shallow_clone().f_set_data(&to(tensor)?)?;
    autograd::set_grad(tensor, grad.as_ref());
    Ok(())
}

/// Pairs each of the module's tensors with its source in `weights`, or reports all mismatches.
fn match_weights<'a>(
    root: &'a dyn Module,
    weights: &'a BTreeMap<String, Tensor>,
) -> Result<Vec<(&'a str, &'a Tensor, &'a Tensor)>> {
    let targets = collect_saved_tensors(root);
    let mut pairs: BTreeMap<ParamId, (&str, &Tensor, &Tensor)> = BTreeMap::new();
    let (mut shape_mismatches, mut tie_mismatches) = (Vec::new(), Vec::new());
    for (name, (id, target)) in &targets {
        let Some((name, source)) = weights.get_key_value(name) else { continue };
        let (first_name, _, first) = *pairs.entry(*id).or_insert((name, target, source));
        if source.size() != target.size() {
            let (actual, expected) = (source.size(), target.size());
            shape_mismatches.push(format!("{name} is {actual:?} but the model's is {expected:?}"));
        } else if first_name != name && !first.f_equal(source)? {
            tie_mismatches.push(format!("{first_name} and {name}"));
        }
    }
    let missing = targets.iter().filter(|(_, (id, _))| !pairs.contains_key(id));
    let known: HashSet<_> = targets.iter().map(|(name, _)| name).collect();
    let unexpected = weights.keys().filter(|name| !known.contains(name));
    let mismatches = [
        ("missing", missing.map(|(name, _)| name.clone()).collect()),
        ("unexpected", unexpected.cloned().collect()),
        ("wrong shape", shape_mismatches),
        ("tied in the model but different here", tie_mismatches),
    ];
    let mismatches: String =
        mismatches.iter().map(|(label, names)| format_mismatches(label, names)).collect();
    ensure!(mismatches.is_empty(), "the weights do not fit `{}`:{mismatches}", root.type_name());
    Ok(pairs.into_values().collect())
}

fn format_mismatches(label: &str, names: &[String]) -> String {
    const MAX_NAMES: usize = 12;
    match names.len() {
        0 => String::new(),
        1..=MAX_NAMES => format!("\n  {label}: {}", names.join(", ")),
        count => format!(
            "\n  {label}: {}, and {} more",
            names[..MAX_NAMES].join(", "),
            count - MAX_NAMES
        ),
    }
}
