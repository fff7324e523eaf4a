-- The schema, and the database's health. A statement named `check_…` selects a fault and its fix, or nothing.

-- name: migrate
{migration:sql}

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
