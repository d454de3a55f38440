//! The `accumulate_grad_batches` option.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The number of batches per optimizer step.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, try_from = "AccumulationForm")]
#[non_exhaustive]
pub enum Accumulation {
    /// The same in every epoch.
    Fixed(u64),
    /// The number that applies from each given epoch on; 1 before the first.
    ByEpoch(BTreeMap<u64, u64>),
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a number of batches, or a map such as {0: 8, 4: 2}")]
enum AccumulationForm {
    Fixed(u64),
    ByEpoch(BTreeMap<String, u64>),
}

impl TryFrom<AccumulationForm> for Accumulation {
    type Error = String;

    fn try_from(form: AccumulationForm) -> Result<Self, String> {
        let parse_entry = |(epoch, batches): (String, u64)| {
            Ok((epoch.parse().map_err(|_| format!("`{epoch}` is not an epoch index"))?, batches))
        };
        match form {
            AccumulationForm::Fixed(batches) => Ok(Self::Fixed(batches)),
            AccumulationForm::ByEpoch(map) => {
                map.into_iter().map(parse_entry).collect::<Result<_, _>>().map(Self::ByEpoch)
            }
        }
    }
}

impl From<u64> for Accumulation {
    fn from(batches: u64) -> Self {
        Self::Fixed(batches)
    }
}

impl<const N: usize> From<[(u64, u64); N]> for Accumulation {
    fn from(by_epoch: [(u64, u64); N]) -> Self {
        Self::ByEpoch(by_epoch.into())
    }
}

impl Accumulation {
    pub(crate) fn get_window_size(&self, epoch: u64) -> u64 {
        match self {
            Self::Fixed(batches) => *batches,
            Self::ByEpoch(map) => {
                map.range(..=epoch).next_back().map_or(1, |(_, batches)| *batches)
            }
        }
    }

    /// Each epoch from which a new window size applies, with that size.
    pub(crate) fn list_changes(&self) -> Vec<(u64, u64)> {
        let mut changes = vec![(0, self.get_window_size(0))];
        if let Self::ByEpoch(map) = self {
            changes.extend(map.range(1..).map(|(epoch, batches)| (*epoch, *batches)));
        }
        changes
    }
}
