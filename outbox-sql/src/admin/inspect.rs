//! Status, lists and single events.

use std::collections::BTreeMap;
use std::time::SystemTime;

use txoutbox_core::admin::{Entry, Filter, RelayStatus, State, Status, TopicStatus};
use txoutbox_core::store::Leases;
use txoutbox_core::{Error, ErrorKind, Event, Result, Uuid};

use super::filter::{Selected, in_state, is_future, select};
use crate::dialect::{Database, Dialect, any_held, due_since, duration, held_rows, order_key};
use crate::drivers::Record;
use crate::store::load;

/// The first of these that a row is in names its state.
const STATES: [State; 5] = [State::Published, State::Dead, State::Scheduled, State::Failing, State::Held];

/// For each topic and kind of row (0 dead, 1 scheduled, else pending): how many, how many are held, and
/// the age of the oldest. Rows are grouped by key first, so that each key's head is looked up once.
fn backlog_sql<D: Dialect>(database: &Database<D>) -> String {
    let by_key = format!(
        "SELECT {topic} AS topic, CASE WHEN o.state = 2 THEN 0 WHEN {future} THEN 1 ELSE 2 + o.state END AS kind,
                CASE WHEN {any_held} THEN {key} END AS name, count(*) AS total, min(o.id) AS first_id, min({since}) AS since
         FROM {table} o {index} WHERE o.published_at IS NULL GROUP BY 1, 2, 3",
        topic = D::as_key("o.topic"),
        future = is_future::<D>(),
        any_held = any_held::<D>(&database.table),
        key = order_key::<D>(),
        since = due_since::<D>(),
        table = database.name(""),
        index = D::use_index(&database.table, "_unpublished"),
    );
    let behind =
        "CASE WHEN h.last_error IS NULL THEN 0 WHEN h.id = g.first_id THEN g.total - 1 ELSE g.total END";
    format!(
        "SELECT topic, kind, CAST(sum(total) AS {integer}), CAST(sum(({held})) AS {integer}), {now} - {oldest}
         FROM ({by_key}) g GROUP BY topic, kind",
        integer = D::INTEGER,
        held = held_rows::<D>(&database.table, behind, "g.name", 1),
        now = D::to_epoch(D::NOW),
        oldest = D::to_epoch("min(since)"),
    )
}

pub(super) async fn status<D: Dialect>(database: &Database<D>, leases: Leases) -> Result<Status> {
    let (mut status, mut topics) = (Status::default(), BTreeMap::<String, TopicStatus>::new());
    for mut record in database.pool.query(&backlog_sql(database)).await? {
        let topic = topics.entry(record.text()).or_default();
        let (kind, count, held) = (record.int(), record.count::<u64>(), record.count::<u64>());
        let age = duration(record.int()).as_secs_f64();
        for backlog in [&mut topic.backlog, &mut status.backlog] {
            match kind {
                0 => backlog.dead += count,
                1 => backlog.scheduled += count,
                _ => {
                    backlog.pending += count;
                    backlog.held += held;
                    backlog.oldest_pending_seconds = backlog.oldest_pending_seconds.max(age);
                }
            }
        }
    }
    for topic in leases.paused_topics {
        topics.entry(topic).or_default().paused = true;
    }
    for (name, mut topic) in topics {
        topic.topic = name;
        status.topics.push(topic);
    }
    for lease in leases.live {
        let mut relay = RelayStatus::default();
        (relay.id, relay.shards) = (lease.relay, lease.shards.len());
        status.relays.push(relay);
    }
    status.relays.sort_by(|a, b| a.id.cmp(&b.id));
    status.slot = D::slot(database).await?;
    Ok(status)
}

pub(super) async fn list<D: Dialect>(
    database: &Database<D>,
    filter: &Filter,
    before: Option<i64>,
    limit: usize,
) -> Result<Vec<Entry>> {
    let Selected { source, condition, .. } = select(database, filter, &[]);
    let states =
        STATES.iter().enumerate().map(|(n, &state)| format!("WHEN {} THEN {n} ", in_state(database, state)));
    let [topic, key, order_key, event_type] =
        ["o.topic", "o.message_key", "o.order_key", "o.event_type"].map(D::as_key);
    let due = format!("coalesce(o.due_at, CASE WHEN {} THEN {} END)", is_future::<D>(), D::deliver_at());
    let [created, due, published] = ["o.created_at", &due, "o.published_at"].map(D::to_epoch);
    let sql = format!(
        "SELECT o.id, o.event_id, CASE {states} ELSE -1 END, {topic}, {created}, {key}, {order_key}, {event_type},
                {payload_bytes}, o.attempts, o.last_error, {due}, {published},
                CASE WHEN o.last_error IS NOT NULL AND o.held_key IS NOT NULL
                     THEN (SELECT count(*) FROM {table} h {index} WHERE h.held_key = o.held_key AND h.id > o.id) END
         FROM {source} WHERE {condition} AND o.id < {before} ORDER BY o.id DESC LIMIT {limit}",
        states = states.collect::<String>(),
        payload_bytes = D::PAYLOAD_BYTES,
        table = database.name(""),
        index = D::use_index(&database.table, "_held"),
        before = before.unwrap_or(i64::MAX),
        limit = limit.min(i64::MAX as usize),
    );
    database.select(&sql, entry).await
}

fn entry(mut record: Record) -> Entry {
    let time = |micros| SystemTime::UNIX_EPOCH + duration(micros);
    let (id, event_id) = (record.int(), record.text());
    let state =
        usize::try_from(record.int()).ok().and_then(|n| STATES.get(n).copied()).unwrap_or(State::Pending);
    let mut entry = Entry::new(id, event_id, state, record.text(), time(record.int()));
    entry.key = record.optional_text();
    entry.order_key = record.optional_text();
    entry.event_type = record.optional_text();
    entry.payload_bytes = record.optional_int().map(i64::unsigned_abs);
    entry.attempts = record.count();
    entry.last_error = record.optional_text();
    entry.due_at = record.optional_int().map(time);
    entry.published_at = record.optional_int().map(time);
    entry.held = record.count();
    entry
}

pub(super) async fn event<D: Dialect>(database: &Database<D>, event_id: Uuid) -> Result<Option<Event>> {
    let Selected { source, condition, .. } = select(database, &Filter::event(event_id), &[]);
    let sql = format!("SELECT {} FROM {source} WHERE {condition} LIMIT 1", load::event_columns::<D>("1 = 1"));
    let event = database.select(&sql, |mut record| load::event(&mut record)).await?.pop();
    event.transpose().map_err(|reason| Error::new(ErrorKind::InvalidInput, reason))
}
