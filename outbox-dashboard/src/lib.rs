#![doc = include_str!("../README.md")]

mod act;
mod confirmations;
mod deeds;
mod headers;
mod listing;
mod lookups;
mod masking;
mod pages;
mod place;
mod routes;
mod selection;
mod session;
mod text;
mod trouble;
mod user;
mod visit;
mod watch;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use axum;
use axum::Router;
use axum::routing::get;
use txoutbox_core::Admin;
use txoutbox_core::futures::FutureExt;

use crate::confirmations::Confirmations;
use crate::deeds::Deeds;
pub use crate::listing::Listing;
use crate::session::Sessions;
pub use crate::user::{Token, User};
use crate::watch::{List, Watch};

/// A text that visitors never see, and that users see unless [`Dashboard::mask`] changes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sensitive {
    /// A key or an order key.
    Key,
    /// The last error of a row.
    Error,
}

type Mask = Box<dyn Fn(Sensitive, &str) -> String + Send + Sync>;

enum Outboxes {
    One(Arc<dyn Admin>),
    Many(List),
}

/// The operator's pages. A visitor sees counts, topics and failing messages, without keys or errors. All else is for
/// someone who gives a [`Token`] or whom the service names as a [`User`].
///
/// ```
/// # mod txoutbox { pub use txoutbox_core::*; pub use txoutbox_sqlite as sqlite; pub use txoutbox_dashboard as dashboard; }
/// use txoutbox::dashboard::{Dashboard, Token, User, axum};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), txoutbox::BoxError> {
/// # let folder = tempfile::tempdir()?;
/// # let pool = txoutbox::sqlite::sqlx::SqlitePool::connect_with(txoutbox::sqlite::connect_options(folder.path().join("db"))).await?;
/// # let outbox = txoutbox::sqlite::SqliteOutbox::default();
/// # outbox.migrate(&pool).await?;
/// let dashboard = Dashboard::new(outbox.store(pool)).named_token(Token::new("a long secret", User::operator("on-call")));
/// let app = axum::Router::new().nest("/outbox", dashboard.into_router());
/// let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
/// let address = listener.local_addr()?;
/// tokio::spawn(axum::serve(listener, app).into_future());
/// println!("open http://{address}/outbox");
/// # Ok(()) }
/// ```
#[must_use]
pub struct Dashboard {
    outboxes: Outboxes,
    name: String,
    unnamed_token: Option<Token>,
    tokens: Vec<Token>,
    mask: Option<Mask>,
}

/// A dashboard that is being served.
struct Site {
    name: String,
    fleet: Watch,
    tokens: Vec<Token>,
    mask: Option<Mask>,
    deeds: Deeds,
    confirmations: Confirmations,
    sessions: Sessions,
}

impl Dashboard {
    /// The pages of one outbox and the consumers in its database, or of one consumer.
    pub fn new(admin: impl Admin + 'static) -> Self {
        Self::with(Outboxes::One(Arc::new(admin)))
    }

    /// The pages of many outboxes, with an overview. `list` is called for each request, so it should be quick, and
    /// what it gives may change.
    pub fn of<F: Future<Output = Vec<Listing>> + Send + 'static>(
        list: impl Fn() -> F + Send + Sync + 'static,
    ) -> Self {
        Self::with(Outboxes::Many(Box::new(move || list().boxed())))
    }

    fn with(outboxes: Outboxes) -> Self {
        Self { outboxes, name: "outbox".to_owned(), unnamed_token: None, tokens: Vec::new(), mask: None }
    }

    /// The name in its title.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Lets whoever gives this token do everything, under the name `token`. An empty token is none.
    pub fn token(self, token: impl Into<String>) -> Self {
        Self { unnamed_token: Some(Token::new(token, User::operator("token"))), ..self }
    }

    /// Adds a token that says who its holder is, and what they may do.
    pub fn named_token(mut self, token: Token) -> Self {
        self.tokens.push(token);
        self
    }

    /// Rewrites keys and errors before users see them, except in a row that is revealed. Visitors see neither.
    pub fn mask(self, mask: impl Fn(Sensitive, &str) -> String + Send + Sync + 'static) -> Self {
        Self { mask: Some(Box::new(mask)), ..self }
    }

    /// The router, which works under any prefix. While it lives, a task samples the backlog for the
    /// charts; call this inside a Tokio runtime.
    pub fn into_router<S: Clone + Send + Sync + 'static>(self) -> Router<S> {
        let Self { outboxes, name, unnamed_token, mut tokens, mask } = self;
        let list = match outboxes {
            Outboxes::Many(list) => list,
            Outboxes::One(admin) => {
                let only = Listing::new(&name, admin);
                Box::new(move || std::future::ready(vec![only.clone()]).boxed())
            }
        };
        tokens.extend(unnamed_token);
        let site = Arc::new(Site {
            sessions: Sessions::new(&name),
            name,
            fleet: Watch::new(list),
            tokens,
            mask,
            deeds: Deeds::default(),
            confirmations: Confirmations::default(),
        });
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(watch::keep_reading(Arc::downgrade(&site)));
        }
        Router::new()
            .route("/", get(routes::show).post(act::act))
            .layer(axum::middleware::map_response(headers::harden))
            .with_state(site)
    }
}

impl fmt::Debug for Dashboard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dashboard").field("name", &self.name).finish_non_exhaustive()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
