-- Storing what has arrived, and a handler's transaction. Writers take turns here anyway, and at one level.

-- name: register
INSERT INTO {table_consumers} (consumer) VALUES ({consumer:text}) ON CONFLICT DO NOTHING;

-- name: largest_statement
SELECT 1000000000;

-- name: before_arrivals
{if stream}INSERT INTO {table_streams} (consumer, stream, position) VALUES {each stream ,}({consumer:text}, {stream:text}, {position:text}){end}
ON CONFLICT DO UPDATE SET position = excluded.position WHERE excluded.position IS NOT NULL{end};

-- name: stage_arrivals
INSERT INTO {table_received} (consumer, event_id, shard, bytes, topic, message_key, order_key, event_type, fault, headers, payload)
SELECT {consumer:text}, value ->> 'event_id', value ->> 'shard', value ->> 'bytes', CAST(value ->> 'topic' AS BLOB),
       CAST(value ->> 'message_key' AS BLOB), CAST(value ->> 'order_key' AS BLOB), value ->> 'event_type', value ->> 'fault',
       unhex(value ->> 'headers'), unhex(value ->> 'payload')
FROM json_each({rows:text})
WHERE NOT EXISTS (SELECT 1 FROM {table_inbox} i WHERE i.consumer = {consumer:text} AND i.event_id = value ->> 'event_id')
ORDER BY key
ON CONFLICT DO NOTHING;

-- name: after_arrivals

-- name: load
SELECT coalesce(sum(total), 0) AS all_rows, coalesce(sum(bytes), 0) AS all_bytes,
       coalesce(sum(total * can_run), 0) AS runnable_rows, coalesce(sum(bytes * can_run), 0) AS runnable_bytes
FROM (SELECT total, bytes,
             NOT failed AND topic NOT IN (SELECT topic FROM {table_consumer_pauses} WHERE consumer = {consumer:text})
             AND (SELECT h.last_error FROM {table_received} h INDEXED BY {name}_received_held
                  WHERE h.consumer = {consumer:text} AND h.held_key = +g.name ORDER BY h.held_key, h.id LIMIT 1) IS NULL AS can_run
      FROM (SELECT topic, last_error IS NOT NULL AS failed,
                   iif(EXISTS (SELECT 1 FROM {table_received} INDEXED BY {name}_received_held WHERE consumer = {consumer:text} AND held_key >= X''), order_key, NULL) AS name,
                   count(*) AS total, sum(bytes) AS bytes
            FROM {table_received} INDEXED BY {name}_received_state WHERE consumer = {consumer:text} GROUP BY 1, 2, 3) g);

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
