//! What the dashboard shows of the config file's entries.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Result, ensure};
use axum::Router;
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::{any, get};
use parking_lot::Mutex;
use tower_service::Service;
use txoutbox::admin::Actor;
use txoutbox::dashboard::{Dashboard, Listing, Sensitive, Token, User};
use txoutbox::{Admin, Reading};

use super::search::{Matches, Search};
use crate::config::Settings;
use crate::database::{Database, Purpose, shard_and_table};
use crate::error::usage;
use crate::values::Masked;

/// An entry as it is at the time of a request.
pub(super) struct Shown {
    pages: Arc<Pages>,
    matches: Matches,
}

impl Shown {
    pub(super) fn new(pages: &Arc<Pages>, search: Option<&Search>) -> Self {
        Self { pages: Arc::clone(pages), matches: search.map(Search::matches).unwrap_or_default() }
    }
}

pub(super) struct Pages {
    pub settings: Settings,
    pub database: Database,
    /// The admin of each table. The dashboard keeps its charts for as long as it is given the same one.
    admins: Mutex<HashMap<String, Arc<dyn Admin>>>,
    has_logged: AtomicBool,
}

impl Pages {
    pub(super) async fn new(settings: &Settings) -> Result<Self> {
        let database = Database::open_for(Purpose::Pages, settings).await?;
        let pages = Self {
            settings: settings.clone(),
            database,
            admins: Mutex::default(),
            has_logged: AtomicBool::new(false),
        };
        pages.tokens().await?;
        Ok(pages)
    }

    async fn tokens(&self) -> Result<Vec<Token>> {
        let serving = &self.settings.serving;
        let unnamed = serving.dashboard_token.iter().map(|token| (token, "token", false));
        let named =
            serving.dashboard_tokens.iter().flatten().map(|one| (&one.token, &*one.name, one.read_only));
        let mut read: Vec<(String, User)> = Vec::new();
        for (token, name, read_only) in unnamed.chain(named) {
            Actor::new(name).check().map_err(|error| usage(format!("in dashboard_tokens: {error}")))?;
            let secret = token.read_even_if_empty(Reading::Routine).await?.trim().to_owned();
            ensure!(
                secret.is_empty() || read.iter().all(|(other, _)| *other != secret),
                usage(format!("the dashboard's token of {name:?} is another's too; give each its own"))
            );
            read.push((secret, if read_only { User::reader(name) } else { User::operator(name) }));
        }
        Ok(read.into_iter().map(|(secret, user)| Token::new(secret, user)).collect())
    }

    /// Reads the tokens, and logs the first of a series of failures.
    async fn tokens_if_readable(&self) -> Option<Vec<Token>> {
        let tokens = self.tokens().await;
        let has_logged = self.has_logged.swap(tokens.is_err(), Relaxed);
        if let Err(error) = &tokens
            && !has_logged
        {
            tracing::error!(
                error = format!("{error:#}"),
                "cannot read the dashboard's tokens; it is read-only meanwhile"
            );
        }
        tokens.ok()
    }

    /// The consumers in its tables that are entries themselves, and so have listings of their own.
    fn consumers_listed_apart(&self, all: &[Shown]) -> Vec<String> {
        let own = &self.settings.target;
        let targets = all.iter().map(|other| &other.pages.settings.target);
        let sharing = targets.filter(|other| other.database == own.database && other.table == own.table);
        sharing.filter_map(|other| other.consumer.clone()).collect()
    }

    fn admin(&self, table: &str) -> Result<Arc<dyn Admin>> {
        let mut admins = self.admins.lock();
        if let Some(admin) = admins.get(table) {
            return Ok(Arc::clone(admin));
        }
        let admin = match self.settings.pattern() {
            Some(_) => self.database.with_table(table)?.table.admin(self.settings.consumer()),
            None => self.database.table.admin(self.settings.consumer()),
        };
        admins.insert(table.to_owned(), Arc::clone(&admin));
        Ok(admin)
    }

    /// `all` has every entry, this one too.
    async fn listings(&self, matches: &Matches, all: &[Shown]) -> Vec<Listing> {
        let tokens = self.tokens_if_readable().await;
        let listed_apart = self.consumers_listed_apart(all);
        let listing = |name: &str, table: &str| {
            let listing = match self.admin(table) {
                Ok(admin) => Listing::new(name, admin),
                Err(error) => return Listing::unreadable(name, error.to_string()),
            };
            let listing =
                listing.link(format!("outboxes/{}", encoded(name))).without_consumers(listed_apart.clone());
            match &tokens {
                Some(tokens) => listing.tokens(tokens.clone()),
                None => listing.problem("the dashboard's tokens cannot be read; see the log"),
            }
        };
        let Some(pattern) = self.settings.pattern() else { return vec![listing(self.settings.name(), "")] };

        let prefix = match &self.settings.target.name {
            Some(name) if all.len() > 1 => format!("{name}."),
            _ => String::new(),
        };
        let mut listings = Vec::new();
        // Visitors see the problem, so the server's own words go only to the log.
        if matches.succeeded == Some(false) {
            listings.push(Listing::unreadable(
                format!("{prefix}{pattern}"),
                "cannot search for outboxes; see the log",
            ));
        }
        let found = HashSet::<&String>::from_iter(&matches.tables);
        self.admins.lock().retain(|table, _| found.contains(table));
        for table in &matches.tables {
            listings
                .push(listing(&format!("{prefix}{table}"), table).sleeps(shard_and_table(table).is_none()));
        }
        listings
    }
}

/// The dashboard at `/`, and each outbox's part of it at `/outboxes/NAME`.
pub(super) fn routes(process: &Settings, entries: impl Fn() -> Vec<Shown> + Send + Sync + 'static) -> Router {
    let list = move || {
        let all = entries();
        async move {
            let mut listings = Vec::new();
            for shown in &all {
                listings.extend(shown.pages.listings(&shown.matches, &all).await);
            }
            listings
        }
    };
    let mut dashboard = Dashboard::of(list);
    if let Some(masked) = process.serving.mask.clone() {
        dashboard = dashboard.mask(move |kind, text| {
            let is_shown = match kind {
                Sensitive::Key => !masked.contains(&Masked::Key),
                Sensitive::Error => !masked.contains(&Masked::Error),
                _ => false,
            };
            if is_shown { text } else { "(masked)" }.to_owned()
        });
    }
    let dashboard: Router = dashboard.into_router();
    let without_slash = async |request: Request| {
        Redirect::permanent(&format!("../{}", request.uri().path().rsplit('/').nth(1).unwrap_or_default()))
    };
    Router::new()
        .route("/outboxes/{name}", any(named))
        .route("/outboxes/{name}/", get(without_slash))
        .with_state(dashboard.clone())
        .merge(dashboard)
}

fn encoded(name: &str) -> String {
    url::form_urlencoded::byte_serialize(name.as_bytes()).collect::<String>().replace('+', "%20")
}

/// An `outbox` in the query comes later, and wins. The overview's links hold only at the top.
async fn named(
    State(mut dashboard): State<Router>,
    Path(name): Path<String>,
    mut request: Request,
) -> Response {
    if request.uri().query() == Some("outbox=") {
        return Redirect::to("../?outbox=").into_response();
    }
    let name = encoded(&name);
    let Ok(uri) = format!("/?outbox={name}&{}", request.uri().query().unwrap_or_default()).parse() else {
        return StatusCode::NOT_FOUND.into_response();
    };
    *request.uri_mut() = uri;
    dashboard.call(request).await.into_response()
}
