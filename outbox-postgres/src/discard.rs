//! Discarding beside a replication slot.
//!
//! Deleting a row does not take its message out of the log, and a log-only message has no row to delete. So a discard
//! waits until the slot has passed what was committed before it. Each such message is then published or parked, and
//! is not read again.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use txoutbox_core::admin::State;
use txoutbox_core::{Error, ErrorKind, Result};
use txoutbox_sql::database::Database;
use txoutbox_sql::holes;
use txoutbox_sql::operations::{References, id_and_stamp, reference};
use txoutbox_sql::record::Record;

use crate::postgres::Postgres;
use crate::slot_status;

const LOOK_INTERVAL: Duration = Duration::from_millis(50);
const LONGEST_STANDSTILL: Duration = Duration::from_secs(5);
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// What to do when no relay reads the slot.
const START_A_RELAY: &str =
    "start the CDC relay and discard again; to keep it from sending them, first run `outbox pause TOPIC`";

struct Progress {
    written: i64,
    confirmed: i64,
    is_read: bool,
}

/// Fails unless no message that is, or would be, in one of `states` can still come from the log.
pub(crate) async fn wait_for_the_slot(database: &Database<Postgres>, states: &[State]) -> Result<()> {
    if states.iter().all(|state| *state == State::Published) {
        return Ok(());
    }
    let Some(slot) = readable_slot(database).await? else { return Ok(()) };
    let Some(mut last) = progress(database, &slot).await? else { return Ok(()) };
    let awaited = last.written;
    let began = Instant::now();
    let mut moved = began;
    if last.is_read && last.confirmed < awaited {
        txoutbox_core::tracing::info!("waiting for the CDC relay to get past the latest messages");
    }
    while last.confirmed < awaited {
        if !last.is_read {
            match refuse_unread(database, &slot, states).await {
                // A relay has just taken the slot.
                Err(error) if error.kind() == ErrorKind::Unavailable => {}
                result => return result,
            }
        }
        if moved.elapsed() > LONGEST_STANDSTILL || began.elapsed() > LONGEST_WAIT {
            return Err(refusal(
                "the CDC relay has not got past the latest messages in the log, and could send one after its row has \
                 gone; see its log, and discard again once the slot has caught up",
            ));
        }
        sleep(LOOK_INTERVAL).await;
        let Some(now) = progress(database, &slot).await? else { return Ok(()) };
        if now.confirmed > last.confirmed {
            moved = Instant::now();
        }
        last = now;
    }
    Ok(())
}

/// Leaves out the rows that were committed after that wait, and that the relay will send from the log in any case.
pub(crate) async fn without_unread(
    database: &Database<Postgres>,
    rows: &References,
) -> Result<Option<References>> {
    let decode = |record: &mut Record| Ok((reference(record)?, record.get::<bool>("is_fresh")?));
    let mut listed = database.select("listed_rows", &rows.holes([]), decode).await?;
    if listed.iter().any(|(_, is_fresh)| *is_fresh) && readable_slot(database).await?.is_some() {
        // Rows from before the slot are read from the table.
        let backlog_to = database.column("slot_record", &[]).await?.pop().unwrap_or(i64::MAX);
        listed.retain(|(row, is_fresh)| !is_fresh || id_and_stamp(row.id).0 <= backlog_to);
    }
    Ok(References::new(listed.into_iter().map(|(row, _)| (row, ()))))
}

pub(crate) async fn readable_slot(database: &Database<Postgres>) -> Result<Option<String>> {
    let name: String = database.value("slot_name", &[]).await?;
    Ok(slot_status::find(database, &name).await?.filter(|slot| !slot.lost).map(|_| name))
}

async fn progress(database: &Database<Postgres>, slot: &str) -> Result<Option<Progress>> {
    let decode = |record: &mut Record| {
        Ok(Progress {
            written: record.get("written")?,
            confirmed: record.get("confirmed")?,
            is_read: record.get("active")?,
        })
    };
    Ok(database.select("slot_progress", &holes![slot], decode).await?.pop())
}

/// With no relay the slot never catches up, but it is free to be looked into.
async fn refuse_unread(database: &Database<Postgres>, slot: &str, states: &[State]) -> Result<()> {
    // A message that has no row yet has not failed.
    let only_failed =
        states.iter().all(|state| matches!(state, State::Dead | State::Failing | State::Published));
    match database.value::<u64>("count_unread", &holes![slot, only_failed]).await {
        Ok(0) => Ok(()),
        Ok(count) => Err(refusal(&format!(
            "{count} messages are unread in the log, and would be sent with or without a row; {START_A_RELAY}"
        ))),
        Err(error) if error.kind() == ErrorKind::Config => Err(refusal(&format!(
            "messages may be unread in the log, and only a role with REPLICATION can look; {START_A_RELAY}"
        ))),
        Err(error) => Err(error),
    }
}

fn refusal(reason: &str) -> Error {
    Error::new(ErrorKind::Conflict, format!("nothing is discarded: {reason}"))
}
