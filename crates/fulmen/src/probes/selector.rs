//! Module selection for probes.

use super::Limit;
use super::firing::format_module_path;
use crate::nn::Module;
use crate::nn::tap::ModuleId;
use crate::{Error, Result};
use fulmen_engine::config_error;
use glob::{MatchOptions, Pattern};
use std::collections::BTreeSet;
use std::fmt;

pub(super) type NamedModule<'a> = (String, &'a dyn Module);

/// Selects the modules of a task that a probe observes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Selector {
    /// Every module that has `#[fulmen::forward]`.
    All,
    /// The modules of a type, such as `Conv2d`.
    Type(String),
    /// The modules whose type has a tag, such as `conv`.
    Tag(String),
    /// The modules whose path matches a glob: `*` matches any text within one path segment, and
    /// `**` matches any number of segments. The empty path selects the task itself.
    Path(String),
}

impl Selector {
    /// See [`Selector::Type`].
    pub fn type_name(name: impl Into<String>) -> Self {
        Self::Type(name.into())
    }

    /// See [`Selector::Tag`].
    pub fn tag(tag: impl Into<String>) -> Self {
        Self::Tag(tag.into())
    }

    /// See [`Selector::Path`].
    pub fn path(glob: impl Into<String>) -> Self {
        Self::Path(glob.into())
    }

    /// Returns the matching modules, one per path.
    pub(super) fn select<'m, 'a>(
        &self,
        limit: Limit,
        modules: &'m [NamedModule<'a>],
    ) -> Result<Vec<&'m NamedModule<'a>>> {
        let mut selected: Vec<_> = match self {
            Self::All => modules.iter().filter(|(_, module)| module.is_probeable()).collect(),
            Self::Type(name) => {
                modules.iter().filter(|(_, module)| module.type_name() == name).collect()
            }
            Self::Tag(tag) => {
                modules.iter().filter(|(_, module)| module.tags().contains(&tag.as_str())).collect()
            }
            Self::Path(glob) => {
                let pattern = Pattern::new(&glob.replace('.', "/"));
                let pattern = pattern.map_err(|error| {
                    config_error!("invalid `path` glob `{glob}`: {}", error.msg)
                })?;
                let options =
                    MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
                let matches = |path: &str| {
                    path.is_empty() == glob.is_empty()
                        && pattern.matches_with(&path.replace('.', "/"), options)
                };
                modules.iter().filter(|(path, _)| matches(path)).collect()
            }
        };
        // An enum and the module that it wraps have the same path. Keep the outermost probeable
        // one.
        selected.dedup_by(|inner, outer| {
            let is_same_path = inner.0 == outer.0;
            if is_same_path && !outer.1.is_probeable() {
                *outer = inner;
            }
            is_same_path
        });
        match limit {
            Limit::First => selected.truncate(1),
            Limit::Last => drop(selected.drain(..selected.len().saturating_sub(1))),
            _ => {}
        }
        Ok(selected)
    }

    /// Like [`select`](Self::select), but returns an error if nothing matches or a selected module
    /// cannot be observed.
    pub(super) fn select_checked<'m, 'a>(
        &self,
        limit: Limit,
        modules: &'m [NamedModule<'a>],
    ) -> Result<Vec<&'m NamedModule<'a>>> {
        let selected = self.select(limit, modules)?;
        if selected.is_empty() {
            return Err(self.create_no_match_error(modules));
        }
        for (path, module) in &selected {
            let (path, name) = (format_module_path(path), module.type_name());
            if !module.is_probeable() {
                return Err(config_error!(
                    "{path} is a `{name}`, which cannot be probed: add `#[fulmen::forward]` to the `impl` \
                     that defines its `forward`, or select other modules"
                ));
            }
            if modules
                .iter()
                .filter(|(_, other)| ModuleId::of(*other) == ModuleId::of(*module))
                .count()
                > 1
            {
                return Err(config_error!(
                    "{path} cannot be distinguished from another `{name}`, because the type is zero-sized: add a field to it"
                ));
            }
        }
        Ok(selected)
    }

    fn create_no_match_error(&self, modules: &[NamedModule]) -> Error {
        let types = modules.iter().map(|(_, module)| module.type_name());
        let tags = modules.iter().flat_map(|(_, module)| module.tags()).copied();
        let paths = modules.iter().map(|(path, _)| path.as_str()).filter(|path| !path.is_empty());
        let (kind, choices): (_, BTreeSet<_>) = match self {
            Self::All => return config_error!("no module of the task has `#[fulmen::forward]`"),
            Self::Type(_) => ("types", types.collect()),
            Self::Tag(_) => ("tags", tags.collect()),
            Self::Path(_) => ("paths", paths.collect()),
        };
        let choices =
            if choices.is_empty() { "none".to_owned() } else { Vec::from_iter(choices).join(", ") };
        config_error!("no module has {self}; the task's {kind} are: {choices}")
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::All => write!(f, "`#[fulmen::forward]`"),
            Self::Type(name) => write!(f, "the type `{name}`"),
            Self::Tag(tag) => write!(f, "the tag `{tag}`"),
            Self::Path(glob) => write!(f, "the path `{glob}`"),
        }
    }
}
