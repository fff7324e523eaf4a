//! A consumer's positions and gaps, and the claims of its ids.

use std::collections::{BTreeMap, HashMap};

use txoutbox_core::Result;
use txoutbox_core::admin::Gap;
use txoutbox_core::consumer::{Fingerprint, History};

use crate::database::Database;
use crate::holes;
use crate::record::Record;
use crate::statement::Value;

impl<D: 'static> Database<D> {
    pub(crate) async fn positions(&self) -> Result<BTreeMap<String, String>> {
        let decode = |record: &mut Record| Ok((record.get("stream")?, record.get("position")?));
        Ok(self.select("positions", &[], decode).await?.into_iter().collect())
    }

    pub(crate) async fn was_read_without_position(&self, stream: &str) -> Result<bool> {
        Ok(!self.select("stream_without_position", &holes![stream], |_| Ok(())).await?.is_empty())
    }

    pub(crate) async fn history(&self) -> Result<History> {
        let decode = |record: &mut Record| {
            let mut history = History::default();
            history.markers_expired_before = record.get("expired_before")?;
            let mut has = |column| record.get::<Option<i64>>(column).map(|found| found.is_some());
            history.has_had_events =
                history.markers_expired_before.is_some() || has("marker")? || has("received")?;
            Ok(history)
        };
        Ok(self.select("history", &[], decode).await?.pop().unwrap_or_default())
    }

    pub(crate) async fn record_gap(&self, gap: &Gap) -> Result<()> {
        let holes = holes![
            id = &*gap.id,
            stream = &*gap.stream,
            event_id = gap.event_id.as_deref(),
            detail = &*gap.detail
        ];
        self.execute("record_gap", &holes).await
    }

    /// The oldest of the open gaps.
    pub(crate) async fn gaps(&self, limit: usize) -> Result<Vec<Gap>> {
        let decode = |record: &mut Record| {
            let mut gap = Gap::new(
                record.get("id")?,
                record.get("stream")?,
                record.get("detail")?,
                record.get("found_at")?,
            );
            gap.event_id = record.get("event_id")?;
            Ok(gap)
        };
        self.select("gaps", &holes![limit], decode).await
    }

    pub(crate) async fn claim_ids(&self, claims: &[(&str, Fingerprint)]) -> Result<()> {
        let holes = holes![
            event_id = Value::each(claims, |&(id, _)| id),
            topic = Value::each(claims, |(_, fingerprint)| fingerprint.topic),
            contents = Value::each(claims, |(_, fingerprint)| fingerprint.contents),
        ];
        if claims.is_empty() { Ok(()) } else { self.execute("claim_ids", &holes).await }
    }

    pub(crate) async fn claims(&self, event_ids: &[&str]) -> Result<HashMap<String, Fingerprint>> {
        if event_ids.is_empty() {
            return Ok(HashMap::new());
        }
        let holes = holes![event_id = Value::each(event_ids, |&id| id), count = event_ids.len()];
        let decode = |record: &mut Record| {
            let fingerprint = Fingerprint { topic: record.get("topic")?, contents: record.get("contents")? };
            Ok((record.get("event_id")?, fingerprint))
        };
        Ok(self.select("claims", &holes, decode).await?.into_iter().collect())
    }
}
