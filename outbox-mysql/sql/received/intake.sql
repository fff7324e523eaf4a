-- Storing what has arrived, and a handler's transaction.

-- name: register
INSERT IGNORE INTO {table_consumers} (consumer) VALUES ({consumer:key});

-- name: largest_statement
SELECT CAST(@@max_allowed_packet AS SIGNED);

-- name: before_arrivals

-- name: stage_arrivals
-- Nothing ends the transaction of a frozen process here. So this takes no lock, and the next is one message.
SET @txoutbox_rows = {rows:text};

-- name: after_arrivals
-- The streams are locked first, because an insert reserves its ids before it looks for repeats. At READ
-- COMMITTED it reads the markers with no lock. A stream whose position is not the expected one is inserted a second
-- time, which fails the transaction. So does the overflow for an early row whose copy is not early.
COMMIT;
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
START TRANSACTION;
{if checked}INSERT INTO {table_streams} (consumer, stream) VALUES {each stream ,}({consumer:key}, {stream:key}){end}
ON DUPLICATE KEY UPDATE position = position;
INSERT INTO {table_streams} (consumer, stream) SELECT consumer, stream FROM {table_streams} FORCE INDEX (PRIMARY)
WHERE consumer = {consumer:key} AND ({each checked OR} stream = {checked:key} AND COALESCE(position, '') <> {expected:key} {end});{end}
{if stream}INSERT INTO {table_streams} (consumer, stream, position) VALUES {each stream ,}({consumer:key}, {stream:key}, {position:key}){end}
ON DUPLICATE KEY UPDATE position = COALESCE(VALUES(position), position);{end}
INSERT INTO {table_received} (consumer, event_id, stamp, shard, bytes, topic, message_key, order_key, event_type, fault,
                              state, early_key, early_rank, link, headers, payload)
SELECT {consumer:key}, r.event_id, r.stamp, r.shard, r.bytes, r.topic, r.message_key, r.order_key, r.event_type, r.fault,
       IF(r.its_rank IS NULL, 0, 3), IF(r.its_rank IS NULL, NULL, r.order_key), r.its_rank, r.its_link, FROM_BASE64(r.headers), FROM_BASE64(r.payload)
FROM JSON_TABLE(CONVERT(@txoutbox_rows USING utf8mb4), '$[*]' COLUMNS (
         event_id VARCHAR(255) CHARACTER SET utf8mb4 PATH '$.event_id', stamp BIGINT PATH '$.stamp', shard INT PATH '$.shard',
         bytes INT PATH '$.bytes', topic VARCHAR(255) CHARACTER SET utf8mb4 PATH '$.topic',
         message_key VARCHAR(255) CHARACTER SET utf8mb4 PATH '$.message_key', order_key VARCHAR(255) CHARACTER SET utf8mb4 PATH '$.order_key',
         event_type VARCHAR(255) CHARACTER SET utf8mb4 PATH '$.event_type', fault TEXT CHARACTER SET utf8mb4 PATH '$.fault',
         headers LONGTEXT CHARACTER SET ascii PATH '$.headers', payload LONGTEXT CHARACTER SET ascii PATH '$.payload',
         its_rank BIGINT PATH '$.early_rank', its_link TEXT CHARACTER SET ascii PATH '$.link', place FOR ORDINALITY)) r
WHERE (SELECT 1 FROM {table_inbox} i WHERE i.consumer = {consumer:key} AND i.event_id = CAST(r.event_id AS BINARY)) IS NULL
ORDER BY r.place
-- A skipped row is parked as due. Each assignment sees those before it.
ON DUPLICATE KEY UPDATE held_key = IF(state = 4, {table_received}.order_key, held_key),
                        due_topic = IF(state = 4, {table_received}.topic, due_topic),
                        due_at = IF(state = 4, UTC_TIMESTAMP(6), due_at),
                        state = IF(state = 4, 1, IF(state = 3 AND VALUES(state) = 0, ~0 + state, state)),
                        link = IF(VALUES(early_rank) < early_rank, VALUES(link), link),
                        early_rank = IF(VALUES(early_rank) < early_rank, VALUES(early_rank), early_rank);
{if is_trial}ROLLBACK{else}COMMIT{end};
SET @txoutbox_rows = NULL;

-- name: load
-- A row counts under the topic that it waits for: that of its key's first held row, or else its own.
SELECT topic, CAST(SUM(total) AS SIGNED) AS all_rows, CAST(SUM(bytes) AS SIGNED) AS all_bytes,
       CAST(SUM(total * can_run) AS SIGNED) AS runnable_rows, CAST(SUM(bytes * can_run) AS SIGNED) AS runnable_bytes
FROM (SELECT COALESCE(head.topic, k.topic) AS topic, k.total, k.bytes,
             NOT k.failed AND head.last_error IS NULL
             AND NOT EXISTS (SELECT 1 FROM {table_consumer_pauses} p WHERE p.consumer = {consumer:key} AND p.topic IN (k.topic, head.topic)) AS can_run
      FROM (SELECT g.*, IF(g.name IS NULL, NULL, (SELECT h.id FROM {table_received} h FORCE INDEX ({name}_received_held)
                                                  WHERE h.consumer = {consumer:key} AND h.held_key = g.name ORDER BY h.held_key, h.id LIMIT 1)) AS head_id
            FROM (SELECT topic, last_error IS NOT NULL AS failed,
                         IF((SELECT 1 FROM {table_received} h FORCE INDEX ({name}_received_held) WHERE h.consumer = {consumer:key} AND h.held_key IS NOT NULL LIMIT 1),
                            order_key, NULL) AS name,
                         COUNT(*) AS total, SUM(bytes) AS bytes
                  FROM {table_received} FORCE INDEX ({name}_received_state) WHERE consumer = {consumer:key} AND state < 3 GROUP BY 1, 2, 3) g
            LIMIT 1000000000) k
      LEFT JOIN {table_received} head FORCE INDEX (PRIMARY) ON head.id = k.head_id
      LIMIT 1000000000) judged
GROUP BY topic
UNION ALL SELECT NULL, COUNT(*), CAST(COALESCE(SUM(bytes), 0) AS SIGNED), 0, 0 FROM {table_received} FORCE INDEX ({name}_received_state)
WHERE consumer = {consumer:key} AND state = 3
LIMIT 1000000000;

-- name: begin_work
-- The marker's lock timeout is short, because its holder may be frozen. The handler gets the session's own.
{if isolation}COMMIT; SET TRANSACTION ISOLATION LEVEL {isolation:sql}; START TRANSACTION;{end}
SET @txoutbox_wait = @@innodb_lock_wait_timeout, innodb_lock_wait_timeout = 1;
INSERT INTO {table_inbox} (consumer, event_id) VALUES {each event_id ,}({consumer:key}, {event_id:key}){end};
SET innodb_lock_wait_timeout = @txoutbox_wait;
SAVEPOINT txoutbox_marker;

-- name: after_failed_begin
SET innodb_lock_wait_timeout = COALESCE(@txoutbox_wait, @@innodb_lock_wait_timeout);

-- name: commit_and_keep

-- name: applied
SELECT event_id FROM {table_inbox} FORCE INDEX (PRIMARY) WHERE consumer = {consumer:key} AND event_id IN {event_id:keys} LIMIT {count:int};

-- name: mark
INSERT IGNORE INTO {table_inbox} (consumer, event_id) VALUES {each event_id ,}({consumer:key}, {event_id:key}){end};

-- name: record_runs
UPDATE ({each event_id UNION ALL} SELECT {event_id:key} AS event_id{end}) c
    STRAIGHT_JOIN {table_received} o FORCE INDEX ({name}_received_event_id) ON o.event_id = c.event_id AND o.consumer = {consumer:key}
SET o.unfinished_runs = LEAST(o.unfinished_runs + 1, {runs:int});

-- name: claim_ids
INSERT IGNORE INTO {table_claims} (consumer, event_id, topic, contents, claimed_at)
SELECT {consumer:key}, c.event_id, c.topic, c.contents, UTC_TIMESTAMP(6)
FROM ({each event_id UNION ALL} SELECT {event_id:key} AS event_id, {topic:int} AS topic, {contents:int} AS contents{end}) c
WHERE (SELECT 1 FROM {table_inbox} i WHERE i.consumer = {consumer:key} AND i.event_id = c.event_id) IS NULL
  AND (SELECT 1 FROM {table_received} r FORCE INDEX ({name}_received_event_id) WHERE r.event_id = c.event_id AND r.consumer = {consumer:key}) IS NULL;

-- name: claims
SELECT event_id, topic, contents FROM {table_claims} FORCE INDEX (PRIMARY) WHERE consumer = {consumer:key} AND event_id IN {event_id:keys} LIMIT {count:int};

-- name: record_gap
INSERT IGNORE INTO {table_gaps} (consumer, id, stream, event_id, detail, found_at)
SELECT {consumer:key}, {id:key}, {stream:key}, {event_id:key}, {detail:key}, UTC_TIMESTAMP(6) FROM DUAL
WHERE (SELECT 1 FROM {table_inbox} WHERE consumer = {consumer:key} AND event_id = {event_id:key}) IS NULL
  AND (SELECT 1 FROM {table_received} WHERE consumer = {consumer:key} AND event_id = {event_id:key}) IS NULL;

-- name: history
SELECT (SELECT 1 FROM {table_inbox} WHERE consumer = {consumer:text} ORDER BY event_id LIMIT 1) AS marker,
       (SELECT 1 FROM {table_received} WHERE consumer = {consumer:text} LIMIT 1) AS received,
       (SELECT TIMESTAMPDIFF(MICROSECOND, TIMESTAMP '1970-01-01 00:00:00.000000', expired_before) FROM {table_expiries} WHERE consumer = {consumer:text}) AS expired_before;
