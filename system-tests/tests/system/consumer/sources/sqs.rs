//! SQS's groups, attributes and URLs, and what a source does with the messages that it holds.

use std::sync::Arc;

use serde_json::json;
use txoutbox::consumer::Subscription;
use txoutbox::memory::MemoryInbox;
use txoutbox::sqs::SqsSource;
use txoutbox::sqs::aws_sdk_sqs::operation::send_message::builders::SendMessageFluentBuilder;
use txoutbox::sqs::aws_sdk_sqs::types::MessageAttributeValue;
use txoutbox::{Message, Source};

use super::{Scene, spawn};
use crate::support::brokers::{SqsQueue, Topic, sqs_client};
use crate::support::{Kind, SECOND, closed_address, serve, steadily, unique, variable};

async fn queue() -> SqsQueue {
    SqsQueue::new(&variable("TEST_SQS_ENDPOINT"), true).await
}

fn message(queue: &SqsQueue, group: &str, body: impl Into<String>) -> SendMessageFluentBuilder {
    let message = queue.client.send_message().queue_url(&queue.url).message_body(body);
    message.message_group_id(group).message_deduplication_id(unique("once"))
}

fn attribute(data_type: &str, value: &str) -> MessageAttributeValue {
    MessageAttributeValue::builder().data_type(data_type).string_value(value).build().unwrap()
}

/// Its messages are hidden for longer than any test lasts.
fn subscription() -> Subscription {
    Subscription::new(Arc::new(MemoryInbox::<()>::new().received("c")), 3600 * SECOND)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn an_sqs_message_keeps_its_group_and_its_attributes_and_a_queue_is_found_by_its_url() {
    let queue = queue().await;
    let scene = Scene::new(Kind::Sqlite, "sqs://".into(), queue.name()).await;
    let binary = MessageAttributeValue::builder().data_type("Binary.png").binary_value(vec![0xff, 0].into());
    message(&queue, "order-1", "x")
        .message_attributes("event-id", attribute("String", "direct"))
        .message_attributes("count", attribute("Number.int", "5"))
        .message_attributes("logo", binary.build().unwrap())
        .send()
        .await
        .unwrap();
    let notification = json!({
        "Type": "Notification", "TopicArn": "arn:aws:sns:us-east-1:123456789012:orders.fifo", "MessageId": "notified",
        "Subject": "Paid", "Message": "x",
        "MessageAttributes": {"count": {"Type": "Number.int", "Value": "5"}, "logo": {"Type": "Binary.png", "Value": "/wA="}},
    });
    message(&queue, "order-1", notification.to_string()).send().await.unwrap();
    message(&queue, "601", "x")
        .message_attributes("event-id", attribute("String", "601"))
        .send()
        .await
        .unwrap();
    let keyless = scene.db.enqueue([Message::new(queue.name(), "x")]).await[0].to_string();
    spawn(&scene.db.url, "relay --publish sqs:// --until-empty").wait().await.ok();

    let by_url = scene
        .command("--until-empty")
        .replace(&format!("--topic {}", queue.name()), &format!("--topic {}", queue.url));
    spawn(&scene.db.url, &by_url).wait().await.ok();
    let events = scene.endpoint.events();
    let event = |id: &str| events.iter().find(|event| event.id() == id).unwrap();
    for event in [event("direct"), event("notified")] {
        assert_eq!((event.key(), event.header("count")), (Some("order-1"), Some("5")));
        assert_eq!(event.header("outbox-exact-headers"), Some(r#"[["logo","%FF%00"]]"#));
        assert_eq!(
            event.header("sqs-attribute-types"),
            Some(r#"{"count":"Number.int","logo":"Binary.png"}"#)
        );
    }
    assert_eq!(event("601").key(), Some("601"), "only our own keyless events have their id as their group");
    assert_eq!(event("notified").header("sns-subject"), Some("Paid"));
    assert_eq!((event(&keyless).key(), event(&keyless).topic()), (None, queue.name()));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn an_sqs_source_that_closes_hands_back_its_batch_and_what_a_dropped_poll_brings() {
    let queue = queue().await;
    let subscription = subscription();
    let mut source = SqsSource::new(&queue.client, &queue.url);
    assert!(futures::FutureExt::now_or_never(source.receive(&subscription)).is_none());
    message(&queue, "k", "x").send().await.unwrap();
    for _ in 0..2 {
        source.close().await;
        assert_eq!(source.receive(&subscription).await.unwrap().arrivals().len(), 1);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn an_sqs_source_names_the_fix_for_a_queue_that_it_cannot_ask() {
    let denial = json!({"__type": "com.amazonaws.sqs#AccessDenied", "message": "no"}).to_string();
    let denying =
        serve(axum::Router::new().fallback(async move || (axum::http::StatusCode::FORBIDDEN, denial))).await;
    for (endpoint, fix) in [
        (variable("TEST_SQS_ENDPOINT"), "does not exist in us-east-1"),
        (denying, "grant sqs:GetQueueUrl"),
        (format!("http://{}", closed_address()), "check the credentials"),
    ] {
        let error =
            SqsSource::new(&sqs_client(&endpoint), "absent").is_drained(&subscription()).await.unwrap_err();
        assert!(error.to_string().contains(fix), "{error:#}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn an_sqs_queue_of_small_and_then_large_messages_takes_little_memory() {
    let queue = queue().await;
    for number in 0..70 {
        let body = "x".repeat(if number < 10 { 1 } else { 1_000_000 });
        message(&queue, &number.to_string(), body).send().await.unwrap();
    }
    let scene = Scene::new(Kind::Postgres, "sqs://".into(), queue.name()).await;
    let consumer = scene.consume("");
    let mut count = 0;
    steadily("all have arrived", async || {
        count += scene.endpoint.take().len() as i64;
        (count < 70).then_some(count)
    })
    .await;
    let peak = consumer.memory("VmHWM");
    eprintln!("{peak} MiB from SQS");
    assert!(peak < 256, "{peak} MiB");
}
