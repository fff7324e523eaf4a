//! Reads the config file, and checks each key where its line is still known.

use std::ops::Range;
use std::path::Path;

use anyhow::{Result, ensure};
use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer, ValueDeserializer};

use super::layer::Layer;
use super::settings::Settings;
use crate::error::usage;

/// These belong to the process, so an entry cannot have its own.
const PROCESS_WIDE: [&str; 4] = ["listen", "mask", "until_empty", "max_runtime"];
const BELONGS_AT_THE_TOP: &str =
    "listen, mask, until_empty, max_runtime, outboxes and consumers belong at the top of the config file";

#[derive(Default)]
pub(super) struct File {
    pub top: Layer,
    pub outboxes: Vec<Layer>,
    /// Each has a `consumer` and `routes`, which may be empty.
    pub consumers: Vec<Layer>,
}

/// What is wrong with the file, and at which bytes.
struct Mistake {
    span: Range<usize>,
    message: String,
}

impl From<toml::de::Error> for Mistake {
    /// The parser's full message shows the line, and a wrong value, and either may hold a password.
    fn from(error: toml::de::Error) -> Self {
        let message = match error.message().rsplit_once(", expected ") {
            Some((_, "u16" | "u32" | "u64" | "usize")) => {
                "expected a positive whole number, without quotes".to_owned()
            }
            Some((found, expected)) if found.starts_with("invalid ") => format!("expected {expected}"),
            _ => error.message().to_owned(),
        };
        Self { span: error.span().unwrap_or_default(), message }
    }
}

impl File {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(path)
            .map_err(|cause| usage(format!("cannot read {}: {cause}", path.display())))?;
        let mut file = Self::parse(&text).map_err(|mistake| {
            let line = text.get(..mistake.span.start).unwrap_or_default().matches('\n').count() + 1;
            usage(format!("{}, line {line}: {}", path.display(), mistake.message))
        })?;
        file.check_entries()?;
        file.consumers.iter_mut().try_for_each(complete_consumer)?;
        Ok(file)
    }

    fn parse(text: &str) -> Result<Self, Mistake> {
        let mut top = DeTable::parse(text)?.into_inner();
        let outboxes = entries(top.remove("outboxes"))?;
        let consumers = entries(top.remove("consumers"))?;
        Ok(Self { top: layer(top)?, outboxes, consumers })
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = &Layer> {
        self.outboxes.iter().chain(&self.consumers)
    }

    fn check_entries(&self) -> Result<()> {
        let mut names = Vec::new();
        for entry in self.entries() {
            let name = entry.text("name").unwrap_or_default();
            let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
            ensure!(
                !name.is_empty() && is_plain && !names.contains(&name),
                usage(
                    "each of [[outboxes]] needs its own `name`, of letters, digits, `_` and `-`, and so does each of [[consumers]]"
                )
            );
            names.push(name);
            ensure!(!PROCESS_WIDE.iter().any(|key| entry.has(key)), usage(BELONGS_AT_THE_TOP));
        }
        Ok(())
    }
}

fn complete_consumer(entry: &mut Layer) -> Result<()> {
    ensure!(
        entry.has("publish") || entry.has("routes"),
        usage("each of [[consumers]] needs its own `publish` or `routes`; those at the top are the relays'")
    );
    let mut defaults = Layer::default();
    defaults.set("consumer", entry.text("name").unwrap_or_default());
    defaults.set("routes", toml::value::Array::new());
    *entry = entry.over(&defaults);
    Ok(())
}

fn entries(list: Option<Spanned<DeValue<'_>>>) -> Result<Vec<Layer>, Mistake> {
    let Some(list) = list else { return Ok(Vec::new()) };
    let not_tables = || Mistake { span: list.span(), message: "expected a list of tables".to_owned() };
    let mut entries = Vec::new();
    for entry in list.get_ref().as_array().ok_or_else(not_tables)?.iter() {
        entries.push(layer(entry.get_ref().as_table().ok_or_else(not_tables)?.clone())?);
    }
    Ok(entries)
}

/// serde forgets where a key of a flattened group was, so each key is tried by itself.
fn layer(table: DeTable<'_>) -> Result<Layer, Mistake> {
    let mut layer = Layer::default();
    for (written, value) in table {
        let mistake = |message| Mistake { span: written.span(), message };
        let key = written.get_ref().replace('-', "_");
        if key == "outboxes" || key == "consumers" {
            return Err(mistake(BELONGS_AT_THE_TOP.to_owned()));
        }
        if layer.has(&key) {
            return Err(mistake(format!("duplicate field `{key}`")));
        }
        let mut alone = DeTable::new();
        alone.insert(Spanned::new(written.span(), key.clone().into()), value.clone());
        let settings = Settings::deserialize(Deserializer::from(Spanned::new(written.span(), alone)))?;
        if !settings.unknown.is_empty() {
            return Err(mistake(format!(
                "unknown field `{}`; the file takes the options of `outbox consume --help`",
                written.get_ref()
            )));
        }
        layer.set(&key, toml::Value::deserialize(ValueDeserializer::from(value))?);
    }
    Ok(layer)
}
