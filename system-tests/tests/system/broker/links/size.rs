//! A link is sent and read where there is room for it, and costs no message its place.

use std::future::pending;
use std::sync::Arc;

use axum::http::{HeaderMap, StatusCode};
use txoutbox::http::HttpPublisher;
use txoutbox::kafka::KafkaPublisher;
use txoutbox::memory::MemoryStore;
use txoutbox::nats::NatsPublisher;
use txoutbox::nats::async_nats::{self, jetstream};
use txoutbox::publisher::FailureClass;
use txoutbox::rabbitmq::RabbitMqPublisher;
use txoutbox::sns::SnsPublisher;
use txoutbox::sqs::SqsPublisher;
use txoutbox::{Bytes, Event, Message, Publisher, Relay};

use crate::broker::common::event;
use crate::support::brokers::{KafkaTopic, NatsTopic, RabbitQueue, SqsQueue, Topic, sns_client};
use crate::support::{eventually, serve, unique, variable};

/// What of a message grows until the broker refuses it.
#[derive(Clone, Copy)]
enum Growing {
    Payload,
    Header,
}

impl Growing {
    fn event(self, topic: &str, bytes: usize) -> Event {
        match self {
            Self::Payload => event(topic, "x".repeat(bytes)),
            Self::Header => event(topic, "x").with_header("padding", "x".repeat(bytes)),
        }
    }

    fn message(self, topic: &str, bytes: usize) -> Message {
        match self {
            Self::Payload => Message::new(topic, "x".repeat(bytes)),
            Self::Header => Message::new(topic, "x").header("padding", "x".repeat(bytes)),
        }
    }
}

/// Returns whether the message was published.
async fn relays(publisher: impl Publisher + 'static, message: Message) -> bool {
    let store = MemoryStore::new();
    store.enqueue(message.key("k")).unwrap();
    Relay::new(store.clone(), publisher).max_attempts(1).run_until_empty(pending()).await.unwrap();
    store.dead().is_empty()
}

/// Finds the largest message that goes without a link, of less than `limit` bytes. The relay must get that one through,
/// after a small one, and no larger one.
async fn the_largest_still_goes(
    publisher: impl Publisher + 'static,
    topic: &str,
    growing: Growing,
    limit: usize,
) {
    let mut fits = limit.saturating_sub(2048);
    let mut is_refused = limit;
    while is_refused - fits > 1 {
        let bytes = fits.midpoint(is_refused);
        match publisher.publish(&growing.event(topic, bytes).with_key("k")).await {
            Ok(()) => fits = bytes,
            Err(error) if error.class() == FailureClass::Rejected => is_refused = bytes,
            Err(error) => panic!("{error}"),
        }
    }
    let publisher = Arc::new(publisher);
    for (bytes, goes) in [(1, true), (fits, true), (is_refused, false)] {
        assert_eq!(
            relays(Arc::clone(&publisher), growing.message(topic, bytes)).await,
            goes,
            "{bytes} bytes"
        );
    }
}

async fn event_from_reads_the_link(mut topic: impl Topic) {
    let mut events = Vec::new();
    eventually("the small one has its link", async || {
        events.extend(topic.receive().await);
        events.iter().any(|event| event.link().is_some())
    })
    .await;
    assert!(events.iter().all(|event| event.header(Event::LINK_HEADER).is_none()));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn on_kafka() {
    let brokers = variable("TEST_KAFKA_BROKERS");
    let topic = KafkaTopic::named(&brokers, &unique("topic"), &[("max.message.bytes", "2000")]).await;
    let publisher = KafkaPublisher::connect(&brokers).unwrap();
    the_largest_still_goes(publisher, topic.name(), Growing::Payload, 2000).await;
    event_from_reads_the_link(topic).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn on_nats_at_the_limit_of_the_server_and_of_a_stream() {
    let url = variable("TEST_NATS_URL");
    let client = async_nats::connect(&url).await.unwrap();
    let topic = NatsTopic::new(&url).await;
    let publisher = || NatsPublisher::new(client.clone());
    the_largest_still_goes(publisher(), topic.name(), Growing::Payload, client.max_payload()).await;

    let context = jetstream::new(client.clone());
    let mut config = context.get_stream(topic.name()).await.unwrap().cached_info().config.clone();
    config.max_message_size = 2000;
    context.update_stream(config).await.unwrap();
    the_largest_still_goes(publisher(), topic.name(), Growing::Payload, 2000).await;
    event_from_reads_the_link(topic).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn on_rabbitmq() {
    let url = variable("TEST_AMQP_URL");
    let queue = RabbitQueue::new(&url).await;
    let publisher = RabbitMqPublisher::connect(&format!("{url}?frame_max=8192")).unwrap();
    the_largest_still_goes(publisher, queue.name(), Growing::Header, 8192).await;
    event_from_reads_the_link(queue).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn on_sqs() {
    let queue = SqsQueue::new(&variable("TEST_SQS_ENDPOINT"), false).await;
    the_largest_still_goes(SqsPublisher::new(&queue.client), queue.name(), Growing::Payload, 1 << 20).await;
    event_from_reads_the_link(queue).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn on_sns() {
    let client = sns_client(&variable("TEST_SNS_ENDPOINT"));
    let topic = unique("topic");
    client.create_topic().name(&topic).send().await.unwrap();
    let publisher = SnsPublisher::new(&client, "123456789012").unwrap().accept_loss();
    the_largest_still_goes(publisher, &topic, Growing::Payload, (256 << 10) + 1).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn among_the_ten_attributes_of_sqs() {
    let queue = SqsQueue::new(&variable("TEST_SQS_ENDPOINT"), false).await;
    // The id and the key take two.
    for (headers, has_link) in [(7, true), (8, false)] {
        let mut message = Message::new(queue.name(), "x");
        for number in 0..headers {
            message = message.header(format!("h{number}"), "x");
        }
        assert!(relays(SqsPublisher::new(&queue.client), message).await);
        let receive = queue.client.receive_message().queue_url(&queue.url).message_attribute_names("All");
        let reply = receive.visibility_timeout(3600).send().await.unwrap();
        let attributes = reply.messages()[0].message_attributes().unwrap();
        assert!((0..headers).all(|number| attributes.contains_key(&format!("h{number}"))));
        assert_eq!((attributes.len(), attributes.contains_key(Event::LINK_HEADER)), (10, has_link));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn by_webhook_whichever_statuses_reject() {
    for status in [StatusCode::PAYLOAD_TOO_LARGE, StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE] {
        let limit = async move |headers: HeaderMap, body: Bytes| {
            let bytes = body.len() + headers.values().map(|value| value.len()).sum::<usize>();
            if bytes < 1000 { StatusCode::OK } else { status }
        };
        let url = serve(axum::Router::new().fallback(limit)).await;
        the_largest_still_goes(HttpPublisher::connect(&url).unwrap(), "orders", Growing::Header, 1000).await;
    }
    let refuse_links = async |headers: HeaderMap| match headers.contains_key(Event::LINK_HEADER) {
        true => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
        false => StatusCode::OK,
    };
    let url = serve(axum::Router::new().fallback(refuse_links)).await;
    let publisher = HttpPublisher::connect(&url).unwrap().rejecting([410]).unwrap();
    assert!(relays(publisher, Message::new("orders", "x")).await);
}
