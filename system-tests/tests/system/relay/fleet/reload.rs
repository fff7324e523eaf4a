//! SIGHUP, and one file for relays and consumers.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use axum::Router;
use tokio::sync::Semaphore;

use super::rewrite;
use crate::support::{Db, Endpoint, Kind, Process, assert_complete_and_ordered, eventually, serve};

pub(super) async fn reload(db: &Db, process: &Process, config: &str, outcome: &str) {
    let before = process.log().matches(outcome).count();
    rewrite(db, "outbox.toml", config);
    process.signal("HUP");
    eventually(&format!("it logs {outcome:?}"), async || process.log().matches(outcome).count() > before)
        .await;
}

async fn a_new_route_waits_for_the_messages_in_flight(db: Db, table: &str) {
    let db = db.migrated().await;
    let new = Endpoint::start().await;
    let begun = Arc::<AtomicUsize>::default();
    let gate = Arc::new(Semaphore::new(0));
    let counted = Arc::clone(&begun);
    let waited_for = Arc::clone(&gate);
    let slow = async move || {
        counted.fetch_add(1, Relaxed);
        let _ = waited_for.acquire().await;
    };
    let old = serve(Router::new().fallback(slow)).await;
    let config = |url: &str| {
        format!("table = {table:?}\nshutdown_grace = '100ms'\npublish_timeout = '5m'\npublish = {url:?}")
    };
    let relay = db.spawn(&format!("relay --config {}", rewrite(&db, "outbox.toml", &config(&old))));
    db.fill("t", 0..20, 5).await;
    eventually("each key has one in flight", async || begun.load(Relaxed) == 5).await;

    reload(&db, &relay, &config(&new.url), "is reloaded").await;
    // Its lease is renewed every 3 s, so it has outlasted its grace by then.
    let expiry = "SELECT concat(max(expires_at), '') FROM outbox_relays";
    let read = async || db.records(expiry).await[0].first::<String>().unwrap();
    let before = read().await;
    eventually("the old relay goes on", async || read().await != before).await;
    gate.close();
    db.drained().await;
    assert_eq!((begun.load(Relaxed), new.events().len()), (5, 15));
    relay.stop().await.ok();
}

async fn one_outbox_is_reloaded_without_repeats(db: Db) {
    a_new_route_waits_for_the_messages_in_flight(db, "outbox").await;
}

async fn a_pattern_is_reloaded_without_repeats(db: Db) {
    a_new_route_waits_for_the_messages_in_flight(db, "out*").await;
}
on!([postgres]: one_outbox_is_reloaded_without_repeats, a_pattern_is_reloaded_without_repeats);

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn relays_and_consumers_come_and_go_and_a_bad_file_changes_nothing() {
    let db = Db::new(Kind::Sqlite).await;
    let endpoint = Endpoint::start().await;
    let top = "listen = '127.0.0.1:0'\n[[outboxes]]\nname = 'shop'\npublish = 'inbox:billing'\n";
    let both = format!("{top}[[consumers]]\nname = 'billing'\npublish = {:?}\n", endpoint.url);
    let process = db.spawn(&format!("run --config {}", rewrite(&db, "outbox.toml", top)));
    db.fill("t", 0..10, 2).await;
    db.drained().await;
    reload(&db, &process, &both, "is reloaded").await;
    endpoint.receives(10).await;

    for (bad, cause) in [
        (both.replace("name = 'shop'", "nme = 'shop'"), "unknown field"),
        (both.replace("inbox:billing", "carrier-pigeon:"), "the broker's URL must be"),
        (both.replace("name = 'shop'", "name = 'shop'\ntable = 'missing'"), "does not exist"),
        (both.replace(":0'\n[[o", ":1'\n[[o"), "only at a restart"),
        (format!("{top}[[consumers]]\nname = 'billing'"), "needs its own `publish`"),
    ] {
        reload(&db, &process, &bad, "the old one stays in force").await;
        assert!(process.log().contains(cause), "{cause}");
    }
    db.fill("t", 10..20, 2).await;
    assert_complete_and_ordered(&endpoint.receives(20).await, 20, 2);
    let ready = (200, "shop: ready\nbilling: ready\n".to_owned());
    eventually("both are ready", async || process.get("/readyz").await == ready).await;
    let config = rewrite(&db, "outbox.toml", &both);
    assert!(db.run(&format!("status --config {config} --consumer billing")).await.ok().contains("64 shards"));

    reload(&db, &process, top, "is reloaded").await;
    process.logs("consumer stopped").await;
    assert_eq!(process.get("/outboxes/billing").await.0, 404);
    assert_eq!((process.log().matches("starting").count(), endpoint.events().len()), (2, 20));
    process.stop().await.ok();
}
