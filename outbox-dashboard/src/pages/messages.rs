//! A filter's messages, and the count to confirm before acting on all of them.

use std::sync::Arc;
use std::time::Duration;

use askama::Template;
use axum::response::Response;
use txoutbox_core::Admin;
use txoutbox_core::admin::{Action, Filter, Repair, State};

use super::rows::Rows;
use super::{Frame, respond};
use crate::lookups::{Cost, Gap};
use crate::place::Place;
use crate::selection::{Tally, name_of};
use crate::visit::Visit;
use crate::watch::Member;
use crate::{Sensitive, text};

const ROWS: usize = 50;

struct Confirmation {
    action: Action,
    states: String,
    tally: Result<Tally, Gap>,
}

#[derive(Template)]
#[template(path = "messages.html")]
struct Messages<'a> {
    frame: Frame<'a>,
    /// The conditions that have no field: a parameter, and what it stands for.
    narrowed_to: Vec<(&'static str, String)>,
    offers: Vec<(Action, Place)>,
    confirmation: Option<Confirmation>,
    rows: Result<Rows, Gap>,
}

/// The states that both the filter and the repair take.
fn reach(repair: Repair, filter: &Filter) -> Vec<&'static str> {
    let takes = |state: &&State| {
        filter.states.contains(state) || **state == State::Failing && filter.states.contains(&State::Pending)
    };
    repair.states(filter).iter().filter(takes).map(|state| state.as_str()).collect()
}

async fn confirmation(visit: &Visit, member: &Member, repair: Repair, filter: Filter) -> Confirmation {
    let (name, states) =
        (format!("preview {repair:?} {}", name_of(&filter)), reach(repair, &filter).join(" or "));
    let query = async move |admin: Arc<dyn Admin>| Tally::of(&*admin, repair, &filter).await;
    Confirmation {
        action: repair.into(),
        states,
        tally: visit.look(member, (name, Cost::Scan), query).await.map(|found| found.value),
    }
}

pub(crate) async fn messages(visit: &Visit, member: &Member) -> Result<Response, Gap> {
    let (before, filter, frame) =
        (visit.before()?, visit.filter(member).await, Frame::new(visit, "messages"));
    let mut page = Messages {
        frame,
        narrowed_to: Vec::new(),
        offers: Vec::new(),
        confirmation: None,
        rows: Err(Gap::Running(0.0)),
    };
    let filter = match filter {
        Ok(filter) => filter,
        Err(gap) => return Ok(respond(&Messages { rows: Err(gap), ..page })),
    };
    let key_parameter = ["key_of", "order_key_of"].into_iter().find(|name| visit.place.raw(name).is_some());
    let key = key_parameter
        .zip(filter.key.as_deref())
        .map(|(name, key)| (name, format!("Key: {}", visit.site.masked(Sensitive::Key, key))));
    let error = filter
        .error
        .as_deref()
        .map(|error| ("error", format!("Error: {}", visit.site.masked(Sensitive::Error, error))));
    page.narrowed_to = key.into_iter().chain(error).collect();

    let may = |&repair: &Repair| {
        page.frame.may(Action::from(repair).as_str()) && !reach(repair, &filter).is_empty()
    };
    let repairs = Vec::from_iter([Repair::Retry, Repair::Replay, Repair::Discard].into_iter().filter(may));
    // Messages that are enqueued from now on are neither counted nor touched.
    let now = jiff::Timestamp::now().checked_add(Duration::from_millis(1)).unwrap_or(jiff::Timestamp::MAX);
    let offer = |&repair| {
        (
            Action::from(repair),
            page.frame.here.with("confirm", Action::from(repair)).with("as_of", format!("{now:.3}")),
        )
    };
    page.offers = repairs.iter().map(offer).collect();
    let asked =
        repairs.into_iter().find(|&repair| Action::from(repair).as_str() == visit.place.text("confirm"));
    let counting = async { Some(confirmation(visit, member, asked?, filter.clone()).await) };
    let (confirmation, found) = tokio::join!(counting, visit.list(member, filter.clone(), before, ROWS + 1));
    Ok(respond(&Messages {
        confirmation,
        rows: found.map(|found| Rows::new(visit, member, found, ROWS)),
        ..page
    }))
}
