//! What became of messages after they were published, as far as this database knows, and what holds them back.

use std::sync::Arc;

use txoutbox_core::admin::{Entry, Filter};
use txoutbox_core::{Admin, ErrorKind, Result, Uuid, printable};

use super::rows::{Linked, Row};
use crate::queries::{Cost, PageError};
use crate::text::utc;
use crate::visit::Visit;
use crate::watch::Member;

/// How far one consumer has come with one event.
struct Consumption {
    event_id: String,
    consumer: String,
    what: String,
    is_waiting: bool,
}

async fn ask(admin: Arc<dyn Admin>, event_ids: Vec<String>) -> Result<Vec<Consumption>> {
    let mut consumptions = Vec::new();
    for (consumer, its_own) in admin.local_consumers().await? {
        let waiting = its_own.list(&Filter::events_named(&event_ids), None, event_ids.len()).await?;
        let consumption = |entry: Entry| Consumption {
            event_id: entry.event_id,
            consumer: consumer.clone(),
            what: entry.state.to_string(),
            is_waiting: true,
        };
        consumptions.extend(waiting.into_iter().map(consumption));
    }
    let event_ids = Vec::from_iter(event_ids.iter().map(String::as_str));
    for receipt in admin.receipts(&event_ids).await? {
        let what = format!("{} {}", receipt.outcome(), utc(&receipt.at));
        consumptions.push(Consumption {
            event_id: receipt.event_id,
            consumer: receipt.consumer,
            what,
            is_waiting: false,
        });
    }
    Ok(consumptions)
}

/// A waiting event is repaired among its consumer's pages.
fn line(visit: &Visit, member: &Member, consumption: &Consumption) -> Linked {
    let is_apart = member.listing.listed_apart.contains(&consumption.consumer);
    let is_it = |other: &&Member| {
        if !is_apart {
            return other.name == format!("{}/{}", member.name, consumption.consumer);
        }
        let reading = other.watched.state.borrow().reading.clone();
        other.is_listed()
            && reading.is_some_and(|reading| reading.status.consumer.as_ref() == Some(&consumption.consumer))
    };
    let link = visit
        .members
        .iter()
        .filter(|_| consumption.is_waiting)
        .find(is_it)
        .map(|it| visit.home(it).with("id", &consumption.event_id));
    Linked { text: format!("{}: {}", printable(&consumption.consumer), consumption.what), link }
}

/// Adds what the consumers did with each row, or returns why it could not.
pub(super) async fn add_receipts(visit: &Visit, member: &Member, rows: &mut [Row]) -> Option<PageError> {
    // A relay sends an id in one spelling, however its writer stored it.
    let sent_as = |row: &Row| {
        row.entry.event_id.parse::<Uuid>().map_or_else(|_| row.entry.event_id.clone(), |id| id.to_string())
    };
    let event_ids = Some(Vec::from_iter(rows.iter().map(sent_as)))
        .filter(|ids| !ids.is_empty() && visit.user.is_some())?;
    let query = async move |admin| match ask(admin, event_ids).await {
        Err(error) if error.kind() == ErrorKind::Config => Ok(None),
        consumptions => consumptions.map(Some),
    };
    let consumptions = match visit.query(member, Cost::Indexed, query).await {
        Ok(Some(consumptions)) => consumptions,
        Ok(None) => {
            return Some(PageError::Refused(
                "This page's database role may not see the consumers' tables.".to_owned(),
            ));
        }
        Err(error) => return Some(error),
    };
    for row in rows {
        let id = sent_as(row);
        row.receipts = consumptions
            .iter()
            .filter(|consumption| consumption.event_id == id)
            .map(|consumption| line(visit, member, consumption))
            .collect();
    }
    None
}

/// Says what consumers did with an event that has no row, if any has handled it.
pub(crate) async fn handled(
    visit: &Visit,
    member: &Member,
    event_id: &str,
) -> Result<Option<String>, PageError> {
    let typed = event_id.to_owned();
    let sent_as = typed.parse::<Uuid>().ok().map(|id| id.to_string()).filter(|id| *id != typed);
    let query = async move |admin: Arc<dyn Admin>| {
        let spellings = Vec::from_iter([Some(&*typed), sent_as.as_deref()].into_iter().flatten());
        match admin.receipts(&spellings).await {
            Err(error) if error.kind() == ErrorKind::Config => Ok(Vec::new()),
            receipts => receipts,
        }
    };
    let receipts = visit.query(member, Cost::Indexed, query).await?;
    let sentences = Vec::from_iter(receipts.iter().map(|receipt| {
        format!(
            "For {}, it was {} at {} UTC.",
            printable(&receipt.consumer),
            receipt.outcome(),
            utc(&receipt.at)
        )
    }));
    Ok((!sentences.is_empty()).then(|| format!("This message is no longer here. {}", sentences.join(" "))))
}

pub(super) async fn blocker(
    visit: &Visit,
    member: &Member,
    order_key: String,
) -> Result<Option<Entry>, PageError> {
    visit
        .query(member, Cost::Indexed, async move |admin: Arc<dyn Admin>| admin.blocker(&order_key).await)
        .await
}
