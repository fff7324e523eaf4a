//! The values of options, read in the same way from flags, variables and the config file.

use std::convert::Infallible;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use clap::ValueEnum;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use txoutbox::admin::State;
use txoutbox_sql::Field;

use crate::usage;

/// A text that is never shown, and that the config file may take from elsewhere.
#[derive(Clone, Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "expected a string, { env = \"NAME\" } or { file = \"path\" }"
)]
pub(crate) enum Secret {
    Text(String),
    Env { env: String },
    File { file: String },
}

impl Secret {
    /// Without the line end that files and some shells add.
    pub(crate) fn reveal(&self) -> Result<String> {
        let text = match self {
            Self::Text(text) => text.clone(),
            Self::Env { env } => {
                std::env::var(env).map_err(|_| usage(format!("the variable {env} is not set")))?
            }
            Self::File { file } => std::fs::read_to_string(file)
                .map_err(|cause| usage(format!("cannot read {file}: {cause}")))?,
        };
        Ok(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned())
    }

    /// The URL, with its scheme in lower case, and that scheme.
    pub(crate) fn url(&self) -> Result<(String, String)> {
        let text = self.reveal()?;
        let (scheme, rest) = text.trim().split_once(':').unwrap_or_default();
        let scheme = scheme.to_ascii_lowercase();
        if rest.strip_prefix("//").unwrap_or_default().split("://").any(may_cut_a_password) {
            return Err(usage(format!(
                "a URL is ambiguous; {ENCODE_THE_PASSWORD}, and any `@` after the host"
            )));
        }
        Ok((format!("{scheme}:{rest}"), scheme))
    }
}

pub(crate) const ENCODE_THE_PASSWORD: &str = "percent-encode any `/`, `#`, `?` or `@` in the password";

/// Whether an `@` comes after what reads as the host. A piece of the password would then be taken for
/// that, and be logged and looked up.
fn may_cut_a_password(after_scheme: &str) -> bool {
    let (authority, rest) =
        after_scheme.split_at(after_scheme.find(['/', '?', '#']).unwrap_or(after_scheme.len()));
    let (path, query) = rest.split_once('?').unwrap_or((rest, ""));
    let first_name = query.split('=').next().unwrap_or_default();
    (authority.contains('@') || rest.starts_with('#')) && (path.contains('@') || first_name.contains('@'))
}

impl FromStr for Secret {
    type Err = Infallible;
    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(Self::Text(text.to_owned()))
    }
}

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_refused_only_if_its_host_could_be_a_piece_of_the_password() {
        let read = |url: &str| Secret::Text(url.to_owned()).url();
        for url in [
            "postgres://u:P@ss#1@db/d",
            "mysql://u:P@ss/1=@db/d",
            "amqp://u:P@ss?1@mq",
            "https://u:12#34@h",
            "nats://a,nats://u:P@ss//1@b",
        ] {
            assert!(read(url).unwrap_err().to_string().contains("percent-encode"), "{url}");
        }
        for url in [
            "postgres://u:P@ss@db/d?application_name=me@here",
            "nats://u:p@a,nats://u:p@b",
            "https://h:8080/@me",
            "sqlite:///home/a@b/c@d.db",
            "kafka://h?sasl.username=a@b",
        ] {
            assert_eq!(read(url).unwrap().0, url);
        }
    }
}
