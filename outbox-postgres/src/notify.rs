//! `NOTIFY`, for quiet tables whose writers are in another process.

use txoutbox_core::Result;
use txoutbox_sql::drivers::Pool;

use crate::{PgOutbox, Postgres};

fn channel(outbox: &PgOutbox) -> String {
    format!("txoutbox_{}", outbox.table().name())
}

/// Adds or removes a trigger that notifies relays of each insert.
///
/// Use it on quiet tables only: PostgreSQL commits notifying transactions one at a time, and cannot
/// prepare them. In the writer's own process, [`RelayHandle::wake`](txoutbox_core::RelayHandle::wake)
/// is free.
pub async fn set_notify(outbox: &PgOutbox, pool: &(impl Pool<Postgres> + Clone), on: bool) -> Result<()> {
    let database = outbox.database(pool.clone());
    let (table, function, channel) = (database.name(""), database.name("_notify"), channel(outbox));
    let sql = match on {
        true => format!(
            "CREATE OR REPLACE FUNCTION {function}() RETURNS trigger LANGUAGE plpgsql AS
             $$ BEGIN NOTIFY {channel}; RETURN NULL; END $$;
             CREATE OR REPLACE TRIGGER {channel} AFTER INSERT ON {table} EXECUTE FUNCTION {function}()"
        ),
        false => format!("DROP FUNCTION IF EXISTS {function} CASCADE"),
    };
    pool.script(&sql).await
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
    loop {
        let Err(error) = listen().await;
        tracing::debug!(%error, "cannot listen for notifications; polling meanwhile");
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    }
}
