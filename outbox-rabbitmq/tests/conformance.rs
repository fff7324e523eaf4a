//! The conformance suites.

use txoutbox_core::Uuid;
use txoutbox_rabbitmq::lapin::Connection;
use txoutbox_rabbitmq::lapin::options::{BasicGetOptions, QueueDeclareOptions};
use txoutbox_rabbitmq::lapin::types::{AMQPValue, FieldTable};
use txoutbox_rabbitmq::{RabbitMqPublisher, RabbitMqSource, event_from};
use txoutbox_testkit::{check_publisher, check_publisher_failures, check_source};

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
async fn the_rabbitmq_source_conforms_with_classic_and_quorum_queues() {
    let url = std::env::var("TEST_AMQP_URL").unwrap();
    let connection = Connection::connect(&url, Default::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    for (queue_type, is_single) in [("classic", false), ("classic", true), ("quorum", true)] {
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
