//! Errors, files, messages, seeds and units that every other module uses.

mod error;
pub mod files;
pub mod messages;
pub mod seed;
mod span;
mod stage;

pub use error::{
    ConfigError, Diverged, Interrupted, RankFailure, exit_status, find_nearest, get_short_type_name,
};
pub(crate) use span::count_fraction_batches;
pub use span::{Clock, Span};
pub use stage::Stage;
