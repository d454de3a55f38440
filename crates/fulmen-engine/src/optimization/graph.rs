//! The policy of the `cuda_graphs` option: when the forward and backward pass of a training step
//! are captured and replayed. The optimizer runs outside the graph, as do clipping and schedulers.

use super::{TrainContext, TrainingAdapter};
use crate::api::{Arguments, Loss, ParameterId, StepOutcome, StepResult, Target};
use crate::backend::{BackwardPass, Parameter, Task, Tensor};
use crate::hooks::Hook;
use crate::metrics::DeferredRead;
use crate::options::Precision;
use anyhow::{Context as _, Result, bail};
use fulmen_state::TensorOps;

/// The number of eager steps before a capture, in which device libraries initialize themselves.
const WARM_UP_STEPS: u32 = 2;

/// A captured sequence of device operations, with its own copy of the batch.
pub trait GraphCapture<B: TrainingAdapter>: Sized {
    /// The shapes, dtypes and devices of a batch.
    type BatchSignature: PartialEq;

    /// The signature of `batch`. A graph replays only batches with an equal one.
    fn get_signature(batch: &B::Batch) -> Self::BatchSignature;
    /// Captures the operations of `body` on `batch`, without running them.
    fn capture(
        batch: &B::Batch,
        cx: &mut TrainContext<B>,
        body: impl FnOnce(&mut TrainContext<B>) -> Result<Loss<B>>,
    ) -> Result<(Self, Loss<B>)>;
    /// Runs the operations on `batch`.
    fn replay(&mut self, batch: &B::Batch) -> Result<()>;
}

/// Everything that a captured step assumes to be constant.
struct StepSignature<B: TrainingAdapter> {
    batch: <B::Graph as GraphCapture<B>>::BatchSignature,
    modes: Vec<(String, bool)>,
    trainable: Vec<ParameterId<B>>,
}

impl<B: TrainingAdapter> PartialEq for StepSignature<B> {
    fn eq(&self, other: &Self) -> bool {
        (&self.batch, &self.modes, &self.trainable)
            == (&other.batch, &other.modes, &other.trainable)
    }
}

/// A graph, and the tensors that each replay overwrites.
struct CapturedStep<B: TrainingAdapter> {
    graph: B::Graph,
    loss: Loss<B>,
    gradients: Vec<(B::Parameter, Option<Tensor<B>>)>,
    logs: Vec<DeferredRead<B>>,
}

pub(super) struct GraphCache<B: TrainingAdapter> {
    signature: Option<StepSignature<B>>,
    /// A different signature, and the number of consecutive steps that have had it.
    candidate: Option<(StepSignature<B>, u32)>,
    captured: Option<CapturedStep<B>>,
}

impl<B: TrainingAdapter> Default for GraphCache<B> {
    fn default() -> Self {
        Self { signature: None, candidate: None, captured: None }
    }
}

impl<B: TrainingAdapter> GraphCache<B> {
    /// Returns whether a step with `signature` uses a graph. A single different batch, such as the
    /// last of an epoch, keeps the captured step. A persistent change replaces it.
    fn select_signature(&mut self, signature: StepSignature<B>) -> bool {
        let candidate = self.candidate.take().filter(|(other, _)| *other == signature);
        if self.signature.as_ref() == Some(&signature) {
            return true;
        }
        let step_count = candidate.map_or(0, |(_, step_count)| step_count);
        if step_count < WARM_UP_STEPS {
            self.candidate = Some((signature, step_count + 1));
            return false;
        }
        (self.signature, self.captured) = (Some(signature), None);
        true
    }
}

impl<B: TrainingAdapter> TrainContext<B> {
    fn find_capture_blocker(&self) -> Option<&'static str> {
        let per_step_hooks = [Hook::OptimizerZeroGrad, Hook::TrainingEpochEnd];
        let mut hooks = B::HOOK_ORDER.backward.iter().chain(&per_step_hooks);
        let blockers = [
            (!self.cx.backend.is_asynchronous(), "the run is not on an NVIDIA GPU"),
            (self.window.size > 1, "batches accumulate"),
            (self.cx.channel.is_distributed(), "a strategy reduces gradients"),
            (self.cx.options.precision == Precision::Mixed16, "the loss scale changes"),
            (self.hooks.observer.is_some(), "there are probes"),
            (
                hooks.any(|hook| self.hooks.receivers.has_receiver(*hook)),
                "a hook needs each backward pass or output",
            ),
            (self.is_step_manual, "the step calls `cx.optimize`"),
        ];
        blockers.into_iter().find_map(|(applies, blocker)| applies.then_some(blocker))
    }

    /// Runs the step and its backward pass from a graph, if the policy allows one for `batch`.
    pub(crate) fn replay_step(
        &mut self,
        task: &mut B::Task,
        batch: &B::Batch,
    ) -> Result<Option<Loss<B>>> {
        if let Some(blocker) = self.find_capture_blocker() {
            self.cx.notice(format!("`cuda_graphs` has no effect while {blocker}."));
            return Ok(None);
        }
        let parameters = self.cx.optimizers.list_parameters(self.cx.optimizers.indices())?;
        let trainable = parameters.iter().filter(|parameter| parameter.requires_gradient());
        let signature = StepSignature {
            batch: B::Graph::get_signature(batch),
            modes: task.get_training_modes(),
            trainable: trainable.map(Parameter::get_id).collect(),
        };
        if !self.graph.select_signature(signature) {
            return Ok(None);
        }
        self.call_core_hook(Hook::TrainingStep, task, |this, task| {
            let step = match this.graph.captured.take() {
                Some(step) => step,
                None => this.capture_step(task, batch, parameters)?,
            };
            let step = this.graph.captured.insert(step);
            step.graph.replay(batch)?;
            for (parameter, gradient) in &step.gradients {
                parameter.set_gradient(gradient.as_ref());
            }
            // The next replay overwrites these tensors, so the values that outlive the step are copied.
            for read in &step.logs {
                if let DeferredRead::Log(name, value, entry) = read {
                    let read = DeferredRead::Log(name.clone(), value.deep_copy(), *entry);
                    this.cx.metrics.deferred.queue.push(read);
                }
            }
            Ok(Some(Loss { value: B::Tensors::copy(&step.loss.value), ..step.loss }))
        })
    }

    fn capture_step(
        &mut self,
        task: &mut B::Task,
        batch: &B::Batch,
        parameters: Vec<B::Parameter>,
    ) -> Result<CapturedStep<B>> {
        let first_log = self.cx.metrics.deferred.queue.len();
        let result = B::Graph::capture(batch, self, |this| {
            let outcome = B::run_training_step(task, batch, this)?;
            let StepResult::Loss(loss) = outcome.as_result() else {
                bail!("the step returned no loss")
            };
            let _autocast = this.set_autocast(false);
            let pass = BackwardPass {
                loss: &loss.value,
                scale: 1.0,
                parameters: parameters.clone(),
                retain_graph: false,
                final_factor: None,
            };
            let arguments = &mut Arguments::Backward(&pass);
            B::call_hook(Hook::Backward, Target::Default, arguments, task, &mut this.cx)?;
            Ok(Loss { value: B::Tensors::detach(&loss.value), ..*loss })
        });
        let (graph, loss) = result.context(
            "the step cannot be captured: disable `cuda_graphs`, or read no GPU values in the step",
        )?;
        let gradients =
            parameters.iter().map(|parameter| (parameter.clone(), parameter.get_gradient()));
        let logs = self.cx.metrics.deferred.queue.split_off(first_log);
        Ok(CapturedStep { graph, loss, gradients: gradients.collect(), logs })
    }
}
