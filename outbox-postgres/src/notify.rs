//! `NOTIFY`, for quiet tables whose writers are in another process.

use txoutbox_core::Result;
use txoutbox_sql::drivers::Pool;

use crate::postgres::{PgOutbox, Postgres};

#[cfg(any(feature = "sqlx", feature = "tokio-postgres"))]
pub(crate) fn channel(outbox: &PgOutbox) -> String {
    format!("txoutbox_{}", outbox.table().name())
}

/// Adds or removes a trigger that notifies relays of each insert.
///
/// Use it on quiet tables only: PostgreSQL commits notifying transactions one at a time, and cannot
/// prepare them. In the writer's own process, [`RelayHandle::wake`](txoutbox_core::RelayHandle::wake)
/// is free.
pub async fn set_notify(outbox: &PgOutbox, pool: &(impl Pool<Postgres> + Clone), on: bool) -> Result<()> {
    outbox.database(pool.clone()).execute(if on { "add_notify" } else { "drop_notify" }, &[]).await
}

/// Wakes a relay at each notification from the trigger of [`set_notify`], until it is dropped. It
/// keeps one of the pool's connections. The relay still polls, so a lost notification costs only time.
#[cfg(feature = "sqlx")]
pub async fn wake_on_notify(outbox: &PgOutbox, pool: &sqlx::PgPool, relay: txoutbox_core::RelayHandle) {
    let listen = async || -> sqlx::Result<std::convert::Infallible> {
        let mut listener = sqlx::postgres::PgListener::connect_with(pool).await?;
        listener.listen(&channel(outbox)).await?;
        loop {
            relay.wake();
            listener.try_recv().await?;
        }
    };
    keep_listening(listen).await
}

#[cfg(any(feature = "sqlx", feature = "tokio-postgres"))]
pub(crate) async fn keep_listening<
    E: std::fmt::Display,
    F: Future<Output = Result<std::convert::Infallible, E>>,
>(
    listen: impl Fn() -> F,
) {
    loop {
        let Err(error) = listen().await;
        tracing::debug!(%error, "cannot listen for notifications; polling meanwhile");
        drop(error);
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    }
}
