//! RabbitMQ's streams, its kinds of queue, and what other producers' messages say.

use std::ops::Range;

use txoutbox::Event;
use txoutbox::consumer::Batch;
use txoutbox::rabbitmq::lapin::types::{AMQPValue, DecimalValue, FieldArray, FieldTable};
use txoutbox::rabbitmq::lapin::{BasicProperties, options::QueueDeclareOptions};

use super::{Scene, spawn};
use crate::support::brokers::{RabbitQueue, Topic, rabbit_channel, table};
use crate::support::{Kind, PrivateServer, assert_complete_and_ordered, eventually, texts, unique, variable};

fn text(text: &str) -> AMQPValue {
    AMQPValue::LongString(text.into())
}

async fn scene(queue_type: &str) -> Scene {
    let url = variable("TEST_AMQP_URL");
    let queue = RabbitQueue::of_type(&url, queue_type).await;
    Scene::new(Kind::Sqlite, url, queue.name()).await
}

/// Sends them all before it waits, so that a stream writes many at once.
async fn publish(scene: &Scene, messages: impl IntoIterator<Item = (Vec<u8>, BasicProperties)>) {
    let (_connection, channel) = rabbit_channel(&scene.from).await;
    channel.confirm_select(Default::default()).await.unwrap();
    let mut confirms = Vec::new();
    for (body, properties) in messages {
        let sent = channel.basic_publish(
            "".into(),
            scene.topic.as_str().into(),
            Default::default(),
            &body,
            properties,
        );
        confirms.push(sent.await.unwrap());
    }
    for confirm in confirms {
        assert!(confirm.await.unwrap().is_ack());
    }
}

/// A message of the one key, whose id is its number if it has one.
fn numbered(number: usize, has_id: bool) -> (Vec<u8>, BasicProperties) {
    let properties = BasicProperties::default().with_headers(table([("event-key", text("k0"))]));
    let id = number.to_string();
    (id.clone().into(), if has_id { properties.with_message_id(id.into()) } else { properties })
}

async fn send(scene: &Scene, numbers: Range<usize>, has_id: bool) {
    publish(scene, numbers.map(|number| numbered(number, has_id))).await;
}

fn numbers(numbers: Range<usize>) -> Vec<String> {
    numbers.map(|number| number.to_string()).collect()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_rabbitmq_stream_goes_on_after_a_restart_and_can_start_at_latest() {
    let stream = scene("stream").await;
    send(&stream, 0..3000, false).await;
    stream.drain("--start latest").await;
    for part in [3000..3005, 3005..3010] {
        send(&stream, part.clone(), false).await;
        // With no markers, only the position keeps the earlier ones from coming again.
        stream.db.sql("DELETE FROM outbox_inbox").await;
        stream.drain("--start latest").await;
        assert_eq!(texts(&stream.endpoint.take()), numbers(part));
    }
    scene("classic").await.consume("--start latest").wait().await.fails(1, "only a stream");
}

/// Stores what a release with no positions has after it has applied these messages of a stream.
async fn seed_an_earlier_release(scene: &Scene, applied: Range<usize>) {
    let received = scene.db.received(&scene.topic);
    let ids = numbers(applied);
    received.mark(&Vec::from_iter(ids.iter().map(String::as_str))).await.unwrap();
    let mut batch = Batch::new();
    batch.push(&format!("amqp/{}", scene.topic), Event::new(&ids[0], &scene.topic));
    received.insert(&batch).await.unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_rabbitmq_stream_that_had_no_position_goes_on_after_its_last_marker() {
    let scene = scene("stream").await;
    send(&scene, 0..20, true).await;
    // A copy of an applied message is behind unread ones.
    send(&scene, 12..13, true).await;
    seed_an_earlier_release(&scene, 10..15).await;
    scene.drain("").await;
    assert_eq!(texts(&scene.endpoint.events()), numbers(15..20));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_rabbitmq_stream_that_had_no_position_and_has_no_marker_waits_for_a_rewind() {
    let scene = scene("stream").await;
    send(&scene, 0..20, false).await;
    seed_an_earlier_release(&scene, 100..101).await;
    scene.consume("--until-empty").wait().await.fails(1, "outbox rewind");
    assert_eq!(scene.endpoint.events(), []);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn rabbitmq_reads_every_kind_of_queue_whoever_asks() {
    let server = PrivateServer::new("rabbitmq");
    server.control(&["add_vhost", "shop", "--default-queue-type", "quorum"]);
    server.control(&["add_user", "reader", "secret"]);
    server.control(&["set_permissions", "-p", "shop", "guest", ".*", ".*", ".*"]);
    server.control(&["set_permissions", "-p", "shop", "reader", "^$", "^$", ".*"]);
    let owner = server.variable("TEST_AMQP_URL") + "/shop";
    let reader = owner.replace("guest:guest", "reader:secret");
    let single = || ("x-single-active-consumer", true.into());
    let of_type = |name| ("x-queue-type", text(name));
    for (arguments, url) in [
        (FieldTable::default(), &owner),
        (table([of_type("quorum"), ("x-delivery-limit", 5.into())]), &owner),
        (table([single(), ("x-dead-letter-exchange", text(""))]), &owner),
        (table([single()]), &reader),
        (FieldTable::default(), &reader),
        (table([of_type("classic")]), &reader),
        (table([of_type("classic"), single()]), &reader),
        (table([of_type("stream")]), &reader),
    ] {
        let queue = RabbitQueue::with(&owner, arguments).await;
        let mut scene = Scene::new(Kind::Sqlite, owner.clone(), queue.name()).await;
        send(&scene, 0..5, true).await;
        scene.from.clone_from(url);
        scene.drain("").await;
        assert_eq!(texts(&scene.endpoint.events()), numbers(0..5));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_rabbitmq_queue_is_read_though_its_name_cuts_the_brokers_answers_short() {
    let url = variable("TEST_AMQP_URL");
    let (_connection, channel) = rabbit_channel(&url).await;
    for (queue_type, length) in [("classic", 200), ("quorum", 120), ("quorum", 200)] {
        let name = format!("{:x<length$}", unique("queue"));
        let arguments = table([("x-queue-type", text(queue_type)), ("x-max-length", 1000.into())]);
        channel.queue_declare(name.as_str().into(), QueueDeclareOptions::durable(), arguments).await.unwrap();
        let scene = Scene::new(Kind::Sqlite, url.clone(), &name).await;
        send(&scene, 0..5, true).await;
        scene.drain("").await;
        assert_eq!(texts(&scene.endpoint.events()), numbers(0..5));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_second_database_on_a_rabbitmq_queue_gets_nothing_and_says_why() {
    let url = variable("TEST_AMQP_URL");
    let plain_quorum = RabbitQueue::of_type(&url, "quorum").await;
    for queue in [RabbitQueue::new(&url).await, RabbitQueue::single(&url).await, plain_quorum] {
        let first = Scene::new(Kind::Sqlite, url.clone(), queue.name()).await;
        let second = Scene::new(Kind::Sqlite, url.clone(), queue.name()).await;
        let reading = first.consume("");
        send(&first, 0..1, true).await;
        first.endpoint.receives(1).await;
        let waiting = second.consume("--listen 127.0.0.1:0");
        waiting.logs("give each a queue of its own").await;
        assert_eq!(waiting.metric("outbox_sources_unavailable").await, 1.0);
        send(&first, 1..50, true).await;
        assert_complete_and_ordered(&first.endpoint.receives(50).await, 50, 1);
        assert!(!reading.log().contains("another consumer"), "{}", reading.log());
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn rabbitmq_keeps_every_property_and_typed_header() {
    let scene = scene("classic").await;
    let list = AMQPValue::FieldArray(FieldArray::from(vec![1.into(), text("a"), AMQPValue::Void]));
    let headers = table([
        ("bytes", AMQPValue::ByteArray(vec![0xff, 0].into())),
        ("event-id", text("ours")),
        ("event-key", AMQPValue::Void),
        ("nothing", AMQPValue::Void),
        ("price", AMQPValue::DecimalValue(DecimalValue { scale: 2, value: 5 })),
        ("ratio", AMQPValue::Double(0.5)),
        ("reply-to", text("a header")),
        ("table", AMQPValue::FieldTable(table([("list", list)]))),
        ("urgent", true.into()),
        ("x-retries", 3.into()),
    ]);
    let properties = BasicProperties::default()
        .with_headers(headers)
        .with_content_type("application/json".into())
        .with_content_encoding("gzip".into())
        .with_correlation_id("request".into())
        .with_reply_to("replies".into())
        .with_message_id("theirs".into())
        .with_type("Paid".into())
        .with_app_id("shop".into())
        .with_user_id("guest".into())
        .with_expiration("600000".into())
        .with_priority(3)
        .with_timestamp(1_700_000_000);
    let body = vec![0x1f, 0x8b, 8, 0];
    publish(&scene, [(body.clone(), properties.clone())]).await;
    scene.drain("").await;
    let event = &scene.endpoint.events()[0];
    assert_eq!((event.id(), event.event_type(), event.key()), ("ours", Some("Paid"), None));
    assert_eq!(event.payload().unwrap(), &body);
    for (name, value) in [
        ("amqp-app-id", "shop"),
        ("amqp-expiration", "600000"),
        ("amqp-message-id", "theirs"),
        ("amqp-priority", "3"),
        ("amqp-reply-to", "replies"),
        ("amqp-timestamp", "1700000000"),
        ("amqp-user-id", "guest"),
        ("content-encoding", "gzip"),
        ("content-type", "application/json"),
        ("correlation-id", "request"),
        ("nothing", ""),
        ("outbox-exact-headers", r#"[["bytes","%FF%00"]]"#),
        ("price", "0.05"),
        ("ratio", "0.5"),
        ("reply-to", "a header"),
        ("table", r#"{"list":[1,"a",null]}"#),
        ("urgent", "true"),
        ("x-retries", "3"),
    ] {
        assert_eq!(event.header(name), Some(value), "{name}");
    }

    // Our publisher gives the header back its property.
    scene.db.enqueue([txoutbox::Message::new(&scene.topic, body).header("content-encoding", "gzip")]).await;
    spawn(&scene.db.url, &format!("relay --publish {} --until-empty", scene.from)).wait().await.ok();
    let (_connection, channel) = rabbit_channel(&scene.from).await;
    let sent = channel.basic_get(scene.topic.as_str().into(), Default::default()).await.unwrap().unwrap();
    assert_eq!(sent.properties.content_encoding(), properties.content_encoding());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_cloud_event_in_the_amqp_binding_has_its_id_type_and_key() {
    for (queue_type, prefix) in [("classic", "cloudEvents:"), ("stream", "cloudEvents_")] {
        let scene = scene(queue_type).await;
        let mut headers = FieldTable::default();
        for (name, value) in [
            ("specversion", text("1.0")),
            ("source", text("/shop")),
            ("id", text("1")),
            ("type", text("Paid")),
            ("partitionkey", 42.into()),
            ("time", AMQPValue::Timestamp(1_700_000_000)),
        ] {
            headers.insert(format!("{prefix}{name}").into(), value);
        }
        publish(&scene, vec![(b"{}".to_vec(), BasicProperties::default().with_headers(headers)); 2]).await;
        scene.drain("").await;
        let [event] = &scene.endpoint.events()[..] else { panic!("the copy is a repeat") };
        assert_eq!((event.id(), event.event_type(), event.key()), ("/shop 1", Some("Paid"), Some("42")));
        assert_eq!(event.header("ce-time"), Some("2023-11-14T22:13:20Z"));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_rabbitmq_stream_of_small_and_then_large_messages_takes_little_memory() {
    let url = variable("TEST_AMQP_URL");
    let scene =
        Scene::new(Kind::Postgres, url.clone(), RabbitQueue::of_type(&url, "stream").await.name()).await;
    send(&scene, 0..2000, true).await;
    for number in 2000..2300 {
        let (mut body, properties) = numbered(number, true);
        body.resize(1 << 20, b' ');
        publish(&scene, [(body, properties)]).await;
    }
    let consumer = scene.consume("");
    let mut count = 0;
    crate::support::steadily("all have arrived", async || {
        count += scene.endpoint.take().len() as i64;
        (count < 2300).then_some(count)
    })
    .await;
    let peak = consumer.memory("VmHWM");
    eprintln!("{peak} MiB from a RabbitMQ stream");
    assert!(peak < 256, "{peak} MiB");

    // The shared server would keep it on disk.
    let (_connection, channel) = rabbit_channel(&url).await;
    channel.queue_delete(scene.topic.as_str().into(), Default::default()).await.unwrap();
    consumer.logs("it does not exist").await;
    channel
        .queue_declare(scene.topic.as_str().into(), QueueDeclareOptions::durable(), FieldTable::default())
        .await
        .unwrap();
    send(&scene, 2300..2301, true).await;
    eventually("the queue in its place is read", async || scene.endpoint.events().len() == 1).await;
}
