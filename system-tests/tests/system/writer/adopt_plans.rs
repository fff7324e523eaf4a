//! Adoption says what it understood, refuses to guess, and notices when it stops working.

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::support::{Db, Kind, PrivateServer, address_of, eventually, with_address};
use crate::writer::adopt::create;

async fn only_waiting_rows_are_sent_however_they_are_marked(db: Db) {
    let cases = [
        ("processed_at TIME", "'2020-01-01 00:00:00'", "NULL", ""),
        ("published boolean NOT NULL", "true", "false", "--map published_at=published"),
        ("is_sent boolean", "true", "false", ""),
        ("status varchar(9) NOT NULL", "'SENT'", "'Retry'", "--map waiting=status=NEW|RETRY"),
        ("needs_work boolean", "false", "true", "--map waiting=needs_work"),
    ];
    for (place, (marker, sent, waiting, map)) in cases.into_iter().enumerate() {
        let table = format!("old{place}");
        create(&db, &table, &format!("id SERIAL PRIMARY KEY, topic text, payload text, {marker}")).await;
        let columns = format!("topic, payload, {}", marker.split(' ').next().unwrap());
        let insert = format!(
            "INSERT INTO {table} ({columns}) VALUES ('t', 'sent', {sent}), ('t', 'waiting', {waiting}), ('t', 'sent', {sent})"
        );
        db.sql(&insert).await;
        let said = db.run(&format!("adopt {table} {map}")).await.ok();
        db.sql(&insert).await;
        assert_eq!(db.payloads("").await, ["waiting"; 2], "{marker}");
        assert!(said.contains("Rows to send: 1. Taken as sent: 2."), "{said}");
    }
}

async fn a_column_that_may_matter_is_asked_about_before_anything_changes(db: Db) {
    create(&db, "old", "id SERIAL PRIMARY KEY, topic text, payload text, state integer, available_at TIME")
        .await;
    db.sql("INSERT INTO old (topic, payload, state) VALUES ('t', 'x', 2)").await;
    db.run("adopt old").await.fails(2, "--map waiting=state=VALUE");
    db.run("adopt old --map waiting=").await.fails(2, "--map deliver_at=available_at");
    assert!(db.try_sql("SELECT 1 FROM outbox").await.is_err());
    db.run("adopt old --map waiting= --map deliver_at=").await.ok();
    assert_eq!(db.payloads("").await, ["x"]);
}

async fn a_map_can_say_constants_paths_and_times(db: Db) {
    create(&db, "old", "id SERIAL PRIMARY KEY, body JSON, run_at TIME").await;
    let insert = r#"INSERT INTO old (body, run_at) VALUES ('{"order": {"id": 7}, "kind": "Paid"}', '2020-01-01 00:00:00'),
                    ('{"order": {"id": "later"}}', '2090-01-01 00:00:00'), ('[]', NULL)"#;
    db.sql(insert).await;
    db.run("adopt old --map topic='orders',payload=body,key=body.order.id,event_type=body.kind,deliver_at=run_at").await.ok();
    db.sql(insert).await;
    let fields =
        |event: &serde_json::Value| json!([event["topic"], event["key"], event["event_type"]]).to_string();
    let mut sent: Vec<_> = db.relayed("").await.iter().map(fields).collect();
    sent.sort();
    assert_eq!(sent, [[r#"["orders","7","Paid"]"#; 2], [r#"["orders",null,null]"#; 2]].concat());
    assert_eq!(db.status().await.backlog.scheduled, 2);
}

async fn a_status_a_key_headers_and_a_zero_time_are_asked_about(db: Db) {
    let columns = "id SERIAL PRIMARY KEY, topic text, payload text, processed_at timestamp NULL, status text, partition_key text, headers text, note text";
    create(&db, "a", &columns.replace("timestamp", db.pick(["timestamp", "datetime", "datetime"]))).await;
    db.sql("INSERT INTO a (topic, payload, processed_at) VALUES ('t', 'null', NULL), ('t', 'zero', '0001-01-01 00:00:00')").await;
    db.run("adopt a").await.fails(2, "--map waiting=status=VALUE");
    db.run("adopt a --map published_at=processed_at").await.fails(2, "--map message_key=partition_key");
    db.run("adopt a --map published_at=processed_at,key=").await.fails(2, "--map headers=headers");
    db.run("adopt a --map published_at=processed_at,key=,headers=")
        .await
        .fails(2, "NULL|0001-01-01 00:00:00");
    let mut adopt =
        crate::support::outbox(&format!("adopt a --map key=,headers= --database {} --map", db.url));
    let said = crate::support::Process::spawn(adopt.arg("waiting=processed_at=NULL|0001-01-01 00:00:00"))
        .wait()
        .await
        .ok();
    assert!(
        said.contains("Rows to send: 2") && said.contains("left out: status, partition_key, headers, note"),
        "{said}"
    );
}

async fn a_payload_that_the_json_lacks_is_dead_and_no_tombstone(db: Db) {
    create(&db, "old", "id SERIAL PRIMARY KEY, topic text, body text").await;
    let insert = r#"INSERT INTO old (topic, body) VALUES ('t', '{"data": "x"}'), ('t', '{"other": 1}'), ('t', 'no JSON')"#;
    db.sql(insert).await;
    let said = db.run("adopt old --map payload=body.data,key=body.ordr").await.ok();
    assert!(said.contains("NO ROW HAS body.ordr") && !said.contains("HAS body.data"), "{said}");
    db.sql(insert).await;
    assert_eq!(db.payloads("").await, ["x"; 2]);
    assert_eq!(db.count("outbox WHERE last_error LIKE '%lacks the member%'").await, 4);
}

async fn a_table_that_was_rebuilt_is_reported_until_it_is_adopted_again(db: Db) {
    let columns = "id SERIAL PRIMARY KEY, topic text, payload text";
    create(&db, "old", columns).await;
    db.run("adopt old").await.ok();
    let relay = db.spawn("relay --publish stdout: --listen 127.0.0.1:0");
    create(&db, "rebuilt", columns).await;
    db.sql("DROP TABLE old; ALTER TABLE rebuilt RENAME TO old").await;
    let fix = "run `outbox adopt";
    assert!(db.run("doctor").await.fails(1, "found a problem").stdout.contains(fix));
    assert!(db.run("status").await.ok().contains(fix));
    relay.logs(fix).await;
    eventually("it is in the metrics", async || relay.metric("outbox_problems").await == 1.0).await;
    relay.stop().await.ok();

    db.sql("INSERT INTO old (topic, payload) VALUES ('t', 'meanwhile')").await;
    db.run("adopt old").await.ok();
    assert_eq!(db.payloads("").await, ["meanwhile"]);
    assert!(db.status().await.problems.is_empty());
    db.sql("DROP TABLE old").await;
    db.run("adopt old --undo").await.ok();
    assert!(db.status().await.problems.is_empty());
}

on!([postgres, mysql, mariadb, sqlite]:
    only_waiting_rows_are_sent_however_they_are_marked,
    a_column_that_may_matter_is_asked_about_before_anything_changes,
    a_map_can_say_constants_paths_and_times,
    a_status_a_key_headers_and_a_zero_time_are_asked_about,
    a_payload_that_the_json_lacks_is_dead_and_no_tombstone,
    a_table_that_was_rebuilt_is_reported_until_it_is_adopted_again,
);

async fn a_large_object_is_sent_as_its_content(db: Db) {
    db.sql("CREATE TABLE old (id bigserial PRIMARY KEY, topic text, payload oid)").await;
    let insert = "INSERT INTO old (topic, payload) VALUES ('t', lo_from_bytea(0, 'content')), ('t', 1)";
    db.sql(insert).await;
    db.run("adopt old").await.ok();
    db.sql(insert).await;
    assert_eq!(db.payloads("").await, ["content"; 2]);
    assert_eq!(db.count("outbox WHERE last_error LIKE '%large object is missing%'").await, 2);
}

async fn a_row_that_moves_to_another_partition_is_one_event(db: Db) {
    db.sql(
        "CREATE TABLE old (id bigserial, topic text, payload text, published_at timestamptz) PARTITION BY LIST (published_at);
         CREATE TABLE waiting PARTITION OF old FOR VALUES IN (NULL); CREATE TABLE sent PARTITION OF old DEFAULT",
    )
    .await;
    db.run("adopt old").await.ok();
    db.sql("INSERT INTO old (topic, payload) VALUES ('t', 'once'); UPDATE old SET published_at = now()")
        .await;
    assert_eq!(db.payloads("").await, ["once"]);
}

async fn a_child_table_that_the_trigger_would_miss_is_named(db: Db) {
    db.sql("CREATE TABLE old (id serial PRIMARY KEY, topic text, payload text)").await;
    db.run("adopt old").await.ok();
    db.sql("CREATE TABLE child () INHERITS (old)").await;
    assert!(db.status().await.problems[0].contains("child table"));
    db.run("adopt old").await.fails(2, "child inherits from old");
}

on!([postgres]: a_child_table_that_the_trigger_would_miss_is_named, a_large_object_is_sent_as_its_content, a_row_that_moves_to_another_partition_is_one_event);

/// MySQL cannot replace a trigger in one step, so the connection may end between any two.
async fn adopting_again_misses_no_row_if_its_last_step_fails(db: Db) {
    create(&db, "old", "id SERIAL PRIMARY KEY, topic text, payload text").await;
    db.run("adopt old").await.ok();
    let link = garbling_link(address_of(&db.url), "_feed` AFTER INSERT").await;
    let cut_short =
        db.run(&format!("adopt old --database {}?ssl-mode=disabled", with_address(&db.url, link))).await;
    cut_short.fails(1, "syntax");
    db.sql("INSERT INTO old (topic, payload) VALUES ('t', 'meanwhile')").await;
    assert_eq!(db.status().await.problems.len(), 1);
    db.run("adopt old").await.ok();
    assert_eq!(db.payloads("").await, ["meanwhile"]);
}
on!([mysql, mariadb]: adopting_again_misses_no_row_if_its_last_step_fails);

/// A proxy that garbles these words on their way to the server, so that a script ends at their statement.
async fn garbling_link(target: String, words: &'static str) -> std::net::SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let (mut from_client, mut to_client) = client.into_split();
            let (mut from_server, mut to_server) = TcpStream::connect(&target).await.unwrap().into_split();
            tokio::spawn(async move { tokio::io::copy(&mut from_server, &mut to_client).await });
            tokio::spawn(async move {
                let mut buffer = vec![0; 1 << 20];
                while let length @ 1.. = from_client.read(&mut buffer).await? {
                    if let Some(at) =
                        buffer[..length].windows(words.len()).position(|window| window == words.as_bytes())
                    {
                        buffer[at + words.len() - 1] = b'X';
                    }
                    to_server.write_all(&buffer[..length]).await?;
                }
                std::io::Result::Ok(())
            });
        }
    });
    address
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn mysql_as_clouds_run_it_works_or_names_the_setting() {
    let server = PrivateServer::new("mysql");
    let db = Db::on_server(Kind::MySql, &server.variable("TEST_MYSQL_URL")).await;
    create(&db, "old", "id SERIAL PRIMARY KEY, topic text, payload text").await;
    db.sql("SET GLOBAL sql_require_primary_key = ON; INSERT INTO old (topic, payload) VALUES ('t', 'x')")
        .await;
    let adopt = format!("adopt old --database {}", db.role().await.1);
    db.run(&adopt).await.fails(1, "log_bin_trust_function_creators");
    db.sql("SET GLOBAL log_bin_trust_function_creators = ON").await;
    db.run(&adopt).await.ok();
    assert_eq!(db.payloads("").await, ["x"]);
}
