//! Orders leads the saga. Its state is a row: `placed`, and then `paid` or `cancelled`.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use axum::extract::{self, Query};
use axum::http::{HeaderMap, StatusCode};
use serde::Deserialize;
use txoutbox::memory::MemoryBroker;
use txoutbox::sqlite::sqlx::{self, SqlitePool};
use txoutbox::sqlite::{SqliteOutbox, SqliteTx};
use txoutbox::{Message, Relay, Service, State};

use crate::events::*;

pub(crate) const TIME_TO_PAY: Duration = Duration::from_secs(15 * 60);
pub(crate) const SCHEMA: &str =
    "CREATE TABLE IF NOT EXISTS orders (id TEXT PRIMARY KEY, cents INTEGER, deadline INTEGER, state TEXT)";

pub(crate) fn service(pool: &SqlitePool, broker: &MemoryBroker) -> Service {
    let outbox = SqliteOutbox::default();
    let consumer = outbox
        .consumer(pool.clone(), "orders")
        .from(broker.source().topic("stock").topic("payments").topic("deadlines"))
        .on(on_stock)
        .on(on_payment)
        .on(on_deadline)
        .with_state(outbox.clone());
    Service::new().relay(Relay::new(outbox.store(pool.clone()), broker.clone())).consumer(consumer)
}

pub(crate) fn api(pool: &SqlitePool) -> axum::Router {
    axum::Router::new().route("/orders", axum::routing::post(post)).with_state(pool.clone())
}

#[derive(Deserialize)]
struct Basket {
    item: String,
    cents: i64,
}

async fn post(
    extract::State(pool): extract::State<SqlitePool>,
    headers: HeaderMap,
    Query(basket): Query<Basket>,
) -> Result<String, StatusCode> {
    let key =
        headers.get("idempotency-key").and_then(|key| key.to_str().ok()).ok_or(StatusCode::BAD_REQUEST)?;
    place(&pool, key, &basket.item, basket.cents).await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
}

/// Returns the order's state. The client chooses the id, so a retry finds the row and enqueues nothing.
pub(crate) async fn place(pool: &SqlitePool, order: &str, item: &str, cents: i64) -> Result<String> {
    let mut tx = pool.begin_with("BEGIN IMMEDIATE").await?;
    let deadline = txoutbox::now() + TIME_TO_PAY;
    let insert = sqlx::query("INSERT INTO orders VALUES (?, ?, ?, 'placed') ON CONFLICT DO NOTHING");
    let insert = insert.bind(order).bind(cents).bind(deadline.duration_since(UNIX_EPOCH)?.as_secs() as i64);
    if insert.execute(&mut *tx).await?.rows_affected() == 1 {
        let placed = Message::of(&OrderPlaced { order: order.into(), item: item.into() })?;
        let timer = Message::of(&DeadlinePassed { order: order.into() })?.deliver_at(deadline);
        SqliteOutbox::default().enqueue_all(&mut tx, [placed, timer]).await?;
    }
    let state =
        sqlx::query_scalar("SELECT state FROM orders WHERE id = ?").bind(order).fetch_one(&mut *tx).await?;
    tx.commit().await?;
    Ok(state)
}

async fn on_stock(tx: &mut SqliteTx, State(outbox): State<SqliteOutbox>, stock: Stock) -> Result<()> {
    let order = match stock {
        Stock::Reserved { order } => order,
        Stock::SoldOut { order } => return cancel(tx, &outbox, order).await,
    };
    let open = sqlx::query_as("SELECT cents, deadline FROM orders WHERE id = ? AND state = 'placed'");
    if let Some((cents, deadline)) = open.bind(&order).fetch_optional(&mut **tx).await? {
        let charge = Message::of(&ChargeCard { order, cents })?;
        outbox.enqueue(tx, charge.expires_at(UNIX_EPOCH + Duration::from_secs(deadline))).await?;
    }
    Ok(())
}

async fn on_payment(tx: &mut SqliteTx, State(outbox): State<SqliteOutbox>, payment: Payment) -> Result<()> {
    let next = match payment {
        Payment::Declined { order } => return cancel(tx, &outbox, order).await,
        Payment::Charged { order } if close(tx, &order, "paid").await? => Message::of(&OrderPaid { order })?,
        // The charge began before the deadline, and the news came after it.
        Payment::Charged { order } => Message::of(&RefundCard { order })?,
    };
    outbox.enqueue(tx, next).await?;
    Ok(())
}

async fn on_deadline(
    tx: &mut SqliteTx,
    State(outbox): State<SqliteOutbox>,
    late: DeadlinePassed,
) -> Result<()> {
    cancel(tx, &outbox, late.order).await
}

async fn cancel(tx: &mut SqliteTx, outbox: &SqliteOutbox, order: String) -> Result<()> {
    if close(tx, &order, "cancelled").await? {
        outbox.enqueue(tx, Message::of(&OrderCancelled { order })?).await?;
    }
    Ok(())
}

/// Returns whether the order was still open.
async fn close(tx: &mut SqliteTx, order: &str, state: &str) -> Result<bool> {
    let update = sqlx::query("UPDATE orders SET state = ? WHERE id = ? AND state = 'placed'");
    Ok(update.bind(state).bind(order).execute(&mut **tx).await?.rows_affected() == 1)
}
