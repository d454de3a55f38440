//! Modules, layers, optimizers and schedulers on libtorch, with PyTorch's names and numerics.
//!
//! ```
//! use fulmen_nn::optim::{Optimizer, Sgd};
//! use fulmen_nn::{Linear, ModuleExt};
//! use tch::Tensor;
//!
//! let line = Linear::new(1, 1);
//! let mut optimizer = Sgd::new(line.parameters(), 0.5);
//! let x = Tensor::from_slice(&[-1f32, 1.0]).view([2, 1]);
//! for _ in 0..3 {
//!     (line.forward(&x) - &x * 3.0).square().mean(None).backward();
//!     optimizer.step()?;
//!     optimizer.zero_grad();
//! }
//! assert!((line.weight.double_value(&[0, 0]) - 3.0).abs() < 1e-5);
//! # anyhow::Ok(())
//! ```

extern crate self as fulmen_nn;

#[doc(hidden)]
pub mod derive;
mod failure;
pub mod functional;
pub mod init;
mod kept;
mod layers;
pub mod loss;
pub mod lr_scheduler;
mod members;
mod module;
pub mod optim;
mod options;
mod state;
pub mod tap;
mod tree;
pub mod weights;

pub use fulmen_macros::{Module, forward};
pub use kept::Kept;
pub use layers::*;
pub use members::{Buffer, Mode, Param, ParamId};
pub use module::{AsDynModule, Member, Module};
pub use state::{State, TchTensors};
pub use tree::ModuleExt;
