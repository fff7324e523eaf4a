//! Migrations, and tables that are not what the relay expects.

use futures::future::join_all;

use crate::support::{Db, Kind, texts};

async fn eight_processes_migrate_at_once(db: Db) {
    for output in join_all((0..8).map(|_| db.run("migrate"))).await {
        output.ok();
    }
    assert_eq!(db.count("outbox_schema WHERE version = 3 AND shard_count = 64").await, 1);
    db.fill("t", 0..1, 1).await;
    db.run("migrate").await.ok();
    assert_eq!(texts(&db.drain().await), ["0"]);
}

async fn the_printed_sql_makes_the_same_schema(db: Db) {
    db.sql(&db.run("migrate --print --table order").await.ok()).await;
    assert_eq!(db.run("status --json --table order").await.json()["pending"], 0);
    assert_eq!(db.run("migrate --print --from 3").await.ok().trim(), "");
    db.run("migrate --print --from 4").await.fails(2, "the latest is 3");
}

/// A prepared statement cannot be a script.
async fn each_printed_statement_stands_alone(db: Db) {
    let printed = db.run("migrate --print --format JSON").await.json();
    let statements = Vec::from_iter(printed.as_array().unwrap().iter().map(|sql| sql.as_str().unwrap()));
    with_pool!(db, |_, pool| {
        let mut connection = pool.acquire().await.unwrap();
        for &sql in &statements {
            // MySQL cannot prepare these three.
            let done = if sql.contains("txoutbox_change") && !sql.starts_with("SET") {
                sqlx::raw_sql(sqlx::AssertSqlSafe(sql)).execute(&mut *connection).await
            } else {
                sqlx::query(sqlx::AssertSqlSafe(sql)).execute(&mut *connection).await
            };
            done.unwrap_or_else(|error| panic!("{error} in {sql}"));
        }
    });
    db.fill("t", 0..1, 1).await;
    assert_eq!((db.count("outbox_schema WHERE version = 3").await, db.drain().await.len()), (1, 1));
}
on!([postgres, mysql, sqlite]: each_printed_statement_stands_alone);

async fn a_missing_foreign_or_newer_table_is_refused(db: Db) {
    let commands = ["relay --publish stdout:", "status", "retry --all", "migrate"];
    for command in &commands[..3] {
        db.run(command).await.fails(1, "outbox migrate");
    }
    db.sql("CREATE TABLE outbox (id int, topic text); INSERT INTO outbox VALUES (1, 'theirs'); CREATE TABLE x_inbox (id int)").await;
    for command in commands {
        db.run(command).await.fails(1, "outbox adopt");
    }
    db.run("migrate --table x").await.fails(1, "x_inbox exists and is not ours");
    assert!(db.count("outbox").await == 1 && db.try_sql("SELECT 1 FROM outbox_schema").await.is_err());

    db.sql("DROP TABLE outbox").await;
    let db = db.migrated().await;
    let running = db.spawn(commands[0]);
    running.logs("relay started").await;
    db.sql("UPDATE outbox_schema SET version = 99, usable_from = NULL").await;
    running.wait().await.fails(1, "newer release");
    db.sql("DELETE FROM outbox_relays").await;
    db.fill("t", 0..1, 1).await;
    for command in commands {
        db.run(command).await.fails(1, "newer release");
    }
    assert_eq!(
        (db.count("outbox WHERE published_at IS NULL").await, db.count("outbox_relays").await),
        (1, 0)
    );
}

async fn a_newer_schema_that_allows_this_release_is_used(db: Db) {
    let db = db.migrated().await;
    db.sql("UPDATE outbox_schema SET version = 99, usable_from = 1").await;
    db.run("migrate").await.ok();
    db.fill("t", 0..1, 1).await;
    assert_eq!(texts(&db.drain().await), ["0"]);
    assert_eq!(db.count("outbox_schema WHERE version = 99").await, 1);
}

async fn a_consumers_rows_of_version_2_open_and_drain(db: Db) {
    db.restore_version(2).await;
    db.run("migrate").await.ok();
    let consumed = async || {
        let lines = db.run("consume --consumer c --publish stdout: --until-empty").await.ok();
        let mut ids: Vec<_> = lines
            .lines()
            .map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()["event_id"].to_string())
            .collect();
        ids.sort();
        ids.concat().replace('"', " ")
    };
    assert_eq!(db.run("audit --consumer c --json").await.json()[0]["count"], 3);
    assert_eq!(consumed().await, " behind-failing  failing  fresh ");
    db.run("retry --all --consumer c").await.ok();
    assert_eq!(consumed().await, " behind-dead  dead ");
}

async fn writers_run_on_through_the_migrations(db: Db) {
    db.restore_version(1).await;
    db.sql("DELETE FROM outbox").await;
    for command in ["consume --consumer c --publish stdout:", "relay --publish stdout:", "status"] {
        db.run(command).await.fails(1, "outbox migrate");
    }
    let writes = async {
        for n in 0..100 {
            db.fill("t", n..n + 1, 5).await;
        }
    };
    tokio::join!(writes, async { db.run("migrate").await.ok() });
    crate::support::assert_complete_and_ordered(&db.drain().await, 100, 5);
    db.run("consume --consumer c --publish stdout: --until-empty").await.ok();
}

async fn a_database_of_version_1_opens_and_drains(db: Db) {
    db.restore_version(1).await;
    its_outbox_opens_and_drains(db).await;
}

async fn a_database_of_version_2_opens_and_drains(db: Db) {
    db.restore_version(2).await;
    its_outbox_opens_and_drains(db).await;
}

async fn its_outbox_opens_and_drains(db: Db) {
    db.run("migrate").await.ok();
    db.sql("INSERT INTO outbox_relays VALUES ('long gone', 0, '2001-01-01 00:00:00')").await;
    let status = db.status().await;
    assert_eq!(
        (status.backlog.pending, status.backlog.held, status.backlog.scheduled, status.backlog.dead),
        (6, 2, 1, 2)
    );
    db.run("resume paused").await.ok();
    let drained = async || {
        let mut events = db.drain().await;
        events.sort_by(|a, b| a.key().cmp(&b.key()));
        texts(&events)
    };
    assert_eq!(drained().await, ["failing", "behind failing", "fresh", "paused", "replayed"]);
    assert_eq!(db.count("outbox_relays WHERE id = 'long gone'").await, 0);
    db.run("retry --all").await.ok();
    assert_eq!(drained().await, ["dead", "behind dead", "skipped"]);
    db.run("replay --key published").await.ok();
    assert_eq!(drained().await, ["published"]);
    db.run("replay --key archived").await.ok();
    assert_eq!(drained().await, db.pick([&["archived"][..], &[], &[]]));
    with_pool!(db, |outbox, pool| {
        let inbox = outbox.inbox(pool.clone());
        for id in ["seen", "stale"] {
            let outcome = txoutbox::Inbox::once_if_newer(
                &inbox,
                "c",
                id,
                "k",
                5 + i64::from(id == "seen"),
                async |_| Ok::<_, &str>(()),
            );
            assert!(!outcome.await.unwrap().is_applied());
        }
    });
}

on_every_database!(
    eight_processes_migrate_at_once,
    the_printed_sql_makes_the_same_schema,
    a_missing_foreign_or_newer_table_is_refused,
    a_newer_schema_that_allows_this_release_is_used,
    a_database_of_version_1_opens_and_drains,
    a_database_of_version_2_opens_and_drains,
    a_consumers_rows_of_version_2_open_and_drain,
    writers_run_on_through_the_migrations,
);

async fn a_relay_starts_during_a_backup(kind: Kind) {
    let db = Db::new(kind).await;
    db.fill("t", 0..3, 1).await;
    with_pool!(db, |_, pool| {
        // What pg_dump and mysqldump hold: a snapshot, and on each table a lock that DDL waits for.
        let mut backup = pool.begin().await.unwrap();
        let read = "SELECT count(*) FROM outbox, outbox_relays, outbox_schema, outbox_pauses, outbox_inbox";
        sqlx::raw_sql(read).execute(&mut *backup).await.unwrap();
        db.run("migrate").await.ok();
        assert_eq!(db.run("relay --publish stdout: --until-empty").await.ok().lines().count(), 3);
    });
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_relay_starts_during_a_postgres_backup() {
    a_relay_starts_during_a_backup(Kind::Postgres).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_relay_starts_during_a_mysql_backup() {
    a_relay_starts_during_a_backup(Kind::MySql).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn the_table_can_be_in_a_schema() {
    let db = Db::empty(Kind::Postgres).await;
    db.sql("CREATE SCHEMA billing").await;
    db.run("migrate --table billing.events").await.ok();
    db.sql("SELECT billing.events_enqueue('t', 'x')").await;
    let relay = "relay --table billing.events --publish stdout: --until-empty --after-publish archive";
    assert_eq!((db.run(relay).await.ok().lines().count(), db.count("billing.events_archive").await), (1, 1));
}

async fn a_late_migration_never_sets_the_version_back(db: Db) {
    let start = async |delay| {
        tokio::time::sleep(std::time::Duration::from_millis(delay)).await;
        with_pool!(db, |outbox, pool| outbox.migrate(pool).await.unwrap());
        for _ in 0..30 {
            assert_eq!(db.int("SELECT version FROM outbox_schema").await, 3);
        }
    };
    futures::future::join_all([0, 0, 10, 30, 60].map(start)).await;
}
on!([postgres, mysql, mariadb, sqlite]: a_late_migration_never_sets_the_version_back);
