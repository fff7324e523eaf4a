-- The schema, and the database's health. A statement named `check_…` selects a fault and its fix, or nothing.

-- name: migrate
{migration:sql}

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

-- name: refusals
SELECT CONCAT('{name} uses the engine ', engine, ', which has no transactions; run ALTER TABLE {table} ENGINE = InnoDB')
FROM information_schema.tables
WHERE {if other}FALSE AND {end}table_schema = {if in_schema}{in_schema:text}{else}DATABASE(){end} AND table_name = '{name}'
  AND engine IN ('MyISAM', 'Aria', 'MEMORY', 'BLACKHOLE');

-- name: check_indexes
SELECT CONCAT(GROUP_CONCAT(wanted.name SEPARATOR ', '), ' missing or invalid; create it as `outbox migrate --print` shows')
FROM (SELECT '{name}_unpublished' AS name UNION ALL SELECT '{name}_held' UNION ALL SELECT '{name}_due' UNION ALL SELECT '{name}_event_id') wanted
WHERE CAST(wanted.name AS BINARY) NOT IN (
    SELECT CAST(index_name AS BINARY) FROM information_schema.statistics
    WHERE table_schema = {if in_schema}{in_schema:text}{else}DATABASE(){end} AND table_name = '{name}')
HAVING COUNT(*) > 0;

-- name: check_primary
SELECT 'the server is read-only; connect to the primary' FROM DUAL WHERE CAST(@@read_only AS CHAR) NOT IN ('0', 'OFF');

-- name: check_transactions
SELECT CONCAT('connection ', trx_mysql_thread_id, ' has had a transaction open for over a minute, which slows polling; end it, or run KILL ',
              trx_mysql_thread_id)
FROM information_schema.innodb_trx
WHERE trx_started < CONVERT_TZ(UTC_TIMESTAMP(), '+00:00', @@global.time_zone) - INTERVAL 1 MINUTE;
