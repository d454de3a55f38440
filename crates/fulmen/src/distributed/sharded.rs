//! ZeRO: an optimizer whose state is sharded across the ranks.
//!
//! During a step, each parameter is narrowed to this rank's rows, so the inner optimizer creates
//! state only for those. Each rank then broadcasts its rows. A checkpoint holds the full state.

use super::{Group, World};
use crate::nn::optim::{Optimizer, ParamGroup};
use crate::nn::{Module, ModuleExt, Param, ParamId, State};
use crate::process_group::buckets::{is_sharded, select_local_rows};
use crate::{Result, Tensor};
use ciborium::Value;
use fulmen_engine::distributed::Topic;
use fulmen_sys::autograd;
use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

/// The optimizers with an elementwise update, which allows sharding a tensor by rows.
const ELEMENTWISE_OPTIMIZERS: [&str; 6] =
    ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta"];

pub(super) fn is_elementwise(optimizer: &dyn Optimizer) -> bool {
    ELEMENTWISE_OPTIMIZERS.contains(&optimizer.name())
}

#[derive(Clone, Copy, PartialEq)]
enum Sharding {
    Replicated,
    ByRows,
    Rank(usize),
}

pub(super) struct ShardedOptimizer {
    inner: Box<dyn Optimizer>,
    group: Group,
    /// For an optimizer that is not elementwise, the rank that owns each parameter.
    owners: Option<HashMap<ParamId, usize>>,
}

/// Restores the parameters' full data and their gradients on drop.
#[derive(Default)]
struct NarrowedParams(Vec<(Param, Tensor, Option<Tensor>)>);

impl Drop for NarrowedParams {
    fn drop(&mut self) {
        for (param, full, grad) in &self.0 {
            param.shallow_clone().set_data(full);
            autograd::set_grad(param, grad.as_ref());
        }
    }
}

impl ShardedOptimizer {
    pub fn new(inner: Box<dyn Optimizer>, task: &dyn Module, group: &Group) -> Result<Self> {
        let owners = (!is_elementwise(&*inner)).then(|| {
            let (mut params, mut loads) = (task.parameters(), vec![0; group.size()]);
            params.sort_by_key(|param| Reverse(param.numel()));
            let assign = |param: &Param| {
                let least_loaded = (0..loads.len()).min_by_key(|rank| loads[*rank]).unwrap_or(0);
                loads[least_loaded] += param.numel();
                (param.id(), least_loaded)
            };
            params.iter().map(assign).collect()
        });
        let state = inner.state_dict(task)?;
        let mut sharded = Self { inner, group: group.clone(), owners };
        if !state.tensors().is_empty() {
            sharded.load_state_dict(&state, task)?;
        }
        Ok(sharded)
    }

    fn get_sharding(&self, param: &Param) -> Sharding {
        match &self.owners {
            Some(owners) => {
                owners.get(&param.id()).map_or(Sharding::Replicated, |rank| Sharding::Rank(*rank))
            }
            None if is_sharded(param, self.group.world()) => Sharding::ByRows,
            None => Sharding::Replicated,
        }
    }

    /// The shard that `rank` holds of `tensor`, which is `param`, its gradient or its optimizer state.
    fn select_shard(&self, param: &Param, tensor: &Tensor, rank: usize) -> Result<Option<Tensor>> {
        Ok(match self.get_sharding(param) {
            Sharding::Rank(owner) if owner != rank => None,
            // Under zero2 a gradient is already sharded.
            Sharding::ByRows if tensor.size() == param.size() => {
                Some(select_local_rows(tensor, World::new(rank, 0, self.group.size()))?)
            }
            _ => Some(tensor.f_detach()?),
        })
    }

    fn narrow_params(&self, params: &[Param]) -> Result<NarrowedParams> {
        let (mut narrowed, rank) = (NarrowedParams::default(), self.group.rank());
        for param in params {
            let (full, grad) = (param.f_detach()?, param.grad());
            let local_grad =
                grad.as_ref().map(|grad| self.select_shard(param, grad, rank)).transpose()?;
            let local = self.select_shard(param, &full, rank)?;
            narrowed.0.push((param.clone(), full, grad));
            local.map_or(Ok(()), |local| param.shallow_clone().f_set_data(&local))?;
            autograd::set_grad(param, local_grad.flatten().as_ref());
        }
        Ok(narrowed)
    }

    fn sharded_params(&self) -> impl Iterator<Item = &Param> {
        let params = self.groups().iter().flat_map(|group| &group.params);
        params.filter(|param| self.get_sharding(param) != Sharding::Replicated)
    }

    /// Concatenates the shards of one parameter's state on rank 0. All ranks must call it.
    fn gather_state_from_all_ranks(&self, param: &Param, local: State) -> Result<State> {
        let messages =
            self.group.channel().all_gather_checked_bytes(Topic::Checkpoint, local.to_bytes()?)?;
        let read = |rank: usize| State::from_bytes(&messages[rank].bytes);
        match self.get_sharding(param) {
            _ if self.group.rank() > 0 => Ok(local),
            Sharding::Rank(owner) => read(owner),
            _ => {
                let shards: Vec<State> = (0..messages.len()).map(read).collect::<Result<_>>()?;
                let full = |name: &String| {
                    let rows: Vec<_> =
                        shards.iter().filter_map(|shard| shard.tensors().get(name)).collect();
                    Ok((name.clone(), Tensor::f_cat(&rows, 0)?))
                };
                Ok(State::from_parts(
                    local.values().clone(),
                    local.tensors().keys().map(full).collect::<Result<_>>()?,
                ))
            }
        }
    }
}

impl Optimizer for ShardedOptimizer {
    fn name(&self) -> &'static str {
        self.inner.name()
    }

    fn groups(&self) -> &[ParamGroup] {
        self.inner.groups()
    }

    fn groups_mut(&mut self) -> &mut Vec<ParamGroup> {
        self.inner.groups_mut()
    }

    fn step(&mut self) -> Result<()> {
        let _no_grad = tch::no_grad_guard();
        let stepped: Vec<Param> =
            self.sharded_params().filter(|param| param.grad().is_some()).cloned().collect();
        let narrowed = self.narrow_params(&stepped)?;
        self.inner.step()?;
        drop(narrowed);
        for rank in 0..self.group.size() {
            let shards = stepped
                .iter()
                .filter_map(|param| self.select_shard(param, param, rank).transpose());
            self.group.broadcast_tensors(&shards.collect::<Result<Vec<_>>>()?, rank)?;
        }
        Ok(())
    }

    fn settings(&self) -> State {
        self.inner.settings()
    }

    /// All ranks must call this. Rank 0 gets the full state, and each other rank its shard.
    fn state_dict(&self, root: &dyn Module) -> Result<State> {
        let local = self.inner.state_dict(root)?;
        // Merges maps keyed by parameter path, such as step counts, whose entries are sharded too.
        let mut values = BTreeMap::new();
        for (key, value) in self
            .group
            .channel()
            .all_gather_checked(Topic::Checkpoint, local.values())?
            .into_iter()
            .flatten()
        {
            if let (Value::Map(all), Value::Map(shard)) =
                (values.entry(key).or_insert(value.clone()), value)
            {
                let new: Vec<_> = shard
                    .into_iter()
                    .filter(|(path, _)| all.iter().all(|(known, _)| known != path))
                    .collect();
                all.extend(new);
            }
        }
        let mut state = local.shallow_clone();
        values.iter().try_for_each(|(key, value)| state.put(key, value))?;
        let paths: HashMap<_, _> =
            root.named_parameters().into_iter().map(|(path, param)| (param.id(), path)).collect();
        for (param, path) in
            self.sharded_params().filter_map(|param| Some((param, paths.get(&param.id())?)))
        {
            state.put_child(path, self.gather_state_from_all_ranks(param, local.child(path))?);
        }
        Ok(state)
    }

    fn load_state_dict(&mut self, full: &State, root: &dyn Module) -> Result<()> {
        let (rank, named) = (self.group.rank(), root.named_parameters());
        let is_remote =
            |param| matches!(self.get_sharding(param), Sharding::Rank(owner) if owner != rank);
        let remote_paths: Vec<_> = named
            .iter()
            .filter(|(_, param)| is_remote(param))
            .map(|(path, _)| Value::from(path.as_str()))
            .collect();
        let mut values = full.values().clone();
        values
            .values_mut()
            .filter_map(Value::as_map_mut)
            .for_each(|table| table.retain(|(path, _)| !remote_paths.contains(path)));
        let mut local = State::from_parts(values, BTreeMap::new());
        full.tensors().iter().for_each(|(name, tensor)| local.put_tensor(name, tensor));
        for (path, param) in &named {
            let mut state = local.child(path);
            for (name, tensor) in full.child(path).tensors() {
                self.select_shard(param, tensor, rank)?
                    .inspect(|shard| state.put_tensor(name, shard));
            }
            local.put_child(path, if is_remote(param) { State::new() } else { state });
        }
        let _narrowed = self.narrow_params(&root.parameters())?;
        self.inner.load_state_dict(&local, root)
    }

    fn check(&self) -> Result<()> {
        self.inner.check()
    }

    fn zero_grad(&mut self) {
        self.inner.zero_grad();
    }

    fn add_param_group(&mut self, group: ParamGroup) -> Result<()> {
        self.inner.add_param_group(group)
    }
}
