-- The relay's reads. Each runs after the settings in `src/isolation.rs`.
--
-- A row's stamp tells it from a later one that gets its id after a crash.
--
-- A queue's statistics are always out of date, so the statements in this folder steer the planner in three ways:
--
-- * `x BETWEEN v AND v` means `x = v`. Given `=`, the planner drops `x` from the ORDER BY, and may then walk the
--   primary key past every published row. The range keeps it on the index that begins with `x`.
-- * `(condition) IS TRUE` means `condition`. No index can serve it, so it only filters the rows that the intended
--   index has found.
-- * `ORDER BY id + 0` is the order of `id`. No index has that order, so the planner chooses one by the WHERE alone.

-- name: fresh
-- A delayed row is `later` even when its time has come, so that `uncancelled` alone guards `cancel`.
SELECT o.id, r.stamp, o.version, r.shard, k.name AS order_key, o.attempts,
       (least(greatest((SELECT date_part('epoch', statement_timestamp())) - date_part('epoch', r.since), 0), 2.5e11) * 1e6)::bigint AS age,
       (least(greatest(date_part('epoch', o.created_at), 0), 2.5e11) * 1e6)::bigint AS enqueued_at,
       CASE WHEN o.deliver_at IS NOT NULL THEN 'later'
            -- This is asked once, and usually saves the look-up for each row.
            WHEN (SELECT 1 FROM {table} WHERE held_key IS NOT NULL ORDER BY held_key LIMIT 1) IS NULL THEN 'ready'
            ELSE coalesce((SELECT 'held' FROM {table} WHERE held_key BETWEEN k.name AND k.name ORDER BY held_key, id LIMIT 1), 'ready')
       END AS readiness,
       o.event_id, left(o.topic, 256) AS topic, left(o.message_key, 256) AS message_key, left(o.event_type, 256) AS event_type,
       o.replays, s.headers_bytes, s.payload_bytes,
       CASE WHEN coalesce(s.headers_bytes, 0) <= {share:int} - coalesce(s.payload_bytes, 0) THEN h.json END AS headers,
       CASE WHEN coalesce(s.headers_bytes, 0) <= {share:int} - coalesce(s.payload_bytes, 0) THEN o.payload END AS payload
FROM {table} o,
     LATERAL (SELECT CASE WHEN o.deliver_at IS NULL THEN left(coalesce(o.order_key, o.message_key), 256) END AS name) k,
     LATERAL (SELECT uuid_hash_extended(o.event_id, o.id) AS stamp, coalesce(hashtext(k.name), o.id) & 63 AS shard,
                     coalesce(o.replayed_at, greatest(o.deliver_at, o.created_at)) AS since) r,
     -- Only strings become text: a few bytes of jsonb can hold a number of 131,072 digits. `0` is no header.
     LATERAL (SELECT CASE WHEN o.headers IS NULL OR pg_column_size(o.headers) > 131072 THEN NULL
                          WHEN NOT o.headers @? 'strict $.* ? (@.type() != "string")' OR jsonb_typeof(o.headers) IN ('string', 'null')
                          THEN o.headers::text ELSE '0' END AS json) h,
     LATERAL (SELECT CASE WHEN pg_column_size(o.headers) > 131072 THEN 1 << 30 ELSE octet_length(h.json) END AS headers_bytes,
                     octet_length(o.payload) AS payload_bytes) s
WHERE o.published_at IS NULL AND o.state BETWEEN 0 AND 0
  -- The floor counts only in the era that it was found in. See `sequence_state`.
  {if floor}AND o.id > (SELECT CASE WHEN concat(date_part('epoch', pg_postmaster_start_time())::numeric, ' ',
                                                date_part('epoch', pg_stat_get_bgwriter_stat_reset_time())::numeric, ' ',
                                                pg_relation_filenode({sequence:int}::oid)) = {era:text}
                                    THEN {floor:int} ELSE 0 END::bigint){end}
  -- Wrapped, or the planner concludes that no row is left, and then sorts the whole backlog.
  {if skip}AND coalesce(r.stamp <> ALL({skip:ints}), true){end}
  {if rising}AND NOT EXISTS (SELECT FROM pg_sequence WHERE seqrelid = {rising:int}::oid AND (seqcache > 1 OR seqincrement < 0 OR seqcycle)){end}
  {if shards}AND r.shard = ANY({shards:ints}){end}
ORDER BY o.state, o.id LIMIT {limit:int};

-- name: any_fresh
SELECT 1 FROM {table} o
WHERE o.published_at IS NULL AND o.state BETWEEN 0 AND 0
  {if floor}AND o.id > (SELECT CASE WHEN concat(date_part('epoch', pg_postmaster_start_time())::numeric, ' ',
                                                date_part('epoch', pg_stat_get_bgwriter_stat_reset_time())::numeric, ' ',
                                                pg_relation_filenode({sequence:int}::oid)) = {era:text}
                                    THEN {floor:int} ELSE 0 END::bigint){end}
  {if skip}AND coalesce(uuid_hash_extended(o.event_id, o.id) <> ALL({skip:ints}), true){end}
  {if shards}AND coalesce(CASE WHEN o.deliver_at IS NULL THEN hashtext(left(coalesce(o.order_key, o.message_key), 256)) END, o.id) & 63
                 = ANY({shards:ints}){end}
ORDER BY o.state, o.id LIMIT 1;

-- name: rows_by_id
-- Its columns are those of `fresh`.
SELECT o.id, uuid_hash_extended(o.event_id, o.id) AS stamp, o.version,
       coalesce(hashtext(o.held_key), o.id) & 63 AS shard, o.held_key AS order_key, o.attempts,
       (least(greatest(date_part('epoch', statement_timestamp())
                       - date_part('epoch', coalesce(o.replayed_at, greatest(o.deliver_at, o.created_at))), 0), 2.5e11) * 1e6)::bigint AS age,
       (least(greatest(date_part('epoch', o.created_at), 0), 2.5e11) * 1e6)::bigint AS enqueued_at,
       CASE WHEN o.state <> 1 AND o.held_key IS NULL THEN 'gone'
            WHEN o.state = 2 OR o.due_at > statement_timestamp() THEN 'later' ELSE 'ready' END AS readiness,
       o.event_id, left(o.topic, 256) AS topic, left(o.message_key, 256) AS message_key, left(o.event_type, 256) AS event_type,
       o.replays, s.headers_bytes, s.payload_bytes,
       CASE WHEN coalesce(s.headers_bytes, 0) <= {share:int} - coalesce(s.payload_bytes, 0) THEN h.json END AS headers,
       CASE WHEN coalesce(s.headers_bytes, 0) <= {share:int} - coalesce(s.payload_bytes, 0) THEN o.payload END AS payload
FROM {table} o,
     LATERAL (SELECT CASE WHEN o.headers IS NULL OR pg_column_size(o.headers) > 131072 THEN NULL
                          WHEN NOT o.headers @? 'strict $.* ? (@.type() != "string")' OR jsonb_typeof(o.headers) IN ('string', 'null')
                          THEN o.headers::text ELSE '0' END AS json) h,
     LATERAL (SELECT CASE WHEN pg_column_size(o.headers) > 131072 THEN 1 << 30 ELSE octet_length(h.json) END AS headers_bytes,
                     octet_length(o.payload) AS payload_bytes) s
WHERE o.id = ANY((SELECT {id:ints})::bigint[]);

-- name: due_topics
-- It steps from one value to the next in the index.
WITH RECURSIVE t(name) AS (
    SELECT (SELECT due_topic FROM {table} WHERE due_at IS NOT NULL ORDER BY due_topic LIMIT 1)
    UNION ALL
    SELECT (SELECT due_topic FROM {table} WHERE due_at IS NOT NULL AND due_topic > t.name ORDER BY due_topic LIMIT 1)
    FROM t WHERE t.name IS NOT NULL)
SELECT name FROM t
WHERE (SELECT due_at FROM {table} WHERE due_at IS NOT NULL AND due_topic = t.name ORDER BY due_at LIMIT 1) <= statement_timestamp();

-- name: due_heads
SELECT o.id, o.held_key, o.deliver_at IS NOT NULL AS is_delayed FROM {table} o
WHERE o.due_topic = ANY({topics:keys}) AND o.due_at <= statement_timestamp()
  {if skip}AND coalesce(uuid_hash_extended(o.event_id, o.id) <> ALL({skip:ints}), true){end}
  {if shards}AND coalesce(hashtext(o.held_key), o.id) & 63 = ANY({shards:ints}){end}
  AND (o.held_key IS NULL
       OR o.id = (SELECT id FROM {table} WHERE held_key BETWEEN o.held_key AND o.held_key ORDER BY held_key, id LIMIT 1))
ORDER BY o.due_topic, o.due_at LIMIT {limit:int};

-- name: uncancelled
-- The weakest lock, which only a delete or FOR UPDATE stands in the way of.
SELECT id FROM {table} WHERE id = ANY((SELECT {id:ints})::bigint[]) FOR KEY SHARE SKIP LOCKED;

-- name: existing
SELECT id FROM {table} WHERE id = ANY((SELECT {id:ints})::bigint[]);

-- name: held_ids
SELECT h.id FROM unnest({key:keys}) k(name),
     LATERAL (SELECT id FROM {table} WHERE held_key BETWEEN k.name AND k.name ORDER BY held_key, id LIMIT {limit:int}) h;

-- name: heads
-- It steps from one key to the next in the index.
WITH RECURSIVE head AS (
    (SELECT id, held_key, state, due_at FROM {table}
     WHERE held_key {if after}> {after:key}{else}IS NOT NULL{end} ORDER BY held_key, id LIMIT 1)
    UNION ALL
    SELECT next.* FROM head,
         LATERAL (SELECT id, held_key, state, due_at FROM {table} WHERE held_key > head.held_key ORDER BY held_key, id LIMIT 1) next)
SELECT id, held_key, hashtext(held_key) & 63 AS shard, state = 1 AS is_parked, due_at IS NOT NULL AS is_timed
FROM head LIMIT {limit:int};

-- name: any_fresh_to_send
SELECT 1 FROM {table}
WHERE published_at IS NULL AND state BETWEEN 0 AND 0 AND coalesce(deliver_at <= statement_timestamp(), true)
ORDER BY state, id LIMIT 1;

-- name: any_keyless_to_send
(SELECT 1 FROM {table} WHERE due_topic = '' AND due_at <= statement_timestamp() ORDER BY due_at LIMIT 1)
UNION ALL
(SELECT 1 FROM {table}
 WHERE due_topic > '' AND due_at IS NOT NULL AND (held_key IS NULL AND coalesce(deliver_at <= statement_timestamp(), true)) IS TRUE
 ORDER BY due_topic, due_at LIMIT 1);

-- name: leases
SELECT id AS relay, shards, (least(date_part('epoch', expires_at) - date_part('epoch', statement_timestamp()), 2.5e11) * 1e6)::bigint AS remaining,
       NULL::text AS paused, NULL::int AS version, NULL::int AS usable_from
FROM {table_relays} WHERE expires_at > statement_timestamp()
UNION ALL SELECT NULL, NULL, NULL, topic, NULL, NULL FROM {table_pauses}
UNION ALL SELECT NULL, NULL, NULL, NULL, version, usable_from FROM {table_schema};

-- name: sequence_state
-- For `src/floor.rs`.
-- The era changes at a restart, a crash, a failover and a reset of the sequence. Ids can repeat after any
-- of these, and a pool may reconnect without reporting an error. A standby keeps its era when it is promoted,
-- so it must yield no floor: its sequence is ahead of the ids that were taken, and it cannot see who has them.
SELECT coalesce(CASE WHEN has_sequence_privilege(s, 'SELECT,USAGE') AND NOT pg_is_in_recovery()
                     THEN pg_sequence_last_value(s) END, 0) AS last_value,
       s::oid::bigint AS sequence,
       concat(date_part('epoch', pg_postmaster_start_time())::numeric, ' ',
              date_part('epoch', pg_stat_get_bgwriter_stat_reset_time())::numeric, ' ', pg_relation_filenode(s)) AS era
FROM CAST(pg_get_serial_sequence('{table}', 'id') AS regclass) s WHERE s IS NOT NULL;
