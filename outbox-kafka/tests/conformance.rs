//! The conformance suites.

use std::time::Duration;

use txoutbox_core::{Event, Uuid};
use txoutbox_kafka::rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use txoutbox_kafka::rdkafka::consumer::{BaseConsumer, Consumer};
use txoutbox_kafka::rdkafka::{ClientConfig, Offset, TopicPartitionList};
use txoutbox_kafka::{KafkaPublisher, KafkaSource, event_from};
use txoutbox_testkit::{check_publisher, check_publisher_failures, check_publisher_runs, check_source};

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
