//! The `outbox` binary into real brokers, beside their bare clients.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use txoutbox::kafka::rdkafka::admin::{AdminClient, NewTopic, TopicReplication};
use txoutbox::kafka::rdkafka::consumer::{Consumer, StreamConsumer};
use txoutbox::kafka::rdkafka::message::OwnedMessage;
use txoutbox::kafka::rdkafka::{ClientConfig, Message};
use txoutbox::nats::async_nats::{self, jetstream};
use txoutbox::rabbitmq::lapin::options::{BasicConsumeOptions, BasicPublishOptions, QueueDeclareOptions};
use txoutbox::rabbitmq::lapin::types::{AMQPValue, FieldTable};
use txoutbox::rabbitmq::lapin::{BasicProperties, Connection};
use txoutbox::sqs::aws_sdk_sqs::config::{BehaviorVersion, Credentials, Region};
use txoutbox::sqs::aws_sdk_sqs::types::{MessageAttributeValue, SendMessageBatchRequestEntry};
use txoutbox::sqs::aws_sdk_sqs::{self, Client};

use crate::load::{KEYS, Order, Pg, peak_memory, postgres_seconds, process_seconds, unique, variable};
use crate::report::Report;

const BODY: &[u8] = &[b'x'; 256];
/// Bare clients send the headers that we do.
const HEADERS: [(&str, &str); 2] =
    [("event-id", "0189ab00-0000-7000-8000-00000000000a"), ("event-key", "k500")];

/// Runs the binary until the outbox is empty. Returns the seconds from its start to its exit, and its
/// peak memory in MiB.
pub(crate) async fn relay(pg: &Pg, options: &str) -> Result<(f64, f64)> {
    let mut command = tokio::process::Command::new("target/release/outbox");
    command
        .args(["relay", "--until-empty", "--database", &pg.url])
        .args(options.split_whitespace())
        .env("OUTBOX_LOG", "warn")
        .stdout(std::process::Stdio::null());
    command.envs([("AWS_ACCESS_KEY_ID", "x"), ("AWS_SECRET_ACCESS_KEY", "x"), ("AWS_REGION", "us-east-1")]);
    command.envs(variable("TEST_SQS_ENDPOINT").map(|endpoint| ("AWS_ENDPOINT_URL", endpoint)));
    let began = Instant::now();
    let mut child = command.kill_on_drop(true).spawn()?;
    let mut peak = 0.0;
    let id = child.id().context("it has ended")?.to_string();
    while child.try_wait()?.is_none() {
        peak = peak_memory(&id).unwrap_or(peak);
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    ensure!(child.wait().await?.success(), "the relay failed");
    Ok((began.elapsed().as_secs_f64(), peak))
}

pub(crate) struct KafkaTopic {
    pub name: String,
    pub brokers: String,
    consumer: StreamConsumer,
}

impl KafkaTopic {
    pub(crate) async fn new(name: String) -> Result<Self> {
        let brokers = variable("TEST_KAFKA_BROKERS")?;
        let mut config = ClientConfig::new();
        let admin: AdminClient<_> = config.set("bootstrap.servers", &brokers).create()?;
        admin
            .create_topics([&NewTopic::new(&name, 6, TopicReplication::Fixed(1))], &Default::default())
            .await?;
        let consumer = config
            .set("group.id", &name)
            .set("auto.offset.reset", "earliest")
            .set("fetch.queue.backoff.ms", "10")
            .create()?;
        Ok(Self { name, brokers, consumer })
    }

    /// How many messages it has.
    pub(crate) fn length(&self) -> Result<i64> {
        let ends = (0..6)
            .map(|partition| self.consumer.fetch_watermarks(&self.name, partition, Duration::from_secs(10)));
        Ok(tokio::task::block_in_place(|| ends.map(|ends| ends.map(|(_, end)| end)).sum::<Result<_, _>>())?)
    }

    pub(crate) fn broker_seconds(&self) -> Result<f64> {
        process_seconds(variable("BENCH_KAFKA_PID")?.parse()?)
    }

    /// The next `count` messages.
    pub(crate) async fn read(&self, count: u64) -> Result<Vec<OwnedMessage>> {
        if self.consumer.subscription()?.count() == 0 {
            self.consumer.subscribe(&[&self.name])?;
        }
        let messages =
            self.consumer.stream().take(count as usize).map_ok(|message| message.detach()).try_collect();
        Ok(tokio::time::timeout(Duration::from_secs(120), messages)
            .await
            .context("messages are missing")??)
    }

    pub(crate) async fn check(&self, rows: u64, keys: u64) -> Result<()> {
        let mut order = Order::new(rows, keys);
        self.read(rows).await?.iter().for_each(|message| order.see(message.payload().unwrap_or_default()));
        order.check()
    }
}

pub(crate) async fn filled(topic: &str, rows: u64, keys: u64) -> Result<Pg> {
    let pg = Pg::new().await?;
    pg.fill("outbox", topic, rows, keys).await.map(|()| pg)
}

pub(crate) async fn kafka(report: &mut Report, rows: u64) -> Result<()> {
    for (name, rows, keys, options) in [
        ("polling to Kafka", 2 * rows, KEYS, ""),
        ("one key to Kafka", rows / 30, 1, ""),
        ("one key to Kafka, in transactions", 2 * rows, 1, "--hot-key-transactions"),
    ] {
        let topic = KafkaTopic::new(unique()).await?;
        let options = format!("--publish kafka://{} {options}", topic.brokers);
        let (seconds, peak) = relay(&filled(&topic.name, rows, keys).await?, &options).await?;
        topic.check(rows, keys).await?;
        report.rate(name, rows, seconds);
        if keys == KEYS {
            report.add("polling to Kafka, memory", "MiB", peak);
        }
    }
    let topic = KafkaTopic::new(unique()).await?;
    let options = format!("--source cdc --publish kafka://{}", topic.brokers);
    report.rate(
        "log-only to Kafka",
        2 * rows,
        relay(&Pg::emitted(&topic.name, 2 * rows).await?, &options).await?.0,
    );
    topic.check(2 * rows, KEYS).await
}

/// Also as if the database had processors of its own: its time on ours is taken off, shared among them.
async fn relay_into(report: &mut Report, broker: &str, topic: &str, rows: u64, url: &str) -> Result<()> {
    let pg = filled(topic, rows, KEYS).await?;
    let before = postgres_seconds(&pg).await?;
    let seconds = relay(&pg, &format!("--publish {url}")).await?.0;
    let databases =
        (postgres_seconds(&pg).await? - before) / std::thread::available_parallelism()?.get() as f64;
    report.rate(broker, rows, seconds);
    report.rate(&format!("{broker}, without the database's time"), rows, seconds - databases);
    Ok(())
}

/// Sends `count` times, `at_once` at a time, and returns the seconds.
async fn bare<F: Future<Output = Result<()>>>(
    count: u64,
    at_once: usize,
    send: impl Fn(u64) -> F,
) -> Result<f64> {
    let began = Instant::now();
    stream::iter(0..count).map(send).buffer_unordered(at_once).try_collect::<()>().await?;
    Ok(began.elapsed().as_secs_f64())
}

pub(crate) async fn others(report: &mut Report, rows: u64) -> Result<()> {
    nats(report, rows).await?;
    rabbitmq(report, rows / 2).await?;
    sqs(report, rows / 5).await
}

async fn nats(report: &mut Report, rows: u64) -> Result<()> {
    let url = variable("TEST_NATS_URL")?;
    let [theirs, ours] = [unique(), unique()];
    let context = jetstream::new(async_nats::connect(&url).await?);
    context.create_stream(&*theirs).await?;
    let seconds = bare(rows, KEYS as usize, async |n| {
        let message =
            jetstream::message::PublishMessage::build().payload(BODY.into()).message_id(n.to_string());
        let message = HEADERS.into_iter().fold(message, |message, (name, value)| message.header(name, value));
        Ok(context.send_publish(theirs.clone(), message).await?.await.map(drop)?)
    });
    report.rate("NATS, bare client", rows, seconds.await?);
    let stream = context.create_stream(&*ours).await?;
    relay_into(report, "NATS", &ours, rows, &url).await?;
    let mut order = Order::new(rows, KEYS);
    let consumer = stream.create_consumer(jetstream::consumer::pull::OrderedConfig::default()).await?;
    let mut messages = consumer.messages().await?.take(rows as usize);
    while let Some(message) = messages.try_next().await? {
        order.see(&message.payload);
    }
    order.check()
}

async fn rabbitmq(report: &mut Report, rows: u64) -> Result<()> {
    let url = variable("TEST_AMQP_URL")?;
    let [theirs, ours] = [unique(), unique()];
    let connection = Connection::connect(&url, Default::default()).await?;
    let channel = connection.create_channel().await?;
    channel.confirm_select(Default::default()).await?;
    for queue in [&theirs, &ours] {
        channel
            .queue_declare(queue.as_str().into(), QueueDeclareOptions::durable(), Default::default())
            .await?;
    }
    let seconds = bare(rows, KEYS as usize, async |_| {
        let mut headers = FieldTable::default();
        for (name, value) in HEADERS {
            headers.insert(name.into(), AMQPValue::LongString(value.into()));
        }
        let options = BasicPublishOptions { mandatory: true, immediate: false };
        let persistent = BasicProperties::default()
            .with_delivery_mode(2)
            .with_message_id(HEADERS[0].1.into())
            .with_headers(headers);
        Ok(channel
            .basic_publish("".into(), theirs.as_str().into(), options, BODY, persistent)
            .await?
            .await
            .map(drop)?)
    });
    report.rate("RabbitMQ, bare client", rows, seconds.await?);
    relay_into(report, "RabbitMQ", &ours, rows, &url).await?;
    let mut order = Order::new(rows, KEYS);
    let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
    let mut deliveries =
        channel.basic_consume(ours.into(), "".into(), options, Default::default()).await?.take(rows as usize);
    while let Some(delivery) = deliveries.try_next().await? {
        order.see(&delivery.data);
    }
    order.check()
}

async fn sqs(report: &mut Report, rows: u64) -> Result<()> {
    let config = aws_sdk_sqs::Config::builder()
        .behavior_version(BehaviorVersion::latest())
        .http_client(txoutbox::sqs::http_client());
    let config = config
        .credentials_provider(Credentials::new("x", "x", None, None, "bench"))
        .region(Region::new("us-east-1"));
    let client = Client::from_conf(config.endpoint_url(variable("TEST_SQS_ENDPOINT")?).build());
    let create = async |name: &str| {
        anyhow::Ok(client.create_queue().queue_name(name).send().await?.queue_url.unwrap_or_default())
    };
    let ours = unique();
    let theirs = create(&unique()).await?;
    let seconds = bare(rows / 10, 64, async |_| {
        let entries = (0..10).map(|n| {
            let mut entry =
                SendMessageBatchRequestEntry::builder().id(n.to_string()).message_body("x".repeat(256));
            for (name, value) in HEADERS {
                entry = entry.message_attributes(
                    name,
                    MessageAttributeValue::builder().data_type("String").string_value(value).build()?,
                );
            }
            entry.build()
        });
        Ok(client
            .send_message_batch()
            .queue_url(&theirs)
            .set_entries(Some(entries.collect::<Result<_, _>>()?))
            .send()
            .await
            .map(drop)?)
    });
    report.rate("SQS, bare client", rows, seconds.await?);
    let url = create(&ours).await?;
    let mut order = Order::new(rows, KEYS);
    relay_into(report, "SQS", &ours, rows, "sqs://").await?;
    for _ in 0..rows.div_ceil(10) {
        let received = client
            .receive_message()
            .queue_url(&url)
            .max_number_of_messages(10)
            .visibility_timeout(3600)
            .send()
            .await?;
        received
            .messages()
            .iter()
            .for_each(|message| order.see(message.body().unwrap_or_default().as_bytes()));
    }
    order.check()
}
