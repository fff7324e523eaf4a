//! The operator's reads.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::{Duration, SystemTime};

use txoutbox_core::admin::{Backlog, Entry, Failure, Filter, State};
use txoutbox_core::reconcile::WrittenEvent;
use txoutbox_core::store::{Key, RowRef};
use txoutbox_core::{Event, Result, Uuid};

use super::id_set::IdSet;
use super::rows::{self, EventIds, LARGEST_CONTENTS, id_and_stamp, parse_headers};
use super::spelling;
use super::time::epoch_micros;
use crate::database::Database;
use crate::holes;
use crate::owner::Owner;
use crate::record::Record;
use crate::statement::{Hole, Value};

/// The rows that match a filter, as far as one index finds them in id order.
pub(crate) struct Scan<'a> {
    pub filter: &'a Filter,
    /// These take the place of the filter's states. Here a row has one state, so pending does not include failing,
    /// held or early.
    pub states: Vec<State>,
    /// Only unpublished rows with this in their `state` column.
    pub stored_state: Option<i64>,
    pub ids: RangeInclusive<i64>,
    /// The filter's event ids in every way that they may be stored.
    spellings: Option<Vec<Vec<u8>>>,
}

impl<'a> Scan<'a> {
    pub(crate) fn new(filter: &'a Filter, states: Vec<State>, stored_state: Option<i64>) -> Self {
        let spellings = filter
            .event_ids
            .as_ref()
            .map(|names| names.iter().flat_map(|name| spelling::stored(name)).collect());
        Self { filter, states, stored_state, ids: i64::MIN + 1..=i64::MAX, spellings }
    }

    /// With `expiring`, only rows that may have an expiry are listed, with their headers.
    fn holes(&self, limit: Option<usize>, newest_first: bool, expiring: bool) -> [Hole<'_>; 19] {
        let Filter { event_ids, topic, event_type, correlation_id, key, since, until, error, .. } =
            self.filter;
        let every_state = self.states.len() == State::ALL.len();
        holes![
            states = (!every_state).then(|| Value::each(&self.states, |state| state.as_str())),
            stored_state = self.stored_state,
            published = self.states.contains(&State::Published),
            event_ids = event_ids
                .as_ref()
                .map(|ids| Value::each(ids.iter().flat_map(|id| id.parse()), |id: Uuid| id.to_string())),
            event_names = event_ids.clone(),
            spellings = self.spellings.as_ref().map(|all| Value::each(all, Vec::as_slice)),
            error = error.as_deref(),
            topic = topic.as_deref(),
            event_type = event_type.as_deref(),
            correlation = correlation_id.as_deref(),
            // A received row has its headers as we wrote them.
            correlation_header = correlation_id.as_ref().map(|id| format!(
                "\"{}\":{}",
                Event::CORRELATION_HEADER,
                serde_json::json!(id)
            )),
            key = key.as_deref(),
            since = since.map(epoch_micros),
            until = until.map(epoch_micros),
            first_id = *self.ids.start(),
            last_id = *self.ids.end(),
            limit,
            newest_first,
            expiring,
        ]
    }
}

pub(crate) struct Listed {
    pub reference: RowRef,
    pub order_key: Option<Key>,
    pub entry: Entry,
}

fn listed(record: &mut Record, owner: &Owner) -> Result<Listed> {
    let reference = rows::reference(record)?;
    let event_id = match owner {
        Owner::Outbox => spelling::shown(&record.get::<Vec<u8>>("event_id")?),
        Owner::Consumer(_) => record.get("event_id")?,
    };
    let id = id_and_stamp(reference.id).0;
    let state = record.get::<String>("standing")?.parse()?;
    let mut entry = Entry::new(id, event_id, state, record.get("topic")?, record.get("created_at")?);
    entry.key = record.get("message_key")?;
    entry.order_key = record.get("order_key")?;
    entry.event_type = record.get("event_type")?;
    entry.payload_bytes = record.get("payload_bytes")?;
    entry.attempts = record.get("attempts")?;
    entry.last_error = record.get("last_error")?;
    entry.due_at = record.get("due_at")?;
    entry.published_at = record.get("published_at")?;
    entry.held = record.get("held")?;
    Ok(Listed { reference, order_key: record.get("ordered_by")?, entry })
}

impl<D: 'static> Database<D> {
    /// The unpublished rows of each topic.
    pub(crate) async fn backlog(&self) -> Result<Vec<(String, Backlog)>> {
        self.select("backlog", &[], |record| {
            let topic = record.get("topic")?;
            let mut backlog = Backlog::default();
            backlog.pending = record.get("pending")?;
            backlog.held = record.get("held")?;
            backlog.early = if self.owner == Owner::Outbox { 0 } else { record.get("early")? };
            backlog.scheduled = record.get("scheduled")?;
            backlog.dead = record.get("dead")?;
            backlog.oldest_pending_seconds = record.get::<Duration>("oldest")?.as_secs_f64();
            Ok((topic, backlog))
        })
        .await
    }

    /// How many rows are skipped, and how many of each of the `limit` commonest types.
    pub(crate) async fn skipped(&self, limit: usize) -> Result<(u64, BTreeMap<String, u64>)> {
        let decode = |record: &mut Record| {
            Ok((record.get::<Option<String>>("event_type")?.unwrap_or_default(), record.get::<u64>("total")?))
        };
        let groups = self.select("skipped_types", &holes![limit], decode).await?;
        let all = match groups.len() < limit {
            true => groups.iter().map(|(_, total)| total).sum(),
            false => self.value("count_skipped", &[]).await?,
        };
        let mut by_type = BTreeMap::new();
        groups.into_iter().for_each(|(name, total)| *by_type.entry(name).or_default() += total);
        Ok((all, by_type))
    }

    pub(crate) async fn failures(&self, limit: usize) -> Result<Vec<Failure>> {
        self.select("failures", &holes![limit], |record| {
            let state = if record.get("is_dead")? { State::Dead } else { State::Failing };
            Ok(Failure::new(
                state,
                record.get("topic")?,
                record.get("error")?,
                record.get("total")?,
                record.get("attempts")?,
            ))
        })
        .await
    }

    pub(crate) async fn list(
        &self,
        scan: &Scan<'_>,
        limit: usize,
        newest_first: bool,
    ) -> Result<Vec<Listed>> {
        self.select("list", &scan.holes(Some(limit), newest_first, false), |record| {
            listed(record, &self.owner)
        })
        .await
    }

    pub(crate) async fn count(&self, scan: &Scan<'_>) -> Result<u64> {
        self.value("count", &holes![list = self.sql("list", &scan.holes(None, false, false))?]).await
    }

    /// The rows that any of the scans finds, in one snapshot.
    pub(crate) async fn matching(&self, scans: &[Scan<'_>]) -> Result<IdSet> {
        if scans.is_empty() {
            return Ok(IdSet::default());
        }
        let lists = scans.iter().map(|scan| self.sql("list", &scan.holes(None, false, false)));
        let holes = holes![list = lists.collect::<Result<Vec<_>>>()?];
        let decode = |record: &mut Record| Ok((record.get("first_id")?, record.get("bits")?));
        self.select("matching", &holes, decode).await.map(IdSet::from_words)
    }

    /// The id and the expiry of the scan's first rows that may have one.
    pub(crate) async fn expiries(
        &self,
        scan: &Scan<'_>,
        limit: usize,
    ) -> Result<Vec<(i64, Option<SystemTime>)>> {
        self.select("list", &scan.holes(Some(limit), false, true), |record| {
            let id = record.get("id")?;
            // The relay makes a row dead if either cannot be read, and says why.
            let headers = parse_headers(&record.get::<Vec<u8>>("headers")?).unwrap_or_default();
            Ok((id, Event::new("", "").with_headers(headers).expires_at().unwrap_or_default()))
        })
        .await
    }

    /// The event, or why it cannot be read.
    pub(crate) async fn event(&self, event_id: &str) -> Result<Option<Result<Event, String>>> {
        let ids = match self.owner {
            Owner::Outbox => EventIds::AnySpelling,
            Owner::Consumer(_) => EventIds::Received,
        };
        let decode = |record: &mut Record| {
            Ok(rows::event(record, LARGEST_CONTENTS, ids)?.event.map_err(|unreadable| unreadable.fault))
        };
        let uuid = event_id.parse::<Uuid>().ok().map(|id| id.to_string());
        let spellings = spelling::stored(event_id);
        let holes = holes![
            event_id,
            uuid,
            spellings = Value::each(&spellings, Vec::as_slice),
            share = LARGEST_CONTENTS
        ];
        Ok(self.select("event", &holes, decode).await?.pop())
    }

    /// The lowest id of the rows that are unpublished, or were published at or after `since`.
    pub(crate) async fn first_written(&self, since: SystemTime) -> Result<Option<i64>> {
        self.value("first_written", &holes![since = epoch_micros(since)]).await
    }

    /// The first of those rows from `first_id` on, each with its id.
    pub(crate) async fn written(
        &self,
        first_id: i64,
        since: Option<SystemTime>,
        limit: usize,
    ) -> Result<Vec<(i64, WrittenEvent)>> {
        let decode = |record: &mut Record| {
            let id = record.get("id")?;
            let event_id = spelling::shown(&record.get::<Vec<u8>>("event_id")?);
            let topic = record.get("topic")?;
            Ok((id, WrittenEvent::new(event_id, topic, record.get("due_at")?, record.get("published_at")?)))
        };
        self.select("written", &holes![first_id, since = since.map(epoch_micros), limit], decode).await
    }

    /// The database's clock. Times here are in microseconds since 1970.
    pub(crate) async fn now(&self) -> Result<i64> {
        self.value("now", &[]).await
    }

    /// The id and time of the first rows that were published in this range.
    pub(crate) async fn expired(
        &self,
        from: Option<i64>,
        cutoff: i64,
        limit: usize,
    ) -> Result<Vec<(i64, i64)>> {
        let decode = |record: &mut Record| Ok((record.get("id")?, record.get("published_at")?));
        self.select("expired", &holes![from, cutoff, limit], decode).await
    }

    /// The time of the marker that has `skip` older ones since `from`. Those of received rows are left out.
    pub(crate) async fn marker_time(&self, from: Option<i64>, skip: usize) -> Result<Option<i64>> {
        Ok(self.column("marker_time", &holes![from, skip]).await?.pop())
    }
}
