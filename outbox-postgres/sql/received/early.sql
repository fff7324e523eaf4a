-- The rows that wait for a predecessor. `../read.sql` and `../write.sql` explain the shapes.

-- name: look
SELECT 'gaps' AS finding, NULL::text AS name, NULL::bigint AS last_rank
WHERE (SELECT 1 FROM {table_gaps} WHERE consumer = {consumer:text} AND event_id IS NOT NULL LIMIT 1) = 1
{if event_id}UNION ALL
SELECT coalesce((SELECT 'admitted' FROM {table_inbox} WHERE consumer = {consumer:text} AND event_id = e.id),
                -- The lesser of these words is the one that counts.
                least((SELECT CASE WHEN state = 3 THEN 'early' ELSE 'admitted' END FROM {table_received}
                       WHERE event_id = e.id AND (consumer = {consumer:text}) IS TRUE),
                      (SELECT CASE WHEN is_missing THEN 'missing' ELSE 'admitted' END FROM {table_skips}
                       WHERE consumer = {consumer:text} AND event_id = e.id))), e.id, NULL
FROM unnest({event_id:texts}) e(id){end}
{if key}UNION ALL
SELECT 'key', k.name, last.early_rank FROM unnest({key:texts}) k(name),
     LATERAL (SELECT early_rank FROM {table_received} WHERE consumer = {consumer:text} AND early_key BETWEEN k.name AND k.name
              ORDER BY early_key DESC, early_rank DESC LIMIT 1) last
-- This is asked once, and usually saves the look-up for each key.
WHERE (SELECT 1 FROM {table_received} WHERE consumer = {consumer:text} AND early_key IS NOT NULL ORDER BY early_key LIMIT 1) = 1{end};

-- name: early_keys
-- It steps from one key to the next in the index.
WITH RECURSIVE k(name) AS (
    SELECT (SELECT early_key FROM {table_received} WHERE consumer = {consumer:text} AND early_key {if after}> {after:key}{else}IS NOT NULL{end}
            ORDER BY early_key LIMIT 1)
    UNION ALL
    SELECT (SELECT early_key FROM {table_received} WHERE consumer = {consumer:text} AND early_key > k.name ORDER BY early_key LIMIT 1)
    FROM k WHERE k.name IS NOT NULL)
SELECT name FROM k WHERE name IS NOT NULL LIMIT {limit:int};

-- name: first_early
SELECT o.event_id, o.early_key, o.early_rank, o.link, o.id, (date_part('epoch', statement_timestamp() - o.created_at) * 1e6)::bigint AS age
FROM unnest({key:texts}) k(name),
     LATERAL (SELECT event_id, early_key, early_rank, link, id, created_at FROM {table_received}
              WHERE consumer = {consumer:text} AND early_key BETWEEN k.name AND k.name ORDER BY early_key, early_rank, id LIMIT {limit:int}) o;

-- name: admit
-- The sort makes it delete every row, and so wait for another process that is admitting one, before the first takes its new id.
WITH c AS (SELECT array_agg(id ORDER BY id) AS ids, array_agg(place ORDER BY id) AS places
           FROM unnest({event_id:texts}, {place:ints}) e(name, place),
                LATERAL (SELECT id FROM {table_received} WHERE event_id = e.name AND (consumer = {consumer:text}) IS TRUE LIMIT 1) r),
moved AS (DELETE FROM {table_received} WHERE id = ANY((SELECT ids FROM c)::bigint[]) AND (state = 3) IS TRUE RETURNING *)
INSERT INTO {table_received} (consumer, event_id, stamp, created_at, shard, bytes, topic, message_key, order_key, event_type, fault, headers, payload)
SELECT consumer, event_id, stamp, created_at, shard, bytes, topic, message_key, order_key, event_type, fault, headers, payload
FROM moved ORDER BY (SELECT places FROM c)[width_bucket(id, (SELECT ids FROM c))];

-- name: note_missing
INSERT INTO {table_skips} (consumer, event_id, is_missing) SELECT {consumer:text}, unnest({event_id:texts}), true
ON CONFLICT (consumer, event_id) DO NOTHING;

-- name: note_skipped
INSERT INTO {table_skips} (consumer, event_id) SELECT {consumer:text}, unnest({event_id:texts})
ON CONFLICT (consumer, event_id) DO UPDATE SET is_missing = false, skipped_at = excluded.skipped_at;

-- name: mend_gaps
DELETE FROM {table_gaps} WHERE consumer = {consumer:text} AND id = ANY({event_id:texts}) AND event_id IS NOT NULL;

-- name: stop_waiting
-- With no link it waits for nothing, and a negative rank puts it first.
UPDATE {table_received} SET link = NULL, early_rank = early_rank | (-1::bigint << 63)
WHERE id = ANY((SELECT {id:ints})::bigint[]) AND (stamp = ANY({stamp:ints}) AND state = 3) IS TRUE;
