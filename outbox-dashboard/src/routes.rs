//! One path serves everything, and links are only queries, so the page never needs to know its prefix.

use std::sync::Arc;
use std::time::Duration;

use askama::Template;
use axum::Form;
use axum::extract::{Query, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{Html, IntoResponse, Redirect, Response};
use serde::Deserialize;
use txoutbox_core::admin::{Filter, Repair};

use crate::view::{Page, Search};
use crate::{Dashboard, access};

const TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) async fn show(
    State(dashboard): State<Arc<Dashboard>>,
    headers: HeaderMap,
    Query(search): Query<Search>,
) -> Response {
    render(&dashboard, &search, access::has_token(&dashboard, &headers), false).await
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Verb {
    Unlock,
    Lock,
    Reveal,
    Retry,
    Discard,
    Replay,
}

#[derive(Deserialize)]
pub(crate) struct Action {
    action: Verb,
    #[serde(default)]
    token: String,
    #[serde(default)]
    event_id: String,
}

pub(crate) async fn act(
    State(dashboard): State<Arc<Dashboard>>,
    headers: HeaderMap,
    Form(form): Form<Action>,
) -> Response {
    if access::is_cross_site(&headers) {
        return (StatusCode::FORBIDDEN, "This request came from another site.").into_response();
    }
    let token = dashboard.token.as_deref();
    let with_cookie = |token| {
        ([(header::SET_COOKIE, access::cookie(&dashboard, token, &headers))], Redirect::to("?"))
            .into_response()
    };
    let (repair, done) = match form.action {
        Verb::Unlock if token.is_some_and(|token| access::same(form.token.trim(), token)) => {
            return with_cookie(token);
        }
        Verb::Unlock => return Redirect::to("?notice=wrong-token").into_response(),
        Verb::Lock => return with_cookie(None),
        _ if !access::has_token(&dashboard, &headers) => {
            return (StatusCode::FORBIDDEN, "This needs the dashboard's token.").into_response();
        }
        Verb::Reveal => {
            return render(&dashboard, &Search { find: form.event_id, ..Search::default() }, true, true)
                .await;
        }
        Verb::Retry => (Repair::Retry, "retried"),
        Verb::Discard => (Repair::Discard, "discarded"),
        Verb::Replay => (Repair::Replay, "replayed"),
    };
    // A consumer's ids are any text.
    let filter = Filter::events_named([&form.event_id]);
    if form.event_id.parse::<txoutbox_core::Uuid>().is_err()
        && dashboard.admin.list(&filter, None, 1).await.is_ok_and(|rows| rows.is_empty())
    {
        return (StatusCode::BAD_REQUEST, "The event id is not a UUID, or that of a waiting event.")
            .into_response();
    }
    match dashboard.admin.repair(repair, &filter, &|_| ()).await {
        Ok(count) => {
            Redirect::to(&format!("?notice={}", if count > 0 { done } else { "unchanged" })).into_response()
        }
        Err(error) => unavailable(&error.to_string()),
    }
}

async fn render(dashboard: &Dashboard, search: &Search, unlocked: bool, reveal: bool) -> Response {
    match tokio::time::timeout(TIMEOUT, Page::load(dashboard, search, unlocked, reveal)).await {
        Ok(Ok(page)) => {
            page.render().map(Html).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR).into_response()
        }
        Ok(Err(error)) => unavailable(&error.to_string()),
        Err(_) => unavailable("the database did not answer"),
    }
}

fn unavailable(reason: &str) -> Response {
    (StatusCode::SERVICE_UNAVAILABLE, format!("The outbox cannot be read: {reason}.")).into_response()
}
