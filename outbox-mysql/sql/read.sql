-- The relay's reads. Each runs at READ COMMITTED.
--
-- Keys and topics are compared as bytes, because even binary collations ignore trailing spaces. A row's
-- stamp tells it from a later one with its id. Every query has a LIMIT, which overrides `sql_select_limit`.

-- name: fresh
-- A delayed row is `later` even when its time has come, so that `uncancelled` alone guards `cancel`.
SELECT o.id, CAST((o.id & 0x7fffffff) << 32 | CRC32(o.event_id) AS SIGNED) AS stamp, o.version,
       COALESCE(IF(o.deliver_at IS NULL, CRC32(LEFT(CAST(COALESCE(o.order_key, o.message_key) AS BINARY), 256)), NULL), o.id) & 63 AS shard,
       IF(o.deliver_at IS NULL, LEFT(CAST(COALESCE(o.order_key, o.message_key) AS BINARY), 256), NULL) AS order_key, o.attempts,
       COALESCE(TIMESTAMPDIFF(MICROSECOND, COALESCE(o.replayed_at, IF(o.deliver_at > o.created_at, o.deliver_at, o.created_at)), UTC_TIMESTAMP(6)), 0) AS age,
       TIMESTAMPDIFF(MICROSECOND, TIMESTAMP '1970-01-01 00:00:00', o.created_at) AS enqueued_at,
       CASE WHEN o.deliver_at IS NOT NULL THEN 'later'
            -- MariaDB would look NULL up, and so pass every row that holds no key.
            WHEN COALESCE(o.order_key, o.message_key) IS NULL THEN 'ready'
            -- This is asked once, and usually saves the look-up for each row.
            WHEN (SELECT 1 FROM {table} h FORCE INDEX ({name}_held) WHERE h.held_key IS NOT NULL ORDER BY h.held_key LIMIT 1) IS NULL THEN 'ready'
            WHEN (SELECT 1 FROM {table} h FORCE INDEX ({name}_held)
                  WHERE h.held_key = LEFT(CAST(COALESCE(o.order_key, o.message_key) AS BINARY), 256) LIMIT 1) IS NULL THEN 'ready'
            ELSE 'held' END AS readiness,
       o.event_id, LEFT(CAST(o.topic AS BINARY), 256) AS topic, LEFT(CAST(o.message_key AS BINARY), 256) AS message_key,
       LEFT(CAST(o.event_type AS BINARY), 256) AS event_type, o.replays, o.headers_bytes, o.payload_bytes,
       IF(COALESCE(o.headers_bytes, 0) + COALESCE(o.payload_bytes, 0) <= {share:int},
          CAST(CAST(o.headers AS CHAR CHARACTER SET utf8mb4) AS BINARY), NULL) AS headers,
       IF(COALESCE(o.headers_bytes, 0) + COALESCE(o.payload_bytes, 0) <= {share:int}, o.payload, NULL) AS payload
FROM {table} o FORCE INDEX ({name}_unpublished)
WHERE o.published_at IS NULL AND o.state = 0
  {if skip}AND CAST((o.id & 0x7fffffff) << 32 | CRC32(o.event_id) AS SIGNED) NOT IN {skip:ints}{end}
  {if shards}AND COALESCE(IF(o.deliver_at IS NULL, CRC32(LEFT(CAST(COALESCE(o.order_key, o.message_key) AS BINARY), 256)), NULL), o.id) & 63
                 IN {shards:ints}{end}
ORDER BY o.state, o.id LIMIT {limit:int};

-- name: any_fresh
SELECT 1 FROM {table} o FORCE INDEX ({name}_unpublished)
WHERE o.published_at IS NULL AND o.state = 0
  {if skip}AND CAST((o.id & 0x7fffffff) << 32 | CRC32(o.event_id) AS SIGNED) NOT IN {skip:ints}{end}
  {if shards}AND COALESCE(IF(o.deliver_at IS NULL, CRC32(LEFT(CAST(COALESCE(o.order_key, o.message_key) AS BINARY), 256)), NULL), o.id) & 63
                 IN {shards:ints}{end}
LIMIT 1;

-- name: rows_by_id
-- Its columns are those of `fresh`.
SELECT o.id, CAST((o.id & 0x7fffffff) << 32 | CRC32(o.event_id) AS SIGNED) AS stamp, o.version,
       COALESCE(CRC32(o.held_key), o.id) & 63 AS shard, o.held_key AS order_key, o.attempts,
       COALESCE(TIMESTAMPDIFF(MICROSECOND, COALESCE(o.replayed_at, IF(o.deliver_at > o.created_at, o.deliver_at, o.created_at)), UTC_TIMESTAMP(6)), 0) AS age,
       TIMESTAMPDIFF(MICROSECOND, TIMESTAMP '1970-01-01 00:00:00', o.created_at) AS enqueued_at,
       CASE WHEN o.state <> 1 AND o.held_key IS NULL THEN 'gone'
            WHEN o.state = 2 OR o.due_at > UTC_TIMESTAMP(6) THEN 'later' ELSE 'ready' END AS readiness,
       o.event_id, LEFT(CAST(o.topic AS BINARY), 256) AS topic, LEFT(CAST(o.message_key AS BINARY), 256) AS message_key,
       LEFT(CAST(o.event_type AS BINARY), 256) AS event_type, o.replays, o.headers_bytes, o.payload_bytes,
       IF(COALESCE(o.headers_bytes, 0) + COALESCE(o.payload_bytes, 0) <= {share:int},
          CAST(CAST(o.headers AS CHAR CHARACTER SET utf8mb4) AS BINARY), NULL) AS headers,
       IF(COALESCE(o.headers_bytes, 0) + COALESCE(o.payload_bytes, 0) <= {share:int}, o.payload, NULL) AS payload
FROM JSON_TABLE('[{each id ,}{id:int}{end}]', '$[*]' COLUMNS (id BIGINT PATH '$')) c
     STRAIGHT_JOIN {table} o FORCE INDEX (PRIMARY) ON o.id = c.id
LIMIT {count:int};

-- name: due_topics
-- A loose index scan, which steps from one value to the next.
SELECT due_topic FROM {table} FORCE INDEX ({name}_due) WHERE due_topic IS NOT NULL
GROUP BY due_topic HAVING MIN(due_at) <= UTC_TIMESTAMP(6) LIMIT 1000000;

-- name: due_heads
SELECT o.id, o.held_key, o.deliver_at IS NOT NULL AS is_delayed FROM {table} o FORCE INDEX ({name}_due)
WHERE o.due_topic IN {topics:keys} AND o.due_at <= UTC_TIMESTAMP(6)
  {if skip}AND CAST((o.id & 0x7fffffff) << 32 | CRC32(o.event_id) AS SIGNED) NOT IN {skip:ints}{end}
  {if shards}AND COALESCE(CRC32(o.held_key), o.id) & 63 IN {shards:ints}{end}
  AND (o.held_key IS NULL
       OR o.id = (SELECT h.id FROM {table} h FORCE INDEX ({name}_held) WHERE h.held_key = o.held_key ORDER BY h.held_key, h.id LIMIT 1))
ORDER BY o.due_topic, o.due_at LIMIT {limit:int};

-- name: uncancelled
SELECT o.id FROM (SELECT * FROM JSON_TABLE('[{each id ,}{id:int}{end}]', '$[*]' COLUMNS (id BIGINT PATH '$')) j) c
     STRAIGHT_JOIN {table} o FORCE INDEX (PRIMARY) ON o.id = c.id
LIMIT {count:int} FOR UPDATE SKIP LOCKED;

-- name: existing
SELECT id FROM {table} FORCE INDEX (PRIMARY) WHERE id IN {id:ints} LIMIT {count:int};

-- name: held_ids
-- MariaDB has no LATERAL.
SELECT id FROM ({each key UNION ALL}(SELECT id FROM {table} FORCE INDEX ({name}_held) WHERE held_key = {key:key}
                                     ORDER BY held_key, id LIMIT {limit:int}){end}) held
LIMIT {count:int};

-- name: heads
-- The inner query is a loose index scan too.
SELECT o.id, h.held_key, CRC32(h.held_key) & 63 AS shard, o.state = 1 AS is_parked, o.due_at IS NOT NULL AS is_timed
FROM (SELECT held_key, MIN(id) AS id FROM {table} FORCE INDEX ({name}_held)
      WHERE held_key {if after}> {after:key}{else}IS NOT NULL{end} GROUP BY held_key ORDER BY held_key LIMIT {limit:int}) h
     STRAIGHT_JOIN {table} o FORCE INDEX (PRIMARY) ON o.id = h.id
ORDER BY h.held_key LIMIT {limit:int};

-- name: any_fresh_to_send
SELECT 1 FROM {table} FORCE INDEX ({name}_unpublished)
WHERE published_at IS NULL AND state = 0 AND COALESCE(deliver_at <= UTC_TIMESTAMP(6), TRUE) LIMIT 1;

-- name: any_keyless_to_send
-- Rows that have no time come first in each topic, so it starts at the first time. Only if that is a
-- scheduled row, which an older release has not shelved, does it look further.
SELECT 1 FROM (SELECT due_topic, MIN(due_at) AS first_at FROM {table} FORCE INDEX ({name}_due) WHERE due_topic IS NOT NULL
               GROUP BY due_topic HAVING first_at <= UTC_TIMESTAMP(6) OR first_at IS NOT NULL AND due_topic > '') t
WHERE COALESCE((SELECT 1 FROM {table} o FORCE INDEX ({name}_due) WHERE o.due_topic = t.due_topic AND o.due_at = t.first_at
                  AND o.held_key IS NULL AND COALESCE(o.deliver_at <= UTC_TIMESTAMP(6), TRUE) LIMIT 1),
               (SELECT 1 FROM {table} o FORCE INDEX ({name}_due) WHERE o.due_topic = t.due_topic AND o.due_at > t.first_at
                  AND o.held_key IS NULL AND COALESCE(o.deliver_at <= UTC_TIMESTAMP(6), TRUE) LIMIT 1)) = 1
LIMIT 1;

-- name: leases
SELECT id AS relay, shards, TIMESTAMPDIFF(MICROSECOND, UTC_TIMESTAMP(6), expires_at) AS remaining,
       NULL AS paused, 0 AS version, 0 AS usable_from
FROM {table_relays} WHERE expires_at > UTC_TIMESTAMP(6)
UNION ALL SELECT NULL, 0, 0, topic, 0, 0 FROM {table_pauses}
UNION ALL SELECT NULL, 0, 0, NULL, version, usable_from FROM {table_schema}
LIMIT 1000000;
