-- What is the same for the outbox and for a consumer. With a `consumer`, cleanup takes only its markers and gates.

-- name: now
SELECT TIMESTAMPDIFF(MICROSECOND, TIMESTAMP '1970-01-01 00:00:00', UTC_TIMESTAMP(6));

-- name: columns
SELECT column_name AS name,
       CASE WHEN column_type IN ('tinyint(1)', 'bit(1)') THEN 'boolean'
            WHEN data_type IN ('tinyint', 'smallint', 'mediumint', 'int', 'bigint') THEN 'integer'
            WHEN data_type = 'timestamp' THEN 'time' WHEN data_type IN ('datetime', 'date') THEN 'local_time'
            WHEN data_type = 'json' THEN 'json' WHEN column_type = 'binary(16)' THEN 'uuid_bytes'
            WHEN data_type LIKE '%binary' OR data_type LIKE '%blob' THEN 'binary' ELSE 'text' END AS kind,
       -- MariaDB shows a default of NULL as that word.
       is_nullable = 'NO' OR COALESCE(column_default, 'NULL') <> 'NULL' AS filled,
       data_type IN ('timestamp', 'datetime', 'date') AS holds_time
FROM information_schema.columns
WHERE table_schema = {if in_schema}{in_schema:text}{else}DATABASE(){end} AND table_name = {of_table:text}
ORDER BY ordinal_position LIMIT 4096;

-- name: check_primary
SELECT 'the server is read-only; connect to the primary' FROM DUAL WHERE CAST(@@read_only AS CHAR) NOT IN ('0', 'OFF');

-- name: server_settings
-- `SHOW`, because selecting a variable that a server lacks is an error.
SHOW GLOBAL VARIABLES WHERE Variable_name IN (
    'version', 'wsrep_on', 'wsrep_auto_increment_control', 'group_replication_group_name', 'group_replication_single_primary_mode',
    'innodb_flush_log_at_trx_commit', 'log_bin', 'sync_binlog',
    'rpl_semi_sync_source_enabled', 'rpl_semi_sync_source_timeout', 'rpl_semi_sync_source_wait_point',
    'rpl_semi_sync_master_enabled', 'rpl_semi_sync_master_timeout', 'rpl_semi_sync_master_wait_point');

-- name: check_transactions
SELECT CONCAT('connection ', trx_mysql_thread_id, ' has had a transaction open for over a minute, which slows polling; end it, or run KILL ',
              trx_mysql_thread_id)
FROM information_schema.innodb_trx
WHERE trx_started < CONVERT_TZ(UTC_TIMESTAMP(), '+00:00', @@global.time_zone) - INTERVAL 1 MINUTE;

-- name: matching
-- The ids that any `list` finds, as a bitmap of 32 in each row, so that millions take little memory.
SELECT first_id, CAST(SUM(one_bit) AS SIGNED) AS bits
FROM (SELECT id - CAST(id & 31 AS SIGNED) AS first_id, 1 << (id & 31) AS one_bit
      FROM ({each list UNION ALL} SELECT id FROM ({list:sql}) listed {end}) matching) placed
GROUP BY first_id LIMIT 1000000000;

-- name: marker_time
SELECT TIMESTAMPDIFF(MICROSECOND, TIMESTAMP '1970-01-01 00:00:00', applied_at) FROM {table_inbox} i FORCE INDEX ({name}_inbox_applied) WHERE TRUE
  {if from}AND i.applied_at >= TIMESTAMP '1970-01-01 00:00:00.000000' + INTERVAL {from:int} MICROSECOND{end}
  {if consumer}AND i.consumer = {consumer:text}{end}
  AND (SELECT 1 FROM {table_received} r WHERE r.event_id = i.event_id AND r.consumer = i.consumer) IS NULL
ORDER BY applied_at LIMIT 1 OFFSET {skip:int};

-- name: expiring_consumers
SELECT DISTINCT consumer FROM {table_inbox} i FORCE INDEX ({name}_inbox_applied)
WHERE i.applied_at < TIMESTAMP '1970-01-01 00:00:00.000000' + INTERVAL {before:int} MICROSECOND
  {if from}AND i.applied_at >= TIMESTAMP '1970-01-01 00:00:00.000000' + INTERVAL {from:int} MICROSECOND{end}
  {if consumer}AND i.consumer = {consumer:text}{end}
LIMIT 1000000;

-- name: note_expiry
INSERT INTO {table_expiries} (consumer, expired_before)
VALUES {each expiring ,}({expiring:key}, TIMESTAMP '1970-01-01 00:00:00.000000' + INTERVAL {before:int} MICROSECOND){end}
ON DUPLICATE KEY UPDATE expired_before = GREATEST(expired_before, VALUES(expired_before));

-- name: delete_skips
DELETE d FROM (SELECT s.consumer, s.event_id FROM {table_skips} s FORCE INDEX ({name}_skips_skipped)
               WHERE s.skipped_at < TIMESTAMP '1970-01-01 00:00:00.000000' + INTERVAL {before:int} MICROSECOND
                 {if consumer}AND s.consumer = {consumer:text}{end}
                 AND s.skipped_at < (SELECT expired_before FROM {table_expiries} e WHERE e.consumer = s.consumer)
               LIMIT {limit:int}) old
    STRAIGHT_JOIN {table_skips} d ON d.consumer = old.consumer AND d.event_id = old.event_id;

-- name: delete_claims
DELETE d FROM (SELECT c.consumer, c.event_id FROM {table_claims} c FORCE INDEX ({name}_claims_claimed)
               WHERE c.claimed_at < TIMESTAMP '1970-01-01 00:00:00.000000' + INTERVAL {before:int} MICROSECOND
                 {if consumer}AND c.consumer = {consumer:text}{end}
                 AND (SELECT 1 FROM {table_inbox} i WHERE i.consumer = c.consumer AND i.event_id = c.event_id) IS NULL
                 AND (SELECT 1 FROM {table_received} r WHERE r.event_id = c.event_id AND r.consumer = c.consumer) IS NULL
               LIMIT {limit:int}) old
    STRAIGHT_JOIN {table_claims} d ON d.consumer = old.consumer AND d.event_id = old.event_id;

-- name: delete_markers
DELETE i FROM {table_inbox} i FORCE INDEX ({name}_inbox_applied)
WHERE i.applied_at < TIMESTAMP '1970-01-01 00:00:00.000000' + INTERVAL {before:int} MICROSECOND
  {if from}AND i.applied_at >= TIMESTAMP '1970-01-01 00:00:00.000000' + INTERVAL {from:int} MICROSECOND{end}
  {if consumer}AND i.consumer = {consumer:text}{end}
  AND (SELECT 1 FROM {table_received} r WHERE r.event_id = i.event_id AND r.consumer = i.consumer) IS NULL;

-- name: delete_discards
DELETE d FROM (SELECT n.consumer, n.event_id FROM {table_discards} n
               WHERE (SELECT 1 FROM {table_inbox} i WHERE i.consumer = n.consumer AND i.event_id = n.event_id) IS NULL
               {if consumer}AND n.consumer = {consumer:text}{end} LIMIT {limit:int}) old
    STRAIGHT_JOIN {table_discards} d ON d.consumer = old.consumer AND d.event_id = old.event_id;

-- name: delete_versions
-- `raised_at` is in its writer's time zone, which can be 12 hours behind.
DELETE v FROM (SELECT consumer, event_key FROM {table_inbox_versions}
               WHERE raised_at < TIMESTAMP '1970-01-01 00:00:00.000000' + INTERVAL {before:int} MICROSECOND - INTERVAL 12 HOUR
               {if consumer}AND consumer = {consumer:text}{end} LIMIT {limit:int} FOR UPDATE SKIP LOCKED) old
    STRAIGHT_JOIN {table_inbox_versions} v ON v.consumer = old.consumer AND v.event_key = old.event_key;

-- name: home
SELECT CONCAT_WS(' ', @@hostname, @@port, DATABASE());
