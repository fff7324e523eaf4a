//! The conformance suites.

use futures::StreamExt;
use txoutbox_core::Uuid;
use txoutbox_nats::async_nats::jetstream::consumer::{AckPolicy, pull};
use txoutbox_nats::{NatsPublisher, NatsSource, async_nats, event_from};
use txoutbox_testkit::{check_publisher, check_publisher_failures, check_source};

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
