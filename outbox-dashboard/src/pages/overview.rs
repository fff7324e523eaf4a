//! Every outbox and consumer, the worst first.

use std::cmp::Reverse;
use std::sync::Arc;

use askama::Template;
use axum::response::Response;
use txoutbox_core::printable;

use super::frame::{Frame, respond};
use crate::params::Params;
use crate::text;
use crate::trouble::{self, Level, Trouble};
use crate::visit::Visit;
use crate::watch::Reading;

const LINES: usize = 50;

struct Line {
    name: String,
    link: String,
    home: Params,
    verdict: Trouble,
    troubles: Vec<Trouble>,
    reading: Option<Arc<Reading>>,
}

#[derive(Template)]
#[template(path = "overview.html")]
struct Overview<'a> {
    frame: Frame<'a>,
    lines: Vec<Line>,
    /// How many lines earlier pages have, and the link to the next.
    skipped: usize,
    more: Option<Params>,
}

fn summary(lines: &[Line]) -> Trouble {
    let at =
        |levels: &[Level]| lines.iter().filter(|line| levels.contains(&line.verdict.level)).count() as u64;
    let all = text::count(lines.len() as u64);
    let troubled = at(&[Level::Bad, Level::Warn]);
    let unread = at(&[Level::Unknown]);
    let (level, title) = match lines.first().map(|worst| worst.verdict.level) {
        None => (Level::Warn, "No outbox is found.".to_owned()),
        Some(level) if troubled > 0 => (level, format!("Trouble in {} of {all}.", text::count(troubled))),
        Some(_) if unread > 0 => (
            Level::Unknown,
            format!("No trouble so far, in {} of {all}.", text::count(lines.len() as u64 - unread)),
        ),
        Some(_) => (
            if at(&[Level::Good]) > 0 { Level::Good } else { Level::Idle },
            format!("No trouble in any of {all}."),
        ),
    };
    let cause = if unread > 0 { format!("{} still to be read.", text::count(unread)) } else { String::new() };
    Trouble { level, title, cause, remedy: String::new(), rows: None }
}

pub(crate) fn overview(visit: &Visit) -> Response {
    let mut lines = Vec::from_iter(visit.members.iter().map(|member| {
        let state = member.watched.state.borrow().clone();
        let (verdict, troubles) = trouble::diagnose(visit.masking(member), member, &state);
        let reading = state.reading.filter(|_| state.error.is_none());
        let home = visit.home(member);
        let own_link = member.listing.link.clone().filter(|_| member.is_listed());
        Line {
            name: printable(&member.name),
            link: own_link.unwrap_or(home.to_string()),
            home,
            verdict,
            troubles,
            reading,
        }
    }));
    // Healthy ones keep their places, so that a refresh does not shuffle them.
    lines.sort_by_key(|line| {
        let level = line.verdict.level.max(Level::Idle);
        let backlog =
            line.reading.as_ref().filter(|_| level >= Level::Warn).map(|reading| reading.status.backlog);
        Reverse((level, backlog.map_or(u64::MAX, |backlog| backlog.pending + backlog.dead).checked_ilog10()))
    });
    let mut frame = Frame::new(visit, "overview");
    frame.verdict = Some(summary(&lines));
    let wanted = visit.params.text("name").trim().to_lowercase();
    lines.retain(|line| line.name.to_lowercase().contains(&wanted));
    let skipped = visit.params.text("skip").parse().unwrap_or(0).min(lines.len());
    let more = (lines.len() > skipped + LINES).then(|| frame.here.with("skip", skipped + LINES));
    respond(&Overview { frame, lines: lines.into_iter().skip(skipped).take(LINES).collect(), skipped, more })
}
