use async_trait::async_trait;
use txoutbox_core::{ErrorKind, Result};
use txoutbox_sql::dialect::{Column, Database, Dialect, List, held_rows, join, quoted};
use txoutbox_sql::{Finding, Severity, Table};

/// The SQL of MySQL and MariaDB.
#[derive(Clone, Copy, Debug, Default)]
pub struct MySql;

/// Under REPEATABLE READ our writes would lock the gaps that writers insert into. This form lasts
/// for one transaction, so the session stays as it was.
pub(crate) const READ_COMMITTED: &str = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED";
const EPOCH: &str = "TIMESTAMP '1970-01-01 00:00:00.000000'";
/// Keys share this many lock rows, which bounds that table.
const LOCK_SLOTS: u32 = 1 << 20;

#[async_trait]
impl Dialect for MySql {
    type Floor = ();

    const MIGRATIONS: &[&str] = &[include_str!("../migrations/0001.sql")];
    const INDEXES: &[&str] = &["_unpublished", "_held", "_due"];
    const QUOTE: char = '`';
    const NOW: &str = "UTC_TIMESTAMP(6)";
    const INTEGER: &str = "SIGNED";
    const PAYLOAD_BYTES: &str = "o.payload_bytes";
    const HEADERS: (&str, &str) =
        ("CAST(CAST(o.headers AS CHAR CHARACTER SET utf8mb4) AS BINARY)", "o.headers_bytes");
    const STAMP: &str = "CAST((o.id & 0x7fffffff) << 32 | CRC32(o.event_id) AS SIGNED)";

    fn classify(code: &str) -> ErrorKind {
        match code {
            "42S02" | "42S22" => ErrorKind::Schema,
            // 42000 covers a missing grant and an unknown database.
            "28000" | "42000" | "3D000" => ErrorKind::Config,
            "40001" => ErrorKind::Conflict,
            // HY000 covers a read-only server and a lock timeout.
            "HY000" | "25006" | "70100" | "08S01" | "08004" => ErrorKind::Unavailable,
            _ => ErrorKind::Other,
        }
    }

    /// The statement commits by itself. `COMMIT` uses up the isolation level if it did not.
    fn isolate(sql: &str) -> String {
        format!("{READ_COMMITTED}; {}; COMMIT", sql.trim_end().trim_end_matches(';'))
    }

    /// Hex means the same under every `sql_mode`.
    fn text(value: &str) -> String {
        format!("CONVERT({} USING utf8mb4)", Self::key(value.as_bytes()))
    }

    fn key(value: &[u8]) -> String {
        format!("X'{}'", const_hex::encode(value))
    }

    /// Even binary collations ignore trailing spaces.
    fn as_key(text: &str) -> String {
        format!("LEFT(CAST({text} AS BINARY), 256)")
    }

    fn hash(key: &str) -> String {
        format!("(CRC32({key}) & 63)")
    }

    fn from_now(micros: &str) -> String {
        format!("(UTC_TIMESTAMP(6) + INTERVAL {micros} MICROSECOND)")
    }

    fn from_epoch(micros: &str) -> String {
        format!("({EPOCH} + INTERVAL {micros} MICROSECOND)")
    }

    fn to_epoch(time: &str) -> String {
        format!("TIMESTAMPDIFF(MICROSECOND, {EPOCH}, {time})")
    }

    fn use_index(table: &Table, suffix: &str) -> String {
        format!("FORCE INDEX ({}{suffix})", table.name())
    }

    fn list(list: &List<'_>) -> String {
        // Texts travel as hex too, so the document needs no escaping.
        let rows = list.rows(['[', ']'], |text| format!("\"{}\"", const_hex::encode(text)));
        let definitions = list.columns().iter().enumerate().map(|(position, (name, column))| match column {
            Column::Ints(_) => format!("{name} BIGINT PATH '$[{position}]'"),
            Column::Texts(_) => format!("{name} VARCHAR(2000) CHARACTER SET ascii PATH '$[{position}]'"),
        });
        format!("JSON_TABLE('[{rows}]', '$[*]' COLUMNS ({})) c", join(definitions))
    }

    fn listed_text(column: &str) -> String {
        format!("CONVERT(UNHEX({column}) USING utf8mb4)")
    }

    /// `WHERE id IN (…)` scans a small table, and then waits behind uncommitted inserts.
    fn look_up(table: &str, id: &str) -> String {
        format!("STRAIGHT_JOIN {table} o FORCE INDEX (PRIMARY) ON o.id = {id}")
    }

    fn update(table: &str, list: &List<'_>, set: &str, condition: &str) -> String {
        format!("UPDATE {} {} SET {set} WHERE {condition}", Self::list(list), Self::look_up(table, "c_id"))
    }

    fn delete(table: &str, list: &List<'_>, condition: &str) -> String {
        format!("DELETE o FROM {} {} WHERE {condition}", Self::list(list), Self::look_up(table, "c_id"))
    }

    fn delete_markers(table: &Table, time: &str) -> String {
        let (inbox, index) = (quoted::<Self>(table, "_inbox"), Self::use_index(table, "_inbox_applied"));
        format!("DELETE i FROM {inbox} i {index} WHERE i.applied_at < {time}")
    }

    fn upsert(_key: &str, set: &str) -> String {
        format!("ON DUPLICATE KEY UPDATE {set}")
    }

    /// MariaDB has no `LATERAL`.
    fn held_prefixes(table: &Table, keys: &[&[u8]], rows: usize) -> String {
        let prefixes =
            keys.iter().map(|key| format!("({})", held_rows::<Self>(table, "h.id", &Self::key(key), rows)));
        prefixes.collect::<Vec<_>>().join(" UNION ALL ")
    }

    fn due_topics(table: &Table) -> String {
        format!(
            "SELECT due_topic FROM {} o {} WHERE due_topic IS NOT NULL GROUP BY due_topic HAVING MIN(due_at) <= {}",
            quoted::<Self>(table, ""),
            Self::use_index(table, "_due"),
            Self::NOW
        )
    }

    /// There is no advisory lock that ends with the transaction, so a row stands for the key.
    fn lock_keys(table: &Table, keys: &[&str]) -> Option<String> {
        let slots =
            keys.iter().map(|key| format!("SELECT CRC32({}) % {LOCK_SLOTS} AS n", Self::key(key.as_bytes())));
        Some(format!(
            "INSERT INTO {} (slot) SELECT n FROM ({}) slots ORDER BY n ON DUPLICATE KEY UPDATE slot = n",
            quoted::<Self>(table, "_key_locks"),
            slots.collect::<Vec<_>>().join(" UNION ")
        ))
    }

    fn columns(schema: Option<&str>, name: &str) -> String {
        format!(
            "SELECT column_name, column_type FROM information_schema.columns WHERE {} ORDER BY ordinal_position",
            is_table("table_schema", "table_name", schema, name)
        )
    }

    fn indexes(table: &Table) -> String {
        let ours = is_table("table_schema", "table_name", table.schema(), table.name());
        format!("SELECT index_name FROM information_schema.statistics WHERE {ours}")
    }

    async fn diagnose(database: &Database<Self>) -> Result<Vec<Finding>> {
        let read_only = database.int("SELECT 1 FROM DUAL WHERE @@read_only").await?;
        let fault = read_only.map(|_| "the server is read-only; connect to the primary".to_owned());
        let primary = Finding::new("primary", Severity::Problem, fault, "takes writes");

        let sql = "SELECT trx_mysql_thread_id FROM information_schema.innodb_trx
                   WHERE trx_started < CONVERT_TZ(UTC_TIMESTAMP(), '+00:00', @@global.time_zone) - INTERVAL 1 MINUTE";
        let fault = match database.int(sql).await {
            Err(error) if error.kind() == ErrorKind::Config => Some("not checked; that needs GRANT PROCESS".to_owned()),
            result => result?.map(|id| {
                format!("connection {id} has had a transaction open for over a minute, which slows polling; end it, or run KILL {id}")
            }),
        };
        Ok(vec![
            primary,
            Finding::new("transactions", Severity::Warning, fault, "none open for over a minute"),
        ])
    }
}

/// A condition for `information_schema`.
pub(crate) fn is_table(schema_column: &str, name_column: &str, schema: Option<&str>, name: &str) -> String {
    let literal = |text: &str| format!("_utf8mb4 {}", MySql::key(text.as_bytes()));
    let schema = schema.map_or("DATABASE()".to_owned(), literal);
    format!("{schema_column} = {schema} AND {name_column} = {}", literal(name))
}
