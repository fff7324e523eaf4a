-- Finding outboxes, and asking whether those that sleep have work. A plain LIKE narrows the server's search, and
-- the binary one makes letter case count.

-- name: find_outboxes
-- An outbox is known by the table that records its schema version.
SELECT table_schema AS in_schema, table_name AS record FROM information_schema.tables
WHERE table_name LIKE {like_record:text} ESCAPE '!' AND CAST(table_name AS BINARY) LIKE {like_record:key} ESCAPE '!'
  AND {if like_schema}CAST(table_schema AS BINARY) LIKE {like_schema:key} ESCAPE '!'
      AND table_schema NOT IN ('information_schema', 'mysql', 'performance_schema', 'sys'){else}table_schema = DATABASE(){end}
LIMIT 1000000;

-- name: find_schemas
SELECT schema_name FROM information_schema.schemata
WHERE CAST(schema_name AS BINARY) LIKE {like_schema:key} ESCAPE '!'
  AND schema_name NOT IN ('information_schema', 'mysql', 'performance_schema', 'sys') LIMIT 1000000;

-- name: lowest_state
SELECT {place:int} AS place, CAST((SELECT MIN(state) FROM {table} WHERE published_at IS NULL) AS SIGNED) AS state, NULL AS id_sequence;

-- name: together
-- By default it would wait a year for a table that DDL has locked. Each server sees the other's limit as a comment.
/*M! SET STATEMENT max_statement_time = 0.8 FOR */
SELECT /*+ MAX_EXECUTION_TIME(800) */ * FROM ({each selects UNION ALL} {selects:sql}{end}) every LIMIT 1000000;
