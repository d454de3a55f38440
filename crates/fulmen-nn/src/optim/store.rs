use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, ensure};
use tch::{Device, Kind, Tensor};

use super::group::{ParamGroup, check_unique_params};
use crate::{Module, ModuleExt, Param, ParamId, State};

/// An optimizer's parameter groups and per-parameter state, with saving and loading.
#[derive(Debug)]
pub struct Store {
    /// The groups.
    pub groups: Vec<ParamGroup>,
    slots: BTreeMap<ParamId, Slot>,
    /// The parameter IDs at the last check for duplicates.
    checked_ids: Vec<ParamId>,
}

/// The optimizer state of one parameter.
#[derive(Debug)]
pub struct Slot {
    /// The parameter's step count, for optimizers that use one.
    pub steps: u64,
    tensors: BTreeMap<String, Tensor>,
    layout: Layout,
}

type Layout = (Device, Kind, Vec<i64>);

fn get_layout(tensor: &Tensor) -> Layout {
    (tensor.device(), tensor.kind(), tensor.stride())
}

/// Copies `values` into the memory layout of `param`, as the fused kernels require.
fn copy_with_layout(param: &Param, values: &Tensor) -> Result<Tensor> {
    let (saved, expected) = (values.size(), param.size());
    ensure!(saved == expected, "its shape is {saved:?}, but the parameter's is {expected:?}");
    let mut copy = param.detach().f_empty_like()?;
    copy.f_copy_(&values.detach())?;
    Ok(copy)
}

impl Slot {
    fn new(param: &Param) -> Self {
        Self { steps: 0, tensors: BTreeMap::new(), layout: get_layout(param) }
    }

    /// The tensor called `name`, if there is one.
    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.tensors.get(name)
    }

    /// Creates `name` as zeros laid out like `param`, unless it exists. Returns whether it is new.
    pub fn ensure_zeros(&mut self, name: &str, param: &Param) -> Result<bool> {
        let is_new = !self.tensors.contains_key(name);
        if is_new {
            self.tensors.insert(name.into(), param.detach().f_zeros_like()?);
        }
        Ok(is_new)
    }
}

impl Store {
    /// Creates a store with one group and no state.
    pub fn new(group: ParamGroup) -> Self {
        Self { groups: vec![group], slots: BTreeMap::new(), checked_ids: Vec::new() }
    }

    /// Rejects duplicate parameters. The result is cached while the parameter list is unchanged.
    pub(super) fn check_unique_params(&mut self) -> Result<()> {
        let ids = || self.groups.iter().flat_map(|group| &group.params).map(Param::id);
        if self.checked_ids.is_empty() || !ids().eq(self.checked_ids.iter().copied()) {
            check_unique_params(&self.groups)?;
            self.checked_ids = ids().collect();
        }
        Ok(())
    }

    /// Each parameter of a group that has a gradient, with that gradient and its slot.
    ///
    /// `prepare` is first called with each slot, to increment the step count and create state
    /// tensors. State tensors are converted if their parameter's device, dtype or strides have
    /// changed.
    pub fn updates(
        &mut self,
        group: usize,
        mut prepare: impl FnMut(&Param, &mut Slot) -> Result<()>,
    ) -> Result<Vec<(&Param, Tensor, &Slot)>> {
        let params = self.groups[group].params.iter();
        let pending: Vec<_> = params.filter_map(|param| Some((param, param.grad()?))).collect();
        for (param, _) in &pending {
            let slot = self.slots.entry(param.id()).or_insert_with(|| Slot::new(param));
            if slot.layout != get_layout(param) {
                for (name, tensor) in &mut slot.tensors {
                    let moved = copy_with_layout(param, tensor);
                    *tensor = moved.with_context(|| {
                        format!("optimizer state `{name}` no longer matches its parameter")
                    })?;
                }
                slot.layout = get_layout(param);
            }
            prepare(param, slot)?;
        }
        Ok(pending
            .into_iter()
            .map(|(param, grad)| (param, grad, &self.slots[&param.id()]))
            .collect())
    }

    /// The state of the optimizer called `optimizer`, keyed by each parameter's path in `root`.
    pub fn state_dict(&self, optimizer: &str, root: &dyn Module) -> Result<State> {
        let named = root.named_parameters();
        let paths: HashMap<_, _> = named.iter().map(|(path, param)| (param.id(), path)).collect();
        let (mut state, mut members, mut steps) = (State::new(), Vec::new(), BTreeMap::new());
        for group in &self.groups {
            let mut group_members = Vec::new();
            for param in &group.params {
                let path = *paths.get(&param.id()).with_context(|| {
                    format!(
                        "{optimizer} trains a parameter of shape {:?} that is not in `{}`, so it \
                         cannot be saved: hold it in a field that is not skipped",
                        param.size(),
                        root.type_name()
                    )
                })?;
                group_members.push(path);
                if let Some(slot) = self.slots.get(&param.id()) {
                    let mut tensors = State::new();
                    slot.tensors.iter().for_each(|(name, t)| tensors.put_tensor(name, t));
                    state.put_child(path, tensors);
                    steps.insert(path, slot.steps);
                }
            }
            members.push(group_members);
        }
        state.put("optimizer", optimizer)?;
        state.put("groups", &self.groups)?;
        state.put("members", &members)?;
        state.put("steps", &steps)?;
        Ok(state)
    }

    /// Restores the groups and copies the state from the result of
    /// [`state_dict`](Self::state_dict).
    pub fn load_state_dict(
        &mut self,
        optimizer: &str,
        state: &State,
        root: &dyn Module,
    ) -> Result<()> {
        let saved: String = state.get("optimizer")?;
        ensure!(
            saved == optimizer,
            "the saved state is {saved}'s, but the optimizer is {optimizer}"
        );
        let by_path: HashMap<_, _> = root.named_parameters().into_iter().collect();
        let mut groups: Vec<ParamGroup> = state.get("groups")?;
        let members: Vec<Vec<String>> = state.get("members")?;
        let steps: BTreeMap<String, u64> = state.get("steps")?;
        ensure!(
            groups.len() == members.len(),
            "the saved state has {} parameter groups but {} parameter lists",
            groups.len(),
            members.len()
        );
        let mut slots = BTreeMap::new();
        for (group, paths) in groups.iter_mut().zip(members) {
            for path in paths {
                let param = by_path.get(&path).with_context(|| {
                    format!(
                        "the saved {optimizer} trains `{path}`, which `{}` lacks",
                        root.type_name()
                    )
                })?;
                group.params.push(param.clone());
                let Some(&steps) = steps.get(&path) else { continue };
                let mut slot = Slot { steps, ..Slot::new(param) };
                for (name, values) in state.child(&path).tensors() {
                    let tensor = copy_with_layout(param, values)
                        .with_context(|| format!("the saved `{name}` does not fit `{path}`"))?;
                    slot.tensors.insert(name.clone(), tensor);
                }
                slots.insert(param.id(), slot);
            }
        }
        (self.groups, self.slots) = (groups, slots);
        Ok(())
    }
}
