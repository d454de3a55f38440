//! Stores the states of all ranks in one checkpoint.
//!
//! The file holds the state of rank 0, with the weights and the full optimizer state. Under
//! `resume/rank<n>` it holds each entry in which rank n differs, such as its epoch totals.

use super::control_messages::{ControlChannel, Topic, encode_value};
use super::shard::Shard;
use crate::backend::{Backend, State};
use crate::checkpoint::{Checkpoint, RankLayout, ResumeState};
use crate::config_error;
use crate::metrics::Period;
use anyhow::Result;
use fulmen_state::{HostTensor, TensorOps};
use std::collections::BTreeMap;
use xxhash_rust::xxh3::xxh3_128;

/// The key prefixes of the entries that are complete only on rank 0.
const RANK_ZERO_PREFIXES: [&str; 3] = ["resume/optimizers/", "resume/loggers/", "resume/settings"];
/// In the differences of a rank: the keys of rank 0 that it does not have.
const MISSING_KEYS: &str = "lacks";

fn compute_digests<B: Backend>(state: &State<B>) -> Result<BTreeMap<String, u128>> {
    let is_compared = |key: &str| !RANK_ZERO_PREFIXES.iter().any(|prefix| key.starts_with(prefix));
    let mut digests = BTreeMap::<_, u128>::new();
    for (key, value) in state.values().iter().filter(|(key, _)| is_compared(key)) {
        digests.insert(key.clone(), xxh3_128(&encode_value(value)?));
    }
    for (key, tensor) in state.tensors().iter().filter(|(key, _)| is_compared(key)) {
        let HostTensor { dtype, shape, bytes } = B::Tensors::to_host(tensor)?;
        *digests.entry(key.clone()).or_default() ^=
            xxh3_128(&bytes) ^ xxh3_128(format!("{dtype}{shape:?}").as_bytes());
    }
    Ok(digests)
}

fn get_differences<B: Backend>(state: &State<B>, rank: usize) -> State<B> {
    state.child("resume").child(&format!("rank{rank}"))
}

fn reconstruct_state<B: Backend>(state: &State<B>, rank: usize) -> Result<State<B>> {
    let mut result = state.shallow_clone();
    if rank > 0 {
        let differences = get_differences::<B>(state, rank);
        let missing_keys: Vec<String> = differences.get(MISSING_KEYS)?;
        result.retain(|key| !missing_keys.iter().any(|missing| missing == key));
        result.extend(differences.child("state"));
    }
    Ok(result)
}

/// Returns the checkpoint of rank 0 on all ranks, so that no other needs the run directory.
pub(crate) fn broadcast_checkpoint<B: Backend>(
    channel: &ControlChannel,
    checkpoint: Option<Checkpoint<B>>,
) -> Result<Option<Checkpoint<B>>> {
    if channel.world().size == 1 {
        return Ok(checkpoint);
    }
    let serialize = |checkpoint: &Checkpoint<B>| {
        let mut packed = State::<B>::new();
        for (name, tensor) in &checkpoint.weights {
            packed.put_tensor(&format!("weights/{name}"), tensor);
        }
        packed.put_child("state", checkpoint.state.shallow_clone());
        packed.put("checksum", &checkpoint.checksum)?;
        packed.to_bytes()
    };
    let checkpoint = checkpoint.filter(|_| channel.rank() == 0);
    let bytes = checkpoint.as_ref().map(serialize).transpose()?;
    let bytes = channel.broadcast_large(Topic::Checkpoint, bytes.unwrap_or_default())?;
    if checkpoint.is_some() || bytes.is_empty() {
        return Ok(checkpoint);
    }
    let packed = State::<B>::from_bytes(&bytes)?;
    let (_, weights) = packed.child("weights").into_parts();
    Ok(Some(Checkpoint {
        weights,
        state: packed.child("state"),
        checksum: packed.get("checksum")?,
    }))
}

/// Adds the rank layout, and the entries in which the other ranks differ from rank 0.
pub(crate) fn all_gather_rank_states<B: Backend>(
    channel: &ControlChannel,
    shard: Shard,
    checkpoint: &mut Checkpoint<B>,
) -> Result<()> {
    let local = compute_digests::<B>(&checkpoint.state)?;
    let reference = channel.broadcast_from_rank_zero(Topic::Checkpoint, &local)?;
    let (mut differences, mut changed) = (State::<B>::new(), checkpoint.state.shallow_clone());
    changed.retain(|key| local.get(key).is_some_and(|digest| reference.get(key) != Some(digest)));
    differences.put_child("state", changed);
    let missing_keys = reference.keys().filter(|key| !local.contains_key(*key));
    differences.put(MISSING_KEYS, &Vec::from_iter(missing_keys))?;
    let messages = channel.all_gather_checked_bytes(Topic::Checkpoint, differences.to_bytes()?)?;
    let mut resume = checkpoint.get_resume_child();
    for message in messages[1..].iter().filter(|_| channel.rank() == 0) {
        resume.put_child(&format!("rank{}", message.rank), State::<B>::from_bytes(&message.bytes)?);
    }
    checkpoint.state.put_child("resume", resume);
    let Shard { ranks: world_size, batches_per_step, .. } = shard;
    checkpoint.set_rank_layout(RankLayout { world_size, batches_per_step })
}

/// A resume on a different number of ranks.
pub(crate) struct WorldSizeChange {
    pub stored_size: usize,
    /// Some rank's task, data module, stream or probe state is replaced by that of rank 0.
    pub discards_state: bool,
}

/// Returns this rank's resume state, and leaves its other state in `checkpoint`. If the number of
/// ranks has changed, all start from the state of rank 0, which takes over the epoch totals and
/// outputs of the stored ranks.
pub(crate) fn select_rank_state<B: Backend>(
    channel: &ControlChannel,
    checkpoint: &mut Checkpoint<B>,
) -> Result<(ResumeState<B>, Option<WorldSizeChange>)> {
    let world = channel.world();
    let stored_size = checkpoint.get_rank_layout()?.map_or(1, |layout| layout.world_size);
    if stored_size == world.size {
        checkpoint.state = reconstruct_state::<B>(&checkpoint.state, world.rank)?;
        return Ok((ResumeState::from_state(&checkpoint.get_resume_child())?, None));
    }
    let mut resume = ResumeState::<B>::from_state(&checkpoint.get_resume_child())?;
    let progress = &resume.position.progress;
    let is_mid_epoch = progress.epoch_tick.is_some() && !progress.loader_exhausted;
    let mut discards_state = false;
    for rank in 1..stored_size {
        let changed = get_differences::<B>(&checkpoint.state, rank).child("state");
        let has_stream_position =
            changed.child("resume").child("loaders").child("training").contains("0");
        if has_stream_position && is_mid_epoch {
            return Err(config_error!(
                "each of {stored_size} ranks has its own position in the training stream, so this \
                 checkpoint cannot resume on {}: resume on {stored_size}, or from the end of an epoch",
                world.size
            ));
        }
        discards_state |= has_stream_position
            || ["task", "data"].iter().any(|key| changed.contains(key))
            || changed.child("resume").contains("probes");
        let other = reconstruct_state::<B>(&checkpoint.state, rank)?.child("resume");
        let other = ResumeState::<B>::from_state(&other)?;
        resume.position.metrics.merge_epoch_totals(other.position.metrics)?;
        resume.outputs.extend(other.outputs);
    }
    if world.rank > 0 {
        resume.position.metrics.clear_period(Period::Epoch);
        resume.outputs.clear();
    }
    Ok((resume, Some(WorldSizeChange { stored_size, discards_state })))
}
