-- The schema, and the database's health. A statement named `check_…` selects a fault and its fix, or nothing.

-- name: migrate
SET LOCAL lock_timeout = '60s'; SET LOCAL enable_seqscan = on; SET LOCAL enable_hashjoin = on; SET LOCAL enable_sort = on;
SELECT pg_advisory_xact_lock(hashtextextended('txoutbox migration of {name}', 0))::text;
-- A migration that is repeated would set the version back.
DO $$
BEGIN
    IF (SELECT version FROM {table_schema}) >= {version:int} THEN
        RAISE 'another process has run this migration';
    END IF;
EXCEPTION WHEN undefined_table THEN
END $$;
{migration:sql}

-- name: refusals
-- Row-level security hides rows with no error. It does no harm where the role's policies are just `true`.
SELECT format('row-level security hides rows of %1$s from the role %2$I; run CREATE POLICY txoutbox ON %1$s TO %2$I USING (true), and exempt the role from any restrictive policy',
              needed.relation, current_user)
FROM (VALUES {if other}(to_regclass(concat(quote_ident({in_schema:text}) || '.', quote_ident({other:text}))), 'r')
             {else}(to_regclass('{table}'), 'r'), (to_regclass('{table}'), 'w'), (to_regclass('{table}'), 'd'),
                   (to_regclass('{table_schema}'), 'r'), (to_regclass('{table_relays}'), 'r'), (to_regclass('{table_pauses}'), 'r'),
                   ((SELECT inhparent::regclass FROM pg_inherits
                     WHERE inhparent = to_regclass('{table_archive}') AND has_table_privilege(inhparent, 'SELECT') LIMIT 1), 'r'){end}
     ) needed(relation, command)
WHERE row_security_active(needed.relation) AND (
    SELECT bool_or(polpermissive AND passes) AND bool_and(polpermissive OR passes)
    FROM pg_policy, LATERAL (SELECT coalesce(pg_get_expr(polqual, polrelid) = 'true', NOT polpermissive) AS passes) p
    WHERE polrelid = needed.relation AND polcmd::text IN ('*', needed.command)
      AND EXISTS (SELECT FROM unnest(polroles) r WHERE CASE WHEN r = 0 THEN true ELSE pg_has_role(r, 'USAGE') END)) IS NOT TRUE
LIMIT 1;

-- name: sequence_settings_fault
SELECT CASE WHEN seqrelid IS NULL THEN format('the ids of %s come from no sequence of its own, so key order can break; make id an identity column',
                                              {relation:text})
            ELSE format('the sequence %s %s, so a later message can get a lower id and break key order; run ALTER SEQUENCE %1$s CACHE 1 INCREMENT 1 NO CYCLE',
                        seqrelid::regclass, CASE WHEN seqcache > 1 THEN 'caches ids' WHEN seqcycle THEN 'cycles' ELSE 'counts down' END) END
FROM pg_get_serial_sequence({relation:text}, 'id') s LEFT JOIN pg_sequence ON seqrelid = s::regclass
WHERE seqrelid IS NULL OR seqcache > 1 OR seqincrement < 0 OR seqcycle;

-- name: doubtful_sequence
-- One that was restarted has no last value, so `sequence_behind` reads the sequence itself.
SELECT s::text FROM CAST(pg_get_serial_sequence({relation:text}, 'id') AS regclass) s
WHERE CASE WHEN has_sequence_privilege(s, 'SELECT') AND NOT pg_is_in_recovery()
           THEN (SELECT true FROM {relation:sql} WHERE id > (SELECT coalesce(pg_sequence_last_value(s), 0)) ORDER BY id LIMIT 1) END;

-- name: sequence_behind
SELECT format('the sequence is behind the ids in the table, as after a restore, so inserts will fail and order can break; run SELECT setval(%L, max(id)) FROM %s',
              {sequence:text}, {relation:text})
FROM {sequence:sql}
WHERE (SELECT 1 FROM {relation:sql} WHERE id > last_value - (NOT is_called)::int {if only_unpublished}AND (published_at IS NULL) IS TRUE{end}
       ORDER BY id LIMIT 1) = 1;

-- name: check_indexes
SELECT string_agg('{name}' || suffix, ', ') || ' missing or invalid; create it as `outbox migrate --print` shows'
FROM unnest(ARRAY['_unpublished', '_published', '_held', '_due']) suffix
WHERE NOT EXISTS (SELECT FROM pg_index JOIN pg_class c ON c.oid = indexrelid
                  WHERE indrelid = '{table}'::regclass AND indisvalid AND relname = '{name}' || suffix)
HAVING count(*) > 0;

-- name: check_durability
SELECT 'the table is UNLOGGED, so a crash empties it; run ALTER TABLE {table} SET LOGGED'
FROM pg_class WHERE oid = '{table}'::regclass AND relpersistence <> 'p';

-- name: check_scan_floor
SELECT 'polling will slow down under an old snapshot, and the sequence is not checked against the table; run GRANT SELECT ON SEQUENCE '
       || s || ' TO ' || current_user
FROM pg_get_serial_sequence('{table}', 'id') s WHERE NOT has_sequence_privilege(s, 'SELECT');

-- name: check_archive
SELECT 'this role may not use it; for --after-publish archive, run GRANT INSERT ON {table_archive}; GRANT EXECUTE ON FUNCTION {table_extend_archive}, {table_trim_archive}'
WHERE NOT (has_table_privilege('{table_archive}', 'INSERT') AND has_function_privilege('{table_extend_archive}()', 'EXECUTE')
           AND has_function_privilege('{table_trim_archive}(timestamptz)', 'EXECUTE'));

-- name: check_vacuum
SELECT 'autovacuum is off for the table; turn it on' FROM pg_class
WHERE oid = '{table}'::regclass
  AND (NOT current_setting('autovacuum')::boolean OR array_to_string(reloptions, ',') ~* 'autovacuum_enabled=(f|off|0)')
UNION ALL
SELECT n_dead_tup || ' dead row versions; run VACUUM ' || relid::regclass || ', and give autovacuum more time'
FROM pg_stat_all_tables WHERE relid = '{table}'::regclass AND n_dead_tup > greatest(n_live_tup, 1000000);

-- name: add_notify
CREATE OR REPLACE FUNCTION {table_notify}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NOTIFY txoutbox_{name}; RETURN NULL; END $$;
CREATE OR REPLACE TRIGGER txoutbox_{name} AFTER INSERT ON {table} EXECUTE FUNCTION {table_notify}();

-- name: drop_notify
DROP FUNCTION IF EXISTS {table_notify} CASCADE;

-- name: lost_triggers
-- A table that was only renamed takes its trigger along, and still feeds the outbox.
SELECT source_schema || '.' || source_name AS source,
       CASE WHEN t.disabled THEN 'has our trigger disabled' WHEN c.oid IS NULL THEN 'is gone'
            WHEN t.present THEN 'has a child table, which lacks our trigger' ELSE 'has lost our trigger' END AS cause
FROM {table_adoptions}
     LEFT JOIN pg_class c ON relname = source_name::name AND relnamespace::regnamespace::text = source_schema,
     LATERAL (SELECT bool_or(tgenabled NOT IN ('O', 'A')) AS disabled, bool_or(c.oid IS NULL OR tgrelid = c.oid) AS present
              FROM pg_trigger WHERE tgname = trigger_name::name) t
WHERE t.disabled OR t.present IS NOT TRUE OR relkind = 'r' AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid);
