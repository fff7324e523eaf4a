//! Settings are merged by their keys, so the merge needs no list of them.

use anyhow::Result;
use serde::Serialize;

use super::settings::Settings;
use crate::error::usage;

/// The settings that one place gives: the flags and variables, an entry of the config file, or its top.
#[derive(Clone, Default)]
pub(crate) struct Layer(toml::Table);

impl Layer {
    /// The flags of a group that were given.
    pub(crate) fn of(flags: &impl Serialize) -> Result<Self> {
        toml::Table::try_from(flags).map(Self).map_err(usage)
    }

    /// Adds what only `lower` gives.
    pub(crate) fn over(&self, lower: &Self) -> Self {
        let mut merged = lower.clone();
        // A password goes only to the database that it was written for.
        if self.has("database") && lower.has("database") {
            merged.remove("database_password");
        }
        merged.0.extend(self.0.clone());
        merged
    }

    pub(crate) fn settings(&self) -> Result<Settings> {
        self.0.clone().try_into().map_err(usage)
    }

    pub(super) fn has(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    pub(super) fn text(&self, key: &str) -> Option<&str> {
        self.0.get(key)?.as_str()
    }

    pub(super) fn set(&mut self, key: &str, value: impl Into<toml::Value>) {
        self.0.insert(key.to_owned(), value.into());
    }

    pub(super) fn remove(&mut self, key: &str) {
        self.0.remove(key);
    }
}
