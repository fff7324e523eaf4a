//! Where a consumer begins in a topic's partitions.

use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use txoutbox_core::admin::StreamStatus;
use txoutbox_core::consumer::{Batch, Feed, Lookup, Offset, Received, Stream, Streams, Subscription};
use txoutbox_core::memory::MemoryInbox;
use txoutbox_core::{Result, Source, async_trait};

use super::world::injected;
use crate::behaviour::SECOND;

/// Each partition's end, or `None` while it has no leader. With no partition, the topic is missing.
#[derive(Clone, Default)]
struct Topic(Arc<Mutex<Vec<Option<u64>>>>);

#[async_trait]
impl Source for Topic {
    async fn receive(&mut self, _: &Subscription) -> Result<Batch> {
        Ok(Batch::new())
    }

    async fn acknowledge(&mut self) -> Result<()> {
        Ok(())
    }

    async fn close(&mut self) {}

    fn streams(&mut self) -> Option<&mut dyn Streams> {
        Some(self)
    }
}

#[async_trait]
impl Streams for Topic {
    async fn survey(&mut self, _: &Subscription) -> Result<Vec<Stream>> {
        let stream = |(number, end): (usize, &Option<u64>)| match *end {
            Some(end) => Stream::log(number.to_string(), 0.into()..end.into()),
            None => Stream::unreadable(number.to_string(), injected()),
        };
        let mut survey = Vec::from_iter(self.0.lock().unwrap().iter().enumerate().map(stream));
        if survey.is_empty() {
            survey.push(Stream::missing("t", injected()));
        }
        Ok(survey.into_iter().map(|stream| stream.start_at_latest("t")).collect())
    }

    async fn assign(&mut self, _: &str, _: Option<&Offset>) -> Result<()> {
        Ok(())
    }

    async fn message_before(&mut self, _: &str, _: &Offset) -> Result<Lookup> {
        Ok(Lookup::Removed)
    }

    async fn offset_at(&mut self, _: &str, _: SystemTime) -> Result<Offset> {
        unreachable!("nothing is rewound")
    }
}

/// The positions after a new process has seen each of these states of the topic.
async fn positions_after(states: &[&[Option<u64>]]) -> Vec<String> {
    let received = MemoryInbox::<()>::new().received("c");
    for state in states {
        let topic = Topic(Arc::new(state.to_vec().into()));
        Feed::new(topic, Subscription::new(Arc::new(received.clone()), SECOND)).receive().await.unwrap();
    }
    let positions = received.positions().await.unwrap();
    positions.iter().filter_map(|(name, stored)| StreamStatus::read(name, stored)?.position).collect()
}

#[tokio::test(start_paused = true)]
async fn latest_passes_over_only_what_a_topic_held_when_it_was_first_seen() {
    assert_eq!(positions_after(&[&[Some(5)], &[Some(9), Some(3)]]).await, ["5", "0"], "a partition is added");
    assert_eq!(positions_after(&[&[], &[Some(9)]]).await, ["0"], "the topic was missing");
    let late = positions_after(&[&[Some(5), None], &[Some(9), Some(7)], &[Some(9), Some(8), Some(3)]]).await;
    assert_eq!(late, ["5", "7", "0"], "a partition had no leader");
}
