//! Defers reads of logged values and NaN checks on an asynchronous device, so that a step never
//! synchronizes. They are read together for a logged row, a checkpoint or an evaluation.

use super::score::Score;
use super::store::{Entry, MetricStore, Period};
use crate::backend::{Backend, Parameter, Task, Tensor};
use crate::base::Diverged;
use anyhow::{Context, Error, Result};
use fulmen_state::TensorOps;

/// Bounds the memory of the queue, and the delay until divergence is detected.
const MAX_QUEUE_LENGTH: usize = 2048;

/// A value for [`Context::log`](crate::api::Context::log).
pub enum LoggedValue<B: Backend> {
    /// A number on the host.
    Scalar(f64),
    /// A tensor with one element, which is not modified afterwards.
    OnDevice(Tensor<B>),
    /// The counts of a metric.
    Score(Box<Score>),
}

impl<B: Backend> LoggedValue<B> {
    pub(crate) fn deep_copy(&self) -> Self {
        match self {
            Self::Scalar(value) => Self::Scalar(*value),
            Self::OnDevice(tensor) => Self::OnDevice(B::Tensors::copy(tensor)),
            Self::Score(score) => Self::Score(score.clone()),
        }
    }

    /// Synchronizes with the device if necessary.
    pub(crate) fn read(&self) -> Result<f64> {
        match self {
            Self::Scalar(value) => Ok(*value),
            Self::OnDevice(tensor) => B::read_scalar(tensor),
            Self::Score(score) => Ok(score.value()),
        }
    }

    pub(crate) fn add_to(&self, store: &mut MetricStore, name: &str, entry: Entry) -> Result<()> {
        match self {
            Self::Score(score) => store.add_score(name, score, entry),
            scalar => store.add_scalar(name, scalar.read()?, entry),
        }
    }
}

/// The step that a divergence error names.
#[derive(Clone, Copy)]
pub(crate) struct StepPosition {
    pub step: u64,
    pub epoch: u64,
    pub batch: u64,
}

impl StepPosition {
    fn create_error(self, cause: String) -> Error {
        let Self { step, epoch, batch } = self;
        Error::new(Diverged { cause, step, epoch, batch })
    }

    #[inline]
    pub fn check_loss(self, loss: f64) -> Result<()> {
        if loss.is_finite() {
            Ok(())
        } else {
            Err(self.create_error(format!("the loss is {loss}")))
        }
    }

    pub fn create_gradient_error<B: Backend>(
        self,
        parameter: &B::Parameter,
        task: &B::Task,
    ) -> Error {
        let mut parameters = task.list_parameters().into_iter();
        let found = parameters.find(|(_, other)| other.get_id() == parameter.get_id());
        let name = found.map_or("a parameter".to_owned(), |(path, _)| format!("`{path}`"));
        self.create_error(format!("the gradient of {name} is NaN or infinite"))
    }
}

pub(crate) enum DeferredRead<B: Backend> {
    Log(String, LoggedValue<B>, Entry),
    /// Publishes the totals of the step, and clears them if `clears`.
    PublishStep {
        clears: bool,
    },
    Loss(Tensor<B>, StepPosition),
    GradientNorms(Tensor<B>, Vec<B::Parameter>, StepPosition),
}

impl<B: Backend> DeferredRead<B> {
    /// The tensor to read, and its element count.
    fn get_tensor(&self) -> Option<(&Tensor<B>, usize)> {
        match self {
            Self::Log(_, LoggedValue::OnDevice(tensor), _) | Self::Loss(tensor, _) => {
                Some((tensor, 1))
            }
            Self::GradientNorms(norms, parameters, _) => Some((norms, parameters.len())),
            _ => None,
        }
    }
}

pub(crate) struct DeferredReads<B: Backend> {
    pub queue: Vec<DeferredRead<B>>,
}

impl<B: Backend> DeferredReads<B> {
    pub fn is_full(&self) -> bool {
        self.queue.len() >= MAX_QUEUE_LENGTH
    }

    /// Whether the queue has a per-step value for the metric `name`.
    pub fn has_step_metric(&self, name: &str) -> bool {
        self.queue.iter().any(|read| match read {
            DeferredRead::Log(logged, _, entry) if entry.periods[0] == Some(Period::Step) => {
                matches!(name.strip_prefix(logged.as_str()), Some("" | "_step"))
            }
            _ => false,
        })
    }

    /// Empties the queue into `store`, and fails if a loss or gradient is not finite.
    #[inline]
    pub fn flush(&mut self, store: &mut MetricStore, task: &B::Task) -> Result<()> {
        if self.queue.is_empty() {
            return Ok(());
        }
        let result = self.apply(store, Some(task));
        self.queue.clear();
        result
    }

    /// Returns the metrics that a flush would add, without changing the queue.
    pub fn preview(&self) -> Result<MetricStore> {
        let mut store = MetricStore::default();
        self.apply(&mut store, None).map(|()| store)
    }

    /// Synchronizes once. The checks run only with a `task`.
    fn apply(&self, store: &mut MetricStore, task: Option<&B::Task>) -> Result<()> {
        let tensors = self.queue.iter().filter_map(DeferredRead::get_tensor);
        let tensors: Vec<_> = tensors.map(|(tensor, _)| tensor).collect();
        let elements = if tensors.is_empty() { Vec::new() } else { B::read_elements(&tensors)? };
        let mut remaining = &elements[..];
        for read in &self.queue {
            let values;
            (values, remaining) =
                remaining.split_at(read.get_tensor().map_or(0, |(_, count)| count));
            match (read, task) {
                (DeferredRead::Log(name, value, entry), _) => {
                    let result = match values.first() {
                        Some(scalar) => store.add_scalar(name, *scalar, *entry),
                        None => value.add_to(store, name, *entry),
                    };
                    result.with_context(|| format!("could not log `{name}`"))?;
                }
                (DeferredRead::PublishStep { clears }, _) => {
                    store.publish_period(Period::Step, false);
                    if *clears {
                        store.clear_period(Period::Step);
                    }
                }
                (DeferredRead::Loss(_, position), Some(_)) => position.check_loss(values[0])?,
                (DeferredRead::GradientNorms(_, parameters, position), Some(task)) => {
                    if let Some(index) = values.iter().position(|norm| !norm.is_finite()) {
                        return Err(position.create_gradient_error::<B>(&parameters[index], task));
                    }
                }
                (_, None) => {}
            }
        }
        Ok(())
    }
}
