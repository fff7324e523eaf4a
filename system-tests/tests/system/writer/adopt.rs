//! Feeding ours from outbox tables of other shapes.

use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};

use crate::support::{Db, Kind, SECOND, assert_complete_and_ordered, text, texts};

const ID: &str = "0189ab00-0000-7000-8000-00000000000a";

pub(crate) async fn create(db: &Db, name: &str, columns: &str) {
    let types = db.pick([
        ["bigserial", "uuid", "jsonb", "timestamptz"],
        ["BIGINT AUTO_INCREMENT", "CHAR(36)", "JSON", "DATETIME(6)"],
        ["INTEGER", "TEXT", "TEXT", "TEXT"],
    ]);
    let columns = ["SERIAL", "UUID", "JSON", "TIME"]
        .iter()
        .zip(types)
        .fold(columns.to_owned(), |columns, (word, own)| columns.replace(word, own));
    db.sql(&format!("CREATE TABLE {name} ({columns})")).await;
}

async fn the_usual_shapes_need_no_map(db: Db) {
    let shapes = [
        (
            "id SERIAL PRIMARY KEY, topic text, payload JSON, created_at TIME, published_at TIME",
            format!("(topic, payload) VALUES ('orders', '{{\"eventId\": \"{}\"}}')", ID.to_uppercase()),
            ("orders", None, None),
        ),
        (
            "id SERIAL PRIMARY KEY, event_id UUID, aggregate_id bigint, event_type text, payload JSON, created_at TIME, published_at TIME",
            format!("(event_id, aggregate_id, event_type, payload) VALUES ('{ID}', 42, 'Paid', '{{}}')"),
            ("Paid", Some("42"), Some("Paid")),
        ),
        (
            "id UUID PRIMARY KEY, aggregate_type text, aggregate_id text, event_type text, payload JSON, created_at TIME",
            format!("VALUES ('{ID}', 'order', 'é', 'Paid', '{{}}', NULL)"),
            ("order", Some("é"), Some("Paid")),
        ),
        (
            "id UUID PRIMARY KEY, aggregatetype varchar(255), aggregateid varchar(255), type varchar(255), payload JSON",
            format!("VALUES ('{ID}', 'Order', '42', 'Paid', '{{}}')"),
            ("outbox.event.Order", Some("42"), Some("Paid")),
        ),
    ];
    for (position, (columns, row, expected)) in shapes.into_iter().enumerate() {
        let table = format!("old_{position}");
        create(&db, &table, columns).await;
        // Once as a row that was waiting, and once through the trigger.
        db.sql(&format!("INSERT INTO {table} {row}")).await;
        db.run(&format!("adopt {table}")).await.ok();
        for _ in 0..2 {
            let events = db.drain().await;
            let [event] = &events[..] else { panic!("{events:?}") };
            assert_eq!((event.id(), (event.topic(), event.key(), event.event_type())), (ID, expected));
            assert!(event.json::<serde_json::Value>().unwrap().is_object());
            assert_eq!(event.header("id"), (position == 3).then_some(ID));
            db.sql(&format!("DELETE FROM outbox; DELETE FROM {table}; INSERT INTO {table} {row}")).await;
        }
        db.sql("DELETE FROM outbox").await;
    }
}

async fn no_row_fails_its_writer_or_goes_missing(db: Db) {
    let db = db.migrated().await;
    create(
        &db,
        "old",
        "id SERIAL PRIMARY KEY, topic text, message_key text, payload text, headers text, published_at TIME",
    )
    .await;
    let repeated = format!("('t', NULL, '{{\"eventId\": \"{ID}\", \"n\": N}}')");
    let odd = format!(
        "INSERT INTO old (topic, message_key, payload) VALUES (NULL, NULL, 'no topic'), ('t', 'N{}', 'long key'), ('t', NULL, NULL),
         ('t', NULL, '{{'), ('t', NULL, '{{\"eventId\": \"nonsense\"}}'), ('t', NULL, '{{\"eventId\": 7}}'), {repeated}, {repeated}",
        "k".repeat(300)
    );
    db.sql(&odd.replace(": N", ": 1").replace("'Nk", "'1k")).await;
    db.sql("INSERT INTO old (topic, payload, published_at) VALUES ('t', 'sent long ago', '2020-01-01')")
        .await;
    db.run("adopt OLD --map headers=headers").await.ok();
    db.sql(&odd.replace(": N", ": 2").replace("'Nk", "'2k")).await;
    let nested = "[".repeat(200) + &"]".repeat(200);
    db.sql(&format!(
        "INSERT INTO old (topic, payload, headers) VALUES ('t', '{nested}', '{{\"h\": \"kept\"}}')"
    ))
    .await;
    let events = db.drain().await;
    assert_eq!(events.iter().find_map(|event| event.header("h")), Some("kept"));
    assert_eq!(
        (
            events.len(),
            events.iter().filter(|event| event.id() == ID).count(),
            db.status().await.backlog.dead
        ),
        (13, 1, 4)
    );
}

async fn nothing_is_missed_or_reordered_under_writes(db: Db) {
    let db = db.migrated().await;
    create(&db, "old", "id SERIAL PRIMARY KEY, destination text, account text, body text").await;
    let insert = async |range| {
        let rows = Db::numbers(range);
        db.sql(&format!("INSERT INTO old (destination, account, body) SELECT 't', concat('k', n % 7), concat(n, '') FROM {rows} ORDER BY n")).await;
    };
    insert(0..6000).await;
    db.run("adopt old").await.fails(2, "--map topic=COLUMN");
    let adopt = "adopt old --map topic=destination --map KEY=account --map payload=body";
    let config = db.file("outbox.toml", "map = ['topic=destination', 'key=account', 'payload=body']");
    let again = format!("adopt old --config {config}");
    let relay = db.spawn(&format!("relay --publish stdout: --config {config}"));
    let written = AtomicI64::new(6000);
    let adopted = AtomicBool::new(false);
    let writer = async {
        while !adopted.load(SeqCst) {
            let from = written.fetch_add(20, SeqCst);
            insert(from..from + 20).await;
            tokio::time::sleep(SECOND / 100).await;
        }
    };
    tokio::join!(writer, async {
        (db.run(adopt).await.ok(), db.run(&again).await.ok(), adopted.store(true, SeqCst))
    });
    // Rows of one statement have one time, except on PostgreSQL, where a long one blocks nobody.
    assert!(
        db.int("SELECT max(n) FROM (SELECT count(*) AS n FROM outbox GROUP BY created_at) batches").await
            < 5000
    );
    db.drained().await;
    let lines = relay.stop().await.ok();
    let events = lines.lines().map(|line| {
        let line: serde_json::Value = serde_json::from_str(line).unwrap();
        let field = |name: &str| line[name].as_str().unwrap().to_owned();
        txoutbox::Event::new(field("event_id"), "t").with_key(field("key")).with_payload(field("payload"))
    });
    assert_complete_and_ordered(&events.collect::<Vec<_>>(), written.load(SeqCst), 7);
}

async fn it_can_be_printed_and_undone(db: Db) {
    let db = db.migrated().await;
    create(&db, "old", "id SERIAL PRIMARY KEY, topic text, payload text").await;
    let insert = async |payload: &str| {
        db.sql(&format!("INSERT INTO old (topic, payload) VALUES ('t', '{payload}')")).await
    };
    insert("waiting").await;
    let script = db.run("adopt old --print").await.ok();
    assert_eq!(db.count("outbox").await, 0);
    db.sql(&script.replace("DELIMITER //\n", "").replace("DELIMITER ;\n", "").replace("//\n", ";\n")).await;
    insert("fed").await;
    db.run("adopt old --undo").await.ok();
    insert("not fed").await;
    db.run("adopt old --skip-existing").await.ok();
    insert("fed again").await;
    let events = db.drain().await;
    assert_eq!(
        (texts(&events).len(), text(&events[0]), text(&events[2])),
        (3, "waiting".into(), "fed again".into())
    );
}

async fn adopting_again_changes_the_mapping_and_repeats_nothing(db: Db) {
    let db = db.migrated().await;
    create(&db, "old", "id SERIAL PRIMARY KEY, topic text, account text, payload text").await;
    for options in ["", "--map message_key=account"] {
        db.run(&format!("adopt old {options}")).await.ok();
        db.sql("INSERT INTO old (topic, account) VALUES ('t', 'a')").await;
    }
    let mut keys: Vec<_> = db.drain().await.iter().map(|event| event.key().map(str::to_owned)).collect();
    keys.sort();
    assert_eq!(keys, [None, Some("a".to_owned())]);
}

async fn an_adoption_that_is_killed_at_any_point_is_finished_by_the_next(db: Db) {
    let db = db.migrated().await;
    create(&db, "old", "id SERIAL PRIMARY KEY, topic text, message_key text, payload text").await;
    let mut written = 0;
    // Each try lives longer than the last, until one gets through.
    for millis in (0..40).map(|step| (5.0 * 1.3f64.powi(step)) as u32) {
        let rows = Db::numbers(written..written + 100);
        db.sql(&format!("INSERT INTO old (topic, message_key, payload) SELECT 't', concat('k', n % 7), concat(n, '') FROM {rows} ORDER BY n")).await;
        written += 100;
        let tried = tokio::time::timeout(SECOND / 1000 * millis, db.run("adopt old")).await;
        if tried.is_ok_and(|output| output.code == Some(0)) {
            break;
        }
    }
    let events = db.drain().await;
    assert_complete_and_ordered(&events, written, 7);
    assert_eq!(events.len() as i64, written);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn waiting_rows_with_random_ids_keep_their_order_on_postgres() {
    let db = Db::new(Kind::Postgres).await;
    create(&db, "old", "id UUID PRIMARY KEY, aggregatetype text, aggregateid text, payload text").await;
    for from in (0..100).step_by(10) {
        db.sql(&format!("INSERT INTO old SELECT gen_random_uuid(), 't', 'k' || n % 2, n FROM generate_series({from}, {from} + 9) n")).await;
    }
    db.run("adopt old").await.ok();
    assert_complete_and_ordered(&db.drain().await, 100, 2);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_table_in_another_mysql_database_feeds_ours() {
    for kind in [Kind::MySql, Kind::MariaDb] {
        // The other has an outbox too, which must get nothing.
        let db = Db::new(kind).await;
        let other = Db::new(kind).await;
        create(&other, "old", "id SERIAL PRIMARY KEY, topic text, message_key text, payload text").await;
        let insert =
            async |payload| other.sql(&format!("INSERT INTO old VALUES (NULL, 't', 'k', '{payload}')")).await;
        let adopt = format!("adopt {}.old", other.url.rsplit('/').next().unwrap());
        insert("waiting").await;
        db.run(&adopt).await.ok();
        insert("fed").await;
        db.run(&format!("{adopt} --undo")).await.ok();
        insert("undone").await;
        assert_eq!(
            (texts(&db.drain().await), other.count("outbox").await),
            (vec!["waiting".into(), "fed".into()], 0)
        );
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_repeated_id_that_its_snapshot_does_not_show_fails_no_writer() {
    let db = Db::new(Kind::Postgres).await;
    create(&db, "old", "id SERIAL PRIMARY KEY, event_id UUID, topic text, payload text").await;
    db.run("adopt old").await.ok();
    for level in ["REPEATABLE READ", "SERIALIZABLE"] {
        let insert = format!("INSERT INTO old (event_id, topic) VALUES (md5('{level}')::uuid, 't')");
        let mut writer = db
            .pg()
            .begin_with(sqlx::AssertSqlSafe(format!("BEGIN ISOLATION LEVEL {level}; SELECT 1")))
            .await
            .unwrap();
        db.sql(&insert).await;
        sqlx::raw_sql(sqlx::AssertSqlSafe(insert)).execute(&mut *writer).await.unwrap();
        writer.commit().await.unwrap();
    }
    assert_eq!(db.drain().await.len(), 4);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn tables_of_one_name_in_two_schemas_are_adopted_apart() {
    let db = Db::new(Kind::Postgres).await;
    db.sql("CREATE TABLE old (id serial, topic text, payload text); CREATE SCHEMA b; CREATE TABLE b.old (LIKE old INCLUDING ALL)").await;
    for command in ["adopt old", "adopt b.old", "adopt public.old --undo"] {
        db.run(command).await.ok();
    }
    db.sql("INSERT INTO old (topic, payload) VALUES ('t', 'undone'); INSERT INTO b.old (topic, payload) VALUES ('t', 'fed')").await;
    assert_eq!(texts(&db.drain().await), ["fed"]);
}

on_every_database!(
    adopting_again_changes_the_mapping_and_repeats_nothing,
    an_adoption_that_is_killed_at_any_point_is_finished_by_the_next,
    the_usual_shapes_need_no_map,
    no_row_fails_its_writer_or_goes_missing,
    nothing_is_missed_or_reordered_under_writes,
    it_can_be_printed_and_undone,
);
