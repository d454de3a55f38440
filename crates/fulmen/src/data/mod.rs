//! Datasets, loaders and data modules.
//!
//! ```
//! use fulmen::prelude::*;
//!
//! let (x, y) = (Tensor::zeros([100, 8], (Kind::Float, Device::Cpu)), Tensor::from_slice(&[0i64; 100]));
//! let (train, validation) = fulmen::data::random_split(TensorDataset::new((x, y))?, 0.2, 1)?;
//! assert_eq!((train.len(), validation.len()), (80, 20));
//! let loader = DataLoader::new(train, 16).shuffle(true).num_workers(2);
//! # Result::<()>::Ok(())
//! ```

pub mod augment;
mod capacity;
mod data_loader;
mod dataset;
#[cfg(feature = "images")]
pub mod images;
mod input;
#[cfg(feature = "parquet")]
mod parquet_loader;
#[cfg(feature = "parquet")]
mod parquet_source;
mod stream;
pub mod table;
mod tensor_dataset;
pub mod transforms;
mod workers;

pub use crate::api::{Batch, BatchType, Collate, DataModule, Loader, Loaders, NoBatch};
pub use capacity::check_memory;
pub use data_loader::DataLoader;
pub use dataset::{ByItem, Dataset, Map, Sample, Subset, permutation, random_split};
pub use fulmen_engine::api::Pass;
pub use fulmen_engine::backend::DataInfo;
pub use fulmen_engine::distributed::Shard;
pub use fulmen_sys::SharedTensor;
pub use input::Data;
#[cfg(feature = "parquet")]
pub use parquet_loader::{ParquetFiles, ParquetLoader, ParquetRows};
pub use stream::{Stream, StreamLoader};
pub use tensor_dataset::{Columns, TensorDataset};
