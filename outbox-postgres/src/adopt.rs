use txoutbox_sql::Table;
use txoutbox_sql::adopt::{AdoptDialect, Shape, SourceColumn, Trigger};
use txoutbox_sql::dialect::{Dialect, qualified, quoted};

use crate::Postgres;
use crate::dialect::{DEFAULT_PLANS, regclass};

/// A function's body is a literal, because an adopted table's names could end a dollar quote.
impl AdoptDialect for Postgres {
    const NEW_UUID: &str = "gen_random_uuid()";
    const STAGING_COLUMNS: &str = "seq bigserial PRIMARY KEY, source_id bytea, event_id uuid, \
        topic text COLLATE \"C\", message_key text, order_key text, event_type text, headers jsonb, payload bytea, \
        UNIQUE (source_id, seq)";
    const PHYSICAL_ORDER: Option<&str> = Some("age(a.xmin) DESC, a.cmin::text::bigint, a.ctid");
    const TRANSACTION: (&str, &str) = (DEFAULT_PLANS, "");

    fn to_text(value: &str, _: &SourceColumn) -> String {
        format!("({value}::text COLLATE \"C\")")
    }

    fn to_bytes(value: &str, column: &SourceColumn) -> String {
        if column.kind == "bytea" { value.to_owned() } else { format!("convert_to({value}::text, 'UTF8')") }
    }

    fn to_uuid(text: &str) -> String {
        format!(
            "substring({text} FROM '^[0-9A-Fa-f]{{8}}(?:-?[0-9A-Fa-f]{{4}}){{4}}[0-9A-Fa-f]{{8}}$')::uuid"
        )
    }

    fn to_headers(table: &Table, value: &str, column: &SourceColumn) -> String {
        if column.kind == "jsonb" {
            value.to_owned()
        } else {
            format!("{}({value}::text)", quoted::<Self>(table, "_as_json"))
        }
    }

    fn embedded_event_id(table: &Table, value: &str, column: &SourceColumn) -> String {
        format!("({} ->> 'eventId')", Self::to_headers(table, value, column))
    }

    fn json_object(name: &str, value: &str) -> String {
        format!("jsonb_build_object('{name}', {value})")
    }

    fn distinguishing_schema(_: &Table, source: &Shape) -> String {
        let source = Self::text(&source.quoted::<Self>());
        format!("SELECT relnamespace::regnamespace::text FROM pg_class WHERE oid = {source}::regclass")
    }

    fn helpers(table: &Table) -> String {
        format!(
            "CREATE OR REPLACE FUNCTION {}(text) RETURNS jsonb LANGUAGE plpgsql IMMUTABLE AS
$$ BEGIN RETURN $1::jsonb; EXCEPTION WHEN data_exception OR program_limit_exceeded THEN RETURN NULL; END $$;\n",
            quoted::<Self>(table, "_as_json")
        )
    }

    /// It runs as its owner, so that the old table's writers need no new grant.
    fn create_trigger(Trigger { table, source, name, insert, on_repeat, .. }: &Trigger<'_>) -> String {
        let function = qualified::<Self>(table.schema(), name);
        let body = match on_repeat {
            // At stricter levels, ON CONFLICT fails for a row that the snapshot does not show. A handler
            // works at any level, but costs a subtransaction.
            Some(again) => format!(
                "IF current_setting('transaction_isolation') = 'read committed' THEN
{insert} ON CONFLICT DO NOTHING;\nIF NOT FOUND THEN {again}; END IF;
ELSE BEGIN {insert};\nEXCEPTION WHEN unique_violation THEN {again}; END;\nEND IF;"
            ),
            None => format!("{insert};"),
        };
        let schema =
            format!("(SELECT relnamespace::regnamespace FROM pg_class WHERE oid = {})", regclass(table));
        format!(
            "CREATE OR REPLACE FUNCTION {function}() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER AS {};
REVOKE ALL ON FUNCTION {function} FROM PUBLIC;
DO $$ BEGIN EXECUTE format('ALTER FUNCTION {function} SET search_path = %s, pg_temp', {schema}); END $$;
CREATE TRIGGER {name} AFTER INSERT ON {} FOR EACH ROW EXECUTE FUNCTION {function}();\n",
            Self::text(&format!("BEGIN\n{body}\nRETURN NULL;\nEND")),
            source.quoted::<Self>()
        )
    }

    fn drop_trigger(table: &Table, _: &Shape, name: &str) -> String {
        format!("DROP FUNCTION IF EXISTS {} CASCADE;\n", qualified::<Self>(table.schema(), name))
    }

    fn trigger_exists(source: &Shape, name: &str) -> String {
        let source = Self::text(&source.quoted::<Self>());
        format!("SELECT 1 FROM pg_trigger WHERE tgrelid = {source}::regclass AND tgname = '{name}'")
    }

    /// Dropping a trigger needs the strongest lock. Taking it at once avoids a deadlock.
    fn locked(source: &str, _: &[String], script: &str) -> String {
        format!("{DEFAULT_PLANS}LOCK TABLE {source} IN ACCESS EXCLUSIVE MODE;\n{script}")
    }

    fn for_client(script: String) -> String {
        format!("BEGIN;\n{script}COMMIT;\n")
    }
}
