//! A config tree in which every value has a source location.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::rc::Rc;

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Number;
use serde_saphyr::{Location, Spanned, UserMessageFormatter};

use super::diagnostic::ConfigDiagnostic;

const MAX_BYTES: u64 = 1 << 20;
const MAX_VALUES: usize = 20_000;
pub(in crate::cli) const MAX_DEPTH: usize = 32;

#[derive(Clone, Debug, Default)]
pub(in crate::cli) enum Origin {
    #[default]
    Default,
    Line {
        file: Rc<str>,
        line: u64,
    },
    Flag(Rc<str>),
}

#[derive(Clone, Debug, Default)]
pub(in crate::cli) struct Node {
    pub value: Value,
    /// The original text, for string options: `007` and `no` are also valid strings.
    pub source_text: Option<String>,
    pub origin: Origin,
    /// Whether the value comes from the stored config of a run.
    pub is_stored: bool,
}

#[derive(Clone, Debug, Default)]
pub(in crate::cli) enum Value {
    #[default]
    Null,
    Bool(bool),
    Number(Number),
    Text(String),
    List(Vec<Node>),
    Map(Vec<(String, Node)>),
}

impl Node {
    pub fn from_file(path: &Path) -> Result<Node, ConfigDiagnostic> {
        let name = path.display();
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|error| {
                ConfigDiagnostic::new(format!("cannot read the config {name}: {error}"))
            })?;
        if bytes.len() as u64 > MAX_BYTES {
            return Err(ConfigDiagnostic::new(format!(
                "{name} exceeds the config size limit of 1 MiB"
            )));
        }
        Node::from_yaml(&encoding_rs::UTF_8.decode(&bytes).0, &name.to_string())
    }

    pub fn from_yaml(yaml: &str, name: &str) -> Result<Node, ConfigDiagnostic> {
        let file: Rc<str> = name.into();
        let origin =
            |location: Location| Origin::Line { file: file.clone(), line: location.line() };
        parse(yaml, &origin).map_err(|error| {
            ConfigDiagnostic::new(format!("{name}: {}", format_parse_error(&error, yaml)))
        })
    }

    /// Parses a flag's value as a YAML list, map, number, boolean or null, or else as a string.
    pub fn from_flag(flag: &str, text: &str) -> Node {
        let origin = Origin::Flag(format!("--{flag}").into());
        let value = match parse(text, &|_| origin.clone()).map(|node| node.value) {
            Ok(value @ (Value::List(_) | Value::Map(_))) if text.starts_with(['[', '{']) => value,
            Ok(value @ (Value::Bool(_) | Value::Number(_))) if !text.contains('#') => value,
            _ if matches!(text, "null" | "Null" | "NULL" | "~") => Value::Null,
            _ => Value::Text(text.to_owned()),
        };
        Node { value, source_text: Some(text.to_owned()), origin, is_stored: false }
    }

    /// A node with the same origin and a different value.
    pub fn with_value(&self, value: Value) -> Node {
        Node { value, source_text: None, origin: self.origin.clone(), is_stored: self.is_stored }
    }

    pub fn mark_stored(&mut self) {
        self.is_stored = true;
        match &mut self.value {
            Value::List(items) => items.iter_mut().for_each(Node::mark_stored),
            Value::Map(entries) => entries.iter_mut().for_each(|(_, node)| node.mark_stored()),
            _ => {}
        }
    }

    /// Whether the value is YAML's `null` or Python's `None`.
    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Null) || self.text() == Some("None")
    }

    pub fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Text(text) => Some(text),
            Value::Null => None,
            _ => self.source_text.as_deref(),
        }
    }

    pub fn entries(&self) -> &[(String, Node)] {
        match &self.value {
            Value::Map(entries) => entries,
            _ => &[],
        }
    }

    /// The items of a list. A scalar or a map is treated as a one-item list.
    pub fn items(&self) -> &[Node] {
        match &self.value {
            Value::List(items) => items,
            _ if self.is_null() => &[],
            _ => std::slice::from_ref(self),
        }
    }

    pub fn get(&self, key: &str) -> Option<&Node> {
        self.entries().iter().find(|(name, _)| name == key).map(|(_, node)| node)
    }

    pub fn take(&mut self, key: &str) -> Option<Node> {
        let Value::Map(entries) = &mut self.value else { return None };
        let index = entries.iter().position(|(name, _)| name == key)?;
        Some(entries.remove(index).1)
    }

    /// The value under `key`, inserted as null if absent. A non-map node is first replaced by a
    /// map.
    pub fn entry(&mut self, key: &str) -> &mut Node {
        if !matches!(self.value, Value::Map(_)) {
            *self = self.with_value(Value::Map(Vec::new()));
        }
        let null = self.with_value(Value::Null);
        let Value::Map(entries) = &mut self.value else { unreachable!("converted to a map above") };
        let index = entries.iter().position(|(name, _)| name == key).unwrap_or_else(|| {
            entries.push((key.to_owned(), null));
            entries.len() - 1
        });
        &mut entries[index].1
    }
}

fn parse(yaml: &str, origin: &dyn Fn(Location) -> Origin) -> Result<Node, serde_saphyr::Error> {
    let options = serde_saphyr::options! {
        with_snippet: false,
        budget: serde_saphyr::budget! { max_depth: MAX_DEPTH, max_nodes: MAX_VALUES },
    };
    let root: Option<Spanned<Parsed>> = serde_saphyr::from_str_with_options(yaml, options)?;
    Ok(root.map(|root| attach_origins(root, yaml, origin)).unwrap_or_default())
}

/// The parser's message, plus the cause if that is an invisible character or a limit.
fn format_parse_error(error: &serde_saphyr::Error, yaml: &str) -> String {
    let message = error.render_with_formatter(&UserMessageFormatter);
    let line = error
        .location()
        .and_then(|location| yaml.lines().nth(location.line().checked_sub(1)? as usize));
    if error.budget_breach().is_some() {
        format!("a config may nest {MAX_DEPTH} levels deep and have {MAX_VALUES} values: {message}")
    } else if line.is_some_and(|line| line.trim_start_matches(' ').starts_with('\t')) {
        format!("{message}; YAML is indented with spaces, not tabs")
    } else if let Some(index) = yaml.lines().position(|line| line.contains('\u{a0}')) {
        format!(
            "{message}; line {} has a no-break space, which YAML does not treat as whitespace",
            index + 1
        )
    } else {
        message
    }
}

fn attach_origins(
    parsed: Spanned<Parsed>,
    yaml: &str,
    origin: &dyn Fn(Location) -> Origin,
) -> Node {
    let span = parsed.defined.span();
    let mut source_text = None;
    let value = match parsed.value {
        Parsed::Scalar(value) => {
            let range = span.byte_offset().zip(span.byte_len());
            source_text = range
                .and_then(|(location, len)| yaml.get(location as usize..(location + len) as usize));
            value
        }
        Parsed::List(items) => {
            Value::List(items.into_iter().map(|item| attach_origins(item, yaml, origin)).collect())
        }
        Parsed::Map(entries) => {
            let entries = entries.into_iter().map(|(key, value)| {
                (
                    key.value,
                    Node { origin: origin(key.referenced), ..attach_origins(value, yaml, origin) },
                )
            });
            Value::Map(entries.collect())
        }
    };
    let source_text = source_text.map(str::to_owned);
    Node { value, source_text, origin: origin(parsed.referenced), is_stored: false }
}

enum Parsed {
    Scalar(Value),
    List(Vec<Spanned<Parsed>>),
    Map(Vec<(Spanned<String>, Spanned<Parsed>)>),
}

impl<'de> Deserialize<'de> for Parsed {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AnyValue)
    }
}

struct AnyValue;

impl<'de> Visitor<'de> for AnyValue {
    type Value = Parsed;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a string, a list, a map or a number of at most 64 bits")
    }

    fn visit_unit<E>(self) -> Result<Parsed, E> {
        Ok(Parsed::Scalar(Value::Null))
    }

    fn visit_bool<E>(self, value: bool) -> Result<Parsed, E> {
        Ok(Parsed::Scalar(Value::Bool(value)))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Parsed, E> {
        Ok(Parsed::Scalar(Value::Number(value.into())))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Parsed, E> {
        Ok(Parsed::Scalar(Value::Number(value.into())))
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<Parsed, E> {
        let number = Number::from_f64(value)
            .ok_or_else(|| E::custom(format!("expected a finite number, got {value}")))?;
        Ok(Parsed::Scalar(Value::Number(number)))
    }

    fn visit_str<E>(self, value: &str) -> Result<Parsed, E> {
        Ok(Parsed::Scalar(Value::Text(value.to_owned())))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Parsed, A::Error> {
        let items = std::iter::from_fn(|| items.next_element().transpose());
        items.collect::<Result<_, _>>().map(Parsed::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Parsed, A::Error> {
        let entries = std::iter::from_fn(|| entries.next_entry().transpose());
        entries.collect::<Result<_, _>>().map(Parsed::Map)
    }
}
