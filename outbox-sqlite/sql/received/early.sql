-- The rows that wait for a predecessor.

-- name: look
SELECT 'gaps' AS finding, NULL AS name, NULL AS last_rank WHERE EXISTS (SELECT 1 FROM {table_gaps} WHERE consumer = {consumer:text} AND event_id IS NOT NULL)
{if event_id}UNION ALL
SELECT coalesce((SELECT 'admitted' FROM {table_inbox} WHERE consumer = {consumer:text} AND event_id = column1),
                (SELECT 'admitted' FROM {table_skips} WHERE consumer = {consumer:text} AND event_id = column1 AND NOT is_missing),
                (SELECT iif(state = 3, 'early', 'admitted') FROM {table_received} WHERE event_id = column1 AND +consumer = {consumer:text}),
                (SELECT 'missing' FROM {table_skips} WHERE consumer = {consumer:text} AND event_id = column1)), column1, NULL
FROM (VALUES {each event_id ,}({event_id:text}){end}){end}
{if key}UNION ALL
SELECT 'key', column1, (SELECT max(early_rank) FROM {table_received} INDEXED BY {name}_received_early WHERE consumer = {consumer:text} AND early_key = +column1)
FROM (VALUES {each key ,}({key:key}){end})
-- This is asked once, and usually saves the look-up for each key.
WHERE EXISTS (SELECT 1 FROM {table_received} INDEXED BY {name}_received_early WHERE consumer = {consumer:text} AND early_key >= X''){end};

-- name: early_keys
-- It steps from one key to the next in the index.
WITH RECURSIVE k(name) AS (
    SELECT (SELECT min(early_key) FROM {table_received} INDEXED BY {name}_received_early
            WHERE consumer = {consumer:text} AND early_key {if after}> {after:key}{else}>= X''{end})
    UNION ALL
    SELECT (SELECT min(early_key) FROM {table_received} INDEXED BY {name}_received_early WHERE consumer = {consumer:text} AND early_key > k.name)
    FROM k WHERE k.name IS NOT NULL LIMIT {limit:int})
SELECT name FROM k WHERE name IS NOT NULL;

-- name: first_early
SELECT o.event_id, o.early_key, o.early_rank, o.link, o.id, CAST((unixepoch('subsec') - unixepoch(o.created_at, 'subsec')) * 1e6 AS INTEGER) AS age
FROM (VALUES {each key ,}({key:key}){end}) k CROSS JOIN {table_received} o
WHERE o.id IN (SELECT id FROM {table_received} INDEXED BY {name}_received_early
               WHERE consumer = {consumer:text} AND early_key = +k.column1 ORDER BY early_key, early_rank, id LIMIT {limit:int});

-- name: admit
-- A row that is replaced gets a new id.
REPLACE INTO {table_received} (consumer, event_id, created_at, shard, bytes, topic, message_key, order_key, event_type, fault, headers, payload)
SELECT o.consumer, o.event_id, o.created_at, o.shard, o.bytes, o.topic, o.message_key, o.order_key, o.event_type, o.fault, o.headers, o.payload
FROM (VALUES {each event_id ,}({event_id:text}, {place:int}){end}) c CROSS JOIN {table_received} o ON o.event_id = c.column1
WHERE +o.consumer = {consumer:text} AND +o.state = 3 ORDER BY c.column2;

-- name: note_missing
INSERT INTO {table_skips} (consumer, event_id, is_missing) VALUES {each event_id ,}({consumer:text}, {event_id:text}, 1){end} ON CONFLICT DO NOTHING;

-- name: note_skipped
REPLACE INTO {table_skips} (consumer, event_id) VALUES {each event_id ,}({consumer:text}, {event_id:text}){end};

-- name: mend_gaps
DELETE FROM {table_gaps} WHERE consumer = {consumer:text} AND id IN {event_id:texts} AND event_id IS NOT NULL;

-- name: stop_waiting
-- With no link it waits for nothing, and a negative rank puts it first.
UPDATE {table_received} NOT INDEXED SET link = NULL, early_rank = early_rank | (1 << 63) WHERE id IN {id:ints} AND state = 3;
