//! Multi-process training on one or more nodes. `docs/distributed.md` is the manual.
//!
//! ```no_run
//! use fulmen::distributed::DataParallel;
//! use fulmen::prelude::*;
//!
//! # fn train(model: &mut impl Task, loader: DataLoader) -> Result<()> {
//! let mut trainer = Trainer::new().devices(4).strategy(DataParallel::zero1());
//! // This process is rank 0. It spawns the other ranks, and `model` receives the trained weights.
//! let report = trainer.fit(model, loader)?;
//! # Ok(()) }
//! ```

mod data_parallel;
mod sharded;

pub use crate::console::is_main_process;
pub use crate::process_group::{Group, Pending};
pub use data_parallel::DataParallel;
pub use fulmen_engine::base::RankFailure;
pub use fulmen_engine::distributed::World;
pub use fulmen_engine::options::{Devices, StrategyName};
