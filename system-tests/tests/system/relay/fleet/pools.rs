//! The entries of one database share its connections.

use super::reload::reload;
use super::rewrite;
use crate::support::{Db, Endpoint, Kind, eventually};

async fn connections(db: &Db, role: &str) -> i64 {
    let sessions =
        db.pick(["pg_stat_activity WHERE usename", "information_schema.processlist WHERE user", ""]);
    db.count(&format!("{sessions} = '{role}'")).await
}

fn consumers(count: usize, endpoint: &Endpoint) -> String {
    (0..count).map(|n| format!("[[consumers]]\nname = 'c{n}'\npublish = {:?}\n", endpoint.url)).collect()
}

async fn thirty_consumers_and_some_outboxes_share_a_few_connections(db: Db) {
    let db = db.migrated().await;
    let endpoint = Endpoint::start().await;
    let names = Vec::from_iter((0..30).map(|n| format!("c{n}"))).join(",");
    let mut entries = format!("[[outboxes]]\nname = 'shop'\npublish = 'inbox:{names}'\n");
    for n in 0..5 {
        db.run(&format!("migrate --table other{n}")).await.ok();
        entries += &format!("[[outboxes]]\nname = 'other{n}'\ntable = 'other{n}'\npublish = 'stdout:'\n");
    }
    let (role, url) = db.role().await;
    let config = format!("database = {url:?}\nlisten = '127.0.0.1:0'\n{entries}{}", consumers(30, &endpoint));
    let process = db.spawn(&format!("run --config {}", db.file("outbox.toml", &config)));
    db.fill("t", 0..10, 5).await;
    let mut most = 0;
    eventually("each consumer has handled each event", async || {
        process.get("/").await;
        most = most.max(connections(&db, &role).await);
        endpoint.events().len() >= 300
    })
    .await;
    assert!(most <= 16 + 16 + 4, "{most} connections");
    process.stop().await.ok();
}
on!([postgres, mysql]: thirty_consumers_and_some_outboxes_share_a_few_connections);

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn consumers_whose_postgres_table_is_locked_leave_the_relay_its_connections() {
    let db = Db::new(Kind::Postgres).await;
    let endpoint = Endpoint::start().await;
    let config = format!("publish = {:?}\n{}", endpoint.url, consumers(20, &endpoint));
    let process = db.spawn(&format!("run --config {}", db.file("outbox.toml", &config)));
    eventually("all run", async || process.log().matches("consumer started").count() == 20).await;
    process.logs("relay started").await;
    let mut holder = db.pg().begin().await.unwrap();
    sqlx::raw_sql("LOCK outbox_received").execute(&mut *holder).await.unwrap();
    let waiting = "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
    eventually("they have taken their whole pool", async || db.count(waiting).await >= 16).await;
    db.fill("t", 0..50, 1).await;
    endpoint.receives(50).await;
    let log = process.log();
    let relays = log.lines().filter(|line| !line.contains("consumer="));
    assert_eq!(relays.filter(|line| line.contains("the database is unavailable")).count(), 0, "{log}");
}

async fn a_reload_closes_the_connections_that_no_entry_needs(db: Db) {
    let db = db.migrated().await;
    let (role, url) = db.role().await;
    let staying = "[[outboxes]]\nname = 'staying'\ntable = 'other'\npublish = 'stdout:'\n";
    let leaving = format!("[[outboxes]]\nname = 'leaving'\ndatabase = {url:?}\npublish = 'inbox:billing'\n");
    let sharing = "[[outboxes]]\nname = 'sharing'\ntable = 'other'\npublish = 'stdout:'\n";
    db.run("migrate --table other").await.ok();
    let config = rewrite(&db, "outbox.toml", &format!("{staying}{leaving}{sharing}"));
    let process = db.spawn(&format!("run --config {config}"));
    db.fill("t", 0..5, 1).await;
    db.drained().await;

    reload(&db, &process, staying, "is reloaded").await;
    eventually("they are closed", async || connections(&db, &role).await == 0).await;
    db.sql("INSERT INTO other (topic) VALUES ('t')").await;
    eventually("the one that stays goes on", async || {
        db.count("other WHERE published_at IS NULL").await == 0
    })
    .await;
}
on!([postgres, mysql]: a_reload_closes_the_connections_that_no_entry_needs);
