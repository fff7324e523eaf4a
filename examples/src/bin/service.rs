//! An axum service with the relay and the dashboard inside it.
//!
//! ```sh
//! cargo run -p txoutbox-examples --features service --bin service -- shop.db 127.0.0.1:3000 https://example.com/hooks
//! curl -X POST 127.0.0.1:3000/orders/42/pay    # then open 127.0.0.1:3000/outbox
//! ```

use anyhow::Context;
use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::post;
use txoutbox::dashboard::Dashboard;
use txoutbox::http::HttpPublisher;
use txoutbox::sqlite::sqlx::{self, SqlitePool};
use txoutbox::sqlite::{SqliteOutbox, connect_options};
use txoutbox::{Message, Relay, RelayHandle};

#[derive(Clone)]
struct Shop {
    pool: SqlitePool,
    outbox: SqliteOutbox,
    relay: RelayHandle,
}

impl Shop {
    async fn pay(&self, order_id: i64) -> anyhow::Result<String> {
        let mut tx = self.pool.begin_with("BEGIN IMMEDIATE").await?;
        sqlx::query("INSERT INTO paid_orders VALUES (?)").bind(order_id).execute(&mut *tx).await?;
        let message = Message::json("orders", &serde_json::json!({ "order_id": order_id }))?;
        let event_id = self.outbox.enqueue(&mut tx, message.key(format!("order-{order_id}"))).await?;
        tx.commit().await?;
        self.relay.wake();
        Ok(event_id.to_string())
    }
}

async fn pay(State(shop): State<Shop>, Path(order_id): Path<i64>) -> Result<String, StatusCode> {
    shop.pay(order_id).await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let argument =
        |position| std::env::args().nth(position).context("give a file, an address and a webhook's URL");
    let pool = SqlitePool::connect_with(connect_options(argument(1)?)).await?;
    let outbox = SqliteOutbox::default();
    outbox.migrate(&pool).await?;
    sqlx::raw_sql("CREATE TABLE IF NOT EXISTS paid_orders (id INTEGER PRIMARY KEY)").execute(&pool).await?;

    let relay = Relay::new(outbox.store(pool.clone()), HttpPublisher::connect(&argument(3)?)?);
    let app = Router::new()
        .route("/orders/{id}/pay", post(pay))
        .nest("/outbox", Dashboard::new(outbox.store(pool.clone())).into_router())
        .with_state(Shop { pool, outbox, relay: relay.handle() });
    let listener = tokio::net::TcpListener::bind(argument(2)?).await?;
    let stop = txoutbox::shutdown_signal();
    println!("listening on {}", listener.local_addr()?);

    // The relay stops after the server has, and a relay that cannot run stops the service.
    let server = axum::serve(listener, app).with_graceful_shutdown(stop);
    Ok(relay.run_until(async { drop(server.await) }).await?)
}
