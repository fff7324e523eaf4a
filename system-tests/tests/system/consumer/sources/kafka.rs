//! Kafka's groups, transactions, compression and headers, as a consumer meets them.

use std::ops::Range;
use std::sync::Arc;

use tokio::task::block_in_place;
use txoutbox::consumer::{Batch, Feed, Lookup, Streams, Subscription};
use txoutbox::kafka::KafkaSource;
use txoutbox::kafka::rdkafka::admin::{AdminClient, AdminOptions, NewPartitions, NewTopic, TopicReplication};
use txoutbox::kafka::rdkafka::client::DefaultClientContext;
use txoutbox::kafka::rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use txoutbox::kafka::rdkafka::message::{Header, OwnedHeaders};
use txoutbox::kafka::rdkafka::producer::{FutureProducer, FutureRecord, Producer};
use txoutbox::kafka::rdkafka::{ClientConfig, Offset, TopicPartitionList};
use txoutbox::memory::MemoryInbox;

use super::Scene;
use crate::support::brokers::{KafkaTopic, Topic};
use crate::support::{
    Kind, PrivateServer, SECOND, assert_complete_and_ordered, eventually, texts, unique, variable,
};

const KEYS: i64 = 10;
const LARGE_MESSAGES: (&str, &str) = ("message.max.bytes", "1000000000");

type Record<'a> = FutureRecord<'a, str, str>;

impl Scene {
    fn brokers(&self) -> &str {
        self.from.trim_start_matches("kafka://").split('?').next().unwrap()
    }

    fn client(&self, settings: &[(&str, &str)]) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", self.brokers());
        config.extend(settings.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())));
        config
    }

    fn producer(&self, settings: &[(&str, &str)]) -> FutureProducer {
        self.client(settings).set("enable.idempotence", "true").create().unwrap()
    }

    fn admin(&self) -> AdminClient<DefaultClientContext> {
        self.client(&[]).create().unwrap()
    }

    /// To the first partition.
    fn record<'a>(&'a self, payload: &'a str) -> Record<'a> {
        FutureRecord::to(&self.topic).partition(0).key("k").payload(payload)
    }

    /// Numbered messages with no id, over all partitions.
    async fn send_unidentified(&self, numbers: Range<i64>) {
        let texts = Vec::from_iter(numbers.map(|n| (format!("k{}", n % KEYS), n.to_string())));
        let records = texts.iter().map(|(key, payload)| Record::to(&self.topic).key(key).payload(payload));
        produce(&self.producer(&[]), records).await;
    }

    /// The same consumer's name and topic, in another database.
    async fn in_another_database(&self) -> Self {
        Self::new(Kind::Sqlite, self.from.clone(), &self.topic).await
    }

    /// Commits each partition's end with no metadata, as the earlier release did.
    fn commit_as_the_earlier_release(&self) {
        let consumer: BaseConsumer = self.client(&[("group.id", &self.topic)]).create().unwrap();
        let mut ends = TopicPartitionList::new();
        block_in_place(|| {
            for partition in 0..KafkaTopic::PARTITIONS {
                let (_, end) = consumer.fetch_watermarks(&self.topic, partition, 30 * SECOND).unwrap();
                ends.add_partition_offset(&self.topic, partition, Offset::Offset(end)).unwrap();
            }
            consumer.commit(&ends, CommitMode::Sync).unwrap();
        });
    }

    /// Leaves the database as the earlier release did: with markers, and a row with no position for each partition.
    async fn forget_positions(&self) {
        self.db.sql("UPDATE outbox_streams SET position = NULL").await;
    }

    fn source(&self) -> KafkaSource {
        KafkaSource::connect(self.brokers()).unwrap().topic(&self.topic)
    }

    fn subscription(&self) -> Subscription {
        Subscription::new(Arc::new(MemoryInbox::<()>::new().received(&self.topic)), 10 * SECOND)
    }

    fn first_stream(&self) -> String {
        format!("kafka/{}/0", self.topic)
    }

    async fn gaps(&self) -> i64 {
        self.db.count("outbox_gaps").await
    }
}

async fn produce(producer: &FutureProducer, records: impl IntoIterator<Item = Record<'_>>) {
    let sent = Vec::from_iter(records.into_iter().map(|record| producer.send_result(record).unwrap()));
    block_in_place(|| producer.flush(120 * SECOND)).unwrap();
    for delivery in sent {
        delivery.await.unwrap().map_err(|(error, _)| error).unwrap();
    }
}

fn headers(sent: &[(&str, Option<&[u8]>)]) -> OwnedHeaders {
    let mut headers = OwnedHeaders::new();
    for &(key, value) in sent {
        headers = headers.insert(Header { key, value });
    }
    headers
}

fn payloads(batch: &Batch) -> Vec<String> {
    texts(&Vec::from_iter(batch.arrivals().iter().map(|arrival| arrival.event().clone())))
}

/// Drives a source with no consumer, so that nothing but the source can notice what `change` does.
async fn yields_nothing_after(scene: &Scene, change: impl Future<Output = ()>) {
    use txoutbox::Source;

    let subscription = scene.subscription();
    let mut source = scene.source();
    produce(&scene.producer(&[]), [scene.record("before")]).await;
    drop(source.survey(&subscription).await.unwrap());
    source.assign(&scene.first_stream(), Some(&0.into())).await.unwrap();
    let mut receive = async || source.receive(&subscription).await.unwrap();
    eventually("the first has arrived", async || payloads(&receive().await) == ["before"]).await;
    change.await;
    produce(&scene.producer(&[]), ["after"; 5].map(|text| scene.record(text))).await;
    eventually("the partition is interrupted", async || {
        let batch = receive().await;
        assert_eq!(payloads(&batch), [""; 0]);
        format!("{batch:?}").contains("is_interrupted: true")
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nothing_is_yielded_from_a_topic_that_is_made_anew_and_filled_at_once() {
    let scene = Scene::kafka().await;
    yields_nothing_after(&scene, async {
        scene.admin().delete_topics(&[&scene.topic], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
        KafkaTopic::named(scene.brokers(), &scene.topic, &[]).await;
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nothing_is_yielded_from_a_broker_that_was_away() {
    let broker = PrivateServer::new("kafka");
    let address = broker.variable("TEST_KAFKA_BROKERS");
    let topic = KafkaTopic::new(&address).await;
    let scene = Scene::new(Kind::Sqlite, format!("kafka://{address}"), topic.name()).await;
    yields_nothing_after(&scene, async {
        broker.stop();
        broker.start();
        topic.end_offsets().await;
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_frozen_broker_holds_up_only_its_own_partition() {
    let _turn = crate::relay::failover::alone().await;
    let cluster = PrivateServer::new("kafka-cluster");
    let brokers = [1, 2, 3].map(|node| cluster.variable(&format!("TEST_KAFKA_BROKERS_{node}"))).join(",");
    let scene = Scene::new(Kind::Sqlite, format!("kafka://{brokers}"), "orders").await;
    let topic = NewTopic::new(&scene.topic, 2, TopicReplication::Variable(&[&[1], &[3]]))
        .set("min.insync.replicas", "1");
    eventually("every broker has joined", async || {
        scene.admin().create_topics([&topic], &AdminOptions::new()).await.unwrap()[0].is_ok()
    })
    .await;
    let producer = scene.producer(&[]);
    produce(&producer, [scene.record("before").partition(1)]).await;
    let consumer = scene.consume("");
    scene.endpoint.receives(1).await;

    cluster.on_node(3, "signal", &["STOP"]);
    consumer.logs("orders/1 is unavailable").await;
    for round in 1..=5 {
        produce(&producer, [scene.record("meanwhile")]).await;
        scene.endpoint.receives(1 + round).await;
    }
    cluster.on_node(3, "signal", &["CONT"]);
    produce(&producer, [scene.record("after").partition(1)]).await;
    assert_eq!(scene.endpoint.receives(7).await.len(), 7);
    assert_eq!(scene.gaps().await, 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn transactions_leave_no_gap_and_no_lag() {
    let scene = Scene::kafka().await;
    let producer = scene.producer(&[("transactional.id", &scene.topic)]);
    block_in_place(|| producer.init_transactions(60 * SECOND)).unwrap();
    for (text, commits) in [("0", true), ("aborted", false), ("1", true), ("aborted", false)] {
        producer.begin_transaction().unwrap();
        produce(&producer, [scene.record(text)]).await;
        let end =
            if commits { FutureProducer::commit_transaction } else { FutureProducer::abort_transaction };
        block_in_place(|| end(&producer, 60 * SECOND)).unwrap();
    }
    eventually("the last marker is passed", async || {
        scene.drain("").await;
        scene.committed() == 8
    })
    .await;
    scene.drain("").await;
    assert_eq!(texts(&scene.endpoint.events()), ["0", "1"]);
    assert_eq!(scene.gaps().await, 0);

    // Another log may have a marker, or an aborted message, where ours had its last one.
    let mut source = scene.source();
    drop(source.survey(&scene.subscription()).await.unwrap());
    let mut look = async |end: u64| source.message_before(&scene.first_stream(), &end.into()).await.unwrap();
    assert!(matches!(look(1).await, Lookup::Found(_)));
    assert!(matches!(look(2).await, Lookup::NeverThere));
    assert!(matches!(look(3).await, Lookup::Found(_)));
    assert!(matches!(look(8).await, Lookup::NeverThere));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn retention_that_passes_a_waiting_consumer_is_a_gap() {
    let scene = Scene::kafka().await;
    let producer = scene.producer(&[("batch.num.messages", "1")]);
    let padding = "x".repeat(200_000);
    produce(&producer, (0..100).map(|_| scene.record(&padding))).await;
    let received: Arc<dyn txoutbox::consumer::Received> = scene.db.received(&scene.topic).into();
    let mut feed = Feed::new(scene.source(), Subscription::new(Arc::clone(&received), 10 * SECOND));
    let mut take = async || {
        let batch = feed.receive().await.unwrap();
        received.insert(&batch).await.unwrap();
        feed.acknowledge().await.unwrap();
        payloads(&batch)
    };
    eventually("it has begun", async || !take().await.is_empty()).await;
    let mut all = TopicPartitionList::new();
    all.add_partition_offset(&scene.topic, 0, Offset::End).unwrap();
    scene.admin().delete_records(&all, &AdminOptions::new()).await.unwrap();
    produce(&producer, [scene.record("later")]).await;
    eventually("it goes on", async || take().await == ["later"]).await;
    assert_eq!(scene.gaps().await, 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_partition_that_is_added_is_read_from_its_start_even_at_latest() {
    let mut scene = Scene::kafka().await;
    scene.from += "?auto.offset.reset=latest&group.protocol=consumer&group.instance.id=one";
    scene.send_unidentified(0..20).await;
    scene.drain("").await;
    let more = NewPartitions::new(&scene.topic, 8);
    scene.admin().create_partitions([&more], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
    produce(&scene.producer(&[]), [scene.record("new").partition(7)]).await;
    scene.drain("").await;
    assert_eq!(texts(&scene.endpoint.events()), ["new"]);
    assert_eq!(scene.committed(), 20);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_group_serves_one_live_database_unless_it_is_shared() {
    let first = Scene::kafka().await;
    first.send_unidentified(0..20).await;
    let running = first.consume("");
    eventually("it has committed", async || first.committed() == 20).await;

    let second = first.in_another_database().await;
    second.consume("--until-empty").wait().await.fails(1, "--share-group");
    assert!(second.endpoint.events().is_empty());
    second.drain("--share-group").await;
    assert_complete_and_ordered(&second.endpoint.events(), 20, KEYS);

    first.send_unidentified(20..40).await;
    assert_complete_and_ordered(&first.endpoint.receives(40).await, 40, KEYS);
    eventually("it has committed again", async || first.committed() == 40).await;
    drop(running);
    let made_anew = first.in_another_database().await;
    made_anew.drain("").await;
    assert_complete_and_ordered(&made_anew.endpoint.events(), 40, KEYS);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn of_two_databases_that_start_together_one_is_refused() {
    let first = Scene::kafka().await;
    let second = first.in_another_database().await;
    let running = [first.consume(""), second.consume("")];
    let is_refused = |place: usize| running[place].log().contains("--share-group");
    eventually("one is refused", async || is_refused(0) || is_refused(1)).await;
    let (kept, refused) = if is_refused(1) { (&first, &second) } else { (&second, &first) };
    first.send_unidentified(0..20).await;
    assert_complete_and_ordered(&kept.endpoint.receives(20).await, 20, KEYS);
    assert!(refused.endpoint.events().is_empty());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn an_upgrade_goes_on_from_the_groups_offsets() {
    for options in ["", "--start latest"] {
        let scene = Scene::kafka().await;
        scene.send_unidentified(0..20).await;
        scene.drain("").await;
        scene.commit_as_the_earlier_release();
        // Only the offsets can keep these from coming again.
        scene.db.sql("UPDATE outbox_inbox SET event_id = concat('expired', event_id)").await;
        // The earlier release stored these, and was killed before it committed them.
        scene.send_unidentified(20..30).await;
        let mut other_group = scene.command("--until-empty");
        other_group =
            other_group.replace(&scene.from, &format!("{}?group.id={}", scene.from, unique("group")));
        scene.db.run(&other_group).await.ok();
        scene.forget_positions().await;

        scene.send_unidentified(30..50).await;
        scene.drain(options).await;
        assert_eq!(scene.endpoint.events().len(), 50);
        assert_complete_and_ordered(&scene.endpoint.events(), 50, KEYS);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn it_reads_beside_a_member_of_its_group_and_commits_when_that_has_left() {
    let scene = Scene::kafka().await;
    let member: BaseConsumer = scene.client(&[("group.id", &scene.topic)]).create().unwrap();
    member.subscribe(&[&scene.topic]).unwrap();
    eventually("it has joined", async || {
        drop(block_in_place(|| member.poll(SECOND / 10)));
        member.assignment().unwrap().count() > 0
    })
    .await;
    let consumer = scene.consume("");
    scene.send(0..20, KEYS).await;
    scene.endpoint.receives(20).await;
    assert_eq!(scene.committed(), 0);
    block_in_place(|| drop(member));
    eventually("it has committed", async || scene.committed() == 20).await;
    assert!(!consumer.log().contains("WARN"), "{}", consumer.log());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_restored_database_does_not_believe_the_groups_offsets() {
    let scene = Scene::kafka().await;
    scene.send_unidentified(0..20).await;
    scene.drain("").await;
    // The backup is from before the upgrade.
    scene.db.sql("CREATE TABLE backup AS SELECT * FROM outbox_inbox").await;
    scene.send_unidentified(20..25).await;
    scene.drain("").await;
    scene.db.sql("DELETE FROM outbox_inbox WHERE event_id NOT IN (SELECT event_id FROM backup)").await;
    scene.forget_positions().await;
    scene.endpoint.take();
    scene.drain("").await;
    let mut again = texts(&scene.endpoint.events());
    again.sort();
    assert_eq!(again, ["20", "21", "22", "23", "24"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn what_debezium_sends_again_takes_effect_once_with_its_id_header() {
    for (options, effects) in [("", 2), ("--id-header id", 1)] {
        let scene = Scene::kafka().await;
        let id = b"0b0e7e52-5c1c-4b6c-9f6c-3f1d0c7a9e11";
        let sent = || scene.record("paid").headers(headers(&[("id", Some(id))]));
        produce(&scene.producer(&[]), [sent(), sent()]).await;
        let log = scene.drain(options).await;
        assert_eq!(scene.endpoint.events().len(), effects);
        assert_eq!(log.contains("--id-header id"), options.is_empty(), "{log}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn repeated_binary_and_null_headers_are_kept() {
    let scene = Scene::kafka().await;
    let sent: [(_, Option<&[u8]>); 5] = [
        ("hop", Some(b"a")),
        ("hop", Some(b"b")),
        ("raw", Some(b"\0\xff")),
        ("null", None),
        ("empty", Some(b"")),
    ];
    produce(&scene.producer(&[]), [scene.record("x").headers(headers(&sent))]).await;
    let mut feed = Feed::new(scene.source(), scene.subscription());
    let mut arrivals = Vec::new();
    eventually("it has arrived", async || {
        arrivals.extend_from_slice(feed.receive().await.unwrap().arrivals());
        !arrivals.is_empty()
    })
    .await;
    let event = arrivals[0].event();
    assert_eq!(event.header("outbox-exact-headers"), Some(r#"[["hop","a"],["hop","b"],["raw","%00%FF"]]"#));
    assert_eq!(event.header("outbox-null-header"), Some("null"));
    assert_eq!(
        [event.header("hop"), event.header("null"), event.header("empty")],
        [Some("b"), Some(""), Some("")]
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn the_clients_warnings_reach_the_log_once() {
    let mut scene = Scene::kafka().await;
    scene.from += "?sasl.mechanism=PLAIN";
    scene.send_unidentified(0..1).await;
    let consumer = scene.consume("");
    scene.endpoint.receives(1).await;
    let log = consumer.log();
    assert_eq!(log.matches("Kafka's client warns").count(), 1, "{log}");
    assert!(log.contains("security.protocol"), "{log}");
}

/// Runs a consumer until it has applied or buried `count` messages, and returns its peak memory in MiB.
async fn peak_memory(scene: &Scene, count: i64) -> u64 {
    // Payloads are cut, so that the test is quick.
    let cut = "CREATE OR REPLACE FUNCTION cut() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.payload = 'x'; RETURN NEW; END $$;
               CREATE OR REPLACE TRIGGER cut BEFORE INSERT ON outbox_received FOR EACH ROW EXECUTE FUNCTION cut()";
    scene.db.sql(cut).await;
    let consumer = scene.consume("");
    eventually("all are done", async || {
        scene.db.count("outbox_inbox").await + scene.db.count("outbox_received WHERE state = 2").await
            == count
    })
    .await;
    assert!(!consumer.log().contains("cannot re"), "{}", consumer.log());
    let peak = consumer.memory("VmHWM");
    eprintln!("the peak was {peak} MiB");
    consumer.stop().await.ok();
    peak
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn compressed_json_of_every_codec_takes_little_memory() {
    let scene = Scene::kafka().await;
    let json = r#"{"sku":"A-1","quantity":1,"price":"10.00","currency":"EUR"},"#.repeat(1700);
    let id = || headers(&[("event-id", Some(txoutbox::Uuid::now_v7().to_string().as_bytes()))]);
    for (codec, count) in [("gzip", 100), ("snappy", 100), ("lz4", 100), ("zstd", 4000)] {
        let records = (0..count).map(|n| scene.record(&json).partition(n % 7).headers(id()));
        produce(&scene.producer(&[("compression.type", codec), ("linger.ms", "100")]), records).await;
    }
    let peak = peak_memory(&scene, 4300).await;
    assert!(peak < 256, "{peak} MiB");
}

/// One zstd batch in the first partition.
async fn send_batch(scene: &Scene, payload: &str, count: usize) {
    let one_batch = [("batch.size", "1000000000"), ("linger.ms", "60000"), ("compression.type", "zstd")];
    let producer = scene.producer(&[&one_batch[..], &[LARGE_MESSAGES]].concat());
    // Otherwise the client may send some before it has all.
    block_in_place(|| producer.client().fetch_metadata(Some(&scene.topic), 30 * SECOND)).unwrap();
    let id = || headers(&[("event-id", Some(txoutbox::Uuid::now_v7().to_string().as_bytes()))]);
    produce(&producer, (0..count).map(|_| scene.record(payload).headers(id()))).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_zstd_batch_of_110_mib_is_read() {
    let scene = Scene::kafka().await;
    send_batch(&scene, &"x".repeat(1 << 20), 110).await;
    let peak = peak_memory(&scene, 110).await;
    assert!(peak < 256, "{peak} MiB");

    // The next start looks up the end of that batch, and then meets one message of the same size.
    send_batch(&scene, &"x".repeat(110 << 20), 1).await;
    let peak = peak_memory(&scene, 111).await;
    assert!(peak < 256, "{peak} MiB");
    assert_eq!(
        scene.db.count("outbox_received WHERE last_error LIKE '%too large to store%/0/110%'").await,
        1
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_batch_past_the_limit_stops_only_its_partition_and_says_why() {
    let mut scene = Scene::kafka().await;
    send_batch(&scene, &"x".repeat(100_000), 30).await;
    let unlimited = scene.from.clone();
    scene.from += "?receive.message.max.bytes=2000000";
    let consumer = scene.consume("");
    consumer.logs(&format!("{}/0 at offset 0: the batch there is damaged, or too large", scene.topic)).await;
    produce(&scene.producer(&[]), [scene.record("other").partition(1)]).await;
    assert_eq!(texts(&scene.endpoint.receives(1).await), ["other"]);
    consumer.stop().await.ok();
    scene.consume("--until-empty").wait().await.fails(1, "receive.message.max.bytes=2000000");

    scene.from = unlimited;
    scene.drain("").await;
    assert_eq!(scene.endpoint.events().len(), 31);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_label_keeps_two_clusters_positions_apart() {
    let scene = Scene::kafka().await;
    let brokers = variable("TEST_KAFKA_BROKERS");
    let received = scene.db.received(&scene.topic);
    let subscription = Subscription::new(scene.db.received(&scene.topic).into(), 10 * SECOND);
    let source = KafkaSource::connect(&brokers).unwrap().topic(&scene.topic).server_label("eu/west");
    Feed::new(source, subscription).receive().await.unwrap();
    let positions = received.positions().await.unwrap();
    assert!(positions.contains_key(&format!("kafka@eu/west/{}/6", scene.topic)), "{positions:?}");
    assert!(!positions.contains_key(&scene.first_stream()));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_topic_that_ended_in_a_transaction_at_latest_is_known_when_it_is_made_anew() {
    let scene = Scene::kafka().await;
    let producer = scene.producer(&[("transactional.id", &scene.topic)]);
    block_in_place(|| producer.init_transactions(60 * SECOND)).unwrap();
    producer.begin_transaction().unwrap();
    produce(&producer, ["old"; 5].map(|payload| scene.record(payload))).await;
    block_in_place(|| producer.commit_transaction(60 * SECOND)).unwrap();
    let topic = KafkaTopic::existing(scene.brokers(), &scene.topic);
    eventually("the marker is written", async || topic.end_offsets().await == 6).await;
    scene.drain("--start latest").await;

    scene.admin().delete_topics(&[&scene.topic], &AdminOptions::new()).await.unwrap()[0].as_ref().unwrap();
    let anew = NewTopic::new(&scene.topic, KafkaTopic::PARTITIONS, TopicReplication::Fixed(1));
    eventually("it is made anew", async || {
        scene.admin().create_topics([&anew], &AdminOptions::new()).await.unwrap()[0].is_ok()
    })
    .await;
    produce(&scene.producer(&[]), ["new"; 10].map(|payload| scene.record(payload))).await;
    let output = scene.consume("--start latest --until-empty").wait().await;
    assert!(output.stderr.contains("outbox rewind") && scene.endpoint.events().is_empty(), "{output:?}");
}
