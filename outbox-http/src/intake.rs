use std::fmt;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use http::header::{HeaderMap, RETRY_AFTER};
use http::{Response, StatusCode};
use txoutbox_core::layer::CloudEvents;
use txoutbox_core::{Bytes, Event, Intake, Publisher, Result, limits, tracing};

use crate::signing::Signer;
use crate::wire;

const SIGNATURE_HEADERS: [&str; 3] = ["webhook-id", "webhook-timestamp", "webhook-signature"];
/// The topic of a request that names none.
const TOPIC: &str = "webhooks";

/// Takes Standard Webhooks requests for a consumer. It answers 204 once the event is stored, or is a repeat.
///
/// The event id is the signed `webhook-id`. The signature does not cover the other headers, which give the
/// topic, key and type, so serve it over TLS. Without `outbox-event-type`, the type is the payload's `type`.
///
/// ```
/// # mod txoutbox { pub use txoutbox_core::*; pub use txoutbox_http as http; }
/// use txoutbox::http::{HttpIntake, HttpPublisher};
/// use txoutbox::memory::MemoryInbox;
/// use txoutbox::{Event, Publisher};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), txoutbox::BoxError> {
/// let (secret, inbox) = ("whsec_ZXhhbXBsZQ==", MemoryInbox::<()>::new());
/// let intake = HttpIntake::new(inbox.consumer("shipping").intake(), secret)?;
/// let receive = async move |headers, body| intake.receive(&headers, body).await;
/// let app = axum::Router::new().route("/events", axum::routing::post(receive));
/// let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
/// let address = listener.local_addr()?;
/// tokio::spawn(axum::serve(listener, app).into_future());
///
/// let sender = HttpPublisher::connect(&format!("http://{address}/events"))?.signing_secret(secret)?;
/// sender.publish(&Event::new("1", "orders").with_payload("paid")).await?;
/// assert_eq!(inbox.received("shipping").waiting().len(), 1);
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use]
pub struct HttpIntake {
    intake: Intake,
    signers: Arc<[Signer]>,
    tolerance: Duration,
}

impl HttpIntake {
    /// An intake for requests that are signed with this secret, like `whsec_…`.
    pub fn new(intake: Intake, signing_secret: &str) -> Result<Self> {
        Ok(Self {
            intake,
            signers: [Signer::new(signing_secret)?].into(),
            tolerance: Duration::from_secs(300),
        })
    }

    /// Accepts another secret too, while senders change over.
    pub fn or_secret(self, signing_secret: &str) -> Result<Self> {
        Ok(Self { signers: [&self.signers[..], &[Signer::new(signing_secret)?]].concat().into(), ..self })
    }

    /// How far a signature's time may be from ours, either way. Default: 5 minutes.
    pub fn tolerance(self, tolerance: Duration) -> Self {
        Self { tolerance, ..self }
    }

    /// Answers one `POST`, in any framework. Limit its body to 10 MiB before you read it.
    pub async fn receive(&self, headers: &HeaderMap, body: Bytes) -> Response<String> {
        let answer = |status, text: &str| {
            let mut response = Response::new(text.to_owned());
            *response.status_mut() = status;
            response
        };
        let event = match self.verified(headers, body) {
            Ok(event) => event,
            Err((status, reason)) => return answer(status, reason),
        };
        let Err(error) = self.intake.publish(&event).await else { return answer(StatusCode::NO_CONTENT, "") };
        if error.retry_after().is_none() {
            tracing::warn!(%error, "cannot store a webhook");
        }
        let mut response = answer(StatusCode::SERVICE_UNAVAILABLE, "the event cannot be stored just now");
        response
            .headers_mut()
            .insert(RETRY_AFTER, error.retry_after().map_or(1, |wait| wait.as_secs().max(1)).into());
        response
    }

    /// A router that takes `POST /`, to nest in a service's own. Large requests take turns, so that their bodies
    /// use a bounded amount of memory.
    #[cfg(feature = "axum")]
    pub fn into_router<S: Clone + Send + Sync + 'static>(self) -> axum::Router<S> {
        let receive = async move |headers: HeaderMap, body: Bytes| self.receive(&headers, body).await;
        axum::Router::new()
            .route("/", axum::routing::post(receive))
            .layer(axum::middleware::from_fn_with_state(crate::turns::Turns::new(), crate::turns::take_one))
            .layer(axum::extract::DefaultBodyLimit::max(limits::PAYLOAD_BYTES))
    }

    fn verified(&self, headers: &HeaderMap, body: Bytes) -> Result<Event, (StatusCode, &'static str)> {
        let refused = |reason| Err((StatusCode::UNAUTHORIZED, reason));
        let signed =
            SIGNATURE_HEADERS.map(|name| headers.get(name)?.to_str().ok().filter(|value| !value.is_empty()));
        let [Some(id), Some(timestamp), Some(signatures)] = signed else {
            return refused("the request needs webhook-id, webhook-timestamp and webhook-signature");
        };
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        if body.len() > limits::PAYLOAD_BYTES {
            return Err((StatusCode::PAYLOAD_TOO_LARGE, "the body is over 10 MiB"));
        } else if !timestamp.parse().is_ok_and(|time: u64| time.abs_diff(now) <= self.tolerance.as_secs()) {
            return refused("webhook-timestamp is too far from now");
        } else if !self.signers.iter().any(|signer| signer.verifies(id, timestamp, &body, signatures)) {
            return refused("the signature is wrong");
        }
        let mut unsigned = headers.clone();
        unsigned.remove("webhook-signature");
        if headers.get(wire::ID).is_some_and(|key| key != id) {
            unsigned.remove(wire::ID);
        }
        if !body.is_empty() {
            unsigned.remove(wire::TOMBSTONE);
        }
        let mut event = wire::event_from(&unsigned, body, Some(id))
            .map_err(|_| (StatusCode::BAD_REQUEST, "the request has no id"))?;
        event = CloudEvents::with_type_and_key(event);
        if event.topic().is_empty() {
            event = event.with_topic(TOPIC);
        }
        type Members<'a> = std::collections::HashMap<String, &'a serde_json::value::RawValue>;
        let in_payload =
            || serde_json::from_str::<String>(event.json::<Members<'_>>().ok()?.get("type")?.get()).ok();
        let event_type = if event.event_type().is_none() { in_payload() } else { None };
        Ok(match event_type {
            Some(event_type) => event.with_event_type(event_type),
            None => event,
        })
    }
}

impl fmt::Debug for HttpIntake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HttpIntake").field("consumers", &self.intake).finish_non_exhaustive()
    }
}
