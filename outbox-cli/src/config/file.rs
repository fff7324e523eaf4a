//! Reads the config file, and works out the settings of each outbox and consumer in it.

use std::path::Path;

use anyhow::Result;

use super::Settings;
use super::credentials::{self, Written};
use crate::secrets::Secret;
use crate::usage;

/// Which of the file's `[[outboxes]]` and `[[consumers]]` a command is about.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Entries {
    Outboxes,
    Consumers,
    All,
    /// The one that `--outbox` or `--consumer` names, or else the outboxes.
    Named,
}

impl Settings {
    /// The settings of each entry: these, then the entry's own, then the file's.
    pub(crate) fn resolve(
        self,
        file: Option<&Path>,
        only: Option<&str>,
        entries: Entries,
        uses_brokers: bool,
    ) -> Result<Vec<Self>> {
        let mut file = file.map(Self::read).transpose()?.unwrap_or_default();
        if entries == Entries::Consumers && only.is_none() && self.publish.is_none() {
            file.check_has_consumer(self.consumer.as_deref())?;
        }
        let listed = [file.outboxes.clone(), file.consumers.clone()].concat();
        let outboxes = file.take_entries(entries, only.or(self.consumer.as_deref()))?;
        let several = outboxes.len() > 1 && only.is_none();
        let has_own = |given: fn(&Self) -> bool| several && given(&self) && outboxes.iter().any(given);
        for (option, clashes) in [
            ("database", several && self.database.is_some()),
            ("table", has_own(|settings| settings.table.is_some())),
            ("consumer", has_own(|settings| settings.consumer.is_some())),
            ("publish", has_own(|settings| settings.publish.is_some())),
        ] {
            if clashes {
                return Err(usage(format!(
                    "--{option}, or its variable, would replace several outboxes' own; add --outbox NAME"
                )));
            }
        }
        let fallback =
            Self { database: std::env::var("DATABASE_URL").ok().map(Secret::Text), ..Self::default() };
        let complete = |own: Self| {
            // A topic that a consumer's routes miss must not go back to the relays' broker.
            let is_listed = own.consumer.is_some() && own.routes.is_some();
            let top = Self { publish: file.publish.clone().filter(|_| !is_listed), ..file.clone() };
            Written { completed: own.clone().or(top), own }
        };
        let all = Vec::from_iter(listed.into_iter().map(complete));
        let mut chosen = Vec::new();
        for entry in outboxes.into_iter().map(complete) {
            let settings = self.clone().or(entry.completed.clone()).or(fallback.clone());
            if only.is_none_or(|name| settings.name() == name) {
                if uses_brokers {
                    credentials::check(&settings, &entry, &file, &all)?;
                }
                chosen.push(settings);
            }
        }
        if chosen.is_empty() {
            return Err(usage(format!("the config file has no outbox named {:?}", only.unwrap_or_default())));
        }
        // The flag and `inbox:` are trimmed, so they would name another consumer than this.
        if let Some(name) = chosen.iter().flat_map(|one| &one.consumer).find(|name| name.trim() != *name) {
            return Err(usage(format!(
                "the consumer's name {name:?} has white space around it; remove that"
            )));
        }
        Ok(chosen)
    }

    /// A misspelt name would start a new consumer, which sends to the relays' broker at the top of the file.
    fn check_has_consumer(&self, named: Option<&str>) -> Result<()> {
        let Some(named) = named.filter(|_| !self.consumers.is_empty()) else { return Ok(()) };
        let listed = self.consumers.iter().flat_map(|entry| [&entry.name, &entry.consumer]);
        if listed.chain([&self.consumer]).flatten().any(|name| name == named) {
            return Ok(());
        }
        Err(usage(format!(
            "the config file has no consumer named {named:?}; check its spelling, or give --publish"
        )))
    }

    /// Never none, because the top of the file can be one too.
    fn take_entries(&mut self, entries: Entries, named: Option<&str>) -> Result<Vec<Self>> {
        let (mut outboxes, mut consumers) =
            (std::mem::take(&mut self.outboxes), std::mem::take(&mut self.consumers));
        check(&Vec::from_iter(outboxes.iter().chain(&consumers)))?;
        for consumer in &mut consumers {
            if consumer.publish.is_none() && consumer.routes.is_none() {
                return Err(usage(
                    "each of [[consumers]] needs its own `publish` or `routes`; those at the top are the relays'",
                ));
            }
            consumer.consumer = consumer.consumer.take().or(consumer.name.clone());
            consumer.routes.get_or_insert_default();
        }
        let is_named = |consumer: &Self| {
            [&consumer.name, &consumer.consumer].iter().any(|name| name.as_deref() == named)
        };
        let only_consumes = !consumers.is_empty() && self.publish.is_none() && self.routes.is_none();
        if outboxes.is_empty() && !(only_consumes && entries == Entries::All) {
            outboxes.push(Self::default());
        }
        Ok(match entries {
            Entries::Consumers | Entries::Named if consumers.iter().any(is_named) => {
                consumers.into_iter().filter(is_named).collect()
            }
            Entries::Consumers if !consumers.is_empty() && named.is_none() => consumers,
            Entries::All => outboxes.into_iter().chain(consumers).collect(),
            _ => outboxes,
        })
    }

    fn read(path: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(path)
            .map_err(|cause| usage(format!("cannot read {}: {cause}", path.display())))?;
        // The parser's full message shows the line, which may hold a password.
        toml::from_str(&text).map_err(|error: toml::de::Error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            // So does its message about a value of the wrong type.
            let message = match error.message().rsplit_once(", expected ") {
                Some((_, "u16" | "u32" | "u64" | "usize")) => {
                    "expected a positive whole number, without quotes".to_owned()
                }
                Some((found, expected)) if found.starts_with("invalid ") => format!("expected {expected}"),
                _ => error.message().to_owned(),
            };
            usage(format!("{}, line {}: {message}", path.display(), before.matches('\n').count() + 1))
        })
    }

    fn or(self, mut other: Self) -> Self {
        macro_rules! merge {
            ($($field:ident)*) => {
                Self {
                    $($field: self.$field.or(other.$field),)*
                    outboxes: Vec::new(),
                    consumers: Vec::new(),
                }
            };
        }
        // A password goes only to the database that it was written for.
        other.database_password.take_if(|_| self.database.is_some() && other.database.is_some());
        merge!(
            name database table publish lease publish_timeout max_attempts on_dead after_publish retention
            inbox_retention source source_table preset converter poll_interval window window_bytes shutdown_grace
            max_runtime listen dashboard_token kafka http nats rabbitmq routes hot_key_transactions notify skip_existing
            until_empty map version_retention consumer from topics start id_header concurrency backlog hard_backlog
            hard_backlog_bytes database_password outbox_header time_header cloudevents dead_letter_topic dashboard_tokens
            mask trust_id_order
        )
    }
}

fn check(entries: &[&Settings]) -> Result<()> {
    for (position, entry) in entries.iter().enumerate() {
        let plain = |name: &&String| {
            !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
        };
        if entry.name.as_ref().filter(plain).is_none()
            || entries[..position].iter().any(|other| other.name == entry.name)
        {
            return Err(usage(
                "each of [[outboxes]] needs its own `name`, of letters, digits, `_` and `-`, and so does each of [[consumers]]",
            ));
        }
        let process_wide = entry.listen.is_some()
            || entry.mask.is_some()
            || entry.until_empty.is_some()
            || entry.max_runtime.is_some();
        if process_wide || !entry.outboxes.is_empty() || !entry.consumers.is_empty() {
            return Err(usage(
                "listen, mask, until_empty, max_runtime, outboxes and consumers belong at the top of the config file",
            ));
        }
    }
    Ok(())
}
