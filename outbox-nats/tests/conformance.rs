//! The conformance suites.

use futures::StreamExt;
use serde_json::{Value, json};
use txoutbox_core::{Bytes, Source, Uuid};
use txoutbox_nats::async_nats::jetstream::Context;
use txoutbox_nats::async_nats::jetstream::consumer::{AckPolicy, pull};
use txoutbox_nats::{NatsPublisher, NatsSource, async_nats, event_from};
use txoutbox_testkit::{
    Case, HostileBroker, RawMessage, check_hostile_source, check_publisher, check_publisher_failures,
    check_source,
};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_conforms() {
    let url = std::env::var("TEST_NATS_URL").unwrap();
    let name = format!("test_{}", Uuid::now_v7().simple());
    let context = async_nats::jetstream::new(async_nats::connect(&url).await.unwrap());
    let config =
        pull::Config { durable_name: Some(name.clone()), ack_policy: AckPolicy::None, ..Default::default() };
    let consumer = context.create_stream(&*name).await.unwrap().create_consumer(config).await.unwrap();
    let receive = async || {
        let messages = consumer.fetch().max_messages(2000).messages().await.unwrap();
        messages.map(|message| event_from(&message.unwrap(), None).unwrap()).collect().await
    };

    let publisher = async |url: &str| NatsPublisher::connect(url).await.unwrap();
    check_publisher(publisher(&url).await, &name, receive).await;
    // Bound, and never listening.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let unreachable = publisher(&closed.local_addr().unwrap().to_string()).await;
    check_publisher_failures(publisher(&url).await, &name, &format!("{name}_missing"), unreachable).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn the_nats_source_conforms_with_limits_and_work_queue_streams() {
    use async_nats::jetstream::stream::{Config, RetentionPolicy};
    let url = std::env::var("TEST_NATS_URL").unwrap();
    let context = async_nats::jetstream::new(async_nats::connect(&url).await.unwrap());
    for retention in [RetentionPolicy::Limits, RetentionPolicy::WorkQueue] {
        let name = format!("test_{}", Uuid::now_v7().simple());
        context.create_stream(Config { name: name.clone(), retention, ..Config::default() }).await.unwrap();
        let open = async || NatsSource::connect(&url).await.unwrap().subject(&name);
        check_source(open, NatsPublisher::connect(&url).await.unwrap(), &name).await;
    }
}

/// Each topic is a subject with a stream of its own.
struct JetStream {
    url: String,
    context: Context,
    retention: &'static str,
}

impl JetStream {
    async fn new(retention: &'static str) -> Self {
        let url = std::env::var("TEST_NATS_URL").unwrap();
        let mut context = async_nats::jetstream::new(async_nats::connect(&url).await.unwrap());
        context.set_timeout(std::time::Duration::from_secs(60));
        Self { url, context, retention }
    }

    async fn ask(&self, api: String, request: Value) -> Value {
        let answer: Value = self.context.request(api, &request).await.unwrap();
        assert!(answer["error"].is_null(), "{answer}");
        answer
    }

    async fn publish(&self, topic: &str, headers: &[(&str, &str)], payload: &str) {
        let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        let sent =
            self.context.publish_with_headers(topic.to_owned(), headers.collect(), payload.to_owned().into());
        sent.await.unwrap().await.unwrap();
    }
}

impl HostileBroker for JetStream {
    fn excuse(&self, case: Case) -> Option<&'static str> {
        // A work queue can be restored too, and then delivers old messages again.
        let is_excused = self.retention != "limits" && case.needs_a_log() && case != Case::Restored;
        is_excused.then_some("a work queue deletes what is acknowledged, so it has no position")
    }

    async fn sources(&self, topics: &[&str], at_latest: bool) -> Vec<Box<dyn Source>> {
        let source = NatsSource::connect(&self.url).await.unwrap();
        let source = topics.iter().fold(source, |source, &topic| source.subject(topic));
        vec![Box::new(if at_latest { source.start_at_latest() } else { source })]
    }

    async fn create(&self, topic: &str) {
        self.ask(format!("STREAM.CREATE.{topic}"), json!({"name": topic, "retention": self.retention})).await;
    }

    async fn send(&self, topic: &str, messages: &[RawMessage]) {
        for RawMessage { id, key, payload, .. } in messages {
            let mut headers = vec![("event-key", &**key)];
            headers.extend(id.as_deref().map(|id| ("event-id", id)));
            self.publish(topic, &headers, payload).await;
        }
    }

    async fn send_unreadable(&self, topic: &str) {
        self.publish(topic, &[("event-key", "odd"), ("outbox-extra", "{")], "").await;
    }

    async fn trim(&self, topic: &str) {
        self.ask(format!("STREAM.PURGE.{topic}"), json!({})).await;
    }

    async fn delete(&self, topic: &str) {
        self.context.delete_stream(topic).await.unwrap();
    }

    /// As `nats stream backup` and `nats stream restore` do it.
    async fn restore_after(&self, topic: &str, meanwhile: impl Future<Output = ()>) {
        let client = self.context.client();
        let inbox = client.new_inbox();
        let mut delivered = client.subscribe(inbox.clone()).await.unwrap();
        let snapshot =
            self.ask(format!("STREAM.SNAPSHOT.{topic}"), json!({ "deliver_subject": inbox })).await;
        let mut chunks = Vec::new();
        while let Some(chunk) = delivered.next().await.filter(|chunk| !chunk.payload.is_empty()) {
            if let Some(reply) = chunk.reply {
                client.publish(reply, Bytes::new()).await.unwrap();
            }
            chunks.push(chunk.payload);
        }
        meanwhile.await;

        self.delete(topic).await;
        let request = json!({"config": snapshot["config"], "state": snapshot["state"]});
        let restore = self.ask(format!("STREAM.RESTORE.{topic}"), request).await;
        let subject = restore["deliver_subject"].as_str().unwrap().to_owned();
        for chunk in chunks {
            client.request(subject.clone(), chunk).await.unwrap();
        }
        let restored: Value =
            serde_json::from_slice(&client.request(subject, Bytes::new()).await.unwrap().payload).unwrap();
        assert_eq!(restored["state"]["messages"], snapshot["state"]["messages"], "{restored}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn the_nats_source_survives_the_hostile_suite_with_limits_streams() {
    check_hostile_source(JetStream::new("limits").await).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn the_nats_source_survives_the_hostile_suite_with_work_queues() {
    check_hostile_source(JetStream::new("workqueue").await).await;
}
