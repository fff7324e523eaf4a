-- The schema, and the database's health. A statement named `check_…` selects a fault and its fix, or nothing.

-- name: migrate
{migration:sql}

-- name: columns
-- Times are text or numbers here, whatever a column is declared as.
SELECT name,
       CASE WHEN type LIKE 'bool%' THEN 'boolean' WHEN type LIKE '%int%' THEN 'integer' WHEN type LIKE '%json%' THEN 'json'
            WHEN type LIKE '%date%' OR type LIKE '%time%' THEN 'local_time' ELSE 'text' END AS kind,
       "notnull" OR pk > 0 OR coalesce(upper(dflt_value) <> 'NULL', false) AS filled, type NOT LIKE 'bool%' AS holds_time
FROM pragma_table_xinfo({of_table:text}, coalesce({in_schema:text}, 'main'));

-- name: refusals
SELECT 'the file''s text encoding is ' || encoding || ', so text would not be sent as UTF-8; use a file in UTF-8'
FROM pragma_encoding WHERE encoding <> 'UTF-8';

-- name: check_indexes
SELECT names || ' missing or invalid; create it as `outbox migrate --print` shows'
FROM (SELECT group_concat(column1, ', ') AS names FROM (VALUES ('{name}_unpublished'), ('{name}_published'), ('{name}_held'), ('{name}_due'))
      WHERE column1 NOT IN (SELECT name FROM pragma_index_list('{name}', coalesce({in_schema:text}, 'main'))))
WHERE names IS NOT NULL;

-- name: check_journal_mode
SELECT 'it is ' || journal_mode || ', so reads block writers; run PRAGMA journal_mode = WAL' FROM pragma_journal_mode WHERE journal_mode <> 'wal';
