-- The relay's and the operator's writes. They run at READ COMMITTED, which locks no gaps.
--
-- `WHERE id IN (…)` scans a small table, and then waits behind uncommitted inserts. A join from JSON_TABLE
-- to the primary key does not. Only a SELECT can refuse to wait for a lock, so the relay's writes lock
-- their rows in a derived table first; its LIMIT keeps it from being merged into the write. MySQL
-- cannot lock a JSON_TABLE that way, and MariaDB and Vitess lack `FOR UPDATE OF`, so a derived table hides it.

-- name: mark_published
UPDATE (SELECT c.id
     FROM (SELECT * FROM JSON_TABLE('[{each id ,}[{id:int},{stamp:int},{version:int}]{end}]', '$[*]'
               COLUMNS (id BIGINT PATH '$[0]', stamp BIGINT PATH '$[1]', version BIGINT PATH '$[2]')) j) c
          STRAIGHT_JOIN {table} l FORCE INDEX (PRIMARY) ON l.id = c.id
     WHERE CAST((l.id & 0x7fffffff) << 32 | CRC32(l.event_id) AS SIGNED) = c.stamp AND l.version = c.version AND l.published_at IS NULL
     LIMIT {count:int} FOR UPDATE NOWAIT) c
    STRAIGHT_JOIN {table} o FORCE INDEX (PRIMARY) ON o.id = c.id
SET o.published_at = UTC_TIMESTAMP(6), o.state = 0, o.held_key = NULL, o.due_topic = NULL, o.due_at = NULL;

-- name: delete_published
DELETE o FROM (SELECT c.id
     FROM (SELECT * FROM JSON_TABLE('[{each id ,}[{id:int},{stamp:int},{version:int}]{end}]', '$[*]'
               COLUMNS (id BIGINT PATH '$[0]', stamp BIGINT PATH '$[1]', version BIGINT PATH '$[2]')) j) c
          STRAIGHT_JOIN {table} l FORCE INDEX (PRIMARY) ON l.id = c.id
     WHERE CAST((l.id & 0x7fffffff) << 32 | CRC32(l.event_id) AS SIGNED) = c.stamp AND l.version = c.version AND l.published_at IS NULL
     LIMIT {count:int} FOR UPDATE NOWAIT) c
    STRAIGHT_JOIN {table} o FORCE INDEX (PRIMARY) ON o.id = c.id;

-- name: record_failures
-- `after` is the delay in microseconds, or -1 for a dead row. The errors travel as hex, so the JSON needs
-- no escaping. A dead row has no `due_topic`, or `due_topics` would visit it.
UPDATE (SELECT c.*
     FROM (SELECT * FROM JSON_TABLE('[{each id ,}[{id:int},{stamp:int},{version:int},{after:int},{counted:int},{holds:int},"{error:hex}"]{end}]', '$[*]'
               COLUMNS (id BIGINT PATH '$[0]', stamp BIGINT PATH '$[1]', version BIGINT PATH '$[2]',
                        delay BIGINT PATH '$[3]', counted INT PATH '$[4]', holds INT PATH '$[5]',
                        error VARCHAR(2000) CHARACTER SET ascii PATH '$[6]')) j) c
          STRAIGHT_JOIN {table} l FORCE INDEX (PRIMARY) ON l.id = c.id
     WHERE CAST((l.id & 0x7fffffff) << 32 | CRC32(l.event_id) AS SIGNED) = c.stamp AND l.version = c.version AND l.published_at IS NULL
     LIMIT {count:int} FOR UPDATE NOWAIT) c
    STRAIGHT_JOIN {table} o FORCE INDEX (PRIMARY) ON o.id = c.id
SET o.state = IF(c.delay < 0, 2, 1),
    o.held_key = IF(c.holds AND o.deliver_at IS NULL, LEFT(CAST(COALESCE(o.order_key, o.message_key) AS BINARY), 256), NULL),
    o.due_topic = CASE WHEN c.delay > 0 THEN X'01' WHEN c.delay = 0 THEN LEFT(CAST(o.topic AS BINARY), 256) END,
    o.due_at = IF(c.delay >= 0, UTC_TIMESTAMP(6) + INTERVAL c.delay MICROSECOND, NULL),
    o.attempts = o.attempts + c.counted, o.last_error = CONVERT(UNHEX(c.error) USING utf8mb4), o.version = c.version + 1;

-- name: park
UPDATE (SELECT c.id, c.due
     FROM (SELECT * FROM JSON_TABLE('[{each id ,}[{id:int},{stamp:int},{version:int},{due:int}]{end}]', '$[*]'
               COLUMNS (id BIGINT PATH '$[0]', stamp BIGINT PATH '$[1]', version BIGINT PATH '$[2]', due INT PATH '$[3]')) j) c
          STRAIGHT_JOIN {table} l FORCE INDEX (PRIMARY) ON l.id = c.id
     WHERE CAST((l.id & 0x7fffffff) << 32 | CRC32(l.event_id) AS SIGNED) = c.stamp AND l.version = c.version AND l.published_at IS NULL AND l.state = 0
     LIMIT {count:int} FOR UPDATE NOWAIT) c
    STRAIGHT_JOIN {table} o FORCE INDEX (PRIMARY) ON o.id = c.id
SET o.state = 1, o.held_key = IF(o.deliver_at IS NULL, LEFT(CAST(COALESCE(o.order_key, o.message_key) AS BINARY), 256), NULL),
    o.due_topic = IF(o.deliver_at > UTC_TIMESTAMP(6), X'', LEFT(CAST(o.topic AS BINARY), 256)),
    o.due_at = CASE WHEN NOT c.due THEN NULL WHEN o.deliver_at > UTC_TIMESTAMP(6) THEN o.deliver_at ELSE UTC_TIMESTAMP(6) END;

-- name: take_from_shelf
UPDATE (SELECT id FROM {table} FORCE INDEX ({name}_due) WHERE due_topic = {shelf:key} AND due_at <= UTC_TIMESTAMP(6)
     ORDER BY due_at LIMIT {limit:int} FOR UPDATE SKIP LOCKED) c
    STRAIGHT_JOIN {table} o FORCE INDEX (PRIMARY) ON o.id = c.id
SET o.due_topic = IF(CAST(o.topic AS BINARY) > X'01', LEFT(CAST(o.topic AS BINARY), 256), '?');

-- name: unblock
UPDATE (SELECT l.id FROM (SELECT * FROM JSON_TABLE('[{each id ,}{id:int}{end}]', '$[*]' COLUMNS (id BIGINT PATH '$')) j) c
          STRAIGHT_JOIN {table} l FORCE INDEX (PRIMARY) ON l.id = c.id
     WHERE l.state = 1 AND l.due_at IS NULL LIMIT {count:int} FOR UPDATE SKIP LOCKED) c
    STRAIGHT_JOIN {table} o FORCE INDEX (PRIMARY) ON o.id = c.id
SET o.due_at = UTC_TIMESTAMP(6);

-- name: end_waits
-- Makes every parked row due that waits for a time, except those that a writer has scheduled.
UPDATE (SELECT id FROM {table} FORCE INDEX ({name}_due) WHERE due_topic > X'' AND due_at > UTC_TIMESTAMP(6)
     LIMIT 1000000000 FOR UPDATE SKIP LOCKED) c
    STRAIGHT_JOIN {table} o FORCE INDEX (PRIMARY) ON o.id = c.id
SET o.due_at = UTC_TIMESTAMP(6);

-- name: claim
INSERT INTO {table_relays} (id, shards, expires_at) VALUES ({relay:key}, {shards:int}, UTC_TIMESTAMP(6) + INTERVAL {ttl:int} MICROSECOND)
ON DUPLICATE KEY UPDATE shards = {shards:int}, expires_at = UTC_TIMESTAMP(6) + INTERVAL {ttl:int} MICROSECOND;

-- name: forget_old_relays
DELETE FROM {table_relays} WHERE expires_at < UTC_TIMESTAMP(6) - INTERVAL 1 HOUR LIMIT 10000;

-- name: pause
INSERT IGNORE INTO {table_pauses} (topic) VALUES ({topic:key});

-- name: retry
-- A row with a key gets its time from `unblock`, so that only a key's first row has one.
UPDATE JSON_TABLE('[{each id ,}[{id:int},{stamp:int},{version:int}]{end}]', '$[*]'
               COLUMNS (id BIGINT PATH '$[0]', stamp BIGINT PATH '$[1]', version BIGINT PATH '$[2]')) c
    STRAIGHT_JOIN {table} o FORCE INDEX (PRIMARY) ON o.id = c.id
SET o.state = 1, o.held_key = IF(o.deliver_at IS NULL, LEFT(CAST(COALESCE(o.order_key, o.message_key) AS BINARY), 256), NULL),
    o.due_topic = LEFT(CAST(o.topic AS BINARY), 256),
    o.due_at = IF(o.deliver_at IS NOT NULL OR COALESCE(o.order_key, o.message_key) IS NULL, UTC_TIMESTAMP(6), NULL),
    o.attempts = 0, o.last_error = NULL, o.version = o.version + 1
WHERE CAST((o.id & 0x7fffffff) << 32 | CRC32(o.event_id) AS SIGNED) = c.stamp AND o.published_at IS NULL AND o.state > 0;

-- name: replay
UPDATE JSON_TABLE('[{each id ,}[{id:int},{stamp:int},{version:int}]{end}]', '$[*]'
               COLUMNS (id BIGINT PATH '$[0]', stamp BIGINT PATH '$[1]', version BIGINT PATH '$[2]')) c
    STRAIGHT_JOIN {table} o FORCE INDEX (PRIMARY) ON o.id = c.id
SET o.state = 1, o.held_key = IF(o.deliver_at IS NULL, LEFT(CAST(COALESCE(o.order_key, o.message_key) AS BINARY), 256), NULL),
    o.due_topic = LEFT(CAST(o.topic AS BINARY), 256),
    o.due_at = IF(o.deliver_at IS NOT NULL OR COALESCE(o.order_key, o.message_key) IS NULL, UTC_TIMESTAMP(6), NULL),
    o.attempts = 0, o.last_error = NULL, o.version = o.version + 1,
    o.published_at = NULL, o.replays = o.replays + 1, o.replayed_at = UTC_TIMESTAMP(6)
WHERE CAST((o.id & 0x7fffffff) << 32 | CRC32(o.event_id) AS SIGNED) = c.stamp AND o.version = c.version AND o.published_at IS NOT NULL;

-- name: discard
-- A dead row that someone has retried meanwhile is spared.
DELETE o FROM JSON_TABLE('[{each id ,}[{id:int},{stamp:int},{version:int}]{end}]', '$[*]'
               COLUMNS (id BIGINT PATH '$[0]', stamp BIGINT PATH '$[1]', version BIGINT PATH '$[2]')) c
    STRAIGHT_JOIN {table} o FORCE INDEX (PRIMARY) ON o.id = c.id
WHERE CAST((o.id & 0x7fffffff) << 32 | CRC32(o.event_id) AS SIGNED) = c.stamp AND (o.version = c.version OR o.last_error IS NOT NULL);

-- name: delete_expired
DELETE o FROM (SELECT l.id FROM (SELECT * FROM JSON_TABLE('[{each id ,}{id:int}{end}]', '$[*]' COLUMNS (id BIGINT PATH '$')) j) c
          STRAIGHT_JOIN {table} l FORCE INDEX (PRIMARY) ON l.id = c.id
     WHERE l.published_at <= TIMESTAMP '1970-01-01 00:00:00.000000' + INTERVAL {cutoff:int} MICROSECOND LIMIT {count:int} FOR UPDATE SKIP LOCKED) c
    STRAIGHT_JOIN {table} o FORCE INDEX (PRIMARY) ON o.id = c.id;

-- name: amend
UPDATE {table} SET payload = {payload:key}, version = version + 1 WHERE id = {id:int} AND version = {version:int} AND published_at IS NULL;

-- name: pass_time
UPDATE {table} SET deliver_at = deliver_at - INTERVAL {time:int} MICROSECOND,
                   due_at = due_at - INTERVAL {time:int} MICROSECOND
WHERE published_at IS NULL AND (deliver_at IS NOT NULL OR due_at IS NOT NULL);
