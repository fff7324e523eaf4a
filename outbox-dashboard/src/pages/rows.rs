//! Messages as a table shows them.

use txoutbox_core::admin::{Entry, State};
use txoutbox_core::printable;

use crate::masking::{Masking, Sensitive};
use crate::params::Params;
use crate::visit::Visit;
use crate::watch::Member;

pub(super) struct Linked {
    pub text: String,
    pub link: Option<Params>,
}

pub(super) struct Row {
    /// The entry, without its keys and its error.
    pub entry: Entry,
    pub id: Linked,
    pub topic: String,
    pub event_type: Option<String>,
    pub key: Option<Linked>,
    pub order_key: Option<Linked>,
    pub error: Option<String>,
    /// What the consumers in its database have done with it.
    pub receipts: Vec<Linked>,
}

impl Row {
    pub(super) fn new(visit: &Visit, member: &Member, entry: Entry) -> Self {
        Self::showing(visit, member, entry, visit.masking(member))
    }

    pub(super) fn showing(visit: &Visit, member: &Member, mut entry: Entry, masking: Masking<'_>) -> Self {
        let home = visit.home(member);
        let keys = [("key_of", entry.key.take()), ("order_key_of", entry.order_key.take())];
        let [key, order_key] = keys.map(|(of_event, key)| {
            let key = key?;
            let page = home.with("view", "key");
            let is_hidden = visit.site.mask.is_some() || key.is_empty();
            let link = if is_hidden { page.with(of_event, &entry.event_id) } else { page.with("key", &key) };
            Some(Linked { text: masking.show(Sensitive::Key, &key), link: visit.user.as_ref().map(|_| link) })
        });
        let link = Some(home.with("id", &entry.event_id));
        let id = if masking.hides_id(&entry.event_id) {
            Linked { text: masking.show(Sensitive::Key, &entry.event_id), link: None }
        } else if entry.event_id.trim().is_empty() {
            Linked { text: "(blank id)".to_owned(), link }
        } else {
            Linked { text: printable(&entry.event_id), link }
        };
        Self {
            id,
            topic: printable(&entry.topic),
            event_type: entry.event_type.as_deref().map(printable),
            key,
            order_key,
            error: entry.last_error.take().map(|error| masking.show(Sensitive::Error, &error)),
            receipts: Vec::new(),
            entry,
        }
    }

    /// How a form names it. An action then finds out if it has moved on.
    pub(super) fn as_seen(&self) -> String {
        format!("{} {}", self.entry.state, self.entry.event_id)
    }

    pub(super) fn can_be_retried(&self) -> bool {
        matches!(self.entry.state, State::Dead | State::Failing | State::Skipped | State::Early)
    }

    pub(super) fn can_be_amended(&self) -> bool {
        matches!(self.entry.state, State::Dead | State::Failing | State::Skipped)
    }

    pub(super) fn is_published(&self) -> bool {
        self.entry.state == State::Published
    }
}

/// One page of rows.
pub(super) struct Rows {
    pub rows: Vec<Row>,
    /// The next page.
    pub older: Option<Params>,
}

impl Rows {
    pub(super) fn any_can_be_retried(&self) -> bool {
        self.rows.iter().any(Row::can_be_retried)
    }

    pub(super) fn any_published(&self) -> bool {
        self.rows.iter().any(Row::is_published)
    }

    /// `found` has one row more than `limit` if there is a next page.
    pub(super) fn new(visit: &Visit, member: &Member, found: Vec<Entry>, limit: usize) -> Self {
        let last = found.get(limit - 1).filter(|_| found.len() > limit);
        Self {
            older: last.map(|last| visit.params.without("done").with("before", last.id)),
            rows: found.into_iter().take(limit).map(|entry| Row::new(visit, member, entry)).collect(),
        }
    }
}
