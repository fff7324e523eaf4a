//! In which order a key's waiting events go. Nothing here does I/O.

use std::collections::{HashMap, VecDeque};

use tokio::time::Instant;

use super::contract::Presence;
use super::topics::Topics;
use crate::link::{Entry, Link};

/// What is known of the predecessors, and the events that have been let go since.
pub(super) struct Ledger<'a> {
    topics: &'a Topics,
    presence: HashMap<String, Presence>,
    pub admitted: Vec<String>,
}

impl<'a> Ledger<'a> {
    pub(super) fn new(topics: &'a Topics, presence: HashMap<String, Presence>) -> Self {
        Self { topics, presence, admitted: Vec::new() }
    }

    pub(super) fn presence(&self, event_id: &str) -> Option<Presence> {
        self.presence.get(event_id).copied()
    }

    pub(super) fn note(&mut self, event_id: &str, presence: Presence) {
        self.presence.insert(event_id.to_owned(), presence);
    }

    /// The predecessors for which an event still waits, the latest first.
    ///
    /// One that is missing stays in the key's links until its topic has another. A later predecessor has waited for it
    /// already, if a source names that topic, so only its direct successor does. That keeps the order of lost events that
    /// are replayed.
    pub(super) fn awaited<'l>(&self, link: &'l Link) -> impl Iterator<Item = Entry<'l>> {
        let mut highest = i64::MIN;
        self.topics.counted(link).filter(move |entry| {
            let has_a_successor = entry.place < highest;
            highest = highest.max(entry.place);
            match self.presence(entry.id) {
                Some(Presence::Admitted) => false,
                Some(Presence::Missing) => !has_a_successor || self.topics.name_of(entry.topic).is_none(),
                Some(Presence::Early) | None => true,
            }
        })
    }

    pub(super) fn meets(&self, link: &Link) -> bool {
        self.awaited(link).next().is_none()
    }
}

/// An event that has not joined its lane.
pub(super) struct Waiter {
    pub event_id: String,
    /// That of its link. With no link it is the last of its key when it arrived.
    pub rank: i64,
    /// Those of its copies. Two relays can give it different ones.
    pub links: Vec<Link>,
    pub arrival: i64,
    pub arrived_at: Instant,
}

/// One key's waiters.
pub(super) struct Line(VecDeque<Waiter>);

impl Line {
    pub(super) fn new(mut waiters: Vec<Waiter>) -> Self {
        waiters.sort_by_cached_key(|waiter| {
            let place = waiter.links.first().map_or(i64::MAX, |link| link.own().place);
            (waiter.rank, place, waiter.arrival)
        });
        Self(waiters.into())
    }

    pub(super) fn waiters(&self) -> impl Iterator<Item = &Waiter> {
        self.0.iter()
    }

    /// Lets waiters go for as long as the first ones can. A later one stays behind them even if its link is met, since
    /// the predecessor that it names may have been discarded.
    pub(super) fn advance(&mut self, ledger: &mut Ledger<'_>) {
        while let Some(place) = self.next(ledger) {
            self.admit_at(place, ledger);
        }
    }

    fn next(&self, ledger: &Ledger<'_>) -> Option<usize> {
        let head = self.0.front()?;
        if head.links.is_empty() {
            return Some(0);
        }
        let first =
            || self.0.iter().take_while(|waiter| waiter.rank == head.rank && !waiter.links.is_empty());
        if let Some(place) = first().position(|waiter| waiter.links.iter().any(|link| ledger.meets(link))) {
            return Some(place);
        }
        // An event with no link goes ahead of one that waits for it, and so do those with none that came before it.
        let awaited =
            Vec::from_iter(first().flat_map(|waiter| &waiter.links).flat_map(|link| ledger.awaited(link)));
        let unlinked = || self.0.iter().enumerate().filter(|(_, waiter)| waiter.links.is_empty());
        let (_, named) =
            unlinked().find(|(_, waiter)| awaited.iter().any(|entry| entry.id == waiter.event_id))?;
        // Its own link would have named the predecessors that are older than it.
        let is_the_oldest =
            awaited.last().is_some_and(|oldest| unlinked().any(|(_, waiter)| waiter.event_id == oldest.id));
        let earliest = unlinked()
            .filter(|(_, waiter)| waiter.arrival <= named.arrival)
            .min_by_key(|(_, waiter)| waiter.arrival);
        earliest.filter(|_| is_the_oldest).map(|(place, _)| place)
    }

    /// Lets an event go whatever it waits for.
    pub(super) fn admit(&mut self, event_id: &str, ledger: &mut Ledger<'_>) {
        match self.0.iter().position(|waiter| waiter.event_id == event_id) {
            Some(place) => self.admit_at(place, ledger),
            None if ledger.presence(event_id) == Some(Presence::Early) => {
                ledger.note(event_id, Presence::Admitted);
                ledger.admitted.push(event_id.to_owned());
            }
            None => {}
        }
    }

    fn admit_at(&mut self, place: usize, ledger: &mut Ledger<'_>) {
        if let Some(Waiter { event_id, .. }) = self.0.remove(place) {
            ledger.note(&event_id, Presence::Admitted);
            ledger.admitted.push(event_id);
        }
    }
}
