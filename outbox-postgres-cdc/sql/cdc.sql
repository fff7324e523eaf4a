-- Change data capture. `slot` is the name of both the slot and the publication. The statements that only look at the
-- slot are in `slot.sql` of PostgreSQL's crate.

-- name: slot_is_lost
-- One statement, because during a failover the next one can reach another server.
SELECT 1 FROM {table_cdc} WHERE NOT pg_is_in_recovery() AND NOT EXISTS (
    SELECT FROM pg_replication_slots WHERE slot_name = {slot:text} AND database = current_database() AND wal_status IS DISTINCT FROM 'lost' AND restart_lsn IS NOT NULL);

-- name: has_failover_slots
SELECT 1 WHERE current_setting('server_version_num')::int >= 170000;

-- name: slot_could_fail_over
SELECT 1 FROM pg_replication_slots s WHERE slot_name = {slot:text} AND to_jsonb(s) ->> 'failover' = 'false';

-- name: log_settings
SELECT current_setting('wal_level') = 'logical' AS logical, getdatabaseencoding() = 'SQL_ASCII' AS raw_text;

-- name: publication_comment
-- It has no row if there is no publication.
SELECT obj_description(oid, 'pg_publication') FROM pg_publication WHERE pubname = {slot:text};

-- name: comment_on_publication
COMMENT ON PUBLICATION {slot:sql} IS {comment:text};

-- name: create_publication
CREATE PUBLICATION {slot:sql} WITH (publish = 'insert', publish_via_partition_root = true);

-- name: publish_table
ALTER PUBLICATION {slot:sql} ADD TABLE {relation:sql};

-- name: create_slot
-- It waits for the transactions that are running.
SET LOCAL lock_timeout = 0;
SELECT pg_create_logical_replication_slot({slot:text}, 'pgoutput'{if failover}, failover => true{end});

-- name: slot_is_ready
SELECT 1 FROM pg_replication_slots WHERE slot_name = {slot:text} AND confirmed_flush_lsn IS NOT NULL;

-- name: record_slot
-- `copy` is what brings a source table's waiting rows over.
SET LOCAL enable_seqscan = on; SET LOCAL enable_hashjoin = on; SET LOCAL enable_sort = on;
{each copy ;}{copy:sql}{end};
INSERT INTO {table_cdc} (backlog_to)
SELECT greatest(pg_sequence_last_value(pg_get_serial_sequence('{table}', 'id')::regclass), max(id), 0) FROM {table};

-- name: derived_event_id
-- The same as `ids::derived`, for row `a`.
coalesce({event_id:sql}, left(encode(sha256(a.xmin::text::bytea || ' ' || coalesce({source_id:sql}, '') || ' ' || coalesce({payload:sql}, '') || ' '), 'hex'), 32)::uuid)

-- name: evict_reader
-- Takes the slot from a relay that has lost its lease.
SELECT pg_terminate_backend(active_pid, 2000) FROM pg_replication_slots WHERE slot_name = {slot:text} AND database = current_database() AND active;

-- name: remove_half_parked
-- A release of schema version 2 or earlier copied a message to the table and parked it in two transactions. If its
-- relay died between them, it has left a row that nothing would settle. The log still has that message.
DELETE FROM {table}
WHERE published_at IS NULL AND state = 0 AND version = 1 AND replays = 0 AND last_error IS NULL AND id > {backlog_to:int};

-- name: log_positions
SELECT (pg_current_wal_flush_lsn() - '0/0')::bigint AS written, (confirmed_flush_lsn - '0/0')::bigint AS confirmed
FROM pg_replication_slots, {table_cdc} WHERE slot_name = {slot:text};

-- name: count_only_in_log
-- An insert is `I`, the table's oid, and 8 bytes that end in the length of the first column, our id. In
-- binary, because a large payload does not fit in a message as hex. A log-only message is `M`, a flag, 8 bytes, and its prefix.
SELECT count(*)
FROM pg_logical_slot_peek_binary_changes({slot:text}, NULL, NULL, 'proto_version', '1', 'publication_names', {slot:text}, 'binary', 'true',
                                         'messages', 'true')
WHERE CASE WHEN get_byte(data, 0) = ascii('M')
           THEN get_byte(data, 1) = 1 AND substring(data FROM 11 FOR length({slot:text}) + 1) = textsend({slot:text}) || decode('00', 'hex')
           WHEN get_byte(data, 0) <> ascii('I') THEN false
           WHEN substring(data FROM 2 FOR 4) <> oidsend('{table}'::regclass) THEN true
           ELSE NOT EXISTS (SELECT FROM {table} WHERE id = ('x' || encode(substring(data FROM 14 FOR 8), 'hex'))::bit(64)::bigint) END;

-- name: has_emitted
SELECT 1 FROM {table_signing} WHERE slot IS NOT NULL;

-- name: secrets
SELECT secret, NULL::bigint AS retired_at FROM {table_signing}
UNION ALL
SELECT f.secret, (f.retired_at - '0/0')::bigint FROM {table_signing} s, unnest(s.former_secrets, s.retired_at) f(secret, retired_at);

-- name: drop_slot
-- The lock waits for the transactions that have emitted, and keeps new ones out until the slot has gone.
-- `unsent` is the statement `count_only_in_log`.
LOCK TABLE {table_signing};
SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = {slot:text} AND database = current_database() {if unsent}AND ({unsent:sql}) = 0{end};

-- name: drop_publication
-- With no former secret left, relays of schema version 2 can run again.
DROP PUBLICATION IF EXISTS {slot:sql};
DELETE FROM {table_cdc};
UPDATE {table_signing} SET slot = NULL, former_secrets = DEFAULT, retired_at = DEFAULT;
UPDATE {table_schema} SET usable_from = 2 WHERE version = 3;

-- name: snapshot
SELECT pg_current_snapshot()::text AS snapshot, (date_part('epoch', pg_postmaster_start_time()) * 1e6)::bigint::text AS started,
       (SELECT 1 FROM {table} WHERE held_key IS NOT NULL ORDER BY held_key LIMIT 1) IS NOT NULL AS any_held;

-- name: held_keys
SELECT k.name FROM unnest({key:keys}) k(name),
     LATERAL (SELECT FROM {table} WHERE held_key BETWEEN k.name AND k.name ORDER BY held_key, id LIMIT 1) h;

-- name: stored_by_id
SELECT event_id, id, uuid_hash_extended(event_id, id) AS stamp, version, state = 0 AND published_at IS NULL AS is_fresh
FROM {table} WHERE id = ANY({id:ints});

-- name: stored_by_event_id
-- `contents` is the same as `ids::contents`.
SELECT event_id, id, uuid_hash_extended(event_id, id) AS stamp, version,
       {if contents}left(encode(sha256(textsend(topic) || ' ' || coalesce(textsend(message_key), '') || ' ' || coalesce(payload, '') || ' '), 'hex'), 32)::uuid
       {else}NULL{end} AS contents
FROM {table} WHERE event_id = ANY({event_id:texts}::uuid[]);

-- name: store_logged
-- Held rows are ordered by id, so new ids are taken in log order. A message keeps its id, if it is given
-- one, unless the sequence has handed that to another row or has yet to. A row that `moves` is in the table
-- already, and only gets a new id. The version of 1 tells the log's reader that these rows are not new.
WITH logged(place, id, moves, event_id, topic, message_key, order_key, event_type, headers, payload, deliver_at) AS (
    VALUES {each event_id ,}({place:int}::bigint, {id:int}::bigint, {moves:int}::bigint, {event_id:text}::text::uuid, {topic:text}::text,
            {message_key:text}::text, {order_key:text}::text, {event_type:text}::text, {headers:text}::text::jsonb, {payload:bytes}::bytea,
            timestamptz 'epoch' + {deliver_at:int}::bigint * interval '1 microsecond'){end}),
moved AS (
    DELETE FROM {table} WHERE id = ANY(ARRAY(SELECT moves FROM logged))
      AND (event_id IN (SELECT event_id FROM logged) AND state = 0 AND published_at IS NULL) IS TRUE
    RETURNING *)
INSERT INTO {table} (id, event_id, topic, message_key, order_key, event_type, headers, payload, deliver_at, created_at, version)
OVERRIDING SYSTEM VALUE
SELECT CASE WHEN l.id <= (SELECT pg_sequence_last_value(pg_get_serial_sequence('{table}', 'id')::regclass))
             AND (SELECT 1 FROM {table} o WHERE o.id = l.id) IS NULL
            THEN l.id ELSE nextval((SELECT pg_get_serial_sequence('{table}', 'id')::regclass)) END,
       l.event_id, coalesce(m.topic, l.topic), coalesce(m.message_key, l.message_key), coalesce(m.order_key, l.order_key),
       coalesce(m.event_type, l.event_type), coalesce(m.headers, l.headers), coalesce(m.payload, l.payload), l.deliver_at,
       coalesce(m.created_at, clock_timestamp()), 1
FROM logged l LEFT JOIN moved m ON m.id = l.moves ORDER BY l.place
ON CONFLICT DO NOTHING;

-- name: park_logged
-- What `park` does, by event id, because it runs in the transaction that gives the rows their ids.
SET LOCAL lock_timeout = 25;
UPDATE {table} o
SET state = 1, held_key = CASE WHEN o.deliver_at IS NULL THEN left(coalesce(o.order_key, o.message_key), 256) END,
    due_topic = CASE WHEN o.deliver_at > statement_timestamp() THEN '' ELSE left(o.topic, 256) END,
    due_at = CASE WHEN o.event_id = ANY({due:texts}::uuid[]) THEN greatest(o.deliver_at, statement_timestamp()) END
WHERE o.event_id = ANY({event_id:texts}::uuid[]) AND (o.state = 0 AND o.published_at IS NULL) IS TRUE;
