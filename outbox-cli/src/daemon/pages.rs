//! What the dashboard shows of the config file's entries.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, ensure};
use axum::Router;
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::{any, get};
use tower_service::Service;
use txoutbox::admin::Actor;
use txoutbox::dashboard::{Dashboard, Listing, Sensitive, Token, User};
use txoutbox::{Admin, Reading};

use crate::config::Settings;
use crate::database::Database;
use crate::pools::{Purpose, shard_and_table};
use crate::usage;
use crate::values::Masked;

/// The outboxes that match a pattern, or why the last search failed.
#[derive(Clone, Default)]
pub(super) struct Matches {
    pub tables: Vec<String>,
    pub fault: Option<String>,
}

pub(super) struct Pages {
    pub settings: Settings,
    pub database: Database,
    /// By table. The dashboard keeps its charts for as long as it is given the same.
    admins: Mutex<HashMap<String, Arc<dyn Admin>>>,
    has_logged: AtomicBool,
}

impl Pages {
    pub(super) async fn new(settings: &Settings) -> Result<Self> {
        let database = Database::open_for(Purpose::Pages, settings).await?;
        let (admins, has_logged) = Default::default();
        let pages = Self { settings: settings.clone(), database, admins, has_logged };
        pages.tokens().await.map(|_| pages)
    }

    async fn tokens(&self) -> Result<Vec<Token>> {
        let unnamed = self.settings.dashboard_token.iter().map(|token| (token, "token", false));
        let named = self
            .settings
            .dashboard_tokens
            .iter()
            .flatten()
            .map(|one| (&one.token, &*one.name, one.read_only));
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

    /// `others` are all the entries, this one too.
    async fn listings(&self, matches: Matches, others: &[&Self]) -> Vec<Listing> {
        let tokens = self.tokens().await;
        if let (Err(error), false) = (&tokens, self.has_logged.swap(tokens.is_err(), Relaxed)) {
            tracing::error!(
                error = format!("{error:#}"),
                "cannot read the dashboard's tokens; it is read-only meanwhile"
            );
        }
        let problem =
            tokens.is_err().then(|| "the dashboard's tokens cannot be read; see the log".to_owned());
        let (settings, tokens) = (&self.settings, tokens.unwrap_or_default());
        let shares_the_tables = |other: &&&Self| {
            (&other.settings.database, &other.settings.table) == (&settings.database, &settings.table)
        };
        let listed_apart = Vec::from_iter(
            others.iter().filter(shares_the_tables).filter_map(|other| other.settings.consumer.clone()),
        );
        let listing = |name: String, admin, problem| {
            Listing::new(&name, admin)
                .link(format!("outboxes/{}", encoded(&name)))
                .tokens(tokens.clone())
                .without_consumers(listed_apart.clone())
                .problem(problem)
        };

        let mut admins = self.admins.lock().unwrap_or_else(PoisonError::into_inner);
        let mut former = std::mem::take(&mut *admins);
        let mut admin_of = |table: &str, database: &dyn Fn() -> Result<Database>| -> Result<_> {
            let admin = former
                .remove(table)
                .map_or_else(|| database().map(|found| found.admin_of(settings.consumer.as_deref())), Ok)?;
            admins.insert(table.to_owned(), Arc::clone(&admin));
            Ok(admin)
        };
        let Some(pattern) = settings.pattern() else {
            return Vec::from_iter(
                admin_of("", &|| Ok(self.database.clone()))
                    .map(|admin| listing(settings.name().to_owned(), admin, problem)),
            );
        };
        let prefix = settings
            .name
            .as_ref()
            .filter(|_| others.len() > 1)
            .map(|name| format!("{name}."))
            .unwrap_or_default();
        let mut all = Vec::from_iter(
            matches.fault.map(|fault| Listing::unreadable(format!("{prefix}{pattern}"), fault)),
        );
        all.extend(matches.tables.iter().map(|table| {
            let name = format!("{prefix}{table}");
            match admin_of(table, &|| self.database.with_table(table)) {
                Ok(admin) => listing(name, admin, problem.clone()).sleeps(shard_and_table(table).is_none()),
                Err(error) => Listing::unreadable(name, error.to_string()),
            }
        }));
        all
    }
}

/// The dashboard at `/`, and each outbox's part of it at `/outboxes/NAME`.
pub(super) fn routes(
    process: &Settings,
    entries: impl Fn() -> Vec<(Arc<Pages>, Matches)> + Send + Sync + 'static,
) -> Router {
    let list = move || {
        let (pages, matches): (Vec<_>, Vec<_>) = entries().into_iter().unzip();
        async move {
            let (all, mut listings) = (Vec::from_iter(pages.iter().map(|pages| &**pages)), Vec::new());
            for (pages, matches) in all.iter().zip(matches) {
                listings.extend(pages.listings(matches, &all).await);
            }
            listings
        }
    };
    let mut dashboard = Dashboard::of(list);
    if let Some(masked) = process.mask.clone() {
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
