//! The hooks by name, and the order in which the built-in loops call them.

mod order;
mod outline;
mod skip;
mod table;

pub use order::{EvaluationHooks, HookOrder};
pub(crate) use outline::format_outline;
pub use outline::reference;
pub(crate) use skip::SkipRule;

use crate::base::{Stage, find_nearest};
use crate::config_error;
use anyhow::{Error, Result};
use std::fmt;
use std::str::FromStr;

macro_rules! hook_kind {
    (event) => {
        HookKind::Event
    };
    (choice) => {
        HookKind::Choice
    };
    (core) => {
        HookKind::Core
    };
}

macro_rules! define_hooks {
    ({} hooks {
        $({ $(#[doc = $doc:literal])* $variant:ident: $kind:ident [$($receiver:tt)*] fn $name:ident $($signature:tt)* })*
    } retired { $($old:ident => $advice:literal,)* }) => {
        /// A hook. It parses from and prints as the name of its method.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum Hook { $($(#[doc = $doc])* $variant,)* }

        impl Hook {
            /// Every hook.
            pub const ALL: &[Hook] = &[$(Hook::$variant),*];
        }

        const ROWS: &[Row] = &[$(Row {
            name: stringify!($name),
            kind: hook_kind!($kind),
            receivers: [$(stringify!($receiver)),*],
            signature: stringify!($($signature)*),
            doc: concat!($($doc),*),
        }),*];
        const RETIRED: &[(&str, &str)] = &[$((stringify!($old), $advice)),*];
    };
}
crate::__hook_table! { define_hooks {} }

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HookKind {
    /// Called on every receiver that implements it.
    Event,
    /// Called on the data module, else the task, else the default implementation.
    Choice,
    /// Has its own signature, and cannot be skipped.
    Core,
}

struct Row {
    name: &'static str,
    kind: HookKind,
    receivers: [&'static str; 3],
    signature: &'static str,
    doc: &'static str,
}

impl Hook {
    /// The name of the hook's method.
    #[inline]
    pub const fn name(self) -> &'static str {
        self.row().name
    }

    #[inline]
    const fn row(self) -> &'static Row {
        &ROWS[self as usize]
    }

    #[inline]
    pub(crate) const fn kind(self) -> HookKind {
        self.row().kind
    }

    pub(crate) fn get_loader_hook(stage: Stage) -> Self {
        use Hook::*;
        [TrainDataloader, ValDataloader, TestDataloader, PredictDataloader][stage as usize]
    }

    #[inline]
    pub(crate) fn get_step_hook(stage: Stage) -> Self {
        use Hook::*;
        [TrainingStep, ValidationStep, TestStep, PredictStep][stage as usize]
    }
}

impl fmt::Display for Hook {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Hook {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        if let Some(hook) = Hook::ALL.iter().find(|hook| hook.name() == name) {
            return Ok(*hook);
        }
        if let Some((_, advice)) = RETIRED.iter().find(|(old, _)| *old == name) {
            return Err(config_error!("`{name}` is not a hook in fulmen: {advice}"));
        }
        let names = Hook::ALL.iter().map(|hook| hook.name());
        let nearest = find_nearest(name, names).unwrap_or_default();
        Err(config_error!("there is no hook `{name}`: did you mean `{nearest}`?"))
    }
}

/// A set of hooks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HookSet(u128);

impl HookSet {
    /// The set of the given hooks.
    #[inline]
    pub const fn of(hooks: &[Hook]) -> Self {
        let (mut bits, mut index) = (0, 0);
        while index < hooks.len() {
            bits |= 1 << hooks[index] as u32;
            index += 1;
        }
        Self(bits)
    }

    /// Whether `hook` is in the set.
    #[inline]
    pub const fn contains(self, hook: Hook) -> bool {
        self.0 & (1 << hook as u32) != 0
    }

    /// The hooks that are in either set.
    pub const fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// The hooks of this set that are not in `other`.
    pub const fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// The hooks, in the order of [`Hook::ALL`].
    pub fn iter(self) -> impl Iterator<Item = Hook> {
        Hook::ALL.iter().copied().filter(move |hook| self.contains(*hook))
    }
}
