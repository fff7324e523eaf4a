//! What the brokers' tests share, and the tests that need several brokers.

use futures::future::select_all;
use futures::{FutureExt, StreamExt};
use txoutbox::nats::async_nats;
use txoutbox::publisher::FailureClass;
use txoutbox::rabbitmq::lapin::BasicProperties;
use txoutbox::{Event, Publisher, Uuid};

use crate::support::brokers::{NatsTopic, RabbitQueue, Topic, rabbit_channel};
use crate::support::{
    Db, Endpoint, Kind, SECOND, assert_complete_and_ordered, closed_address, eventually, variable,
};

pub(crate) fn event(topic: &str, payload: impl Into<txoutbox::Bytes>) -> Event {
    Event::new(Uuid::now_v7().to_string(), topic).with_payload(payload)
}

pub(crate) async fn classes(publisher: &impl Publisher, events: Vec<Event>) -> Vec<Option<FailureClass>> {
    let mut outcomes: Vec<_> = publisher.publish_batch(events).collect().await;
    outcomes.sort_by_key(|(position, _)| *position);
    outcomes.into_iter().map(|(_, outcome)| outcome.err().map(|error| error.class())).collect()
}

pub(crate) async fn rejects_wildcards_and_adds_nothing(mut topic: impl Topic, publisher: impl Publisher) {
    for odd in ["a.*", ">"].into_iter().filter(|_| !topic.takes_any_name()) {
        assert_eq!(classes(&publisher, vec![event(odd, "x")]).await, [Some(FailureClass::Rejected)]);
    }
    let sent = event(topic.name(), "x").with_key("k").with_event_type("T").with_header("tenant", "north");
    publisher.publish(&sent).await.unwrap();
    assert_eq!(topic.receives(1).await, [sent]);
}

/// Writes steadily while `outage` takes the broker away and brings it back.
pub(crate) async fn survives(db: &Db, topic: &mut impl Topic, outage: impl AsyncFn(bool)) {
    let name = topic.name().to_owned();
    let written = std::sync::atomic::AtomicI64::new(0);
    let write = async || {
        let from = written.fetch_add(1000, std::sync::atomic::Ordering::Relaxed);
        db.fill(&name, from..from + 1000, 20).await;
    };
    write().await;
    write().await;
    eventually("it is under way", async || db.count("outbox WHERE published_at IS NOT NULL").await > 0).await;
    outage(true).await;
    write().await;
    eventually("the outage is on record", async || db.count("outbox WHERE last_error IS NOT NULL").await > 0)
        .await;
    outage(false).await;
    write().await;
    db.backlog_becomes("it has drained", |backlog| backlog.pending == backlog.held).await;
    assert_eq!(
        db.admin()
            .list(&Default::default(), None, 5000)
            .await
            .unwrap()
            .iter()
            .find(|row| row.attempts > 0)
            .map(|row| &row.last_error),
        None
    );
    assert_complete_and_ordered(&topic.receives(4000).await, 4000, 20);
}

pub(crate) async fn sends_with_config(topic: &mut impl Topic, config: &str) {
    let db = Db::new(Kind::Sqlite).await;
    db.fill(topic.name(), 0..3, 1).await;
    let config =
        db.file("outbox.toml", &config.replace("CA", &format!("{}/ca.crt", variable("TEST_TLS_DIR"))));
    db.run(&format!("relay --config {config} --until-empty --max-runtime 60s")).await.ok();
    assert_complete_and_ordered(&topic.receives(3).await, 3, 1);
    assert!(db.run(&format!("doctor --config {config}")).await.stdout.contains("answers for topics"));
}

/// Single sends to `hanging`, as a trickle of new keys makes, do not take every request.
pub(crate) async fn passes_a_topic_that_hangs(publisher: impl Publisher, hanging: &str, healthy: &str) {
    let stuck = event(hanging, "hang");
    let fine = event(healthy, "x");
    let mut stuck: Vec<_> = (0..100).map(|_| publisher.publish(&stuck)).collect();
    assert!(stuck.iter_mut().all(|send| send.now_or_never().is_none()));
    tokio::select! {
        biased;
        (outcome, ..) = select_all(stuck) => panic!("the healthy topic waited for {outcome:?}"),
        passed = tokio::time::timeout(60 * SECOND, publisher.publish(&fine)) => passed.unwrap().unwrap(),
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn another_producers_message_has_the_brokers_id_on_nats_and_rabbitmq() {
    let nats = variable("TEST_NATS_URL");
    let amqp = variable("TEST_AMQP_URL");
    let mut topic = NatsTopic::new(&nats).await;
    let mut queue = RabbitQueue::new(&amqp).await;
    let message =
        async_nats::jetstream::message::PublishMessage::build().payload("x".into()).message_id("theirs");
    let context = async_nats::jetstream::new(async_nats::connect(&nats).await.unwrap());
    context.send_publish(topic.name().to_owned(), message).await.unwrap().await.unwrap();
    assert_eq!(topic.receives(1).await, [Event::new("theirs", topic.name()).with_payload("x")]);
    let (_connection, channel) = rabbit_channel(&amqp).await;
    let properties = BasicProperties::default().with_message_id("theirs".into());
    channel
        .basic_publish("".into(), queue.name().into(), Default::default(), b"x", properties)
        .await
        .unwrap();
    assert_eq!(queue.receives(1).await, [Event::new("theirs", queue.name()).with_payload("x")]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn one_table_feeds_several_brokers_while_one_is_down() {
    let db = Db::new(Kind::Postgres).await;
    let endpoint = Endpoint::start().await;
    let url = variable("TEST_NATS_URL");
    let mut nats = NatsTopic::new(&url).await;
    let routes = [
        ("down.*", format!("kafka://{}", closed_address())),
        (nats.name(), url),
        ("hooks", endpoint.url.clone()),
    ];
    let config: String = routes
        .iter()
        .map(|(topic, url)| format!("[[routes]]\ntopics = ['{topic}']\npublish = '{url}'\n"))
        .collect();
    db.sql("INSERT INTO outbox (topic, message_key) SELECT 'down.' || n % 3, 'd' || n FROM generate_series(1, 20000) n; INSERT INTO outbox (topic) VALUES ('unrouted')").await;
    db.fill(nats.name(), 0..500, 10).await;
    db.fill("hooks", 0..500, 10).await;
    let relay = db.spawn(&format!("relay --listen 127.0.0.1:0 --config {}", db.file("routes.toml", &config)));
    assert_complete_and_ordered(&endpoint.receives(500).await, 500, 10);
    assert_complete_and_ordered(&nats.receives(500).await, 500, 10);
    eventually("the unrouted one has failed", async || {
        db.count("outbox WHERE attempts > 0 AND last_error LIKE 'no route%'").await == 1
    })
    .await;
    eventually("it is not ready", async || relay.get("/readyz").await.0 == 503).await;
    assert_eq!((relay.get("/healthz").await.0, db.count("outbox WHERE attempts > 0").await), (200, 1));
}
