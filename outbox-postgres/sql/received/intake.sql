-- Storing what has arrived, and a handler's transaction.

-- name: register
-- It names the key, so that it fails while a restore has yet to add that. A second row would break the restore.
INSERT INTO {table_consumers} (consumer) VALUES ({consumer:text}) ON CONFLICT (consumer) DO NOTHING;

-- name: largest_statement
SELECT 1000000000;

-- name: before_arrivals
-- The server ends the transaction if its process freezes before the commit. The broker is acknowledged after
-- that, so it must wait for the disk.
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SET LOCAL idle_in_transaction_session_timeout = '5s'; SET LOCAL lock_timeout = '10s'; SET LOCAL enable_seqscan = off; SET LOCAL jit = off;
SELECT CASE WHEN current_setting('synchronous_commit') = 'off' THEN set_config('synchronous_commit', 'on', true) END;

-- name: stage_arrivals
-- The streams are locked before the first row takes an id, and only once the server has the whole message. A stream
-- whose position is not the expected one gets NULL for its name, which fails the statement.
WITH wanted AS (
    SELECT unnest({stream:text}::text::text[]) AS stream, unnest({position:text}::text::text[]) AS position,
           unnest({expected:text}::text::text[]) AS expected),
turn AS (
    INSERT INTO {table_streams} AS s (consumer, stream, position)
    SELECT {consumer:text},
           CASE WHEN coalesce(w.expected, '') = ''
                  OR (SELECT 1 FROM {table_streams} o WHERE o.consumer = {consumer:text} AND o.stream = w.stream) = 1 THEN w.stream END,
           w.position
    FROM wanted w
    ON CONFLICT (consumer, stream) DO UPDATE
    SET position = coalesce(excluded.position, s.position),
        stream = CASE WHEN (SELECT w.expected <> coalesce(s.position, '') FROM wanted w WHERE w.stream = s.stream) IS NOT TRUE THEN s.stream END
    RETURNING 1)
INSERT INTO {table_received} AS o (consumer, event_id, stamp, shard, bytes, topic, message_key, order_key, event_type, fault,
                                   state, early_key, early_rank, link, headers, payload)
SELECT {consumer:text}, event_id, stamp, shard, bytes, topic, message_key, order_key, event_type, fault,
       CASE WHEN early_rank IS NULL THEN 0 ELSE 3 END, CASE WHEN early_rank IS NOT NULL THEN order_key END, early_rank, link,
       substr({headers:bytes}::bytea, headers_start, headers_bytes), substr({payloads:bytes}::bytea, payload_start, payload_bytes)
-- Here the arrays are read side by side and in order, and one that is short gives NULLs. In FROM, each would be copied first.
FROM (SELECT unnest({event_id:text}::text::text[]) AS event_id, unnest({stamp:text}::text::bigint[]) AS stamp,
             unnest({shard:text}::text::smallint[]) AS shard, unnest({bytes:text}::text::int[]) AS bytes,
             unnest({topic:text}::text::text[]) AS topic, unnest({message_key:text}::text::text[]) AS message_key,
             unnest({order_key:text}::text::text[]) AS order_key, unnest({event_type:text}::text::text[]) AS event_type,
             unnest({fault:text}::text::text[]) AS fault,
             unnest({early_rank:text}::text::bigint[]) AS early_rank, unnest({link:text}::text::text[]) AS link,
             unnest({headers_start:text}::text::int[]) AS headers_start, unnest({headers_bytes:text}::text::int[]) AS headers_bytes,
             unnest({payload_start:text}::text::int[]) AS payload_start, unnest({payload_bytes:text}::text::int[]) AS payload_bytes) r
WHERE (SELECT count(*) FROM turn) >= 0
  -- One scan for all the ids is faster. Before version 17 its plan could leave them out, and read all of the consumer's markers.
  AND CASE WHEN (SELECT current_setting('server_version_num')::int >= 170000)
           THEN r.event_id NOT IN (SELECT event_id FROM {table_inbox} WHERE consumer = {consumer:text} AND event_id = ANY({event_id:text}::text::text[]))
           ELSE (SELECT 1 FROM {table_inbox} i WHERE i.consumer = {consumer:text} AND i.event_id = r.event_id) IS NULL END
-- It names the columns, or a sequence that is behind would make new events pass for repeats. An early row whose
-- copy is not early gets NULL for its state, which fails the statement.
-- A skipped row is parked as due.
ON CONFLICT (event_id, consumer) DO UPDATE
SET state = CASE WHEN o.state = 4 THEN 1 ELSE nullif(excluded.state, 0) END, early_rank = excluded.early_rank, link = excluded.link,
    held_key = CASE WHEN o.state = 4 THEN o.order_key END, due_topic = CASE WHEN o.state = 4 THEN o.topic END,
    due_at = CASE WHEN o.state = 4 THEN statement_timestamp() END
WHERE o.state = 4 OR o.state = 3 AND (excluded.state = 0 OR excluded.early_rank < o.early_rank);

-- name: after_arrivals

-- name: load
-- A row counts under the topic that it waits for: that of its key's first held row, or else its own.
SELECT topic, sum(total)::bigint AS all_rows, sum(bytes)::bigint AS all_bytes,
       coalesce(sum(total) FILTER (WHERE can_run), 0)::bigint AS runnable_rows, coalesce(sum(bytes) FILTER (WHERE can_run), 0)::bigint AS runnable_bytes
FROM (SELECT coalesce(head.topic, g.topic) AS topic, g.total, g.bytes,
             NOT g.failed AND head.last_error IS NULL
             AND NOT ARRAY[g.topic, head.topic] && ARRAY(SELECT topic FROM {table_consumer_pauses} WHERE consumer = {consumer:text}) AS can_run
      FROM (SELECT topic, last_error IS NOT NULL AS failed,
                   CASE WHEN (SELECT 1 FROM {table_received} WHERE consumer = {consumer:text} AND held_key IS NOT NULL ORDER BY held_key LIMIT 1) = 1
                        THEN order_key END AS name,
                   count(*) AS total, sum(bytes) AS bytes
            FROM {table_received} WHERE consumer = {consumer:text} AND state < 3 GROUP BY 1, 2, 3) g
      LEFT JOIN LATERAL (SELECT h.topic, h.last_error FROM {table_received} h
                         WHERE h.consumer = {consumer:text} AND h.held_key BETWEEN g.name AND g.name
                         ORDER BY h.held_key, h.id LIMIT 1) head ON true) judged
GROUP BY topic
UNION ALL SELECT NULL, count(*), coalesce(sum(bytes), 0), 0, 0 FROM {table_received} WHERE consumer = {consumer:text} AND state = 3;

-- name: begin_work
-- A transaction that was kept begins again, or its now() could be before the commit of its key's last event.
{if kept}COMMIT AND CHAIN;{end}
{if isolation}SET TRANSACTION ISOLATION LEVEL {isolation:sql};{end}
CALL {table_begin_work}({consumer:text}, {event_id:texts}, '{timeout_ms:int}');
SAVEPOINT txoutbox_marker;

-- name: after_failed_begin

-- name: commit_and_keep
RELEASE SAVEPOINT txoutbox_marker; COMMIT AND CHAIN;

-- name: applied
SELECT id FROM unnest({event_id:texts}) id WHERE (SELECT 1 FROM {table_inbox} WHERE consumer = {consumer:text} AND event_id = id) = 1;

-- name: mark
INSERT INTO {table_inbox} (consumer, event_id) SELECT {consumer:text}, unnest({event_id:texts}) ON CONFLICT (consumer, event_id) DO NOTHING;

-- name: record_runs
UPDATE {table_received} SET unfinished_runs = least(unfinished_runs + 1, {runs:int})
WHERE event_id = ANY({event_id:texts}) AND (consumer = {consumer:text}) IS TRUE;

-- name: claim_ids
INSERT INTO {table_claims} (consumer, event_id, topic, contents)
SELECT {consumer:text}, c.event_id, c.topic, c.contents FROM unnest({event_id:texts}, {topic:ints}, {contents:ints}) c(event_id, topic, contents)
WHERE (SELECT 1 FROM {table_inbox} i WHERE i.consumer = {consumer:text} AND i.event_id = c.event_id) IS NULL
  AND (SELECT 1 FROM {table_received} r WHERE r.event_id = c.event_id AND (r.consumer = {consumer:text}) IS TRUE) IS NULL
ON CONFLICT (consumer, event_id) DO NOTHING;

-- name: claims
SELECT id AS event_id, c.topic, c.contents FROM unnest({event_id:texts}) id,
     LATERAL (SELECT topic, contents FROM {table_claims} WHERE consumer = {consumer:text} AND event_id = id LIMIT 1) c;

-- name: record_gap
INSERT INTO {table_gaps} (consumer, id, stream, event_id, detail) SELECT {consumer:text}, {id:text}, {stream:text}, {event_id:text}, {detail:text}
WHERE (SELECT 1 FROM {table_inbox} WHERE consumer = {consumer:text} AND event_id = {event_id:text}) IS NULL
  AND (SELECT 1 FROM {table_received} WHERE event_id = {event_id:text} AND (consumer = {consumer:text}) IS TRUE) IS NULL
ON CONFLICT (consumer, id) DO NOTHING;

-- name: history
SELECT (SELECT 1 FROM {table_inbox} WHERE consumer = {consumer:text} ORDER BY event_id LIMIT 1) AS marker,
       (SELECT 1 FROM {table_received} WHERE consumer = {consumer:text} LIMIT 1) AS received,
       (SELECT (date_part('epoch', expired_before) * 1e6)::bigint FROM {table_expiries} WHERE consumer = {consumer:text}) AS expired_before;
