use std::fmt;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use http::StatusCode;
use http::header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue, RETRY_AFTER};
use reqwest::{Client, Response, Url, redirect};
use txoutbox_core::publisher::{FailureClass, Limits, Permits, Topics};
use txoutbox_core::{Error, ErrorKind, Event, PublishError, Publisher, Result};

use crate::signing::Signer;
use crate::wire;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A response is read only so that its connection can be used again.
const MOST_RESPONSE_BYTES: usize = 64 << 10;
const RESPONSE_BODY_TIMEOUT: Duration = Duration::from_millis(100);

/// Publishes each event as one `POST`. Redirects are not followed.
///
/// The example of [`HttpIntake`](crate::HttpIntake) sends with one.
#[must_use]
pub struct HttpPublisher {
    client: Client,
    url: Url,
    fixed_headers: HeaderMap,
    signer: Option<Signer>,
    permits: Permits,
    escapes_headers: bool,
    rejecting: Vec<u16>,
}

fn wrong(message: &str) -> Error {
    Error::new(ErrorKind::Config, message)
}

fn client(tls: rustls::ClientConfig) -> Result<Client> {
    let builder = Client::builder().redirect(redirect::Policy::none()).connect_timeout(CONNECT_TIMEOUT);
    builder
        .user_agent(concat!("txoutbox/", env!("CARGO_PKG_VERSION")))
        .tls_backend_preconfigured(tls)
        .build()
        .map_err(|cause| wrong("cannot set up HTTP").with_source(cause))
}

impl HttpPublisher {
    /// A publisher for this endpoint, which trusts the system's certificate authorities. It does not
    /// wait for the endpoint.
    pub fn connect(url: &str) -> Result<Self> {
        let not_http = || wrong("the endpoint is not a URL like https://host/path");
        let url = Url::parse(url).map_err(|cause| not_http().with_source(cause))?;
        if !matches!(url.scheme(), "http" | "https") {
            return Err(not_http());
        }
        let client = client(txoutbox_tls::Tls::default().config()?)?;
        Ok(Self {
            client,
            url,
            fixed_headers: HeaderMap::new(),
            signer: None,
            permits: Permits::new(64),
            escapes_headers: false,
            rejecting: vec![400, 413, 415, 422, 431],
        })
    }

    /// Uses these TLS settings: a private authority, say, or a client certificate.
    pub fn tls(self, tls: rustls::ClientConfig) -> Result<Self> {
        Ok(Self { client: client(tls)?, ..self })
    }

    /// Sends `Authorization: Bearer` with every request.
    pub fn bearer_token(self, token: &str) -> Result<Self> {
        if token.trim().is_empty() {
            return Err(wrong("the bearer token is empty"));
        }
        self.header(AUTHORIZATION.as_str(), &format!("Bearer {token}"))
    }

    /// Sends this header with every request, in place of a writer's.
    pub fn header(mut self, name: &str, value: &str) -> Result<Self> {
        let (Ok(parsed), Ok(mut value)) = (name.parse::<HeaderName>(), HeaderValue::from_str(value)) else {
            return Err(wrong(&format!("the header {name:?} has a character that HTTP does not allow")));
        };
        let trimmed = value.as_bytes().trim_ascii();
        if parsed == AUTHORIZATION
            && ["", "Basic", "Bearer"].iter().any(|bare| bare.as_bytes().eq_ignore_ascii_case(trimmed))
        {
            return Err(wrong("the Authorization header has no credentials"));
        }
        value.set_sensitive(true);
        self.fixed_headers.insert(parsed, value);
        Ok(self)
    }

    /// Signs every request by the Standard Webhooks scheme, with a secret like `whsec_…`.
    pub fn signing_secret(self, secret: &str) -> Result<Self> {
        Ok(Self { signer: Some(Signer::new(secret)?), ..self })
    }

    /// Percent-encodes a header that HTTP cannot carry, instead of rejecting its event. Other producers'
    /// messages often have binary headers.
    pub fn escape_headers(self) -> Self {
        Self { escapes_headers: true, ..self }
    }

    /// The statuses that make a message dead, from 300 to 599. Default: 400, 413, 415, 422 and 431.
    pub fn rejecting(self, statuses: impl IntoIterator<Item = u16>) -> Result<Self> {
        let rejecting = Vec::from_iter(statuses);
        if let Some(status) = rejecting.iter().find(|status| !(300..600).contains(*status)) {
            return Err(wrong(&format!("{status} cannot reject a message; give statuses from 300 to 599")));
        }
        Ok(Self { rejecting, ..self })
    }

    /// The most requests at once, from 1 to 10,000. Default: 64. One topic gets three quarters of them.
    pub fn concurrency(self, requests: usize) -> Self {
        Self { permits: Permits::new(requests.min(10_000)), ..self }
    }
}

#[async_trait]
impl Publisher for HttpPublisher {
    async fn publish(&self, event: &Event) -> Result<(), PublishError> {
        let mut headers = wire::headers(event, self.escapes_headers)?;
        let body = event.payload().cloned().unwrap_or_default();
        let _permit = self.permits.acquire(event.topic()).await;
        if !self.url.username().is_empty() || self.url.password().is_some() {
            // The event's own header would replace the URL's credentials.
            headers.remove(AUTHORIZATION);
        }
        headers.extend(self.fixed_headers.clone());
        for (name, value) in self.signer.iter().flat_map(|signer| signer.headers(event.id(), &body)) {
            headers.insert(name, value.try_into().map_err(PublishError::rejected)?);
        }
        let request = self.client.post(self.url.clone()).headers(headers).body(body);
        // The URL may hold a token.
        let response =
            request.send().await.map_err(|error| PublishError::unavailable(error.without_url()))?;
        let outcome = outcome(event, response.status(), response.headers(), &self.rejecting);
        let _ = tokio::time::timeout(RESPONSE_BODY_TIMEOUT, drain(response)).await;
        outcome
    }

    fn limits(&self, _topic: &str) -> Limits {
        self.permits.limits(1)
    }

    fn endpoints(&self, _topics: Topics<'_>) -> Vec<String> {
        let query = self.url.query().unwrap_or_default();
        vec![format!("{}{}?{query}", self.url.origin().ascii_serialization(), self.url.path())]
    }

    /// Any answer to `HEAD` will do.
    async fn ping(&self) -> Option<Result<(), PublishError>> {
        let request =
            self.client.head(self.url.clone()).headers(self.fixed_headers.clone()).timeout(CONNECT_TIMEOUT);
        Some(request.send().await.map(drop).map_err(|error| PublishError::unavailable(error.without_url())))
    }
}

async fn drain(mut response: Response) {
    let mut read = 0;
    while read < MOST_RESPONSE_BYTES
        && let Ok(Some(chunk)) = response.chunk().await
    {
        read += chunk.len();
    }
}

/// The response's body stays out of the error, because it may quote the payload.
fn outcome(
    event: &Event,
    status: StatusCode,
    headers: &HeaderMap,
    rejecting: &[u16],
) -> Result<(), PublishError> {
    let answer = format!("the endpoint answered {status}");
    let class = match status.as_u16() {
        200..300 => return Ok(()),
        // Whether these make a message dead is decided by the answer to a copy without its link.
        413 | 431 if event.link().is_some() => return Err(PublishError::too_large(answer)),
        code if rejecting.contains(&code) => FailureClass::Rejected,
        // The codes from 520 on are Cloudflare's, for an origin that it cannot reach.
        408 | 429 | 502 | 503 | 504 | 520..=530 => FailureClass::Unavailable,
        _ => FailureClass::Failed,
    };
    let error = PublishError::new(class, answer).with_refused_credentials(status == StatusCode::UNAUTHORIZED);
    let wait = headers.get(RETRY_AFTER).and_then(|value| {
        let value = value.to_str().ok()?;
        let until = || httpdate::parse_http_date(value).ok()?.duration_since(SystemTime::now()).ok();
        value.parse().ok().map(Duration::from_secs).or_else(until)
    });
    Err(match wait {
        Some(wait) => error.with_retry_after(wait),
        None => error,
    })
}

impl fmt::Debug for HttpPublisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HttpPublisher").field("host", &self.url.host_str()).finish_non_exhaustive()
    }
}
