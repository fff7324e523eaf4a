//! Kafka: TLS, transactions, and its client's traps.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use futures::future::join_all;
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::timeout;
use txoutbox::kafka::rdkafka::ClientConfig;
use txoutbox::kafka::rdkafka::message::{Header, OwnedHeaders};
use txoutbox::kafka::rdkafka::producer::{FutureProducer, FutureRecord};
use txoutbox::kafka::{KafkaPublisher, event_from};
use txoutbox::publisher::FailureClass;
use txoutbox::{Message, Publisher};

use crate::broker::common::{classes, event, rejects_wildcards_and_adds_nothing, sends_with_config};
use crate::support::brokers::{KafkaTopic, Topic};
use crate::support::{
    Db, KafkaProxy, Kind, SECOND, assert_complete_and_ordered, closed_address, eventually, text, texts,
    unique, variable,
};

/// A topic, a proxy to its broker, and a publisher that goes through the proxy.
async fn through_a_proxy(settings: &[(&str, &str)]) -> (KafkaTopic, Arc<KafkaProxy>, KafkaPublisher) {
    let brokers = variable("TEST_KAFKA_BROKERS");
    let mut config = ClientConfig::new();
    let topic = KafkaTopic::new(&brokers).await;
    let (proxy, address) = KafkaProxy::start(brokers).await;
    for (name, value) in settings {
        config.set(*name, *value);
    }
    (topic, proxy, KafkaPublisher::new(config.set("bootstrap.servers", address)).unwrap())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn kafka_carries_an_event_unchanged() {
    let brokers = variable("TEST_KAFKA_BROKERS");
    rejects_wildcards_and_adds_nothing(
        KafkaTopic::new(&brokers).await,
        KafkaPublisher::connect(&brokers).unwrap(),
    )
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn kafka_stores_nothing_of_a_key_after_a_message_that_it_refused() {
    let db = Db::new(Kind::Sqlite).await;
    let brokers = variable("TEST_KAFKA_BROKERS");
    let topic = KafkaTopic::named(&brokers, &unique("small"), &[("max.message.bytes", "2000")]).await;
    let keyed = |payload: String| Message::new(topic.name(), payload).key("key");
    db.enqueue([keyed("first".into()), keyed("x".repeat(3000)), keyed("third".into())]).await;
    db.fill(topic.name(), 0..600, 300).await;
    db.run(&format!("relay --publish kafka://{brokers} --until-empty")).await.ok();
    let (of_the_key, others): (Vec<_>, Vec<_>) =
        topic.read_to_end().await.into_iter().partition(|event| event.key() == Some("key"));
    assert_eq!(texts(&of_the_key), ["first"]);
    assert_complete_and_ordered(&others, 600, 300);
    assert_eq!(db.count("outbox WHERE attempts > 0 AND last_error LIKE '%max.message.bytes%'").await, 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn kafka_transactions_carry_a_hot_key_up_to_a_message_that_is_refused() {
    let db = Db::new(Kind::Sqlite).await;
    let brokers = variable("TEST_KAFKA_BROKERS");
    let mut topic = KafkaTopic::named(&brokers, &unique("hot"), &[("max.message.bytes", "1100000")]).await;
    db.fill(topic.name(), 0..3000, 1).await;
    db.enqueue([Message::new(topic.name(), "x".repeat(2 << 20)).key("k0")]).await;
    db.fill(topic.name(), 3000..4000, 1).await;
    let relay = format!("relay --publish kafka://{brokers} --hot-key-transactions --until-empty");
    db.run(&relay).await.ok();
    let mut events = topic.receives(3000).await;
    events.extend(topic.read_to_end().await);
    assert_complete_and_ordered(&events, 3000, 1);
    assert_eq!(db.count("outbox WHERE attempts > 0 AND last_error LIKE '%max.message.bytes%'").await, 1);
    assert!(topic.end_offsets().await > events.len() as i64, "no transaction has left its marker");
    db.run("discard --all").await.ok();
    db.run(&relay).await.ok();
    events.extend(topic.receives(1000).await);
    assert_complete_and_ordered(&events, 4000, 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn kafka_keys_are_partitioned_as_by_javas_client() {
    let brokers = variable("TEST_KAFKA_BROKERS");
    let topic = KafkaTopic::new(&brokers).await;
    let publisher = KafkaPublisher::connect(&brokers).unwrap();
    // What Java's murmur2 gives for these keys.
    let hashes: [(&str, i32); 3] = [("21", -973932308), ("abc", 479470107), ("foobar", -790332482)];
    classes(&publisher, hashes.iter().map(|(key, _)| event(topic.name(), "").with_key(*key)).collect()).await;
    assert_eq!(
        topic.partitions_by_key(3).await,
        hashes.map(|(key, hash)| (key.to_owned(), (hash & i32::MAX) % KafkaTopic::PARTITIONS))
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn kafka_takes_a_topic_that_is_created_later() {
    let db = Db::new(Kind::Sqlite).await;
    let brokers = variable("TEST_KAFKA_BROKERS");
    let name = unique("later");
    db.fill(&name, 0..4, 2).await;
    let _relay = db.spawn(&format!("relay --publish kafka://{brokers}"));
    eventually("it has failed", async || {
        db.count("outbox WHERE attempts > 0 AND last_error LIKE '%create it%'").await == 2
    })
    .await;
    assert_complete_and_ordered(&KafkaTopic::named(&brokers, &name, &[]).await.receives(4).await, 4, 2);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn another_producers_message_on_kafka_needs_an_id() {
    let brokers = variable("TEST_KAFKA_BROKERS");
    let topic = KafkaTopic::new(&brokers).await;
    let producer: FutureProducer = ClientConfig::new().set("bootstrap.servers", &brokers).create().unwrap();
    for key in ["id", "other"] {
        let headers = OwnedHeaders::new().insert(Header { key, value: Some("theirs") });
        producer
            .send(FutureRecord::to(topic.name()).key("k").payload("x").headers(headers), None)
            .await
            .unwrap();
    }
    let mut messages = Vec::new();
    eventually("both have arrived", async || (messages.extend(topic.messages()), messages.len() == 2).1)
        .await;
    let id = |n: usize, fallback| event_from(&messages[n], fallback).ok().map(|event| event.id().to_owned());
    assert_eq!(
        [id(0, None), id(1, None), id(1, Some("given"))],
        [Some("theirs".into()), None, Some("given".into())]
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn kafka_with_tls_and_sasl() {
    let config = format!(
        "publish = 'kafka://{}'\n[kafka]\n'security.protocol' = 'SASL_SSL'\nssl.ca.location = 'CA'\nsasl.mechanism = 'PLAIN'\n\
         sasl.username = 'relay'\nsasl.password = 'secret'\nlinger.ms = 1",
        variable("TEST_KAFKA_TLS_BROKERS")
    );
    sends_with_config(&mut KafkaTopic::new(&variable("TEST_KAFKA_BROKERS")).await, &config).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn kafka_is_found_again_after_it_has_listed_no_broker() {
    let (topic, proxy, publisher) = through_a_proxy(&[
        ("topic.metadata.refresh.interval.ms", "200"),
        ("message.timeout.ms", "3000"),
        // The client's own recovery usually works, and depends on the order of its threads.
        ("metadata.recovery.strategy", "none"),
    ])
    .await;
    // As a relay whose publish timeout is the shorter one, it never sees the client's own.
    let publishes = async || {
        matches!(timeout(2 * SECOND, publisher.publish(&event(topic.name(), "x"))).await, Ok(Ok(())))
    };
    eventually("it has connected", publishes).await;
    proxy.unlist.store(true, SeqCst);
    eventually("it has lost the broker", async || {
        proxy.unlisted_replies.load(SeqCst) > 0 && !publishes().await
    })
    .await;
    proxy.unlist.store(false, SeqCst);
    eventually("it publishes again", publishes).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn kafka_explains_no_failure_by_an_outage_that_has_ended() {
    let brokers = variable("TEST_KAFKA_BROKERS");
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let topic = KafkaTopic::new(&brokers).await;
    let address = socket.local_addr().unwrap().to_string();
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", &address).set("message.timeout.ms", "3000");
    let publisher = KafkaPublisher::new(config.set("queue.buffering.max.kbytes", "1")).unwrap();
    let publish = async |bytes: usize| {
        let event = event(topic.name(), "").with_payload(vec![b'x'; bytes]);
        publisher.publish(&event).await.map_err(|error| error.to_string())
    };
    let outage = publish(1).await.unwrap_err();
    assert!(outage.contains(&address), "{outage}");

    let listener = socket.listen(8).unwrap();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let mut broker = TcpStream::connect(&brokers).await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut client, &mut broker).await });
        }
    });
    eventually("it publishes", async || publish(1).await.is_ok()).await;
    // The client's queue is too small for this, which it does not complain of.
    let full = publish(2000).await.unwrap_err();
    assert!(full.contains("QueueFull") && !full.contains(&address), "{full}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn kafka_acknowledges_no_refused_message_for_the_sake_of_a_later_one() {
    let (topic, proxy, publisher) = through_a_proxy(&[("message.timeout.ms", "100000")]).await;
    *proxy.refuse_once.lock().unwrap() = Some(topic.name().to_owned());
    let events = ["1", "2", "3", "4"].map(|text| event(topic.name(), text).with_key("one partition"));
    let publish = async |event| publisher.publish(event).await.map_err(|error| error.class());
    let later = async {
        eventually("the first is on its way", async || proxy.holds_a_write.load(SeqCst)).await;
        publish(&events[3]).await
    };
    let (earlier, later) = tokio::join!(join_all(events[..3].iter().map(publish)), later);
    let stored = texts(&topic.read_to_end().await);
    for (outcome, event) in earlier.into_iter().chain([later]).zip(&events) {
        let expected = if stored.contains(&text(event)) { Ok(()) } else { Err(FailureClass::Unavailable) };
        assert_eq!(outcome, expected, "{} with {stored:?} stored", text(event));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn kafka_commits_no_run_whose_first_message_was_refused() {
    let (mut topic, proxy, publisher) = through_a_proxy(&[("batch.num.messages", "1")]).await;
    let publisher = publisher.hot_key_transactions();
    let other = KafkaTopic::new(&variable("TEST_KAFKA_BROKERS")).await;
    // Elsewhere, so that the producer is still new to our topic.
    let trial = [event(other.name(), "x"), event(other.name(), "y")];
    eventually("transactions work", async || matches!(publisher.publish_run(&trial).await, Ok(2))).await;
    *proxy.refuse_once.lock().unwrap() = Some(topic.name().to_owned());
    let events = ["0", "1", "2"].map(|text| event(topic.name(), text).with_key("k0"));
    let mut acknowledged = 0;
    eventually("the run is acknowledged", async || {
        acknowledged += publisher.publish_run(&events[acknowledged..]).await.unwrap_or(0);
        acknowledged == events.len()
    })
    .await;
    assert!(proxy.holds_a_write.load(SeqCst));
    assert_complete_and_ordered(&topic.receives(3).await, 3, 1);
}

#[tokio::test]
async fn kafka_settings_that_void_a_guarantee_are_refused_without_showing_secrets() {
    for (name, value) in [
        ("acks", "0"),
        ("request.required.acks", "1"),
        ("enable.idempotence", "false"),
        ("sasl.pasword", "hunter2"),
    ] {
        let error = KafkaPublisher::new(
            ClientConfig::new().set("bootstrap.servers", closed_address()).set(name, value),
        )
        .unwrap_err();
        assert!(error.to_string().contains(name) && !format!("{error:?}").contains("hunter2"), "{error:?}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn kafka_gets_a_binary_key_and_a_chosen_partition() {
    use txoutbox::Message;
    use txoutbox::kafka::rdkafka::message::{Headers, Message as _};

    let brokers = variable("TEST_KAFKA_BROKERS");
    let db = Db::new(Kind::Sqlite).await;
    let topic = KafkaTopic::new(&brokers).await;
    let placed = (0..7).map(|n| Message::new(topic.name(), "").binary_key([0xff, 0, n]).partition(n.into()));
    let wrong = [
        Message::new(topic.name(), "").partition(99),
        Message::new(topic.name(), "").header("outbox-partition", "x"),
    ];
    db.enqueue(placed.chain(wrong)).await;
    db.run(&format!("relay --publish kafka://{brokers} --max-attempts 1 --until-empty")).await.ok();
    let mut found = Vec::new();
    crate::support::eventually("they have arrived", async || {
        found.extend(topic.messages());
        found.len() >= 7
    })
    .await;
    for message in found {
        assert_eq!(message.key().unwrap(), [0xff, 0, message.partition() as u8]);
        assert_eq!(message.headers().unwrap().count(), 2, "only the event id and the link");
    }
    let dead = db.run("list --state dead --json").await.ok();
    assert!(dead.contains("has no partition 99") && dead.contains("must be a number"), "{dead}");
}
