-- The rows that no handler took.

-- name: keep_skipped
UPDATE {table_received}
SET state = 4, held_key = NULL, due_topic = NULL, due_at = NULL, last_error = NULL, attempts = 0, unfinished_runs = 0, version = version + 1
WHERE event_id IN {event_id:texts} AND +consumer = {consumer:text} AND +state < 3;

-- name: skipped_past_limits
SELECT id FROM (SELECT id, created_at, row_number() OVER newest_first AS place, sum(bytes) OVER newest_first AS total
                FROM {table_received} WHERE consumer = {consumer:text} AND state = 4 WINDOW newest_first AS (ORDER BY id DESC)) skipped
WHERE place > {rows:int} OR total > {bytes:int} {if retention}OR created_at < strftime('%Y-%m-%d %H:%M:%f', julianday('now') - {retention:int} / 86400e6){end}
LIMIT {limit:int};

-- name: delete_skipped
DELETE FROM {table_received} NOT INDEXED WHERE id IN {id:ints} AND consumer = {consumer:text} AND state = 4;
