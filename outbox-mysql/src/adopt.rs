use txoutbox_sql::Table;
use txoutbox_sql::adopt::{AdoptDialect, Shape, SourceColumn, Trigger};
use txoutbox_sql::dialect::{Dialect, identifier, join, qualified};

use crate::MySql;
use crate::dialect::is_table;

fn is_binary(column: &SourceColumn) -> bool {
    column.kind.contains("binary") || column.kind.contains("blob")
}

fn is_json(value: &str) -> String {
    format!("JSON_VALID({value})")
}

fn utf8(value: &str) -> String {
    format!("CAST({value} AS CHAR CHARACTER SET utf8mb4)")
}

impl AdoptDialect for MySql {
    const NEW_UUID: &str = "CONVERT(UUID() USING ascii)";
    const STAGING_COLUMNS: &str = "seq BIGINT AUTO_INCREMENT PRIMARY KEY, source_id VARBINARY(3072), \
        event_id CHAR(36) CHARACTER SET ascii, topic TEXT CHARACTER SET utf8mb4 COLLATE utf8mb4_bin, \
        message_key TEXT CHARACTER SET utf8mb4, order_key TEXT CHARACTER SET utf8mb4, \
        event_type TEXT CHARACTER SET utf8mb4, headers JSON, payload LONGBLOB, KEY (source_id)";
    const TRANSACTION: (&str, &str) = ("START TRANSACTION;\n", "COMMIT");

    /// MariaDB locks the outbox's counter for the whole of an `INSERT … SELECT`.
    fn row_cursor(source: &Shape) -> Option<String> {
        source.integer_id().map(|column| identifier::<Self>(&column.name))
    }

    /// Bytes that are not UTF-8 would fail the insert, so binary columns become hex.
    fn to_text(value: &str, column: &SourceColumn) -> String {
        let text = if column.kind == "binary(16)" {
            [21, 17, 13, 9]
                .iter()
                .fold(format!("LOWER(HEX({value}))"), |hex, at| format!("INSERT({hex}, {at}, 0, '-')"))
        } else if is_binary(column) {
            format!("HEX({value})")
        } else {
            value.to_owned()
        };
        format!("(LEFT({}, 4000) COLLATE utf8mb4_bin)", utf8(&text))
    }

    fn to_bytes(value: &str, column: &SourceColumn) -> String {
        if is_binary(column) { value.to_owned() } else { format!("CAST({} AS BINARY)", utf8(value)) }
    }

    fn to_uuid(text: &str) -> String {
        let pattern = "'^[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}$'";
        format!(
            "CASE WHEN CHAR_LENGTH({text}) = 36 AND {text} REGEXP {pattern} THEN CONVERT(LOWER({text}) USING ascii) END"
        )
    }

    fn to_headers(_: &Table, value: &str, column: &SourceColumn) -> String {
        if is_binary(column) {
            "NULL".to_owned()
        } else {
            format!("CASE WHEN {} THEN {} END", is_json(value), utf8(value))
        }
    }

    fn embedded_event_id(table: &Table, value: &str, column: &SourceColumn) -> String {
        format!("JSON_UNQUOTE(JSON_EXTRACT({}, '$.eventId'))", Self::to_headers(table, value, column))
    }

    fn json_object(name: &str, value: &str) -> String {
        format!("JSON_OBJECT('{name}', {value})")
    }

    fn concat(first: &str, second: &str) -> String {
        format!("CONCAT({first}, {second})")
    }

    /// Nothing for the outbox's own database, which may be restored under another name.
    fn distinguishing_schema(table: &Table, source: &Shape) -> String {
        let [theirs, ours] = [source.schema.as_deref(), table.schema()].map(|schema| {
            schema.map_or_else(|| "CAST(DATABASE() AS BINARY)".to_owned(), |name| Self::key(name.as_bytes()))
        });
        format!("SELECT NULLIF({theirs}, {ours})")
    }

    /// A trigger looks for tables in its own database.
    fn schema_for_trigger(source: &Shape) -> Option<String> {
        let theirs = Self::key(source.schema.as_deref()?.as_bytes());
        Some(format!("SELECT DATABASE() FROM DUAL WHERE CAST(DATABASE() AS BINARY) <> {theirs}"))
    }

    /// A handler, because looking for the id first would lock a gap in the writer's transaction.
    fn create_trigger(Trigger { source, name, insert, on_repeat, .. }: &Trigger<'_>) -> String {
        let handler = on_repeat.iter().map(|again| format!("DECLARE CONTINUE HANDLER FOR 1062 {again}; "));
        let mut body = format!("BEGIN {}{insert}; END", handler.collect::<String>());
        // JSON that is nested too deeply is an error even to JSON_VALID, so that runs under a handler.
        for (number, column) in source.columns.values().enumerate() {
            let (check, valid) = (
                is_json(&format!("NEW.{}", identifier::<Self>(&column.name))),
                format!("txoutbox_valid_{number}"),
            );
            if body.contains(&check) {
                body = format!(
                    "BEGIN DECLARE {valid} BOOL; BEGIN DECLARE EXIT HANDLER FOR 3157 BEGIN END; SET {valid} = {check}; END; {}; END",
                    body.replace(&check, &valid)
                );
            }
        }
        format!(
            "CREATE TRIGGER {} AFTER INSERT ON {} FOR EACH ROW {body};\n",
            qualified::<Self>(source.schema.as_deref(), name),
            source.quoted::<Self>(),
        )
    }

    fn drop_trigger(_: &Table, source: &Shape, name: &str) -> String {
        format!("DROP TRIGGER IF EXISTS {};\n", qualified::<Self>(source.schema.as_deref(), name))
    }

    fn trigger_exists(source: &Shape, name: &str) -> String {
        let ours = is_table("trigger_schema", "trigger_name", source.schema.as_deref(), name);
        format!("SELECT 1 FROM information_schema.triggers WHERE {ours}")
    }

    /// Without autocommit, the script's writes up to its next DDL are atomic. If it fails, the
    /// connection is closed, which undoes the settings and the locks.
    fn locked(source: &str, tables: &[String], script: &str) -> String {
        format!(
            "SET @txoutbox_wait = @@lock_wait_timeout, @txoutbox_commit = @@autocommit, lock_wait_timeout = 1, autocommit = 0;\n\
             LOCK TABLES {source} WRITE, {};\n\
             {script}COMMIT;\nUNLOCK TABLES;\nSET lock_wait_timeout = @txoutbox_wait, autocommit = @txoutbox_commit, \
             @txoutbox_wait = NULL, @txoutbox_commit = NULL;\n",
            join(tables.iter().map(|table| format!("{table} WRITE")))
        )
    }

    fn for_client(script: String) -> String {
        format!("DELIMITER //\n{}DELIMITER ;\n", script.replace(";\n", "//\n"))
    }
}
