//! The routes and the brokers' sections, which only the config file has.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::secrets::{self, Secret};

/// A route's own broker settings replace the file's.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
#[cfg_attr(
    not(all(feature = "kafka", feature = "nats", feature = "rabbitmq")),
    allow(dead_code, reason = "one file suits builds with fewer brokers")
)]
pub(crate) struct Route {
    pub topics: Vec<String>,
    pub publish: Secret,
    pub kafka: Option<toml::Table>,
    pub http: Option<Http>,
    pub nats: Option<Nats>,
    pub rabbitmq: Option<RabbitMq>,
}

#[derive(Clone, PartialEq, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(crate) struct Http {
    #[serde(deserialize_with = "secrets::credential")]
    pub bearer_token: Option<Secret>,
    pub headers: BTreeMap<String, Secret>,
    #[serde(deserialize_with = "secrets::credential")]
    pub signing_secret: Option<Secret>,
    pub concurrency: Option<usize>,
    pub rejecting: Option<Vec<u16>>,
    pub tls: Option<Tls>,
}

#[derive(Clone, PartialEq, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(crate) struct Nats {
    #[serde(deserialize_with = "secrets::credential")]
    pub token: Option<Secret>,
    #[serde(deserialize_with = "secrets::credential")]
    pub nkey: Option<Secret>,
    #[serde(deserialize_with = "secrets::credential")]
    pub credentials: Option<Secret>,
    pub tls: Option<Tls>,
}

#[derive(Clone, PartialEq, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(crate) struct RabbitMq {
    pub exchange: Option<String>,
    pub tls: Option<Tls>,
}

/// The fields hold PEM.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub(crate) struct Tls {
    pub ca: Secret,
    pub certificate: Option<Secret>,
    pub key: Option<Secret>,
}
