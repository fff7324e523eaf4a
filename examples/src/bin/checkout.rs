//! The whole pattern on SQLite, with a broker in memory: `cargo run -p txoutbox-examples`.

use txoutbox::memory::MemoryPublisher;
use txoutbox::sqlite::sqlx::{self, SqlitePool};
use txoutbox::sqlite::{SqliteOutbox, connect_options};
use txoutbox::{Inbox, Message, Relay};
use txoutbox_examples::{OrderPaid, crash_before_the_mark};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let pool = SqlitePool::connect_with(connect_options(folder.path().join("shop.db"))).await?;
    let (outbox, broker) = (SqliteOutbox::default(), MemoryPublisher::new());
    outbox.migrate(&pool).await?;
    sqlx::raw_sql("CREATE TABLE paid_orders (id INTEGER); CREATE TABLE jobs (order_id INTEGER)")
        .execute(&pool)
        .await?;

    for (order_id, card_accepted) in [(42, true), (43, false)] {
        let mut tx = pool.begin_with("BEGIN IMMEDIATE").await?;
        sqlx::query("INSERT INTO paid_orders VALUES (?)").bind(order_id).execute(&mut *tx).await?;
        let message = Message::json("orders", &OrderPaid { order_id })?.key(format!("order-{order_id}"));
        outbox.enqueue(&mut tx, message).await?;
        if card_accepted {
            tx.commit().await?;
            println!("shop:     order {order_id} is paid; it commits with its event");
        } else {
            tx.rollback().await?;
            println!("shop:     order {order_id} rolls back, and its event with it");
        }
    }

    crash_before_the_mark(outbox.store(pool.clone()), broker.clone()).await?;
    println!("relay:    stopped after the broker's acknowledgement, before marking the row");
    Relay::new(outbox.store(pool.clone()), broker.clone()).run_until_empty(std::future::pending()).await?;
    println!("relay:    started again, and sent the unmarked row");

    let inbox = outbox.inbox(pool.clone());
    for event in broker.events() {
        let OrderPaid { order_id } = event.json()?;
        let create_job = sqlx::query("INSERT INTO jobs VALUES (?)").bind(order_id);
        let outcome =
            inbox.once("shipping", event.id(), async |tx| create_job.execute(&mut **tx).await).await?;
        let done = if outcome.is_applied() { "job created" } else { "duplicate, skipped" };
        println!("shipping: event {} for order {order_id}: {done}", event.id());
    }
    let jobs: i64 = sqlx::query_scalar("SELECT count(*) FROM jobs").fetch_one(&pool).await?;
    println!("result:   {} deliveries, {jobs} job", broker.events().len());
    Ok(())
}
