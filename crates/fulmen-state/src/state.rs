//! The container for everything that a checkpoint saves.

use crate::file::TensorFile;
use crate::tensor::TensorOps;
use anyhow::{Context, Result};
use ciborium::Value;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::collections::BTreeMap;
use std::fmt;

/// Named serde values and named tensors. Floats are stored exactly, including NaN and infinities.
///
/// The state is flat: the entries of the child `a` have keys such as `a/count`.
pub struct State<O: TensorOps> {
    values: BTreeMap<String, Value>,
    tensors: BTreeMap<String, O::Tensor>,
}

impl<O: TensorOps> Default for State<O> {
    fn default() -> Self {
        Self::from_parts(BTreeMap::new(), BTreeMap::new())
    }
}

impl<O: TensorOps> fmt::Debug for State<O> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { values, tensors } = self;
        f.debug_struct("State").field("values", values).field("tensors", tensors).finish()
    }
}

impl<O: TensorOps> State<O> {
    /// An empty state.
    pub fn new() -> Self {
        Self::default()
    }

    /// The state with these flat entries.
    pub fn from_parts(
        values: BTreeMap<String, Value>,
        tensors: BTreeMap<String, O::Tensor>,
    ) -> Self {
        Self { values, tensors }
    }

    /// A state with one value for each field of a struct.
    pub fn from_fields(fields: &impl Serialize) -> Result<Self> {
        let values = Value::serialized(fields)?.deserialized().context("expected a struct")?;
        Ok(Self { values, tensors: BTreeMap::new() })
    }

    /// Whether it has no entries.
    pub fn is_empty(&self) -> bool {
        self.values.is_empty() && self.tensors.is_empty()
    }

    /// Whether there is a value, a tensor or a child with entries under `key`.
    pub fn contains(&self, key: &str) -> bool {
        let prefix = format_child_prefix(key);
        self.values.contains_key(key)
            || self.tensors.contains_key(key)
            || iter_prefixed(&self.values, &prefix).next().is_some()
            || iter_prefixed(&self.tensors, &prefix).next().is_some()
    }

    /// Removes the value, the tensor and the child under `key`.
    pub fn remove(&mut self, key: &str) {
        self.values.remove(key);
        self.tensors.remove(key);
        self.put_child(key, Self::new());
    }

    /// Stores `value`. Its maps are sorted by key, so that equal states give equal bytes.
    pub fn put<T: Serialize + ?Sized>(&mut self, key: &str, value: &T) -> Result<()> {
        let mut value = Value::serialized(value).with_context(|| format!("cannot save `{key}`"))?;
        sort_maps(&mut value);
        self.values.insert(key.into(), value);
        Ok(())
    }

    /// The value under `key`.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        let value = self.values.get(key);
        let value = value.with_context(|| format!("the saved state has no value `{key}`"))?;
        value
            .deserialized()
            .with_context(|| format!("the saved value `{key}` has a different type"))
    }

    /// Stores `tensor`, detached and without a copy.
    pub fn put_tensor(&mut self, key: &str, tensor: &O::Tensor) {
        self.tensors.insert(key.into(), O::detach(tensor));
    }

    /// A copy of the tensor under `key`.
    pub fn tensor(&self, key: &str) -> Result<O::Tensor> {
        let tensor = self.tensors.get(key).map(O::copy);
        tensor.with_context(|| format!("the saved state has no tensor `{key}`"))
    }

    /// Replaces the child under `key`. A `/` or `%` in `key` is escaped.
    pub fn put_child(&mut self, key: &str, child: Self) {
        let prefix = format_child_prefix(key);
        replace_prefixed(&mut self.values, &prefix, child.values);
        replace_prefixed(&mut self.tensors, &prefix, child.tensors);
    }

    /// The child under `key`, which is empty if there is none. Its tensors share storage.
    pub fn child(&self, key: &str) -> Self {
        self.extract(&format_child_prefix(key), O::share)
    }

    /// All values, by flat key.
    pub fn values(&self) -> &BTreeMap<String, Value> {
        &self.values
    }

    /// All tensors, by flat key.
    pub fn tensors(&self) -> &BTreeMap<String, O::Tensor> {
        &self.tensors
    }

    /// The same entries; the tensors share storage.
    pub fn shallow_clone(&self) -> Self {
        self.extract("", O::share)
    }

    /// The same entries, with copies of the tensors, which later updates do not affect.
    pub fn deep_copy(&self) -> Self {
        self.extract("", O::copy)
    }

    /// The same entries, with `convert` applied to each tensor.
    pub fn map_tensors(&self, convert: impl Fn(&O::Tensor) -> O::Tensor) -> Self {
        self.extract("", convert)
    }

    /// Keeps only the entries whose flat key satisfies `predicate`.
    pub fn retain(&mut self, predicate: impl Fn(&str) -> bool) {
        self.values.retain(|key, _| predicate(key));
        self.tensors.retain(|key, _| predicate(key));
    }

    /// Adds the entries of `other`, replacing those with the same flat key.
    pub fn extend(&mut self, other: Self) {
        self.values.extend(other.values);
        self.tensors.extend(other.tensors);
    }

    /// Stores each field of a struct with [`put`](Self::put).
    pub fn put_fields(&mut self, fields: &impl Serialize) -> Result<()> {
        let mut state = Self::from_fields(fields)?;
        state.values.values_mut().for_each(sort_maps);
        self.extend(state);
        Ok(())
    }

    /// Reads a struct from the top-level values.
    pub fn get_fields<T: DeserializeOwned>(&self) -> Result<T> {
        let fields = self.values.iter().filter(|(key, _)| !key.contains('/'));
        let fields = fields.map(|(key, value)| (key.as_str().into(), value.clone()));
        Value::Map(fields.collect()).deserialized().context("the saved state is incomplete")
    }

    /// Serializes the values as CBOR, followed by the tensors as a safetensors file.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let (mut bytes, mut file) = (Vec::new(), TensorFile::default());
        for (key, tensor) in &self.tensors {
            file.tensors.insert(key.clone(), O::to_host(tensor)?);
        }
        ciborium::into_writer(&self.values, &mut bytes)?;
        file.write_to(&mut bytes).map(|()| bytes)
    }

    /// Parses the result of [`to_bytes`](Self::to_bytes). The tensors are on the CPU.
    pub fn from_bytes(mut bytes: &[u8]) -> Result<Self> {
        let values = ciborium::from_reader(&mut bytes)?;
        let tensors = TensorFile::from_bytes(bytes)?.tensors.into_iter();
        let tensors = tensors.map(|(key, tensor)| Ok((key, O::from_host(tensor)?)));
        Ok(Self { values, tensors: tensors.collect::<Result<_>>()? })
    }

    /// The flat values and tensors.
    pub fn into_parts(self) -> (BTreeMap<String, Value>, BTreeMap<String, O::Tensor>) {
        (self.values, self.tensors)
    }

    fn extract(&self, prefix: &str, convert: impl Fn(&O::Tensor) -> O::Tensor) -> Self {
        Self {
            values: iter_prefixed(&self.values, prefix)
                .map(|(k, v)| (k.into(), v.clone()))
                .collect(),
            tensors: iter_prefixed(&self.tensors, prefix)
                .map(|(k, t)| (k.into(), convert(t)))
                .collect(),
        }
    }
}

fn format_child_prefix(key: &str) -> String {
    key.replace('%', "%25").replace('/', "%2F") + "/"
}

/// The entries whose keys start with `prefix`, with the prefix removed.
fn iter_prefixed<'a, T>(
    entries: &'a BTreeMap<String, T>,
    prefix: &'a str,
) -> impl Iterator<Item = (&'a str, &'a T)> {
    let from_prefix = entries.range(prefix.to_owned()..);
    from_prefix.map_while(move |(key, entry)| Some((key.strip_prefix(prefix)?, entry)))
}

fn replace_prefixed<T>(entries: &mut BTreeMap<String, T>, prefix: &str, new: BTreeMap<String, T>) {
    let old: Vec<_> =
        iter_prefixed(entries, prefix).map(|(key, _)| format!("{prefix}{key}")).collect();
    for key in old {
        entries.remove(&key);
    }
    entries.extend(new.into_iter().map(|(key, entry)| (format!("{prefix}{key}"), entry)));
}

fn sort_maps(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(sort_maps),
        Value::Tag(_, inner) => sort_maps(inner),
        Value::Map(entries) => {
            entries.iter_mut().for_each(|(_, inner)| sort_maps(inner));
            entries
                .sort_by_cached_key(|(key, _)| ciborium::value::CanonicalValue::from(key.clone()));
        }
        _ => {}
    }
}
