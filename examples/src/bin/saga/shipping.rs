//! Shipping keeps the stock. It reserves an item, and later ships it or puts it back.

use anyhow::Result;
use txoutbox::memory::MemoryBroker;
use txoutbox::sqlite::sqlx::{self, SqlitePool};
use txoutbox::sqlite::{SqliteOutbox, SqliteTx};
use txoutbox::{Message, Relay, Service, State};

use crate::events::*;

pub(crate) const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS stock (item TEXT PRIMARY KEY, count INTEGER);
    CREATE TABLE IF NOT EXISTS reservations (order_id TEXT, item TEXT);
    CREATE TABLE IF NOT EXISTS shipments (order_id TEXT);
    INSERT OR IGNORE INTO stock VALUES ('tea', 10)";

pub(crate) fn service(pool: &SqlitePool, broker: &MemoryBroker) -> Service {
    let outbox = SqliteOutbox::default();
    let consumer = outbox
        .consumer(pool.clone(), "shipping")
        .from(broker.source().topic("orders"))
        .on(reserve)
        .on(ship)
        .on(put_back)
        .with_state(outbox.clone());
    Service::new().relay(Relay::new(outbox.store(pool.clone()), broker.clone())).consumer(consumer)
}

pub(crate) async fn reserve(
    tx: &mut SqliteTx,
    State(outbox): State<SqliteOutbox>,
    placed: OrderPlaced,
) -> Result<()> {
    let OrderPlaced { order, item } = placed;
    let take = sqlx::query("UPDATE stock SET count = count - 1 WHERE item = ? AND count > 0").bind(&item);
    let stock = if take.execute(&mut **tx).await?.rows_affected() == 1 {
        sqlx::query("INSERT INTO reservations VALUES (?, ?)")
            .bind(&order)
            .bind(&item)
            .execute(&mut **tx)
            .await?;
        Stock::Reserved { order }
    } else {
        Stock::SoldOut { order }
    };
    outbox.enqueue(tx, Message::of(&stock)?).await?;
    Ok(())
}

pub(crate) async fn ship(tx: &mut SqliteTx, paid: OrderPaid) -> Result<()> {
    sqlx::query("INSERT INTO shipments VALUES (?)").bind(paid.order).execute(&mut **tx).await?;
    Ok(())
}

async fn put_back(tx: &mut SqliteTx, cancelled: OrderCancelled) -> Result<()> {
    let release = sqlx::query_scalar("DELETE FROM reservations WHERE order_id = ? RETURNING item");
    let item: Option<String> = release.bind(cancelled.order).fetch_optional(&mut **tx).await?;
    sqlx::query("UPDATE stock SET count = count + 1 WHERE item = ?").bind(item).execute(&mut **tx).await?;
    Ok(())
}
