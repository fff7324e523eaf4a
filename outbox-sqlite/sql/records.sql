-- The audit trail, the relays' reports and the inbox's receipts. `owner` is the consumer, or empty for the outbox.

-- name: audited
-- The last statement of `change` counts. `record` is the statement of that name.
{change:sql}; {record:sql};

-- name: rows_changed
changes();

-- name: audit
SELECT a.id, CAST(round(unixepoch(a.acted_at, 'subsec') * 1000) AS INTEGER) * 1000 AS acted_at, a.actor, a.via, a.action, a.target, a.reason,
       (SELECT sum(p.changed) FROM {table_audit} p WHERE p.consumer = a.consumer AND p.id = a.id) AS changed
FROM {table_audit} a WHERE a.consumer = {owner:text} AND a.part = 0 {if before}AND a.id < {before:text}{end}
ORDER BY a.id DESC LIMIT {limit:int};

-- name: report
INSERT OR REPLACE INTO {table_reports} (consumer, relay, reported_at, report)
VALUES ({owner:text}, {relay:key}, strftime('%Y-%m-%d %H:%M:%f', 'now'), {report:key});

-- name: forget_old_reports
DELETE FROM {table_reports} WHERE consumer = {owner:text} AND reported_at < strftime('%Y-%m-%d %H:%M:%f', 'now', '-1 hour')
  AND relay NOT IN (SELECT id FROM {if consumer}{table_consumer_relays}{else}{table_relays}{end});

-- name: outcomes
WITH e(id) AS (VALUES {each event_ids ,}({event_ids:text}){end})
SELECT event_id, outcome, coalesce(CAST(round(unixepoch(at, 'subsec') * 1000) AS INTEGER) * 1000, 0) AS happened_at
FROM (SELECT i.event_id, iif(d.discarded_at >= i.applied_at, 'discarded', 'applied') AS outcome, i.applied_at AS at
      FROM e CROSS JOIN {table_inbox} i ON i.consumer = {inbox:text} AND i.event_id = e.id
             LEFT JOIN {table_discards} d ON d.consumer = i.consumer AND d.event_id = i.event_id
      UNION ALL
      SELECT r.event_id, 'waiting', r.created_at FROM e CROSS JOIN {table_received} r ON r.event_id = e.id AND +r.consumer = {inbox:text} AND +r.state < 4
      UNION ALL
      SELECT s.event_id, 'skipped', s.skipped_at
      FROM e CROSS JOIN {table_skips} s ON s.consumer = {inbox:text} AND s.event_id = e.id AND NOT s.is_missing);
