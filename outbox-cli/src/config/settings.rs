//! All the settings of one outbox or consumer.

use anyhow::Result;
use serde::Deserialize;
use txoutbox::postgres::Adoption;

use super::groups::{Capture, Cleanup, Delivery, Lifetime, Publishing, Receiving, Serving, Shape, Target};
use super::sections::{Http, Nats, RabbitMq, Route};
use crate::error::usage;
use crate::secrets::Secret;
use crate::values;

#[derive(Clone, PartialEq, Deserialize)]
pub(crate) struct Settings {
    #[serde(flatten)]
    pub target: Target,
    #[serde(flatten)]
    pub publishing: Publishing,
    #[serde(flatten)]
    pub delivery: Delivery,
    #[serde(flatten)]
    pub capture: Capture,
    #[serde(flatten)]
    pub shape: Shape,
    #[serde(flatten)]
    pub cleanup: Cleanup,
    #[serde(flatten)]
    pub lifetime: Lifetime,
    #[serde(flatten)]
    pub serving: Serving,
    #[serde(flatten)]
    pub receiving: Receiving,
    pub kafka: Option<toml::Table>,
    pub http: Option<Http>,
    pub nats: Option<Nats>,
    pub rabbitmq: Option<RabbitMq>,
    pub routes: Option<Vec<Route>>,
    /// The keys that no group took. serde cannot refuse them beside `flatten`, so the file's reader does.
    #[serde(flatten)]
    pub(super) unknown: toml::Table,
}

impl Settings {
    pub(crate) fn name(&self) -> &str {
        self.target.name.as_deref().or(self.target.table.as_deref()).unwrap_or("outbox")
    }

    pub(crate) fn consumer(&self) -> Option<&str> {
        self.target.consumer.as_deref()
    }

    /// The table, if it stands for many.
    pub(crate) fn pattern(&self) -> Option<&str> {
        self.target.table.as_deref().map(str::trim).filter(|table| table.contains('*'))
    }

    pub(crate) fn until_empty(&self) -> bool {
        self.lifetime.until_empty == Some(true)
    }

    /// A route for any topic, with the file's broker sections.
    pub(crate) fn route_to(&self, url: &Secret) -> Route {
        let Self { kafka, http, nats, rabbitmq, .. } = self.clone();
        Route { topics: vec!["*".to_owned()], publish: url.clone(), kafka, http, nats, rabbitmq }
    }

    /// How to read a table of another shape.
    pub(crate) fn adoption(&self, table: &str) -> Result<Adoption> {
        let mut adoption = Adoption::new(table);
        for text in self.shape.map.iter().flatten() {
            let (field, column) = values::mapping(text).map_err(|cause| usage(format!("--map: {cause}")))?;
            adoption = adoption.map(field, column);
        }
        if self.shape.preset.is_some() {
            adoption = adoption.debezium();
        }
        Ok(if self.shape.skip_existing == Some(true) { adoption.skip_existing() } else { adoption })
    }
}
