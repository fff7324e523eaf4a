#[macro_use]
mod macros;

pub(crate) mod brokers;
mod command;
mod database;
mod endpoint;
mod kafka_proxy;
mod reconcile;
mod servers;
mod versions;
mod writers;

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

pub(crate) use command::{Output, Process, outbox};
pub(crate) use database::{Db, Kind, Pools, begin, commit};
pub(crate) use endpoint::{Endpoint, http_client, serve};
pub(crate) use kafka_proxy::KafkaProxy;
pub(crate) use reconcile::{accounts, assert_reconciled, assert_reconciled_with, reconcile};
pub(crate) use servers::{PrivateServer, address_of, closed_address, slow_link, variable, with_address};
use txoutbox::Event;
pub(crate) use txoutbox_testkit::{Proxy, eventually};
pub(crate) use writers::{Writers, by_key};

pub(crate) const SECOND: Duration = Duration::from_secs(1);

pub(crate) fn seconds(name: &str, default: u32) -> Duration {
    SECOND * std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// Waits for work whose pace depends on the machine, so only a standstill fails. `progress` says how far it
/// has come, or `None` when it is done.
pub(crate) async fn steadily(what: &str, mut progress: impl AsyncFnMut() -> Option<i64>) {
    let mut now = progress().await;
    while let Some(before) = now {
        tokio::time::sleep(SECOND / 4).await;
        eventually(&format!("{what}; it stands still at {before}"), async || {
            now = progress().await;
            now != Some(before)
        })
        .await;
    }
}

pub(crate) fn unique(prefix: &str) -> String {
    format!("{prefix}_{:012x}", fastrand::u64(..1 << 48))
}

/// While a test is failing: the folder in which its logs are kept.
pub(crate) fn evidence() -> Option<std::path::PathBuf> {
    let test = std::thread::panicking()
        .then(|| std::thread::current().name().unwrap_or("test").replace("::", "-"))?;
    let folder = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("failures").join(test);
    std::fs::create_dir_all(&folder).ok().map(|()| folder)
}

pub(crate) fn text(event: &Event) -> String {
    String::from_utf8(event.payload().unwrap().to_vec()).unwrap()
}

pub(crate) fn texts(events: &[Event]) -> Vec<String> {
    events.iter().map(text).collect()
}

/// For each key, the numbers in its payloads, in the order of their first arrival.
pub(crate) fn first_arrivals(events: &[Event]) -> BTreeMap<String, Vec<i64>> {
    let mut seen = HashSet::new();
    let mut by_key = BTreeMap::<_, Vec<_>>::new();
    for event in events.iter().filter(|event| seen.insert(event.id())) {
        by_key.entry(event.key().unwrap().to_owned()).or_default().push(text(event).trim().parse().unwrap());
    }
    by_key
}

pub(crate) fn distinct(events: &[Event]) -> usize {
    events.iter().map(Event::id).collect::<HashSet<_>>().len()
}

/// Checks that the events are those of [`Db::fill`], each key in order.
pub(crate) fn assert_complete_and_ordered(events: &[Event], count: i64, keys: i64) {
    let expected = (0..keys.min(count))
        .map(|key| (format!("k{key}"), Vec::from_iter((key..count).step_by(keys as usize))));
    assert!(
        first_arrivals(events) == expected.collect(),
        "{} events are incomplete or out of order",
        events.len()
    );
}

/// The language and the text of each fenced block of a page.
pub(crate) fn code_blocks(page: &str) -> impl Iterator<Item = (&str, &str)> {
    page.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap())
}
