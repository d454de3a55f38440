//! Keeps credentials out of stored configs and error messages.

use serde_json::Value as Json;

const REDACTED: &str = "***";
/// An option is a credential if its name is one of these, or ends in `_` and one of these.
const CREDENTIAL_NAMES: [&str; 9] = [
    "password",
    "secret",
    "api_key",
    "access_key",
    "secret_key",
    "access_token",
    "api_token",
    "auth_token",
    "hf_token",
];

fn is_credential_name(name: &str) -> bool {
    let name = format!("_{}", name.to_lowercase());
    // A suffix `_token` would also match a tokenizer's `pad_token`.
    name == "_token" || CREDENTIAL_NAMES.iter().any(|suffix| name.ends_with(&format!("_{suffix}")))
}

/// Replaces the password of each URL in `text` with `***`.
pub(super) fn redact_urls(text: &str) -> String {
    let redact_word = |word: &str| {
        let (scheme, rest) = word.split_once("://")?;
        let (user_info, host) = rest.rsplit_once('@')?;
        let (user, password) = user_info.split_once(':')?;
        // In `host:8080/name@revision`, the `@` belongs to the path.
        let is_port = password.split_once('/').is_some_and(|(port, _)| port.parse::<u16>().is_ok());
        (!is_port && !user.contains('/')).then(|| format!("{scheme}://{user}:{REDACTED}@{host}"))
    };
    let words = text.split_inclusive(char::is_whitespace);
    words.map(|word| redact_word(word).unwrap_or_else(|| word.to_owned())).collect()
}

/// Calls `visit` with the dotted key of each string in `config`.
fn visit_strings(key: &str, config: &mut Json, visit: &mut dyn FnMut(&str, &mut String)) {
    let join = |name: &str| format!("{key}.{name}").trim_start_matches('.').to_owned();
    match config {
        Json::String(text) => visit(key, text),
        Json::Array(items) => (items.iter_mut().enumerate())
            .for_each(|(index, item)| visit_strings(&join(&index.to_string()), item, visit)),
        Json::Object(entries) => {
            entries.iter_mut().for_each(|(name, value)| visit_strings(&join(name), value, visit))
        }
        _ => {}
    }
}

fn has_credential_name(key: &str) -> bool {
    key.rsplit('.').next().is_some_and(is_credential_name)
}

/// Replaces each credential in `config` with `***`, and returns the keys of those it changed.
pub(super) fn redact_config(config: &mut Json) -> Vec<String> {
    let mut keys = Vec::new();
    visit_strings("", config, &mut |key, text| {
        let is_credential = has_credential_name(key) && !text.is_empty();
        let redacted = if is_credential { REDACTED.to_owned() } else { redact_urls(text) };
        if redacted != *text {
            keys.push(key.to_owned());
            *text = redacted;
        }
    });
    keys
}

/// The key of the first value that [`redact_config`] has replaced.
pub(super) fn find_redacted_key(mut config: Json) -> Option<String> {
    let mut first_key = None;
    visit_strings("", &mut config, &mut |key, text| {
        if has_credential_name(key) && text == REDACTED || text.contains(&format!(":{REDACTED}@")) {
            first_key.get_or_insert_with(|| key.to_owned());
        }
    });
    first_key
}
