use async_trait::async_trait;
use txoutbox_core::admin::SlotStatus;
use txoutbox_core::{ErrorKind, Result};
use txoutbox_sql::dialect::{Column, Database, Dialect, List, held_rows, join, qualified, quoted};
use txoutbox_sql::{Finding, Table};

use crate::doctor;
use crate::floor::SequenceFloor;

/// PostgreSQL's SQL.
#[derive(Clone, Copy, Debug, Default)]
pub struct Postgres;

/// A queue's statistics are always out of date, so the planner is held to the indexes. The lock
/// timeout is below the usual `deadlock_timeout`, so that we give way before a writer is aborted.
pub(crate) const SETTINGS: &str = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; \
    SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL enable_hashjoin = off; \
    SET LOCAL enable_mergejoin = off; SET LOCAL enable_sort = off; SET LOCAL jit = off; \
    SET LOCAL max_parallel_workers_per_gather = 0; SET LOCAL bytea_output = hex; SET LOCAL lock_timeout = 800;";

/// For statements that read whole tables.
pub(crate) const DEFAULT_PLANS: &str =
    "SET LOCAL enable_seqscan = on; SET LOCAL enable_hashjoin = on; SET LOCAL enable_sort = on;\n";

#[async_trait]
impl Dialect for Postgres {
    type Floor = SequenceFloor;

    const MIGRATIONS: &[&str] = &[include_str!("../migrations/0001.sql")];
    const NOW: &str = "statement_timestamp()";
    const PAYLOAD_BYTES: &str = "octet_length(o.payload)";
    const HEADERS: (&str, &str) = ("o.headers::text", "octet_length(o.headers::text)");
    const STAMP: &str = "uuid_hash_extended(o.event_id, o.id)";
    const ROWS_ARE_LAZY: bool = true;
    const HAS_ARCHIVE: bool = true;
    // Naming the column would need the right to SELECT it.
    const IGNORE_DUPLICATE: &str = "ON CONFLICT DO NOTHING";

    fn classify(code: &str) -> ErrorKind {
        match (code.get(..2).unwrap_or_default(), code) {
            (_, "23505") => ErrorKind::Duplicate,
            (_, "42P01" | "42703") => ErrorKind::Schema,
            ("28" | "3D" | "3F", _) | (_, "42501") => ErrorKind::Config,
            ("40", _) => ErrorKind::Conflict,
            ("08" | "53" | "57" | "58", _) | (_, "25006" | "55P03" | "25P03") => ErrorKind::Unavailable,
            _ => ErrorKind::Other,
        }
    }

    /// The statements of one simple query are one transaction.
    fn isolate(sql: &str) -> String {
        format!("{SETTINGS} {sql}")
    }

    fn serialize_migration(table: &Table, sql: &str) -> String {
        let lock = format!("hashtextextended('txoutbox migration of {}', 0)", table.name());
        format!(
            "SET LOCAL lock_timeout = '60s'; {DEFAULT_PLANS} SELECT pg_advisory_xact_lock({lock})::text;\n{sql}"
        )
    }

    fn placeholder(number: usize) -> String {
        format!("${number}")
    }

    fn cast(parameter: String, column: &str) -> String {
        match column {
            "event_id" => parameter + "::text::uuid",
            "headers" => parameter + "::text::jsonb",
            _ => parameter + "::text",
        }
    }

    /// The escape syntax means the same whatever `standard_conforming_strings` is.
    fn text(value: &str) -> String {
        format!("E'{}'", value.replace('\\', "\\\\").replace('\'', "''").replace('\0', "\u{fffd}"))
    }

    fn key(value: &[u8]) -> String {
        Self::text(&String::from_utf8_lossy(value))
    }

    fn as_key(text: &str) -> String {
        format!("left({text}, 256)")
    }

    fn hash(key: &str) -> String {
        format!("(hashtext({key}) & 63)")
    }

    fn from_now(micros: &str) -> String {
        format!("(statement_timestamp() + ({micros})::bigint * interval '1 microsecond')")
    }

    fn from_epoch(micros: &str) -> String {
        format!("(timestamptz 'epoch' + ({micros})::bigint * interval '1 microsecond')")
    }

    /// Clamped, because `infinity` is a time but not an integer.
    fn to_epoch(time: &str) -> String {
        format!("(float8smaller(float8larger(date_part('epoch', {time}), 0), 2.5e11) * 1e6)::bigint")
    }

    /// Given `=`, the planner may walk the primary key instead, and filter every published row.
    fn leading_equals(column: &str, value: &str) -> String {
        format!("{column} BETWEEN {value} AND {value}")
    }

    /// Wrapped, or the planner concludes that no row is left, and then sorts the whole backlog.
    fn not_in(number: &str, values: &[i64]) -> String {
        format!("coalesce({number} <> ALL('{{{}}}'::bigint[]), true)", join(values))
    }

    fn list(list: &List<'_>) -> String {
        let (names, arrays): (Vec<&str>, Vec<_>) =
            list.columns().iter().map(|(name, column)| (name, array(column))).unzip();
        format!("unnest({}) AS c({})", join(arrays), join(names))
    }

    fn look_up(table: &str, id: &str) -> String {
        format!("CROSS JOIN LATERAL (SELECT * FROM {table} WHERE id = {id} OFFSET 0) o")
    }

    fn update(table: &str, list: &List<'_>, set: &str, condition: &str) -> String {
        by_primary_key(&format!("UPDATE {table} o SET {set}"), list, condition)
    }

    fn delete(table: &str, list: &List<'_>, condition: &str) -> String {
        by_primary_key(&format!("DELETE FROM {table} o"), list, condition)
    }

    fn held_prefixes(table: &Table, keys: &[&[u8]], rows: usize) -> String {
        format!(
            "SELECT p.id FROM unnest(ARRAY[{}]) k(name), LATERAL ({}) p",
            join(keys.iter().map(|key| Self::key(key))),
            held_rows::<Self>(table, "h.id", "k.name", rows)
        )
    }

    /// The same lock as the SQL function's `lock_key`.
    fn lock_keys(table: &Table, keys: &[&str]) -> Option<String> {
        let names = join(keys.iter().map(|key| Self::text(&format!("{}:{key}", table.name()))));
        Some(format!(
            "SELECT pg_advisory_xact_lock(hashtextextended(k, 0))::text FROM unnest(ARRAY[{names}]) k"
        ))
    }

    fn columns(schema: Option<&str>, name: &str) -> String {
        format!(
            "SELECT attname::text, format_type(atttypid, NULL) FROM pg_attribute
             WHERE attrelid = to_regclass({}) AND attnum > 0 AND NOT attisdropped ORDER BY attnum",
            Self::text(&qualified::<Self>(schema, name))
        )
    }

    fn indexes(table: &Table) -> String {
        format!(
            "SELECT relname::text FROM pg_index JOIN pg_class c ON c.oid = indexrelid
             WHERE indrelid = {} AND indisvalid",
            regclass(table)
        )
    }

    async fn slot(database: &Database<Self>) -> Result<Option<SlotStatus>> {
        doctor::expected_slot(database).await
    }

    async fn diagnose(database: &Database<Self>) -> Result<Vec<Finding>> {
        doctor::diagnose(database).await
    }
}

fn array(column: &Column<'_>) -> String {
    match column {
        Column::Ints(values) => format!("'{{{}}}'::bigint[]", join(values)),
        Column::Texts(values) => format!("ARRAY[{}]", join(values.iter().map(|value| Postgres::text(value)))),
    }
}

/// Leaves the planner one plan. Given a join, and a table that it takes for empty, it compares every
/// listed row with every unpublished one. So a row finds its values by a binary search of the ids, and
/// `IS TRUE` keeps the condition from choosing an index.
fn by_primary_key(statement: &str, list: &List<'_>, condition: &str) -> String {
    let ids = "(SELECT c_id FROM c)::bigint[]";
    let mut statement = format!("{statement} WHERE o.id = ANY({ids}) AND ({condition}) IS TRUE");
    let mut arrays = Vec::new();
    for (name, column) in list.columns() {
        let value = match column {
            Column::Ints(values) if *name != "c_id" && values.iter().all(|value| *value == values[0]) => {
                format!("({})", values[0])
            }
            _ => {
                arrays.push(format!("{} AS {name}", array(column)));
                format!("(SELECT {name} FROM c)[width_bucket(o.id, {ids})]")
            }
        };
        statement = statement.replace(&format!("c.{name}"), &value);
    }
    format!("WITH c AS (SELECT {}) {statement}", join(arrays))
}

pub(crate) fn regclass(table: &Table) -> String {
    format!("'{}'::regclass", quoted::<Postgres>(table, ""))
}

pub(crate) fn sequence(table: &Table) -> String {
    format!("pg_get_serial_sequence('{}', 'id')::regclass", quoted::<Postgres>(table, ""))
}

/// The slot's name. Slots belong to the whole server, so it includes the database and the schema.
pub(crate) fn slot_name(table: &Table) -> String {
    format!(
        "('{}_' || left(md5(current_database() || '.' ||
           (SELECT relnamespace::regnamespace::text FROM pg_class WHERE oid = {})), 8))",
        table.name(),
        regclass(table)
    )
}
