use std::collections::{HashMap, VecDeque};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{Limits, SharedLimit};

/// Bounds a publisher's requests, so that topics that hang do not stop the others. One topic gets three
/// quarters of them, and the last eighth goes only to topics that have none.
///
/// Return its [`limits`](Self::limits) from the publisher, so that a relay sends no more than can start. Requests then
/// wait here only when several relays share the publisher.
#[derive(Debug)]
pub struct Permits {
    requests: SharedLimit,
    queue: Mutex<Queue>,
}

#[derive(Debug, Default)]
struct Queue {
    all: usize,
    by_topic: HashMap<String, usize>,
    /// Each has a caller that waits for it, which bounds this.
    waiting: VecDeque<(String, oneshot::Sender<()>)>,
}

/// The right to make one request, until it is dropped.
#[derive(Debug)]
#[must_use]
pub struct Permit<'a> {
    permits: &'a Permits,
    topic: String,
    /// It is there until the permit is known to be granted.
    grant: Option<oneshot::Receiver<()>>,
}

impl Permits {
    /// For this many requests at once, and at least one.
    pub fn new(requests: usize) -> Self {
        Self { requests: SharedLimit::new(requests.max(1)), queue: Mutex::default() }
    }

    /// For [`Publisher::limits`](crate::Publisher::limits), when a request carries up to this many messages.
    pub fn limits(&self, messages_per_request: usize) -> Limits {
        let factor = messages_per_request.max(1);
        let per_topic = self.requests.messages - self.requests.messages / 4;
        Limits {
            in_flight: per_topic.saturating_mul(factor),
            run: 1,
            shared: Some(self.requests.times(factor)),
        }
    }

    /// Waits until a request for `topic` may start.
    pub async fn acquire(&self, topic: &str) -> Permit<'_> {
        let mut permit = Permit { permits: self, topic: topic.to_owned(), grant: self.take_or_queue(topic) };
        if let Some(grant) = &mut permit.grant {
            // The sender is dropped only once it has sent.
            let _ = grant.await;
        }
        permit.grant = None;
        permit
    }

    fn take_or_queue(&self, topic: &str) -> Option<oneshot::Receiver<()>> {
        let mut queue = self.queue.lock();
        if queue.admits(topic, &self.limits(1)) {
            queue.count(topic.to_owned());
            return None;
        }
        let (sender, grant) = oneshot::channel();
        queue.waiting.push_back((topic.to_owned(), sender));
        Some(grant)
    }
}

impl Queue {
    fn admits(&self, topic: &str, limits: &Limits) -> bool {
        limits.admits(self.by_topic.get(topic).copied().unwrap_or(0), self.all)
    }

    fn count(&mut self, topic: String) {
        self.all += 1;
        *self.by_topic.entry(topic).or_default() += 1;
    }

    fn release(&mut self, topic: &str, limits: &Limits) {
        self.all -= 1;
        match self.by_topic.get_mut(topic) {
            Some(own @ 2..) => *own -= 1,
            _ => drop(self.by_topic.remove(topic)),
        }
        while let Some(place) = self.waiting.iter().position(|(topic, _)| self.admits(topic, limits)) {
            if let Some((topic, sender)) = self.waiting.remove(place)
                && sender.send(()).is_ok()
            {
                self.count(topic);
            }
        }
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        let mut queue = self.permits.queue.lock();
        // Grants are sent under the lock, so none can arrive after this look.
        if self.grant.take().is_none_or(|mut grant| grant.try_recv().is_ok()) {
            queue.release(&self.topic, &self.permits.limits(1));
        } else {
            queue.waiting.retain(|(_, sender)| !sender.is_closed());
        }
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
        assert!(permits.queue.lock().by_topic.len() < 16);
    }

    #[test]
    fn a_waiter_that_leaves_passes_its_turn_on() {
        let permits = Permits::new(1);
        let held = permits.acquire("a").now_or_never().unwrap();
        let [mut leaves, mut stays] = ["a", "b"].map(|topic| Box::pin(permits.acquire(topic)));
        assert!((&mut leaves).now_or_never().is_none() && (&mut stays).now_or_never().is_none());
        drop(held);
        assert!(permits.acquire("c").now_or_never().is_none(), "a newcomer does not pass those that wait");
        drop(leaves);
        assert!(stays.now_or_never().is_some());
    }
}
