//! Optimizers on fused kernels, with the names, defaults and numerics of `torch.optim`.
//!
//! ```
//! use fulmen_nn::optim::{AdamW, Optimizer, ParamGroup};
//! use fulmen_nn::{LayerNorm, Linear, ModuleExt};
//!
//! let (linear, norm) = (Linear::new(8, 8), LayerNorm::new(8));
//! let mut optimizer = AdamW::new(linear.parameters(), 1e-3).weight_decay(0.1);
//! optimizer.add_param_group(ParamGroup::new(norm.parameters(), 1e-3).weight_decay(0.0))?;
//! # anyhow::Ok(())
//! ```

mod adam;
mod adaptive;
pub mod gradients;
mod group;
mod sgd;
mod store;

use std::any::Any;

use anyhow::Result;
use fulmen_sys::autograd;

pub use adam::{Adam, AdamConfig, AdamW, AdamWConfig};
pub use adaptive::{Adadelta, AdadeltaConfig, Adagrad, AdagradConfig, RMSprop, RMSpropConfig};
pub use group::ParamGroup;
pub use sgd::{Sgd, SgdConfig};
pub use store::{Slot, Store};

use crate::{Module, State};

/// Updates parameter groups from their gradients. [`Store`] manages the state for an
/// implementation.
pub trait Optimizer: Any {
    /// The name in `torch.optim`.
    fn name(&self) -> &'static str;

    /// The parameter groups.
    fn groups(&self) -> &[ParamGroup];

    /// The parameter groups, for changing a learning rate or adding a group.
    fn groups_mut(&mut self) -> &mut Vec<ParamGroup>;

    /// Updates each parameter that has a gradient.
    fn step(&mut self) -> Result<()>;

    /// The constructor's hyperparameters, which a resume compares with the saved ones.
    fn settings(&self) -> State;

    /// The groups and each parameter's state, keyed by its path in `root`. The tensors share the
    /// optimizer's storage.
    fn state_dict(&self, root: &dyn Module) -> Result<State>;

    /// Restores the groups and copies the state. On an error, the optimizer is unchanged.
    fn load_state_dict(&mut self, state: &State, root: &dyn Module) -> Result<()>;

    /// Returns the error that `step` would give for an invalid option or a duplicate parameter.
    fn check(&self) -> Result<()> {
        group::check_unique_params(self.groups())
    }

    /// Sets every gradient to `None`.
    fn zero_grad(&mut self) {
        let params = self.groups().iter().flat_map(|group| &group.params);
        params.for_each(|param| autograd::set_grad(param, None));
    }

    /// Adds a group, before or during training. On an error, the optimizer is unchanged.
    fn add_param_group(&mut self, group: ParamGroup) -> Result<()> {
        self.groups_mut().push(group);
        self.check().inspect_err(|_| drop(self.groups_mut().pop()))
    }
}

/// Implements the common methods of [`Optimizer`] for a type with the fields `config` and `store`.
macro_rules! impl_store_methods {
    () => {
        fn groups(&self) -> &[ParamGroup] {
            &self.store.groups
        }

        fn groups_mut(&mut self) -> &mut Vec<ParamGroup> {
            &mut self.store.groups
        }

        fn settings(&self) -> State {
            State::from_fields(&self.config).expect("a config is a struct")
        }

        fn state_dict(&self, root: &dyn Module) -> Result<State> {
            self.store.state_dict(self.name(), root)
        }

        fn load_state_dict(&mut self, state: &State, root: &dyn Module) -> Result<()> {
            let name = self.name();
            self.store.load_state_dict(name, state, root)
        }
    };
}
use impl_store_methods;
