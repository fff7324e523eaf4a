//! The builder of a dashboard's router.

use std::fmt;
use std::sync::Arc;

use axum::Router;
use axum::routing::get;
use txoutbox_core::Admin;
use txoutbox_core::futures::FutureExt;

use crate::confirmations::Confirmations;
use crate::jobs::Jobs;
use crate::listing::Listing;
use crate::masking::{Mask, Sensitive};
use crate::session::Sessions;
use crate::site::Site;
use crate::user::{Token, User};
use crate::watch::{self, List, Watch};
use crate::{act, headers, routes};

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
            fleet: Arc::new(Watch::new(list)),
            tokens,
            mask,
            jobs: Jobs::default(),
            confirmations: Confirmations::default(),
        });
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(watch::keep_reading(Arc::downgrade(&site.fleet)));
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
