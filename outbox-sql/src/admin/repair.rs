//! Retry, discard and replay.
//!
//! A repair changes what its filter matches: discarding a dead row releases the next, which may die too. So it first
//! notes which rows match, in one snapshot, and then takes only those of them that still do.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, SystemTime};

use txoutbox_core::admin::{Filter, Progress, Repair, State};
use txoutbox_core::store::Scope;
use txoutbox_core::{Error, ErrorKind, Result, Store, tracing};

use super::scans::{BATCH, scans};
use crate::database::Database;
use crate::dialect::Dialect;
use crate::operations::{IdSet, Listed, References, Scan, Trail};
use crate::owner::Owner;
use crate::store::SqlStore;

/// A row can dodge one pass by changing. One that is still there after this many cannot be deleted.
const FRUITLESS_PASSES: u32 = 5;
/// A running relay drops discarded rows from its memory within this time.
const RELAYS_NOTICE: Duration = Duration::from_millis(750);
/// Rows per statement that reads headers, of which each can have 64 KiB.
const HEADERS_BATCH: usize = 250;

pub(super) async fn preview<D: Dialect>(
    database: &Database<D>,
    repair: Repair,
    filter: &Filter,
) -> Result<u64> {
    let mut count = 0;
    for scan in scans(database, filter, repair.states(filter)) {
        count += database.count(&scan).await?;
        if repair == Repair::Replay {
            count = count.saturating_sub(each_expired(database, scan, |_| ()).await?);
        }
    }
    Ok(count)
}

pub(super) async fn run<D: Dialect>(
    store: &SqlStore<D>,
    repair: Repair,
    filter: &Filter,
    progress: Progress<'_>,
    trail: &mut Trail,
) -> Result<u64> {
    let database = &store.database;
    let discarding = repair == Repair::Discard;
    let mut sent_meanwhile = 0;
    if discarding && database.owner == Owner::Outbox {
        sent_meanwhile = wait_until_discardable(database, filter).await?;
    }
    let chosen = choose(database, repair, filter).await?;
    let mut run =
        Run { store, repair, filter, progress, trail, chosen, done: 0, relays_may_hold_rows: false };
    let mut fruitless = 0;
    loop {
        let before = run.done;
        let found = run.pass().await?;
        // An erasure ends only when a whole pass finds nothing.
        if !discarding || found == 0 {
            break;
        }
        fruitless = if run.done == before { fruitless + 1 } else { 0 };
        if fruitless == FRUITLESS_PASSES {
            let message = format!(
                "{before} rows are discarded, and {found} stay; look for a trigger, rule or policy that keeps them"
            );
            return Err(Error::new(ErrorKind::Other, message));
        }
    }
    if let Some(key) = erased_key(filter).filter(|_| discarding && database.owner == Owner::Outbox) {
        database.erase_tail(key).await?;
    }
    // A consumer needs no such wait, because its discard leaves a marker.
    let may_still_send = discarding && run.relays_may_hold_rows && database.owner == Owner::Outbox;
    if may_still_send && !store.lease(None).await?.live.is_empty() {
        tokio::time::sleep(RELAYS_NOTICE).await;
    }
    if sent_meanwhile > 0 {
        let message = format!(
            "{} rows are discarded, but the CDC relay sent {sent_meanwhile} of the messages from the log before they \
             could be stopped; to prevent that, pause their topic before you discard",
            run.done
        );
        return Err(Error::new(ErrorKind::Other, message));
    }
    Ok(run.done)
}

/// The filter's key, if it takes all of that key's published rows.
fn erased_key(filter: &Filter) -> Option<&str> {
    let Filter {
        event_ids: None,
        topic: None,
        event_type: None,
        correlation_id: None,
        since: None,
        until: None,
        error: None,
        key,
        states,
        ..
    } = filter
    else {
        return None;
    };
    key.as_deref().filter(|_| states.contains(&State::Published))
}

/// Waits for a relay that sends from the log, and returns how many of the filter's messages it sent meanwhile.
async fn wait_until_discardable<D: Dialect>(database: &Database<D>, filter: &Filter) -> Result<u64> {
    let states = if filter.states.is_empty() { Repair::Discard.states(filter) } else { &filter.states };
    let can_be_sent = |state: &State| matches!(state, State::Pending | State::Failing | State::Held);
    let mut unsent = HashSet::new();
    // These go by event id, because the relay can give a row another id as it parks it.
    let digests = RandomState::new();
    if states.iter().any(can_be_sent) && D::is_read_from_log(database).await? {
        each_event_id(database, filter, &[State::Pending], |id| _ = unsent.insert(digests.hash_one(id)))
            .await?;
    }
    D::before_discard(database, states).await?;
    if !unsent.is_empty() {
        let unpublished = filter.clone().states(&[State::Pending, State::Scheduled, State::Dead]);
        each_event_id(database, &unpublished, &[], |id| _ = unsent.remove(&digests.hash_one(id))).await?;
    }
    Ok(unsent.len() as u64)
}

async fn each_event_id<D: Dialect>(
    database: &Database<D>,
    filter: &Filter,
    allowed: &[State],
    mut visit: impl FnMut(&str),
) -> Result<()> {
    for mut scan in scans(database, filter, allowed) {
        loop {
            let page = database.list(&scan, BATCH, false).await?;
            page.iter().for_each(|row| visit(&row.entry.event_id));
            let Some(last) = page.get(BATCH - 1) else { break };
            scan.ids = last.entry.id.saturating_add(1)..=*scan.ids.end();
        }
    }
    Ok(())
}

async fn choose<D: Dialect>(database: &Database<D>, repair: Repair, filter: &Filter) -> Result<IdSet> {
    let scans = scans(database, filter, repair.states(filter));
    let mut chosen = database.matching(&scans).await?;
    for scan in scans.into_iter().filter(|_| repair == Repair::Replay) {
        let rows = each_expired(database, scan, |id| chosen.remove(id)).await?;
        if rows > 0 {
            tracing::info!(rows, "messages that have expired are not replayed, and stay published");
        }
    }
    Ok(chosen)
}

/// Gives `visit` the id of each row of the scan that is past its expiry, and returns how many there are.
async fn each_expired<D: Dialect>(
    database: &Database<D>,
    mut scan: Scan<'_>,
    mut visit: impl FnMut(i64),
) -> Result<u64> {
    let mut count = 0;
    loop {
        let expiries = database.expiries(&scan, HEADERS_BATCH).await?;
        let Some(&(last, _)) = expiries.last() else { return Ok(count) };
        for (id, expiry) in expiries {
            if expiry.is_some_and(|time| time <= SystemTime::now()) {
                visit(id);
                count += 1;
            }
        }
        scan.ids = last.saturating_add(1)..=*scan.ids.end();
    }
}

/// A repair under way.
struct Run<'a, D: Dialect> {
    store: &'a SqlStore<D>,
    repair: Repair,
    filter: &'a Filter,
    progress: Progress<'a>,
    trail: &'a mut Trail,
    /// The rows that it may still take.
    chosen: IdSet,
    done: u64,
    relays_may_hold_rows: bool,
}

impl<D: Dialect> Run<'_, D> {
    /// Repairs the chosen rows that still match, and returns how many it found.
    async fn pass(&mut self) -> Result<usize> {
        let database = &self.store.database;
        // A discard goes backwards, because deleting a key's first row would release the later ones.
        let backwards = self.repair == Repair::Discard;
        let mut found = 0;
        for mut scan in scans(database, self.filter, self.repair.states(self.filter)) {
            while let Some(ids) = self.chosen.span_within(&scan.ids) {
                scan.ids = ids;
                let mut page = database.list(&scan, BATCH, backwards).await?;
                let Some(last) = page.last().map(|row| row.entry.id) else { break };
                scan.ids = match backwards {
                    true => *scan.ids.start()..=last - 1,
                    false => last.saturating_add(1)..=*scan.ids.end(),
                };
                page.retain(|row| self.chosen.contains(row.entry.id));
                found += page.len();
                if !page.is_empty() {
                    self.repair_page(page).await?;
                }
            }
        }
        Ok(found)
    }

    async fn repair_page(&mut self, page: Vec<Listed>) -> Result<()> {
        let database = &self.store.database;
        let only_waits = |row: &&Listed| self.repair == Repair::Retry && row.entry.state == State::Early;
        let (early, others): (Vec<_>, Vec<_>) = page.iter().partition(only_waits);
        let [early, others] =
            [early, others].map(|rows| References::new(rows.iter().map(|row| (row.reference, ()))));
        if let Some(rows) = early {
            self.done += database.stop_waiting(&rows, self.trail).await?;
        }
        if let Some(rows) = others {
            self.done += match database.owner {
                Owner::Outbox => D::repair(database, self.repair, &rows, self.trail).await?,
                Owner::Consumer(_) => database.repair(self.repair, &rows, self.trail).await?,
            };
        }
        let mut keys = Vec::new();
        for row in page {
            // A row that is retried may die again before the scan of dead rows comes to it.
            if self.repair != Repair::Discard {
                self.chosen.remove(row.entry.id);
            }
            self.relays_may_hold_rows |= !matches!(row.entry.state, State::Dead | State::Published);
            keys.extend(row.order_key);
        }
        keys.sort_unstable();
        keys.dedup();
        self.store.unblock(&Scope::Keys(keys)).await?;
        (self.progress)(self.done);
        Ok(())
    }
}
