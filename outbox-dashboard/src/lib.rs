#![doc = include_str!("../README.md")]

mod access;
mod history;
mod routes;
mod view;

use std::fmt;
use std::sync::Arc;

pub use axum;
use axum::Router;
use axum::routing::get;
use txoutbox_core::Admin;

use crate::history::History;

/// A text that the page shows unless [`Dashboard::mask`] changes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sensitive {
    /// A key or an order key.
    Key,
    /// The last error of a row.
    Error,
}

type Mask = Box<dyn Fn(Sensitive, &str) -> String + Send + Sync>;

/// The operator's page. It is read-only, and shows no payload or header value, unless a token is set
/// and given.
#[must_use]
pub struct Dashboard {
    admin: Box<dyn Admin>,
    name: String,
    token: Option<String>,
    mask: Option<Mask>,
    history: History,
}

impl Dashboard {
    /// The page for one outbox.
    pub fn new(admin: impl Admin + 'static) -> Self {
        Self {
            admin: Box::new(admin),
            name: "outbox".to_owned(),
            token: None,
            mask: None,
            history: History::default(),
        }
    }

    /// The name in its title.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Lets whoever gives this token reveal payloads, retry, discard and replay. An empty token is none.
    pub fn token(self, token: impl Into<String>) -> Self {
        Self { token: Some(token.into()).filter(|token| !token.is_empty()), ..self }
    }

    /// Rewrites keys and errors before they leave the server, except in a row that is revealed.
    pub fn mask(self, mask: impl Fn(Sensitive, &str) -> String + Send + Sync + 'static) -> Self {
        Self { mask: Some(Box::new(mask)), ..self }
    }

    /// The router, which works under any prefix. While it lives, a task samples the backlog for the
    /// charts; call this inside a Tokio runtime.
    pub fn into_router<S: Clone + Send + Sync + 'static>(self) -> Router<S> {
        let dashboard = Arc::new(self);
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(history::sample(Arc::downgrade(&dashboard)));
        }
        Router::new()
            .route("/", get(routes::show).post(routes::act))
            .layer(axum::middleware::map_response(access::harden))
            .with_state(dashboard)
    }
}

impl fmt::Debug for Dashboard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dashboard").field("name", &self.name).finish_non_exhaustive()
    }
}
