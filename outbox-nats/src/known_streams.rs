//! What a publisher knows of the streams that it sends to.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_nats::jetstream::Context;
use parking_lot::{Mutex, MutexGuard};
use serde_json::json;
use tokio::time::Instant;
use txoutbox_core::PublishError;

use crate::durability::{self, NoFacts, StreamInfo};

/// The server has this long to answer.
pub(crate) const WAIT: Duration = Duration::from_secs(2);
/// The same when earlier facts can stand in, as they must while a cluster elects a leader.
const REFRESH_WAIT: Duration = Duration::from_millis(500);
/// A stream can be changed, and its consumers come and go.
const FRESH_FOR: Duration = Duration::from_secs(2);
const SEARCH_PAUSE: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub(crate) struct Streams(Arc<Shared>);

struct Shared {
    jetstream: Context,
    known: Mutex<Cache>,
    /// Held while the server is asked, so that many publishes share one question.
    asking: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Default)]
struct Cache {
    streams: HashMap<String, Stream>,
    /// Searches pause after one has taught us nothing. A stream is then only checked once it has acknowledged.
    search_pause: Option<Pause>,
}

impl Cache {
    fn with_subject(&self, subject: &str) -> Option<(&String, &Stream)> {
        self.streams.iter().find(|(_, stream)| stream.facts.as_ref().is_some_and(|facts| facts.has(subject)))
    }
}

#[derive(Clone)]
struct Stream {
    facts: Option<Arc<StreamInfo>>,
    pause: Pause,
}

/// The time until a question is asked again. A client that may not ask does so ever more rarely.
#[derive(Clone, Copy)]
struct Pause {
    began: Instant,
    length: Duration,
}

impl Pause {
    fn of(length: Duration) -> Self {
        Self { began: Instant::now(), length }
    }

    fn after(last: Option<Self>) -> Self {
        Self::of(last.map_or(2 * WAIT, |last| last.length.saturating_mul(10)))
    }

    fn is_over(self) -> bool {
        self.began.elapsed() >= self.length
    }
}

enum Lookup {
    WhichStreamHas(String),
    InfoOf(String),
}

impl Streams {
    pub(crate) fn new(jetstream: Context) -> Self {
        Self(Arc::new(Shared { jetstream, known: Mutex::default(), asking: Arc::default() }))
    }

    fn known(&self) -> MutexGuard<'_, Cache> {
        self.0.known.lock()
    }

    /// The facts of the stream that has this subject, if the server says. It fails if that would not keep a message.
    pub(crate) async fn check_subject(&self, subject: &str) -> Result<Option<Arc<StreamInfo>>, PublishError> {
        self.learn(|known| match known.with_subject(subject) {
            Some((name, stream)) => stream.pause.is_over().then(|| Lookup::InfoOf(name.clone())),
            None => known
                .search_pause
                .is_none_or(Pause::is_over)
                .then(|| Lookup::WhichStreamHas(subject.to_owned())),
        })
        .await;
        let facts = self.known().with_subject(subject).and_then(|(_, stream)| stream.facts.clone());
        unless_refused(facts, subject)
    }

    /// The same for the stream that an acknowledgement names.
    pub(crate) async fn check_stream(
        &self,
        name: &str,
        subject: &str,
    ) -> Result<Option<Arc<StreamInfo>>, PublishError> {
        self.learn(|known| {
            let is_due = known.streams.get(name).is_none_or(|stream| stream.pause.is_over());
            is_due.then(|| Lookup::InfoOf(name.to_owned()))
        })
        .await;
        let facts = self.known().streams.get(name).and_then(|stream| stream.facts.clone());
        unless_refused(facts, subject)
    }

    async fn learn(&self, open_question: impl Fn(&Cache) -> Option<Lookup>) {
        if open_question(&self.known()).is_none() {
            return;
        }
        let turn = Arc::clone(&self.0.asking).lock_owned().await;
        let Some(question) = open_question(&self.known()) else { return };
        let streams = self.clone();
        // The request runs in a task, so that a silence is remembered even if every caller gives up before it ends.
        let asked = tokio::spawn(async move {
            match question {
                Lookup::WhichStreamHas(subject) => streams.search(&subject).await,
                Lookup::InfoOf(name) => streams.look_at(name).await,
            }
            drop(turn);
        });
        let _ = asked.await;
    }

    async fn search(&self, subject: &str) {
        let request = json!({ "subject": subject });
        let Ok(answer) = durability::ask(&self.0.jetstream, "STREAM.NAMES".to_owned(), request, WAIT).await
        else {
            let mut known = self.known();
            known.search_pause = Some(Pause::after(known.search_pause));
            return;
        };
        for name in durability::texts(&answer["streams"]) {
            let is_hidden = |stream: &Stream| stream.facts.is_none() && !stream.pause.is_over();
            if !self.known().streams.get(&name).is_some_and(is_hidden) {
                self.look_at(name).await;
            }
        }
        let mut known = self.known();
        known.search_pause = known.with_subject(subject).is_none().then(|| Pause::of(SEARCH_PAUSE));
    }

    async fn look_at(&self, name: String) {
        let earlier = self.known().streams.get(&name).cloned();
        let last_pause = earlier.as_ref().map(|stream| stream.pause);
        let earlier = earlier.and_then(|stream| stream.facts);
        let can_stand_in = earlier.as_ref().is_some_and(|facts| !facts.are_partial());
        let wait = if can_stand_in { REFRESH_WAIT } else { WAIT };
        let facts = match StreamInfo::of(&self.0.jetstream, &name, wait).await {
            Ok(facts) if !(facts.are_partial() && can_stand_in) => Some(Arc::new(facts)),
            Ok(_) | Err(NoFacts::NotTold) => earlier,
            Err(NoFacts::NoSuchStream) => {
                self.known().streams.remove(&name);
                return;
            }
        };
        let pause = if facts.is_some() { Pause::of(FRESH_FOR) } else { Pause::after(last_pause) };
        self.known().streams.insert(name, Stream { facts, pause });
    }
}

fn unless_refused(
    facts: Option<Arc<StreamInfo>>,
    subject: &str,
) -> Result<Option<Arc<StreamInfo>>, PublishError> {
    match facts.as_ref().and_then(|facts| facts.refusal(subject)) {
        Some(reason) => Err(PublishError::failed(reason)),
        None => Ok(facts),
    }
}
