use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use futures::StreamExt;
use txoutbox_core::admin::Rewind;

use super::run::{Run, numbered, unidentified};
use super::{Case, HostileBroker, RawMessage};

const CASES_AT_ONCE: usize = 6;
/// A batch is full at 2 MiB, and a broker's reply may bring some more.
const LARGEST_BATCH: usize = 16 << 20;

/// Runs real consumers of `broker` through each [`Case`] that it has no excuse for.
///
/// # Panics
/// At the first breach.
pub async fn check_hostile_source(broker: impl HostileBroker) {
    let broker = &broker;
    let check = |case| async move {
        if let Some(reason) = broker.excuse(case) {
            assert!(!reason.trim().is_empty(), "an excuse from {case:?} needs a reason");
            return eprintln!("{case:?} is not run: {reason}");
        }
        let run = Run::new(broker, case).await;
        match case {
            Case::Trimmed => trimmed(run).await,
            Case::Restored => restored(run).await,
            Case::MadeAnew => made_anew(run).await,
            Case::MadeAnewAfterExpiry => made_anew_after_expiry(run).await,
            Case::DatabaseRestored => database_restored(run).await,
            Case::Rewound => rewound(run).await,
            Case::TopicAddedAtLatest => topic_added_at_latest(run).await,
            Case::SameIds => same_ids(run).await,
            Case::Unreadable => unreadable(run).await,
            Case::MissingTopic => missing_topic(run).await,
            Case::NoDatabase => no_database(run).await,
            Case::LargeAfterSmall => large_after_small(run).await,
        }
    };
    futures::stream::iter(Case::ALL).for_each_concurrent(CASES_AT_ONCE, check).await;
}

async fn trimmed(run: Run<'_, impl HostileBroker>) {
    run.send(numbered(0..5)).await;
    let process = run.start().await;
    run.expect(0..5).await;
    process.stop().await;

    run.broker.trim(&run.topic).await;
    run.send(numbered(5..10)).await;
    let process = run.start().await;
    run.expect(0..10).await;
    run.expect_gaps(0);
    process.stop().await;

    run.send(numbered(10..15)).await;
    run.broker.trim(&run.topic).await;
    run.send(numbered(15..20)).await;
    let process = run.start().await;
    run.expect((0..10).chain(15..20)).await;
    run.expect_gaps(1);
    process.stop().await;
}

async fn restored(run: Run<'_, impl HostileBroker>) {
    run.send(unidentified(0..5)).await;
    let lost_from_the_log = async {
        run.send(unidentified(5..10)).await;
        let process = run.start().await;
        run.expect(0..10).await;
        process.stop().await;
    };
    run.broker.restore_after(&run.topic, lost_from_the_log).await;
    // The log is now longer than the position, so only its messages show the change.
    run.send(unidentified(10..25)).await;
    let process = run.start().await;
    run.expect(0..25).await;
    run.expect_gaps(0);
    process.stop().await;
}

async fn made_anew(run: Run<'_, impl HostileBroker>) {
    let process = run.start().await;
    run.send(numbered(0..10)).await;
    run.expect(0..10).await;
    run.make_anew().await;
    run.send(numbered(10..35)).await;
    run.expect(0..35).await;
    process.stop().await;

    run.make_anew().await;
    run.send(numbered(35..38)).await;
    let process = run.start().await;
    run.expect(0..38).await;
    run.expect_gaps(0);
    process.stop().await;
}

async fn made_anew_after_expiry(run: Run<'_, impl HostileBroker>) {
    let process = run.start().await;
    run.send(numbered(0..5)).await;
    run.expect(0..5).await;
    run.database.contents.lock().has_lost_markers = true;
    run.make_anew().await;
    run.send(numbered(5..15)).await;
    run.until("the stream is stopped", async || run.database.logs().await.iter().any(|log| log.stopped))
        .await;
    run.until("the health shows it", async || process.handle.health().unavailable_sources > 0).await;
    run.expect(0..5).await;

    run.database.rewind(&Rewind::Start).await;
    run.expect(0..15).await;
    run.until("it is healthy again", async || process.handle.health().is_ready()).await;
    process.stop().await;
}

async fn database_restored(run: Run<'_, impl HostileBroker>) {
    let process = run.start().await;
    run.send(numbered(0..5)).await;
    run.expect(0..5).await;
    let backup = run.database.back_up().await;
    run.send(numbered(5..10)).await;
    run.expect(0..10).await;
    run.database.restore(backup).await;
    run.send(numbered(10..15)).await;
    run.expect(0..15).await;
    process.stop().await;
}

async fn rewound(run: Run<'_, impl HostileBroker>) {
    let arrivals = || run.database.contents.lock().arrivals;
    let process = run.start().await;
    run.send(numbered(0..5)).await;
    run.expect(0..5).await;
    tokio::time::sleep(run.broker.clock_tick()).await;
    let between = SystemTime::now();
    tokio::time::sleep(run.broker.clock_tick()).await;
    run.send(numbered(5..10)).await;
    run.expect(0..10).await;

    for (to, sent, repeats) in [(Rewind::Time(between), 10, 5), (Rewind::Start, 11, 11)] {
        let before = arrivals();
        run.database.rewind(&to).await;
        run.until_rewound().await;
        run.send(numbered(sent..sent + 1)).await;
        run.expect(0..=sent).await;
        assert_eq!(arrivals() - before, repeats + 1, "a rewind to {to} reads just that much again");
    }
    process.stop().await;
}

async fn topic_added_at_latest(run: Run<'_, impl HostileBroker>) {
    let added = format!("{}_added", run.topic);
    run.broker.create(&added).await;
    run.send(numbered(100..105)).await;
    run.broker.send(&added, &numbered(105..110)).await;
    let old = run.start_on(&[&run.topic], true).await;
    run.until("the first position is stored", async || run.database.logs().await.len() == 1).await;
    run.send(numbered(0..5)).await;
    run.expect(0..5).await;

    let new = run.start_on(&[&run.topic, &added], true).await;
    run.until("the added topic's position is stored", async || run.database.logs().await.len() == 2).await;
    run.broker.send(&added, &numbered(5..10)).await;
    run.expect(0..10).await;
    old.stop().await;
    new.stop().await;

    run.broker.send(&added, &numbered(10..15)).await;
    let again = run.start_on(&[&run.topic, &added], true).await;
    run.expect(0..15).await;
    again.stop().await;
}

async fn same_ids(run: Run<'_, impl HostileBroker>) {
    let other = format!("{}_other", run.topic);
    run.broker.create(&other).await;
    let from_one = |messages: Vec<RawMessage>| {
        let with_ids = messages.into_iter().zip(1..).map(|(message, id): (_, u32)| (message, id.to_string()));
        Vec::from_iter(with_ids.map(|(message, id)| RawMessage { id: Some(id), ..message }))
    };
    let process = run.start_on(&[&run.topic, &other], false).await;
    run.send(from_one(numbered(0..5))).await;
    run.expect(0..5).await;
    for _ in 0..2 {
        run.broker.send(&other, &from_one(numbered(5..10))).await;
    }
    run.expect(0..10).await;

    run.send(from_one(numbered(10..11))).await;
    run.until("an id with other contents is dead", async || run.database.memory().dead().len() == 1).await;
    run.expect(0..10).await;
    assert!(run.database.memory().retry(run.database.memory().dead()[0].id()));
    run.expect(0..11).await;
    process.stop().await;
}

async fn unreadable(run: Run<'_, impl HostileBroker>) {
    run.send(numbered(0..5)).await;
    run.broker.send_unreadable(&run.topic).await;
    run.send(numbered(5..10)).await;
    let process = run.start().await;
    run.expect(0..10).await;
    assert_eq!(run.database.memory().dead().len(), 1, "the unreadable message is stored, and dead");
    process.stop().await;
}

async fn missing_topic(run: Run<'_, impl HostileBroker>) {
    let missing = format!("{}_missing", run.topic);
    let process = run.start_on(&[&missing, &run.topic], false).await;
    run.until("the health shows it", async || process.handle.health().unavailable_sources > 0).await;
    for round in 0..5 {
        run.send(numbered(round * 5..round * 5 + 5)).await;
        run.expect(0..round * 5 + 5).await;
    }
    run.broker.create(&missing).await;
    run.broker.send(&missing, &numbered(25..30)).await;
    run.expect(0..30).await;
    run.until("it is healthy again", async || process.handle.health().is_ready()).await;
    process.stop().await;
}

async fn no_database(run: Run<'_, impl HostileBroker>) {
    let first = run.start().await;
    run.send(numbered(0..5)).await;
    run.expect(0..5).await;
    let second = run.start().await;
    run.until("both have shards", async || second.handle.health().shards > 0).await;
    first.link.is_cut_off.store(true, Relaxed);
    run.send(numbered(5..400)).await;
    run.expect(0..400).await;

    first.link.is_cut_off.store(false, Relaxed);
    second.stop().await;
    run.send(numbered(400..410)).await;
    run.expect(0..410).await;
    first.stop().await;
}

async fn large_after_small(run: Run<'_, impl HostileBroker>) {
    run.send(numbered(0..1500)).await;
    for number in 1500..1540 {
        let mut large = numbered(number..number + 1);
        let padding = run.broker.large_payload() - large[0].payload.len();
        large[0].payload += &" ".repeat(padding);
        run.send(large).await;
    }
    let process = run.start().await;
    run.expect(0..1540).await;
    let largest = run.database.contents.lock().largest_batch;
    assert!(largest <= LARGEST_BATCH, "a batch had {largest} bytes");
    process.stop().await;
}
