//! Replacing a payload.

use txoutbox_core::admin::{Action, Actor, Filter, NO_PROGRESS, Repair, State};
use txoutbox_core::{Error, ErrorKind, Result, limits};

use super::repair;
use super::scans::scans;
use crate::dialect::Dialect;
use crate::holes;
use crate::operations::id_and_stamp;
use crate::store::SqlStore;

/// A failing row changes at each attempt.
const TRIES: usize = 5;

pub(super) async fn run<D: Dialect>(
    store: &SqlStore<D>,
    by: &Actor,
    event_id: &str,
    payload: &[u8],
) -> Result<bool> {
    if payload.len() > limits::PAYLOAD_BYTES {
        let message = format!("the payload is over the limit of {} bytes", limits::PAYLOAD_BYTES);
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    let database = store.checked().await?;
    let event = Filter::events_named([event_id]);
    // A row in any other state may be in a relay's memory, with its old payload.
    let amendable = event.clone().states(&[State::Dead, State::Failing, State::Skipped]);
    let mut trail = database.begin_trail(by, Action::Amend, event.summary()).await?;
    for _ in 0..TRIES {
        let Some(scan) = scans(database, &amendable, &[]).pop() else { break };
        let Some(row) = database.list(&scan, 1, false).await?.pop() else { return Ok(false) };
        let holes = holes![
            id = id_and_stamp(row.reference.id).0,
            version = i64::from(row.reference.version),
            bytes = payload.len(),
            payload
        ];
        if database.change_on_record("amend", &holes, &mut trail).await? > 0 {
            let mut trail = database.begin_trail(by, Action::Retry, event.summary()).await?;
            return repair::run(store, Repair::Retry, &amendable, NO_PROGRESS, &mut trail)
                .await
                .map(|_| true);
        }
    }
    Err(Error::new(ErrorKind::Conflict, "the event keeps changing, so it is not amended; try again"))
}
