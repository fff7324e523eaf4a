//! What happened to a key.

use std::collections::BTreeSet;

use askama::Template;
use axum::response::Response;
use txoutbox_core::admin::{Filter, State};
use txoutbox_core::printable;

use super::frame::{Frame, respond};
use super::receipts::{add_receipts, blocker};
use super::rows::{Row, Rows};
use crate::masking::Sensitive;
use crate::params::Params;
use crate::queries::PageError;
use crate::text;
use crate::visit::Visit;
use crate::watch::Member;

const ROWS: usize = 50;
const MOST_ORDER_KEYS: usize = 5;

#[derive(Template)]
#[template(path = "key.html")]
struct KeyPage<'a> {
    frame: Frame<'a>,
    key: String,
    blockers: Vec<Row>,
    paused_topics: Vec<String>,
    /// The oldest first.
    rows: Result<Rows, PageError>,
    errors: Vec<PageError>,
    as_a_filter: Params,
}

pub(crate) async fn key(visit: &Visit, member: &Member, key: String) -> Result<Response, PageError> {
    visit.require_a_user("a search by key")?;
    // No index has the keys of all rows, but one has those that are held. So the blocker shows at once.
    let listing = visit.list(member, Filter::default().key(&key), visit.before()?, ROWS + 1);
    let (found, own_blocker) = tokio::join!(listing, blocker(visit, member, key.clone()));
    let entries = || found.iter().flatten();
    let waiting = || entries().filter(|entry| !matches!(entry.state, State::Published | State::Scheduled));
    let order_keys =
        BTreeSet::from_iter(waiting().filter_map(|entry| entry.order_key.as_ref().or(entry.key.as_ref())));
    let mut asked = vec![own_blocker];
    for order_key in order_keys.into_iter().filter(|&other| *other != key).take(MOST_ORDER_KEYS) {
        asked.push(blocker(visit, member, order_key.clone()).await);
    }
    let mut errors = Vec::from_iter(asked.iter().filter_map(|asked| asked.as_ref().err().cloned()).take(1));
    let blockers =
        asked.into_iter().flatten().flatten().map(|entry| Row::new(visit, member, entry)).collect();

    let frame = Frame::new(visit, "");
    let topics = frame.reading.iter().flat_map(|reading| &reading.status.topics);
    let paused = topics.filter(|topic| topic.paused && waiting().any(|entry| entry.topic == topic.topic));
    let paused_topics = paused.map(|topic| printable(&topic.topic)).collect();
    let mut rows = found.map(|found| Rows::new(visit, member, found, ROWS));
    if let Ok(Rows { rows, .. }) = &mut rows {
        rows.reverse();
        errors.extend(add_receipts(visit, member, rows).await);
    }
    let list = frame.here.without("before").with("view", "messages").with("state", "all");
    let as_a_filter =
        if visit.params.get("find").is_some() { list.without("find").with("key", &key) } else { list };
    let key = visit.masking(member).show(Sensitive::Key, &key);
    Ok(respond(&KeyPage { frame, key, blockers, paused_topics, rows, errors, as_a_filter }))
}
