use std::collections::{BTreeMap, HashMap};
use std::ops::Bound;

use tokio::time::Instant;

use crate::consumer::{Arrival, EarlyEvent};

/// A rank, and a number that rises in the order of arrival.
type Place = (i64, i64);

/// The early rows of a [`MemoryReceived`](super::MemoryReceived).
#[derive(Debug, Default)]
pub(super) struct EarlyRows {
    lines: BTreeMap<String, BTreeMap<Place, (Arrival, Instant)>>,
    places: HashMap<String, (String, Place)>,
    last_arrival: i64,
}

impl EarlyRows {
    pub(super) fn has(&self, event_id: &str) -> bool {
        self.places.contains_key(event_id)
    }

    /// Of two copies, the one with the lower rank is kept.
    pub(super) fn add(&mut self, arrival: &Arrival, rank: i64) {
        let event_id = arrival.event().id();
        if self.places.get(event_id).is_some_and(|(_, (kept, _))| *kept <= rank) {
            return;
        }
        self.remove(event_id);
        self.last_arrival += 1;
        let key = arrival.order_key().unwrap_or_default();
        let place = (rank, self.last_arrival);
        self.lines.entry(key.to_owned()).or_default().insert(place, (arrival.clone(), Instant::now()));
        self.places.insert(event_id.to_owned(), (key.to_owned(), place));
    }

    pub(super) fn remove(&mut self, event_id: &str) -> Option<Arrival> {
        let (key, place) = self.places.remove(event_id)?;
        let line = self.lines.get_mut(&key)?;
        let (arrival, _) = line.remove(&place)?;
        if line.is_empty() {
            self.lines.remove(&key);
        }
        Some(arrival)
    }

    pub(super) fn arrivals(&self) -> impl Iterator<Item = &Arrival> {
        self.lines.values().flat_map(BTreeMap::values).map(|(arrival, _)| arrival)
    }

    pub(super) fn last_rank(&self, key: &str) -> Option<i64> {
        self.lines.get(key)?.last_key_value().map(|(&(rank, _), _)| rank)
    }

    pub(super) fn keys_after(&self, after: Option<&str>) -> impl Iterator<Item = &String> {
        let after = after.map_or(Bound::Unbounded, Bound::Excluded);
        self.lines.range::<str, _>((after, Bound::Unbounded)).map(|(key, _)| key)
    }

    pub(super) fn of_key(&self, key: &str) -> impl Iterator<Item = EarlyEvent> {
        self.lines.get(key).into_iter().flatten().map(move |(&(rank, arrival), (message, stored_at))| {
            EarlyEvent {
                event_id: message.event().id().to_owned(),
                key: key.to_owned(),
                rank,
                link: message.event().link().map(str::to_owned),
                arrival,
                age: stored_at.elapsed(),
            }
        })
    }
}
