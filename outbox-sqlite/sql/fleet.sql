-- Finding outboxes, and asking whether those that sleep have work. A pool has only the schema `main`.

-- name: find_outboxes
-- An outbox is known by the table that records its schema version.
SELECT 'main' AS in_schema, name AS record FROM sqlite_schema t
WHERE type = 'table' AND name LIKE {like_record:text} ESCAPE '!' {if like_schema}AND 'main' LIKE {like_schema:text} ESCAPE '!'{end}
  AND EXISTS (SELECT 1 FROM pragma_table_info(t.name) c WHERE c.name = 'shard_count');

-- name: find_schemas
SELECT 'main' WHERE 'main' LIKE {like_schema:text} ESCAPE '!';

-- name: lowest_state
SELECT {place:int} AS place, (SELECT state FROM {table} WHERE published_at IS NULL ORDER BY state, id LIMIT 1) AS state, NULL AS id_sequence;
