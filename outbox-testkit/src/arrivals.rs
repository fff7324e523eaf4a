//! What the checks of a consumer's rows share.

use txoutbox_core::Event;
use txoutbox_core::consumer::{Arrival, Batch, Received};
use txoutbox_core::store::{Read, Row, Shards};

pub(crate) fn keyed(id: impl ToString, key: &str) -> Event {
    Event::new(id.to_string(), "t").with_key(key).with_payload("12345")
}

pub(crate) fn batch(arrivals: impl IntoIterator<Item = impl Into<Arrival>>) -> Batch {
    let mut batch = Batch::new();
    arrivals.into_iter().for_each(|arrival| batch.push("stream", arrival));
    batch
}

pub(crate) async fn fresh(received: &impl Received) -> Vec<Row> {
    received.store().fresh(&Read::new(Shards::ALL, 10_000)).await.unwrap()
}

pub(crate) fn ids(rows: &[Row]) -> Vec<&str> {
    rows.iter().map(|row| row.event.as_ref().unwrap().id()).collect()
}
