-- The relay's statements for one consumer's rows. `../read.sql` and `../write.sql` explain their shapes. These
-- are plainer, because only the intake writes the rows, and none is delayed.

-- name: fresh
SELECT o.id, o.id AS stamp, o.version, o.shard, o.order_key, o.attempts, CAST((unixepoch('subsec') - unixepoch(o.created_at, 'subsec')) * 1e6 AS INTEGER) AS age,
       iif(EXISTS (SELECT 1 FROM {table_received} INDEXED BY {name}_received_held WHERE consumer = {consumer:text} AND held_key = o.order_key), 'held', 'ready') AS readiness,
       o.event_id, o.topic, o.message_key, o.event_type, o.fault, length(o.headers) AS headers_bytes, length(o.payload) AS payload_bytes,
       CASE WHEN coalesce(length(o.headers), 0) + coalesce(length(o.payload), 0) <= {share:int} THEN o.headers END AS headers,
       CASE WHEN coalesce(length(o.headers), 0) + coalesce(length(o.payload), 0) <= {share:int} THEN o.payload END AS payload, o.unfinished_runs
FROM {table_received} o INDEXED BY {name}_received_state
WHERE o.consumer = {consumer:text} AND o.state = 0 {if skip}AND +o.id NOT IN {skip:ints}{end} {if shards}AND o.shard IN {shards:ints}{end}
ORDER BY o.id LIMIT {limit:int};

-- name: any_fresh
SELECT 1 FROM {table_received} o INDEXED BY {name}_received_state
WHERE o.consumer = {consumer:text} AND o.state = 0 {if skip}AND +o.id NOT IN {skip:ints}{end} {if shards}AND o.shard IN {shards:ints}{end} LIMIT 1;

-- name: rows_by_id
SELECT o.id, o.id AS stamp, o.version, o.shard, o.held_key AS order_key, o.attempts, CAST((unixepoch('subsec') - unixepoch(o.created_at, 'subsec')) * 1e6 AS INTEGER) AS age,
       CASE WHEN o.state <> 1 AND o.held_key IS NULL THEN 'gone'
            WHEN o.state = 2 OR o.due_at > strftime('%Y-%m-%d %H:%M:%f', 'now') THEN 'later' ELSE 'ready' END AS readiness,
       o.event_id, o.topic, o.message_key, o.event_type, o.fault, length(o.headers) AS headers_bytes, length(o.payload) AS payload_bytes,
       CASE WHEN coalesce(length(o.headers), 0) + coalesce(length(o.payload), 0) <= {share:int} THEN o.headers END AS headers,
       CASE WHEN coalesce(length(o.headers), 0) + coalesce(length(o.payload), 0) <= {share:int} THEN o.payload END AS payload, o.unfinished_runs
FROM {table_received} o NOT INDEXED WHERE o.id IN {id:ints};

-- name: due_topics
WITH RECURSIVE t(name) AS (
    SELECT (SELECT due_topic FROM {table_received} INDEXED BY {name}_received_due WHERE consumer = {consumer:text} AND due_at IS NOT NULL ORDER BY due_topic LIMIT 1)
    UNION ALL
    SELECT (SELECT due_topic FROM {table_received} INDEXED BY {name}_received_due
            WHERE consumer = {consumer:text} AND due_at IS NOT NULL AND due_topic > t.name ORDER BY due_topic LIMIT 1)
    FROM t WHERE t.name IS NOT NULL)
SELECT name FROM t
WHERE (SELECT due_at FROM {table_received} INDEXED BY {name}_received_due WHERE consumer = {consumer:text} AND due_at IS NOT NULL AND due_topic = t.name
       ORDER BY due_at LIMIT 1) <= strftime('%Y-%m-%d %H:%M:%f', 'now');

-- name: due_heads
SELECT o.id, o.held_key, 0 AS is_delayed FROM {table_received} o INDEXED BY {name}_received_due
WHERE o.consumer = {consumer:text} AND o.due_topic IN {topics:keys} AND o.due_at <= strftime('%Y-%m-%d %H:%M:%f', 'now')
  {if skip}AND +o.id NOT IN {skip:ints}{end} {if shards}AND o.shard IN {shards:ints}{end}
  AND (o.held_key IS NULL OR +o.id = (SELECT id FROM {table_received} INDEXED BY {name}_received_held
                                      WHERE consumer = {consumer:text} AND held_key = o.held_key ORDER BY held_key, id LIMIT 1))
ORDER BY o.due_topic, o.due_at LIMIT {limit:int};

-- name: held_ids
SELECT p.id FROM (VALUES {each key ,}({key:key}){end}) k CROSS JOIN {table_received} p
WHERE p.id IN (SELECT id FROM {table_received} INDEXED BY {name}_received_held
               WHERE consumer = {consumer:text} AND held_key = +k.column1 ORDER BY held_key, id LIMIT {limit:int});

-- name: heads
WITH RECURSIVE head(id) AS (
    SELECT (SELECT id FROM {table_received} INDEXED BY {name}_received_held
            WHERE consumer = {consumer:text} AND held_key {if after}> {after:key}{else}>= X''{end} ORDER BY held_key, id LIMIT 1)
    UNION ALL
    SELECT (SELECT id FROM {table_received} INDEXED BY {name}_received_held WHERE consumer = {consumer:text} AND held_key > p.held_key ORDER BY held_key, id LIMIT 1)
    FROM head CROSS JOIN {table_received} p ON p.id = head.id LIMIT {limit:int})
SELECT o.id, o.held_key, o.shard, o.state = 1 AS is_parked, o.due_at IS NOT NULL AS is_timed
FROM head CROSS JOIN {table_received} o ON o.id = head.id ORDER BY +o.held_key;

-- name: any_fresh_to_send
SELECT 1 FROM {table_received} INDEXED BY {name}_received_state WHERE consumer = {consumer:text} AND state = 0 LIMIT 1;

-- name: any_keyless_to_send
SELECT 1 FROM {table_received} INDEXED BY {name}_received_due WHERE consumer = {consumer:text} AND due_at IS NOT NULL AND held_key IS NULL LIMIT 1;

-- name: leases
-- One that has expired with shards was abandoned, and has nothing `remaining`.
SELECT id AS relay, shards,
       iif(expires_at > strftime('%Y-%m-%d %H:%M:%f', 'now'), CAST(round((unixepoch(expires_at, 'subsec') - unixepoch('subsec')) * 1000) AS INTEGER) * 1000, NULL) AS remaining,
       NULL AS paused, NULL AS version, NULL AS usable_from, role
FROM {table_consumer_relays} WHERE consumer = {consumer:text} AND (expires_at > strftime('%Y-%m-%d %H:%M:%f', 'now') OR shards <> 0)
UNION ALL SELECT NULL, NULL, NULL, topic, NULL, NULL, NULL FROM {table_consumer_pauses} WHERE consumer = {consumer:text}
UNION ALL SELECT NULL, NULL, NULL, NULL, version, usable_from, NULL FROM {table_schema};

-- name: delete_published
DELETE FROM {table_received} WHERE id IN (
    SELECT o.id FROM (SELECT column1 AS id, column2 AS version FROM (VALUES {each id ,}({id:int}, {version:int}){end})) c
    CROSS JOIN {table_received} o NOT INDEXED ON o.id = c.id WHERE o.version = c.version);

-- name: record_failures
UPDATE {table_received} AS o NOT INDEXED
SET state = iif(c.delay < 0, 2, 1), held_key = iif(c.holds, o.order_key, NULL), due_topic = iif(c.delay > 0, X'01', o.topic),
    due_at = iif(c.delay >= 0, strftime('%Y-%m-%d %H:%M:%f', julianday('now') + c.delay / 86400e6), NULL),
    attempts = o.attempts + c.counted, unfinished_runs = c.counted AND o.unfinished_runs > 1, last_error = c.error, version = o.version + 1
FROM (SELECT column1 AS id, column2 AS version, column3 AS delay, column4 AS counted, column5 AS holds, column6 AS error
      FROM (VALUES {each id ,}({id:int}, {version:int}, {after:int}, {counted:int}, {holds:int}, {error:text}){end})) c
WHERE o.id = c.id AND o.version = c.version;

-- name: park
UPDATE {table_received} AS o NOT INDEXED
SET state = 1, held_key = o.order_key, due_topic = o.topic, due_at = iif(c.due, strftime('%Y-%m-%d %H:%M:%f', 'now'), NULL)
FROM (SELECT column1 AS id, column2 AS version, column3 AS due FROM (VALUES {each id ,}({id:int}, {version:int}, {due:int}){end})) c
WHERE o.id = c.id AND o.version = c.version AND o.state = 0;

-- name: take_from_shelf
UPDATE {table_received} SET due_topic = topic
WHERE id IN (SELECT id FROM {table_received} INDEXED BY {name}_received_due
             WHERE consumer = {consumer:text} AND due_topic = {shelf:key} AND due_at <= strftime('%Y-%m-%d %H:%M:%f', 'now') ORDER BY due_at LIMIT {limit:int});

-- name: unblock
UPDATE {table_received} NOT INDEXED SET due_at = strftime('%Y-%m-%d %H:%M:%f', 'now') WHERE id IN {id:ints} AND state = 1 AND due_at IS NULL;

-- name: end_waits
UPDATE {table_received} SET due_at = strftime('%Y-%m-%d %H:%M:%f', 'now')
WHERE consumer = {consumer:text} AND due_at > strftime('%Y-%m-%d %H:%M:%f', 'now');

-- name: claim
INSERT INTO {table_consumer_relays} (consumer, id, role, shards, expires_at)
VALUES ({consumer:text}, {relay:key}, {role:text}, {shards:int}, strftime('%Y-%m-%d %H:%M:%f', julianday('now') + {ttl:int} / 86400e6))
ON CONFLICT DO UPDATE SET role = excluded.role, shards = excluded.shards, expires_at = excluded.expires_at;

-- name: forget_old_relays
DELETE FROM {table_consumer_relays} WHERE consumer = {consumer:text} AND expires_at < strftime('%Y-%m-%d %H:%M:%f', 'now', '-1 hour');
