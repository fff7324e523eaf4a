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

-- name: receipts
SELECT i.event_id, coalesce(CAST(round(unixepoch(i.applied_at, 'subsec') * 1000) AS INTEGER) * 1000, 0) AS applied_at,
       EXISTS (SELECT 1 FROM {table_discards} d WHERE d.consumer = i.consumer AND d.event_id = i.event_id
                                AND d.discarded_at >= i.applied_at) AS discarded
FROM {table_inbox} i WHERE i.consumer = {inbox:text} AND i.event_id IN {event_ids:texts};
