use txoutbox_sql::Table;
use txoutbox_sql::adopt::{AdoptDialect, Shape, SourceColumn, Trigger};
use txoutbox_sql::dialect::identifier;

use crate::Sqlite;

/// A trigger runs in the writer's own build of SQLite, so these use nothing recent.
impl AdoptDialect for Sqlite {
    const NEW_UUID: &str = "printf('%08x-%04x-4%03x-%04x-%012x', random() & 4294967295, random() & 65535, \
        random() & 4095, random() & 16383 | 32768, random() & 281474976710655)";
    const STAGING_COLUMNS: &str = "seq INTEGER PRIMARY KEY AUTOINCREMENT, source_id BLOB, event_id TEXT, topic TEXT, \
        message_key TEXT, order_key TEXT, event_type TEXT, headers TEXT, payload BLOB, UNIQUE (source_id, seq)";

    fn row_cursor(_: &Shape) -> Option<String> {
        Some("_rowid_".to_owned())
    }

    fn to_text(value: &str, _: &SourceColumn) -> String {
        let hex = |from, length| format!("substr(hex({value}), {from}, {length})");
        let uuid = [hex(1, 8), hex(9, 4), hex(13, 4), hex(17, 4), hex(21, 12)].join(" || '-' || ");
        format!(
            "CASE WHEN typeof({value}) = 'blob' AND length({value}) = 16 THEN lower({uuid}) ELSE CAST({value} AS TEXT) END"
        )
    }

    fn to_bytes(value: &str, _: &SourceColumn) -> String {
        format!("CAST({value} AS BLOB)")
    }

    fn to_uuid(text: &str) -> String {
        let pattern = [8, 4, 4, 4, 12].map(|digits| "[0-9a-f]".repeat(digits)).join("-");
        format!("CASE WHEN lower({text}) GLOB '{pattern}' THEN lower({text}) END")
    }

    fn to_headers(_: &Table, value: &str, _: &SourceColumn) -> String {
        format!("CAST({value} AS TEXT)")
    }

    fn embedded_event_id(_: &Table, value: &str, _: &SourceColumn) -> String {
        format!(
            "CASE WHEN json_valid(CAST({value} AS TEXT)) THEN json_extract(CAST({value} AS TEXT), '$.eventId') END"
        )
    }

    fn json_object(name: &str, value: &str) -> String {
        format!("json_object('{name}', {value})")
    }

    fn create_trigger(Trigger { source, name, insert, on_repeat, .. }: &Trigger<'_>) -> String {
        let body = match on_repeat {
            Some(again) => {
                let again = again.replacen(" VALUES (", " SELECT ", 1);
                format!(
                    "{insert} ON CONFLICT DO NOTHING; {} WHERE changes() = 0;",
                    again.strip_suffix(')').unwrap_or(&again)
                )
            }
            None => format!("{insert};"),
        };
        format!(
            "CREATE TRIGGER {name} AFTER INSERT ON {} BEGIN {body} END;\n",
            identifier::<Self>(&source.name)
        )
    }

    fn drop_trigger(_: &Table, _: &Shape, name: &str) -> String {
        format!("DROP TRIGGER IF EXISTS {name};\n")
    }

    fn trigger_exists(_: &Shape, name: &str) -> String {
        format!("SELECT 1 FROM sqlite_schema WHERE type = 'trigger' AND name = '{name}'")
    }

    /// Every script holds the one write lock.
    fn locked(_: &str, _: &[String], script: &str) -> String {
        script.to_owned()
    }

    fn for_client(script: String) -> String {
        format!("BEGIN IMMEDIATE;\n{script}COMMIT;\n")
    }
}
