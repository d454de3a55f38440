//! What the code that is generated from the hook table needs.

use fulmen_engine::hooks::HookSet;

/// Lists the hooks that an `impl` of [`Task`](crate::Task), [`Callback`](crate::Callback) or
/// [`DataModule`](crate::DataModule) has. `#[fulmen::hooks]` generates it.
#[diagnostic::on_unimplemented(
    message = "this `impl` for `{Self}` needs the attribute `#[fulmen::hooks]`",
    label = "put `#[fulmen::hooks]` on the line above"
)]
pub trait Implements<Role> {
    /// The hooks that the `impl` has.
    fn implemented(&self) -> HookSet;

    /// The receiver's name in messages, profiles and `skip_hooks`.
    fn receiver_name(&self) -> &'static str {
        fulmen_engine::base::get_short_type_name::<Self>()
    }
}

/// The three kinds of receiver, as parameters of [`Implements`].
pub mod role {
    /// An `impl` of [`Task`](crate::Task).
    pub enum Task {}
    /// An `impl` of [`Callback`](crate::Callback).
    pub enum Callback {}
    /// An `impl` of [`DataModule`](crate::DataModule).
    pub enum DataModule {}
}

/// Expands `$row!{ ... }` once for each row of the table.
macro_rules! for_each_hook {
    ($row:ident) => {
        fulmen_engine::__hook_table! { for_each_hook { $row } }
    };
    ({ $row:ident } hooks { $({ $($cells:tt)* })* } retired $retired:tt) => {
        $($row! { $($cells)* })*
    };
}
pub(crate) use for_each_hook;

/// The names that the signatures in the table use.
pub(crate) mod signature_types {
    pub(crate) use super::for_each_hook;
    pub(crate) use crate::api::{
        Backward, Batch, Callback, Checkpoint, Context, Loaders, Optimizers, Outcome, TrainContext,
        defaults,
    };
    pub(crate) use crate::nn::lr_scheduler::Scheduler;
    pub(crate) use crate::nn::optim::Optimizer;
    pub(crate) use crate::nn::{Module, State};
    pub(crate) use crate::{Error, Hook, Result, Stage, Tensor};
}
