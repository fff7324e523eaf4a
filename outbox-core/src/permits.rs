use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};

/// Bounds a publisher's requests, and keeps a quarter of them from any one topic, so that a topic
/// that hangs does not stop the others.
#[derive(Debug)]
pub struct Permits {
    all: Semaphore,
    per_topic: usize,
    by_topic: Mutex<HashMap<String, Weak<Semaphore>>>,
}

/// The right to make one request, until it is dropped.
#[derive(Debug)]
#[must_use]
pub struct Permit<'a> {
    _of_topic: Option<OwnedSemaphorePermit>,
    _of_all: Option<SemaphorePermit<'a>>,
}

impl Permits {
    /// For this many requests at once, and at least one.
    pub fn new(requests: usize) -> Self {
        let requests = requests.clamp(1, Semaphore::MAX_PERMITS);
        Self { all: Semaphore::new(requests), per_topic: requests - requests / 4, by_topic: Mutex::default() }
    }

    /// The most requests of one topic.
    pub fn per_topic(&self) -> usize {
        self.per_topic
    }

    /// Waits until a request for `topic` may start.
    pub async fn acquire(&self, topic: &str) -> Permit<'_> {
        let _of_topic = self.share_of(topic).acquire_owned().await.ok();
        Permit { _of_topic, _of_all: self.all.acquire().await.ok() }
    }

    fn share_of(&self, topic: &str) -> Arc<Semaphore> {
        let mut by_topic = self.by_topic.lock().unwrap_or_else(PoisonError::into_inner);
        by_topic.get(topic).and_then(Weak::upgrade).unwrap_or_else(|| {
            if by_topic.len() == by_topic.capacity() {
                by_topic.retain(|_, share| share.strong_count() > 0);
            }
            let share = Arc::new(Semaphore::new(self.per_topic));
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
    fn one_topic_leaves_a_quarter_and_idle_topics_are_forgotten() {
        let permits = Permits::new(8);
        let take_all = |topic| Vec::from_iter(std::iter::from_fn(|| permits.acquire(topic).now_or_never()));
        let taken = ["hangs", "other", "third"].map(take_all);
        assert_eq!(taken.each_ref().map(Vec::len), [6, 2, 0]);
        drop(taken);
        assert_eq!(take_all("third").len(), 6);

        for topic in 0..1000 {
            drop(permits.acquire(&topic.to_string()).now_or_never().unwrap());
        }
        assert!(permits.by_topic.lock().unwrap().len() < 16);
    }
}
