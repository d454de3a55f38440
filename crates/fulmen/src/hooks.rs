//! The hooks by name, and their default implementations.

pub use crate::api::defaults;
pub use crate::api::hooks::{Implements, role};
pub use fulmen_engine::hooks::{Hook, HookSet, reference};
