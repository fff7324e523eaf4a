-- The operator's reads. Times are clamped on their way to microseconds, because `infinity` is a time.

-- name: backlog
-- Rows are grouped by key first, so that each key's head is looked up once.
SELECT topic,
       coalesce(sum(total) FILTER (WHERE kind = 'pending'), 0)::bigint AS pending,
       coalesce(sum((SELECT CASE WHEN h.last_error IS NULL THEN 0 WHEN h.id = g.first_id THEN g.total - 1 ELSE g.total END
                     FROM {table} h WHERE h.held_key BETWEEN g.name AND g.name ORDER BY h.held_key, h.id LIMIT 1))
                FILTER (WHERE kind = 'pending'), 0)::bigint AS held,
       coalesce(sum(total) FILTER (WHERE kind = 'scheduled'), 0)::bigint AS scheduled,
       coalesce(sum(total) FILTER (WHERE kind = 'dead'), 0)::bigint AS dead,
       (least(greatest(date_part('epoch', statement_timestamp())
                       - date_part('epoch', min(since) FILTER (WHERE kind = 'pending')), 0), 2.5e11) * 1e6)::bigint AS oldest
FROM (SELECT left(topic, 256) AS topic,
             CASE WHEN state = 2 THEN 'dead' WHEN deliver_at > statement_timestamp() THEN 'scheduled' ELSE 'pending' END AS kind,
             CASE WHEN deliver_at IS NULL AND (SELECT 1 FROM {table} WHERE held_key IS NOT NULL ORDER BY held_key LIMIT 1) = 1
                  THEN left(coalesce(order_key, message_key), 256) END AS name,
             count(*) AS total, min(id) AS first_id, min(coalesce(replayed_at, greatest(deliver_at, created_at))) AS since
      FROM {table} WHERE published_at IS NULL GROUP BY 1, 2, 3) g
GROUP BY topic;

-- name: failures
SELECT (state = 2)::int AS is_dead, left(topic, 256) AS topic, left(last_error, 2000) AS error, count(*) AS total, max(attempts) AS attempts
FROM {table} WHERE published_at IS NULL AND state > 0 AND last_error IS NOT NULL
GROUP BY 1, 2, 3 ORDER BY 1 DESC, 4 DESC, 2, 3 LIMIT {limit:int};

-- name: list
SELECT o.id, uuid_hash_extended(o.event_id, o.id) AS stamp, o.version, o.event_id, s.standing, left(o.topic, 256) AS topic,
       (least(greatest(date_part('epoch', o.created_at), 0), 2.5e11) * 1e6)::bigint AS created_at,
       left(o.message_key, 256) AS message_key, left(o.order_key, 256) AS order_key, left(o.event_type, 256) AS event_type,
       octet_length(o.payload) AS payload_bytes, o.attempts, left(o.last_error, 2000) AS last_error,
       (float8smaller(float8larger(date_part('epoch', s.due_at), 0), 2.5e11) * 1e6)::bigint AS due_at,
       (float8smaller(float8larger(date_part('epoch', o.published_at), 0), 2.5e11) * 1e6)::bigint AS published_at,
       CASE WHEN o.last_error IS NULL OR o.held_key IS NULL THEN 0
            ELSE (SELECT count(*) FROM {table} h WHERE h.held_key = o.held_key AND h.id + 0 > o.id) END AS held,
       k.name AS ordered_by {if expiring}, o.headers::text AS headers{end}
FROM (SELECT id, event_id, version, state, topic, message_key, order_key, event_type, payload, attempts, last_error,
             created_at, deliver_at, published_at, held_key, due_at, headers FROM {table}
      {if published}UNION ALL
      SELECT id, event_id, version, state, topic, message_key, order_key, event_type, payload, attempts, last_error,
             created_at, deliver_at, published_at, held_key, due_at, headers FROM {table_archive}{end}) o,
     LATERAL (SELECT CASE WHEN o.deliver_at IS NULL THEN left(coalesce(o.order_key, o.message_key), 256) END AS name) k,
     LATERAL (SELECT CASE WHEN o.published_at IS NOT NULL THEN 'published' WHEN o.state = 2 THEN 'dead'
                          WHEN o.deliver_at > statement_timestamp() THEN 'scheduled'
                          WHEN o.state = 1 AND o.last_error IS NOT NULL THEN 'failing'
                          WHEN (SELECT h.id <> o.id AND h.last_error IS NOT NULL FROM {table} h
                                WHERE h.held_key BETWEEN k.name AND k.name ORDER BY h.held_key, h.id LIMIT 1) THEN 'held'
                          ELSE 'pending' END AS standing,
                     coalesce(o.due_at, CASE WHEN o.deliver_at > statement_timestamp() THEN o.deliver_at END) AS due_at) s
WHERE {if event_ids}o.event_id = ANY({event_ids:texts}::uuid[]) AND o.id + 0{else}o.id{end} BETWEEN {first_id:int} AND {last_id:int}
  {if stored_state}AND o.published_at IS NULL AND o.state BETWEEN {stored_state:int} AND {stored_state:int}{end}
  {if topic}AND left(o.topic, 256) = left({topic:text}, 256){end}
  {if key}AND left({key:text}, 256) IN (left(o.message_key, 256), left(o.order_key, 256)){end}
  {if event_type}AND o.event_type = {event_type:text}{end}
  {if correlation}AND {correlation:text} IN (o.event_id::text, o.headers ->> 'correlation-id'){end}
  {if error}AND left(o.last_error, 2000) = {error:text}{end}
  {if since}AND o.created_at >= timestamptz 'epoch' + {since:int} * interval '1 microsecond'{end}
  {if until}AND o.created_at < timestamptz 'epoch' + {until:int} * interval '1 microsecond'{end}
  {if expiring}AND o.headers::text ILIKE '%outbox-expires-at%'{end}
  {if states}AND s.standing = ANY({states:texts}){end}
-- The ORDER BY chooses the index to walk.
{if limit}ORDER BY {if stored_state}o.state {if newest_first}DESC{end},{end} o.id {if event_ids}+ 0{end} {if newest_first}DESC{end}
LIMIT {limit:int}{end};

-- name: event
-- `fresh` says why the headers are read in this way.
SELECT o.event_id, left(o.topic, 256) AS topic, left(o.message_key, 256) AS message_key, left(o.event_type, 256) AS event_type,
       o.replays, s.headers_bytes, s.payload_bytes,
       CASE WHEN coalesce(s.headers_bytes, 0) <= {share:int} - coalesce(s.payload_bytes, 0) THEN h.json END AS headers,
       CASE WHEN coalesce(s.headers_bytes, 0) <= {share:int} - coalesce(s.payload_bytes, 0) THEN o.payload END AS payload
FROM (SELECT event_id, topic, message_key, event_type, replays, headers, payload FROM {table}
      UNION ALL SELECT event_id, topic, message_key, event_type, replays, headers, payload FROM {table_archive}) o,
     LATERAL (SELECT CASE WHEN o.headers IS NULL OR pg_column_size(o.headers) > 131072 THEN NULL
                          WHEN NOT o.headers @? 'strict $.* ? (@.type() != "string")' OR jsonb_typeof(o.headers) IN ('string', 'null')
                          THEN o.headers::text ELSE '0' END AS json) h,
     LATERAL (SELECT CASE WHEN pg_column_size(o.headers) > 131072 THEN 1 << 30 ELSE octet_length(h.json) END AS headers_bytes,
                     octet_length(o.payload) AS payload_bytes) s
WHERE o.event_id = {uuid:text}::uuid LIMIT 1;

-- name: expired
SELECT o.id, (greatest(date_part('epoch', o.published_at), 0) * 1e6)::bigint AS published_at FROM {table} o
WHERE o.published_at <= timestamptz 'epoch' + {cutoff:int} * interval '1 microsecond'
  {if from}AND o.published_at >= timestamptz 'epoch' + {from:int} * interval '1 microsecond'{end}
ORDER BY o.published_at LIMIT {limit:int};

-- name: first_written
-- `+ 0` keeps it from walking the primary key through the older rows. The archive's partitions do that for it.
SELECT least((SELECT min(id + 0) FROM {table} WHERE published_at IS NULL),
             (SELECT min(id + 0) FROM {table} WHERE published_at >= timestamptz 'epoch' + {since:int} * interval '1 microsecond'),
             (SELECT min(id) FROM {table_archive} WHERE published_at >= timestamptz 'epoch' + {since:int} * interval '1 microsecond'));

-- name: written
-- After a restore, a live row can have the id of an archived one. WITH TIES keeps the two in one page.
SELECT o.id, o.event_id, left(o.topic, 256) AS topic,
       (least(greatest(date_part('epoch', greatest(o.created_at, o.deliver_at)), 0), 2.5e11) * 1e6)::bigint AS due_at,
       (float8smaller(float8larger(date_part('epoch', o.published_at), 0), 2.5e11) * 1e6)::bigint AS published_at
FROM (SELECT id, event_id, topic, created_at, deliver_at, published_at FROM {table}
      UNION ALL SELECT id, event_id, topic, created_at, deliver_at, published_at FROM {table_archive}) o
WHERE o.id >= {first_id:int} {if since}AND (o.published_at < timestamptz 'epoch' + {since:int} * interval '1 microsecond') IS NOT TRUE{end}
ORDER BY o.id FETCH FIRST {limit:int} ROWS WITH TIES;
