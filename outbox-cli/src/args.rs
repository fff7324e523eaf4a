//! The command line.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use clap::builder::BoolishValueParser;
use clap::{Args, Parser, Subcommand, ValueEnum};
use serde::Serialize;
use txoutbox::admin::{Actor, Filter, Rewind, State};
use txoutbox::{Admin, Uuid};

use crate::config::Settings;
use crate::config::groups::{
    Capture, Cleanup, Delivery, GLOBAL, Lifetime, Publishing, Receiving, Serving, Shape, Target,
};
use crate::error::usage;
use crate::secrets::Secret;
use crate::values;

/// Relays a transactional outbox to a broker, consumes from one, and inspects and repairs both.
#[derive(Parser)]
#[command(name = "outbox", version)]
pub(crate) struct Cli {
    #[command(flatten)]
    pub target: Target,
    /// A TOML file with options, routes and broker settings
    #[arg(long, global = true, help_heading = GLOBAL, value_name = "FILE", env = "OUTBOX_CONFIG")]
    pub config: Option<PathBuf>,
    /// Only this one of the config file's outboxes or consumers
    #[arg(long, global = true, help_heading = GLOBAL, value_name = "NAME", env = "OUTBOX_NAME")]
    pub outbox: Option<String>,
    /// How long to wait for the database; a relay waits for ever
    #[arg(long, global = true, help_heading = GLOBAL, value_name = "D", env = "OUTBOX_WAIT", default_value = "5s", value_parser = values::duration)]
    pub wait: Duration,
    /// How to write logs, which go to stderr
    #[arg(long, global = true, help_heading = GLOBAL, env = "OUTBOX_LOG_FORMAT", default_value = "text", ignore_case = true)]
    pub log_format: LogFormat,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub(crate) enum MigrationFormat {
    /// One script
    #[default]
    Sql,
    /// An array of single statements
    Json,
    /// A Liquibase changelog, in JSON
    Liquibase,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Create or upgrade the tables
    Migrate {
        /// Print the SQL instead, without connecting
        #[arg(long)]
        print: bool,
        /// Print only what follows this schema version
        #[arg(long, value_name = "N", requires = "print")]
        from: Option<usize>,
        /// How to print it [default: sql]
        #[arg(long, requires = "print", ignore_case = true)]
        format: Option<MigrationFormat>,
    },
    /// Publish messages until SIGTERM
    Relay(Box<RelayArgs>),
    /// Receive events, and deliver each key's in order to an endpoint, until SIGTERM
    Consume(Box<ConsumeArgs>),
    /// Run the config file's relays and consumers together, until SIGTERM
    Run(Box<RelayArgs>),
    /// Show the backlog, the live relays and the consumers
    Status(StatusArgs),
    /// List rows, newest first
    List {
        #[command(flatten)]
        selection: Selection,
        /// The most rows; 0 for all
        #[arg(long, value_name = "N", default_value_t = 100)]
        limit: usize,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show one row, with its headers and payload, or what became of an event that was handled
    Show {
        event_id: String,
        #[command(flatten)]
        by: Who,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Try dead, failing and skipped rows again now, with their attempts reset; by id, also let an early event go on
    Retry(RepairArgs),
    /// Delete rows: dead ones, unless event ids or --state say otherwise
    Discard(RepairArgs),
    /// Send published rows again, under their event ids
    Replay(ReplayArgs),
    /// Replace the payload of a dead, failing or skipped event, and retry it in its place
    Amend {
        event_id: String,
        /// The new payload; - for stdin
        #[arg(long, value_name = "FILE")]
        payload_file: PathBuf,
        #[command(flatten)]
        by: Who,
    },
    /// Rename or remove a consumer
    #[command(subcommand)]
    Consumer(ConsumerCommand),
    /// Account for each published event in a consumer's database; exit with 1 if any is missing
    Reconcile(Box<ReconcileArgs>),
    /// Print the published events' ids, topics and times, for `reconcile --ids` elsewhere
    ExportIds(Publications),
    /// Stop every relay from sending a topic
    Pause {
        topic: String,
        #[command(flatten)]
        by: Who,
    },
    /// Let a paused topic go on
    Resume {
        topic: String,
        #[command(flatten)]
        by: Who,
    },
    /// Have a consumer read a log again; markers drop the events that it has applied
    Rewind(RewindArgs),
    /// Close a consumer's gap, once its events have been sent again or are not needed
    CloseGap {
        /// As `outbox status` shows it
        #[arg(required_unless_present = "all")]
        gap_id: Option<String>,
        /// Every open gap
        #[arg(long, conflicts_with = "gap_id")]
        all: bool,
        #[command(flatten)]
        by: Who,
    },
    /// List what operators have done, newest first
    Audit {
        /// The most records; 0 for all
        #[arg(long, value_name = "N", default_value_t = 100)]
        limit: usize,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Serve only the dashboard, for relays and consumers that run elsewhere, until SIGTERM
    Dashboard(Serving),
    /// Delete published rows that have expired
    Cleanup {
        #[command(flatten)]
        cleanup: Cleanup,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Feed an outbox table of another shape into ours
    Adopt(AdoptArgs),
    /// Check the set-up, and name each fix
    Doctor(DoctorArgs),
    /// Add or remove the trigger that `relay --notify` listens to (PostgreSQL)
    Notify {
        #[arg(value_parser = BoolishValueParser::new(), value_name = "on|off", action = clap::ArgAction::Set)]
        on: bool,
    },
    /// Start capturing for `--source cdc` without sending anything, as a cutover needs
    CreateSlot(CreateSlotArgs),
    /// Drop the replication slot and publication of `--source cdc`
    RemoveSlot {
        /// Even if messages that exist only in the log would be lost
        #[arg(long)]
        force: bool,
    },
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
}

#[derive(Subcommand)]
pub(crate) enum ConsumerCommand {
    /// Give a consumer a new name, with all that it has; processes of the old name go on working
    Rename {
        old: String,
        new: String,
        #[command(flatten)]
        by: Who,
    },
    /// Delete a stopped consumer's markers, positions and settings
    Remove {
        name: String,
        /// Delete the events that it has not handled, too
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        by: Who,
    },
}

#[derive(Args, Serialize)]
pub(crate) struct RelayArgs {
    #[command(flatten, next_help_heading = "Publishing")]
    #[serde(flatten)]
    pub publishing: Publishing,
    #[command(flatten, next_help_heading = "Delivery")]
    #[serde(flatten)]
    pub delivery: Delivery,
    #[command(flatten, next_help_heading = "Reading the outbox")]
    #[serde(flatten)]
    pub capture: Capture,
    #[command(flatten, next_help_heading = "Coming from another tool")]
    #[serde(flatten)]
    pub shape: Shape,
    #[command(flatten, next_help_heading = "Cleanup")]
    #[serde(flatten)]
    pub cleanup: Cleanup,
    #[command(flatten, next_help_heading = "Running until empty")]
    #[serde(flatten)]
    pub lifetime: Lifetime,
    #[command(flatten, next_help_heading = "Metrics and the dashboard")]
    #[serde(flatten)]
    pub serving: Serving,
}

#[derive(Args, Serialize)]
pub(crate) struct ConsumeArgs {
    #[command(flatten, next_help_heading = "Receiving")]
    #[serde(flatten)]
    receiving: Receiving,
    #[command(flatten)]
    #[serde(flatten)]
    pub relay: RelayArgs,
}

#[derive(Args, Serialize)]
pub(crate) struct DoctorArgs {
    /// Check this broker too
    #[arg(long, value_name = "URL", env = "OUTBOX_PUBLISH", hide_env_values = true)]
    publish: Option<Secret>,
    /// With --consumer, check this source too
    #[arg(long, value_name = "URL", env = "OUTBOX_FROM", hide_env_values = true)]
    from: Option<Secret>,
    /// A topic of that source; it may repeat
    #[arg(long = "topic", value_name = "NAME", env = "OUTBOX_TOPIC", value_delimiter = ',')]
    topics: Option<Vec<String>>,
    /// Take it that ids rise in commit order, as a relay with this option does
    #[arg(long, env = "OUTBOX_TRUST_ID_ORDER", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0, default_missing_value = "true")]
    trust_id_order: Option<bool>,
    /// Print JSON
    #[arg(long)]
    #[serde(skip)]
    pub json: bool,
}

#[derive(Args, Serialize)]
pub(crate) struct CreateSlotArgs {
    /// Also capture this table of another shape
    #[arg(long, value_name = "NAME", env = "OUTBOX_SOURCE_TABLE")]
    source_table: Option<String>,
    #[command(flatten)]
    #[serde(flatten)]
    shape: Shape,
}

#[derive(Args)]
pub(crate) struct StatusArgs {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    /// Exit with 1 if a pending row is older
    #[arg(long, value_name = "D", env = "OUTBOX_MAX_AGE", value_parser = values::duration)]
    pub max_age: Option<Duration>,
    /// Exit with 1 if more rows are dead
    #[arg(long, value_name = "N", env = "OUTBOX_MAX_DEAD")]
    pub max_dead: Option<u64>,
}

#[derive(Args)]
#[group(id = "selection", multiple = true)]
pub(crate) struct Selection {
    /// Only these events
    event_ids: Option<Vec<String>>,
    /// Only this topic
    #[arg(long)]
    topic: Option<String>,
    /// Only this event type
    #[arg(long = "type", value_name = "TYPE")]
    event_type: Option<String>,
    /// Only this event and all that it has caused, or those with this header correlation-id
    #[arg(long, value_name = "ID", alias = "correlation")]
    correlation_id: Option<String>,
    /// Only this key or order key
    #[arg(long)]
    key: Option<String>,
    /// pending, failing, held, early, scheduled, dead, skipped, published or all
    #[arg(long, value_delimiter = ',', value_parser = values::states)]
    state: Vec<&'static [State]>,
    /// Enqueued at or after this time, like 2030-01-31T12:00:00Z, or this long ago, like 2h
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    since: Option<SystemTime>,
    /// Enqueued before this time
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    until: Option<SystemTime>,
}

impl Selection {
    pub(crate) async fn into_filter(self, admin: &dyn Admin, settings: &Settings) -> anyhow::Result<Filter> {
        let mut ids = Vec::new();
        for typed in self.event_ids.iter().flatten() {
            ids.push(event_id(typed, admin, settings).await?);
        }
        let mut filter = if ids.is_empty() { Filter::default() } else { Filter::events_named(ids) };
        filter.topic = self.topic;
        filter.event_type = self.event_type;
        filter.correlation_id = self.correlation_id.map(|id| id.trim().to_owned());
        filter.key = self.key;
        filter.since = self.since;
        filter.until = self.until;
        Ok(filter.states(&self.state.concat()))
    }
}

/// A consumer's ids are any text, and a writer can store any in an outbox, so what was typed is tried as it is first.
pub(crate) async fn event_id(typed: &str, admin: &dyn Admin, settings: &Settings) -> anyhow::Result<String> {
    let is_there =
        async || admin.list(&Filter::events_named([typed]), None, 1).await.map(|rows| !rows.is_empty());
    match (typed.trim().parse::<Uuid>(), settings.consumer()) {
        (Err(_), Some(_)) => Ok(typed.to_owned()),
        _ if is_there().await? => Ok(typed.to_owned()),
        (Ok(id), _) => Ok(id.to_string()),
        (Err(_), None) => Err(usage(
            "an event id is a UUID, as in the first column of `outbox list`; for a consumer's event, add --consumer",
        )),
    }
}

#[derive(Args)]
pub(crate) struct Who {
    /// Who acts, for the audit trail [default: your login]
    #[arg(long, value_name = "NAME", env = "OUTBOX_USER")]
    user: Option<String>,
    /// Why, for the audit trail; it is kept for good, so name nobody who may ask to be erased
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

impl Who {
    pub(crate) fn actor(&self) -> anyhow::Result<Actor> {
        let name =
            self.user.clone().or_else(|| whoami::username().ok()).unwrap_or_else(|| "unknown".to_owned());
        let actor = Actor::new(name.trim()).via("command").reason(self.reason.as_deref().unwrap_or_default());
        actor.check().map(|()| actor).map_err(usage)
    }
}

#[derive(Args)]
pub(crate) struct RepairArgs {
    #[command(flatten)]
    pub selection: Selection,
    #[command(flatten)]
    pub by: Who,
    /// Every row that the command applies to
    #[arg(long, required_unless_present = "selection", conflicts_with = "event_ids")]
    pub all: bool,
    /// Count the rows, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
#[command(mut_arg("all", |all| all.required_unless_present("ids")))]
pub(crate) struct ReplayArgs {
    #[command(flatten)]
    pub repair: RepairArgs,
    /// The events in this file: one id on each line, or as `reconcile --save-missing` wrote it
    #[arg(long, value_name = "FILE", conflicts_with_all = ["selection", "all"])]
    pub ids: Option<PathBuf>,
}

/// Some of the published events.
#[derive(Args)]
pub(crate) struct Publications {
    /// Only this topic; it may repeat [default for reconcile: the consumer's topics]
    #[arg(long = "topic", value_name = "NAME", value_delimiter = ',')]
    topics: Vec<String>,
    /// Published at or after this time, like 2030-01-31T12:00:00Z, or this long ago, like 2h
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    pub since: Option<SystemTime>,
    /// Published before this time [default for reconcile: a minute ago]
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    pub until: Option<SystemTime>,
}

impl Publications {
    pub(crate) fn topics(&self) -> Vec<&str> {
        self.topics.iter().map(|topic| topic.trim()).collect()
    }
}

#[derive(Args)]
pub(crate) struct ReconcileArgs {
    /// The consumer's database [default: that of its entry in the config file, or --database]
    #[arg(long, value_name = "URL", env = "OUTBOX_CONSUMER_DATABASE", hide_env_values = true)]
    pub consumer_database: Option<Secret>,
    /// The name of the outbox there [default: that of its entry in the config file, or --table]
    #[arg(long, value_name = "NAME", env = "OUTBOX_CONSUMER_TABLE")]
    pub consumer_table: Option<String>,
    #[command(flatten)]
    pub publications: Publications,
    /// Read the writer's events from this file: one id on each line, or as `export-ids` wrote it
    #[arg(long, value_name = "FILE")]
    pub ids: Option<PathBuf>,
    /// Also write the missing events to this file, for `replay --ids`
    #[arg(long, value_name = "FILE")]
    pub save_missing: Option<PathBuf>,
    /// Replay the missing events
    #[arg(long)]
    pub repair: bool,
    #[command(flatten)]
    pub by: Who,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub(crate) struct RewindArgs {
    /// `start`; a time, like 2030-01-31T12:00:00Z, or how long ago, like 2h; or an offset, sequence number or entry id
    #[arg(long, value_name = "WHERE", value_parser = values::rewind)]
    pub to: Rewind,
    /// Only this stream, as `outbox status` names it, or this topic [default: all of them]
    #[arg(long, alias = "topic", value_name = "NAME")]
    pub stream: Option<String>,
    #[command(flatten)]
    pub by: Who,
}

#[derive(Args)]
pub(crate) struct AdoptArgs {
    pub old_table: String,
    #[command(flatten)]
    pub shape: Shape,
    /// Print the SQL, and change nothing
    #[arg(long)]
    pub print: bool,
    /// Remove the trigger
    #[arg(long, conflicts_with = "print")]
    pub undo: bool,
}
