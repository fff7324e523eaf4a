//! A form's way from the request to the page that says what came of it.

mod runner;

use axum::Form;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Redirect, Response};
use tokio::time::timeout_at;
use txoutbox_core::admin::{Action, Actor, Repair};
use txoutbox_core::{Uuid, printable};

use self::runner::{Operation, Runner, Selected};
use crate::jobs::{Job, Outcome, OutcomeKind};
use crate::params::Params;
use crate::text::digest;
use crate::visit::Visit;
use crate::watch::Member;
use crate::{headers, session};

const MOST_SELECTED: usize = 1000;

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
    visit: Visit,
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

    // A page gives its forms a `once`, so that one which is sent twice finds the job that it has begun.
    let once = fields.get("once").map_or_else(|| Uuid::now_v7().to_string(), str::to_owned);
    let id = digest(&format!("{:?}", (once, &by, &member.name, &fields.0)));
    let job = match visit.site.jobs.get(&id) {
        Some(job) => job,
        None => {
            let operation = operation(&visit, &member, action, &fields)?;
            let job = Job {
                id,
                outbox: member.name.clone(),
                user: Some(by.name.clone()),
                verb: action.as_str(),
                expected: operation.expected(),
                ..Job::default()
            };
            visit.site.jobs.begin(job, |job| Runner { admin, member, by, operation, job }.run())
        }
    };
    let _ = timeout_at(visit.deadline, job.ended()).await;
    let params = visit.params.without("confirm").without("as_of").with("done", &job.id);
    Ok(Redirect::to(&back(&visit, &fields, &params)).into_response())
}

/// Without the script, the anchor keeps the reader's place.
fn back(visit: &Visit, fields: &Fields, params: &Params) -> String {
    let anchor = fields
        .get("anchor")
        .filter(|anchor| visit.is_browser && anchor.bytes().all(|byte| byte.is_ascii_lowercase()));
    format!("{params}{}", anchor.map(|anchor| format!("#{anchor}")).unwrap_or_default())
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
        return ([(header::SET_COOKIE, cookie)], Redirect::to(&visit.params.without("done").to_string()))
            .into_response();
    }
    let job = Job { id: digest(&Uuid::now_v7().to_string()), ..Job::default() };
    job.outcome.send_replace(Some(Outcome::new(OutcomeKind::Failed, "That is not the token.")));
    Redirect::to(&visit.params.with("done", &visit.site.jobs.keep(job).id).to_string()).into_response()
}

fn operation(visit: &Visit, member: &Member, action: Action, fields: &Fields) -> Result<Operation, Refusal> {
    let repair = match action {
        Action::Retry => Repair::Retry,
        Action::Discard => Repair::Discard,
        Action::Replay => Repair::Replay,
        Action::Reveal => return Ok(Operation::Reveal(fields.text("event_id").to_owned())),
        Action::Amend if fields.text("payload").is_empty() => {
            return Err(bad_request("Nothing was done: the new payload is empty."));
        }
        Action::Amend => {
            // A browser sends each line break as two characters.
            let payload = fields.text("payload").replace("\r\n", "\n");
            return Ok(Operation::Amend { event_id: fields.text("event_id").to_owned(), payload });
        }
        Action::Pause | Action::Resume => {
            return Ok(Operation::SetPaused {
                topic: fields.text("topic").to_owned(),
                paused: action == Action::Pause,
            });
        }
        _ => return Err(bad_request(format!("This page cannot {action}."))),
    };
    if let Some(id) = fields.get("confirmation") {
        let forgotten = "Nothing was done: that count has been used, or is too old. Cancel, and count again.";
        let confirmed = visit.site.confirmations.take(&member.name, repair, id);
        return confirmed.map(Operation::Confirmed).ok_or_else(|| bad_request(forgotten));
    }
    let rows = fields
        .all("row")
        .map(selected)
        .collect::<Option<Vec<_>>>()
        .ok_or(bad_request("A row is damaged."))?;
    match rows.len() {
        0 => Err(bad_request("Nothing was done: no message is selected.")),
        1..=MOST_SELECTED => Ok(Operation::Rows(repair, rows)),
        _ => {
            Err(bad_request(format!("Select at most {MOST_SELECTED} messages, or act on the whole filter.")))
        }
    }
}

fn selected(row: &str) -> Option<Selected> {
    let (state, event_id) = row.split_once(' ')?;
    Some(Selected { seen: state.parse().ok()?, event_id: event_id.to_owned() })
}
