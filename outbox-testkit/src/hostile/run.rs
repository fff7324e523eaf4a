//! One case's topic, consumer and processes.

use std::ops::Range;

use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use txoutbox_core::memory::MemoryInbox;
use txoutbox_core::{Consumer, RelayHandle, Uuid};

use super::database::Database;
use super::{Case, HostileBroker, RawMessage};
use crate::eventually;

pub(super) const KEYS: usize = 5;

pub(super) struct Run<'a, B> {
    pub broker: &'a B,
    pub case: Case,
    pub topic: String,
    pub database: Database,
}

pub(super) struct Process {
    pub link: Database,
    pub handle: RelayHandle,
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Process {
    pub(super) async fn stop(self) {
        drop(self.stop);
        self.task.await.expect("the consumer does not fail");
    }
}

/// Messages whose payloads are their numbers, and that have no id.
pub(super) fn unidentified(numbers: Range<usize>) -> Vec<RawMessage> {
    let message = |n: usize| RawMessage { id: None, key: format!("key{}", n % KEYS), payload: n.to_string() };
    numbers.map(message).collect()
}

pub(super) fn numbered(numbers: Range<usize>) -> Vec<RawMessage> {
    let identify = |message| RawMessage { id: Some(Uuid::now_v7().to_string()), ..message };
    unidentified(numbers).into_iter().map(identify).collect()
}

impl<'a, B: HostileBroker> Run<'a, B> {
    pub(super) async fn new(broker: &'a B, case: Case) -> Self {
        let topic = format!("check_{}", Uuid::now_v7().simple());
        broker.create(&topic).await;
        Self { broker, case, database: Database::new(&topic), topic }
    }

    pub(super) async fn start(&self) -> Process {
        self.start_on(&[&self.topic], false).await
    }

    pub(super) async fn start_on(&self, topics: &[&str], at_latest: bool) -> Process {
        let link = self.database.another_link();
        let mut consumer = Consumer::new(link.clone(), MemoryInbox::<()>::new())
            .forward(link.clone())
            .lease(self.broker.lease());
        for source in self.broker.sources(topics, at_latest).await {
            consumer = consumer.from(source);
        }
        let handle = consumer.handle();
        let (stop, stopped) = oneshot::channel();
        let task = tokio::spawn(async { consumer.run_until(async { drop(stopped.await) }).await.unwrap() });
        Process { link, handle, stop, task }
    }

    pub(super) async fn send(&self, messages: Vec<RawMessage>) {
        self.broker.send(&self.topic, &messages).await;
    }

    pub(super) async fn make_anew(&self) {
        self.broker.delete(&self.topic).await;
        self.broker.create(&self.topic).await;
    }

    pub(super) async fn until(&self, what: &str, condition: impl AsyncFnMut() -> bool) {
        eventually(&format!("{what}, in the case {:?}", self.case), condition).await;
    }

    pub(super) fn effects(&self) -> Vec<usize> {
        self.database.contents.lock().effects.iter().map(|effect| effect.parse().unwrap()).collect()
    }

    /// Waits until exactly these have taken effect, each once and each key's in order.
    pub(super) async fn expect(&self, numbers: impl IntoIterator<Item = usize>) {
        let mut expected = Vec::from_iter(numbers);
        let what = format!("{} events, up to {:?}, have taken effect", expected.len(), expected.last());
        self.until(&what, async || {
            self.effects().len() >= expected.len() && self.database.memory().waiting().is_empty()
        })
        .await;
        let mut effects = self.effects();
        effects.sort_by_key(|number| number % KEYS);
        expected.sort_by_key(|number| number % KEYS);
        assert_eq!(effects, expected, "{:?}: each takes effect once, and in its key's order", self.case);
    }

    pub(super) fn expect_gaps(&self, count: usize) {
        let gaps = self.database.memory().gaps();
        assert_eq!(gaps.len(), count, "{:?}: {gaps:?}", self.case);
    }

    pub(super) async fn until_rewound(&self) {
        let is_done = async || self.database.logs().await.iter().all(|log| log.rewinding_to.is_none());
        self.until("the rewind is carried out", is_done).await;
    }
}
