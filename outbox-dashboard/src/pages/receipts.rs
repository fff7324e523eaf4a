//! What became of messages after they were published, as far as this database knows, and what holds them back.

use std::sync::Arc;

use txoutbox_core::admin::{Entry, Filter};
use txoutbox_core::{Admin, ErrorKind, Result, Uuid, printable};

use super::rows::Row;
use crate::lookups::{Cost, Gap};
use crate::text::utc;
use crate::visit::Visit;
use crate::watch::Member;

/// Each event id, with a line about one consumer.
async fn ask(admin: Arc<dyn Admin>, event_ids: Vec<String>) -> Result<Vec<(String, String)>> {
    let mut lines = Vec::new();
    for (name, consumer) in admin.local_consumers().await? {
        let waiting = consumer.list(&Filter::events_named(&event_ids), None, event_ids.len()).await?;
        lines.extend(
            waiting
                .into_iter()
                .map(|entry| (entry.event_id, format!("{}: {}", printable(&name), entry.state))),
        );
    }
    lines.extend(admin.receipts(&event_ids).await?.into_iter().map(|receipt| {
        let what = if receipt.discarded { "discarded" } else { "applied" };
        (receipt.event_id, format!("{}: {what} {}", printable(&receipt.consumer), utc(&receipt.at)))
    }));
    Ok(lines)
}

/// Returns why it could not.
pub(super) async fn add_receipts(visit: &Visit, member: &Member, rows: &mut [Row]) -> Option<Gap> {
    // A relay sends an id in one spelling, however its writer stored it.
    let sent_as = |row: &Row| {
        row.entry.event_id.parse::<Uuid>().map_or_else(|_| row.entry.event_id.clone(), |id| id.to_string())
    };
    let event_ids = Some(Vec::from_iter(rows.iter().map(sent_as)))
        .filter(|ids| !ids.is_empty() && visit.user.is_some())?;
    let name = (format!("receipts {event_ids:?}"), Cost::Indexed);
    let query = async move |admin| match ask(admin, event_ids).await {
        Err(error) if error.kind() == ErrorKind::Config => Ok(None),
        lines => lines.map(Some),
    };
    let lines = match visit.look(member, name, query).await.map(|found| found.value) {
        Ok(Some(lines)) => lines,
        Ok(None) => {
            return Some(Gap::Refused(
                "This page's database role may not see the consumers' tables.".to_owned(),
            ));
        }
        Err(gap) => return Some(gap),
    };
    for row in rows {
        let id = sent_as(row);
        row.receipts = lines.iter().filter(|(of, _)| *of == id).map(|(_, line)| line.clone()).collect();
    }
    None
}

pub(super) async fn blocker(visit: &Visit, member: &Member, order_key: String) -> Result<Option<Entry>, Gap> {
    let name = (format!("blocker {order_key}"), Cost::Indexed);
    Ok(visit
        .look(member, name, async move |admin: Arc<dyn Admin>| admin.blocker(&order_key).await)
        .await?
        .value)
}
