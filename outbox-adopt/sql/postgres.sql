-- Adoption. First come the expressions around one `value`, for which each kind of column is a flag. No value
-- may make one fail, because they run in the old table's writers.

-- name: json_member
({if jsonb}{value:sql}{else}{table_as_json}({value:sql}::text){end} #>> {path:texts})

-- name: as_text
({value:sql}::text COLLATE "C")

-- name: as_bytes
{if binary}{value:sql}{else}{if large_object}{table_large_object}({value:sql})
{else}convert_to({value:sql}::text, CASE getdatabaseencoding() WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END::name){end}{end}

-- name: as_key_bytes
{if binary}{value:sql}{else}convert_to({value:sql}::text, CASE getdatabaseencoding() WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END::name){end}

-- name: as_uuid
substring({value:sql}::text FROM '^[0-9A-Fa-f]{8}(?:-?[0-9A-Fa-f]{4}){4}[0-9A-Fa-f]{8}$')::uuid

-- name: as_headers
-- Text that is no JSON is kept as a JSON string, which makes the row dead.
{if jsonb}{value:sql}{else}coalesce({table_as_json}({value:sql}::text), to_jsonb(nullif(left({value:sql}::text, 100000), ''))){end}

-- name: as_topic
coalesce({if prefix}{prefix:text} || {end}{value:sql}, '')

-- name: as_future_time
{if time}CASE WHEN {value:sql} > clock_timestamp() THEN {value:sql} END
{else}CASE WHEN {value:sql} > clock_timestamp() AT TIME ZONE 'UTC' THEN {value:sql}::timestamp AT TIME ZONE 'UTC' END{end}

-- name: one_header
jsonb_build_object({header:text}, coalesce({value:sql}, ''))

-- name: lacks_member
{value:sql} IS NOT NULL AND ({if jsonb}{value:sql}{else}{table_as_json}({value:sql}::text){end} #> {path:texts}) IS NULL

-- name: lacks_large_object
{value:sql} IS NOT NULL AND {table_large_object}({value:sql}) IS NULL

-- name: unless_unreadable
CASE WHEN {condition:sql} THEN {reason:text}::jsonb ELSE {headers:sql} END

-- name: new_uuid
gen_random_uuid()

-- name: waiting_rows
SELECT row_number() OVER (ORDER BY {if counter}a.{counter:sql}{else}{if created_at}a.{created_at:sql},{end}
                                   age(a.xmin) DESC, a.cmin::text::bigint, a.ctid, a.{id:sql}{end}) AS seq,
       {event_id:sql} AS event_id, {topic:sql} AS topic, {message_key:sql} AS message_key, {order_key:sql} AS order_key,
       {event_type:sql} AS event_type, ({headers:sql})::jsonb AS headers, {payload:sql} AS payload,
       ({deliver_at:sql})::timestamptz AS deliver_at
FROM {source:sql} a WHERE {waiting:sql} AND {condition:sql}

-- name: staged_rows
SELECT *{if timed}{else}, NULL::timestamptz AS deliver_at{end} FROM {staging:sql} {if seq}WHERE seq = ANY({seq:ints}){end}

-- name: distinguishing_schema
SELECT relnamespace::regnamespace::text FROM pg_class WHERE oid = {source:text}::regclass;

-- name: any_with_value
-- It only looks for the member's name, because the function that reads JSON is not there yet.
SELECT 1 FROM {source:sql} a WHERE strpos({whole:sql}, '"' || {member:text} || '"') > 0 LIMIT 1;

-- name: unfed_children
-- A partition inherits its parent's triggers, and a plain child does not.
SELECT inhrelid::regclass::text FROM pg_inherits JOIN pg_class c ON c.oid = inhparent
WHERE inhparent = {source:text}::regclass AND relkind = 'r' LIMIT 1;

-- name: schema_for_trigger
-- None: the trigger's function has its own search path.
SELECT '' WHERE false;

-- name: row_cursor
-- None: one long copy blocks no writer.
SELECT '' WHERE false;

-- name: prepare_adoption
CREATE OR REPLACE FUNCTION {table_as_json}(text) RETURNS jsonb LANGUAGE plpgsql IMMUTABLE AS
$$ BEGIN RETURN $1::jsonb; EXCEPTION WHEN data_exception OR program_limit_exceeded THEN RETURN NULL; END $$;
-- One byte past the limit is enough to make the row dead.
CREATE OR REPLACE FUNCTION {table_large_object}(oid) RETURNS bytea LANGUAGE plpgsql AS
$$ BEGIN RETURN lo_get($1, 0, 10485761); EXCEPTION WHEN undefined_object OR insufficient_privilege THEN RETURN NULL; END $$;
DO $$ BEGIN IF to_regclass('{table_adoptions}') IS NULL THEN
    CREATE TABLE {table_adoptions} (trigger_name text PRIMARY KEY, source_schema text NOT NULL, source_name text NOT NULL);
    GRANT SELECT ON {table_adoptions} TO PUBLIC;
END IF; END $$;

-- name: create_staging
CREATE TABLE IF NOT EXISTS {staging:sql} (
    seq bigserial PRIMARY KEY, source_id bytea, event_id uuid, topic text COLLATE "C", message_key text, order_key text,
    event_type text, headers jsonb, payload bytea, deliver_at timestamptz, UNIQUE (source_id, seq));
CREATE TABLE IF NOT EXISTS {progress:sql} (upto bigint PRIMARY KEY);

-- name: trigger_body
-- A row that an update moves to another partition counts as inserted there, so only `waiting` stops it.
DECLARE r record;
BEGIN
IF {waiting:sql} IS NOT TRUE THEN RETURN NULL; END IF;
SELECT {event_id:sql} AS event_id, {topic:sql} AS topic, {message_key:sql}::text AS message_key, {order_key:sql}::text AS order_key,
       {event_type:sql}::text AS event_type, ({headers:sql})::jsonb AS headers, {payload:sql} AS payload,
       ({deliver_at:sql})::timestamptz AS deliver_at INTO r;
{if stages}
INSERT INTO {staging:sql} (source_id, event_id, topic, message_key, order_key, event_type, headers, payload{if timed}, deliver_at{end})
VALUES ({source_id:sql}, r.event_id, r.topic, r.message_key, r.order_key, r.event_type, r.headers, r.payload{if timed}, r.deliver_at{end});
{else}
-- At stricter levels, ON CONFLICT fails for a row that the snapshot does not show. A handler works at any
-- level, but costs a subtransaction.
IF r.event_id IS NOT NULL AND current_setting('transaction_isolation') = 'read committed' THEN
    INSERT INTO {table} (event_id, topic, message_key, order_key, event_type, headers, payload, deliver_at)
    VALUES (r.event_id, r.topic, r.message_key, r.order_key, r.event_type, r.headers, r.payload, r.deliver_at) ON CONFLICT (event_id) DO NOTHING;
    IF FOUND THEN RETURN NULL; END IF;
ELSIF r.event_id IS NOT NULL THEN
    BEGIN
        INSERT INTO {table} (event_id, topic, message_key, order_key, event_type, headers, payload, deliver_at)
    VALUES (r.event_id, r.topic, r.message_key, r.order_key, r.event_type, r.headers, r.payload, r.deliver_at);
        RETURN NULL;
    EXCEPTION WHEN unique_violation THEN NULL;
    END;
END IF;
r.event_id := {new_uuid:sql};
INSERT INTO {table} (event_id, topic, message_key, order_key, event_type, headers, payload, deliver_at)
    VALUES (r.event_id, r.topic, r.message_key, r.order_key, r.event_type, r.headers, r.payload, r.deliver_at);
{end}
RETURN NULL;
END

-- name: create_trigger
-- It runs as its owner, so that the old table's writers need no new grant. The body is a literal, because
-- the old table's names could end a dollar quote.
CREATE OR REPLACE FUNCTION {schema}{trigger:sql}() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER AS {body:text};
REVOKE ALL ON FUNCTION {schema}{trigger:sql} FROM PUBLIC;
DO $$ BEGIN EXECUTE format('ALTER FUNCTION {schema}{trigger:sql} SET search_path = %s, pg_temp',
                           (SELECT relnamespace::regnamespace FROM pg_class WHERE oid = '{table}'::regclass)); END $$;
CREATE TRIGGER {trigger:sql} AFTER INSERT ON {source:sql} FOR EACH ROW EXECUTE FUNCTION {schema}{trigger:sql}();

-- name: drop_trigger
DROP FUNCTION IF EXISTS {schema}{trigger:sql} CASCADE;

-- name: has_trigger
SELECT 1 FROM pg_trigger WHERE tgrelid = {source:text}::regclass AND tgname = {trigger:text} AND tgenabled IN ('O', 'A');

-- name: lock_source
-- Dropping a trigger needs the strongest lock. Taking it at once avoids a deadlock.
SET LOCAL enable_seqscan = on; SET LOCAL enable_hashjoin = on; SET LOCAL enable_sort = on;
LOCK TABLE {source:sql} IN ACCESS EXCLUSIVE MODE;

-- name: unlock_source
-- The transaction's end does that.

-- name: take_turns
-- The server may still be running the last script of a command that was killed.
SET LOCAL enable_seqscan = on; SET LOCAL enable_hashjoin = on; SET LOCAL enable_sort = on;
UPDATE {table_schema} SET version = version;
{each statement ;}{statement:sql}{end};

-- name: for_client
BEGIN;{each statement ;}
{statement:sql}{end};
COMMIT;
