//! Normalizes paths and file names that come from users.

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use std::io;
use std::path::{Path, PathBuf};

/// Expands a leading `~`. Rejects `~user`, URLs and unexpanded variables, which would otherwise
/// become directory names, unless a file with that literal name exists.
pub fn expand_path(path: impl AsRef<Path>) -> io::Result<PathBuf> {
    let path = path.as_ref();
    let reject = |cause: &str| {
        let message = format!("the path `{}` {cause}", path.display());
        Err(io::Error::new(io::ErrorKind::InvalidInput, message))
    };
    let mut expanded = PathBuf::new();
    for (index, component) in path.iter().enumerate() {
        let name = component.to_string_lossy();
        if index == 0 && name == "~" {
            let Some(home) = std::env::home_dir() else {
                return reject("starts with `~`, but HOME is not set");
            };
            expanded = home;
            continue;
        }
        expanded.push(component);
        let starts_variable = |c: char| c.is_ascii_alphabetic() || "_{(".contains(c);
        let cause = if name.split('$').skip(1).any(|rest| rest.starts_with(starts_variable)) {
            "contains a variable, and variables are not expanded: give its value"
        } else if index == 0 && name.starts_with('~') {
            "starts with `~NAME`, and only `~/` is expanded: give the absolute path"
        } else if index == 0 && (name.ends_with(':') || name.starts_with("file:")) {
            "is a URL: give a path in the local file system"
        } else {
            continue;
        };
        if !expanded.exists() {
            return reject(cause);
        }
    }
    Ok(expanded)
}

/// [`expand_path`], then relative to the working directory. The path need not exist.
pub fn make_absolute(path: impl AsRef<Path>) -> io::Result<PathBuf> {
    std::path::absolute(expand_path(path)?)
}

/// Deserializes an optional path with [`make_absolute`], so that a stored config does not depend
/// on the working directory.
pub fn absolute_path<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<PathBuf>, D::Error> {
    let path = Option::<PathBuf>::deserialize(deserializer)?;
    path.map(make_absolute).transpose().map_err(D::Error::custom)
}

/// The absolute path with symbolic links resolved in all but the last component. It need not exist.
pub fn resolve_path(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let resolve = |ancestor: &Path| {
        Some(ancestor.canonicalize().ok()?.join(path.strip_prefix(ancestor).ok()?))
    };
    path.ancestors().skip(1).find_map(resolve).unwrap_or_else(|| path.clone())
}

/// Converts a name, such as a metric's, to a relative path that cannot leave its directory.
pub fn contained(name: &str) -> PathBuf {
    let sanitize = |component: &str| match component {
        "" | "." | ".." => "_".to_owned(),
        component => component.replace(|c: char| c.is_control() || c == '\\', "_"),
    };
    name.split('/').map(sanitize).collect()
}
