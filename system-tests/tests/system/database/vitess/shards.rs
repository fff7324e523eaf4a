//! What a service, a relay and an operator can do through vtgate.

use std::sync::Arc;

use txoutbox::mysql::MySqlOutbox;
use txoutbox::{ErrorKind, Message, Store};
use txoutbox_testkit::{check_admin, check_inbox, check_late_commit, check_store};

use super::{EVERY_SHARD, Keyspace, change, pool};
use crate::support::{Db, Endpoint, Kind, eventually};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test vitess"]
async fn a_shard_conforms() {
    let keyspace = Keyspace::start().await;
    let shard = keyspace.shard("shop:80-");
    let outbox = MySqlOutbox::default();
    let pool = pool(&shard);
    let begin = async |messages: Vec<Message>| {
        let mut transaction = pool.begin().await.unwrap();
        outbox.enqueue_all(&mut transaction, messages).await.unwrap();
        transaction
    };
    let enqueue = async |messages| drop(shard.enqueue(messages).await);
    check_admin(outbox.store(pool.clone()), enqueue).await;
    shard.sql("DELETE FROM outbox; CREATE TABLE jobs (name varchar(50))").await;
    check_late_commit(outbox.store(pool.clone()), begin, async |transaction| {
        transaction.commit().await.unwrap()
    })
    .await;
    check_store(outbox.store(pool.clone()), enqueue).await;
    check_inbox(
        Arc::new(outbox.inbox(pool.clone())),
        async |transaction, name| {
            sqlx::query("INSERT INTO jobs VALUES (?)").bind(name).execute(&mut **transaction).await.unwrap();
        },
        async |name: &str| shard.count(&format!("jobs WHERE name = '{name}'")).await as usize,
    )
    .await;
    let refusal = shard.received("billing").store().lease(None).await.unwrap_err();
    assert!(refusal.to_string().contains("a consumer cannot"), "{refusal}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test vitess"]
async fn an_event_stays_in_the_shard_of_its_row_or_is_refused() {
    let keyspace = Keyspace::start().await;
    let outbox = MySqlOutbox::default();
    let service = pool(&keyspace.db);
    let mut ids = Vec::new();
    for account in 0..20 {
        ids.push(change(service, account, true).await.unwrap());
    }
    let mut homes = Vec::new();
    for name in keyspace.shards().await {
        let shard = keyspace.shard(&name);
        let together = shard.count("accounts a JOIN outbox o ON o.message_key = CAST(a.id AS CHAR)").await;
        assert_eq!([shard.count("accounts").await, shard.count("outbox").await], [together; 2]);
        assert_eq!(
            shard.count("outbox_inbox_versions WHERE raised_at IS NULL").await,
            0,
            "{name} is migrated"
        );
        homes.push(shard.int("SELECT MIN(id) FROM accounts").await);
    }

    let secret = |account: i64| Message::new("accounts", "a secret").key(account.to_string());
    let mut transaction = service.begin().await.unwrap();
    let raise = sqlx::query("UPDATE accounts SET version = 9 WHERE id = ?").bind(homes[0]);
    raise.execute(&mut *transaction).await.unwrap();
    let error = outbox.enqueue(&mut transaction, secret(homes[1])).await.unwrap_err();
    assert!(format!("{error:#}").contains("multi-db transaction"), "{error:#}");
    drop(transaction);

    let mut transaction = service.begin().await.unwrap();
    let repeat = secret(homes[0]).event_id(ids[homes[0] as usize]);
    assert_eq!(outbox.enqueue(&mut transaction, repeat).await.unwrap_err().kind(), ErrorKind::Duplicate);
    outbox.enqueue(&mut transaction, secret(homes[0])).await.unwrap();
    transaction.rollback().await.unwrap();

    // Vitess would quote the statement's parameters.
    keyspace.db.sql("ALTER TABLE outbox ADD CONSTRAINT short CHECK (LENGTH(payload) < 5)").await;
    let error = outbox.enqueue(&mut service.begin().await.unwrap(), secret(1)).await.unwrap_err();
    assert!(
        format!("{error:#}").contains("'short'") && !format!("{error:#} {error:?}").contains("secret"),
        "{error:?}"
    );
    assert_eq!(keyspace.db.relayed(EVERY_SHARD).await.len(), 20);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test vitess"]
async fn commands_take_every_shard_or_one_and_never_the_keyspace() {
    let keyspace = Keyspace::start().await;
    let endpoint = Endpoint::start().await;
    let db = &keyspace.db;
    let service = pool(&keyspace.db);
    for command in
        ["migrate", "status", "list", "cleanup", "relay --publish stdout:", "status --table s*.outbox"]
    {
        db.run(command).await.fails(1, "KEYSPACE:*.outbox");
    }
    assert!(db.run("doctor").await.fails(1, "found a problem").stdout.contains("KEYSPACE:*.outbox"));
    db.run("status --table *:*.outbox").await.fails(2, "KEYSPACE:*.TABLE");
    db.run("status --table shoe:*.outbox").await.fails(1, "nothing matches");
    db.run("status --table shop:*").await.fails(2, "KEYSPACE:*.TABLE");
    keyspace.shard("shop:-80").run(&format!("status {EVERY_SHARD}")).await.ok();
    db.run("adopt accounts --table shop:-80.outbox").await.fails(1, "Vitess has none");
    let refusal = db.store().lease(None).await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Config);
    let level: String =
        sqlx::query_scalar("SELECT @@transaction_isolation").fetch_one(service).await.unwrap();
    assert_eq!(level, "REPEATABLE-READ", "the service's sessions are as they were");

    for account in 0..20 {
        change(service, account, true).await.unwrap();
    }
    let large = vec![b'\''; 10 << 20];
    let mut transaction = service.begin().await.unwrap();
    MySqlOutbox::default()
        .enqueue(&mut transaction, Message::new("accounts", large.clone()).key("1"))
        .await
        .unwrap();
    transaction.commit().await.unwrap();
    endpoint.refuse("1", 400);
    let relay = db.spawn(&format!("relay {EVERY_SHARD} --publish {} --listen 127.0.0.1:0", endpoint.url));
    eventually("all have died", async || {
        let status = keyspace.run("status --json").await.json();
        let dead = status["outboxes"].as_array().unwrap().iter().map(|one| one["dead"].as_u64().unwrap());
        dead.sum::<u64>() == 20
    })
    .await;
    endpoint.answer(|_| 200);
    for shard in keyspace.shards().await {
        db.run(&format!("retry --all --table {shard}.outbox")).await.ok();
    }
    assert!(
        endpoint
            .receives(21)
            .await
            .iter()
            .any(|event| event.payload().is_some_and(|payload| *payload == large))
    );
    assert_eq!(relay.get("/readyz").await, (200, "shop:*.outbox: 2 of 2 ready\n".to_owned()));
    assert_eq!(relay.get("/outboxes/shop:-80.outbox").await.0, 200);
    keyspace.run("doctor").await.ok();
    relay.stop().await.ok();
    keyspace.run("cleanup --retention 0s").await.ok();
    assert_eq!(db.count("outbox").await, 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test vitess"]
async fn plain_mysql_has_no_shards() {
    Db::new(Kind::MySql).await.run(&format!("status {EVERY_SHARD}")).await.fails(1, "only Vitess has shards");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test vitess"]
async fn a_relay_starts_while_the_first_shard_is_down() {
    let keyspace = Keyspace::start().await;
    let endpoint = Endpoint::start().await;
    for account in 0..20 {
        change(pool(&keyspace.db), account, true).await.unwrap();
    }
    let reachable = keyspace.shard("shop:80-").count("outbox").await as usize;
    keyspace.server.control(&["stop-tablet", "2"]);
    let _relay = keyspace.db.spawn(&format!("relay {EVERY_SHARD} --publish {}", endpoint.url));
    assert_eq!(endpoint.receives(reachable).await.len(), reachable);
    keyspace.run("status").await.fails(1, "1 of 2 outboxes");
}
