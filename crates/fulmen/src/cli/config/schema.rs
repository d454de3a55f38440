//! The JSON schema of a program's config, for editors.

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Value as Json, json};

use super::{CLASS_PATH, Catalog, Catalogs, INIT_ARGS, TopLevel, get_properties};
use crate::TrainerOptions;

pub(in crate::cli) fn build_json_schema(catalogs: Catalogs) -> Json {
    // Draft 7 has the widest support in YAML editors.
    let mut generator = SchemaSettings::draft07().into_generator();
    let mut root = TopLevel::json_schema(&mut generator).to_value();
    root["properties"]["trainer"] = TrainerOptions::json_schema(&mut generator).to_value();
    for (key, catalog) in catalogs.by_key() {
        let entry = build_class_schema(catalog, &mut generator);
        match key.split_once('.') {
            Some((section, "logger")) => {
                let alternatives =
                    json!([{ "type": "boolean" }, { "type": "array", "items": entry }, entry]);
                root["properties"][section]["properties"]["logger"] =
                    json!({ "anyOf": alternatives });
            }
            Some((section, key)) => {
                root["properties"][section]["properties"][key] =
                    json!({ "type": ["array", "null"], "items": entry });
            }
            None => root["properties"][key] = entry,
        }
    }
    root["$schema"] = json!(generator.settings().meta_schema);
    root["description"] = json!("A run's config");
    root["additionalProperties"] = json!(false);
    root["definitions"] = generator.take_definitions(true).into();
    root
}

/// A class name, or a map whose `class_path` selects the schema of `init_args`.
fn build_class_schema(catalog: &Catalog, generator: &mut SchemaGenerator) -> Json {
    let full_path = json!({ "pattern": format!(r"\.({})$", catalog.names().join("|")) });
    let name = json!({ "type": "string", "anyOf": [{ "enum": catalog.names() }, full_path] });
    let by_class = catalog.classes.iter().map(|class| {
        let mut args = (class.schema_fn)(generator);
        if args.get("properties").is_some() && args.get("additionalProperties").is_none() {
            args.insert("additionalProperties".into(), false.into());
        }
        // A flag or another file may supply the options that this file omits.
        args.remove("required");
        let is_named = json!({ "pattern": format!(r"(^|\.){}$", class.name) });
        json!({
            "if": { "properties": { CLASS_PATH: is_named }, "required": [CLASS_PATH] },
            "then": { "properties": { INIT_ARGS: args } },
        })
    });
    let mut map = json!({ "type": "object", "allOf": by_class.collect::<Vec<_>>() });
    map["properties"] =
        get_properties(&catalog.extras).map(|(key, extra)| (key.clone(), extra.clone())).collect();
    map["properties"][CLASS_PATH] = name.clone();
    if catalog.classes.is_empty() {
        json!({ "type": "null" })
    } else {
        json!({ "anyOf": [map, name, { "type": "null" }] })
    }
}
