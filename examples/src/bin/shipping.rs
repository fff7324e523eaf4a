//! The second of two services on PostgreSQL and Kafka. `shop.rs` says how to run both.

use std::env::var;

use txoutbox::kafka::KafkaSource;
use txoutbox::postgres::{PgOutbox, PgTx, sqlx};
use txoutbox_examples::OrderPaid;

async fn ship(tx: &mut PgTx, paid: OrderPaid) -> anyhow::Result<()> {
    sqlx::query("INSERT INTO shipments VALUES ($1)").bind(paid.order_id).execute(&mut **tx).await?;
    println!("order {} is shipped", paid.order_id);
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let pool = sqlx::PgPool::connect(&var("DATABASE_URL")?).await?;
    let outbox = PgOutbox::new("shipping_outbox")?;
    outbox.migrate(&pool).await?;
    sqlx::raw_sql("CREATE TABLE IF NOT EXISTS shipments (order_id bigint)").execute(&pool).await?;
    let consumer = outbox
        .consumer(pool, "shipping")
        .from(KafkaSource::connect(&var("KAFKA")?)?.topic("orders"))
        .on(ship);
    Ok(consumer.run().await?)
}
