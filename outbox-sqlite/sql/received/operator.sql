-- The operator's statements for one consumer's rows. `../inspect.sql` explains their shapes.

-- name: backlog
SELECT topic, sum(iif(is_dead, 0, total)) AS pending,
       coalesce(sum(iif(is_dead OR is_early, 0, (SELECT CASE WHEN h.last_error IS NULL THEN 0 WHEN h.id = g.first_id THEN g.total - 1 ELSE g.total END
                                     FROM {table_received} h INDEXED BY {name}_received_held
                                     WHERE h.consumer = {consumer:text} AND h.held_key = +g.name ORDER BY h.held_key, h.id LIMIT 1))), 0) AS held,
       sum(iif(is_early, total, 0)) AS early, 0 AS scheduled, sum(iif(is_dead, total, 0)) AS dead,
       coalesce(CAST((unixepoch('subsec') - unixepoch(min(iif(is_dead, NULL, since)), 'subsec')) * 1e6 AS INTEGER), 0) AS oldest
FROM (SELECT topic, state = 2 AS is_dead, state = 3 AS is_early,
             iif(EXISTS (SELECT 1 FROM {table_received} INDEXED BY {name}_received_held WHERE consumer = {consumer:text} AND held_key >= X''), order_key, NULL) AS name,
             count(*) AS total, min(id) AS first_id, min(created_at) AS since
      FROM {table_received} INDEXED BY {name}_received_state WHERE consumer = {consumer:text} AND state < 4 GROUP BY 1, 2, 3, 4) g
GROUP BY topic;

-- name: failures
SELECT state = 2 AS is_dead, topic AS topic, last_error AS error, count(*) AS total, max(attempts) AS attempts
FROM {table_received} WHERE consumer = {consumer:text} AND state > 0 AND last_error IS NOT NULL
GROUP BY 1, 2, 3 ORDER BY 1 DESC, 4 DESC, 2, 3 LIMIT {limit:int};

-- name: list
SELECT o.id, o.id AS stamp, o.version, o.event_id,
       CASE WHEN o.state = 2 THEN 'dead' WHEN o.state = 3 THEN 'early' WHEN o.state = 4 THEN 'skipped' WHEN o.state = 1 AND o.last_error IS NOT NULL THEN 'failing'
            WHEN (SELECT h.id <> o.id AND h.last_error IS NOT NULL FROM {table_received} h INDEXED BY {name}_received_held
                  WHERE h.consumer = {consumer:text} AND h.held_key = +o.order_key ORDER BY h.held_key, h.id LIMIT 1) THEN 'held'
            ELSE 'pending' END AS standing,
       o.topic, CAST(round(unixepoch(o.created_at, 'subsec') * 1000) AS INTEGER) * 1000 AS created_at,
       o.message_key, nullif(o.order_key, o.message_key) AS order_key, o.event_type, length(o.payload) AS payload_bytes, o.attempts, o.last_error,
       CAST(round(unixepoch(o.due_at, 'subsec') * 1000) AS INTEGER) * 1000 AS due_at, NULL AS published_at,
       iif(o.last_error IS NULL, 0, (SELECT count(*) FROM {table_received} h INDEXED BY {name}_received_held
                                     WHERE h.consumer = {consumer:text} AND h.held_key = o.held_key AND h.id > o.id)) AS held,
       o.order_key AS ordered_by
FROM {table_received} o
WHERE {if event_names}o.event_id IN {event_names:texts} AND +o.consumer = {consumer:text} AND +o.id
      {else}o.consumer = {consumer:text} AND o.state = {stored_state:int} AND o.id{end} BETWEEN {first_id:int} AND {last_id:int}
  {if topic}AND o.topic = {topic:key}{end}
  {if key}AND {key:key} IN (o.message_key, o.order_key){end}
  {if event_type}AND o.event_type = {event_type:text}{end}
  {if correlation}AND (+o.event_id = {correlation:text} OR instr(o.headers, {correlation_header:key}) > 0){end}
  {if error}AND o.last_error = {error:text}{end}
  {if since}AND o.created_at >= strftime('%Y-%m-%d %H:%M:%f', {since:int} / 1e6, 'unixepoch'){end}
  {if until}AND o.created_at < strftime('%Y-%m-%d %H:%M:%f', {until:int} / 1e6, 'unixepoch'){end}
  {if states}AND standing IN {states:texts}{end}
{if limit}ORDER BY {if event_names}+{end}o.id {if newest_first}DESC{end} LIMIT {limit:int}{end};

-- name: event
-- An operator sees what there is of an unreadable message too.
SELECT o.event_id, o.topic, o.message_key, o.event_type, NULL AS fault, length(o.headers) AS headers_bytes, length(o.payload) AS payload_bytes,
       CASE WHEN coalesce(length(o.headers), 0) + coalesce(length(o.payload), 0) <= {share:int} THEN o.headers END AS headers,
       CASE WHEN coalesce(length(o.headers), 0) + coalesce(length(o.payload), 0) <= {share:int} THEN o.payload END AS payload
FROM {table_received} o WHERE o.event_id = {event_id:text} AND o.consumer = {consumer:text};

-- name: retry
UPDATE {table_received} NOT INDEXED
SET state = 1, held_key = order_key, due_topic = topic, due_at = iif(order_key IS NULL, strftime('%Y-%m-%d %H:%M:%f', 'now'), NULL),
    attempts = 0, unfinished_runs = 0, last_error = NULL, version = version + 1
WHERE id IN {id:ints} AND state > 0;

-- name: discard
-- The markers stop the copies that may still come. An event that has a marker was applied, and is not noted.
INSERT OR REPLACE INTO {table_discards} (consumer, event_id, discarded_at)
SELECT o.consumer, o.event_id, strftime('%Y-%m-%d %H:%M:%f', 'now')
FROM (SELECT column1 AS id, column2 AS version FROM (VALUES {each id ,}({id:int}, {version:int}){end})) c
CROSS JOIN {table_received} o NOT INDEXED ON o.id = c.id
WHERE (o.version = c.version OR o.last_error IS NOT NULL)
  AND NOT EXISTS (SELECT 1 FROM {table_inbox} i WHERE i.consumer = o.consumer AND i.event_id = o.event_id);
INSERT OR IGNORE INTO {table_inbox} (consumer, event_id, applied_at)
SELECT o.consumer, o.event_id, d.discarded_at
FROM (SELECT column1 AS id, column2 AS version FROM (VALUES {each id ,}({id:int}, {version:int}){end})) c
CROSS JOIN {table_received} o NOT INDEXED ON o.id = c.id
CROSS JOIN {table_discards} d ON d.consumer = o.consumer AND d.event_id = o.event_id
WHERE o.version = c.version OR o.last_error IS NOT NULL;
DELETE FROM {table_received} WHERE id IN (
    SELECT o.id FROM (SELECT column1 AS id, column2 AS version FROM (VALUES {each id ,}({id:int}, {version:int}){end})) c
    CROSS JOIN {table_received} o NOT INDEXED ON o.id = c.id WHERE o.version = c.version OR o.last_error IS NOT NULL);

-- name: amend
UPDATE {table_received} SET bytes = bytes - coalesce(length(payload), 0) + {bytes:int}, payload = {payload:key}, version = version + 1
WHERE id = {id:int} AND version = {version:int};

-- name: pass_time
UPDATE {table_received} SET due_at = strftime('%Y-%m-%d %H:%M:%f', julianday(due_at, 'auto') - {time:int} / 86400e6) WHERE consumer = {consumer:text} AND due_at IS NOT NULL;

-- name: add_name
INSERT INTO {table_consumers} (consumer, stored_as, named_at) VALUES ({called:text}, {stored_as:text}, {named_at:int}) ON CONFLICT (consumer) DO NOTHING;

-- name: forget
DELETE FROM {relation:sql} WHERE consumer = {consumer:text};

-- name: gaps
SELECT id, stream, event_id, detail, CAST(round(unixepoch(found_at, 'subsec') * 1000) AS INTEGER) * 1000 AS found_at
FROM {table_gaps} g WHERE consumer = {consumer:text} ORDER BY g.found_at, id LIMIT {limit:int};

-- name: pause
INSERT INTO {table_consumer_pauses} (consumer, topic) VALUES ({consumer:text}, {topic:key}) ON CONFLICT DO NOTHING;

-- name: resume
DELETE FROM {table_consumer_pauses} WHERE consumer = {consumer:text} AND topic = {topic:key};

-- name: check_indexes
SELECT names || ' missing or invalid; create it as `outbox migrate --print` shows'
FROM (SELECT group_concat(column1, ', ') AS names FROM (VALUES ('{name}_received_state'), ('{name}_received_held'), ('{name}_received_due'), ('{name}_received_early'))
      WHERE column1 NOT IN (SELECT name FROM pragma_index_list('{name}_received', coalesce({in_schema:text}, 'main'))))
WHERE names IS NOT NULL;
