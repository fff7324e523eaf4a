//! Single failovers, staged so that they meet one trap each.

use std::sync::Arc;

use serde_json::{Value, json};
use txoutbox::consumer::{Feed, Subscription};
use txoutbox::memory::MemoryInbox;
use txoutbox::nats::{NatsPublisher, NatsSource, async_nats};
use txoutbox::publisher::FailureClass;
use txoutbox::rabbitmq::RabbitMqPublisher;
use txoutbox::store::{Change, Read, Shards};
use txoutbox::{Message, Publisher};

use super::brokers::{Broker, BrokerCluster};
use super::databases::DatabaseCluster;
use super::{Fault, alone};
use crate::database::cdc::{insert_and_delete, reading};
use crate::support::brokers::{KafkaTopic, RabbitQueue, Topic};
use crate::support::{
    Db, Endpoint, Kind, Process, SECOND, assert_complete_and_ordered, assert_reconciled,
    assert_reconciled_with, by_key, eventually, outbox, text, variable,
};

const CONFIRMED: &str =
    "SELECT (confirmed_flush_lsn - '0/0')::bigint FROM pg_replication_slots WHERE slot_type = 'logical'";

/// The asynchronous standby is left behind, and nothing waits for it.
async fn strand_the_third(cluster: &DatabaseCluster) {
    cluster.replicated(&[3]).await;
    cluster.set(1, "synchronized_standby_slots", "node2").await;
    cluster.detach(3).await;
}

/// The relay stays running, and comes back through the same address. It has sent 100 to 2,000, which the
/// database loses, and whose ids and log positions the later messages get.
async fn a_standby_that_is_behind_loses_only_its_own(source: &str) {
    let _alone = alone().await;
    let mut cluster = DatabaseCluster::new(Kind::Postgres).await;
    let endpoint = Endpoint::start().await;
    let db = cluster.db.clone();
    if source == "cdc" {
        db.run("create-slot").await.ok();
    }
    let _relay = db.spawn(&format!("relay --source {source} --lease 60s --publish {}", endpoint.url));
    db.fill("t", 0..100, 10).await;
    endpoint.receives(100).await;
    db.drained().await;
    strand_the_third(&cluster).await;
    db.fill("lost", 100..2000, 10).await;
    endpoint.receives(2000).await;
    db.drained().await;

    cluster.kill_primary();
    cluster.promote(3, None).await;
    let primary = cluster.node(3);
    primary.fill("t", 100..200, 10).await;
    let mut events = endpoint.receives(2100).await;
    events.retain(|event| event.topic() == "t");
    assert_complete_and_ordered(&events, 200, 10);
    primary.drained().await;
    assert_reconciled_with(&primary, "t", &events, 200).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn cdc_trusts_the_slot_of_a_standby_that_was_behind() {
    a_standby_that_is_behind_loses_only_its_own("cdc").await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn polling_sends_all_that_a_standby_commits_after_it_was_behind() {
    a_standby_that_is_behind_loses_only_its_own("poll").await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_floor_that_was_found_on_a_standby_hides_nothing_after_its_promotion() {
    let _alone = alone().await;
    let mut cluster = DatabaseCluster::new(Kind::Postgres).await;
    let standby = cluster.node(2);
    let read = Read::new(Shards::ALL, 10);
    cluster.db.fill("t", 0..1, 1).await;
    let first = cluster.db.store().fresh(&read).await.unwrap();
    cluster.db.store().settle(&[(first[0].reference, Change::Published)]).await.unwrap();
    cluster.replicated(&[2]).await;
    let store = standby.store();
    assert!(store.fresh(&read).await.unwrap().is_empty());

    cluster.db.fill("t", 1..2, 1).await;
    cluster.kill_primary();
    cluster.promote(2, None).await;
    standby.fill("t", 2..3, 1).await;
    let rows = store.fresh(&read).await.unwrap();
    assert_eq!(rows.iter().map(|row| text(row.event.as_ref().unwrap())).collect::<Vec<_>>(), ["1", "2"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn the_slot_stays_behind_a_parked_message_that_a_standby_lacks() {
    let _alone = alone().await;
    let cluster = DatabaseCluster::new(Kind::Postgres).await;
    let endpoint = Endpoint::start().await;
    let db = &cluster.db;
    endpoint.answer(|_| Endpoint::HANG);
    let relay = reading(db, &format!("--publish {} --publish-timeout 60s", endpoint.url)).await;
    cluster.replicated(&[2, 3]).await;
    let (seen, mut has_seen) = tokio::sync::mpsc::unbounded_channel();
    endpoint.answer(move |_| seen.send(()).map_or(500, |()| 500));
    // The lock keeps the relay from parking it until the standby has the message, and is cut off.
    let mut lock = db.pg().begin().await.unwrap();
    db.sql("CREATE FUNCTION wait() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NEW; END $$;
            CREATE TRIGGER wait BEFORE INSERT ON outbox FOR EACH ROW WHEN (NEW.version = 1) EXECUTE FUNCTION wait()").await;
    sqlx::query("SELECT pg_advisory_xact_lock(1)").execute(&mut *lock).await.unwrap();
    insert_and_delete(db, 0..1, 1).await;
    has_seen.recv().await;
    let past_the_message = db.int("SELECT (pg_current_wal_flush_lsn() - '0/0')::bigint").await;
    cluster.detach(3).await;
    lock.commit().await.unwrap();
    eventually("it is parked, and tried again", async || db.count("outbox WHERE attempts > 1").await == 1)
        .await;
    assert!(db.int(CONFIRMED).await < past_the_message);

    let parked = db.int("SELECT (pg_current_wal_flush_lsn() - '0/0')::bigint").await;
    cluster.follow(3, 1).await;
    eventually("the slot moves on", async || db.int(CONFIRMED).await >= parked).await;
    relay.stop().await.ok();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn cdc_that_waits_for_a_standby_that_is_gone_says_so() {
    let _alone = alone().await;
    let mut cluster = DatabaseCluster::new(Kind::Postgres).await;
    let endpoint = Endpoint::start().await;
    let db = cluster.db.clone();
    let relay = reading(&db, &format!("--publish {}", endpoint.url)).await;
    cluster.replicated(&[2]).await;
    cluster.kill_primary();
    cluster.promote(2, None).await;
    // As a standby inherits it from its primary.
    cluster.set(2, "synchronized_standby_slots", "node2,node3").await;
    let words = "no standby is connected to (node2, node3)";
    relay.logs(words).await;
    let report = db.run("doctor").await.stdout;
    assert!(report.lines().any(|line| line.starts_with("problem") && line.contains(words)), "{report}");
    cluster.node(2).fill("t", 0..1, 1).await;
    cluster.set(2, "synchronized_standby_slots", "").await;
    let events = endpoint.receives(1).await;
    cluster.node(2).drained().await;
    assert_reconciled_with(&cluster.node(2), "t", &events, 1).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_nats_client_that_meets_a_frozen_node_first_goes_on_to_another() {
    let _alone = alone().await;
    let mut cluster = BrokerCluster::new(Broker::Nats).await;
    cluster.strike(super::Fault::Freeze).await;
    // Each starts with a node of its own choice.
    let ping = async |_| txoutbox::nats::NatsPublisher::connect(&cluster.url()).await.unwrap().ping().await;
    for answer in futures::future::join_all((0..20).map(ping)).await {
        answer.unwrap().unwrap();
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_url_with_several_hosts_finds_the_primary_or_says_why_not() {
    let _alone = alone().await;
    let cluster = DatabaseCluster::new(Kind::Postgres).await;
    let run = async |command: &str, url: &str| cluster.db.run(&format!("{command} --database {url}")).await;
    cluster.servers.on_node(3, "signal", &["STOP"]);
    for source in ["poll", "cdc"] {
        cluster.db.fill("t", 0..1, 1).await;
        assert_eq!(
            run(&format!("relay --source {source} --publish stdout: --until-empty"), &cluster.url())
                .await
                .ok()
                .lines()
                .count(),
            1
        );
        cluster.servers.on_node(3, "signal", &["CONT"]);
    }
    let report = run("doctor", &cluster.url()).await.stdout;
    assert!(
        report.contains("a failover slot that waits") && report.contains("wait for the disk"),
        "{report}"
    );
    cluster.set(1, "synchronized_standby_slots", "node3").await;
    assert!(run("doctor", &cluster.url()).await.stdout.contains("add its slot node2"));
    let report = run("doctor", &cluster.node(2).url).await.stdout;
    assert!(
        report.lines().any(|line| line.split_whitespace().take(2).eq(["problem", "primary"])),
        "{report}"
    );
    cluster.set(1, "synchronized_standby_slots", "").await;
    cluster.set(1, "synchronous_standby_names", "").await;
    let report = run("doctor", &cluster.url()).await.stdout;
    assert!(
        report.contains("in synchronized_standby_slots") && report.contains("set synchronous_standby_names"),
        "{report}"
    );

    run("status", &cluster.url().replace("read-write", "standby")).await.fails(2, "needs the primary");
    run("status", &cluster.url().replace("secret", "wrong")).await.fails(1, "password authentication failed");
    cluster.kill_primary();
    run("status", &cluster.url()).await.fails(1, "is a standby");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_consumer_whose_database_loses_commits_reads_them_again_in_order() {
    let _alone = alone().await;
    let mut cluster = DatabaseCluster::new(Kind::Postgres).await;
    let shop = Db::new(Kind::Postgres).await;
    let brokers = variable("TEST_KAFKA_BROKERS");
    let topic = KafkaTopic::new(&brokers).await;
    let url = format!("kafka://{brokers}");
    cluster.db.sql("CREATE TABLE effects (place SERIAL PRIMARY KEY, n bigint, k varchar(20))").await;
    let _consumer = Process::spawn(
        outbox(&format!("test-service {url} {}", topic.name())).env("DATABASE_URL", cluster.url()),
    );
    let _relay = shop.spawn(&format!("relay --publish {url}"));
    let reaches = async |db: &Db, count| {
        eventually("they have taken effect", async || {
            db.count("effects").await >= count && db.count("outbox_received").await == 0
        })
        .await;
        by_key(db, "SELECT k, n FROM effects ORDER BY place").await.remove("k0").unwrap()
    };
    shop.fill(topic.name(), 0..10, 1).await;
    reaches(&cluster.db, 10).await;
    strand_the_third(&cluster).await;
    shop.fill(topic.name(), 10..20, 1).await;
    reaches(&cluster.db, 20).await;

    cluster.kill_primary();
    cluster.promote(3, None).await;
    shop.fill(topic.name(), 20..30, 1).await;
    assert_eq!(reaches(&cluster.node(3), 30).await, Vec::from_iter(0..30));
    shop.drained().await;
    assert_reconciled(&shop, &cluster.node(3), topic.name(), 30).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_rabbitmq_queue_whose_node_is_down_is_an_outage() {
    let _alone = alone().await;
    let cluster = BrokerCluster::new(Broker::RabbitMq).await;
    let queue = RabbitQueue::new(&cluster.addresses(&[3])).await;
    let publisher = RabbitMqPublisher::connect(&cluster.addresses(&[1])).unwrap();
    let send = async || publisher.publish(&Message::new(queue.name(), "x").into_row().unwrap().event).await;
    send().await.unwrap();
    for end in [&["stop"][..], &["signal", "KILL"]] {
        cluster.servers.on_node(3, end[0], &end[1..]);
        assert_eq!(send().await.map_err(|error| error.class()), Err(FailureClass::Unavailable));
        cluster.servers.on_node(3, "stop", &[]);
        cluster.servers.on_node(3, "start", &[]);
        eventually("the queue is back", async || {
            send()
                .await
                .inspect_err(|error| assert_eq!(error.class(), FailureClass::Unavailable, "{error}"))
                .is_ok()
        })
        .await;
    }
}

/// At first such a node is silent. Later it answers, with errors.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_nats_node_that_knows_it_is_cut_off_is_left() {
    let _alone = alone().await;
    let mut cluster = BrokerCluster::new(Broker::Nats).await;
    let leader = cluster.addresses(&[cluster.whole().await]);
    let source = NatsSource::connect(&leader).await.unwrap().subject(&cluster.topic);
    let publisher = NatsPublisher::connect(&leader).await.unwrap();
    let mut context = async_nats::jetstream::new(async_nats::connect(&leader).await.unwrap());
    context.set_timeout(SECOND);
    let received = MemoryInbox::<()>::new().received("shipping");
    let mut feed = Feed::new(source, Subscription::new(Arc::new(received), 10 * SECOND));
    let event = Message::new(&cluster.topic, "x").into_row().unwrap().event;
    eventually("both have connected", async || {
        feed.receive().await.is_ok() && publisher.ping().await.unwrap().is_ok()
    })
    .await;
    feed.close().await;

    cluster.strike(Fault::CutOff).await;
    eventually("the node answers with an error", async || {
        let answer: Result<Value, _> = context.request("STREAM.NAMES", &json!({})).await;
        answer.is_ok_and(|answer| answer["error"]["code"] == 503)
    })
    .await;
    eventually("another node takes the event", async || publisher.publish(&event).await.is_ok()).await;
    eventually("another node delivers", async || {
        feed.receive().await.is_ok_and(|batch| !batch.arrivals().is_empty())
    })
    .await;
}
