//! Sorts a batch into what may go and what is early, and admits early events once they may.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use tokio::sync::Notify;
use tokio::time::Instant;

use super::contract::{EarlyEvent, Presence, Sighting};
use super::judge::{Findings, Judge};
use super::order::{Ledger, Line, Waiter};
use super::topics::{Record, Register, Topics};
use crate::Result;
use crate::consumer::arrival::Arrival;
use crate::consumer::batch::Batch;
use crate::consumer::calls::call;
use crate::consumer::received::Received;
use crate::link::Link;

pub(super) const KEYS_PER_READ: usize = 200;
/// The keys of one read share this many rows.
const ROWS_PER_READ: usize = 4000;

pub(in crate::consumer) struct Admission {
    pub received: Arc<dyn Received>,
    pub(super) register: Register,
    /// Wakes the sweep.
    pub(super) has_early: Notify,
}

/// A batch that has early events, or that had to be put in order.
pub(in crate::consumer) struct Sorted {
    pub batch: Batch,
    /// The keys of the early events.
    keys: Vec<String>,
    /// Their links, by event id. The database may keep those of other copies.
    links: HashMap<String, Vec<Link>>,
}

impl Admission {
    /// `names` are what the sources of this process name, as links spell it.
    pub(in crate::consumer) fn new(received: Arc<dyn Received>, names: Vec<String>) -> Self {
        Self { register: Register::new(Arc::clone(&received), names), received, has_early: Notify::new() }
    }

    /// Returns `None` if the batch can be stored as it is.
    pub(in crate::consumer) async fn sort(&self, batch: &Batch) -> Result<Option<Sorted>> {
        let arrivals = batch.arrivals();
        if arrivals.is_empty() {
            return Ok(None);
        }
        let topics = self.register.update(|topics| topics.taught_by(arrivals)).await?;
        let keys = distinct(arrivals.iter().filter_map(Arrival::order_key));
        if keys.is_empty() {
            return Ok(None);
        }
        let ids = HashSet::<_>::from_iter(arrivals.iter().map(|arrival| arrival.event().id()));
        let links = || arrivals.iter().filter_map(|arrival| arrival.event().own_link());
        let named = links().flat_map(|link| topics.counted(link)).map(|entry| entry.id);
        let early = self.received.early();
        let sighting = call(early.look(&distinct(named.filter(|id| !ids.contains(id))), &keys)).await?;
        if sighting.has_gaps {
            call(early.mend_gaps(&distinct(ids.into_iter()))).await?;
        }
        let is_plain = links().next().is_none() && sighting.last_ranks.is_empty();
        Ok(if is_plain { None } else { sort(batch, &topics, sighting) })
    }

    /// Admits what the stored batch has freed. It also finds a predecessor that another process has stored meanwhile.
    pub(in crate::consumer) async fn look_again(&self, sorted: &Sorted) {
        let releasing = async {
            let topics = self.register.recent().await?;
            for keys in sorted.keys.chunks(KEYS_PER_READ) {
                self.release(keys.to_vec(), &topics, &sorted.links, None).await?;
            }
            Result::<()>::Ok(())
        };
        if !sorted.keys.is_empty() {
            if let Err(error) = releasing.await {
                tracing::debug!(%error, "cannot admit early events; the sweep will");
            }
            self.has_early.notify_one();
        }
    }

    /// Those of the events that are early.
    pub(in crate::consumer) async fn early_among(&self, event_ids: &[&str]) -> Result<Vec<String>> {
        let events = call(self.received.early().look(event_ids, &[])).await?.events;
        Ok(events
            .into_iter()
            .filter(|(_, presence)| *presence == Presence::Early)
            .map(|(id, _)| id)
            .collect())
    }

    /// Admits the early events of `keys` whose links are met, and those for which `judge` gives up. Returns whether any
    /// still waits for a source.
    pub(super) async fn release(
        &self,
        mut keys: Vec<String>,
        topics: &Topics,
        more_links: &HashMap<String, Vec<Link>>,
        judge: Option<&Judge<'_>>,
    ) -> Result<bool> {
        let early = self.received.early();
        let mut is_waiting = false;
        while !keys.is_empty() {
            let limit = (ROWS_PER_READ / keys.len()).min(Batch::ROWS);
            let rows = call(early.first(&borrowed(&keys), limit)).await?;
            let mut lines = lines_of(rows, more_links);
            let links = lines.values().flat_map(Line::waiters).flat_map(|waiter| &waiter.links);
            let named = distinct(links.flat_map(|link| topics.counted(link)).map(|entry| entry.id));
            let presence = call(early.look(&named, &[])).await?.events;
            // A predecessor that was stored between the two reads must take its place in the line.
            let in_line = HashSet::<_>::from_iter(
                lines.values().flat_map(Line::waiters).map(|waiter| &waiter.event_id),
            );
            if presence.iter().any(|(id, presence)| *presence == Presence::Early && !in_line.contains(id)) {
                lines = lines_of(call(early.first(&borrowed(&keys), limit)).await?, more_links);
            }
            let mut ledger = Ledger::new(topics, presence);

            let mut findings = Findings::default();
            keys.clear();
            for (key, line) in &mut lines {
                let has_more = line.waiters().count() == limit;
                let before = ledger.admitted.len();
                line.advance(&mut ledger);
                while judge.is_some_and(|judge| judge.give_up(line, &mut ledger, &mut findings)) {
                    line.advance(&mut ledger);
                }
                keys.extend((has_more && ledger.admitted.len() > before).then(|| key.clone()));
            }
            self.store(&findings).await?;
            if !ledger.admitted.is_empty() {
                call(early.admit(&borrowed(&ledger.admitted))).await?;
            }
            is_waiting |= findings.is_waiting;
        }
        Ok(is_waiting)
    }

    /// The gaps come first, because an event that is noted as missing gets none.
    async fn store(&self, findings: &Findings) -> Result<()> {
        for gap in &findings.gaps {
            call(self.received.record_gap(gap)).await?;
        }
        if let [gap, others @ ..] = &findings.gaps[..] {
            tracing::error!(topic = ?gap.stream, others = others.len(), "a gap: {}", gap.detail);
        }
        if !findings.missing.is_empty() {
            call(self.received.early().note_missing(&borrowed(&findings.missing))).await?;
        }
        if !findings.forgotten.is_empty() {
            let forget = |topics: &Topics| {
                let forgotten = findings.forgotten.iter().map(|topic| topics.to_change(topic));
                forgotten.map(|record| Record { is_learned: false, ..record }).collect()
            };
            self.register.update(forget).await?;
        }
        Ok(())
    }
}

/// The events of a key that has early ones are all stored as early, and sorted with those afterwards.
fn sort(batch: &Batch, topics: &Topics, sighting: Sighting) -> Option<Sorted> {
    let Sighting { events, last_ranks, .. } = sighting;
    let arrivals = batch.arrivals();
    let mut ledger = Ledger::new(topics, events);
    let mut going = Vec::new();
    let mut waiting = BTreeMap::<&str, Vec<&Arrival>>::new();
    for arrival in arrivals {
        let event = arrival.event();
        let must_wait = |key: &&str| {
            ledger.presence(event.id()) != Some(Presence::Admitted)
                && (waiting.contains_key(key)
                    || last_ranks.contains_key(*key)
                    || event.own_link().is_some_and(|link| !ledger.meets(link)))
        };
        match arrival.order_key().filter(must_wait) {
            Some(key) => waiting.entry(key).or_default().push(arrival),
            None => {
                ledger.note(event.id(), Presence::Admitted);
                going.push(arrival);
            }
        }
    }
    if waiting.is_empty() {
        return None;
    }

    let mut sorted = Vec::from_iter(going.into_iter().cloned());
    let mut keys = Vec::new();
    let mut links = HashMap::new();
    for (key, arrivals) in waiting {
        let (mut line, copies) = line_of(&arrivals, last_ranks.get(key).copied());
        if !last_ranks.contains_key(key) {
            line.advance(&mut ledger);
        }
        sorted.extend(ledger.admitted.drain(..).map(|id| copies[&*id].clone()));
        for waiter in line.waiters() {
            sorted.push(copies[&*waiter.event_id].clone().early(waiter.rank));
            links.insert(waiter.event_id.clone(), waiter.links.clone());
        }
        keys.extend(line.waiters().next().map(|_| key.to_owned()));
    }
    Some(Sorted { batch: batch.with_arrivals(sorted), keys, links })
}

/// One key's arrivals as a line, and for each event the copy to store: that of the lowest rank.
fn line_of<'a>(arrivals: &[&'a Arrival], last_rank: Option<i64>) -> (Line, HashMap<&'a str, &'a Arrival>) {
    let mut last_rank = last_rank.unwrap_or(i64::MIN);
    let mut waiters = BTreeMap::<&str, Waiter>::new();
    let mut copies = HashMap::new();
    for (place, &arrival) in (0..).zip(arrivals) {
        let event = arrival.event();
        let rank = event.own_link().map_or(last_rank, Link::rank);
        last_rank = last_rank.max(rank);
        let waiter = waiters.entry(event.id()).or_insert_with(|| Waiter {
            event_id: event.id().to_owned(),
            rank: i64::MAX,
            links: Vec::new(),
            arrival: place,
            arrived_at: Instant::now(),
        });
        waiter.links.extend(event.own_link().cloned());
        if rank < waiter.rank {
            waiter.rank = rank;
            copies.insert(event.id(), arrival);
        }
    }
    (Line::new(waiters.into_values().collect()), copies)
}

fn lines_of(rows: Vec<EarlyEvent>, more_links: &HashMap<String, Vec<Link>>) -> BTreeMap<String, Line> {
    let now = Instant::now();
    let mut waiters = BTreeMap::<_, Vec<_>>::new();
    for EarlyEvent { event_id, key, rank, link, arrival, age } in rows {
        let mut links = Vec::from_iter(link.as_deref().and_then(Link::parse));
        links.extend(more_links.get(&event_id).into_iter().flatten().cloned());
        let arrived_at = now.checked_sub(age).unwrap_or(now);
        waiters.entry(key).or_default().push(Waiter { event_id, rank, links, arrival, arrived_at });
    }
    waiters.into_iter().map(|(key, waiters)| (key, Line::new(waiters))).collect()
}

fn distinct<'a>(texts: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut texts = Vec::from_iter(texts);
    texts.sort_unstable();
    texts.dedup();
    texts
}

fn borrowed(texts: &[String]) -> Vec<&str> {
    texts.iter().map(String::as_str).collect()
}
