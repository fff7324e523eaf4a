-- The relay's reads.
--
-- A column can hold any type, so each is cast: text, numbers and blobs of the same bytes are the same.
-- `substr` makes an empty blob NULL, which `coalesce` undoes. `deliver_at` may be ISO 8601 text, with or
-- without an offset, or seconds since 1970; `at` is that in our own form. There is no hash function, so a
-- key's shard comes from its ends, where keys mostly differ. The id serves as the stamp, because
-- AUTOINCREMENT never gives one twice.
--
-- In all of this folder, `+x` has the value of the column `x`, but is an expression. So SQLite chooses no index for it,
-- and does not convert what it is compared with to the column's type, which would keep that side's index out of use.

-- name: fresh
-- A delayed row is `later` even when its time has come, so that `uncancelled` alone guards `cancel`.
SELECT o.id, o.id AS stamp, o.version,
       coalesce((length(o.name) + coalesce(unicode(substr(o.name, -1, 1)), 0) + coalesce(unicode(substr(o.name, -2, 1)), 0) * 10
                + coalesce(unicode(substr(o.name, -3, 1)), 0) * 37 + coalesce(unicode(substr(o.name, 1, 1)), 0) * 7), o.id) & 63 AS shard,
       o.name AS order_key, max(CAST(o.attempts AS INTEGER), 0) AS attempts,
       coalesce(CAST((unixepoch('subsec') - unixepoch(coalesce(o.replayed_at, iif(o.at > o.created_at, o.at, o.created_at)), 'subsec')) * 1e6 AS INTEGER), 0) AS age,
       CAST(round(unixepoch(o.created_at, 'auto', 'subsec') * 1e3) * 1e3 AS INTEGER) AS enqueued_at,
       CASE WHEN o.deliver_at IS NOT NULL THEN iif(o.at IS NULL, 'no time', 'later')
            -- This is asked once, and usually saves the look-up for each row.
            WHEN NOT EXISTS (SELECT 1 FROM {table} WHERE held_key >= X'') THEN 'ready'
            WHEN EXISTS (SELECT 1 FROM {table} WHERE held_key = o.name) THEN 'held' ELSE 'ready' END AS readiness,
       coalesce(substr(CAST(o.event_id AS BLOB), 1, 256), CAST(o.event_id AS BLOB)) AS event_id,
       coalesce(substr(CAST(o.topic AS BLOB), 1, 256), CAST(o.topic AS BLOB)) AS topic,
       coalesce(substr(CAST(o.message_key AS BLOB), 1, 256), CAST(o.message_key AS BLOB)) AS message_key,
       coalesce(substr(CAST(o.event_type AS BLOB), 1, 256), CAST(o.event_type AS BLOB)) AS event_type,
       max(CAST(o.replays AS INTEGER), 0) AS replays, octet_length(o.headers) AS headers_bytes, octet_length(o.payload) AS payload_bytes,
       iif(coalesce(octet_length(o.headers), 0) + coalesce(octet_length(o.payload), 0) <= {share:int}, CAST(o.headers AS BLOB), NULL) AS headers,
       iif(coalesce(octet_length(o.headers), 0) + coalesce(octet_length(o.payload), 0) <= {share:int}, CAST(o.payload AS BLOB), NULL) AS payload
FROM (SELECT *, strftime('%Y-%m-%d %H:%M:%f', o.deliver_at, 'auto') AS at,
             iif(o.deliver_at IS NULL, coalesce(substr(CAST(coalesce(o.order_key, o.message_key) AS BLOB), 1, 256), CAST(coalesce(o.order_key, o.message_key) AS BLOB)), NULL) AS name
      FROM {table} o) o
WHERE o.published_at IS NULL AND o.state = 0 {if skip}AND +o.id NOT IN {skip:ints}{end} {if shards}AND shard IN {shards:ints}{end}
ORDER BY o.state, o.id LIMIT {limit:int};

-- name: any_fresh
SELECT coalesce((length(o.name) + coalesce(unicode(substr(o.name, -1, 1)), 0) + coalesce(unicode(substr(o.name, -2, 1)), 0) * 10
                + coalesce(unicode(substr(o.name, -3, 1)), 0) * 37 + coalesce(unicode(substr(o.name, 1, 1)), 0) * 7), o.id) & 63 AS shard
FROM (SELECT *, strftime('%Y-%m-%d %H:%M:%f', o.deliver_at, 'auto') AS at,
             iif(o.deliver_at IS NULL, coalesce(substr(CAST(coalesce(o.order_key, o.message_key) AS BLOB), 1, 256), CAST(coalesce(o.order_key, o.message_key) AS BLOB)), NULL) AS name
      FROM {table} o) o
WHERE o.published_at IS NULL AND o.state = 0 {if skip}AND +o.id NOT IN {skip:ints}{end} {if shards}AND shard IN {shards:ints}{end}
ORDER BY o.state, o.id LIMIT 1;

-- name: rows_by_id
-- Its columns are those of `fresh`.
SELECT o.id, o.id AS stamp, o.version,
       coalesce((length(o.held_key) + coalesce(unicode(substr(o.held_key, -1, 1)), 0) + coalesce(unicode(substr(o.held_key, -2, 1)), 0) * 10
                + coalesce(unicode(substr(o.held_key, -3, 1)), 0) * 37 + coalesce(unicode(substr(o.held_key, 1, 1)), 0) * 7), o.id) & 63 AS shard,
       o.held_key AS order_key, max(CAST(o.attempts AS INTEGER), 0) AS attempts,
       coalesce(CAST((unixepoch('subsec') - unixepoch(coalesce(o.replayed_at, iif(o.at > o.created_at, o.at, o.created_at)), 'subsec')) * 1e6 AS INTEGER), 0) AS age,
       CAST(round(unixepoch(o.created_at, 'auto', 'subsec') * 1e3) * 1e3 AS INTEGER) AS enqueued_at,
       CASE WHEN o.state <> 1 AND o.held_key IS NULL THEN 'gone'
            WHEN o.state = 2 OR o.due_at > strftime('%Y-%m-%d %H:%M:%f', 'now') THEN 'later'
            WHEN o.deliver_at IS NOT NULL AND o.at IS NULL THEN 'no time' ELSE 'ready' END AS readiness,
       coalesce(substr(CAST(o.event_id AS BLOB), 1, 256), CAST(o.event_id AS BLOB)) AS event_id,
       coalesce(substr(CAST(o.topic AS BLOB), 1, 256), CAST(o.topic AS BLOB)) AS topic,
       coalesce(substr(CAST(o.message_key AS BLOB), 1, 256), CAST(o.message_key AS BLOB)) AS message_key,
       coalesce(substr(CAST(o.event_type AS BLOB), 1, 256), CAST(o.event_type AS BLOB)) AS event_type,
       max(CAST(o.replays AS INTEGER), 0) AS replays, octet_length(o.headers) AS headers_bytes, octet_length(o.payload) AS payload_bytes,
       iif(coalesce(octet_length(o.headers), 0) + coalesce(octet_length(o.payload), 0) <= {share:int}, CAST(o.headers AS BLOB), NULL) AS headers,
       iif(coalesce(octet_length(o.headers), 0) + coalesce(octet_length(o.payload), 0) <= {share:int}, CAST(o.payload AS BLOB), NULL) AS payload
FROM (SELECT *, strftime('%Y-%m-%d %H:%M:%f', o.deliver_at, 'auto') AS at FROM {table} o NOT INDEXED) o
WHERE o.id IN {id:ints};

-- name: due_topics
-- It steps from one value to the next in the index.
WITH RECURSIVE t(name) AS (
    SELECT (SELECT due_topic FROM {table} WHERE due_at IS NOT NULL ORDER BY due_topic LIMIT 1)
    UNION ALL
    SELECT (SELECT due_topic FROM {table} WHERE due_at IS NOT NULL AND due_topic > t.name ORDER BY due_topic LIMIT 1)
    FROM t WHERE t.name IS NOT NULL)
SELECT name FROM t
WHERE (SELECT due_at FROM {table} WHERE due_at IS NOT NULL AND due_topic = t.name ORDER BY due_at LIMIT 1) <= strftime('%Y-%m-%d %H:%M:%f', 'now');

-- name: due_heads
SELECT o.id, o.held_key, o.deliver_at IS NOT NULL AS is_delayed FROM {table} o
WHERE o.due_topic IN {topics:keys} AND o.due_at <= strftime('%Y-%m-%d %H:%M:%f', 'now')
  {if skip}AND +o.id NOT IN {skip:ints}{end}
  {if shards}AND coalesce((length(o.held_key) + coalesce(unicode(substr(o.held_key, -1, 1)), 0) + coalesce(unicode(substr(o.held_key, -2, 1)), 0) * 10
                           + coalesce(unicode(substr(o.held_key, -3, 1)), 0) * 37 + coalesce(unicode(substr(o.held_key, 1, 1)), 0) * 7), o.id) & 63
                 IN {shards:ints}{end}
  AND (+o.held_key IS NULL OR +o.id = (SELECT id FROM {table} WHERE held_key = o.held_key ORDER BY held_key, id LIMIT 1))
ORDER BY o.due_topic, o.due_at LIMIT {limit:int};

-- name: uncancelled
-- As a write, it waits for the one transaction that may be cancelling.
UPDATE {table} NOT INDEXED SET version = version WHERE id IN {id:ints} RETURNING id;

-- name: existing
SELECT id FROM {table} NOT INDEXED WHERE id IN {id:ints};

-- name: held_ids
-- Without the +, newer versions sort all of the key's rows.
SELECT p.id FROM (VALUES {each key ,}({key:key}){end}) k CROSS JOIN {table} p
WHERE p.id IN (SELECT id FROM {table} WHERE held_key = +k.column1 ORDER BY held_key, id LIMIT {limit:int});

-- name: heads
-- It steps from one key to the next in the index.
WITH RECURSIVE head(id) AS (
    SELECT (SELECT id FROM {table} WHERE held_key {if after}> {after:key}{else}>= X''{end} ORDER BY held_key, id LIMIT 1)
    UNION ALL
    SELECT (SELECT id FROM {table} WHERE held_key > p.held_key ORDER BY held_key, id LIMIT 1)
    FROM head CROSS JOIN {table} p ON p.id = head.id LIMIT {limit:int})
SELECT o.id, o.held_key,
       (length(o.held_key) + coalesce(unicode(substr(o.held_key, -1, 1)), 0) + coalesce(unicode(substr(o.held_key, -2, 1)), 0) * 10
        + coalesce(unicode(substr(o.held_key, -3, 1)), 0) * 37 + coalesce(unicode(substr(o.held_key, 1, 1)), 0) * 7) & 63 AS shard,
       o.state = 1 AS is_parked, o.due_at IS NOT NULL AS is_timed
FROM head CROSS JOIN {table} o ON o.id = head.id ORDER BY +o.held_key;

-- name: any_fresh_to_send
SELECT 1 FROM {table} o
WHERE o.published_at IS NULL AND o.state = 0 AND coalesce(strftime('%Y-%m-%d %H:%M:%f', o.deliver_at, 'auto') <= strftime('%Y-%m-%d %H:%M:%f', 'now'), true)
ORDER BY o.state, o.id LIMIT 1;

-- name: any_keyless_to_send
SELECT 1 WHERE EXISTS (SELECT 1 FROM {table} WHERE due_topic = X'' AND due_at <= strftime('%Y-%m-%d %H:%M:%f', 'now'))
   OR (SELECT 1 FROM {table} o WHERE o.due_topic > X'' AND o.due_at IS NOT NULL AND +o.held_key IS NULL
         AND coalesce(strftime('%Y-%m-%d %H:%M:%f', o.deliver_at, 'auto') <= strftime('%Y-%m-%d %H:%M:%f', 'now'), true)
       ORDER BY o.due_topic, o.due_at LIMIT 1);

-- name: leases
SELECT id AS relay, shards, CAST(round((unixepoch(expires_at, 'subsec') - unixepoch('subsec')) * 1000) AS INTEGER) * 1000 AS remaining,
       NULL AS paused, NULL AS version, NULL AS usable_from
FROM {table_relays} WHERE expires_at > strftime('%Y-%m-%d %H:%M:%f', 'now')
UNION ALL SELECT NULL, NULL, NULL, CAST(topic AS BLOB), NULL, NULL FROM {table_pauses}
UNION ALL SELECT NULL, NULL, NULL, NULL, version, usable_from FROM {table_schema};
