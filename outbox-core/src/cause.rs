//! What a message gets from the event whose handler enqueues it: two headers, and an id that is the same each time.
//!
//! A handler runs again when its database is restored. Its messages then have their earlier ids, so the next service
//! drops them as repeats.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use uuid::{Builder, Uuid};

use crate::Event;

tokio::task_local! {
    static HANDLING: Handling;
}

/// One run of a handler.
pub(crate) struct Handling {
    /// The consumer's, so that two consumers of one event derive different ids.
    identity: Arc<str>,
    /// It tells a call from the transaction that follows it.
    step: &'static str,
    /// A handler of batches has none.
    event: Option<Event>,
    /// How many messages have had each digest.
    ordinals: Mutex<HashMap<[u8; 32], u64>>,
}

impl Handling {
    pub(crate) fn new(identity: &Arc<str>, step: &'static str, event: Option<&Event>) -> Self {
        Self { identity: Arc::clone(identity), step, event: event.cloned(), ordinals: Mutex::default() }
    }

    pub(crate) fn around<F: Future>(self, handler: F) -> impl Future<Output = F::Output> {
        HANDLING.scope(self, handler)
    }

    fn derive_id(&self, cause: &Event, new: &Event) -> Uuid {
        let cause_id = cause.id().parse::<Uuid>().ok();
        // An id that is no UUID may be used again for another event, once its marker has expired.
        let contents = cause.payload().filter(|_| cause_id.is_none()).map_or(&[][..], |payload| payload);
        let texts = [&self.identity, self.step, cause.id(), new.topic()];
        let optional = [new.event_type(), new.key()].map(Option::unwrap_or_default);
        let mut hasher = Sha256::new();
        for part in texts.into_iter().chain(optional).map(str::as_bytes).chain([contents]) {
            hasher.update((part.len() as u64).to_be_bytes());
            hasher.update(part);
        }
        let mut ordinals = self.ordinals.lock();
        let ordinal = ordinals.entry(hasher.clone().finalize().into()).or_default();
        *ordinal += 1;
        let digest: [u8; 32] = hasher.chain_update(ordinal.to_be_bytes()).finalize().into();

        let mut bytes: [u8; 16] = std::array::from_fn(|at| digest[at]);
        // The cause's time keeps the outbox's index compact.
        match cause_id.filter(|id| id.get_version() == Some(uuid::Version::SortRand)) {
            Some(id) => {
                bytes[..6].copy_from_slice(&id.as_bytes()[..6]);
                Builder::from_random_bytes(bytes).with_version(uuid::Version::SortRand).into_uuid()
            }
            None => Builder::from_custom_bytes(bytes).into_uuid(),
        }
    }
}

/// Adds the headers to a new event, and derives its id if a handler is running. `named` is a cause that the writer gave.
pub(crate) fn attribute(mut new: Event, named: Option<Event>) -> (Event, Option<Uuid>) {
    let handled = || HANDLING.try_with(|handling| handling.event.clone()).ok().flatten();
    let Some(cause) = named.or_else(handled) else { return (new, None) };
    for (name, value) in
        [(Event::CORRELATION_HEADER, cause.correlation_id()), (Event::CAUSATION_HEADER, cause.id())]
    {
        if new.header(name).is_none() {
            new = new.with_header(name, value);
        }
    }
    let event_id = HANDLING.try_with(|handling| handling.derive_id(&cause, &new)).ok();
    (new, event_id)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Events that are in flight during an upgrade must get the same ids after it.
    #[test]
    fn derived_ids_never_change() {
        let handling = Handling::new(&"identity".into(), "", None);
        let new = Event::new("", "orders").with_event_type("Paid").with_key("7");
        let ids = ["01b94c5e-6a00-7c1e-9f0a-3d5b7e2a41c8", "01b94c5e-6a00-7c1e-9f0a-3d5b7e2a41c8", "17"]
            .map(|cause| handling.derive_id(&Event::new(cause, "t"), &new).to_string());
        assert_eq!(
            ids,
            [
                "01b94c5e-6a00-7ede-a7e1-080f1ef37346",
                "01b94c5e-6a00-7edd-86c2-94ac4a7aa025",
                "26e23fd5-b9cf-822b-a3b8-5569ff080163"
            ]
        );
    }
}
