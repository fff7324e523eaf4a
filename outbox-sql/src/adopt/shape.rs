//! Which column of an adopted table means what.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use txoutbox_core::{Error, Result};

use super::{Adoption, invalid};
use crate::dialect::{Database, Dialect, qualified};

/// Something that adoption reads from a column.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Field {
    /// The topic.
    Topic,
    /// The broker's key.
    Key,
    /// The order key.
    OrderKey,
    /// The event id. A value that is no UUID, or is a repeat, is replaced.
    EventId,
    /// The event type.
    EventType,
    /// The headers, as a JSON object of strings.
    Headers,
    /// The payload.
    Payload,
    /// The table's primary key. If it is an integer, it orders the waiting rows.
    Id,
    /// Orders the waiting rows if the primary key cannot.
    CreatedAt,
    /// NULL in the rows that are waiting. Without it, all rows are.
    PublishedAt,
}

/// Each field, its name, and the columns that are taken for it, best first.
const FIELDS: [(Field, &str, &[&str]); 10] = [
    (Field::Topic, "topic", &["topic", "aggregatetype", "aggregate_type", "event_type"]),
    (Field::Key, "message_key", &["message_key", "aggregateid", "aggregate_id"]),
    (Field::OrderKey, "order_key", &[]),
    (Field::EventId, "event_id", &["event_id"]),
    (Field::EventType, "event_type", &["event_type", "type"]),
    (Field::Headers, "headers", &[]),
    (Field::Payload, "payload", &["payload"]),
    (Field::Id, "id", &["id"]),
    (Field::CreatedAt, "created_at", &["created_at", "timestamp"]),
    (Field::PublishedAt, "published_at", &["published_at"]),
];

impl FromStr for Field {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let wanted = if text.eq_ignore_ascii_case("key") { "message_key" } else { text };
        let found = FIELDS.iter().find(|(_, name, _)| name.eq_ignore_ascii_case(wanted));
        let names = || FIELDS.map(|(_, name, _)| name).join(", ");
        found
            .map(|(field, ..)| *field)
            .ok_or_else(|| invalid(format!("{text:?} is not a field; choose from {}", names())))
    }
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(FIELDS[*self as usize].1)
    }
}

/// A column of an adopted table.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SourceColumn {
    /// Its name, unquoted.
    pub name: String,
    /// Its type, in lower case.
    pub kind: String,
}

impl SourceColumn {
    pub(super) fn is_integer(&self) -> bool {
        (self.kind.contains("int") || self.kind.contains("serial"))
            && !["point", "interval"].iter().any(|other| self.kind.contains(other))
    }
}

/// An adopted table, and how its columns are read. `Display` shows the mapping.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Shape {
    /// Its schema, if one was given.
    #[doc(hidden)]
    pub schema: Option<String>,
    /// Its name, unquoted.
    #[doc(hidden)]
    pub name: String,
    /// The column of each field that has one.
    #[doc(hidden)]
    pub columns: BTreeMap<Field, SourceColumn>,
    /// Whether topics and the `id` header are as Debezium's outbox router makes them.
    #[doc(hidden)]
    pub debezium: bool,
}

impl Shape {
    #[doc(hidden)]
    pub fn integer_id(&self) -> Option<&SourceColumn> {
        self.columns.get(&Field::Id).filter(|column| column.is_integer())
    }

    /// What Debezium's outbox router puts before the aggregate type.
    #[doc(hidden)]
    pub const DEBEZIUM_TOPIC_PREFIX: &str = "outbox.event.";

    /// The table's quoted name.
    #[doc(hidden)]
    pub fn quoted<D: Dialect>(&self) -> String {
        qualified::<D>(self.schema.as_deref(), &self.name)
    }

    pub(super) fn unmapped(schema: Option<String>, name: String) -> Self {
        Self { schema, name, columns: BTreeMap::new(), debezium: false }
    }

    /// Reads the table's columns, and decides what each means.
    #[doc(hidden)]
    pub async fn discover<D: Dialect>(database: &Database<D>, adoption: &Adoption) -> Result<Self> {
        let (schema, name, available) = find_table(database, &adoption.table).await?;
        let find = |name: &str| {
            let exact = available.iter().find(|column| column.name == name);
            exact.or_else(|| available.iter().find(|column| column.name.eq_ignore_ascii_case(name))).cloned()
        };
        let listed = available.iter().map(|column| column.name.as_str()).collect::<Vec<_>>().join(", ");
        if find("due_topic").is_some() {
            return Err(invalid(format!("{name} is already one of our outboxes; name the old table")));
        }
        let mut shape = Self::unmapped(schema, name);
        for (field, _, usual) in FIELDS {
            shape.columns.extend(usual.iter().find_map(|name| find(name)).map(|column| (field, column)));
        }
        for (field, name) in &adoption.map {
            let column =
                find(name).ok_or_else(|| invalid(format!("there is no column {name:?}, only {listed}")))?;
            shape.columns.insert(*field, column);
        }
        if let Some(field) =
            [Field::Topic, Field::Payload, Field::Id].iter().find(|field| !shape.columns.contains_key(field))
        {
            return Err(invalid(format!(
                "cannot tell which of {listed} is the {field}; add --map {field}=COLUMN, or call `Adoption::map`"
            )));
        }
        let id = shape.columns[&Field::Id].clone();
        shape.debezium =
            adoption.debezium || shape.columns[&Field::Topic].name.eq_ignore_ascii_case("aggregatetype");
        if !id.is_integer() || shape.debezium {
            shape.columns.entry(Field::EventId).or_insert(id);
        }
        Ok(shape)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs: Vec<_> =
            self.columns.iter().map(|(field, column)| format!("{field}={}", column.name)).collect();
        write!(f, "{}{}", pairs.join(", "), if self.debezium { ", routed as by Debezium" } else { "" })
    }
}

/// The table's schema, name and columns. The name is tried as typed, then in lower case.
pub(super) async fn find_table<D: Dialect>(
    database: &Database<D>,
    typed: &str,
) -> Result<(Option<String>, String, Vec<SourceColumn>)> {
    for text in [typed.to_owned(), typed.to_lowercase()] {
        let text = text.replace(D::QUOTE, "");
        let (schema, name) =
            text.split_once('.').map_or((None, &*text), |(schema, name)| (Some(schema), name));
        let column = |mut record: crate::drivers::Record| SourceColumn {
            name: record.text(),
            kind: record.text().to_lowercase(),
        };
        let columns = database.select(&D::columns(schema, name), column).await?;
        if !columns.is_empty() {
            return Ok((schema.map(str::to_owned), name.to_owned(), columns));
        }
    }
    Err(invalid(format!("there is no table {typed:?}; check its name and schema")))
}
