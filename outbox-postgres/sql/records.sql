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

-- name: outcomes
-- Each event is looked up by itself, whatever the statistics say, and no further than the first table that has it.
SELECT e.id AS event_id, f.outcome, (least(greatest(date_part('epoch', f.at), 0), 2.5e11) * 1e6)::bigint AS happened_at
FROM unnest({event_ids:texts}) e(id),
     LATERAL (SELECT CASE WHEN (SELECT discarded_at FROM {table_discards} WHERE consumer = {inbox:text} AND event_id = e.id) >= applied_at
                          THEN 'discarded' ELSE 'applied' END AS outcome, applied_at AS at
              FROM {table_inbox} WHERE consumer = {inbox:text} AND event_id = e.id
              UNION ALL
              SELECT 'waiting', created_at FROM {table_received} WHERE event_id = e.id AND (consumer = {inbox:text} AND state < 4) IS TRUE
              UNION ALL
              SELECT 'skipped', skipped_at FROM {table_skips} WHERE consumer = {inbox:text} AND event_id = e.id AND NOT is_missing
              LIMIT 1) f;
