use std::fmt;
use std::marker::PhantomData;

use async_trait::async_trait;
use txoutbox_core::inbox::Marker;
use txoutbox_core::{Error, ErrorKind, Inbox, Result};

use crate::dialect::Dialect;
use crate::drivers::{Begin, Transaction};
use crate::{Table, holes};

/// Consumers that race for a marker can conflict before any handler has run.
const CONFLICT_RETRIES: usize = 10;

/// The [`Inbox`] in a SQL database. Its handlers get the pool's own kind of transaction.
#[derive(Clone)]
pub struct SqlInbox<D, P> {
    table: Table,
    pool: P,
    dialect: PhantomData<D>,
}

impl<D: Dialect, P: Begin<D>> SqlInbox<D, P> {
    pub(crate) fn new(table: Table, pool: P) -> Self {
        Self { table, pool, dialect: PhantomData }
    }

    async fn try_begin(&self, marker: &Marker<'_>) -> Result<Option<P::Transaction>> {
        let mut transaction = self.pool.begin_writing().await?;
        let holes = holes![consumer = marker.consumer, event_id = marker.event_id];
        let mut new =
            match transaction.run(D::statements().bind::<D>("insert_marker", &self.table, &holes)?).await {
                Err(error) if error.kind() == ErrorKind::Duplicate => false,
                inserted => inserted? == 1,
            };
        if !new {
            // Nothing was written, and committing keeps a connection that some pools would close.
            return P::commit(transaction).await.map(|()| None);
        }
        if let Some((key, version)) = marker.gate {
            // Two statements, because MySQL's upsert cannot say whether it changed the row.
            let holes = holes![consumer = marker.consumer, key, version];
            transaction.run(D::statements().bind::<D>("ensure_version", &self.table, &holes)?).await?;
            new =
                transaction.run(D::statements().bind::<D>("raise_version", &self.table, &holes)?).await? == 1;
        }
        if new {
            transaction.run_unprepared("SAVEPOINT txoutbox_marker").await?;
        }
        Ok(new.then_some(transaction))
    }
}

#[async_trait]
impl<D: Dialect, P: Begin<D>> Inbox for SqlInbox<D, P> {
    type Transaction = P::Transaction;

    async fn begin(&self, marker: &Marker<'_>) -> Result<Option<P::Transaction>> {
        for _ in 0..CONFLICT_RETRIES {
            match self.try_begin(marker).await {
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                result => return result,
            }
        }
        self.try_begin(marker).await
    }

    /// PostgreSQL's `COMMIT` of a failed transaction raises no error, and MySQL ends a transaction at
    /// a deadlock. The savepoint exists only while the transaction that has the marker is healthy.
    async fn commit(&self, mut transaction: P::Transaction) -> Result<()> {
        transaction.run_unprepared("RELEASE SAVEPOINT txoutbox_marker").await.map_err(|cause| {
            if cause.kind() == ErrorKind::Unavailable {
                return cause;
            }
            let message =
                "the transaction failed or ended inside the handler; return database errors from it";
            Error::new(ErrorKind::Other, message).with_source(cause)
        })?;
        P::commit(transaction).await
    }
}

impl<D, P> fmt::Debug for SqlInbox<D, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SqlInbox").field("table", &self.table).finish_non_exhaustive()
    }
}
