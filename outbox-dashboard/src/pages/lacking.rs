//! The page that says why another cannot be shown.

use askama::Template;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};

use super::frame::{Frame, respond};
use crate::queries::PageError;
use crate::text;
use crate::visit::Visit;

#[derive(Template)]
#[template(path = "lacking.html")]
struct Lacking<'a> {
    frame: Frame<'a>,
    error: PageError,
}

pub(crate) fn lacking(visit: &Visit, error: PageError, code: StatusCode) -> Response {
    (code, respond(&Lacking { frame: Frame::new(visit, ""), error })).into_response()
}
