-- The schema, and the database's health. A statement named `check_…` selects a fault and its fix, or nothing.

-- name: migrate
{migration:sql}

-- name: check_indexes
SELECT names || ' missing or invalid; create it as `outbox migrate --print` shows'
FROM (SELECT group_concat(column1, ', ') AS names FROM (VALUES ('{name}_unpublished'), ('{name}_published'), ('{name}_held'), ('{name}_due'))
      WHERE column1 NOT IN (SELECT name FROM pragma_index_list('{name}', coalesce({in_schema:text}, 'main'))))
WHERE names IS NOT NULL;
