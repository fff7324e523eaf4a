//! A topic of one test's own on each broker, and a consumer of it.

use std::sync::OnceLock;

use futures::StreamExt;
use tokio::time::timeout;
use txoutbox::kafka::rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use txoutbox::kafka::rdkafka::client::DefaultClientContext;
use txoutbox::kafka::rdkafka::consumer::{BaseConsumer, Consumer};
use txoutbox::kafka::rdkafka::error::KafkaResult;
use txoutbox::kafka::rdkafka::message::{Message, OwnedMessage};
use txoutbox::kafka::rdkafka::producer::{BaseProducer, Producer};
use txoutbox::kafka::rdkafka::{ClientConfig, Offset, TopicPartitionList};
use txoutbox::nats::async_nats::{self, jetstream};
use txoutbox::rabbitmq::lapin::options::{BasicConsumeOptions, QueueDeclareOptions};
use txoutbox::rabbitmq::lapin::types::{AMQPValue, FieldTable};
use txoutbox::rabbitmq::lapin::{self, Connection};
use txoutbox::sns::aws_sdk_sns;
use txoutbox::sqs::aws_sdk_sqs::config::{BehaviorVersion, Credentials, Region};
use txoutbox::sqs::aws_sdk_sqs::types::QueueAttributeName;
use txoutbox::sqs::aws_sdk_sqs::{self, Client};
use txoutbox::{Event, kafka, nats, rabbitmq, sqs};

use super::{SECOND, distinct, eventually, unique};

pub(crate) trait Topic {
    fn name(&self) -> &str;

    fn takes_any_name(&self) -> bool {
        false
    }

    /// What has arrived since the last call.
    async fn receive(&mut self) -> Vec<Event>;

    async fn receives(&mut self, count: usize) -> Vec<Event> {
        let mut events = Vec::new();
        eventually(&format!("{count} events have arrived"), async || {
            events.extend(self.receive().await);
            events.len() >= count && distinct(&events) >= count
        })
        .await;
        events
    }
}

pub(crate) struct KafkaTopic {
    name: String,
    config: ClientConfig,
    consumer: OnceLock<BaseConsumer>,
}

impl KafkaTopic {
    pub(crate) const PARTITIONS: i32 = 7;

    pub(crate) async fn new(brokers: &str) -> Self {
        Self::named(brokers, &unique("topic"), &[]).await
    }

    pub(crate) async fn named(brokers: &str, name: &str, settings: &[(&str, &str)]) -> Self {
        let topic = Self::existing(brokers, name);
        let admin: AdminClient<DefaultClientContext> = topic.config.create().unwrap();
        let new = NewTopic {
            config: settings.to_vec(),
            ..NewTopic::new(name, Self::PARTITIONS, TopicReplication::Fixed(-1))
        };
        admin.create_topics([&new], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
        topic.end_offsets().await;
        topic
    }

    pub(crate) fn existing(brokers: &str, name: &str) -> Self {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", brokers);
        Self { name: name.to_owned(), config, consumer: OnceLock::new() }
    }

    /// Made at the first read, because a client that sees the broker stop may never find it again.
    fn consumer(&self) -> &BaseConsumer {
        self.consumer.get_or_init(|| {
            let mut config = self.config.clone();
            config
                .set("group.id", &self.name)
                .set("enable.auto.commit", "false")
                .set("fetch.wait.max.ms", "50");
            config.set("auto.offset.reset", "earliest").set("fetch.queue.backoff.ms", "20");
            let consumer: BaseConsumer = config.create().unwrap();
            let mut partitions = TopicPartitionList::new();
            partitions.add_partition_range(&self.name, 0, Self::PARTITIONS - 1);
            partitions.set_all_offsets(Offset::Beginning).unwrap();
            consumer.assign(&partitions).unwrap();
            consumer
        })
    }

    pub(crate) fn messages(&self) -> Vec<OwnedMessage> {
        let polled = std::iter::from_fn(|| self.consumer().poll(SECOND / 10));
        tokio::task::block_in_place(|| polled.flatten().map(|message| message.detach()).collect())
    }

    /// Summed over the partitions.
    pub(crate) async fn end_offsets(&self) -> i64 {
        // A new client for each try, because one that is told of no leader does not ask again.
        let ask = || {
            let producer: BaseProducer = self.config.create()?;
            let end = |n| Ok(producer.client().fetch_watermarks(&self.name, n, 5 * SECOND)?.1);
            (0..Self::PARTITIONS).map(end).sum::<KafkaResult<i64>>()
        };
        let mut end = None;
        eventually("the broker serves the topic", async || {
            end = tokio::task::block_in_place(ask).ok();
            end.is_some()
        })
        .await;
        end.unwrap()
    }

    /// Everything that the broker has stored and we have not read.
    pub(crate) async fn read_to_end(&self) -> Vec<Event> {
        let end = self.end_offsets().await;
        let mut events = Vec::new();
        eventually("the topic is read", async || {
            events.extend(self.messages().iter().map(|message| kafka::event_from(message, None).unwrap()));
            let positions = self.consumer().position().unwrap();
            positions
                .elements()
                .iter()
                .map(|partition| partition.offset().to_raw().unwrap().max(0))
                .sum::<i64>()
                >= end
        })
        .await;
        events
    }

    pub(crate) async fn partitions_by_key(&self, count: usize) -> Vec<(String, i32)> {
        let mut found = Vec::new();
        eventually("the messages have arrived", async || {
            found.extend(self.messages().iter().map(|message| {
                (String::from_utf8_lossy(message.key().unwrap()).into_owned(), message.partition())
            }));
            found.len() >= count
        })
        .await;
        found.sort();
        found
    }
}

impl Topic for KafkaTopic {
    fn name(&self) -> &str {
        &self.name
    }

    async fn receive(&mut self) -> Vec<Event> {
        self.messages().iter().map(|message| kafka::event_from(message, None).unwrap()).collect()
    }
}

pub(crate) struct NatsTopic {
    name: String,
    consumer: jetstream::consumer::PullConsumer,
}

impl NatsTopic {
    pub(crate) async fn new(url: &str) -> Self {
        let name = unique("subject");
        let context = jetstream::new(async_nats::connect(url).await.unwrap());
        let stream = context.create_stream(name.as_str()).await.unwrap();
        let config = jetstream::consumer::pull::Config {
            durable_name: Some("test".to_owned()),
            ack_policy: jetstream::consumer::AckPolicy::None,
            ..Default::default()
        };
        Self { name, consumer: stream.create_consumer(config).await.unwrap() }
    }
}

impl Topic for NatsTopic {
    fn name(&self) -> &str {
        &self.name
    }

    async fn receive(&mut self) -> Vec<Event> {
        let Ok(messages) = self.consumer.fetch().max_messages(2000).messages().await else {
            return Vec::new();
        };
        messages
            .collect::<Vec<_>>()
            .await
            .iter()
            .flatten()
            .map(|message| nats::event_from(message, None).unwrap())
            .collect()
    }
}

pub(crate) struct RabbitQueue {
    name: String,
    url: String,
    consumer: Option<(Connection, lapin::Consumer)>,
}

pub(crate) async fn rabbit_channel(url: &str) -> (Connection, lapin::Channel) {
    let connection = Connection::connect(url, Default::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    (connection, channel)
}

pub(crate) fn table<const N: usize>(fields: [(&str, AMQPValue); N]) -> FieldTable {
    std::collections::BTreeMap::from(fields.map(|(name, value)| (name.into(), value))).into()
}

impl RabbitQueue {
    pub(crate) async fn new(url: &str) -> Self {
        Self::of_type(url, "classic").await
    }

    pub(crate) async fn of_type(url: &str, queue_type: &str) -> Self {
        Self::with(url, table([("x-queue-type", AMQPValue::LongString(queue_type.into()))])).await
    }

    /// A quorum queue that keeps order.
    pub(crate) async fn single(url: &str) -> Self {
        let quorum = AMQPValue::LongString("quorum".into());
        let arguments = [
            ("x-queue-type", quorum),
            ("x-single-active-consumer", true.into()),
            ("x-max-length", 1_000_000.into()),
        ];
        Self::with(url, table(arguments)).await
    }

    pub(crate) async fn with(url: &str, arguments: FieldTable) -> Self {
        let name = unique("queue");
        let (_connection, channel) = rabbit_channel(url).await;
        channel.queue_declare(name.as_str().into(), QueueDeclareOptions::durable(), arguments).await.unwrap();
        Self { name, url: url.to_owned(), consumer: None }
    }
}

impl Topic for RabbitQueue {
    fn takes_any_name(&self) -> bool {
        true
    }

    fn name(&self) -> &str {
        &self.name
    }

    async fn receive(&mut self) -> Vec<Event> {
        if self.consumer.is_none() {
            let (connection, channel) = rabbit_channel(&self.url).await;
            let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
            let consumer = channel
                .basic_consume(self.name.as_str().into(), "".into(), options, Default::default())
                .await;
            self.consumer = Some((connection, consumer.unwrap()));
        }
        let mut events = Vec::new();
        while let Ok(delivery) = timeout(SECOND / 10, self.consumer.as_mut().unwrap().1.next()).await {
            events.push(rabbitmq::event_from(&delivery.unwrap().unwrap(), None).unwrap());
        }
        events
    }
}

pub(crate) fn sqs_client(endpoint: &str) -> Client {
    let config = aws_sdk_sqs::Config::builder()
        .behavior_version(BehaviorVersion::latest())
        .credentials_provider(Credentials::new("test", "test", None, None, "test"))
        .http_client(sqs::http_client());
    Client::from_conf(config.region(Region::new("us-east-1")).endpoint_url(endpoint).build())
}

pub(crate) fn sns_client(endpoint: &str) -> aws_sdk_sns::Client {
    let config = aws_sdk_sns::Config::builder()
        .behavior_version(BehaviorVersion::latest())
        .credentials_provider(Credentials::new("test", "test", None, None, "test"))
        .http_client(sqs::http_client());
    aws_sdk_sns::Client::from_conf(config.region(Region::new("us-east-1")).endpoint_url(endpoint).build())
}

pub(crate) struct SqsQueue {
    name: String,
    pub url: String,
    pub client: Client,
}

impl SqsQueue {
    pub(crate) async fn new(endpoint: &str, fifo: bool) -> Self {
        let name = unique("queue") + if fifo { ".fifo" } else { "" };
        let client = sqs_client(endpoint);
        let attributes = fifo.then(|| [(QueueAttributeName::FifoQueue, "true".to_owned())].into());
        let created = client.create_queue().queue_name(&name).set_attributes(attributes).send().await;
        Self { name, url: created.unwrap().queue_url.unwrap(), client }
    }
}

impl Topic for SqsQueue {
    fn name(&self) -> &str {
        &self.name
    }

    async fn receive(&mut self) -> Vec<Event> {
        let mut events = Vec::new();
        loop {
            let request = self.client.receive_message().queue_url(&self.url).max_number_of_messages(10);
            let messages =
                request.message_attribute_names("All").send().await.unwrap().messages.unwrap_or_default();
            if messages.is_empty() {
                return events;
            }
            let mut delete = self.client.delete_message_batch().queue_url(&self.url);
            for (position, message) in messages.iter().enumerate() {
                events.push(sqs::event_from(&self.name, message, None).unwrap());
                let entry =
                    aws_sdk_sqs::types::DeleteMessageBatchRequestEntry::builder().id(position.to_string());
                delete =
                    delete.entries(entry.receipt_handle(message.receipt_handle().unwrap()).build().unwrap());
            }
            delete.send().await.unwrap();
        }
    }
}
