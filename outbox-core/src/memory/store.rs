use parking_lot::Mutex;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use futures::stream::{self, BoxStream};
use tokio::time::Instant;
use uuid::Uuid;

use super::tails::MemoryTails;
use crate::admin::{Actor, State};
use crate::consumer::{Arrival, Load, SkippedLimits, TopicLoad};
use crate::reconcile::{Written, WrittenEvent};
use crate::store::{
    Change, Delivery, Key, Lease, Leases, NewRow, Read, Readiness, Rehearsal, Row, RowId, RowRef, Scope,
    Shards, Tails,
};
use crate::{Enqueue, Error, ErrorKind, Event, Message, Result, Store};

/// An outbox in memory. It follows Tokio's clock, so a test can pause time.
///
/// ```
/// # use txoutbox_core as txoutbox;
/// use txoutbox::Message;
/// use txoutbox::memory::MemoryStore;
///
/// let store = MemoryStore::new();
/// drop(store.begin([Message::new("orders", "rolled back")])?);
/// store.begin([Message::new("orders", "paid")])?.commit()?;
/// assert_eq!(store.unsent().len(), 1);
/// # Ok::<(), txoutbox::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct MemoryStore {
    pub(super) contents: Arc<Mutex<Contents>>,
    tails: Arc<MemoryTails>,
}

#[derive(Debug, Default)]
pub(super) struct Contents {
    last_id: u128,
    rows: BTreeMap<u128, Stored>,
    fresh: BTreeSet<u128>,
    /// The parked rows, and the dead ones that hold.
    held: BTreeSet<(Lane, u128)>,
    ids: BTreeMap<String, u128>,
    /// Published rows are deleted, as a consumer's are.
    pub deletes_published: bool,
    leases: BTreeMap<String, (Shards, Instant, String)>,
}

/// A row with no key is its own.
type Lane = Result<Key, u128>;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    Fresh,
    Parked(Option<Instant>),
    Dead { hold: bool },
    Skipped,
    Published,
}

#[derive(Debug)]
struct Stored {
    event: Event,
    lane: Lane,
    shard: u8,
    not_before: Instant,
    stage: Stage,
    published_at: Option<SystemTime>,
    version: u32,
    attempts: u32,
    replays: u32,
    fault: Option<String>,
    last_error: String,
    unfinished_runs: u32,
}

/// Messages that have their place in the order and are not yet visible, like those of an open
/// transaction. Dropping it rolls them back.
#[derive(Debug)]
#[must_use]
pub struct Uncommitted {
    store: MemoryStore,
    rows: Vec<(u128, NewRow)>,
}

impl Uncommitted {
    /// It fails if the outbox has one of them.
    pub(super) fn event_ids(&self) -> Result<Vec<Uuid>> {
        self.store.contents.lock().new_ids(&self.rows)
    }

    /// Makes the messages visible, or none of them if an event id is repeated.
    pub fn commit(self) -> Result<Vec<Uuid>> {
        let mut contents = self.store.contents.lock();
        let ids = contents.new_ids(&self.rows)?;
        for (id, row) in self.rows {
            contents.insert(id, row);
        }
        Ok(ids)
    }
}

impl MemoryStore {
    /// An empty one.
    pub fn new() -> Self {
        Self::default()
    }

    /// Enqueues and commits one message.
    pub fn enqueue(&self, message: Message) -> Result<Uuid> {
        Ok(self.begin([message])?.commit()?[0])
    }

    /// Enqueues messages without committing them.
    pub fn begin(&self, messages: impl IntoIterator<Item = Message>) -> Result<Uncommitted> {
        let mut rows = messages.into_iter().map(Message::into_row).collect::<Result<Vec<_>>>()?;
        let mut contents = self.contents.lock();
        if rows.iter().any(|row| contents.has(row.event.id())) {
            NewRow::renew_derived_ids(&mut rows);
        }
        let ids = contents.last_id + 1..;
        contents.last_id += rows.len() as u128;
        Ok(Uncommitted { store: self.clone(), rows: ids.zip(rows).collect() })
    }

    /// The events that are neither published nor dead, in enqueue order.
    pub fn unsent(&self) -> Vec<Event> {
        self.events(|stage| matches!(stage, Stage::Fresh | Stage::Parked(_)))
    }

    /// The dead events, in enqueue order.
    pub fn dead(&self) -> Vec<Event> {
        self.events(|stage| matches!(stage, Stage::Dead { .. }))
    }

    /// Sends a dead, failing or published event again, with its attempts reset. Returns whether there
    /// was one.
    pub fn send_again(&self, event_id: Uuid) -> bool {
        self.send_again_by_text(&event_id.to_string())
    }

    pub(super) fn send_again_by_text(&self, event_id: &str) -> bool {
        let mut contents = self.contents.lock();
        let Some(&id) = contents.ids.get(event_id) else { return false };
        contents.send_again(id)
    }

    /// Deletes an event, as SQL would. Returns whether there was one.
    pub fn discard(&self, event_id: Uuid) -> bool {
        self.contents.lock().remove(&event_id.to_string())
    }

    fn events(&self, wanted: impl Fn(Stage) -> bool) -> Vec<Event> {
        self.contents
            .lock()
            .rows
            .values()
            .filter(|row| wanted(row.stage))
            .map(|row| row.event.clone())
            .collect()
    }
}

impl Enqueue<Uncommitted> for MemoryStore {
    fn enqueue_all(
        &self,
        transaction: &mut Uncommitted,
        messages: Vec<Message>,
    ) -> impl Future<Output = Result<Vec<Uuid>>> + Send {
        let before = transaction.rows.len();
        let added = transaction.store.begin(messages).and_then(|more| {
            transaction.rows.extend(more.rows);
            transaction.store.contents.lock().new_ids(&transaction.rows)
        });
        std::future::ready(
            added.map(|ids| ids[before..].to_vec()).inspect_err(|_| transaction.rows.truncate(before)),
        )
    }
}

impl Contents {
    fn new_ids(&self, rows: &[(u128, NewRow)]) -> Result<Vec<Uuid>> {
        let ids = Vec::from_iter(rows.iter().map(|(_, row)| row.event_id));
        let mut seen = HashSet::new();
        match ids.iter().find(|id| self.ids.contains_key(&id.to_string()) || !seen.insert(**id)) {
            Some(id) => {
                Err(Error::new(ErrorKind::Duplicate, format!("the event id {id} is already in the outbox")))
            }
            None => Ok(ids),
        }
    }

    fn insert(&mut self, id: u128, row: NewRow) {
        let lane = row.effective_order_key().map(Key::new).ok_or(id);
        let delay = match row.delivery {
            Some(Delivery::After(delay)) => delay,
            Some(Delivery::At(time)) => time.duration_since(SystemTime::now()).unwrap_or_default(),
            None => Duration::ZERO,
        };
        self.add(id, row.event.with_enqueued_at(SystemTime::now()), lane, Instant::now() + delay, None);
    }

    fn add(&mut self, id: u128, event: Event, lane: Lane, not_before: Instant, fault: Option<String>) {
        let shard = (foldhash::quality::FixedState::default().hash_one(&lane) % 64) as u8;
        self.ids.insert(event.id().to_owned(), id);
        self.fresh.insert(id);
        self.rows.insert(
            id,
            Stored {
                event,
                lane,
                shard,
                not_before,
                stage: Stage::Fresh,
                published_at: None,
                version: 0,
                attempts: 0,
                replays: 0,
                fault,
                last_error: String::new(),
                unfinished_runs: 0,
            },
        );
    }

    pub(super) fn has(&self, event_id: &str) -> bool {
        self.ids.contains_key(event_id)
    }

    fn send_again(&mut self, id: u128) -> bool {
        let Some(row) = self.rows.get_mut(&id) else { return false };
        if row.version == 0 && row.stage != Stage::Published {
            return false;
        }
        row.replays += u32::from(row.stage == Stage::Published);
        row.version += 1;
        row.attempts = 0;
        row.unfinished_runs = 0;
        row.last_error.clear();
        self.set_stage(id, Stage::Parked(Some(Instant::now())));
        true
    }

    pub(super) fn is_skipped(&self, event_id: &str) -> bool {
        self.ids.get(event_id).is_some_and(|id| self.rows[id].stage == Stage::Skipped)
    }

    pub(super) fn keep_skipped(&mut self, event_id: &str) {
        let Some(&id) = self.ids.get(event_id) else { return };
        self.rows.entry(id).and_modify(|row| {
            row.version += 1;
            row.last_error.clear();
        });
        self.set_stage(id, Stage::Skipped);
    }

    pub(super) fn trim_skipped(&mut self, limits: &SkippedLimits) -> u64 {
        let mut bytes = 0;
        let newest_first = self.rows.values().rev().filter(|row| row.stage == Stage::Skipped);
        let past_the_limits = newest_first.zip(1..).filter(|&(row, rows)| {
            bytes += row.event.size() as u64;
            let is_old = limits.retention.is_some_and(|retention| row.not_before.elapsed() > retention);
            is_old || rows > limits.rows || bytes > limits.bytes
        });
        let event_ids = Vec::from_iter(past_the_limits.map(|(row, _)| row.event.id().to_owned()));
        event_ids.iter().filter(|id| self.remove(id)).count() as u64
    }

    /// Gives it a row, unless it has one. One that was skipped is offered again.
    pub(super) fn receive(&mut self, arrival: &Arrival) {
        if self.is_skipped(arrival.event().id()) {
            self.send_again(self.ids[arrival.event().id()]);
        }
        if !self.ids.contains_key(arrival.event().id()) {
            self.last_id += 1;
            let id = self.last_id;
            let fault = arrival.fault().map(str::to_owned);
            self.add(
                id,
                arrival.event().clone().with_link(None),
                arrival.order_key().map(Key::new).ok_or(id),
                Instant::now(),
                fault,
            );
        }
    }

    pub(super) fn remove(&mut self, event_id: &str) -> bool {
        let Some(id) = self.ids.remove(event_id) else { return false };
        self.set_stage(id, Stage::Published);
        self.rows.remove(&id).is_some()
    }

    pub(super) fn record_runs(&mut self, event_id: &str, runs: u32) {
        if let Some(row) = self.ids.get(event_id).and_then(|id| self.rows.get_mut(id)) {
            row.unfinished_runs = runs.min(row.unfinished_runs + 1);
        }
    }

    pub(super) fn load(&self) -> Load {
        let rows = || self.rows.values().filter(|row| row.stage != Stage::Skipped);
        let runnable = rows().filter_map(|row| {
            let head = self.held_rows(&row.lane).next().map_or(row, |id| &self.rows[&id]);
            (row.version + head.version == 0)
                .then(|| TopicLoad::new(head.event.topic(), 1, row.event.size() as u64))
        });
        let bytes = rows().map(|row| row.event.size() as u64).sum();
        Load::new(rows().count() as u64, bytes, runnable)
    }

    fn set_stage(&mut self, id: u128, stage: Stage) {
        let Some(row) = self.rows.get_mut(&id) else { return };
        row.stage = stage;
        row.published_at = (stage == Stage::Published).then(SystemTime::now);
        self.fresh.remove(&id);
        if matches!(stage, Stage::Parked(_) | Stage::Dead { hold: true }) {
            self.held.insert((row.lane.clone(), id));
        } else {
            self.held.remove(&(row.lane.clone(), id));
        }
    }

    fn held_rows(&self, lane: &Lane) -> impl Iterator<Item = u128> {
        self.held.range((lane.clone(), 0)..=(lane.clone(), u128::MAX)).map(|(_, id)| *id)
    }

    /// The first held row of each key.
    fn heads(&self) -> impl Iterator<Item = (u128, &Stored)> {
        let mut last = None;
        let firsts = self.held.iter().filter(move |(lane, _)| last.replace(lane) != Some(lane));
        firsts.map(|(_, id)| (*id, &self.rows[id]))
    }

    fn read(&self, ids: impl Iterator<Item = u128>, read: &Read) -> Vec<Row> {
        let now = Instant::now();
        let mut bytes = 0;
        let rows = ids.take(read.rows).map_while(|id| {
            let stored = Some(&self.rows[&id]).filter(|_| bytes < read.bytes)?;
            bytes += stored.event.size();
            let reference = RowRef { id: RowId(id), version: stored.version };
            let event = match stored.replays {
                0 => stored.event.clone(),
                replays => stored.event.clone().with_replays(replays),
            };
            let mut row = Row::new(
                reference,
                stored.shard,
                stored.lane.clone().ok(),
                stored.fault.clone().map_or(Ok(event), Err),
            );
            row.unfinished_runs = stored.unfinished_runs;
            row.remains = stored.fault.as_ref().map(|_| Event::new(stored.event.id(), stored.event.topic()));
            row.attempts = stored.attempts;
            row.age = now.saturating_duration_since(stored.not_before);
            row.readiness = match stored.stage {
                Stage::Fresh if self.held_rows(&stored.lane).next().is_some() => Readiness::Held,
                Stage::Fresh if stored.not_before <= now => Readiness::Ready,
                Stage::Parked(due) if due <= Some(now) => Readiness::Ready,
                _ => Readiness::NotDue,
            };
            Some(row)
        });
        rows.collect()
    }
}

#[async_trait]
impl Store for MemoryStore {
    async fn lease(&self, claim: Option<&Lease>) -> Result<Leases> {
        let leases = &mut self.contents.lock().leases;
        let now = Instant::now();
        if let Some(claim) = claim {
            leases.insert(claim.relay.clone(), (claim.shards, now + claim.ttl, claim.role.clone()));
        }
        leases.retain(|_, (shards, expiry, _)| {
            *expiry > now || !shards.is_empty() && now < *expiry + Duration::from_secs(3600)
        });
        let mut found = Leases::default();
        for (relay, &(shards, expiry, ref role)) in &*leases {
            if expiry > now {
                found.live.push(Lease { role: role.clone(), ..Lease::new(relay, shards, expiry - now) });
            } else {
                found.abandoned = found.abandoned | shards;
            }
        }
        Ok(found)
    }

    async fn fresh(&self, read: &Read) -> Result<Vec<Row>> {
        let contents = self.contents.lock();
        let skip = read.skip.iter().collect::<HashSet<_>>();
        let wanted = |id: &u128| read.shards.contains(contents.rows[id].shard) && !skip.contains(&RowId(*id));
        Ok(contents.read(contents.fresh.iter().copied().filter(wanted), read))
    }

    async fn due(&self, read: &Read) -> Result<Vec<Row>> {
        let contents = self.contents.lock();
        let skip = read.skip.iter().collect::<HashSet<_>>();
        let now = Instant::now();
        let due = contents.heads().filter_map(|(id, row)| {
            let Stage::Parked(Some(due)) = row.stage else { return None };
            let skipped =
                skip.contains(&RowId(id)) || read.skip_topics.iter().any(|topic| topic == row.event.topic());
            (due <= now && !skipped && read.shards.contains(row.shard)).then_some((due, id, &row.lane))
        });
        let due: BTreeSet<_> = due.collect();
        let run = (read.rows / due.len().max(1)).min(read.rows_per_key).max(1);
        Ok(contents.read(due.iter().flat_map(|(_, _, lane)| contents.held_rows(lane).take(run)), read))
    }

    async fn settle(&self, changes: &[(RowRef, Change)]) -> Result<()> {
        let mut contents = self.contents.lock();
        let now = Instant::now();
        for (reference, change) in changes {
            let current =
                |row: &&mut Stored| row.version == reference.version && row.stage != Stage::Published;
            let Some(row) = contents.rows.get_mut(&reference.id.0).filter(current) else { continue };
            let (stage, failure) = match *change {
                Change::Published => (Stage::Published, None),
                Change::Park { .. } if row.stage != Stage::Fresh => continue,
                Change::Park { due } => (Stage::Parked(due.then(|| row.not_before.max(now))), None),
                Change::Retry { after, counted, .. } => (Stage::Parked(Some(now + after)), Some(counted)),
                Change::Dead { hold, .. } => (Stage::Dead { hold }, Some(true)),
            };
            if let Change::Retry { error, .. } | Change::Dead { error, .. } = change {
                row.last_error.clone_from(error);
            }
            row.version += u32::from(failure.is_some());
            row.attempts += u32::from(failure == Some(true));
            if let Some(counted) = failure {
                row.unfinished_runs = u32::from(counted && row.unfinished_runs > 1);
            }
            let event = row.event.clone();
            contents.set_stage(reference.id.0, stage);
            if stage == Stage::Published && contents.deletes_published {
                contents.remove(event.id());
            }
        }
        Ok(())
    }

    async fn unblock(&self, scope: &Scope) -> Result<()> {
        let mut contents = self.contents.lock();
        let heads: Vec<_> = match scope {
            Scope::Keys(keys) => {
                keys.iter().filter_map(|key| contents.held_rows(&Ok(key.clone())).next()).collect()
            }
            Scope::Shards(shards) => {
                contents.heads().filter(|(_, row)| shards.contains(row.shard)).map(|(id, _)| id).collect()
            }
        };
        for id in heads {
            if contents.rows[&id].stage == Stage::Parked(None) {
                contents.set_stage(id, Stage::Parked(Some(Instant::now())));
            }
        }
        Ok(())
    }

    async fn deleted(&self, rows: &[RowId]) -> Result<Vec<RowId>> {
        let contents = self.contents.lock();
        Ok(rows.iter().copied().filter(|row| !contents.rows.contains_key(&row.0)).collect())
    }

    fn tails(&self) -> Option<&dyn Tails> {
        Some(&*self.tails)
    }

    fn rehearsal(&self) -> Option<&dyn Rehearsal> {
        Some(self)
    }

    async fn is_drained(&self) -> Result<bool> {
        let contents = self.contents.lock();
        let now = Instant::now();
        let fresh = contents.fresh.iter().map(|id| &contents.rows[id]);
        let mut next = fresh.chain(contents.heads().map(|(_, row)| row));
        Ok(next.all(|row| row.not_before > now || matches!(row.stage, Stage::Dead { .. })))
    }
}

#[async_trait]
impl Rehearsal for MemoryStore {
    async fn place(&self) -> Result<String> {
        Ok(format!("{:p}", self.contents))
    }

    async fn pass_time(&self, _: Duration) -> Result<()> {
        Ok(())
    }

    async fn next_due(&self, state: State) -> Result<Option<Duration>> {
        let due = |row: &Stored| if let Stage::Parked(Some(due)) = row.stage { due } else { row.not_before };
        let first = self.contents.lock().rows.values().filter(|row| row.state() == state).map(due).min();
        Ok(first.map(|due| due.saturating_duration_since(Instant::now())))
    }

    async fn events_in(&self, state: State) -> Result<Vec<(Event, String)>> {
        let contents = self.contents.lock();
        let rows = contents.rows.values().filter(|row| row.state() == state);
        Ok(rows.map(|row| (row.event.clone(), row.last_error.clone())).collect())
    }
}

impl Stored {
    fn state(&self) -> State {
        match self.stage {
            Stage::Published => State::Published,
            Stage::Dead { .. } => State::Dead,
            Stage::Skipped => State::Skipped,
            _ if self.not_before > Instant::now() => State::Scheduled,
            _ if !self.last_error.is_empty() => State::Failing,
            _ => State::Pending,
        }
    }
}

#[async_trait]
impl Written for MemoryStore {
    fn pages(&self, _: Option<SystemTime>) -> BoxStream<'_, Result<Vec<WrittenEvent>>> {
        let written = |Stored { event, published_at, .. }: &Stored| {
            let enqueued_at = event.enqueued_at().unwrap_or(SystemTime::UNIX_EPOCH);
            WrittenEvent::new(event.id().to_owned(), event.topic().to_owned(), enqueued_at, *published_at)
        };
        Box::pin(stream::iter([Ok(self.contents.lock().rows.values().map(written).collect())]))
    }

    async fn now(&self) -> Result<Option<SystemTime>> {
        Ok(Some(SystemTime::now()))
    }

    async fn replay(&self, _: &Actor, event_ids: &[String]) -> Result<u64> {
        let can_be_replayed = |event_id: &&String| {
            let contents = self.contents.lock();
            contents.ids.get(*event_id).and_then(|id| contents.rows.get(id)).is_some_and(|row| {
                let expiry = row.event.expires_at().unwrap_or_default();
                row.stage == Stage::Published && expiry.is_none_or(|time| time > crate::now())
            })
        };
        Ok(event_ids.iter().filter(can_be_replayed).filter(|id| self.send_again_by_text(id)).count() as u64)
    }
}
