//! Dynamic loss scaling for float16, with the schedule of `torch.amp.GradScaler`.

use crate::checkpoint::LossScale;
use anyhow::{Result, ensure};

const GROWTH_INTERVAL: u32 = 2000;
/// Gradients that overflow at this factor are invalid, not merely large.
const MIN_FACTOR: f64 = 1.0 / 65_536.0;
/// The largest power of two in single precision.
const MAX_FACTOR: f64 = (1u128 << 127) as f64;

impl LossScale {
    pub(super) fn update(&mut self, has_overflowed: bool, step: u64) -> Result<()> {
        self.steps_since_overflow = if has_overflowed { 0 } else { self.steps_since_overflow + 1 };
        if has_overflowed {
            ensure!(
                self.factor > MIN_FACTOR,
                "the gradients are NaN or infinite in step {step} at every loss scale: lower the \
                 learning rate, or use `bf16-mixed`"
            );
            self.factor /= 2.0;
        } else if self.steps_since_overflow == GROWTH_INTERVAL {
            *self = Self { factor: MAX_FACTOR.min(self.factor * 2.0), steps_since_overflow: 0 };
        }
        Ok(())
    }
}
