-- The rows that no handler took.

-- name: keep_skipped
UPDATE {table_received} FORCE INDEX ({name}_received_event_id)
SET state = 4, held_key = NULL, due_topic = NULL, due_at = NULL, last_error = NULL, attempts = 0, unfinished_runs = 0, version = version + 1
WHERE event_id IN {event_id:keys} AND consumer = {consumer:key} AND state < 3;

-- name: skipped_past_limits
SELECT id FROM (SELECT id, created_at, row_number() OVER newest_first AS place, sum(bytes) OVER newest_first AS total
                FROM {table_received} FORCE INDEX ({name}_received_state) WHERE consumer = {consumer:key} AND state = 4 WINDOW newest_first AS (ORDER BY id DESC)) skipped
WHERE place > {rows:int} OR total > {bytes:int} {if retention}OR created_at < UTC_TIMESTAMP(6) - INTERVAL {retention:int} MICROSECOND{end}
LIMIT {limit:int};

-- name: delete_skipped
DELETE o FROM JSON_TABLE('[{each id ,}{id:int}{end}]', '$[*]' COLUMNS (id BIGINT PATH '$')) c
    STRAIGHT_JOIN {table_received} o FORCE INDEX (PRIMARY) ON o.id = c.id WHERE o.consumer = {consumer:key} AND o.state = 4;
