//! Handlers and their markers, in one transaction.

use parking_lot::Mutex;
use std::collections::HashSet;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use metrics::Counter;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::Received;
use super::calls::{CALL_TIMEOUT, call, outage};
use super::effect::Waiters;
use super::handler_error::HandlerError;
use super::route::{Setting, Step};
use crate::backoff::Backoff;
use crate::inbox::{Capacity, Isolation, Marker, Work};
use crate::testing::BeforeCommit;
use crate::{BoxError, Error, ErrorKind, Event, Inbox, PublishError, within};

const CONFLICT_RETRIES: u32 = 5;
const CONFLICT_BACKOFF: Backoff =
    Backoff { first: Duration::from_millis(2), longest: Duration::from_millis(50) };
/// SQLite's other writers look for the lock every 100 ms. They would never find it free if we did not rest.
const WRITER_TURN: Duration = Duration::from_millis(500);
const WRITER_REST: Duration = Duration::from_millis(110);

pub(super) struct Transactor<I: Inbox> {
    pub inbox: I,
    pub received: Arc<dyn Received>,
    pub isolation: Option<Isolation>,
    pub timeout: Duration,
    pub before_commit: Option<BeforeCommit>,
    pub duplicates: Counter,
    pub turn: Mutex<WriterTurn>,
}

/// Our turn at a database that has one write lock.
#[derive(Clone, Copy)]
pub(super) struct WriterTurn {
    began: Instant,
    last_transaction_ended: Instant,
}

impl WriterTurn {
    pub(super) fn new() -> Self {
        Self { began: Instant::now(), last_transaction_ended: Instant::now() }
    }
}

pub(super) fn capacity(inbox: &impl Inbox) -> Capacity {
    inbox.transactions().map_or(Capacity::Unknown, |transactions| transactions.capacity())
}

/// An event, and what its transaction does with it.
pub(super) struct Routed<'a, Tx> {
    /// The place of its route among the consumer's.
    pub route: usize,
    pub step: &'a Step<Tx>,
    pub event: &'a Event,
}

fn ids<'a, Tx>(routed: &[Routed<'a, Tx>]) -> Vec<&'a str> {
    routed.iter().map(|routed| routed.event.id()).collect()
}

pub(super) fn stopped() -> PublishError {
    PublishError::interrupted("the consumer has stopped")
}

/// Why a transaction did not commit.
enum Aborted {
    /// Some of the events have markers.
    Repeats,
    Conflict(BoxError),
    /// The transaction ended inside a handler, which then failed or else went on outside it.
    Ended(Option<BoxError>),
    Failure(PublishError),
}

impl<I: Inbox> Transactor<I> {
    pub(super) async fn let_go(&self, kept: Option<I::Transaction>) {
        if let (Some(empty), Some(transactions)) = (kept, self.inbox.transactions()) {
            let _ = call(transactions.release(empty).map(Ok)).await;
        }
    }

    async fn begin(
        &self,
        work: &Work<'_>,
        kept: Option<I::Transaction>,
    ) -> crate::Result<Option<I::Transaction>> {
        match (self.inbox.transactions(), work.event_ids) {
            (Some(transactions), _) => transactions.begin_work(work, kept).await,
            (None, [event_id]) => self.inbox.begin(&Marker::new(work.consumer, event_id)).await,
            (None, _) => Err(Error::new(ErrorKind::Config, "this inbox has no batches")),
        }
    }

    /// Returns the connection, if the inbox keeps it for the next transaction.
    async fn commit(&self, transaction: I::Transaction) -> crate::Result<Option<I::Transaction>> {
        match self.inbox.transactions() {
            Some(transactions) => transactions.commit_work(transaction).await,
            None => self.inbox.commit(transaction).await.map(|()| None),
        }
    }

    async fn transact(
        &self,
        routed: &[Routed<'_, I::Transaction>],
        kept: Option<I::Transaction>,
        setting: Setting<'_>,
        waiters: &Waiters<'_>,
    ) -> Result<Option<I::Transaction>, Aborted> {
        let ids = ids(routed);
        let work =
            Work { isolation: self.isolation, ..Work::new(self.received.consumer(), &ids, self.timeout) };
        let patience = self.timeout.max(CALL_TIMEOUT);
        let mut transaction = match within(patience, "the database", self.begin(&work, kept)).await {
            Ok(transaction) => transaction.ok_or(Aborted::Repeats)?,
            // Another process has the marker, and may be frozen. Trying again at once would not help.
            Err(error) if error.kind() == ErrorKind::Conflict => {
                return Err(Aborted::Failure(PublishError::interrupted(error)));
            }
            Err(error) => return Err(Aborted::Failure(outage(error))),
        };
        let deadline = Instant::now() + self.timeout;
        let handling = AssertUnwindSafe(self.handle(&mut transaction, routed, setting)).catch_unwind();
        let handled = tokio::select! {
            biased;
            handled = timeout_at(deadline, handling) => handled.ok(),
            () = waiters.all_cancelled() => return Err(Aborted::Failure(stopped())),
        };
        let timed_out =
            || PublishError::interrupted(format!("the handler did not finish within {:?}", self.timeout));
        let cause = match handled {
            Some(Ok(Ok(()))) => {
                return within(patience, "the database", self.commit(transaction)).await.map_err(|error| {
                    match error.kind() {
                        ErrorKind::InvalidInput => Aborted::Ended(None),
                        _ if Instant::now() >= deadline => Aborted::Failure(timed_out()),
                        kind => blame(kind, error.into()),
                    }
                });
            }
            Some(Ok(Err(cause))) if Instant::now() < deadline => cause,
            Some(Err(_)) => "the handler panicked".into(),
            // The server may have cut it short first.
            _ => {
                // The handler's statement can keep the connection busy for long, so the worker stays taken meanwhile.
                waiters.answer(timed_out());
                let _ = within(
                    10 * patience,
                    "the database",
                    self.inbox.roll_back(transaction, &"late".into()).map(Ok),
                )
                .await;
                return Err(Aborted::Failure(timed_out()));
            }
        };
        let kind = within(patience, "the database", self.inbox.roll_back(transaction, &cause).map(Ok)).await;
        match kind.unwrap_or(ErrorKind::Unavailable) {
            ErrorKind::InvalidInput => Err(Aborted::Ended(Some(cause))),
            kind => Err(judge(kind, cause)),
        }
    }

    /// Work may have committed without its markers, or markers without their work. Running the events again, or
    /// passing over them, could both be wrong, so that is left to an operator.
    async fn after_an_early_end(
        &self,
        ids: &[&str],
        cause: Option<BoxError>,
        waiters: &Waiters<'_>,
    ) -> PublishError {
        let marked = match call(self.received.applied(ids)).await {
            Ok(applied) => !applied.is_empty(),
            Err(error) => {
                tracing::error!(
                    ?ids,
                    "a handler's transaction ended inside it, and its markers cannot be read"
                );
                return outage(error);
            }
        };
        let advice = match cause {
            // The database rolled it back, as a trigger can, and the handler passed the error on.
            Some(cause) if !marked => {
                return HandlerError::verdict(cause).unwrap_or_else(PublishError::failed);
            }
            _ if marked => {
                "their markers committed and their work may be incomplete; delete the markers to run them again"
            }
            _ => "some of their work may have committed with no marker; check that before you retry them",
        };
        tracing::error!(?ids, "a handler's transaction ended inside it: {advice}");
        let error = PublishError::rejected(format!(
            "the transaction ended inside a handler, by COMMIT, ROLLBACK, DDL on MySQL, or an error that the handler \
             ignored; the log names its {} events: {advice}",
            ids.len()
        ));
        // Splitting the batch would run them again.
        waiters.answer(error.clone());
        error
    }

    fn handle<'a>(
        &'a self,
        transaction: &'a mut I::Transaction,
        routed: &'a [Routed<'_, I::Transaction>],
        setting: Setting<'a>,
    ) -> BoxFuture<'a, Result<(), BoxError>> {
        let groups: Vec<_> = routed.chunk_by(|a, b| a.route == b.route).collect();
        Box::pin(async move {
            for group in groups {
                let events: Vec<_> = group.iter().map(|routed| routed.event).collect();
                (group[0].step)(transaction, &events, setting).await?;
                if let Some(before_commit) = &self.before_commit {
                    for event in events {
                        before_commit(event).await;
                    }
                }
            }
            Ok(())
        })
    }

    /// Runs the events in one transaction, without those that were applied before.
    pub(super) async fn commit_all(
        &self,
        mut routed: Vec<Routed<'_, I::Transaction>>,
        kept: &mut Option<I::Transaction>,
        setting: Setting<'_>,
        waiters: &Waiters<'_>,
    ) -> Result<(), PublishError> {
        let mut conflicts = 0;
        while !routed.is_empty() {
            if capacity(&self.inbox) == Capacity::OneWriter {
                self.let_others_write().await;
            }
            let result = self.transact(&routed, kept.take(), setting, waiters).await;
            self.turn.lock().last_transaction_ended = Instant::now();
            match result {
                Ok(empty) => {
                    *kept = empty;
                    break;
                }
                Err(Aborted::Repeats) => {
                    let ids = ids(&routed);
                    let applied: HashSet<_> = match ids[..] {
                        [only] => [only.to_owned()].into(),
                        _ => call(self.received.applied(&ids)).await.map_err(outage)?.into_iter().collect(),
                    };
                    if applied.is_empty() {
                        return Err(PublishError::interrupted(Error::new(
                            ErrorKind::Conflict,
                            "a marker came and went",
                        )));
                    }
                    self.duplicates.increment(applied.len() as u64);
                    routed.retain(|routed| !applied.contains(routed.event.id()));
                }
                Err(Aborted::Conflict(_)) if conflicts < CONFLICT_RETRIES && routed.len() == 1 => {
                    sleep(CONFLICT_BACKOFF.after(conflicts).mul_f64(fastrand::f64())).await;
                    conflicts += 1;
                }
                // A smaller batch takes fewer locks.
                Err(Aborted::Conflict(cause)) if routed.len() > 1 => return Err(PublishError::failed(cause)),
                Err(Aborted::Conflict(cause)) => return Err(PublishError::interrupted(cause)),
                Err(Aborted::Ended(cause)) => {
                    let ids = ids(&routed);
                    return Err(self.after_an_early_end(&ids, cause, waiters).await);
                }
                Err(Aborted::Failure(error)) => return Err(error),
            }
        }
        Ok(())
    }

    async fn let_others_write(&self) {
        let turn = *self.turn.lock();
        let rest_ends = turn.last_transaction_ended + WRITER_REST;
        if Instant::now() >= rest_ends.min(turn.began + WRITER_TURN) {
            sleep_until(rest_ends).await;
            self.turn.lock().began = Instant::now();
        }
    }
}

fn judge(kind: ErrorKind, cause: BoxError) -> Aborted {
    HandlerError::verdict(cause).map_or_else(|cause| blame(kind, cause), Aborted::Failure)
}

fn blame(kind: ErrorKind, cause: BoxError) -> Aborted {
    match kind {
        ErrorKind::Conflict => Aborted::Conflict(cause),
        ErrorKind::Unavailable => Aborted::Failure(PublishError::unavailable(cause)),
        _ => Aborted::Failure(PublishError::failed(cause)),
    }
}
