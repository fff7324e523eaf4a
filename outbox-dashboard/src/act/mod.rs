//! A form's way from the request to the page that says what came of it.

mod orders;

use std::time::Duration;

use axum::Form;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Redirect, Response};
use tokio::time::{Instant, timeout_at};
use txoutbox_core::admin::{Action, Actor, Repair, State};
use txoutbox_core::{Uuid, printable};

use self::orders::{Order, Work};
use crate::deeds::{Deed, Outcome, Verdict};
use crate::lookups::Gap;
use crate::place::Place;
use crate::text::digest;
use crate::visit::Visit;
use crate::watch::Member;
use crate::{headers, routes, session};

const MOST_SELECTED: usize = 1000;
const TIME_TO_FIND_A_MESSAGE: Duration = Duration::from_secs(30);

type Refusal = (StatusCode, String);

fn bad_request(reason: impl ToString) -> Refusal {
    (StatusCode::BAD_REQUEST, reason.to_string())
}

struct Fields(Vec<(String, String)>);

impl Fields {
    fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.0.iter().filter(move |(have, _)| have == name).map(|(_, value)| &**value)
    }

    fn get<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        self.all(name).next()
    }

    fn text<'a>(&'a self, name: &'a str) -> &'a str {
        self.get(name).unwrap_or_default()
    }
}

pub(crate) async fn act(
    mut visit: Visit,
    Form(fields): Form<Vec<(String, String)>>,
) -> Result<Response, Refusal> {
    if headers::is_cross_site(&visit.headers) {
        return Err((StatusCode::FORBIDDEN, "This request came from another site.".to_owned()));
    }
    let fields = Fields(fields);
    let action: Action = match fields.text("action") {
        "unlock" => return Ok(unlock(&visit, &fields)),
        "lock" => return Ok(lock(&visit)),
        name => name.parse().map_err(|error| (StatusCode::UNPROCESSABLE_ENTITY, format!("{error}.")))?,
    };
    let by = match &visit.user {
        None => {
            return Err((
                StatusCode::FORBIDDEN,
                "This needs the dashboard's token. Unlock first.".to_owned(),
            ));
        }
        Some(user) if visit.may(action) => {
            Actor::new(&user.name).via("dashboard").reason(fields.text("reason"))
        }
        Some(user) => {
            return Err((StatusCode::FORBIDDEN, format!("{} may not {action}.", printable(&user.name))));
        }
    };
    by.check().map_err(|error| bad_request(format!("Nothing was done: {error}.")))?;
    let member =
        visit.member.clone().ok_or((StatusCode::NOT_FOUND, "There is no such outbox.".to_owned()))?;
    let admin =
        member.watched.admin().map_err(|error| (StatusCode::SERVICE_UNAVAILABLE, format!("{error}.")))?;

    // Our own forms have `once`. One without it comes from a program, which waits for the end.
    let once = fields.get("once");
    let id = digest(&format!(
        "{:?}",
        (once.map_or_else(|| Uuid::now_v7().to_string(), str::to_owned), &by, &member.name, &fields.0)
    ));
    let deed = match visit.site.deeds.get(&id) {
        Some(deed) => deed,
        None => {
            let deadline = std::mem::replace(&mut visit.deadline, Instant::now() + TIME_TO_FIND_A_MESSAGE);
            let work = work(&visit, &member, action, &fields).await?;
            visit.deadline = deadline;
            let (user, verb, expected) = (Some(by.name.clone()), action.as_str(), work.expected());
            let deed = Deed { id, outbox: member.name.clone(), user, verb, expected, ..Deed::default() };
            visit.site.deeds.begin(deed, |deed| Order { admin, member, by, work, deed }.carry_out())
        }
    };
    if once.is_none() {
        return answer_a_program(visit, action, &fields, &deed).await;
    }
    let _ = timeout_at(visit.deadline, deed.ended()).await;
    Ok(Redirect::to(&back(
        &visit,
        &fields,
        &visit.place.without("confirm").without("as_of").with("done", &deed.id),
    ))
    .into_response())
}

/// Without the script, the anchor keeps the reader's place.
fn back(visit: &Visit, fields: &Fields, place: &Place) -> String {
    let anchor = fields
        .get("anchor")
        .filter(|anchor| visit.is_browser && anchor.bytes().all(|byte| byte.is_ascii_lowercase()));
    format!("{place}{}", anchor.map(|anchor| format!("#{anchor}")).unwrap_or_default())
}

fn lock(visit: &Visit) -> Response {
    // The page's address may have a key in it, which the next person must not find there.
    let home = visit.member.as_ref().map(|member| visit.home(member)).unwrap_or_default();
    let cookie = visit.site.sessions.end(&visit.headers);
    ([(header::SET_COOKIE, cookie)], Redirect::to(&home.to_string())).into_response()
}

fn unlock(visit: &Visit, fields: &Fields) -> Response {
    let token = session::token_of(fields.text("token"), &visit.tokens());
    if let Some(cookie) = token.and_then(|token| visit.site.sessions.begin(token, &visit.headers)) {
        return ([(header::SET_COOKIE, cookie)], Redirect::to(&visit.place.without("done").to_string()))
            .into_response();
    } else if fields.get("once").is_none() {
        return Redirect::to("?notice=wrong-token").into_response();
    }
    let deed = Deed { id: digest(&Uuid::now_v7().to_string()), ..Deed::default() };
    deed.outcome.send_replace(Some(Outcome::new(Verdict::Failed, "That is not the token.")));
    Redirect::to(&visit.place.with("done", &visit.site.deeds.keep(deed).id).to_string()).into_response()
}

async fn answer_a_program(
    mut visit: Visit,
    action: Action,
    fields: &Fields,
    deed: &Deed,
) -> Result<Response, Refusal> {
    let outcome = deed.ended().await.unwrap_or_else(|| Outcome::new(Verdict::Failed, ""));
    let word = match (outcome.verdict, action) {
        (Verdict::Failed, _) => return Err((StatusCode::SERVICE_UNAVAILABLE, outcome.text)),
        (_, Action::Reveal) => {
            visit.place =
                visit.place.without("view").with("id", fields.text("event_id")).with("done", &deed.id);
            visit.deadline = Instant::now() + TIME_TO_FIND_A_MESSAGE;
            return Ok(routes::show(visit).await);
        }
        (Verdict::Unchanged, _) => "unchanged",
        (_, action) => orders::past(action),
    };
    Ok(Redirect::to(&format!("?notice={word}")).into_response())
}

async fn work(visit: &Visit, member: &Member, action: Action, fields: &Fields) -> Result<Work, Refusal> {
    let refusal = |gap| match gap {
        Gap::Refused(reason) => bad_request(format!("Nothing was done. {reason}")),
        Gap::Failed(error) => {
            (StatusCode::SERVICE_UNAVAILABLE, format!("Nothing was done: {}.", printable(&error)))
        }
        Gap::Running(_) => {
            (StatusCode::SERVICE_UNAVAILABLE, "Nothing was done: the database did not answer.".to_owned())
        }
    };
    let repair = match action {
        Action::Retry => Repair::Retry,
        Action::Discard => Repair::Discard,
        Action::Replay => Repair::Replay,
        Action::Reveal => return Ok(Work::Reveal(fields.text("event_id").to_owned())),
        Action::Pause | Action::Resume => {
            return Ok(Work::Pause(fields.text("topic").to_owned(), action == Action::Pause));
        }
        _ => return Err(bad_request(format!("This page cannot {action}."))),
    };
    if let Some(id) = fields.get("confirmation") {
        let forgotten = "Nothing was done: that count has been used, or is too old. Cancel, and count again.";
        let confirmed = visit.site.confirmations.take(&member.name, repair, id);
        return confirmed.map(Work::Confirmed).ok_or_else(|| bad_request(forgotten));
    }
    // Each row comes with the state in which the page showed it.
    let seen = |row: &str| {
        Some((Some(row.split_once(' ')?.0.parse::<State>().ok()?), row.split_once(' ')?.1.to_owned()))
    };
    let mut rows: Vec<_> =
        fields.all("row").map(seen).collect::<Option<_>>().ok_or(bad_request("A row is damaged."))?;
    if let Some(event_id) = fields.get("event_id") {
        if event_id.parse::<Uuid>().is_err()
            && visit.entry(member, event_id).await.map_err(refusal)?.is_none()
        {
            return Err(bad_request("The event id is not a UUID, or that of a waiting event."));
        }
        rows.push((None, event_id.to_owned()));
    }
    match rows.len() {
        0 => Err(bad_request("Nothing was done: no message is selected.")),
        1..=MOST_SELECTED => Ok(Work::Rows(repair, rows)),
        _ => {
            Err(bad_request(format!("Select at most {MOST_SELECTED} messages, or act on the whole filter.")))
        }
    }
}
