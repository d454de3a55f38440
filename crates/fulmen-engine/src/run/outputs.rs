//! The outputs and predictions of steps, until the end of their epoch.

use crate::api::{Adapter, Context};
use crate::backend::{Backend, Batch, State, Task};
use crate::distributed::{ControlChannel, Topic};
use anyhow::{Context as _, Result};
use std::mem;

pub(super) struct StepOutputs<B: Backend> {
    pub training: Vec<State<B>>,
    /// By loader.
    pub evaluation: Vec<Vec<State<B>>>,
    /// By loader.
    pub predictions: Vec<Vec<Box<B::Batch>>>,
}

impl<B: Backend> Default for StepOutputs<B> {
    fn default() -> Self {
        Self { training: Vec::new(), evaluation: Vec::new(), predictions: Vec::new() }
    }
}

impl<B: Backend> StepOutputs<B> {
    pub fn all_gather_predictions(
        &mut self,
        channel: &ControlChannel,
        task: &B::Task,
    ) -> Result<()> {
        if channel.world().size == 1 {
            return Ok(());
        }
        for local in mem::take(&mut self.predictions) {
            let local =
                local.iter().map(|prediction| prediction.serialize()).collect::<Result<_>>();
            let local = local.context("the predictions cannot be gathered across ranks")?;
            let all = all_gather_states::<B>(channel, local)?;
            let all = all.iter().map(|state| task.deserialize_prediction(state));
            self.predictions.push(all.collect::<Result<_>>()?);
        }
        Ok(())
    }
}

/// Returns the outputs of all ranks, on the run's device.
pub(super) fn all_gather_outputs<B: Adapter>(
    cx: &Context<B>,
    local: Vec<State<B>>,
) -> Result<Vec<State<B>>> {
    match cx.channel.is_distributed() {
        true => Ok(move_outputs(&cx.backend, &all_gather_states::<B>(&cx.channel, local)?)),
        false => Ok(local),
    }
}

pub(super) fn move_outputs<B: Backend>(backend: &B, outputs: &[State<B>]) -> Vec<State<B>> {
    outputs
        .iter()
        .map(|output| output.map_tensors(|tensor| backend.move_to_device(tensor)))
        .collect()
}

/// The result is ordered by step and then by rank, which is the order of the data.
fn all_gather_states<B: Backend>(
    channel: &ControlChannel,
    local: Vec<State<B>>,
) -> Result<Vec<State<B>>> {
    let mut list = State::<B>::new();
    list.put("count", &local.len())?;
    for (index, state) in local.into_iter().enumerate() {
        list.put_child(&index.to_string(), state);
    }
    let mut all = Vec::new();
    for message in channel.all_gather_checked_bytes(Topic::Metrics, list.to_bytes()?)? {
        let list = State::<B>::from_bytes(&message.bytes)?;
        let indices = 0..list.get::<usize>("count")?;
        all.extend(indices.map(|index| (index, list.child(&index.to_string()))));
    }
    all.sort_by_key(|(index, _)| *index);
    Ok(all.into_iter().map(|(_, state)| state).collect())
}
