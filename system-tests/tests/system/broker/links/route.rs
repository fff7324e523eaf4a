//! Two topics of one test's own on a broker, with a relay before them and a consumer after them.

use std::future::pending;
use std::ops::Range;

use txoutbox::admin::Status;
use txoutbox::http::{HttpIntake, HttpPublisher};
use txoutbox::kafka::KafkaPublisher;
use txoutbox::layer::CloudEvents;
use txoutbox::memory::MemoryPublisher;
use txoutbox::nats::NatsPublisher;
use txoutbox::nats::async_nats::jetstream::stream::{Config, RetentionPolicy};
use txoutbox::nats::async_nats::{self, jetstream};
use txoutbox::rabbitmq::RabbitMqPublisher;
use txoutbox::redis::RedisPublisher;
use txoutbox::sns::SnsPublisher;
use txoutbox::sqs::SqsPublisher;
use txoutbox::{Admin, Event, Layered, Message, Publisher, Relay};

use crate::support::brokers::{
    KafkaTopic, RabbitQueue, SqsQueue, Topic, rabbit_channel, sns_client, sqs_client,
};
use crate::support::{Db, Endpoint, Kind, Process, outbox, serve, text, unique, variable};

const SECRET: &str = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw";
const ACCOUNT: &str = "123456789012";

pub(super) struct Route {
    /// It has the outbox, and the consumer's tables too.
    pub db: Db,
    pub consumer: String,
    pub topics: [String; 2],
    /// The test sends with this what the broker is to give out of order.
    pub publisher: Box<dyn Publisher>,
    /// The relay's option for the same broker.
    publish: String,
    /// The consumer's `--from`, and what it gives for `--topic`.
    from: Option<String>,
    pub reads: Vec<String>,
    aws_endpoint: Option<String>,
    /// Where the consumer's events go.
    pub endpoint: Endpoint,
}

impl Route {
    async fn new(kind: Kind, url: &str, topics: [&str; 2], publisher: impl Publisher + 'static) -> Self {
        let topics = topics.map(str::to_owned);
        Self {
            db: Db::new(kind).await,
            consumer: unique("consumer"),
            reads: topics.to_vec(),
            topics,
            publisher: Box::new(publisher),
            publish: format!("--publish {url}"),
            from: Some(url.to_owned()),
            aws_endpoint: None,
            endpoint: Endpoint::start().await,
        }
    }

    pub(super) async fn kafka() -> Self {
        let brokers = variable("TEST_KAFKA_BROKERS");
        let topics = [KafkaTopic::new(&brokers).await, KafkaTopic::new(&brokers).await];
        let publisher = KafkaPublisher::connect(&brokers).unwrap();
        Self::new(
            Kind::Postgres,
            &format!("kafka://{brokers}"),
            topics.each_ref().map(Topic::name),
            publisher,
        )
        .await
    }

    /// Each topic has a stream, and the consumer reads them by wildcards.
    pub(super) async fn nats(retention: RetentionPolicy) -> Self {
        let url = variable("TEST_NATS_URL");
        let context = jetstream::new(async_nats::connect(&url).await.unwrap());
        let streams = [unique("stream"), unique("stream")];
        for name in &streams {
            let subjects = vec![format!("{name}.>")];
            let config = Config { name: name.clone(), subjects, retention, ..Config::default() };
            context.create_stream(config).await.unwrap();
        }
        let [first, second] = &streams;
        let topics = [&*format!("{first}.paid"), &*format!("{second}.sent.eu")];
        let route = Self::new(Kind::MySql, &url, topics, NatsPublisher::connect(&url).await.unwrap()).await;
        Self { reads: vec![format!("{first}.*"), format!("{second}.>")], ..route }
    }

    pub(super) async fn redis() -> Self {
        let url = variable("TEST_REDIS_URL");
        let publisher = RedisPublisher::connect(&url).unwrap();
        Self::new(Kind::Sqlite, &url, [&unique("stream"), &unique("stream")], publisher).await
    }

    /// Each topic has the queue of its name.
    pub(super) async fn rabbitmq(queue_type: &str) -> Self {
        let url = variable("TEST_AMQP_URL");
        let queues =
            [RabbitQueue::of_type(&url, queue_type).await, RabbitQueue::of_type(&url, queue_type).await];
        let publisher = RabbitMqPublisher::connect(&url).unwrap();
        Self::new(Kind::Postgres, &url, queues.each_ref().map(Topic::name), publisher).await
    }

    /// Each topic is bound to a queue of another name.
    pub(super) async fn rabbitmq_exchange() -> Self {
        let route = Self::rabbitmq("classic").await;
        let url = variable("TEST_AMQP_URL");
        let topics = [unique("topic"), unique("topic")];
        let (_connection, channel) = rabbit_channel(&url).await;
        for (queue, topic) in route.reads.iter().zip(&topics) {
            let [queue, exchange, topic] = [queue.as_str(), "amq.direct", topic].map(Into::into);
            channel.queue_bind(queue, exchange, topic, Default::default(), Default::default()).await.unwrap();
        }
        let config = route.db.file("relay.toml", "[rabbitmq]\nexchange = 'amq.direct'");
        Self {
            topics,
            publisher: Box::new(RabbitMqPublisher::connect(&url).unwrap().exchange("amq.direct").unwrap()),
            publish: format!("--publish {url} --config {config}"),
            ..route
        }
    }

    /// Each topic has the standard queue of its name.
    pub(super) async fn sqs() -> Self {
        Self::sqs_at(variable("TEST_SQS_ENDPOINT")).await
    }

    async fn sqs_at(endpoint: String) -> Self {
        let queues = [SqsQueue::new(&endpoint, false).await, SqsQueue::new(&endpoint, false).await];
        let publisher = SqsPublisher::new(&sqs_client(&endpoint));
        let route = Self::new(Kind::Postgres, "sqs://", queues.each_ref().map(Topic::name), publisher).await;
        Self { aws_endpoint: Some(endpoint), ..route }
    }

    /// Each topic is subscribed to by a standard queue of another name.
    pub(super) async fn sns(is_raw: bool) -> Self {
        let endpoint = variable("TEST_SNS_ENDPOINT");
        let client = sns_client(&endpoint);
        let route = Self::sqs_at(endpoint).await;
        let topics = [unique("topic"), unique("topic")];
        for (queue, topic) in route.reads.iter().zip(&topics) {
            let arn = client.create_topic().name(topic).send().await.unwrap().topic_arn;
            let subscribe = client.subscribe().set_topic_arn(arn).protocol("sqs");
            let subscribe = subscribe.attributes("RawMessageDelivery", is_raw.to_string());
            subscribe.endpoint(format!("arn:aws:sqs:us-east-1:{ACCOUNT}:{queue}")).send().await.unwrap();
        }
        Self {
            topics,
            publisher: Box::new(SnsPublisher::new(&client, ACCOUNT).unwrap()),
            publish: format!("--publish sns://{ACCOUNT}"),
            ..route
        }
    }

    /// The test serves the consumer's intake.
    pub(super) async fn webhook() -> Self {
        let route = Self::new(Kind::Sqlite, "", ["orders", "payments"], MemoryPublisher::new()).await;
        let intake =
            with_pool!(route.db, |outbox, pool| outbox.consumer(pool.clone(), &route.consumer).intake());
        let url = serve(HttpIntake::new(intake, SECRET).unwrap().into_router()).await;
        let config = route.db.file("relay.toml", &format!("[http]\nsigning_secret = '{SECRET}'"));
        Self {
            publisher: Box::new(HttpPublisher::connect(&url).unwrap().signing_secret(SECRET).unwrap()),
            publish: format!("--publish {url} --config {config}"),
            from: None,
            ..route
        }
    }

    pub(super) fn with_one_topic(mut self) -> Self {
        self.topics[1] = self.topics[0].clone();
        self
    }

    pub(super) fn with_cloud_events(self, binding: fn(&str) -> txoutbox::Result<CloudEvents>) -> Self {
        Self {
            publisher: Box::new(Layered::new(self.publisher).layer(binding("/shop").unwrap())),
            publish: self.publish + " --cloudevents /shop",
            ..self
        }
    }

    fn spawn(&self, arguments: &str) -> Process {
        let mut command = outbox(arguments);
        command.env("DATABASE_URL", &self.db.url).env("AWS_REGION", "us-east-1");
        Process::spawn(command.envs(self.aws_endpoint.as_ref().map(|url| ("AWS_ENDPOINT_URL", url))))
    }

    /// Enqueues these events of one key. The even ones are on the first topic.
    pub(super) async fn enqueue(&self, numbers: Range<usize>) {
        let message = |number: usize| Message::new(&self.topics[number % 2], number.to_string()).key("k");
        self.db.enqueue(numbers.map(message)).await;
    }

    /// Has the command publish what is pending.
    pub(super) async fn relay(&self) {
        self.spawn(&format!("relay {} --until-empty", self.publish)).wait().await.ok();
    }

    /// Enqueues these events, and returns them as a relay has sent them, to no broker.
    pub(super) async fn intercept(&self, numbers: Range<usize>) -> Vec<Event> {
        self.enqueue(numbers).await;
        let publisher = MemoryPublisher::new();
        Relay::new(self.db.store(), publisher.clone()).run_until_empty(pending()).await.unwrap();
        let as_sent = |event: &Event| {
            let headers = event.wire_headers().map(|(name, value)| (name.to_owned(), value.to_owned()));
            Event::from_wire(event.topic(), headers, None).unwrap().with_key("k").with_payload(text(event))
        };
        publisher.events().iter().map(as_sent).collect()
    }

    pub(super) async fn publish(&self, events: impl IntoIterator<Item = &Event>) {
        for event in events {
            self.publisher.publish(event).await.unwrap();
        }
    }

    /// Publishes three events from `first` on but for the second, and returns the id of that.
    pub(super) async fn lose_the_second_from(&self, first: usize) -> String {
        let events = self.intercept(first..first + 3).await;
        self.publish([&events[0], &events[2]]).await;
        events[1].id().to_owned()
    }

    pub(super) async fn replay(&self, event_id: &str) {
        self.db.run(&format!("replay {event_id}")).await.ok();
        self.relay().await;
    }

    pub(super) fn consume(&self, options: &str) -> Process {
        let Self { consumer, endpoint, .. } = self;
        let from =
            self.from.as_ref().map(|url| format!("--from {url} --topic {}", self.reads.join(" --topic ")));
        let from = from.unwrap_or_default();
        self.spawn(&format!(
            "consume --consumer {consumer} {from} --publish {} --lease 3s {options}",
            endpoint.url
        ))
    }

    /// Consumes what the broker has, and returns the numbers in the order in which they were applied.
    pub(super) async fn drain(&self, options: &str) -> Vec<usize> {
        self.consume(&format!("--until-empty {options}")).wait().await.ok();
        self.applied()
    }

    /// The key's numbers that were applied since the last call.
    pub(super) fn applied(&self) -> Vec<usize> {
        let events = self.endpoint.take();
        events
            .iter()
            .filter(|event| event.key() == Some("k"))
            .map(|event| text(event).parse().unwrap())
            .collect()
    }

    pub(super) async fn status(&self) -> Status {
        with_pool!(self.db, |outbox, pool| outbox
            .received(pool.clone(), &self.consumer)
            .admin()
            .status()
            .await
            .unwrap())
    }

    /// The events that the open gaps name.
    pub(super) async fn gaps(&self) -> Vec<String> {
        self.status().await.open_gaps.into_iter().map(|gap| gap.event_id.unwrap_or(gap.detail)).collect()
    }
}
