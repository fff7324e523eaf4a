use std::collections::{HashMap, HashSet};
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::inbox::Marker;
use crate::{Inbox, Result};

type Pair = (String, String);

#[derive(Default)]
struct Contents<S> {
    state: S,
    markers: HashSet<Pair>,
    versions: HashMap<Pair, i64>,
}

/// An inbox whose database is a value of type `S`. A handler works on a copy, which replaces the
/// value when it commits. Handlers run one at a time.
#[derive(Clone, Default)]
pub struct MemoryInbox<S = ()>(Arc<Mutex<Contents<S>>>);

impl<S: Clone + Default> MemoryInbox<S> {
    /// An empty one.
    pub fn new() -> Self {
        Self::default()
    }

    /// The committed value.
    pub async fn state(&self) -> S {
        self.0.lock().await.state.clone()
    }
}

/// A handler's copy of a [`MemoryInbox`]'s value.
pub struct MemoryTransaction<S> {
    contents: OwnedMutexGuard<Contents<S>>,
    state: S,
    marker: Pair,
    version: Option<(Pair, i64)>,
}

#[async_trait]
impl<S: Clone + Send> Inbox for MemoryInbox<S> {
    type Transaction = MemoryTransaction<S>;

    async fn begin(&self, marker: &Marker<'_>) -> Result<Option<Self::Transaction>> {
        let contents = Arc::clone(&self.0).lock_owned().await;
        let pair = |text: &str| (marker.consumer.to_owned(), text.to_owned());
        let version = marker.gate.map(|(key, version)| (pair(key), version));
        let stale =
            version.as_ref().is_some_and(|(key, version)| contents.versions.get(key) >= Some(version));
        let marker = pair(marker.event_id);
        let new = !stale && !contents.markers.contains(&marker);
        Ok(new.then(|| MemoryTransaction { state: contents.state.clone(), contents, marker, version }))
    }

    async fn commit(&self, mut transaction: Self::Transaction) -> Result<()> {
        transaction.contents.state = transaction.state;
        transaction.contents.markers.insert(transaction.marker);
        transaction.contents.versions.extend(transaction.version);
        Ok(())
    }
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
