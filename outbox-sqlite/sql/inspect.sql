-- The operator's reads. `read.sql` says why the columns are cast.

-- name: backlog
-- Rows are grouped by key first, so that each key's head is looked up once.
SELECT topic,
       sum(iif(kind = 'pending', total, 0)) AS pending,
       coalesce(sum(iif(kind = 'pending',
           (SELECT CASE WHEN h.last_error IS NULL THEN 0 WHEN h.id = g.first_id THEN g.total - 1 ELSE g.total END
            FROM {table} h WHERE h.held_key = +g.name ORDER BY h.held_key, h.id LIMIT 1), 0)), 0) AS held,
       sum(iif(kind = 'scheduled', total, 0)) AS scheduled, sum(iif(kind = 'dead', total, 0)) AS dead,
       coalesce(CAST((unixepoch('subsec') - unixepoch(min(iif(kind = 'pending', since, NULL)), 'subsec')) * 1e6 AS INTEGER), 0) AS oldest
FROM (SELECT coalesce(substr(CAST(o.topic AS BLOB), 1, 256), CAST(o.topic AS BLOB)) AS topic,
             CASE WHEN o.state = 2 THEN 'dead' WHEN o.at > strftime('%Y-%m-%d %H:%M:%f', 'now') THEN 'scheduled' ELSE 'pending' END AS kind,
             iif(EXISTS (SELECT 1 FROM {table} WHERE held_key >= X''), o.name, NULL) AS name, count(*) AS total, min(o.id) AS first_id,
             min(coalesce(o.replayed_at, iif(o.at > o.created_at, o.at, o.created_at))) AS since
      FROM (SELECT *, strftime('%Y-%m-%d %H:%M:%f', o.deliver_at, 'auto') AS at,
                   iif(o.deliver_at IS NULL, coalesce(substr(CAST(coalesce(o.order_key, o.message_key) AS BLOB), 1, 256), CAST(coalesce(o.order_key, o.message_key) AS BLOB)), NULL) AS name
            FROM {table} o) o
      WHERE o.published_at IS NULL GROUP BY 1, 2, 3) g
GROUP BY topic;

-- name: failures
SELECT state = 2 AS is_dead, coalesce(substr(CAST(topic AS BLOB), 1, 256), CAST(topic AS BLOB)) AS topic, substr(CAST(last_error AS TEXT), 1, 2000) AS error, count(*) AS total, max(max(CAST(attempts AS INTEGER)), 0) AS attempts
FROM {table} WHERE published_at IS NULL AND state > 0 AND last_error IS NOT NULL
GROUP BY 1, 2, 3 ORDER BY 1 DESC, 4 DESC, 2, 3 LIMIT {limit:int};

-- name: list
SELECT o.id, o.id AS stamp, o.version, coalesce(substr(CAST(o.event_id AS BLOB), 1, 256), CAST(o.event_id AS BLOB)) AS event_id,
       CASE WHEN o.published_at IS NOT NULL THEN 'published' WHEN o.state = 2 THEN 'dead'
            WHEN o.at > strftime('%Y-%m-%d %H:%M:%f', 'now') THEN 'scheduled' WHEN o.state = 1 AND o.last_error IS NOT NULL THEN 'failing'
            WHEN (SELECT h.id <> o.id AND h.last_error IS NOT NULL FROM {table} h WHERE h.held_key = +o.name ORDER BY h.held_key, h.id LIMIT 1)
            THEN 'held' ELSE 'pending' END AS standing,
       coalesce(substr(CAST(o.topic AS BLOB), 1, 256), CAST(o.topic AS BLOB)) AS topic,
       coalesce(CAST(round(unixepoch(o.created_at, 'auto', 'subsec') * 1000) AS INTEGER) * 1000, 0) AS created_at,
       coalesce(substr(CAST(o.message_key AS BLOB), 1, 256), CAST(o.message_key AS BLOB)) AS message_key,
       coalesce(substr(CAST(o.order_key AS BLOB), 1, 256), CAST(o.order_key AS BLOB)) AS order_key,
       coalesce(substr(CAST(o.event_type AS BLOB), 1, 256), CAST(o.event_type AS BLOB)) AS event_type,
       octet_length(o.payload) AS payload_bytes, max(CAST(o.attempts AS INTEGER), 0) AS attempts, substr(CAST(o.last_error AS TEXT), 1, 2000) AS last_error,
       CAST(round(unixepoch(coalesce(o.due_at, iif(o.at > strftime('%Y-%m-%d %H:%M:%f', 'now'), o.at, NULL)), 'subsec') * 1000) AS INTEGER) * 1000 AS due_at,
       CAST(round(unixepoch(o.published_at, 'auto', 'subsec') * 1000) AS INTEGER) * 1000 AS published_at,
       iif(o.last_error IS NULL, 0, (SELECT count(*) FROM {table} h WHERE h.held_key = o.held_key AND h.id > o.id)) AS held,
       o.name AS ordered_by {if expiring}, CAST(o.headers AS BLOB) AS headers{end}
FROM (SELECT *, strftime('%Y-%m-%d %H:%M:%f', o.deliver_at, 'auto') AS at,
             iif(o.deliver_at IS NULL, coalesce(substr(CAST(coalesce(o.order_key, o.message_key) AS BLOB), 1, 256), CAST(coalesce(o.order_key, o.message_key) AS BLOB)), NULL) AS name
      FROM {table} o) o
WHERE {if spellings}o.event_id IN ({each spellings ,}{spellings:key}, CAST({spellings:key} AS TEXT){end}) AND +{end}o.id BETWEEN {first_id:int} AND {last_id:int}
  {if stored_state}AND o.published_at IS NULL AND o.state = {stored_state:int}{end}
  {if topic}AND substr(CAST(o.topic AS BLOB), 1, 256) IS substr({topic:key}, 1, 256){end}
  {if key}AND (o.message_key IS NOT NULL AND substr(CAST(o.message_key AS BLOB), 1, 256) IS substr({key:key}, 1, 256)
               OR o.order_key IS NOT NULL AND substr(CAST(o.order_key AS BLOB), 1, 256) IS substr({key:key}, 1, 256)){end}
  {if event_type}AND CAST(o.event_type AS BLOB) = {event_type:key}{end}
  {if correlation}AND {correlation:text} IN (CAST(o.event_id AS TEXT),
                                             iif(json_valid(CAST(o.headers AS TEXT)), CAST(o.headers AS TEXT) ->> '$."correlation-id"', NULL)){end}
  {if error}AND substr(CAST(o.last_error AS TEXT), 1, 2000) = {error:text}{end}
  {if since}AND strftime('%Y-%m-%d %H:%M:%f', o.created_at, 'auto') >= strftime('%Y-%m-%d %H:%M:%f', {since:int} / 1e6, 'unixepoch'){end}
  {if until}AND strftime('%Y-%m-%d %H:%M:%f', o.created_at, 'auto') < strftime('%Y-%m-%d %H:%M:%f', {until:int} / 1e6, 'unixepoch'){end}
  {if expiring}AND CAST(o.headers AS TEXT) LIKE '%outbox-expires-at%'{end}
  {if states}AND standing IN {states:texts}{end}
{if limit}ORDER BY {if event_ids}+{end}o.id {if newest_first}DESC{end} LIMIT {limit:int}{end};

-- name: event
SELECT coalesce(substr(CAST(o.event_id AS BLOB), 1, 256), CAST(o.event_id AS BLOB)) AS event_id,
       coalesce(substr(CAST(o.topic AS BLOB), 1, 256), CAST(o.topic AS BLOB)) AS topic,
       coalesce(substr(CAST(o.message_key AS BLOB), 1, 256), CAST(o.message_key AS BLOB)) AS message_key,
       coalesce(substr(CAST(o.event_type AS BLOB), 1, 256), CAST(o.event_type AS BLOB)) AS event_type,
       max(CAST(o.replays AS INTEGER), 0) AS replays, octet_length(o.headers) AS headers_bytes, octet_length(o.payload) AS payload_bytes,
       iif(coalesce(octet_length(o.headers), 0) + coalesce(octet_length(o.payload), 0) <= {share:int}, CAST(o.headers AS BLOB), NULL) AS headers,
       iif(coalesce(octet_length(o.headers), 0) + coalesce(octet_length(o.payload), 0) <= {share:int}, CAST(o.payload AS BLOB), NULL) AS payload
FROM {table} o WHERE o.event_id IN ({each spellings ,}{spellings:key}, CAST({spellings:key} AS TEXT){end}) LIMIT 1;

-- name: expired
SELECT o.id, coalesce(CAST(round(unixepoch(o.published_at, 'subsec') * 1000) AS INTEGER) * 1000, 0) AS published_at FROM {table} o
WHERE o.published_at <= strftime('%Y-%m-%d %H:%M:%f', {cutoff:int} / 1e6, 'unixepoch')
  {if from}AND o.published_at >= strftime('%Y-%m-%d %H:%M:%f', {from:int} / 1e6, 'unixepoch'){end}
ORDER BY o.published_at LIMIT {limit:int};

-- name: first_written
SELECT min(id) FROM (SELECT min(+id) AS id FROM {table} INDEXED BY {name}_unpublished WHERE published_at IS NULL
                     UNION ALL
                     SELECT min(+id) FROM {table} INDEXED BY {name}_published WHERE published_at >= strftime('%Y-%m-%d %H:%M:%f', {since:int} / 1e6, 'unixepoch'));

-- name: written
SELECT o.id, coalesce(substr(CAST(o.event_id AS BLOB), 1, 256), CAST(o.event_id AS BLOB)) AS event_id,
       coalesce(substr(CAST(o.topic AS BLOB), 1, 256), CAST(o.topic AS BLOB)) AS topic,
       CAST(round(max(coalesce(unixepoch(o.created_at, 'auto', 'subsec'), 0),
                      coalesce(unixepoch(o.deliver_at, 'auto', 'subsec'), 0)) * 1000) AS INTEGER) * 1000 AS due_at,
       CAST(round(unixepoch(o.published_at, 'auto', 'subsec') * 1000) AS INTEGER) * 1000 AS published_at
FROM {table} o NOT INDEXED
WHERE o.id >= {first_id:int} {if since}AND (o.published_at IS NULL OR o.published_at >= strftime('%Y-%m-%d %H:%M:%f', {since:int} / 1e6, 'unixepoch')){end}
ORDER BY o.id LIMIT {limit:int};
