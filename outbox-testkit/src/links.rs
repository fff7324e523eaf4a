//! The checks of what links need: a store's [`Tails`], and a consumer's early events.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use futures::future::join_all;
use txoutbox_core::Event;
use txoutbox_core::admin::Gap;
use txoutbox_core::consumer::{Arrival, Presence, Received};
use txoutbox_core::store::{Row, Tail, Tails};

use crate::arrivals::{batch, fresh, ids, keyed};

/// `rows` are fresh, and in enqueue order.
pub(crate) async fn tails_only_move_on(tails: &dyn Tails, rows: &[Row]) {
    let places = Vec::from_iter(rows.iter().map(|row| tails.place(row.reference.id)));
    assert!(places.is_sorted_by(|a, b| a < b), "places rise in enqueue order");

    let longest = format!("'\\\"%{}", "x".repeat(2044));
    let tail = |key_hash, place, link| Tail { key_hash, place, link };
    let first = [tail(i64::MIN, 5, "a"), tail(-1, 5, "b"), tail(0, 5, "c"), tail(i64::MAX, 5, &longest)];
    tails.write(&first, &[]).await.unwrap();
    tails.write(&[tail(i64::MIN, 4, "lower"), tail(-1, 5, "same"), tail(0, 6, "higher")], &[]).await.unwrap();
    let expected = [(i64::MIN, "a"), (-1, "same"), (0, "higher"), (i64::MAX, &longest)];
    assert_eq!(
        tails.tails(&[i64::MIN, -1, 0, 1, i64::MAX]).await.unwrap(),
        HashMap::from(expected.map(|(key_hash, link)| (key_hash, link.to_owned()))),
        "a tail is replaced unless its place would fall"
    );
}

fn early(id: &str, key: &str, rank: i64) -> Arrival {
    Arrival::from(keyed(id, key).with_header(Event::LINK_HEADER, link(id, rank))).early(rank)
}

fn link(id: &str, place: i64) -> String {
    format!("{id} t {place} 1,before t 0 0")
}

pub(crate) async fn early_events_wait_until_admitted(received: &impl Received, other: &impl Received) {
    let events = received.early();
    let arrivals = [early("a3", "a", 3), early("a1", "a", 1), early("a2", "a", 9), early("b", "é'", 7)];
    received.insert(&batch(arrivals)).await.unwrap();
    received.insert(&batch([early("a2", "a", 2), early("a3", "a", 8), early("e", "", 1)])).await.unwrap();
    received.insert(&batch([keyed("ready", "a")])).await.unwrap();
    assert_eq!(ids(&fresh(received).await), ["ready"], "an early row is not read, and holds nothing");
    let load = received.load().await.unwrap();
    assert_eq!([load.early_rows, load.runnable_rows], [5, 1], "early rows are counted apart");

    assert_eq!(events.keys(None, 2).await.unwrap(), ["", "a"]);
    assert_eq!(events.keys(Some(""), 9).await.unwrap(), ["a", "é'"]);
    assert!(other.early().keys(None, 9).await.unwrap().is_empty(), "consumers share no early events");
    let last_ranks = events.look(&[], &["a", "A", "é'"]).await.unwrap().last_ranks;
    assert_eq!(last_ranks, [("a".to_owned(), 3), ("é'".to_owned(), 7)].into());

    let mut first = events.first(&["a", "é'", "none"], 2).await.unwrap();
    first.sort_by_key(|event| event.rank);
    assert_eq!(
        Vec::from_iter(first.iter().map(|event| (&*event.event_id, &*event.key, event.link.clone()))),
        [("a1", "a", 1), ("a2", "a", 2), ("b", "é'", 7)].map(|(id, key, rank)| (
            id,
            key,
            Some(link(id, rank))
        )),
        "of two copies, the one of the lower rank is kept"
    );
    assert!(first[0].arrival < first[2].arrival && first[0].age < Duration::from_secs(600));

    other.early().admit(&["e"]).await.unwrap();
    let admitting = (0..3).map(|_| events.admit(&["a2", "ready", "a3", "none", "a1"]));
    join_all(admitting).await.into_iter().for_each(Result::unwrap);
    let rows = fresh(received).await;
    assert_eq!(ids(&rows), ["ready", "a2", "a3", "a1"], "they are admitted once, in the order given");
    assert_eq!(rows[1].event.as_ref().unwrap().payload().unwrap(), "12345");
    assert_eq!(events.keys(None, 9).await.unwrap(), ["", "é'"]);
}

pub(crate) async fn a_look_finds_what_meets_a_link(received: &impl Received, other: &impl Received) {
    let events = received.early();
    received.skip(&["skipped"]).await.unwrap();
    events.note_missing(&["missing", "skipped", "skipped later", "early", "marked"]).await.unwrap();
    received.skip(&["skipped later"]).await.unwrap();
    received.mark(&["marked"]).await.unwrap();
    let arrivals = [keyed("row", "k").into(), early("early", "k", 1), early("marked", "m", 1)];
    received.insert(&batch(arrivals)).await.unwrap();

    let all = ["missing", "early", "row", "marked", "skipped", "skipped later", "ROW"];
    let presences = [Presence::Missing, Presence::Early].into_iter().chain([Presence::Admitted; 4]);
    let expected = HashMap::from_iter(all.map(str::to_owned).into_iter().zip(presences));
    assert_eq!(events.look(&all, &[]).await.unwrap().events, expected);
    assert!(other.early().look(&all, &[]).await.unwrap().events.is_empty(), "consumers share no notes");
    assert_eq!(events.keys(None, 9).await.unwrap(), ["k"], "a repeat is not early");

    received.insert(&batch([keyed("skipped", "s"), keyed("missing", "s")])).await.unwrap();
    assert_eq!(ids(&fresh(received).await), ["row", "skipped", "missing"], "a note does not stop a replay");

    let has_gaps = async || events.look(&[], &[]).await.unwrap().has_gaps;
    let mut gap = Gap::new("of a log".into(), "t".into(), "lost".into(), SystemTime::now());
    received.record_gap(&gap).await.unwrap();
    assert!(!has_gaps().await, "only a gap that names an event counts");
    gap.id = "lost".into();
    gap.event_id = Some("lost".into());
    received.record_gap(&gap).await.unwrap();
    events.mend_gaps(&["another"]).await.unwrap();
    other.early().mend_gaps(&["lost"]).await.unwrap();
    assert!(has_gaps().await);
    events.mend_gaps(&["lost"]).await.unwrap();
    assert!(!has_gaps().await, "a gap closes when its event comes");
}
