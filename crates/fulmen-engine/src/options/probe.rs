//! The `probes` option.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

/// The pass that a probe observes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Direction {
    /// The module's inputs and outputs.
    Forward,
    /// Their gradients, as PyTorch's full backward hook reports them.
    Gradient,
}

/// Which of the selected modules a probe observes, in declaration order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Limit {
    /// The first module.
    First,
    /// The last module.
    Last,
    /// All modules.
    All,
}

/// A probe in a config. An omitted field has the function's default.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ProbeConfig {
    /// stats, histogram, dead_units, heat_map, first_non_finite, or a function that the program registers.
    pub function: String,
    /// The function's arguments, such as {of: parameters}.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub args: Map<String, Value>,
    /// The prefix of its metric names; by default, the function's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Whether it observes values ("forward") or gradients ("gradient").
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub direction: Option<Direction>,
    /// Selects the modules of this type, such as Conv2d.
    #[serde(default, rename = "type", skip_serializing_if = "Option::is_none")]
    pub type_name: Option<String>,
    /// Selects the modules with this tag, such as conv.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tag: Option<String>,
    /// Selects the modules whose path matches this glob, such as "blocks.*.qkv".
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// Keeps the first, the last or all of the selected modules.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limit: Option<Limit>,
    /// The hooks that arm it.
    #[serde(
        default,
        deserialize_with = "deserialize_one_or_many",
        skip_serializing_if = "Option::is_none"
    )]
    #[schemars(with = "Option<OneOrMany>")]
    pub triggers: Option<Vec<String>>,
    /// Each trigger arms it on every nth call.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub period: Option<u64>,
    /// The only stage in which it fires: train, validate, test or predict.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stage: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected the name of a hook, or a list of them")]
enum OneOrMany {
    One(String),
    Many(Vec<String>),
}

fn deserialize_one_or_many<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Vec<String>>, D::Error> {
    Ok(Option::deserialize(deserializer)?.map(|names| match names {
        OneOrMany::One(name) => vec![name],
        OneOrMany::Many(names) => names,
    }))
}

impl ProbeConfig {
    /// The probe's name, which defaults to its function's.
    pub fn name(&self) -> &str {
        self.name.as_ref().unwrap_or(&self.function)
    }
}
