-- The audit trail, the relays' reports and the inbox's receipts. `owner` is the consumer, or empty for the outbox.

-- name: audited
-- `change` is one statement, and `record` the statement of that name.
WITH changed AS ({change:sql} RETURNING 1) {record:sql};

-- name: rows_changed
(SELECT count(*) FROM changed);

-- name: audit
SELECT a.id::text AS id, (date_part('epoch', a.acted_at) * 1e6)::bigint AS acted_at, a.actor, a.via, a.action, a.target, a.reason,
       (SELECT sum(p.changed) FROM {table_audit} p WHERE p.consumer = a.consumer AND p.id = a.id)::bigint AS changed
FROM {table_audit} a WHERE a.consumer = {owner:text} AND a.part + 0 = 0 {if before}AND a.id < {before:text}{end}
ORDER BY a.id DESC LIMIT {limit:int};

-- name: report
INSERT INTO {table_reports} (consumer, relay, reported_at, report) VALUES ({owner:text}, {relay:text}, statement_timestamp(), decode('{report:hex}', 'hex'))
ON CONFLICT (consumer, relay) DO UPDATE SET reported_at = excluded.reported_at, report = excluded.report;

-- name: forget_old_reports
DELETE FROM {table_reports} WHERE consumer = {owner:text} AND reported_at < statement_timestamp() - interval '1 hour'
  AND relay NOT IN (SELECT id FROM {if consumer}{table_consumer_relays}{else}{table_relays}{end});

-- name: receipts
SELECT i.event_id, (least(greatest(date_part('epoch', i.applied_at), 0), 2.5e11) * 1e6)::bigint AS applied_at,
       EXISTS (SELECT FROM {table_discards} d WHERE d.consumer = i.consumer AND d.event_id = i.event_id
                                AND d.discarded_at >= i.applied_at)::int AS discarded
FROM {table_inbox} i WHERE i.consumer = {inbox:text} AND i.event_id = ANY({event_ids:texts});
