-- The relay's statements for one consumer's rows. `../read.sql` and `../write.sql` explain their shapes. These
-- are plainer, because only the intake writes the rows, and none is delayed.

-- name: fresh
SELECT o.id, o.stamp, o.version, o.shard, o.order_key, o.attempts, (date_part('epoch', statement_timestamp() - o.created_at) * 1e6)::bigint AS age,
       CASE WHEN (SELECT 1 FROM {table_received} WHERE consumer = {consumer:text} AND held_key IS NOT NULL ORDER BY held_key LIMIT 1) IS NULL THEN 'ready'
            ELSE coalesce((SELECT 'held' FROM {table_received} WHERE consumer = {consumer:text} AND held_key BETWEEN o.order_key AND o.order_key
                           ORDER BY held_key, id LIMIT 1), 'ready') END AS readiness,
       o.event_id, o.topic, o.message_key, o.event_type, o.fault, octet_length(o.headers) AS headers_bytes, octet_length(o.payload) AS payload_bytes,
       CASE WHEN coalesce(octet_length(o.headers), 0) + coalesce(octet_length(o.payload), 0) <= {share:int} THEN o.headers END AS headers,
       CASE WHEN coalesce(octet_length(o.headers), 0) + coalesce(octet_length(o.payload), 0) <= {share:int} THEN o.payload END AS payload, o.unfinished_runs
FROM {table_received} o
WHERE o.consumer = {consumer:text} AND o.state BETWEEN 0 AND 0
  {if floor}AND o.id > (SELECT CASE WHEN concat(date_part('epoch', pg_postmaster_start_time())::numeric, ' ',
                                                date_part('epoch', pg_stat_get_bgwriter_stat_reset_time())::numeric, ' ',
                                                pg_relation_filenode({sequence:int}::oid)) = {era:text}
                                    THEN {floor:int} ELSE 0 END::bigint){end}
  {if skip}AND coalesce(o.stamp <> ALL({skip:ints}), true){end}
  {if rising}AND NOT EXISTS (SELECT FROM pg_sequence WHERE seqrelid = {rising:int}::oid AND (seqcache > 1 OR seqincrement < 0 OR seqcycle)){end}
  {if shards}AND (o.shard = ANY({shards:ints})) IS TRUE{end}
ORDER BY o.state, o.id LIMIT {limit:int};

-- name: any_fresh
SELECT 1 FROM {table_received} o
WHERE o.consumer = {consumer:text} AND o.state BETWEEN 0 AND 0
  {if floor}AND o.id > (SELECT CASE WHEN concat(date_part('epoch', pg_postmaster_start_time())::numeric, ' ',
                                                date_part('epoch', pg_stat_get_bgwriter_stat_reset_time())::numeric, ' ',
                                                pg_relation_filenode({sequence:int}::oid)) = {era:text}
                                    THEN {floor:int} ELSE 0 END::bigint){end}
  {if skip}AND coalesce(o.stamp <> ALL({skip:ints}), true){end}
  {if shards}AND (o.shard = ANY({shards:ints})) IS TRUE{end}
ORDER BY o.state, o.id LIMIT 1;

-- name: rows_by_id
SELECT o.id, o.stamp, o.version, o.shard, o.held_key AS order_key, o.attempts, (date_part('epoch', statement_timestamp() - o.created_at) * 1e6)::bigint AS age,
       CASE WHEN o.state <> 1 AND o.held_key IS NULL THEN 'gone'
            WHEN o.state = 2 OR o.due_at > statement_timestamp() THEN 'later' ELSE 'ready' END AS readiness,
       o.event_id, o.topic, o.message_key, o.event_type, o.fault, octet_length(o.headers) AS headers_bytes, octet_length(o.payload) AS payload_bytes,
       CASE WHEN coalesce(octet_length(o.headers), 0) + coalesce(octet_length(o.payload), 0) <= {share:int} THEN o.headers END AS headers,
       CASE WHEN coalesce(octet_length(o.headers), 0) + coalesce(octet_length(o.payload), 0) <= {share:int} THEN o.payload END AS payload, o.unfinished_runs
FROM {table_received} o WHERE o.id = ANY((SELECT {id:ints})::bigint[]) AND (o.consumer = {consumer:text}) IS TRUE;

-- name: due_topics
WITH RECURSIVE t(name) AS (
    SELECT (SELECT due_topic FROM {table_received} WHERE consumer = {consumer:text} AND due_at IS NOT NULL ORDER BY due_topic LIMIT 1)
    UNION ALL
    SELECT (SELECT due_topic FROM {table_received} WHERE consumer = {consumer:text} AND due_at IS NOT NULL AND due_topic > t.name ORDER BY due_topic LIMIT 1)
    FROM t WHERE t.name IS NOT NULL)
SELECT name FROM t
WHERE (SELECT due_at FROM {table_received} WHERE consumer = {consumer:text} AND due_at IS NOT NULL AND due_topic = t.name
       ORDER BY due_at LIMIT 1) <= statement_timestamp();

-- name: due_heads
SELECT o.id, o.held_key, false AS is_delayed FROM {table_received} o
WHERE o.consumer = {consumer:text} AND o.due_topic = ANY({topics:keys}) AND o.due_at <= statement_timestamp()
  {if skip}AND coalesce(o.stamp <> ALL({skip:ints}), true){end}
  {if shards}AND (o.shard = ANY({shards:ints})) IS TRUE{end}
  AND (o.held_key IS NULL OR o.id = (SELECT id FROM {table_received} WHERE consumer = {consumer:text} AND held_key BETWEEN o.held_key AND o.held_key
                                     ORDER BY held_key, id LIMIT 1))
ORDER BY o.due_topic, o.due_at LIMIT {limit:int};

-- name: held_ids
SELECT h.id FROM unnest({key:keys}) k(name),
     LATERAL (SELECT id FROM {table_received} WHERE consumer = {consumer:text} AND held_key BETWEEN k.name AND k.name ORDER BY held_key, id LIMIT {limit:int}) h;

-- name: heads
WITH RECURSIVE head AS (
    (SELECT id, held_key, shard, state, due_at FROM {table_received}
     WHERE consumer = {consumer:text} AND held_key {if after}> {after:key}{else}IS NOT NULL{end} ORDER BY held_key, id LIMIT 1)
    UNION ALL
    SELECT next.* FROM head, LATERAL (SELECT id, held_key, shard, state, due_at FROM {table_received}
                                      WHERE consumer = {consumer:text} AND held_key > head.held_key ORDER BY held_key, id LIMIT 1) next)
SELECT id, held_key, shard, state = 1 AS is_parked, due_at IS NOT NULL AS is_timed FROM head LIMIT {limit:int};

-- name: any_fresh_to_send
SELECT 1 FROM {table_received} WHERE consumer = {consumer:text} AND state BETWEEN 0 AND 0 ORDER BY state, id LIMIT 1;

-- name: any_keyless_to_send
SELECT 1 FROM {table_received} WHERE consumer = {consumer:text} AND due_at IS NOT NULL AND (held_key IS NULL) IS TRUE ORDER BY due_topic, due_at LIMIT 1;

-- name: leases
-- One that has expired with shards was abandoned, and has nothing `remaining`.
SELECT id AS relay, shards,
       CASE WHEN expires_at > statement_timestamp() THEN (date_part('epoch', expires_at - statement_timestamp()) * 1e6)::bigint END AS remaining,
       NULL::text AS paused, NULL::int AS version, NULL::int AS usable_from, role
FROM {table_consumer_relays} WHERE consumer = {consumer:text} AND (expires_at > statement_timestamp() OR shards <> 0)
UNION ALL SELECT NULL, NULL, NULL, topic, NULL, NULL, NULL FROM {table_consumer_pauses} WHERE consumer = {consumer:text}
UNION ALL SELECT NULL, NULL, NULL, NULL, version, usable_from, NULL FROM {table_schema};

-- name: sequence_state
SELECT coalesce(CASE WHEN has_sequence_privilege(s, 'SELECT,USAGE') THEN pg_sequence_last_value(s) END, 0) AS last_value,
       s::oid::bigint AS sequence,
       concat(date_part('epoch', pg_postmaster_start_time())::numeric, ' ',
              date_part('epoch', pg_stat_get_bgwriter_stat_reset_time())::numeric, ' ', pg_relation_filenode(s)) AS era
FROM CAST(pg_get_serial_sequence('{table_received}', 'id') AS regclass) s WHERE s IS NOT NULL;

-- name: delete_published
SET LOCAL lock_timeout = 25;
WITH c AS (SELECT {id:ints} AS ids, {stamp:ints} AS stamps, {version:ints} AS versions)
DELETE FROM {table_received} o
WHERE o.id = ANY((SELECT ids FROM c)::bigint[])
  AND (o.stamp = (SELECT stamps FROM c)[width_bucket(o.id, (SELECT ids FROM c))]
       AND o.version = (SELECT versions FROM c)[width_bucket(o.id, (SELECT ids FROM c))]) IS TRUE;

-- name: record_failures
SET LOCAL lock_timeout = 25;
WITH c AS (SELECT {id:ints} AS ids, {stamp:ints} AS stamps, {version:ints} AS versions, {after:ints} AS afters,
                  {counted:ints} AS counted, {holds:ints} AS holds, ARRAY[{each error ,}'{error:hex}'{end}] AS errors)
UPDATE {table_received} o SET (state, held_key, due_topic, due_at, attempts, unfinished_runs, last_error, version) = (
    SELECT CASE WHEN afters[n] < 0 THEN 2 ELSE 1 END, CASE WHEN holds[n] = 1 THEN o.order_key END,
           CASE WHEN afters[n] > 0 THEN E'\x01' ELSE o.topic END,
           CASE WHEN afters[n] >= 0 THEN statement_timestamp() + afters[n] * interval '1 microsecond' END,
           o.attempts + counted[n], (counted[n] = 1 AND o.unfinished_runs > 1)::int,
           CASE WHEN getdatabaseencoding() = 'UTF8' AND position(decode('00', 'hex') IN error) = 0
                THEN convert_from(error, 'UTF8') ELSE encode(error, 'escape') END,
           o.version + 1
    FROM c, width_bucket(o.id, ids) n, decode(errors[n], 'hex') error)
WHERE o.id = ANY((SELECT ids FROM c)::bigint[])
  AND (o.stamp = (SELECT stamps FROM c)[width_bucket(o.id, (SELECT ids FROM c))]
       AND o.version = (SELECT versions FROM c)[width_bucket(o.id, (SELECT ids FROM c))]) IS TRUE;

-- name: park
SET LOCAL lock_timeout = 25;
WITH c AS (SELECT {id:ints} AS ids, {stamp:ints} AS stamps, {version:ints} AS versions, {due:ints} AS due)
UPDATE {table_received} o
SET state = 1, held_key = o.order_key, due_topic = o.topic,
    due_at = CASE WHEN (SELECT due FROM c)[width_bucket(o.id, (SELECT ids FROM c))] = 1 THEN statement_timestamp() END
WHERE o.id = ANY((SELECT ids FROM c)::bigint[])
  AND (o.stamp = (SELECT stamps FROM c)[width_bucket(o.id, (SELECT ids FROM c))]
       AND o.version = (SELECT versions FROM c)[width_bucket(o.id, (SELECT ids FROM c))] AND o.state = 0) IS TRUE;

-- name: take_from_shelf
UPDATE {table_received} SET due_topic = topic
WHERE id = ANY(ARRAY(SELECT id FROM {table_received} WHERE consumer = {consumer:text} AND due_topic = {shelf:key} AND due_at <= statement_timestamp()
                     ORDER BY due_at LIMIT {limit:int} FOR NO KEY UPDATE SKIP LOCKED));

-- name: unblock
UPDATE {table_received} SET due_at = statement_timestamp()
WHERE id = ANY(ARRAY(SELECT id FROM {table_received} WHERE id = ANY((SELECT {id:ints})::bigint[]) AND (state = 1 AND due_at IS NULL) IS TRUE
                     FOR NO KEY UPDATE SKIP LOCKED));

-- name: end_waits
UPDATE {table_received} SET due_at = statement_timestamp()
WHERE id = ANY(ARRAY(SELECT id FROM {table_received} WHERE consumer = {consumer:text} AND due_at > statement_timestamp() FOR NO KEY UPDATE SKIP LOCKED));

-- name: claim
INSERT INTO {table_consumer_relays} (consumer, id, role, shards, expires_at)
VALUES ({consumer:text}, {relay:text}, {role:text}, {shards:int}, statement_timestamp() + {ttl:int} * interval '1 microsecond')
ON CONFLICT (consumer, id) DO UPDATE SET role = excluded.role, shards = excluded.shards, expires_at = excluded.expires_at;

-- name: forget_old_relays
DELETE FROM {table_consumer_relays} WHERE consumer = {consumer:text} AND expires_at < statement_timestamp() - interval '1 hour';
