//! Withdrawing delayed messages, in a writer's transaction.

use txoutbox_core::{Result, Uuid};

use crate::dialect::Dialect;
use crate::drivers::Transaction;
use crate::holes;
use crate::outbox::Outbox;

/// What [`Outbox::cancel_with_outcome`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use = "it may have been too late"]
pub enum Cancellation {
    /// The message will not be sent, if the transaction commits.
    Cancelled,
    /// The message is in the outbox, and its time has come or it was not delayed.
    TooLate,
    /// The message is not in the outbox. It may have been sent, and then deleted or archived.
    Unknown,
}

impl<D: Dialect> Outbox<D> {
    /// Deletes a delayed message in the caller's transaction. `true` means that it will not be sent if
    /// the transaction commits; `false`, that there is none or that its time has come.
    ///
    /// The relay passes over that message until the transaction ends.
    pub async fn cancel(&self, transaction: &mut impl Transaction<D>, event_id: Uuid) -> Result<bool> {
        let holes = holes![event_id = event_id.to_string()];
        Ok(transaction.run(D::statements().bind("cancel", self.table(), &holes)?).await? > 0)
    }

    /// Like [`cancel`](Self::cancel), and says why it could not.
    pub async fn cancel_with_outcome(
        &self,
        transaction: &mut impl Transaction<D>,
        event_id: Uuid,
    ) -> Result<Cancellation> {
        if self.cancel(transaction, event_id).await? {
            return Ok(Cancellation::Cancelled);
        }
        let holes = holes![event_id = event_id.to_string()];
        let found = transaction.run(D::statements().bind("has_event", self.table(), &holes)?).await?;
        Ok(if found > 0 { Cancellation::TooLate } else { Cancellation::Unknown })
    }

    /// Cancels every delayed message with this topic and key whose time has not come, and returns how many.
    /// No index has the key, so it reads all unpublished rows.
    pub async fn cancel_key(
        &self,
        transaction: &mut impl Transaction<D>,
        topic: &str,
        key: &str,
    ) -> Result<u64> {
        let holes = holes![topic, key];
        transaction.run_if_any(&D::statements().fill("find_to_cancel", self.table(), &holes)?).await?;
        transaction.run(D::statements().bind("cancel_key", self.table(), &holes)?).await
    }
}
