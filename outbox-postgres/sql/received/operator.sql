-- The operator's statements for one consumer's rows. `../inspect.sql` and `../schema.sql` explain their shapes.

-- name: backlog
SELECT topic, coalesce(sum(total) FILTER (WHERE NOT dead), 0)::bigint AS pending,
       coalesce(sum((SELECT CASE WHEN h.last_error IS NULL THEN 0 WHEN h.id = g.first_id THEN g.total - 1 ELSE g.total END
                     FROM {table_received} h WHERE h.consumer = {consumer:text} AND h.held_key BETWEEN g.name AND g.name
                     ORDER BY h.held_key, h.id LIMIT 1)) FILTER (WHERE NOT dead), 0)::bigint AS held,
       coalesce(sum(total) FILTER (WHERE early), 0)::bigint AS early, 0 AS scheduled, coalesce(sum(total) FILTER (WHERE dead), 0)::bigint AS dead,
       coalesce(date_part('epoch', statement_timestamp() - min(since) FILTER (WHERE NOT dead)) * 1e6, 0)::bigint AS oldest
FROM (SELECT topic, state = 2 AS dead, state = 3 AS early,
             CASE WHEN (SELECT 1 FROM {table_received} WHERE consumer = {consumer:text} AND held_key IS NOT NULL ORDER BY held_key LIMIT 1) = 1
                       AND state < 3 THEN order_key END AS name,
             count(*) AS total, min(id) AS first_id, min(created_at) AS since
      FROM {table_received} WHERE consumer = {consumer:text} AND state < 4 GROUP BY 1, 2, 3, 4) g
GROUP BY topic;

-- name: failures
SELECT (state = 2)::int AS is_dead, topic AS topic, last_error AS error, count(*) AS total, max(attempts) AS attempts
FROM {table_received} WHERE consumer = {consumer:text} AND state > 0 AND last_error IS NOT NULL
GROUP BY 1, 2, 3 ORDER BY 1 DESC, 4 DESC, 2, 3 LIMIT {limit:int};

-- name: list
SELECT o.id, o.stamp, o.version, o.event_id, s.standing, o.topic, (date_part('epoch', o.created_at) * 1e6)::bigint AS created_at,
       o.message_key, nullif(o.order_key, o.message_key) AS order_key, o.event_type, octet_length(o.payload) AS payload_bytes,
       o.attempts, o.last_error, (date_part('epoch', o.due_at) * 1e6)::bigint AS due_at, NULL::bigint AS published_at,
       CASE WHEN o.last_error IS NULL OR o.held_key IS NULL THEN 0
            ELSE (SELECT count(*) FROM {table_received} h WHERE h.consumer = {consumer:text} AND h.held_key = o.held_key AND h.id + 0 > o.id) END AS held,
       o.order_key AS ordered_by
FROM {table_received} o,
     LATERAL (SELECT CASE WHEN o.state = 2 THEN 'dead' WHEN o.state = 3 THEN 'early' WHEN o.state = 4 THEN 'skipped' WHEN o.state = 1 AND o.last_error IS NOT NULL THEN 'failing'
                          WHEN (SELECT h.id <> o.id AND h.last_error IS NOT NULL FROM {table_received} h
                                WHERE h.consumer = {consumer:text} AND h.held_key BETWEEN o.order_key AND o.order_key
                                ORDER BY h.held_key, h.id LIMIT 1) THEN 'held'
                          ELSE 'pending' END AS standing) s
WHERE {if event_names}o.event_id = ANY({event_names:texts}) AND (o.consumer = {consumer:text}) IS TRUE AND o.id + 0
      {else}o.consumer = {consumer:text} AND o.state BETWEEN {stored_state:int} AND {stored_state:int} AND o.id{end} BETWEEN {first_id:int} AND {last_id:int}
  {if topic}AND o.topic = {topic:text}{end}
  {if key}AND {key:text} IN (o.message_key, o.order_key){end}
  {if event_type}AND o.event_type = {event_type:text}{end}
  {if correlation}AND (o.event_id = {correlation:text} OR position(decode('{correlation_header:hex}', 'hex') IN o.headers) > 0){end}
  {if error}AND o.last_error = {error:text}{end}
  {if since}AND o.created_at >= timestamptz 'epoch' + {since:int} * interval '1 microsecond'{end}
  {if until}AND o.created_at < timestamptz 'epoch' + {until:int} * interval '1 microsecond'{end}
  {if states}AND s.standing = ANY({states:texts}){end}
{if limit}ORDER BY {if event_names}o.id + 0{else}o.state {if newest_first}DESC{end}, o.id{end} {if newest_first}DESC{end} LIMIT {limit:int}{end};

-- name: event
-- An operator sees what there is of an unreadable message too.
SELECT o.event_id, o.topic, o.message_key, o.event_type, NULL AS fault, octet_length(o.headers) AS headers_bytes, octet_length(o.payload) AS payload_bytes,
       CASE WHEN coalesce(octet_length(o.headers), 0) + coalesce(octet_length(o.payload), 0) <= {share:int} THEN o.headers END AS headers,
       CASE WHEN coalesce(octet_length(o.headers), 0) + coalesce(octet_length(o.payload), 0) <= {share:int} THEN o.payload END AS payload
FROM {table_received} o WHERE o.event_id = {event_id:text} AND (o.consumer = {consumer:text}) IS TRUE;

-- name: retry
UPDATE {table_received}
SET state = 1, held_key = order_key, due_topic = topic, due_at = CASE WHEN order_key IS NULL THEN statement_timestamp() END,
    attempts = 0, unfinished_runs = 0, last_error = NULL, version = version + 1
WHERE id = ANY((SELECT {id:ints})::bigint[]) AND (stamp = ANY({stamp:ints}) AND state > 0) IS TRUE;

-- name: discard
WITH c AS (SELECT {id:ints} AS ids, {version:ints} AS versions)
DELETE FROM {table_received} o
WHERE o.id = ANY((SELECT ids FROM c)::bigint[])
  AND (o.stamp = ANY({stamp:ints})
       AND (o.version = (SELECT versions FROM c)[width_bucket(o.id, (SELECT ids FROM c))] OR o.last_error IS NOT NULL)) IS TRUE;

-- name: audited
-- A discard's markers stop the copies that may still come. An event that had a marker was applied, and is not noted.
WITH changed AS ({change:sql} RETURNING {if discards}consumer, event_id{else}1{end}){if discards},
marked AS (INSERT INTO {table_inbox} (consumer, event_id, applied_at) SELECT *, statement_timestamp() FROM changed
           ON CONFLICT DO NOTHING RETURNING consumer, event_id),
noted AS (INSERT INTO {table_discards} (consumer, event_id, discarded_at) SELECT *, statement_timestamp() FROM marked
          ON CONFLICT (consumer, event_id) DO UPDATE SET discarded_at = excluded.discarded_at){end}
{record:sql};

-- name: amend
UPDATE {table_received} SET bytes = bytes - coalesce(octet_length(payload), 0) + {bytes:int}, payload = decode('{payload:hex}', 'hex'), version = version + 1
WHERE id = {id:int} AND version = {version:int};

-- name: pass_time
UPDATE {table_received} SET due_at = due_at - {time:int} * interval '1 microsecond' WHERE consumer = {consumer:text} AND due_at IS NOT NULL;

-- name: add_name
INSERT INTO {table_consumers} (consumer, stored_as, named_at) VALUES ({called:text}, {stored_as:text}, {named_at:int}) ON CONFLICT (consumer) DO NOTHING;

-- name: forget
DELETE FROM {relation:sql} WHERE ctid = ANY(ARRAY(SELECT ctid FROM {relation:sql} WHERE consumer = {consumer:text} LIMIT {limit:int}));

-- name: gaps
SELECT id, stream, event_id, detail, (date_part('epoch', found_at) * 1e6)::bigint AS found_at
FROM {table_gaps} g WHERE consumer = {consumer:text} ORDER BY g.found_at, id LIMIT {limit:int};

-- name: pause
INSERT INTO {table_consumer_pauses} (consumer, topic) VALUES ({consumer:text}, {topic:key}) ON CONFLICT DO NOTHING;

-- name: resume
DELETE FROM {table_consumer_pauses} WHERE consumer = {consumer:text} AND topic = {topic:key};

-- name: refusals
SELECT format('row-level security hides rows of %1$s from the role %2$I; run CREATE POLICY txoutbox ON %1$s TO %2$I USING (true), and exempt the role from any restrictive policy',
              needed.relation, current_user)
FROM (SELECT to_regclass(name) AS relation, command
      FROM unnest(ARRAY['{table_received}', '{table_streams}', '{table_consumer_relays}']) name, unnest(ARRAY['r', 'w', 'd']) command
      UNION ALL SELECT to_regclass(name), 'r' FROM unnest(ARRAY['{table_inbox}', '{table_schema}', '{table_consumer_pauses}']) name) needed
WHERE row_security_active(needed.relation) AND (
    SELECT bool_or(polpermissive AND passes) AND bool_and(polpermissive OR passes)
    FROM pg_policy, LATERAL (SELECT coalesce(pg_get_expr(polqual, polrelid) = 'true', NOT polpermissive) AS passes) p
    WHERE polrelid = needed.relation AND polcmd::text IN ('*', needed.command)
      AND EXISTS (SELECT FROM unnest(polroles) r WHERE CASE WHEN r = 0 THEN true ELSE pg_has_role(r, 'USAGE') END)) IS NOT TRUE
LIMIT 1;

-- name: check_indexes
SELECT string_agg('{name}' || suffix, ', ') || ' missing or invalid; create it as `outbox migrate --print` shows'
FROM unnest(ARRAY['_received_state', '_received_held', '_received_due', '_received_early']) suffix
WHERE NOT EXISTS (SELECT FROM pg_index JOIN pg_class c ON c.oid = indexrelid
                  WHERE indrelid = '{table_received}'::regclass AND indisvalid AND relname = '{name}' || suffix)
HAVING count(*) > 0;

-- name: check_durability
SELECT oid::regclass || ' is UNLOGGED, so a crash empties it; run ALTER TABLE ' || oid::regclass || ' SET LOGGED'
FROM pg_class WHERE oid IN ('{table_received}'::regclass, '{table_inbox}'::regclass) AND relpersistence <> 'p';

-- name: check_scan_floor
SELECT 'polling will slow down under an old snapshot; run GRANT SELECT ON SEQUENCE ' || s || ' TO ' || current_user
FROM pg_get_serial_sequence('{table_received}', 'id') s WHERE NOT has_sequence_privilege(s, 'SELECT');
