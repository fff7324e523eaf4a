//! Bounds the bytes of the bodies that the intake holds. A request that must wait stays unread, and is not refused,
//! because a sender retries only so often.

use std::sync::Arc;
use std::time::Duration;

use axum::body::HttpBody;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use tokio::sync::Semaphore;
use txoutbox_core::limits;

const BYTES_AT_ONCE: usize = 32 << 20;
/// A body up to this size costs no more than its connection does, and never waits.
const SMALL_BYTES: u64 = 64 << 10;
/// A sender that stalls must not keep its turn.
const LONGEST_TURN: Duration = Duration::from_secs(60);

/// A permit for each byte.
#[derive(Clone)]
pub(crate) struct Turns(Arc<Semaphore>);

impl Turns {
    pub(crate) fn new() -> Self {
        Self(Arc::new(Semaphore::new(BYTES_AT_ONCE)))
    }
}

pub(crate) async fn take_one(State(turns): State<Turns>, request: Request, next: Next) -> Response {
    let bytes = request.body().size_hint().upper().unwrap_or(u64::MAX).min(limits::PAYLOAD_BYTES as u64);
    if bytes <= SMALL_BYTES {
        return next.run(request).await;
    }
    let _turn = turns.0.acquire_many(bytes as u32).await;
    let answered = tokio::time::timeout(LONGEST_TURN, next.run(request)).await;
    answered.unwrap_or_else(|_| StatusCode::REQUEST_TIMEOUT.into_response())
}
