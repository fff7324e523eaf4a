//! The main job: an order commits in PostgreSQL, and its event reaches Kafka.

use txoutbox::postgres::PgOutbox;
use txoutbox::{Inbox, Message};

use crate::support::brokers::{KafkaTopic, Topic};
use crate::support::{
    Db, Kind, PrivateServer, assert_complete_and_ordered, eventually, text, texts, variable,
};

async fn shop() -> Db {
    let db = Db::new(Kind::Postgres).await;
    db.sql("CREATE TABLE orders (id bigint PRIMARY KEY); CREATE TABLE jobs (order_id text)").await;
    db
}

async fn order(db: &Db, topic: &str, id: i64) -> sqlx::PgTransaction<'static> {
    let mut transaction = db.pg().begin().await.unwrap();
    sqlx::query("INSERT INTO orders VALUES ($1)").bind(id).execute(&mut *transaction).await.unwrap();
    let message = Message::new(topic, id.to_string()).key(format!("k{}", id % 10));
    PgOutbox::default().enqueue(&mut transaction, message).await.unwrap();
    transaction
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_rollback_leaves_neither_order_nor_event() {
    let db = shop().await;
    let brokers = variable("TEST_KAFKA_BROKERS");
    let topic = KafkaTopic::new(&brokers).await;
    order(&db, topic.name(), 1).await.rollback().await.unwrap();
    order(&db, topic.name(), 2).await.commit().await.unwrap();
    db.run(&format!("relay --publish kafka://{brokers} --until-empty")).await.ok();
    assert_eq!((db.count("orders").await, texts(&topic.read_to_end().await)), (1, vec!["2".to_owned()]));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn orders_commit_through_a_kafka_outage_and_no_attempt_is_charged() {
    let db = shop().await;
    let kafka = PrivateServer::new("kafka");
    let topic = KafkaTopic::new(&kafka.variable("TEST_KAFKA_BROKERS")).await;
    let _relay = db
        .spawn(&format!("relay --publish kafka://{} --max-attempts 1", kafka.variable("TEST_KAFKA_BROKERS")));
    for id in 0..200 {
        order(&db, topic.name(), id).await.commit().await.unwrap();
        match id {
            50 => kafka.stop(),
            100 => {
                eventually("the outage is on record", async || {
                    db.count("outbox WHERE last_error IS NOT NULL").await > 0
                })
                .await
            }
            150 => kafka.start(),
            _ => {}
        }
    }
    db.drained().await;
    assert_complete_and_ordered(&topic.read_to_end().await, 200, 10);
    assert_eq!(db.count("outbox WHERE attempts > 0").await, 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_relay_killed_between_acknowledgement_and_mark_has_its_effect_once() {
    let db = shop().await;
    let brokers = variable("TEST_KAFKA_BROKERS");
    let mut topic = KafkaTopic::new(&brokers).await;
    let command = format!("relay --publish kafka://{brokers} --lease 1s");
    order(&db, topic.name(), 42).await.commit().await.unwrap();
    let mut blocks_the_mark = db.pg().begin().await.unwrap();
    sqlx::raw_sql("SELECT FROM outbox FOR UPDATE").execute(&mut *blocks_the_mark).await.unwrap();
    let relay = db.spawn(&command);
    let mut deliveries = topic.receives(1).await;
    drop(relay);
    let sessions = "pg_stat_activity WHERE application_name = 'txoutbox' AND datname = current_database()";
    eventually("its sessions have ended", async || db.count(sessions).await == 0).await;
    blocks_the_mark.rollback().await.unwrap();
    db.run(&format!("{command} --until-empty")).await.ok();
    deliveries.extend(topic.read_to_end().await);

    assert!(deliveries.len() == 2 && deliveries[0] == deliveries[1]);
    let inbox = PgOutbox::default().inbox(db.pg().clone());
    for event in deliveries {
        let insert = sqlx::query("INSERT INTO jobs VALUES ($1)").bind(text(&event));
        inbox
            .once("shipping", event.id(), async |transaction| insert.execute(&mut **transaction).await)
            .await
            .unwrap();
    }
    assert_eq!(db.count("jobs").await, 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_hundred_thousand_plain_sql_rows_reach_kafka_intact_and_in_order() {
    let db = shop().await;
    let brokers = variable("TEST_KAFKA_BROKERS");
    let topic = KafkaTopic::new(&brokers).await;
    db.sql(&format!(
        r"INSERT INTO outbox (topic, message_key, payload)
          SELECT '{}', 'k' || n % 1000, int8send(n::bigint) || decode(repeat('00ff5c80', 62), 'hex') FROM generate_series(0, 99999) n",
        topic.name()
    ))
    .await;
    let relay = db.spawn(&format!("relay --publish kafka://{brokers} --until-empty"));
    for sent in (10_000..100_000).step_by(10_000) {
        eventually("more have arrived", async || topic.end_offsets().await >= sent).await;
    }
    relay.wait().await.ok();
    let numbered = topic.read_to_end().await.into_iter().map(|event| {
        let (number, rest) = event.payload().unwrap().split_first_chunk().unwrap();
        assert_eq!(rest, [0, 0xff, 0x5c, 0x80].repeat(62));
        let number = i64::from_be_bytes(*number);
        event.with_payload(number.to_string())
    });
    let events: Vec<_> = numbered.collect();
    assert_eq!(events.len(), 100_000);
    assert_complete_and_ordered(&events, 100_000, 1000);
}
