//! The trait for data modules.

use super::hooks::{Implements, role, signature_types::*};
use super::task::{task_argument, task_method};
use fulmen_engine::backend::DataInfo;
use std::any::Any;

macro_rules! data_method {
    ($(#[$doc:meta])* $hook:ident: $kind:ident [_ $($others:tt)*] $($rest:tt)*) => {};
    ($($row:tt)*) => { task_method! { $($row)* } };
}

/// Prepares data and provides its loaders. Mark the `impl` with
/// [`#[fulmen::hooks]`](macro@crate::hooks).
///
/// ```
/// use fulmen::prelude::*;
///
/// struct Noise;
///
/// #[fulmen::hooks]
/// impl DataModule for Noise {
///     fn train_dataloader(&mut self, _: &mut Context) -> Result<Loaders> {
///         let x = Tensor::randn([256, 8], (Kind::Float, Device::Cpu));
///         Ok(DataLoader::new(TensorDataset::new(x)?, 32).shuffle(true).into())
///     }
/// }
/// ```
#[allow(unused_variables)]
pub trait DataModule: Any + Implements<role::DataModule> {
    /// What a [`Build`](crate::Build) task needs to know about the data. Called after `setup`.
    fn data_info(&self) -> Result<DataInfo> {
        Ok(DataInfo::default())
    }

    /// Whether a stage has no data although its loader hook is implemented. Called after `setup`.
    fn lacks(&self, stage: Stage) -> bool {
        false
    }

    /// Whether `prepare_data` runs once per node, as opposed to once per run.
    fn prepare_data_per_node(&self) -> bool {
        true
    }

    /// Whether `prepare_data` has nothing left to do. It is then not called.
    fn is_prepared(&self) -> bool {
        false
    }

    for_each_hook!(data_method);
}
