//! An order saga across three services, each with its own database. They share a process here, and a broker in memory.
//!
//! ```sh
//! cargo run -p txoutbox-examples --features saga --bin saga -- 127.0.0.1:3000
//! curl -X POST '127.0.0.1:3000/orders?item=tea&cents=500' -H 'Idempotency-Key: order-1'    # repeat it to see the state
//! cargo test -p txoutbox-examples --features saga --bin saga
//! ```

mod events;
mod orders;
mod payments;
mod shipping;
#[cfg(test)]
mod tests;

use std::path::Path;

use anyhow::Context;
use txoutbox::memory::MemoryBroker;
use txoutbox::sqlite::sqlx::{self, SqlitePool};
use txoutbox::sqlite::{SqliteOutbox, connect_options};

async fn open(file: &Path, schema: &'static str) -> anyhow::Result<SqlitePool> {
    let pool = SqlitePool::connect_with(connect_options(file)).await?;
    SqliteOutbox::default().migrate(&pool).await?;
    sqlx::raw_sql(schema).execute(&pool).await?;
    Ok(pool)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let orders = open(&folder.path().join("orders.db"), orders::SCHEMA).await?;
    let payments = open(&folder.path().join("payments.db"), "").await?;
    let shipping = open(&folder.path().join("shipping.db"), shipping::SCHEMA).await?;
    let listener = tokio::net::TcpListener::bind(std::env::args().nth(1).context("give an address")?).await?;
    let address = listener.local_addr()?;
    let server =
        axum::serve(listener, orders::api(&orders)).with_graceful_shutdown(txoutbox::shutdown_signal());
    println!("listening on {address}");

    let broker = MemoryBroker::new();
    tokio::try_join!(
        orders::service(&orders, &broker).run_until(async { drop(server.await) }),
        payments::service(&payments, &broker, payments::Provider::default()).run(),
        shipping::service(&shipping, &broker).run(),
    )?;
    Ok(())
}
