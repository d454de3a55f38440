//! The classes that a config can name with `class_path` and `init_args`.

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value as Json, json};

use super::diagnostic::ConfigDiagnostic;
use super::node::{Node, Value};

pub(in crate::cli) const CLASS_PATH: &str = "class_path";
pub(in crate::cli) const INIT_ARGS: &str = "init_args";

/// Packages whose classes fulmen implements under the same names. Another package's `AdamW` may
/// have different defaults, so its path is not accepted.
const PACKAGES: [&str; 5] = ["torch", "lightning", "pytorch_lightning", "fulmen", "fulmen_zoo"];

/// The `init_args` of a class: any type that derives `Serialize`, `Deserialize` and `JsonSchema`.
/// `--help` shows its doc comments and `#[serde(default)]` values.
pub trait Options: Serialize + DeserializeOwned + JsonSchema + 'static {}

impl<T: Serialize + DeserializeOwned + JsonSchema + 'static> Options for T {}

pub(in crate::cli) type SchemaFn = fn(&mut SchemaGenerator) -> Schema;

pub(in crate::cli) struct Class {
    pub name: String,
    pub schema_fn: SchemaFn,
    /// Validates the arguments, and returns them with all defaults filled in.
    pub resolve: fn(&Node, &Catalog) -> Result<Json, ConfigDiagnostic>,
}

impl Class {
    pub fn new<O: Options>(name: &str) -> Self {
        let resolve = |args: &Node, _: &Catalog| {
            check_keys_by_schema(args, &build_inline_schema(O::json_schema))?;
            to_json(&args.read::<O>()?)
        };
        Self { name: name.to_owned(), schema_fn: O::json_schema, resolve }
    }
}

/// The classes of one kind, such as the models.
pub(in crate::cli) struct Catalog {
    pub kind: &'static str,
    /// The schema of the keys that are siblings of `class_path`, not `init_args`.
    pub extras: Json,
    pub classes: Vec<Class>,
}

impl Catalog {
    pub fn names(&self) -> Vec<&str> {
        self.classes.iter().map(|class| class.name.as_str()).collect()
    }

    pub fn is_extra(&self, key: &str) -> bool {
        self.extras["properties"].get(key).is_some()
    }

    pub fn find(&self, class_path: &Node) -> Result<usize, ConfigDiagnostic> {
        let path: String = class_path.read()?;
        let name = match path.rsplit_once('.') {
            Some((_, name)) if path.split('.').next().is_some_and(|p| PACKAGES.contains(&p)) => {
                name
            }
            _ => &path,
        };
        let names = self.names();
        (names.iter().position(|known| *known == name))
            .or_else(|| names.iter().position(|known| known.eq_ignore_ascii_case(name)))
            .ok_or_else(|| ConfigDiagnostic::unknown(self.kind, name, &names).at_node(class_path))
    }

    /// Converts the short forms (`Cnn`, `{class_path: Cnn, dropout: 0.3}`) to the long form, with
    /// the canonical class name.
    pub fn normalize(&self, node: &Node) -> Result<Node, ConfigDiagnostic> {
        let mut entry = node.with_value(Value::Map(Vec::new()));
        match &node.value {
            Value::List(items) if items.len() == 1 => return self.normalize(&items[0]),
            Value::List(items) => {
                let (kind, count) = (self.kind, items.len());
                return Err(ConfigDiagnostic::new(format!(
                    "expected one {kind}, but found {count}"
                ))
                .at_node(node));
            }
            Value::Map(_) => {}
            _ => *entry.entry(CLASS_PATH) = node.clone(),
        }
        let nested = node.get(INIT_ARGS).filter(|args| !args.is_null());
        if let Some(args) = nested.filter(|args| !matches!(args.value, Value::Map(_))) {
            return Err(ConfigDiagnostic::new("expected a map of options")
                .at_node(args)
                .under_key(INIT_ARGS));
        }
        for (key, value) in nested.map_or(&[][..], Node::entries).iter().chain(node.entries()) {
            if key == CLASS_PATH || self.is_extra(key) {
                *entry.entry(key) = value.clone();
            } else if [CLASS_PATH, INIT_ARGS]
                .iter()
                .any(|reserved| strsim::osa_distance(key, reserved) <= 2)
            {
                if key != INIT_ARGS {
                    return Err(ConfigDiagnostic::unknown("key", key, &[CLASS_PATH, INIT_ARGS])
                        .at_node(value));
                }
            } else {
                *entry.entry(INIT_ARGS).entry(key) = value.clone();
            }
        }
        if let Some(path) = entry.get(CLASS_PATH) {
            let name = self.classes[self.find(path)?].name.clone();
            *entry.entry(CLASS_PATH) = path.with_value(Value::Text(name));
        }
        Ok(entry)
    }

    pub fn resolve_class(&self, node: &Node) -> Result<ResolvedClass, ConfigDiagnostic> {
        let entry = self.normalize(node)?;
        let Some(path) = entry.get(CLASS_PATH) else {
            let (kind, names) = (self.kind, self.names().join(", "));
            return Err(ConfigDiagnostic::new(format!(
                "the {kind} has no `class_path`: expected one of {names}"
            ))
            .at_node(node));
        };
        let index = self.find(path)?;
        let class = &self.classes[index];
        let mut args =
            entry.get(INIT_ARGS).cloned().unwrap_or_else(|| path.with_value(Value::Null));
        for (key, schema) in get_properties(&build_inline_schema(class.schema_fn)) {
            if let Some(value) = args.get(key).filter(|value| !value.is_null()) {
                *args.entry(key) = coerce_to_schema(value, schema);
            }
        }
        let resolved =
            (class.resolve)(&args, self).map_err(|diagnostic| diagnostic.under_key(INIT_ARGS))?;
        let resolved = json!({ CLASS_PATH: class.name, INIT_ARGS: resolved });
        Ok(ResolvedClass { index, args, entry, resolved })
    }
}

/// A class named in a config, with validated arguments.
#[derive(Clone)]
pub(in crate::cli) struct ResolvedClass {
    index: usize,
    pub args: Node,
    /// The whole entry, including its extra keys.
    pub entry: Node,
    pub resolved: Json,
}

/// A catalog with a builder function for each class.
pub(in crate::cli) struct Registry<B> {
    pub catalog: Catalog,
    builders: Vec<B>,
}

impl<B> Registry<B> {
    pub fn new(kind: &'static str) -> Self {
        Self {
            catalog: Catalog { kind, extras: Json::Null, classes: Vec::new() },
            builders: Vec::new(),
        }
    }

    /// Replaces a registered class of the same name.
    pub fn add(&mut self, class: Class, builder: B) {
        match self.catalog.names().iter().position(|name| *name == class.name) {
            Some(index) => (self.catalog.classes[index], self.builders[index]) = (class, builder),
            None => {
                self.catalog.classes.push(class);
                self.builders.push(builder);
            }
        }
    }

    /// Resolves the class under `key` in `parent`, if any.
    pub fn resolve_at(
        &self,
        parent: &Node,
        key: &str,
    ) -> Result<Option<ResolvedClass>, ConfigDiagnostic> {
        let node = parent.get(key).filter(|node| !node.is_null());
        node.map(|node| {
            self.catalog.resolve_class(node).map_err(|diagnostic| diagnostic.under_key(key))
        })
        .transpose()
    }

    pub fn class(&self, resolved_class: &ResolvedClass) -> &Class {
        &self.catalog.classes[resolved_class.index]
    }

    pub fn builders(&self) -> &[B] {
        &self.builders
    }

    pub fn builder(&self, resolved_class: &ResolvedClass) -> &B {
        &self.builders[resolved_class.index]
    }
}

/// The schema of a type, with all subschemas inlined.
pub(in crate::cli) fn build_inline_schema(schema_fn: SchemaFn) -> Json {
    let settings = SchemaSettings::default().with(|settings| settings.inline_subschemas = true);
    schema_fn(&mut settings.into_generator()).to_value()
}

pub(in crate::cli) fn get_properties(schema: &Json) -> impl Iterator<Item = (&String, &Json)> {
    schema["properties"].as_object().into_iter().flatten()
}

/// serde ignores unknown keys in a struct with a flattened field, so the schema is checked.
fn check_keys_by_schema(args: &Node, schema: &Json) -> Result<(), ConfigDiagnostic> {
    let is_open =
        ["oneOf", "anyOf", "allOf", "patternProperties"].map(|key| schema.get(key).is_some());
    let allows_unknown_keys =
        schema.get("additionalProperties").is_some_and(|additional| additional != false);
    if allows_unknown_keys || is_open.contains(&true) {
        return Ok(());
    }
    args.check_keys(&get_properties(schema).map(|(key, _)| key).collect::<Vec<_>>())
}

/// serde deserializes a flattened field without a type hint, so a string such as `y` or `2024`
/// would be read as a boolean or a number.
fn coerce_to_schema(node: &Node, schema: &Json) -> Node {
    let has_type = |schema: &Json, kind: &str| {
        schema["type"] == kind || schema["type"] == json!([kind, "null"])
    };
    match node.text() {
        Some(text) if has_type(schema, "string") => node.with_value(Value::Text(text.to_owned())),
        _ if has_type(schema, "array") && has_type(&schema["items"], "string") => {
            node.with_value(Value::List(
                node.items().iter().map(|item| coerce_to_schema(item, &schema["items"])).collect(),
            ))
        }
        _ => node.clone(),
    }
}

/// Round-trips through a string, so that the `f32` 0.1 does not become 0.10000000149.
pub(in crate::cli) fn to_json(value: &impl Serialize) -> Result<Json, ConfigDiagnostic> {
    let json = serde_json::to_string(value).and_then(|text| serde_json::from_str(&text));
    json.map_err(|error| ConfigDiagnostic::new(format!("could not serialize the options: {error}")))
}
