//! Saves and restores a task and its data module, for checkpoints, snapshots and dry runs.

use crate::backend::{Backend, Parameter, Receiver, State, Task, Tensor, Weights};
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The training mode of each module, and which parameters are trainable.
#[derive(Serialize, Deserialize)]
pub(crate) struct TaskFlags {
    modes: Vec<(String, bool)>,
    trainable: BTreeMap<String, bool>,
}

impl TaskFlags {
    pub fn save<B: Backend>(task: &B::Task) -> Result<State<B>> {
        let parameters = task.list_parameters().into_iter();
        let trainable = parameters.map(|(path, parameter)| (path, parameter.requires_gradient()));
        let mut state = State::<B>::new();
        state.put_fields(&Self {
            modes: task.get_training_modes(),
            trainable: trainable.collect(),
        })?;
        Ok(state)
    }

    pub fn load<B: Backend>(task: &mut B::Task, state: &State<B>) -> Result<()> {
        let Self { modes, trainable } = state.get_fields()?;
        task.set_training_modes(&modes);
        for (path, parameter) in task.list_parameters() {
            if let Some(is_trainable) = trainable.get(&path) {
                parameter.set_requires_gradient(*is_trainable);
            }
        }
        Ok(())
    }
}

pub(super) fn load_task<B: Backend>(
    task: &mut B::Task,
    state: &State<B>,
    weights: &Weights<B>,
) -> Result<()> {
    // The state is loaded first, because it may determine the shapes of the weights.
    task.load_state(state).context("the task's `load_state_dict` failed")?;
    task.set_weights(weights).context("the checkpoint is of a different model")
}

/// Copies the task's flags, state and weights. `copy_weight` selects the device of the weights.
pub(crate) fn snapshot_task<B: Backend>(
    task: &B::Task,
    copy_weight: fn(&Tensor<B>) -> Tensor<B>,
) -> Result<State<B>> {
    let mut snapshot = TaskFlags::save::<B>(task)?;
    let weights = State::<B>::from_parts(BTreeMap::new(), task.get_weights());
    snapshot.put_child("weights", weights.map_tensors(copy_weight));
    snapshot.put_child("task", task.save_state()?.deep_copy());
    Ok(snapshot)
}

pub(crate) fn restore_task<B: Backend>(task: &mut B::Task, snapshot: &State<B>) -> Result<()> {
    load_task::<B>(task, &snapshot.child("task"), snapshot.child("weights").tensors())?;
    TaskFlags::load::<B>(task, snapshot)
}

/// The result is empty without a data module.
pub(crate) fn save_data_state<B: Backend>(backend: &B) -> Result<State<B>> {
    let state = backend.with_data_module(|data| data.save_state()).transpose();
    Ok(state.context("the data module's `state_dict` failed")?.unwrap_or_default())
}

pub(crate) fn load_data_state<B: Backend>(backend: &B, state: &State<B>) -> Result<()> {
    let result = backend.with_data_module(|data| data.load_state(state));
    result.unwrap_or(Ok(())).context("the data module's `load_state_dict` failed")
}
