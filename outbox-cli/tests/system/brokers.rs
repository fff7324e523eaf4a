//! What the brokers' tests share, and NATS and RabbitMQ: conformance, restarts, TLS, and each one's traps.

use futures::StreamExt;
use txoutbox::nats::{NatsPublisher, async_nats};
use txoutbox::publisher::FailureClass;
use txoutbox::rabbitmq::RabbitMqPublisher;
use txoutbox::rabbitmq::lapin::BasicProperties;
use txoutbox::rabbitmq::lapin::options::QueueDeclareOptions;
use txoutbox::rabbitmq::lapin::types::{AMQPValue, FieldTable};
use txoutbox::{Event, Publisher, Uuid};
use txoutbox_examples::consumers;
use txoutbox_testkit::{check_publisher, check_publisher_failures};

use crate::support::brokers::{NatsTopic, RabbitQueue, Topic, rabbit_channel};
use crate::support::{
    Db, Endpoint, Kind, PrivateServer, assert_complete_and_ordered, closed_address, eventually, unique,
    variable,
};

pub(crate) fn event(topic: &str, payload: impl Into<txoutbox::Bytes>) -> Event {
    Event::new(Uuid::now_v7().to_string(), topic).with_payload(payload)
}

pub(crate) async fn classes(publisher: &impl Publisher, events: Vec<Event>) -> Vec<Option<FailureClass>> {
    let mut outcomes: Vec<_> = publisher.publish_batch(events).collect().await;
    outcomes.sort_by_key(|(position, _)| *position);
    outcomes.into_iter().map(|(_, outcome)| outcome.err().map(|error| error.class())).collect()
}

pub(crate) async fn conforms<P: Publisher + 'static>(
    mut topic: impl Topic,
    connect: impl AsyncFn() -> P,
    unreachable: P,
) {
    let name = topic.name().to_owned();
    check_publisher(connect().await, &name, async || topic.receive().await).await;
    for odd in ["a.*", ">"].into_iter().filter(|_| !topic.takes_any_name()) {
        assert_eq!(classes(&connect().await, vec![event(odd, "x")]).await, [Some(FailureClass::Rejected)]);
    }
    let sent = event(&name, "x").with_key("k").with_event_type("T").with_header("tenant", "north");
    connect().await.publish(&sent).await.unwrap();
    eventually("it has arrived, with nothing added", async || topic.receive().await.contains(&sent)).await;
    check_publisher_failures(connect().await, &name, &unique("missing"), unreachable).await;
}

/// Writes steadily while `outage` takes the broker away and brings it back.
pub(crate) async fn survives(db: &Db, topic: &mut impl Topic, outage: impl AsyncFn(bool)) {
    let (name, written) = (topic.name().to_owned(), std::sync::atomic::AtomicI64::new(0));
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

/// Publishes one event twice, and has the example `consumer` apply it, with a handler that fails first.
pub(crate) async fn example_applies_once(
    publisher: impl Publisher,
    topic: &str,
    consumer: impl AsyncFn(consumers::Shipping) -> anyhow::Result<()>,
) {
    let db = Db::new(Kind::Sqlite).await;
    let crate::support::Pools::Sqlite(outbox, pool) = &db.pools else { unreachable!() };
    let paid = event(topic, r#"{"order_id": 42}"#).with_key("k");
    for event in [paid.clone(), paid.with_replays(1), event(topic, r#"{"order_id": 43}"#).with_key("k")] {
        publisher.publish(&event).await.unwrap();
    }
    let error = consumer(outbox.inbox(pool.clone())).await.unwrap_err();
    assert!(format!("{error:#}").contains("no such table"), "{error:#}");
    db.sql("CREATE TABLE jobs (order_id INTEGER)").await;
    tokio::select! {
        ended = consumer(outbox.inbox(pool.clone())) => panic!("{ended:?}"),
        () = eventually("both are applied", async || db.count("(SELECT DISTINCT order_id FROM jobs)").await == 2) => {}
    }
    assert_eq!(db.count("jobs").await, 2);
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

/// A publisher whose messages on `subject` get this in place of a stream's acknowledgement.
async fn answered_with(
    client: &async_nats::Client,
    subject: &str,
    reply: serde_json::Value,
) -> NatsPublisher {
    let (mut requests, replier) = (client.subscribe(subject.to_owned()).await.unwrap(), client.clone());
    tokio::spawn(async move {
        while let Some(request) = requests.next().await {
            replier.publish(request.reply.unwrap(), reply.to_string().into()).await.unwrap();
        }
    });
    NatsPublisher::new(client.clone())
}

server_tests! {
    async fn nats_conforms() {
        let url = variable("TEST_NATS_URL");
        let unreachable = NatsPublisher::connect(&closed_address()).await.unwrap();
        conforms(NatsTopic::new(&url).await, async || NatsPublisher::connect(&url).await.unwrap(), unreachable).await;
    }

    async fn nats_survives_a_restart() {
        let (db, server) = (Db::new(Kind::Sqlite).await, PrivateServer::new("nats"));
        let mut topic = NatsTopic::new(&server.variable("TEST_NATS_URL")).await;
        let _relay = db.spawn(&format!("relay --publish {} --max-attempts 1", server.variable("TEST_NATS_URL")));
        survives(&db, &mut topic, async |down| if down { server.stop() } else { server.start() }).await;
    }

    async fn nats_drops_a_retry_and_keeps_a_replay() {
        let url = variable("TEST_NATS_URL");
        let (mut topic, publisher) = (NatsTopic::new(&url).await, NatsPublisher::connect(&url).await.unwrap());
        let once = event(topic.name(), "x");
        for event in [once.clone(), once.clone(), once.clone().with_replays(1)] {
            publisher.publish(&event).await.unwrap();
        }
        assert_eq!(topic.receive().await, [once.clone(), once]);
    }

    async fn nats_fails_without_permission_room_or_durability() {
        let url = variable("TEST_NATS_URL");
        let (context, [full, unsafe_]) = (async_nats::jetstream::new(async_nats::connect(&url).await.unwrap()), ["full", "async"].map(unique));
        for mut config in [serde_json::json!({"name": full, "max_bytes": 1, "discard": "new"}), serde_json::json!({"name": unsafe_, "persist_mode": "async"})] {
            config["subjects"] = serde_json::json!([config["name"]]);
            let reply: serde_json::Value = context.request(format!("STREAM.CREATE.{}", config["name"].as_str().unwrap()), &config).await.unwrap();
            assert!(reply["error"].is_null(), "{reply}");
        }
        let publisher = NatsPublisher::connect(&url.replace("://", "://relay:secret@")).await.unwrap();
        let events = ["forbidden.topic", &full, &unsafe_].map(|topic| event(topic, "x"));
        assert_eq!(classes(&publisher, events.into()).await, [Some(FailureClass::Failed); 3]);
    }

    async fn nats_asks_again_about_a_stream_that_it_could_not_look_at() {
        let (url, [subject, stream]) = (variable("TEST_NATS_URL"), ["subject", "late"].map(unique));
        let client = async_nats::connect(&url).await.unwrap();
        // It acknowledges in the name of a stream that JetStream does not know yet.
        let publisher = answered_with(&client, &subject, serde_json::json!({"stream": stream, "seq": 1})).await;
        publisher.publish(&event(&subject, "x")).await.unwrap();
        let config = serde_json::json!({"name": stream, "persist_mode": "async"});
        let _: serde_json::Value = async_nats::jetstream::new(client).request(format!("STREAM.CREATE.{stream}"), &config).await.unwrap();
        eventually("it is refused", async || classes(&publisher, vec![event(&subject, "x")]).await == [Some(FailureClass::Failed)]).await;
    }

    async fn nats_trusts_a_stream_that_it_may_not_look_at_under_a_short_timeout() {
        let (db, url) = (Db::new(Kind::Sqlite).await, variable("TEST_NATS_URL"));
        async_nats::jetstream::new(async_nats::connect(&url).await.unwrap()).create_stream("hidden").await.unwrap();
        db.fill("hidden", 0..3, 1).await;
        let _relay = db.spawn(&format!("relay --publish {} --publish-timeout 1s", url.replace("://", "://relay:secret@")));
        db.drained().await;
    }

    async fn nats_takes_no_acknowledgement_without_a_place_in_the_stream() {
        let (client, subject) = (async_nats::connect(variable("TEST_NATS_URL")).await.unwrap(), unique("subject"));
        let publisher = answered_with(&client, &subject, serde_json::json!({"stream": "s", "seq": 0, "duplicate": true})).await;
        assert_eq!(classes(&publisher, vec![event(&subject, "x")]).await, [Some(FailureClass::Unavailable)]);
    }

    async fn another_producers_message_has_the_brokers_id_on_nats_and_rabbitmq() {
        let (nats, amqp) = (variable("TEST_NATS_URL"), variable("TEST_AMQP_URL"));
        let (mut topic, mut queue) = (NatsTopic::new(&nats).await, RabbitQueue::new(&amqp).await);
        let message = async_nats::jetstream::message::PublishMessage::build().payload("x".into()).message_id("theirs");
        let context = async_nats::jetstream::new(async_nats::connect(&nats).await.unwrap());
        context.send_publish(topic.name().to_owned(), message).await.unwrap().await.unwrap();
        assert_eq!(topic.receives(1).await, [Event::new("theirs", topic.name()).with_payload("x")]);
        let ((_connection, channel), properties) = (rabbit_channel(&amqp).await, BasicProperties::default().with_message_id("theirs".into()));
        channel.basic_publish("".into(), queue.name().into(), Default::default(), b"x", properties).await.unwrap();
        assert_eq!(queue.receives(1).await, [Event::new("theirs", queue.name()).with_payload("x")]);
    }

    async fn nats_with_tls_and_a_password() {
        let url = variable("TEST_NATS_URL");
        let config = format!("publish = '{}'\n[nats.tls]\nca = {{ file = 'CA' }}", url.replace("nats://", "tls://relay:secret@"));
        sends_with_config(&mut NatsTopic::new(&url).await, &config).await;
    }

    async fn the_nats_consumer_example() {
        let url = variable("TEST_NATS_URL");
        let topic = NatsTopic::new(&url).await;
        let consumer = async |inbox| consumers::nats::consume(&url, topic.name(), inbox).await;
        example_applies_once(NatsPublisher::connect(&url).await.unwrap(), topic.name(), consumer).await;
    }

    async fn rabbitmq_conforms() {
        let url = variable("TEST_AMQP_URL");
        let unreachable = RabbitMqPublisher::connect(&format!("amqp://{}", closed_address())).unwrap();
        conforms(RabbitQueue::new(&url).await, async || RabbitMqPublisher::connect(&url).unwrap(), unreachable).await;
    }

    async fn rabbitmq_survives_a_restart() {
        let (db, server) = (Db::new(Kind::Sqlite).await, PrivateServer::new("rabbitmq"));
        let mut queue = RabbitQueue::new(&server.variable("TEST_AMQP_URL")).await;
        let _relay = db.spawn(&format!("relay --publish {} --max-attempts 1", server.variable("TEST_AMQP_URL")));
        survives(&db, &mut queue, async |down| if down { server.stop() } else { server.start() }).await;
    }

    async fn rabbitmq_confirms_only_what_a_queue_has_taken() {
        let url = variable("TEST_AMQP_URL");
        let ((_connection, channel), name) = (rabbit_channel(&url).await, unique("limited"));
        let mut limited = FieldTable::default();
        limited.insert("x-max-length".into(), AMQPValue::LongInt(100));
        limited.insert("x-overflow".into(), AMQPValue::LongString("reject-publish".into()));
        channel.queue_declare(name.as_str().into(), QueueDeclareOptions::durable(), limited).await.unwrap();
        let through = |exchange| RabbitMqPublisher::connect(&url).unwrap().exchange(exchange).unwrap();
        let batch = |count| (0..count).map(|_| event(&name, "x")).collect();
        for exchange in ["amq.direct", "no such exchange"] {
            assert_eq!(classes(&through(exchange), batch(600)).await, [Some(FailureClass::Failed); 600], "{exchange}");
        }
        channel.queue_bind(name.as_str().into(), "amq.direct".into(), name.as_str().into(), Default::default(), Default::default()).await.unwrap();
        let outcomes = classes(&through("amq.direct"), batch(150)).await;
        let count = |class| outcomes.iter().filter(|have| **have == class).count();
        assert_eq!((count(None), count(Some(FailureClass::Failed))), (100, 50));
    }

    async fn rabbitmq_with_tls_and_an_exchange() {
        let url = variable("TEST_AMQP_URL");
        let (mut queue, (_connection, channel), exchange) = (RabbitQueue::new(&url).await, rabbit_channel(&url).await, unique("exchange"));
        let mut copy = RabbitQueue::new(&url).await;
        channel.exchange_declare(exchange.as_str().into(), txoutbox::rabbitmq::lapin::ExchangeKind::Fanout, Default::default(), Default::default()).await.unwrap();
        for name in [queue.name(), copy.name()] {
            channel.queue_bind(name.into(), exchange.as_str().into(), "".into(), Default::default(), Default::default()).await.unwrap();
        }
        let config = format!("publish = '{}/'\n[rabbitmq]\nexchange = '{exchange}'\ntls.ca = {{ file = 'CA' }}", variable("TEST_AMQPS_URL"));
        sends_with_config(&mut queue, &config).await;
        assert_complete_and_ordered(&copy.receives(3).await, 3, 1);
    }

    async fn the_rabbitmq_consumer_example() {
        let url = variable("TEST_AMQP_URL");
        let queue = RabbitQueue::new(&url).await;
        let consumer = async |inbox| consumers::rabbitmq::consume(&url, queue.name(), inbox).await;
        example_applies_once(RabbitMqPublisher::connect(&url).unwrap(), queue.name(), consumer).await;
    }

    async fn one_table_feeds_several_brokers_while_one_is_down() {
        let (db, endpoint, url) = (Db::new(Kind::Postgres).await, Endpoint::start().await, variable("TEST_NATS_URL"));
        let mut nats = NatsTopic::new(&url).await;
        let routes = [("down.*", format!("kafka://{}", closed_address())), (nats.name(), url), ("hooks", endpoint.url.clone())];
        let config: String = routes.iter().map(|(topic, url)| format!("[[routes]]\ntopics = ['{topic}']\npublish = '{url}'\n")).collect();
        db.sql("INSERT INTO outbox (topic, message_key) SELECT 'down.' || n % 3, 'd' || n FROM generate_series(1, 20000) n; INSERT INTO outbox (topic) VALUES ('unrouted')").await;
        db.fill(nats.name(), 0..500, 10).await;
        db.fill("hooks", 0..500, 10).await;
        let _relay = db.spawn(&format!("relay --config {}", db.file("routes.toml", &config)));
        assert_complete_and_ordered(&endpoint.receives(500).await, 500, 10);
        assert_complete_and_ordered(&nats.receives(500).await, 500, 10);
        eventually("the unrouted one has failed", async || db.count("outbox WHERE attempts > 0 AND last_error LIKE 'no route%'").await == 1).await;
        assert_eq!(db.count("outbox WHERE attempts > 0").await, 1);
    }
}
