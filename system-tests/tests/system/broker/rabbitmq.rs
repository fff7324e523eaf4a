//! RabbitMQ: conformance, restarts, TLS, and its traps.

use std::sync::Arc;

use txoutbox::consumer::{Feed, Subscription};
use txoutbox::memory::MemoryInbox;
use txoutbox::publisher::FailureClass;
use txoutbox::rabbitmq::lapin::options::QueueDeclareOptions;
use txoutbox::rabbitmq::lapin::types::AMQPValue;
use txoutbox::rabbitmq::{RabbitMqPublisher, RabbitMqSource};

use crate::broker::common::{
    classes, event, passes_a_topic_that_hangs, rejects_wildcards_and_adds_nothing, sends_with_config,
    survives,
};
use crate::support::brokers::{RabbitQueue, Topic, rabbit_channel, table};
use crate::support::{
    Db, Kind, PrivateServer, SECOND, assert_complete_and_ordered, eventually, unique, variable,
};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn rabbitmq_carries_an_event_unchanged() {
    let url = variable("TEST_AMQP_URL");
    rejects_wildcards_and_adds_nothing(
        RabbitQueue::new(&url).await,
        RabbitMqPublisher::connect(&url).unwrap(),
    )
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn rabbitmq_survives_a_restart() {
    let db = Db::new(Kind::Sqlite).await;
    let server = PrivateServer::new("rabbitmq");
    let mut queue = RabbitQueue::new(&server.variable("TEST_AMQP_URL")).await;
    let _relay = db.spawn(&format!("relay --publish {} --max-attempts 1", server.variable("TEST_AMQP_URL")));
    survives(&db, &mut queue, async |down| if down { server.stop() } else { server.start() }).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn rabbitmq_confirms_only_what_a_queue_has_taken() {
    let url = variable("TEST_AMQP_URL");
    let (_connection, channel) = rabbit_channel(&url).await;
    let name = unique("limited");
    let limited = table([
        ("x-max-length", AMQPValue::LongInt(100)),
        ("x-overflow", AMQPValue::LongString("reject-publish".into())),
    ]);
    channel.queue_declare(name.as_str().into(), QueueDeclareOptions::durable(), limited).await.unwrap();
    let through = |exchange| RabbitMqPublisher::connect(&url).unwrap().exchange(exchange).unwrap();
    let batch = |count| (0..count).map(|_| event(&name, "x")).collect();
    for exchange in ["amq.direct", "no such exchange"] {
        assert_eq!(
            classes(&through(exchange), batch(600)).await,
            [Some(FailureClass::Failed); 600],
            "{exchange}"
        );
    }
    channel
        .queue_bind(
            name.as_str().into(),
            "amq.direct".into(),
            name.as_str().into(),
            Default::default(),
            Default::default(),
        )
        .await
        .unwrap();
    let outcomes = classes(&through("amq.direct"), batch(150)).await;
    let count = |class| outcomes.iter().filter(|have| **have == class).count();
    assert_eq!((count(None), count(Some(FailureClass::Failed))), (100, 50));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn rabbitmq_with_tls_and_an_exchange() {
    let url = variable("TEST_AMQP_URL");
    let mut queue = RabbitQueue::new(&url).await;
    let (_connection, channel) = rabbit_channel(&url).await;
    let exchange = unique("exchange");
    let mut copy = RabbitQueue::new(&url).await;
    channel
        .exchange_declare(
            exchange.as_str().into(),
            txoutbox::rabbitmq::lapin::ExchangeKind::Fanout,
            Default::default(),
            Default::default(),
        )
        .await
        .unwrap();
    for name in [queue.name(), copy.name()] {
        channel
            .queue_bind(
                name.into(),
                exchange.as_str().into(),
                "".into(),
                Default::default(),
                Default::default(),
            )
            .await
            .unwrap();
    }
    let config = format!(
        "publish = '{}/'\n[rabbitmq]\nexchange = '{exchange}'\ntls.ca = {{ file = 'CA' }}",
        variable("TEST_AMQPS_URL")
    );
    sends_with_config(&mut queue, &config).await;
    assert_complete_and_ordered(&copy.receives(3).await, 3, 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn rabbitmq_survives_a_memory_alarm() {
    let db = Db::new(Kind::Sqlite).await;
    let server = PrivateServer::new("rabbitmq");
    let mut queue = RabbitQueue::new(&server.variable("TEST_AMQP_URL")).await;
    let _relay = db.spawn(&format!(
        "relay --publish {} --max-attempts 1 --publish-timeout 3s",
        server.variable("TEST_AMQP_URL")
    ));
    let alarm = async |on| server.control(&["set_vm_memory_high_watermark", if on { "0" } else { "0.6" }]);
    survives(&db, &mut queue, alarm).await;
}

fn tell_queue(server: &PrivateServer, queue: &RabbitQueue, verb: &str) {
    let find = format!(
        r#"{{ok, Q}} = rabbit_amqqueue:lookup(rabbit_misc:r(<<"/">>, queue, <<"{}">>))"#,
        queue.name()
    );
    server.control(&["eval", &format!("{find}, sys:{verb}(amqqueue:get_pid(Q)).")]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_rabbitmq_subscription_that_hangs_is_given_up_ever_later_and_holds_nothing_back() {
    let db = Db::new(Kind::Sqlite).await;
    let server = PrivateServer::new("rabbitmq");
    let url = server.variable("TEST_AMQP_URL");
    let queue = RabbitQueue::single(&url).await;
    db.fill(queue.name(), 0..600, 2).await;
    db.run(&format!("relay --publish {url} --until-empty")).await.ok();

    tell_queue(&server, &queue, "suspend");
    let source = RabbitMqSource::connect(&format!("{url},{url}")).unwrap().queue(queue.name());
    let subscription =
        Subscription::new(Arc::new(MemoryInbox::<()>::new().received("shipping")), 10 * SECOND);
    let mut source = Feed::new(source, subscription);
    for patience in [2, 2, 2, 2, 2, 2, 4] {
        let error = format!("{:#}", source.receive().await.unwrap_err());
        assert!(error.contains(&format!("did not answer a subscription within {patience}s")), "{error}");
    }

    tell_queue(&server, &queue, "resume");
    let mut events = Vec::new();
    eventually("all have arrived", async || {
        if let Ok(batch) = source.receive().await {
            events.extend(batch.arrivals().iter().map(|arrival| arrival.event().clone()));
            source.acknowledge().await.unwrap();
        }
        events.len() >= 600
    })
    .await;
    assert_complete_and_ordered(&events, 600, 2);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_rabbitmq_queue_that_hangs_leaves_channels_for_the_others() {
    let server = PrivateServer::new("rabbitmq");
    let url = server.variable("TEST_AMQP_URL");
    let hanging = RabbitQueue::new(&url).await;
    let healthy = RabbitQueue::new(&url).await;
    tell_queue(&server, &hanging, "suspend");
    passes_a_topic_that_hangs(RabbitMqPublisher::connect(&url).unwrap(), hanging.name(), healthy.name())
        .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn rabbitmq_fails_exactly_the_messages_that_it_returns_and_keeps_repeats() {
    let url = variable("TEST_AMQP_URL");
    let mut queue = RabbitQueue::new(&url).await;
    let (_connection, channel) = rabbit_channel(&url).await;
    let binding = table([("queue", AMQPValue::LongString(queue.name().into()))]);
    channel
        .queue_bind(queue.name().into(), "amq.headers".into(), "".into(), Default::default(), binding)
        .await
        .unwrap();
    let publisher = RabbitMqPublisher::connect(&url).unwrap().exchange("amq.headers").unwrap();
    let routed = event("t", "x").with_header("queue", queue.name());
    let events = (0..600).map(|n| if n % 3 == 1 { event("t", "x") } else { routed.clone() });
    let expected: Vec<_> = (0..600).map(|n| (n % 3 == 1).then_some(FailureClass::Failed)).collect();
    assert_eq!(classes(&publisher, events.collect()).await, expected);
    let mut received = 0;
    eventually("every repeat has arrived", async || {
        received += queue.receive().await.len();
        received == 400
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn headers_over_rabbitmqs_frame_are_rejected_alone() {
    let url = variable("TEST_AMQP_URL");
    let queue = RabbitQueue::new(&url).await;
    let publisher = RabbitMqPublisher::connect(&format!("{url}?frame_max=8192")).unwrap();
    let events = [100, 20_000, 100].map(|bytes| event(queue.name(), "x").with_header("h", "x".repeat(bytes)));
    assert_eq!(classes(&publisher, events.into()).await, [None, Some(FailureClass::Rejected), None]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn rabbitmq_refuses_a_queue_that_a_restart_would_empty() {
    let db = Db::new(Kind::Sqlite).await;
    let url = variable("TEST_AMQP_URL");
    let name = unique("transient");
    let (_connection, channel) = rabbit_channel(&url).await;
    db.fill(&name, 0..1, 1).await;
    let relay = db.spawn(&format!("relay --publish {url}"));
    eventually("there is no queue", async || {
        db.count("outbox WHERE last_error LIKE '%no queue%'").await == 1
    })
    .await;
    // This fails if asking about the queue has made one.
    let declare = async || {
        channel.queue_declare(name.as_str().into(), Default::default(), Default::default()).await.unwrap()
    };
    relay.stop().await.ok();
    declare().await;
    let relay = db.spawn(&format!("relay --publish {url}"));
    eventually("it is refused", async || db.count("outbox WHERE last_error LIKE '%not durable%'").await == 1)
        .await;
    relay.stop().await.ok();
    assert_eq!(declare().await.message_count(), 0);
    db.run(&format!("relay --publish {url}?accept_loss=yes")).await.fails(2, "true or false");
    let _relay = db.spawn(&format!("relay --publish {url}?accept_loss=true"));
    eventually("it is sent", async || declare().await.message_count() == 1).await;
}
