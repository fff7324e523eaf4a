-- The relay's statements for one consumer's rows. `../read.sql` and `../write.sql` explain their shapes. These
-- are plainer, because only the intake writes the rows, and none is delayed.

-- name: fresh
SELECT o.id, o.stamp, o.version, o.shard, o.order_key, o.attempts, TIMESTAMPDIFF(MICROSECOND, o.created_at, UTC_TIMESTAMP(6)) AS age,
       CASE WHEN o.order_key IS NULL THEN 'ready'
            WHEN (SELECT 1 FROM {table_received} h FORCE INDEX ({name}_received_held) WHERE h.consumer = {consumer:key} AND h.held_key IS NOT NULL LIMIT 1) IS NULL THEN 'ready'
            WHEN (SELECT 1 FROM {table_received} h FORCE INDEX ({name}_received_held) WHERE h.consumer = {consumer:key} AND h.held_key = o.order_key LIMIT 1) IS NULL THEN 'ready'
            ELSE 'held' END AS readiness,
       o.event_id, o.topic, o.message_key, o.event_type, o.fault, o.headers_bytes, o.payload_bytes,
       CASE WHEN COALESCE(o.headers_bytes, 0) + COALESCE(o.payload_bytes, 0) <= {share:int} THEN o.headers END AS headers,
       CASE WHEN COALESCE(o.headers_bytes, 0) + COALESCE(o.payload_bytes, 0) <= {share:int} THEN o.payload END AS payload, o.unfinished_runs
FROM {table_received} o FORCE INDEX ({name}_received_state)
WHERE o.consumer = {consumer:key} AND o.state = 0 {if skip}AND o.stamp NOT IN {skip:ints}{end} {if shards}AND o.shard IN {shards:ints}{end}
ORDER BY o.state, o.id LIMIT {limit:int};

-- name: any_fresh
SELECT 1 FROM {table_received} o FORCE INDEX ({name}_received_state)
WHERE o.consumer = {consumer:key} AND o.state = 0 {if skip}AND o.stamp NOT IN {skip:ints}{end} {if shards}AND o.shard IN {shards:ints}{end} LIMIT 1;

-- name: rows_by_id
SELECT o.id, o.stamp, o.version, o.shard, o.held_key AS order_key, o.attempts, TIMESTAMPDIFF(MICROSECOND, o.created_at, UTC_TIMESTAMP(6)) AS age,
       CASE WHEN o.state <> 1 AND o.held_key IS NULL THEN 'gone'
            WHEN o.state = 2 OR o.due_at > UTC_TIMESTAMP(6) THEN 'later' ELSE 'ready' END AS readiness,
       o.event_id, o.topic, o.message_key, o.event_type, o.fault, o.headers_bytes, o.payload_bytes,
       CASE WHEN COALESCE(o.headers_bytes, 0) + COALESCE(o.payload_bytes, 0) <= {share:int} THEN o.headers END AS headers,
       CASE WHEN COALESCE(o.headers_bytes, 0) + COALESCE(o.payload_bytes, 0) <= {share:int} THEN o.payload END AS payload, o.unfinished_runs
FROM JSON_TABLE('[{each id ,}{id:int}{end}]', '$[*]' COLUMNS (id BIGINT PATH '$')) c
     STRAIGHT_JOIN {table_received} o FORCE INDEX (PRIMARY) ON o.id = c.id
WHERE o.consumer = {consumer:key} LIMIT {count:int};

-- name: due_topics
SELECT due_topic FROM {table_received} FORCE INDEX ({name}_received_due) WHERE consumer = {consumer:key} AND due_topic IS NOT NULL
GROUP BY consumer, due_topic HAVING MIN(due_at) <= UTC_TIMESTAMP(6) LIMIT 1000000;

-- name: due_heads
SELECT o.id, o.held_key, 0 AS is_delayed FROM {table_received} o FORCE INDEX ({name}_received_due)
WHERE o.consumer = {consumer:key} AND o.due_topic IN {topics:keys} AND o.due_at <= UTC_TIMESTAMP(6)
  {if skip}AND o.stamp NOT IN {skip:ints}{end} {if shards}AND o.shard IN {shards:ints}{end}
  AND (o.held_key IS NULL OR o.id = (SELECT h.id FROM {table_received} h FORCE INDEX ({name}_received_held)
                                     WHERE h.consumer = {consumer:key} AND h.held_key = o.held_key ORDER BY h.held_key, h.id LIMIT 1))
ORDER BY o.due_topic, o.due_at LIMIT {limit:int};

-- name: held_ids
SELECT id FROM ({each key UNION ALL}(SELECT id FROM {table_received} FORCE INDEX ({name}_received_held)
                                     WHERE consumer = {consumer:key} AND held_key = {key:key} ORDER BY held_key, id LIMIT {limit:int}){end}) held
LIMIT {count:int};

-- name: heads
SELECT o.id, h.held_key, o.shard, o.state = 1 AS is_parked, o.due_at IS NOT NULL AS is_timed
FROM (SELECT held_key, MIN(id) AS id FROM {table_received} FORCE INDEX ({name}_received_held)
      WHERE consumer = {consumer:key} AND held_key {if after}> {after:key}{else}IS NOT NULL{end}
      GROUP BY consumer, held_key ORDER BY consumer, held_key LIMIT {limit:int}) h
     STRAIGHT_JOIN {table_received} o FORCE INDEX (PRIMARY) ON o.id = h.id
ORDER BY h.held_key LIMIT {limit:int};

-- name: any_fresh_to_send
SELECT 1 FROM {table_received} FORCE INDEX ({name}_received_state) WHERE consumer = {consumer:key} AND state = 0 LIMIT 1;

-- name: any_keyless_to_send
SELECT 1 FROM {table_received} FORCE INDEX ({name}_received_due) WHERE consumer = {consumer:key} AND due_topic IS NOT NULL AND due_at IS NOT NULL AND held_key IS NULL LIMIT 1;

-- name: leases
-- One that has expired with shards was abandoned, and has nothing `remaining`.
SELECT id AS relay, shards, IF(expires_at > UTC_TIMESTAMP(6), TIMESTAMPDIFF(MICROSECOND, UTC_TIMESTAMP(6), expires_at), NULL) AS remaining,
       NULL AS paused, 0 AS version, 0 AS usable_from, role
FROM {table_consumer_relays} WHERE consumer = {consumer:key} AND (expires_at > UTC_TIMESTAMP(6) OR shards <> 0)
UNION ALL SELECT NULL, 0, 0, topic, 0, 0, NULL FROM {table_consumer_pauses} WHERE consumer = {consumer:key}
UNION ALL SELECT NULL, 0, 0, NULL, version, usable_from, NULL FROM {table_schema}
LIMIT 1000000;

-- name: delete_published
DELETE o FROM (SELECT c.id
     FROM (SELECT * FROM JSON_TABLE('[{each id ,}[{id:int},{stamp:int},{version:int}]{end}]', '$[*]'
               COLUMNS (id BIGINT PATH '$[0]', stamp BIGINT PATH '$[1]', version BIGINT PATH '$[2]')) j) c
          STRAIGHT_JOIN {table_received} l FORCE INDEX (PRIMARY) ON l.id = c.id
     WHERE l.stamp = c.stamp AND l.version = c.version
     LIMIT {count:int} FOR UPDATE NOWAIT) c
    STRAIGHT_JOIN {table_received} o FORCE INDEX (PRIMARY) ON o.id = c.id;

-- name: record_failures
UPDATE (SELECT c.*
     FROM (SELECT * FROM JSON_TABLE('[{each id ,}[{id:int},{stamp:int},{version:int},{after:int},{counted:int},{holds:int},"{error:hex}"]{end}]', '$[*]'
               COLUMNS (id BIGINT PATH '$[0]', stamp BIGINT PATH '$[1]', version BIGINT PATH '$[2]',
                        delay BIGINT PATH '$[3]', counted INT PATH '$[4]', holds INT PATH '$[5]',
                        error VARCHAR(2000) CHARACTER SET ascii PATH '$[6]')) j) c
          STRAIGHT_JOIN {table_received} l FORCE INDEX (PRIMARY) ON l.id = c.id
     WHERE l.stamp = c.stamp AND l.version = c.version
     LIMIT {count:int} FOR UPDATE NOWAIT) c
    STRAIGHT_JOIN {table_received} o FORCE INDEX (PRIMARY) ON o.id = c.id
SET o.state = IF(c.delay < 0, 2, 1), o.held_key = IF(c.holds, o.order_key, NULL),
    o.due_topic = CASE WHEN c.delay > 0 THEN X'01' WHEN c.delay = 0 THEN o.topic END,
    o.due_at = IF(c.delay >= 0, UTC_TIMESTAMP(6) + INTERVAL c.delay MICROSECOND, NULL), o.attempts = o.attempts + c.counted,
    o.unfinished_runs = (c.counted AND o.unfinished_runs > 1), o.last_error = UNHEX(c.error), o.version = c.version + 1;

-- name: park
-- A row has a `due_topic` only with a time, so that the rows behind it stay out of that part of the index.
UPDATE (SELECT c.id, c.due
     FROM (SELECT * FROM JSON_TABLE('[{each id ,}[{id:int},{stamp:int},{version:int},{due:int}]{end}]', '$[*]'
               COLUMNS (id BIGINT PATH '$[0]', stamp BIGINT PATH '$[1]', version BIGINT PATH '$[2]', due INT PATH '$[3]')) j) c
          STRAIGHT_JOIN {table_received} l FORCE INDEX (PRIMARY) ON l.id = c.id
     WHERE l.stamp = c.stamp AND l.version = c.version AND l.state = 0
     LIMIT {count:int} FOR UPDATE NOWAIT) c
    STRAIGHT_JOIN {table_received} o FORCE INDEX (PRIMARY) ON o.id = c.id
SET o.state = 1, o.held_key = o.order_key, o.due_topic = IF(c.due, o.topic, NULL), o.due_at = IF(c.due, UTC_TIMESTAMP(6), NULL);

-- name: take_from_shelf
UPDATE (SELECT id FROM {table_received} FORCE INDEX ({name}_received_due) WHERE consumer = {consumer:key} AND due_topic = {shelf:key} AND due_at <= UTC_TIMESTAMP(6)
     ORDER BY due_at LIMIT {limit:int} FOR UPDATE SKIP LOCKED) c
    STRAIGHT_JOIN {table_received} o FORCE INDEX (PRIMARY) ON o.id = c.id
SET o.due_topic = o.topic;

-- name: unblock
UPDATE (SELECT l.id FROM (SELECT * FROM JSON_TABLE('[{each id ,}{id:int}{end}]', '$[*]' COLUMNS (id BIGINT PATH '$')) j) c
          STRAIGHT_JOIN {table_received} l FORCE INDEX (PRIMARY) ON l.id = c.id
     WHERE l.state = 1 AND l.due_at IS NULL LIMIT {count:int} FOR UPDATE SKIP LOCKED) c
    STRAIGHT_JOIN {table_received} o FORCE INDEX (PRIMARY) ON o.id = c.id
SET o.due_topic = o.topic, o.due_at = UTC_TIMESTAMP(6);

-- name: end_waits
UPDATE (SELECT id FROM {table_received} FORCE INDEX ({name}_received_due) WHERE consumer = {consumer:key} AND due_at > UTC_TIMESTAMP(6)
     LIMIT 1000000000 FOR UPDATE SKIP LOCKED) c
    STRAIGHT_JOIN {table_received} o FORCE INDEX (PRIMARY) ON o.id = c.id
SET o.due_at = UTC_TIMESTAMP(6);

-- name: claim
INSERT INTO {table_consumer_relays} (consumer, id, role, shards, expires_at)
VALUES ({consumer:key}, {relay:key}, {role:key}, {shards:int}, UTC_TIMESTAMP(6) + INTERVAL {ttl:int} MICROSECOND)
ON DUPLICATE KEY UPDATE role = {role:key}, shards = {shards:int}, expires_at = UTC_TIMESTAMP(6) + INTERVAL {ttl:int} MICROSECOND;

-- name: forget_old_relays
DELETE FROM {table_consumer_relays} WHERE consumer = {consumer:key} AND expires_at < UTC_TIMESTAMP(6) - INTERVAL 1 HOUR LIMIT 10000;
