//! Status, repair, cleanup and metrics, through the command.

use serde_json::{Value, json};
use txoutbox::admin::{Filter, Repair, State};
use txoutbox::{Inbox, Message};

use crate::support::{Db, Endpoint, Kind, SECOND, closed_address, eventually, texts};

fn column(rows: Value, name: &str) -> Vec<Value> {
    rows.as_array().unwrap().iter().map(|row| row[name].clone()).collect()
}

async fn an_operator_finds_and_repairs_what_is_stuck(db: Db) {
    let db = db.migrated().await;
    let endpoint = Endpoint::start().await;
    let hostile = "k'\\\u{1b}[31m";
    let keyed = |key: &str, payload: &'static str| Message::new("t", payload).key(key);
    let ids = db
        .enqueue([
            keyed(hostile, "poison"),
            keyed(hostile, "behind"),
            keyed("b", "fine"),
            keyed("c", "poison"),
            keyed("c", "freed"),
        ])
        .await;
    db.enqueue([Message::new("later", "").deliver_after(3600 * SECOND)]).await;
    endpoint.refuse("poison", 500);
    let relay = format!("relay --publish {} --until-empty --max-attempts 2", endpoint.url);
    let relayed = async || (db.run(&relay).await.ok(), texts(&endpoint.take())).1;
    assert_eq!(relayed().await, ["fine"]);

    let status = db.run("status --json --max-dead 2 --max-age 1h").await.json();
    assert_eq!(["pending", "held", "scheduled", "dead"].map(|name| status[name].clone()), [2, 2, 1, 2]);
    assert_eq!(
        (column(status["topics"].clone(), "topic"), &status["relays"]),
        (vec![json!("later"), json!("t")], &json!([]))
    );
    assert!(status["oldest_pending_seconds"].as_f64().unwrap() > 0.0);
    db.run("status --max-dead 1").await.fails(1, "2 dead");
    db.run("status --max-age 1ms").await.fails(1, "--max-age");
    assert_eq!(
        column(db.run("list --json").await.json(), "state"),
        ["scheduled", "held", "dead", "published", "held", "dead"]
    );
    let dead = db.run("list --state DEAD --topic t --since 1h --json").await.json();
    assert_eq!(
        (column(dead.clone(), "held"), column(dead, "attempts")),
        (vec![json!(1); 2], vec![json!(2); 2])
    );
    assert_eq!(db.run("list --until 2020-01-01T00:00:00+01:00 --json").await.json(), json!([]));
    for command in ["list".to_owned(), format!("show {}", ids[0])] {
        let shown = db.run(&command).await.ok();
        assert!(shown.contains("500 Internal") && !shown.contains('\u{1b}'), "{shown}");
    }

    assert_eq!(db.run("discard --all --dry-run --json").await.json(), json!({"rows": 2, "dry_run": true}));
    db.run(&format!("retry {}", ids[2])).await.fails(1, "dead or failing");
    assert_eq!(db.run(&format!("discard {}", ids[3])).await.ok(), "1 discarded\n");
    assert_eq!(relayed().await, ["freed"]);
    endpoint.answer(|_| 200);
    assert_eq!(db.run(&format!("retry --key {hostile}")).await.ok(), "1 retried\n");
    assert_eq!(relayed().await, ["poison", "behind"]);
    assert_eq!(db.count("outbox WHERE attempts > 0").await, 0);

    assert_eq!(db.run(&format!("replay --key {hostile}")).await.ok(), "2 replayed\n");
    db.run(&relay).await.ok();
    assert_eq!(
        endpoint.take().iter().map(|event| event.id().parse::<txoutbox::Uuid>().unwrap()).collect::<Vec<_>>(),
        ids[..2]
    );
    db.enqueue([keyed("b", "pending"), keyed("B", "another's")]).await;
    assert_eq!(db.run("discard --key b --state all").await.ok(), "2 discarded\n");
    assert_eq!(relayed().await, ["another's"]);
}

async fn a_repair_takes_only_the_rows_that_its_filters_name(db: Db) {
    let db = db.migrated().await;
    db.sql(
        "INSERT INTO outbox (topic, headers) VALUES ('a', NULL), ('a', NULL), ('b', NULL), ('a', '[]'), ('a', '[]'), ('b', '[]');
         UPDATE outbox SET created_at = '2020-01-01 00:00:00' WHERE id IN (1, 4)",
    )
    .await;
    db.drain().await;
    let states = async || column(db.run("list --json").await.json(), "state");
    for command in ["retry", "replay"] {
        assert_eq!(db.run(&format!("{command} --all --dry-run --json")).await.json()["rows"], 3);
    }
    assert_eq!(states().await, ["dead", "dead", "dead", "published", "published", "published"]);
    let no_events = Filter::events([]).states(State::ALL);
    assert_eq!(db.admin().repair(Repair::Discard, &no_events, &|_| ()).await.unwrap(), 0);
    assert!(db.run("replay --state dead").await.stderr.contains("no published row matches"));
    assert!(db.run("pause A").await.stderr.contains("check its spelling"));
    db.run("replay --topic a --since 1h").await.ok();
    db.run("retry --until 1h").await.ok();
    db.run("discard --topic b").await.ok();
    assert_eq!(states().await, ["dead", "pending", "published", "pending", "published"]);
}

async fn a_running_relay_heeds_pauses_deletes_and_skips(db: Db) {
    let db = db.migrated().await;
    let endpoint = Endpoint::start().await;
    endpoint.refuse("poison", 422);
    db.run("pause slow").await.ok();
    let relay = db.spawn(&format!("relay --publish {}", endpoint.url));
    let message = |topic, key, payload: &'static str| Message::new(topic, payload).key(key);
    db.enqueue([
        message("slow", "a", "paused"),
        message("t", "a", "behind the pause"),
        message("t", "b", "poison"),
        message("t", "b", "released"),
        message("t", "c", "free"),
    ])
    .await;
    db.backlog_becomes("it is stuck", |backlog| (backlog.pending, backlog.dead) == (3, 1)).await;
    db.sql("DELETE FROM outbox WHERE attempts > 0").await;
    assert_eq!(texts(&endpoint.receives(2).await), ["free", "released"]);
    assert!(db.run("status").await.ok().contains("slow (paused)"));
    assert!(db.run("resume Slow").await.ok().contains("was not paused"));
    db.run("resume slow").await.ok();
    assert_eq!(texts(&endpoint.receives(4).await[2..]), ["paused", "behind the pause"]);
    relay.stop().await.ok();

    db.enqueue([message("t", "b", "poison"), message("t", "b", "past the dead one")]).await;
    db.run(&format!("relay --publish {} --on-dead skip --until-empty", endpoint.url)).await.ok();
    assert_eq!(
        (texts(&endpoint.events()[4..]), db.status().await.backlog.dead),
        (vec!["past the dead one".to_owned()], 1)
    );
}

async fn cleanup_removes_only_what_was_published_long_ago(db: Db) {
    let db = db.migrated().await;
    db.fill("t", 0..4500, 10).await;
    db.sql(
        "INSERT INTO outbox (topic, message_key, headers) VALUES ('t', 'dead', '[]'), ('t', 'dead', NULL)",
    )
    .await;
    db.drain().await;
    db.fill("unsent", 0..5, 10).await;
    with_pool!(db, |outbox, pool| {
        for id in ["old", "new"] {
            outbox.inbox(pool.clone()).once("c", id, async |_| Ok::<_, &str>(())).await.unwrap();
        }
    });
    db.sql(
        "UPDATE outbox SET created_at = '2020-01-01 00:00:00'; UPDATE outbox SET published_at = created_at WHERE id <= 3500;
         UPDATE outbox_inbox SET applied_at = '2020-01-01 00:00:00' WHERE event_id = 'old'",
    )
    .await;
    let batches = std::sync::Mutex::new(Vec::new());
    db.admin().cleanup(3600 * SECOND, &|done| batches.lock().unwrap().push(done)).await.unwrap();
    assert_eq!(*batches.lock().unwrap(), [1000, 2000, 3000, 3500]);
    assert_eq!(db.run("cleanup --json").await.json(), json!({"rows": 0, "inbox_markers": 0}));
    assert_eq!(
        db.run("cleanup --retention 0s --inbox-retention 1d --json").await.json(),
        json!({"rows": 1000, "inbox_markers": 1})
    );
    assert_eq!((db.count("outbox").await, db.count("outbox_inbox").await), (7, 1));
}

async fn doctor_names_each_fix(db: Db) {
    assert!(db.run("doctor").await.fails(1, "problem").stdout.contains("outbox migrate"));
    let db = db.migrated().await;
    let report =
        db.run(&format!("doctor --publish http://{}", closed_address())).await.fails(1, "2 of").stdout;
    assert!(report.contains("start `outbox relay`") && report.contains("unreachable"), "{report}");
    let _relay = db.spawn("relay --publish stdout:");
    eventually("it runs", async || !db.status().await.relays.is_empty()).await;
    assert!(!column(db.run("doctor --json").await.json(), "severity").contains(&json!("problem")));
    db.sql(db.pick([
        "DROP INDEX outbox_published",
        "DROP INDEX outbox_due ON outbox",
        "DROP INDEX outbox_published",
    ]))
    .await;
    assert!(db.run("doctor").await.fails(1, "problem").stdout.contains("missing or invalid"));
}

on_every_database!(
    an_operator_finds_and_repairs_what_is_stuck,
    a_repair_takes_only_the_rows_that_its_filters_name,
    a_running_relay_heeds_pauses_deletes_and_skips,
    cleanup_removes_only_what_was_published_long_ago,
    doctor_names_each_fix,
);

#[tokio::test(flavor = "multi_thread")]
async fn metrics_are_bounded_and_have_what_the_alerts_use() {
    let db = Db::new(Kind::Sqlite).await;
    let endpoint = Endpoint::start().await;
    endpoint.refuse("poison", 400);
    db.enqueue([Message::new("a\"b", "poison").key("k"), Message::new("t", "").key("k")]).await;
    let relay = db.spawn(&format!("relay --publish {} --listen 127.0.0.1:0", endpoint.url));
    db.backlog_becomes("one is dead", |backlog| backlog.dead == 1).await;
    db.enqueue((0..300).map(|n| Message::new(format!("t{n}"), ""))).await;
    let expected = [
        ("outbox_publish_latency_seconds_count", 300),
        ("outbox_pending", 1),
        ("outbox_held", 1),
        ("outbox_dead", 1),
        ("outbox_shards_owned", 64),
    ];
    for (metric, value) in expected {
        eventually(metric, async || relay.metric(metric).await == f64::from(value)).await;
    }
    assert_eq!(column(db.run("status --json").await.json()["relays"].clone(), "shards"), [64]);
    assert_eq!(
        relay.metric(r#"outbox_failed_total{outbox="outbox",topic="a\"b",class="rejected"}"#).await,
        1.0
    );
    let metrics = relay.get("/metrics").await.1;
    assert_eq!(metrics.lines().filter(|line| line.starts_with("outbox_published_total")).count(), 101);
    let words =
        include_str!("../../../../docs/alerts.yml").split(|c: char| !c.is_ascii_lowercase() && c != '_');
    let of_others =
        |word: &str| ["slot", "received", "sources", "_set_"].iter().any(|part| word.contains(part));
    let used: Vec<_> = words.filter(|word| word.starts_with("outbox_") && !of_others(word)).collect();
    assert!(used.len() >= 4 && used.iter().all(|metric| metrics.contains(metric)), "{used:?}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_scrape_does_not_touch_the_database_and_a_sample_reads_no_published_row() {
    let db = Db::new(Kind::Postgres).await;
    db.sql("INSERT INTO outbox (topic, published_at) SELECT 't', now() FROM generate_series(1, 50000); ANALYZE outbox").await;
    let pool = sqlx::postgres::PgPoolOptions::new().max_connections(1).connect(&db.url).await.unwrap();
    txoutbox::Admin::status(&txoutbox::postgres::PgOutbox::default().store(pool.clone())).await.unwrap();
    sqlx::raw_sql("SELECT pg_stat_force_next_flush()").execute(&pool).await.unwrap();
    sqlx::raw_sql("SELECT 1").execute(&pool).await.unwrap();
    assert_eq!(db.count("pg_stat_user_tables WHERE relname = 'outbox' AND idx_scan > 0 AND seq_tup_read + idx_tup_fetch = 0").await, 1);

    let relay = db.spawn("relay --publish stdout: --listen 127.0.0.1:0");
    eventually("it has sampled", async || relay.metric("outbox_pending").await == 0.0).await;
    let mut lock = db.pg().begin().await.unwrap();
    sqlx::raw_sql("LOCK TABLE outbox").execute(&mut *lock).await.unwrap();
    assert_eq!(relay.metric("outbox_pending").await, 0.0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn doctor_finds_a_cached_sequence_and_transactions_that_stay_open() {
    let postgres = Db::new(Kind::Postgres).await;
    let mysql = Db::new(Kind::MySql).await;
    let mut snapshot = postgres.pg().begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ").await.unwrap();
    sqlx::raw_sql("SELECT 1").execute(&mut *snapshot).await.unwrap();
    let pool = sqlx::MySqlPool::connect(&mysql.url).await.unwrap();
    let mut open = pool.begin().await.unwrap();
    sqlx::raw_sql("INSERT INTO outbox (topic) VALUES ('t')").execute(&mut *open).await.unwrap();
    postgres.sql("ALTER SEQUENCE outbox_id_seq CACHE 20").await;
    let report = postgres.run("doctor").await.stdout;
    assert!(report.contains("outbox_id_seq CACHE 1") && report.contains("none open"), "{report}");
    for (db, fix) in [(&postgres, "pg_terminate_backend("), (&mysql, "KILL ")] {
        eventually(fix, async || {
            let findings = with_pool!(db, |outbox, pool| outbox.doctor(pool).await.unwrap());
            findings.iter().any(|finding| finding.message.contains(fix))
        })
        .await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn one_outbox_that_is_down_does_not_disturb_the_others() {
    let first = Db::empty(Kind::Sqlite).await;
    let second = Db::empty(Kind::MySql).await;
    let endpoint = Endpoint::start().await;
    let outboxes = [
        ("down", format!("postgres://u@{}/d", closed_address())),
        ("first", first.url.clone()),
        ("second", second.url.clone()),
    ];
    let config: String = outboxes
        .iter()
        .map(|(name, url)| format!("[[outboxes]]\nname = '{name}'\ndatabase = '{url}'\n"))
        .collect();
    let config =
        format!("--config {}", first.file("outbox.toml", &format!("publish = '{}'\n{config}", endpoint.url)));
    first.run(&format!("migrate {config} --outbox first")).await.ok();
    first.run(&format!("status {config}")).await.fails(2, "--outbox NAME");
    let relay = first.spawn(&format!("relay {config} --listen 127.0.0.1:0"));
    first.fill("t", 0..5, 1).await;
    endpoint.receives(5).await;
    relay.logs("outbox migrate").await;
    first.run(&format!("migrate {config} --wait 0s")).await.fails(1, "cannot migrate down");
    second.fill("t", 0..5, 1).await;
    endpoint.receives(10).await;
    assert_eq!(
        relay.get("/readyz").await,
        (503, "down: the database is unavailable\nfirst: ready\nsecond: ready\n".to_owned())
    );
    assert!(
        relay.get("/").await.1.contains("outboxes/second") && relay.get("/outboxes/second").await.0 == 200
    );
    assert_eq!(relay.get("/outboxes/second/").await.0, 308);
    relay.stop().await.ok();
}
