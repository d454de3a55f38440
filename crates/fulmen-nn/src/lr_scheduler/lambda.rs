use anyhow::{Result, ensure};

use super::rule::{LrRule, RuleInput, ScheduleState, impl_scheduler};
use crate::State;

/// Multiplies each group's initial learning rate by a function of the step index.
///
/// Checkpoints store the step index and not the function, which must therefore be pure.
pub struct LambdaLR {
    config: Factor,
    position: ScheduleState,
}

struct Factor(Box<dyn Fn(usize, u64) -> f64>);

impl LambdaLR {
    /// Uses one function of the 0-based step index for all groups.
    pub fn new(factor: impl Fn(u64) -> f64 + 'static) -> Self {
        Self::per_group(move |_, position| factor(position))
    }

    /// Uses a function of the group index and the step index.
    pub fn per_group(factor: impl Fn(usize, u64) -> f64 + 'static) -> Self {
        Self { config: Factor(Box::new(factor)), position: ScheduleState::default() }
    }
}

impl_scheduler!(LambdaLR, |_function| State::new());

impl LrRule for Factor {
    fn check(&self, _: Option<usize>) -> Result<()> {
        Ok(())
    }

    fn compute_lr(&self, RuleInput { position, index, initial_lr, .. }: RuleInput) -> Result<f64> {
        let factor = self.0(index, position);
        ensure!(
            factor.is_finite(),
            "LambdaLR's function must return a finite factor, got {factor} at step {position}"
        );
        Ok(initial_lr * factor)
    }
}
