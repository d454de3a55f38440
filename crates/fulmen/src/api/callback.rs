//! The trait for callbacks.

use super::hooks::{Implements, role, signature_types::*};
use fulmen_engine::api::CallbackRole;
use std::any::Any;
use std::path::Path;

macro_rules! callback_method {
    ($(#[$doc:meta])* $hook:ident: $kind:ident [$data:tt _ $task:tt] $($rest:tt)*) => {};
    ($(#[$doc:meta])* $hook:ident: core $who:tt $($method:tt)*) => {
        $(#[$doc])* $($method)*
    };
    ($(#[$doc:meta])* $hook:ident: event $who:tt
        fn $name:ident($($arg:ident: $type:ty $(as $own:ident)?),*)) => {
        $(#[$doc])*
        fn $name(&mut self, task: &mut dyn Module, $($arg: $type,)* cx: &mut Context) -> Result<()> {
            Ok(())
        }
    };
}

/// Receives hooks. Mark the `impl` with [`#[fulmen::hooks]`](macro@crate::hooks).
///
/// ```
/// use fulmen::prelude::*;
///
/// struct StopWhenGoodEnough;
///
/// #[fulmen::hooks]
/// impl Callback for StopWhenGoodEnough {
///     fn on_validation_end(&mut self, _: &mut dyn Module, cx: &mut Context) -> Result<()> {
///         if cx.metric("val_acc")? > 0.99 {
///             cx.request_stop("the accuracy is above 99%");
///         }
///         Ok(())
///     }
/// }
/// ```
#[allow(unused_variables)]
pub trait Callback: Any + Implements<role::Callback> {
    /// Names its state in a checkpoint. Callbacks with equal keys are distinguished by their order.
    fn state_key(&self) -> String {
        self.receiver_name().to_owned()
    }

    /// Whether it runs after the task in every hook, so that it sees what the task logs there.
    fn observes_metrics(&self) -> bool {
        false
    }

    /// Called when a run that this callback has stopped is resumed, after `load_state_dict`. Return
    /// false if its current settings no longer call for the stop, and training continues.
    fn confirms_stop(&self, cx: &Context) -> bool {
        true
    }

    /// Its purpose, if the trainer must know it.
    fn role(&self) -> CallbackRole {
        CallbackRole::Other
    }

    /// Whether it keeps the checkpoint that it requested with `path`.
    fn keeps_checkpoint(&self, path: &Path) -> bool {
        false
    }

    /// Called when a run starts from another run's checkpoint, after `load_state_dict`. The
    /// checkpoints in that state belong to the other run, and must not be replaced.
    fn forget_checkpoints(&mut self) {}

    /// The full name of its type.
    #[doc(hidden)]
    fn type_path(&self) -> &'static str {
        std::any::type_name::<Self>()
    }

    for_each_hook!(callback_method);
}
