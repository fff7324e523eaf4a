//! The messages that an operator was asked to confirm. The action takes these, and none that has come to match since.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use txoutbox_core::admin::{Filter, Repair};
use txoutbox_core::{Admin, Result, Uuid};

/// Their ids are kept in memory, so one confirmation has at most this many.
pub(crate) const MOST_MESSAGES: usize = 250_000;
const MOST_MESSAGES_IN_ALL: usize = 2 * MOST_MESSAGES;
const MOST_KEPT: usize = 64;
/// A confirmation lasts this long after its page was last shown.
const MEMORY: Duration = Duration::from_secs(1800);
const PAGE: usize = 1000;

pub(crate) struct Confirmation {
    /// How its form names it.
    pub id: String,
    pub repair: Repair,
    pub filter: Filter,
    /// The newest message comes first.
    pub event_ids: Vec<String>,
}

impl Confirmation {
    /// Lists the messages of `filter`, whose states the repair must all take. `None` if there are too many.
    pub(crate) async fn count(admin: &dyn Admin, repair: Repair, filter: Filter) -> Result<Option<Self>> {
        let mut event_ids = Vec::new();
        let mut before = None;
        loop {
            let page = admin.list(&filter, before, PAGE).await?;
            let is_last = page.len() < PAGE;
            before = page.last().map(|entry| entry.id);
            event_ids.extend(page.into_iter().map(|entry| entry.event_id));
            if event_ids.len() > MOST_MESSAGES {
                return Ok(None);
            } else if is_last {
                return Ok(Some(Self { id: Uuid::now_v7().to_string(), repair, filter, event_ids }));
            }
        }
    }

    pub(crate) fn messages(&self) -> u64 {
        self.event_ids.len() as u64
    }

    /// Filters that together select those of its messages that still match, in the order to repair them in.
    pub(crate) fn batches(&self) -> impl Iterator<Item = Filter> {
        let mut batches = Vec::from_iter(self.event_ids.chunks(PAGE));
        // A replay must keep each key's order. A discard goes backwards, or it would release a key's later messages.
        if self.repair != Repair::Discard {
            batches.reverse();
        }
        batches.into_iter().map(|event_ids| {
            let mut batch = Filter::events_named(event_ids).states(&self.filter.states);
            batch.topic.clone_from(&self.filter.topic);
            batch.key.clone_from(&self.filter.key);
            batch.error.clone_from(&self.filter.error);
            batch
        })
    }
}

struct Kept {
    outbox: String,
    /// Tells the page that shows it from other pages.
    page: String,
    confirmation: Arc<Confirmation>,
    shown: Instant,
}

/// The confirmations, the oldest first.
#[derive(Default)]
pub(crate) struct Confirmations(Mutex<VecDeque<Kept>>);

impl Confirmations {
    /// The one that this page has shown before, so that a refresh does not count again.
    pub(crate) fn shown_on(&self, outbox: &str, page: &str) -> Option<Arc<Confirmation>> {
        let mut all = self.current();
        let kept = all.iter_mut().find(|kept| kept.outbox == outbox && kept.page == page)?;
        kept.shown = Instant::now();
        Some(Arc::clone(&kept.confirmation))
    }

    pub(crate) fn keep(&self, outbox: &str, page: String, confirmation: Arc<Confirmation>) {
        let mut all = self.current();
        all.push_back(Kept { outbox: outbox.to_owned(), page, confirmation, shown: Instant::now() });
        while all.len() > MOST_KEPT
            || all.iter().map(|kept| kept.confirmation.event_ids.len()).sum::<usize>() > MOST_MESSAGES_IN_ALL
        {
            all.pop_front();
        }
    }

    /// A confirmation serves once, since a second replay would send its messages a third time.
    pub(crate) fn take(&self, outbox: &str, repair: Repair, id: &str) -> Option<Arc<Confirmation>> {
        let is_it = |kept: &Kept| {
            kept.outbox == outbox && kept.confirmation.repair == repair && kept.confirmation.id == id
        };
        let mut all = self.current();
        let taken = Arc::clone(&all.iter().find(|kept| is_it(kept))?.confirmation);
        all.retain(|kept| !is_it(kept));
        Some(taken)
    }

    fn current(&self) -> parking_lot::MutexGuard<'_, VecDeque<Kept>> {
        let mut all = self.0.lock();
        all.retain(|kept| kept.shown.elapsed() < MEMORY);
        all
    }
}
