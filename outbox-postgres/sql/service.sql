-- What runs in a service's own transactions. Their values are parameters, except for the keys to lock.

-- name: enqueue
-- ON CONFLICT names no column, because that would need the right to SELECT it.
INSERT INTO {table} (event_id, topic, message_key, order_key, event_type, headers, payload, deliver_at)
VALUES {each event_id ,}({event_id:text}::text::uuid, {topic:text}, {message_key:text}, {order_key:text}, {event_type:text},
        {headers:text}::text::jsonb, {payload:bytes},
        {if at}timestamptz 'epoch' + {at:int}::bigint * interval '1 microsecond'
        {else}{if after}statement_timestamp() + {after:int}::bigint * interval '1 microsecond'{else}NULL{end}{end}){end}
{if pass_over_repeats}ON CONFLICT DO NOTHING{end};

-- name: emit_checked
-- What the function does, for a message that is checked and laid out already, and so sooner. It returns no row
-- where the function has more to do or to say.
SELECT pg_logical_emit_message(true, slot::text, substr(sha256(secret || xidsend(pg_current_xact_id()::xid) || message), 1, 16) || message) IS NULL
FROM {table_signer}, pg_get_replication_slots(), (SELECT {message:bytes}::bytea AS message) given
WHERE slot_name = slot AND confirmed_flush_lsn IS NOT NULL AND wal_status <> 'lost'
  AND datoid = (SELECT oid FROM pg_database WHERE datname = current_database());

-- name: emit
SELECT {table_emit}({topic:text}::text, {payload:bytes}::bytea, {message_key:text}::text, {order_key:text}::text, {event_type:text}::text,
                    {headers:text}::text::jsonb, {event_id:text}::text::uuid)::text;

-- name: lock_keys
-- The same lock as the SQL function's `lock_key`.
SELECT pg_advisory_xact_lock(hashtextextended('{name}:' || k, 0))::text FROM unnest({key:texts}) k;

-- name: cancel
-- A relay may be reading a message that is within 100 ms of its time.
DELETE FROM {table}
WHERE event_id = {event_id:text}::text::uuid AND published_at IS NULL AND deliver_at > statement_timestamp() + interval '100 ms';

-- name: has_event
SELECT 1 FROM {table} WHERE event_id = {event_id:text}::text::uuid;

-- name: find_to_cancel

-- name: cancel_key
DELETE FROM {table}
WHERE topic = {topic:text} AND message_key = {key:text} AND published_at IS NULL AND deliver_at > statement_timestamp() + interval '100 ms';

-- name: insert_marker
-- The caller acknowledges its broker after the commit, so that must wait for the disk.
INSERT INTO {table_inbox} (consumer, event_id) VALUES ({consumer:text}, {event_id:text}) ON CONFLICT DO NOTHING
RETURNING CASE WHEN current_setting('synchronous_commit') = 'off' THEN set_config('synchronous_commit', 'on', true) END;

-- name: ensure_version
INSERT INTO {table_inbox_versions} AS v (consumer, event_key) VALUES ({consumer:text}, {key:text})
ON CONFLICT (consumer, event_key) DO UPDATE SET version = v.version;
