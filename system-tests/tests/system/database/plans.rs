//! No statement of the relay scans a large table. The measure is what the database counts, and not time.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use sqlx::pool::PoolOptions;
use txoutbox::admin::{Filter, Repair};
use txoutbox::reconcile::Reconciliation;
use txoutbox::store::{Change, Key, Lease, Read, Scope, Shards};
use txoutbox::{Event, Message, Store};

use crate::support::{Db, Pools, SECOND};

/// The table has at least ten times as many rows of each kind.
const MOST_ROWS: i64 = 1000;

/// A store with one connection, and how many rows that has looked at.
struct Meter {
    store: Box<dyn Store>,
    pools: Pools,
    steps: Arc<AtomicI64>,
}

impl Meter {
    async fn new(db: &Db, consumer: Option<&str>) -> Self {
        let mut pools = db.pools.clone();
        match &mut pools {
            Pools::Postgres(_, pool) => {
                *pool = PoolOptions::new().max_connections(1).connect_lazy(&db.url).unwrap()
            }
            Pools::MySql(_, pool) => {
                *pool = PoolOptions::new().max_connections(1).connect_lazy(&db.url).unwrap()
            }
            Pools::Sqlite(_, pool) => {
                *pool = PoolOptions::new().max_connections(1).connect_lazy(&db.url).unwrap()
            }
        }
        let steps = Arc::new(AtomicI64::new(0));
        if let Pools::Sqlite(_, pool) = &pools {
            // The plainest scan takes three instructions for a row.
            let mut connection = pool.acquire().await.unwrap();
            let steps = steps.clone();
            connection
                .lock_handle()
                .await
                .unwrap()
                .set_progress_handler(12, move || steps.fetch_add(1, Relaxed) >= 0);
        }
        let own = Db {
            pools: pools.clone(),
            url: String::new(),
            kind: db.kind,
            folder: tempfile::tempdir().unwrap(),
        };
        let store = consumer.map_or_else(|| own.store(), |name| Box::new(own.received(name).store()));
        Self { store, pools, steps }
    }

    async fn rows(&self) -> i64 {
        match &self.pools {
            Pools::Postgres(_, pool) => {
                sqlx::raw_sql("SELECT pg_stat_force_next_flush()").execute(pool).await.unwrap();
                let sql = "SELECT sum(seq_tup_read + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes i WHERE i.relid = t.relid))::bigint
                           FROM pg_stat_user_tables t WHERE relname IN ('outbox', 'outbox_received', 'outbox_inbox', 'outbox_skips', 'outbox_discards')
                                                    OR relname LIKE 'outbox_archive_%'";
                sqlx::query_scalar(sql).fetch_one(pool).await.unwrap()
            }
            Pools::MySql(_, pool) => {
                let counters: Vec<(String, String)> =
                    sqlx::query_as("SHOW SESSION STATUS LIKE 'Handler_read%'").fetch_all(pool).await.unwrap();
                counters.iter().map(|(_, count)| count.parse::<i64>().unwrap()).sum()
            }
            Pools::Sqlite(..) => self.steps.load(Relaxed),
        }
    }

    async fn cost<T>(&self, work: impl Future<Output = txoutbox::Result<T>>) -> (T, i64) {
        let before = self.rows().await;
        (work.await.unwrap(), self.rows().await - before)
    }

    async fn cheaply<T>(&self, what: &str, work: impl Future<Output = txoutbox::Result<T>>) -> T {
        let (result, rows) = self.cost(work).await;
        assert!(rows < MOST_ROWS, "{what} looked at {rows} rows");
        result
    }
}

/// How many rows PostgreSQL's planner takes a table to have.
#[derive(Clone, Copy)]
enum Estimate {
    True,
    /// As after a look at a queue that keeps up. Every index then costs the same.
    Empty,
}

async fn vacuum(db: &Db, table: &str, estimate: Estimate) {
    let Pools::Postgres(..) = db.pools else { return };
    db.sql(&format!("ALTER TABLE {table} SET (autovacuum_enabled = off)")).await;
    db.sql(&format!("VACUUM {table}")).await;
    if let Estimate::Empty = estimate {
        db.sql(&format!(
            "DELETE FROM pg_statistic WHERE starelid = '{table}'::regclass;
             UPDATE pg_class SET reltuples = 0, relallvisible = 0
             WHERE oid = '{table}'::regclass OR oid IN (SELECT indexrelid FROM pg_index WHERE indrelid = '{table}'::regclass)"
        ))
        .await;
    }
}

async fn the_relay_reads_only_what_it_needs(db: Db) {
    meter_a_relay(db, Estimate::True).await
}

async fn the_relay_does_not_scan_a_table_that_passes_for_empty(db: Db) {
    meter_a_relay(db, Estimate::Empty).await
}

async fn a_consumer_reads_only_what_it_needs(db: Db) {
    meter_a_consumer(db, Estimate::True).await
}

async fn a_consumer_does_not_scan_a_table_that_passes_for_empty(db: Db) {
    meter_a_consumer(db, Estimate::Empty).await
}

async fn meter_a_relay(db: Db, estimate: Estimate) {
    let db = db.migrated().await;
    let numbers = Db::numbers(0..10_000);
    let later = "'2090-01-01 00:00:00'";
    db.fill("published", 0..10_000, 100).await;
    db.sql(&format!(
        "INSERT INTO outbox (topic, message_key, headers) VALUES ('t', 'held0', '1'), ('t', 'held1', '1');
         INSERT INTO outbox (topic, message_key) SELECT 't', concat('held', n % 2) FROM {numbers};
         INSERT INTO outbox (topic, headers) SELECT concat('dead', n), '1' FROM {numbers};
         INSERT INTO outbox (topic, deliver_at) SELECT concat('scheduled', n), {later} FROM {numbers}"
    ))
    .await;
    let relay = db.spawn("relay --publish stdout:");
    crate::support::eventually("all are settled", async || {
        db.count("outbox WHERE state = 0 AND published_at IS NULL").await == 0
    })
    .await;
    relay.stop().await.ok();
    vacuum(&db, "outbox", estimate).await;

    let meter = Meter::new(&db, None).await;
    let read = Read::new(Shards::ALL, 1000);
    let store = &meter.store;
    assert!(meter.cost(store.admin().unwrap().status()).await.1 > MOST_ROWS, "the meter sees a scan");
    store.lease(Some(&Lease::new("warm-up", Shards::NONE, SECOND))).await.unwrap();
    meter.cheaply("a lease", store.lease(Some(&Lease::new("a", Shards::ALL, SECOND)))).await;
    assert!(meter.cheaply("an idle poll", store.fresh(&read)).await.is_empty());
    assert!(meter.cheaply("an idle look at parked rows", store.due(&read)).await.is_empty());
    assert!(meter.cheaply("asking whether it is drained", store.is_drained()).await);
    meter.cheaply("a sweep", store.unblock(&Scope::Shards(Shards::ALL))).await;
    meter.cheaply("cleanup", store.admin().unwrap().cleanup(3600 * SECOND, &|_| ())).await;

    db.enqueue(["a", "b", "b", "c", "held0"].map(|key| Message::new("t", "").key(key))).await;
    db.enqueue([Message::new("t", "no key")]).await;
    let rows = meter.cheaply("a poll", store.fresh(&read)).await;
    let changes = [
        Change::Published,
        Change::Retry { after: std::time::Duration::ZERO, counted: true, error: String::new() },
        Change::Park { due: false },
        Change::Dead { hold: true, error: String::new() },
        Change::Park { due: false },
    ];
    meter
        .cheaply("a settle", store.settle(&Vec::from_iter(rows.iter().map(|row| row.reference).zip(changes))))
        .await;
    let due = meter.cheaply("a read of parked rows", store.due(&read)).await;
    assert_eq!(due.len(), 2);
    let mut narrow = Read::new((0..63).collect(), 1000);
    narrow.skip = vec![rows[0].reference.id];
    meter.cheaply("a poll of some shards", store.fresh(&narrow)).await;
    let shelved = Change::Retry { after: SECOND / 1000, counted: false, error: String::new() };
    store.settle(&[(due[0].reference, shelved)]).await.unwrap();
    narrow.shards = Shards::ALL;
    crate::support::eventually("the retry is due", async || {
        !meter.cheaply("a look at the shelf", store.due(&narrow)).await.is_empty()
    })
    .await;
    meter.cheaply("unblocking", store.unblock(&Scope::Keys(vec![Key::new("b"), Key::new("held0")]))).await;
}

async fn meter_a_consumer(db: Db, estimate: Estimate) {
    let db = db.migrated().await;
    let read = Read::new(Shards::ALL, 1000);
    let events = |kind: &'static str, count: usize| {
        (0..count).map(move |n| match Event::new(format!("{kind}{n}"), "t") {
            event if kind == "dead" => event,
            event => event.with_key(format!("{kind}{}", n % 2)),
        })
    };
    db.receive("other", events("fresh", 10_000)).await;
    db.receive("c", events("held", 10_000).chain(events("dead", 10_000))).await;
    let store = db.received("c").store();
    let dead = Change::Dead { hold: true, error: "no".into() };
    let rows = store.fresh(&Read::new(Shards::ALL, 20_000)).await.unwrap();
    let change =
        |place| if (2..10_000).contains(&place) { Change::Park { due: false } } else { dead.clone() };
    store
        .settle(&Vec::from_iter(rows.iter().enumerate().map(|(place, row)| (row.reference, change(place)))))
        .await
        .unwrap();
    vacuum(&db, "outbox_received", estimate).await;

    let meter = Meter::new(&db, Some("c")).await;
    let store = &meter.store;
    assert!(meter.cost(store.admin().unwrap().status()).await.1 > MOST_ROWS, "the meter sees a scan");
    assert!(meter.cheaply("an idle poll", store.fresh(&read)).await.is_empty());
    assert!(meter.cheaply("an idle look at parked rows", store.due(&read)).await.is_empty());
    assert!(meter.cheaply("asking whether it is drained", store.is_drained()).await);
    meter.cheaply("a sweep", store.unblock(&Scope::Shards(Shards::ALL))).await;
    db.sql(
        "INSERT INTO outbox_inbox (consumer, event_id, applied_at)
         VALUES ('c', 'handled', '2020-01-01 00:00:00'), ('c', 'held5', '2020-01-01 00:00:00')",
    )
    .await;
    let cleanup = store.admin().unwrap().cleanup_inbox(3600 * SECOND, &|_| ());
    assert_eq!(meter.cheaply("cleanup", cleanup).await, 1, "the marker of a row that is still there stays");
    db.receive("c", events("new", 4)).await;
    let rows = meter.cheaply("a poll", store.fresh(&read)).await;
    let retry = Change::Retry { after: SECOND / 1000, counted: true, error: String::new() };
    let changes = [Change::Published, retry, Change::Published, Change::Park { due: false }];
    meter
        .cheaply("a settle", store.settle(&Vec::from_iter(rows.iter().map(|row| row.reference).zip(changes))))
        .await;
    crate::support::eventually("the retry is due", async || {
        meter.cheaply("a read of parked rows", store.due(&read)).await.len() == 2
    })
    .await;
    meter.cheaply("unblocking", store.unblock(&Scope::Keys(vec![Key::new("new1"), Key::new("held0")]))).await;
    let failing = Filter::events_named(["new1"]);
    let listed = meter.cheaply("a list", store.admin().unwrap().list(&failing, None, 10)).await;
    assert_eq!(listed[0].held, 1);
}

async fn retrying_costs_the_same_for_each_row(db: Db) {
    let db = db.migrated().await;
    let mut costs = Vec::new();
    let meter = Meter::new(&db, None).await;
    for rows in [3000, 30_000] {
        let key = db.pick(["n::text", "n", "CAST(CAST(n AS TEXT) AS BLOB)"]);
        let numbers = Db::numbers(0..rows);
        db.sql(db.pick(["TRUNCATE outbox", "TRUNCATE outbox", "DELETE FROM outbox"])).await;
        db.sql(&format!(
            "INSERT INTO outbox (topic, message_key, held_key, state, last_error) SELECT 't', concat(n, ''), {key}, 2, 'no' FROM {numbers}"
        ))
        .await;
        let (retried, cost) =
            meter.cost(meter.store.admin().unwrap().repair(Repair::Retry, &Filter::default(), &|_| ())).await;
        assert_eq!(retried as i64, rows);
        costs.push(cost / rows);
    }
    assert!(costs[1] * 2 <= costs[0] * 3, "{costs:?}");
}

async fn expiring_markers_costs_the_same_for_each_while_another_consumer_keeps_its_own(db: Db) {
    let db = db.migrated().await;
    let mut costs = Vec::new();
    let meter = Meter::new(&db, Some("c")).await;
    let time = db.pick([
        "timestamptz '2020-01-01' + n * interval '1 second'",
        "TIMESTAMP '2020-01-01 00:00:00' + INTERVAL n SECOND",
        "strftime('%Y-%m-%d %H:%M:%f', 1577836800 + n, 'unixepoch')",
    ]);
    for markers in [4000, 40_000] {
        let numbers = Db::numbers(0..markers);
        db.sql(db.pick(["TRUNCATE outbox_inbox", "TRUNCATE outbox_inbox", "DELETE FROM outbox_inbox"])).await;
        db.sql(&format!(
            "INSERT INTO outbox_inbox (consumer, event_id, applied_at)
             SELECT CASE WHEN n % 2 = 0 THEN 'c' ELSE 'keeps' END, concat(n, ''), {time} FROM {numbers}"
        ))
        .await;
        let (deleted, cost) =
            meter.cost(meter.store.admin().unwrap().cleanup_inbox(3600 * SECOND, &|_| ())).await;
        assert_eq!([deleted as i64, db.count("outbox_inbox").await], [markers / 2; 2]);
        costs.push(cost * 10 / markers);
    }
    assert!(costs[1] * 2 <= costs[0] * 3, "{costs:?}");
}

async fn reconciling_reads_only_its_period(db: Db) {
    meter_a_reconciliation(db, Estimate::True).await
}

async fn reconciling_does_not_scan_tables_that_pass_for_empty(db: Db) {
    meter_a_reconciliation(db, Estimate::Empty).await
}

async fn meter_a_reconciliation(db: Db, estimate: Estimate) {
    let db = db.migrated().await;
    db.fill("t", 0..10_000, 100).await;
    db.sql("UPDATE outbox SET published_at = '2001-01-01 00:00:00'").await;
    db.fill("t", 0..20, 100).await;
    db.sql("UPDATE outbox SET published_at = '2002-01-01 00:00:00' WHERE published_at IS NULL").await;
    let id = db.pick(["event_id::text", "event_id", "event_id"]);
    db.sql(&format!(
        "INSERT INTO outbox_inbox (consumer, event_id) SELECT 'c', {id} FROM outbox WHERE id % 2 = 0;
         INSERT INTO outbox_skips (consumer, event_id, skipped_at) SELECT 'c', {id}, created_at FROM outbox WHERE id % 2 = 1;
         INSERT INTO outbox_discards (consumer, event_id, discarded_at) SELECT consumer, event_id, applied_at FROM outbox_inbox"
    ))
    .await;
    db.receive("c", (0..5000).map(|n| Event::new(n.to_string(), "t"))).await;
    for table in ["outbox", "outbox_inbox", "outbox_skips", "outbox_discards", "outbox_received"] {
        vacuum(&db, table, estimate).await;
    }

    let meter = Meter::new(&db, None).await;
    let summer_of_2001 = std::time::UNIX_EPOCH + 995_000_000 * SECOND;
    with_pool!(meter, |outbox, pool| {
        let (store, received) = (outbox.store(pool.clone()), outbox.received(pool.clone(), "c"));
        let all = || Reconciliation::new(&store, &received).topic("t");
        let (summary, cost) = meter.cost(all().run(|_| Ok(()), &|_| ())).await;
        assert_eq!([summary.discarded, summary.skipped], [5010; 2]);
        assert!((10_020..20 * 10_020).contains(&cost), "all looked at {cost} rows");
        let summary = meter.cheaply("a period", all().since(summer_of_2001).run(|_| Ok(()), &|_| ())).await;
        assert_eq!(summary.checked(), 20);
    });
}

on!([postgres, mysql, mariadb, sqlite]: reconciling_reads_only_its_period);
on!([postgres]: reconciling_does_not_scan_tables_that_pass_for_empty);
on!([postgres, mysql, mariadb, sqlite]: expiring_markers_costs_the_same_for_each_while_another_consumer_keeps_its_own);
on!([postgres, mysql, mariadb, sqlite]: the_relay_reads_only_what_it_needs, a_consumer_reads_only_what_it_needs, retrying_costs_the_same_for_each_row);
on!([postgres]: the_relay_does_not_scan_a_table_that_passes_for_empty, a_consumer_does_not_scan_a_table_that_passes_for_empty);
