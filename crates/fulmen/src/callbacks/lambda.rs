//! A callback built from closures.

use crate::api::hooks::signature_types::*;
use crate::hooks::{HookSet, Implements, role};

macro_rules! lambda_callback {
    ({} hooks { $($rows:tt)* } retired $retired:tt) => { lambda_callback! { [] $($rows)* } };
    // Selects the hook table rows that are callback events, and skips the other rows.
    ([$($selected:tt)*] { $(#[$doc:meta])* $hook:ident: event [$data:tt callback $task:tt]
        fn $name:ident($($arg:ident: $type:ty $(as $owned_type:ident)?),*) } $($rows:tt)*) => {
        lambda_callback! { [$($selected)* { $(#[$doc])* $hook $name($($arg: $type),*) }] $($rows)* }
    };
    ([$($selected:tt)*] $other:tt $($rows:tt)*) => { lambda_callback! { [$($selected)*] $($rows)* } };
    ([$({ $(#[$doc:meta])* $hook:ident $name:ident($($arg:ident: $type:ty),*) })*]) => {
        /// A callback built from closures, with one builder method per hook. State captured by a
        /// closure is not checkpointed, so implement [`Callback`] if that state affects training.
        ///
        /// ```
        /// use fulmen::{callbacks::LambdaCallback, prelude::*};
        /// let print_loss = LambdaCallback::new().on_train_epoch_end(|_task, cx| {
        ///     println!("epoch {}: {}", cx.epoch(), cx.metric("train_loss")?);
        ///     Ok(())
        /// });
        /// let trainer = Trainer::new().callback(print_loss);
        /// ```
        #[derive(Default)]
        #[allow(clippy::type_complexity)]
        pub struct LambdaCallback {
            hooks: HookSet,
            $($name: Vec<Box<dyn FnMut(&mut dyn Module, $($type,)* &mut Context) -> Result<()>>>,)*
        }

        impl LambdaCallback {
            /// Creates an empty callback. Closures for the same hook run in registration order.
            pub fn new() -> Self {
                Self::default()
            }

            $($(#[$doc])*
            pub fn $name(
                mut self,
                hook: impl FnMut(&mut dyn Module, $($type,)* &mut Context) -> Result<()> + 'static,
            ) -> Self {
                self.hooks = self.hooks.union(HookSet::of(&[Hook::$hook]));
                self.$name.push(Box::new(hook));
                self
            })*
        }

        impl Callback for LambdaCallback {
            $(fn $name(&mut self, task: &mut dyn Module, $($arg: $type,)* cx: &mut Context) -> Result<()> {
                self.$name.iter_mut().try_for_each(|hook| hook(task, $($arg,)* cx))
            })*
        }
    };
}
crate::__hook_table! { lambda_callback {} }

impl Implements<role::Callback> for LambdaCallback {
    fn implemented(&self) -> HookSet {
        self.hooks
    }
}
