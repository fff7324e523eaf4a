//! What relays say of themselves, and what local inboxes have of an event.

use txoutbox_core::admin::{Receipt, Report};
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

    /// The markers' key starts with the consumer, so each inbox is asked in turn.
    pub(crate) async fn receipts(&self, event_ids: &[&str]) -> Result<Vec<Receipt>> {
        let mut receipts = Vec::new();
        let mut inbox = String::new();
        for _ in 0..=MOST_INBOXES {
            let Some(next) = self.column("next_inbox", &holes![after = inbox]).await?.pop() else {
                return Ok(receipts);
            };
            inbox = next;
            let decode = |record: &mut Record| {
                let mut receipt =
                    Receipt::new(inbox.clone(), record.get("event_id")?, record.get("applied_at")?);
                receipt.discarded = record.get("discarded")?;
                Ok(receipt)
            };
            let holes = holes![inbox = &*inbox, event_ids = Value::each(event_ids, |id| *id)];
            receipts.extend(self.select("receipts", &holes, decode).await?);
        }
        Err(Error::new(
            ErrorKind::Other,
            format!("there are over {MOST_INBOXES} inboxes, which is too many to ask"),
        ))
    }
}
