//! Notices a store that reports a write and does not make it, as a trigger or a row-level policy can
//! cause. The relay would send the same messages without end.

use std::time::Duration;

use tokio::time::Instant;

use crate::store::{Change, Row, RowRef};
use crate::{Error, ErrorKind, Result};

/// A failover or a restore can bring a row back, but not this often.
const MOST_RETURNS: u32 = 5;
const ATTENTION: Duration = Duration::from_secs(2);

/// Watches one settled row at a time. A row that stays is the oldest, so it is soon the one.
#[derive(Default)]
pub(super) struct SettleCheck(Option<Watched>);

struct Watched {
    reference: RowRef,
    /// Parking keeps the version, and the row rightly comes back as due.
    only_fresh: bool,
    returns: u32,
    until: Instant,
}

impl SettleCheck {
    pub(super) fn settled(&mut self, changes: &[(RowRef, Change)], now: Instant) {
        if let Some(watched) = &mut self.0 {
            if watched.returns > 0 && changes.iter().any(|(reference, _)| *reference == watched.reference) {
                watched.until = now + ATTENTION;
            }
            if now < watched.until {
                return;
            }
        }
        self.0 = changes.first().map(|(reference, change)| Watched {
            reference: *reference,
            only_fresh: matches!(change, Change::Park { .. }),
            returns: 0,
            until: now + ATTENTION,
        });
    }

    pub(super) fn read(&mut self, rows: &[Row], fresh: bool) -> Result<()> {
        let Some(watched) = self.0.as_mut().filter(|watched| fresh || !watched.only_fresh) else {
            return Ok(());
        };
        let Some(row) = rows.iter().find(|row| row.reference == watched.reference) else { return Ok(()) };
        watched.returns += 1;
        if watched.returns < MOST_RETURNS {
            return Ok(());
        }
        let which = row.event.as_ref().map_or("a row".to_owned(), |event| format!("event {}", event.id()));
        let message = format!(
            "{which} was settled {MOST_RETURNS} times and is unchanged, so it would be sent without end; look for \
             a trigger, rule or row-level policy on the table, or for reads that go to a replica"
        );
        Err(Error::new(ErrorKind::Schema, message))
    }
}
