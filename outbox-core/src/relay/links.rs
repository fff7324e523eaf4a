//! The relay's end of links: it reads tails for the rows that were read, and writes them before rows are settled.
//!
//! A key's [`Chain`] lives until its last link is written. So a tail that is read for a key with no chain has all of this
//! relay's acknowledgements, and otherwise the chain has those that the tail lacks.

use std::collections::HashMap;
use std::convert::Infallible;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use foldhash::fast::FixedState;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::attempt::Attempt;
use crate::chain::{Chain, Step};
use crate::link::{self, Link};
use crate::store::{Change, Key, Readiness, Row, RowId, RowRef, Tail, Tails};
use crate::{Event, Result, within};

/// A store may return many links for each row that it is asked about.
const REPLAYS_PER_READ: usize = 250;
/// How many links are worth a write of their own.
const WRITTEN_AHEAD: RangeInclusive<usize> = 1000..=5000;
const AHEAD_TIMEOUT: Duration = Duration::from_secs(1);
const REST_AFTER_FAILURE: Duration = Duration::from_secs(60);

pub(super) struct Links<'a> {
    tails: &'a dyn Tails,
    retention: Option<Duration>,
    chains: Mutex<HashMap<Key, Weak<Chain>, foldhash::fast::RandomState>>,
    /// The links that the broker has and the store has not, by their rows' places.
    unwritten: Mutex<HashMap<i64, Unwritten, FixedState>>,
    acknowledgements: AtomicU64,
    many_are_unwritten: Notify,
    /// Writes take turns, so that a key's last link is the last to be written.
    writing: tokio::sync::Mutex<()>,
}

#[derive(Clone)]
struct Unwritten {
    /// It rises with each acknowledgement.
    number: u64,
    row: RowId,
    chain: Arc<Chain>,
    link: Link,
}

impl<'a> Links<'a> {
    pub(super) fn new(tails: &'a dyn Tails, retention: Option<Duration>) -> Self {
        Self {
            tails,
            retention,
            chains: Mutex::default(),
            unwritten: Mutex::default(),
            acknowledgements: AtomicU64::default(),
            many_are_unwritten: Notify::new(),
            writing: tokio::sync::Mutex::default(),
        }
    }

    /// Gives each row that gets a link the [`Step`] to make it from.
    pub(super) async fn prepare(&self, rows: &mut [Row]) -> Result<()> {
        let is_replay = |row: &&mut Row| row.event.as_ref().is_ok_and(Event::is_replay);
        let (mut replays, new): (Vec<_>, Vec<_>) =
            rows.iter_mut().filter(|row| gets_a_link(row)).partition(is_replay);
        self.reuse_links(&mut replays).await?;
        if new.is_empty() { Ok(()) } else { self.prepare_new(new).await }
    }

    async fn prepare_new(&self, rows: Vec<&mut Row>) -> Result<()> {
        let chains = self.chains_of(&rows);
        let mut key_hashes = Vec::from_iter(chains.iter().map(|chain| chain.key_hash));
        key_hashes.sort_unstable();
        key_hashes.dedup();
        let tails = self.tails.tails(&key_hashes).await?;
        let tails: HashMap<_, _, FixedState> =
            tails.into_iter().filter_map(|(key_hash, text)| Some((key_hash, Link::parse(&text)?))).collect();

        let oldest = self.retention.and_then(|retention| SystemTime::now().checked_sub(retention));
        let oldest = oldest.map_or(0, link::micros);
        let mut behind_their_tails = Vec::new();
        for (row, chain) in rows.into_iter().zip(chains) {
            let stored = tails.get(&chain.key_hash).cloned();
            let id = row.reference.id;
            let place = self.tails.place(id);
            let is_behind = stored.as_ref().is_some_and(|tail| tail.highest() >= place);
            row.step = Some(Step::Next { chain, stored, row: id, place, oldest });
            behind_their_tails.extend(is_behind.then_some(row));
        }
        // Such a row committed late, or a relay has sent it and died before the settle.
        self.reuse_links(&mut behind_their_tails).await
    }

    fn chains_of(&self, rows: &[&mut Row]) -> Vec<Arc<Chain>> {
        let mut chains = self.chains.lock();
        if chains.len() + rows.len() > chains.capacity() {
            chains.retain(|_, chain| chain.strong_count() > 0);
        }
        let chain_of = |key: &Key| {
            chains.get(key).and_then(Weak::upgrade).unwrap_or_else(|| {
                let chain = Arc::new(Chain { key_hash: key.tail_hash(), acknowledged: Mutex::default() });
                chains.insert(key.clone(), Arc::downgrade(&chain));
                chain
            })
        };
        rows.iter().filter_map(|row| row.order_key.as_ref()).map(chain_of).collect()
    }

    /// Gives each row the link that it was sent with, if one is stored. Of two, that of the lower rank names its true
    /// predecessors.
    async fn reuse_links(&self, rows: &mut [&mut Row]) -> Result<()> {
        for rows in rows.chunks_mut(REPLAYS_PER_READ) {
            let texts = self.tails.links(&Vec::from_iter(rows.iter().map(|row| row.reference.id))).await?;
            let mut links = Vec::from_iter(texts.iter().filter_map(|text| Link::parse(text)));
            links.sort_by_cached_key(|link| std::cmp::Reverse(link.rank()));
            let by_id = HashMap::<_, _>::from_iter(links.iter().map(|link| (link.own().id, link)));
            for row in rows {
                let link = row.event.as_ref().ok().and_then(|event| by_id.get(event.id()));
                row.step = link.map(|&link| Step::Again(link.clone())).or(row.step.take());
            }
        }
        Ok(())
    }

    /// Makes the event its key's last, unless a layer has dropped it or it is a replay.
    pub(super) fn acknowledged(&self, attempt: &Attempt) {
        if let Some(Step::Next { chain, row, place, .. }) = &attempt.step
            && let Some(link) = attempt.linking.lock().link.take()
        {
            *chain.acknowledged.lock() = Some(link.clone());
            let number = self.acknowledgements.fetch_add(1, Relaxed);
            let mut unwritten = self.unwritten.lock();
            unwritten.insert(*place, Unwritten { number, row: *row, chain: Arc::clone(chain), link });
            if unwritten.len() >= *WRITTEN_AHEAD.start() {
                self.many_are_unwritten.notify_one();
            }
        }
    }

    /// Writes the links of the rows that are about to be settled as published. A relay that dies before it has settled
    /// them leaves a tail that is ahead of them, and the links for their next copies.
    pub(super) async fn write_for(&self, changes: &[(RowRef, Change)]) -> Result<()> {
        let published = changes.iter().filter(|(_, change)| *change == Change::Published);
        let places = Vec::from_iter(published.map(|(row, _)| self.tails.place(row.id)));
        if !places.iter().any(|place| self.unwritten.lock().contains_key(place)) {
            return Ok(());
        }
        let _turn = self.writing.lock().await;
        let links =
            Vec::from_iter(places.iter().filter_map(|place| self.unwritten.lock().get(place).cloned()));
        self.write(&links).await
    }

    /// Under a backlog, this writes the next rows' links while the last rows are being settled.
    pub(super) async fn write_ahead(&self) -> Infallible {
        loop {
            self.many_are_unwritten.notified().await;
            let turn = self.writing.lock().await;
            let mut links = Vec::from_iter(self.unwritten.lock().values().cloned());
            links.sort_unstable_by_key(|unwritten| unwritten.number);
            links.truncate(*WRITTEN_AHEAD.end());
            if links.len() < *WRITTEN_AHEAD.start() {
                continue;
            }
            if within(AHEAD_TIMEOUT, "the database", self.write(&links)).await.is_err() {
                // The settle writes them too, in smaller parts if need be, and reports what goes wrong.
                drop(turn);
                sleep(REST_AFTER_FAILURE).await;
            }
        }
    }

    /// `acknowledged` has each key's links in their order.
    async fn write(&self, acknowledged: &[Unwritten]) -> Result<()> {
        if acknowledged.is_empty() {
            return Ok(());
        }
        let links = Vec::from_iter(acknowledged.iter().map(|it| (it.row, it.link.as_str())));
        let mut tails = Vec::from_iter(acknowledged.iter().rev().map(|Unwritten { chain, link, .. }| Tail {
            key_hash: chain.key_hash,
            place: link.highest(),
            link: link.as_str(),
        }));
        // Two relays that lock tails in the same order cannot deadlock.
        tails.sort_by_key(|tail| tail.key_hash);
        tails.dedup_by_key(|tail| tail.key_hash);
        self.tails.write(&tails, &links).await?;

        let mut unwritten = self.unwritten.lock();
        links.iter().for_each(|&(row, _)| drop(unwritten.remove(&self.tails.place(row))));
        Ok(())
    }
}

/// A consumer orders by the broker's key. So a row that is ordered by another, or is delayed, has no place in a chain.
fn gets_a_link(row: &Row) -> bool {
    let key = row.event.as_ref().ok().and_then(Event::key).map(str::as_bytes);
    row.readiness == Readiness::Ready && key.is_some() && key == row.order_key.as_ref().map(Key::as_bytes)
}
