//! PostgreSQL's own health: snapshots, vacuum, and the replication slot.

use txoutbox_core::Result;
use txoutbox_core::admin::SlotStatus;
use txoutbox_sql::dialect::{Database, Dialect};
use txoutbox_sql::{Finding, Severity};

use crate::Postgres;
use crate::dialect::{regclass, sequence, slot_name};

const MUCH_LOG: u64 = 1 << 30;

pub(crate) async fn slot(database: &Database<Postgres>) -> Result<Option<SlotStatus>> {
    let sql = format!(
        "SELECT slot_name::text, active::int, (wal_status = 'lost' OR restart_lsn IS NULL)::int,
                (pg_current_wal_lsn() - confirmed_flush_lsn)::bigint, (pg_current_wal_lsn() - restart_lsn)::bigint
         FROM pg_replication_slots WHERE slot_name = {} AND NOT pg_is_in_recovery()",
        slot_name(&database.table)
    );
    let slots = database.select(&sql, |mut record| {
        let mut slot = SlotStatus::default();
        (slot.name, slot.active, slot.lost) = (record.text(), record.int() == 1, record.int() == 1);
        (slot.lag_bytes, slot.retained_bytes) = (record.count(), record.count());
        slot
    });
    Ok(slots.await?.pop())
}

/// Whether the outbox's publication has `table`.
pub(crate) async fn is_published(database: &Database<Postgres>, table: &str) -> Result<bool> {
    let sql = format!(
        "SELECT 1 FROM pg_publication_rel r JOIN pg_publication p ON p.oid = r.prpubid
         WHERE pubname = {} AND prrelid = to_regclass({})",
        slot_name(&database.table),
        Postgres::text(table)
    );
    Ok(database.int(&sql).await?.is_some())
}

/// Like [`slot`], and a slot is lost too if someone has dropped it or its publication. A polling relay
/// may lack the right to tell.
pub(crate) async fn expected_slot(database: &Database<Postgres>) -> Result<Option<SlotStatus>> {
    if let Some(mut found) = slot(database).await? {
        found.lost |= !is_published(database, &database.name("")).await?;
        return Ok(Some(found));
    }
    let record = database.name("_cdc");
    let may_look =
        format!("SELECT 1 WHERE has_table_privilege('{record}', 'SELECT') AND NOT pg_is_in_recovery()");
    if database.int(&may_look).await?.is_none() {
        return Ok(None);
    }
    let sql = format!(
        "SELECT name FROM (SELECT {} AS name FROM {record}) expected
         WHERE NOT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = name)",
        slot_name(&database.table)
    );
    let dropped = database.select(&sql, |mut record| {
        let mut slot = SlotStatus::default();
        (slot.name, slot.lost) = (record.text(), true);
        slot
    });
    Ok(dropped.await?.pop())
}

pub(crate) async fn diagnose(database: &Database<Postgres>) -> Result<Vec<Finding>> {
    let (table, sequence) = (regclass(&database.table), sequence(&database.table));
    let [archive, extend, trim] =
        ["_archive", "_extend_archive", "_trim_archive"].map(|suffix| database.name(suffix));
    // Each query selects the fault and its fix, or nothing.
    let checks = [
        (
            "primary",
            Severity::Problem,
            "takes writes",
            "SELECT 'the server is read-only; connect to the primary'
             WHERE pg_is_in_recovery() OR current_setting('default_transaction_read_only')::boolean"
                .to_owned(),
        ),
        (
            "sequence",
            Severity::Problem,
            "hands out ids in order",
            format!(
                "SELECT 'it caches ids, which breaks key order; run ALTER SEQUENCE ' || seqrelid::regclass || ' CACHE 1'
                 FROM pg_sequence WHERE seqrelid = {sequence} AND seqcache > 1"
            ),
        ),
        (
            "scan floor",
            Severity::Warning,
            "available",
            format!(
                "SELECT 'polling will slow down under an old snapshot; run GRANT SELECT ON SEQUENCE ' || {sequence}
                        || ' TO ' || current_user WHERE NOT has_sequence_privilege({sequence}, 'SELECT,USAGE')"
            ),
        ),
        (
            "archive",
            Severity::Ok,
            "this role may use it",
            format!(
                "SELECT 'this role may not use it; for --after-publish archive, run GRANT INSERT ON {archive}; \
                         GRANT EXECUTE ON FUNCTION {extend}, {trim}'
                 WHERE NOT (has_table_privilege('{archive}', 'INSERT') AND has_function_privilege('{extend}()', 'EXECUTE')
                            AND has_function_privilege('{trim}(timestamptz)', 'EXECUTE'))"
            ),
        ),
        (
            "transactions",
            Severity::Warning,
            "none open for over a minute",
            "SELECT 'process ' || pid || ' has held a transaction or snapshot for ' || date_trunc('second', now() - xact_start)
                    || ', so vacuum cannot remove settled rows; end it, or run SELECT pg_terminate_backend(' || pid || ')'
             FROM pg_stat_activity WHERE xact_start < now() - interval '1 minute' AND datname = current_database()
               AND backend_type = 'client backend' AND (backend_xmin IS NOT NULL OR backend_xid IS NOT NULL)
             UNION ALL
             SELECT 'the prepared transaction ' || quote_literal(gid) || ' is over a minute old; commit it or roll it back'
             FROM pg_prepared_xacts WHERE prepared < now() - interval '1 minute' AND database = current_database()
             UNION ALL
             SELECT 'not checked for process ' || pid || ', of another role; that needs GRANT pg_read_all_stats'
             FROM pg_stat_activity WHERE backend_type IS NULL AND usesysid IS NOT NULL AND datname = current_database()
               AND (backend_xmin IS NOT NULL OR backend_xid IS NOT NULL)"
                .to_owned(),
        ),
        (
            "vacuum",
            Severity::Warning,
            "keeps up",
            format!(
                "SELECT 'autovacuum is off for the table; turn it on' FROM pg_class
                 WHERE oid = {table} AND (NOT current_setting('autovacuum')::boolean
                    OR array_to_string(reloptions, ',') ~* 'autovacuum_enabled=(f|off|0)')
                 UNION ALL
                 SELECT n_dead_tup || ' dead row versions; run VACUUM ' || relid::regclass || ', and give autovacuum more time'
                 FROM pg_stat_all_tables WHERE relid = {table} AND n_dead_tup > greatest(n_live_tup, 1000000)"
            ),
        ),
    ];
    let mut findings = Vec::new();
    for (check, severity, fine, sql) in checks {
        let fault = database.select(&sql, |mut record| record.text()).await?.into_iter().next();
        findings.push(Finding::new(check, severity, fault, fine));
    }
    findings.extend(expected_slot(database).await?.map(slot_finding));
    Ok(findings)
}

fn slot_finding(SlotStatus { name, active, lost, lag_bytes, retained_bytes, .. }: SlotStatus) -> Finding {
    let state = format!("{name} lags by {lag_bytes} bytes and retains {retained_bytes} bytes of log");
    let fault = if lost {
        Some(format!("{name} is lost; run `outbox remove-slot`, then start the relay"))
    } else if !active {
        Some(format!(
            "{state}, and nothing reads it; start `outbox relay --source cdc`, or run `outbox remove-slot`"
        ))
    } else {
        (retained_bytes > MUCH_LOG).then(|| format!("{state}; check the relay's log and long transactions"))
    };
    Finding::new("slot", if lost { Severity::Problem } else { Severity::Warning }, fault, &state)
}
