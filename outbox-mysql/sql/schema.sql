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

-- name: lost_triggers
-- A table that was only renamed takes its trigger along, and still feeds the outbox.
SELECT IF(a.source_schema = '', a.source_name, CONCAT(a.source_schema, '.', a.source_name)) AS source,
       'has lost our trigger, or is gone, or this user lacks the TRIGGER privilege on it that shows triggers' AS cause
FROM (SELECT *, IF(source_schema = '', {if in_schema}{in_schema:key}{else}CAST(DATABASE() AS BINARY){end}, CAST(source_schema AS BINARY)) AS home
      FROM {table_adoptions}) a
WHERE NOT EXISTS (
    SELECT 1 FROM information_schema.triggers t
    WHERE CAST(t.trigger_schema AS BINARY) = a.home AND CAST(t.trigger_name AS BINARY) = CAST(a.trigger_name AS BINARY)
      AND (CAST(LOWER(t.event_object_table) AS BINARY) = CAST(LOWER(a.source_name) AS BINARY)
           OR NOT EXISTS (SELECT 1 FROM information_schema.tables s
                          WHERE CAST(s.table_schema AS BINARY) = a.home AND CAST(s.table_name AS BINARY) = CAST(a.source_name AS BINARY))));
