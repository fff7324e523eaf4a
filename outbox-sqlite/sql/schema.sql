-- The schema, and the database's health. A statement named `check_…` selects a fault and its fix, or nothing.

-- name: migrate
{migration:sql}

-- name: check_indexes
SELECT names || ' missing or invalid; create it as `outbox migrate --print` shows'
FROM (SELECT group_concat(column1, ', ') AS names FROM (VALUES ('{name}_unpublished'), ('{name}_published'), ('{name}_held'), ('{name}_due'))
      WHERE column1 NOT IN (SELECT name FROM pragma_index_list('{name}', coalesce({in_schema:text}, 'main'))))
WHERE names IS NOT NULL;

-- name: lost_triggers
-- A table that was only renamed takes its trigger along, and still feeds the outbox.
SELECT source_name AS source, iif(s.name IS NULL, 'is gone', 'has lost our trigger') AS cause
FROM {table_adoptions} LEFT JOIN sqlite_schema s ON s.type = 'table' AND s.name = source_name COLLATE NOCASE
WHERE NOT EXISTS (SELECT 1 FROM sqlite_schema t WHERE t.type = 'trigger' AND t.name = trigger_name
                    AND (s.name IS NULL OR t.tbl_name = s.name COLLATE NOCASE));
