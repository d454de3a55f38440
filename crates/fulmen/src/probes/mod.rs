//! Forward and backward hooks on a model's submodules. See `docs/probes.md` for the guide.
//!
//! A trainer hook arms a [`Probe`]. On the next call of each selected module, its inputs and
//! outputs, or their gradients, are copied. They are passed to the probe function after the step or
//! the backward pass returns. Training results stay bit-identical.
//!
//! ```
//! use fulmen::prelude::*;
//! use fulmen::probes::{Limit, Probe, Selector};
//!
//! let peak = Probe::from_fn("peak", |firing, cx| {
//!     cx.log(&firing.name(), firing.output()?.abs().max());
//!     Ok(())
//! });
//! let trainer = Trainer::new()
//!     .probe(peak.select(Selector::tag("conv")).limit(Limit::Last).period(100))
//!     .probe(Probe::dead_units());
//! ```

mod attached;
mod builtin;
mod capture;
mod config;
mod firing;
mod list;
mod probe;
mod selector;

use attached::Probes;
pub use builtin::{DeadUnits, Subject, heat_map};
pub use firing::Firing;
pub use fulmen_engine::options::{Direction, Limit, ProbeConfig};
pub(crate) use list::ProbeList;
pub use probe::{Capture, Probe, ProbeFn};
pub use selector::Selector;
