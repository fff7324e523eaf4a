//! Ending a transaction of ours.

use txoutbox_core::{Error, ErrorKind, Result};

use super::{Begin, Transaction};
use crate::dialect::Dialect;

/// Commits the transaction if its `work` has succeeded, and otherwise gives it up.
pub async fn finish<D: Dialect, P: Begin<D>>(transaction: P::Transaction, work: Result<()>) -> Result<()> {
    match work {
        Ok(()) => P::commit(transaction).await,
        Err(error) => Err(give_up::<D, P>(transaction, error).await),
    }
}

/// Ends a transaction that has failed with `error`. A server that cannot write may be a former primary, so
/// its connection must not go back to the pool. Not every driver can close one in a transaction, but the server can.
pub(crate) async fn give_up<D: Dialect, P: Begin<D>>(mut transaction: P::Transaction, error: Error) -> Error {
    if error.kind() == ErrorKind::Unavailable {
        let _ = transaction.run_if_any(D::HANG_UP).await;
    }
    P::roll_back(transaction).await;
    error
}
