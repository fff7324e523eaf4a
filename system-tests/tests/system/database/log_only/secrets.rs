//! Changing the secret that log-only messages are signed with.

use super::refusal;
use crate::database::cdc::{database, reading};
use crate::support::{Db, eventually, texts};

const ROTATE: &str = "UPDATE outbox_signing SET secret = DEFAULT";

async fn secret(db: &Db) -> Vec<u8> {
    sqlx::query_scalar("SELECT secret FROM outbox_signing").fetch_one(db.pg()).await.unwrap()
}

/// Writes a message as a former writer could, who has kept a secret.
async fn sign_by_hand(db: &Db, secret: &[u8], payload: &str) {
    let sql = r#"SELECT pg_logical_emit_message(true, slot_name::text,
                            substr(sha256($1 || xidsend(pg_current_xact_id()::xid) || message), 1, 16) || message)::text
                 FROM pg_replication_slots,
                      (SELECT uuid_send(gen_random_uuid()) || '["t", "k", null, null, null]\000' || $2 AS message) given"#;
    sqlx::query(sql).bind(secret).bind(payload.as_bytes()).execute(db.pg()).await.unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn unread_messages_outlast_their_secret_and_later_forgeries_do_not() {
    let (db, _, _server) = database().await;
    db.run("create-slot").await.ok();
    for round in 0..2 {
        let former = secret(&db).await;
        sign_by_hand(&db, &former, "in time").await;
        db.sql(&format!("SELECT outbox_emit('t', 'emitted {round}', 'k'); {ROTATE}")).await;
        sign_by_hand(&db, &former, "forged").await;
    }
    db.sql("SELECT outbox_emit('t', 'last', 'k')").await;
    assert_eq!(db.payloads("--source cdc").await, ["in time", "emitted 0", "in time", "emitted 1", "last"]);
    for sql in ["DELETE FROM outbox_signing", "TRUNCATE outbox_signing"] {
        assert!(db.try_sql(sql).await.unwrap_err().to_string().contains("unread"), "{sql}");
    }
    assert_eq!(db.int("SELECT usable_from FROM outbox_schema").await, 3, "older relays are shut out");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn the_secret_changes_under_a_running_relay_and_open_transactions() {
    let (db, endpoint, _server) = database().await;
    let _relay = reading(&db, &format!("--publish {}", endpoint.url)).await;
    eventually("the relay has reported", async || {
        db.try_sql("SELECT outbox_emit('t', 'first', 'k')").await.is_ok()
    })
    .await;
    endpoint.receives(1).await;
    let former = secret(&db).await;
    let mut stale = db.pg().begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").await.unwrap();
    let open = db.pg().begin_with("BEGIN; SELECT outbox_emit('t', 'open', 'k')").await.unwrap();
    assert!(db.try_sql(ROTATE).await.unwrap_err().to_string().contains("open transaction"));
    open.commit().await.unwrap();
    db.sql(ROTATE).await;

    // Its snapshot still shows the former secret.
    assert!(refusal(&mut stale, "SELECT outbox_emit('t', 'stale', 'k')").await.contains("run it again"));
    stale.rollback().await.unwrap();
    sign_by_hand(&db, &former, "forged").await;
    db.sql("SELECT outbox_emit('t', 'last', 'k')").await;
    assert_eq!(texts(&endpoint.receives(3).await), ["first", "open", "last"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_relay_that_cannot_see_the_secret_stops_and_skips_nothing() {
    let (db, _, _server) = database().await;
    db.run("create-slot").await.ok();
    let (role, url) = db.role().await;
    db.sql(&format!("ALTER ROLE {role} REPLICATION; ALTER TABLE outbox_signing ENABLE ROW LEVEL SECURITY"))
        .await;
    db.sql("SELECT outbox_emit('t', 'kept')").await;
    let relay = format!("relay --source cdc --publish stdout: --until-empty --database {url}");
    db.run(&relay).await.fails(1, "sees no secret");
    assert_eq!(db.payloads("--source cdc").await, ["kept"]);
}
