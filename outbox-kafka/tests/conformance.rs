//! The conformance suites.

use std::io::{Read, Write};
use std::time::Duration;

use tokio::task::block_in_place;
use txoutbox_core::{Event, Source, Uuid};
use txoutbox_kafka::rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use txoutbox_kafka::rdkafka::client::DefaultClientContext;
use txoutbox_kafka::rdkafka::consumer::{BaseConsumer, Consumer};
use txoutbox_kafka::rdkafka::message::{Header, OwnedHeaders};
use txoutbox_kafka::rdkafka::producer::{FutureProducer, FutureRecord};
use txoutbox_kafka::rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use txoutbox_kafka::{KafkaPublisher, KafkaSource, event_from};
use txoutbox_testkit::{
    Case, HostileBroker, RawMessage, check_hostile_source, check_publisher, check_publisher_failures,
    check_publisher_runs, check_source, eventually,
};

const TIMEOUT: Duration = Duration::from_secs(10);

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn kafka_conforms() {
    let brokers = std::env::var("TEST_KAFKA_BROKERS").unwrap();
    let name = format!("test_{}", Uuid::now_v7().simple());
    let mut config = ClientConfig::new();
    let admin: AdminClient<_> = config.set("bootstrap.servers", &brokers).create().unwrap();
    let topic = NewTopic::new(&name, 3, TopicReplication::Fixed(1));
    admin.create_topics([&topic], &AdminOptions::new()).await.unwrap().remove(0).unwrap();

    let consumer: BaseConsumer =
        config.set("group.id", &name).set("fetch.wait.max.ms", "50").create().unwrap();
    let mut partitions = TopicPartitionList::new();
    partitions.add_partition_range(&name, 0, 2);
    partitions.set_all_offsets(Offset::Beginning).unwrap();
    consumer.assign(&partitions).unwrap();
    let receive = async || {
        let polled = std::iter::from_fn(|| consumer.poll(Duration::from_millis(100))).flatten();
        tokio::task::block_in_place(|| polled.map(|message| event_from(&message, None).unwrap()).collect())
    };

    let publisher = || KafkaPublisher::connect(&brokers).unwrap();
    check_publisher(publisher(), &name, receive).await;
    let too_large = |event: Event| event.with_payload(vec![7; 5 << 20]);
    check_publisher_runs(publisher().hot_key_transactions(), &name, too_large, receive).await;
    // Bound, and never listening.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let unreachable = KafkaPublisher::connect(&closed.local_addr().unwrap().to_string()).unwrap();
    check_publisher_failures(publisher(), &name, &format!("{name}_missing"), unreachable).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn the_kafka_source_conforms() {
    let brokers = std::env::var("TEST_KAFKA_BROKERS").unwrap();
    let name = format!("test_{}", Uuid::now_v7().simple());
    let admin: AdminClient<_> = ClientConfig::new().set("bootstrap.servers", &brokers).create().unwrap();
    let topic = NewTopic::new(&name, 3, TopicReplication::Fixed(1));
    admin.create_topics([&topic], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
    let open = async || KafkaSource::connect(&brokers).unwrap().topic(&name);
    check_source(open, KafkaPublisher::connect(&brokers).unwrap(), &name).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn the_kafka_source_survives_a_hostile_broker() {
    let brokers = std::env::var("TEST_KAFKA_BROKERS").unwrap();
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", &brokers);
    check_hostile_source(Kafka { brokers, admin: config.create().unwrap(), config }).await;
}

struct Kafka {
    brokers: String,
    config: ClientConfig,
    admin: AdminClient<DefaultClientContext>,
}

impl Kafka {
    /// Each call has its own producer, which knows nothing of a topic's earlier life.
    async fn produce(&self, records: impl IntoIterator<Item = FutureRecord<'_, [u8], [u8]>>) {
        let producer: FutureProducer = self.config.clone().set("max.in.flight", "1").create().unwrap();
        let sent = Vec::from_iter(records.into_iter().map(|record| producer.send_result(record).unwrap()));
        for delivery in sent {
            delivery.await.unwrap().unwrap();
        }
    }

    fn end(&self, topic: &str) -> Option<i64> {
        block_in_place(|| self.admin.inner().fetch_watermarks(topic, 0, TIMEOUT)).ok().map(|(_, end)| end)
    }

    fn exists(&self, topic: &str) -> bool {
        let metadata = block_in_place(|| self.admin.inner().fetch_metadata(Some(topic), TIMEOUT)).unwrap();
        metadata.topics()[0].error().is_none()
    }
}

fn only_partition(topic: &str, offset: Offset) -> TopicPartitionList {
    let mut list = TopicPartitionList::new();
    list.add_partition_offset(topic, 0, offset).unwrap();
    list
}

impl HostileBroker for Kafka {
    fn excuse(&self, _: Case) -> Option<&'static str> {
        None
    }

    async fn sources(&self, topics: &[&str], at_latest: bool) -> Vec<Box<dyn Source>> {
        let mut source = KafkaSource::connect(&self.brokers).unwrap();
        for topic in topics {
            source = source.topic(*topic);
        }
        vec![Box::new(if at_latest { source.start_at_latest() } else { source })]
    }

    async fn create(&self, topic: &str) {
        let new = NewTopic::new(topic, 1, TopicReplication::Fixed(1));
        self.admin.create_topics([&new], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
        eventually("the broker serves the topic", async || self.exists(topic) && self.end(topic).is_some())
            .await;
    }

    async fn send(&self, topic: &str, messages: &[RawMessage]) {
        let mut records = Vec::new();
        for message in messages {
            let mut record =
                FutureRecord::to(topic).key(message.key.as_bytes()).payload(message.payload.as_bytes());
            if let Some(id) = &message.id {
                record =
                    record.headers(OwnedHeaders::new().insert(Header { key: "event-id", value: Some(id) }));
            }
            records.push(record);
        }
        self.produce(records).await;
    }

    /// Its header's name is not UTF-8, which the client cannot send. So this writes a request of version 3 by hand.
    async fn send_unreadable(&self, topic: &str) {
        let sized = |bytes: &[u8]| [&(bytes.len() as u32).to_be_bytes()[..], bytes].concat();
        // Each length in a record is doubled.
        let record = b"\x1c\0\0\0\x06odd\x02x\x02\x02\xff\x02v";
        let now = (std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64).to_be_bytes();
        let no_producer = [0xff; 14];
        let checked = [&[0; 6][..], &now, &now, &no_producer, &1u32.to_be_bytes(), record].concat();
        let batch = sized(&[&[0, 0, 0, 0, 2][..], &crc32c(&checked).to_be_bytes(), &checked].concat());
        let request = [
            &b"\0\0\0\x03\0\0\0\x01\0\0"[..],
            b"\xff\xff\xff\xff\0\0\x27\x10\0\0\0\x01",
            &(topic.len() as u16).to_be_bytes(),
            topic.as_bytes(),
            b"\0\0\0\x01\0\0\0\0",
            &sized(&[&[0; 8][..], &batch].concat()),
        ];
        let before = self.end(topic).unwrap();
        block_in_place(|| {
            let mut broker = std::net::TcpStream::connect(&self.brokers).unwrap();
            broker.write_all(&sized(&request.concat())).unwrap();
            broker.read_exact(&mut [0; 4]).unwrap();
        });
        assert_eq!(self.end(topic), Some(before + 1), "the broker has taken it");
    }

    async fn trim(&self, topic: &str) {
        self.admin.delete_records(&only_partition(topic, Offset::End), &AdminOptions::new()).await.unwrap();
    }

    async fn delete(&self, topic: &str) {
        self.admin.delete_topics(&[topic], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
        eventually("the topic has gone", async || !self.exists(topic)).await;
    }

    /// As Kafka's backup tools do, it copies the messages with their times.
    async fn restore_after(&self, topic: &str, meanwhile: impl Future<Output = ()>) {
        let consumer: BaseConsumer = self.config.clone().set("group.id", "backup").create().unwrap();
        consumer.assign(&only_partition(topic, Offset::Beginning)).unwrap();
        let count = self.end(topic).unwrap() as usize;
        let backup =
            block_in_place(|| Vec::from_iter(consumer.iter().take(count).map(|one| one.unwrap().detach())));
        meanwhile.await;
        self.delete(topic).await;
        self.create(topic).await;
        self.produce(backup.iter().map(|message| FutureRecord {
            topic,
            partition: None,
            payload: message.payload(),
            key: message.key(),
            timestamp: message.timestamp().to_millis(),
            headers: message.headers().cloned(),
        }))
        .await;
    }
}

fn crc32c(bytes: &[u8]) -> u32 {
    let mut crc = u32::MAX;
    for &byte in bytes {
        crc ^= u32::from(byte);
        for _ in 0..8 {
            crc = (crc >> 1) ^ ((crc & 1) * 0x82f6_3b78);
        }
    }
    !crc
}
