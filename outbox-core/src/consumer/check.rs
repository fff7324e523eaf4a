//! What the tracker knows of the database during one look at the streams.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use tokio::time::Instant;

use super::arrival::storable;
use super::calls::call;
use super::position::Position;
use super::store::insert;
use super::{Batch, Received, Stream, Subscription};
use crate::Result;

pub(super) struct Check {
    received: Arc<dyn Received>,
    positions: BTreeMap<String, String>,
    /// The consumer's other live processes.
    pub others: HashSet<String>,
    /// After this, no further log is looked at closely.
    pub verifies_until: Instant,
    /// Whether another process reads part of the group of the stream that is being checked.
    pub is_in_anothers_group: bool,
}

impl Check {
    pub(super) async fn read(subscription: &Subscription) -> Result<Self> {
        let received = Arc::clone(&subscription.received);
        let positions = call(received.positions()).await?;
        let leases = call(received.store().lease(None)).await?;
        let others = leases.live.into_iter().map(|lease| lease.relay);
        let others = others.filter(|relay| *relay != subscription.process).collect();
        Ok(Self { received, positions, others, verifies_until: Instant::now(), is_in_anothers_group: false })
    }

    /// Returns whether the database has `position` now. It has another if that changed since the check read it.
    pub(super) async fn write(&mut self, name: &str, position: String) -> Result<bool> {
        let expected = self.get(name).cloned().unwrap_or_default();
        if expected == position {
            return Ok(true);
        }
        let mut batch = Batch::new();
        batch.replace_position(name, expected, position.clone());
        let is_stored = insert(&*self.received, &batch).await?;
        if is_stored {
            self.positions.insert(storable(name.as_bytes()), position);
        }
        Ok(is_stored)
    }

    pub(super) fn get(&self, name: &str) -> Option<&String> {
        self.positions.get(&storable(name.as_bytes()))
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    /// The groups of which another live process reads a stream.
    pub(super) fn others_groups(&self, survey: &[Stream]) -> HashSet<String> {
        let group_if_anothers = |stream: &Stream| {
            let group = stream.group.as_ref()?;
            let reader = Position::decode(self.get(&stream.name)?)?.reader?;
            self.others.contains(&reader).then(|| group.clone())
        };
        survey.iter().filter_map(group_if_anothers).collect()
    }
}
