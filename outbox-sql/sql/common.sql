-- The statements that are the same in every database.

-- name: version
SELECT version, usable_from, shard_count FROM {table_schema};

-- name: resume
DELETE FROM {table_pauses} WHERE topic = {topic:key};

-- name: count
-- `list` is the statement of that name, with no limit.
SELECT count(*) FROM ({list:sql}) listed;

-- name: raise_version
UPDATE {table_inbox_versions} SET version = {version:int}
WHERE consumer = {consumer:text} AND event_key = {key:text} AND (version IS NULL OR version < {version:int});

-- name: consumers
SELECT consumer, stored_as, named_at FROM {table_consumers} LIMIT 1000000;

-- name: prefer_name
UPDATE {table_consumers} SET named_at = {named_at:int} WHERE consumer = {called:text};

-- name: forget_names
DELETE FROM {table_consumers} WHERE consumer = {consumer:text} OR stored_as = {consumer:text};

-- name: other_readers
SELECT DISTINCT consumer FROM {table_streams} WHERE consumer <> {consumer:text} AND ({each stream OR} stream = {stream:text}{end}) LIMIT 100;

-- name: skipped_types
SELECT event_type, count(*) AS total FROM {table_received} WHERE consumer = {consumer:text} AND state = 4
GROUP BY event_type ORDER BY 2 DESC LIMIT {limit:int};

-- name: count_skipped
SELECT count(*) FROM {table_received} WHERE consumer = {consumer:text} AND state = 4;

-- name: positions
SELECT stream, position FROM {table_streams} WHERE consumer = {consumer:text} AND position IS NOT NULL LIMIT 1000000;

-- name: stream_without_position
SELECT stream FROM {table_streams} WHERE consumer = {consumer:text} AND stream = {stream:text} AND position IS NULL;

-- name: rewind
UPDATE {table_streams} SET position = {position:text} WHERE consumer = {consumer:text} AND stream = {stream:text};

-- name: count_gaps
SELECT count(*) FROM {table_gaps} WHERE consumer = {consumer:text};

-- name: close_gaps
DELETE FROM {table_gaps} WHERE consumer = {consumer:text} {if id}AND id = {id:text}{end};

-- name: erase_tail
DELETE FROM {table_tails} WHERE key_hash = {key_hash:int};

-- name: record
INSERT INTO {table_audit} (consumer, id, part, actor, via, action, target, reason, changed)
VALUES ({owner:text}, {id:text}, {part:int}, {actor:text}, {via:text}, {action:text}, {target:text}, {reason:text}, {changed:sql});

-- name: recorded
SELECT changed FROM {table_audit} WHERE consumer = {owner:text} AND id = {id:text} AND part = {part:int};

-- name: reports
SELECT report FROM {table_reports} WHERE consumer = {owner:text} LIMIT 10000;

-- name: next_inbox
-- A consumer that has only skipped events has no marker.
SELECT consumer FROM (SELECT consumer FROM (SELECT consumer FROM {table_inbox} WHERE consumer > {after:text} ORDER BY consumer LIMIT 1) marked
                      UNION ALL
                      SELECT consumer FROM (SELECT consumer FROM {table_skips} WHERE consumer > {after:text} ORDER BY consumer LIMIT 1) noted) both_tables
ORDER BY consumer LIMIT 1;

-- name: together
{each selects UNION ALL} {selects:sql}{end};

-- name: any_due
-- `due_topics` is the statement of that name.
SELECT {place:int} AS place FROM ({due_topics:sql}) due;

-- The next four need a right and touch no row.

-- name: may_select
SELECT {column:sql} FROM {relation:sql} WHERE 1 = 0;

-- name: may_insert
INSERT INTO {relation:sql} ({column:sql}) SELECT ''{if is_pair} AS first, ''{end} FROM (SELECT 1 AS n) one WHERE 1 = 0;

-- name: may_update
UPDATE {relation:sql} SET {column:sql} = NULL WHERE 1 = 0;

-- name: may_delete
DELETE FROM {relation:sql} WHERE 1 = 0;
