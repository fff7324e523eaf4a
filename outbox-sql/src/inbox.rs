use std::fmt;
use std::marker::PhantomData;

use async_trait::async_trait;
use futures::future::BoxFuture;
use txoutbox_core::inbox::{Capacity, Isolation, Marker, Transactions, Work};
use txoutbox_core::{BoxError, Error, ErrorKind, Inbox, Result};

use crate::dialect::Dialect;
use crate::drivers::ending::give_up;
use crate::drivers::{Begin, Transaction};
use crate::holes;
use crate::statement::Value;
use crate::table::Table;

/// Consumers that race for a marker can conflict before any handler has run.
const CONFLICT_RETRIES: usize = 10;
const RELEASE: &str = "RELEASE SAVEPOINT txoutbox_marker";

/// The [`Inbox`] in a SQL database. Its handlers get the pool's own kind of transaction.
///
/// ```
/// # mod txoutbox { pub use txoutbox_core::*; pub use txoutbox_sqlite as sqlite; }
/// use txoutbox::Inbox;
/// use txoutbox::sqlite::sqlx;
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), txoutbox::BoxError> {
/// # let folder = tempfile::tempdir()?;
/// # let pool = txoutbox::sqlite::sqlx::SqlitePool::connect_with(txoutbox::sqlite::connect_options(folder.path().join("db"))).await?;
/// # let outbox = txoutbox::sqlite::SqliteOutbox::default();
/// # outbox.migrate(&pool).await?;
/// # sqlx::query("CREATE TABLE shipments (id)").execute(&pool).await?;
/// let inbox = outbox.inbox(pool.clone());
/// for _delivery in 0..2 {
///     let ship = sqlx::query("INSERT INTO shipments VALUES (42)");
///     inbox.once("shipping", "event-1", async |tx| ship.execute(&mut **tx).await).await?;
/// }
/// assert_eq!(sqlx::query("SELECT * FROM shipments").fetch_all(&pool).await?.len(), 1);
/// # Ok(()) }
/// ```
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
        let mut new = match transaction.run(D::statements().bind("insert_marker", &self.table, &holes)?).await
        {
            Err(error) if error.kind() == ErrorKind::Duplicate => false,
            Err(error) => return Err(give_up::<D, P>(transaction, error).await),
            Ok(inserted) => inserted == 1,
        };
        if !new {
            // Nothing was written, and committing keeps a connection that some pools would close.
            return P::commit(transaction).await.map(|()| None);
        }
        if let Some((key, version)) = marker.gate {
            // Two statements, because MySQL's upsert cannot say whether it changed the row.
            let holes = holes![consumer = marker.consumer, key, version];
            transaction.run(D::statements().bind("ensure_version", &self.table, &holes)?).await?;
            new = transaction.run(D::statements().bind("raise_version", &self.table, &holes)?).await? == 1;
        }
        if new {
            transaction.run_unprepared("SAVEPOINT txoutbox_marker").await?;
        }
        Ok(new.then_some(transaction))
    }

    /// One script, and so one round trip. A repeat is an error there, because not every driver can count a
    /// script's rows.
    async fn mark(
        &self,
        mut transaction: P::Transaction,
        kept: bool,
        work: &Work<'_>,
    ) -> Result<Option<P::Transaction>> {
        let holes = holes![
            kept,
            consumer = work.consumer,
            event_id = Value::each(work.event_ids, |&id| id),
            isolation = work.isolation.map(Isolation::as_str),
            // A little longer than our own, so that the error is ours unless the process is frozen.
            timeout_ms = work.timeout.as_millis().saturating_add(250).min(i32::MAX as u128) as i64,
        ];
        let sql = |name| D::received_statements().fill(name, &self.table, &holes);
        let Err(error) = transaction.run_unprepared(&sql("begin_work")?).await else {
            return Ok(Some(transaction));
        };
        let error = match transaction.run_if_any(&sql("after_failed_begin")?).await {
            Ok(()) => give_up::<D, P>(transaction, error).await,
            Err(_) => error,
        };
        if error.kind() == ErrorKind::Duplicate { Ok(None) } else { Err(error) }
    }
}

/// Whether the transaction had ended, and not merely failed. Some drivers keep only an error's words.
fn lacks_the_savepoint(error: &Error) -> bool {
    let text = format!("{error:#}");
    let names_ours =
        ["txoutbox_marker", "RELEASE SAVEPOINT", "TO SAVEPOINT"].iter().any(|words| text.contains(words));
    error.kind() == ErrorKind::InvalidInput || names_ours
}

/// A deferred constraint or a serialization failure, which the commit itself reports, keeps its kind.
fn cannot_commit(cause: Error) -> Error {
    if matches!(cause.kind(), ErrorKind::Unavailable | ErrorKind::Conflict | ErrorKind::Duplicate) {
        return cause;
    }
    let message = "cannot commit; if the transaction failed or ended inside the handler, return database errors from it";
    Error::new(ErrorKind::Other, message).with_source(cause)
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

    fn transactions(&self) -> Option<&dyn Transactions<P::Transaction>> {
        Some(self)
    }

    /// The database is blamed on the word of the driver or the server, and never on that of a handler's own text.
    fn roll_back<'a>(
        &'a self,
        mut transaction: P::Transaction,
        cause: &'a BoxError,
    ) -> BoxFuture<'a, ErrorKind> {
        Box::pin(async move {
            let causes =
                || std::iter::successors(Some(&**cause as &dyn std::error::Error), |&cause| cause.source());
            let mut kind = causes().find_map(D::error_codes).map(|codes| D::ERRORS.handler_fault(&codes));
            if kind.is_none()
                && let Err(answer) = transaction.run_if_any(D::ASK_FOR_THE_FAULT).await
            {
                kind = causes().find_map(|cause| D::hidden_fault(&answer, &cause.to_string()));
            }
            let probe = transaction.run_unprepared("ROLLBACK TO SAVEPOINT txoutbox_marker").await;
            if probe.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unavailable) {
                return ErrorKind::Unavailable;
            }
            P::roll_back(transaction).await;
            match kind.unwrap_or(ErrorKind::Handler) {
                ErrorKind::Handler if probe.as_ref().is_err_and(lacks_the_savepoint) => {
                    ErrorKind::InvalidInput
                }
                kind => kind,
            }
        })
    }

    /// PostgreSQL's `COMMIT` of a failed transaction raises no error, and MySQL ends a transaction at
    /// a deadlock. The savepoint exists only while the transaction that has the marker is healthy.
    async fn commit(&self, mut transaction: P::Transaction) -> Result<()> {
        transaction.run_unprepared(RELEASE).await.map_err(cannot_commit)?;
        P::commit(transaction).await
    }
}

#[async_trait]
impl<D: Dialect, P: Begin<D>> Transactions<P::Transaction> for SqlInbox<D, P> {
    async fn begin_work(
        &self,
        work: &Work<'_>,
        kept: Option<P::Transaction>,
    ) -> Result<Option<P::Transaction>> {
        match kept {
            Some(empty) => self.mark(empty, true, work).await,
            None => self.mark(self.pool.begin_writing().await?, false, work).await,
        }
    }

    async fn commit_work(&self, mut transaction: P::Transaction) -> Result<Option<P::Transaction>> {
        let keeping = D::received_statements().fill("commit_and_keep", &self.table, &[])?;
        match transaction.run_unprepared(if keeping.is_empty() { RELEASE } else { &keeping }).await {
            Ok(()) if keeping.is_empty() => P::commit(transaction).await.map(|()| None),
            Ok(()) => Ok(Some(transaction)),
            Err(cause) if lacks_the_savepoint(&cause) => {
                Err(Error::new(ErrorKind::InvalidInput, "the transaction ended inside the handler")
                    .with_source(cause))
            }
            Err(cause) => Err(cannot_commit(cause)),
        }
    }

    async fn release(&self, empty: P::Transaction) {
        // Nothing depends on it.
        let _ = P::commit(empty).await;
    }

    fn capacity(&self) -> Capacity {
        if D::ONE_WRITER {
            Capacity::OneWriter
        } else {
            self.pool.size().map_or(Capacity::Unknown, Capacity::Connections)
        }
    }
}

impl<D, P> fmt::Debug for SqlInbox<D, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SqlInbox").field("table", &self.table).finish_non_exhaustive()
    }
}
