-- The relay's and the operator's writes. NOT INDEXED leaves only the primary key, whatever a condition mentions.

-- name: mark_published
UPDATE {table} AS o NOT INDEXED
SET published_at = strftime('%Y-%m-%d %H:%M:%f', 'now'), state = 0, held_key = NULL, due_topic = NULL, due_at = NULL
FROM (SELECT column1 AS id, column2 AS version FROM (VALUES {each id ,}({id:int}, {version:int}){end})) c
WHERE o.id = c.id AND o.version = c.version AND o.published_at IS NULL;

-- name: delete_published
DELETE FROM {table} WHERE id IN (
    SELECT o.id FROM (SELECT column1 AS id, column2 AS version FROM (VALUES {each id ,}({id:int}, {version:int}){end})) c
    CROSS JOIN {table} o NOT INDEXED ON o.id = c.id WHERE o.version = c.version AND o.published_at IS NULL);

-- name: record_failures
-- `after` is the delay in microseconds, or -1 for a dead row.
UPDATE {table} AS o NOT INDEXED
SET state = iif(c.delay < 0, 2, 1),
    held_key = iif(c.holds AND o.deliver_at IS NULL, coalesce(substr(CAST(coalesce(o.order_key, o.message_key) AS BLOB), 1, 256), CAST(coalesce(o.order_key, o.message_key) AS BLOB)), NULL),
    due_topic = iif(c.delay > 0, X'01', coalesce(substr(CAST(o.topic AS BLOB), 1, 256), CAST(o.topic AS BLOB))),
    due_at = iif(c.delay >= 0, strftime('%Y-%m-%d %H:%M:%f', julianday('now') + c.delay / 86400e6), NULL),
    attempts = o.attempts + c.counted, last_error = c.error, version = o.version + 1
FROM (SELECT column1 AS id, column2 AS version, column3 AS delay, column4 AS counted, column5 AS holds, column6 AS error
      FROM (VALUES {each id ,}({id:int}, {version:int}, {after:int}, {counted:int}, {holds:int}, {error:text}){end})) c
WHERE o.id = c.id AND o.version = c.version AND o.published_at IS NULL;

-- name: park
UPDATE {table} AS o NOT INDEXED
SET state = 1, held_key = iif(o.deliver_at IS NULL, coalesce(substr(CAST(coalesce(o.order_key, o.message_key) AS BLOB), 1, 256), CAST(coalesce(o.order_key, o.message_key) AS BLOB)), NULL),
    due_topic = iif(strftime('%Y-%m-%d %H:%M:%f', o.deliver_at, 'auto') > strftime('%Y-%m-%d %H:%M:%f', 'now'), X'',
                    coalesce(substr(CAST(o.topic AS BLOB), 1, 256), CAST(o.topic AS BLOB))),
    due_at = iif(c.due, max(coalesce(strftime('%Y-%m-%d %H:%M:%f', o.deliver_at, 'auto'), ''), strftime('%Y-%m-%d %H:%M:%f', 'now')), NULL)
FROM (SELECT column1 AS id, column2 AS version, column3 AS due FROM (VALUES {each id ,}({id:int}, {version:int}, {due:int}){end})) c
WHERE o.id = c.id AND o.version = c.version AND o.published_at IS NULL AND o.state = 0;

-- name: take_from_shelf
UPDATE {table} SET due_topic = iif(CAST(topic AS BLOB) > X'01', substr(CAST(topic AS BLOB), 1, 256), X'3f')
WHERE id IN (SELECT id FROM {table} WHERE due_topic = {shelf:key} AND due_at <= strftime('%Y-%m-%d %H:%M:%f', 'now')
             ORDER BY due_at LIMIT {limit:int});

-- name: unblock
UPDATE {table} NOT INDEXED SET due_at = strftime('%Y-%m-%d %H:%M:%f', 'now') WHERE id IN {id:ints} AND state = 1 AND due_at IS NULL;

-- name: end_waits
-- Makes every parked row due that waits for a time, except those that a writer has scheduled.
UPDATE {table} SET due_at = strftime('%Y-%m-%d %H:%M:%f', 'now') WHERE due_topic > X'' AND due_at > strftime('%Y-%m-%d %H:%M:%f', 'now');

-- name: claim
INSERT INTO {table_relays} (id, shards, expires_at)
VALUES ({relay:key}, {shards:int}, strftime('%Y-%m-%d %H:%M:%f', julianday('now') + {ttl:int} / 86400e6))
ON CONFLICT (id) DO UPDATE SET shards = excluded.shards, expires_at = excluded.expires_at;

-- name: forget_old_relays
DELETE FROM {table_relays} WHERE expires_at < strftime('%Y-%m-%d %H:%M:%f', 'now', '-1 hour');

-- name: pause
INSERT INTO {table_pauses} (topic) VALUES ({topic:key}) ON CONFLICT DO NOTHING;

-- name: retry
-- A row with a key gets its time from `unblock`, so that only a key's first row has one.
UPDATE {table} AS o NOT INDEXED
SET state = 1, held_key = iif(o.deliver_at IS NULL, coalesce(substr(CAST(coalesce(o.order_key, o.message_key) AS BLOB), 1, 256), CAST(coalesce(o.order_key, o.message_key) AS BLOB)), NULL),
    due_topic = coalesce(substr(CAST(o.topic AS BLOB), 1, 256), CAST(o.topic AS BLOB)),
    due_at = iif(o.deliver_at IS NOT NULL OR coalesce(o.order_key, o.message_key) IS NULL, strftime('%Y-%m-%d %H:%M:%f', 'now'), NULL),
    attempts = 0, last_error = NULL, version = o.version + 1
WHERE o.id IN {id:ints} AND o.published_at IS NULL AND o.state > 0;

-- name: replay
UPDATE {table} AS o NOT INDEXED
SET state = 1, held_key = iif(o.deliver_at IS NULL, coalesce(substr(CAST(coalesce(o.order_key, o.message_key) AS BLOB), 1, 256), CAST(coalesce(o.order_key, o.message_key) AS BLOB)), NULL),
    due_topic = coalesce(substr(CAST(o.topic AS BLOB), 1, 256), CAST(o.topic AS BLOB)),
    due_at = iif(o.deliver_at IS NOT NULL OR coalesce(o.order_key, o.message_key) IS NULL, strftime('%Y-%m-%d %H:%M:%f', 'now'), NULL),
    attempts = 0, last_error = NULL, version = o.version + 1,
    published_at = NULL, replays = o.replays + 1, replayed_at = strftime('%Y-%m-%d %H:%M:%f', 'now')
FROM (SELECT column1 AS id, column2 AS version FROM (VALUES {each id ,}({id:int}, {version:int}){end})) c
WHERE o.id = c.id AND o.version = c.version AND o.published_at IS NOT NULL;

-- name: discard
-- A dead row that someone has retried meanwhile is spared.
DELETE FROM {table} WHERE id IN (
    SELECT o.id FROM (SELECT column1 AS id, column2 AS version FROM (VALUES {each id ,}({id:int}, {version:int}){end})) c
    CROSS JOIN {table} o NOT INDEXED ON o.id = c.id WHERE o.version = c.version OR o.last_error IS NOT NULL);

-- name: delete_expired
DELETE FROM {table} NOT INDEXED WHERE id IN {id:ints} AND published_at <= strftime('%Y-%m-%d %H:%M:%f', {cutoff:int} / 1e6, 'unixepoch');

-- name: amend
UPDATE {table} SET payload = {payload:key}, version = version + 1 WHERE id = {id:int} AND version = {version:int} AND published_at IS NULL;

-- name: pass_time
UPDATE {table} SET deliver_at = strftime('%Y-%m-%d %H:%M:%f', julianday(deliver_at, 'auto') - {time:int} / 86400e6),
                   due_at = strftime('%Y-%m-%d %H:%M:%f', julianday(due_at, 'auto') - {time:int} / 86400e6)
WHERE published_at IS NULL AND (deliver_at IS NOT NULL OR due_at IS NOT NULL);
