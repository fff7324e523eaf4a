//! Messages that are written to PostgreSQL's log, and to no table.

mod parking;
mod secrets;

use sqlx::{AssertSqlSafe, Connection, PgConnection};
use txoutbox::Message;
use txoutbox::postgres::diesel_async::AsyncPgConnection;
use txoutbox::postgres::diesel_async::pooled_connection::{AsyncDieselConnectionManager, deadpool};
use txoutbox::postgres::{Begin, PgOutbox, Postgres, deadpool_postgres, sea_orm, tokio_postgres};

use crate::database::cdc::{database, reading};
use crate::support::{Db, SECOND, assert_complete_and_ordered, begin, commit, eventually, texts, unique};

async fn refusal(connection: &mut PgConnection, sql: &str) -> String {
    sqlx::raw_sql(AssertSqlSafe(sql)).execute(connection).await.unwrap_err().to_string()
}

async fn connected_with(db: &Db, grants: &str) -> PgConnection {
    let role = unique("role");
    let mut url = url::Url::parse(&db.url).unwrap();
    db.sql(&format!("CREATE ROLE {role} LOGIN PASSWORD 'secret'; {}", grants.replace("ROLE", &role))).await;
    url.set_username(&role).and(url.set_password(Some("secret"))).unwrap();
    PgConnection::connect(url.as_str()).await.unwrap()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn it_sends_what_enqueue_would_and_writes_no_row() {
    let (db, _, _server) = database().await;
    db.sql(r#"CREATE SCHEMA "Shop-1""#).await;
    let table = "--table Shop-1.events";
    for command in ["migrate", "create-slot"] {
        db.run(&format!("{command} {table}")).await.ok();
    }
    let calls = r#"SELECT F('t', '{"a": "\n é"}', 'k', 'o', 'T', '{"h": "é\""}', lock_key => true);
        SELECT F('t', '{"b":  "\\"}'::json, order_key => 'o'); SELECT F('t', '{"c": 1}'::jsonb, '', 'o', headers => '{"Content-Type": "mine"}');
        SELECT F('t', '\x0041'::bytea, 'o'); SELECT F('t', NULL, 'o'); SELECT F('t', '', 'o'); SELECT F('t', repeat('x', 10485760), 'o');
        SAVEPOINT s; SELECT F('t', 'undone', 'o'); ROLLBACK TO s; SAVEPOINT t; SELECT F('t', 'kept', 'o'); COMMIT;
        BEGIN; SELECT F('t', 'rolled back', 'o'); ROLLBACK"#;
    let mut sent = Vec::new();
    for (function, rows) in [("emit", 0), ("enqueue", 8)] {
        db.sql(&format!("BEGIN; {}", calls.replace("F(", &format!(r#""Shop-1".events_{function}("#)))).await;
        let mut events = db.relayed(&format!("--source cdc {table}")).await;
        events.iter_mut().for_each(|event| assert!(event["event_id"].take().is_string()));
        assert_eq!((events.len(), db.count(r#""Shop-1".events"#).await), (8, rows));
        sent.push(events);
    }
    assert!(sent[0] == sent[1]);

    let mut connection = PgConnection::connect(&db.url).await.unwrap();
    let many_headers = "(SELECT jsonb_object_agg(n, ''::text) FROM generate_series(0, 1000) n)";
    for (arguments, error) in [
        ("'', 'x'", "empty"),
        ("'t', 'x', repeat('k', 256)", "255 bytes"),
        ("'t', repeat('x', 10485761)", "10 MiB"),
        ("'t', 'x', headers => '{\"a\": 1}'", "object of strings"),
        ("'t', 'x', headers => '[]'", "object of strings"),
        (&format!("'t', 'x', headers => {many_headers}"), "1000 entries"),
    ] {
        assert!(
            refusal(&mut connection, &format!(r#"SELECT "Shop-1".events_emit({arguments})"#))
                .await
                .contains(error),
            "{arguments}"
        );
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_key_that_waits_keeps_its_order_among_rows_and_across_relays() {
    let (db, endpoint, _server) = database().await;
    let outbox = PgOutbox::default();
    db.run("create-slot").await.ok();
    let mut transaction = db.pg().begin().await.unwrap();
    for n in 0..6000 {
        let message = Message::new("t", n.to_string()).key(format!("k{}", n % 2));
        if n % 3 == 0 {
            outbox.emit(&mut transaction, message).await
        } else {
            outbox.enqueue(&mut transaction, message).await
        }
        .unwrap();
        if n == 3 {
            transaction.commit().await.unwrap();
            transaction = db.pg().begin().await.unwrap();
        }
    }
    outbox.emit(&mut transaction, Message::new("t", "").deliver_after(3600 * SECOND)).await.unwrap();
    // The first relay parks the first four, while the later rows have their ids already.
    endpoint.refuse("0", 422);
    let relay = format!("relay --source cdc --publish {} --until-empty", endpoint.url);
    db.run(&relay).await.ok();
    transaction.commit().await.unwrap();
    db.run(&relay).await.ok();
    let backlog = db.status().await.backlog;
    assert_eq!((backlog.dead, backlog.held, backlog.scheduled, endpoint.events().len()), (1, 2999, 1, 3000));
    endpoint.answer(|_| 200);
    db.run("retry --all").await.ok();
    db.run(&relay).await.ok();
    assert_complete_and_ordered(&endpoint.events(), 6000, 2);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn it_is_refused_where_nothing_would_read_it() {
    const EMIT: &str = "SELECT outbox_emit('t', 'x')";
    let (db, _, _server) = database().await;
    let mut writer = connected_with(&db, "GRANT INSERT ON outbox TO ROLE").await;
    assert!(refusal(&mut writer, EMIT).await.contains("no replication slot"));
    db.run("create-slot").await.ok();

    let mut open = writer.begin().await.unwrap();
    sqlx::raw_sql(EMIT).execute(&mut *open).await.unwrap();
    db.sql(EMIT).await;
    db.run("remove-slot").await.fails(1, "an open transaction");
    open.commit().await.unwrap();
    db.run("remove-slot").await.fails(1, "2 messages exist only in the log");
    assert_eq!(db.payloads("--source cdc").await, ["x", "x"]);
    eventually("nothing reads the slot", async || db.count("pg_replication_slots WHERE active").await == 0)
        .await;
    db.run("remove-slot").await.ok();
    assert!(refusal(&mut writer, EMIT).await.contains("no replication slot"));
    assert_eq!(
        db.int("SELECT usable_from FROM outbox_schema").await,
        2,
        "relays that cannot read them stay shut out"
    );

    db.run("create-slot").await.ok();
    db.sql("ALTER SYSTEM SET max_slot_wal_keep_size = 0").await;
    eventually("the slot is lost", async || {
        for sql in
            ["SELECT pg_reload_conf(), pg_logical_emit_message(false, '', ''), pg_switch_wal()", "CHECKPOINT"]
        {
            db.sql(sql).await;
        }
        db.count("pg_replication_slots WHERE wal_status = 'lost'").await == 1
    })
    .await;
    assert!(refusal(&mut writer, EMIT).await.contains("no replication slot"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_stranger_can_neither_forge_one_nor_stop_the_stream() {
    let (db, endpoint, _server) = database().await;
    db.run("create-slot").await.ok();
    let mut stranger = connected_with(&db, "").await;
    assert!(refusal(&mut stranger, "SELECT outbox_emit('t', 'x')").await.contains("needs INSERT"));
    assert!(refusal(&mut stranger, "SELECT * FROM outbox_signing").await.contains("permission denied"));
    db.sql("SELECT outbox_emit('t', 'first', 'k')").await;
    let (slot, genuine): (String, Vec<u8>) = sqlx::query_as(
        "SELECT slot_name::text, substring(data FROM 16 + length(slot_name)) FROM pg_replication_slots,
         pg_logical_slot_peek_binary_changes(slot_name, NULL, NULL, 'proto_version', '1', 'publication_names', slot_name, 'messages', 'true')
         WHERE get_byte(data, 0) = ascii('M')",
    )
    .fetch_one(db.pg())
    .await
    .unwrap();
    assert!(genuine.ends_with(b"\0first") && genuine[32] == b'[');
    for content in [&genuine[..], &genuine[..20], b"", &vec![b'x'; 30 << 20]] {
        for (is_transactional, prefix) in [(true, &*slot), (false, &slot), (true, "other")] {
            let emit = sqlx::query("SELECT pg_logical_emit_message($1, $2, $3)::text")
                .bind(is_transactional)
                .bind(prefix)
                .bind(content);
            emit.execute(&mut stranger).await.unwrap();
        }
    }
    db.sql("SELECT outbox_emit('t', 'last', 'k')").await;
    let relayed = db.run(&format!("relay --source cdc --publish {} --until-empty", endpoint.url)).await;
    assert!(relayed.stderr.contains("forged or malformed"), "{relayed:?}");
    assert_eq!(texts(&endpoint.events()), ["first", "last"]);

    assert!(!db.run("doctor").await.stdout.contains("forge"));
    connected_with(&db, "GRANT SELECT ON ALL TABLES IN SCHEMA public TO ROLE").await;
    assert!(db.run("doctor").await.stdout.contains("and so forge one"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn writers_emit_on_through_the_migration_to_version_3() {
    let (db, endpoint, _server) = database().await;
    db.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public").await;
    db.restore_version(2).await;
    db.sql("DELETE FROM outbox").await;
    txoutbox::postgres::create_slot(&PgOutbox::default(), db.pg(), None).await.unwrap();
    db.sql("SELECT outbox_emit('t', '0', 'k0')").await;
    let mut migration = db.spawn("migrate");
    let mut count = 1;
    while !migration.has_ended() {
        db.sql(&format!("SELECT outbox_emit('t', '{count}', 'k0')")).await;
        count += 1;
    }
    migration.wait().await.ok();
    assert_eq!(db.int("SELECT usable_from FROM outbox_schema WHERE version = 3").await, 2);
    let _relay = reading(&db, &format!("--publish {}", endpoint.url)).await;
    db.sql("UPDATE outbox_signing SET secret = DEFAULT").await;
    db.sql(&format!("SELECT outbox_emit('t', '{count}', 'k0')")).await;
    assert_complete_and_ordered(&endpoint.receives(count + 1).await, count as i64 + 1, 1);
}

/// The very first goes by the function, and all others by the short statement.
async fn emit_twice<P: Begin<Postgres>>(pool: P, payload: &'static str) {
    let outbox = PgOutbox::default();
    let mut transaction = begin(&outbox, &pool).await;
    for _ in 0..2 {
        outbox.emit(&mut transaction, Message::new("t", payload).key("é\"").header("h", "\\")).await.unwrap();
    }
    commit(&outbox, &pool, transaction).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn every_driver_emits_each_message_once() {
    let (db, _, _server) = database().await;
    db.run("create-slot").await.ok();
    emit_twice(db.pg().clone(), "sqlx").await;
    let manager = deadpool_postgres::Manager::new(db.url.parse().unwrap(), tokio_postgres::NoTls);
    emit_twice(deadpool_postgres::Pool::builder(manager).build().unwrap(), "tokio-postgres").await;
    let manager = AsyncDieselConnectionManager::<AsyncPgConnection>::new(&db.url);
    emit_twice(deadpool::Pool::builder(manager).build().unwrap(), "diesel").await;
    emit_twice(sea_orm::DatabaseConnection::from(db.pg().clone()), "sea-orm").await;
    let sent = db.relayed("--source cdc").await;
    let expected = ["sqlx", "tokio-postgres", "diesel", "sea-orm"].map(|payload| [payload; 2]);
    assert_eq!(Vec::from_iter(sent.iter().map(|event| event["payload"].clone())), expected.concat());
    assert!(sent.iter().all(|event| event["key"] == "é\"" && event["headers"]["h"] == "\\"), "{sent:?}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn savepoints_between_messages_and_rows_do_not_reorder_them() {
    let (db, endpoint, _server) = database().await;
    db.run("create-slot").await.ok();
    let mut random = fastrand::Rng::with_seed(1);
    for first in (0..1000).step_by(5) {
        let calls = (first..first + 5).map(|n| {
            let call = format!(
                "SELECT outbox_{}('t', '{n}', 'k0');",
                if random.bool() { "emit" } else { "enqueue" }
            );
            if random.bool() { format!("SAVEPOINT s; {call} RELEASE s;") } else { call }
        });
        db.sql(&format!("BEGIN; {} COMMIT", calls.collect::<String>())).await;
    }
    db.run(&format!("relay --source cdc --publish {} --until-empty", endpoint.url)).await.ok();
    assert_complete_and_ordered(&endpoint.events(), 1000, 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_renamed_database_keeps_its_slot_and_a_copy_with_its_name_gets_another() {
    let (db, _, server) = database().await;
    db.run("create-slot").await.ok();
    db.sql("SELECT outbox_emit('t', 'unread', 'k')").await;
    db.pg().close().await;
    let mut owner = PgConnection::connect(&server.variable("TEST_POSTGRES_URL")).await.unwrap();
    let name = db.name();
    for sql in
        [format!("ALTER DATABASE {name} RENAME TO former"), format!("CREATE DATABASE {name} TEMPLATE former")]
    {
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut owner).await.unwrap();
    }
    let connect = |url: &str| Db::connect(db.kind, url, tempfile::TempDir::new().unwrap());
    let copy = connect(&db.url);
    let refused = copy.try_sql("SELECT outbox_emit('t', 'x')").await.unwrap_err();
    assert!(refused.to_string().contains("no replication slot"));
    assert_eq!(copy.run("remove-slot --force").await.ok(), "there was no slot\n");

    let renamed = connect(&db.url.replace(&name, "former"));
    assert_eq!(renamed.payloads("--source cdc").await, ["unread"]);
    copy.run("create-slot").await.ok();
    copy.sql("SELECT outbox_emit('t', 'copy', 'k')").await;
    renamed.sql("SELECT outbox_emit('t', 'renamed', 'k')").await;
    renamed.sql("ALTER SCHEMA public RENAME TO moved").await;
    assert_eq!(renamed.payloads("--source cdc --table moved.outbox").await, ["renamed"]);
    assert_eq!(copy.payloads("--source cdc").await, ["copy"]);
    assert_eq!(copy.count("pg_replication_slots").await, 2);
}
