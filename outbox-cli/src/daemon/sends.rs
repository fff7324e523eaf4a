//! `--until-empty` goes on for as long as anything is sent.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use txoutbox::{Event, Layered, Publisher};

/// How many sends an entry has begun. A send that fails counts too, since it may have had an effect.
#[derive(Default)]
pub(super) struct Sends(Arc<AtomicU64>);

impl Sends {
    pub(super) fn counting(&self, publisher: Arc<dyn Publisher>) -> Arc<dyn Publisher> {
        let count = Arc::clone(&self.0);
        Arc::new(Layered::new(publisher).layer(move |event: Event| {
            count.fetch_add(1, SeqCst);
            std::future::ready(Ok(Some(event)))
        }))
    }

    pub(super) fn count(&self) -> u64 {
        self.0.load(SeqCst)
    }
}
