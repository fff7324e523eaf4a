//! An entry's dashboards. Each samples its backlog while it exists, so a pattern's are made when they are visited.

use std::collections::VecDeque;

use anyhow::Result;
use axum::Router;
use tokio::sync::Mutex;
use txoutbox::Reading;
use txoutbox::dashboard::Dashboard;

use crate::config::Settings;
use crate::database::Database;

const MOST_KEPT: usize = 8;

type TableAndToken = (Option<String>, String);

pub(super) struct Pages {
    settings: Settings,
    /// Its own connection, so that slow pages cannot starve the relay. More could take all that the server allows.
    database: Database,
    /// The oldest first.
    kept: Mutex<VecDeque<(TableAndToken, Router)>>,
}

impl Pages {
    pub(super) async fn new(settings: &Settings) -> Result<Self> {
        let database = Database::with_pool_of(1, settings, false).await?;
        let pages = Self { settings: settings.clone(), database, kept: Mutex::default() };
        pages.token().await?;
        if settings.pattern().is_none() {
            drop(pages.of(None).await?);
        }
        Ok(pages)
    }

    async fn token(&self) -> Result<String> {
        let Some(token) = &self.settings.dashboard_token else { return Ok(String::new()) };
        token.read(Reading::Routine).await
    }

    /// The dashboard of the entry's own table, or of one that its pattern has found.
    pub(super) async fn of(&self, table: Option<&str>) -> Result<Router> {
        let mut kept = self.kept.lock().await;
        let key = (table.map(str::to_owned), self.token().await?);
        if let Some((_, router)) = kept.iter().find(|(have, _)| *have == key) {
            return Ok(router.clone());
        }
        let consumer = self.settings.consumer.as_deref();
        let database = table.map_or(Ok(self.database.clone()), |table| self.database.with_table(table))?;
        let dashboard = Dashboard::new(database.admin_of(consumer))
            .name(table.or(consumer).unwrap_or(self.settings.name()));
        let router: Router = dashboard.token(&key.1).into_router();
        kept.retain(|((_, token), _)| *token == key.1);
        if kept.len() == MOST_KEPT {
            kept.pop_front();
        }
        kept.push_back((key, router.clone()));
        Ok(router)
    }

    pub(super) async fn close(&self) {
        self.kept.lock().await.clear();
        self.database.close().await;
    }
}
