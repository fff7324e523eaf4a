//! A test that moves time forward, on each database.

use txoutbox::{Message, Relay, Service};
use txoutbox_testkit::World;

use super::handlers::{run_it, with_jobs};
use crate::support::{Db, Kind, SECOND};

async fn delays_expiry_and_backoff_follow_the_tests_time(kind: Kind) {
    let db = with_jobs(Db::empty(kind).await).await;
    let hour = 3600 * SECOND;
    let mut world = World::new().with_faults(1);
    // Both reach the same outbox, whose time must pass only once.
    for name in ["one", "another"] {
        world.deploy(name, |broker| {
            with_pool!(db, |outbox, pool| Service::new()
                .relay(Relay::new(outbox.store(pool.clone()), broker.clone())))
        });
    }
    world.deploy("consumer", |broker| {
        with_pool!(db, |outbox, pool| {
            let consumer = outbox.consumer(pool.clone(), "c").from(broker.source()).on(run_it);
            Service::new().consumer(consumer.backoff(4 * hour, 4 * hour))
        })
    });
    let insert = |table, name| Message::new("t", format!("INSERT INTO {table} VALUES ('{name}')")).key(name);
    db.enqueue([
        insert("jobs", "delayed").deliver_after(2 * hour),
        insert("later", "retried"),
        insert("later", "expired").expires_at(txoutbox::now() + hour),
    ])
    .await;
    world.settle().await;
    world.advance(hour + SECOND).await;
    db.enqueue([insert("jobs", "timed").deliver_at(txoutbox::now() + hour / 2)]).await;
    db.sql("CREATE TABLE later (name varchar(20))").await;
    assert_eq!(
        (world.scheduled().await.len(), world.failing().await.len(), db.count("jobs").await),
        (2, 2, 0)
    );

    world.advance(hour).await;
    assert_eq!((world.scheduled().await.len(), db.count("jobs").await), (0, 2));
    world.advance(4 * hour).await;
    assert_eq!(db.count("later WHERE name = 'retried'").await, 1);
    let dead = world.dead().await;
    assert!(
        matches!(&dead[..], [(event, error)] if event.key() == Some("expired") && error.contains("expired at")),
        "{dead:?}"
    );
}

#[tokio::test]
#[ignore = "needs a server; run dev/test"]
async fn on_postgres() {
    delays_expiry_and_backoff_follow_the_tests_time(Kind::Postgres).await;
}

#[tokio::test]
#[ignore = "needs a server; run dev/test"]
async fn on_mysql() {
    delays_expiry_and_backoff_follow_the_tests_time(Kind::MySql).await;
}

#[tokio::test]
async fn on_sqlite() {
    delays_expiry_and_backoff_follow_the_tests_time(Kind::Sqlite).await;
}
