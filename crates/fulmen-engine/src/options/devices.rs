//! The options that distribute a run over processes.

use crate::config_error;
use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Above the GPU or socket count of any node.
const MAX_DEVICES: usize = 512;

/// The number of ranks on each node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[serde(expecting = "expected a count, a list of GPUs such as [0, 2], or \"auto\"")]
#[non_exhaustive]
pub enum Devices {
    /// As many as `torchrun`, `mpirun` or `srun` has started, else one.
    #[default]
    Auto,
    /// This number of ranks.
    #[serde(untagged)]
    Count(usize),
    /// One on each of these GPUs.
    #[serde(untagged)]
    Gpus(Vec<usize>),
}

impl From<usize> for Devices {
    fn from(count: usize) -> Self {
        Self::Count(count)
    }
}

impl<const N: usize> From<[usize; N]> for Devices {
    fn from(gpus: [usize; N]) -> Self {
        Self::Gpus(gpus.into())
    }
}

impl Devices {
    pub(crate) const REQUIREMENT: &str = "from 1 to 512, or a list of distinct GPU indices";

    /// The number of ranks per node, if it is set.
    pub fn count(&self) -> Option<usize> {
        match self {
            Self::Auto => None,
            Self::Count(count) => Some(*count),
            Self::Gpus(gpus) => Some(gpus.len()),
        }
    }

    pub(crate) fn is_valid(&self) -> bool {
        let has_duplicates = |gpus: &[usize]| (0..gpus.len()).any(|i| gpus[..i].contains(&gpus[i]));
        self.count().is_none_or(|count| (1..=MAX_DEVICES).contains(&count))
            && !matches!(self, Self::Gpus(gpus) if has_duplicates(gpus))
    }

    /// Returns the GPU index of `local_rank`, to which `gpu_count` GPUs are visible.
    pub fn select_gpu(&self, local_rank: usize, gpu_count: usize) -> Result<usize> {
        let (index, highest) = match self {
            // A launcher may expose only one GPU to each rank.
            Self::Auto => return Ok(local_rank % gpu_count),
            Self::Count(count) => (local_rank, count - 1),
            Self::Gpus(gpus) => {
                (gpus[local_rank % gpus.len()], gpus.iter().copied().max().unwrap_or(0))
            }
        };
        if highest >= gpu_count {
            return Err(config_error!(
                "`devices` needs GPU {highest}, but CUDA reports {gpu_count}, indexed from 0: \
                 request fewer, or set `accelerator` to cpu"
            ));
        }
        Ok(index)
    }
}

/// One of the built-in strategies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum StrategyName {
    /// ddp if there are several ranks.
    #[default]
    Auto,
    /// Each rank takes `batch_size` samples, and gradients are averaged.
    #[serde(alias = "ddp_spawn", alias = "ddp_find_unused_parameters_true", alias = "horovod")]
    Ddp,
    /// ddp with `batch_size` as the total over all ranks.
    Dp,
    /// ddp with the optimizer's state sharded across the ranks.
    #[serde(alias = "deepspeed_stage_1")]
    Zero1,
    /// zero1 with the gradients sharded too.
    #[serde(alias = "deepspeed_stage_2")]
    Zero2,
}
