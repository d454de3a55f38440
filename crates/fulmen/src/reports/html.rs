//! HTML fragments. All user-supplied text must pass through [`escape`].

use super::chart::get_color;

const MAX_CELL_CHARS: usize = 300;

pub fn escape(text: &str) -> String {
    let entities = [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("\"", "&quot;")];
    entities
        .iter()
        .fold(text.to_owned(), |text, (character, entity)| text.replace(character, entity))
}

/// Truncates `text` to `max_chars` characters and escapes it.
pub fn escape_truncated(text: &str, max_chars: usize) -> String {
    match text.char_indices().nth(max_chars) {
        Some((end_index, _)) => escape(&text[..end_index]) + "…",
        None => escape(text),
    }
}

pub fn format_cell(text: &str) -> String {
    escape_truncated(text, MAX_CELL_CHARS)
}

/// Formats with at most five significant digits, and integers below 1e9 in full.
pub fn format_number(value: f64) -> String {
    let rounded: f64 = format!("{value:.4e}").parse().unwrap_or(value);
    match value.abs() {
        0.0 | 1e-3..1e4 => rounded.to_string(),
        1e4..1e9 => value.round().to_string(),
        _ => format!("{rounded:e}"),
    }
}

/// A name with the color of its line.
pub fn render_legend_entry(style: usize, name: &str) -> String {
    format!(
        r#"<span class="key"><i style="background:{}"></i>{}</span>"#,
        get_color(style),
        format_cell(name)
    )
}

/// The cells must already be HTML. Returns an empty string if `rows` is empty.
pub fn render_table(class: &str, header: &[String], rows: &[Vec<String>]) -> String {
    let row = |tag: &str, cells: &[String]| {
        let cells: String = cells.iter().map(|cell| format!("<{tag}>{cell}</{tag}>")).collect();
        format!("<tr>{cells}</tr>\n")
    };
    let body: String = rows.iter().map(|cells| row("td", cells)).collect();
    match rows {
        [] => String::new(),
        _ => format!(
            r#"<div class="scroll"><table class="{class}">{}{body}</table></div>"#,
            row("th", header)
        ),
    }
}

pub fn render_figure(caption: &str, body: &str) -> String {
    format!("<figure><figcaption>{caption}</figcaption>{body}</figure>\n")
}

pub fn render_grid(figures: &[String]) -> String {
    match figures {
        [] => String::new(),
        _ => format!(r#"<div class="grid">{}</div>"#, figures.concat()),
    }
}

/// Returns an empty string if `body` is empty.
pub fn render_section(title: &str, body: &str) -> String {
    if body.is_empty() { String::new() } else { format!("<h2>{title}</h2>\n{body}\n") }
}

/// States how many items a limit has omitted, if any.
pub fn render_omitted_note(total_count: usize, shown_count: usize, noun: &str) -> String {
    match total_count.saturating_sub(shown_count) {
        0 => String::new(),
        count => format!(r#"<p class="note">Not shown: {count} more {noun}.</p>"#),
    }
}

/// The start of every report. The content security policy forbids scripts and network requests.
pub const SIGNATURE: &str = r#"<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">"#;

pub fn render_page(title: &str, body: &str) -> String {
    format!(
        r#"{SIGNATURE}
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title><style>{}</style></head>
<body><h1>{title}</h1>
{body}</body></html>
"#,
        include_str!("style.css"),
        title = format_cell(title),
    )
}
