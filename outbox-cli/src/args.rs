//! The command line.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use clap::builder::BoolishValueParser;
use clap::{Args, Parser, Subcommand, ValueEnum};
use txoutbox::Uuid;
use txoutbox::admin::{Filter, State};

use crate::config::Settings;
use crate::values::{self, Preset, Secret};

const GLOBAL: &str = "Options of every command";

/// Relays a transactional outbox to a broker, and inspects and repairs it.
#[derive(Parser)]
#[command(name = "outbox", version)]
pub(crate) struct Cli {
    /// postgres://, mysql:// or sqlite:// [default: DATABASE_URL]
    #[arg(long, global = true, help_heading = GLOBAL, value_name = "URL", env = "OUTBOX_DATABASE", hide_env_values = true)]
    pub database: Option<Secret>,
    /// The outbox table, as name or schema.name [default: outbox]
    #[arg(long, global = true, help_heading = GLOBAL, value_name = "NAME", env = "OUTBOX_TABLE")]
    pub table: Option<String>,
    /// A TOML file with options, routes and broker settings
    #[arg(long, global = true, help_heading = GLOBAL, value_name = "FILE", env = "OUTBOX_CONFIG")]
    pub config: Option<PathBuf>,
    /// Only this one of the config file's outboxes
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
    },
    /// Publish messages until SIGTERM
    Relay(Box<Settings>),
    /// Show the backlog and the live relays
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
    /// Show one row, with its headers and payload
    Show {
        #[arg(value_parser = values::event_id)]
        event_id: Uuid,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Send dead and failing rows again now, with their attempts reset
    Retry(RepairArgs),
    /// Delete rows: dead ones, unless event ids or --state say otherwise
    Discard(RepairArgs),
    /// Send published rows again, under their event ids
    Replay(RepairArgs),
    /// Stop every relay from sending a topic
    Pause { topic: String },
    /// Let a paused topic go on
    Resume { topic: String },
    /// Delete published rows that have expired
    Cleanup {
        /// How long published rows are kept [default: 7d]
        #[arg(long, value_name = "D", env = "OUTBOX_RETENTION", value_parser = values::retention)]
        retention: Option<Duration>,
        /// Also forget inbox markers this old; their events would be applied again
        #[arg(long, value_name = "D", env = "OUTBOX_INBOX_RETENTION", value_parser = values::retention)]
        inbox_retention: Option<Duration>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Feed an outbox table of another shape into ours
    Adopt(AdoptArgs),
    /// Check the set-up, and name each fix
    Doctor {
        /// Check this broker too
        #[arg(long, value_name = "URL", env = "OUTBOX_PUBLISH", hide_env_values = true)]
        publish: Option<Secret>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Add or remove the trigger that `relay --notify` listens to (PostgreSQL)
    Notify {
        #[arg(value_parser = BoolishValueParser::new(), value_name = "on|off", action = clap::ArgAction::Set)]
        on: bool,
    },
    /// Start capturing for `--source cdc` without sending anything, as a cutover needs
    CreateSlot {
        /// Also capture this table of another shape
        #[arg(long, value_name = "NAME", env = "OUTBOX_SOURCE_TABLE")]
        source_table: Option<String>,
        #[command(flatten)]
        shape: ShapeArgs,
    },
    /// Drop the replication slot and publication of `--source cdc`
    RemoveSlot {
        /// Even if messages that exist only in the log would be lost
        #[arg(long)]
        force: bool,
    },
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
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
    #[arg(value_parser = values::event_id)]
    event_ids: Option<Vec<Uuid>>,
    /// Only this topic
    #[arg(long)]
    topic: Option<String>,
    /// Only this key or order key
    #[arg(long)]
    key: Option<String>,
    /// pending, failing, held, scheduled, dead, published or all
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
    pub(crate) fn into_filter(self) -> Filter {
        let mut filter = Filter::default().states(&self.state.concat());
        (filter.event_ids, filter.topic, filter.key) = (self.event_ids, self.topic, self.key);
        (filter.since, filter.until) = (self.since, self.until);
        filter
    }
}

#[derive(Args)]
pub(crate) struct RepairArgs {
    #[command(flatten)]
    pub selection: Selection,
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
pub(crate) struct ShapeArgs {
    /// Take a field from a column: topic, message_key, order_key, event_id, event_type, headers,
    /// payload, id, created_at, published_at, waiting or deliver_at. For COLUMN, 'TEXT' is a constant,
    /// COLUMN.MEMBER reads JSON, and nothing means that there is none. waiting=COLUMN=A|B names values
    #[arg(long, value_name = "FIELD=COLUMN", env = "OUTBOX_MAP", value_delimiter = ',')]
    map: Option<Vec<String>>,
    /// Route as this tool did
    #[arg(long, env = "OUTBOX_PRESET", ignore_case = true)]
    preset: Option<Preset>,
    /// Feed only new rows, because the existing ones have been sent
    #[arg(long, env = "OUTBOX_SKIP_EXISTING", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0, default_missing_value = "true")]
    skip_existing: Option<bool>,
}

impl ShapeArgs {
    pub(crate) fn settings(&self) -> Settings {
        Settings {
            map: self.map.clone(),
            preset: self.preset,
            skip_existing: self.skip_existing,
            ..Settings::default()
        }
    }
}

#[derive(Args)]
pub(crate) struct AdoptArgs {
    pub old_table: String,
    #[command(flatten)]
    pub shape: ShapeArgs,
    /// Print the SQL, and change nothing
    #[arg(long)]
    pub print: bool,
    /// Remove the trigger
    #[arg(long, conflicts_with = "print")]
    pub undo: bool,
}
