-- The operator's reads.

-- name: backlog
-- Rows are grouped by key first, so that each key's head is looked up once.
SELECT topic,
       CAST(SUM(IF(kind = 'pending', total, 0)) AS SIGNED) AS pending,
       CAST(COALESCE(SUM(IF(kind = 'pending' AND g.name IS NOT NULL,
            (SELECT CASE WHEN h.last_error IS NULL THEN 0 WHEN h.id = g.first_id THEN g.total - 1 ELSE g.total END
             FROM {table} h FORCE INDEX ({name}_held) WHERE h.held_key = g.name ORDER BY h.held_key, h.id LIMIT 1), 0)), 0) AS SIGNED) AS held,
       CAST(SUM(IF(kind = 'scheduled', total, 0)) AS SIGNED) AS scheduled,
       CAST(SUM(IF(kind = 'dead', total, 0)) AS SIGNED) AS dead,
       COALESCE(TIMESTAMPDIFF(MICROSECOND, MIN(IF(kind = 'pending', since, NULL)), UTC_TIMESTAMP(6)), 0) AS oldest
FROM (SELECT LEFT(CAST(o.topic AS BINARY), 256) AS topic,
             CASE WHEN o.state = 2 THEN 'dead' WHEN o.deliver_at > UTC_TIMESTAMP(6) THEN 'scheduled' ELSE 'pending' END AS kind,
             IF(o.deliver_at IS NULL
                AND (SELECT 1 FROM {table} h FORCE INDEX ({name}_held) WHERE h.held_key IS NOT NULL ORDER BY h.held_key LIMIT 1) = 1,
                LEFT(CAST(COALESCE(o.order_key, o.message_key) AS BINARY), 256), NULL) AS name,
             COUNT(*) AS total, MIN(o.id) AS first_id,
             MIN(COALESCE(o.replayed_at, IF(o.deliver_at > o.created_at, o.deliver_at, o.created_at))) AS since
      FROM {table} o FORCE INDEX ({name}_unpublished) WHERE o.published_at IS NULL GROUP BY 1, 2, 3) g
GROUP BY topic LIMIT 1000000;

-- name: failures
SELECT state = 2 AS is_dead, LEFT(CAST(topic AS BINARY), 256) AS topic, CAST(LEFT(last_error, 2000) AS BINARY) AS error, count(*) AS total, MAX(attempts) AS attempts
FROM {table} FORCE INDEX ({name}_unpublished) WHERE published_at IS NULL AND state > 0 AND last_error IS NOT NULL
GROUP BY 1, 2, 3 ORDER BY 1 DESC, 4 DESC, 2, 3 LIMIT {limit:int};

-- name: list
SELECT o.id, CAST((o.id & 0x7fffffff) << 32 | CRC32(o.event_id) AS SIGNED) AS stamp, o.version, o.event_id,
       CASE WHEN o.published_at IS NOT NULL THEN 'published' WHEN o.state = 2 THEN 'dead'
            WHEN o.deliver_at > UTC_TIMESTAMP(6) THEN 'scheduled' WHEN o.state = 1 AND o.last_error IS NOT NULL THEN 'failing'
            WHEN o.deliver_at IS NOT NULL OR COALESCE(o.order_key, o.message_key) IS NULL THEN 'pending'
            WHEN (SELECT h.id <> o.id AND h.last_error IS NOT NULL FROM {table} h FORCE INDEX ({name}_held)
                  WHERE h.held_key = LEFT(CAST(COALESCE(o.order_key, o.message_key) AS BINARY), 256)
                  ORDER BY h.held_key, h.id LIMIT 1) THEN 'held'
            ELSE 'pending' END AS standing,
       LEFT(CAST(o.topic AS BINARY), 256) AS topic,
       COALESCE(TIMESTAMPDIFF(MICROSECOND, TIMESTAMP '1970-01-01 00:00:00', o.created_at), 0) AS created_at,
       LEFT(CAST(o.message_key AS BINARY), 256) AS message_key, LEFT(CAST(o.order_key AS BINARY), 256) AS order_key,
       LEFT(CAST(o.event_type AS BINARY), 256) AS event_type, o.payload_bytes, o.attempts, CAST(LEFT(o.last_error, 2000) AS BINARY) AS last_error,
       TIMESTAMPDIFF(MICROSECOND, TIMESTAMP '1970-01-01 00:00:00', COALESCE(o.due_at, IF(o.deliver_at > UTC_TIMESTAMP(6), o.deliver_at, NULL))) AS due_at,
       TIMESTAMPDIFF(MICROSECOND, TIMESTAMP '1970-01-01 00:00:00', o.published_at) AS published_at,
       IF(o.last_error IS NULL OR o.held_key IS NULL, 0,
          (SELECT COUNT(*) FROM {table} h FORCE INDEX ({name}_held) WHERE h.held_key = o.held_key AND h.id > o.id)) AS held,
       IF(o.deliver_at IS NULL, LEFT(CAST(COALESCE(o.order_key, o.message_key) AS BINARY), 256), NULL) AS ordered_by
       {if expiring}, CAST(CAST(o.headers AS CHAR CHARACTER SET utf8mb4) AS BINARY) AS headers{end}
FROM {table} o {if stored_state}FORCE INDEX ({name}_unpublished){end}
WHERE o.id BETWEEN {first_id:int} AND {last_id:int}
  {if stored_state}AND o.published_at IS NULL AND o.state = {stored_state:int}{end}
  {if spellings}AND o.event_id IN ({each spellings ,}CONVERT({spellings:key} USING ascii){end}){end}
  {if topic}AND LEFT(CAST(o.topic AS BINARY), 256) = LEFT({topic:key}, 256){end}
  {if key}AND LEFT({key:key}, 256) IN (LEFT(CAST(o.message_key AS BINARY), 256), LEFT(CAST(o.order_key AS BINARY), 256)){end}
  {if event_type}AND CAST(o.event_type AS BINARY) = {event_type:key}{end}
  {if correlation}AND {correlation:key} IN (CAST(o.event_id AS BINARY), CAST(JSON_UNQUOTE(JSON_EXTRACT(o.headers, '$."correlation-id"')) AS BINARY)){end}
  {if error}AND CAST(LEFT(o.last_error, 2000) AS BINARY) = {error:key}{end}
  {if since}AND o.created_at >= TIMESTAMP '1970-01-01 00:00:00.000000' + INTERVAL {since:int} MICROSECOND{end}
  {if until}AND o.created_at < TIMESTAMP '1970-01-01 00:00:00.000000' + INTERVAL {until:int} MICROSECOND{end}
  {if expiring}AND LOWER(CAST(o.headers AS CHAR CHARACTER SET utf8mb4)) LIKE '%outbox-expires-at%'{end}
{if states}HAVING CAST(standing AS BINARY) IN {states:keys}{end}
{if limit}ORDER BY o.id {if newest_first}DESC{end} LIMIT {limit:int}{end};

-- name: event
SELECT event_id, LEFT(CAST(topic AS BINARY), 256) AS topic, LEFT(CAST(message_key AS BINARY), 256) AS message_key,
       LEFT(CAST(event_type AS BINARY), 256) AS event_type, replays, headers_bytes, payload_bytes,
       IF(COALESCE(headers_bytes, 0) + COALESCE(payload_bytes, 0) <= {share:int},
          CAST(CAST(headers AS CHAR CHARACTER SET utf8mb4) AS BINARY), NULL) AS headers,
       IF(COALESCE(headers_bytes, 0) + COALESCE(payload_bytes, 0) <= {share:int}, payload, NULL) AS payload
FROM {table} WHERE event_id IN ({each spellings ,}CONVERT({spellings:key} USING ascii){end}) LIMIT 1;

-- name: expired
SELECT o.id, COALESCE(TIMESTAMPDIFF(MICROSECOND, TIMESTAMP '1970-01-01 00:00:00', o.published_at), 0) AS published_at
FROM {table} o FORCE INDEX ({name}_unpublished)
WHERE o.published_at <= TIMESTAMP '1970-01-01 00:00:00.000000' + INTERVAL {cutoff:int} MICROSECOND
  {if from}AND o.published_at >= TIMESTAMP '1970-01-01 00:00:00.000000' + INTERVAL {from:int} MICROSECOND{end}
ORDER BY o.published_at LIMIT {limit:int};

-- name: first_written
SELECT MIN(id) FROM {table} FORCE INDEX ({name}_unpublished)
WHERE published_at IS NULL OR published_at >= TIMESTAMP '1970-01-01 00:00:00.000000' + INTERVAL {since:int} MICROSECOND;

-- name: written
SELECT o.id, o.event_id, LEFT(CAST(o.topic AS BINARY), 256) AS topic,
       COALESCE(TIMESTAMPDIFF(MICROSECOND, TIMESTAMP '1970-01-01 00:00:00.000000', IF(o.deliver_at > o.created_at, o.deliver_at, o.created_at)), 0) AS due_at,
       TIMESTAMPDIFF(MICROSECOND, TIMESTAMP '1970-01-01 00:00:00.000000', o.published_at) AS published_at
FROM {table} o FORCE INDEX (PRIMARY)
WHERE o.id >= {first_id:int}
  {if since}AND (o.published_at IS NULL OR o.published_at >= TIMESTAMP '1970-01-01 00:00:00.000000' + INTERVAL {since:int} MICROSECOND){end}
ORDER BY o.id LIMIT {limit:int};
