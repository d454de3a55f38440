//! Lightning's patterns for checkpoint names, such as `{epoch:02d}-{val_loss:.2f}`.

use crate::Result;
use fulmen_engine::config_error;

const MAX_WIDTH: usize = 64;

/// Substitutes each `{name}` or `{name:format}` placeholder. With `insert_names`, each value is
/// prefixed with `name=`.
pub(super) fn expand_pattern(
    pattern: &str,
    insert_names: bool,
    get_value: impl Fn(&str) -> Result<f64>,
) -> Result<String> {
    let build_error = |placeholder: &str| {
        config_error!(
            "invalid placeholder `{placeholder}` in `filename` `{pattern}`: expected a form \
             such as {{epoch}}, {{step:06d}} or {{val_loss:.2f}}"
        )
    };
    let mut segments = pattern.split('{');
    let mut name = segments.next().unwrap_or_default().to_owned();
    for segment in segments {
        let (field, literal) = segment.split_once('}').ok_or_else(|| build_error(segment))?;
        let (key, format) = field.split_once(':').unwrap_or((field, ""));
        if insert_names {
            name += &format!("{}=", key.replace('/', "_"));
        }
        let is_integer = matches!(key, "epoch" | "step");
        name +=
            &format_value(get_value(key)?, format, is_integer).ok_or_else(|| build_error(field))?;
        name += literal;
    }
    Ok(name)
}

/// Formats `value` with a numeric subset of Python's format specification. Returns `None` if
/// `format` is unsupported.
fn format_value(value: f64, format: &str, is_integer: bool) -> Option<String> {
    let (size_spec, format_type) =
        format.split_at(format.find(|c: char| c.is_alphabetic()).unwrap_or(format.len()));
    let (width, precision) = size_spec.split_once('.').unwrap_or((size_spec, ""));
    let parse_size = |text: &str, default| {
        if text.is_empty() { Some(default) } else { text.parse().ok().filter(|n| *n <= MAX_WIDTH) }
    };
    let (is_zero_padded, width, decimals) =
        (width.starts_with('0'), parse_size(width, 0)?, parse_size(precision, 6)?);
    let text = match format_type {
        "d" => format!("{value:.0}"),
        "" if is_integer => format!("{value:.0}"),
        "" if precision.is_empty() => format!("{value:?}"),
        "f" => format!("{value:.decimals$}"),
        "e" => format!("{value:.decimals$e}"),
        _ => return None,
    };
    let (sign, magnitude) = text.split_at(usize::from(text.starts_with('-')));
    let padded_width = width.saturating_sub(sign.len());
    Some(if is_zero_padded {
        format!("{sign}{magnitude:0>padded_width$}")
    } else {
        format!("{text:>width$}")
    })
}
