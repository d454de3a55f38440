//! The order of the hooks as data, which both the loops and their printed outline read.

use super::Hook::{self, *};
use crate::base::Stage;

/// The hooks of each phase of a batch, in calling order.
#[derive(Clone, Copy, Debug)]
pub struct HookOrder {
    /// Move a batch to the device.
    pub transfer: &'static [Hook],
    /// Compute the gradients of one loss.
    pub backward: &'static [Hook],
    /// Run on the reduced gradients, before they are checked for NaN.
    pub before_step: &'static [Hook],
    /// Update the parameters. They are skipped after a float16 overflow.
    pub step: &'static [Hook],
    /// Run after the step, also after a skipped one.
    pub after_step: &'static [Hook],
    /// The hooks of a validation.
    pub validation: EvaluationHooks,
    /// The hooks of a test.
    pub test: EvaluationHooks,
    /// The hooks of a prediction.
    pub prediction: EvaluationHooks,
}

/// The hooks of one evaluation stage.
#[derive(Clone, Copy, Debug)]
pub struct EvaluationHooks {
    /// Run before the first batch.
    pub start: &'static [Hook],
    /// Runs before each step.
    pub batch_start: Hook,
    /// Runs after each step.
    pub batch_end: Hook,
    /// Receives the outputs of all steps.
    pub outputs: Option<Hook>,
    /// Runs after the last batch. The values that it logs are reduced across ranks.
    pub epoch_end: Hook,
    /// Run last.
    pub end: &'static [Hook],
}

impl HookOrder {
    /// The order that the hook reference documents.
    pub const DEFAULT: Self = Self {
        transfer: &[OnBeforeBatchTransfer, TransferBatchToDevice, OnAfterBatchTransfer],
        backward: &[OnBeforeBackward, Backward, OnAfterBackward],
        before_step: &[OnBeforeOptimizerStep],
        step: &[ConfigureGradientClipping, OptimizerStep, OnAfterOptimizerStep],
        after_step: &[OnBeforeZeroGrad, OptimizerZeroGrad],
        validation: EvaluationHooks {
            start: &[OnValidationStart, OnValidationEpochStart],
            batch_start: OnValidationBatchStart,
            batch_end: OnValidationBatchEnd,
            outputs: Some(ValidationEpochEnd),
            epoch_end: OnValidationEpochEnd,
            end: &[OnValidationEnd],
        },
        test: EvaluationHooks {
            start: &[OnTestStart, OnTestEpochStart],
            batch_start: OnTestBatchStart,
            batch_end: OnTestBatchEnd,
            outputs: Some(TestEpochEnd),
            epoch_end: OnTestEpochEnd,
            end: &[OnTestEnd],
        },
        prediction: EvaluationHooks {
            start: &[OnPredictStart, OnPredictEpochStart],
            batch_start: OnPredictBatchStart,
            batch_end: OnPredictBatchEnd,
            outputs: None,
            epoch_end: OnPredictEpochEnd,
            end: &[OnPredictEnd],
        },
    };

    #[inline]
    pub(crate) fn get_evaluation_hooks(&self, stage: Stage) -> EvaluationHooks {
        match stage {
            Stage::Test => self.test,
            Stage::Predict => self.prediction,
            Stage::Fit | Stage::Validate => self.validation,
        }
    }

    /// The hooks that receive an optimizer with reduced gradients.
    pub(crate) fn list_update_hooks(&self) -> Vec<Hook> {
        [self.before_step, self.step, self.after_step].concat()
    }
}
