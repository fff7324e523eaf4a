//! The contract for events that a process has no handler for.

use txoutbox_core::consumer::{Received, SkippedLimits};
use txoutbox_core::store::{Change, Lease, Read, Shards};

use crate::arrivals::{batch, fresh, ids, keyed};
use crate::helpers::PATIENCE;

pub(crate) async fn rows_wait_apart_until_a_copy_comes(received: &impl Received, other: &impl Received) {
    let arrivals = batch(["1", "2", "3", "4"].map(|id| keyed(id, "k")));
    received.insert(&arrivals).await.unwrap();
    other.insert(&arrivals).await.unwrap();
    let store = received.store();
    let read = fresh(received).await;
    received.keep_skipped(&["1", "2", "3"]).await.unwrap();
    store.settle(&[(read[2].reference, Change::Published)]).await.unwrap();
    assert_eq!(ids(&fresh(received).await), ["4"], "a skipped row is not read");
    assert_eq!(received.load().await.unwrap().rows, 1, "a skipped row is in no load");
    assert_eq!(fresh(other).await.len(), 4, "another consumer's rows stay");

    let mut limits = SkippedLimits::default();
    limits.rows = 1;
    assert_eq!(received.trim_skipped(&limits).await.unwrap(), 2, "a late settle deletes no skipped row");
    received.insert(&batch([keyed("3", "k")])).await.unwrap();
    let due = store.due(&Read::new(Shards::ALL, 10)).await.unwrap();
    assert_eq!(ids(&due), ["3"], "the newest is kept, and a copy makes it due");
}

pub(crate) async fn a_lease_keeps_its_role(received: &impl Received) {
    for role in ["first", r#"{"types":["it's \"é\""]}"#] {
        let mut lease = Lease::new("process", Shards::ALL, PATIENCE);
        lease.role = role.to_owned();
        assert_eq!(received.store().lease(Some(&lease)).await.unwrap().live[0].role, role);
    }
}
