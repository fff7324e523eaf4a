//! Kafka: conformance, TLS, transactions, and its client's traps.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use txoutbox::kafka::rdkafka::ClientConfig;
use txoutbox::kafka::rdkafka::message::{Header, OwnedHeaders};
use txoutbox::kafka::rdkafka::producer::{FutureProducer, FutureRecord};
use txoutbox::kafka::{KafkaPublisher, event_from};
use txoutbox::{Message, Publisher};
use txoutbox_examples::consumers;

use crate::brokers::{classes, conforms, event, example_applies_once, sends_with_config};
use crate::support::brokers::{KafkaTopic, Topic};
use crate::support::{
    Db, Kind, assert_complete_and_ordered, closed_address, eventually, texts, unique, variable,
};

/// Stands in for a one-node cluster, and can leave the node out of its metadata, as Kafka does while
/// that node is stopping.
#[derive(Default)]
struct Unlisting {
    on: AtomicBool,
    replies: AtomicUsize,
}

impl Unlisting {
    async fn start(self: Arc<Self>, broker: String) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let lists = [&broker, &address].map(|address| {
            let port: u32 = address.rsplit(':').next().unwrap().parse().unwrap();
            // A compact array of node 1, with no rack and no tags.
            [&b"\x02\0\0\0\x01\x0a127.0.0.1"[..], &port.to_be_bytes(), b"\0\0"].concat()
        });
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let server = TcpStream::connect(&broker).await.unwrap();
                tokio::spawn(Arc::clone(&self).forward(client, server, lists.clone()));
            }
        });
        address
    }

    async fn forward(self: Arc<Self>, client: TcpStream, server: TcpStream, [real, ours]: [Vec<u8>; 2]) {
        let ((mut requests, mut client), (mut replies, mut server)) =
            (client.into_split(), server.into_split());
        let rewrite = async {
            while let Ok(length) = replies.read_u32().await {
                let mut reply = vec![0; length as usize];
                replies.read_exact(&mut reply).await?;
                let (list, unlist) =
                    (reply.windows(real.len()).position(|bytes| bytes == real), self.on.load(SeqCst));
                if let Some(at) = list {
                    reply.splice(at..at + real.len(), if unlist { vec![1] } else { ours.clone() });
                }
                client.write_all(&[&(reply.len() as u32).to_be_bytes()[..], &reply].concat()).await?;
                self.replies.fetch_add(usize::from(unlist && list.is_some()), SeqCst);
            }
            std::io::Result::Ok(())
        };
        tokio::select! {
            _ = tokio::io::copy(&mut requests, &mut server) => {}
            _ = rewrite => {}
        }
    }
}

server_tests! {
    async fn kafka_conforms() {
        let brokers = variable("TEST_KAFKA_BROKERS");
        let unreachable = KafkaPublisher::connect(&closed_address()).unwrap();
        conforms(KafkaTopic::new(&brokers).await, async || KafkaPublisher::connect(&brokers).unwrap(), unreachable).await;
    }

    async fn kafka_stores_nothing_of_a_key_after_a_message_that_it_refused() {
        let (db, brokers) = (Db::new(Kind::Sqlite).await, variable("TEST_KAFKA_BROKERS"));
        let topic = KafkaTopic::named(&brokers, &unique("small"), &[("max.message.bytes", "2000")]).await;
        let keyed = |payload: String| Message::new(topic.name(), payload).key("key");
        db.enqueue([keyed("first".into()), keyed("x".repeat(3000)), keyed("third".into())]).await;
        db.fill(topic.name(), 0..600, 300).await;
        db.run(&format!("relay --publish kafka://{brokers} --until-empty")).await.ok();
        let (of_the_key, others): (Vec<_>, Vec<_>) = topic.read_to_end().await.into_iter().partition(|event| event.key() == Some("key"));
        assert_eq!(texts(&of_the_key), ["first"]);
        assert_complete_and_ordered(&others, 600, 300);
        assert_eq!(db.count("outbox WHERE attempts > 0 AND last_error LIKE '%max.message.bytes%'").await, 1);
    }

    async fn kafka_transactions_carry_a_hot_key_up_to_a_message_that_is_refused() {
        let (db, brokers) = (Db::new(Kind::Sqlite).await, variable("TEST_KAFKA_BROKERS"));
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

    async fn kafka_keys_are_partitioned_as_by_javas_client() {
        let brokers = variable("TEST_KAFKA_BROKERS");
        let (topic, publisher) = (KafkaTopic::new(&brokers).await, KafkaPublisher::connect(&brokers).unwrap());
        // What Java's murmur2 gives for these keys.
        let hashes: [(&str, i32); 3] = [("21", -973932308), ("abc", 479470107), ("foobar", -790332482)];
        classes(&publisher, hashes.iter().map(|(key, _)| event(topic.name(), "").with_key(*key)).collect()).await;
        assert_eq!(topic.partitions_by_key(3).await, hashes.map(|(key, hash)| (key.to_owned(), (hash & i32::MAX) % KafkaTopic::PARTITIONS)));
    }

    async fn kafka_takes_a_topic_that_is_created_later() {
        let (db, brokers, name) = (Db::new(Kind::Sqlite).await, variable("TEST_KAFKA_BROKERS"), unique("later"));
        db.fill(&name, 0..4, 2).await;
        let _relay = db.spawn(&format!("relay --publish kafka://{brokers}"));
        eventually("it has failed", async || db.count("outbox WHERE attempts > 0 AND last_error LIKE '%create it%'").await == 2).await;
        assert_complete_and_ordered(&KafkaTopic::named(&brokers, &name, &[]).await.receives(4).await, 4, 2);
    }

    async fn another_producers_message_on_kafka_needs_an_id() {
        let brokers = variable("TEST_KAFKA_BROKERS");
        let topic = KafkaTopic::new(&brokers).await;
        let producer: FutureProducer = ClientConfig::new().set("bootstrap.servers", &brokers).create().unwrap();
        for key in ["id", "other"] {
            let headers = OwnedHeaders::new().insert(Header { key, value: Some("theirs") });
            producer.send(FutureRecord::to(topic.name()).key("k").payload("x").headers(headers), None).await.unwrap();
        }
        let mut messages = Vec::new();
        eventually("both have arrived", async || (messages.extend(topic.messages()), messages.len() == 2).1).await;
        let id = |n: usize, fallback| event_from(&messages[n], fallback).ok().map(|event| event.id().to_owned());
        assert_eq!([id(0, None), id(1, None), id(1, Some("given"))], [Some("theirs".into()), None, Some("given".into())]);
    }

    async fn kafka_with_tls_and_sasl() {
        let config = format!(
            "publish = 'kafka://{}'\n[kafka]\n'security.protocol' = 'SASL_SSL'\nssl.ca.location = 'CA'\nsasl.mechanism = 'PLAIN'\n\
             sasl.username = 'relay'\nsasl.password = 'secret'\nlinger.ms = 1",
            variable("TEST_KAFKA_TLS_BROKERS")
        );
        sends_with_config(&mut KafkaTopic::new(&variable("TEST_KAFKA_BROKERS")).await, &config).await;
    }

    async fn the_kafka_consumer_example() {
        let brokers = variable("TEST_KAFKA_BROKERS");
        let topic = KafkaTopic::new(&brokers).await;
        let consumer = async |inbox| consumers::kafka::consume(&brokers, topic.name(), inbox).await;
        example_applies_once(KafkaPublisher::connect(&brokers).unwrap(), topic.name(), consumer).await;
    }

    async fn kafka_is_found_again_after_it_has_listed_no_broker() {
        let (brokers, fault) = (variable("TEST_KAFKA_BROKERS"), Arc::new(Unlisting::default()));
        let (topic, mut config) = (KafkaTopic::new(&brokers).await, ClientConfig::new());
        config.set("bootstrap.servers", Arc::clone(&fault).start(brokers).await);
        config.set("topic.metadata.refresh.interval.ms", "200").set("message.timeout.ms", "3000");
        // The client's own recovery usually works, and depends on the order of its threads.
        config.set("metadata.recovery.strategy", "none");
        let publisher = KafkaPublisher::new(&config).unwrap();
        let publishes = async || publisher.publish(&event(topic.name(), "x")).await.is_ok();
        eventually("it has connected", publishes).await;
        fault.on.store(true, SeqCst);
        eventually("it has lost the broker", async || fault.replies.load(SeqCst) > 0 && !publishes().await).await;
        fault.on.store(false, SeqCst);
        eventually("it publishes again", publishes).await;
    }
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
