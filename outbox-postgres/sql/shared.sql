-- What is the same for the outbox and for a consumer. With a `consumer`, cleanup takes only its markers and gates.

-- name: now
SELECT (date_part('epoch', statement_timestamp()) * 1e6)::bigint;

-- name: columns
-- A domain counts as the type that it is made of.
WITH RECURSIVE typed(attnum, name, filled, type) AS (
    SELECT attnum, attname, attnotnull OR atthasdef, atttypid FROM pg_attribute
    WHERE attrelid = to_regclass(concat(quote_ident({in_schema:text}) || '.', quote_ident({of_table:text})))
      AND attnum > 0 AND NOT attisdropped
    UNION ALL
    SELECT attnum, name, filled OR typnotnull, typbasetype FROM typed JOIN pg_type t ON t.oid = type WHERE typtype = 'd')
SELECT name::text,
       CASE WHEN typname IN ('int2', 'int4', 'int8') THEN 'integer' WHEN typname = 'bool' THEN 'boolean'
            WHEN typname = 'timestamptz' THEN 'time' WHEN typname IN ('timestamp', 'date') THEN 'local_time'
            WHEN typname IN ('json', 'jsonb') THEN typname::text WHEN typname = 'bytea' THEN 'binary'
            WHEN typname = 'oid' THEN 'large_object' ELSE 'text' END AS kind,
       filled, typname IN ('timestamptz', 'timestamp', 'date') AS holds_time
FROM typed JOIN pg_type t ON t.oid = type WHERE typtype <> 'd' ORDER BY attnum;

-- name: check_primary
SELECT 'the server is read-only; connect to the primary'
WHERE pg_is_in_recovery() OR current_setting('default_transaction_read_only')::boolean;

-- name: check_commits
-- `reset_val`, because our own transactions change the setting.
SELECT 'fsync is off, so a crash of the machine can lose commits; turn it on' WHERE NOT current_setting('fsync')::boolean
UNION ALL
SELECT 'synchronous_commit is off, so a crash can take back a commit whose event has gone out; turn it on for the writers'
FROM pg_settings WHERE name = 'synchronous_commit' AND reset_val = 'off'
UNION ALL
SELECT 'synchronous_commit is off for the role ' || setrole::regrole || '; turn it on if that role writes to the outbox'
FROM pg_db_role_setting, unnest(setconfig) setting
WHERE setrole <> 0 AND setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
  AND setting ~* '^synchronous_commit=(off|false|no|0)$'
UNION ALL
SELECT 'commits wait for no standby, so a failover can lose them; set synchronous_standby_names, with synchronous_commit on'
FROM pg_settings WHERE name = 'synchronous_commit' AND (reset_val = 'local' OR current_setting('synchronous_standby_names') = '')
  AND (EXISTS (SELECT FROM pg_replication_slots WHERE slot_type = 'physical')
       OR EXISTS (SELECT FROM pg_stat_replication WHERE pid NOT IN (SELECT coalesce(active_pid, 0) FROM pg_replication_slots)));

-- name: engine
SELECT version();

-- name: has_citus
SELECT 1 WHERE to_regclass('pg_dist_partition') IS NOT NULL;

-- name: is_distributed
SELECT 1 FROM pg_dist_partition WHERE logicalrelid = to_regclass({relation:text}) AND partmethod <> 'n';

-- name: check_transactions
SELECT 'process ' || pid || ' has held a transaction or snapshot for ' || date_trunc('second', now() - xact_start)
       || ', so vacuum cannot remove settled rows; end it, or run SELECT pg_terminate_backend(' || pid || ')'
FROM pg_stat_activity WHERE xact_start < now() - interval '1 minute' AND datname = current_database()
  AND backend_type = 'client backend' AND (backend_xmin IS NOT NULL OR backend_xid IS NOT NULL)
UNION ALL
SELECT 'the prepared transaction ' || quote_literal(gid) || ' is over a minute old; commit it or roll it back'
FROM pg_prepared_xacts WHERE prepared < now() - interval '1 minute' AND database = current_database()
UNION ALL
SELECT 'not checked for process ' || pid || ', of another role; that needs GRANT pg_read_all_stats'
FROM pg_stat_activity WHERE backend_type IS NULL AND usesysid IS NOT NULL AND datname = current_database()
  AND (backend_xmin IS NOT NULL OR backend_xid IS NOT NULL);

-- name: sequence_users
-- NULL for a prepared transaction, which has no process and may have changed its name since we saw it,
-- and for the primary's transactions, which a standby cannot see.
SELECT CASE WHEN pid IS NOT NULL THEN virtualtransaction END FROM pg_locks
WHERE relation = {sequence:int} AND mode = 'RowExclusiveLock' AND pid IS DISTINCT FROM pg_backend_pid()
  AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
UNION ALL SELECT NULL WHERE pg_is_in_recovery();

-- name: sequence_value
SELECT coalesce(pg_sequence_last_value({sequence:int}::oid), 0);

-- name: matching
-- The ids that any `list` finds, as a bitmap of 32 in each row, so that millions take little memory.
SELECT id - (id & 31) AS first_id, bit_or(1::bigint << (id & 31)::int) AS bits
FROM ({each list UNION ALL} SELECT id FROM ({list:sql}) listed {end}) matching GROUP BY 1;

-- name: marker_time
-- The received table is often analysed while empty. An index on the consumer would then look as good as that on the event id.
SELECT (least(greatest(date_part('epoch', applied_at), 0), 2.5e11) * 1e6)::bigint FROM {table_inbox} i WHERE true
  {if from}AND i.applied_at >= timestamptz 'epoch' + {from:int} * interval '1 microsecond'{end}
  {if consumer}AND (i.consumer = {consumer:text}) IS TRUE{end}
  AND (SELECT 1 FROM {table_received} r WHERE r.event_id = i.event_id AND (r.consumer = i.consumer) IS TRUE) IS NULL
ORDER BY applied_at LIMIT 1 OFFSET {skip:int};

-- name: expiring_consumers
SELECT DISTINCT consumer || '' FROM {table_inbox} i WHERE applied_at < timestamptz 'epoch' + {before:int} * interval '1 microsecond'
  {if from}AND i.applied_at >= timestamptz 'epoch' + {from:int} * interval '1 microsecond'{end}
  {if consumer}AND (i.consumer = {consumer:text}) IS TRUE{end};

-- name: note_expiry
INSERT INTO {table_expiries} AS e (consumer, expired_before) SELECT unnest({expiring:texts}), timestamptz 'epoch' + {before:int} * interval '1 microsecond'
ON CONFLICT (consumer) DO UPDATE SET expired_before = greatest(e.expired_before, excluded.expired_before);

-- name: delete_skips
DELETE FROM {table_skips} WHERE ctid = ANY(ARRAY(
    SELECT ctid FROM {table_skips} s WHERE skipped_at < timestamptz 'epoch' + {before:int} * interval '1 microsecond'
      {if consumer}AND (s.consumer = {consumer:text}) IS TRUE{end}
      AND skipped_at < (SELECT expired_before FROM {table_expiries} e WHERE e.consumer = s.consumer)
    ORDER BY skipped_at LIMIT {limit:int}));

-- name: delete_claims
DELETE FROM {table_claims} WHERE ctid = ANY(ARRAY(
    SELECT ctid FROM {table_claims} c WHERE claimed_at < timestamptz 'epoch' + {before:int} * interval '1 microsecond'
      {if consumer}AND (c.consumer = {consumer:text}) IS TRUE{end}
      AND (SELECT 1 FROM {table_inbox} i WHERE i.consumer = c.consumer AND i.event_id = c.event_id) IS NULL
      AND (SELECT 1 FROM {table_received} r WHERE r.event_id = c.event_id AND (r.consumer = c.consumer) IS TRUE) IS NULL
    ORDER BY claimed_at LIMIT {limit:int}));

-- name: delete_markers
DELETE FROM {table_inbox} i WHERE applied_at < timestamptz 'epoch' + {before:int} * interval '1 microsecond'
  {if from}AND i.applied_at >= timestamptz 'epoch' + {from:int} * interval '1 microsecond'{end}
  {if consumer}AND (i.consumer = {consumer:text}) IS TRUE{end}
  AND (SELECT 1 FROM {table_received} r WHERE r.event_id = i.event_id AND (r.consumer = i.consumer) IS TRUE) IS NULL;

-- name: delete_discards
DELETE FROM {table_discards} WHERE ctid = ANY(ARRAY(
    SELECT ctid FROM {table_discards} d
    WHERE (SELECT 1 FROM {table_inbox} i WHERE i.consumer = d.consumer AND i.event_id = d.event_id) IS NULL
      {if consumer}AND d.consumer = {consumer:text}{end} LIMIT {limit:int}));

-- name: delete_versions
DELETE FROM {table_inbox_versions}
WHERE ctid = ANY(ARRAY(SELECT ctid FROM {table_inbox_versions} WHERE raised_at < timestamptz 'epoch' + {before:int} * interval '1 microsecond'
                       {if consumer}AND consumer = {consumer:text}{end} LIMIT {limit:int} FOR UPDATE SKIP LOCKED));

-- name: home
SELECT concat(inet_server_port(), ' ', current_database(), ' ', to_regclass('{table_schema}')::oid);
