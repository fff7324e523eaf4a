//! The settings. Each field is at once a flag, an `OUTBOX_*` variable and a key of the config file.
//!
//! To add one, give it a field in its group, and read it where it applies. It is an `Option` with no default of clap's,
//! so that a flag which is not given leaves the file's value alone. `#[arg(skip)]` keeps it to the file.

use clap::Args;
use clap::builder::BoolishValueParser;
use serde::{Deserialize, Serialize};

use crate::secrets::Secret;
use crate::values::{
    AfterPublish, Converter, Masked, OnDead, OnGap, Period, Preset, Retention, Source, Start,
};

pub(crate) const GLOBAL: &str = "Options of every command";

/// The outbox or the consumer that a command works on.
#[derive(Clone, PartialEq, Args, Serialize, Deserialize)]
pub(crate) struct Target {
    /// postgres://, mysql:// or sqlite:// [default: DATABASE_URL]
    #[arg(long, global = true, help_heading = GLOBAL, value_name = "URL", env = "OUTBOX_DATABASE", hide_env_values = true)]
    pub database: Option<Secret>,
    /// The outbox table, as name or schema.name; each * matches any text [default: outbox]
    #[arg(long, global = true, help_heading = GLOBAL, value_name = "NAME", env = "OUTBOX_TABLE")]
    pub table: Option<String>,
    /// The consumer to run, or whose events to work on instead of the outbox's
    #[arg(long, global = true, help_heading = GLOBAL, value_name = "NAME", env = "OUTBOX_CONSUMER")]
    pub consumer: Option<String>,
    /// It labels logs and metrics.
    #[arg(skip)]
    pub name: Option<String>,
    /// It takes the place of the password in the URL.
    #[arg(skip)]
    pub database_password: Option<Secret>,
}

/// Where events go, and in what form.
#[derive(Clone, PartialEq, Args, Serialize, Deserialize)]
pub(crate) struct Publishing {
    /// kafka://, nats://, amqp://, redis://, sns://, sqs://, http(s)://, inbox:CONSUMER,… or stdout:
    #[arg(long, value_name = "URL", env = "OUTBOX_PUBLISH", hide_env_values = true)]
    pub publish: Option<Secret>,
    /// Send the outbox's name with each event, in this header
    #[arg(long, value_name = "NAME", env = "OUTBOX_OUTBOX_HEADER")]
    pub outbox_header: Option<String>,
    /// Send the time of the enqueue with each event, in the header event-time
    #[arg(long, env = "OUTBOX_TIME_HEADER", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0, default_missing_value = "true")]
    pub time_header: Option<bool>,
    /// Send CloudEvents in binary mode, from this source, such as /shop
    #[arg(long, value_name = "SOURCE", env = "OUTBOX_CLOUDEVENTS")]
    pub cloudevents: Option<String>,
    /// With --preset debezium: the converter that its consumers expect [default: string]
    #[arg(long, env = "OUTBOX_CONVERTER", ignore_case = true)]
    pub converter: Option<Converter>,
    /// Send a busy key to Kafka in transactions; every consumer must read only committed messages
    #[arg(long, env = "OUTBOX_HOT_KEY_TRANSACTIONS", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0, default_missing_value = "true")]
    pub hot_key_transactions: Option<bool>,
    /// Publish a copy of each dead message to this topic
    #[arg(long, value_name = "TOPIC", env = "OUTBOX_DEAD_LETTER_TOPIC")]
    pub dead_letter_topic: Option<String>,
}

/// How a relay or a consumer works through its rows.
#[derive(Clone, PartialEq, Args, Serialize, Deserialize)]
pub(crate) struct Delivery {
    /// How long others wait before they take over from a relay that died [default: 10s]
    #[arg(long, value_name = "D", env = "OUTBOX_LEASE")]
    pub lease: Option<Period>,
    /// How long a publish may take [default: 30s]
    #[arg(long, value_name = "D", env = "OUTBOX_PUBLISH_TIMEOUT")]
    pub publish_timeout: Option<Period>,
    /// Make a message dead at its Nth failure [default: never]
    #[arg(long, value_name = "N", env = "OUTBOX_MAX_ATTEMPTS")]
    pub max_attempts: Option<u32>,
    /// Whether a dead message holds its key [default: hold]
    #[arg(long, env = "OUTBOX_ON_DEAD", ignore_case = true)]
    pub on_dead: Option<OnDead>,
    /// The longest wait between polls [default: 25ms]
    #[arg(long, value_name = "D", env = "OUTBOX_POLL_INTERVAL")]
    pub poll_interval: Option<Period>,
    /// The most rows in memory [default: 8192]
    #[arg(long, value_name = "N", env = "OUTBOX_WINDOW")]
    pub window: Option<usize>,
    /// The most bytes of payloads and headers in memory [default: 16777216]
    #[arg(long, value_name = "N", env = "OUTBOX_WINDOW_BYTES")]
    pub window_bytes: Option<usize>,
    /// How long a stopping relay waits for messages in flight [default: 5s]
    #[arg(long, value_name = "D", env = "OUTBOX_SHUTDOWN_GRACE")]
    pub shutdown_grace: Option<Period>,
    /// Run even where ids may not rise in commit order, because you have made sure that they do
    #[arg(long, env = "OUTBOX_TRUST_ID_ORDER", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0, default_missing_value = "true")]
    pub trust_id_order: Option<bool>,
}

/// How a relay reads its outbox.
#[derive(Clone, PartialEq, Args, Serialize, Deserialize)]
pub(crate) struct Capture {
    /// Poll the table, or read PostgreSQL's log [default: poll]
    #[arg(long, env = "OUTBOX_SOURCE", ignore_case = true)]
    pub source: Option<Source>,
    /// With --source cdc: also read this table of another shape
    #[arg(long, value_name = "NAME", env = "OUTBOX_SOURCE_TABLE")]
    pub source_table: Option<String>,
    /// Also wake at PostgreSQL's notifications; see `outbox notify`
    #[arg(long, env = "OUTBOX_NOTIFY", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0, default_missing_value = "true")]
    pub notify: Option<bool>,
    /// Tell each event which ones of its key came before it, so that our consumer keeps their order [default: true]
    #[arg(long, env = "OUTBOX_LINKS", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, default_missing_value = "true", value_name = "true|false")]
    pub links: Option<bool>,
    /// What becomes of a published row [default: mark]
    #[arg(long, env = "OUTBOX_AFTER_PUBLISH", ignore_case = true)]
    pub after_publish: Option<AfterPublish>,
}

/// How to read a table of another shape.
#[derive(Clone, PartialEq, Args, Serialize, Deserialize)]
pub(crate) struct Shape {
    /// Take a field from a column: topic, message_key, order_key, event_id, event_type, headers,
    /// payload, id, created_at, published_at, waiting or deliver_at. For COLUMN, 'TEXT' is a constant,
    /// COLUMN.MEMBER reads JSON, and nothing means that there is none. waiting=COLUMN=A|B names values
    #[arg(long, value_name = "FIELD=COLUMN", env = "OUTBOX_MAP", value_delimiter = ',')]
    pub map: Option<Vec<String>>,
    /// Route and publish as this tool did
    #[arg(long, env = "OUTBOX_PRESET", ignore_case = true)]
    pub preset: Option<Preset>,
    /// Take only new rows, because the existing ones have been sent
    #[arg(long, env = "OUTBOX_SKIP_EXISTING", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0, default_missing_value = "true")]
    pub skip_existing: Option<bool>,
}

/// How long rows are kept.
#[derive(Clone, PartialEq, Args, Serialize, Deserialize)]
pub(crate) struct Cleanup {
    /// How long published rows are kept, or `forever` [default: 7d]
    #[arg(long, value_name = "D", env = "OUTBOX_RETENTION")]
    pub retention: Option<Retention>,
    /// How long inbox markers are kept; after that, an event would be applied again [default: forever]
    #[arg(long, value_name = "D", env = "OUTBOX_INBOX_RETENTION")]
    pub inbox_retention: Option<Retention>,
    /// How long a version gate that has not moved is kept [default: forever]
    #[arg(long, value_name = "D", env = "OUTBOX_VERSION_RETENTION")]
    pub version_retention: Option<Retention>,
}

/// When the process ends by itself.
#[derive(Clone, PartialEq, Args, Serialize, Deserialize)]
pub(crate) struct Lifetime {
    /// Exit once only dead rows, rows held behind them and future rows remain
    #[arg(long, env = "OUTBOX_UNTIL_EMPTY", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0, default_missing_value = "true")]
    pub until_empty: Option<bool>,
    /// With --until-empty: stop after this long, and exit with 1
    #[arg(long, value_name = "D", env = "OUTBOX_MAX_RUNTIME")]
    pub max_runtime: Option<Period>,
}

/// What the process serves over HTTP, and to whom.
#[derive(Clone, PartialEq, Args, Serialize, Deserialize)]
pub(crate) struct Serving {
    /// Serve the dashboard and /healthz on host:port; a relay or a consumer adds /metrics and /readyz
    #[arg(long, value_name = "ADDR", env = "OUTBOX_LISTEN")]
    pub listen: Option<String>,
    /// Lets whoever gives it reveal payloads and repair rows; prefer the variable to the flag
    #[arg(long, value_name = "TOKEN", env = "OUTBOX_DASHBOARD_TOKEN", hide_env_values = true)]
    pub dashboard_token: Option<Secret>,
    /// Hide keys or errors from the dashboard's users too; visitors never see them
    #[arg(long, value_name = "WHAT", env = "OUTBOX_MASK", value_delimiter = ',', ignore_case = true)]
    pub mask: Option<Vec<Masked>>,
    #[arg(skip)]
    pub dashboard_tokens: Option<Vec<NamedToken>>,
}

/// Where a consumer's events come from.
#[derive(Clone, PartialEq, Args, Serialize, Deserialize)]
pub(crate) struct Receiving {
    /// kafka://, nats://, amqp://, redis:// or sqs://; leave it out to serve `relay --publish inbox:NAME`
    #[arg(long, value_name = "URL", env = "OUTBOX_FROM", hide_env_values = true)]
    pub from: Option<Secret>,
    /// A Kafka topic, NATS subject, RabbitMQ queue, Redis stream or SQS queue; it may repeat
    #[arg(long = "topic", value_name = "NAME", env = "OUTBOX_TOPIC", value_delimiter = ',')]
    pub topics: Option<Vec<String>>,
    /// Where it starts on a new topic of a broker that keeps a log [default: earliest]
    #[arg(long, env = "OUTBOX_START", ignore_case = true)]
    pub start: Option<Start>,
    /// Take event ids from this header, where a message has it
    #[arg(long, value_name = "NAME", env = "OUTBOX_ID_HEADER")]
    pub id_header: Option<String>,
    /// Let consumers in other databases use the same Kafka group; each gets every message
    #[arg(long, env = "OUTBOX_SHARE_GROUP", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0, default_missing_value = "true")]
    pub share_group: Option<bool>,
    /// If an earlier event of a key never comes: record a gap and go on, hold the key too, or ignore it [default: record]
    #[arg(long, env = "OUTBOX_ON_GAP", ignore_case = true)]
    pub on_gap: Option<OnGap>,
    /// How long to wait for that event once the sources have caught up [default: 0s for logs, else two leases]
    #[arg(long, value_name = "D", env = "OUTBOX_GAP_GRACE")]
    pub gap_grace: Option<Period>,
    /// The most requests at once [default: 64]
    #[arg(long, value_name = "N", env = "OUTBOX_CONCURRENCY")]
    pub concurrency: Option<usize>,
    /// Stop receiving when this many events can run [default: 20000]
    #[arg(long, value_name = "N", env = "OUTBOX_BACKLOG")]
    pub backlog: Option<u64>,
    /// Stop receiving at this many events, with held and dead ones [default: 1000000]
    #[arg(long, value_name = "N", env = "OUTBOX_HARD_BACKLOG")]
    pub hard_backlog: Option<u64>,
    /// The same in bytes [default: 2147483648]
    #[arg(long, value_name = "N", env = "OUTBOX_HARD_BACKLOG_BYTES")]
    pub hard_backlog_bytes: Option<u64>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub(crate) struct NamedToken {
    pub name: String,
    pub token: Secret,
    #[serde(default, alias = "read-only")]
    pub read_only: bool,
}
