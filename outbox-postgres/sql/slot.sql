-- The replication slot, which `status`, `doctor` and a discard ask about however the outbox is relayed.
-- `slot` is the name of both the slot and the publication. A copy of a database has the
-- publication and not the slot, so a slot of this name may be another database's.

-- name: slot_name
-- The table's publication keeps the name through a rename of the database or the schema. Slots belong to the whole
-- server, so a new name is made of both, and of the database's oid too if a renamed database has that name.
SELECT coalesce(
    (SELECT pubname::text FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid
     WHERE prrelid = c.oid AND pubname ~ '^{name}_[0-9a-f]{8}$' ORDER BY p.oid DESC LIMIT 1),
    CASE WHEN EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = usual AND database <> current_database())
         THEN '{name}_' || left(md5(usual || (SELECT oid FROM pg_database WHERE datname = current_database())), 8)
         ELSE usual END)
FROM pg_class c, concat('{name}_', left(md5(current_database() || '.' || relnamespace::regnamespace::text), 8)) usual
WHERE c.oid = '{table}'::regclass;

-- name: slot
SELECT active, wal_status IS NOT DISTINCT FROM 'lost' OR restart_lsn IS NULL AS lost,
       greatest(pg_current_wal_lsn() - confirmed_flush_lsn, 0)::bigint AS lag_bytes,
       greatest(pg_current_wal_lsn() - restart_lsn, 0)::bigint AS retained_bytes
FROM pg_replication_slots WHERE slot_name = {slot:text} AND database = current_database() AND NOT pg_is_in_recovery();

-- name: is_published
-- With a row filter it is not. That column is read through JSON because PostgreSQL 14 lacks it.
SELECT 1 FROM pg_publication_rel r JOIN pg_publication p ON p.oid = r.prpubid
WHERE pubname = {slot:text} AND pubinsert AND prrelid = to_regclass({relation:text}) AND to_jsonb(r) ->> 'prqual' IS NULL;

-- name: may_read_slot_record
SELECT 1 WHERE has_table_privilege('{table_cdc}', 'SELECT') AND NOT pg_is_in_recovery();

-- name: slot_was_dropped
SELECT 1 FROM {table_cdc} WHERE NOT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = {slot:text} AND database = current_database());

-- name: primary_since
-- It has no row unless the server takes writes.
SELECT (date_part('epoch', pg_postmaster_start_time()) * 1e6)::bigint::text
WHERE NOT pg_is_in_recovery() AND NOT current_setting('default_transaction_read_only')::boolean;

-- name: slot_failover_fault
SELECT CASE WHEN fails_over IS NULL
            THEN 'before PostgreSQL 17 a standby gets no copy of the slot; have the cluster''s manager copy it, or keep the rows in the table'
            WHEN NOT fails_over::boolean THEN 'it is not a failover slot; a relay makes it one when it connects'
            WHEN listed = ''
            THEN 'the relay can get ahead of the standbys; list their physical slots in synchronized_standby_slots, and on each '
                 || 'turn on sync_replication_slots and hot_standby_feedback'
            ELSE (SELECT 'the relay can get ahead of a synchronous standby; add its slot ' || p.slot_name || ' to synchronized_standby_slots'
                  FROM pg_replication_slots p JOIN pg_stat_replication r ON r.pid = p.active_pid
                  WHERE p.slot_type = 'physical' AND r.sync_state <> 'async'
                    AND p.slot_name <> ALL(string_to_array(lower(translate(listed, ' "', '')), ',')) LIMIT 1) END
FROM pg_replication_slots s, LATERAL (SELECT to_jsonb(s) ->> 'failover', current_setting('synchronized_standby_slots', true)) t(fails_over, listed)
WHERE slot_name = {slot:text}
  AND (fails_over = 'false' OR EXISTS (SELECT FROM pg_replication_slots WHERE slot_type = 'physical')
       OR EXISTS (SELECT FROM pg_stat_replication WHERE pid NOT IN (SELECT coalesce(active_pid, 0) FROM pg_replication_slots)));

-- name: standby_positions
-- It has no row unless some are listed. The server waits for a listed slot that does not exist, too.
SELECT CASE WHEN pg_is_in_recovery() THEN 0 ELSE pg_current_wal_flush_lsn() - '0/0' END::bigint AS written,
       min(coalesce(restart_lsn - '0/0', 0))::bigint AS replicated,
       string_agg(listed, ', ' ORDER BY listed) FILTER (WHERE active IS NOT TRUE) AS absent
FROM unnest(string_to_array(lower(translate(current_setting('synchronized_standby_slots', true), ' "', '')), ',')) listed
LEFT JOIN pg_replication_slots ON slot_name = listed
HAVING count(*) > 0;

-- name: slot_record
SELECT backlog_to FROM {table_cdc};

-- name: slot_progress
SELECT (pg_current_wal_flush_lsn() - '0/0')::bigint AS written, coalesce(confirmed_flush_lsn - '0/0', 0)::bigint AS confirmed, active
FROM pg_replication_slots WHERE slot_name = {slot:text};

-- name: count_unread
-- `count_only_in_log`, in the crate for CDC, describes the layout.
-- In an insert the event id is at byte 27, and at byte 70 is the version, which
-- is not 0 in a relay's own copy. With `only_failed`, a message counts only if it has a row that is parked or dead.
-- A source table's row always counts, because its event id cannot be read here.
SELECT count(*)
FROM pg_logical_slot_peek_binary_changes({slot:text}, NULL, NULL, 'proto_version', '1', 'publication_names', {slot:text}, 'binary', 'true',
                                         'messages', 'true'),
     LATERAL (SELECT get_byte(data, 0) = ascii('M') AS is_emitted, get_byte(data, 0) = ascii('I') AS is_insert) kind,
     LATERAL (SELECT substring(data FROM CASE WHEN is_emitted THEN 32 + length({slot:text}) ELSE 27 END FOR 16) AS logged_id) id
WHERE CASE WHEN is_insert AND substring(data FROM 2 FOR 4) <> oidsend('{table}'::regclass) THEN true
           WHEN is_insert AND substring(data FROM 70 FOR 4) = int4send(0)
             OR is_emitted AND substring(data FROM 11 FOR length({slot:text}) + 1) = textsend({slot:text}) || decode('00', 'hex')
           THEN {if only_failed}(SELECT state > 0 FROM {table} WHERE event_id = rpad(encode(logged_id, 'hex'), 32, '0')::uuid){else}true{end} END;

-- name: listed_rows
-- A delayed row does not count as fresh, because the relay takes its deletion for a cancellation.
SELECT l.id, l.stamp, l.version,
       coalesce((SELECT state = 0 AND published_at IS NULL AND deliver_at IS NULL FROM {table} o WHERE o.id = l.id), false) AS is_fresh
FROM unnest({id:ints}, {stamp:ints}, {version:ints}) l(id, stamp, version);

-- name: secret_readers
SELECT rolname || ' can read the secret of log-only messages, and so forge one; run REVOKE ALL ON {table_signing} FROM ' || oid::regrole
       || ', or, if the relay''s role owns it, ALTER TABLE {table_signing} ENABLE ROW LEVEL SECURITY'
FROM pg_roles WHERE rolcanlogin AND EXISTS (SELECT FROM {table_signer} WHERE slot IS NOT NULL)
  AND has_any_column_privilege(oid, '{table_signing}', 'SELECT') AND NOT has_any_column_privilege(oid, '{table}', 'INSERT')
  AND (rolbypassrls OR NOT (SELECT relrowsecurity FROM pg_class c WHERE c.oid = '{table_signing}'::regclass))
ORDER BY rolname LIMIT 1;
