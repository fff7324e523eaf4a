//! One of two services on PostgreSQL and Kafka. It takes payments, and `shipping` consumes them.
//!
//! ```sh
//! dev/services up postgres kafka && eval "$(dev/services env)"
//! export DATABASE_URL=$TEST_POSTGRES_URL KAFKA=$TEST_KAFKA_BROKERS
//! cargo run -p txoutbox-examples --features kafka --bin shop -- 42 43
//! cargo run -p txoutbox-examples --features kafka --bin shipping
//! ```

use std::env::var;

use txoutbox::kafka::KafkaPublisher;
use txoutbox::kafka::rdkafka::ClientConfig;
use txoutbox::kafka::rdkafka::admin::{AdminClient, NewTopic, TopicReplication};
use txoutbox::postgres::PgOutbox;
use txoutbox::postgres::sqlx::{self, PgPool};
use txoutbox::{Kind, Message, Relay};
use txoutbox_examples::OrderPaid;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let pool = PgPool::connect(&var("DATABASE_URL")?).await?;
    let outbox = PgOutbox::new("shop_outbox")?;
    outbox.migrate(&pool).await?;
    sqlx::raw_sql("CREATE TABLE IF NOT EXISTS paid_orders (id bigint)").execute(&pool).await?;
    let admin: AdminClient<_> = ClientConfig::new().set("bootstrap.servers", var("KAFKA")?).create()?;
    admin
        .create_topics(
            [&NewTopic::new(OrderPaid::TOPIC, 3, TopicReplication::Fixed(-1))],
            &Default::default(),
        )
        .await?;

    for order_id in std::env::args().skip(1) {
        let order_id = order_id.parse()?;
        let mut tx = pool.begin().await?;
        sqlx::query("INSERT INTO paid_orders VALUES ($1)").bind(order_id).execute(&mut *tx).await?;
        outbox.enqueue(&mut tx, Message::of(&OrderPaid { order_id })?).await?;
        tx.commit().await?;
    }
    let relay = Relay::new(outbox.store(pool), KafkaPublisher::connect(&var("KAFKA")?)?);
    relay.drain().await?;
    Ok(())
}
