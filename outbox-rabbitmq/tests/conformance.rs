//! The conformance suites.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use futures::StreamExt;
use parking_lot::Mutex;
use txoutbox_core::{Source, Uuid};
use txoutbox_rabbitmq::lapin::options::{BasicGetOptions, QueueDeclareOptions};
use txoutbox_rabbitmq::lapin::types::{AMQPValue, FieldTable};
use txoutbox_rabbitmq::lapin::{BasicProperties, Channel, Connection};
use txoutbox_rabbitmq::{RabbitMqPublisher, RabbitMqSource, event_from};
use txoutbox_testkit::{
    Case, HostileBroker, RawMessage, check_hostile_source, check_publisher, check_publisher_failures,
    check_source, eventually,
};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn rabbitmq_conforms_with_classic_and_quorum_queues() {
    let url = std::env::var("TEST_AMQP_URL").unwrap();
    let connection = Connection::connect(&url, Default::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    // Bound, and never listening.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    for queue_type in ["classic", "quorum"] {
        let name = format!("test_{}", Uuid::now_v7().simple());
        let mut arguments = FieldTable::default();
        arguments.insert("x-queue-type".into(), AMQPValue::LongString(queue_type.into()));
        channel.queue_declare(name.as_str().into(), QueueDeclareOptions::durable(), arguments).await.unwrap();
        let receive = async || {
            let mut events = Vec::new();
            while let Some(message) =
                channel.basic_get(name.as_str().into(), BasicGetOptions { no_ack: true }).await.unwrap()
            {
                events.push(event_from(&message.delivery, None).unwrap());
            }
            events
        };

        let publisher = |url: &str| RabbitMqPublisher::connect(url).unwrap();
        check_publisher(publisher(&url), &name, receive).await;
        let unreachable = publisher(&format!("amqp://{}", closed.local_addr().unwrap()));
        check_publisher_failures(publisher(&url), &name, &format!("{name}_missing"), unreachable).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn the_rabbitmq_source_conforms_with_each_kind_of_queue() {
    let url = std::env::var("TEST_AMQP_URL").unwrap();
    let connection = Connection::connect(&url, Default::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    for (queue_type, is_single) in
        [("classic", false), ("classic", true), ("quorum", false), ("quorum", true), ("stream", false)]
    {
        let name = format!("test_{}", Uuid::now_v7().simple());
        let mut arguments = FieldTable::default();
        arguments.insert("x-queue-type".into(), AMQPValue::LongString(queue_type.into()));
        if is_single {
            arguments.insert("x-single-active-consumer".into(), AMQPValue::Boolean(true));
        }
        channel.queue_declare(name.as_str().into(), QueueDeclareOptions::durable(), arguments).await.unwrap();
        let open = async || RabbitMqSource::connect(&url).unwrap().queue(&name);
        check_source(open, RabbitMqPublisher::connect(&url).unwrap(), &name).await;
    }
}

/// The broker's own record must fit into a segment, or it opens new ones without end.
const SEGMENT_BYTES: usize = 4096;

struct Rabbit {
    url: String,
    connection: Connection,
    channel: Channel,
    queue_type: &'static str,
    /// What each `send` has sent, which stands for a backup.
    sent: Mutex<HashMap<String, Vec<Vec<RawMessage>>>>,
}

fn text(text: &str) -> AMQPValue {
    AMQPValue::LongString(text.into())
}

fn table<'a>(fields: impl IntoIterator<Item = (&'a str, AMQPValue)>) -> FieldTable {
    BTreeMap::from_iter(fields.into_iter().map(|(name, value)| (name.into(), value))).into()
}

async fn rabbitmqctl(arguments: &[&str]) {
    let mut command = std::process::Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../dev/services"));
    command.args(["control", "rabbitmq"]).args(arguments);
    let output = tokio::task::spawn_blocking(move || command.output()).await.unwrap().unwrap();
    assert!(output.status.success(), "{output:?}");
}

impl Rabbit {
    async fn new(queue_type: &'static str) -> Self {
        let url = std::env::var("TEST_AMQP_URL").unwrap();
        let connection = Connection::connect(&url, Default::default()).await.unwrap();
        let channel = connection.create_channel().await.unwrap();
        channel.confirm_select(Default::default()).await.unwrap();
        Self { url, connection, channel, queue_type, sent: Mutex::default() }
    }

    async fn publish(&self, queue: &str, messages: impl IntoIterator<Item = (FieldTable, &str)>) {
        let mut confirms = Vec::new();
        for (headers, payload) in messages {
            let properties = BasicProperties::default().with_headers(headers);
            let sent = self.channel.basic_publish(
                "".into(),
                queue.into(),
                Default::default(),
                payload.as_bytes(),
                properties,
            );
            confirms.push(sent.await.unwrap());
        }
        for confirm in confirms {
            assert!(confirm.await.unwrap().is_ack());
        }
    }

    async fn has_a_message(&self, stream: &str) -> bool {
        let channel = self.connection.create_channel().await.unwrap();
        channel.basic_qos(1, Default::default()).await.unwrap();
        let from = table([("x-stream-offset", text("first"))]);
        let mut consumer =
            channel.basic_consume(stream.into(), "".into(), Default::default(), from).await.unwrap();
        let first = tokio::time::timeout(Duration::from_secs(1), consumer.next()).await;
        channel.close(200, "".into()).await.unwrap();
        first.is_ok()
    }
}

impl HostileBroker for Rabbit {
    fn excuse(&self, case: Case) -> Option<&'static str> {
        (case.needs_a_log() && self.queue_type != "stream")
            .then_some("a queue keeps no message that is acknowledged")
    }

    async fn sources(&self, topics: &[&str], at_latest: bool) -> Vec<Box<dyn Source>> {
        let source =
            topics.iter().copied().fold(RabbitMqSource::connect(&self.url).unwrap(), RabbitMqSource::queue);
        vec![Box::new(if at_latest { source.start_at_latest() } else { source })]
    }

    async fn create(&self, topic: &str) {
        let mut arguments = vec![("x-queue-type", text(self.queue_type))];
        match self.queue_type {
            "quorum" => arguments.push(("x-single-active-consumer", true.into())),
            "stream" => arguments.push(("x-stream-max-segment-size-bytes", (SEGMENT_BYTES as i32).into())),
            _ => {}
        }
        let channel = self.connection.create_channel().await.unwrap();
        channel.queue_declare(topic.into(), QueueDeclareOptions::durable(), table(arguments)).await.unwrap();
    }

    /// The last message fills its segment, since retention drops only whole ones.
    async fn send(&self, topic: &str, messages: &[RawMessage]) {
        self.sent.lock().entry(topic.to_owned()).or_default().push(messages.to_vec());
        let sent = messages.iter().zip(1..).map(|(message, count): (_, usize)| {
            let id = message.id.as_deref().map(|id| ("event-id", text(id)));
            let padding = (count == messages.len()).then(|| ("padding", text(&"x".repeat(SEGMENT_BYTES))));
            (
                table([("event-key", text(&message.key))].into_iter().chain(id).chain(padding)),
                &*message.payload,
            )
        });
        self.publish(topic, sent).await;
    }

    async fn send_unreadable(&self, topic: &str) {
        let headers =
            [("event-id", text("odd")), ("event-key", text("odd")), ("outbox-extra", text("{damaged"))];
        self.publish(topic, [(table(headers), "odd")]).await;
    }

    async fn trim(&self, topic: &str) {
        let pattern = format!("^{topic}$");
        rabbitmqctl(&["set_policy", topic, &pattern, r#"{"max-length-bytes": 1}"#]).await;
        eventually("retention has run", async || !self.has_a_message(topic).await).await;
        rabbitmqctl(&["clear_policy", topic]).await;
    }

    async fn delete(&self, topic: &str) {
        let channel = self.connection.create_channel().await.unwrap();
        channel.queue_delete(topic.into(), Default::default()).await.unwrap();
    }

    /// RabbitMQ backs up only a whole node, so the stream is made anew with the same messages at the same offsets.
    async fn restore_after(&self, topic: &str, meanwhile: impl Future<Output = ()>) {
        let backup = self.sent.lock()[topic].clone();
        meanwhile.await;
        self.delete(topic).await;
        self.create(topic).await;
        for messages in backup {
            self.send(topic, &messages).await;
        }
    }

    fn clock_tick(&self) -> Duration {
        Duration::from_millis(1100)
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn the_rabbitmq_source_withstands_a_hostile_classic_queue() {
    check_hostile_source(Rabbit::new("classic").await).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn the_rabbitmq_source_withstands_a_hostile_quorum_queue() {
    check_hostile_source(Rabbit::new("quorum").await).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn the_rabbitmq_source_withstands_a_hostile_stream() {
    check_hostile_source(Rabbit::new("stream").await).await;
}
