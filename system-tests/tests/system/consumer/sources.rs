//! How each broker hands out messages, and other producers' messages.

mod kafka;
mod nats;
mod odd_messages;
mod redis;

use std::time::Duration;

use txoutbox::kafka::rdkafka::consumer::{BaseConsumer, Consumer};
use txoutbox::kafka::rdkafka::message::{Header, OwnedHeaders};
use txoutbox::kafka::rdkafka::producer::{FutureProducer, FutureRecord};
use txoutbox::kafka::rdkafka::{ClientConfig, TopicPartitionList};
use txoutbox::nats::async_nats::{self, jetstream};
use txoutbox::rabbitmq::lapin::BasicProperties;
use txoutbox::rabbitmq::lapin::options::BasicConsumeOptions;
use txoutbox::rabbitmq::lapin::types::AMQPValue;
use txoutbox::sqs::aws_sdk_sqs::types::QueueAttributeName;

use crate::support::brokers::{KafkaTopic, RabbitQueue, SqsQueue, Topic, rabbit_channel};
use crate::support::{
    Db, Endpoint, Kind, Process, Proxy, SECOND, address_of, assert_complete_and_ordered, eventually, outbox,
    texts, unique, variable, with_address,
};

/// The command, able to reach the test's SQS too.
pub(crate) fn spawn(database: &str, arguments: &str) -> Process {
    let aws = [("AWS_REGION", "us-east-1".to_owned()), ("AWS_ENDPOINT_URL", variable("TEST_SQS_ENDPOINT"))];
    Process::spawn(outbox(arguments).env("DATABASE_URL", database).envs(aws))
}

struct Scene {
    db: Db,
    endpoint: Endpoint,
    from: String,
    topic: String,
}

impl Scene {
    async fn new(kind: Kind, from: String, topic: &str) -> Self {
        Self { db: Db::new(kind).await, endpoint: Endpoint::start().await, from, topic: topic.to_owned() }
    }

    async fn kafka() -> Self {
        let brokers = variable("TEST_KAFKA_BROKERS");
        Self::new(Kind::Postgres, format!("kafka://{brokers}"), KafkaTopic::new(&brokers).await.name()).await
    }

    async fn send(&self, range: std::ops::Range<i64>, keys: i64) {
        self.db.fill(&self.topic, range, keys).await;
        spawn(&self.db.url, &format!("relay --publish {} --until-empty", self.from)).wait().await.ok();
    }

    /// The consumer has the topic's name, which makes its group the test's own.
    fn command(&self, options: &str) -> String {
        let Self { from, topic, endpoint, .. } = self;
        format!(
            "consume --consumer {topic} --from {from} --topic {topic} --publish {} {options}",
            endpoint.url
        )
    }

    fn consume(&self, options: &str) -> Process {
        spawn(&self.db.url, &self.command(options))
    }

    async fn drain(&self, options: &str) -> String {
        let output = self.consume(&format!("--until-empty {options}")).wait().await;
        assert_eq!(output.code, Some(0), "{output:?}");
        output.stderr
    }

    /// Summed over the partitions.
    fn committed(&self) -> i64 {
        let mut config = ClientConfig::new();
        let consumer: BaseConsumer = config
            .set("bootstrap.servers", variable("TEST_KAFKA_BROKERS"))
            .set("group.id", &self.topic)
            .create()
            .unwrap();
        let mut partitions = TopicPartitionList::new();
        partitions.add_partition_range(&self.topic, 0, KafkaTopic::PARTITIONS - 1);
        let offsets =
            tokio::task::block_in_place(|| consumer.committed_offsets(partitions, 30 * SECOND)).unwrap();
        offsets.elements().iter().map(|one| one.offset().to_raw().unwrap().max(0)).sum()
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn kafka_moves_past_one_bad_event_and_commits_its_offsets() {
    let scene = Scene::kafka().await;
    scene.send(0..600, 100).await;
    scene.endpoint.refuse("387", 422);
    scene.drain("").await;
    assert_eq!(
        (scene.endpoint.events().len(), scene.db.count("outbox_received").await, scene.committed()),
        (597, 3, 600)
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn kafka_can_start_from_the_latest_message_and_then_misses_none() {
    let scene = Scene::kafka().await;
    scene.send(0..1, 1).await;
    scene.drain("--start latest").await;
    scene.send(1..21, 20).await;
    scene.drain("--start latest").await;
    assert_eq!(scene.endpoint.events().len(), 20);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn kafka_keeps_the_backlog_through_a_long_wait() {
    let scene = Scene::kafka().await;
    scene.send(0..8000, 50).await;
    scene.endpoint.answer(|_| Endpoint::HANG);
    let consumer = scene
        .consume("--backlog 1000 --publish-timeout 25s --lease 6s --max-attempts 1 --listen 127.0.0.1:0");
    let waited = async || consumer.metric("outbox_oldest_pending_seconds").await > 17.0;
    eventually("it has waited for longer than it keeps its connection", waited).await;
    let stored = scene.db.count("outbox_received").await;
    assert!((750..=2000).contains(&stored), "{stored}");
    assert_eq!(scene.committed(), stored);
    scene.endpoint.answer(|_| 200);
    assert_complete_and_ordered(&scene.endpoint.receives(8000).await, 8000, 50);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn kafka_replaces_a_killed_receiver_in_about_a_lease() {
    let scene = Scene::kafka().await;
    let killed = scene.consume("--lease 1s");
    scene.send(0..20, 20).await;
    scene.endpoint.receives(20).await;
    drop(killed);
    scene.send(20..40, 20).await;
    scene.drain("--lease 1s --max-runtime 40s").await;
    assert_complete_and_ordered(&scene.endpoint.events(), 40, 20);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn kafka_messages_of_other_producers_are_handled_once_and_in_order() {
    let scene = Scene::kafka().await;
    let producer: FutureProducer =
        ClientConfig::new().set("bootstrap.servers", variable("TEST_KAFKA_BROKERS")).create().unwrap();
    let long = vec![b'k'; 300];
    let huge = vec![b'h'; 70_000];
    let messages: [(&[u8], &str, &[u8]); 7] = [
        (&[0xff, 0], "id", b"an entity"),
        (&[0xff, 0], "id", b"an entity"),
        (&long, "attempt", &[0, 0, 0, 1]),
        (&long, "their-id", &[0xff]),
        (&long, "their-id", &[0xfe]),
        (&long, "their-id", &[0xfe]),
        (b"k", "too long", &huge),
    ];
    for (number, (key, name, value)) in messages.into_iter().enumerate() {
        let payload = number.to_string();
        let headers = OwnedHeaders::new().insert(Header { key: name, value: Some(value) });
        producer
            .send(FutureRecord::to(&scene.topic).key(key).payload(&payload).headers(headers), Duration::MAX)
            .await
            .unwrap();
    }
    scene.drain("--id-header their-id").await;
    // With no positions and another group, it reads them all again.
    scene.db.sql("DELETE FROM outbox_streams").await;
    let again = scene
        .command("--id-header their-id --until-empty")
        .replace(&scene.from, &format!("{}?group.id={}", scene.from, unique("group")));
    scene.db.run(&again).await.ok();
    let mut events = scene.endpoint.events();
    events.sort_by_key(|event| event.header("outbox-key-hex") != Some("ff00"));
    assert_eq!(texts(&events), ["0", "1", "2", "3", "4"]);
    assert_eq!(scene.db.count("outbox_received WHERE state = 2 AND last_error LIKE '%headers%'").await, 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_keeps_order_across_subjects_and_reads_a_stream_that_is_made_anew() {
    let url = variable("TEST_NATS_URL");
    let name = unique("stream");
    let context = jetstream::new(async_nats::connect(&url).await.unwrap());
    let config = jetstream::stream::Config {
        name: name.clone(),
        subjects: vec![format!("{name}.>")],
        ..Default::default()
    };
    let publish = async |range: std::ops::Range<usize>| {
        for n in range {
            let headers =
                async_nats::HeaderMap::from_iter([("event-key".parse().unwrap(), "k0".parse().unwrap())]);
            let subject = format!("{name}.{}", ["a", "b.c", "late"][n % 3]);
            context
                .publish_with_headers(subject, headers, n.to_string().into())
                .await
                .unwrap()
                .await
                .unwrap();
        }
    };
    context.create_stream(config.clone()).await.unwrap();
    publish(0..6).await;
    let scene = Scene::new(Kind::MySql, url, &format!("{name}.a")).await;
    scene.drain(&format!("--topic {name}.b.*")).await;
    assert_eq!(texts(&scene.endpoint.take()), ["0", "1", "3", "4"]);

    // With no markers, only the stored positions keep those from coming again.
    scene.db.sql("DELETE FROM outbox_inbox").await;
    let consumers =
        [(); 2].map(|()| scene.consume(&format!("--topic {name}.b.* --topic {name}.late --lease 2s")));
    assert_eq!(texts(&scene.endpoint.receives(2).await), ["2", "5"]);
    eventually("both processes work", async || {
        scene.db.count("outbox_consumer_relays WHERE shards <> 0").await == 2
    })
    .await;
    assert_eq!(context.get_stream(&name).await.unwrap().cached_info().state.consumer_count, 1);

    context.delete_stream(&name).await.unwrap();
    context.create_stream(config).await.unwrap();
    publish(6..12).await;
    assert_eq!(texts(&scene.endpoint.receives(8).await)[2..], ["6", "7", "8", "9", "10", "11"]);
    drop(consumers);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn rabbitmq_has_one_receiver_or_says_that_order_is_at_risk() {
    let url = variable("TEST_AMQP_URL");
    let queues = [
        RabbitQueue::new(&url).await,
        RabbitQueue::single(&url).await,
        RabbitQueue::of_type(&url, "quorum").await,
    ];
    for (queue, is_at_risk) in queues.iter().zip([false, false, true]) {
        let scene = Scene::new(Kind::Sqlite, url.clone(), queue.name()).await;
        scene.send(0..20, 2).await;
        let log = scene.drain("").await;
        assert_eq!(log.contains("x-single-active-consumer"), is_at_risk, "{log}");
        assert_complete_and_ordered(&scene.endpoint.events(), 20, 2);
    }

    let scene = Scene::new(Kind::Sqlite, url.clone(), queues[0].name()).await;
    let (_connection, channel) = rabbit_channel(&url).await;
    let _consumer = scene.consume("");
    for properties in
        [BasicProperties::default(), BasicProperties::default().with_message_id("theirs".into())]
    {
        channel
            .basic_publish("".into(), queues[0].name().into(), Default::default(), b"x", properties)
            .await
            .unwrap();
    }
    assert_eq!(scene.endpoint.receives(1).await[0].id(), "theirs");
    eventually("the one with no id is dead", async || {
        scene.db.count("outbox_received WHERE last_error LIKE '%has no id%'").await == 1
    })
    .await;
    for (id, extra) in [(5, "{bad"), (6, "{}")] {
        let headers = [
            ("event-id", id.into()),
            ("event-key", 7.into()),
            ("outbox-extra", AMQPValue::LongString(extra.into())),
        ];
        let properties = BasicProperties::default().with_headers(crate::support::brokers::table(headers));
        channel
            .basic_publish("".into(), queues[0].name().into(), Default::default(), b"seen", properties)
            .await
            .unwrap();
    }
    eventually("one that cannot be read holds its key", async || {
        scene.db.count("outbox_received WHERE CAST(held_key AS text) = '7'").await == 2
    })
    .await;
    let shown = scene.db.run(&format!("show 5 --consumer {} --json", scene.topic)).await.json().to_string();
    assert!(["damaged", "{bad", "seen"].iter().all(|part| shown.contains(part)), "{shown}");
    let second = channel
        .basic_consume(queues[0].name().into(), "".into(), BasicConsumeOptions::default(), Default::default())
        .await;
    assert!(second.is_err(), "the consumer is exclusive");
}

/// The broker would drop a message that it had to send a second time.
async fn an_outage_of_the_database_costs_no_redelivery(scene: Scene, is_still_held: impl AsyncFn() -> bool) {
    let proxy = Proxy::start(&address_of(&scene.db.url)).await.unwrap();
    let consumer = spawn(
        &with_address(&scene.db.url, proxy.address()),
        &scene.command("--lease 3s --listen 127.0.0.1:0"),
    );
    scene.send(0..1, 1).await;
    scene.endpoint.receives(1).await;
    proxy.cut();
    scene.send(1..6, 1).await;
    eventually("it cannot store them", async || consumer.metric("outbox_sources_unavailable").await == 1.0)
        .await;
    let metrics = consumer.get("/metrics").await.1;
    let words =
        include_str!("../../../../docs/alerts.yml").split(|c: char| !c.is_ascii_lowercase() && c != '_');
    for metric in
        words.filter(|word| word.starts_with("outbox_received") || word.starts_with("outbox_sources"))
    {
        assert!(metrics.contains(metric), "{metric}");
    }
    // The fault must last for longer than the broker waits.
    tokio::time::sleep(7 * SECOND).await;
    assert!(is_still_held().await);
    proxy.restore();
    assert_complete_and_ordered(&scene.endpoint.receives(6).await, 6, 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn rabbitmq_drops_nothing_while_the_database_is_down() {
    let url = variable("TEST_AMQP_URL");
    let name = unique("queue");
    let (_connection, channel) = rabbit_channel(&url).await;
    let quorum = AMQPValue::LongString("quorum".into());
    let arguments =
        [("x-queue-type", quorum), ("x-single-active-consumer", true.into()), ("x-delivery-limit", 1.into())];
    let durable = txoutbox::rabbitmq::lapin::options::QueueDeclareOptions::durable();
    channel
        .queue_declare(name.as_str().into(), durable, crate::support::brokers::table(arguments))
        .await
        .unwrap();
    let passive = txoutbox::rabbitmq::lapin::options::QueueDeclareOptions { passive: true, ..durable };
    let is_held = async || {
        channel
            .queue_declare(name.as_str().into(), passive, Default::default())
            .await
            .unwrap()
            .message_count()
            == 0
    };
    an_outage_of_the_database_costs_no_redelivery(Scene::new(Kind::Postgres, url, &name).await, is_held)
        .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn sqs_moves_nothing_to_its_dead_letter_queue_while_the_database_is_down() {
    let endpoint = variable("TEST_SQS_ENDPOINT");
    let queue = SqsQueue::new(&endpoint, true).await;
    let dead = SqsQueue::new(&endpoint, true).await;
    let policy = format!(
        r#"{{"maxReceiveCount": "1", "deadLetterTargetArn": "arn:aws:sqs:elasticmq:000000000000:{}"}}"#,
        dead.name()
    );
    queue
        .client
        .set_queue_attributes()
        .queue_url(&queue.url)
        .attributes(QueueAttributeName::RedrivePolicy, policy)
        .send()
        .await
        .unwrap();
    let is_hidden = async || {
        queue.client.receive_message().queue_url(&queue.url).send().await.unwrap().messages().is_empty()
    };
    an_outage_of_the_database_costs_no_redelivery(
        Scene::new(Kind::Postgres, "sqs://".into(), queue.name()).await,
        is_hidden,
    )
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn sqs_messages_of_other_producers_keep_their_groups_order() {
    let queue = SqsQueue::new(&variable("TEST_SQS_ENDPOINT"), true).await;
    for n in 0..30 {
        let message = queue.client.send_message().queue_url(&queue.url).message_body(n.to_string());
        message
            .message_group_id(format!("k{}", n % 2))
            .message_deduplication_id(n.to_string())
            .send()
            .await
            .unwrap();
    }
    let scene = Scene::new(Kind::Sqlite, "sqs://".into(), queue.name()).await;
    scene.drain("").await;
    assert_complete_and_ordered(&scene.endpoint.events(), 30, 2);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_handler_that_aborts_kills_a_few_processes_and_then_only_its_event() {
    let scene = Scene::kafka().await;
    scene.db.sql("CREATE TABLE effects (n bigint, k text)").await;
    scene.db.enqueue([txoutbox::Message::new(&scene.topic, "abort").key("poison")]).await;
    scene.send(0..50, 10).await;
    let start = || spawn(&scene.db.url, &format!("test-service {} {}", scene.from, scene.topic));
    let mut service = start();
    let mut crashes = 0;
    eventually("only it is left", async || {
        if service.has_ended() {
            service = start();
            crashes += 1;
        }
        scene.db.count("effects").await == 50 && scene.db.count("outbox_received WHERE state = 2").await == 1
    })
    .await;
    assert_eq!(crashes, 4);
}
