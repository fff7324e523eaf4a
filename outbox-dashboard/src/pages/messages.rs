//! A filter's messages, and the count to confirm before acting on all of them.

use std::sync::Arc;
use std::time::Duration;

use askama::Template;
use axum::response::Response;
use txoutbox_core::Admin;
use txoutbox_core::admin::{Action, Filter, Repair, State};

use super::frame::{Frame, respond};
use super::rows::Rows;
use crate::confirmations::{Confirmation, MOST_MESSAGES};
use crate::masking::Sensitive;
use crate::params::Params;
use crate::queries::{Cost, PageError};
use crate::text;
use crate::visit::Visit;
use crate::watch::Member;

const ROWS: usize = 50;

/// What the operator is asked before a repair of the whole filter.
struct Question {
    action: Action,
    states: String,
    counted: Result<Arc<Confirmation>, PageError>,
}

#[derive(Template)]
#[template(path = "messages.html")]
struct Messages<'a> {
    frame: Frame<'a>,
    /// The conditions that have no field: a parameter, and what it stands for.
    narrowed_to: Vec<(&'static str, String)>,
    offers: Vec<(Action, Params)>,
    question: Option<Question>,
    rows: Result<Rows, PageError>,
}

/// The states that both the filter and the repair take.
fn reach(repair: Repair, filter: &Filter) -> Vec<State> {
    let takes = |state: &&State| {
        filter.states.contains(state) || **state == State::Failing && filter.states.contains(&State::Pending)
    };
    repair.states(filter).iter().filter(takes).copied().collect()
}

async fn count(
    visit: &Visit,
    member: &Member,
    repair: Repair,
    filter: Filter,
) -> Result<Arc<Confirmation>, PageError> {
    let confirmations = &visit.site.confirmations;
    // A filter's `Debug` leaves out the key, the error and the times.
    let page = format!(
        "{:?}",
        (repair, &filter, &filter.event_type, &filter.key, &filter.error, filter.since, filter.until)
    );
    if let Some(shown) = confirmations.shown_on(&member.name, &page) {
        return Ok(shown);
    }
    let query = async move |admin: Arc<dyn Admin>| {
        Ok(Confirmation::count(&*admin, repair, filter).await?.map(Arc::new))
    };
    let Some(counted) = visit.query(member, Cost::Scan, query).await? else {
        return Err(PageError::Refused(format!(
            "Over {} messages match, which is too many for this page. Narrow the filter, or use the outbox command.",
            text::count(MOST_MESSAGES as u64)
        )));
    };
    confirmations.keep(&member.name, page, Arc::clone(&counted));
    Ok(counted)
}

async fn question(visit: &Visit, member: &Member, repair: Repair, filter: &Filter) -> Question {
    let states = reach(repair, filter);
    Question {
        action: repair.into(),
        states: Vec::from_iter(states.iter().map(|state| state.as_str())).join(" or "),
        counted: count(visit, member, repair, filter.clone().states(&states)).await,
    }
}

pub(crate) async fn messages(visit: &Visit, member: &Member) -> Result<Response, PageError> {
    let before = visit.before()?;
    let filter = visit.filter(member).await;
    let frame = Frame::new(visit, "messages");
    let mut page = Messages {
        frame,
        narrowed_to: Vec::new(),
        offers: Vec::new(),
        question: None,
        rows: Err(PageError::Pending),
    };
    let filter = match filter {
        Ok(filter) => filter,
        Err(error) => return Ok(respond(&Messages { rows: Err(error), ..page })),
    };
    let key_parameter = ["key_of", "order_key_of"].into_iter().find(|name| visit.params.raw(name).is_some());
    let key = key_parameter
        .zip(filter.key.as_deref())
        .map(|(name, key)| (name, format!("Key: {}", visit.masking(member).show(Sensitive::Key, key))));
    let error = filter
        .error
        .as_deref()
        .map(|error| ("error", format!("Error: {}", visit.masking(member).show(Sensitive::Error, error))));
    page.narrowed_to = key.into_iter().chain(error).collect();

    let may = |&repair: &Repair| {
        page.frame.may(Action::from(repair).as_str()) && !reach(repair, &filter).is_empty()
    };
    let repairs = Vec::from_iter([Repair::Retry, Repair::Replay, Repair::Discard].into_iter().filter(may));
    // The time leaves out messages that are enqueued later, and tells this count from earlier ones of the filter.
    let now = jiff::Timestamp::now().checked_add(Duration::from_millis(1)).unwrap_or(jiff::Timestamp::MAX);
    let offer = |&repair| {
        (
            Action::from(repair),
            page.frame.here.with("confirm", Action::from(repair)).with("as_of", format!("{now:.3}")),
        )
    };
    page.offers = repairs.iter().map(offer).collect();
    let asked =
        repairs.into_iter().find(|&repair| Action::from(repair).as_str() == visit.params.text("confirm"));
    let counting = async { Some(question(visit, member, asked?, &filter).await) };
    let (question, found) = tokio::join!(counting, visit.list(member, filter.clone(), before, ROWS + 1));
    Ok(respond(&Messages {
        question,
        rows: found.map(|found| Rows::new(visit, member, found, ROWS)),
        ..page
    }))
}
