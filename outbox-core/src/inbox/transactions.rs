use std::time::Duration;

use async_trait::async_trait;

use crate::Result;

/// What a [`Consumer`](crate::Consumer) needs of an [`Inbox`](crate::Inbox) to run many events in one transaction.
#[async_trait]
pub trait Transactions<Tx: Send>: Send + Sync {
    /// Begins a transaction and inserts the markers in it, or returns `None` if any of the events was applied before.
    /// It waits only briefly for another transaction's marker. `kept` is what [`commit_work`](Self::commit_work) returned.
    async fn begin_work(&self, work: &Work<'_>, kept: Option<Tx>) -> Result<Option<Tx>>;

    /// Commits. To save round trips it may return the connection, in an empty transaction that holds no lock. That
    /// goes to [`begin_work`](Self::begin_work) or to [`release`](Self::release) at once.
    ///
    /// The error is [`InvalidInput`](crate::ErrorKind::InvalidInput) if the transaction had ended inside a handler.
    async fn commit_work(&self, transaction: Tx) -> Result<Option<Tx>>;

    /// Gives such a connection back.
    async fn release(&self, kept: Tx);

    /// How many transactions it can have open.
    fn capacity(&self) -> Capacity {
        Capacity::Unknown
    }
}

/// One transaction of a consumer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Work<'a> {
    /// Who applies the events.
    pub consumer: &'a str,
    /// Which events. No id is in it twice.
    pub event_ids: &'a [&'a str],
    /// The level to run at, unless it is the database's own.
    pub isolation: Option<Isolation>,
    /// How long its handlers may take. Have the server enforce that where it can, for a process that freezes.
    pub timeout: Duration,
}

impl<'a> Work<'a> {
    /// At the database's own isolation level.
    pub fn new(consumer: &'a str, event_ids: &'a [&'a str], timeout: Duration) -> Self {
        Self { consumer, event_ids, isolation: None, timeout }
    }
}

/// A transaction's isolation level.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "they are SQL's")]
pub enum Isolation {
    ReadCommitted,
    RepeatableRead,
    Serializable,
}

impl Isolation {
    /// Its name in SQL.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::ReadCommitted => "READ COMMITTED",
            Self::RepeatableRead => "REPEATABLE READ",
            Self::Serializable => "SERIALIZABLE",
        }
    }
}

/// How many transactions an inbox can have open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Capacity {
    /// It does not say.
    Unknown,
    /// One for each connection of a pool of this size, which also serves the consumer's leases.
    Connections(usize),
    /// One, which keeps every other writer waiting, as in SQLite.
    OneWriter,
}
