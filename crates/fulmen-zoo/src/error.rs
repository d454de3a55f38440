//! Construction of configuration errors.

use fulmen::{ConfigError, Error};

/// An error in the options, for which the command exits with status 2.
pub(crate) fn config_error(message: impl Into<String>) -> Error {
    ConfigError(message.into()).into()
}
