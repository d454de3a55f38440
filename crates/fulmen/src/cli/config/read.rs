//! Deserializes a [`Node`] into any serde type, with the location of the invalid value in errors.

use serde::de::value::MapAccessDeserializer;
use serde::de::{
    DeserializeOwned, DeserializeSeed, Deserializer, IntoDeserializer, MapAccess, SeqAccess,
    Visitor,
};
use serde::forward_to_deserialize_any;

use super::diagnostic::ConfigDiagnostic;
use super::node::{Node, Value};

type Result<T> = std::result::Result<T, ConfigDiagnostic>;

impl Node {
    pub(in crate::cli) fn read<T: DeserializeOwned>(&self) -> Result<T> {
        T::deserialize(self).map_err(|diagnostic| self.locate_error::<T>(diagnostic))
    }

    /// Deserializes the value under `key`, if it is present and not null.
    pub(in crate::cli) fn read_key<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let node = self.get(key).filter(|node| !node.is_null());
        node.map(Node::read).transpose().map_err(|diagnostic| diagnostic.under_key(key))
    }

    /// Fails unless this is null, or a map whose keys are all in `known`.
    pub(in crate::cli) fn check_keys<S: AsRef<str>>(&self, known: &[S]) -> Result<()> {
        if !matches!(self.value, Value::Map(_) | Value::Null) {
            return Err(ConfigDiagnostic::new(
                "expected a map of options, one `key: value` per line",
            )
            .at_node(self));
        }
        match self.entries().iter().find(|(key, _)| known.iter().all(|name| name.as_ref() != key)) {
            Some((key, node)) => {
                Err(ConfigDiagnostic::unknown("key", key, known).at_node(node).under_key(key))
            }
            None => Ok(()),
        }
    }

    /// `#[serde(flatten)]` deserializes from a buffer, so its errors have no location. The invalid
    /// key is the one whose removal changes the error.
    fn locate_error<T: DeserializeOwned>(&self, diagnostic: ConfigDiagnostic) -> ConfigDiagnostic {
        if diagnostic.has_key() || diagnostic.is_missing_key() {
            return diagnostic.at_node(self);
        }
        let invalid_entry = self.entries().iter().find(|(key, _)| {
            let mut rest = self.clone();
            rest.take(key);
            T::deserialize(&rest)
                .err()
                .is_none_or(|other| other != diagnostic && !other.is_missing_key())
        });
        match invalid_entry {
            Some((key, node)) => diagnostic.at_node(node).under_key(key),
            None => diagnostic.at_node(self),
        }
    }

    fn as_integer(&self) -> Option<i64> {
        const MAX_EXACT_INTEGER: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
        self.as_number()
            .filter(|number| number.fract() == 0.0 && number.abs() < MAX_EXACT_INTEGER)
            .map(|number| number as i64)
    }

    /// The numeric value, also of a string: `"1e-3"` is accepted where a number is expected.
    fn as_number(&self) -> Option<f64> {
        match &self.value {
            Value::Number(number) => number.as_f64(),
            Value::Text(text) => text.trim().parse().ok().filter(|number: &f64| number.is_finite()),
            _ => None,
        }
    }
}

macro_rules! forward {
    ($to:ident: $($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
            self.$to(visitor)
        }
    )*};
}

impl<'de> Deserializer<'de> for &Node {
    type Error = ConfigDiagnostic;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match &self.value {
            Value::Null => visitor.visit_unit(),
            Value::Bool(value) => visitor.visit_bool(*value),
            Value::Number(number) => match (number.as_u64(), number.as_i64()) {
                (Some(number), _) => visitor.visit_u64(number),
                (_, Some(number)) => visitor.visit_i64(number),
                // `1e3` is read as an integer, but `1.0` stays a float: it can differ in meaning
                // from `1`.
                _ if self.as_integer().is_some()
                    && self.text().is_some_and(|text| !text.contains('.')) =>
                {
                    self.deserialize_i64(visitor)
                }
                _ => self.deserialize_f64(visitor),
            },
            Value::Text(text) => visitor.visit_str(text),
            Value::List(_) => self.deserialize_seq(visitor),
            Value::Map(entries) => visitor.visit_map(Entries(entries)),
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.text().and_then(|text| text.to_lowercase().parse().ok()) {
            Some(value) => visitor.visit_bool(value),
            None => self.deserialize_any(visitor),
        }
    }

    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.as_integer() {
            Some(number) => visitor.visit_i64(number),
            None => self.deserialize_any(visitor),
        }
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.as_number() {
            Some(number) => visitor.visit_f64(number),
            None => self.deserialize_any(visitor),
        }
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.text() {
            Some(text) => visitor.visit_str(text),
            None => self.deserialize_any(visitor),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_seq(Items(self.items().iter().enumerate()))
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value> {
        if self.items().len() != length {
            return Err(ConfigDiagnostic::new(format!(
                "expected a list of {length} values in [brackets], found {}",
                self.items().len()
            )));
        }
        self.deserialize_seq(visitor)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        length: usize,
        visitor: V,
    ) -> Result<V::Value> {
        self.deserialize_tuple(length, visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.is_null() { visitor.visit_map(Entries(&[])) } else { self.deserialize_any(visitor) }
    }

    /// Rejects unknown keys, even if the type would ignore them.
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &[&str],
        visitor: V,
    ) -> Result<V::Value> {
        self.check_keys(fields)?;
        self.deserialize_map(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value> {
        match (self.entries(), self.text()) {
            (entry @ [_], _) => visitor.visit_enum(MapAccessDeserializer::new(Entries(entry))),
            (_, Some(name)) => visitor.visit_enum(name.into_deserializer()),
            _ => Err(ConfigDiagnostic::new("expected a name, or a map with one key")),
        }
    }

    forward!(deserialize_i64: deserialize_i8 deserialize_i16 deserialize_i32);
    forward!(deserialize_i64: deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64);
    forward!(deserialize_f64: deserialize_f32);
    forward!(deserialize_str: deserialize_string deserialize_char deserialize_identifier);
    forward_to_deserialize_any!(bytes byte_buf unit unit_struct ignored_any);
}

struct Items<'a>(std::iter::Enumerate<std::slice::Iter<'a, Node>>);

impl<'de> SeqAccess<'de> for Items<'_> {
    type Error = ConfigDiagnostic;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        let Some((index, node)) = self.0.next() else { return Ok(None) };
        seed.deserialize(node)
            .map(Some)
            .map_err(|diagnostic| diagnostic.at_node(node).under_key(index))
    }
}

struct Entries<'a>(&'a [(String, Node)]);

impl<'de> MapAccess<'de> for Entries<'_> {
    type Error = ConfigDiagnostic;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        let Some((key, node)) = self.0.first() else { return Ok(None) };
        // Deserialized as a node, so that the key `4` can be read as an integer.
        let name = node.with_value(Value::Text(key.clone()));
        seed.deserialize(&name)
            .map(Some)
            .map_err(|diagnostic| diagnostic.at_node(node).under_key(key))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        let (key, node) = self
            .0
            .split_off_first()
            .ok_or_else(|| ConfigDiagnostic::new("a map value was read before its key"))?;
        seed.deserialize(node).map_err(|diagnostic| diagnostic.at_node(node).under_key(key))
    }
}
