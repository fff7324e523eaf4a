use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::{Instant, sleep_until};

use super::arrival::storable;
use super::calls::call;
use super::facts::Kind;
use super::links::{Admission, Progress};
use super::position::{Position, Verdict};
use super::resume::Log;
use super::tracker::Tracker;
use super::{Batch, Source, Stream, Subscription};
use crate::admin::StreamStatus;
use crate::{Error, Result};

/// How long `receive` waits while other processes read every stream.
const IDLE: Duration = Duration::from_millis(100);

/// A [`Source`] as a consumer drives it, with the positions of its [`Streams`](super::Streams). Use one to test a source,
/// or to [check](Self::diagnose) one.
///
/// ```
/// # use txoutbox_core as txoutbox;
/// use std::{sync::Arc, time::Duration};
/// use txoutbox::Event;
/// use txoutbox::consumer::{Feed, Received, Subscription};
/// use txoutbox::memory::{MemoryBroker, MemoryInbox};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), txoutbox::BoxError> {
/// let broker = MemoryBroker::from_iter([Event::new("1", "orders")]);
/// let received = MemoryInbox::<()>::new().received("shipping");
/// let subscription = Subscription::new(Arc::new(received.clone()), Duration::from_secs(10));
/// let mut feed = Feed::new(broker.source(), subscription);
/// received.insert(&feed.receive().await?).await?;
/// feed.acknowledge().await?;
/// assert!(feed.is_drained().await?);
/// # Ok(()) }
/// ```
pub struct Feed {
    pub(super) source: Box<dyn Source>,
    pub(super) subscription: Subscription,
    pub(super) tracker: Tracker,
    pub(super) progress: Arc<Progress>,
    /// The last batch's last event of each log, or of the source if it reads none.
    last_events: Vec<(Option<String>, String)>,
    /// When the last receive began, if it found the end of a queue that is no stream.
    end_found_at: Option<Instant>,
}

impl Feed {
    /// It does not wait for the broker.
    pub fn new(source: impl Source + 'static, subscription: Subscription) -> Self {
        let progress = Arc::new(Progress::new(&source.topics(), subscription.grace));
        Self {
            source: Box::new(source),
            tracker: Tracker::new(subscription.clone(), Arc::clone(&progress)),
            subscription,
            progress,
            last_events: Vec::new(),
            end_found_at: None,
        }
    }

    /// The next messages, with their positions. Store them and [`acknowledge`](Self::acknowledge), or else
    /// [`close`](Self::close).
    pub async fn receive(&mut self) -> Result<Batch> {
        let batch = self.receive_and_track().await;
        self.note_any_error(&batch).await;
        batch
    }

    async fn receive_and_track(&mut self) -> Result<Batch> {
        // The batch that found the end has been stored by now.
        self.end_found_at.take().into_iter().for_each(|at| self.progress.note_end(at));
        if let Some(streams) = self.source.streams() {
            if Instant::now() >= self.tracker.next_check() {
                self.tracker.check(streams).await?;
            }
            if !self.tracker.has_assignments() {
                sleep_until(self.tracker.next_check().min(Instant::now() + IDLE)).await;
                return Ok(Batch::new());
            }
        }
        let (began, time) = (Instant::now(), SystemTime::now());
        self.subscription.has_early_events = self.progress.is_awaited();
        let mut batch = self.source.receive(&self.subscription).await?;
        // A source returns at once when a log is interrupted, whatever its queues hold.
        let is_interrupted = batch.progress.values().any(|progress| progress.is_interrupted);
        batch.is_at_the_end |= batch.arrivals.is_empty() && !is_interrupted;
        self.last_events = batch.last_events();
        match self.source.streams() {
            Some(streams) => self.tracker.note_received(streams, &mut batch).await?,
            None => {
                self.progress.note_reading(time, false);
                self.end_found_at = batch.is_at_the_end.then_some(began);
            }
        }
        Ok(batch)
    }

    /// Rests each log whose last event is early. Returns whether that is so of a source that reads no log.
    pub(super) async fn rest_what_is_ahead(&mut self, admission: &Admission) -> Result<bool> {
        let last_events = std::mem::take(&mut self.last_events);
        let early = admission.early_among(&Vec::from_iter(last_events.iter().map(|(_, id)| &**id))).await?;
        for (log, _) in last_events.iter().filter(|(_, id)| early.contains(id)) {
            let (Some(log), Some(streams)) = (log, self.source.streams()) else { return Ok(true) };
            self.tracker.rest(streams, log).await?;
        }
        Ok(false)
    }

    fn note_stall(&mut self) {
        self.end_found_at = None;
        self.progress.note_stall();
    }

    async fn note_any_error<T>(&mut self, result: &Result<T>) {
        if result.is_err() {
            self.note_stall();
        }
        let Some(streams) = self.source.streams().filter(|_| result.is_err()) else { return };
        if self.tracker.note_error(streams).await.is_err() {
            self.close().await;
        }
    }

    /// Tells the broker that the last batch is stored.
    pub async fn acknowledge(&mut self) -> Result<()> {
        self.tracker.note_stored();
        self.source.acknowledge().await
    }

    /// See [`Source::keep_alive`].
    pub async fn keep_alive(&mut self) {
        self.note_stall();
        self.source.keep_alive().await;
    }

    /// Leaves the broker. A later `receive` goes on from what is stored.
    pub async fn close(&mut self) {
        self.note_stall();
        self.tracker.note_closed();
        self.source.close().await;
    }

    /// Whether every log is stored up to its end, and every queue is empty.
    pub async fn is_drained(&mut self) -> Result<bool> {
        if let Some(streams) = self.source.streams() {
            let checked = self.tracker.check(streams).await;
            self.note_any_error(&checked).await;
            checked?;
            if !self.tracker.is_at_the_end {
                return Ok(false);
            }
        }
        self.source.is_drained(&self.subscription).await
    }

    /// Why single streams were not being read at the last look. The others go on.
    pub fn troubles(&self) -> &[Error] {
        &self.tracker.troubles
    }

    /// What keeps the source from being read, or has cost it messages. It takes no message, and moves no position.
    pub async fn diagnose(&mut self) -> Result<Vec<String>> {
        let Some(streams) = self.source.streams() else {
            return self.source.is_drained(&self.subscription).await.map(|_| Vec::new());
        };
        let received = &*self.subscription.received;
        let positions = call(received.positions()).await?;
        let mut faults = Vec::new();
        for Stream { name, kind, created, .. } in streams.survey(&self.subscription).await? {
            let stored =
                positions.get(&storable(name.as_bytes())).and_then(|stored| Position::decode(stored));
            match (kind, stored.filter(|position| position.rewind.is_none())) {
                (Kind::Missing(error) | Kind::Unreadable(error), _) => faults.push(format!("{error:#}")),
                (Kind::Log(extent), Some(position)) => {
                    let mut log =
                        Log { streams, received, name: &name, extent: &extent, created: created.as_deref() };
                    faults.extend(match log.judge(&position, true).await? {
                        Verdict::Same => None,
                        Verdict::Trimmed => Some(format!(
                            "{name:?} has dropped messages that were not read; the consumer will record a gap"
                        )),
                        Verdict::Replaced if log.can_begin_again(&position).await? => Some(format!(
                            "{name:?} was restored or replaced; the consumer will read it from its start"
                        )),
                        Verdict::Replaced => Some(StreamStatus::stopped(received.consumer(), &name)),
                    });
                }
                _ => {}
            }
        }
        Ok(faults)
    }
}

impl fmt::Debug for Feed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Feed").field("subscription", &self.subscription).finish_non_exhaustive()
    }
}
