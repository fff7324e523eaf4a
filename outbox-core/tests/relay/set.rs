//! A set of relays, handing over, and publishers that follow a secret.

use std::future::{pending, ready};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::sleep;
use txoutbox_core::memory::{MemoryPublisher, MemoryStore};
use txoutbox_core::{
    Event, Message, PublishError, Publisher, Reading, Relay, RelaySet, Rotating, Store, async_trait,
};

const SECOND: Duration = Duration::from_secs(1);

fn filled(rows: usize) -> MemoryStore {
    let store = MemoryStore::new();
    for n in 0..rows {
        store.enqueue(Message::new("t", n.to_string()).header("Tenant", "forged")).unwrap();
    }
    store
}

/// Counts each send as it begins, and acknowledges it after a while.
struct Slow(Duration, Arc<AtomicUsize>);

#[async_trait]
impl Publisher for Slow {
    async fn publish(&self, _: &Event) -> Result<(), PublishError> {
        self.1.fetch_add(1, Relaxed);
        sleep(self.0).await;
        Ok(())
    }
}

fn running(set: &RelaySet) {
    let set = set.clone();
    tokio::spawn(async move { set.run_until(pending()).await });
}

#[tokio::test(start_paused = true)]
async fn tenants_whose_sends_hang_share_one_budget_and_leave_room_for_another() {
    const WINDOW: usize = 1024;
    let set = RelaySet::new("all");
    let begun = Arc::<AtomicUsize>::default();
    let broker = MemoryPublisher::new();
    running(&set);
    for n in 0..20 {
        let relay = Relay::new(filled(WINDOW), Slow(3600 * SECOND, Arc::clone(&begun)));
        set.insert(relay.window(WINDOW).name(n.to_string())).unwrap();
        sleep(SECOND / 2).await;
    }
    assert!((20..=2 * WINDOW).contains(&begun.load(Relaxed)), "{begun:?} are in flight");

    set.insert(Relay::new(filled(3000), broker.clone()).window(WINDOW).name("acme").outbox_header("tenant"))
        .unwrap();
    sleep(SECOND).await;
    assert_eq!(broker.events().len(), 3000);
    assert!(
        broker.events().iter().all(|event| event.headers().iter().eq([(&"tenant".into(), &"acme".into())]))
    );
}

#[tokio::test(start_paused = true)]
async fn a_relay_that_is_removed_finishes_its_sends_however_short_its_grace() {
    let set = RelaySet::new("all");
    let store = filled(3);
    let begun = Arc::<AtomicUsize>::default();
    set.insert(Relay::new(store.clone(), Slow(20 * SECOND, Arc::clone(&begun))).name("a")).unwrap();
    running(&set);
    sleep(SECOND).await;
    assert!(set.health()["a"].is_ready());
    let namesake = set.insert(Relay::new(filled(1), MemoryPublisher::new()).name("a"));
    assert!(namesake.unwrap_err().to_string().contains("has a relay named \"a\""));
    assert_eq!((set.remove("a").await, set.remove("a").await), (true, false));
    assert!(store.is_drained().await.unwrap() && store.lease(None).await.unwrap().live.is_empty());
    assert_eq!(begun.load(Relaxed), 3);
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_cuts_a_hand_over_short() {
    let store = filled(1);
    let relay = Relay::new(store.clone(), Slow(25 * SECOND, Arc::default()));
    let handle = relay.handle();
    let shutdown = async {
        sleep(SECOND).await;
        handle.hand_over();
        sleep(10 * SECOND).await;
    };
    relay.run_until(shutdown).await.unwrap();
    assert!(!store.is_drained().await.unwrap());
}

struct Login(&'static str, MemoryPublisher);

#[async_trait]
impl Publisher for Login {
    async fn publish(&self, event: &Event) -> Result<(), PublishError> {
        if self.0 == "right" {
            return self.1.publish(event).await;
        }
        Err(PublishError::unavailable("wrong password").with_refused_credentials(true))
    }
}

#[tokio::test(start_paused = true)]
async fn a_refused_secret_shows_in_the_health_and_is_asked_for_again() {
    let vault = Arc::new(Mutex::new("stale"));
    let broker = MemoryPublisher::new();
    let readings = Arc::new(Mutex::new(Vec::new()));
    let secret = Arc::clone(&vault);
    let asked = Arc::clone(&readings);
    let target = broker.clone();
    let provider = move |reading| {
        asked.lock().unwrap().push(reading);
        ready(Ok(*secret.lock().unwrap()))
    };
    let build = move |secret| {
        ready(if secret == "malformed" { Err("it is malformed") } else { Ok(Login(secret, target.clone())) })
    };
    let publisher = Rotating::new(86_400 * SECOND, provider, build).await.unwrap();
    let relay = Relay::new(filled(10), publisher.clone());
    let handle = relay.handle();
    tokio::spawn(relay.run_until(pending()));

    sleep(200 * SECOND).await;
    assert!(handle.health().refused_for >= Some(199 * SECOND), "{:?}", handle.health());
    let refusals =
        readings.lock().unwrap().iter().filter(|&&reading| reading == Reading::AfterRefusal).count();
    assert!((5..20).contains(&refusals), "{refusals} readings");

    *vault.lock().unwrap() = "malformed";
    sleep(60 * SECOND).await;
    assert_eq!(publisher.current().0, "stale");
    *vault.lock().unwrap() = "right";
    sleep(60 * SECOND).await;
    assert_eq!((broker.events().len(), handle.health().refused_for), (10, None));
}
