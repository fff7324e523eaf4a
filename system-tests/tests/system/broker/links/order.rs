//! A key's order and its losses, on each broker.

use std::time::Duration;

use futures::future::try_join_all;
use tokio::task::block_in_place;
use tokio::time::sleep;
use txoutbox::Publisher;
use txoutbox::kafka::rdkafka::ClientConfig;
use txoutbox::kafka::rdkafka::producer::{FutureProducer, FutureRecord, Producer};
use txoutbox::layer::CloudEvents;
use txoutbox::nats::async_nats::jetstream::stream::RetentionPolicy::{Limits, WorkQueue};

use super::route::Route;
use crate::broker::common::event;
use crate::support::brokers::KafkaTopic;
use crate::support::{SECOND, eventually, variable};

/// All that will come is in the broker before the consumer starts.
const SHORT_GRACE: &str = "--gap-grace 200ms";
const NO_GAPS: [&str; 0] = [];

/// Runs a function on each of these routes.
macro_rules! through {
    ($name:ident: $($test:ident = $route:expr),* $(,)?) => {
        mod $name {
            use super::*;
            $(
                #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
                #[ignore = "needs a server; run dev/test"]
                async fn $test() {
                    $name($route).await
                }
            )*
        }
    };
}

async fn order_is_restored_and_a_loss_is_named(route: Route) {
    route.publish(route.intercept(0..6).await.iter().rev()).await;
    assert_eq!(route.drain(SHORT_GRACE).await, [0, 1, 2, 3, 4, 5]);
    assert_eq!(route.gaps().await, NO_GAPS);

    let lost = route.lose_the_second_from(6).await;
    assert_eq!(route.drain(SHORT_GRACE).await, [6, 8]);
    assert_eq!(route.gaps().await, [&*lost]);
    let status = route.db.run(&format!("status --consumer {}", route.consumer)).await;
    assert!(status.stdout.contains(&format!("outbox replay {lost}")), "{status:?}");
    route.replay(&lost).await;
    assert_eq!(route.drain(SHORT_GRACE).await, [7]);
    assert_eq!(route.gaps().await, NO_GAPS);

    let hold = format!("{SHORT_GRACE} --on-gap hold");
    let lost = route.lose_the_second_from(9).await;
    assert_eq!(route.drain(&hold).await, [9]);
    assert_eq!(route.gaps().await, [&*lost]);
    route.replay(&lost).await;
    assert_eq!(route.drain(&hold).await, [10, 11]);
    assert_eq!(route.gaps().await, NO_GAPS);

    route.lose_the_second_from(12).await;
    assert_eq!(route.drain(&format!("{SHORT_GRACE} --on-gap ignore")).await, [12, 14]);
    assert_eq!(route.gaps().await, NO_GAPS);
}
through!(order_is_restored_and_a_loss_is_named:
    kafka = Route::kafka().await,
    nats = Route::nats(Limits).await,
    nats_work_queue = Route::nats(WorkQueue).await,
    redis = Route::redis().await,
    rabbitmq_quorum_queue = Route::rabbitmq("quorum").await,
    rabbitmq_stream = Route::rabbitmq("stream").await,
    rabbitmq_exchange = Route::rabbitmq_exchange().await.with_one_topic(),
    sqs = Route::sqs().await,
    sns_envelope = Route::sns(false).await.with_one_topic(),
    sns_raw = Route::sns(true).await.with_one_topic(),
    webhook = Route::webhook().await.with_one_topic(),
);

async fn topics_that_no_source_names_are_in_order_once_they_have_come(route: Route) {
    route.enqueue(0..2).await;
    route.relay().await;
    assert_eq!(route.drain(SHORT_GRACE).await.len(), 2);
    route.publish(route.intercept(2..8).await.iter().rev()).await;
    assert_eq!(route.drain("").await, [2, 3, 4, 5, 6, 7]);
    assert_eq!(route.gaps().await, NO_GAPS);
}
through!(topics_that_no_source_names_are_in_order_once_they_have_come:
    rabbitmq_exchange = Route::rabbitmq_exchange().await,
    sns = Route::sns(true).await,
    webhook = Route::webhook().await,
);

async fn cloud_events_have_links(route: Route) {
    let events = route.intercept(0..3).await;
    route.enqueue(3..5).await;
    route.relay().await;
    route.publish(events.iter().rev()).await;
    assert_eq!(route.drain(SHORT_GRACE).await, [0, 1, 2, 3, 4]);
}
through!(cloud_events_have_links:
    kafka = Route::kafka().await.with_cloud_events(CloudEvents::kafka),
    nats = Route::nats(Limits).await.with_cloud_events(CloudEvents::nats),
    rabbitmq = Route::rabbitmq("classic").await.with_cloud_events(CloudEvents::rabbitmq),
    webhook = Route::webhook().await.with_cloud_events(CloudEvents::http),
);

/// An event that waited at all would outlast the test.
async fn a_topic_that_is_not_read_is_not_waited_for(mut route: Route) {
    route.reads.truncate(1);
    route.enqueue(0..7).await;
    route.relay().await;
    assert_eq!(route.drain("--gap-grace 1h --on-gap hold").await, [0, 2, 4, 6]);
    assert_eq!(route.gaps().await, NO_GAPS);
}
through!(a_topic_that_is_not_read_is_not_waited_for:
    kafka = Route::kafka().await,
    nats = Route::nats(Limits).await,
    redis = Route::redis().await,
    rabbitmq = Route::rabbitmq("classic").await,
    rabbitmq_exchange = Route::rabbitmq_exchange().await,
    sqs = Route::sqs().await,
    sns = Route::sns(true).await,
);

async fn what_latest_has_passed_over_is_no_gap(route: Route) {
    for (numbers, applied) in [(0..4, &[][..]), (4..8, &[4, 5, 6, 7])] {
        route.enqueue(numbers).await;
        route.relay().await;
        assert_eq!(route.drain("--start latest --on-gap hold").await, applied);
    }
    assert_eq!(route.gaps().await, NO_GAPS);
}
through!(what_latest_has_passed_over_is_no_gap:
    kafka = Route::kafka().await,
    nats = Route::nats(Limits).await,
    redis = Route::redis().await,
    rabbitmq = Route::rabbitmq("stream").await,
);

/// No poll comes back empty.
async fn a_loss_is_found_under_steady_load(route: Route) {
    route.enqueue(0..2).await;
    route.relay().await;
    let lost = route.lose_the_second_from(2).await;
    let load = async {
        loop {
            route.publish(&route.topics.each_ref().map(|topic| event(topic, "load"))).await;
            sleep(SECOND / 20).await;
        }
    };
    let _consumer = route.consume(SHORT_GRACE);
    tokio::select! {
        () = load => {}
        () = eventually("there is a gap", async || route.gaps().await == [&*lost]) => {}
    }
}
through!(a_loss_is_found_under_steady_load:
    nats = Route::nats(WorkQueue).await,
    rabbitmq = Route::rabbitmq("classic").await,
    sqs = Route::sqs().await,
);

/// The consumer has so little room that the backlog lasts for many grace periods.
async fn a_predecessor_in_a_backlog_is_no_gap((route, length): (Route, usize)) {
    let events = route.intercept(0..4).await;
    route.publish(&events[..2]).await;
    let backlog = Vec::from_iter((0..length).map(|_| event(&route.topics[0], "backlog")));
    for part in backlog.chunks(50) {
        try_join_all(part.iter().map(|event| route.publisher.publish(event))).await.unwrap();
    }
    route.publish(&events[2..]).await;
    assert_eq!(route.drain(&format!("{SHORT_GRACE} --backlog 100")).await, [0, 1, 2, 3]);
    assert_eq!(route.gaps().await, NO_GAPS);
}
through!(a_predecessor_in_a_backlog_is_no_gap:
    nats = (Route::nats(WorkQueue).await, 200),
    rabbitmq = (Route::rabbitmq("classic").await, 3000),
    sqs = (Route::sqs().await, 1000),
);

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_predecessor_behind_an_open_kafka_transaction_is_no_gap() {
    let route = Route::kafka().await;
    route.enqueue(0..2).await;
    route.relay().await;
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", variable("TEST_KAFKA_BROKERS")).set("transactional.id", &route.consumer);
    let producer: FutureProducer = config.set("transaction.timeout.ms", "600000").create().unwrap();
    block_in_place(|| producer.init_transactions(60 * SECOND)).unwrap();
    producer.begin_transaction().unwrap();
    for partition in 0..KafkaTopic::PARTITIONS {
        let record = FutureRecord::<str, _>::to(&route.topics[0]).partition(partition).payload("open");
        producer.send(record, Duration::MAX).await.unwrap();
    }
    route.enqueue(2..4).await;
    route.relay().await;

    let consumer = route.consume("");
    route.endpoint.receives(2).await;
    eventually("the last is early", async || route.status().await.backlog.early == 1).await;
    // The transaction must outlast several surveys.
    sleep(4 * SECOND).await;
    block_in_place(|| producer.abort_transaction(60 * SECOND)).unwrap();
    route.endpoint.receives(4).await;
    assert_eq!(route.applied(), [0, 1, 2, 3]);
    assert!(!consumer.log().contains("a gap"), "{}", consumer.log());
}
