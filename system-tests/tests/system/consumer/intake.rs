//! Storing what arrives, on each database.

use std::future::pending;

use txoutbox::admin::{Filter, Repair};
use txoutbox::consumer::{Batch, Received};
use txoutbox::memory::MemoryBroker;
use txoutbox::{Admin, Event, Message};

use super::handlers::{admin, drain, job, with_jobs};
use crate::support::{Db, Kind, Pools, Process, Proxy, address_of, eventually, outbox, with_address};

async fn a_message_that_the_database_refuses_is_dead_alone(db: Db) {
    let db = match db.kind {
        Kind::Postgres => {
            let name = crate::support::unique("latin");
            db.sql(&format!("CREATE DATABASE {name} ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0")).await;
            Db::connect(db.kind, &db.url.replace(&db.name(), &name), db.folder)
        }
        _ => db,
    };
    let db = with_jobs(db).await;
    let refused = match db.kind {
        Kind::Postgres => job("bad", "😀"),
        _ => job("bad", "k").with_payload(vec![7; 14 << 20]),
    };
    drain(&db, [job("a", "a"), refused, job("b", "b")]).await;
    let dead = admin(&db).list(&Filter::default(), None, 9).await.unwrap();
    assert!(
        db.count("jobs").await == 2
            && dead.len() == 1
            && dead[0].last_error.as_ref().unwrap().contains("refused it"),
        "{dead:?}"
    );
    if db.kind == Kind::Postgres {
        assert_eq!(admin(&db).repair(Repair::Retry, &Filter::default(), &|_| ()).await.unwrap(), 1);
        drain(&db, []).await;
        assert_eq!(db.count("jobs WHERE name = 'bad'").await, 1, "it has lost nothing");
    }
}
on!([postgres, mariadb]: a_message_that_the_database_refuses_is_dead_alone);

async fn the_largest_messages_pass_the_intake_in_little_memory(db: Db) {
    let db = db.migrated().await;
    let payloads = [Some(vec![1; 10 << 20]), Some(vec![2; 10 << 20]), Some(Vec::new()), None];
    let message = |payload: &Option<Vec<u8>>| match payload {
        Some(payload) => Message::new("t", payload.clone()).key("k"),
        None => Message::tombstone("t").key("k"),
    };
    db.enqueue(payloads.iter().map(message)).await;
    // The Dockerfile sets this too.
    let relay = Process::spawn(
        outbox("relay --publish inbox:c").env("DATABASE_URL", &db.url).env("MALLOC_ARENA_MAX", "2"),
    );
    eventually("they are stored", async || db.count("outbox_received").await == 4).await;
    assert!(relay.memory("VmHWM") < 256, "{} MiB", relay.memory("VmHWM"));
    let stored = txoutbox_testkit::drain(db.received("c").store()).await;
    assert!(stored.iter().map(|event| event.payload().map(|payload| payload.to_vec())).eq(payloads));
}
on!([postgres, mysql, mariadb, sqlite]: the_largest_messages_pass_the_intake_in_little_memory);

async fn rows_count_under_the_topic_that_they_wait_for(db: Db) {
    use txoutbox::store::{Change, Read, Shards};

    let db = db.migrated().await;
    let event = |id: &str, topic: &str, key: &str| Event::new(id, topic).with_key(key);
    db.receive("c", [event("1", "paused", "a"), event("2", "t", "a"), event("3", "t", "b")]).await;
    let store = db.received("c").store();
    let first = store.fresh(&Read::new(Shards::ALL, 1)).await.unwrap()[0].reference;
    store.settle(&[(first, Change::Park { due: true })]).await.unwrap();
    assert_eq!(db.received("c").load().await.unwrap().runnable_rows, 3);
    admin(&db).set_paused("paused", true).await.unwrap();
    let load = db.received("c").load().await.unwrap();
    assert_eq!((load.rows, load.runnable_rows), (3, 1));
}
on!([postgres, mysql, mariadb, sqlite]: rows_count_under_the_topic_that_they_wait_for);

async fn a_topic_that_is_down_does_not_stop_the_intake(db: Db) {
    let db = db.migrated().await;
    let endpoint = crate::support::Endpoint::start().await;
    endpoint.answer(|event| if event.topic() == "down" { 503 } else { 200 });
    let event =
        |n: usize| Event::new(n.to_string(), if n < 4000 { "down" } else { "up" }).with_key(n.to_string());
    let source = MemoryBroker::from_iter((0..4010).map(event)).source();
    let publisher = txoutbox::http::HttpPublisher::connect(&endpoint.url).unwrap();
    let running = with_pool!(db, |outbox, pool| {
        tokio::spawn(
            outbox
                .consumer(pool.clone(), "c")
                .from(source)
                .backlog(1000)
                .forward(publisher)
                .run_until(pending()),
        )
    });
    endpoint.receives(10).await;
    running.abort();
}
on!([postgres, mysql, mariadb, sqlite]: a_topic_that_is_down_does_not_stop_the_intake);

/// However far its messages have come when its process freezes.
async fn a_frozen_intake_does_not_keep_its_stream(db: Db) {
    let db = db.migrated().await;
    let batch = |id: usize| {
        let mut batch = Batch::new();
        batch.push("test", Event::new(id.to_string(), "t"));
        batch
    };
    let proxy = Proxy::start(&address_of(&db.url)).await.unwrap();
    let mut frozen = Vec::new();
    let url = with_address(&db.url, proxy.address());
    for polls in 1.. {
        let received: Box<dyn Received> = match &db.pools {
            Pools::Postgres(outbox, _) => {
                Box::new(outbox.received(sqlx::PgPool::connect(&url).await.unwrap(), "c"))
            }
            Pools::MySql(outbox, _) => {
                Box::new(outbox.received(sqlx::MySqlPool::connect(&url).await.unwrap(), "c"))
            }
            Pools::Sqlite(..) => unreachable!(),
        };
        received.try_writing().await.unwrap();
        let mut inserting = Box::pin(async move { received.insert(&batch(polls)).await });
        let mut wakes = 0;
        let is_done = std::future::poll_fn(|context| {
            // Or a quick answer would let one poll take several steps.
            proxy.stall();
            let is_done = inserting.as_mut().poll(context).is_ready();
            proxy.restore();
            wakes += 1;
            if is_done || wakes > polls { std::task::Poll::Ready(is_done) } else { std::task::Poll::Pending }
        });
        if is_done.await {
            break;
        }
        frozen.push(inserting);
        db.receive("c", [Event::new(format!("after {polls}"), "t")]).await;
    }
    assert!(frozen.len() >= 2);
}
on!([postgres, mysql, mariadb]: a_frozen_intake_does_not_keep_its_stream);

async fn nothing_is_stored_while_a_restore_has_yet_to_add_the_keys(db: Db) {
    let db = db.migrated().await;
    db.sql("INSERT INTO outbox_consumers VALUES ('c'); ALTER TABLE outbox_consumers DROP CONSTRAINT outbox_consumers_pkey").await;
    let received = db.received("c");
    received.try_writing().await.unwrap_err();
    db.sql("ALTER TABLE outbox_consumers ADD PRIMARY KEY (consumer)").await;
    received.try_writing().await.unwrap();
}
on!([postgres]: nothing_is_stored_while_a_restore_has_yet_to_add_the_keys);
