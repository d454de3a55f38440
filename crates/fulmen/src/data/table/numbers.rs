//! Parsing of numbers in spreadsheet formats.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Missing-value markers in numeric and date columns. They are matched case-insensitively.
pub(super) const MISSING_NUMBERS: [&str; 15] =
    ["", "na", "n/a", "nan", "nat", "null", "none", "<na>", "\\n", "?", "-", "–", "—", ".", "#n/a"];
const CURRENCY_SYMBOLS: [char; 8] = ['$', '€', '£', '¥', '₹', '₩', '₽', '₺'];
const GROUP_SEPARATORS: [char; 5] = [' ', '\u{a0}', '\u{202f}', '\'', '’'];

/// The separator between a number's integer part and its fraction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum DecimalMark {
    /// As in 1,234.5.
    #[serde(alias = ".")]
    Point,
    /// As in 1.234,5.
    #[serde(alias = ",")]
    Comma,
}

pub(super) fn is_missing_number(cell: &str) -> bool {
    MISSING_NUMBERS.iter().any(|marker| marker.eq_ignore_ascii_case(cell))
}

/// Whether `cell` parses with either decimal mark.
pub(super) fn is_number(cell: &str) -> bool {
    DecimalMark::Point.parse(cell).or_else(|| DecimalMark::Comma.parse(cell)).is_some()
}

fn strip_currency(text: &str) -> &str {
    text.trim_matches(|c: char| CURRENCY_SYMBOLS.contains(&c) || c.is_whitespace())
}

/// Whether the digit groups follow Western or Indian grouping.
fn is_valid_grouping(groups: &[&str]) -> bool {
    let [first, middle @ .., last] = groups else { return true };
    (1..=3).contains(&first.len())
        && !first.starts_with('0')
        && middle.iter().all(|group| (2..=3).contains(&group.len()))
        && last.len() == 3
}

impl DecimalMark {
    pub(super) fn parse(self, cell: &str) -> Option<f64> {
        let is_plain = self == Self::Point || !cell.contains('.');
        cell.parse().ok().filter(|_| is_plain).or_else(|| self.parse_formatted(cell))
    }

    /// Accepts thousands separators, currency symbols, percentages and accounting-style negatives.
    fn parse_formatted(self, cell: &str) -> Option<f64> {
        if !cell.bytes().any(|byte| byte.is_ascii_digit()) {
            return None;
        }
        let text = strip_currency(cell);
        let negated = (text.strip_prefix(['-', '−']).or_else(|| text.strip_suffix('-')))
            .or_else(|| text.strip_prefix('(')?.strip_suffix(')'));
        let text = strip_currency(negated.or(text.strip_prefix('+')).unwrap_or(text));
        let percentage = text.strip_suffix('%').map(str::trim_end);
        let text = percentage.unwrap_or(text);

        let (mark, separator) = if self == Self::Point { ('.', ',') } else { (',', '.') };
        let (integer, fraction) = text.split_once(mark).unwrap_or((text, ""));
        let groups: Vec<_> =
            integer.split(|c| c == separator || GROUP_SEPARATORS.contains(&c)).collect();
        let is_digits = groups.iter().all(|group| group.bytes().all(|byte| byte.is_ascii_digit()));
        // An exponent parses 12.3% to the same bits as 0.123. A division by 100 does not.
        let exponent = if percentage.is_some() { "e-2" } else { "" };
        let sign = if negated.is_some() { "-" } else { "" };
        let parse_plain = || format!("{sign}{}.{fraction}{exponent}", groups.concat()).parse().ok();
        (is_digits && is_valid_grouping(&groups)).then(parse_plain)?
    }
}

/// What a column's cells imply about its decimal mark.
#[derive(Clone, Copy, Default)]
pub(super) struct DecimalEvidence {
    /// The majority mark among the unambiguous cells.
    pub mark: Option<DecimalMark>,
    /// The first row whose value depends on the mark, such as 1,234.
    pub ambiguous_row: Option<usize>,
}

impl DecimalEvidence {
    pub fn collect<'a>(cells: impl Iterator<Item = &'a str>) -> Self {
        const SAMPLE_SIZE: usize = 50;
        let (mut point_count, mut comma_count, mut ambiguous_row) = (0, 0, None);
        for (row, cell) in cells.enumerate().filter(|(_, cell)| cell.contains(['.', ','])) {
            match [DecimalMark::Point, DecimalMark::Comma].map(|mark| mark.parse(cell)) {
                [Some(_), None] => point_count += 1,
                [None, Some(_)] => comma_count += 1,
                [Some(a), Some(b)] if a != b => ambiguous_row = ambiguous_row.or(Some(row)),
                _ => {}
            }
            if point_count + comma_count == SAMPLE_SIZE {
                break;
            }
        }
        let mark = if point_count >= comma_count { DecimalMark::Point } else { DecimalMark::Comma };
        Self { mark: (point_count + comma_count > 0).then_some(mark), ambiguous_row }
    }
}
