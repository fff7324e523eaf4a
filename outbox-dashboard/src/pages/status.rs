//! One outbox or consumer at a glance.

use std::cmp::Reverse;
use std::time::Duration;

use askama::Template;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use tokio::time::timeout;
use txoutbox_core::admin::{Failure, Filter, State, TopicStatus};
use txoutbox_core::printable;

use super::frame::{Frame, respond};
use super::rows::Rows;
use crate::masking::Sensitive;
use crate::params::Params;
use crate::queries::PageError;
use crate::text;
use crate::visit::Visit;
use crate::watch::{Chart, FAILURE_GROUPS, Member};

const ROWS_OF_A_STATE: usize = 10;
const TOPICS: usize = 50;
/// A browser waits no longer for the rows, because this is the page that must say that the database hangs.
const ROWS_TIMEOUT: Duration = Duration::from_secs(10);

struct Group {
    state: State,
    topic: String,
    error: String,
    rows: u64,
    link: Params,
}

#[derive(Template)]
#[template(path = "status.html")]
struct Status<'a> {
    frame: Frame<'a>,
    backlog_chart: Chart,
    age_chart: Chart,
    groups: Vec<Group>,
    rows: Result<Rows, PageError>,
    topics: Vec<TopicStatus>,
    more_topics: usize,
}

fn switch(topic: &TopicStatus) -> &'static str {
    if topic.paused { "resume" } else { "pause" }
}

/// The states are asked for apart, so that many failing rows cannot hide a dead one.
async fn failed_rows(visit: &Visit, member: &Member) -> Result<Rows, PageError> {
    let list = |state| visit.list(member, Filter::default().states(&[state]), None, ROWS_OF_A_STATE);
    let (dead, failing) = tokio::join!(list(State::Dead), list(State::Failing));
    let mut found = dead?;
    let mut failing = failing?;
    // A row may have died between the two queries.
    failing.retain(|row| found.iter().all(|dead| dead.id != row.id));
    found.extend(failing);
    Ok(Rows::new(visit, member, found, 2 * ROWS_OF_A_STATE))
}

pub(crate) async fn status(visit: &Visit, member: &Member) -> Response {
    let rows = if visit.is_browser {
        timeout(ROWS_TIMEOUT, failed_rows(visit, member)).await.unwrap_or(Err(PageError::Pending))
    } else {
        failed_rows(visit, member).await
    };
    let frame = Frame::new(visit, "status");
    let mut topics = frame.reading.as_ref().map(|reading| reading.status.topics.clone()).unwrap_or_default();
    let more_topics = topics.len().saturating_sub(TOPICS);
    topics.sort_by_key(|topic| Reverse((topic.paused, topic.backlog.dead, topic.backlog.pending)));
    topics.truncate(TOPICS);
    topics.sort_by(|a, b| a.topic.cmp(&b.topic));

    let list = frame.home.with("view", "messages");
    let group = |failure: &Failure| Group {
        state: failure.state,
        topic: printable(&failure.topic),
        error: visit.masking(member).show(Sensitive::Error, &failure.error),
        rows: failure.rows,
        link: list
            .with("state", failure.state)
            .with("topic", &failure.topic)
            .with("error", text::digest(&failure.error)),
    };
    // A group's link has the digest of its error, against which a visitor could check guesses.
    let grouped = frame.reading.iter().filter(|_| visit.user.is_some());
    let groups = grouped.flat_map(|reading| &reading.failures).map(group).collect();
    let history = member.watched.history.lock();
    let backlog_chart = history.chart(|backlog| backlog.pending as f64);
    let age_chart = history.chart(|backlog| backlog.oldest_pending_seconds);
    drop(history);
    let has_failed = frame.is_unreadable || !visit.is_browser && (rows.is_err() || frame.reading.is_none());
    let code = if has_failed { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK };
    (code, respond(&Status { frame, backlog_chart, age_chart, groups, rows, topics, more_topics }))
        .into_response()
}
