//! Generates `--help` from the schemas that validate the config.

use std::fmt::Write;

use serde_json::Value as Json;

use super::Cli;
use super::args::{COMMANDS, FLAGS};
use super::config::{self, Catalog, ConfigDiagnostic, build_inline_schema, get_properties};

const WIDTH: usize = 100;
const INDENT: &str = "        ";

pub(super) fn render(
    cli: &Cli,
    section: Option<&str>,
    class: Option<&str>,
) -> Result<String, ConfigDiagnostic> {
    let catalogs = cli.catalogs().by_key();
    let mut help = HelpText::default();
    match section {
        None => {
            help.write_overview(cli);
            help.write_trainer_options();
            for (key, catalog) in catalogs {
                help.write_classes(key, catalog, None)?;
            }
        }
        Some("trainer") => help.write_trainer_options(),
        Some(section) => {
            let Some((key, catalog)) = catalogs.iter().find(|(key, _)| *key == section) else {
                let known: Vec<_> =
                    catalogs.iter().map(|(key, _)| *key).chain(["trainer"]).collect();
                return Err(ConfigDiagnostic::unknown("section", section, &known));
            };
            help.write_classes(key, catalog, class)?;
        }
    }
    Ok(help.0.trim_start().to_owned())
}

#[derive(Default)]
struct HelpText(String);

impl HelpText {
    fn write_line(&mut self, text: impl std::fmt::Display) {
        // Writing to a string cannot fail.
        let _ = writeln!(self.0, "{text}");
    }

    fn write_paragraph(&mut self, indent: &str, text: &str) {
        let mut line = String::new();
        for word in text.split_whitespace() {
            if !line.is_empty() && indent.len() + line.len() + word.len() > WIDTH {
                self.write_line(format_args!("{indent}{}", std::mem::take(&mut line).trim_end()));
            }
            line.extend([word, " "]);
        }
        if !line.is_empty() {
            self.write_line(format_args!("{indent}{}", line.trim_end()));
        }
    }

    fn write_overview(&mut self, cli: &Cli) {
        let program = super::get_program_name();
        self.write_line(format_args!(
            "Usage: {program} COMMAND [--config FILE]... [--dotted.key VALUE]..."
        ));
        self.write_line("\nCommands:");
        for (_, name, summary) in COMMANDS {
            self.write_line(format_args!("  {name:<18}{summary}"));
        }
        self.write_line("  completions       Print a completion script for bash, zsh or fish");
        self.write_line("\nOptions:");
        for (name, value, summary) in FLAGS {
            self.write_line(format!("  --{name} {value}").trim_end());
            self.write_paragraph(INDENT, summary);
        }
        self.write_options("", &config::build_top_level_schema());
        for (command, name, _) in COMMANDS {
            let schema = command.command_options();
            if !schema.is_null() {
                self.write_line(format_args!("\nOptions of {name}:"));
                self.write_options("", &schema);
            }
        }
        if let Some(epochs) = cli.default_epochs {
            self.write_line(format_args!(
                "\nWithout max_epochs, max_steps or max_time, fit runs {epochs} epochs."
            ));
        }
    }

    fn write_trainer_options(&mut self) {
        self.write_line("\nTrainer:");
        self.write_options("trainer.", &config::build_trainer_schema());
    }

    fn write_classes(
        &mut self,
        key: &str,
        catalog: &Catalog,
        selected: Option<&str>,
    ) -> Result<(), ConfigDiagnostic> {
        let selected =
            selected.map(|name| catalog.find(&config::Node::from_flag(key, name))).transpose()?;
        let prefix = format!("{key}.");
        let schemas: Vec<_> = (catalog.classes.iter().enumerate())
            .filter(|(index, _)| selected.is_none_or(|selected| selected == *index))
            .map(|(index, class)| (index, &class.name, build_inline_schema(class.schema_fn)))
            .collect();
        // Options that every data module has, such as `batch_size`, are listed once.
        let mut shared = serde_json::Map::new();
        if let [(_, _, first), others @ ..] = &schemas[..] {
            let is_shared = |(name, option): &(&String, &Json)| {
                key == "data"
                    && !others.is_empty()
                    && others.iter().all(|(_, _, other)| other["properties"][name] == **option)
            };
            shared.extend(
                get_properties(first).filter(is_shared).map(|(k, v)| (k.clone(), v.clone())),
            );
        }
        for (index, name, mut schema) in schemas {
            let separator = if key.ends_with("callbacks") { "+=" } else { " " };
            let is_default = index == 0 && matches!(key, "model" | "data");
            self.write_line(format_args!(
                "\n--{key}{separator}{name}{}",
                if is_default { " (the default)" } else { "" }
            ));
            self.write_paragraph("  ", get_description(&schema));
            if let Some(class_options) = schema.get_mut("properties").and_then(Json::as_object_mut)
            {
                class_options.retain(|name, _| !shared.contains_key(name));
            }
            self.write_options(&prefix, &schema);
        }
        shared.extend(get_properties(&catalog.extras).map(|(k, v)| (k.clone(), v.clone())));
        if !shared.is_empty() {
            self.write_line(format_args!("\nEvery {}:", catalog.kind));
            self.write_options(&prefix, &serde_json::json!({ "properties": shared }));
        }
        Ok(())
    }

    fn write_options(&mut self, prefix: &str, schema: &Json) {
        for (name, option) in get_properties(schema) {
            let is_required = iter_array(&schema["required"]).any(|required| required == name);
            let default = match option.get("default") {
                Some(default) => format!("  (default: {default})"),
                None if is_required => "  (required)".to_owned(),
                None => String::new(),
            };
            self.write_line(format_args!(
                "  --{prefix}{name} {}{default}",
                list_value_types(option).join("|")
            ));
            self.write_paragraph(INDENT, get_description(option));
            for alternative in iter_array(&option["anyOf"]).chain([option]) {
                self.write_options(&format!("{prefix}{name}."), alternative);
                self.write_options(&format!("{prefix}{name}.N."), &alternative["items"]);
            }
        }
    }
}

/// The doc comment, up to its first code block.
fn get_description(schema: &Json) -> &str {
    schema["description"].as_str().and_then(|text| text.split("```").next()).unwrap_or_default()
}

fn iter_array(json: &Json) -> impl Iterator<Item = &Json> {
    json.as_array().into_iter().flatten()
}

/// The types that a value may have, such as `INTEGER` or `[flip|{random_crop: INTEGER}, ..]`.
fn list_value_types(schema: &Json) -> Vec<String> {
    let alternatives = iter_array(&schema["oneOf"]).chain(iter_array(&schema["anyOf"]));
    let literals = iter_array(&schema["enum"]).chain([&schema["const"]]).filter_map(Json::as_str);
    let mut value_types: Vec<String> =
        alternatives.flat_map(list_value_types).chain(literals.map(str::to_owned)).collect();
    if value_types.is_empty() {
        let types = iter_array(&schema["type"]).chain([&schema["type"]]).filter_map(Json::as_str);
        value_types.extend(types.filter(|name| *name != "null").map(|name| match name {
            "array" if schema["items"].is_object() => {
                format!("[{}, ..]", list_value_types(&schema["items"]).join("|"))
            }
            "array" => "LIST".to_owned(),
            "object" => match get_properties(schema).collect::<Vec<_>>()[..] {
                [(key, value)] => format!("{{{key}: {}}}", list_value_types(value).join("|")),
                _ => "MAP".to_owned(),
            },
            "string" if schema["format"] == "path" => "PATH".to_owned(),
            "string" => "TEXT".to_owned(),
            "boolean" => "true|false".to_owned(),
            other => other.to_uppercase(),
        }));
    }
    value_types.dedup();
    value_types
}
