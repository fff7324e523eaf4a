//! The checkout story on PostgreSQL and Kafka. It makes its own tables and topic.
//!
//! ```sh
//! dev/services up postgres kafka && eval "$(dev/services env)"
//! cargo run -p txoutbox-examples --features kafka --bin checkout-kafka -- "$TEST_POSTGRES_URL" "$TEST_KAFKA_BROKERS"
//! ```

use anyhow::Context;
use txoutbox::kafka::rdkafka::ClientConfig;
use txoutbox::kafka::rdkafka::admin::{AdminClient, NewTopic, TopicReplication};
use txoutbox::kafka::rdkafka::consumer::{Consumer, StreamConsumer};
use txoutbox::kafka::{KafkaPublisher, event_from};
use txoutbox::postgres::PgOutbox;
use txoutbox::postgres::sqlx::{self, PgPool};
use txoutbox::{Inbox, Message, Relay, Uuid};
use txoutbox_examples::{OrderPaid, crash_before_the_mark};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let argument =
        |position| std::env::args().nth(position).context("give a database URL and Kafka's host:port");
    let (pool, outbox) = (PgPool::connect(&argument(1)?).await?, PgOutbox::new("example_outbox")?);
    outbox.migrate(&pool).await?;
    let tables = "CREATE TABLE IF NOT EXISTS example_orders (id bigint); CREATE TABLE IF NOT EXISTS example_jobs (order_id bigint);
                  TRUNCATE example_orders, example_jobs";
    sqlx::raw_sql(tables).execute(&pool).await?;
    let (mut kafka, topic) = (ClientConfig::new(), format!("orders-{}", Uuid::now_v7()));
    let admin: AdminClient<_> = kafka.set("bootstrap.servers", argument(2)?).create()?;
    admin
        .create_topics([&NewTopic::new(&topic, 1, TopicReplication::Fixed(-1))], &Default::default())
        .await?;

    for order_id in [42, 43] {
        let mut tx = pool.begin().await?;
        sqlx::query("INSERT INTO example_orders VALUES ($1)").bind(order_id).execute(&mut *tx).await?;
        outbox
            .enqueue(
                &mut tx,
                Message::json(&topic, &OrderPaid { order_id })?.key(format!("order-{order_id}")),
            )
            .await?;
        if order_id == 42 { tx.commit().await? } else { tx.rollback().await? }
    }
    println!("shop:     order 42 commits, and order 43 rolls back");
    crash_before_the_mark(outbox.store(pool.clone()), KafkaPublisher::new(&kafka)?).await?;
    println!("relay:    stopped after Kafka's acknowledgement, before marking the row");
    Relay::new(outbox.store(pool.clone()), KafkaPublisher::new(&kafka)?)
        .run_until_empty(std::future::pending())
        .await?;

    kafka
        .set("group.id", &topic)
        .set("enable.auto.offset.store", "false")
        .set("auto.offset.reset", "earliest");
    let (consumer, inbox): (StreamConsumer, _) = (kafka.create()?, outbox.inbox(pool.clone()));
    consumer.subscribe(&[&topic])?;
    for delivery in 1..=2 {
        let message = consumer.recv().await?;
        let event = event_from(&message, None)?;
        let create_job =
            sqlx::query("INSERT INTO example_jobs VALUES ($1)").bind(event.json::<OrderPaid>()?.order_id);
        let outcome =
            inbox.once("shipping", event.id(), async |tx| create_job.execute(&mut **tx).await).await?;
        consumer.store_offset_from_message(&message)?;
        println!(
            "shipping: delivery {delivery} of {}: {}",
            event.id(),
            if outcome.is_applied() { "job created" } else { "skipped" }
        );
    }
    let jobs: i64 = sqlx::query_scalar("SELECT count(*) FROM example_jobs").fetch_one(&pool).await?;
    println!("result:   {jobs} job");
    Ok(())
}
