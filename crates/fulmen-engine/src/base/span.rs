//! The type of all intervals and limits.

use crate::config_error;
use anyhow::{Error, Result};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::{self, Deserializer, MapAccess, Visitor};
use serde::{Deserialize, Serialize, Serializer};
use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

/// A length of training. As in Lightning, an integer counts batches and a float is a fraction
/// of an epoch, so `1` and `1.0` differ.
///
/// ```
/// # use fulmen_engine::base::Span;
/// assert_eq!("500 steps".parse::<Span>()?, Span::Steps(500));
/// assert_eq!("25%".parse::<Span>()?, Span::Share(0.25));
/// assert_eq!("1.5 h".parse::<Span>()?, "90 min".parse()?);
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Span {
    /// Optimizer steps, one per accumulation window.
    Steps(u64),
    /// Batches from the loader.
    Batches(u64),
    /// Whole epochs.
    Epochs(u64),
    /// A fraction of an epoch, from 0 to 1.
    Share(f64),
    /// Wall-clock time.
    Time(Duration),
}

/// The progress of a training in each unit of [`Span`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Clock {
    /// The number of optimizer steps.
    pub steps: u64,
    /// The number of training batches, over all epochs.
    pub batches: u64,
    /// The number of finished epochs.
    pub epochs: u64,
    /// The training time, over all resumes.
    pub time: Duration,
}

impl Span {
    pub(crate) fn is_zero(self) -> bool {
        match self {
            Span::Steps(n) | Span::Batches(n) | Span::Epochs(n) => n == 0,
            Span::Share(fraction) => fraction == 0.0,
            Span::Time(time) => time.is_zero(),
        }
    }

    /// Whether an interval of this length has ended between the readings `from` and `to`.
    /// `epoch_batches` is the length of an epoch, if it is known.
    pub fn has_passed(self, from: Clock, to: Clock, epoch_batches: Option<u64>) -> bool {
        let crosses_multiple =
            |from: u64, to: u64, every: u64| from / every.max(1) != to / every.max(1);
        match (self, epoch_batches) {
            (Span::Steps(n), _) => crosses_multiple(from.steps, to.steps, n),
            (Span::Batches(n), _) => crosses_multiple(from.batches, to.batches, n),
            (Span::Epochs(n), _) => crosses_multiple(from.epochs, to.epochs, n),
            (Span::Share(fraction), Some(total)) => {
                crosses_multiple(from.batches, to.batches, count_fraction_batches(fraction, total))
            }
            (Span::Share(_), None) => from.epochs != to.epochs,
            (Span::Time(time), _) => to.time.saturating_sub(from.time) >= time,
        }
    }
}

/// The number of batches in a fraction of an epoch, and at least 1.
pub(crate) fn count_fraction_batches(fraction: f64, batches: u64) -> u64 {
    // Without the epsilon, 0.29 of 100 would round down to 28.
    ((fraction * batches as f64 + 1e-9) as u64).clamp(1, batches.max(1))
}

fn get_unit_seconds(unit: &str) -> Option<f64> {
    Some(match unit {
        "ms" | "millisecond" | "milliseconds" => 1e-3,
        "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
        "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
        "h" | "hr" | "hrs" | "hour" | "hours" => 3600.0,
        "d" | "day" | "days" => 86_400.0,
        "w" | "week" | "weeks" => 604_800.0,
        _ => return None,
    })
}

fn create_time(seconds: f64) -> Option<Span> {
    Duration::try_from_secs_f64(seconds).ok().map(Span::Time)
}

fn create_fraction(fraction: f64) -> Option<Span> {
    (0.0..=1.0).contains(&fraction).then_some(Span::Share(fraction))
}

fn parse_span(text: &str) -> Option<Span> {
    if let [days, hours, minutes, seconds] = text.split(':').collect::<Vec<_>>()[..] {
        let parse_part =
            |text: &str, unit| Some(f64::from(text.parse::<u32>().ok()?) * get_unit_seconds(unit)?);
        return create_time(
            parse_part(days, "d")?
                + parse_part(hours, "h")?
                + parse_part(minutes, "m")?
                + parse_part(seconds, "s")?,
        );
    }
    let unit_start = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, unit) = (&text[..unit_start], text[unit_start..].trim());
    // A unit alone, as in Lightning's `interval: step`, means one of it.
    let number = if number.is_empty() && !unit.is_empty() { "1" } else { number };
    match unit {
        "" => {
            number.parse().ok().map(Span::Batches).or_else(|| create_fraction(number.parse().ok()?))
        }
        "%" => create_fraction(number.parse::<f64>().ok()? / 100.0),
        "step" | "steps" => number.parse().ok().map(Span::Steps),
        "batch" | "batches" => number.parse().ok().map(Span::Batches),
        "epoch" | "epochs" => {
            number.parse().ok().map(Span::Epochs).or_else(|| create_fraction(number.parse().ok()?))
        }
        unit => create_time(number.parse::<f64>().ok()? * get_unit_seconds(unit)?),
    }
}

const EXPECTED_FORMS: &str = "a length such as `500 steps`, `2 epochs`, `30 min`, an integer number of \
    batches, or a fraction of an epoch from 0.0 to 1.0";

impl FromStr for Span {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse_span(&text.trim().to_lowercase())
            .ok_or_else(|| config_error!("`{text}` is not {EXPECTED_FORMS}"))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Span::Steps(n) => write!(f, "{n} steps"),
            Span::Batches(n) => write!(f, "{n} batches"),
            Span::Epochs(n) => write!(f, "{n} epochs"),
            Span::Share(fraction) => write!(f, "{fraction:?}"),
            Span::Time(time) if time.as_nanos().is_multiple_of(60_000_000_000) => {
                write!(f, "{} min", time.as_secs() / 60)
            }
            Span::Time(time) => write!(f, "{} s", time.as_secs_f64()),
        }
    }
}

impl From<u64> for Span {
    fn from(batches: u64) -> Self {
        Span::Batches(batches)
    }
}

impl From<f64> for Span {
    fn from(fraction: f64) -> Self {
        Span::Share(fraction)
    }
}

impl From<Duration> for Span {
    fn from(time: Duration) -> Self {
        Span::Time(time)
    }
}

impl Serialize for Span {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match *self {
            Span::Batches(n) => serializer.serialize_u64(n),
            Span::Share(fraction) => serializer.serialize_f64(fraction),
            _ => serializer.collect_str(self),
        }
    }
}

struct SpanVisitor;

impl<'de> Visitor<'de> for SpanVisitor {
    type Value = Span;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(EXPECTED_FORMS)
    }

    fn visit_u64<E: de::Error>(self, batches: u64) -> Result<Span, E> {
        Ok(Span::Batches(batches))
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<Span, E> {
        create_fraction(value).ok_or_else(|| E::invalid_value(de::Unexpected::Float(value), &self))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Span, E> {
        text.parse().map_err(E::custom)
    }

    /// Lightning's `{days: 1, hours: 5}`.
    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Span, A::Error> {
        let mut seconds = 0.0;
        while let Some((unit, count)) = map.next_entry::<String, f64>()? {
            let unknown =
                || de::Error::unknown_field(&unit, &["days", "hours", "minutes", "seconds"]);
            seconds += count * get_unit_seconds(&unit).ok_or_else(unknown)?;
        }
        create_time(seconds)
            .ok_or_else(|| de::Error::invalid_value(de::Unexpected::Float(seconds), &self))
    }
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(SpanVisitor)
    }
}

impl JsonSchema for Span {
    fn schema_name() -> Cow<'static, str> {
        "Span".into()
    }

    fn inline_schema() -> bool {
        true
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": ["string", "number", "object"] })
    }
}
