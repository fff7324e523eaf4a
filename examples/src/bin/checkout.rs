//! The whole pattern on SQLite, with a broker in memory: `cargo run -p txoutbox-examples`.

use txoutbox::admin::{Filter, NO_PROGRESS, Repair, State};
use txoutbox::memory::MemoryBroker;
use txoutbox::sqlite::sqlx::{self, SqlitePool};
use txoutbox::sqlite::{SqliteOutbox, SqliteTx, connect_options};
use txoutbox::{Admin, Kind, Message, Relay};
use txoutbox_examples::{OrderPaid, crash_before_the_mark};

async fn ship(tx: &mut SqliteTx, paid: OrderPaid) -> anyhow::Result<()> {
    sqlx::query("INSERT INTO shipments VALUES (?)").bind(paid.order_id).execute(&mut **tx).await?;
    println!("shipping: order {} is shipped", paid.order_id);
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let pool = SqlitePool::connect_with(connect_options(folder.path().join("shop.db"))).await?;
    let outbox = SqliteOutbox::default();
    let broker = MemoryBroker::new();
    outbox.migrate(&pool).await?;
    sqlx::raw_sql("CREATE TABLE paid_orders (id INTEGER); CREATE TABLE shipments (order_id INTEGER)")
        .execute(&pool)
        .await?;

    for order_id in [1, 2, 3, 4] {
        let mut tx = pool.begin_with("BEGIN IMMEDIATE").await?;
        sqlx::query("INSERT INTO paid_orders VALUES (?)").bind(order_id).execute(&mut *tx).await?;
        if order_id == 2 {
            let poison = Message::new(OrderPaid::TOPIC, "not JSON").event_type(OrderPaid::TYPE).key("2");
            outbox.enqueue(&mut tx, poison).await?;
            println!("shop:     a bug writes a poison event for order 2");
        }
        outbox.enqueue(&mut tx, Message::of(&OrderPaid { order_id })?).await?;
        if order_id == 4 {
            tx.rollback().await?;
            println!("shop:     order 4 rolls back, and its event with it");
        } else {
            tx.commit().await?;
            println!("shop:     order {order_id} is paid; it commits with its event");
        }
    }

    crash_before_the_mark(outbox.store(pool.clone()), broker.clone()).await?;
    println!("relay:    crashed after the broker's acknowledgement, before marking the rows");
    Relay::new(outbox.store(pool.clone()), broker.clone()).drain().await?;
    println!("relay:    started again; the broker has {} messages for 4 events", broker.events().len());

    let shipping = || outbox.consumer(pool.clone(), "shipping").from(broker.source()).on(ship);
    shipping().drain().await?;
    let admin = outbox.received(pool.clone(), "shipping").admin();
    let dead = Filter::default().states(&[State::Dead]);
    for entry in admin.list(&dead, None, 10).await? {
        println!(
            "operator: an event of order {} is dead, and holds {} more; discarding it",
            entry.key.unwrap_or_default(),
            entry.held
        );
    }
    admin.repair(Repair::Discard, &dead, NO_PROGRESS).await?;
    shipping().drain().await?;

    let shipped: Vec<i64> =
        sqlx::query_scalar("SELECT order_id FROM shipments ORDER BY 1").fetch_all(&pool).await?;
    println!("result:   one shipment each for the orders {shipped:?}");
    Ok(())
}
