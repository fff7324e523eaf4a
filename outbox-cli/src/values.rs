//! The values of options, read in the same way from flags, variables and the config file.

use std::str::FromStr;
use std::time::{Duration, SystemTime};

use clap::ValueEnum;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use txoutbox::admin::{Rewind, State};
use txoutbox::postgres::Field;

/// Declares an enum whose values the config file spells as the flags do, in any letter case.
macro_rules! choice {
    ($name:ident { $($value:ident),* }) => {
        #[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
        #[serde(rename_all = "kebab-case")]
        pub(crate) enum $name { $($value),* }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                choice(&String::deserialize(deserializer)?).map_err(D::Error::custom)
            }
        }
    };
}
choice!(OnDead { Hold, Skip });
choice!(OnGap { Record, Hold, Ignore });
choice!(AfterPublish { Mark, Delete, Archive });
choice!(Source { Poll, Cdc });
choice!(Start { Earliest, Latest });
choice!(Masked { Key, Error });
choice!(Preset { Debezium });
choice!(Converter { String, Json, JsonWithSchemas });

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

/// A duration, written like `60s`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Period(pub Duration);

impl FromStr for Period {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        duration(text).map(Self)
    }
}

impl Serialize for Period {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{}s {}ns", self.0.as_secs(), self.0.subsec_nanos()))
    }
}

impl<'de> Deserialize<'de> for Period {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parse_with_unit(deserializer)
    }
}

/// How long something is kept: a duration, or `forever`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Retention(pub Duration);

impl Retention {
    const FOREVER: Self = Self(Duration::MAX);

    pub(crate) fn finite(self) -> Option<Duration> {
        (self != Self::FOREVER).then_some(self.0)
    }
}

impl FromStr for Retention {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim() {
            "0" => {
                Err("`0` is ambiguous; write `forever` to keep everything, or `0s` to keep nothing"
                    .to_owned())
            }
            word if word.eq_ignore_ascii_case("forever") => Ok(Self::FOREVER),
            _ => duration(text).map(Self),
        }
    }
}

impl Serialize for Retention {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.finite() {
            Some(duration) => Period(duration).serialize(serializer),
            None => serializer.serialize_str("forever"),
        }
    }
}

impl<'de> Deserialize<'de> for Retention {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parse_with_unit(deserializer)
    }
}

fn parse_with_unit<'de, T: FromStr<Err = String>, D: Deserializer<'de>>(from: D) -> Result<T, D::Error> {
    let text = String::deserialize(from)
        .map_err(|_| D::Error::custom("a duration is a string with a unit, like \"60s\""))?;
    text.parse().map_err(D::Error::custom)
}

pub(crate) fn time(text: &str) -> Result<SystemTime, String> {
    let ago = || SystemTime::now().checked_sub(duration(text).ok()?);
    let time = text.trim().parse::<jiff::Timestamp>().and_then(SystemTime::try_from).ok().or_else(ago);
    time.ok_or_else(|| {
        "write a time with its offset, like 2030-01-31T12:00:00Z, or how long ago, like 2h".to_owned()
    })
}

pub(crate) fn rewind(text: &str) -> Result<Rewind, String> {
    let text = text.trim();
    let parts = Vec::from_iter(text.split('-'));
    if ["start", "earliest"].iter().any(|word| word.eq_ignore_ascii_case(text)) {
        Ok(Rewind::Start)
    } else if parts.len() <= 2 && parts.iter().all(|part| part.parse::<u64>().is_ok()) {
        Ok(Rewind::Position(text.to_owned()))
    } else {
        time(text).map(Rewind::Time).map_err(|hint| format!("{hint}; or `start`, or a position"))
    }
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
