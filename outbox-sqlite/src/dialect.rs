use async_trait::async_trait;
use txoutbox_core::{ErrorKind, Result};
use txoutbox_sql::dialect::{Database, Dialect, List, held_rows, join, quoted};
use txoutbox_sql::{Finding, Severity, Table};

/// SQLite's SQL.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sqlite;

const TIME_FORMAT: &str = "'%Y-%m-%d %H:%M:%f'";

#[async_trait]
impl Dialect for Sqlite {
    type Floor = ();

    const MIGRATIONS: &[&str] = &[include_str!("../migrations/0001.sql")];
    const NOW: &str = "strftime('%Y-%m-%d %H:%M:%f', 'now')";
    const PAYLOAD_BYTES: &str = "octet_length(o.payload)";
    const HEADERS: (&str, &str) = ("o.headers", "octet_length(o.headers)");
    // AUTOINCREMENT never gives an id twice while a relay can see the file.
    const STAMP: &str = "o.id";

    fn classify(code: &str) -> ErrorKind {
        // The low byte is the primary result code.
        match code.parse::<u32>().unwrap_or(0) & 0xff {
            // BUSY, LOCKED, IOERR, FULL and PROTOCOL
            5 | 6 | 10 | 13 | 15 => ErrorKind::Unavailable,
            // PERM, READONLY, CANTOPEN and NOTADB
            3 | 8 | 14 | 26 => ErrorKind::Config,
            _ => ErrorKind::Other,
        }
    }

    fn text(value: &str) -> String {
        format!("CAST({} AS TEXT)", Self::key(value.as_bytes()))
    }

    fn key(value: &[u8]) -> String {
        format!("X'{}'", const_hex::encode(value))
    }

    /// Text, numbers and blobs of the same bytes are one key. `substr` makes an empty blob NULL.
    fn as_key(text: &str) -> String {
        format!("iif(octet_length({text}) = 0, X'', substr(CAST({text} AS BLOB), 1, 256))")
    }

    /// SQLite has no hash function. Keys mostly differ at their ends.
    fn hash(key: &str) -> String {
        let terms = [(-1, 1), (-2, 10), (-3, 37), (1, 7)]
            .map(|(at, weight)| format!("coalesce(unicode(substr({key}, {at}, 1)), 0) * {weight}"));
        format!("((length({key}) + {}) & 63)", terms.join(" + "))
    }

    fn from_now(micros: &str) -> String {
        format!("strftime({TIME_FORMAT}, julianday('now') + ({micros}) / 86400e6)")
    }

    fn from_epoch(micros: &str) -> String {
        format!("strftime({TIME_FORMAT}, ({micros}) / 1e6, 'unixepoch')")
    }

    fn to_epoch(time: &str) -> String {
        format!("CAST(round(unixepoch({time}, 'subsec') * 1000) AS INTEGER) * 1000")
    }

    /// Writers give ISO 8601 text, with or without an offset, or seconds since 1970.
    fn deliver_at() -> String {
        format!("strftime({TIME_FORMAT}, o.deliver_at, 'auto')")
    }

    fn list(list: &List<'_>) -> String {
        let names =
            list.columns().iter().zip(1..).map(|((name, _), number)| format!("column{number} AS {name}"));
        format!("(SELECT {} FROM (VALUES {})) c", join(names), list.rows(['(', ')'], Self::text))
    }

    fn look_up(table: &str, id: &str) -> String {
        format!("CROSS JOIN {table} o ON o.id = {id}")
    }

    /// `NOT INDEXED` leaves only the primary key, whatever the condition mentions.
    fn update(table: &str, list: &List<'_>, set: &str, condition: &str) -> String {
        format!(
            "UPDATE {table} AS o NOT INDEXED SET {set} FROM {} WHERE o.id = c_id AND {condition}",
            Self::list(list)
        )
    }

    fn delete(table: &str, list: &List<'_>, condition: &str) -> String {
        let listed = format!(
            "SELECT o.id FROM {} {} WHERE {condition}",
            Self::list(list),
            Self::look_up(table, "c_id")
        );
        format!("DELETE FROM {table} WHERE id IN ({listed})")
    }

    fn held_prefixes(table: &Table, keys: &[&[u8]], rows: usize) -> String {
        format!(
            "SELECT p.id FROM (VALUES {}) k CROSS JOIN {} p WHERE p.id IN ({})",
            join(keys.iter().map(|key| format!("({})", Self::key(key)))),
            quoted::<Self>(table, ""),
            held_rows::<Self>(table, "h.id", "k.column1", rows)
        )
    }

    fn lock_keys(_: &Table, _: &[&str]) -> Option<String> {
        None
    }

    fn columns(schema: Option<&str>, name: &str) -> String {
        format!(
            "SELECT name, type FROM pragma_table_info({}, {})",
            Self::text(name),
            Self::text(schema.unwrap_or("main"))
        )
    }

    fn indexes(table: &Table) -> String {
        format!(
            "SELECT name FROM pragma_index_list('{}', '{}')",
            table.name(),
            table.schema().unwrap_or("main")
        )
    }

    async fn diagnose(database: &Database<Self>) -> Result<Vec<Finding>> {
        let mode = database.select("PRAGMA journal_mode", |mut record| record.text()).await?.concat();
        let fault = (mode != "wal")
            .then(|| format!("it is {mode}, so reads block writers; run PRAGMA journal_mode = WAL"));
        Ok(vec![Finding::new("journal mode", Severity::Warning, fault, "WAL")])
    }
}
