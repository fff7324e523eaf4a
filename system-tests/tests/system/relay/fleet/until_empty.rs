//! With `--until-empty`, the exit code 0 means that all the work is done.

use std::sync::Arc;

use axum::Router;
use axum::http::StatusCode;
use txoutbox::{Bytes, Event, Message, Publisher};

use crate::support::brokers::{NatsTopic, Topic};
use crate::support::{Db, Endpoint, Kind, assert_complete_and_ordered, eventually, serve, variable};

fn run(db: &Db, config: &str) -> String {
    format!("run --until-empty --config {}", db.file("outbox.toml", config))
}

async fn a_chain_of_consumers_is_run_to_its_end(db: Db) {
    let db = db.migrated().await;
    let endpoint = Endpoint::start().await;
    db.fill("t", 0..200, 20).await;
    let config = format!(
        "publish = 'inbox:billing'\n\
         consumers = [{{ name = 'shipping', publish = {:?} }}, {{ name = 'billing', publish = 'inbox:shipping' }}]",
        endpoint.url
    );
    db.run(&run(&db, &config)).await.ok();
    assert_complete_and_ordered(&endpoint.events(), 200, 20);
    assert_eq!(db.count("outbox_received").await, 0);
}
on!([postgres, mysql, sqlite]: a_chain_of_consumers_is_run_to_its_end);

/// An endpoint that answers a number above zero by giving the next lower one to `feed`.
async fn countdown<F: Future<Output = ()> + Send>(
    feed: impl Fn(String) -> F + Clone + Send + Sync + 'static,
) -> String {
    let handler = move |body: Bytes| async move {
        let number: u32 = str::from_utf8(&body).unwrap().parse().unwrap();
        if number > 0 {
            feed((number - 1).to_string()).await;
        }
    };
    serve(Router::new().fallback(handler)).await
}

#[tokio::test(flavor = "multi_thread")]
async fn what_a_handler_enqueues_is_relayed_and_handled_too() {
    let db = Arc::new(Db::new(Kind::Sqlite).await);
    let service = Arc::clone(&db);
    let url = countdown(move |next| {
        let db = Arc::clone(&service);
        async move { db.sql(&format!("INSERT INTO outbox (topic, payload) VALUES ('t', '{next}')")).await }
    })
    .await;
    db.enqueue([Message::new("t", "3")]).await;
    let config = format!("publish = 'inbox:saga'\nconsumers = [{{ name = 'saga', publish = {url:?} }}]");
    db.run(&run(&db, &config)).await.ok();
    assert_eq!(db.count("outbox_inbox").await, 4);
}

async fn a_pattern_relays_what_its_endpoint_enqueues_in_a_tenant_that_was_empty(db: Db) {
    let db = Arc::new(db.migrated().await);
    db.run("migrate --table outbox2").await.ok();
    let service = Arc::clone(&db);
    let url = countdown(move |next| {
        let db = Arc::clone(&service);
        let table = if next == "1" { "outbox2" } else { "outbox" };
        async move { db.sql(&format!("INSERT INTO {table} (topic, payload) VALUES ('t', '{next}')")).await }
    })
    .await;
    db.enqueue([Message::new("t", "2")]).await;
    db.run(&format!("relay --until-empty --table out* --publish {url}")).await.ok();
    assert_eq!(db.count("outbox WHERE published_at IS NOT NULL").await, 2);
    assert_eq!(db.count("outbox2 WHERE published_at IS NOT NULL").await, 1);
}
on!([postgres, mysql]: a_pattern_relays_what_its_endpoint_enqueues_in_a_tenant_that_was_empty);

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_consumer_alone_takes_what_its_handler_sends_to_its_own_nats_subject() {
    let db = Db::new(Kind::Sqlite).await;
    let broker = variable("TEST_NATS_URL");
    let topic = NatsTopic::new(&broker).await;
    let subject = topic.name().to_owned();
    let publisher = Arc::new(txoutbox::nats::NatsPublisher::connect(&broker).await.unwrap());
    let send = move |number: String| {
        let publisher = Arc::clone(&publisher);
        let event = Event::new(&*number, &*subject).with_payload(number);
        async move { publisher.publish(&event).await.unwrap() }
    };
    send("1".to_owned()).await;
    // The handler is slow, so that the broker has been found empty by the time that it sends.
    let url = countdown(move |next| {
        let sending = send(next);
        async move {
            tokio::time::sleep(2 * crate::support::SECOND).await;
            sending.await;
        }
    })
    .await;
    let options = format!("--consumer c --from {broker} --topic {} --publish {url}", topic.name());
    db.run(&format!("consume --until-empty {options}")).await.ok();
    assert_eq!(db.count("outbox_inbox").await, 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_entry_that_has_finished_runs_again_for_one_that_waits_for_it() {
    let db = Arc::new(Db::new(Kind::Sqlite).await);
    let partner = Endpoint::start().await;
    let service = Arc::clone(&db);
    let answers = partner.clone();
    // It asks its partner through the outbox, and fails until that has heard.
    let handler = async move || {
        service.sql("INSERT INTO outbox (topic) VALUES ('questions')").await;
        if answers.events().len() < 3 { StatusCode::INTERNAL_SERVER_ERROR } else { StatusCode::OK }
    };
    let url = serve(Router::new().fallback(handler)).await;
    db.receive("billing", [Event::new("1", "t")]).await;
    let config =
        format!("publish = {:?}\nconsumers = [{{ name = 'billing', publish = {url:?} }}]", partner.url);
    db.run(&run(&db, &config)).await.ok();
    assert_eq!(db.count("outbox_received").await, 0);
    assert_eq!(db.status().await.backlog.pending, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_signal_or_the_time_limit_before_the_end_gives_exit_code_1() {
    let db = Db::new(Kind::Sqlite).await;
    let endpoint = Endpoint::start().await;
    endpoint.answer(|_| 503);
    db.fill("t", 0..5, 1).await;
    let config = format!(
        "publish = 'inbox:billing'\nconsumers = [{{ name = 'billing', publish = {:?} }}]",
        endpoint.url
    );
    let process = db.spawn(&run(&db, &config));
    eventually("the consumer has tried", async || {
        db.count("outbox_received WHERE last_error IS NOT NULL").await > 0
    })
    .await;
    process.stop().await.fails(1, "stopped before");
    db.run(&(run(&db, &config) + " --max-runtime 1s")).await.fails(1, "messages remain");
}
