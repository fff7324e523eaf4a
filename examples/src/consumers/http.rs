//! HTTP: the response is the acknowledgement.

use axum::Router;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::post;
use txoutbox::{Bytes, ErrorKind};

use super::{Shipping, ship};

/// The endpoint. In production, check the request's token or signature first.
pub fn router(inbox: Shipping) -> Router {
    let receive = async move |headers: HeaderMap, body: Bytes| {
        let applied = async { ship(&inbox, &txoutbox::http::event_from(&headers, body, None)?).await };
        match applied.await.inspect_err(|error| eprintln!("{error:#}")).map_err(|error| error.kind()) {
            Ok(()) => StatusCode::NO_CONTENT,
            Err(ErrorKind::InvalidInput) => StatusCode::UNPROCESSABLE_ENTITY,
            Err(ErrorKind::Unavailable) => StatusCode::SERVICE_UNAVAILABLE,
            Err(_) => StatusCode::INTERNAL_SERVER_ERROR,
        }
    };
    Router::new().route("/", post(receive))
}
