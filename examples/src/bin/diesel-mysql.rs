//! A diesel-async service on MySQL. Its migrations, relay and inbox all use its own pool.
//!
//! ```sh
//! dev/services up mysql && eval "$(dev/services env)"
//! cargo run -p txoutbox-examples --features diesel --bin diesel-mysql -- "$TEST_MYSQL_URL"
//! ```

use anyhow::Context;
use diesel::prelude::{ExpressionMethods, QueryDsl};
use diesel_async::pooled_connection::{AsyncDieselConnectionManager, deadpool::Pool};
use diesel_async::{AsyncConnection, AsyncMysqlConnection, RunQueryDsl, SimpleAsyncConnection};
use txoutbox::memory::MemoryPublisher;
use txoutbox::mysql::MySqlOutbox;
use txoutbox::{Inbox, Message, Relay};
use txoutbox_examples::OrderPaid;

use self::schema::{example_jobs, example_orders};

#[allow(unreachable_pub, reason = "diesel's macro writes these items")]
mod schema {
    diesel::table! { example_orders { id -> BigInt } }
    diesel::table! { example_jobs (order_id) { order_id -> BigInt } }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let url = std::env::args().nth(1).context("give a mysql:// URL")?;
    let pool = Pool::builder(AsyncDieselConnectionManager::<AsyncMysqlConnection>::new(url)).build()?;
    let outbox = MySqlOutbox::new("example_outbox")?;
    let broker = MemoryPublisher::new();
    outbox.migrate(&pool).await?;
    let mut connection = pool.get().await?;
    let tables = "DROP TABLE IF EXISTS example_orders, example_jobs;
                  CREATE TABLE example_orders (id BIGINT PRIMARY KEY); CREATE TABLE example_jobs (order_id BIGINT)";
    connection.batch_execute(tables).await?;

    let pay = connection.transaction(async |tx| {
        diesel::insert_into(example_orders::table).values(example_orders::id.eq(42)).execute(tx).await?;
        outbox.enqueue(tx, Message::json("orders", &OrderPaid { order_id: 42 })?.key("order-42")).await?;
        anyhow::Ok(())
    });
    pay.await?;
    Relay::new(outbox.store(pool.clone()), broker.clone()).drain().await?;

    // Each event is delivered twice, as it may be.
    let inbox = outbox.inbox(pool.clone());
    for event in [broker.events(), broker.events()].concat() {
        let job = example_jobs::order_id.eq(event.json::<OrderPaid>()?.order_id);
        inbox
            .once("shipping", event.id(), async |tx| {
                diesel::insert_into(example_jobs::table).values(job).execute(tx).await
            })
            .await?;
    }
    println!("result: {} job", example_jobs::table.count().get_result::<i64>(&mut connection).await?);
    Ok(())
}
