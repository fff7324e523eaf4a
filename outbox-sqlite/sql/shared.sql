-- What is the same for the outbox and for a consumer. With a `consumer`, cleanup takes only its markers and gates.

-- name: now
SELECT CAST(round(unixepoch('subsec') * 1000) AS INTEGER) * 1000;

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

-- name: check_journal_mode
SELECT 'it is ' || journal_mode || ', so reads block writers; run PRAGMA journal_mode = WAL' FROM pragma_journal_mode WHERE journal_mode <> 'wal';

-- name: matching
-- The ids that any `list` finds, as a bitmap of 32 in each row, so that millions take little memory.
SELECT id - (id & 31) AS first_id, sum(1 << (id & 31)) AS bits
FROM ({each list UNION ALL} SELECT id FROM ({list:sql}) {end}) GROUP BY 1;

-- name: marker_time
SELECT CAST(round(unixepoch(applied_at, 'subsec') * 1000) AS INTEGER) * 1000 FROM {table_inbox} i WHERE true
  {if from}AND i.applied_at >= strftime('%Y-%m-%d %H:%M:%f', {from:int} / 1e6, 'unixepoch'){end}
  {if consumer}AND +i.consumer = {consumer:text}{end}
  AND NOT EXISTS (SELECT 1 FROM {table_received} r WHERE r.event_id = i.event_id AND r.consumer = i.consumer)
ORDER BY applied_at LIMIT 1 OFFSET {skip:int};

-- name: expiring_consumers
SELECT DISTINCT +consumer FROM {table_inbox} i WHERE applied_at < strftime('%Y-%m-%d %H:%M:%f', {before:int} / 1e6, 'unixepoch')
  {if from}AND i.applied_at >= strftime('%Y-%m-%d %H:%M:%f', {from:int} / 1e6, 'unixepoch'){end}
  {if consumer}AND +i.consumer = {consumer:text}{end};

-- name: note_expiry
INSERT INTO {table_expiries} (consumer, expired_before)
VALUES {each expiring ,}({expiring:text}, strftime('%Y-%m-%d %H:%M:%f', {before:int} / 1e6, 'unixepoch')){end}
ON CONFLICT DO UPDATE SET expired_before = max(expired_before, excluded.expired_before);

-- name: delete_skips
DELETE FROM {table_skips} WHERE (consumer, event_id) IN (
    SELECT consumer, event_id FROM {table_skips} s WHERE skipped_at < strftime('%Y-%m-%d %H:%M:%f', {before:int} / 1e6, 'unixepoch')
      {if consumer}AND +s.consumer = {consumer:text}{end}
      AND +skipped_at < (SELECT expired_before FROM {table_expiries} e WHERE e.consumer = s.consumer)
    LIMIT {limit:int});

-- name: delete_claims
DELETE FROM {table_claims} WHERE (consumer, event_id) IN (
    SELECT consumer, event_id FROM {table_claims} c WHERE claimed_at < strftime('%Y-%m-%d %H:%M:%f', {before:int} / 1e6, 'unixepoch')
      {if consumer}AND +c.consumer = {consumer:text}{end}
      AND NOT EXISTS (SELECT 1 FROM {table_inbox} i WHERE i.consumer = c.consumer AND i.event_id = c.event_id)
      AND NOT EXISTS (SELECT 1 FROM {table_received} r WHERE r.event_id = c.event_id AND r.consumer = c.consumer)
    LIMIT {limit:int});

-- name: delete_markers
DELETE FROM {table_inbox} AS i WHERE applied_at < strftime('%Y-%m-%d %H:%M:%f', {before:int} / 1e6, 'unixepoch')
  {if from}AND i.applied_at >= strftime('%Y-%m-%d %H:%M:%f', {from:int} / 1e6, 'unixepoch'){end}
  {if consumer}AND +i.consumer = {consumer:text}{end}
  AND NOT EXISTS (SELECT 1 FROM {table_received} r WHERE r.event_id = i.event_id AND r.consumer = i.consumer);

-- name: delete_discards
DELETE FROM {table_discards} WHERE (consumer, event_id) IN (
    SELECT consumer, event_id FROM {table_discards} d
    WHERE NOT EXISTS (SELECT 1 FROM {table_inbox} i WHERE i.consumer = d.consumer AND i.event_id = d.event_id)
    {if consumer}AND consumer = {consumer:text}{end} LIMIT {limit:int});

-- name: delete_versions
DELETE FROM {table_inbox_versions} WHERE (consumer, event_key) IN (
    SELECT consumer, event_key FROM {table_inbox_versions} WHERE raised_at < strftime('%Y-%m-%d %H:%M:%f', {before:int} / 1e6, 'unixepoch')
    {if consumer}AND consumer = {consumer:text}{end} LIMIT {limit:int});

-- name: home
SELECT file FROM pragma_database_list WHERE name = 'main';
