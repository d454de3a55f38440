//! The context and the return value of a training step.

use super::backend::Torch;
use super::{Context, DynTask};
use crate::{Result, Tensor};
use fulmen_engine::api::{StepOutcome, StepResult};
use ref_cast::{RefCastCustom, ref_cast_custom};
use std::fmt;
use std::ops::{Deref, DerefMut};

pub(super) type EngineLoss = fulmen_engine::api::Loss<Torch>;
pub(super) type EngineTrainContext = fulmen_engine::optimization::TrainContext<Torch>;

/// The arguments of one backward pass: `loss`, `scale`, `parameters`, `retain_graph` and
/// `final_factor`. [`fulmen_engine::backend::BackwardPass`] documents them, and `run`.
pub type Backward<'a> = fulmen_engine::backend::BackwardPass<'a, Torch>;

/// A mean loss with its weight.
pub struct Loss(EngineLoss);

impl Loss {
    /// A loss that is the mean over the batch's samples.
    pub fn new(value: Tensor) -> Self {
        Self(EngineLoss { value, weight: None, retain_graph: false })
    }

    /// Declares that the loss is a mean over `weight` items, such as tokens, so that accumulated
    /// batches count like one large batch. A loss of weight 0 is skipped.
    pub fn weight(self, weight: f64) -> Self {
        Self(EngineLoss { weight: Some(weight), ..self.0 })
    }

    /// Retains the autograd graph after the backward pass, for a second loss that shares part of it.
    pub fn retain_graph(self) -> Self {
        Self(EngineLoss { retain_graph: true, ..self.0 })
    }
}

impl fmt::Debug for Loss {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Loss")
            .field("value", &self.0.value)
            .field("weight", &self.0.weight)
            .finish()
    }
}

impl From<Tensor> for Loss {
    fn from(value: Tensor) -> Self {
        Self::new(value)
    }
}

impl From<&Tensor> for Loss {
    fn from(value: &Tensor) -> Self {
        Self::new(value.shallow_clone())
    }
}

/// The return value of a training step. A tensor or a [`Loss`] converts into it.
#[derive(Debug)]
#[non_exhaustive]
pub enum Outcome {
    /// The trainer optimizes this loss with every optimizer.
    Loss(Loss),
    /// The step has called [`TrainContext::optimize`].
    Optimized,
    /// The batch does not contribute to the optimizer step.
    Skipped,
}

impl Outcome {
    /// The loss, if the step returned one.
    pub fn loss(&self) -> Option<&Tensor> {
        if let Self::Loss(loss) = self { Some(&loss.0.value) } else { None }
    }
}

impl<L: Into<Loss>> From<L> for Outcome {
    fn from(loss: L) -> Self {
        Self::Loss(loss.into())
    }
}

impl StepOutcome<Torch> for Outcome {
    fn from_loss(loss: Option<EngineLoss>) -> Self {
        loss.map_or(Self::Skipped, |loss| Self::Loss(Loss(loss)))
    }

    fn as_result(&self) -> StepResult<'_, Torch> {
        match self {
            Self::Loss(loss) => StepResult::Loss(&loss.0),
            Self::Optimized => StepResult::Optimized,
            Self::Skipped => StepResult::Skipped,
        }
    }
}

/// The [`Context`] of a training step, which can also optimize.
#[derive(RefCastCustom)]
#[repr(transparent)]
pub struct TrainContext(EngineTrainContext);

impl Deref for TrainContext {
    type Target = Context;

    fn deref(&self) -> &Context {
        Context::wrap(&self.0.cx)
    }
}

impl DerefMut for TrainContext {
    fn deref_mut(&mut self) -> &mut Context {
        Context::wrap_mut(&mut self.0.cx)
    }
}

impl TrainContext {
    #[ref_cast_custom]
    pub(super) fn wrap_mut(inner: &mut EngineTrainContext) -> &mut Self;

    /// Passes one loss to the optimizer named `optimizer`. Only its parameters receive gradients,
    /// and if the batch closes an accumulation window, they are updated before this returns.
    /// Clipping and hooks apply as for a returned loss. End the step with [`Outcome::Optimized`].
    pub fn optimize<T: DynTask>(
        &mut self,
        task: &mut T,
        optimizer: &str,
        loss: impl Into<Loss>,
    ) -> Result<()> {
        self.optimize_erased(task, optimizer, loss.into())
    }

    /// Not generic, so that the engine is not compiled again in the user's crate.
    fn optimize_erased(
        &mut self,
        task: &mut dyn DynTask,
        optimizer: &str,
        loss: Loss,
    ) -> Result<()> {
        self.0.optimize(task, optimizer, &loss.0)
    }
}
