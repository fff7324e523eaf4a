//! Change data capture on tables that change, and on rows that are odd.

use serde_json::json;

use crate::database::cdc::{database, reading};
use crate::support::{Db, Kind, assert_complete_and_ordered, eventually, texts, unique};

const DEBEZIUM: &str =
    "CREATE TABLE outboxevent (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), aggregatetype text DEFAULT 't',
                        aggregateid text DEFAULT 'k0', payload text)";
const SOURCE: &str = "--source cdc --source-table outboxevent";

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_renamed_column_stops_the_stream_and_loses_nothing() {
    let (db, endpoint, _server) = database().await;
    db.sql(DEBEZIUM).await;
    let relay = reading(&db, &format!("--source-table outboxevent --publish {}", endpoint.url)).await;
    db.sql("INSERT INTO outboxevent (payload) VALUES ('before')").await;
    db.sql("INSERT INTO outboxevent (payload) VALUES ('with it'); ALTER TABLE outboxevent RENAME payload TO body;
            INSERT INTO outboxevent (body) VALUES ('after')").await;
    relay.wait().await.fails(1, "lacks the column payload");
    assert_eq!(texts(&endpoint.events())[0], "before");
    assert_eq!(db.payloads(&format!("{SOURCE} --map payload=body")).await, ["with it", "after"]);

    // The table could do without a key, so only the record of the mapping shows that it had one.
    db.sql(
        "ALTER TABLE outboxevent RENAME aggregateid TO account; INSERT INTO outboxevent (body) VALUES ('x')",
    )
    .await;
    db.run(&format!("relay --publish stdout: {SOURCE} --map payload=body"))
        .await
        .fails(1, "--map message_key=COLUMN");
    assert_eq!(db.relayed(&format!("{SOURCE} --map payload=body,key=account")).await[0]["key"], "k0");

    db.sql("ALTER TABLE outboxevent DROP body, ADD body text GENERATED ALWAYS AS ('x') STORED; INSERT INTO outboxevent DEFAULT VALUES").await;
    db.run(&format!("relay --publish stdout: {SOURCE} --map payload=body,key=account"))
        .await
        .fails(1, "lacks the column body");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_key_in_both_tables_keeps_the_order_of_the_log_through_a_failure() {
    let (db, endpoint, _server) = database().await;
    db.sql(DEBEZIUM).await;
    db.run("create-slot --source-table outboxevent").await.ok();
    for n in 0..6 {
        db.sql(&match n % 2 {
            0 => format!("INSERT INTO outboxevent (payload) VALUES ('{n}')"),
            _ => format!("SELECT outbox_enqueue('t', '{n}', 'k0')"),
        })
        .await;
    }
    endpoint.answer(|_| 500);
    let _relay = reading(&db, &format!("--source-table outboxevent --publish {}", endpoint.url)).await;
    eventually("all are parked", async || db.count("outbox WHERE state = 1").await == 6).await;
    endpoint.answer(|_| 200);
    assert_complete_and_ordered(&endpoint.receives(6).await, 6, 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_source_table_is_read_as_adoption_reads_it() {
    let (db, _, _server) = database().await;
    // The first is read from the log in binary, and the second, for its enum and domain, as text.
    for (status, body) in [("char(8)", "jsonb"), ("progress", "document")] {
        db.sql(&format!(
            "DROP TABLE IF EXISTS old; DROP TYPE IF EXISTS progress, document; DELETE FROM outbox;
             CREATE TYPE progress AS ENUM ('NEW', 'SENT'); CREATE DOMAIN document AS jsonb;
             CREATE TABLE old (id bigserial PRIMARY KEY, body {body}, status {status}, run_at timestamptz)"
        ))
        .await;
        let insert = r#"INSERT INTO old (body, status, run_at) VALUES ('{"order": {"id": 7}}', 'NEW', '2020-01-01Z'),
                        ('{}', 'SENT', NULL), ('{}', 'NEW', '2090-01-01 00:00:00.5Z'), ('{}', 'NEW', 'infinity')"#;
        db.sql(insert).await;
        let shape =
            "--source-table old --map topic='orders',payload=body,key=body.order.id,deliver_at=run_at";
        db.run(&format!("create-slot {shape}")).await.fails(2, "--map waiting=status=VALUE");
        let shape = format!("{shape},waiting=status=NEW");
        assert!(
            db.run(&format!("create-slot {shape}")).await.ok().contains("Rows to send: 3. Taken as sent: 1.")
        );
        db.sql(insert).await;
        let sent = db.relayed(&format!("--source cdc {shape}")).await;
        let fields: Vec<_> = sent
            .iter()
            .map(|event| json!([event["topic"], event["key"], event["payload"], event["headers"]]))
            .collect();
        assert_eq!(
            fields,
            vec![json!(["orders", "7", r#"{"order": {"id": 7}}"#, {"content-type": "application/json"}]); 2]
        );
        assert_eq!(db.count("outbox WHERE deliver_at = '2090-01-01 00:00:00.5Z'").await, 2);
        assert_eq!(db.status().await.backlog.scheduled, 4);
        db.run("remove-slot").await.ok();
    }
    db.sql("CREATE TABLE large (id bigserial, topic text, payload oid)").await;
    db.run("create-slot --source-table large").await.fails(1, "large object");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn rows_that_are_huge_or_malformed_die_alone_in_little_memory() {
    let (db, endpoint, _server) = database().await;
    let relay = reading(&db, &format!("--publish {}", endpoint.url)).await;
    db.sql(
        "INSERT INTO outbox (topic, payload) VALUES ('t', repeat(repeat('x', 1000), 540000)::bytea);
         INSERT INTO outbox (topic, headers) SELECT 't', jsonb_build_object('v', 1, 'w', repeat('x', 200000)) FROM generate_series(1, 1100);
         SELECT outbox_enqueue('t', 'next')",
    )
    .await;
    assert_eq!(texts(&endpoint.receives(1).await), ["next"]);
    db.backlog_becomes("they are dead", |backlog| backlog.dead == 1101).await;
    assert!(relay.memory("VmHWM") < 130, "{} MiB", relay.memory("VmHWM"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_key_that_is_not_utf8_dies_alone_for_polling_and_cdc() {
    let (db, _, _server) = database().await;
    let name = unique("ascii");
    db.sql(&format!("CREATE DATABASE {name} ENCODING 'SQL_ASCII' TEMPLATE template0")).await;
    let db = Db::connect(Kind::Postgres, &db.url.replace(&db.name(), &name), db.folder).migrated().await;
    for (round, source) in [(1, "poll"), (2, "cdc")] {
        db.relayed(&format!("--source {source}")).await;
        db.sql(&format!(r"INSERT INTO outbox (topic, message_key, payload) VALUES ('t', E'{round}\xff', 'bad'), ('t', 'é', 'good')")).await;
        assert_eq!(db.payloads(&format!("--source {source}")).await, ["good"]);
        let dead = db.run("list --state dead --json").await.json();
        assert_eq!(
            (dead.as_array().unwrap().len(), &dead[0]["last_error"]),
            (round, &json!("message_key is not UTF-8 text"))
        );
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_payload_that_the_json_lacks_is_dead_in_the_log_too() {
    let (db, _, _server) = database().await;
    db.sql(DEBEZIUM).await;
    db.run("create-slot --source-table outboxevent --map payload=payload.data").await.ok();
    db.sql(r#"INSERT INTO outboxevent (aggregateid, payload) VALUES ('a', '{"data": "x"}'), ('b', '{"other": 1}')"#).await;
    assert_eq!(db.payloads(&format!("{SOURCE} --map payload=payload.data")).await, ["x"]);
    assert_eq!(db.count("outbox WHERE last_error LIKE '%lacks the member%'").await, 1);
}
