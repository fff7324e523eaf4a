-- The rows that wait for a predecessor. `../write.sql` explains the shapes.

-- name: look
(SELECT 'gaps' AS finding, id AS name, CAST(NULL AS SIGNED) AS last_rank FROM {table_gaps} WHERE consumer = {consumer:key} AND event_id IS NOT NULL LIMIT 1)
{if event_id}UNION ALL
SELECT 'admitted', event_id, NULL FROM {table_inbox} FORCE INDEX (PRIMARY) WHERE consumer = {consumer:key} AND event_id IN {event_id:keys}
UNION ALL
SELECT IF(state = 3, 'early', 'admitted'), event_id, NULL FROM {table_received} FORCE INDEX ({name}_received_event_id)
WHERE consumer = {consumer:key} AND event_id IN {event_id:keys}
UNION ALL
SELECT IF(is_missing, 'missing', 'admitted'), event_id, NULL FROM {table_skips} FORCE INDEX (PRIMARY)
WHERE consumer = {consumer:key} AND event_id IN {event_id:keys}{end}
{if key}UNION ALL
SELECT 'key', early_key, MAX(early_rank) FROM {table_received} FORCE INDEX ({name}_received_early)
WHERE consumer = {consumer:key} AND early_key IN {key:keys} GROUP BY consumer, early_key{end}
{if event_id}LIMIT 1000000000{else}{if key}LIMIT 1000000000{end}{end};

-- name: early_keys
-- A loose index scan, which steps from one key to the next.
SELECT early_key FROM {table_received} FORCE INDEX ({name}_received_early)
WHERE consumer = {consumer:key} AND early_key {if after}> {after:key}{else}IS NOT NULL{end}
GROUP BY consumer, early_key ORDER BY consumer, early_key LIMIT {limit:int};

-- name: first_early
SELECT event_id, early_key, early_rank, link, id, TIMESTAMPDIFF(MICROSECOND, created_at, UTC_TIMESTAMP(6)) AS age
FROM ({each key UNION ALL}(SELECT event_id, early_key, early_rank, link, id, created_at FROM {table_received} FORCE INDEX ({name}_received_early)
                           WHERE consumer = {consumer:key} AND early_key = {key:key} ORDER BY early_rank, id LIMIT {limit:int}){end}) waiting
LIMIT 1000000000;

-- name: admit
-- It reads and locks all of the rows before it replaces the first, which gives each a new id.
REPLACE INTO {table_received} (consumer, event_id, stamp, created_at, shard, bytes, topic, message_key, order_key, event_type, fault, headers, payload)
SELECT o.consumer, o.event_id, o.stamp, o.created_at, o.shard, o.bytes, o.topic, o.message_key, o.order_key, o.event_type, o.fault, o.headers, o.payload
FROM (SELECT * FROM JSON_TABLE('[{each event_id ,}["{event_id:hex}",{place:int}]{end}]', '$[*]'
               COLUMNS (name VARCHAR(510) CHARACTER SET ascii PATH '$[0]', place INT PATH '$[1]')) j ORDER BY place LIMIT 1000000000) c
     STRAIGHT_JOIN {table_received} o FORCE INDEX ({name}_received_event_id) ON o.event_id = UNHEX(c.name) AND o.consumer = {consumer:key}
WHERE o.state = 3 ORDER BY c.place FOR UPDATE;

-- name: note_missing
INSERT IGNORE INTO {table_skips} (consumer, event_id, is_missing, skipped_at)
VALUES {each event_id ,}({consumer:key}, {event_id:key}, TRUE, UTC_TIMESTAMP(6)){end};

-- name: note_skipped
INSERT INTO {table_skips} (consumer, event_id, skipped_at) VALUES {each event_id ,}({consumer:key}, {event_id:key}, UTC_TIMESTAMP(6)){end}
ON DUPLICATE KEY UPDATE is_missing = FALSE, skipped_at = UTC_TIMESTAMP(6);

-- name: mend_gaps
DELETE FROM {table_gaps} WHERE consumer = {consumer:key} AND id IN {event_id:keys} AND event_id IS NOT NULL;

-- name: stop_waiting
-- With no link it waits for nothing, and a negative rank puts it first.
UPDATE JSON_TABLE('[{each id ,}[{id:int},{stamp:int}]{end}]', '$[*]' COLUMNS (id BIGINT PATH '$[0]', stamp BIGINT PATH '$[1]')) c
    STRAIGHT_JOIN {table_received} o FORCE INDEX (PRIMARY) ON o.id = c.id
SET o.link = NULL, o.early_rank = CAST(o.early_rank | 1 << 63 AS SIGNED), o.version = o.version + 1
WHERE o.stamp = c.stamp AND o.state = 3;
