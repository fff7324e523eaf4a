-- The operator's statements for one consumer's rows. `../inspect.sql` and `../schema.sql` explain their shapes.

-- name: backlog
SELECT topic, CAST(SUM(IF(is_dead, 0, total)) AS SIGNED) AS pending,
       CAST(COALESCE(SUM(IF(is_dead OR is_early OR g.name IS NULL, 0,
            (SELECT CASE WHEN h.last_error IS NULL THEN 0 WHEN h.id = g.first_id THEN g.total - 1 ELSE g.total END
             FROM {table_received} h FORCE INDEX ({name}_received_held) WHERE h.consumer = {consumer:key} AND h.held_key = g.name
             ORDER BY h.held_key, h.id LIMIT 1))), 0) AS SIGNED) AS held,
       CAST(SUM(IF(is_early, total, 0)) AS SIGNED) AS early, 0 AS scheduled, CAST(SUM(IF(is_dead, total, 0)) AS SIGNED) AS dead,
       COALESCE(TIMESTAMPDIFF(MICROSECOND, MIN(IF(is_dead, NULL, since)), UTC_TIMESTAMP(6)), 0) AS oldest
FROM (SELECT topic, state = 2 AS is_dead, state = 3 AS is_early,
             IF((SELECT 1 FROM {table_received} h FORCE INDEX ({name}_received_held) WHERE h.consumer = {consumer:key} AND h.held_key IS NOT NULL LIMIT 1),
                order_key, NULL) AS name,
             COUNT(*) AS total, MIN(id) AS first_id, MIN(created_at) AS since
      FROM {table_received} FORCE INDEX ({name}_received_state) WHERE consumer = {consumer:key} AND state < 4 GROUP BY 1, 2, 3, 4) g
GROUP BY topic LIMIT 1000000;

-- name: failures
SELECT state = 2 AS is_dead, topic AS topic, last_error AS error, count(*) AS total, MAX(attempts) AS attempts
FROM {table_received} FORCE INDEX ({name}_received_state) WHERE consumer = {consumer:key} AND state > 0 AND last_error IS NOT NULL
GROUP BY 1, 2, 3 ORDER BY 1 DESC, 4 DESC, 2, 3 LIMIT {limit:int};

-- name: list
SELECT o.id, o.stamp, o.version, o.event_id,
       CASE WHEN o.state = 2 THEN 'dead' WHEN o.state = 3 THEN 'early' WHEN o.state = 4 THEN 'skipped'
            WHEN o.state = 1 AND o.last_error IS NOT NULL THEN 'failing' WHEN o.order_key IS NULL THEN 'pending'
            WHEN (SELECT h.id <> o.id AND h.last_error IS NOT NULL FROM {table_received} h FORCE INDEX ({name}_received_held)
                  WHERE h.consumer = {consumer:key} AND h.held_key = o.order_key ORDER BY h.held_key, h.id LIMIT 1) THEN 'held'
            ELSE 'pending' END AS standing,
       o.topic, TIMESTAMPDIFF(MICROSECOND, TIMESTAMP '1970-01-01 00:00:00.000000', o.created_at) AS created_at,
       o.message_key, NULLIF(o.order_key, o.message_key) AS order_key, o.event_type, o.payload_bytes, o.attempts, o.last_error,
       TIMESTAMPDIFF(MICROSECOND, TIMESTAMP '1970-01-01 00:00:00.000000', o.due_at) AS due_at, NULL AS published_at,
       IF(o.last_error IS NULL OR o.held_key IS NULL, 0, (SELECT COUNT(*) FROM {table_received} h FORCE INDEX ({name}_received_held)
                                                          WHERE h.consumer = {consumer:key} AND h.held_key = o.held_key AND h.id > o.id)) AS held,
       o.order_key AS ordered_by
FROM {table_received} o {if event_names}FORCE INDEX ({name}_received_event_id) WHERE o.event_id IN {event_names:keys}
                        {else}FORCE INDEX ({name}_received_state) WHERE o.state = {stored_state:int}{end}
  AND o.consumer = {consumer:key} AND o.id BETWEEN {first_id:int} AND {last_id:int}
  {if topic}AND o.topic = {topic:key}{end}
  {if key}AND {key:key} IN (o.message_key, o.order_key){end}
  {if event_type}AND o.event_type = {event_type:key}{end}
  {if correlation}AND (o.event_id = {correlation:key} OR LOCATE({correlation_header:key}, o.headers) > 0){end}
  {if error}AND o.last_error = {error:key}{end}
  {if since}AND o.created_at >= TIMESTAMP '1970-01-01 00:00:00.000000' + INTERVAL {since:int} MICROSECOND{end}
  {if until}AND o.created_at < TIMESTAMP '1970-01-01 00:00:00.000000' + INTERVAL {until:int} MICROSECOND{end}
{if states}HAVING CAST(standing AS BINARY) IN {states:keys}{end}
{if limit}ORDER BY o.id {if newest_first}DESC{end} LIMIT {limit:int}{end};

-- name: event
-- An operator sees what there is of an unreadable message too.
SELECT o.event_id, o.topic, o.message_key, o.event_type, NULL AS fault, o.headers_bytes, o.payload_bytes,
       CASE WHEN COALESCE(o.headers_bytes, 0) + COALESCE(o.payload_bytes, 0) <= {share:int} THEN o.headers END AS headers,
       CASE WHEN COALESCE(o.headers_bytes, 0) + COALESCE(o.payload_bytes, 0) <= {share:int} THEN o.payload END AS payload
FROM {table_received} o WHERE o.event_id = {event_id:key} AND o.consumer = {consumer:key} LIMIT 1;

-- name: retry
UPDATE JSON_TABLE('[{each id ,}[{id:int},{stamp:int},{version:int}]{end}]', '$[*]'
               COLUMNS (id BIGINT PATH '$[0]', stamp BIGINT PATH '$[1]', version BIGINT PATH '$[2]')) c
    STRAIGHT_JOIN {table_received} o FORCE INDEX (PRIMARY) ON o.id = c.id
SET o.state = 1, o.held_key = o.order_key, o.due_topic = IF(o.order_key IS NULL, o.topic, NULL),
    o.due_at = IF(o.order_key IS NULL, UTC_TIMESTAMP(6), NULL), o.attempts = 0, o.unfinished_runs = 0, o.last_error = NULL, o.version = o.version + 1
WHERE o.stamp = c.stamp AND o.state > 0;

-- name: discard
-- The markers stop the copies that may still come. The first statement locks the rows and flags them, so
-- that the others agree on which they are. Its time tells our markers from those of events that were applied.
UPDATE JSON_TABLE('[{each id ,}[{id:int},{stamp:int},{version:int}]{end}]', '$[*]'
               COLUMNS (id BIGINT PATH '$[0]', stamp BIGINT PATH '$[1]', version BIGINT PATH '$[2]')) c
    STRAIGHT_JOIN {table_received} o FORCE INDEX (PRIMARY) ON o.id = c.id
SET o.unfinished_runs = -1, o.due_at = UTC_TIMESTAMP(6) WHERE o.stamp = c.stamp AND (o.version = c.version OR o.last_error IS NOT NULL);
INSERT IGNORE INTO {table_inbox} (consumer, event_id, applied_at)
SELECT o.consumer, o.event_id, o.due_at FROM JSON_TABLE('[{each id ,}{id:int}{end}]', '$[*]' COLUMNS (id BIGINT PATH '$')) c
    STRAIGHT_JOIN {table_received} o FORCE INDEX (PRIMARY) ON o.id = c.id WHERE o.unfinished_runs = -1;
REPLACE INTO {table_discards} (consumer, event_id, discarded_at)
SELECT o.consumer, o.event_id, o.due_at FROM JSON_TABLE('[{each id ,}{id:int}{end}]', '$[*]' COLUMNS (id BIGINT PATH '$')) c
    STRAIGHT_JOIN {table_received} o FORCE INDEX (PRIMARY) ON o.id = c.id
    STRAIGHT_JOIN {table_inbox} i FORCE INDEX (PRIMARY) ON i.consumer = o.consumer AND i.event_id = o.event_id
WHERE o.unfinished_runs = -1 AND i.applied_at = o.due_at;
DELETE o FROM JSON_TABLE('[{each id ,}{id:int}{end}]', '$[*]' COLUMNS (id BIGINT PATH '$')) c
    STRAIGHT_JOIN {table_received} o FORCE INDEX (PRIMARY) ON o.id = c.id WHERE o.unfinished_runs = -1;

-- name: amend
UPDATE {table_received} SET bytes = bytes - coalesce(LENGTH(payload), 0) + {bytes:int}, payload = {payload:key}, version = version + 1
WHERE id = {id:int} AND version = {version:int};

-- name: pass_time
UPDATE {table_received} SET due_at = due_at - INTERVAL {time:int} MICROSECOND WHERE consumer = {consumer:text} AND due_at IS NOT NULL;

-- name: add_name
INSERT IGNORE INTO {table_consumers} (consumer, stored_as, named_at) VALUES ({called:key}, {stored_as:key}, {named_at:int});

-- name: forget
DELETE FROM {relation:sql} WHERE consumer = {consumer:key} LIMIT {limit:int};

-- name: gaps
SELECT id, stream, event_id, detail, TIMESTAMPDIFF(MICROSECOND, TIMESTAMP '1970-01-01 00:00:00.000000', found_at) AS found_at
FROM {table_gaps} g WHERE consumer = {consumer:text} ORDER BY g.found_at, id LIMIT {limit:int};

-- name: pause
INSERT IGNORE INTO {table_consumer_pauses} (consumer, topic) VALUES ({consumer:key}, {topic:key});

-- name: resume
DELETE FROM {table_consumer_pauses} WHERE consumer = {consumer:key} AND topic = {topic:key};

-- name: refusals
SELECT CONCAT(table_name, ' uses the engine ', engine, ', which has no transactions; run ALTER TABLE ', table_name, ' ENGINE = InnoDB')
FROM information_schema.tables
WHERE table_schema = {if in_schema}{in_schema:text}{else}DATABASE(){end} AND table_name IN ('{name}_received', '{name}_inbox', '{name}_streams')
  AND engine IN ('MyISAM', 'Aria', 'MEMORY', 'BLACKHOLE');

-- name: check_indexes
SELECT CONCAT(GROUP_CONCAT(wanted.name SEPARATOR ', '), ' missing or invalid; create it as `outbox migrate --print` shows')
FROM (SELECT '{name}_received_state' AS name UNION ALL SELECT '{name}_received_held' UNION ALL SELECT '{name}_received_due'
      UNION ALL SELECT '{name}_received_event_id' UNION ALL SELECT '{name}_received_early') wanted
WHERE CAST(wanted.name AS BINARY) NOT IN (
    SELECT CAST(index_name AS BINARY) FROM information_schema.statistics
    WHERE table_schema = {if in_schema}{in_schema:text}{else}DATABASE(){end} AND table_name = '{name}_received')
HAVING COUNT(*) > 0;
