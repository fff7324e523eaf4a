//! Where databases differ. Each SQL adapter implements [`Dialect`] once, for all of its drivers.
//!
//! The relay's and the operator's statements carry their values as literals, which only the methods
//! here produce. That makes each one a single round trip with no prepared statement, so it passes
//! through any pooler, and a process that freezes leaves no transaction open.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use txoutbox_core::admin::SlotStatus;
use txoutbox_core::store::Shards;
use txoutbox_core::{ErrorKind, Result};

use crate::drivers::{Pool, Record};
pub use crate::list::{Column, List};
use crate::{Finding, Table};

/// One database's SQL. In its fragments, the outbox table has the alias `o`.
#[async_trait]
pub trait Dialect: Copy + Default + fmt::Debug + Send + Sync + 'static {
    /// See [`Floor`]. `()` scans from the start.
    type Floor: Floor<Self>;

    /// The numbered migrations, from 1. In them `{table}` is the quoted table, `{table_x}` its
    /// companion with the suffix `_x`, `{name}` its bare name and `{schema}` its quoted schema and a
    /// dot, if it has one.
    const MIGRATIONS: &[&str];
    /// The suffixes of the outbox table's indexes.
    const INDEXES: &[&str] = &["_unpublished", "_published", "_held", "_due"];
    /// What quotes an identifier.
    const QUOTE: char = '"';
    /// The database's clock.
    const NOW: &str;
    /// The type of a 64-bit integer in a `CAST`.
    const INTEGER: &str = "bigint";
    /// The length of `o.payload`, without loading it.
    const PAYLOAD_BYTES: &str;
    /// `o.headers` as text, and its length.
    const HEADERS: (&str, &str);
    /// A number made of `o.id` and `o.event_id`, which tells a row from a later one with its id.
    const STAMP: &str;
    /// Whether a window function may carry whole rows along, without copying large payloads.
    const ROWS_ARE_LAZY: bool = false;
    /// Whether published rows can move to the `_archive` companion.
    const HAS_ARCHIVE: bool = false;
    /// Ends an `INSERT` so that a repeated key changes no row and leaves the transaction usable. It
    /// is empty where the error does no harm.
    const IGNORE_DUPLICATE: &str = "";

    /// What a SQLSTATE, or the database's own code, means.
    fn classify(code: &str) -> ErrorKind;

    /// Makes `sql` a transaction of its own, at READ COMMITTED, with no lasting session setting.
    fn isolate(sql: &str) -> String {
        sql.to_owned()
    }

    /// Makes a migration safe to run from several processes at once.
    fn serialize_migration(_table: &Table, sql: &str) -> String {
        sql.to_owned()
    }

    /// The `number`th parameter, from 1.
    fn placeholder(_number: usize) -> String {
        "?".to_owned()
    }

    /// Converts a text parameter to the type of the column `event_id` or `headers`.
    fn cast(parameter: String, _column: &str) -> String {
        parameter
    }

    /// A literal that stays text whatever it contains and whatever the session's settings.
    fn text(value: &str) -> String;

    /// A literal to compare with [`as_key`](Self::as_key).
    fn key(value: &[u8]) -> String;

    /// A text expression, compared as bytes, and cut just past the longest that is allowed.
    fn as_key(text: &str) -> String;

    /// A number from 0 to 63 for a key.
    fn hash(key: &str) -> String;

    /// The time that is `micros` microseconds from now.
    fn from_now(micros: &str) -> String;

    /// The time that is `micros` microseconds after 1970.
    fn from_epoch(micros: &str) -> String;

    /// Reverses [`from_epoch`](Self::from_epoch).
    fn to_epoch(time: &str) -> String;

    /// `o.deliver_at` in the form of the other times, or NULL if it is not a time.
    fn deliver_at() -> String {
        "o.deliver_at".to_owned()
    }

    /// Follows a table's alias to make a query use the index with this suffix.
    fn use_index(_table: &Table, _suffix: &str) -> String {
        String::new()
    }

    /// An equality on an index's first column, when the query orders by that column and `id`.
    fn leading_equals(column: &str, value: &str) -> String {
        format!("{column} = {value}")
    }

    /// Whether `number` is not among `values`.
    fn not_in(number: &str, values: &[i64]) -> String {
        format!("{number} NOT IN ({})", join(values))
    }

    /// A relation with the alias `c`.
    fn list(list: &List<'_>) -> String;

    /// Follows a relation, to fetch row `o` by its id once for each of that relation's rows.
    fn look_up(table: &str, id: &str) -> String;

    /// The value of a [`list`](Self::list)'s text column.
    fn listed_text(column: &str) -> String {
        column.to_owned()
    }

    /// Updates the listed rows, and locks no others. `set` and `condition` may use the list's columns,
    /// as `c.NAME`.
    fn update(table: &str, list: &List<'_>, set: &str, condition: &str) -> String;

    /// Like [`update`](Self::update), but deletes them.
    fn delete(table: &str, list: &List<'_>, condition: &str) -> String;

    /// Deletes the markers from before `time`.
    fn delete_markers(table: &Table, time: &str) -> String {
        format!("DELETE FROM {} WHERE applied_at < {time}", quoted::<Self>(table, "_inbox"))
    }

    /// Ends an `INSERT` so that it updates the row that already has these key columns.
    fn upsert(key: &str, set: &str) -> String {
        format!("ON CONFLICT ({key}) DO UPDATE SET {set}")
    }

    /// Selects the ids of the first `rows` held rows of each key, as `id`.
    fn held_prefixes(table: &Table, keys: &[&[u8]], rows: usize) -> String;

    /// Selects each `due_topic` that has a due row, without reading the rows that are not due.
    fn due_topics(table: &Table) -> String {
        let (table, now) = (quoted::<Self>(table, ""), Self::NOW);
        let timed = format!("FROM {table} WHERE due_at IS NOT NULL");
        format!(
            "WITH RECURSIVE t(name) AS (
               SELECT (SELECT due_topic {timed} ORDER BY due_topic LIMIT 1)
               UNION ALL
               SELECT (SELECT due_topic {timed} AND due_topic > t.name ORDER BY due_topic LIMIT 1)
               FROM t WHERE t.name IS NOT NULL)
             SELECT name FROM t
             WHERE (SELECT due_at {timed} AND due_topic = t.name ORDER BY due_at LIMIT 1) <= {now}"
        )
    }

    /// Locks these keys until the transaction ends, in this order. `None` if writers take turns anyway.
    fn lock_keys(table: &Table, keys: &[&str]) -> Option<String>;

    /// Selects the name and type of each column of a table, in order; nothing if there is no such table.
    fn columns(schema: Option<&str>, name: &str) -> String;

    /// Selects the names of the table's usable indexes.
    fn indexes(table: &Table) -> String;

    /// The slot that change data capture reads.
    async fn slot(_database: &Database<Self>) -> Result<Option<SlotStatus>> {
        Ok(None)
    }

    /// The checks that are particular to this database.
    async fn diagnose(database: &Database<Self>) -> Result<Vec<Finding>>;
}

/// A store's knowledge that no fresh row can be below some id.
#[async_trait]
pub trait Floor<D: Dialect>: Default + Send + 'static {
    /// A condition on `o.id` that every fresh row of `shards` meets, now and later.
    async fn condition(&mut self, database: &Database<D>, shards: Shards) -> Result<Option<String>>;

    /// Whether a row has been inserted since the last read, if that is cheaper to tell than to look.
    async fn has_news(&mut self, _database: &Database<D>) -> Result<Option<bool>> {
        Ok(None)
    }

    /// The read under that condition found no fresh row below `lowest`.
    fn raise(&mut self, lowest: Option<i64>);
}

#[async_trait]
impl<D: Dialect> Floor<D> for () {
    async fn condition(&mut self, _: &Database<D>, _: Shards) -> Result<Option<String>> {
        Ok(None)
    }

    fn raise(&mut self, _: Option<i64>) {}
}

/// An outbox table, and a pool that reaches it.
#[derive(Clone)]
pub struct Database<D> {
    /// Runs the statements.
    pub pool: Arc<dyn Pool<D>>,
    /// The outbox table.
    pub table: Table,
}

impl<D: Dialect> Database<D> {
    /// The quoted name of the table, or of its companion with this suffix.
    pub fn name(&self, suffix: &str) -> String {
        quoted::<D>(&self.table, suffix)
    }

    /// Runs a query, and maps each record.
    pub async fn select<T>(&self, sql: &str, map: impl FnMut(Record) -> T) -> Result<Vec<T>> {
        Ok(self.pool.query(sql).await?.into_iter().map(map).collect())
    }

    /// The first column of the first record, as an integer.
    pub async fn int(&self, sql: &str) -> Result<Option<i64>> {
        Ok(self.pool.query(sql).await?.first_mut().and_then(Record::optional_int))
    }
}

impl<D> fmt::Debug for Database<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Database({})", self.table)
    }
}

/// Quotes any identifier.
pub fn identifier<D: Dialect>(name: &str) -> String {
    let quote = D::QUOTE;
    format!("{quote}{}{quote}", name.replace(quote, &format!("{quote}{quote}")))
}

/// Quotes a name that may be in a schema.
pub fn qualified<D: Dialect>(schema: Option<&str>, name: &str) -> String {
    schema.map_or_else(String::new, |schema| identifier::<D>(schema) + ".") + &identifier::<D>(name)
}

/// The quoted name of `table`, or of its companion with this suffix.
pub fn quoted<D: Dialect>(table: &Table, suffix: &str) -> String {
    qualified::<D>(table.schema(), &format!("{}{suffix}", table.name()))
}

/// Selects `columns` of the first `rows` held rows of `key`, which have the alias `h`.
pub fn held_rows<D: Dialect>(table: &Table, columns: &str, key: &str, rows: usize) -> String {
    format!(
        "SELECT {columns} FROM {} h {} WHERE {} ORDER BY h.held_key, h.id LIMIT {rows}",
        quoted::<D>(table, ""),
        D::use_index(table, "_held"),
        D::leading_equals("h.held_key", key)
    )
}

/// Whether any key is held. It is asked once for a statement, and usually saves a look-up for each row.
pub(crate) fn any_held<D: Dialect>(table: &Table) -> String {
    format!(
        "(SELECT 1 FROM {} h {} WHERE h.held_key IS NOT NULL ORDER BY h.held_key LIMIT 1) = 1",
        quoted::<D>(table, ""),
        D::use_index(table, "_held")
    )
}

/// The key that orders row `o`.
pub fn order_key<D: Dialect>() -> String {
    format!("CASE WHEN o.deliver_at IS NULL THEN {} END", D::as_key("coalesce(o.order_key, o.message_key)"))
}

/// The assignments that every parking of row `o` makes.
pub(crate) fn parked<D: Dialect>() -> String {
    format!("state = 1, held_key = {}, due_topic = {}", order_key::<D>(), D::as_key("o.topic"))
}

/// When row `o` became due.
pub(crate) fn due_since<D: Dialect>() -> String {
    let deliver_at = D::deliver_at();
    format!(
        "coalesce(o.replayed_at, CASE WHEN {deliver_at} > o.created_at THEN {deliver_at} ELSE o.created_at END)"
    )
}

/// The values, with commas between them.
pub fn join(values: impl IntoIterator<Item = impl fmt::Display>) -> String {
    use fmt::Write;
    let mut joined = String::new();
    for (position, value) in values.into_iter().enumerate() {
        let _ = write!(joined, "{}{value}", if position == 0 { "" } else { "," });
    }
    joined
}

/// Rounded up, and within what every database can add to a time.
pub(crate) fn micros(duration: Duration) -> i64 {
    const LONGEST: Duration = Duration::from_secs(7000 * 365 * 86_400);
    duration.min(LONGEST).as_nanos().div_ceil(1000) as i64
}

pub(crate) fn epoch_micros(time: SystemTime) -> i64 {
    micros(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default())
}

pub(crate) fn duration(micros: i64) -> Duration {
    Duration::from_micros(micros.try_into().unwrap_or(0))
}
