//! What makes a commit or an acknowledgement last, and engines whose ids cannot order a key.

use serde_json::json;
use txoutbox::nats::async_nats;
use txoutbox::{BoxError, Inbox};

use crate::database::cdc::{database, insert_and_delete, reading};
use crate::support::brokers::{KafkaTopic, Topic};
use crate::support::{Db, Kind, PrivateServer, eventually, unique, variable};

/// The severity and message of each finding of this check.
async fn findings(db: &Db, options: &str, check: &str) -> String {
    let report = db.run(&format!("doctor {options}")).await.stdout;
    report.lines().filter(|line| line.split_whitespace().nth(1) == Some(check)).collect::<Vec<_>>().join("\n")
}

async fn assert_named(db: &Db, words: &str) {
    for options in ["", "--consumer c"] {
        let finding = findings(db, options, "engine").await;
        assert!(finding.starts_with("problem") && finding.contains(words), "{finding}");
    }
    db.fill("t", 0..1, 1).await;
    for command in ["relay", "consume --consumer c"] {
        let refused = db.run(&format!("{command} --publish stdout: --until-empty")).await.fails(1, words);
        assert_eq!(refused.stdout, "");
    }
    let sent = with_pool!(db, |outbox, pool| {
        txoutbox_testkit::drain(outbox.clone().trust_id_order().store(pool.clone())).await
    });
    assert_eq!(sent.len(), 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn what_is_confirmed_or_acknowledged_waits_for_the_disk_whatever_the_default() {
    let (first, endpoint, _server) = database().await;
    first.sql(&format!("ALTER DATABASE {} SET synchronous_commit = off", first.name())).await;
    let db = Db::connect(Kind::Postgres, &first.url, tempfile::TempDir::new().unwrap());
    db.sql(
        "CREATE TABLE commits (relation text, setting text);
         CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             INSERT INTO commits VALUES (TG_TABLE_NAME, current_setting('synchronous_commit')); RETURN NULL; END $$;
         CREATE TRIGGER note AFTER INSERT OR UPDATE ON outbox FOR EACH ROW WHEN (NEW.version > 0) EXECUTE FUNCTION note();
         CREATE TRIGGER note AFTER INSERT ON outbox_received FOR EACH ROW EXECUTE FUNCTION note();
         CREATE CONSTRAINT TRIGGER note AFTER INSERT ON outbox_inbox INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note()",
    )
    .await;
    endpoint.answer(|_| 500);
    let _relay = reading(&db, &format!("--publish {}", endpoint.url)).await;
    insert_and_delete(&db, 0..1, 1).await;
    eventually("it is parked", async || db.count("outbox WHERE attempts > 0").await == 1).await;
    db.receive("c", [txoutbox::Event::new("1", "t")]).await;
    let inbox = txoutbox::postgres::PgOutbox::default().inbox(db.pg().clone());
    let _ = inbox.once("c", "2", async |_| Ok::<_, BoxError>(())).await.unwrap();

    assert_eq!(db.int("SELECT count(DISTINCT relation) FROM commits").await, 3);
    assert_eq!(db.count("commits WHERE setting <> 'on'").await, 0);
    assert!(findings(&db, "", "commits").await.contains("synchronous_commit is off"));
    db.sql(&format!(
        "ALTER DATABASE {0} RESET ALL; CREATE ROLE writer; ALTER ROLE writer IN DATABASE {0} SET synchronous_commit = false",
        db.name()
    ))
    .await;
    assert!(findings(&db, "", "commits").await.contains("off for the role writer"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn an_older_slot_becomes_a_failover_slot() {
    let (db, _, _server) = database().await;
    db.run("create-slot").await.ok();
    let name: String = db.records("SELECT slot_name::text FROM pg_replication_slots WHERE failover").await[0]
        .first()
        .unwrap();
    db.sql(&format!("SELECT pg_drop_replication_slot('{name}'); SELECT pg_create_logical_replication_slot('{name}', 'pgoutput')")).await;
    assert!(findings(&db, "", "slot").await.contains("not a failover slot"));
    db.relayed("--source cdc").await;
    assert_eq!(db.count("pg_replication_slots WHERE failover").await, 1);
}

async fn doctor_reads_the_settings_of_the_topics_in_use(db: Db) {
    let db = db.migrated().await;
    let brokers = variable("TEST_KAFKA_BROKERS");
    let nats = variable("TEST_NATS_URL");
    let topic = KafkaTopic::new(&brokers).await;
    let [memory, single] = ["memory", "single"].map(unique);
    let context = async_nats::jetstream::new(async_nats::connect(&nats).await.unwrap());
    for (name, storage) in [(&memory, "memory"), (&single, "file")] {
        let config = json!({"name": name, "storage": storage});
        let _: serde_json::Value = context.request(format!("STREAM.CREATE.{name}"), &config).await.unwrap();
    }
    for name in [topic.name(), &memory, &single] {
        db.fill(name, 0..1, 1).await;
    }
    let kafka = format!("kafka://{brokers}");
    for (url, name, severity, words) in [
        (&kafka, topic.name(), "warning", "min.insync.replicas is 1"),
        (&kafka, &memory, "warning", "not checked"),
        (&nats, &memory, "problem", "memory storage"),
        (&nats, &single, "warning", "num_replicas 1"),
    ] {
        let report = findings(&db, &format!("--publish {url}"), "topic").await;
        assert!(
            report
                .lines()
                .any(|line| line.starts_with(severity) && line.contains(name) && line.contains(words)),
            "{report}"
        );
    }
}

/// These engines are not to be had, so PostgreSQL is made to answer as their manuals say that they do.
async fn an_engine_that_answers_like_postgres_is_named(db: Db) {
    let db = db.migrated().await;
    assert_eq!(findings(&db, "", "engine").await, "");
    db.sql(
        "CREATE TABLE pg_dist_partition (logicalrelid regclass, partmethod \"char\");
         INSERT INTO pg_dist_partition VALUES ('outbox', 'h'), ('outbox_received', 'h')",
    )
    .await;
    assert_named(&db, "undistribute_table").await;
    db.sql(&format!("ALTER DATABASE {} SET search_path = public, pg_catalog", db.name())).await;
    for (version, words) in [
        ("PostgreSQL 15.2-YB-2.25.0.0-b0", "ysql_sequence_cache_minval"),
        ("CockroachDB CCL v25.1.0", "CockroachDB"),
    ] {
        db.sql(&format!("CREATE OR REPLACE FUNCTION public.version() RETURNS text RETURN '{version}'")).await;
        assert_named(&db, words).await;
    }
}
on!([postgres]: doctor_reads_the_settings_of_the_topics_in_use, an_engine_that_answers_like_postgres_is_named);

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn galera_is_named_until_it_has_one_writer_on_mariadb() {
    let server = PrivateServer::new("mariadb-cluster");
    let db = Db::on_server(Kind::MariaDb, &server.variable("TEST_MARIADB_URL_1")).await.migrated().await;
    assert_named(&db, "Galera").await;
    db.sql("SET GLOBAL wsrep_auto_increment_control = OFF").await;
    assert_eq!(findings(&db, "", "engine").await, "");
    let relay = db.spawn("relay --publish stdout:");
    relay.logs("relay started").await;
    db.sql("SET GLOBAL wsrep_auto_increment_control = ON").await;
    relay.wait().await.fails(1, "Galera");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn mysqls_settings_for_groups_and_commits_are_read() {
    let server = PrivateServer::new("mysql");
    let db = Db::on_server(Kind::MySql, &server.variable("TEST_MYSQL_URL")).await.migrated().await;
    db.sql("INSTALL PLUGIN group_replication SONAME 'group_replication.so'; SET GLOBAL group_replication_group_name = UUID()").await;
    assert_eq!(findings(&db, "", "engine").await, "");
    db.sql("SET GLOBAL group_replication_single_primary_mode = OFF").await;
    assert_named(&db, "Group Replication").await;

    assert!(findings(&db, "", "commits").await.starts_with("ok"));
    for (change, words) in [
        (
            "INSTALL PLUGIN rpl_semi_sync_source SONAME 'semisync_source.so'; SET GLOBAL rpl_semi_sync_source_enabled = ON",
            "after 10000 ms",
        ),
        ("SET GLOBAL rpl_semi_sync_source_wait_point = AFTER_COMMIT", "AFTER_SYNC"),
        ("SET GLOBAL sync_binlog = 0", "sync_binlog is 0"),
        ("SET GLOBAL innodb_flush_log_at_trx_commit = 2", "trx_commit is 2"),
    ] {
        db.sql(change).await;
        assert!(findings(&db, "", "commits").await.contains(words), "{change}");
    }
}
