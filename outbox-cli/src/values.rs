//! The values of options, read in the same way from flags, variables and the config file.

use std::time::{Duration, SystemTime};

use clap::ValueEnum;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use txoutbox::admin::State;
use txoutbox::postgres::Field;

macro_rules! choices {
    ($($name:ident { $($choice:ident),* })*) => {$(
        #[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
        pub(crate) enum $name { $($choice),* }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                choice(&String::deserialize(deserializer)?).map_err(D::Error::custom)
            }
        }
    )*};
}
choices! {
    OnDead { Hold, Skip }
    AfterPublish { Mark, Delete, Archive }
    Source { Poll, Cdc }
    Start { Earliest, Latest }
    Masked { Key, Error }
    Preset { Debezium }
    Converter { String, Json, JsonWithSchemas }
}

fn choice<T: ValueEnum>(text: &str) -> Result<T, String> {
    T::from_str(text.trim(), true).map_err(|_| {
        let values = T::value_variants().iter().filter_map(T::to_possible_value);
        let names: Vec<_> = values.map(|value| value.get_name().to_owned()).collect();
        format!("{text:?} is not one of {}", names.join(", "))
    })
}

pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    // `M` is months to the parser, and minutes to most people.
    if text.trim().ends_with('M') {
        return Err("`M` is ambiguous; write `m` for minutes, or use days".to_owned());
    }
    humantime::parse_duration(&text.trim().to_lowercase())
        .map_err(|cause| format!("{cause}; write it like 500ms, 60s or 7d"))
}

pub(crate) const FOREVER: Duration = Duration::MAX;

pub(crate) fn finite(retention: Option<Duration>) -> Option<Duration> {
    retention.filter(|&retention| retention != FOREVER)
}

pub(crate) fn retention(text: &str) -> Result<Duration, String> {
    match text.trim() {
        "0" => {
            Err("`0` is ambiguous; write `forever` to keep everything, or `0s` to keep nothing".to_owned())
        }
        word if word.eq_ignore_ascii_case("forever") => Ok(FOREVER),
        _ => duration(text),
    }
}

fn parsed<'de, D: Deserializer<'de>>(
    from: D,
    parse: fn(&str) -> Result<Duration, String>,
) -> Result<Option<Duration>, D::Error> {
    let text = String::deserialize(from)
        .map_err(|_| D::Error::custom("a duration is a string with a unit, like \"60s\""))?;
    parse(&text).map(Some).map_err(D::Error::custom)
}

pub(crate) fn file_duration<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
    parsed(from, duration)
}

pub(crate) fn file_retention<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
    parsed(from, retention)
}

pub(crate) fn time(text: &str) -> Result<SystemTime, String> {
    let ago = || SystemTime::now().checked_sub(duration(text).ok()?);
    let time = text.trim().parse::<jiff::Timestamp>().ok().map(SystemTime::from).or_else(ago);
    time.ok_or_else(|| {
        "write a time with its offset, like 2030-01-31T12:00:00Z, or how long ago, like 2h".to_owned()
    })
}

pub(crate) fn states(text: &str) -> Result<&'static [State], String> {
    if text.trim().eq_ignore_ascii_case("all") {
        return Ok(State::ALL);
    }
    let state: State = text.trim().parse().map_err(|error| format!("{error}, or all"))?;
    Ok(State::ALL.chunks(1).find(|one| one[0] == state).unwrap_or_default())
}

pub(crate) fn mapping(text: &str) -> Result<(Field, String), String> {
    let (field, column) = text.split_once('=').ok_or("write it as FIELD=COLUMN")?;
    Ok((field.trim().parse().map_err(|error| format!("{error}"))?, column.trim().to_owned()))
}
