-- Adoption. First come the expressions around one `value`. No value may make one fail, because they run in
-- the old table's writers, and they use nothing recent, because those have their own builds of SQLite.

-- name: json_member
CASE WHEN NOT json_valid(CAST({value:sql} AS TEXT)) THEN NULL
     WHEN json_type(CAST({value:sql} AS TEXT), {json_path:text}) IN ('true', 'false') THEN json_type(CAST({value:sql} AS TEXT), {json_path:text})
     ELSE json_extract(CAST({value:sql} AS TEXT), {json_path:text}) END

-- name: lacks_member
CASE WHEN {value:sql} IS NULL THEN 0 WHEN NOT json_valid(CAST({value:sql} AS TEXT)) THEN 1
     ELSE json_type(CAST({value:sql} AS TEXT), {json_path:text}) IS NULL END

-- name: unless_unreadable
CASE WHEN {condition:sql} THEN {reason:text} ELSE {headers:sql} END

-- name: as_text
CASE WHEN typeof({value:sql}) = 'blob' AND length({value:sql}) = 16
     THEN lower(substr(hex({value:sql}), 1, 8) || '-' || substr(hex({value:sql}), 9, 4) || '-' || substr(hex({value:sql}), 13, 4) || '-'
                || substr(hex({value:sql}), 17, 4) || '-' || substr(hex({value:sql}), 21, 12))
     ELSE CAST({value:sql} AS TEXT) END

-- name: as_bytes
CAST({value:sql} AS BLOB)

-- name: as_key_bytes
CAST({value:sql} AS BLOB)

-- name: as_uuid
(SELECT id FROM (SELECT lower({value:sql}) AS id)
 WHERE id GLOB replace('xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx', 'x', '[0-9a-f]'))

-- name: as_headers
nullif(CAST({value:sql} AS TEXT), '')

-- name: as_topic
coalesce({if prefix}{prefix:text} || {end}{value:sql}, '')

-- name: as_future_time
-- What is no time is passed on, which makes the row dead. A number past the year 9999 is in milliseconds.
(SELECT CASE WHEN seconds IS NULL THEN {value:sql} WHEN seconds > (julianday('now') - 2440587.5) * 86400 THEN seconds END
 FROM (SELECT CASE WHEN typeof({value:sql}) NOT IN ('integer', 'real') THEN (julianday({value:sql}) - 2440587.5) * 86400
                   WHEN {value:sql} > 253402300799 THEN {value:sql} / 1000.0 ELSE {value:sql} END AS seconds))

-- name: one_header
json_object({header:text}, coalesce({value:sql}, ''))

-- name: new_uuid
printf('%08x-%04x-4%03x-%04x-%012x', random() & 4294967295, random() & 65535, random() & 4095, random() & 16383 | 32768, random() & 281474976710655)

-- name: waiting_rows
SELECT row_number() OVER (ORDER BY {if counter}a.{counter:sql}{else}{if created_at}a.{created_at:sql}, {end}a.{id:sql}{end}) AS seq,
       {event_id:sql} AS event_id, {topic:sql} AS topic, {message_key:sql} AS message_key, {order_key:sql} AS order_key,
       {event_type:sql} AS event_type, {headers:sql} AS headers, {payload:sql} AS payload, {deliver_at:sql} AS deliver_at
FROM {source:sql} a WHERE {waiting:sql} AND {condition:sql}

-- name: staged_rows
SELECT *{if timed}{else}, NULL AS deliver_at{end} FROM {staging:sql} {if seq}WHERE seq IN {seq:ints}{end}

-- name: distinguishing_schema
SELECT '';

-- name: unfed_children
SELECT '' WHERE false;

-- name: schema_for_trigger
SELECT '' WHERE false;

-- name: row_cursor
-- One long copy would keep the write lock from the writers.
SELECT '_rowid_' FROM pragma_table_list({source_name:text}) WHERE schema = coalesce({source_schema:text}, 'main') AND type = 'table' AND NOT wr;

-- name: prepare_adoption
CREATE TABLE IF NOT EXISTS {table_adoptions} (trigger_name TEXT PRIMARY KEY, source_schema TEXT NOT NULL, source_name TEXT NOT NULL);

-- name: create_staging
CREATE TABLE IF NOT EXISTS {staging:sql} (
    seq INTEGER PRIMARY KEY AUTOINCREMENT, source_id BLOB, event_id TEXT, topic TEXT, message_key TEXT, order_key TEXT,
    event_type TEXT, headers TEXT, payload BLOB, deliver_at DATETIME, UNIQUE (source_id, seq));
CREATE TABLE IF NOT EXISTS {progress:sql} (upto INTEGER PRIMARY KEY);

-- name: trigger_body
-- There is one writer at a time, so it can look for a repeated event id first.
{if stages}
INSERT INTO {staging:sql} (source_id, event_id, topic, message_key, order_key, event_type, headers, payload{if timed}, deliver_at{end})
VALUES ({source_id:sql}, {event_id:sql}, {topic:sql}, {message_key:sql}, {order_key:sql}, {event_type:sql}, {headers:sql}, {payload:sql}
        {if timed}, {deliver_at:sql}{end})
{else}
INSERT INTO {table} (event_id, topic, message_key, order_key, event_type, headers, payload, deliver_at)
SELECT CASE WHEN given IS NULL OR EXISTS (SELECT 1 FROM {table} WHERE event_id = given) THEN {new_uuid:sql} ELSE given END,
       {topic:sql}, {message_key:sql}, {order_key:sql}, {event_type:sql}, {headers:sql}, {payload:sql}, {deliver_at:sql}
FROM (SELECT {event_id:sql} AS given)
{end}

-- name: create_trigger
CREATE TRIGGER {trigger:sql} AFTER INSERT ON {bare_source:sql} WHEN {waiting:sql} BEGIN {body:sql}; END;

-- name: drop_trigger
DROP TRIGGER IF EXISTS {trigger:sql};

-- name: has_trigger
SELECT 1 FROM sqlite_schema WHERE type = 'trigger' AND name = {trigger:text} AND tbl_name = {source_name:text} COLLATE NOCASE;

-- name: lock_source
-- Nothing: every script holds the one write lock.

-- name: unlock_source

-- name: take_turns
{each statement ;}{statement:sql}{end};

-- name: for_client
BEGIN IMMEDIATE;{each statement ;}
{statement:sql}{end};
COMMIT;
