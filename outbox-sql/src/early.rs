//! A consumer's rows that wait for a predecessor.

use async_trait::async_trait;
use txoutbox_core::Result;
use txoutbox_core::consumer::{EarlyEvent, EarlyEvents, Presence, Sighting};

use crate::dialect::Dialect;
use crate::holes;
use crate::record::Record;
use crate::statement::Value;
use crate::store::SqlStore;

/// NULL stands for an empty list, which not every database can write.
fn list<'a>(texts: &[&'a str]) -> Option<Value<'a>> {
    (!texts.is_empty()).then(|| Value::each(texts, |&text| text))
}

#[async_trait]
impl<D: Dialect> EarlyEvents for SqlStore<D> {
    async fn look(&self, event_ids: &[&str], keys: &[&str]) -> Result<Sighting> {
        let mut sighting = Sighting::default();
        let note = |record: &mut Record| {
            let presence = match &record.get::<Option<Vec<u8>>>("finding")?.unwrap_or_default()[..] {
                b"admitted" => Presence::Admitted,
                b"early" => Presence::Early,
                b"missing" => Presence::Missing,
                b"key" => {
                    let key: String = record.get("name")?;
                    sighting
                        .last_ranks
                        .extend(record.get::<Option<i64>>("last_rank")?.map(|rank| (key, rank)));
                    return Ok(());
                }
                finding => {
                    sighting.has_gaps |= finding == b"gaps";
                    return Ok(());
                }
            };
            let known = sighting.events.entry(record.get("name")?).or_insert(presence);
            *known = presence.max(*known);
            Ok(())
        };
        self.checked()
            .await?
            .select("look", &holes![event_id = list(event_ids), key = list(keys)], note)
            .await?;
        Ok(sighting)
    }

    async fn keys(&self, after: Option<&str>, limit: usize) -> Result<Vec<String>> {
        self.checked().await?.column("early_keys", &holes![after, limit]).await
    }

    async fn first(&self, keys: &[&str], limit: usize) -> Result<Vec<EarlyEvent>> {
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let decode = |record: &mut Record| {
            Ok(EarlyEvent {
                event_id: record.get("event_id")?,
                key: record.get("early_key")?,
                rank: record.get("early_rank")?,
                link: record.get("link")?,
                arrival: record.get("id")?,
                age: record.get("age")?,
            })
        };
        self.database.select("first_early", &holes![key = list(keys), limit], decode).await
    }

    async fn admit(&self, event_ids: &[&str]) -> Result<()> {
        let Some(event_id) = list(event_ids) else { return Ok(()) };
        self.database
            .execute("admit", &holes![event_id, place = Value::each(0..event_ids.len(), |place| place)])
            .await
    }

    async fn note_missing(&self, event_ids: &[&str]) -> Result<()> {
        let Some(event_id) = list(event_ids) else { return Ok(()) };
        self.database.execute("note_missing", &holes![event_id]).await
    }

    async fn mend_gaps(&self, event_ids: &[&str]) -> Result<()> {
        let Some(event_id) = list(event_ids) else { return Ok(()) };
        self.database.execute("mend_gaps", &holes![event_id]).await
    }
}
