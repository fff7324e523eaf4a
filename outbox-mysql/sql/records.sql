-- The audit trail, the relays' reports and the inbox's receipts. `owner` is the consumer, or empty for the outbox.

-- name: audited
-- The last statement of `change` counts. `record` is the statement of that name.
START TRANSACTION; {change:sql}; {record:sql};

-- name: rows_changed
ROW_COUNT();

-- name: audit
SELECT a.id, TIMESTAMPDIFF(MICROSECOND, TIMESTAMP '1970-01-01 00:00:00.000000', a.acted_at) AS acted_at,
       CAST(a.actor AS BINARY) AS actor, CAST(a.via AS BINARY) AS via, a.action, CAST(a.target AS BINARY) AS target, CAST(a.reason AS BINARY) AS reason,
       (SELECT CAST(SUM(p.changed) AS SIGNED) FROM {table_audit} p WHERE p.consumer = a.consumer AND p.id = a.id) AS changed
FROM {table_audit} a WHERE a.consumer = {owner:key} AND a.part = 0 {if before}AND a.id < {before:text}{end}
ORDER BY a.id DESC LIMIT {limit:int};

-- name: report
INSERT INTO {table_reports} (consumer, relay, reported_at, report) VALUES ({owner:key}, {relay:key}, UTC_TIMESTAMP(6), {report:key})
ON DUPLICATE KEY UPDATE reported_at = UTC_TIMESTAMP(6), report = {report:key};

-- name: forget_old_reports
DELETE FROM {table_reports} WHERE consumer = {owner:key} AND reported_at < UTC_TIMESTAMP(6) - INTERVAL 1 HOUR
  AND relay NOT IN (SELECT id FROM {if consumer}{table_consumer_relays}{else}{table_relays}{end}) LIMIT 10000;

-- name: outcomes
SELECT i.event_id, IF(d.discarded_at >= i.applied_at, 'discarded', 'applied') AS outcome,
       COALESCE(TIMESTAMPDIFF(MICROSECOND, TIMESTAMP '1970-01-01 00:00:00.000000', i.applied_at), 0) AS happened_at
FROM {table_inbox} i FORCE INDEX (PRIMARY)
     LEFT JOIN {table_discards} d FORCE INDEX (PRIMARY) ON d.consumer = i.consumer AND d.event_id = i.event_id
WHERE i.consumer = {inbox:key} AND i.event_id IN {event_ids:keys}
UNION ALL
SELECT event_id, 'waiting', TIMESTAMPDIFF(MICROSECOND, TIMESTAMP '1970-01-01 00:00:00.000000', created_at)
FROM {table_received} FORCE INDEX ({name}_received_event_id) WHERE consumer = {inbox:key} AND event_id IN {event_ids:keys} AND state < 4
UNION ALL
SELECT event_id, 'skipped', TIMESTAMPDIFF(MICROSECOND, TIMESTAMP '1970-01-01 00:00:00.000000', skipped_at)
FROM {table_skips} FORCE INDEX (PRIMARY) WHERE consumer = {inbox:key} AND event_id IN {event_ids:keys} AND NOT is_missing
LIMIT 1000000000;
