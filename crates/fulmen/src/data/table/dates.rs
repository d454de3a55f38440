//! Parsing of dates, timestamps and durations into seconds.

use chrono::{Datelike, NaiveDate, NaiveTime};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub(super) const SECONDS_PER_DAY: f64 = 86_400.0;
/// `%B` also accepts abbreviated month names.
const UNAMBIGUOUS_FORMATS: [&str; 10] = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d.%m.%Y",
    "%d.%m.%y",
    "%d %B %Y",
    "%d-%B-%Y",
    "%d-%B-%y",
    "%B %d, %Y",
    "%B %d %Y",
];

/// The order of day and month in a date such as 01/02/2024.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum DateOrder {
    /// 01/02/2024 is 1 February.
    DayFirst,
    /// 01/02/2024 is 2 January.
    MonthFirst,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum TimeKind {
    /// Seconds since 1970-01-01. A value without a UTC offset is in UTC.
    Timestamp,
    /// A duration, or a time of day as the seconds since midnight.
    Duration,
}

impl TimeKind {
    pub fn parse(self, cell: &str, order: DateOrder) -> Option<f64> {
        match self {
            Self::Timestamp => parse_timestamp(cell, order),
            Self::Duration => parse_duration(cell),
        }
    }
}

/// Whether `cell` starts like 01/02 or 1-2, so that parsing it needs a [`DateOrder`].
pub(super) fn depends_on_order(cell: &str) -> bool {
    let rest = cell.trim_start_matches(|c: char| c.is_ascii_digit());
    cell.len() - rest.len() <= 2 && matches!(rest.as_bytes(), [b'/' | b'-', b'0'..=b'9', ..])
}

fn parse_timestamp(cell: &str, order: DateOrder) -> Option<f64> {
    let formats: &[&str] = match order {
        // Shorter cells with points, such as 1.2.10, are version numbers.
        _ if cell.len() < 8 && cell.contains('.') => &[],
        _ if !depends_on_order(cell) => &UNAMBIGUOUS_FORMATS,
        DateOrder::DayFirst => &["%d/%m/%Y", "%d/%m/%y", "%d-%m-%Y", "%d-%m-%y"],
        DateOrder::MonthFirst => &["%m/%d/%Y", "%m/%d/%y", "%m-%d-%Y", "%m-%d-%y"],
    };
    formats.iter().find_map(|format| {
        // `%Y` would read a two-digit day or year as a year of the first century.
        let (date, rest) = (NaiveDate::parse_and_remainder(cell, format).ok())
            .filter(|(date, _)| date.year() >= 1000)?;
        let midnight = date.and_time(NaiveTime::MIN).and_utc().timestamp() as f64;
        if rest.is_empty() {
            return Some(midnight);
        }
        let (seconds, zone) = parse_clock(rest.strip_prefix(['T', ' ', ','])?.trim_start())?;
        Some(midnight + seconds - parse_utc_offset(zone)?)
    })
}

/// Accepts `13:45`, `1:45:10 PM` and pandas' `2 days 03:00:00`.
fn parse_duration(cell: &str) -> Option<f64> {
    let (days, clock) = cell.split_once(" days").unwrap_or(("0", cell));
    let days = f64::from(days.parse::<i32>().ok()?);
    let (seconds, rest) = match clock {
        "" if !cell.is_empty() => (0.0, ""),
        _ => parse_clock(clock.trim_start_matches([' ', '+']))?,
    };
    rest.is_empty().then_some(days * SECONDS_PER_DAY + seconds)
}

/// Parses a leading `H:MM[:SS[.f]] [AM|PM]`, and returns its seconds and the remaining text.
fn parse_clock(text: &str) -> Option<(f64, &str)> {
    let rest = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == ':' || c == '.');
    let (hours, minutes) = text[..text.len() - rest.len()].split_once(':')?;
    let (minutes, seconds) = minutes.split_once(':').unwrap_or((minutes, "0"));
    let hours: u32 = hours.parse().ok()?;
    let minutes = minutes.parse::<u8>().ok().filter(|value| minutes.len() == 2 && *value < 60)?;
    let rest = rest.trim_start();
    let (hours, rest) = match rest.split_at_checked(2) {
        Some(("AM" | "am", rest)) => (hours % 12, rest),
        Some(("PM" | "pm", rest)) => (hours % 12 + 12, rest),
        _ => (hours, rest),
    };
    let minutes = f64::from(hours) * 60.0 + f64::from(minutes);
    Some((minutes * 60.0 + seconds.parse::<f64>().ok()?, rest.trim_start()))
}

fn parse_utc_offset(zone: &str) -> Option<f64> {
    let offset = zone.trim_start_matches("UTC").trim_start_matches("GMT");
    let Some(digits) = offset.strip_prefix(['+', '-']) else {
        return matches!(offset, "" | "Z").then_some(0.0);
    };
    let (hours, minutes) = digits.split_at_checked(2)?;
    let minutes: u8 = match minutes.trim_start_matches(':') {
        "" => 0,
        minutes => minutes.parse().ok()?,
    };
    let seconds = f64::from(hours.parse::<u8>().ok()?) * 3600.0 + f64::from(minutes) * 60.0;
    Some(if offset.starts_with('-') { -seconds } else { seconds })
}
