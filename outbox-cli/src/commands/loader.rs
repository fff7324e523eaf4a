//! Which settings a command takes, and for which of the config file's entries.

use anyhow::{Result, ensure};

use crate::args::{Cli, Command, ReconcileArgs, RelayArgs};
use crate::config::{Entries, Layer, Settings, Sources};
use crate::error::usage;
use crate::values::{AfterPublish, Source};

pub(super) struct Loader {
    sources: Sources,
    /// Whether a relay was given flags that mean something only with `--source-table`.
    needs_source_table: bool,
}

impl Loader {
    pub(super) fn new(cli: &Cli) -> Result<Self> {
        let mut target = cli.target.clone();
        target.consumer = target.consumer.map(|name| name.trim().to_owned());
        let sources = Sources {
            flags: Layer::of(&target)?.over(&flags(&cli.command)?),
            file: cli.config.clone(),
            only: cli.outbox.clone(),
            entries: entries(&cli.command, target.consumer.is_some())?,
            uses_brokers: matches!(
                cli.command,
                Command::Relay(_) | Command::Consume(_) | Command::Run(_) | Command::Doctor(_)
            ),
        };
        // In the config file, the same settings may be meant for `adopt`.
        let needs_source_table = match &cli.command {
            Command::Relay(args) | Command::Run(args) => {
                args.shape.skip_existing == Some(true) || args.shape.map.is_some()
            }
            _ => false,
        };
        Ok(Self { sources, needs_source_table })
    }

    /// Reads the config file anew.
    pub(super) fn load(&self) -> Result<Vec<Settings>> {
        let mut all = self.sources.resolve()?;
        for settings in &mut all {
            match self.sources.entries {
                // One file can serve a relay and a consumer.
                Entries::Outboxes => settings.target.consumer = None,
                Entries::Consumers if settings.consumer().is_none() => {
                    return Err(usage("no consumer is named; give --consumer NAME"));
                }
                _ => {}
            }
            ensure!(
                !self.needs_source_table || settings.capture.source_table.is_some(),
                usage("--skip-existing and --map need --source-table")
            );
        }
        Ok(all)
    }

    /// The consumer's side of `reconcile`: its entry in the config file, or else the writer's database, under the flags.
    pub(super) fn consumer_of(&self, writer: &Settings, args: &ReconcileArgs) -> Result<Settings> {
        let Some(name) = self.sources.flags.settings()?.target.consumer else {
            return Err(usage("no consumer is named; give --consumer NAME"));
        };
        let of_the_file = Sources {
            flags: Layer::default(),
            file: self.sources.file.clone(),
            only: None,
            entries: Entries::All,
            uses_brokers: false,
        };
        let entry = of_the_file.resolve()?.into_iter().find(|entry| entry.consumer() == Some(&name));
        let mut settings = entry.unwrap_or_else(|| writer.clone());
        let target = &mut settings.target;
        if let Some(url) = &args.consumer_database {
            target.database = Some(url.clone());
            // A password goes only to the database that it was written for.
            target.database_password = None;
        } else if target.database.is_none() {
            target.database = writer.target.database.clone();
        }
        target.table = args.consumer_table.clone().or(target.table.take());
        target.consumer = Some(name);
        Ok(settings)
    }
}

fn flags(command: &Command) -> Result<Layer> {
    match command {
        Command::Relay(args) | Command::Run(args) => Layer::of(args),
        Command::Consume(args) => {
            refuse_relay_flags(&args.relay)?;
            Layer::of(args)
        }
        Command::Doctor(args) => Layer::of(args),
        Command::Cleanup { cleanup, .. } => Layer::of(cleanup),
        Command::Dashboard(serving) => Layer::of(serving),
        Command::Adopt(args) => Layer::of(&args.shape),
        Command::CreateSlot(args) => Layer::of(args),
        _ => Ok(Layer::default()),
    }
}

fn entries(command: &Command, names_a_consumer: bool) -> Result<Entries> {
    Ok(match command {
        Command::Relay(_)
        | Command::Adopt(_)
        | Command::Notify { .. }
        | Command::CreateSlot(_)
        | Command::ExportIds(_)
        | Command::RemoveSlot { .. } => {
            ensure!(!names_a_consumer, usage("this command works on the outbox, and takes no --consumer"));
            Entries::Outboxes
        }
        Command::Run(_) => {
            ensure!(!names_a_consumer, usage("to run one consumer, use `outbox consume`"));
            Entries::All
        }
        Command::Migrate { print: false, .. } | Command::Dashboard(_) if !names_a_consumer => Entries::All,
        Command::Consume(_) => Entries::Consumers,
        Command::Reconcile(_) => Entries::Outboxes,
        _ => Entries::Named,
    })
}

/// Only a relay can heed these. A config file may have them for one.
fn refuse_relay_flags(flags: &RelayArgs) -> Result<()> {
    for (option, is_given) in [
        ("--source cdc", flags.capture.source == Some(Source::Cdc)),
        ("--source-table", flags.capture.source_table.is_some()),
        ("--map", flags.shape.map.is_some()),
        ("--skip-existing", flags.shape.skip_existing == Some(true)),
        ("--time-header", flags.publishing.time_header == Some(true)),
        ("--outbox-header", flags.publishing.outbox_header.is_some()),
        ("--retention", flags.cleanup.retention.is_some()),
        ("--notify", flags.capture.notify == Some(true)),
        ("--after-publish", flags.capture.after_publish.is_some_and(|after| after != AfterPublish::Delete)),
    ] {
        if is_given {
            return Err(usage(format!(
                "{option} is for `outbox relay`; a consumer polls its own table, and deletes what it has handled"
            )));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn load(arguments: &str, config: &str) -> Result<Vec<Settings>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, config).unwrap();
        let line = format!("outbox {arguments} --config {}", file.path().display());
        Loader::new(&Cli::try_parse_from(line.split_whitespace())?)?.load()
    }

    #[test]
    fn a_flag_and_its_key_give_the_same_settings() {
        for (command, flags, keys) in [
            ("relay", "--lease 1500ms --retention forever", "lease = '1.5s'\nretention = 'Forever'"),
            (
                "relay",
                "--converter json-with-schemas --notify",
                "converter = 'json-with-schemas'\nnotify = true",
            ),
            ("consume --consumer c", "--topic a,b --hard-backlog 7", "topics = ['a', 'b']\nhard-backlog = 7"),
            ("doctor", "--publish stdout: --trust-id-order", "publish = 'stdout:'\ntrust_id_order = true"),
            ("cleanup", "--inbox-retention 400d", "inbox_retention = '400d'"),
            ("dashboard", "--mask key --dashboard-token t", "mask = ['key']\ndashboard_token = 't'"),
            ("create-slot", "--source-table t --map a=b", "source_table = 't'\nmap = ['a=b']"),
        ] {
            let from_flags = load(&format!("{command} {flags}"), "").unwrap();
            assert!(from_flags == load(command, keys).unwrap(), "{flags}");
            assert!(from_flags != load(command, "").unwrap(), "{flags}");
        }
    }

    #[test]
    fn a_mistake_in_the_file_is_named_with_its_line() {
        for (config, expected) in [
            ("[[outboxes]]\nname = 'a'\nleese = '1s'", "line 3: unknown field `leese`"),
            ("[[consumers]]\nname = 'a'\nbacklog = 'many'", "line 3: expected a positive whole number"),
            ("[http]\nconcurrency = 1\ntoken = 'a'", "line 3: unknown field `token`"),
            ("on-dead = 'skip'\non_dead = 'hold'", "duplicate field `on_dead`"),
            ("\noutboxes = 'a'", "line 2: expected a list of tables"),
            ("[[outboxes]]\nname = 'a'\nconsumers = []", "belong at the top"),
        ] {
            let error = load("run", config).err().unwrap().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
