//! What cannot be read, seen or honoured is an error that names the cause, and never a default.

mod id_order;

use serde_json::json;
use txoutbox::{ErrorKind, Message, Uuid};

use crate::support::{Db, Endpoint, Pools, begin, eventually};

async fn a_number_is_a_payload_and_no_tombstone(db: Db) {
    let db = db.migrated().await;
    db.sql("INSERT INTO outbox (topic, message_key, payload) VALUES ('t', 7, 42), ('t', 7, 1.5), ('t', 7, ''), ('t', 7, NULL)").await;
    assert_eq!(db.payloads("").await, [json!("42"), json!("1.5"), json!(""), json!(null)]);
}
on!([mysql, mariadb, sqlite]: a_number_is_a_payload_and_no_tombstone);

async fn row_level_security_is_refused_until_the_role_is_exempt(db: Db) {
    let db = db.migrated().await;
    let (role, url) = db.role().await;
    db.fill("t", 0..3, 1).await;
    db.sql("ALTER TABLE outbox ENABLE ROW LEVEL SECURITY").await;
    for command in ["relay --publish stdout: --until-empty", "status", "list", "discard --all", "cleanup"] {
        db.run(&format!("{command} --database {url}")).await.fails(1, "row-level security");
    }
    assert!(db.run(&format!("doctor --database {url}")).await.stdout.contains("CREATE POLICY"));
    db.sql(&format!("CREATE POLICY ours ON outbox TO {role} USING (true)")).await;
    assert_eq!(db.relayed(&format!("--database {url}")).await.len(), 3);

    let running = db.spawn(&format!("relay --publish stdout: --database {url}"));
    running.logs("relay started").await;
    db.sql("DROP POLICY ours ON outbox").await;
    running.logs("row-level security").await;
}

async fn a_settle_that_changes_nothing_is_noticed(db: Db) {
    let db = db.migrated().await;
    db.fill("t", 0..3, 1).await;
    db.sql(db.pick([
        "CREATE FUNCTION veto() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
         CREATE TRIGGER veto BEFORE UPDATE ON outbox FOR EACH ROW EXECUTE FUNCTION veto()",
        "CREATE TRIGGER veto BEFORE UPDATE ON outbox FOR EACH ROW SET NEW.published_at = NULL",
        "CREATE TRIGGER veto BEFORE UPDATE ON outbox BEGIN SELECT RAISE(IGNORE); END",
    ]))
    .await;
    db.run("relay --publish stdout:").await.fails(1, "is unchanged");
}
on!([postgres, mysql, sqlite]: a_settle_that_changes_nothing_is_noticed);

async fn erasing_a_key_follows_its_rows_into_the_archive(db: Db) {
    let db = db.migrated().await;
    db.fill("t", 0..900, 1).await;
    // What a relay does, held open until the discard has listed the rows and waits for them.
    db.sql("SELECT outbox_extend_archive()").await;
    let columns = "id, event_id, topic, message_key, payload, created_at, attempts, version, replays, state";
    let archiving = format!(
        "BEGIN; WITH moved AS (DELETE FROM outbox WHERE id <= 600 RETURNING *)
         INSERT INTO outbox_archive ({columns}, published_at) SELECT {columns}, now() FROM moved"
    );
    let relay = db.pg().begin_with(sqlx::AssertSqlSafe(archiving)).await.unwrap();
    let discard = db.spawn("discard --key k0 --state all");
    let waiting = "pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()";
    eventually("the discard waits", async || db.count(waiting).await > 0).await;
    relay.commit().await.unwrap();
    assert_eq!(discard.wait().await.ok(), "900 discarded\n");
    assert_eq!(db.count("outbox").await + db.count("outbox_archive").await, 0);
}

async fn only_the_event_id_makes_a_duplicate(db: Db) {
    let db = db.migrated().await;
    db.fill("t", 0..3, 1).await;
    db.sql("ALTER TABLE outbox ALTER id RESTART").await;
    let report = db.run("doctor").await.fails(1, "found a problem").stdout;
    assert!(report.contains("SELECT setval("), "{report}");
    let Pools::Postgres(outbox, pool) = &db.pools else { unreachable!() };
    let error = outbox
        .enqueue(&mut begin(outbox, pool).await, Message::new("t", "").event_id(Uuid::max()))
        .await
        .unwrap_err();
    assert_ne!(error.kind(), ErrorKind::Duplicate, "{error:#}");
}

async fn nor_does_an_index_that_the_user_added(db: Db) {
    let db = db.migrated().await;
    db.sql("CREATE UNIQUE INDEX theirs ON outbox (event_type)").await;
    let message = |id| Message::new("t", "").event_type("T").event_id(Uuid::from_u128(id));
    db.enqueue([message(1)]).await;
    let error = with_pool!(db, |outbox, pool| outbox
        .enqueue(&mut begin(outbox, pool).await, message(2))
        .await
        .unwrap_err());
    assert_ne!(error.kind(), ErrorKind::Duplicate, "{error:#}");
}
on!([postgres, mariadb, sqlite]: nor_does_an_index_that_the_user_added);

async fn outbox_enqueue_refuses_what_would_die_later(db: Db) {
    db.run("migrate").await.ok();
    for (arguments, cause) in [
        (r#"'t', 'x', headers => '{"v": 1}'"#, "quote every value"),
        (r#"'t', 'x', headers => '{"v": ["a"]}'"#, "quote every value"),
        (r#"'t', 'x', headers => '["a"]'"#, "quote every value"),
        ("'t', 'x', headers => jsonb_build_object('v', repeat('x', 70000))", "over the limit"),
        ("'', 'x'", "topic is empty"),
    ] {
        let refused = db.try_sql(&format!("SELECT outbox_enqueue({arguments})")).await.unwrap_err();
        assert!(refused.to_string().contains(cause), "{refused}");
    }
}

async fn the_archive_can_be_erased_under_a_publication_of_all_tables(db: Db) {
    db.run("migrate").await.ok();
    db.sql("CREATE PUBLICATION everything FOR ALL TABLES").await;
    db.fill("t", 0..6, 2).await;
    assert_eq!(db.relayed("--after-publish archive").await.len(), 6);
    assert_eq!(db.run("discard --key k0 --state all").await.ok(), "3 discarded\n");
    assert_eq!(db.run("replay --key k1").await.ok(), "3 replayed\n");
}

on!([postgres]:
    row_level_security_is_refused_until_the_role_is_exempt,
    erasing_a_key_follows_its_rows_into_the_archive,
    only_the_event_id_makes_a_duplicate,
    outbox_enqueue_refuses_what_would_die_later,
    the_archive_can_be_erased_under_a_publication_of_all_tables,
);

async fn cdc_through_a_pooler_is_refused_before_a_slot_is_made(db: Db) {
    let db = db.migrated().await;
    db.run("relay --source cdc --publish stdout: --until-empty").await.fails(1, "pooler");
    assert_eq!(db.count("pg_replication_slots WHERE database = current_database()").await, 0);
}
on!([pgbouncer]: cdc_through_a_pooler_is_refused_before_a_slot_is_made);

async fn an_engine_without_transactions_is_refused(db: Db) {
    let db = db.migrated().await;
    db.sql("ALTER TABLE outbox ENGINE = MyISAM").await;
    db.run("relay --publish stdout: --until-empty").await.fails(1, "ENGINE = InnoDB");
}
on!([mariadb]: an_engine_without_transactions_is_refused);

/// With `innodb_snapshot_isolation`, which is the default from MariaDB 11.6.2 on, it is error 1020.
async fn a_row_that_changed_since_the_snapshot_is_a_conflict(db: Db) {
    let db = db.migrated().await;
    let id = db.enqueue([Message::new("t", "").deliver_after(600 * crate::support::SECOND)]).await[0];
    let Pools::MySql(outbox, pool) = &db.pools else { unreachable!() };
    let mut transaction = pool.begin().await.unwrap();
    sqlx::raw_sql("SET innodb_snapshot_isolation = ON; SELECT count(*) FROM outbox")
        .execute(&mut *transaction)
        .await
        .unwrap();
    db.sql("UPDATE outbox SET attempts = 1").await;
    match outbox.cancel(&mut transaction, id).await {
        Ok(cancelled) => assert!(cancelled),
        Err(error) => assert_eq!(error.kind(), ErrorKind::Conflict, "{error:#}"),
    }
}
on!([mariadb]: a_row_that_changed_since_the_snapshot_is_a_conflict);

async fn a_users_connection_limit_is_an_outage_and_no_wrong_setting(db: Db) {
    let db = db.migrated().await;
    let endpoint = Endpoint::start().await;
    let (role, url) = db.role().await;
    db.fill("t", 0..3, 1).await;
    db.sql(&format!("ALTER USER {role}@'127.0.0.1' WITH MAX_USER_CONNECTIONS 1")).await;
    let only = <sqlx::MySqlConnection as sqlx::Connection>::connect(&url).await.unwrap();
    let relay = db.spawn(&format!("relay --publish {} --database {url}", endpoint.url));
    relay.logs("max_user_connections").await;
    drop(only);
    endpoint.receives(3).await;
}
on!([mysql, mariadb]: a_users_connection_limit_is_an_outage_and_no_wrong_setting);
