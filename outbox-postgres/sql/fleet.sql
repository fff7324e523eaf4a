-- Finding outboxes, and asking whether those that sleep have work.

-- name: find_outboxes
-- An outbox is known by the table that records its schema version.
SELECT n.nspname::text AS in_schema, c.relname::text AS record FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relname LIKE {like_record:text} ESCAPE '!' AND c.relkind = 'r'
  AND {if like_schema}n.nspname LIKE {like_schema:text} ESCAPE '!'{else}pg_table_is_visible(c.oid){end}
  AND (SELECT true FROM pg_attribute WHERE attrelid = c.oid AND attname = 'shard_count');

-- name: find_schemas
SELECT nspname::text FROM pg_namespace
WHERE nspname LIKE {like_schema:text} ESCAPE '!' AND nspname NOT LIKE 'pg!_%' ESCAPE '!' AND nspname <> 'information_schema';

-- name: lowest_state
SELECT {place:int} AS place, (SELECT state FROM {table} WHERE published_at IS NULL ORDER BY state, id LIMIT 1) AS state,
       pg_get_serial_sequence('{table}', 'id')::regclass::oid::bigint AS id_sequence;

-- name: sequence_values
-- It leaves out one that has been dropped, or that this role may not read.
SELECT s AS id_sequence, coalesce(pg_sequence_last_value(s::oid), 0) AS last_value FROM unnest({sequences:ints}) s
WHERE has_sequence_privilege(s::oid, 'SELECT,USAGE') AND NOT pg_is_in_recovery();

-- name: sequences_in_use
-- A transaction that has taken an id holds this lock until it ends.
SELECT relation::bigint FROM pg_locks
WHERE relation::bigint = ANY({sequences:ints}) AND mode = 'RowExclusiveLock'
  AND database = (SELECT oid FROM pg_database WHERE datname = current_database());
