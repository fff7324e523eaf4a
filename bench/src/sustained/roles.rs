//! The writers and the consumers, each a process of its own, so that its processor time can be told.

use anyhow::{Context, Result, bail};
use futures::future::try_join_all;
use sqlx::PgPool;
use sqlx::postgres::PgPoolOptions;
use txoutbox::kafka::rdkafka::ClientConfig;
use txoutbox::kafka::rdkafka::consumer::{Consumer, StreamConsumer};
use txoutbox::kafka::{KafkaSource, event_from};
use txoutbox::postgres::{PgOutbox, PgTx};
use txoutbox::{Event, Inbox, Message, Uuid};

use super::{RETENTION, shop};
use crate::load::variable;

pub(crate) async fn play(role: &str, url: &str, topic: &str) -> Result<()> {
    let connections = if matches!(role, "consumer" | "once") { 11 } else { 21 };
    let pool =
        PgPoolOptions::new().max_connections(connections).test_before_acquire(false).connect(url).await?;
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", variable("TEST_KAFKA_BROKERS")?).set("group.id", topic);
    match role {
        "consumer" => consumer(pool, &config, topic).await,
        "once" => try_join_all((0..6).map(|_| once(&pool, config.clone(), topic))).await.map(drop),
        _ => {
            let shared = std::sync::Arc::new((pool.clone(), role.to_owned(), topic.to_owned()));
            let commit = move |key| {
                let shared = std::sync::Arc::clone(&shared);
                async move { sell(&shared.0, &shared.1, &shared.2, key).await }
            };
            shop::write(&pool, commit).await
        }
    }
}

async fn sell(pool: &PgPool, way: &str, topic: &str, key: i64) -> Result<()> {
    let outbox = PgOutbox::default();
    let mut transaction = pool.begin().await?;
    let payload = format!("\"{}\"", shop::sell(&mut transaction, key).await?);
    let message = || Message::new(topic, payload.clone()).key(format!("k{key}"));
    match way {
        "nothing" => {}
        "enqueue" => drop(outbox.enqueue(&mut transaction, message()).await?),
        "emit" => drop(outbox.emit(&mut transaction, message()).await?),
        "outboxevent" => {
            let insert = sqlx::query(
                "INSERT INTO outboxevent VALUES ($1::text::uuid, $2, $3, 'Sold', $4::text::jsonb)",
            );
            let insert =
                insert.bind(Uuid::now_v7().to_string()).bind(topic.trim_start_matches("outbox.event."));
            insert.bind(format!("k{key}")).bind(&payload).execute(&mut *transaction).await?;
        }
        _ => bail!("there is no role {way}"),
    }
    Ok(transaction.commit().await?)
}

async fn consumer(pool: PgPool, config: &ClientConfig, topic: &str) -> Result<()> {
    let consumer =
        PgOutbox::default().consumer(pool, "shipping").from(KafkaSource::new(config)?.topic(topic));
    let apply = async |tx: &mut PgTx, events: Vec<Event>| {
        shop::apply(tx, events.iter().filter_map(Event::payload)).await
    };
    let consumer = consumer.id_from(|event| event.header("id").map(str::to_owned)).inbox_retention(RETENTION);
    Ok(consumer.on_batch(apply).batch(100).run_until(std::future::pending()).await?)
}

/// The loop that one would write by hand, once for each partition.
async fn once(pool: &PgPool, mut config: ClientConfig, topic: &str) -> Result<()> {
    config
        .set("auto.offset.reset", "earliest")
        .set("enable.auto.offset.store", "false")
        .set("fetch.queue.backoff.ms", "20");
    let (kafka, inbox): (StreamConsumer, _) = (config.create()?, PgOutbox::default().inbox(pool.clone()));
    kafka.subscribe(&[topic])?;
    loop {
        let message = kafka.recv().await?;
        let event = event_from(&message, None)?;
        let payload = event.payload().context("a tombstone")?;
        inbox.once("shipping", event.id(), async |tx| shop::apply(tx, [payload]).await).await?;
        // It fails only for a partition that has moved, whose next owner then skips the repeat.
        let _ = kafka.store_offset_from_message(&message);
    }
}
