use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::time::{Duration, SystemTime};

use futures::TryStreamExt;
use futures::future::{try_join, try_join_all};

use super::coverage::{Absence, Coverage, Scope};
use super::{Summary, Written, WrittenEvent};
use crate::admin::{Actor, Progress};
use crate::consumer::Received;
use crate::{Error, Result};

/// How long an event may be on its way.
const TRANSIT: Duration = Duration::from_secs(60);
/// How far ahead a writer's clock that cannot be asked is taken to be.
const UNKNOWN_SKEW: Duration = Duration::from_secs(60);
/// Events in one look-up, and in one replay.
const BATCH: usize = 1000;

/// Accounts for each event that a writer has published on a consumer's topics. Its memory does not grow with their
/// number, and it is safe beside running relays and consumers.
///
/// ```
/// # use txoutbox_core as txoutbox;
/// use txoutbox::admin::Actor;
/// use txoutbox::memory::{MemoryInbox, MemoryPublisher, MemoryStore};
/// use txoutbox::reconcile::Reconciliation;
/// use txoutbox::{Message, Relay};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), txoutbox::BoxError> {
/// let (outbox, shipping) = (MemoryStore::new(), MemoryInbox::<()>::new().received("shipping"));
/// outbox.enqueue(Message::new("orders", "paid"))?;
/// // This broker passes nothing on.
/// Relay::new(outbox.clone(), MemoryPublisher::new()).drain().await?;
///
/// let summary = Reconciliation::new(&outbox, &shipping)
///     .topic("orders")
///     .until(std::time::SystemTime::now())
///     .repair(Actor::new("on-call"))
///     .run(|missing| Ok(println!("{} is missing", missing.event_id)), &|_| ())
///     .await?;
/// assert_eq!((summary.missing, summary.replayed), (1, 1));
/// # Ok(()) }
/// ```
#[must_use]
pub struct Reconciliation<'a> {
    writer: &'a dyn Written,
    consumer: &'a dyn Received,
    topics: BTreeSet<String>,
    since: Option<SystemTime>,
    until: Option<SystemTime>,
    repairer: Option<Actor>,
}

impl<'a> Reconciliation<'a> {
    /// Compares `writer`, such as `outbox.store(pool)`, with `consumer`, such as `outbox.received(pool, name)`.
    pub fn new(writer: &'a dyn Written, consumer: &'a dyn Received) -> Self {
        Self { writer, consumer, topics: BTreeSet::new(), since: None, until: None, repairer: None }
    }

    /// Covers this topic, in place of those that the consumer has recorded. Call it again for another.
    pub fn topic(mut self, topic: impl Into<String>) -> Self {
        self.topics.insert(topic.into());
        self
    }

    /// Covers only events that were published at or after this time.
    pub fn since(self, time: SystemTime) -> Self {
        Self { since: Some(time), ..self }
    }

    /// Covers only events that were published before this time, since later ones may be on their way. By default it is a
    /// minute ago.
    pub fn until(self, time: SystemTime) -> Self {
        Self { until: Some(time), ..self }
    }

    /// Replays the missing events as they are found. The audit trail has that as replays by this actor.
    pub fn repair(self, by: Actor) -> Self {
        Self { repairer: Some(by), ..self }
    }

    /// Gives `on_missing` each missing event, in enqueue order, and `progress` the number of rows so far.
    ///
    /// If no [topic](Self::topic) is named and the consumer has recorded none, it fails at the first row.
    pub async fn run(
        self,
        mut on_missing: impl FnMut(&WrittenEvent) -> Result<()>,
        progress: Progress<'_>,
    ) -> Result<Summary> {
        let mut coverage = self.coverage().await?;
        let mut summary = Summary::default();
        summary.topics = coverage.topics();
        let mut to_replay = Vec::new();
        let mut rows = 0;
        let mut pages = self.writer.pages(self.since);
        let mut next = pages.try_next().await?;
        while let Some(page) = next {
            rows += page.len() as u64;
            let missing;
            // The two databases work at the same time.
            (missing, next) =
                try_join(self.account_for(page, &mut coverage, &mut summary), pages.try_next()).await?;
            missing.iter().try_for_each(&mut on_missing)?;
            if let Some(by) = &self.repairer {
                to_replay.extend(missing.into_iter().map(|event| event.event_id));
                while to_replay.len() >= BATCH || next.is_none() && !to_replay.is_empty() {
                    let batch = Vec::from_iter(to_replay.drain(..to_replay.len().min(BATCH)));
                    summary.replayed += self.writer.replay(by, &batch).await?;
                }
            }
            progress(rows);
        }
        Ok(summary)
    }

    async fn coverage(&self) -> Result<Coverage> {
        let positions = self.consumer.positions().await?;
        let began = self.writer.now().await?;
        // The writer's clock is read last, so the time between the two readings counts as skew.
        let consumers_time = self.consumer.now().await?;
        let skew = match self.writer.now().await? {
            Some(writers_time) => writers_time.duration_since(consumers_time).unwrap_or_default(),
            None => UNKNOWN_SKEW,
        };
        let default_until = began.unwrap_or_else(SystemTime::now).checked_sub(TRANSIT);
        let until = self.until.or(default_until).unwrap_or(SystemTime::UNIX_EPOCH);
        if self.since >= Some(until) {
            return Err(Error::invalid(
                "the period is empty: --since must be earlier than --until, which is a minute ago by default",
            ));
        }
        Ok(Coverage::new(self.topics.clone(), &positions, self.since, until, skew))
    }

    /// Counts the page's events, and returns the missing ones.
    async fn account_for(
        &self,
        page: Vec<WrittenEvent>,
        coverage: &mut Coverage,
        summary: &mut Summary,
    ) -> Result<Vec<WrittenEvent>> {
        let mut events = Vec::new();
        for event in page {
            let scope = coverage.scope(&event)?;
            if matches!(scope, Scope::Within | Scope::Unpublished | Scope::Recent) {
                summary.note_own_topic(&event);
            }
            match scope {
                Scope::Within => events.push(event),
                Scope::TooOld => {}
                Scope::OtherTopic => summary.note_other_topic(&event),
                Scope::Unpublished => summary.not_covered.unpublished += 1,
                Scope::Recent => summary.not_covered.recent += 1,
            }
        }

        let sent_ids = Vec::from_iter(events.iter().map(WrittenEvent::id_as_sent));
        let sent_ids = Vec::from_iter(sent_ids.iter().map(String::as_str));
        let found = try_join_all(sent_ids.chunks(BATCH).map(|ids| self.consumer.outcomes(ids))).await?;
        let outcomes = HashMap::<_, _>::from_iter(found.into_iter().flatten());
        let mut absent = Vec::new();
        for (event, id) in events.into_iter().zip(sent_ids) {
            match outcomes.get(id) {
                Some(&outcome) => summary.count(outcome),
                None => absent.push(event),
            }
        }
        if absent.is_empty() {
            return Ok(absent);
        }

        // Cleanup says which markers go before it deletes them. So this, read after the look-ups, covers all that they missed.
        let expired_before = self.consumer.history().await?.markers_expired_before;
        let mut missing = Vec::new();
        for event in absent {
            match coverage.absence(&event, expired_before) {
                Absence::Missing => missing.push(event),
                Absence::BeforeStart => summary.not_covered.before_start += 1,
                Absence::MarkerMayHaveExpired => summary.not_covered.expired_markers += 1,
            }
        }
        summary.missing += missing.len() as u64;
        Ok(missing)
    }
}

impl fmt::Debug for Reconciliation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reconciliation")
            .field("consumer", &self.consumer.consumer())
            .field("topics", &self.topics)
            .finish_non_exhaustive()
    }
}
