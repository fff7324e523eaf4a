//! A schema or a database for each tenant.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tokio::task::JoinHandle;
use tokio::time::sleep;
use txoutbox::store::Prospect;
use txoutbox::{Event, Message, Store};
use txoutbox_sql::{Fleet, Outbox};

use super::{change_password, rewrite, with_password};
use crate::support::{
    Db, Endpoint, Kind, Process, SECOND, assert_complete_and_ordered, distinct, eventually, outbox, steadily,
};

const KEYS: i64 = 7;

/// MySQL's schemas belong to the whole server, so each name starts with the test's own.
struct Tenants(Db);

impl Tenants {
    fn pattern(&self) -> String {
        format!("{}_*.outbox", self.0.name())
    }

    fn name(&self, tenant: &str) -> String {
        format!("{}_{tenant}.outbox", self.0.name())
    }

    fn schema(&self, tenant: &str) -> String {
        format!("{0}{1}_{tenant}{0}", self.0.pick(['"', '`', '"']), self.0.name())
    }

    async fn add(&self, tenants: &[&str]) {
        for tenant in tenants {
            self.0.sql(&format!("CREATE SCHEMA {}", self.schema(tenant))).await;
        }
        self.0.run(&format!("migrate --table {}", self.pattern())).await.ok();
    }

    async fn remove(&self, tenant: &str) {
        let drop = format!("DROP SCHEMA {} {}", self.schema(tenant), self.0.pick(["CASCADE", "", ""]));
        // It takes its locks in another order than a relay does, and can lose that deadlock.
        eventually("the schema is dropped", async || self.0.try_sql(&drop).await.is_ok()).await;
    }

    async fn write(&self, tenant: &str, numbers: std::ops::Range<i64>) {
        let rows = numbers.map(|n| format!("('t', 'k{}', '{n}')", n % KEYS)).collect::<Vec<_>>().join(",");
        self.0
            .sql(&format!(
                "INSERT INTO {}.outbox (topic, message_key, payload) VALUES {rows}",
                self.schema(tenant)
            ))
            .await;
    }

    async fn run(&self, command: &str) -> crate::support::Output {
        self.0.run(&format!("{command} --table {}", self.pattern())).await
    }

    fn relay(&self, endpoint: &Endpoint) -> Process {
        let pattern = self.pattern();
        let url = &endpoint.url;
        self.0.spawn(&format!(
            "relay --table {pattern} --publish {url} --outbox-header tenant --listen 127.0.0.1:0"
        ))
    }

    fn events_of(&self, tenant: &str, endpoint: &Endpoint) -> Vec<Event> {
        let name = self.name(tenant);
        endpoint.events().into_iter().filter(|event| event.header("tenant") == Some(&name)).collect()
    }
}

struct Writer(Arc<AtomicBool>, JoinHandle<i64>);

impl Writer {
    /// It rests now and then, so that its relay sleeps.
    fn start(tenants: &Arc<Tenants>, tenant: &'static str) -> Self {
        let tenants = Arc::clone(tenants);
        let stop = Arc::<AtomicBool>::default();
        let stopped = Arc::clone(&stop);
        let writing = async move {
            let mut next = 0;
            while next == 0 || !stopped.load(Relaxed) {
                tenants.write(tenant, next..next + 5).await;
                next += 5;
                sleep(if next % 100 == 0 { SECOND } else { SECOND / 30 }).await;
            }
            next
        };
        Self(stop, tokio::spawn(writing))
    }

    async fn finish(self, tenants: &Tenants, tenant: &str, endpoint: &Endpoint) {
        self.0.store(true, Relaxed);
        let written = self.1.await.unwrap();
        let arrived = || distinct(&tenants.events_of(tenant, endpoint)) as i64;
        steadily(&format!("{tenant} has all {written}"), async || Some(arrived()).filter(|&n| n < written))
            .await;
        assert_complete_and_ordered(&tenants.events_of(tenant, endpoint), written, KEYS);
    }
}

async fn tenants_come_and_go_and_passwords_rotate_under_load(db: Db) {
    let (role, url) = db.role().await;
    db.sql(&db.pick([
        format!("GRANT pg_read_all_data, pg_write_all_data TO {role}"),
        format!("GRANT ALL ON `{}\\_%`.* TO {role}@'127.0.0.1'", db.name()),
        String::new(),
    ]))
    .await;
    let tenants = Arc::new(Tenants(db));
    let endpoint = Endpoint::start().await;
    let db = &tenants.0;
    let names = ["Acme", "tenant-1", "2", "é", "last"];
    tenants.add(&names[..2]).await;
    let config = format!(
        "database = {{ file = {:?} }}\ntable = {:?}\npublish = {:?}\noutbox_header = 'tenant'\nlease = '2s'\nlisten = '127.0.0.1:0'",
        rewrite(db, "url", &url),
        tenants.pattern(),
        endpoint.url
    );
    let config = db.file("outbox.toml", &config);
    let mut relays = [(); 2].map(|()| Process::spawn(&mut outbox(&format!("relay --config {config}"))));
    for relay in &relays {
        relay.logs("found an outbox").await;
    }
    let mut writers = BTreeMap::from([0, 1].map(|n| (n, Writer::start(&tenants, names[n]))));

    for round in 2..names.len() {
        tenants.add(&[names[round]]).await;
        writers.insert(round, Writer::start(&tenants, names[round]));
        let password = format!("rotated{round}");
        change_password(db, &role, &password).await;
        rewrite(db, "url", &with_password(&url, &password));
        eventually("the new tenant is relayed", async || {
            !tenants.events_of(names[round], &endpoint).is_empty()
        })
        .await;
        let leaving = names[round - 1];
        writers.remove(&(round - 1)).unwrap().finish(&tenants, leaving, &endpoint).await;
        tenants.remove(leaving).await;
    }
    for (place, writer) in writers {
        writer.finish(&tenants, names[place], &endpoint).await;
    }
    for relay in &mut relays {
        let ready = (200, format!("{}: 2 of 2 ready\n", tenants.pattern()));
        eventually("it has only the two that are left", async || relay.get("/readyz").await == ready).await;
        assert!(!relay.has_ended() && !relay.log().contains("rotated"));
    }
}
on!([postgres, mysql, mariadb]: tenants_come_and_go_and_passwords_rotate_under_load);

async fn a_tenant_that_is_locked_failing_or_of_another_version_holds_up_no_other(db: Db) {
    let tenants = Tenants(db);
    let endpoint = Endpoint::start().await;
    let db = &tenants.0;
    tenants.add(&["locked", "failing", "new", "old", "good"]).await;
    db.sql(&format!("UPDATE {}.outbox_schema SET version = 99, usable_from = 99", tenants.schema("new")))
        .await;
    db.sql(&format!(
        "UPDATE {0}.outbox_schema SET version = 1; DROP TABLE {0}.outbox_received",
        tenants.schema("old")
    ))
    .await;
    let failing = tenants.name("failing");
    endpoint.answer(move |event| if event.header("tenant") == Some(&failing) { 422 } else { 200 });
    let relay = tenants.relay(&endpoint);
    eventually("all sleep", async || relay.metric("outbox_set_asleep").await == 5.0).await;

    let table = format!("{}.outbox", tenants.schema("locked"));
    let lock = db.pick([format!("BEGIN; LOCK {table}"), format!("LOCK TABLES {table} WRITE"), String::new()]);
    with_pool!(db, |_, pool| {
        tenants.write("locked", 0..1).await;
        let mut holder = pool.acquire().await.unwrap().detach();
        sqlx::raw_sql(sqlx::AssertSqlSafe(lock)).execute(&mut holder).await.unwrap();
        for (round, tenant) in [(0, "new"), (1, "failing"), (2, "old")] {
            tenants.write(tenant, 0..KEYS).await;
            tenants.write("good", round..round + 1).await;
            eventually("it goes on", async || tenants.events_of("good", &endpoint).len() > round as usize)
                .await;
        }
    });
    relay.logs("schema version 99").await;
    relay.logs("outbox migrate").await;
    eventually("the dead are counted", async || relay.metric("outbox_dead").await == KEYS as f64).await;
    let metrics = relay.get("/metrics").await.1;
    assert!(!metrics.contains("good") && metrics.contains(&tenants.pattern()), "{metrics}");
    let words =
        include_str!("../../../../../docs/alerts.yml").split(|c: char| !c.is_ascii_lowercase() && c != '_');
    let used = Vec::from_iter(words.filter(|word| word.starts_with("outbox_set_")));
    assert!(!used.is_empty() && used.iter().all(|metric| metrics.contains(metric)), "{used:?}");
    assert!(relay.get("/").await.1.contains(&tenants.name("good")));
    assert!(relay.get(&format!("/outboxes/{}", tenants.name("failing"))).await.1.contains(" dead"));

    endpoint.answer(|_| 200);
    db.run(&format!("retry --all --table {}", tenants.name("failing"))).await.ok();
    tenants.write("locked", 1..2).await;
    endpoint.receives(3 + KEYS as usize + 2).await;
    assert!(tenants.events_of("old", &endpoint).is_empty());
    relay.stop().await.ok();
}
on!([postgres, pgbouncer, mysql, mariadb]: a_tenant_that_is_locked_failing_or_of_another_version_holds_up_no_other);

async fn the_commands_take_a_pattern(db: Db) {
    let tenants = Tenants(db);
    tenants.run("migrate").await.fails(1, "nothing matches");
    tenants.run("relay --publish stdout: --until-empty").await.fails(1, "no outbox matches");
    tenants.add(&["Acme", "tenant-1"]).await;
    tenants.write("Acme", 0..3).await;
    tenants.write("tenant-1", 0..2).await;
    let status = tenants.run("status --json").await.json();
    let pending = status["outboxes"]
        .as_array()
        .unwrap()
        .iter()
        .map(|one| (one["name"].as_str().unwrap(), one["pending"].as_u64().unwrap()));
    assert_eq!(Vec::from_iter(pending), [(&*tenants.name("Acme"), 3), (&*tenants.name("tenant-1"), 2)]);
    tenants.run("status --max-age 0s").await.fails(1, "2 of 2 outboxes");
    tenants.0.run(&format!("status --table {}_a*.outbox", tenants.0.name())).await.fails(1, "letter case");
    tenants.run("list").await.fails(2, "name one outbox");
    tenants.run("relay --publish stdout: --source cdc").await.fails(2, "takes no pattern");

    assert_eq!(tenants.run("relay --publish stdout: --until-empty").await.ok().lines().count(), 5);
    assert!(tenants.run("doctor").await.ok().contains("2 outboxes: version 3"));
    assert_eq!(tenants.run("cleanup --retention 0s --json").await.json()["rows"], 5);

    tenants
        .0
        .sql(&format!("CREATE SCHEMA {}; CREATE SCHEMA {}", tenants.schema("a b"), tenants.schema("z")))
        .await;
    assert!(tenants.run("doctor").await.ok().contains(&format!("{} would match", tenants.name("z"))));
    tenants.run("migrate").await.fails(1, "1 of 4 outboxes");
    tenants.write("z", 0..1).await;

    // As if the schema had been renamed.
    tenants.0.sql(&format!("CREATE TABLE {}.outbox_schema (shard_count int)", tenants.schema("a b"))).await;
    let endpoint = Endpoint::start().await;
    let relay = tenants.relay(&endpoint);
    relay.logs("cannot be used").await;
    endpoint.receives(1).await;
    eventually("the gauge counts it", async || relay.metric("outbox_set_not_ready").await == 1.0).await;
    eventually("it is named", async || {
        relay.get("/readyz").await.1.contains("a b.outbox: it has not started, or has failed")
    })
    .await;
}
on!([postgres, mysql, mariadb]: the_commands_take_a_pattern);

async fn a_lookout_sees_what_is_fresh_or_due_and_a_late_commit(db: Db) {
    let db = db.migrated().await;
    db.run("migrate --table outbox_2").await.ok();
    with_pool!(db, |outbox, pool| {
        let fleet = Fleet::new(pool.clone());
        let store = fleet.store(outbox);
        assert_eq!(fleet.find("outbox*").await.unwrap(), ["outbox", "outbox_2"]);
        let other = fleet.store(&Outbox::new("missing").unwrap());
        let look = async || {
            let (seen, missing) =
                tokio::join!(store.lookout().unwrap().look(), other.lookout().unwrap().look());
            assert_eq!(missing.unwrap_err().kind(), txoutbox::ErrorKind::Schema);
            seen.unwrap()
        };
        let mut late = crate::support::begin(outbox, pool).await;
        outbox.enqueue(&mut late, Message::new("t", "late").deliver_after(3600 * SECOND)).await.unwrap();
        for _ in 0..5 {
            assert_eq!(look().await, Prospect::Empty);
        }
        crate::support::commit(outbox, pool, late).await;
        assert_eq!(look().await, Prospect::Work);

        let relay = db.spawn("relay --publish stdout:");
        eventually("it is parked", async || db.count("outbox WHERE state = 1").await == 1).await;
        relay.stop().await.ok();
        assert_eq!(look().await, Prospect::Later);
        db.sql("UPDATE outbox SET due_at = '2001-01-01 00:00:00'").await;
        assert_eq!(look().await, Prospect::Work);
    });
}
on_every_database!(a_lookout_sees_what_is_fresh_or_due_and_a_late_commit);

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn more_failing_tenants_than_may_be_awake_take_turns_with_the_rest() {
    let db = Db::empty(Kind::Sqlite).await;
    let endpoint = Endpoint::start().await;
    let crate::support::Pools::Sqlite(_, pool) = &db.pools else { unreachable!() };
    for n in 0..70 {
        txoutbox::sqlite::SqliteOutbox::new(&format!("t{n}")).unwrap().migrate(pool).await.unwrap();
        db.sql(&format!("INSERT INTO t{n} (topic) SELECT 'down' WHERE {n} > 0")).await;
    }
    endpoint.answer(|event| if event.topic() == "down" { 503 } else { 200 });
    let relay = db.spawn(&format!(
        "relay --table t* --publish {} --listen 127.0.0.1:0 --poll-interval 1s",
        endpoint.url
    ));
    eventually("every place is taken", async || {
        (1.0..=6.0).contains(&relay.metric("outbox_set_asleep").await)
    })
    .await;
    db.sql("INSERT INTO t0 (topic) VALUES ('up')").await;
    endpoint.receives(1).await;
    endpoint.answer(|_| 200);
    endpoint.receives(70).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn postgres_archives_captures_and_consumes_in_a_schema_that_needs_quotes() {
    let tenants = Tenants(Db::empty(Kind::Postgres).await);
    tenants.add(&["Acme-1"]).await;
    let db = &tenants.0;
    let table = format!("--table {}", tenants.name("Acme-1"));
    db.sql(&format!("SELECT {}.outbox_enqueue('t', 'first'::text)", tenants.schema("Acme-1"))).await;
    assert_eq!(db.payloads(&format!("{table} --after-publish archive")).await, ["first"]);
    db.run(&format!("create-slot {table}")).await.ok();
    tenants.write("Acme-1", 0..1).await;
    db.run(&format!("relay {table} --source cdc --publish inbox:c --until-empty")).await.ok();
    db.run(&format!("remove-slot {table} --force")).await.ok();
    assert_eq!(
        db.run(&format!("consume {table} --consumer c --publish stdout: --until-empty"))
            .await
            .ok()
            .lines()
            .count(),
        1
    );
}
