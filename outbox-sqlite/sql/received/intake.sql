-- Storing what has arrived, and a handler's transaction. Writers take turns here anyway, and at one level.

-- name: register
INSERT INTO {table_consumers} (consumer) VALUES ({consumer:text}) ON CONFLICT DO NOTHING;

-- name: largest_statement
SELECT 1000000000;

-- name: before_arrivals
-- A stream whose position is not the expected one is inserted with NULL for its name, which fails the transaction.
{if checked}INSERT INTO {table_streams} (consumer, stream)
SELECT {consumer:text}, NULL FROM (VALUES {each checked ,}({checked:text}, {expected:text}){end})
WHERE column2 <> coalesce((SELECT position FROM {table_streams} WHERE consumer = {consumer:text} AND stream = column1), '');{end}
{if stream}INSERT INTO {table_streams} (consumer, stream, position) VALUES {each stream ,}({consumer:text}, {stream:text}, {position:text}){end}
ON CONFLICT DO UPDATE SET position = excluded.position WHERE excluded.position IS NOT NULL{end};

-- name: stage_arrivals
-- The rows have only the start and length of their headers and payloads, because SQLite copies a row's JSON for each column.
INSERT INTO {table_received} (consumer, event_id, shard, bytes, topic, message_key, order_key, event_type, fault,
                              state, early_key, early_rank, link, headers, payload)
SELECT {consumer:text}, value ->> 'event_id', value ->> 'shard', value ->> 'bytes', CAST(value ->> 'topic' AS BLOB),
       CAST(value ->> 'message_key' AS BLOB), CAST(value ->> 'order_key' AS BLOB), value ->> 'event_type', value ->> 'fault',
       iif(value ->> 'early_rank' IS NULL, 0, 3), iif(value ->> 'early_rank' IS NULL, NULL, CAST(value ->> 'order_key' AS BLOB)),
       value ->> 'early_rank', value ->> 'link',
       substr({headers:bytes}, value ->> '$.headers[0]', value ->> '$.headers[1]'),
       substr({payloads:bytes}, value ->> '$.payload[0]', value ->> '$.payload[1]')
FROM json_each({rows:text}) arrival
WHERE NOT EXISTS (SELECT 1 FROM {table_inbox} i WHERE i.consumer = {consumer:text} AND i.event_id = value ->> 'event_id')
-- This is the order in which it reads them. By `key` it would sort, and so copy the payloads.
ORDER BY arrival.rowid
-- An early row whose copy is not early gets NULL for its state, which fails the statement.
-- A skipped row is parked as due.
ON CONFLICT DO UPDATE
SET state = iif(state = 4, 1, nullif(excluded.state, 0)), early_rank = excluded.early_rank, link = excluded.link,
    held_key = iif(state = 4, order_key, NULL), due_topic = iif(state = 4, topic, NULL),
    due_at = iif(state = 4, strftime('%Y-%m-%d %H:%M:%f', 'now'), NULL)
WHERE state = 4 OR state = 3 AND (excluded.state = 0 OR excluded.early_rank < early_rank);

-- name: after_arrivals

-- name: load
-- A row counts under the topic that it waits for: that of its key's first held row, or else its own.
SELECT topic, sum(total) AS all_rows, sum(bytes) AS all_bytes, sum(total * can_run) AS runnable_rows, sum(bytes * can_run) AS runnable_bytes
FROM (SELECT coalesce(head.topic, g.topic) AS topic, g.total, g.bytes,
             NOT g.failed AND head.last_error IS NULL
             AND NOT EXISTS (SELECT 1 FROM {table_consumer_pauses} p WHERE p.consumer = {consumer:text} AND p.topic IN (g.topic, head.topic)) AS can_run
      FROM (SELECT topic, last_error IS NOT NULL AS failed,
                   iif(EXISTS (SELECT 1 FROM {table_received} INDEXED BY {name}_received_held WHERE consumer = {consumer:text} AND held_key >= X''), order_key, NULL) AS name,
                   count(*) AS total, sum(bytes) AS bytes
            FROM {table_received} INDEXED BY {name}_received_state WHERE consumer = {consumer:text} AND state < 3 GROUP BY 1, 2, 3) g
      LEFT JOIN {table_received} head NOT INDEXED
             ON head.id = (SELECT h.id FROM {table_received} h INDEXED BY {name}_received_held
                           WHERE h.consumer = {consumer:text} AND h.held_key = +g.name ORDER BY h.held_key, h.id LIMIT 1))
GROUP BY topic
UNION ALL SELECT NULL, count(*), coalesce(sum(bytes), 0), 0, 0 FROM {table_received} WHERE consumer = {consumer:text} AND state = 3;

-- name: begin_work
INSERT INTO {table_inbox} (consumer, event_id) VALUES {each event_id ,}({consumer:text}, {event_id:text}){end};
SAVEPOINT txoutbox_marker;

-- name: after_failed_begin

-- name: commit_and_keep

-- name: applied
SELECT event_id FROM {table_inbox} WHERE consumer = {consumer:text} AND event_id IN {event_id:texts};

-- name: mark
INSERT INTO {table_inbox} (consumer, event_id) VALUES {each event_id ,}({consumer:text}, {event_id:text}){end} ON CONFLICT DO NOTHING;

-- name: record_runs
UPDATE {table_received} SET unfinished_runs = min(unfinished_runs + 1, {runs:int})
WHERE event_id IN {event_id:texts} AND +consumer = {consumer:text};

-- name: claim_ids
INSERT INTO {table_claims} (consumer, event_id, topic, contents)
SELECT {consumer:text}, column1, column2, column3 FROM (VALUES {each event_id ,}({event_id:text}, {topic:int}, {contents:int}){end})
WHERE NOT EXISTS (SELECT 1 FROM {table_inbox} WHERE consumer = {consumer:text} AND event_id = column1)
  AND NOT EXISTS (SELECT 1 FROM {table_received} WHERE event_id = column1 AND +consumer = {consumer:text})
ON CONFLICT DO NOTHING;

-- name: claims
SELECT event_id, topic, contents FROM {table_claims} WHERE consumer = {consumer:text} AND event_id IN {event_id:texts};

-- name: record_gap
INSERT INTO {table_gaps} (consumer, id, stream, event_id, detail) SELECT {consumer:text}, {id:text}, {stream:text}, {event_id:text}, {detail:text}
WHERE NOT EXISTS (SELECT 1 FROM {table_inbox} WHERE consumer = {consumer:text} AND event_id = {event_id:text})
  AND NOT EXISTS (SELECT 1 FROM {table_received} WHERE event_id = {event_id:text} AND +consumer = {consumer:text})
ON CONFLICT DO NOTHING;

-- name: history
SELECT (SELECT 1 FROM {table_inbox} WHERE consumer = {consumer:text} ORDER BY event_id LIMIT 1) AS marker,
       (SELECT 1 FROM {table_received} WHERE consumer = {consumer:text} LIMIT 1) AS received,
       (SELECT CAST(round(unixepoch(expired_before, 'subsec') * 1000) AS INTEGER) * 1000 FROM {table_expiries} WHERE consumer = {consumer:text}) AS expired_before;
