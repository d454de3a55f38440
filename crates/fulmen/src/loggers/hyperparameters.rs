//! Flattens a config into the key-value pairs that trackers and reports display.

use serde_json::Value;
use std::collections::BTreeMap;

/// Maps each non-null value to the name of its flag: `model` is the class, and `model.hidden` one
/// of its arguments. A list without `class_path` items is a single value.
pub(crate) fn flatten(config: &Value) -> BTreeMap<String, &Value> {
    let mut flat = BTreeMap::new();
    collect_values(String::new(), config, &mut flat);
    flat
}

fn collect_values<'a>(path: String, value: &'a Value, flat: &mut BTreeMap<String, &'a Value>) {
    let join_key = |key: &str| match key {
        "class_path" | "init_args" => path.clone(),
        _ if path.is_empty() => key.to_owned(),
        _ => format!("{path}.{key}"),
    };
    match value {
        Value::Null => {}
        Value::Object(map) => {
            map.iter().for_each(|(key, inner)| collect_values(join_key(key), inner, flat))
        }
        Value::Array(items) if items.iter().any(|item| item.get("class_path").is_some()) => {
            for (index, item) in items.iter().enumerate() {
                collect_values(join_key(&index.to_string()), item, flat);
            }
        }
        _ => drop(flat.insert(if path.is_empty() { "config".to_owned() } else { path }, value)),
    }
}

/// Formats a value as on the command line: strings are not quoted.
pub(crate) fn format_value(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}
