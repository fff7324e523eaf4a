//! What the user says about a table of another shape.

use std::fmt;
use std::str::FromStr;

use txoutbox_core::{Error, ErrorKind, Result};

pub(crate) fn invalid(message: impl fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidInput, message.to_string())
}

/// Which table to adopt, and how to read it.
///
/// ```
/// # mod txoutbox { pub use txoutbox_core::*; pub mod sqlite { pub use {txoutbox_adopt::*, txoutbox_sqlite::*}; } }
/// use txoutbox::Admin;
/// use txoutbox::sqlite::{Adoption, Field, sqlx};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), txoutbox::BoxError> {
/// # let folder = tempfile::tempdir()?;
/// # let pool = txoutbox::sqlite::sqlx::SqlitePool::connect_with(txoutbox::sqlite::connect_options(folder.path().join("db"))).await?;
/// # let outbox = txoutbox::sqlite::SqliteOutbox::default();
/// # outbox.migrate(&pool).await?;
/// sqlx::query("CREATE TABLE events (id INTEGER PRIMARY KEY, channel TEXT, body TEXT)").execute(&pool).await?;
/// let events = Adoption::new("events").map(Field::Topic, "channel").map(Field::Payload, "body");
/// outbox.adopt(&pool, &events).await?;
///
/// // The old writers go on as they are.
/// sqlx::query("INSERT INTO events (channel, body) VALUES ('orders', 'paid')").execute(&pool).await?;
/// assert_eq!(outbox.store(pool).status().await?.backlog.pending, 1);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Adoption {
    pub(crate) table: String,
    pub(crate) map: Vec<(Field, String)>,
    pub(crate) debezium: bool,
    skip_existing: bool,
}

impl Adoption {
    /// Adopts `table`, which is `name` or `schema.name`. Common shapes need no [`map`](Self::map).
    pub fn new(table: impl Into<String>) -> Self {
        Self { table: table.into(), map: Vec::new(), debezium: false, skip_existing: false }
    }

    /// Takes `field` from `column`, which may also be one of these:
    ///
    /// | Written as | Means |
    /// |---|---|
    /// | `'orders'` | This text, for every row |
    /// | `payload.order.id` | A member of a column that holds JSON |
    /// | `status=NEW\|RETRY` | For [`Field::Waiting`]: the column has one of these values |
    /// | Nothing | The table has no such column, whatever the names suggest |
    pub fn map(mut self, field: Field, column: impl Into<String>) -> Self {
        self.map.push((field, column.into()));
        self
    }

    /// Routes as Debezium's outbox router does, even if the columns have other names.
    pub fn debezium(self) -> Self {
        Self { debezium: true, ..self }
    }

    /// Feeds only new rows, for a table whose rows have all been sent already.
    pub fn skip_existing(self) -> Self {
        Self { skip_existing: true, ..self }
    }

    /// Whether [`skip_existing`](Self::skip_existing) was called.
    pub fn skips_existing(&self) -> bool {
        self.skip_existing
    }
}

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
    /// NULL, false or 0 in the rows that are waiting. Without it or [`Waiting`](Self::Waiting), all are.
    PublishedAt,
    /// True in the rows that are waiting, or a column and the values that it has in them.
    Waiting,
    /// The time before which a row is not sent. A row whose time is in the future is unordered.
    DeliverAt,
}

/// Each field, its name, and the columns that are taken for it, best first.
pub(crate) const FIELDS: [(Field, &str, &[&str]); 12] = [
    (Field::Topic, "topic", &["topic", "aggregatetype", "aggregate_type", "event_type"]),
    (Field::Key, "message_key", &["message_key", "aggregateid", "aggregate_id"]),
    (Field::OrderKey, "order_key", &[]),
    (Field::EventId, "event_id", &["event_id"]),
    (Field::EventType, "event_type", &["event_type", "type"]),
    (Field::Headers, "headers", &[]),
    (Field::Payload, "payload", &["payload"]),
    (Field::Id, "id", &["id"]),
    (Field::CreatedAt, "created_at", &["created_at", "timestamp"]),
    (Field::PublishedAt, "published_at", &[]),
    (Field::Waiting, "waiting", &[]),
    (Field::DeliverAt, "deliver_at", &[]),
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
