use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};

/// Bounds a publisher's requests, so that topics that hang do not stop the others. One topic gets three
/// quarters of them, and the last eighth goes only to topics that have none.
#[derive(Debug)]
pub struct Permits {
    id: u64,
    requests: usize,
    all: Semaphore,
    /// For the requests of a topic after its first.
    further: Semaphore,
    by_topic: Mutex<HashMap<String, Weak<Share>>>,
}

#[derive(Debug)]
struct Share {
    first: Arc<Semaphore>,
    further: Arc<Semaphore>,
}

/// The right to make one request, until it is dropped.
#[derive(Debug)]
#[must_use]
pub struct Permit<'a> {
    _of_topic: Option<OwnedSemaphorePermit>,
    _of_further: Option<SemaphorePermit<'a>>,
    _of_all: Option<SemaphorePermit<'a>>,
    _share: Arc<Share>,
}

/// How many messages several topics may have in flight together. [`Permits::shared_limit`] makes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SharedLimit {
    id: u64,
    messages: usize,
}

impl SharedLimit {
    /// Whether a topic that has `own` of `all` the messages in flight may send another.
    pub(crate) fn admits(self, own: usize, all: usize) -> bool {
        all < self.messages - if own == 0 { 0 } else { self.messages / 8 }
    }
}

impl Permits {
    /// For this many requests at once, and at least one.
    pub fn new(requests: usize) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let requests = requests.clamp(1, Semaphore::MAX_PERMITS);
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            requests,
            all: Semaphore::new(requests),
            further: Semaphore::new(requests - requests / 4 - 1 + (requests / 8).saturating_sub(1)),
            by_topic: Mutex::default(),
        }
    }

    /// The most requests of one topic.
    pub fn per_topic(&self) -> usize {
        self.requests - self.requests / 4
    }

    /// For [`Publisher::shared_limit`](crate::Publisher::shared_limit), when a request carries up to this
    /// many messages.
    pub fn shared_limit(&self, messages_per_request: usize) -> SharedLimit {
        SharedLimit { id: self.id, messages: self.requests.saturating_mul(messages_per_request.max(1)) }
    }

    /// Waits until a request for `topic` may start.
    pub async fn acquire(&self, topic: &str) -> Permit<'_> {
        let share = self.share_of(topic);
        let further = async {
            (Arc::clone(&share.further).acquire_owned().await.ok(), self.further.acquire().await.ok())
        };
        let (_of_topic, _of_further) = tokio::select! {
            biased;
            first = Arc::clone(&share.first).acquire_owned() => (first.ok(), None),
            further = further => further,
        };
        Permit { _of_topic, _of_further, _of_all: self.all.acquire().await.ok(), _share: share }
    }

    fn share_of(&self, topic: &str) -> Arc<Share> {
        let mut by_topic = self.by_topic.lock().unwrap_or_else(PoisonError::into_inner);
        by_topic.get(topic).and_then(Weak::upgrade).unwrap_or_else(|| {
            if by_topic.len() == by_topic.capacity() {
                by_topic.retain(|_, share| share.strong_count() > 0);
            }
            let [first, further] = [1, self.per_topic() - 1].map(|permits| Arc::new(Semaphore::new(permits)));
            let share = Arc::new(Share { first, further });
            by_topic.insert(topic.to_owned(), Arc::downgrade(&share));
            share
        })
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn topics_leave_room_for_others_and_idle_topics_are_forgotten() {
        let permits = Permits::new(8);
        let take_all = |topic| Vec::from_iter(std::iter::from_fn(|| permits.acquire(topic).now_or_never()));
        let taken = ["hangs", "other", "third"].map(take_all);
        assert_eq!(taken.each_ref().map(Vec::len), [6, 1, 1]);
        drop(taken);
        assert_eq!(take_all("third").len(), 6);

        for topic in 0..1000 {
            drop(permits.acquire(&topic.to_string()).now_or_never().unwrap());
        }
        assert!(permits.by_topic.lock().unwrap().len() < 16);
    }
}
