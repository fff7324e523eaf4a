//! Chooses the entries that a command is about, and works out the settings of each.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::credentials;
use super::file::File;
use super::layer::Layer;
use super::settings::Settings;
use crate::error::usage;

/// Which of the file's `[[outboxes]]` and `[[consumers]]` a command is about.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Entries {
    Outboxes,
    Consumers,
    All,
    /// The one that `--outbox` or `--consumer` names, or else the outboxes.
    Named,
}

/// Where a command's settings come from.
pub(crate) struct Sources {
    pub flags: Layer,
    pub file: Option<PathBuf>,
    /// The name that `--outbox` gives.
    pub only: Option<String>,
    pub entries: Entries,
    /// Only a command that talks to brokers can send them the wrong credentials.
    pub uses_brokers: bool,
}

impl Sources {
    /// Reads the file. A setting comes from the flags, or else from the entry, or else from the top of the file.
    pub(crate) fn resolve(&self) -> Result<Vec<Settings>> {
        let file = self.file.as_deref().map(File::read).transpose()?.unwrap_or_default();
        self.check_consumer_is_listed(&file)?;
        let entries = self.choose(&file);
        self.check_flags_suit_all(&entries)?;
        let mut fallback = Layer::default();
        if let Ok(url) = std::env::var("DATABASE_URL") {
            fallback.set("database", url);
        }

        let mut chosen = Vec::new();
        for entry in &entries {
            let settings =
                self.flags.over(entry).over(&inherited(entry, &file)).over(&fallback).settings()?;
            if self.only.as_ref().is_some_and(|name| settings.name() != name) {
                continue;
            }
            // The flag and `inbox:` are trimmed, so they would name another consumer than this.
            if let Some(name) = settings.consumer().filter(|name| name.trim() != *name) {
                return Err(usage(format!(
                    "the consumer's name {name:?} has white space around it; remove that"
                )));
            }
            if self.uses_brokers {
                check_credentials(&settings, entry, &file)?;
            }
            chosen.push(settings);
        }
        let name = self.only.as_deref().unwrap_or_default();
        ensure!(!chosen.is_empty(), usage(format!("the config file has no outbox named {name:?}")));
        Ok(chosen)
    }

    /// There is always one, because an empty entry stands for the top of a file that lists no outboxes.
    fn choose(&self, file: &File) -> Vec<Layer> {
        let wanted = self.only.as_deref().or(self.flags.text("consumer"));
        let mut named = file.consumers.clone();
        named.retain(|entry| wanted.is_some_and(|name| is_named(entry, name)));
        let only_consumes = !file.consumers.is_empty() && !file.top.has("publish") && !file.top.has("routes");
        let mut outboxes = file.outboxes.clone();
        if outboxes.is_empty() && !(only_consumes && self.entries == Entries::All) {
            outboxes.push(Layer::default());
        }
        match self.entries {
            Entries::Consumers | Entries::Named if !named.is_empty() => named,
            Entries::Consumers if !file.consumers.is_empty() && wanted.is_none() => file.consumers.clone(),
            Entries::All => [outboxes, file.consumers.clone()].concat(),
            _ => outboxes,
        }
    }

    /// A misspelt name would start a new consumer, which sends to the relays' broker at the top of the file.
    fn check_consumer_is_listed(&self, file: &File) -> Result<()> {
        let Some(name) = self.flags.text("consumer") else { return Ok(()) };
        let needs_an_entry = self.entries == Entries::Consumers
            && self.only.is_none()
            && !self.flags.has("publish")
            && !file.consumers.is_empty();
        let is_listed = file.top.text("consumer") == Some(name)
            || file.consumers.iter().any(|entry| is_named(entry, name));
        ensure!(
            is_listed || !needs_an_entry,
            usage(format!(
                "the config file has no consumer named {name:?}; check its spelling, or give --publish"
            ))
        );
        Ok(())
    }

    fn check_flags_suit_all(&self, entries: &[Layer]) -> Result<()> {
        if entries.len() < 2 || self.only.is_some() {
            return Ok(());
        }
        for option in ["database", "table", "consumer", "publish"] {
            let differs = option == "database" || entries.iter().any(|entry| entry.has(option));
            ensure!(
                !(differs && self.flags.has(option)),
                usage(format!(
                    "--{option}, or its variable, would replace several outboxes' own; add --outbox NAME"
                ))
            );
        }
        Ok(())
    }
}

fn is_named(consumer: &Layer, name: &str) -> bool {
    consumer.text("name") == Some(name) || consumer.text("consumer") == Some(name)
}

/// What the top of the file offers an entry.
fn inherited(entry: &Layer, file: &File) -> Layer {
    let mut top = file.top.clone();
    // A topic that a consumer's routes miss must not go back to the relays' broker.
    if entry.has("consumer") && entry.has("routes") {
        top.remove("publish");
    }
    top
}

/// All the entries that take a section count, since other processes may run them.
fn check_credentials(settings: &Settings, entry: &Layer, file: &File) -> Result<()> {
    for section in credentials::Section::ALL {
        let mut sharing = Vec::new();
        if entry.has(section.name()) {
            sharing.push(entry.over(&inherited(entry, file)).settings()?);
        } else if file.top.has(section.name()) {
            let mut top = file.top.clone();
            top.remove("name");
            sharing.push(top.settings()?);
            for other in file.entries().filter(|other| !other.has(section.name())) {
                sharing.push(other.settings()?);
            }
        }
        credentials::check(section, settings, &sharing)?;
    }
    Ok(())
}
