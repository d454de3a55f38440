//! The user's objects that receive hooks.

use super::{Backend, State, Weights};
use crate::base::{Stage, get_short_type_name};
use crate::hooks::HookSet;
use crate::options::Precision;
use anyhow::{Result, anyhow};
use ciborium::Value;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// A task, data module or callback.
pub trait Receiver<B: Backend>: 'static {
    /// Its name in messages, profiles and `skip_hooks`.
    fn name(&self) -> &'static str;
    /// The hooks that it implements.
    fn hooks(&self) -> HookSet;
    /// Calls its `state_dict` hook.
    fn save_state(&self) -> Result<State<B>>;
    /// Calls its `load_state_dict` hook.
    fn load_state(&mut self, state: &State<B>) -> Result<()>;
}

/// A model with its steps.
pub trait Task<B: Backend>: Receiver<B> {
    /// The parameters and buffers. They share storage with the model.
    fn get_weights(&self) -> Weights<B>;
    /// Copies `weights` into the parameters and buffers, which must have the same names.
    fn set_weights(&mut self, weights: &Weights<B>) -> Result<()>;
    /// A hash of the values of all parameters and buffers.
    fn hash_weights(&self) -> Result<u64>;
    /// The parameters with their paths.
    fn list_parameters(&self) -> Vec<(String, B::Parameter)>;
    /// For each module path, whether that module is in training mode.
    fn get_training_modes(&self) -> Vec<(String, bool)>;
    /// Restores the result of [`get_training_modes`](Self::get_training_modes).
    fn set_training_modes(&mut self, modes: &[(String, bool)]);
    /// Switches all modules to evaluation mode.
    fn set_evaluation_mode(&mut self);
    /// Converts the weights to the storage dtype of `precision`.
    fn convert(&mut self, precision: Precision) -> Result<()>;
    /// Moves the weights to the device of `backend`.
    fn move_to_device(&mut self, backend: &B) -> Result<()>;
    /// Returns an error if the default `predict_step` cannot be used.
    fn check_default_prediction(&self) -> Result<()>;
    /// Parses a prediction from [`Batch::serialize`](super::Batch::serialize).
    fn deserialize_prediction(&self, state: &State<B>) -> Result<Box<B::Batch>>;
    /// The path of the module in which the latest error occurred, if it is known.
    fn take_failed_module_path(&self) -> Option<String>;
}

/// A source of loaders.
pub trait DataModule<B: Backend>: Receiver<B> {
    /// What a model needs to know about the data. Valid after `setup`.
    fn get_info(&self) -> Result<DataInfo>;
    /// Whether `stage` has no data although its loader hook is implemented. Valid after `setup`.
    fn lacks_stage(&self, stage: Stage) -> bool;
    /// Whether `prepare_data` runs once per node, as opposed to once per run.
    fn prepares_per_node(&self) -> bool;
    /// Whether `prepare_data` must be called.
    fn needs_preparation(&self) -> bool;
}

/// Metadata such as shapes and classes, passed from a data module to a task and stored in its
/// checkpoints. The writer and the reader only need to agree on field names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct DataInfo(Value);

impl Default for DataInfo {
    fn default() -> Self {
        Self(Value::Null)
    }
}

impl DataInfo {
    /// Wraps any serializable value.
    pub fn new(info: &impl Serialize) -> Result<Self> {
        Ok(Self(Value::serialized(info)?))
    }

    /// Deserializes the metadata as a `T`. Any metadata can be read as `()`.
    pub fn read<T: DeserializeOwned>(&self) -> Result<T> {
        if size_of::<T>() == 0
            && let Ok(unit) = Value::Null.deserialized()
        {
            return Ok(unit);
        }
        self.0.deserialized().map_err(|ciborium::value::Error::Custom(cause)| {
            let expected = get_short_type_name::<T>();
            anyhow!("the model needs a `{expected}` from the data module's `data_info`: {cause}")
        })
    }
}
