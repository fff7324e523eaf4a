//! Where a row stands among its key's events, from the time that a relay reads it.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::link::{Entry, Link};
use crate::store::RowId;

/// One key's events in one relay. It lives as long as any of them is in memory, or has a link that is not written.
#[derive(Debug)]
pub(crate) struct Chain {
    pub key_hash: i64,
    /// The link of the last event that the broker has acknowledged to this relay.
    pub acknowledged: Mutex<Option<Link>>,
}

/// What a row's link is made from.
#[derive(Clone, Debug)]
pub(crate) enum Step {
    /// The row is sent for the first time.
    Next {
        chain: Arc<Chain>,
        /// The key's tail, as the store had it after the row was read.
        stored: Option<Link>,
        row: RowId,
        place: i64,
        /// Predecessors that were sent before this have expired.
        oldest: i64,
    },
    /// The row was sent before, with this link.
    Again(Link),
}

impl Step {
    /// The link of this row's event. `run` has that of the event before it in the same send, and gets this one.
    pub(crate) fn link(&self, id: &str, topic: &str, sent_at: i64, run: &mut Option<Link>) -> Link {
        match self {
            Self::Again(link) => link.sent_again(sent_at),
            Self::Next { chain, stored, place, oldest, .. } => {
                let ours = run.take().or_else(|| chain.acknowledged.lock().clone());
                // The stored tail is ahead if another relay has sent some of the key's events.
                let tail = stored.iter().chain(&ours).max_by_key(|tail| tail.highest());
                run.insert(Link::after(tail, Entry { id, topic, place: *place, sent_at }, *oldest)).clone()
            }
        }
    }
}
