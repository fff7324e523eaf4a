//! One message costs only itself, and no source uses up a broker's redeliveries.

use std::sync::Arc;

use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use txoutbox::consumer::Subscription;
use txoutbox::memory::MemoryInbox;
use txoutbox::nats::{NatsPublisher, NatsSource};
use txoutbox::rabbitmq::lapin::options::{BasicRejectOptions, ConfirmSelectOptions, QueueDeclareOptions};
use txoutbox::rabbitmq::lapin::types::{AMQPValue, FieldArray, FieldTable};
use txoutbox::rabbitmq::lapin::{BasicProperties, Channel, Connection};
use txoutbox::rabbitmq::{RabbitMqPublisher, RabbitMqSource};
use txoutbox::redis::{RedisPublisher, redis};
use txoutbox::{Event, Publisher, Source};

use super::Scene;
use crate::broker::common::event;
use crate::broker::nats::create_stream;
use crate::support::brokers::{KafkaTopic, RabbitQueue, Topic, rabbit_channel, table};
use crate::support::{
    Kind, PrivateServer, SECOND, address_of, assert_complete_and_ordered, eventually, slow_link, texts,
    unique, variable, with_address,
};

/// What [`garbling_proxy`] turns into bytes that are not UTF-8, with a digit after it.
const RAW: &str = "~raw~";

/// lapin sends only text, so this changes its bytes on the way. It takes a frame at a time.
async fn garbling_proxy(url: &str) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let proxied = with_address(url, listener.local_addr().unwrap());
    let (mut from_server, mut to_server) = TcpStream::connect(address_of(url)).await.unwrap().into_split();
    tokio::spawn(async move {
        let (mut from_client, mut to_client) = listener.accept().await?.0.into_split();
        tokio::spawn(async move { tokio::io::copy(&mut from_server, &mut to_client).await });
        tokio::io::copy(&mut (&mut from_client).take(8), &mut to_server).await?;
        let mut prefix = [0; 7];
        while from_client.read_exact(&mut prefix).await.is_ok() {
            let mut rest = vec![0; u32::from_be_bytes(prefix[3..].try_into().unwrap()) as usize + 1];
            from_client.read_exact(&mut rest).await?;
            while let Some(at) = rest.windows(RAW.len()).position(|window| window == RAW.as_bytes()) {
                rest[at..at + RAW.len()].copy_from_slice(&[0xff, 0, 0xc3, 0x28, 0x80]);
                rest[at + RAW.len()] |= 0x80;
            }
            to_server.write_all(&[&prefix[..], &rest].concat()).await?;
        }
        std::io::Result::Ok(())
    });
    proxied
}

async fn publish(channel: &Channel, exchange: &str, key: &str, payload: &str, properties: BasicProperties) {
    channel.confirm_select(ConfirmSelectOptions::default()).await.unwrap();
    let sent = channel.basic_publish(
        exchange.into(),
        key.into(),
        Default::default(),
        payload.as_bytes(),
        properties,
    );
    assert!(sent.await.unwrap().await.unwrap().is_ack());
}

async fn publish_a_binary_correlation_id(url: &str, queue: &str) {
    let (_connection, channel) = rabbit_channel(&garbling_proxy(url).await).await;
    let properties = BasicProperties::default().with_correlation_id(format!("0123456789{RAW}1").into());
    publish(&channel, "", queue, "odd", properties.with_message_id("odd".into())).await;
}

/// It drops a message that is returned for the second time.
async fn strict_quorum_queue(url: &str) -> RabbitQueue {
    let arguments = [
        ("x-queue-type", AMQPValue::LongString("quorum".into())),
        ("x-single-active-consumer", true.into()),
        ("x-delivery-limit", 1.into()),
    ];
    RabbitQueue::with(url, table(arguments)).await
}

async fn fill(url: &str, queue: &str, numbers: std::ops::Range<usize>) {
    let publisher = RabbitMqPublisher::connect(url).unwrap();
    for number in numbers {
        publisher.publish(&event(queue, number.to_string()).with_key("k0")).await.unwrap();
    }
}

fn subscription() -> Subscription {
    Subscription::new(Arc::new(MemoryInbox::<()>::new().received("c")), 3 * SECOND)
}

/// The next batch that has messages, unacknowledged.
async fn next_batch(source: &mut impl Source) -> Vec<Event> {
    let mut events = Vec::new();
    eventually("a message comes", async || {
        let batch = source.receive(&subscription()).await.unwrap_or_default();
        events.extend(batch.arrivals().iter().map(|arrival| arrival.event().clone()));
        !events.is_empty()
    })
    .await;
    events
}

async fn receive_all(source: &mut impl Source, count: usize) -> Vec<Event> {
    let mut events = Vec::new();
    while events.len() < count {
        events.extend(next_batch(source).await);
        source.acknowledge().await.unwrap();
    }
    events
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn rabbitmq_reads_a_binary_correlation_id_and_the_messages_behind_it() {
    let url = variable("TEST_AMQP_URL");
    for queue in [RabbitQueue::single(&url).await, RabbitQueue::new(&url).await] {
        publish_a_binary_correlation_id(&url, queue.name()).await;
        let scene = Scene::new(Kind::Sqlite, url.clone(), queue.name()).await;
        scene.send(0..100, 5).await;
        scene.drain("--max-runtime 30s").await;
        let (odd, others): (Vec<_>, Vec<_>) =
            scene.endpoint.events().into_iter().partition(|it| it.id() == "odd");
        assert_eq!(texts(&odd), ["odd"]);
        assert_complete_and_ordered(&others, 100, 5);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn rabbitmq_reads_binary_ids_names_and_routing_keys() {
    let url = variable("TEST_AMQP_URL");
    let queue = RabbitQueue::new(&url).await;
    let (_connection, channel) = rabbit_channel(&garbling_proxy(&url).await).await;
    let binding = table([("queue", AMQPValue::LongString(queue.name().into()))]);
    channel
        .queue_bind(queue.name().into(), "amq.headers".into(), "".into(), Default::default(), binding.clone())
        .await
        .unwrap();

    let mut headers = binding;
    let nested = AMQPValue::FieldTable(table([(&format!("{RAW}1"), AMQPValue::Double(0.5))]));
    let every_width =
        [AMQPValue::Void, true.into(), 1_i16.into(), 1_i32.into(), AMQPValue::Timestamp(1), nested];
    headers.insert("list".into(), AMQPValue::FieldArray(FieldArray::from(every_width.to_vec())));
    headers.insert(format!("{RAW}1").into(), AMQPValue::LongString("kept".into()));
    let ids =
        [format!("{RAW}1"), format!("{RAW}2"), format!("{RAW}1").repeat(40), format!("{RAW}2").repeat(40)];
    for id in ids {
        let properties = BasicProperties::default().with_message_id(id.into()).with_headers(headers.clone());
        publish(
            &channel,
            "amq.headers",
            &format!("{RAW}3"),
            "x",
            properties.with_timestamp(1).with_app_id("shop".into()),
        )
        .await;
    }
    let events = receive_all(&mut RabbitMqSource::connect(&url).unwrap().queue(queue.name()), 4).await;
    assert_eq!(crate::support::distinct(&events), 4);
    assert_eq!(events[0].id(), r"\xff\x00\xc3(\x80\xb1");
    assert_eq!(events[0].topic(), r"\xff\x00\xc3(\x80\xb3");
    assert_eq!(events[0].header(events[0].id()), Some("kept"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn rabbitmq_reads_headers_that_x_death_has_pushed_past_the_frame_size() {
    let url = variable("TEST_AMQP_URL");
    let queue = RabbitQueue::single(&url).await;
    let dead_lettering = [
        ("x-dead-letter-exchange", AMQPValue::LongString("".into())),
        ("x-dead-letter-routing-key", AMQPValue::LongString(queue.name().into())),
    ];
    let first = RabbitQueue::with(&url, table(dead_lettering)).await;
    let (connection, channel) = rabbit_channel(&url).await;
    let padding = "x".repeat(connection.configuration().frame_max() as usize - 100);
    let properties =
        BasicProperties::default().with_headers(table([("h", AMQPValue::LongString(padding.into()))]));
    publish(&channel, "", first.name(), "large", properties.with_message_id("large".into())).await;
    let taken = channel.basic_get(first.name().into(), Default::default()).await.unwrap().unwrap();
    taken.reject(BasicRejectOptions { requeue: false }).await.unwrap();
    let passive = QueueDeclareOptions { passive: true, ..Default::default() };
    eventually("it is dead-lettered", async || {
        channel
            .queue_declare(queue.name().into(), passive, FieldTable::default())
            .await
            .unwrap()
            .message_count()
            == 1
    })
    .await;

    let scene = Scene::new(Kind::Sqlite, url, queue.name()).await;
    scene.send(0..100, 5).await;
    scene.drain("--max-runtime 30s").await;
    assert_complete_and_ordered(&scene.endpoint.events(), 100, 5);
    assert_eq!(scene.db.count("outbox_received WHERE state = 2 AND last_error LIKE '%headers%'").await, 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn rabbitmq_stops_only_its_queue_at_what_a_services_own_connection_cannot_parse() {
    let url = variable("TEST_AMQP_URL");
    let stuck = strict_quorum_queue(&url).await;
    let healthy = RabbitQueue::new(&url).await;
    publish_a_binary_correlation_id(&url, stuck.name()).await;
    fill(&url, stuck.name(), 0..5).await;
    let own_url = url.clone();
    let connect = move || {
        let url = own_url.clone();
        async move { Connection::connect(&url, Default::default()).await }
    };
    let mut source = RabbitMqSource::new(connect).queue(stuck.name()).queue(healthy.name());
    // Together they last for longer than the pause before a queue is tried again.
    for _ in 0..8 {
        eventually("it names the cause", async || {
            let received = source.receive(&subscription()).await;
            received.is_err_and(|error| {
                format!("{error:#}").contains("cannot parse") && error.to_string().contains(stuck.name())
            })
        })
        .await;
    }
    fill(&url, healthy.name(), 0..5).await;
    assert_complete_and_ordered(&receive_all(&mut source, 5).await, 5, 1);
    let events = receive_all(&mut RabbitMqSource::connect(&url).unwrap().queue(stuck.name()), 6).await;
    assert_eq!(texts(&events), ["odd", "0", "1", "2", "3", "4"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn rabbitmq_reads_one_queue_while_another_is_missing() {
    let url = variable("TEST_AMQP_URL");
    let queue = strict_quorum_queue(&url).await;
    let missing = unique("the_missing");
    fill(&url, queue.name(), 0..20).await;
    let mut source = RabbitMqSource::connect(&url).unwrap().queue(queue.name()).queue(&missing);
    let mut events = Vec::new();
    for _ in 0..5 {
        eventually("it names the missing queue", async || match source.receive(&subscription()).await {
            Ok(batch) => {
                events.extend(batch.arrivals().iter().map(|arrival| arrival.event().clone()));
                source.acknowledge().await.unwrap();
                false
            }
            Err(error) => format!("{error:#}").contains(&missing),
        })
        .await;
    }
    let (_connection, channel) = rabbit_channel(&url).await;
    channel
        .queue_declare(missing.as_str().into(), QueueDeclareOptions::durable(), FieldTable::default())
        .await
        .unwrap();
    fill(&url, &missing, 20..21).await;
    events.extend(receive_all(&mut source, 21 - events.len()).await);
    events.sort_by_key(|event| event.topic() == missing);
    assert_complete_and_ordered(&events, 21, 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn rabbitmq_keeps_order_through_subscriptions_that_end_with_nothing_stored() {
    let url = variable("TEST_AMQP_URL");
    let queue = RabbitQueue::single(&url).await;
    fill(&url, queue.name(), 0..50).await;
    let mut source = RabbitMqSource::connect(&url).unwrap().queue(queue.name());
    let mut events = receive_all(&mut source, 1).await;
    fill(&url, queue.name(), 50..100).await;
    for _ in 0..3 {
        next_batch(&mut source).await;
        source.close().await;
    }
    events.extend(receive_all(&mut source, 100 - events.len()).await);
    assert_complete_and_ordered(&events, 100, 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn rabbitmq_is_not_empty_while_a_large_message_is_on_its_way() {
    let url = variable("TEST_AMQP_URL");
    let queue = RabbitQueue::new(&url).await;
    RabbitMqPublisher::connect(&url)
        .unwrap()
        .publish(&event(queue.name(), vec![b'x'; 1 << 20]))
        .await
        .unwrap();
    let slow = with_address(&url, slow_link(address_of(&url), 500_000).await);
    let scene = Scene::new(Kind::Sqlite, slow, queue.name()).await;
    scene.drain("").await;
    assert_eq!(scene.endpoint.events().len(), 1);
}

/// The database stalls, so the messages have to wait somewhere.
async fn large_messages_wait_in_the_broker(
    scene: Scene,
    publisher: impl Publisher,
    bytes: usize,
    count: usize,
) {
    let payload = txoutbox::Bytes::from(vec![b'x'; bytes]);
    for _ in 0..count {
        publisher.publish(&event(&scene.topic, payload.clone())).await.unwrap();
    }
    let mut lock = scene.db.pg().begin().await.unwrap();
    // Each row but the first waits for the lock. Payloads are cut, so that the memory is the source's own.
    scene.db.sql(
        "CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             IF (SELECT count(*) FROM outbox_inbox) + (SELECT count(*) FROM outbox_received) > 0 THEN PERFORM pg_advisory_xact_lock_shared(42); END IF;
             NEW.payload = 'x'; RETURN NEW; END $$;
         CREATE TRIGGER hold BEFORE INSERT ON outbox_received FOR EACH ROW EXECUTE FUNCTION hold()",
    )
    .await;
    sqlx::query("SELECT pg_advisory_xact_lock(42)").execute(&mut *lock).await.unwrap();
    let consumer = scene.consume("--lease 3s");
    let waiting = "pg_locks WHERE locktype = 'advisory' AND objid = 42 AND NOT granted
                   AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
    eventually("an insert waits", async || scene.db.count(waiting).await > 0).await;
    // Each look is for longer than a client waits for a heartbeat.
    eventually("it has read all that it will", async || {
        let before = consumer.memory("VmHWM");
        tokio::time::sleep(3 * SECOND).await;
        consumer.memory("VmHWM") == before
    })
    .await;
    lock.rollback().await.unwrap();
    scene.endpoint.receives(count).await;
    let peak = consumer.memory("VmHWM");
    assert!(peak < 200, "{peak} MiB from {}", scene.from);
    assert!(!consumer.log().contains("cannot receive"), "{}", consumer.log());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn large_messages_wait_in_rabbitmq() {
    let url = variable("TEST_AMQP_URL");
    let scene = Scene::new(Kind::Postgres, url.clone(), RabbitQueue::new(&url).await.name()).await;
    large_messages_wait_in_the_broker(scene, RabbitMqPublisher::connect(&url).unwrap(), 4 << 20, 64).await;
}

/// It speaks the protocol itself, since the client sends none of these.
async fn publish_to_nats(url: &str, messages: &[(String, Vec<u8>, String)]) {
    let mut server = BufReader::new(TcpStream::connect(address_of(url)).await.unwrap());
    let inbox = unique("inbox");
    let greeting = format!("CONNECT {}\r\nSUB {inbox} 1\r\n", json!({"headers": true, "verbose": false}));
    server.write_all(greeting.as_bytes()).await.unwrap();
    for (subject, header, payload) in messages {
        let block = [b"NATS/1.0\r\nevent-key: k0\r\n", &header[..], b"\r\n\r\n"].concat();
        let line = format!("HPUB {subject} {inbox} {} {}\r\n", block.len(), block.len() + payload.len());
        server.write_all(&[line.as_bytes(), &block, payload.as_bytes(), b"\r\n"].concat()).await.unwrap();
        let mut answer = String::new();
        while !answer.contains("\"seq\"") {
            assert!(server.read_line(&mut answer).await.unwrap() > 0 && !answer.contains("-ERR"), "{answer}");
        }
    }
}

async fn nats_reads_what_its_client_cannot_parse(retention: &str) {
    let url = variable("TEST_NATS_URL");
    let name = unique("stream");
    create_stream(&url, json!({"name": name, "subjects": [format!("{name}.>")], "retention": retention}))
        .await;
    let scene = Scene::new(Kind::Sqlite, url.clone(), &format!("{name}.a")).await;
    let options = format!("--topic {name}.b.* --max-runtime 30s");
    scene.drain(&options).await;

    let message = |number: usize| {
        let (subject, header): (_, &[u8]) = match number {
            3 | 4 => ("a", b"Order Source: web"),
            8 => ("b.no\u{a0}break", b"h: v"),
            13 => ("a", b"h: \xff\xfe"),
            _ => (["a", "b.c"][number % 2], b"h: v"),
        };
        (format!("{name}.{subject}"), header.to_vec(), number.to_string())
    };
    // In parts, so that the first odd message is not the only one to be delivered.
    for part in [0..7, 7..12, 12..16] {
        publish_to_nats(&url, &Vec::from_iter(part.map(message))).await;
        scene.drain(&options).await;
    }
    let events = scene.endpoint.events();
    assert_eq!(texts(&events), Vec::from_iter((0..16).map(|number| number.to_string())));
    assert_eq!(events[3].header("order%20source"), Some("web"));
    assert_eq!(events[8].topic(), format!("{name}.b.no\u{a0}break"));
    assert_eq!(events[13].header("outbox-exact-headers"), Some(r#"[["h","%FF%FE"]]"#));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_reads_what_its_client_cannot_parse_from_a_limits_stream() {
    nats_reads_what_its_client_cannot_parse("limits").await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_reads_what_its_client_cannot_parse_from_a_work_queue() {
    nats_reads_what_its_client_cannot_parse("workqueue").await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_names_the_right_that_it_lacks_to_read_such_a_message() {
    let server = PrivateServer::new("nats");
    let url = server.variable("TEST_NATS_URL");
    create_stream(&url, json!({"name": "orders"})).await;
    publish_to_nats(&url, &[("orders".to_owned(), b"Order Source: web".to_vec(), "0".to_owned())]).await;
    let restricted = url.replace("://", "://relay:secret@");
    let source = NatsSource::connect(&restricted).await.unwrap().subject("orders");
    let mut feed = txoutbox::consumer::Feed::new(source, subscription());
    eventually("it says so", async || {
        let received = feed.receive().await;
        received.is_err_and(|error| format!("{error:#}").contains("needs $JS.API.STREAM.MSG.GET"))
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn large_messages_wait_in_the_other_brokers() {
    let url = variable("TEST_NATS_URL");
    let name = unique("stream");
    create_stream(&url, json!({ "name": name })).await;
    let publisher = NatsPublisher::connect(&url).await.unwrap();
    large_messages_wait_in_the_broker(
        Scene::new(Kind::Postgres, url, &name).await,
        publisher,
        1_000_000,
        256,
    )
    .await;

    let url = variable("TEST_REDIS_URL");
    let publisher = RedisPublisher::connect(&url).unwrap();
    large_messages_wait_in_the_broker(
        Scene::new(Kind::Postgres, url.clone(), &name).await,
        publisher,
        4 << 20,
        64,
    )
    .await;
    // The shared server would keep it in memory.
    redis::cmd("DEL").arg(&name).exec(&mut redis::Client::open(url).unwrap()).unwrap();

    let brokers = variable("TEST_KAFKA_BROKERS");
    KafkaTopic::named(&brokers, &name, &[("max.message.bytes", "5000000")]).await;
    let publisher = txoutbox::kafka::KafkaPublisher::connect(&brokers).unwrap();
    let scene = Scene::new(Kind::Postgres, format!("kafka://{brokers}"), &name).await;
    large_messages_wait_in_the_broker(scene, publisher, 4 << 20, 64).await;
}
