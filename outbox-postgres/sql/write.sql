-- The relay's and the operator's writes.
--
-- Given a join to the list of rows, and a table that it takes for empty, the planner compares every listed
-- row with every unpublished one. So these leave it one plan. The list `c` is one row of arrays, in id order.
-- `width_bucket(id, ids)` is a binary search: it gives the position of `id` in `ids`, at which the other arrays have
-- that row's values. `read.sql` explains `IS TRUE`.
--
-- A settle gives up on a locked row after 25 ms, which is time for a statement that is just committing.

-- name: mark_published
SET LOCAL lock_timeout = 25;
WITH c AS (SELECT {id:ints} AS ids, {stamp:ints} AS stamps, {version:ints} AS versions)
UPDATE {table} o SET published_at = statement_timestamp(), state = 0, held_key = NULL, due_topic = NULL, due_at = NULL
WHERE o.id = ANY((SELECT ids FROM c)::bigint[])
  AND (uuid_hash_extended(o.event_id, o.id) = (SELECT stamps FROM c)[width_bucket(o.id, (SELECT ids FROM c))]
       AND o.version = (SELECT versions FROM c)[width_bucket(o.id, (SELECT ids FROM c))] AND o.published_at IS NULL) IS TRUE;

-- name: delete_published
SET LOCAL lock_timeout = 25;
WITH c AS (SELECT {id:ints} AS ids, {stamp:ints} AS stamps, {version:ints} AS versions)
DELETE FROM {table} o
WHERE o.id = ANY((SELECT ids FROM c)::bigint[])
  AND (uuid_hash_extended(o.event_id, o.id) = (SELECT stamps FROM c)[width_bucket(o.id, (SELECT ids FROM c))]
       AND o.version = (SELECT versions FROM c)[width_bucket(o.id, (SELECT ids FROM c))] AND o.published_at IS NULL) IS TRUE;

-- name: archive_published
SET LOCAL lock_timeout = 25;
WITH c AS (SELECT {id:ints} AS ids, {stamp:ints} AS stamps, {version:ints} AS versions),
moved AS (
    DELETE FROM {table} o
    WHERE o.id = ANY((SELECT ids FROM c)::bigint[])
      AND (uuid_hash_extended(o.event_id, o.id) = (SELECT stamps FROM c)[width_bucket(o.id, (SELECT ids FROM c))]
           AND o.version = (SELECT versions FROM c)[width_bucket(o.id, (SELECT ids FROM c))] AND o.published_at IS NULL) IS TRUE
    RETURNING o.*)
INSERT INTO {table_archive} (id, event_id, topic, message_key, order_key, event_type, headers, payload, deliver_at,
                             created_at, attempts, last_error, version, replays, replayed_at, state, published_at)
SELECT id, event_id, topic, message_key, order_key, event_type, headers, payload, deliver_at,
       created_at, attempts, last_error, version, replays, replayed_at, 0, statement_timestamp() FROM moved;

-- name: extend_archive
SELECT {table_extend_archive}();

-- name: record_failures
-- The errors travel as hex, because the database's encoding may lack their characters.
SET LOCAL lock_timeout = 25;
WITH c AS (SELECT {id:ints} AS ids, {stamp:ints} AS stamps, {version:ints} AS versions, {after:ints} AS afters,
                  {counted:ints} AS counted, {holds:ints} AS holds, ARRAY[{each error ,}'{error:hex}'{end}] AS errors)
UPDATE {table} o SET (state, held_key, due_topic, due_at, attempts, last_error, version) = (
    SELECT CASE WHEN afters[n] < 0 THEN 2 ELSE 1 END,
           CASE WHEN holds[n] = 1 AND o.deliver_at IS NULL THEN left(coalesce(o.order_key, o.message_key), 256) END,
           CASE WHEN afters[n] > 0 THEN E'\x01' ELSE left(o.topic, 256) END,
           CASE WHEN afters[n] >= 0 THEN statement_timestamp() + afters[n] * interval '1 microsecond' END,
           o.attempts + counted[n],
           CASE WHEN getdatabaseencoding() = 'UTF8' AND position(decode('00', 'hex') IN error) = 0
                THEN convert_from(error, 'UTF8') ELSE encode(error, 'escape') END,
           o.version + 1
    FROM c, width_bucket(o.id, ids) n, decode(errors[n], 'hex') error)
WHERE o.id = ANY((SELECT ids FROM c)::bigint[])
  AND (uuid_hash_extended(o.event_id, o.id) = (SELECT stamps FROM c)[width_bucket(o.id, (SELECT ids FROM c))]
       AND o.version = (SELECT versions FROM c)[width_bucket(o.id, (SELECT ids FROM c))] AND o.published_at IS NULL) IS TRUE;

-- name: park
SET LOCAL lock_timeout = 25;
WITH c AS (SELECT {id:ints} AS ids, {stamp:ints} AS stamps, {version:ints} AS versions, {due:ints} AS due)
UPDATE {table} o
SET state = 1, held_key = CASE WHEN o.deliver_at IS NULL THEN left(coalesce(o.order_key, o.message_key), 256) END,
    due_topic = CASE WHEN o.deliver_at > statement_timestamp() THEN '' ELSE left(o.topic, 256) END,
    due_at = CASE WHEN (SELECT due FROM c)[width_bucket(o.id, (SELECT ids FROM c))] = 1 THEN greatest(o.deliver_at, statement_timestamp()) END
WHERE o.id = ANY((SELECT ids FROM c)::bigint[])
  AND (uuid_hash_extended(o.event_id, o.id) = (SELECT stamps FROM c)[width_bucket(o.id, (SELECT ids FROM c))]
       AND o.version = (SELECT versions FROM c)[width_bucket(o.id, (SELECT ids FROM c))]
       AND o.state = 0 AND o.published_at IS NULL) IS TRUE;

-- name: take_from_shelf
UPDATE {table} SET due_topic = CASE WHEN topic > E'\x01' THEN left(topic, 256) ELSE '?' END
WHERE id = ANY(ARRAY(SELECT id FROM {table} WHERE due_topic = {shelf:key} AND due_at <= statement_timestamp()
                     ORDER BY due_at LIMIT {limit:int} FOR NO KEY UPDATE SKIP LOCKED));

-- name: unblock
UPDATE {table} SET due_at = statement_timestamp()
WHERE id = ANY(ARRAY(SELECT id FROM {table} WHERE id = ANY((SELECT {id:ints})::bigint[]) AND (state = 1 AND due_at IS NULL) IS TRUE
                     FOR NO KEY UPDATE SKIP LOCKED));

-- name: end_waits
-- Makes every parked row due that waits for a time, except those that a writer has scheduled.
UPDATE {table} SET due_at = statement_timestamp()
WHERE id = ANY(ARRAY(SELECT id FROM {table} WHERE due_topic > '' AND due_at > statement_timestamp() FOR NO KEY UPDATE SKIP LOCKED));

-- name: claim
INSERT INTO {table_relays} (id, shards, expires_at)
VALUES ({relay:text}, {shards:int}, statement_timestamp() + {ttl:int} * interval '1 microsecond')
ON CONFLICT (id) DO UPDATE SET shards = excluded.shards, expires_at = excluded.expires_at;

-- name: forget_old_relays
DELETE FROM {table_relays} WHERE expires_at < statement_timestamp() - interval '1 hour';

-- name: pause
INSERT INTO {table_pauses} (topic) VALUES ({topic:key}) ON CONFLICT DO NOTHING;

-- name: retry
-- A row with a key gets its time from `unblock`, so that only a key's first row has one.
UPDATE {table} o
SET state = 1, held_key = CASE WHEN o.deliver_at IS NULL THEN left(coalesce(o.order_key, o.message_key), 256) END,
    due_topic = left(o.topic, 256),
    due_at = CASE WHEN o.deliver_at IS NOT NULL OR coalesce(o.order_key, o.message_key) IS NULL THEN statement_timestamp() END,
    attempts = 0, last_error = NULL, version = o.version + 1
WHERE o.id = ANY((SELECT {id:ints})::bigint[])
  AND (uuid_hash_extended(o.event_id, o.id) = ANY({stamp:ints}) AND o.published_at IS NULL AND o.state > 0) IS TRUE;

-- name: replay
WITH c AS (SELECT {id:ints} AS ids, {version:ints} AS versions)
UPDATE {table} o
SET state = 1, held_key = CASE WHEN o.deliver_at IS NULL THEN left(coalesce(o.order_key, o.message_key), 256) END,
    due_topic = left(o.topic, 256),
    due_at = CASE WHEN o.deliver_at IS NOT NULL OR coalesce(o.order_key, o.message_key) IS NULL THEN statement_timestamp() END,
    attempts = 0, last_error = NULL, version = o.version + 1,
    published_at = NULL, replays = o.replays + 1, replayed_at = statement_timestamp()
WHERE o.id = ANY((SELECT ids FROM c)::bigint[])
  AND (uuid_hash_extended(o.event_id, o.id) = ANY({stamp:ints})
       AND o.version = (SELECT versions FROM c)[width_bucket(o.id, (SELECT ids FROM c))] AND o.published_at IS NOT NULL) IS TRUE;

-- name: restore_archived
-- They move back still published, for `replay` to find. One stays if a live row has its id or event id.
WITH back AS (
    INSERT INTO {table} (id, event_id, topic, message_key, order_key, event_type, headers, payload, deliver_at,
                         created_at, attempts, last_error, version, replays, replayed_at, published_at) OVERRIDING SYSTEM VALUE
    SELECT id, event_id, topic, message_key, order_key, event_type, headers, payload, deliver_at,
           created_at, attempts, last_error, version, replays, replayed_at, published_at
    FROM {table_archive} WHERE id = ANY({id:ints}) AND uuid_hash_extended(event_id, id) = ANY({stamp:ints})
    ON CONFLICT DO NOTHING RETURNING id, event_id)
DELETE FROM {table_archive} WHERE id = ANY({id:ints}) AND ((id, event_id) IN (SELECT * FROM back)) IS TRUE;

-- name: count_archived
SELECT count(*) FROM {table_archive} WHERE id = ANY({id:ints}) AND uuid_hash_extended(event_id, id) = ANY({stamp:ints});

-- name: discard
-- A dead row that someone has retried meanwhile is spared.
WITH c AS (SELECT {id:ints} AS ids, {version:ints} AS versions)
DELETE FROM {table} o
WHERE o.id = ANY((SELECT ids FROM c)::bigint[])
  AND (uuid_hash_extended(o.event_id, o.id) = ANY({stamp:ints})
       AND (o.version = (SELECT versions FROM c)[width_bucket(o.id, (SELECT ids FROM c))] OR o.last_error IS NOT NULL)) IS TRUE;

-- name: discard_archived
DELETE FROM {table_archive} WHERE id = ANY({id:ints}) AND uuid_hash_extended(event_id, id) = ANY({stamp:ints});

-- name: delete_expired
DELETE FROM {table}
WHERE id = ANY(ARRAY(SELECT id FROM {table} WHERE id = ANY((SELECT {id:ints})::bigint[])
                       AND (published_at <= timestamptz 'epoch' + {cutoff:int} * interval '1 microsecond') IS TRUE
                     FOR UPDATE SKIP LOCKED));

-- name: any_expired_in_archive
SELECT 1 FROM {table_archive} WHERE published_at <= timestamptz 'epoch' + {cutoff:int} * interval '1 microsecond' LIMIT 1;

-- name: trim_archive
SELECT {table_trim_archive}(timestamptz 'epoch' + {cutoff:int} * interval '1 microsecond');

-- name: amend
UPDATE {table} SET payload = decode('{payload:hex}', 'hex'), version = version + 1 WHERE id = {id:int} AND version = {version:int} AND published_at IS NULL;

-- name: pass_time
UPDATE {table} SET deliver_at = deliver_at - {time:int} * interval '1 microsecond',
                   due_at = due_at - {time:int} * interval '1 microsecond'
WHERE published_at IS NULL AND (deliver_at IS NOT NULL OR due_at IS NOT NULL);
