//! Three relay processes under steady writes and every kind of fault. The business table says what
//! committed, and a consumer of the topic says what arrived.
//!
//! `CHAOS_SECONDS` sets how long the faults last, and `CHAOS_OUTAGE_SECONDS` adds one Kafka outage.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use txoutbox::Message;

use crate::support::brokers::{KafkaTopic, Topic};
use crate::support::{
    Db, Kind, PrivateServer, Process, Proxy, SECOND, address_of, distinct, eventually, first_arrivals,
    outbox, with_address,
};

pub(crate) fn seconds(name: &str, default: u32) -> std::time::Duration {
    SECOND * std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// Each writer has keys of its own and numbers that rise, so a key's order is that of its numbers.
pub(crate) async fn write(db: &Db, topic: &str, writer: i64, cdc: bool, stop: &AtomicBool) {
    for first in (writer << 32..).step_by(5).take_while(|_| !stop.load(SeqCst)) {
        let rows: Vec<_> =
            (first..first + 5).map(|n| (n, format!("w{writer}-{}", fastrand::u8(..40)))).collect();
        let values: Vec<_> = rows.iter().map(|(n, key)| format!("({n}, '{key}')")).collect();
        let attempt = async {
            with_pool!(db, |outbox, pool| {
                let mut transaction = pool.begin().await?;
                let mut sql = format!("INSERT INTO orders VALUES {}", values.join(","));
                if cdc && writer % 2 == 0 {
                    sql += "; DELETE FROM outbox WHERE event_id IN (IDS)";
                }
                let ids = outbox
                    .enqueue_all(
                        &mut transaction,
                        rows.iter().map(|(n, key)| Message::new(topic, n.to_string()).key(key)),
                    )
                    .await?;
                let ids: Vec<_> = ids.iter().map(|id| format!("'{id}'")).collect();
                sqlx::raw_sql(sqlx::AssertSqlSafe(sql.replace("IDS", &ids.join(","))))
                    .execute(&mut *transaction)
                    .await?;
                sleep(SECOND / 1000 * fastrand::u32(..30)).await;
                if fastrand::u8(..10) == 0 {
                    transaction.rollback().await?
                } else {
                    transaction.commit().await?
                }
            });
            anyhow::Ok(())
        };
        // Whether it committed is for the database to say.
        if attempt.await.is_err() {
            sleep(SECOND / 4).await;
        }
        sleep(SECOND / 30).await;
    }
}

async fn chaos(kind: Kind, options: &str) {
    let (name, variable) =
        if kind == Kind::MySql { ("mysql", "TEST_MYSQL_URL") } else { ("postgres", "TEST_POSTGRES_URL") };
    let (server, kafka) = (PrivateServer::new(name), PrivateServer::new("kafka"));
    let (db, brokers) = (
        std::sync::Arc::new(Db::on_server(kind, &server.variable(variable)).await.migrated().await),
        kafka.variable("TEST_KAFKA_BROKERS"),
    );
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
    let stop = std::sync::Arc::new(AtomicBool::new(false));
    let writers = (0..4).map(|writer| {
        let (db, topic, cdc, stop) =
            (db.clone(), topic.name().to_owned(), options.contains("cdc"), stop.clone());
        tokio::spawn(async move { write(&db, &topic, writer, cdc, &stop).await })
    });
    let writers = join_all(writers);

    let (began, outage) = (Instant::now(), seconds("CHAOS_OUTAGE_SECONDS", 0));
    let watch = |relays: &[Process; 3]| {
        println!(
            "{:>5}s: MiB resident {:?}",
            began.elapsed().as_secs(),
            relays.each_ref().map(|relay| relay.memory("VmRSS"))
        )
    };
    for step in (0..).take_while(|step| *step < 8 || began.elapsed() < seconds("CHAOS_SECONDS", 40)) {
        // The first relay is never killed, so its memory shows any leak.
        let (victim, pause) =
            (fastrand::usize(1..3), || sleep(SECOND + SECOND / 1000 * fastrand::u32(..2500)));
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
    stop.store(true, SeqCst);
    timeout(120 * SECOND, writers).await.unwrap().into_iter().for_each(Result::unwrap);

    check(&db, &topic).await;
    let peak = relays[0].memory("VmHWM");
    println!("peak {peak} MiB");
    assert!(peak < 96, "a relay took {peak} MiB");
}

/// The outbox drains, and the topic has each committed event and no other, each key in order.
async fn check(db: &Db, topic: &KafkaTopic) {
    let mut committed = BTreeMap::<String, Vec<i64>>::new();
    for mut order in db.records("SELECT k, n FROM orders ORDER BY n").await {
        committed.entry(order.get("k").unwrap()).or_default().push(order.get("n").unwrap());
    }
    let (total, mut events) = (committed.values().map(Vec::len).sum::<usize>(), Vec::new());
    // The pace depends on the machine, so only a standstill fails.
    while distinct(&events) < total {
        let (before, backlog) = (distinct(&events), db.status().await.backlog);
        eventually(&format!("more than {before} of {total} have arrived, with {backlog:?}"), async || {
            events.extend(topic.read_to_end().await);
            distinct(&events) > before
        })
        .await;
    }
    db.drained().await;
    events.extend(topic.read_to_end().await);
    println!("{total} committed, {} delivered", events.len());

    let arrived = first_arrivals(&events);
    for key in committed.keys().chain(arrived.keys()) {
        assert_eq!(arrived.get(key), committed.get(key), "{key} has an event lost, invented or out of order");
    }
    assert_eq!(db.count("outbox WHERE attempts > 0").await, 0, "an outage was charged as an attempt");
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
