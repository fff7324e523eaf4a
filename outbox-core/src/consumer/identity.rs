//! Tells a repeat from another event that has the same id.
//!
//! The first message with an id *claims* it, by storing its [`Fingerprint`]. A claim commits before the message's row,
//! so two receivers cannot both take an id for theirs. A message whose id is another's gets one that is made from it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::calls::call;
use super::fingerprint::{Fingerprint, hash};
use super::{Arrival, Received};
use crate::{Event, Result};

/// The start of the id of a message that has another's id and topic, and other contents.
const CLASH: &str = "outbox-clash:";

/// Gives a message its id, where it can.
pub(super) type Identify = Arc<dyn Fn(&Event) -> Option<String> + Send + Sync>;

pub(super) fn clashes(event: &Event) -> bool {
    event.id().starts_with(CLASH)
}

/// A message whose id is not settled yet.
struct Claimant {
    place: usize,
    fingerprint: Fingerprint,
    /// Its own id, that id qualified by its topic, and the id under which it is dead.
    ids: [String; 3],
    /// Which of them it asks for.
    wanted: usize,
}

impl Claimant {
    fn new(place: usize, arrival: &Arrival) -> Self {
        let event = arrival.event();
        let fingerprint = Fingerprint::of(event);
        let storable = |id: String| super::arrival::storable(id.as_bytes());
        let qualified = storable(format!("{}/{}", event.topic(), event.id()));
        let id = &event.id()[..event.id().floor_char_boundary(200)];
        let clashing =
            format!("{CLASH}{id}:{:016x}", fingerprint.contents ^ hash(&[Some(qualified.as_bytes())]));
        Self { place, fingerprint, ids: [event.id().to_owned(), qualified, clashing], wanted: 0 }
    }

    /// Returns its id, or else moves on to the one to claim next.
    fn settle(&mut self, claims: &HashMap<String, Fingerprint>) -> Option<&str> {
        // It may have got a later id when an earlier one was another's, whose claim has expired since.
        let is_ours =
            |id: &String| claims.get(id).is_some_and(|claim| claim.contents == self.fingerprint.contents);
        if let Some(ours) = self.ids.iter().rposition(is_ours) {
            return Some(&self.ids[ours]);
        }
        match claims.get(&self.ids[self.wanted]) {
            Some(claim) if self.wanted == 0 && claim.topic != self.fingerprint.topic => self.wanted = 1,
            Some(_) if self.wanted < 2 => self.wanted = 2,
            // The id has a marker and no claim, and so matches any contents.
            _ => return Some(&self.ids[self.wanted]),
        }
        None
    }
}

/// A message that an earlier release has applied under another id keeps that, so that its marker stops it.
async fn keep_former_ids(received: &dyn Received, arrivals: &mut [Arrival]) -> Result<()> {
    let former = Vec::from_iter(arrivals.iter().filter_map(|arrival| arrival.former_id.as_deref()));
    if former.is_empty() {
        return Ok(());
    }
    let mut marked: HashSet<_> = call(received.applied(&former)).await?.into_iter().collect();
    // An id with a claim is that of a later event.
    for id in call(received.claims(&former)).await?.into_keys() {
        marked.remove(&id);
    }
    for arrival in arrivals {
        if let Some(id) = arrival.former_id.take().filter(|id| marked.contains(id)) {
            *arrival = arrival.clone().with_id(id).with_unique_id();
        }
    }
    Ok(())
}

/// Gives each message an id that no other event has. It can be repeated, with the same result.
pub(super) async fn settle_ids(received: &dyn Received, arrivals: &mut [Arrival]) -> Result<()> {
    keep_former_ids(received, arrivals).await?;
    let doubtful = arrivals.iter().enumerate().filter(|(_, arrival)| !arrival.has_unique_id());
    let mut claimants = Vec::from_iter(doubtful.map(|(place, arrival)| Claimant::new(place, arrival)));
    while !claimants.is_empty() {
        // Of two in one batch, the first gets the id.
        let mut wanted = HashMap::new();
        for claimant in &claimants {
            wanted.entry(&*claimant.ids[claimant.wanted]).or_insert(claimant.fingerprint);
        }
        // Receivers that lock ids in the same order cannot deadlock.
        let mut wanted = Vec::from_iter(wanted);
        wanted.sort_unstable_by_key(|&(id, _)| id);
        call(received.claim(&wanted)).await?;

        let ids = Vec::from_iter(claimants.iter().flat_map(|claimant| &claimant.ids).map(String::as_str));
        let claims = call(received.claims(&ids)).await?;
        claimants.retain_mut(|claimant| {
            let arrival = &mut arrivals[claimant.place];
            let Some(id) = claimant.settle(&claims) else { return true };
            *arrival = arrival.clone().with_id(id.to_owned()).with_unique_id();
            false
        });
    }
    Ok(())
}
