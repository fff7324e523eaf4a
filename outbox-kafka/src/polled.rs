//! A source's next batch, as it fills.

use std::collections::HashMap;

use futures::FutureExt;
use rdkafka::Message;
use rdkafka::error::{KafkaError, KafkaResult};
use txoutbox_core::consumer::Batch;

use crate::member::Member;
use crate::wire;

/// The offset after a batch, for each topic and partition.
pub(crate) type Ends = HashMap<(String, i32), i64>;

#[derive(Default)]
pub(crate) struct Polled {
    pub batch: Batch,
    pub ends: Ends,
    pub error: Option<KafkaError>,
}

impl Polled {
    pub(crate) fn keep(&mut self, next: KafkaResult<impl Message>) {
        match next {
            Ok(message) => {
                self.batch.push(
                    &format!("kafka/{}/{}", message.topic(), message.partition()),
                    wire::arrival(&message),
                );
                self.ends.insert((message.topic().to_owned(), message.partition()), message.offset() + 1);
            }
            Err(KafkaError::PartitionEOF(_)) => {}
            Err(error) => self.error = Some(error),
        }
    }

    /// Takes what the client has, up to an error, and waits for nothing.
    pub(crate) fn top_up(&mut self, member: &Member) {
        while !self.batch.is_full() && self.error.is_none() {
            let Some(next) = member.consumer.recv().now_or_never() else { return };
            self.keep(next);
        }
    }
}
