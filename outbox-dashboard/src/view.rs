//! What the template shows. Masking happens here, so a masked text never reaches it.

use std::time::{Duration, SystemTime};

use askama::Template;
use serde::Deserialize;
use txoutbox_core::admin::{Entry, Filter, State, Status};
use txoutbox_core::{Event, Result, printable};

use crate::history::Chart;
use crate::{Dashboard, Sensitive};

const ROWS: usize = 25;
const TOPICS: usize = 50;
const SHOWN_PAYLOAD_BYTES: usize = 64 << 10;
/// As the first alert rule has it.
const LATE_SECONDS: f64 = 60.0;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Search {
    /// An event id or a key.
    pub find: String,
    pub notice: String,
    pub live: bool,
}

#[derive(Template)]
#[template(path = "page.html")]
pub(crate) struct Page<'a> {
    name: &'a str,
    search: &'a Search,
    has_token: bool,
    unlocked: bool,
    status: Status,
    more_topics: usize,
    backlog_chart: Chart,
    age_chart: Chart,
    rows: Vec<Entry>,
    detail: Option<Detail>,
}

struct Detail {
    event_id: String,
    revealed: bool,
    headers: Vec<(String, String)>,
    payload: String,
}

impl<'a> Page<'a> {
    pub(crate) async fn load(
        dashboard: &'a Dashboard,
        search: &'a Search,
        unlocked: bool,
        reveal: bool,
    ) -> Result<Self> {
        let (admin, find) = (&dashboard.admin, search.find.trim());
        let mut status = admin.status().await?;
        status.topics.sort_by_key(|topic| std::cmp::Reverse((topic.backlog.dead, topic.backlog.pending)));
        let more_topics = status.topics.len().saturating_sub(TOPICS);
        status.topics.truncate(TOPICS);

        let (mut rows, mut detail) = (Vec::new(), None);
        if find.is_empty() {
            // Apart, so that many failing rows cannot hide a dead one.
            for state in [State::Dead, State::Failing] {
                rows.extend(admin.list(&Filter::default().states(&[state]), None, ROWS).await?);
            }
        } else {
            rows = admin.list(&Filter::events_named([find]), None, 1).await?;
            detail = admin.event_named(find).await.ok().flatten().map(|event| Detail::new(&event, reveal));
        }
        // A search by key may read the whole table, and would tell a stranger which keys exist.
        if rows.is_empty() && !find.is_empty() && unlocked {
            rows = admin.list(&Filter::default().key(find), None, ROWS).await?;
        }
        if let Some(mask) = dashboard.mask.as_ref().filter(|_| !reveal) {
            for row in &mut rows {
                let keys = [&mut row.key, &mut row.order_key].map(|key| (Sensitive::Key, key));
                for (kind, text) in keys.into_iter().chain([(Sensitive::Error, &mut row.last_error)]) {
                    *text = text.as_deref().map(|text| mask(kind, text));
                }
            }
        }
        Ok(Self {
            name: &dashboard.name,
            search,
            has_token: dashboard.token.is_some(),
            unlocked,
            backlog_chart: dashboard.history.chart(status.backlog, |backlog| backlog.pending as f64),
            age_chart: dashboard.history.chart(status.backlog, |backlog| backlog.oldest_pending_seconds),
            status,
            more_topics,
            rows,
            detail,
        })
    }

    /// The worst thing that is true, as a CSS class and a sentence.
    fn verdict(&self) -> (&'static str, String) {
        let backlog = &self.status.backlog;
        if self.status.slot.as_ref().is_some_and(|slot| slot.lost) {
            ("bad", "The replication slot is lost.".to_owned())
        } else if let Some(problem) = self.status.problems.first() {
            ("bad", format!("Problem: {}.", printable(problem)))
        } else if self.status.relays.is_empty() {
            ("bad", "No relay is running.".to_owned())
        } else if self.status.slot.as_ref().is_some_and(|slot| !slot.active) {
            ("bad", "Nothing reads the replication slot.".to_owned())
        } else if backlog.dead > 0 {
            (
                "bad",
                format!("{} dead, and {} held behind a failure.", count(&backlog.dead), count(&backlog.held)),
            )
        } else if backlog.oldest_pending_seconds > LATE_SECONDS {
            ("warn", format!("A message has waited {}.", seconds(&backlog.oldest_pending_seconds)))
        } else if self.search.find.is_empty() && !self.rows.is_empty() {
            ("warn", "Some messages are failing, and are being retried.".to_owned())
        } else {
            ("good", "Messages are flowing.".to_owned())
        }
    }

    fn notice(&self) -> Option<&'static str> {
        Some(match self.search.notice.as_str() {
            "retried" => "The message will be sent again now.",
            "discarded" => "The message is deleted, and its key released.",
            "replayed" => "The message will be sent again under its event id.",
            "unchanged" => "Nothing was done: the message had already moved on.",
            "wrong-token" => "That is not the token.",
            _ => return None,
        })
    }
}

impl Detail {
    fn new(event: &Event, revealed: bool) -> Self {
        let shown = |value: &str| if revealed { printable(value) } else { "••••••".to_owned() };
        let payload = match event.payload() {
            None => "None: this is a tombstone.".to_owned(),
            Some(payload) if !revealed => format!("{} bytes, masked.", count(&(payload.len() as u64))),
            Some(payload) => {
                let start = &payload[..payload.len().min(SHOWN_PAYLOAD_BYTES)];
                let text = match str::from_utf8(payload) {
                    Ok(_) => String::from_utf8_lossy(start).into_owned(),
                    Err(_) => start.escape_ascii().to_string(),
                };
                if start.len() < payload.len() { text + "\n… see `outbox show` for the rest" } else { text }
            }
        };
        let headers = event.headers().iter().map(|(name, value)| (printable(name), shown(value))).collect();
        Self { event_id: event.id().to_owned(), revealed, headers, payload }
    }
}

fn count(number: &u64) -> String {
    let digits = number.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// In its two largest units.
fn seconds(seconds: &f64) -> String {
    let text = humantime::format_duration(Duration::from_secs(*seconds as u64)).to_string();
    text.split(' ').take(2).collect::<Vec<_>>().join(" ")
}

fn ago(time: &SystemTime) -> String {
    seconds(&time.elapsed().unwrap_or_default().as_secs_f64())
}

fn mebibytes(bytes: &u64) -> String {
    format!("{:.1} MiB", *bytes as f64 / f64::from(1 << 20))
}
