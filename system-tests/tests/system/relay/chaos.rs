//! Three relay processes under steady writes and every kind of fault. The business table says what
//! committed, and a consumer of the topic says what arrived.
//!
//! `CHAOS_SECONDS` sets how long the faults last, and `CHAOS_OUTAGE_SECONDS` adds one Kafka outage.

use tokio::time::{Instant, sleep};

use crate::support::brokers::{KafkaTopic, Topic};
use crate::support::{
    Db, Kind, PrivateServer, Process, Proxy, SECOND, Writers, address_of, assert_reconciled_with, by_key,
    distinct, eventually, first_arrivals, outbox, seconds, steadily, with_address,
};

async fn chaos(kind: Kind, options: &str) {
    let (name, variable) =
        if kind == Kind::MySql { ("mysql", "TEST_MYSQL_URL") } else { ("postgres", "TEST_POSTGRES_URL") };
    let server = PrivateServer::new(name);
    let kafka = PrivateServer::new("kafka");
    let db = std::sync::Arc::new(Db::on_server(kind, &server.variable(variable)).await.migrated().await);
    let brokers = kafka.variable("TEST_KAFKA_BROKERS");
    let topic = KafkaTopic::new(&brokers).await;
    db.sql("CREATE TABLE orders (n bigint PRIMARY KEY, k varchar(20))").await;
    let relay = format!("relay --publish kafka://{brokers} {options} --lease 2s --max-attempts 1");
    db.run(&format!("{relay} --until-empty")).await.ok();

    let proxy = Proxy::start(&address_of(&db.url)).await.unwrap();
    let start = |position: usize| {
        let url = if position == 0 { db.url.clone() } else { with_address(&db.url, proxy.address()) };
        Process::spawn(outbox(&relay).env("DATABASE_URL", url))
    };
    let mut relays = [0, 1, 2].map(start);
    let mut writers = Writers::start(&db, topic.name(), 4, options.contains("cdc"));

    let began = Instant::now();
    let outage = seconds("CHAOS_OUTAGE_SECONDS", 0);
    let watch = |relays: &[Process; 3]| {
        println!(
            "{:>5}s: MiB resident {:?}",
            began.elapsed().as_secs(),
            relays.each_ref().map(|relay| relay.memory("VmRSS"))
        )
    };
    for step in (0..).take_while(|step| *step < 8 || began.elapsed() < seconds("CHAOS_SECONDS", 40)) {
        // The first relay is never killed, so its memory shows any leak.
        let victim = fastrand::usize(1..3);
        let pause = || sleep(SECOND + SECOND / 1000 * fastrand::u32(..2500));
        sleep(SECOND).await;
        match step % 8 {
            0 | 4 => relays[victim] = start(victim),
            1 => {
                let frozen = &relays[fastrand::usize(..3)];
                frozen.signal("STOP");
                sleep(3 * SECOND).await;
                frozen.signal("CONT");
            }
            2 => (server.stop(), server.start()).1,
            3 => (proxy.stall(), pause().await, proxy.restore()).2,
            5 => (kafka.stop(), kafka.start()).1,
            6 => (proxy.cut(), pause().await, proxy.restore()).2,
            _ => (kafka.signal("STOP"), pause().await, kafka.signal("CONT")).2,
        }
        if step == 7 && !outage.is_zero() {
            kafka.stop();
            for _ in 0..20 {
                sleep(outage / 20).await;
                watch(&relays);
            }
            kafka.start();
        }
        watch(&relays);
    }
    eventually("enough has committed", async || db.count("orders").await > 1000).await;
    writers.stop().await;

    check(&db, &topic, options.contains("cdc")).await;
    let peak = relays[0].memory("VmHWM");
    println!("peak {peak} MiB");
    assert!(peak < 96, "a relay took {peak} MiB");
}

/// The outbox drains, and the topic has each committed event and no other, each key in order.
async fn check(db: &Db, topic: &KafkaTopic, cdc: bool) {
    let committed = by_key(db, "SELECT k, n FROM orders ORDER BY n").await;
    let total = committed.values().map(Vec::len).sum::<usize>();
    let mut events = Vec::new();
    steadily(&format!("all {total} have arrived"), async || {
        events.extend(topic.read_to_end().await);
        (distinct(&events) < total).then(|| distinct(&events) as i64)
    })
    .await;
    db.drained().await;
    events.extend(topic.read_to_end().await);
    println!("{total} committed, {} delivered", events.len());

    let arrived = first_arrivals(&events);
    for key in committed.keys().chain(arrived.keys()) {
        assert_eq!(arrived.get(key), committed.get(key), "{key} has an event lost, invented or out of order");
    }
    db.assert_nothing_charged("outbox").await;
    // Under CDC, most of the writers' events are only in the log.
    let rows = if cdc { db.count("outbox").await } else { total as i64 };
    assert_reconciled_with(db, topic.name(), &events, rows).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn on_postgres() {
    chaos(Kind::Postgres, "").await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn on_mysql() {
    chaos(Kind::MySql, "").await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn with_cdc() {
    chaos(Kind::Postgres, "--source cdc").await
}
// In so small a window, any key with two messages waiting is hot.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn with_hot_key_transactions() {
    chaos(Kind::Postgres, "--hot-key-transactions --window 64").await
}
