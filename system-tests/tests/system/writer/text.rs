//! Users' text stays text on terminals and in metrics.

use std::collections::HashSet;

use txoutbox::Message;

use crate::support::{Db, code_blocks, eventually, texts};

const HOSTILE: [char; 3] = ['\u{1b}', '\u{9b}', '\u{202e}'];

async fn no_output_can_drive_a_terminal(db: Db) {
    let db = db.migrated().await;
    let odd = String::from_iter(HOSTILE);
    let id = db.enqueue([Message::new(&*odd, odd.clone()).key(&*odd).header(&*odd, &*odd)]).await[0];
    let show = format!("show {id}");
    let commands = [
        "list",
        "list --json",
        "status",
        "status --json",
        &show,
        &format!("{show} --json"),
        &format!("resume {odd}"),
    ];
    for command in commands.into_iter().chain([&*odd, &format!("pause a{odd} --log-format json")]) {
        let output = db.run(command).await;
        assert!(!output.stdout.contains(HOSTILE) && !output.stderr.contains(HOSTILE), "{output:?}");
    }
    assert_eq!(db.run("list --json").await.json()[0]["key"], odd);
    let sent = db.run("relay --publish stdout: --until-empty").await;
    assert!(!sent.stdout.contains(HOSTILE));
    assert_eq!(sent.json()["payload"], odd);
}

async fn each_topic_has_a_series_of_its_own(db: Db) {
    let db = db.migrated().await;
    let topics = [r"back\", r"back\\", r#"back\""#, "back\"", "escape\u{1b}"];
    db.enqueue(topics.map(|topic| Message::new(topic, ""))).await;
    let relay = db.spawn("relay --publish stdout: --listen 127.0.0.1:0");
    let series = async || {
        Vec::from_iter(
            relay
                .get("/metrics")
                .await
                .1
                .lines()
                .filter(|line| line.starts_with("outbox_published_total{"))
                .map(str::to_owned),
        )
    };
    eventually("all are counted", async || series().await.len() == topics.len()).await;
    assert_eq!(HashSet::<String>::from_iter(series().await).len(), topics.len());
    assert!(!relay.get("/metrics").await.1.contains(HOSTILE));
}

async fn a_very_long_event_id_is_listed(db: Db) {
    let db = db.migrated().await;
    db.sql(&format!("INSERT INTO outbox (topic, event_id) VALUES ('t', '{}')", "e".repeat(70_000))).await;
    assert_eq!(db.run("list").await.ok().lines().count(), 2);
}

on!([sqlite]: no_output_can_drive_a_terminal, each_topic_has_a_series_of_its_own, a_very_long_event_id_is_listed);

async fn a_list_ends_when_its_reader_has_left(db: Db) {
    let db = db.migrated().await;
    db.fill("t", 0..50_000, 10).await;
    let (left, stdout) = std::io::pipe().unwrap();
    drop(left);
    let mut list = crate::support::outbox(&format!("list --limit 0 --database {}", db.url));
    assert!(list.stdout(stdout).status().await.unwrap().success());
    let sessions = "pg_stat_activity WHERE application_name = 'txoutbox' AND datname = current_database()";
    eventually("its statistics are in", async || db.count(sessions).await == 0).await;
    let read =
        db.int("SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE relname = 'outbox'").await;
    assert!((1000..10_000).contains(&read), "{read} rows were read");
}
on!([postgres]: a_list_ends_when_its_reader_has_left);

/// What one database or another would read as an escape, if it were let.
const BACKSLASHES: [&str; 6] = [r"C:\new\101", r"a\\b", r"\x41", r#"{"a": "\"\n\u00e9"}"#, "it's é 🦀", r"\"];

async fn the_manuals_insert_keeps_any_text(db: Db) {
    let db = db.migrated().await;
    let page = include_str!("../../../../docs/databases/table.md");
    let (_, block) = code_blocks(page).find(|(language, _)| *language == "sql").unwrap();
    let label = db.pick(["-- PostgreSQL\n", "-- MySQL and MariaDB\n", "-- SQLite\n"]);
    let insert = block.split_once(label).unwrap().1.lines().next().unwrap();
    with_pool!(db, |_, pool| {
        for text in BACKSLASHES {
            sqlx::query(insert).bind(text).execute(pool).await.unwrap();
        }
    });
    // Many drivers write the value into the statement, as a literal with no type.
    for text in BACKSLASHES {
        let escaped = db.pick([text.to_owned(), text.replace('\\', r"\\"), text.to_owned()]);
        db.sql(&insert.replace(db.pick(["$1", "?", "?"]), &format!("'{}'", escaped.replace('\'', "''"))))
            .await;
    }
    assert_eq!(texts(&db.drain().await), BACKSLASHES.repeat(2));
}
on!([postgres, mysql, mariadb, sqlite]: the_manuals_insert_keeps_any_text);

async fn our_sql_functions_keep_any_text(db: Db) {
    let db = db.migrated().await;
    db.run("create-slot").await.ok();
    let calls = [
        "SELECT outbox_enqueue('t', $1, 'k')",
        "SELECT outbox_enqueue_once('t', $1, gen_random_uuid(), 'k')",
        "SELECT outbox_emit('t', $1, 'k')",
    ];
    for call in calls {
        for text in BACKSLASHES {
            sqlx::query(call).bind(text).execute(db.pg()).await.unwrap();
        }
        for text in BACKSLASHES {
            db.sql(&call.replace("$1", &format!("$text${text}$text$"))).await;
        }
    }
    let sent = db.payloads("--source cdc").await;
    db.run("remove-slot --force").await.ok();
    assert_eq!(sent, BACKSLASHES.repeat(2 * calls.len()));
}
on!([postgres]: our_sql_functions_keep_any_text);
