//! The pages. Each gathers what its template shows, so a masked text never reaches one.

mod audit;
mod frame;
mod key;
mod message;
mod messages;
mod overview;
mod receipts;
mod rows;
mod status;

use askama::Template;
use axum::http::StatusCode;
use axum::response::{Html, IntoResponse, Response};

pub(crate) use self::audit::audit;
use self::frame::Frame;
pub(crate) use self::key::key;
pub(crate) use self::message::{Contents, message};
pub(crate) use self::messages::messages;
pub(crate) use self::overview::overview;
pub(crate) use self::status::status;
use crate::lookups::Gap;
use crate::text;
use crate::visit::Visit;

#[derive(Template)]
#[template(path = "lacking.html")]
struct Lacking<'a> {
    frame: Frame<'a>,
    gap: Gap,
}

pub(crate) fn lacking(visit: &Visit, gap: Gap, code: StatusCode) -> Response {
    (code, respond(&Lacking { frame: Frame::new(visit, ""), gap })).into_response()
}

fn respond(page: &impl Template) -> Response {
    page.render().map(Html).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR).into_response()
}
