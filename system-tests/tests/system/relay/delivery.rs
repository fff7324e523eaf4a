//! The relay as a process, and the ways in which other outboxes go wrong.

use serde_json::{Value, json};
use txoutbox::Message;
use txoutbox::admin::{Filter, State};

use crate::support::{
    Db, Endpoint, Kind, Process, Proxy, SECOND, address_of, assert_complete_and_ordered, closed_address,
    eventually, outbox, texts, with_address,
};

async fn plain_sql_rows_come_out_as_json_lines(db: Db) {
    let db = db.migrated().await;
    let id = "0189AB00-0000-7000-8000-00000000000A";
    let binary = db.pick([r"'\xff00'", "X'ff00'", "X'ff00'"]);
    db.sql(&format!(
        "INSERT INTO outbox (topic, payload, message_key, order_key, event_id, event_type, headers)
         VALUES ('t', 'text', 'k', 'o', '{id}', 'T', '{{\"h\": \"v\"}}');
         INSERT INTO outbox (topic, payload, order_key) VALUES ('t', {binary}, 'o'), ('t', NULL, 'o'), ('t', '', 'o')"
    ))
    .await;
    let stdout = db.run("relay --publish stdout: --until-empty").await.ok();
    let lines: Vec<Value> = stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let first = json!({"event_id": id.to_lowercase(), "topic": "t", "key": "k", "event_type": "T", "headers": {"h": "v"}, "payload": "text"});
    assert_eq!(lines[0], first);
    assert_eq!((&lines[1]["payload_base64"], lines[1].get("payload")), (&json!("/wA="), None));
    assert_eq!((lines[2].get("payload"), &lines[3]["payload"]), (Some(&Value::Null), &json!("")));
    assert_eq!(
        db.count("outbox WHERE published_at >= created_at AND attempts = 0 AND last_error IS NULL").await,
        4
    );
    assert_eq!(db.run(&format!("show {id} --json")).await.json()["state"], "published");
}

async fn an_unreadable_row_alone_is_dead_with_a_reason(db: Db) {
    let db = db.migrated().await;
    let long = format!("'{}'", "é".repeat(9000));
    let huge = db.pick(["repeat('x', 11000000)::bytea", "repeat('x', 11000000)", "zeroblob(11000000)"]);
    let many = format!("'{{\"h\": \"{}\"}}'", "x".repeat(600_000));
    let mut cases = vec![
        ("message_key", &*long, "255 bytes"),
        ("order_key", &long, "255 bytes"),
        ("event_type", &long, "255 bytes"),
        ("payload", huge, "10 MiB"),
        ("headers", &many, "65536 bytes"),
        ("headers", "'{\"n\": 1}'", "object of strings"),
        ("headers", "'[]'", "object of strings"),
    ];
    if db.kind == Kind::Sqlite {
        cases.extend([
            ("headers", "'{'", "JSON"),
            ("event_id", "'x'", "UUID"),
            ("deliver_at", "'soon'", "not a time"),
            ("message_key", "X'ff'", "UTF-8"),
        ]);
    }
    for (position, (column, value, _)) in cases.iter().enumerate() {
        db.fill("good", position as i64..position as i64 + 1, 3).await;
        // The two long keys are the same, and would wait for each other.
        let value = value.replacen("'é", &format!("'{position}"), 1);
        db.sql(&format!("INSERT INTO outbox (topic, {column}) VALUES ('bad', {value})")).await;
    }
    assert_complete_and_ordered(&db.drain().await, cases.len() as i64, 3);
    let dead = db.admin().list(&Filter::default().states(&[State::Dead]), None, 100).await.unwrap();
    assert_eq!(dead.len(), cases.len());
    for (entry, (column, _, reason)) in dead.iter().rev().zip(cases) {
        assert!(entry.last_error.as_ref().unwrap().contains(reason), "{column}: {:?}", entry.last_error);
    }
}

async fn a_killed_relay_is_taken_over_and_a_stopped_one_repeats_nothing(db: Db) {
    let db = db.migrated().await;
    let endpoint = Endpoint::start().await;
    let command = format!("relay --publish {}", endpoint.url);
    db.fill("t", 0..3000, 200).await;
    endpoint.answer(|event| if event.payload().unwrap().len() > 2 { Endpoint::HANG } else { 200 });
    let killed = db.spawn(&format!("{command} --lease 1s"));
    endpoint.receives(100).await;
    drop(killed);

    endpoint.answer(|_| 200);
    let stopped = db.spawn(&command);
    endpoint.receives(1000).await;
    stopped.stop().await.ok();
    assert!(db.status().await.relays.is_empty(), "its lease is released");
    db.run(&format!("{command} --until-empty")).await.ok();
    let events = endpoint.events();
    assert_complete_and_ordered(&events, 3000, 200);
    let later = events.iter().filter(|event| crate::support::text(event).parse::<i64>().unwrap() >= 300);
    assert_eq!(later.count(), 2700, "only what the killed relay had sent is repeated");
}

async fn relays_share_the_shards_and_survive_a_frozen_one(db: Db) {
    let db = db.migrated().await;
    let endpoint = Endpoint::start().await;
    let relays = [(); 3].map(|()| db.spawn(&format!("relay --publish {} --lease 2s", endpoint.url)));
    let shares = async |wanted: &[usize]| {
        eventually("the shards are spread", async || {
            let mut shares: Vec<_> = db.status().await.relays.iter().map(|relay| relay.shards).collect();
            shares.sort();
            shares == wanted
        })
        .await;
    };
    shares(&[21, 21, 22]).await;
    db.fill("t", 0..2000, 100).await;
    endpoint.receives(300).await;
    // A process that freezes inside SQLite keeps the file's lock.
    relays[0].signal(if db.kind == Kind::Sqlite { "KILL" } else { "STOP" });
    shares(&[32, 32]).await;
    db.fill("t", 2000..2500, 100).await;
    endpoint.receives(2500).await;
    if db.kind != Kind::Sqlite {
        relays[0].signal("CONT");
        shares(&[21, 21, 22]).await;
    }
    assert_complete_and_ordered(&endpoint.events(), 2500, 100);
}

async fn a_backlog_of_large_payloads_stays_within_the_window(db: Db) {
    let db = db.migrated().await;
    let endpoint = Endpoint::start().await;
    let payload = db.pick(["repeat('x', 1000000)::bytea", "repeat('x', 1000000)", "zeroblob(1000000)"]);
    db.sql(&format!(
        "INSERT INTO outbox (topic, payload) SELECT 't', {payload} FROM {}",
        Db::numbers(0..150)
    ))
    .await;
    let relay =
        db.spawn(&format!("relay --publish {} --window-bytes 8000000 --after-publish delete", endpoint.url));
    eventually("all have arrived", async || (drop(endpoint.take()), db.count("outbox").await).1 == 0).await;
    assert!(relay.memory("VmHWM") < 110, "{} MiB for 150 MB of payloads", relay.memory("VmHWM"));
}

on_every_database!(
    plain_sql_rows_come_out_as_json_lines,
    an_unreadable_row_alone_is_dead_with_a_reason,
    a_killed_relay_is_taken_over_and_a_stopped_one_repeats_nothing,
    relays_share_the_shards_and_survive_a_frozen_one,
    a_backlog_of_large_payloads_stays_within_the_window,
);

async fn a_late_commit_is_published(kind: Kind) {
    let db = Db::new(kind).await;
    let endpoint = Endpoint::start().await;
    let _relay = db.spawn(&format!("relay --publish {}", endpoint.url));
    with_pool!(db, |outbox, pool| {
        let mut slow = pool.begin().await.unwrap();
        outbox.enqueue(&mut slow, Message::new("t", "late")).await.unwrap();
        // Long enough for the scan floor to have been reconsidered more than once.
        for round in 1..=3 {
            db.enqueue([Message::new("t", "early").deliver_after(SECOND)]).await;
            endpoint.receives(round).await;
        }
        slow.commit().await.unwrap();
    });
    db.enqueue([Message::new("t", "last").deliver_after(SECOND)]).await;
    assert_eq!(texts(&endpoint.receives(4).await)[3], "late");
}

async fn cut_and_stalled_connections_are_waited_out(kind: Kind) {
    let db = Db::new(kind).await;
    let endpoint = Endpoint::start().await;
    let proxy = Proxy::start(&address_of(&db.url)).await.unwrap();
    proxy.cut();
    let command = format!("relay --publish {} --max-attempts 1 --listen 127.0.0.1:0", endpoint.url);
    let relay = Process::spawn(outbox(&command).env("DATABASE_URL", with_address(&db.url, proxy.address())));
    relay.logs("waiting for it").await;
    assert_eq!((relay.get("/healthz").await.0, relay.get("/readyz").await.0), (200, 503));
    for (round, fault) in [Proxy::cut, Proxy::stall].into_iter().enumerate() {
        proxy.restore();
        db.fill("t", round as i64 * 1500..(round as i64 + 1) * 1500, 30).await;
        endpoint.receives(round * 1500 + 200).await;
        fault(&proxy);
        eventually("it has noticed", async || relay.get("/readyz").await.0 == 503).await;
    }
    proxy.restore();
    db.drained().await;
    assert_complete_and_ordered(&endpoint.events(), 3000, 30);
    assert!(
        db.count("outbox WHERE attempts > 0").await == 0 && relay.log().lines().count() < 20,
        "{}",
        relay.log()
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_late_commit_on_postgres_is_published() {
    a_late_commit_is_published(Kind::Postgres).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_late_commit_on_mysql_is_published() {
    a_late_commit_is_published(Kind::MySql).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn cut_connections_to_postgres() {
    cut_and_stalled_connections_are_waited_out(Kind::Postgres).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn cut_connections_to_mysql() {
    cut_and_stalled_connections_are_waited_out(Kind::MySql).await
}

#[tokio::test(flavor = "multi_thread")]
async fn an_outage_kills_nothing_and_max_runtime_ends_the_wait() {
    let db = Db::new(Kind::Sqlite).await;
    db.fill("t", 0..100, 10).await;
    let command = format!(
        "relay --publish http://{}/secret --max-attempts 1 --until-empty --max-runtime 3s",
        closed_address()
    );
    let output = db
        .run(&command)
        .await
        .fails(1, "--max-runtime")
        .fails(1, "the broker is unavailable; waiting for it");
    assert!(output.stderr.lines().count() < 12 && !output.stderr.contains("secret"), "{output:?}");
    assert_eq!(
        (db.count("outbox WHERE attempts > 0").await, db.count("outbox WHERE last_error IS NOT NULL").await),
        (0, 10)
    );
    assert_complete_and_ordered(&db.drain().await, 100, 10);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_closed_stdout_ends_the_relay_and_loses_nothing() {
    let db = Db::new(Kind::Sqlite).await;
    db.fill("t", 0..5, 5).await;
    let mut command = outbox("relay --publish stdout:");
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let status = command
        .env("DATABASE_URL", &db.url)
        .stdout(writer)
        .stderr(std::process::Stdio::null())
        .status()
        .await
        .unwrap();
    assert_eq!((status.code(), db.status().await.backlog.pending), (Some(1), 5));
}
