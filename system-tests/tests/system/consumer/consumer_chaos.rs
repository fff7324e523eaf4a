//! Writers, two relays, a broker and three consumer processes, under every kind of fault. Afterwards the
//! consumer's table of effects equals the writers' table of causes.
//!
//! `CHAOS_SECONDS` sets how long the faults last.

use std::sync::Arc;

use tokio::time::{Instant, sleep};

use crate::support::brokers::{KafkaTopic, NatsTopic, RabbitQueue, SqsQueue, Topic};
use crate::support::{
    Db, Kind, PrivateServer, Process, Proxy, SECOND, Writers, address_of, assert_reconciled, by_key,
    eventually, outbox, seconds, steadily, with_address,
};

/// ElasticMQ keeps its messages in memory, so it is only frozen and never restarted.
async fn chaos(broker: PrivateServer, url: &str, topic: &str, kind: Kind) {
    let shop = Arc::new(Db::new(Kind::Postgres).await);
    let shipping = Db::new(kind).await;
    shop.sql("CREATE TABLE orders (n bigint PRIMARY KEY, k varchar(20))").await;
    shipping.sql("CREATE TABLE effects (place SERIAL PRIMARY KEY, n bigint, k varchar(20))").await;
    let proxy = Proxy::start(&address_of(&shipping.url)).await.unwrap();
    let is_sqs = url == "sqs://";
    let start = |position: usize| {
        let (arguments, database) = match position {
            0 => (format!("test-service {url} {topic}"), shipping.url.clone()),
            1 | 2 => (format!("test-service {url} {topic}"), with_address(&shipping.url, proxy.address())),
            _ => (format!("relay --publish {url} --lease 2s"), shop.url.clone()),
        };
        let aws = is_sqs.then(|| {
            [
                ("AWS_REGION", "us-east-1".to_owned()),
                ("AWS_ENDPOINT_URL", broker.variable("TEST_SQS_ENDPOINT")),
            ]
        });
        Process::spawn(outbox(&arguments).env("DATABASE_URL", database).envs(aws.into_iter().flatten()))
    };
    let mut processes = [0, 1, 2, 3, 4].map(start);
    let mut writers = Writers::start(&shop, topic, 2, false);
    eventually("the first have taken effect", async || shipping.count("effects").await > 0).await;

    let began = Instant::now();
    for step in (0..).take_while(|step| *step < 10 || began.elapsed() < seconds("CHAOS_SECONDS", 25)) {
        let pause = || sleep(SECOND + SECOND / 1000 * fastrand::u32(..2500));
        let consumer = step / 2 % 3;
        let relay = 3 + step / 5 % 2;
        sleep(SECOND).await;
        match step % 10 {
            0 | 2 | 8 => processes[consumer] = start(consumer),
            1 | 6 => {
                let frozen = [&processes[fastrand::usize(..3)], &processes[relay]];
                frozen.iter().for_each(|process| process.signal("STOP"));
                sleep(SECOND * if step % 10 == 1 { 3 } else { 7 }).await;
                frozen.iter().for_each(|process| process.signal("CONT"));
            }
            3 => processes[relay] = start(relay),
            4 if !is_sqs => (broker.signal("KILL"), broker.stop(), broker.start()).2,
            5 => (proxy.cut(), pause().await, proxy.restore()).2,
            7 => (proxy.stall(), pause().await, proxy.restore()).2,
            _ => (broker.signal("STOP"), pause().await, broker.signal("CONT")).2,
        }
    }
    writers.stop().await;

    let total = shop.count("orders").await;
    steadily(&format!("all {total} have taken effect"), async || {
        assert!(!processes.iter_mut().any(Process::has_ended), "a process has ended by itself");
        shipping.assert_nothing_charged("outbox_received").await;
        Some(shipping.count("effects").await).filter(|&done| done < total)
    })
    .await;
    shop.drained().await;
    eventually("the last copies are gone", async || shipping.count("outbox_received").await == 0).await;
    let causes = by_key(&shop, "SELECT k, n FROM orders ORDER BY n").await;
    let effects = by_key(&shipping, "SELECT k, n FROM effects ORDER BY place").await;
    for key in causes.keys().chain(effects.keys()) {
        assert_eq!(
            effects.get(key),
            causes.get(key),
            "{key} has an effect that is missing, repeated or out of order"
        );
    }
    assert!(total > 100, "only {total} committed");
    assert_reconciled(&shop, &shipping, topic, total).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn from_kafka_into_postgres() {
    let broker = PrivateServer::new("kafka");
    let address = broker.variable("TEST_KAFKA_BROKERS");
    let topic = KafkaTopic::new(&address).await;
    chaos(broker, &format!("kafka://{address}"), topic.name(), Kind::Postgres).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn from_nats_into_mysql() {
    let broker = PrivateServer::new("nats");
    let url = broker.variable("TEST_NATS_URL");
    let topic = NatsTopic::new(&url).await;
    chaos(broker, &url, topic.name(), Kind::MySql).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn from_rabbitmq_into_postgres() {
    let broker = PrivateServer::new("rabbitmq");
    let url = broker.variable("TEST_AMQP_URL");
    let queue = RabbitQueue::single(&url).await;
    chaos(broker, &url, queue.name(), Kind::Postgres).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn from_sqs_into_mariadb() {
    let broker = PrivateServer::new("sqs");
    let queue = SqsQueue::new(&broker.variable("TEST_SQS_ENDPOINT"), true).await;
    chaos(broker, "sqs://", queue.name(), Kind::MariaDb).await
}
