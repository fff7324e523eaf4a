//! What relays say of themselves, and what local inboxes have of an event.

use std::collections::HashMap;
use std::time::SystemTime;

use txoutbox_core::admin::{Outcome, Receipt, Report};
use txoutbox_core::{Error, ErrorKind, Result};

use crate::database::Database;
use crate::holes;
use crate::record::Record;
use crate::statement::Value;

const MOST_INBOXES: usize = 100;

impl<D: 'static> Database<D> {
    pub(crate) async fn report(&self, report: &Report) -> Result<()> {
        self.execute(
            "report",
            &holes![relay = &*report.relay, report = serde_json::json!(report).to_string()],
        )
        .await
    }

    pub(crate) async fn reports(&self) -> Result<Vec<Report>> {
        let unreadable =
            |cause| Error::new(ErrorKind::Other, "a relay's report is damaged").with_source(cause);
        self.select("reports", &[], |record| {
            serde_json::from_slice(&record.first::<Vec<u8>>()?).map_err(unreadable)
        })
        .await
    }

    /// What has become of those of the events that this consumer has received, and when.
    pub(crate) async fn outcomes(
        &self,
        inbox: &str,
        event_ids: &[&str],
    ) -> Result<HashMap<String, (Outcome, SystemTime)>> {
        let mut outcomes = HashMap::with_capacity(event_ids.len());
        if event_ids.is_empty() {
            return Ok(outcomes);
        }
        let note = |record: &mut Record| {
            let event_id = record.get("event_id")?;
            let outcome = match &record.get::<Vec<u8>>("outcome")?[..] {
                b"discarded" => Outcome::Discarded,
                b"applied" => Outcome::Applied,
                b"waiting" => Outcome::Waiting,
                _ => Outcome::Skipped,
            };
            let found = (outcome, record.get("happened_at")?);
            let known = outcomes.entry(event_id).or_insert(found);
            *known = found.min(*known);
            Ok(())
        };
        self.select("outcomes", &holes![inbox, event_ids = Value::each(event_ids, |id| *id)], note).await?;
        Ok(outcomes)
    }

    /// The markers' key starts with the consumer, so each inbox is asked in turn.
    pub(crate) async fn receipts(&self, event_ids: &[&str]) -> Result<Vec<Receipt>> {
        let mut receipts = Vec::new();
        let mut inbox = String::new();
        for _ in 0..=MOST_INBOXES {
            let Some(next) = self.column("next_inbox", &holes![after = inbox]).await?.pop() else {
                return Ok(receipts);
            };
            inbox = next;
            let outcomes = self.outcomes(&inbox, event_ids).await?;
            for &event_id in event_ids {
                if let Some(&(outcome, at)) = outcomes.get(event_id)
                    && outcome != Outcome::Waiting
                {
                    let mut receipt = Receipt::new(inbox.clone(), event_id.to_owned(), at);
                    receipt.discarded = outcome == Outcome::Discarded;
                    receipt.skipped = outcome == Outcome::Skipped;
                    receipts.push(receipt);
                }
            }
        }
        Err(Error::new(
            ErrorKind::Other,
            format!("there are over {MOST_INBOXES} inboxes, which is too many to ask"),
        ))
    }
}
