use std::sync::{Arc, Mutex};

use axum::Router;
use axum::http::{HeaderMap, StatusCode};
use txoutbox::{Bytes, Event};

use super::eventually;

/// Serves on a free port until the test ends, and returns the URL.
pub(crate) async fn serve(router: Router) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async {
        axum::serve(listener, router.layer(axum::extract::DefaultBodyLimit::disable())).await
    });
    url
}

pub(crate) fn http_client() -> reqwest::Client {
    // It speaks only plain HTTP, but must be given a provider.
    let tls = txoutbox_tls::Tls { verify: txoutbox_tls::Verify::Nothing, ..Default::default() };
    let client = reqwest::Client::builder().tls_backend_preconfigured(tls.config().unwrap());
    client.redirect(reqwest::redirect::Policy::none()).no_proxy().build().unwrap()
}

type Script = Box<dyn Fn(&Event) -> u16 + Send>;

/// An HTTP consumer that answers as its script says, and keeps what it has acknowledged.
#[derive(Clone)]
pub(crate) struct Endpoint {
    pub url: String,
    state: Arc<Mutex<(Script, Vec<Event>)>>,
}

impl Endpoint {
    /// The status for a request that is never answered.
    pub(crate) const HANG: u16 = 0;

    pub(crate) async fn start() -> Self {
        let state = Arc::new(Mutex::new((Box::new(|_: &Event| 200_u16) as Script, Vec::new())));
        let shared = Arc::clone(&state);
        let handler = async move |headers: HeaderMap, body: Bytes| {
            let Ok(event) = txoutbox::http::event_from(&headers, body, None) else {
                return StatusCode::BAD_REQUEST;
            };
            let status = {
                let (script, accepted) = &mut *shared.lock().unwrap();
                let status = StatusCode::from_u16(script(&event)).ok();
                accepted.extend(status.filter(StatusCode::is_success).map(|_| event));
                status
            };
            if let Some(status) = status { status } else { std::future::pending().await }
        };
        Self { url: serve(Router::new().fallback(handler)).await, state }
    }

    pub(crate) fn answer(&self, script: impl Fn(&Event) -> u16 + Send + 'static) {
        self.state.lock().unwrap().0 = Box::new(script);
    }

    /// Answers with `status` to this payload, and with 200 to the rest.
    pub(crate) fn refuse(&self, payload: &'static str, status: u16) {
        self.answer(
            move |event| if event.payload().is_some_and(|have| have == payload) { status } else { 200 },
        );
    }

    pub(crate) fn events(&self) -> Vec<Event> {
        self.state.lock().unwrap().1.clone()
    }

    pub(crate) fn take(&self) -> Vec<Event> {
        std::mem::take(&mut self.state.lock().unwrap().1)
    }

    /// Waits for `count` distinct events.
    pub(crate) async fn receives(&self, count: usize) -> Vec<Event> {
        eventually(&format!("{count} events have arrived"), async || {
            super::distinct(&self.events()) >= count
        })
        .await;
        self.events()
    }
}
