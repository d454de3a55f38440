//! A config error with its source location.

use std::fmt;

use serde::de::{self, Expected, Unexpected};

use super::node::{Node, Origin};
use fulmen_engine::base::find_nearest;

#[derive(Debug, PartialEq)]
pub(in crate::cli) struct ConfigDiagnostic {
    message: String,
    location: Option<String>,
    /// The key path of the value, innermost first.
    keys: Vec<String>,
    is_missing_key: bool,
}

impl ConfigDiagnostic {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), location: None, keys: Vec::new(), is_missing_key: false }
    }

    pub fn unknown<S: AsRef<str>>(kind: &str, name: &str, known: &[S]) -> Self {
        if let Some(advice) = super::lightning::find_alternative(name) {
            return Self::new(format!("Lightning's {kind} `{name}` is not supported; {advice}"));
        }
        let known: Vec<&str> = known.iter().map(AsRef::as_ref).collect();
        let closest = find_nearest(name, known.iter().copied()).filter(|closest| {
            strsim::jaro_winkler(&name.to_lowercase(), &closest.to_lowercase()) > 0.75
        });
        let advice = match closest {
            Some(closest) => format!("did you mean `{closest}`?"),
            None if known.is_empty() => "none is available".to_owned(),
            None => format!("expected one of {}", known.join(", ")),
        };
        Self::new(format!("unknown {kind} `{name}`; {advice}"))
    }

    /// Sets the location to that of `node`, unless a nested value has already set it.
    pub fn at_node(mut self, node: &Node) -> Self {
        self.location = self.location.or_else(|| match &node.origin {
            Origin::Default => None,
            Origin::Line { file, line } => Some(format!("{file}:{line}")),
            Origin::Flag(flag) => Some(flag.to_string()),
        });
        self
    }

    pub fn under_key(mut self, key: impl ToString) -> Self {
        self.keys.push(key.to_string());
        self
    }

    pub fn has_key(&self) -> bool {
        !self.keys.is_empty()
    }

    pub fn is_missing_key(&self) -> bool {
        self.is_missing_key
    }

    /// Replaces the Rust type names in serde's message with YAML terms.
    fn from_type_mismatch(found: Unexpected, expected: &dyn Expected) -> Self {
        let expected = expected.to_string();
        let description = match expected.as_str() {
            "u8" | "u16" | "u32" | "u64" | "usize" => {
                format!("a non-negative integer that fits in {expected}")
            }
            "i8" | "i16" | "i32" | "i64" | "isize" => "an integer".to_owned(),
            "f32" | "f64" => "a number".to_owned(),
            "a boolean" => "true or false".to_owned(),
            name if name.starts_with("a nonzero u") => "a positive integer".to_owned(),
            name if name.starts_with("struct ") => "a map of options".to_owned(),
            _ => expected,
        };
        Self::new(match found {
            Unexpected::Unit => format!("expected {description}, but there is no value"),
            Unexpected::Seq => format!("expected {description}, but found a list"),
            Unexpected::Str(text) if text.contains(',') => format!(
                "expected {description}, but found {text:?}; write a list as [1, 2] and a number as 1000.5"
            ),
            _ => format!("expected {description}, but found {found}"),
        })
    }
}

impl fmt::Display for ConfigDiagnostic {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let path = self.keys.iter().rev().map(String::as_str).collect::<Vec<_>>().join(".");
        if let Some(location) = &self.location {
            write!(f, "{location}: ")?;
        }
        // The name of a flag already contains the key path.
        let is_flag = self.location.as_ref().is_some_and(|location| {
            location.replace(".init_args", "") == format!("--{}", path.replace(".init_args", ""))
        });
        if !path.is_empty() && !is_flag {
            write!(f, "{path}: ")?;
        }
        f.write_str(&crate::cli::credentials::redact_urls(&self.message))
    }
}

impl std::error::Error for ConfigDiagnostic {}

impl de::Error for ConfigDiagnostic {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self::new(message.to_string())
    }

    fn invalid_type(found: Unexpected, expected: &dyn Expected) -> Self {
        Self::from_type_mismatch(found, expected)
    }

    fn invalid_value(found: Unexpected, expected: &dyn Expected) -> Self {
        Self::from_type_mismatch(found, expected)
    }

    fn unknown_field(name: &str, known: &'static [&'static str]) -> Self {
        Self::unknown("key", name, known)
    }

    fn unknown_variant(name: &str, known: &'static [&'static str]) -> Self {
        Self::unknown("value", name, known)
    }

    fn missing_field(name: &'static str) -> Self {
        Self { is_missing_key: true, ..Self::new(format!("`{name}` is required")) }
    }
}
