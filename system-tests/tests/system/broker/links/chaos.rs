//! Writers, two relays and three consumer processes, on a broker that keeps no order, while the processes are killed.
//! Afterwards the consumer's table of effects equals the writers' table of causes, and it has given up on no event.
//!
//! `CHAOS_SECONDS` sets how long the faults last.

use std::collections::HashSet;
use std::sync::Arc;

use tokio::time::{Instant, sleep};
use txoutbox::kafka::rdkafka::ClientConfig;
use txoutbox::kafka::rdkafka::admin::{AdminClient, AdminOptions, NewPartitions};
use txoutbox::kafka::rdkafka::client::DefaultClientContext;

use crate::support::brokers::{KafkaTopic, SqsQueue, Topic};
use crate::support::{
    Db, Kind, Process, SECOND, Writers, by_key, eventually, outbox, seconds, steadily, variable,
};

/// `shuffle` runs for as long as the faults do.
async fn chaos(url: &str, topics: &[&str], kind: Kind, shuffle: impl Future<Output = ()>) {
    let shop = Arc::new(Db::new(Kind::Postgres).await);
    let shipping = Db::new(kind).await;
    shop.sql("CREATE TABLE orders (n bigint PRIMARY KEY, k varchar(20))").await;
    shipping.sql("CREATE TABLE effects (place SERIAL PRIMARY KEY, n bigint, k varchar(20))").await;
    let start = |position: usize| {
        let (arguments, database) = match position {
            0..3 => (format!("test-service {url} {}", topics.join(",")), &shipping.url),
            _ => (format!("relay --publish {url} --lease 2s"), &shop.url),
        };
        let aws =
            [("AWS_REGION", "us-east-1".to_owned()), ("AWS_ENDPOINT_URL", variable("TEST_SQS_ENDPOINT"))];
        Process::spawn(outbox(&arguments).env("DATABASE_URL", database).envs(aws))
    };
    let mut processes = [0, 1, 2, 3, 4].map(start);
    let mut writers = Writers::across(&shop, topics, 2, false);
    eventually("the first have taken effect", async || shipping.count("effects").await > 0).await;

    let began = Instant::now();
    let kill = async {
        let order = [0, 3, 1, 4, 2].into_iter().cycle();
        for position in order.take_while(|_| began.elapsed() < seconds("CHAOS_SECONDS", 15)) {
            sleep(SECOND + SECOND / 1000 * fastrand::u32(..1000)).await;
            assert_no_gap(&std::mem::replace(&mut processes[position], start(position)));
        }
    };
    tokio::select! {
        () = kill => {}
        () = shuffle => unreachable!(),
    }
    writers.stop().await;

    let total = shop.count("orders").await;
    steadily(&format!("all {total} have taken effect"), async || {
        assert!(!processes.iter_mut().any(Process::has_ended), "a process has ended by itself");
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
    processes.iter().for_each(assert_no_gap);
    assert_eq!(shipping.count("outbox_gaps").await, 0);
}

/// A false gap closes when its event comes, so only the log keeps it.
fn assert_no_gap(process: &Process) {
    assert!(!process.log().contains("a gap"), "{}", process.log());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn over_three_kafka_topics_that_gain_partitions() {
    let brokers = variable("TEST_KAFKA_BROKERS");
    let topics =
        [KafkaTopic::new(&brokers).await, KafkaTopic::new(&brokers).await, KafkaTopic::new(&brokers).await];
    let names = topics.each_ref().map(Topic::name);
    let admin: AdminClient<DefaultClientContext> =
        ClientConfig::new().set("bootstrap.servers", &brokers).create().unwrap();
    let add_partitions = async {
        for (step, topic) in names.iter().cycle().enumerate() {
            sleep(2 * SECOND).await;
            let more = NewPartitions::new(topic, KafkaTopic::PARTITIONS as usize + 1 + step / names.len());
            admin.create_partitions([&more], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
        }
    };
    chaos(&format!("kafka://{brokers}"), &names, Kind::Postgres, add_partitions).await;
}

/// ElasticMQ hardly shuffles by itself. So the test receives messages too, which hides each from the consumer for a second.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn over_a_standard_sqs_queue() {
    let queue = SqsQueue::new(&variable("TEST_SQS_ENDPOINT"), false).await;
    let mut hidden = HashSet::new();
    let hide = async {
        loop {
            let receive = queue.client.receive_message().queue_url(&queue.url).wait_time_seconds(1);
            for message in receive.visibility_timeout(1).send().await.unwrap().messages.unwrap_or_default() {
                // One that was hidden again and again would outlast the grace period.
                if !hidden.insert(message.message_id) {
                    let show = queue.client.change_message_visibility().queue_url(&queue.url);
                    drop(show.set_receipt_handle(message.receipt_handle).visibility_timeout(0).send().await);
                }
            }
            sleep(SECOND / 20).await;
        }
    };
    chaos("sqs://", &[queue.name()], Kind::MySql, hide).await;
    assert!(hidden.len() > 10, "only {} were hidden", hidden.len());
}
