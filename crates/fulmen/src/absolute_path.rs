//! A path that does not depend on the working directory.

use std::ops::Deref;
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

/// A path in the options of a class. Deserializing it expands `~` and makes it absolute, so that a
/// stored config works from any directory. URLs and unexpanded variables are rejected.
///
/// ```
/// let path: fulmen::cli::AbsolutePath = serde_json::from_str(r#""data/train.npz""#)?;
/// assert_eq!(*path, std::env::current_dir()?.join("data/train.npz"));
/// # Ok::<(), anyhow::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[schemars(description = "", extend("format" = "path"))]
pub struct AbsolutePath(PathBuf);

impl AbsolutePath {
    /// Resolves a relative `path` against the working directory. It need not exist.
    pub fn new(path: impl AsRef<Path>) -> std::io::Result<Self> {
        // Collecting the components removes the trailing slash that shell completion adds.
        Ok(Self(crate::files::make_absolute(path)?.components().collect()))
    }

    /// The path relative to the working directory if it is inside it, for messages.
    pub(crate) fn to_relative(&self) -> &Path {
        let relative = std::env::current_dir()
            .ok()
            .and_then(|working_dir| self.0.strip_prefix(working_dir).ok());
        relative.filter(|path| !path.as_os_str().is_empty()).unwrap_or(&self.0)
    }
}

impl Deref for AbsolutePath {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl<'de> Deserialize<'de> for AbsolutePath {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::new(PathBuf::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}
