//! The state of the replication slot, which an outbox may have however it is relayed.

use txoutbox_core::Result;
use txoutbox_core::admin::SlotStatus;
use txoutbox_sql::database::Database;
use txoutbox_sql::record::Record;
use txoutbox_sql::{Finding, Severity, holes};

use crate::postgres::Postgres;

const MUCH_LOG: u64 = 1 << 30;

/// The slot called `slot`, if there is one.
pub async fn find(database: &Database<Postgres>, slot: &str) -> Result<Option<SlotStatus>> {
    let decode = |record: &mut Record| {
        let mut status = SlotStatus::default();
        status.name = slot.to_owned();
        status.active = record.get("active")?;
        status.lost = record.get("lost")?;
        status.lag_bytes = record.get("lag_bytes")?;
        status.retained_bytes = record.get("retained_bytes")?;
        Ok(status)
    };
    Ok(database.select("slot", &holes![slot], decode).await?.pop())
}

/// Whether the slot's publication has every insert into `relation`.
pub async fn is_published(database: &Database<Postgres>, slot: &str, relation: &str) -> Result<bool> {
    database.exists("is_published", &holes![slot, relation]).await
}

/// The outbox's slot, which is lost too if someone has dropped it or its publication. A polling relay
/// may lack the right to tell.
pub(crate) async fn expected(database: &Database<Postgres>) -> Result<Option<SlotStatus>> {
    let slot: String = database.value("slot_name", &[]).await?;
    if let Some(mut found) = find(database, &slot).await? {
        found.lost |= !is_published(database, &slot, &database.name("")).await?;
        return Ok(Some(found));
    }
    let mut dropped = SlotStatus::default();
    dropped.lost = database.exists("may_read_slot_record", &[]).await?
        && database.exists("slot_was_dropped", &holes![slot = &*slot]).await?;
    dropped.name = slot;
    Ok(dropped.lost.then_some(dropped))
}

/// What `doctor` says of the slot, if there is one.
pub(crate) async fn findings(database: &Database<Postgres>) -> Result<Vec<Finding>> {
    let Some(slot) = expected(database).await? else { return Ok(Vec::new()) };
    let absent =
        database.select("standby_positions", &[], |record| record.get::<Option<String>>("absent")).await?;
    if let Some(absent) = absent.into_iter().flatten().next().filter(|_| !slot.lost) {
        let stall = Finding::new("slot failover", Severity::Problem, Some(waiting_for(&absent)), "");
        return Ok(vec![finding(slot), stall]);
    }
    let fault =
        database.column::<Option<String>>("slot_failover_fault", &holes![slot = &*slot.name]).await?.pop();
    let fine = if fault.is_some() {
        "a failover slot that waits for the standbys; each needs sync_replication_slots, which cannot be seen from here"
    } else {
        "the server has no standby"
    };
    let failover =
        (!slot.lost).then(|| Finding::new("slot failover", Severity::Warning, fault.flatten(), fine));
    let readers = database.column("secret_readers", &[]).await?.pop();
    let forgery = readers.map(|fault| Finding::new("log-only", Severity::Warning, Some(fault), ""));
    Ok([finding(slot)].into_iter().chain(failover).chain(forgery).collect())
}

/// What to say when CDC is held up by the slots of these standbys.
pub fn waiting_for(absent: &str) -> String {
    format!(
        "CDC waits for slots that no standby is connected to ({absent}); start those standbys, or take them out of \
         synchronized_standby_slots"
    )
}

fn finding(SlotStatus { name, active, lost, lag_bytes, retained_bytes, .. }: SlotStatus) -> Finding {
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
