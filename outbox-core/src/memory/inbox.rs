use std::collections::HashMap;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::received::Consumers;
use super::{MemoryReceived, MemoryStore, Uncommitted};
use crate::inbox::{Marker, Transactions, Work};
use crate::{Consumer, Inbox, Result};
use crate::{Enqueue, Message, Uuid};

/// A consumer and a key.
type Gate = (String, String);

#[derive(Default)]
struct Contents<S> {
    state: S,
    versions: HashMap<Gate, i64>,
}

/// An inbox whose database is a value of type `S`. A handler works on a copy, which replaces the
/// value when it commits. Handlers run one at a time.
///
/// The examples of [`Inbox`] and [`Consumer`] use one.
#[derive(Clone, Default)]
pub struct MemoryInbox<S = ()> {
    contents: Arc<Mutex<Contents<S>>>,
    consumers: Arc<Consumers>,
}

impl<S: Clone + Default> MemoryInbox<S> {
    /// An empty one.
    pub fn new() -> Self {
        Self::default()
    }

    /// The committed value.
    pub async fn state(&self) -> S {
        self.contents.lock().await.state.clone()
    }
}

impl<S: Clone + Send> MemoryInbox<S> {
    /// A consumer whose handlers work on the value.
    pub fn consumer(&self, name: &str) -> Consumer<Self>
    where
        S: 'static,
    {
        Consumer::new(self.received(name), self.clone())
    }

    /// The events that this consumer has not handled yet.
    pub fn received(&self, consumer: &str) -> MemoryReceived {
        MemoryReceived::among(&self.consumers, consumer)
    }

    async fn open(
        &self,
        consumer: &str,
        event_ids: &[&str],
        gate: Option<(&str, i64)>,
    ) -> Option<MemoryTransaction<S>> {
        let contents = Arc::clone(&self.contents).lock_owned().await;
        let received = self.received(consumer);
        let version = gate.map(|(key, version)| ((consumer.to_owned(), key.to_owned()), version));
        let stale =
            version.as_ref().is_some_and(|(key, version)| contents.versions.get(key) >= Some(version));
        let new = !stale && !event_ids.iter().any(|&id| received.markers.lock().contains(id));
        let event_ids = event_ids.iter().map(|&id| id.to_owned()).collect();
        new.then(|| MemoryTransaction {
            state: contents.state.clone(),
            contents,
            received,
            event_ids,
            version,
            enqueued: Vec::new(),
        })
    }
}

/// A handler's copy of a [`MemoryInbox`]'s value.
pub struct MemoryTransaction<S> {
    contents: OwnedMutexGuard<Contents<S>>,
    state: S,
    received: MemoryReceived,
    event_ids: Vec<String>,
    version: Option<(Gate, i64)>,
    enqueued: Vec<Uncommitted>,
}

impl<S: Send> Enqueue<MemoryTransaction<S>> for MemoryStore {
    fn enqueue_all(
        &self,
        transaction: &mut MemoryTransaction<S>,
        messages: Vec<Message>,
    ) -> impl Future<Output = Result<Vec<Uuid>>> + Send {
        let adding = self.begin(messages).and_then(|rows| {
            let event_ids = rows.event_ids()?;
            transaction.enqueued.push(rows);
            Ok(event_ids)
        });
        std::future::ready(adding)
    }
}

#[async_trait]
impl<S: Clone + Send> Inbox for MemoryInbox<S> {
    type Transaction = MemoryTransaction<S>;

    async fn begin(&self, marker: &Marker<'_>) -> Result<Option<Self::Transaction>> {
        Ok(self.open(marker.consumer, &[marker.event_id], marker.gate).await)
    }

    fn transactions(&self) -> Option<&dyn Transactions<Self::Transaction>> {
        Some(self)
    }

    async fn commit(&self, mut transaction: Self::Transaction) -> Result<()> {
        for rows in transaction.enqueued {
            rows.commit()?;
        }
        transaction.contents.state = transaction.state;
        transaction.received.markers.lock().extend(transaction.event_ids);
        transaction.contents.versions.extend(transaction.version);
        Ok(())
    }
}

#[async_trait]
impl<S: Clone + Send> Transactions<MemoryTransaction<S>> for MemoryInbox<S> {
    async fn begin_work(
        &self,
        work: &Work<'_>,
        _: Option<MemoryTransaction<S>>,
    ) -> Result<Option<MemoryTransaction<S>>> {
        Ok(self.open(work.consumer, work.event_ids, None).await)
    }

    async fn commit_work(&self, transaction: MemoryTransaction<S>) -> Result<Option<MemoryTransaction<S>>> {
        self.commit(transaction).await.map(|()| None)
    }

    async fn release(&self, _: MemoryTransaction<S>) {}
}

impl<S> Deref for MemoryTransaction<S> {
    type Target = S;
    fn deref(&self) -> &S {
        &self.state
    }
}

impl<S> DerefMut for MemoryTransaction<S> {
    fn deref_mut(&mut self) -> &mut S {
        &mut self.state
    }
}

impl<S> fmt::Debug for MemoryInbox<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryInbox").finish_non_exhaustive()
    }
}

impl<S> fmt::Debug for MemoryTransaction<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryTransaction").finish_non_exhaustive()
    }
}
