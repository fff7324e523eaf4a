//! Timing and isolation, one situation at a time.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};
use txoutbox_core::memory::MemoryStore;
use txoutbox_core::publisher::{Limits, Permits};
use txoutbox_core::{
    ErrorKind, Event, Message, OnDead, PublishError, Publisher, Relay, RelayHandle, async_trait,
};

pub(crate) const SECOND: Duration = Duration::from_secs(1);
pub(crate) const NEVER: Duration = Duration::from_secs(1_000_000);

pub(crate) type Answer = (Duration, Result<(), PublishError>);

/// Answers as its script says, and logs every try.
#[derive(Clone)]
pub(crate) struct Broker {
    script: Arc<dyn Fn(&Event) -> Answer + Send + Sync>,
    tries: Arc<Mutex<Vec<(Instant, Event)>>>,
    accepted: Arc<Mutex<Vec<Event>>>,
}

impl Broker {
    pub(crate) fn new(script: impl Fn(&Event) -> Answer + Send + Sync + 'static) -> Self {
        Self { script: Arc::new(script), tries: Arc::default(), accepted: Arc::default() }
    }

    pub(crate) fn accepted(&self, topic: &str) -> usize {
        self.accepted.lock().unwrap().iter().filter(|event| event.topic() == topic).count()
    }

    pub(crate) fn tries(&self) -> Vec<(Instant, Event)> {
        self.tries.lock().unwrap().clone()
    }
}

#[async_trait]
impl Publisher for Broker {
    async fn publish(&self, event: &Event) -> Result<(), PublishError> {
        self.tries.lock().unwrap().push((Instant::now(), event.clone()));
        let (takes, outcome) = (self.script)(event);
        sleep(takes).await;
        outcome.inspect(|()| self.accepted.lock().unwrap().push(event.clone()))
    }
}

pub(crate) fn quick() -> Answer {
    (SECOND / 100, Ok(()))
}

pub(crate) fn fill(store: &MemoryStore, topic: &str, count: usize, keys: usize) {
    for n in 0..count {
        store.enqueue(Message::new(topic, n.to_string()).key(format!("{topic}-{}", n % keys))).unwrap();
    }
}

pub(crate) fn spawn(relay: Relay) -> (RelayHandle, oneshot::Sender<()>, tokio::task::JoinHandle<()>) {
    let (handle, (stop, stopped)) = (relay.handle(), oneshot::channel());
    (handle, stop, tokio::spawn(async { relay.run_until(async { drop(stopped.await) }).await.unwrap() }))
}

pub(crate) async fn within(limit: Duration, condition: impl Fn() -> bool) {
    let deadline = Instant::now() + limit;
    while !condition() {
        assert!(Instant::now() < deadline, "not within {limit:?}");
        sleep(SECOND / 50).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_killed_relays_work_resumes_within_the_lease_and_a_stopped_ones_at_once() {
    let (store, broker) = (MemoryStore::new(), Broker::new(|_| quick()));
    let [first, second, third] = [(); 3].map(|()| spawn(Relay::new(store.clone(), broker.clone())));
    within(2 * SECOND, || {
        [&first, &second, &third].iter().all(|(handle, ..)| (21..=22).contains(&handle.health().shards))
    })
    .await;

    first.2.abort();
    fill(&store, "after the kill", 500, 500);
    within(12 * SECOND, || broker.accepted("after the kill") == 500).await;
    drop(second.1);
    second.2.await.unwrap();
    fill(&store, "after the stop", 500, 500);
    within(SECOND / 2, || broker.accepted("after the stop") == 500).await;
    assert!(!first.0.health().running && third.0.health().is_ready());
}

#[tokio::test(start_paused = true)]
async fn relays_that_join_and_leave_under_load_send_nothing_twice() {
    let (store, broker) = (MemoryStore::new(), Broker::new(|_| (SECOND / 3, Ok(()))));
    fill(&store, "t", 6000, 200);
    let mut relays = std::collections::VecDeque::new();
    while !store.unsent().is_empty() {
        relays.push_back(spawn(Relay::new(store.clone(), broker.clone())));
        sleep(SECOND).await;
        if relays.len() > 2 {
            relays.pop_front();
        }
    }
    assert_eq!(broker.tries().len(), 6000);
}

#[tokio::test(start_paused = true)]
async fn a_publish_that_never_returns_times_out_while_other_keys_flow() {
    let store = MemoryStore::new();
    let broker = Broker::new(|event| if event.key() == Some("hung") { (NEVER, Ok(())) } else { quick() });
    (0..500).for_each(|_| drop(store.enqueue(Message::new("t", "").key("hung"))));
    fill(&store, "t", 300, 10);
    let (handle, _stop, _) = spawn(Relay::new(store.clone(), broker.clone()).window(64).max_attempts(1));
    within(4 * SECOND, || broker.accepted("t") == 300).await;
    sleep(100 * SECOND).await;
    let hung = broker.tries().iter().filter(|(_, event)| event.key() == Some("hung")).count();
    assert_eq!((hung, store.dead().len(), handle.health().shards), (4, 0, 64));
}

#[tokio::test(start_paused = true)]
async fn a_topic_that_hangs_fails_or_is_down_does_not_hold_up_another() {
    let answers: [fn() -> Answer; 3] = [
        || (NEVER, Ok(())),
        || (SECOND, Err(PublishError::failed("no"))),
        || (Duration::ZERO, Err(PublishError::unavailable("no"))),
    ];
    for answer in answers {
        let store = MemoryStore::new();
        let broker = Broker::new(move |event| if event.topic() == "good" { quick() } else { answer() });
        for topic in ["bad", "worse", "good"] {
            fill(&store, topic, 2000, 2000);
        }
        let _relay = spawn(Relay::new(store.clone(), broker.clone()).window(256));
        within(6 * SECOND, || broker.accepted("good") == 2000).await;
    }
}

#[tokio::test(start_paused = true)]
async fn large_messages_that_hang_do_not_hold_up_another_topic() {
    let store = MemoryStore::new();
    let broker = Broker::new(|event| if event.topic() == "good" { quick() } else { (NEVER, Ok(())) });
    for topic in ["a", "b", "c", "d"] {
        store.enqueue(Message::new(topic, vec![0; 10 << 20])).unwrap();
    }
    fill(&store, "good", 2000, 100);
    let _relay = spawn(Relay::new(store.clone(), broker.clone()));
    within(5 * SECOND, || broker.accepted("good") == 2000).await;
    assert_eq!(broker.tries().len(), 2002, "the other large ones wait in the store");
    let tried =
        || ["a", "b", "c", "d"].map(|topic| broker.tries().iter().any(|(_, one)| one.topic() == topic));
    within(100 * SECOND, || tried() == [true; 4]).await;
}

/// Makes 64 requests at once, as the HTTP publisher does.
struct Bounded(Permits, Broker);

#[async_trait]
impl Publisher for Bounded {
    async fn publish(&self, event: &Event) -> Result<(), PublishError> {
        let _permit = self.0.acquire(event.topic()).await;
        self.1.publish(event).await
    }

    fn limits(&self, _topic: &str) -> Limits {
        self.0.limits(1)
    }
}

#[tokio::test(start_paused = true)]
async fn topics_that_hang_do_not_take_every_request() {
    let store = MemoryStore::new();
    let broker = Broker::new(|event| if event.topic() == "good" { quick() } else { (NEVER, Ok(())) });
    let _relay = spawn(Relay::new(store.clone(), Bounded(Permits::new(64), broker.clone())));
    for topic in ["a", "b", "c", "d", "e", "good"] {
        fill(&store, topic, 200, 200);
        sleep(SECOND).await;
    }
    within(3 * SECOND, || broker.accepted("good") == 200).await;
}

#[tokio::test(start_paused = true)]
async fn more_hanging_topics_than_requests_cost_another_one_timeout() {
    let store = MemoryStore::new();
    let broker = Broker::new(|event| if event.topic() == "good" { quick() } else { (NEVER, Ok(())) });
    (0..70).for_each(|topic| fill(&store, &topic.to_string(), 5, 5));
    let _relay = spawn(Relay::new(store.clone(), Bounded(Permits::new(64), broker.clone())));
    sleep(3 * SECOND).await;
    fill(&store, "good", 1, 1);
    within(30 * SECOND, || broker.accepted("good") == 1).await;
}

#[tokio::test(start_paused = true)]
async fn many_busy_topics_do_not_time_out_in_the_publishers_queue() {
    let (store, broker) = (MemoryStore::new(), Broker::new(|_| (SECOND, Ok(()))));
    (0..100).for_each(|topic| fill(&store, &topic.to_string(), 48, 48));
    let relay = Relay::new(store, Bounded(Permits::new(64), broker.clone())).publish_timeout(SECOND * 3 / 2);
    assert!(relay.run_until_empty(sleep(120 * SECOND)).await.unwrap());
    assert_eq!(broker.tries().len(), 4800);
}

#[tokio::test(start_paused = true)]
async fn a_hot_key_does_not_hold_up_cold_ones() {
    let (store, broker) = (MemoryStore::new(), Broker::new(|_| quick()));
    fill(&store, "hot", 3000, 1);
    fill(&store, "cold", 100, 100);
    let _relay = spawn(Relay::new(store.clone(), broker.clone()).window(256));
    within(3 * SECOND, || broker.accepted("cold") == 100).await;
    within(40 * SECOND, || broker.accepted("hot") == 3000).await;
}

#[tokio::test(start_paused = true)]
async fn a_long_outage_kills_nothing_and_is_probed_gently_with_different_keys() {
    let (store, back) = (MemoryStore::new(), Instant::now() + 600 * SECOND);
    let broker = Broker::new(move |_| {
        if Instant::now() < back { (SECOND / 100, Err(PublishError::unavailable("down"))) } else { quick() }
    });
    fill(&store, "t", 1000, 500);
    let (handle, _stop, _) =
        spawn(Relay::new(store.clone(), broker.clone()).max_attempts(2).poll_interval(SECOND / 4));
    sleep(599 * SECOND).await;
    let probes = broker.tries().split_off(500);
    assert!(
        probes
            .windows(2)
            .all(|pair| pair[1].0 - pair[0].0 <= 5 * SECOND && pair[0].1.key() != pair[1].1.key())
    );
    assert!((120..400).contains(&probes.len()) && !handle.health().is_ready(), "{} probes", probes.len());
    within(10 * SECOND, || broker.accepted("t") == 1000).await;
    assert!(handle.health().is_ready());
}

#[tokio::test(start_paused = true)]
async fn failures_back_off_and_the_nth_is_dead() {
    for (on_dead, followers) in [(OnDead::Hold, 0), (OnDead::Skip, 2)] {
        let store = MemoryStore::new();
        let broker = Broker::new(|event| {
            if event.payload().unwrap() == "0" {
                (Duration::ZERO, Err(PublishError::failed("no")))
            } else {
                quick()
            }
        });
        fill(&store, "t", 3, 1);
        assert!(
            Relay::new(store.clone(), broker.clone())
                .max_attempts(10)
                .on_dead(on_dead)
                .run_until_empty(sleep(NEVER))
                .await
                .unwrap()
        );
        let tries = broker.tries();
        assert_eq!((tries.len(), store.dead().len(), broker.accepted("t")), (10 + followers, 1, followers));
        for (pair, longest) in tries.windows(2).zip([0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 60.0, 60.0]) {
            let waited = (pair[1].0 - pair[0].0).as_secs_f64();
            assert!((0.75 * longest..longest + 0.2).contains(&waited), "waited {waited} of {longest}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn retry_after_is_heeded() {
    let store = MemoryStore::new();
    let broker = Broker::new(|_| {
        (Duration::ZERO, Err(PublishError::unavailable("slow down").with_retry_after(20 * SECOND)))
    });
    fill(&store, "t", 1, 1);
    assert!(!Relay::new(store, broker.clone()).run_until_empty(sleep(50 * SECOND)).await.unwrap());
    assert_eq!(broker.tries().len(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_stuck_broker_cannot_hold_the_exit_past_the_grace() {
    let (store, began) = (MemoryStore::new(), Instant::now());
    let broker = Broker::new(|event| (if event.topic() == "stuck" { NEVER } else { 3 * SECOND }, Ok(())));
    fill(&store, "stuck", 1, 1);
    fill(&store, "slow", 2, 1);
    Relay::new(store.clone(), broker).run_until(sleep(SECOND)).await.unwrap();
    assert!(began.elapsed() < 7 * SECOND);
    assert_eq!(store.unsent().len(), 2, "what was in flight is settled, and nothing more is sent");
}

#[tokio::test(start_paused = true)]
async fn a_panicking_publisher_fails_only_that_message() {
    let store = MemoryStore::new();
    let broker = Broker::new(|event| {
        if event.payload().unwrap() == "3" { std::panic::resume_unwind(Box::new(())) } else { quick() }
    });
    fill(&store, "t", 10, 10);
    assert!(
        Relay::new(store.clone(), broker.clone())
            .max_attempts(2)
            .run_until_empty(sleep(NEVER))
            .await
            .unwrap()
    );
    assert_eq!((store.dead().len(), broker.accepted("t")), (1, 9));
}

#[tokio::test(start_paused = true)]
async fn wake_spares_the_wait_for_the_next_poll() {
    let (store, broker) = (MemoryStore::new(), Broker::new(|_| quick()));
    let (handle, _stop, _) = spawn(Relay::new(store.clone(), broker.clone()).poll_interval(600 * SECOND));
    sleep(100 * SECOND).await;
    fill(&store, "t", 1, 1);
    handle.wake();
    within(SECOND / 10, || broker.accepted("t") == 1).await;
}

#[tokio::test]
async fn impossible_settings_are_refused() {
    let settings: [fn(Relay) -> Relay; 4] = [
        |relay| relay.lease(Duration::ZERO),
        |relay| relay.publish_timeout(Duration::MAX),
        |relay| relay.max_attempts(0),
        |relay| relay.window(0),
    ];
    for setting in settings {
        let relay = setting(Relay::new(MemoryStore::new(), Broker::new(|_| quick())));
        assert_eq!(relay.run_until(async {}).await.unwrap_err().kind(), ErrorKind::Config);
    }
}
