//! Lightning's callback for a gradient accumulation schedule.

use crate::nn::Module;
use crate::{Accumulation, Callback, Context, Result, Stage};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Changes the number of batches per optimizer step by epoch. The total step count that learning
/// rate schedulers receive accounts for the schedule.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct GradientAccumulationScheduler {
    /// A map from a zero-based start epoch to the batches per optimizer step, such as {0: 8, 4: 2}.
    pub scheduling: Accumulation,
}

impl GradientAccumulationScheduler {
    /// Creates the callback from `(start_epoch, batches_per_step)` pairs.
    pub fn new(scheduling: impl Into<Accumulation>) -> Self {
        Self { scheduling: scheduling.into() }
    }
}

#[crate::hooks]
impl Callback for GradientAccumulationScheduler {
    fn setup(&mut self, _: &mut dyn Module, _: Stage, cx: &mut Context) -> Result<()> {
        cx.set_accumulation_schedule(self.scheduling.clone())
    }
}
