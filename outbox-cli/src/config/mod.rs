//! A relay's options. Flags come first, then `OUTBOX_*` variables, then the config file.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use clap::builder::BoolishValueParser;
use serde::Deserialize;
use txoutbox::postgres::Adoption;

mod credentials;
mod file;

pub(crate) use self::file::Entries;
use crate::secrets::{self, Secret};
use crate::usage;
use crate::values::{self, AfterPublish, Converter, Masked, OnDead, Preset, Source, Start};

#[derive(Clone, PartialEq, Default, clap::Args, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(crate) struct Settings {
    #[arg(skip)]
    pub name: Option<String>,
    #[arg(skip)]
    pub database: Option<Secret>,
    #[arg(skip)]
    #[serde(alias = "database-password")]
    pub database_password: Option<Secret>,
    #[arg(skip)]
    pub table: Option<String>,
    /// kafka://, nats://, amqp://, redis://, sns://, sqs://, http(s)://, inbox:CONSUMER,… or stdout:
    #[arg(long, value_name = "URL", env = "OUTBOX_PUBLISH", hide_env_values = true)]
    pub publish: Option<Secret>,
    /// Send the outbox's name with each event, in this header
    #[arg(long, value_name = "NAME", env = "OUTBOX_OUTBOX_HEADER")]
    #[serde(alias = "outbox-header")]
    pub outbox_header: Option<String>,
    /// Send the time of the enqueue with each event, in the header event-time
    #[arg(long, env = "OUTBOX_TIME_HEADER", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0, default_missing_value = "true")]
    #[serde(alias = "time-header")]
    pub time_header: Option<bool>,
    /// Send CloudEvents in binary mode, from this source, such as /shop
    #[arg(long, value_name = "SOURCE", env = "OUTBOX_CLOUDEVENTS")]
    pub cloudevents: Option<String>,
    /// Publish a copy of each dead message to this topic
    #[arg(long, value_name = "TOPIC", env = "OUTBOX_DEAD_LETTER_TOPIC")]
    #[serde(alias = "dead-letter-topic")]
    pub dead_letter_topic: Option<String>,
    /// How long others wait before they take over from a relay that died [default: 10s]
    #[arg(long, value_name = "D", env = "OUTBOX_LEASE", value_parser = values::duration)]
    #[serde(deserialize_with = "values::file_duration")]
    pub lease: Option<Duration>,
    /// How long a publish may take [default: 30s]
    #[arg(long, value_name = "D", env = "OUTBOX_PUBLISH_TIMEOUT", value_parser = values::duration)]
    #[serde(alias = "publish-timeout", deserialize_with = "values::file_duration")]
    pub publish_timeout: Option<Duration>,
    /// Make a message dead at its Nth failure [default: never]
    #[arg(long, value_name = "N", env = "OUTBOX_MAX_ATTEMPTS")]
    #[serde(alias = "max-attempts")]
    pub max_attempts: Option<u32>,
    /// Whether a dead message holds its key [default: hold]
    #[arg(long, env = "OUTBOX_ON_DEAD", ignore_case = true)]
    #[serde(alias = "on-dead")]
    pub on_dead: Option<OnDead>,
    /// What becomes of a published row [default: mark]
    #[arg(long, env = "OUTBOX_AFTER_PUBLISH", ignore_case = true)]
    #[serde(alias = "after-publish")]
    pub after_publish: Option<AfterPublish>,
    /// How long published rows are kept, or `forever` [default: 7d]
    #[arg(long, value_name = "D", env = "OUTBOX_RETENTION", value_parser = values::retention)]
    #[serde(deserialize_with = "values::file_retention")]
    pub retention: Option<Duration>,
    /// How long inbox markers are kept [default: forever]
    #[arg(long, value_name = "D", env = "OUTBOX_INBOX_RETENTION", value_parser = values::retention)]
    #[serde(alias = "inbox-retention", deserialize_with = "values::file_retention")]
    pub inbox_retention: Option<Duration>,
    /// How long a version gate that has not moved is kept [default: forever]
    #[arg(long, value_name = "D", env = "OUTBOX_VERSION_RETENTION", value_parser = values::retention)]
    #[serde(alias = "version-retention", deserialize_with = "values::file_retention")]
    pub version_retention: Option<Duration>,
    /// Poll the table, or read PostgreSQL's log [default: poll]
    #[arg(long, env = "OUTBOX_SOURCE", ignore_case = true)]
    pub source: Option<Source>,
    /// With --source cdc: also read this table of another shape
    #[arg(long, value_name = "NAME", env = "OUTBOX_SOURCE_TABLE")]
    #[serde(alias = "source-table")]
    pub source_table: Option<String>,
    /// With --source-table: take a field from a column, as `adopt` does
    #[arg(long, value_name = "FIELD=COLUMN", env = "OUTBOX_MAP", value_delimiter = ',')]
    pub map: Option<Vec<String>>,
    /// With --source-table: leave out the rows that are in it when the slot is made
    #[arg(long, env = "OUTBOX_SKIP_EXISTING", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0, default_missing_value = "true")]
    #[serde(alias = "skip-existing")]
    pub skip_existing: Option<bool>,
    /// Publish as this tool did
    #[arg(long, env = "OUTBOX_PRESET", ignore_case = true)]
    pub preset: Option<Preset>,
    /// With --preset debezium: the converter that its consumers expect [default: string]
    #[arg(long, env = "OUTBOX_CONVERTER", ignore_case = true)]
    pub converter: Option<Converter>,
    /// Send a busy key to Kafka in transactions; every consumer must read only committed messages
    #[arg(long, env = "OUTBOX_HOT_KEY_TRANSACTIONS", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0, default_missing_value = "true")]
    #[serde(alias = "hot-key-transactions")]
    pub hot_key_transactions: Option<bool>,
    /// Run even where ids may not rise in commit order, because you have made sure that they do
    #[arg(long, env = "OUTBOX_TRUST_ID_ORDER", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0, default_missing_value = "true")]
    #[serde(alias = "trust-id-order")]
    pub trust_id_order: Option<bool>,
    /// The longest wait between polls [default: 25ms]
    #[arg(long, value_name = "D", env = "OUTBOX_POLL_INTERVAL", value_parser = values::duration)]
    #[serde(alias = "poll-interval", deserialize_with = "values::file_duration")]
    pub poll_interval: Option<Duration>,
    /// Also wake at PostgreSQL's notifications; see `outbox notify`
    #[arg(long, env = "OUTBOX_NOTIFY", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0, default_missing_value = "true")]
    pub notify: Option<bool>,
    /// The most rows in memory [default: 8192]
    #[arg(long, value_name = "N", env = "OUTBOX_WINDOW")]
    pub window: Option<usize>,
    /// The most bytes of payloads and headers in memory [default: 16777216]
    #[arg(long, value_name = "N", env = "OUTBOX_WINDOW_BYTES")]
    #[serde(alias = "window-bytes")]
    pub window_bytes: Option<usize>,
    /// How long a stopping relay waits for messages in flight [default: 5s]
    #[arg(long, value_name = "D", env = "OUTBOX_SHUTDOWN_GRACE", value_parser = values::duration)]
    #[serde(alias = "shutdown-grace", deserialize_with = "values::file_duration")]
    pub shutdown_grace: Option<Duration>,
    /// Exit once only dead rows, rows held behind them and future rows remain
    #[arg(long, env = "OUTBOX_UNTIL_EMPTY", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0, default_missing_value = "true")]
    #[serde(alias = "until-empty")]
    pub until_empty: Option<bool>,
    /// With --until-empty: stop after this long, and exit with 1
    #[arg(long, value_name = "D", env = "OUTBOX_MAX_RUNTIME", value_parser = values::duration)]
    #[serde(alias = "max-runtime", deserialize_with = "values::file_duration")]
    pub max_runtime: Option<Duration>,
    /// Serve /metrics, /healthz, /readyz and the dashboard, on host:port
    #[arg(long, value_name = "ADDR", env = "OUTBOX_LISTEN")]
    pub listen: Option<String>,
    /// Lets whoever gives it reveal payloads and repair rows; prefer the variable to the flag
    #[arg(long, value_name = "TOKEN", env = "OUTBOX_DASHBOARD_TOKEN", hide_env_values = true)]
    #[serde(alias = "dashboard-token")]
    pub dashboard_token: Option<Secret>,
    /// Hide keys or errors from the dashboard's users too; visitors never see them
    #[arg(long, value_name = "WHAT", env = "OUTBOX_MASK", value_delimiter = ',', ignore_case = true)]
    pub mask: Option<Vec<Masked>>,
    #[arg(skip)]
    #[serde(alias = "dashboard-tokens")]
    pub dashboard_tokens: Option<Vec<NamedToken>>,
    #[arg(skip)]
    pub consumer: Option<String>,
    #[arg(skip)]
    pub from: Option<Secret>,
    #[arg(skip)]
    pub topics: Option<Vec<String>>,
    #[arg(skip)]
    pub start: Option<Start>,
    #[arg(skip)]
    #[serde(alias = "id-header")]
    pub id_header: Option<String>,
    #[arg(skip)]
    pub concurrency: Option<usize>,
    #[arg(skip)]
    pub backlog: Option<u64>,
    #[arg(skip)]
    #[serde(alias = "hard-backlog")]
    pub hard_backlog: Option<u64>,
    #[arg(skip)]
    #[serde(alias = "hard-backlog-bytes")]
    pub hard_backlog_bytes: Option<u64>,
    #[arg(skip)]
    pub kafka: Option<toml::Table>,
    #[arg(skip)]
    pub http: Option<Http>,
    #[arg(skip)]
    pub nats: Option<Nats>,
    #[arg(skip)]
    pub rabbitmq: Option<RabbitMq>,
    #[arg(skip)]
    pub routes: Option<Vec<Route>>,
    #[arg(skip)]
    pub outboxes: Vec<Settings>,
    #[arg(skip)]
    pub consumers: Vec<Settings>,
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub(crate) struct NamedToken {
    pub name: String,
    pub token: Secret,
    #[serde(default, alias = "read-only")]
    pub read_only: bool,
}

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

/// Each is PEM.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub(crate) struct Tls {
    pub ca: Secret,
    pub certificate: Option<Secret>,
    pub key: Option<Secret>,
}

impl Settings {
    pub(crate) fn name(&self) -> &str {
        self.name.as_deref().or(self.table.as_deref()).unwrap_or("outbox")
    }

    /// The table, if it stands for many.
    pub(crate) fn pattern(&self) -> Option<&str> {
        self.table.as_deref().map(str::trim).filter(|table| table.contains('*'))
    }

    /// A route for any topic, with the file's broker sections.
    pub(crate) fn route_to(&self, url: &Secret) -> Route {
        let Self { kafka, http, nats, rabbitmq, .. } = self.clone();
        Route { topics: vec!["*".to_owned()], publish: url.clone(), kafka, http, nats, rabbitmq }
    }

    /// How to read a table of another shape.
    pub(crate) fn adoption(&self, table: &str) -> Result<Adoption> {
        let mut adoption = Adoption::new(table);
        for text in self.map.iter().flatten() {
            let (field, column) = values::mapping(text).map_err(|cause| usage(format!("--map: {cause}")))?;
            adoption = adoption.map(field, column);
        }
        if self.preset.is_some() {
            adoption = adoption.debezium();
        }
        Ok(if self.skip_existing == Some(true) { adoption.skip_existing() } else { adoption })
    }
}
