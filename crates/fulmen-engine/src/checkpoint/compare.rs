//! Describes the differences between stored and current settings.

use crate::config_error;
use anyhow::Result;
use serde_json::Value;
use std::collections::BTreeSet;

const MAX_LISTED_DIFFERENCES: usize = 8;
const MAX_VALUE_CHARS: usize = 60;

/// Returns one phrase for each leaf that differs, named by its dotted path under `path`.
pub fn find_differences(path: &str, stored: &Value, current: &Value) -> Vec<String> {
    let compare_child = |key: &dyn std::fmt::Display, stored, current| {
        find_differences(format!("{path}.{key}").trim_start_matches('.'), stored, current)
    };
    match (stored, current) {
        (Value::Object(before), Value::Object(after)) => {
            let keys: BTreeSet<&String> = before.keys().chain(after.keys()).collect();
            keys.into_iter()
                .flat_map(|key| compare_child(key, &stored[key], &current[key]))
                .collect()
        }
        (Value::Array(before), Value::Array(after))
            if before.len() == after.len() && before.iter().any(Value::is_object) =>
        {
            let indices = 0..before.len();
            indices.flat_map(|index| compare_child(&index, &before[index], &after[index])).collect()
        }
        _ if stored == current => Vec::new(),
        _ => vec![format!(
            "`{path}` was {} and is now {}",
            format_value(stored),
            format_value(current)
        )],
    }
}

/// Removes from each `args` map in `current` the keys that `stored` predates.
pub(crate) fn remove_new_arguments(stored: &Value, current: &mut Value) {
    if let Some(args) = current.get_mut("args").and_then(Value::as_object_mut) {
        args.retain(|key, _| stored["args"].get(key).is_some());
    }
    match current {
        Value::Object(map) => {
            map.iter_mut().for_each(|(key, value)| remove_new_arguments(&stored[key], value))
        }
        Value::Array(items) => {
            (0..).zip(items).for_each(|(index, item)| remove_new_arguments(&stored[index], item))
        }
        _ => {}
    }
}

fn format_value(value: &Value) -> String {
    let text = if value.is_null() { "unset".to_owned() } else { value.to_string() };
    match text.char_indices().nth(MAX_VALUE_CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}

pub(crate) fn join_differences(differences: &[String]) -> String {
    let mut text = differences[..differences.len().min(MAX_LISTED_DIFFERENCES)].join("; ");
    if differences.len() > MAX_LISTED_DIFFERENCES {
        text += &format!("; and {} more", differences.len() - MAX_LISTED_DIFFERENCES);
    }
    text
}

/// Rejects a resume if settings that cannot change in mid-run differ.
pub(crate) fn require_unchanged(path: &str, stored: &Value, current: &Value) -> Result<()> {
    match &find_differences(path, stored, current)[..] {
        [] => Ok(()),
        differences => Err(config_error!(
            "this run cannot resume, because {}. Revert the change, or start a new run directory \
             with the checkpoint as `init_weights`",
            join_differences(differences)
        )),
    }
}
